"""What each input weighs in a merge: its share by tokens and shard size, times what norm clipping leaves of it.

All of it follows from signed headers and the log, in integers and single IEEE 754 operations, so every holder gets
the same bits. A payload's norm is in its header, and is checked when the payload arrives.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_high, median_low

from dipaco.averaging.rules import Rules
from dipaco.averaging.tokens import counted_tokens, highest_decay, relative_rates
from dipaco.run.messages import Author, Contribution, Input, Usual, author_of, contributions_in
from dipaco.run.signed import Signed

CLIP_FACTOR = 1.5  # times the usual norm
NEW_KEY_CLIP_FACTOR = 1.1
MOST_DRIFT = 2  # of the usual norm from its history, unless a quorum agrees
QUORUM = 3
ESTABLISHED_AFTER = 3  # merged contributions
LEAST_SHARE_OF_CEILING = 1e-3


@dataclass(frozen=True)
class Weighing:
    """A merge's weights, and the usual tokens and norm that its inputs were measured against."""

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
    """Weigh a merge's inputs. A partial merge has only some of a path's trainers; `crowd_tokens` is what all bring."""
    works = contributions_in(*inputs)
    established = [each for each in works if merges_of(author_of(each)) >= ESTABLISHED_AFTER]
    done = {path: progress(path) for path in rules.shard_tokens}
    usual = _usual(rules, works, established, history, highest_decay(rules, done) if rules.version > 1 else None)
    if rules.version > 1 and any(counted_tokens(rules, usual, each.body) < each.body.tokens for each in works):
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
    """Return the tokens that weigh in a merge. Credit may be far larger, but a claim of speed buys limited weight."""
    return min(counted_tokens(rules, usual, work), rules.weighed_tokens)


def kept_share(rules: Rules, usual: Usual, offered: Input, established: bool) -> float:
    """Return the share of an input that norm clipping leaves."""
    if not rules.screening:
        return 1.0
    unit_norm = _unit_norm(rules, usual) * (CLIP_FACTOR if established else NEW_KEY_CLIP_FACTOR)
    limit = max(
        min(unit_norm * _growth(rules, _weighed_tokens(rules, usual, each.body)), _ceiling(rules, each.body))
        for each in contributions_in(offered)
    )
    return limit / max(limit, offered.body.norm)


def is_impossible(rules: Rules, work: Contribution) -> bool:
    """Return whether a change is longer than its steps could make it.

    Clipping alone would let such changes set the usual norm, in a module that only their authors train.
    """
    return work.norm > 2 * _longest_norm(rules, max(work.steps, rules.config.training.inner_steps))


def _usual(
    rules: Rules,
    works: Sequence[Signed[Contribution]],
    established: Sequence[Signed[Contribution]],
    history: Sequence[Usual],
    decay: float | None,
) -> Usual:
    """Return the median tokens and norm. Recent commits have one vote together, and new keys none unless alone.

    That vote follows the inner rate down. Otherwise half of a module's trainers could hold the norm at its peak.
    """
    voters = [each.body for each in established or works]
    if rules.version > 1 and not history:  # a step or two of warm-up would get full rounds clipped to a fraction
        voters = [each for each in voters if each.tokens >= rules.least_usual_tokens] or voters
    counts = [max(each.tokens, rules.least_usual_tokens) for each in voters]
    ceilings = (_ceiling(rules, each) for each in voters)
    unit_norms = [
        min(max(each.norm, LEAST_SHARE_OF_CEILING * ceiling), ceiling) / _growth(rules, each.tokens)
        for each, ceiling in zip(voters, ceilings, strict=True)
    ]
    if history:
        before = median_high(
            _unit_norm(rules, each) * (decay / each.decay if decay and each.decay else 1) for each in history
        )
        tokens, unit_norm = (
            int(median([*counts, median_high(each.tokens for each in history)])),
            _middle([*unit_norms, before]),
        )
        if len(established) < QUORUM:
            unit_norm = min(max(unit_norm, before / MOST_DRIFT), before * MOST_DRIFT)
    else:
        tokens, unit_norm = median_low(counts), median_low(unit_norms)
    tokens = min(tokens, rules.config.round_tokens)
    return Usual(
        tokens=tokens,
        norm=unit_norm * _growth(rules, tokens),
        best_norm=max(unit_norm, *unit_norms) * _growth(rules, tokens),
        decay=decay,
    )


def _middle(votes: Sequence[float]) -> float:
    """Return a median that leans low, as a low limit only slows training. A lone trainer can still raise it."""
    return median_low(votes) if len(votes) > 2 else median(votes)


def _growth(rules: Rules, tokens: int) -> float:
    """Return how a change's norm grows with its tokens: by the 3/4 power, with a floor for what rounding held back."""
    tokens = max(tokens, rules.least_usual_tokens)
    tokens = tokens if rules.version == 1 else min(tokens, rules.weighed_tokens)
    return math.sqrt(tokens * math.sqrt(tokens))


def _unit_norm(rules: Rules, usual: Usual) -> float:
    return usual.norm / _growth(rules, usual.tokens)


def _ceiling(rules: Rules, work: Contribution) -> float:
    """Return the largest norm that clipping lets through for so many tokens, even in a module's first commit."""
    tokens = min(max(work.tokens, rules.least_usual_tokens), rules.weighed_tokens)
    return _longest_norm(rules, tokens / rules.config.step_tokens)


def _longest_norm(rules: Rules, steps: float) -> float:
    """Return the norm of moving every weight by the peak rate in every step."""
    return max(rules.peak_rate * steps * math.sqrt(rules.size), 1e-30)


def _limit_newcomers(
    rules: Rules, tokens: Mapping[Signed[Contribution], int], established: Sequence[Signed[Contribution]]
) -> dict[Signed[Contribution], int]:
    """Scale new keys' tokens, so that on each path they weigh no more than the others, or than one full round."""
    old = tokens_by_path({each: tokens[each] for each in established})
    newcomers = {each: tokens[each] for each in tokens.keys() - set(established)}
    new = tokens_by_path(newcomers)
    allowed = {path: min(new[path], max(old[path], rules.config.round_tokens)) for path in new}
    return {each: max(1, count * allowed[each.body.path] // new[each.body.path]) for each, count in newcomers.items()}


def _limit_repeats(
    rules: Rules,
    tokens: Mapping[Signed[Contribution], int],
    merges_of: Callable[[Author], int],
    crowds: Mapping[int, int],
) -> dict[Signed[Contribution], int]:
    """Where a crowd is too large for its shard, keep the tokens of those who came first, and give the rest 1.

    Taking turns would overfit too, as each trainer's momentum carries the rounds in which it had none.
    """
    limited: dict[Signed[Contribution], int] = {}
    for path, done in tokens_by_path(tokens).items():
        room = max(1, rules.fresh_tokens(path) * done // max(done, crowds.get(path, 0)))
        crowd = [each for each in tokens if each.body.path == path] if done > room else []
        for each in sorted(crowd, key=lambda each: (-merges_of(author_of(each)), each.body.lane, each.signer)):
            limited[each], room = (tokens[each] if room > 0 else 1), room - tokens[each]
    return limited


def _shares(
    rules: Rules, inputs: Sequence[Input], tokens: Mapping[Signed[Contribution], int], crowds: Mapping[int, int]
) -> list[float]:
    """Return each input's share of the merge.

    Trainers of a path share by tokens. Paths share by shard size times the part of a full round that they did.
    """
    full = rules.config.round_tokens
    divisors = {path: max(full, done, crowds.get(path, 0)) for path, done in tokens_by_path(tokens).items()}
    # Integers until the one division, so nothing depends on the order of a sum.
    common = math.lcm(*divisors.values())
    worth = {path: rules.shard_tokens[path] * (common // divisor) for path, divisor in divisors.items()}
    parts = [sum(worth[work.body.path] * tokens[work] for work in contributions_in(each)) for each in inputs]
    total = sum(parts)
    return [part / total for part in parts]


def tokens_by_path(tokens: Mapping[Signed[Contribution], int]) -> Counter[int]:
    sums: Counter[int] = Counter()
    for work, count in tokens.items():
        sums[work.body.path] += count
    return sums
