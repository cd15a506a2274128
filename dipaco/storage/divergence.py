"""Whether a run has got clearly worse, and which milestone was its best, by the held-out losses in its logs.

Each loss is one trainer's word, on a few sequences. So losses are compared only within a path, a key is compared with
the seed model, its own earlier word or that of two other keys, and most of the keys that are training must agree.
Where volunteers bring their own text, held-out loss is on the public sample, and may rightly rise. So during such a
run a key's loss raises an alarm only while its loss on its own text has got worse too, and the end has a wider margin.

On adapters, a loss is taken as its excess over the same trainer's base, since a quantised base has a higher one.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from heapq import nsmallest
from statistics import fmean, median, median_high, median_low

from dipaco.averaging.log import Log
from dipaco.averaging.rules import STALE_AFTER_COMMITS
from dipaco.run.config import sequences_measured
from dipaco.run.manifest import AddedText
from dipaco.run.messages import Contribution
from dipaco.run.phase import Phase
from dipaco.storage.progress import is_complete, phase_of

MARGIN = 0.3  # in nats a token, or 35% more perplexity
MARGIN_FOR_OTHER_TEXT = 1.5  # on top: a split or a reshard gives a path other sequences, which may be harder
MARGIN_AT_THE_END = 0.01  # over the start, for a pretrained model: it was of use as it was
MARGIN_FOR_OWN_TEXT = math.log(1.2)  # over the start; a run that ends within it is told so, with no alarm
RECOVERY = 0.1  # below the seed model's loss, for a run that has been clearly above it
ACTIVE_WITHIN_COMMITS = 4  # of those that have work of the path
Text = tuple[str, int, int, AddedText | None]
"""What fixes a path's sequences: the index, the number of paths, how many are measured, and added text."""


@dataclass(frozen=True)
class Health:
    diverged: bool
    ranking: tuple[int, ...]  # the milestones that every module has passed, the best first; 0 is the seed model
    ended_worse: bool = False  # than it began, which counts as having diverged, unless own text may explain it
    on_own_text: bool = False  # some of its work was

    @property
    def best(self) -> int:
        return self.ranking[0]

    @property
    def warning(self) -> str | None:
        if not self.diverged and not self.ended_worse:
            return None
        where = f"milestone {self.best}" + ", the starting model" * (self.best == 0)
        if self.ended_worse and self.on_own_text:
            return (
                f"The run has ended {'clearly' if self.diverged else 'a little'} worse on its public sample than it "
                "began. A run that specialises on its volunteers' own text may rightly get a little worse there. On "
                f"the sample, the best is {where}. To choose, run `eval --data` on unseen text like theirs, with and "
                f"without --milestone {self.best}. `generate` and `export` take that flag too."
            )
        what = "Training has diverged or overfitted: held-out loss got clearly worse, and hasn't recovered."
        if self.ended_worse:
            what = "The run has ended worse on held-out text than it began."
        return (
            f"{what} The best is {where}. To use it, give `eval`, `generate` or `export` --milestone {self.best}. "
            f"The organiser can train on from it with `amend --back-to {self.best}` and a lower training.learning_rate."
        )

    def report_change(self, before: "Health | None", logger: logging.Logger) -> None:
        """Warn when the run diverges, or its best milestone changes meanwhile, and say when it recovers."""
        warned = before.warning if before else None
        if self.warning and self.warning != warned:
            logger.warning("%s", self.warning)
        elif warned and not self.warning:
            logger.info("Held-out loss has recovered.")


class _Track:
    """One path's losses, commit by commit."""

    def __init__(self, text: Text, seed_loss: float | None, is_relative: bool) -> None:
        self._is_relative = is_relative
        seed_loss = 0 if is_relative else seed_loss
        self._text, self._text_since = text, 0
        self._trusted = math.inf if seed_loss is None else seed_loss
        self._seed_loss = self._trusted
        self._best: dict[str, float] = {}  # of each key: its first, or one at a milestone
        self._setback: dict[str, float] = {}  # the most that it has been above the seed's loss, until it recovers
        self._latest: dict[str, float] = {}
        self._seen: dict[str, int] = {}
        self._commits = 0
        self._before_addition: float | None = None  # the last loss, until a milestone shows how hard the new text is
        self.at_milestones = [seed_loss]
        self.excused: set[str] = set()  # keys whose own text may explain their losses
        self.on_own_text = False

    def copy(self) -> "_Track":
        other = copy(self)
        other._best, other._latest, other._seen = self._best.copy(), self._latest.copy(), self._seen.copy()
        other.at_milestones, other._setback = self.at_milestones.copy(), self._setback.copy()
        other.excused = self.excused.copy()
        return other

    def add(self, text: Text, round: int, reports: list[tuple[str, int, float | None]]) -> None:
        """Take one commit's reports: each contribution's key, base round and held-out loss."""
        if text != self._text:
            self._trusted = self._agreed() + MARGIN_FOR_OTHER_TEXT
            if text[-1] != self._text[-1]:
                self._note_added_text()
            self._seed_loss, self._setback = math.inf, {}
            self._text, self._text_since, self._best, self._latest = text, round, {}, {}
        self._commits += bool(reports)
        for key, base_round, loss in reports:
            self._seen[key] = self._commits
            if loss is not None and base_round >= self._text_since:  # older work may be on the old sequences
                self._latest[key] = loss
                self._best.setdefault(key, loss)
                above = loss - self._seed_loss
                self._setback[key] = max(above, self._setback.get(key, above)) if above > -RECOVERY else -math.inf

    def note_own_text(self, key: str, work: Contribution) -> None:
        """Excuse a key's losses while its training goes well. Call it after `add`."""
        self.on_own_text |= work.loss is None
        if work.worsening:
            self.excused.discard(key)
        else:
            self.excused.add(key)
            self._setback[key] = -math.inf

    def pass_milestone(self) -> None:
        active = self._active()
        if active and self._before_addition is not None:  # so that milestones on both texts can be compared
            harder_by, self._before_addition = median_high(self._best.values()) - self._before_addition, None
            self.at_milestones = [None if loss is None else loss + harder_by for loss in self.at_milestones]
        for key, loss in active.items():
            self._best[key] = min(self._best[key], loss)
        self.at_milestones.append(median_high(active.values()) if active else self.at_milestones[-1])

    def excesses(self) -> dict[str, float]:
        """Return how much worse each key that is training finds the path than it has been."""
        agreed = self._agreed()
        return {
            key: max(loss - min(agreed, self._best[key]), self._setback[key]) for key, loss in self._active().items()
        }

    def over_the_start(self) -> dict[str, float]:
        """Return how much worse each key that is training finds the path than the starting model, if that is known."""
        start = 0 if self._is_relative else self._seed_loss
        return {key: loss - start for key, loss in self._active().items() if start < math.inf}

    def trainers(self) -> list[str]:
        return [key for key, seen in self._seen.items() if seen > self._commits - ACTIVE_WITHIN_COMMITS]

    def _note_added_text(self) -> None:
        """Added text may be harder by any amount. So earlier losses count only if the path was worse already."""
        active = self._active()
        if not active or median_low(self.excesses().values()) <= MARGIN:
            self._trusted = math.inf
        if self._before_addition is None:
            self._before_addition = median_high(active.values()) if active else self.at_milestones[-1]

    def _active(self) -> dict[str, float]:
        return {key: self._latest[key] for key in self.trainers() if key in self._latest}

    def _agreed(self) -> float:
        """Return the lowest loss that doesn't rest on one trainer's word."""
        return min([self._trusted, *nsmallest(2, self._best.values())[1:]])


class HealthReader:
    """Follows logs as they grow. It reads a commit again only while it is recent, or after a deep fork."""

    def __init__(self) -> None:
        self._settled: dict[tuple[str, int], tuple[int, str, dict[int, _Track]]] = {}  # a round, its commit, the paths

    def read(self, logs: Mapping[str, Log]) -> Health:
        """Judge the run. It needs the modules of the first slot, whose contributions carry the losses."""
        first = [logs[module] for module, slot in phase_of(logs).modules.items() if slot == 0]
        tracks = [track for log in first for track in self._tracks(log).values()]
        excesses = defaultdict(list)
        for track in tracks:
            for key, excess in track.excesses().items():
                if key not in track.excused:
                    excesses[key].append(excess)
        trainers = {key for track in tracks for key in track.trainers()}  # also those that have yet to measure
        worse_keys = sum(fmean(each) > MARGIN for each in excesses.values())

        def level(number: int) -> tuple[float, int]:
            """A milestone with no new measurement repeats the loss before it, so the earlier wins a tie."""
            known = [loss for track in tracks if (loss := track.at_milestones[number]) is not None]
            return (median(known), number) if known else (math.inf, -number)

        passed = min(len(log.milestones) for log in logs.values())
        ranking, own = tuple(sorted(range(passed + 1), key=level)), any(track.on_own_text for track in tracks)
        if 2 * worse_keys > len(trainers):
            return Health(True, ranking, False, own)
        is_judged = (own or phase_of(logs).config.model.init_from) and all(map(is_complete, logs.values()))
        excess = _over_the_start(tracks) if is_judged else 0
        ended_worse = excess > MARGIN_AT_THE_END
        return Health(excess > MARGIN_FOR_OWN_TEXT if own else ended_worse, ranking, ended_worse, own)

    def _tracks(self, log: Log) -> dict[int, _Track]:
        phase = log.rules.phase
        round, commit, tracks = self._settled.get((log.rules.module, phase.paths), (0, "", {}))
        if round > log.round or log.commit_at(round) != commit:
            start, seeds = phase.other(0, phase.sizes[0]), phase.policy.run.body.seed_losses
            losses = {
                path: seeds[path % start.paths] if len(seeds) == start.paths else None
                for path in log.rules.shard_tokens
            }
            on_a_base = bool(phase.config.model.base)
            round, tracks = 0, {path: _Track(_text_of(start), loss, on_a_base) for path, loss in losses.items()}
        settled = max(round, log.round - STALE_AFTER_COMMITS)
        _advance(tracks, log, round, settled)
        self._settled[log.rules.module, phase.paths] = settled, log.commit_at(settled), tracks
        tracks = {path: track.copy() for path, track in tracks.items()}
        _advance(tracks, log, settled, log.round)
        return tracks


def _over_the_start(tracks: Sequence[_Track]) -> float:
    """Return how far a run is above its start at least, in the eyes of most of its last trainers."""
    by_key = defaultdict(list)
    for key, excess in (pair for track in tracks for pair in track.over_the_start().items()):
        by_key[key].append(excess)
    return median_low(map(fmean, by_key.values())) if by_key else 0


def _advance(tracks: Mapping[int, _Track], log: Log, start: int, end: int) -> None:
    for entry in log.entries[start:end]:
        commit, by_path = entry.body, defaultdict(list)
        for each in entry.contributions:
            by_path[each.body.path].append(each)
        text = _text_of(log.rules.phase.other(commit.revision, commit.paths))
        milestones = log.milestones.count(commit.round)
        for path, track in tracks.items():
            ours = by_path[log.rules.phase.ancestor(path, commit.paths)]
            track.add(text, commit.round, [(one.signer, one.body.base_round, _loss_in(one.body, log)) for one in ours])
            for each in ours if log.rules.config.data.allow_local else ():
                track.note_own_text(each.signer, each.body)
            for _ in range(milestones):
                track.pass_milestone()


def _loss_in(work: Contribution, log: Log) -> float | None:
    if not log.rules.config.model.base:
        return work.held_out_loss
    return None if work.held_out_loss is None or work.base_loss is None else work.held_out_loss - work.base_loss


def _text_of(phase: Phase) -> Text:
    return phase.manifest.index.id, phase.paths, sequences_measured(phase.config), phase.manifest.added
