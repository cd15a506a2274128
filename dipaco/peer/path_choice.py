"""Which path a volunteer should train. `choose_path` is a pure function, and `PathChooser` gathers its inputs."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from random import Random

from dipaco.averaging.log import head_order
from dipaco.averaging.reputation import Reputation
from dipaco.averaging.rules import Rules
from dipaco.peer.context import NodeContext
from dipaco.peer.fetcher import BlobFetcher
from dipaco.peer.membership import Membership
from dipaco.peer.progress import RunProgress
from dipaco.peer.replicas import Replicas
from dipaco.peer.text_supply import NO_TEXT_LEFT, TextSupply
from dipaco.run.cells import Cell
from dipaco.run.schema import hash_of

MUCH_FASTER = 2  # times; less may be noise
SWAP_BEYOND_SHARE = 0.05  # of the work left, by which a slower trainer's path must lag


@dataclass(frozen=True)
class PathView:
    """What a volunteer knows of one path when it chooses."""

    number: int
    tokens_left: int
    trainers: tuple[str, ...]  # the one to stay first, then as they came
    replica_share: float = 0  # of its modules, the share that we hold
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
        """Its trainers, counted in trainers as fast as we are."""
        return self.crowd - self.shortfall


@dataclass(frozen=True)
class Choice:
    path: int | None
    reason: str


def relative_speed(theirs: int, ours: int) -> float:
    """Return a trainer's speed as a share of ours, or 1 unless it is known to be much slower.

    It is never more, as a claim of great speed must keep nobody away.
    """
    return theirs / ours if 0 < MUCH_FASTER * theirs <= ours else 1


def in_order_of_stay(speeds: dict[str, int]) -> tuple[str, ...]:
    """Order a path's trainers, given as they came, by who stays longest. A much faster one takes the path over."""
    first, fastest = next(iter(speeds), ""), max(speeds, key=speeds.__getitem__, default="")
    takes_over = speeds and relative_speed(speeds[first], speeds[fastest]) < 1
    return tuple(sorted(speeds, key=lambda peer: peer != fastest) if takes_over else speeds)


def choose_path(me: str, paths: Sequence[PathView], stayed_enough: bool, round_tokens: int, random: Random) -> Choice:
    """Choose a path without a trainer, or else one with much work for each. Keep ours unless another lags behind it."""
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
    """Draw a path at random, favouring those with much work for each trainer and those whose modules we hold."""
    weights = [(_load_with_us(path) - floor) * (1 + path.replica_share) for path in paths]
    return random.choices(paths, weights)[0].number


def _why_idle(unfinished: Sequence[PathView]) -> str:
    obstacle = next((path.obstacle for path in unfinished if path.obstacle), None)
    return obstacle or ("others are finishing the last rounds" if unfinished else "every path has its tokens")


class PathChooser:
    def __init__(
        self,
        context: NodeContext,
        reputation: Reputation,
        membership: Membership,
        fetcher: BlobFetcher,
        replicas: Replicas,
        progress: RunProgress,
        supply: TextSupply,
    ) -> None:
        self.supply = supply
        self._context, self._folder = context, context.folder
        self._reputation = reputation
        self._peer_table, self._placement = membership.peer_table, membership.placement
        self._fetcher = fetcher
        self._replicas = replicas
        self._progress = progress
        self._rules = Rules.of(context.folder.phase, next(iter(context.folder.modules)))
        self._passed_over: dict[int, float] = {}  # until when

    def choose(self, under_way: int | None, our_speed: int, stayed_enough: bool) -> Choice:
        """Choose a path, if possible one for which we have own text. Call it only while the node sees the whole run.

        How much text a path has plays no part, as everyone sees the choice.
        """
        context, views = self._context, self._views(under_way, our_speed)

        def choose_among(has_text: Callable[[int], bool]) -> Choice:
            ours = [v if has_text(v.number) else replace(v, obstacle=NO_TEXT_LEFT, under_way=False) for v in views]
            return choose_path(context.id, ours, stayed_enough, context.config.round_tokens, context.host.random)

        own = choose_among(self.supply.has_own)
        return choose_among(self.supply.has_any) if own.path is None else own

    def pass_over(self, path: int) -> None:
        """Avoid a path for a while: its data couldn't be fetched, whatever the heartbeats say."""
        self._passed_over[path] = self._context.now() + self._rules.patience_seconds

    def _views(self, under_way: int | None, our_speed: int) -> list[PathView]:
        folder, replicas, now = self._folder, self._replicas, self._context.now()
        trainers = defaultdict[int | None, dict[str, int]](dict)
        # A path whose trainer gets nothing merged needs another, who can also watch its modules.
        idle = self._reputation.reported.union(*(each.holder.absent for each in replicas.values())) - {self._context.id}
        for peer, beat in sorted(self._peer_table.live.items(), key=lambda pair: (pair[1].path_since_ms, pair[0])):
            if peer not in idle and not self._reputation.is_doubted(peer):
                trainers[beat.path][peer] = our_speed if peer == self._context.id else beat.tokens_per_second
        files = None if self._placement.crowded or self._fetcher.mirrors.usable else self._peer_table.file_coverage()[0]
        out_of_reach = {module for module in folder.modules if not replicas.can_hold(module)}
        out_of_reach |= {module for module, each in replicas.items() if each.holder.cut_off(now) and not each.training}
        crowds = {module: self._crowds(module) for module in folder.modules}
        return [
            PathView(
                number=number,
                tokens_left=folder.phase.tokens_at(number, folder.phase.target - tokens),
                trainers=in_order_of_stay(trainers[number]),
                replica_share=sum(module in replicas for module in path.modules) / len(path.modules),
                obstacle=self._obstacle(number, out_of_reach, files),
                unseen=max(0, min(crowds[module].get(number, 0) for module in path.modules) - len(trainers[number])),
                under_way=number == under_way,
                shortfall=sum(1 - relative_speed(speed, our_speed) for speed in trainers[number].values()),
                useful_crowd=self._rules.useful_to(number) / folder.config.round_tokens,
            )
            for number, (path, tokens) in enumerate(zip(folder.topology.paths, self._progress.by_path(), strict=True))
        ]

    @cached_property
    def _data_bits(self) -> list[int]:
        """Each path's token files, as bits like those in heartbeats."""
        numbers, index, phase = self._fetcher.file_numbers, self._folder.index, self._folder.phase
        return [
            sum({1 << numbers[blob.id] for shard in phase.shards_of(path) for blob in index.files_of(shard)})
            for path in range(phase.paths)
        ]

    def _crowds(self, module: str) -> Mapping[int, int]:
        """Return each path's trainers by the module's last commit. It is empty unless some are out of sight."""
        root = [self._peer_table.holdings(module)[peer] for peer in self._peer_table.members(Cell(module))]
        return max(root, key=lambda each: (each.height > 0, head_order(each.head))).crowds if root else {}

    def _obstacle(self, number: int, out_of_reach: set[str], files: int | None) -> str | None:
        """Return why a path can't be trained now, if it can't."""
        path, patience = self._folder.topology.paths[number], self._rules.patience_seconds
        if module := next((module for module in path.modules if module in out_of_reach), None):
            return f"no node in reach has {module}; after {patience:.0f} s it goes on from the best state in reach"
        if files is not None and not self.supply.has_own(number) and self._data_bits[number] & ~files:
            if self._fetcher.mirrors.exist:
                return f"no live node has all the data of path {path.name}, and no mirror works"
            return f"no live node has all the data of path {path.name}; a bootstrap node with the shards must return"
        if self._context.now() < self._passed_over.get(number, 0):
            return f"no node in reach gave us the data of path {path.name}; check this machine's connection"
        return None
