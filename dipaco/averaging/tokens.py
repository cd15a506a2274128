"""Token accounting: how many of a contribution's tokens count, and what a log's add up to for each path and key.

Every holder must get the same numbers, so there are only integers and single IEEE 754 operations here.
"""

from collections.abc import Mapping, Sequence

from dipaco.averaging.rules import Rules
from dipaco.run.config import MOST_TIMES_USUAL, Config
from dipaco.run.messages import Contribution, Usual

TOKEN_SLACK = 2.5
TOKEN_SLACK_OF_RULES_1 = 1.5
LEADING_SHARE = 4  # a trainer with one in so many of a path's tokens is more than one of a crowd
HISTORY_LAG_ROUNDS = 4  # the usual norm is about so old
LEAST_RATE = 0.01


def counted_tokens(rules: Rules, usual: Usual, work: Contribution) -> int:
    """Unusually many tokens count as far as the change bears them out: it grows at least with their cube root.

    The measure is the round's best, so one honest trainer is enough to show up any number who only inflate.
    """
    if work.tokens <= usual.tokens or not rules.screening:
        return work.tokens
    ratio = min(max(1, work.norm / usual.best_norm / usual.rates.get(work.path, 1)), work.tokens)
    if rules.version == 1:
        borne_out = int(usual.tokens * ratio * ratio)
        return work.tokens if work.tokens <= TOKEN_SLACK_OF_RULES_1 * borne_out else borne_out
    borne_out = int(usual.tokens * ratio * ratio * ratio)
    return min(work.tokens if work.tokens <= TOKEN_SLACK * borne_out else borne_out, MOST_TIMES_USUAL * usual.tokens)


def advance_of(rules: Rules, counted: Sequence[int]) -> int:
    """By one path's contributions to one commit. A crowd beyond the useful one makes the step better, not longer.

    One trainer's steps follow each other, so the crowd never leaves a fast trainer with less than it does alone.
    """
    total, most = sum(counted), max(counted)
    if rules.version == 1:
        return total
    return min(total, max(rules.useful_tokens, most if LEADING_SHARE * most >= total else 0))


def estimated_advance(rules: Rules, ours: int, crowd: float) -> int:
    """By our tokens, if all of the path's trainers together do `crowd` times as many."""
    return min(int(crowd * ours), max(rules.useful_tokens, ours if crowd <= LEADING_SHARE else 0))


def relative_rates(rules: Rules, progress: Mapping[int, int], works: Sequence[Contribution]) -> dict[int, float]:
    """Each path's inner rate during this work, as a share of the highest that the module has lately seen.

    A path that warms up or decays makes smaller changes than the others, with as many tokens.
    """
    config, lag, rates = rules.config, HISTORY_LAG_ROUNDS * rules.useful_tokens, {}
    highest = max(_decay(config, done - lag) for done in progress.values())
    for path in sorted({each.path for each in works}):
        start = progress[path]
        end = start + advance_of(rules, [each.tokens for each in works if each.path == path])
        mean = (_warmth(config, start) * _decay(config, start) + _warmth(config, end) * _decay(config, end)) / 2
        if mean < highest:
            rates[path] = max(mean / highest, LEAST_RATE)
    return rates


def _warmth(config: Config, done: int) -> float:
    return min(1.0, (done / config.step_tokens + 1) / (config.training.warmup_steps + 1))


def _decay(config: Config, done: int) -> float:
    """As in `model/schedule.py`, but a cubic stands for the cosine, whose last bit differs between machines."""
    left = min(max(0.0, 1 - done / config.training.tokens_per_path), 1.0)
    return left * left * (3 - 2 * left) if config.training.schedule == "cosine" else min(1.0, 2 * left)
