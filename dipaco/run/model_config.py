"""The shape of one path, and how its parameters are shared with the others."""

import math
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from dipaco.run.architecture import Architecture
from dipaco.run.base_model import Base
from dipaco.run.schema import Count, Positive, Schema

ROUTING_TOKENS = 32
MAX_LEVELS = 16
MAX_PATHS = 1024
MAX_PATH_PARAMETERS = 4_000_000_000  # that are trained
MAX_ADAPTER_RANK = 256
LEAST_VOCABULARY = 257  # the bytes, and the end of a document
FROM_A_FOLDER = "given"  # stands for the organiser's own folder in a manifest, which is public


def separates_embedding_and_head(embedding: str, experts: Sequence[int]) -> bool:
    """Return whether they lie in different modules, so that they can't be one tensor."""
    return embedding == "levels" and len(experts) > 1


class ModelConfig(Schema):
    experts: tuple[Positive, ...] = Field(min_length=1)
    blocks: int = Field(ge=1, le=256)
    width: int = Field(ge=8, le=16_384)
    heads: Positive
    mlp_width: int = Field(ge=8, le=65_536)
    context: int = Field(gt=ROUTING_TOKENS, le=131_072)
    vocabulary: int = Field(ge=LEAST_VOCABULARY, le=1_000_000)
    embedding: Literal["levels", "shared", "private", "frozen"] = "levels"
    level_blocks: tuple[Positive, ...] | None = None
    private_blocks: tuple[Count, ...] = ()
    tie_embeddings: bool = False
    init_from: str | None = Field(default=None, min_length=1, max_length=1000)
    architecture: Architecture | None = None  # no setting: `load_config` reads it from `init_from`
    adapter_rank: int | None = Field(default=None, ge=1, le=MAX_ADAPTER_RANK, exclude_if=lambda rank: rank is None)
    base: Base | None = Field(default=None, exclude_if=lambda base: base is None)  # in place of `architecture`

    @property
    def family(self) -> str:
        return (self.base or self._architecture()).family

    @property
    def positions(self) -> int:
        """The most tokens that a path can attend to. A warm start's may be more than it trains on."""
        return (self.base or self._architecture()).positions

    @property
    def path_count(self) -> int:
        return math.prod(self.experts)

    @property
    def block_levels(self) -> list[int]:
        """The level in which each block lies, unless it is private."""
        if self.level_blocks:
            return [level for level, depth in enumerate(self.level_blocks) for _ in range(depth)]
        return [block * len(self.experts) // self.blocks for block in range(self.blocks)]

    @property
    def token_bytes(self) -> int:
        return 2 if self.vocabulary <= 1 << 16 else 4

    @property
    def path_parameters(self) -> int:
        """All of a path's parameters, frozen ones included."""
        if self.base and self.adapter_rank:
            return self.base.parameters + self.adapter_rank * self.base.adapted
        return self._parameters_with(self.blocks)

    @property
    def frozen_parameters(self) -> int:
        """How many are never trained, and so lie in no slot. `topology.divide` says which they are."""
        if self.base:
            return self.base.parameters
        return self._parameters_with(blocks=0) if self.embedding == "frozen" else 0

    @property
    def trainable_parameters(self) -> int:
        return self.path_parameters - self.frozen_parameters

    @property
    def embedding_parameters(self) -> int:
        """Those of the embedding and the head."""
        return (1 if self.tie_embeddings else 2) * self.vocabulary * self.width

    @property
    def block_activations(self) -> int:
        return self._architecture().block_activations(self.width, self.heads, self.mlp_width)

    @property
    def token_activations(self) -> int:
        """About how many numbers a training step goes through for each token."""
        return 3 * self.vocabulary + self.blocks * self.block_activations

    def _parameters_with(self, blocks: int) -> int:
        trunk = self._architecture().parameters(blocks, self.width, self.heads, self.mlp_width)
        return trunk + self.embedding_parameters

    def _architecture(self) -> Architecture:
        """Return the warm start's architecture, or else one with a plain Llama's sizes."""
        return self.architecture or Architecture.model_construct(
            family="llama", positions=self.context, key_value_heads=self.heads, head_width=self.width // self.heads
        )

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.adapter_rank and not self.init_from:
            raise ValueError("model.adapter_rank adapts a pretrained model; name one with --set model.init_from=NAME")
        if (self.adapter_rank is None) != (self.base is None) or (self.base and self.architecture):
            raise ValueError("model.adapter_rank goes with its source's base, which load_config reads")
        if self.base and self.embedding != "frozen":
            raise ValueError("with model.adapter_rank the embedding is frozen; leave model.embedding out")
        if (self.init_from is None) != (self.architecture is None and self.base is None):
            raise ValueError("model.init_from goes with its source's architecture, which load_config reads")
        if self.embedding == "frozen" and not self.init_from:
            raise ValueError(
                'model.embedding="frozen" would keep a random embedding and head for good; '
                "give model.init_from, or leave it out"
            )
        if self.architecture:
            self.architecture.check_heads(self.width, self.heads)
        elif not self.base and self.width % (2 * self.heads):
            raise ValueError(f"model.width ({self.width}) must be a multiple of twice model.heads ({self.heads})")
        if self.context > self.positions:
            raise ValueError(
                f"model.context is {self.context:,}, but model.init_from attends to {self.positions:,} tokens; "
                "lower it, or leave it out"
            )
        if self.trainable_parameters > MAX_PATH_PARAMETERS:
            remedy = "lower model.width or model.blocks"
            if self.init_from:
                remedy = "give model.init_from a smaller model, or train adapters with --config finetune"
            raise ValueError(
                f"a path would have {self.trainable_parameters:,} parameters; the limit is {MAX_PATH_PARAMETERS:,}, "
                f"so {remedy}"
            )
        return self

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        levels = len(self.experts)
        if levels > MAX_LEVELS:
            raise ValueError(f"model.experts has {levels:,} levels; the limit is {MAX_LEVELS}")
        if self.path_count > MAX_PATHS:
            raise ValueError(f"model.experts makes {self.path_count:,} paths; the limit is {MAX_PATHS:,}")
        if self.blocks < levels:
            raise ValueError(
                f"model.experts has {levels} levels but model.blocks is {self.blocks}; each level needs a block, "
                f"so {'use fewer levels' if self.init_from else 'raise model.blocks'}"
            )
        if self.level_blocks is not None and (len(self.level_blocks), sum(self.level_blocks)) != (levels, self.blocks):
            raise ValueError(
                f"model.level_blocks needs a number for each level of model.experts ({levels}), "
                f"and they must add up to model.blocks ({self.blocks})"
            )
        if self.tie_embeddings and separates_embedding_and_head(self.embedding, self.experts):
            raise ValueError(
                "model.tie_embeddings makes the embedding and the head one tensor, but they lie in the first level "
                'and the last; set model.embedding to "shared" or "private", or leave them untied'
            )
        return self

    @model_validator(mode="after")
    def _check_private_blocks(self) -> Self:
        private, levels = set(self.private_blocks), self.block_levels
        if len(private) < len(self.private_blocks) or max(private, default=0) >= self.blocks:
            raise ValueError(f"model.private_blocks must be different blocks, numbered from 0 to {self.blocks - 1}")
        for block in self.private_blocks:
            if self.experts[levels[block]] == self.path_count:
                raise ValueError(
                    f"model.private_blocks has block {block}, which no two paths would share anyway, as its level "
                    "has an expert for each path; leave it out"
                )
        filled = {level for block, level in enumerate(levels) if block not in private}
        filled |= {0, levels[-1]} if self.embedding == "levels" else set()
        if empty := set(levels) - filled:
            raise ValueError(
                f"model.private_blocks leaves level {min(empty)} nothing to share; make fewer blocks private, "
                "or give it more in model.level_blocks"
            )
        return self
