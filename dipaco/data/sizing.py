"""Derives settings from the corpus for `init`: the packing, and the length of a run on little text."""

import math
from collections.abc import Sequence

from dipaco.data.packing import decompose
from dipaco.data.rows import packed, pieces_of
from dipaco.data.splits import Splits
from dipaco.data.tokenizer import Tokenizer, Tokens, in_batches
from dipaco.run.auto_settings import with_auto_settings
from dipaco.run.config import LEAST_ROUND_SEQUENCES, Config

SAMPLE_CHARACTERS = 250_000
MOST_CUT = 0.1  # of the tokens
LEAST_IN_FULL_CONTEXT = 0.01  # or the model would be used at positions that it has hardly trained on
MOST_WARMUP = 0.25  # of a shortened run
LEAST_ROUNDS = 10  # or a scheduled split could come after the last one


def sized_for_corpus(config: Config, tokenizer: Tokenizer, splits: Splits, corpus_tokens: int) -> Config:
    """Return the config with `data.packing = "auto"`, `training.auto` and `data.max_epochs` applied, and so gone."""
    some = next(in_batches(splits.sample, SAMPLE_CHARACTERS))
    documents = tokenizer.encode(some)
    lengths = list(map(len, documents))
    if config.data.packing == "auto":
        config = _with_packing(config, lengths)
    held_out = splits.characters_held_out * sum(lengths) / sum(map(len, some))
    kept = _stored_tokens(config, documents) / max(1, sum(lengths))
    return sized_for_tokens(config, kept * (corpus_tokens - held_out))


def follows_corpus(config: Config) -> bool:
    """Return whether the amount of text may change the run's length."""
    derived = config.data.max_epochs is not None or "tokens_per_path" in config.training.auto
    return derived and not config.data.allow_local


def sized_for_tokens(config: Config, tokens: float) -> Config:
    """Return the config for so many tokens of training text."""
    config = with_auto_settings(config, tokens)
    if config.data.max_epochs is None:
        return config
    short = _within_epochs(config, config.data.max_epochs, tokens)
    # Volunteers bring most of the text, and count the passes themselves. Only the seed model has just the sample.
    return config.model_copy(update={"seed_model": short.seed_model}) if config.data.allow_local else short


def _stored_tokens(config: Config, documents: Sequence[Tokens]) -> int:
    """Return the tokens of the sequences that these documents are packed into."""
    lengths, context = list(map(len, documents)), config.model.context
    if config.is_chat:
        return context * len(packed([piece for each in documents for piece in pieces_of(each, context, 0)], context))
    return sum(_pieces(config, lengths) if config.data.has_buckets else lengths)


def _pieces(config: Config, lengths: Sequence[int]) -> list[int]:
    buckets = config.buckets
    return [size for length in lengths for _, size in decompose(length, buckets)]


def _with_packing(config: Config, lengths: Sequence[int]) -> Config:
    """Choose buckets if they keep most tokens and enough sequences fill the context, and otherwise chunks."""
    pieces, tokens, context = _pieces(config, lengths), sum(lengths), config.model.context
    if sum(pieces) >= (1 - MOST_CUT) * tokens and pieces.count(context) * context >= LEAST_IN_FULL_CONTEXT * tokens:
        return config.model_copy(update={"data": config.data.model_copy(update={"packing": "buckets"})})
    return config.packed_as("chunks")


def _within_epochs(config: Config, epochs: float, tokens: float) -> Config:
    """Shorten the run, with its warm-up, rounds and seed model, to at most that many passes over the tokens."""
    training, seed_model, steps_an_epoch = config.training, config.seed_model, tokens / config.step_tokens
    steps = max(1, int(epochs * steps_an_epoch * config.router.overlap / config.model.path_count))
    if steps * config.step_tokens < training.tokens_per_path:
        a_round = max(steps // LEAST_ROUNDS, math.ceil(LEAST_ROUND_SEQUENCES / training.batch_size))
        shorter = {
            "tokens_per_path": steps * config.step_tokens,
            "warmup_steps": min(training.warmup_steps, int(MOST_WARMUP * steps)),
            "inner_steps": min(training.inner_steps, a_round),
        }
        training = training.model_copy(update=shorter)
        seed_model = seed_model.model_copy(update={"steps": min(seed_model.steps, max(1, int(steps_an_epoch)))})
    data = config.data.model_copy(update={"max_epochs": None})
    return config.model_copy(update={"data": data, "training": training, "seed_model": seed_model})
