"""Limits how far a few of a module's trainers may lead the rest.

Nothing in a change shows how many tokens made it, as scaling bears out any claim. So a key that claims speed can't be
told from a fast machine. Believed without limit, a few such keys would outweigh the rest and end the run early.
"""

from collections.abc import Iterable, Sequence

from dipaco.averaging.rules import Rules

LEAST_PEERS = 4  # among fewer, everyone is believed
LEADERS = 3  # one in so many is believed only as far as the next
MOST_LEAD = 1.25
SLOWEST_PEER = 2  # round lengths for a round's tokens; slower trainers hold nobody back


def is_peer(rules: Rules, tokens: int, milliseconds: float) -> bool:
    """Return whether a trainer with so many tokens in so long is fast enough for others to be measured against."""
    return milliseconds * rules.config.round_tokens <= SLOWEST_PEER * rules.round_ms * tokens


def most_believed(rules: Rules, tokens_of_peers: Iterable[int]) -> int | None:
    """Return the most tokens of one contribution that weigh and advance a path, if there is a limit."""
    tokens = _first_after_leaders(sorted(tokens_of_peers, reverse=True))
    return int(MOST_LEAD * max(tokens, rules.config.round_tokens)) if tokens else None


def least_step_seconds(rules: Rules, step_seconds: Iterable[float]) -> float:
    """Return the shortest step that may set a module's pace."""
    peers = sorted(each for each in step_seconds if is_peer(rules, rules.config.step_tokens, 1000 * each))
    return (_first_after_leaders(peers) or 0) if rules.screening else 0


def _first_after_leaders(fastest_first: Sequence[float]) -> float | None:
    return fastest_first[len(fastest_first) // LEADERS] if len(fastest_first) >= LEAST_PEERS else None
