"""Fork choice between two whole logs. Heads alone say which has more work; the logs say how much of it to believe.

Tokens and dates are each signer's own word. So unless most holders have followed a branch, a key on it is believed only
up to the speed that it had in the history that both share. One that is alone earns nothing for the other's idle time.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import median

from dipaco.averaging.log import Log, outranks
from dipaco.averaging.rules import STALE_AFTER_COMMITS
from dipaco.averaging.tokens import counted_tokens
from dipaco.run.messages import Entry, Head

SPEED_OVER_COMMITS = 2 * STALE_AFTER_COMMITS
SPEED_SLACK = 1.5
EARLIER_ROUNDS = 2  # how long before the fork a contribution's steps may have begun
IDLE_AFTER_ROUNDS = 8
Heads = Mapping[str, Head]
"""What each holder in sight says that it has."""


def wins(log: Log, other: Log, heads: Heads) -> bool:
    """Return whether `log` wins over `other`."""
    fork = log.fork_round(other)
    if fork in (log.round, other.round) or not log.rules.screening:
        return outranks(log.head, other.head)
    ahead, behind = (log, other) if outranks(log.head, other.head) else (other, log)
    if all(entry.body.lock_step for entry in behind.entries[fork:]) or _is_backed(ahead, behind, fork, heads):
        return ahead is log
    if behind.is_complete and _is_backed(behind, ahead, fork, heads):
        return behind is log
    believed, claimed = _believed(ahead, behind, fork, heads)
    overturned = believed < claimed and believed < _believed(behind, ahead, fork, heads)[0]
    return (behind if overturned else ahead) is log


def backers(log: Log, round: int, heads: Heads) -> set[str]:
    """Return the holders that have this log, at least as far as that round."""
    return {peer for peer, head in heads.items() if head.round >= round and log.has(head)}


def backed_round(log: Log, others: Heads) -> int:
    """Return the furthest round to which any of these holders has the log."""
    return max((head.round for head in others.values() if log.has(head)), default=0)


def others_than(source: str | None, log: Log, heads: Heads) -> dict[str, Head]:
    """Return the holders that could vouch for the source's log. One with a better head may only have moved on."""
    return {
        peer: head for peer, head in heads.items() if peer != source and head.round and not outranks(head, log.head)
    }


def _is_backed(log: Log, rival: Log, fork: int, heads: Heads) -> bool:
    """Return whether as many holders have the log as its rival, and one of them has no work of its own in it."""
    ours, signers = backers(log, fork + 1, heads), {each.signer for each in log.contributions_after(fork)}
    return not ours <= signers and len(ours) >= len(backers(rival, fork + 1, heads))


def _believed(log: Log, rival: Log, fork: int, heads: Heads) -> tuple[int, int]:
    """Return the tokens after the fork that we believe, and those that the log counts."""
    rules, shared, branch = log.rules, log.entries[max(0, fork - SPEED_OVER_COMMITS) : fork], log.entries[fork:]
    forked_ms = max([rules.policy.run.body.created_ms, *(entry.body.time_ms for entry in shared)])
    tokens, made_ms, by_train = Counter[str](), defaultdict[str, list[int]](list), 0
    for entry in branch:
        for key, count, time_ms in _work_in(log, entry):
            if entry.body.lock_step:
                by_train += count
            else:
                tokens[key] += count
                made_ms[key].append(time_ms)
    speeds, least = _speeds(log, shared), rules.config.round_tokens / rules.round_ms
    typical, believed = median(speeds.values() or [0]), by_train
    proposers = {entry.signer for entry in branch}  # anyone can copy another's contribution into a branch
    began_ms = {key: time_ms for entry in shared for key, _, time_ms in _work_in(log, entry)}
    for key, times in made_ms.items():
        end = max(times)
        start = max(began_ms.get(key, min(times) - rules.round_ms), forked_ms - EARLIER_ROUNDS * rules.round_ms)
        if proposers == {key} and backers(log, fork + 1, heads) <= {key}:
            start += _idle_ms(key, shared, rival.entries[fork:], forked_ms, range(start, end), rules.round_ms)
        speed = max(least, SPEED_SLACK * speeds.get(key, typical))
        believed += min(tokens[key], int(speed * max(0, end - start)))
    return believed, by_train + tokens.total()


def _work_in(log: Log, entry: Entry) -> list[tuple[str, int, int]]:
    """Return the key, counted tokens and time of each contribution in a commit."""
    commit, rules = entry.body, log.rules.for_commit(entry.body)
    return [
        (each.signer, counted_tokens(rules, commit.usual, each.body), min(each.body.sequence, commit.time_ms))
        for each in entry.contributions
    ]


def _speeds(log: Log, entries: Sequence[Entry]) -> dict[str, float]:
    """Return each key's tokens a millisecond, by the commits' dates, since a key dates its own contributions."""
    merges = defaultdict[str, list[tuple[int, int]]](list)
    for entry in (each for each in entries if not each.body.lock_step):
        for key, tokens, _ in _work_in(log, entry):
            merges[key].append((entry.body.time_ms, tokens))
    return {
        key: sum(tokens for _, tokens in later) / (later[-1][0] - first[0])
        for key, (first, *later) in merges.items()
        if later and later[-1][0] > first[0]
    }


def _idle_ms(key: str, shared: Sequence[Entry], rival: Sequence[Entry], forked_ms: int, span: range, unit: int) -> int:
    """Return how much of a lone key's time lies in long gaps between the rival's commits.

    If it was the module's only trainer, the first gap is the swarm's waiting for it, and isn't held against it. Nor is
    the time since the rival's last commit, if it was training when they parted.
    """
    if any(entry.body.lock_step for entry in rival):
        return 0
    trainers = {each.signer for entry in shared[-1:] for each in entry.contributions}
    times = [entry.body.time_ms for entry in rival]
    times = sorted([*[forked_ms] * (trainers != {key}), *times, *[span.stop] * (key not in trainers)])
    gaps = ((start, end) for start, end in pairwise(times) if end - start > IDLE_AFTER_ROUNDS * unit)
    return sum(max(0, min(end, span.stop) - max(start, span.start)) for start, end in gaps)
