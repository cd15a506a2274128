"""Derives a run's loss curve and speed from its logs. Every token passes the first slot once, so only that is read."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from dipaco.averaging.log import Log
from dipaco.averaging.rules import STALL_ROUNDS
from dipaco.run.messages import Contribution, Entry
from dipaco.run.schema import Schema
from dipaco.storage.divergence import HealthReader
from dipaco.storage.progress import phase_of

CURVE_POINTS = 64
SPEED_OVER_ROUNDS = 12
LARGEST_LOSS = 50  # a diverged one has no perplexity that a float can hold


@dataclass(frozen=True)
class PathRound:
    """What one path contributed to one commit. The losses are as its trainers reported them."""

    time_ms: int
    module: str
    round: int
    path: int
    tokens: int
    loss: float | None  # on the run's text; a volunteer doesn't tell that on its own
    held_out_loss: float | None


class CurvePoint(Schema):
    tokens: int  # of all paths, up to here
    loss: float | None
    held_out_perplexity: float | None  # from the mean of the paths' latest held-out losses


def perplexity(loss: float) -> float:
    return math.exp(min(loss, LARGEST_LOSS))


class History:
    """Follows logs as they grow, and reads each commit once."""

    def __init__(self) -> None:
        self._by_commit: dict[str, list[PathRound]] = {}
        self.path_rounds: list[PathRound] = []  # oldest first
        self.health = HealthReader()
        self.rewrites = 0  # how often more than one commit was undone at once

    def follow(self, logs: Mapping[str, Log]) -> "History":
        """Bring the history up to date with these logs."""
        known, self._by_commit, dated = self._by_commit, {}, []
        for entries in (logs[module].entries for module, slot in phase_of(logs).modules.items() if slot == 0):
            latest_ms = 0  # commits of `train` have no time, so they follow the last that has
            for index, commit in enumerate(map(entries.id_at, range(len(entries)))):
                seen = commit in self._by_commit  # modules that were split from one share its commits
                path_rounds = self._by_commit.get(commit) or known.get(commit) or path_rounds_of(entries[index])
                self._by_commit[commit], latest_ms = (
                    path_rounds,
                    max([latest_ms, *(each.time_ms for each in path_rounds)]),
                )
                dated += [] if seen else [((latest_ms, each.round), each) for each in path_rounds]
        self.rewrites += len(known.keys() - self._by_commit.keys()) > 1
        self.path_rounds = [path_round for _, path_round in sorted(dated, key=lambda pair: pair[0])]
        return self

    def curve(self, paths: int, most: int | None = CURVE_POINTS) -> list[CurvePoint]:
        """Return the loss curve. Each point averages a round for every path, or their different losses would zigzag."""
        size = paths * (math.ceil(len(self.path_rounds) / (paths * most)) if most and self.path_rounds else 1)
        points, tokens, held_out = [], 0, dict[int, float]()
        for start in range(0, len(self.path_rounds), size):
            group = self.path_rounds[start : start + size]
            tokens += sum(each.tokens for each in group)
            held_out |= held_out_losses(group)
            latest = perplexity(fmean(held_out.values())) if held_out else None
            points.append(CurvePoint(tokens=tokens, loss=_mean_loss(group), held_out_perplexity=latest))
        return points

    def tokens_per_second(self, now: float, round_seconds: float) -> float | None:
        """Return the run's recent speed, or None while it is too early to tell and once the run has stalled."""
        recent = [each for each in self.path_rounds if each.time_ms / 1000 > now - SPEED_OVER_ROUNDS * round_seconds]
        if len({(each.module, each.round) for each in recent}) == len({each.module for each in recent}):
            return None
        first, last = recent[0].time_ms / 1000, recent[-1].time_ms / 1000
        if last == first or now - last > STALL_ROUNDS * round_seconds:
            return None
        return sum(each.tokens for each in recent if each.time_ms > recent[0].time_ms) / (last - first)


def held_out_losses(path_rounds: Iterable[PathRound]) -> dict[int, float]:
    """Return the latest held-out loss of each path."""
    return {each.path: each.held_out_loss for each in path_rounds if each.held_out_loss is not None}


def path_rounds_of(entry: Entry) -> list[PathRound]:
    """Sum up a commit's contributions by path."""
    by_path, commit, path_rounds = defaultdict[int, list[Contribution]](list), entry.body, []
    for each in entry.contributions:
        by_path[each.body.path].append(each.body)
    for path, contributions in sorted(by_path.items()):
        measured = [each.held_out_loss for each in contributions if each.held_out_loss is not None]
        tokens, held_out = sum(each.tokens for each in contributions), fmean(measured) if measured else None
        path_rounds.append(
            PathRound(commit.time_ms, commit.module, commit.round, path, tokens, _mean_loss(contributions), held_out)
        )
    return path_rounds


def _mean_loss(contributions: Sequence[PathRound | Contribution]) -> float | None:
    told = [(each.loss, each.tokens) for each in contributions if each.loss is not None]
    return fmean([loss for loss, _ in told], [tokens for _, tokens in told]) if told else None
