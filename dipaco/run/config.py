"""A run's settings. They travel in the manifest, so they are plain data with stated limits."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dipaco.run.cells import MAX_CELL_SIZE
from dipaco.run.schema import Positive, Schema

ROUTING_TOKENS = 32
MAX_PATHS = 1024
MAX_COMMIT_INPUTS = 1024
MAX_PATH_PARAMETERS = 4_000_000_000
CAP_IN_ROUNDS = 4
LEAST_BUCKET = 16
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

    @property
    def path_count(self) -> int:
        return math.prod(self.experts)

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


class DataConfig(Schema):
    text_field: str | None = Field(default=None, min_length=1, max_length=200)
    encoding: str | None = Field(default=None, min_length=1, max_length=40)
    skip_bad_records: bool = False
    tokenizer: str = Field(default="bpe", min_length=1, max_length=1000)
    max_documents: Positive | None = None
    max_tokens: Positive | None = None
    held_out_documents: int = Field(ge=1, le=100_000)
    sample_mb: Positive
    scan_mb: Positive = 4000
    file_tokens: int = Field(ge=1000, le=64_000_000)
    packing: Literal["buckets", "chunks"] = "buckets"
    least_bucket: int | None = Field(default=None, ge=2)
    greatest_bucket: int | None = Field(default=None, ge=2)


class CurriculumConfig(Schema):
    cycles: int = Field(default=8, ge=1, le=1_000_000)
    growth: float = Field(default=2.0, ge=1, le=1000)
    weights: tuple[Annotated[float, Field(ge=0, le=1e6)], ...] | None = None


class SeedModelConfig(Schema):
    steps: Positive


class RouterConfig(Schema):
    balance: bool = True


class TrainingConfig(Schema):
    tokens_per_path: Positive
    batch_size: int = Field(ge=1, le=65_536)
    micro_batch_size: Positive
    inner_steps: int = Field(ge=1, le=100_000)
    round_seconds: float = Field(ge=1, le=86_400)
    optimizer: Literal["muon", "adamw"] = "muon"
    schedule: Literal["hold", "cosine"] = "hold"
    learning_rate: float = Field(gt=0, le=1)
    warmup_steps: int = Field(ge=0)
    weight_decay: float = Field(default=0.1, ge=0, le=1)
    clip_norm: float = Field(default=1.0, gt=0)
    stay_rounds: Positive = 2
    trainers_per_path: Positive = 1


class OuterConfig(Schema):
    learning_rate: float = Field(default=1.0, gt=0, le=10)
    momentum: float = Field(default=0.25, ge=0, lt=1)
    momentum_quorum: float = Field(default=0.5, ge=0, le=1)
    sqrt_paths: bool = False
    payload: Literal["4bit", "float32"] = "4bit"


class SwarmConfig(Schema):
    cell_size: int = Field(default=8, ge=2, le=MAX_CELL_SIZE)
    access: Literal["open", "invited"] = "open"
    screening: bool = True


class Config(Schema):
    seed: int = Field(default=0, ge=0, lt=2**32)
    model: ModelConfig
    data: DataConfig
    curriculum: CurriculumConfig = CurriculumConfig()
    seed_model: SeedModelConfig
    router: RouterConfig = RouterConfig()
    training: TrainingConfig
    outer: OuterConfig = OuterConfig()
    swarm: SwarmConfig = SwarmConfig()

    @property
    def step_tokens(self) -> int:
        return self.training.batch_size * self.model.context

    @property
    def buckets(self) -> tuple[int, ...]:
        """The lengths of training sequences, shortest first."""
        if self.data.packing == "chunks":
            return (self.model.context,)
        greatest = self.data.greatest_bucket or self.model.context
        least = self.data.least_bucket or min(LEAST_BUCKET, greatest)
        return tuple(1 << power for power in range(least.bit_length() - 1, greatest.bit_length()))

    @property
    def bucket_weights(self) -> tuple[float, ...]:
        return self.curriculum.weights or (1.0,) * len(self.buckets)

    @property
    def least_document(self) -> int:
        """A document with fewer tokens is left out."""
        return self.buckets[0] if self.data.packing == "buckets" else 1

    @property
    def least_trained(self) -> int:
        return next(length for length, weight in zip(self.buckets, self.bucket_weights, strict=True) if weight)

    @property
    def round_tokens(self) -> int:
        return self.training.inner_steps * self.step_tokens

    @property
    def token_cap(self) -> int:
        """The most tokens that one contribution may declare."""
        return CAP_IN_ROUNDS * self.round_tokens

    @model_validator(mode="after")
    def _check(self) -> Self:
        trainers = self.training.trainers_per_path * self.model.path_count
        if trainers > MAX_COMMIT_INPUTS:
            raise ValueError(
                f"training.trainers_per_path makes {trainers:,} trainers; the limit is {MAX_COMMIT_INPUTS:,}"
            )
        if self.training.tokens_per_path < self.step_tokens:
            raise ValueError(
                f"training.tokens_per_path ({self.training.tokens_per_path:,}) must be at least one step, "
                f"which is {self.step_tokens:,} tokens"
            )
        return self

    @model_validator(mode="after")
    def _check_buckets(self) -> Self:
        bounds = {"data.least_bucket": self.data.least_bucket, "data.greatest_bucket": self.data.greatest_bucket}
        if self.data.packing == "chunks" and (any(bounds.values()) or self.curriculum != CurriculumConfig()):
            raise ValueError('with data.packing = "chunks" there are no buckets and no curriculum to set')
        for name, length in bounds.items():
            if length and (length.bit_count() > 1 or length > self.model.context):
                raise ValueError(f"{name} ({length:,}) must be a power of two, and at most model.context")
        if not self.buckets:
            raise ValueError("data.least_bucket must not be over data.greatest_bucket")
        if self.step_tokens % self.buckets[-1]:
            raise ValueError(
                f"a step's {self.step_tokens:,} tokens don't divide into sequences of {self.buckets[-1]:,}; "
                "make model.context a power of two, or lower data.greatest_bucket"
            )
        weights = self.curriculum.weights
        if weights is not None and (len(weights) != len(self.buckets) or not any(weights)):
            raise ValueError(f"curriculum.weights needs a number for each bucket of {list(self.buckets)}, not all 0")
        return self
