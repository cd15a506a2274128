"""Rule 4: what each input weighs in a merge.

All of it follows from signed headers and the log, in integers and single IEEE 754 operations, so every holder gets
the same bits. A payload's norm is in its header, and is checked when the payload arrives.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_high, median_low

from dipaco.averaging.rules import Rules
from dipaco.averaging.tokens import counted_tokens, relative_rates
from dipaco.run.messages import Author, Contribution, Input, Usual, author_of, contributions_in
from dipaco.run.signed import Signed

CLIP_FACTOR = 1.5  # times the usual norm
NEW_KEY_CLIP_FACTOR = 1.1
MOST_DRIFT = 2  # of the usual norm from its history, unless a quorum agrees
QUORUM = 3
ESTABLISHED_AFTER = 3  # merged contributions
LEAST_SHARE_OF_CEILING = 1e-3

TokensByContribution = Signed[Contribution]


@dataclass(frozen=True)
class Weighing:
    usual: Usual
    weights: tuple[float, ...]


def weigh(
    rules: Rules,
    inputs: Sequence[Input],
    history: Sequence[Usual],
    progress: Callable[[int], int],
    merges_of: Callable[[Author], int],
    crowd_tokens: Mapping[int, int] | None = None,
) -> Weighing:
    """A partial merge has only some of a path's trainers, so `crowd_tokens` says what the whole crowd will bring."""
    works = contributions_in(*inputs)
    established = [each for each in works if merges_of(author_of(each)) >= ESTABLISHED_AFTER]
    usual = _usual(rules, works, established, history)
    if rules.version > 1 and any(counted_tokens(rules, usual, each.body) < each.body.tokens for each in works):
        done = {path: progress(path) for path in rules.shard_tokens}
        usual = usual.model_copy(update={"rates": relative_rates(rules, done, [each.body for each in works])})
    tokens = {each: _weighed_tokens(rules, usual, each.body) for each in works}
    if rules.screening:
        tokens |= _limit_newcomers(rules, tokens, established)
    if rules.version > 1:
        tokens |= _limit_repeats(rules, tokens, merges_of, crowd_tokens or {})
    shares = _shares(rules, inputs, tokens, crowd_tokens or {})
    old = set(established)
    kept = [kept_share(rules, usual, each, not old.isdisjoint(contributions_in(each))) for each in inputs]
    return Weighing(usual, tuple(share * part for share, part in zip(shares, kept, strict=True)))


def _weighed_tokens(rules: Rules, usual: Usual, work: Contribution) -> int:
    """Credit may be far larger, but a claim of speed buys only so much say."""
    return min(counted_tokens(rules, usual, work), rules.weighed_tokens)


def kept_share(rules: Rules, usual: Usual, offered: Input, established: bool) -> float:
    """What clipping leaves of an input."""
    if not rules.screening:
        return 1.0
    pace = _pace(rules, usual) * (CLIP_FACTOR if established else NEW_KEY_CLIP_FACTOR)
    limit = max(
        min(pace * _span(rules, _weighed_tokens(rules, usual, each.body)), _ceiling(rules, each.body))
        for each in contributions_in(offered)
    )
    return limit / max(limit, offered.body.norm)


def is_impossible(rules: Rules, work: Contribution) -> bool:
    """Clipping alone would let such changes set the usual norm, in a module that only their authors train."""
    return work.norm > 2 * _reach(rules, max(work.steps, rules.config.training.inner_steps))


def _usual(
    rules: Rules,
    works: Sequence[TokensByContribution],
    established: Sequence[TokensByContribution],
    history: Sequence[Usual],
) -> Usual:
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
    tokens = tokens if rules.version == 1 else min(tokens, rules.weighed_tokens)
    return math.sqrt(tokens * math.sqrt(tokens))


def _pace(rules: Rules, usual: Usual) -> float:
    return usual.norm / _span(rules, usual.tokens)


def _ceiling(rules: Rules, work: Contribution) -> float:
    """It bounds a module's first commit too."""
    tokens = min(max(work.tokens, rules.least_usual_tokens), rules.weighed_tokens)
    return _reach(rules, tokens / rules.config.step_tokens)


def _reach(rules: Rules, steps: float) -> float:
    """The norm of moving every weight by the peak rate in every step."""
    return max(rules.peak_rate * steps * math.sqrt(rules.size), 1e-30)


def _limit_newcomers(
    rules: Rules, tokens: Mapping[TokensByContribution, int], established: Sequence[TokensByContribution]
) -> dict[TokensByContribution, int]:
    """On each path, new keys together weigh no more than the others, or than one full round if that is more."""
    old = tokens_by_path({each: tokens[each] for each in established})
    newcomers = {each: tokens[each] for each in tokens.keys() - set(established)}
    new = tokens_by_path(newcomers)
    allowed = {path: min(new[path], max(old[path], rules.config.round_tokens)) for path in new}
    return {each: max(1, count * allowed[each.body.path] // new[each.body.path]) for each, count in newcomers.items()}


def _limit_repeats(
    rules: Rules,
    tokens: Mapping[TokensByContribution, int],
    merges_of: Callable[[Author], int],
    crowds: Mapping[int, int],
) -> dict[TokensByContribution, int]:
    """Where a crowd is too large for its shard, those who came first have the say.

    Taking turns would overfit too, as each trainer's momentum carries the rounds in which it had none.
    """
    says: dict[TokensByContribution, int] = {}
    for path, done in tokens_by_path(tokens).items():
        room = max(1, rules.fresh_tokens(path) * done // max(done, crowds.get(path, 0)))
        crowd = [each for each in tokens if each.body.path == path] if done > room else []
        for each in sorted(crowd, key=lambda each: (-merges_of(author_of(each)), each.body.lane, each.signer)):
            says[each], room = (tokens[each] if room > 0 else 1), room - tokens[each]
    return says


def _shares(
    rules: Rules, inputs: Sequence[Input], tokens: Mapping[TokensByContribution, int], crowds: Mapping[int, int]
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


def tokens_by_path(tokens: Mapping[TokensByContribution, int]) -> Counter[int]:
    sums: Counter[int] = Counter()
    for work, count in tokens.items():
        sums[work.body.path] += count
    return sums
