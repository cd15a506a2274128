"""The shape of one path, and how its parameters are shared with the others."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from dipaco.run.schema import Count, Positive, Schema

ROUTING_TOKENS = 32
MAX_PATHS = 1024
MAX_PATH_PARAMETERS = 4_000_000_000
LEAST_VOCABULARY = 257  # the bytes, and the end of a document


class ModelConfig(Schema):
    experts: tuple[Positive, ...] = Field(min_length=1)
    blocks: int = Field(ge=1, le=256)
    width: int = Field(ge=8, le=16_384)
    heads: Positive
    mlp_width: int = Field(ge=8, le=65_536)
    context: int = Field(gt=ROUTING_TOKENS, le=131_072)
    vocabulary: int = Field(ge=LEAST_VOCABULARY, le=1_000_000)
    embedding: Literal["levels", "shared", "private"] = "levels"
    level_blocks: tuple[Positive, ...] | None = None
    private_blocks: tuple[Count, ...] = ()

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
        block = self.width * (4 * self.width + 3 * self.mlp_width + 2)
        return self.blocks * block + self.width * (2 * self.vocabulary + 1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path_count > MAX_PATHS:
            raise ValueError(f"model.experts makes {self.path_count:,} paths; the limit is {MAX_PATHS:,}")
        if self.blocks < len(self.experts):
            raise ValueError(
                f"model.experts has {len(self.experts)} levels but model.blocks is {self.blocks}; "
                "each level needs a block, so raise model.blocks"
            )
        if self.width % (2 * self.heads):
            raise ValueError(f"model.width ({self.width}) must be a multiple of twice model.heads ({self.heads})")
        if self.path_parameters > MAX_PATH_PARAMETERS:
            raise ValueError(
                f"a path would have {self.path_parameters:,} parameters; the limit is {MAX_PATH_PARAMETERS:,}, "
                "so lower model.width or model.blocks"
            )
        return self
