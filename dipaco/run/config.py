"""A run's settings. They travel in the manifest, so they are plain data with stated limits."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dipaco.run.cells import MAX_CELL_SIZE
from dipaco.run.model_config import MAX_PATHS, ROUTING_TOKENS, ModelConfig
from dipaco.run.schema import Positive, Schema
from dipaco.run.tree import Tree

MAX_COMMIT_INPUTS = 1024
MAX_SPLITS = 10
MOST_TIMES_USUAL = 32  # tokens in one contribution
LEAST_BUCKET = 16
Encoding = Literal["2bit", "4bit", "float32"]
"""The names of the codecs in `averaging/codec.py`."""

# How often, and on how many sequences, trainers measure held-out loss during a run.
POINTS_IN_A_RUN = 100
HELD_OUT_WITHIN_ROUNDS = 16  # a trainer measures it at least so often
LEAST_SEQUENCES, MOST_SEQUENCES = 8, 32
LEAST_TOKENS_ON_A_BASE = 4096  # in place of LEAST_SEQUENCES, which could cost as much as a short round
SHARE_OF_A_ROUND = 0.01  # of its sequences
MOST_PROBE_FILES = 4
LEAST_ROUND_SEQUENCES = 32  # in shorter rounds, honest changes fail a loss probe too often for a control to show it
AutoSetting = Literal["tokens_per_path", "batch_size", "inner_steps", "round_seconds", "learning_rate", "warmup_steps"]


class RouterConfig(Schema):
    kind: Literal["kmeans", "product", "discriminative", "random"] = "kmeans"
    # "auto" is "documents", except that fitting a router for one kind of text replaces it with "tokens".
    features: Literal["auto", "documents", "hidden", "embeddings", "encoder", "tokens"] = "auto"
    encoder: str | None = Field(default=None, min_length=1, max_length=1000)
    balance: bool | None = None
    overlap: int = Field(default=1, ge=1, le=MAX_PATHS)
    mix: float = Field(default=0.0, ge=0, lt=1)

    @property
    def reads_all(self) -> bool:
        """Whether the router reads all the text that it is given, and not just the first tokens."""
        return self.features in ("auto", "documents") and self.kind != "random"

    @property
    def where(self) -> str:
        """Where documents must differ for the router to part them, in words."""
        return " in their words" if self.reads_all else f" in their first {ROUTING_TOKENS} tokens"

    @property
    def reads_model(self) -> bool:
        """Whether routing runs the seed model."""
        return self.features in ("hidden", "embeddings") and self.kind != "random"

    @property
    def balanced(self) -> bool:
        """Whether paths get equal shares of the tokens. By default, labels and whole documents keep their own."""
        return self.kind != "discriminative" and not self.reads_all if self.balance is None else self.balance

    def published(self) -> Self:
        """Return these settings without the encoder's location, for the public manifest.

        The router's file has a copy.
        """
        return self.model_copy(update={"encoder": self.encoder and "given"})

    def check_for(self, paths: int) -> None:
        """Raise ValueError unless these settings suit that many paths."""
        if self.overlap > paths:
            raise ValueError(f"router.overlap ({self.overlap}) must be at most the number of paths, which is {paths}")
        if self.mix and self.overlap == paths:
            raise ValueError("every path gets every document, so router.mix would change nothing; leave it out")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind == "random" and self.features not in ("auto", "documents", "hidden"):
            raise ValueError('router.kind = "random" reads no features, so leave router.features out')
        if self.features == "encoder" and not self.encoder:
            raise ValueError('router.features = "encoder" needs router.encoder, a name on the hub or a folder')
        if self.encoder and self.features != "encoder":
            raise ValueError('router.encoder is used only with router.features = "encoder"; set that, or leave it out')
        return self


class DataConfig(Schema):
    text_field: str | None = Field(default=None, min_length=1, max_length=200)
    encoding: str | None = Field(default=None, min_length=1, max_length=40)
    skip_bad_records: bool = False
    tokenizer: str = Field(default="bpe", min_length=1, max_length=1000)
    max_documents: Positive | None = None
    max_tokens: Positive | None = None
    max_epochs: float | None = Field(default=None, gt=0, le=1e6, exclude_if=lambda epochs: epochs is None)
    allow_local: bool = Field(default=False, exclude_if=lambda allowed: not allowed)
    held_out_documents: int = Field(ge=1, le=100_000)
    sample_mb: Positive
    scan_mb: Positive = 4000
    file_tokens: int = Field(ge=1000, le=64_000_000)
    packing: Literal["auto", "buckets", "chunks", "conversations"] = "auto"  # `init` decides "auto"
    least_bucket: int | None = Field(default=None, ge=2)
    greatest_bucket: int | None = Field(default=None, ge=2)

    @property
    def has_buckets(self) -> bool:
        return self.packing in ("auto", "buckets")


class CurriculumConfig(Schema):
    cycles: int = Field(default=8, ge=1, le=1_000_000)
    growth: float = Field(default=2.0, ge=1, le=1000)
    weights: tuple[Annotated[float, Field(ge=0, le=1e6)], ...] | None = None


class SeedModelConfig(Schema):
    steps: int = Field(ge=0, lt=2**63)


class GrowthConfig(Schema):
    at: tuple[Annotated[float, Field(ge=0, lt=1)], ...] = Field(default=(), max_length=MAX_SPLITS)
    experts: tuple[tuple[Positive, ...], ...] | None = None
    tree: Tree | None = Field(default=None, exclude_if=lambda tree: tree is None)  # no setting: model.experts = "auto"


class TrainingConfig(Schema):
    tokens_per_path: Positive
    batch_size: int = Field(ge=1, le=65_536)
    inner_steps: int = Field(ge=1, le=100_000)
    round_seconds: float = Field(ge=1, le=86_400)
    optimizer: Literal["muon", "adamw"] = "muon"
    schedule: Literal["hold", "cosine"] = "hold"
    learning_rate: float = Field(gt=0, le=1)
    embedding_rate_factor: float = Field(default=1.0, ge=0.01, le=100, exclude_if=lambda factor: factor == 1)
    warmup_steps: int = Field(ge=0)
    weight_decay: float = Field(default=0.1, ge=0, le=1)
    clip_norm: float = Field(default=1.0, gt=0)
    stay_rounds: Positive = 2
    least_rounds: Positive = 64
    trainers_per_path: Positive = 1
    milestones: int = Field(default=10, ge=0, le=100)
    auto: tuple[AutoSetting, ...] = Field(default=(), max_length=16, exclude_if=lambda names: not names)  # for `init`


class OuterConfig(Schema):
    learning_rate: float = Field(default=1.0, gt=0, le=10)
    momentum: float = Field(default=0.25, ge=0, lt=1)
    momentum_quorum: float = Field(default=0.5, ge=0, le=1)
    sqrt_paths: bool = False
    weigh_shards: bool = True
    payload: Encoding = "2bit"


class SwarmConfig(Schema):
    cell_size: int = Field(default=8, ge=2, le=MAX_CELL_SIZE)
    access: Literal["ticket", "open", "invited"] = "ticket"
    screening: bool = True


class Config(Schema):
    seed: int = Field(default=0, ge=0, lt=2**32)
    model: ModelConfig
    data: DataConfig
    curriculum: CurriculumConfig = CurriculumConfig()
    seed_model: SeedModelConfig
    router: RouterConfig = RouterConfig()
    growth: GrowthConfig = GrowthConfig()
    training: TrainingConfig
    outer: OuterConfig = OuterConfig()
    swarm: SwarmConfig = SwarmConfig()

    @property
    def tree(self) -> Tree | None:
        """The nested clusters, if the logs choose how far the run splits.

        Then `training` describes the one path that the run starts with, and not those after the last split.
        """
        return self.growth.tree if self.growth.tree and self.growth.tree.finding == "splits" else None

    @property
    def is_shape_pending(self) -> bool:
        return bool(self.growth.tree and self.growth.tree.finding == "pending")

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The number of experts in each level, before each split and after the last."""
        if self.tree or self.is_shape_pending:
            return tuple((size,) for size in (self.tree or Tree()).sizes)
        final = self.model.experts
        return (*(self.growth.experts or [(1,) * len(final)] * bool(self.growth.at)), final)

    @property
    def path_counts(self) -> list[int]:
        """The number of paths before each split and after the last."""
        return [math.prod(shape) for shape in self.shapes]

    @property
    def whole_tokens(self) -> int:
        """The run's length, in tokens of all paths together."""
        return self.training.tokens_per_path * self.described_paths

    @property
    def described_paths(self) -> int:
        """The number of paths that `training`'s settings for each path are meant for."""
        return 1 if self.tree else self.model.path_count

    @property
    def step_tokens(self) -> int:
        return self.training.batch_size * self.model.context

    @property
    def is_chat(self) -> bool:
        """Whether the token files hold rows of whole conversations, with marks."""
        return self.data.packing == "conversations"

    @property
    def token_bytes(self) -> int:
        """The size of a token in a token file."""
        return 4 if self.is_chat else self.model.token_bytes

    def packed_as(self, packing: Literal["chunks", "conversations"]) -> Self:
        """Return these settings with a packing that has no buckets."""
        data = self.data.model_copy(update={"packing": packing, "least_bucket": None, "greatest_bucket": None})
        return self.model_copy(update={"data": data, "curriculum": CurriculumConfig()})

    @property
    def buckets(self) -> tuple[int, ...]:
        """The lengths of training sequences, shortest first."""
        if not self.data.has_buckets:
            return (self.model.context,)
        greatest = self.data.greatest_bucket or self.model.context
        least = self.data.least_bucket or min(LEAST_BUCKET, greatest)
        return tuple(1 << power for power in range(least.bit_length() - 1, greatest.bit_length()))

    @property
    def bucket_weights(self) -> tuple[float, ...]:
        return self.curriculum.weights or (1.0,) * len(self.buckets)

    @property
    def least_document(self) -> int:
        """The fewest tokens that a document must have to be kept."""
        return self.buckets[0] if self.data.has_buckets else 1

    @property
    def least_trained(self) -> int:
        """The length of the shortest bucket that the curriculum trains on."""
        return next(length for length, weight in zip(self.buckets, self.bucket_weights, strict=True) if weight)

    @property
    def round_tokens(self) -> int:
        return self.training.inner_steps * self.step_tokens

    @property
    def has_short_rounds(self) -> bool:
        """Whether a round is too short for a loss probe to count against its change."""
        return self.training.inner_steps * self.training.batch_size < LEAST_ROUND_SEQUENCES

    @property
    def probes_changes(self) -> bool:
        """Whether trainers run loss probes. On a base, one that can't count against anyone isn't worth its cost."""
        return self.swarm.screening and not (self.model.base and self.has_short_rounds)

    @property
    def token_cap(self) -> int:
        """The most tokens that one contribution may declare."""
        return MOST_TIMES_USUAL * self.round_tokens

    @model_validator(mode="after")
    def _check(self) -> Self:
        trainers = self.training.trainers_per_path * self.described_paths
        if trainers > MAX_COMMIT_INPUTS:
            raise ValueError(
                f"training.trainers_per_path makes {trainers:,} trainers; the limit is {MAX_COMMIT_INPUTS:,}"
            )
        step = self.model.context if "batch_size" in self.training.auto else self.step_tokens
        if self.training.tokens_per_path < step:
            raise ValueError(
                f"training.tokens_per_path ({self.training.tokens_per_path:,}) must be at least one step, "
                f"which is {step:,} tokens"
            )
        if self.model.embedding == "frozen" and self.training.embedding_rate_factor != 1:
            raise ValueError("the embedding is frozen, so leave training.embedding_rate_factor out")
        if self.data.allow_local and self.outer.weigh_shards:
            raise ValueError("with data.allow_local the shards' sizes aren't known; set outer.weigh_shards=false")
        return self

    @model_validator(mode="after")
    def _check_growth(self) -> Self:
        if self.tree or self.is_shape_pending:
            return self._check_auto_shape()
        if len(self.shapes) != len(self.growth.at) + 1 or list(self.growth.at) != sorted(self.growth.at):
            raise ValueError("growth.at needs rising shares, and growth.experts the experts before each of them")
        for few, many in pairwise(self.shapes):
            if few == many or len(few) != len(many) or any(new % old for old, new in zip(few, many, strict=True)):
                raise ValueError(
                    f"{list(few)} experts can't split into {list(many)}: each level needs a multiple of what it had, "
                    "and some must get more. Choose other experts"
                )
        return self

    def _check_auto_shape(self) -> Self:
        model, router = self.model, self.router
        fixed: dict[str, object] = {
            "growth.experts": self.growth.experts or model.experts != self.shapes[-1],
            "model.embedding": model.embedding in ("shared", "private"),
            "router.overlap": router.overlap > 1,
            "router.mix": router.mix,
        }
        if self.is_shape_pending:  # `reshard` may change these
            fixed |= {"router.kind": router.kind != "kmeans", "router.features": not router.reads_all}
            fixed |= {"router.balance": router.balance}
        if name := next((name for name, is_given in fixed.items() if is_given), None):
            raise ValueError(
                f'{name} needs a fixed shape; leave it out, or give model.experts a list in place of "auto"'
            )
        if len(self.growth.at) > 1 or (self.tree and not self.growth.at):
            raise ValueError('with model.experts = "auto", growth.at is one share: the earliest for a split')
        return self

    @model_validator(mode="after")
    def _check_buckets(self) -> Self:
        bounds = {"data.least_bucket": self.data.least_bucket, "data.greatest_bucket": self.data.greatest_bucket}
        if not self.data.has_buckets and (any(bounds.values()) or self.curriculum != CurriculumConfig()):
            raise ValueError(f'with data.packing = "{self.data.packing}" there are no buckets and no curriculum to set')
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


def flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values of nested tables of settings, under their dotted names."""
    for name, value in table.items():
        yield from flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def sequences_measured(config: Config) -> int:
    """Return how many sequences a trainer scores when it measures held-out loss."""
    share = int(SHARE_OF_A_ROUND * config.training.inner_steps * config.training.batch_size)
    least = LEAST_SEQUENCES
    if config.model.base:
        least = min(least, max(MOST_PROBE_FILES, LEAST_TOKENS_ON_A_BASE // config.model.context))
    return min(max(share, least), MOST_SEQUENCES)
