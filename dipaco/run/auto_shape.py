"""When a run with `model.experts = "auto"` may split, and how to say so. docs/design/choices.md has the trials."""

import math
from collections.abc import Sequence

from dipaco.run.config import Config, GrowthConfig
from dipaco.run.tree import MAX_TREE_PATHS, Finding, Tree

EARLIEST_SHARE = 0.5  # of the run, unless growth.at gives another
LATEST_SHARE = 0.8  # after that, the paths would have too little time
LEAST_WINDOW = 0.1  # between the two
SATURATED_TOKENS = 10  # for each trained parameter. Until then, one path gains more from everyone's work
_STAYS = {
    "alike": "its text has no kinds that differ enough for paths to pay",
    "short": f"paths pay only after {SATURATED_TOKENS} tokens for each trained parameter, and it is too short for that",
    "few rounds": "it has too few rounds for several paths to get training.least_rounds each",
    "uneven": "a small kind of text would be learned by heart, lack held-out documents, or take too much of the work",
    "own text": "volunteers bring their own text, whose kinds nobody knows",
}


def earliest_share(config: Config) -> float:
    saturated = SATURATED_TOKENS * config.model.trainable_parameters / config.whole_tokens
    return max(min(config.growth.at, default=EARLIEST_SHARE), math.ceil(100 * saturated) / 100)


def useful_crowd(config: Config) -> int:
    """Return how many volunteers shorten the run. With more paths than that, each would get too few outer steps."""
    return config.whole_tokens // (config.training.least_rounds * config.round_tokens)


def epochs_around_the_split(config: Config, corpus_tokens: float) -> tuple[float, float]:
    """Return how often the corpus is read before the last split, and how often after it."""
    at = earliest_share(config) if config.is_shape_pending else max(config.growth.at, default=0)
    epochs = config.whole_tokens / corpus_tokens
    return epochs * at, epochs * (1 - at)


def most_epochs(config: Config, shard_tokens: Sequence[float], shares: Sequence[int]) -> float:
    """Return how often the most read shard is read, before the split and after it, with these shares of the work."""
    before, after = epochs_around_the_split(config, whole := sum(shard_tokens))
    return before + after * whole / sum(shares) * max(
        work / own for work, own in zip(shares, shard_tokens, strict=True)
    )


def obstacle(config: Config) -> Finding | None:
    """Return why these settings can't split, whatever the text is."""
    if config.data.allow_local:
        return "own text"
    if earliest_share(config) > max(LATEST_SHARE - LEAST_WINDOW, *config.growth.at, 0):
        return "short"
    return "few rounds" if useful_crowd(config) < 2 else None


def with_tree(config: Config, tree: Tree) -> Config:
    at = (earliest_share(config),) if tree.finding == "splits" else ()
    model = config.model.model_copy(update={"experts": (len(tree.parents),)})
    return config.model_copy(update={"model": model, "growth": GrowthConfig(at=at, tree=tree)})


def describe_plan(config: Config) -> str | None:
    """Say what shape a run will take and why, as far as that is known before it trains. None if the shape is fixed."""
    tree = config.growth.tree
    if tree is None or (not config.tree and config.model.path_count > 1):  # `grow --experts` has given it one
        return None
    if (finding := obstacle(config) or "pending" if tree.finding == "pending" else tree.finding) in _STAYS:
        return f"It stays one path: {_STAYS[finding]}."
    at = config.growth.at[0] if config.tree else earliest_share(config)
    if at >= LATEST_SHARE:
        return f"It stays one path: growth.at is {at:g}, and from {LATEST_SHARE:g} on a split wouldn't pay."
    start = f"It trains one path until {at:.0%} of its tokens, and then splits as far as its volunteers allow"
    start += f" (if a round ends before {LATEST_SHARE:.0%})" * (at > LATEST_SHARE - LEAST_WINDOW + 1e-9)
    if not config.tree:
        most = min(useful_crowd(config), MAX_TREE_PATHS)
        return f"{start}, into {most} paths at most, if `init` finds unlike kinds of text."
    return (
        f"{start}, up to its {tree.sizes[-1]} kinds of text. A split takes {tree.least_crowd} volunteers, "
        f"and the deepest {sum(tree.needs_of(tree.sizes[-1]))}."
    )
