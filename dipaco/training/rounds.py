"""`train`'s rounds: the swarm's protocol without a clock, on one rank or on many that share the run's folder.

Every rank follows every log, which is small. Only signed headers pass among all of them. A module's payloads are
read by the one of its holders that proposes its commits, and its updates by the others.
"""

import logging
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from dipaco.averaging.actions import Adopt, FetchPayload, Merge
from dipaco.averaging.codec import Vector
from dipaco.averaging.contributor import Contributor, PseudoGradient
from dipaco.averaging.group import Group
from dipaco.averaging.holder import Holder
from dipaco.averaging.reputation import Reputation
from dipaco.averaging.tokens import advance_of
from dipaco.data.batches import BatchSource, open_batches
from dipaco.data.token_files import Stored, held_out_rows
from dipaco.distributed.groups import ALONE, World
from dipaco.model.device import compute_repeatably
from dipaco.run.config import HELD_OUT_WITHIN_ROUNDS, POINTS_IN_A_RUN
from dipaco.run.errors import DipacoError
from dipaco.run.events import Progress
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key
from dipaco.run.messages import Contribution, Entry, open_commit
from dipaco.run.phase import Phase
from dipaco.run.schema import hash_of
from dipaco.run.signed import Signed, open_signed
from dipaco.storage.divergence import Health, HealthReader
from dipaco.storage.logs import load_log, move_on
from dipaco.storage.progress import paths_due
from dipaco.storage.states import States

NO_CLOCK = 0.0
SignedContribution = Signed[Contribution]
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lane:
    """One logical trainer. What it computes doesn't depend on the rank that it is on."""

    number: int
    path: int
    modules: tuple[str, ...]
    turn: int = 0  # among its path's lanes


def lanes_of(phase: Phase) -> list[Lane]:
    """Return the lanes. A split keeps their number, unless it makes more paths than that."""
    places = sorted((turn, path) for path, trainers in enumerate(phase.trainers) for turn in range(trainers))
    return [
        Lane(number, path, phase.topology.paths[path].modules, turn) for number, (turn, path) in enumerate(places, 1)
    ]


def blocks_of(lanes: int, ranks: int) -> list[range]:
    """Return each lane's ranks. Either a rank has neighbouring lanes, or a lane has neighbouring ranks."""
    starts = [lane * ranks // lanes for lane in range(lanes + 1)]
    return [range(start, max(start + 1, end)) for start, end in pairwise(starts)]


class LanePlacement:
    """Which ranks train each lane, which hold each module, and which one proposes its commits."""

    def __init__(self, phase: Phase, lanes: Sequence[Lane], ranks: int) -> None:
        if ranks > (most := len(lanes) * phase.config.training.batch_size):
            raise DipacoError(
                f"The world size is {ranks}, but this run has work for at most {most:,} ranks: one for each sequence "
                "in a batch of each trainer. Start fewer."
            )
        alike_together = sorted(lanes, key=lambda lane: phase.topology.paths[lane.path].experts)
        self.ranks_of = dict(zip(alike_together, blocks_of(len(lanes), ranks), strict=True))
        holders, leaders = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
        for lane, block in self.ranks_of.items():
            for module in lane.modules:
                holders[module].update(block)
                leaders[module].add(block[0])
        self.holders_of = {module: sorted(holders[module]) for module in phase.modules}
        self.proposer_of: dict[str, int] = {}
        load = Counter[int]()
        for module, slot in phase.modules.items():
            proposer = self.proposer_of[module] = min(sorted(leaders[module]), key=load.__getitem__)
            load[proposer] += phase.topology.slots[slot].size

    def lanes_on(self, rank: int, among: Sequence[Lane]) -> list[Lane]:
        return [lane for lane in among if rank in self.ranks_of[lane]]


class Rounds(ABC):
    """Runs rounds until every path has its tokens. A subclass does each round's training."""

    checkpoints: bool  # whether its commits record a joint optimiser's weights, in place of taking outer steps

    def __init__(
        self, folder: RunFolder, key: Key, device: torch.device, progress: Progress, world: World = ALONE
    ) -> None:
        compute_repeatably(folder.config.model, device)
        self._key = key
        self._device = device
        self._progress = progress
        self._world = world
        self._health = HealthReader()
        self._latest_health: Health | None = None
        self._enter(folder, 1)
        self._split_if_due()

    @abstractmethod
    def _set_up(self) -> None:
        """Prepare for a phase that has just begun."""

    @abstractmethod
    def _train_round(self, lanes: list[Lane]) -> list[SignedContribution]:
        """Train these lanes for a round. Return the saved contributions of all ranks."""

    def unfinished(self) -> list[Lane]:
        return [lane for lane in self._lanes if self.tokens_merged(lane) < self._folder.phase.target]

    def tokens_merged(self, lane: Lane) -> int:
        return min(self._logs[module].tokens_by_path[lane.path] for module in lane.modules)

    def run(self) -> None:
        while lanes := self.unfinished():
            self.run_round(self._next_among(lanes))
        self._progress("Training tokens", self._total, self._total)

    def _next_among(self, unfinished: list[Lane]) -> list[Lane]:
        """Return the lanes for the next round. Those that have reached a split wait for the others."""
        phase = self._folder.phase
        return [lane for lane in unfinished if phase.paths_due(self.tokens_merged(lane)) == phase.paths]

    def run_round(self, lanes: list[Lane]) -> None:
        merged = {lane.path: min(self.tokens_merged(lane), self._training.tokens_per_path) for lane in self._lanes}
        ours = self._placement.lanes_on(self._world.rank, lanes)
        self._done = sum(merged.values())
        advance = sum(self._advances[path] for path in {lane.path for lane in lanes})
        self._tokens_a_batch = advance // (self._training.inner_steps * max(1, len(ours)))  # other ranks keep pace
        self._commit_round(self._train_round(lanes), lanes)
        self._split_if_due()
        if self._world.rank == 0:
            self._report_health()

    def _enter(self, folder: RunFolder, paths: int) -> None:
        comm = self._world.comm
        if comm.rank == 0:
            folder = move_on(folder, paths)
        phase = Phase(folder.policy, *comm.broadcast_json([folder.phase.paths, folder.phase.revision]))
        self._folder = folder = folder.in_phase(phase)
        self._training = folder.config.training
        self._states = States(folder, self.checkpoints)
        self._reputation = Reputation(self._key.id, folder.policy, NO_CLOCK)
        self._logs = {module: load_log(folder, module, self.checkpoints) for module in folder.modules}
        if len(set(comm.gather(hash_of(*(log.head.commit for log in self._logs.values()))))) > 1:
            raise DipacoError(f"The ranks see different logs in {folder.path}. Mount it without `nocto`, and resume.")
        self._lanes = lanes_of(phase)
        rules, full_round = next(iter(self._logs.values())).rules, folder.config.round_tokens
        self._advances = [advance_of(rules, path, [full_round] * each) for path, each in enumerate(phase.trainers)]
        self._placement = LanePlacement(phase, self._lanes, comm.size)
        self._total = phase.paths * self._training.tokens_per_path
        self._set_up()

    def _split_if_due(self) -> None:
        if (paths := paths_due(self._logs)) != self._folder.phase.paths:
            self._enter(self._folder, paths)
            self._split_if_due()

    def _commit_round(self, offers: Sequence[SignedContribution], lanes: Sequence[Lane]) -> None:
        """Merge the round's contributions, share the commits among all ranks, and delete unused blobs."""
        comm, holders = self._world.comm, {}
        for module, proposer in self._placement.proposer_of.items():
            if proposer == comm.rank:
                holders[module] = holder = self._holder(module)
                trainers = frozenset((self._key.id, lane.number) for lane in lanes if module in lane.modules)
                holder.see_group(Group(frozenset(), trainers))
        for offer in (each for each in offers if each.body.module in holders):
            holders[offer.body.module].offer(offer, self._key.id)
        committed = [each.text for module, holder in holders.items() for each in self._run_holder(holder, module)]
        for entry in (open_commit(text) for theirs in comm.gather(committed) for text in theirs):
            self._logs[entry.body.module] = self._logs[entry.body.module].extended([entry])
        if comm.rank == 0:
            in_use = [blob for log in self._logs.values() for blob in (*log.kept_blobs(), *log.milestone_blobs())]
            in_use += [*self._folder.files, *(each.body.payload for each in offers)]
            self._folder.store.remove(self._folder.store.unused(in_use))
        comm.barrier()  # or the next round's payloads would be taken for unused

    def _run_holder(self, holder: Holder, module: str) -> Sequence[Entry]:
        """Do the holder's actions until it has none left. Return the new commits."""
        while actions := holder.poll(NO_CLOCK):
            for action in actions:
                assert isinstance(action, FetchPayload | Merge | Adopt), "a lone holder has nobody to talk to"
                holder.done(NO_CLOCK, action, self._perform(action))
        return list(holder.log.entries[self._logs[module].round :])

    def _perform(self, action: FetchPayload | Merge | Adopt) -> object:
        match action:
            case FetchPayload():
                return self._states.payload_problem(action.input)
            case Merge():
                return self._states.merge(action)
            case Adopt():
                return self._states.adopt(action)

    def _holder(self, module: str) -> Holder:
        return Holder(self._key, self._logs[module], True, NO_CLOCK, self._reputation, lock_step=True)

    def _sign(self, lane: Lane, module: str, work: PseudoGradient) -> SignedContribution:
        return Contributor(self._key, self._holder(module), lane.number).sign(NO_CLOCK, self._logs[module], work)

    def _all_gather(self, ours: Iterable[SignedContribution]) -> list[SignedContribution]:
        texts = self._world.comm.gather([each.text for each in ours])
        return [open_signed(Contribution, text) for theirs in texts for text in theirs]

    def _outstanding(self, saved: Iterable[str]) -> list[SignedContribution]:
        """Return those saved contributions that have yet to be merged, and still can be."""
        offers = (open_signed(Contribution, text) for text in saved)
        return [
            each
            for each in offers
            if (log := self._logs.get(each.body.module))
            and not log.refusal(each)
            and self._folder.store.has(each.body.payload)
        ]

    def _weights_of(self, module: str) -> Vector:
        return self._states.at_head(self._logs[module]).weights

    def _batches_of(self, lane: Lane) -> BatchSource:
        return open_batches(self._folder, lane.path, "train", lane.turn / self._folder.phase.trainers[lane.path])

    def _steps_of(self, lane: Lane) -> range:
        """Return the path's progress in tokens at each step of the lane's next round."""
        steps, advance = self._training.inner_steps, self._advances[lane.path]
        return range(self.tokens_merged(lane), self._training.tokens_per_path, -(-advance // steps))[:steps]

    def _held_out_due(self, lane: Lane) -> Stored | None:
        """Return the held-out rows to score after the lane's next round, if any. A resumed run scores the same."""
        folder, steps = self._folder, self._steps_of(lane)
        whole, round = self._training.tokens_per_path, self._logs[lane.modules[0]].round
        points = [tokens * POINTS_IN_A_RUN // whole for tokens in (steps.start, steps.start + len(steps) * steps.step)]
        if lane.turn or (points[0] == points[1] and round % HELD_OUT_WITHIN_ROUNDS):
            return None  # one lane of each path is enough
        return held_out_rows(folder.store, folder.phase.probes_of(lane.path), folder.config)

    def _report_health(self) -> None:
        """Warn when held-out loss gets clearly worse, and say when it recovers."""
        before, self._latest_health = self._latest_health, self._health.read(self._logs)
        self._latest_health.report_change(before, logger)

    def _count_batch(self) -> None:
        self._progress("Training tokens", min(self._done, self._total - 1), self._total)
        self._done += self._tokens_a_batch

    def _divergence(self, module: str) -> DipacoError:
        return DipacoError(
            f"Training diverged in round {self._logs[module].round + 1} of {module}. The rounds before "
            "are kept. Lower training.learning_rate or outer.learning_rate with `dipaco-peer amend --offline "
            "--set`, and go back to a milestone with its --back-to."
        )
