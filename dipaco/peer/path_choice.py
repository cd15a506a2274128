"""Which path a volunteer should train: a pure function of what it knows, with the reason in words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from dipaco.run.schema import hash_of

MUCH_FASTER = 2  # times; less may be noise
SWAP_BEYOND_SHARE = 0.05  # of the work left, by which a slower trainer's path must lag


@dataclass(frozen=True)
class PathView:
    number: int
    tokens_left: int
    trainers: tuple[str, ...]  # the one to stay first, then as they came
    held_share: float = 0  # of its modules, by us
    obstacle: str | None = None  # why it can't be trained now
    unseen: int = 0  # more trainers, out of our sight in a large swarm
    under_way: bool = False  # we train it now, and have its next batch
    shortfall: float = 0  # how many trainers like us its own fall short of their number, by being slower
    useful_crowd: float = math.inf  # more trainers don't finish it sooner

    @property
    def crowd(self) -> int:
        return len(self.trainers) + self.unseen

    @property
    def strength(self) -> float:
        return self.crowd - self.shortfall


@dataclass(frozen=True)
class Choice:
    path: int | None
    reason: str


def relative_speed(theirs: int, ours: int) -> float:
    """At most 1, as a claim of great speed must keep nobody away. One of 0 is not known yet."""
    return theirs / ours if 0 < MUCH_FASTER * theirs <= ours else 1


def in_order_of_stay(speeds: dict[str, int]) -> tuple[str, ...]:
    """Given in the order of arrival. A much faster trainer that comes takes the path over, and the others may move."""
    first, fastest = next(iter(speeds), ""), max(speeds, key=speeds.__getitem__, default="")
    takes_over = speeds and relative_speed(speeds[first], speeds[fastest]) < 1
    return tuple(sorted(speeds, key=lambda peer: peer != fastest) if takes_over else speeds)


def choose_path(me: str, paths: Sequence[PathView], stayed_enough: bool, round_tokens: int, random: Random) -> Choice:
    unfinished = [path for path in paths if path.tokens_left > 0]
    current = next((path for path in unfinished if me in path.trainers and not path.obstacle), None)
    others = [path for path in unfinished if me not in path.trainers and not path.obstacle]
    vacant = [path for path in others if not path.crowd]
    # One more trainer would only overshoot a path that its own trainers finish within two rounds.
    needy = [path for path in others if path.tokens_left > 2 * min(path.strength, path.useful_crowd) * round_tokens]
    if current is None:
        if vacant or needy:
            reason = "it has no trainer" if vacant else "it has the most work for each trainer"
            return Choice(_draw(vacant or needy, 0, random), reason)
        ours = next((path for path in unfinished if path.under_way), None)
        if ours and any(path.obstacle for path in unfinished):
            return Choice(ours.number, "nothing else is in reach")
        return Choice(None, _why_idle(unfinished))
    surplus = sorted((peer for path in unfinished for peer in path.trainers[1:]), key=hash_of)
    if me in surplus[: len(vacant)]:
        furthest_behind = sorted(vacant, key=lambda path: -path.tokens_left)
        return Choice(furthest_behind[surplus.index(me)].number, "it has no trainer, and ours has several")
    if stayed_enough and current.trainers[-1] == me:  # one leaves at a time, so there is no rush
        load = current.tokens_left / current.strength
        gap = max(2 * round_tokens, SWAP_BEYOND_SHARE * current.tokens_left)
        lagging = [path for path in needy if 0 < path.strength < 1 and _load_with_us(path) > load + gap]
        if behind := [
            path for path in (needy if current.crowd > 1 else vacant + lagging) if _load_with_us(path) > load
        ]:
            return Choice(_draw(behind, load, random), "it is further behind")
    return Choice(current.number, "it still needs us")


def _load_with_us(path: PathView) -> float:
    return path.tokens_left / (path.strength + 1)


def _draw(paths: Sequence[PathView], floor: float, random: Random) -> int:
    weights = [(_load_with_us(path) - floor) * (1 + path.held_share) for path in paths]
    return random.choices(paths, weights)[0].number


def _why_idle(unfinished: Sequence[PathView]) -> str:
    obstacle = next((path.obstacle for path in unfinished if path.obstacle), None)
    return obstacle or ("others are finishing the last rounds" if unfinished else "every path has its tokens")
