"""Rule 4: what each input weighs in a merge, and how many tokens it counts for.

All of it follows from signed headers and the log, in integers and single IEEE 754 operations, so every holder gets
the same bits. A payload's norm is in its header, and is checked when the payload arrives.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_high, median_low

from dipaco.averaging.rules import Rules
from dipaco.run.bundle import Input, contributions_in
from dipaco.run.messages import Contribution, Usual
from dipaco.run.signed import Signed

CLIP_FACTOR = 1.5  # times the usual norm
NEW_KEY_CLIP_FACTOR = 1.1
MOST_DRIFT = 2  # of the usual norm from its history, unless a quorum agrees
QUORUM = 3
TOKEN_SLACK = 1.5
ESTABLISHED_AFTER = 3  # merged contributions
LEAST_SHARE_OF_CEILING = 1e-3

Work = Signed[Contribution]


@dataclass(frozen=True)
class Weighing:
    usual: Usual
    weights: tuple[float, ...]


def weigh(
    rules: Rules,
    inputs: Sequence[Input],
    history: Sequence[Usual],
    is_established: Callable[[Work], bool],
    crowd_tokens: Mapping[int, int] | None = None,
) -> Weighing:
    """A partial merge has only some of a path's trainers, so `crowd_tokens` says what the whole crowd will bring."""
    works = contributions_in(*inputs)
    established = [each for each in works if is_established(each)]
    usual = _usual(rules, works, established, history)
    tokens = {each: counted_tokens(rules, usual, each.body) for each in works}
    if rules.screening:
        tokens |= _limit_newcomers(rules, tokens, established)
    shares = _shares(rules, inputs, tokens, crowd_tokens or {})
    kept = [kept_share(rules, usual, each, any(map(is_established, contributions_in(each)))) for each in inputs]
    return Weighing(usual, tuple(share * part for share, part in zip(shares, kept, strict=True)))


def counted_tokens(rules: Rules, usual: Usual, work: Contribution) -> int:
    """Unusually many tokens count as far as the change bears them out: it grows at least with their square root.

    The measure is the round's best, so one honest trainer is enough to show up any number who only inflate.
    """
    if work.tokens <= usual.tokens or not rules.screening:
        return work.tokens
    ratio = min(max(1, work.norm / usual.best_norm), work.tokens)
    borne_out = int(usual.tokens * ratio * ratio)
    return work.tokens if work.tokens <= TOKEN_SLACK * borne_out else borne_out


def kept_share(rules: Rules, usual: Usual, offered: Input, established: bool) -> float:
    """What clipping leaves of an input."""
    if not rules.screening:
        return 1.0
    pace = _pace(rules, usual) * (CLIP_FACTOR if established else NEW_KEY_CLIP_FACTOR)
    limit = max(
        min(pace * _span(rules, counted_tokens(rules, usual, each.body)), _ceiling(rules, each.body))
        for each in contributions_in(offered)
    )
    return limit / max(limit, offered.body.norm)


def is_impossible(rules: Rules, work: Contribution) -> bool:
    """Clipping alone would let such changes set the usual norm, in a module that only their authors train."""
    return work.norm > 2 * _reach(rules, max(work.steps, rules.config.training.inner_steps))


def _usual(rules: Rules, works: Sequence[Work], established: Sequence[Work], history: Sequence[Usual]) -> Usual:
    """Medians, in which recent commits have one vote together, and new keys none unless they are alone."""
    voters = [each.body for each in established or works]
    counts = [max(each.tokens, rules.least_usual_tokens) for each in voters]
    ceilings = (_ceiling(rules, each) for each in voters)
    paces = [
        min(max(each.norm, LEAST_SHARE_OF_CEILING * ceiling), ceiling) / _span(rules, each.tokens)
        for each, ceiling in zip(voters, ceilings, strict=True)
    ]
    if history:
        before = median_high(_pace(rules, each) for each in history)
        tokens, pace = int(median([*counts, median_high(each.tokens for each in history)])), _middle([*paces, before])
        if len(established) < QUORUM:
            pace = min(max(pace, before / MOST_DRIFT), before * MOST_DRIFT)
    else:
        tokens, pace = median_low(counts), median_low(paces)
    tokens = min(tokens, rules.config.round_tokens)
    return Usual(tokens=tokens, norm=pace * _span(rules, tokens), best_norm=max(pace, *paces) * _span(rules, tokens))


def _middle(votes: Sequence[float]) -> float:
    """Too low a limit only slows training. But a lone trainer must be able to raise it."""
    return median_low(votes) if len(votes) > 2 else median(votes)


def _span(rules: Rules, tokens: int) -> float:
    """A change grows with about the 3/4 power of its tokens. A short one also carries what rounding held back."""
    tokens = max(tokens, rules.least_usual_tokens)
    return math.sqrt(tokens * math.sqrt(tokens))


def _pace(rules: Rules, usual: Usual) -> float:
    return usual.norm / _span(rules, usual.tokens)


def _ceiling(rules: Rules, work: Contribution) -> float:
    """It bounds a module's first commit too."""
    return _reach(rules, max(work.tokens, rules.least_usual_tokens) / rules.config.step_tokens)


def _reach(rules: Rules, steps: float) -> float:
    """The norm of moving every weight by the peak rate in every step."""
    return max(rules.peak_rate * steps * math.sqrt(rules.size), 1e-30)


def _limit_newcomers(rules: Rules, tokens: Mapping[Work, int], established: Sequence[Work]) -> dict[Work, int]:
    """On each path, new keys together weigh no more than the others, or than one full round if that is more."""
    old = tokens_by_path({each: tokens[each] for each in established})
    newcomers = {each: tokens[each] for each in tokens.keys() - set(established)}
    new = tokens_by_path(newcomers)
    allowed = {path: min(new[path], max(old[path], rules.config.round_tokens)) for path in new}
    return {each: max(1, count * allowed[each.body.path] // new[each.body.path]) for each, count in newcomers.items()}


def _shares(
    rules: Rules, inputs: Sequence[Input], tokens: Mapping[Work, int], crowds: Mapping[int, int]
) -> list[float]:
    """Trainers of a path share by tokens. Paths share by shard size times the part of a full round that they did."""
    full = rules.config.round_tokens
    divisors = {path: max(full, done, crowds.get(path, 0)) for path, done in tokens_by_path(tokens).items()}
    # Integers until the one division, so nothing depends on the order of a sum.
    common = math.lcm(*divisors.values())
    worth = {path: rules.shard_tokens[path] * (common // divisor) for path, divisor in divisors.items()}
    says = [sum(worth[work.body.path] * tokens[work] for work in contributions_in(each)) for each in inputs]
    total = sum(says)
    return [say / total for say in says]


def tokens_by_path(tokens: Mapping[Work, int]) -> Counter[int]:
    sums: Counter[int] = Counter()
    for work, count in tokens.items():
        sums[work.body.path] += count
    return sums
