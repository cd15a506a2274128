"""Describes the architecture of a pretrained model that a run starts from, apart from its sizes.

It travels in a stranger's manifest, so it has only bounded numbers and words from fixed lists. `transformers` never
sees a name that the manifest chose.
"""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import Field, model_validator

from dipaco.run.schema import Schema

MAX_POSITIONS = 1 << 24
FamilyName = Literal["llama", "mistral", "qwen2", "qwen3", "gpt2"]


@dataclass(frozen=True)
class Family:
    """The ways in which a family of models differs from Llama."""

    classic: bool = False  # learned positions, LayerNorm, an MLP without a gate, and biases everywhere
    query_key_value_bias: bool = False
    query_key_norm: bool = False
    optional_biases: tuple[str, ...] = ()


FAMILIES: dict[FamilyName, Family] = {
    "llama": Family(optional_biases=("attention_bias", "mlp_bias")),
    "mistral": Family(),
    "qwen2": Family(query_key_value_bias=True),
    "qwen3": Family(query_key_norm=True, optional_biases=("attention_bias",)),
    "gpt2": Family(classic=True),
}


class Rope(Schema):
    """The settings of rotary position embeddings, under the names that `transformers` gives them."""

    rope_type: Literal["default", "linear", "llama3"]
    rope_theta: float = Field(ge=1, le=1e12)
    factor: float | None = Field(default=None, ge=1, le=1e6)
    low_freq_factor: float | None = Field(default=None, ge=1e-3, le=1e6)
    high_freq_factor: float | None = Field(default=None, ge=1e-3, le=1e6)
    original_max_position_embeddings: int | None = Field(default=None, ge=1, le=MAX_POSITIONS)

    @model_validator(mode="after")
    def _check(self) -> Self:
        bands = (self.low_freq_factor, self.high_freq_factor, self.original_max_position_embeddings)
        unscaled, banded = self.rope_type == "default", self.rope_type == "llama3"
        if (self.factor is None) != unscaled or any((each is not None) != banded for each in bands):
            raise ValueError(f"these are not the numbers that rotary positions of type {self.rope_type} take")
        if self.low_freq_factor and self.high_freq_factor and self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("low_freq_factor must be under high_freq_factor")
        return self


class Architecture(Schema):
    """A pretrained model's family, attention shape, activation, norms and positions."""

    family: FamilyName
    positions: int = Field(ge=1, le=MAX_POSITIONS)  # the most tokens that it can attend to
    key_value_heads: int = Field(ge=1, le=1024)
    head_width: int = Field(ge=1, le=1024)
    activation: Literal["silu", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu"] = "silu"
    norm_epsilon: float = Field(default=1e-6, ge=1e-12, le=1)
    attention_bias: bool = False
    mlp_bias: bool = False
    rope: Rope | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        family = FAMILIES[self.family]
        for bias in ("attention_bias", "mlp_bias"):
            if getattr(self, bias) and bias not in family.optional_biases:
                raise ValueError(f"a {self.family} model has no {bias} to set")
        if family.classic != (self.rope is None):
            raise ValueError(f"a {self.family} model has {'learned' if family.classic else 'rotary'} positions")
        return self

    def check_heads(self, width: int, heads: int) -> None:
        """Raise ValueError unless this architecture can have that width and that many heads."""
        if FAMILIES[self.family].classic:
            fits = self.key_value_heads == heads and heads * self.head_width == width
        else:
            fits = not (
                heads % self.key_value_heads or self.head_width % 2 or (self.family == "llama" and width % heads)
            )
        if not fits:
            raise ValueError(
                f"a {self.family} model of width {width} can't have {heads} heads of width {self.head_width}, "
                f"with {self.key_value_heads} for keys and values"
            )

    def parameters(self, blocks: int, width: int, heads: int, mlp_width: int) -> int:
        """Count the parameters outside the token embedding and the output head."""
        family = FAMILIES[self.family]
        if family.classic:
            return blocks * (width * (4 * width + 2 * mlp_width + 9) + mlp_width) + (self.positions + 2) * width
        attended = heads * self.head_width
        projected = attended + 2 * self.key_value_heads * self.head_width
        block = width * (projected + attended + 3 * mlp_width + 2)
        block += family.query_key_value_bias * projected + family.query_key_norm * 2 * self.head_width
        block += self.attention_bias * (projected + width) + self.mlp_bias * (2 * mlp_width + width)
        return blocks * block + width

    def block_activations(self, width: int, heads: int, mlp_width: int) -> int:
        """Estimate how many values one block keeps per token for the backward pass."""
        attention = (12 if FAMILIES[self.family].query_key_norm else 8) * heads * self.head_width
        return 8 * width + attention + (8 if self.activation == "gelu_new" else 4) * mlp_width
