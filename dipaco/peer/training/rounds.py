"""`train`'s rounds: the swarm's protocol without a clock, on one rank or on many that share the run's folder.

Every rank follows every log, which is small. Only signed headers pass among all of them. A module's payloads are
read by the one of its holders that closes its rounds, and its updates by its other holders.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch

from dipaco.averaging.actions import Adopt, FetchPayload, Merge
from dipaco.averaging.codec import Vector
from dipaco.averaging.contributor import Contributor, Work
from dipaco.averaging.counting import advance_of
from dipaco.averaging.group import Group
from dipaco.averaging.holder import Holder
from dipaco.averaging.trust import Trust
from dipaco.data.batches import Batches
from dipaco.model.device import compute_repeatably
from dipaco.peer.storage.logbook import load_log, move_on
from dipaco.peer.storage.states import States
from dipaco.peer.training.lanes import Lane, Placement, lanes_of
from dipaco.ranks.world import ALONE, World
from dipaco.run.bundle import Entry, open_commit
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key
from dipaco.run.messages import Contribution
from dipaco.run.phase import Phase
from dipaco.run.progress import Progress
from dipaco.run.schema import hash_of
from dipaco.run.signed import Signed, open_signed

NO_CLOCK = 0.0
Offer = Signed[Contribution]


class Rounds(ABC):
    checkpoints: bool  # whether its commits record a joint optimiser's weights, in place of taking outer steps

    def __init__(
        self, folder: RunFolder, key: Key, device: torch.device, progress: Progress, world: World = ALONE
    ) -> None:
        compute_repeatably(folder.config.model, device)
        self._key = key
        self._device = device
        self._progress = progress
        self._world = world
        self._enter(folder, 1)
        self._split_if_due()

    @abstractmethod
    def _set_up(self) -> None:
        """For a phase that has just begun."""

    @abstractmethod
    def _train_round(self, lanes: list[Lane]) -> list[Offer]:
        """Returns the offers of all ranks, which are saved by now."""

    def unfinished(self) -> list[Lane]:
        return [lane for lane in self._lanes if self.tokens_merged(lane) < self._folder.phase.target]

    def tokens_merged(self, lane: Lane) -> int:
        return min(self._logs[module].tokens_by_path[lane.path] for module in lane.modules)

    def run(self) -> None:
        while lanes := self.unfinished():
            phase = self._folder.phase
            self.run_round([lane for lane in lanes if phase.paths_due(self.tokens_merged(lane)) == phase.paths])
        self._progress("Training tokens", self._total, self._total)

    def run_round(self, lanes: list[Lane]) -> None:
        merged = {lane.path: min(self.tokens_merged(lane), self._training.tokens_per_path) for lane in self._lanes}
        ours = self._placement.lanes_on(self._world.rank, lanes)
        self._done = sum(merged.values())
        batches = self._training.trainers_per_path * self._training.inner_steps * max(1, len(ours))
        self._tokens_a_batch = self._advance * len(lanes) // batches  # other ranks keep pace
        self._close(self._train_round(lanes), lanes)
        self._split_if_due()

    def _enter(self, folder: RunFolder, paths: int) -> None:
        talk = self._world.talk
        if talk.rank == 0:
            folder = move_on(folder, paths)
        phase = Phase(folder.charter, *talk.broadcast([folder.phase.paths, folder.phase.revision]))
        self._folder = folder = folder.in_phase(phase)
        self._training = folder.config.training
        self._states = States(folder, self.checkpoints)
        self._trust = Trust(self._key.id, folder.charter, NO_CLOCK)
        self._logs = {module: load_log(folder, module, self.checkpoints) for module in folder.modules}
        if len(set(talk.gather(hash_of(*(log.head.commit for log in self._logs.values()))))) > 1:
            raise DipacoError(f"The ranks see different logs in {folder.path}. Mount it without `nocto`, and resume.")
        self._lanes = lanes_of(phase)
        rules, full_round = next(iter(self._logs.values())).rules, folder.config.round_tokens
        self._advance = advance_of(rules, [full_round] * self._training.trainers_per_path)  # of a path, in a round
        self._placement = Placement(phase, self._lanes, talk.size)
        self._total = phase.paths * self._training.tokens_per_path
        self._set_up()

    def _split_if_due(self) -> None:
        phase = self._folder.phase
        if (paths := phase.paths_due(min(map(self.tokens_merged, self._lanes)))) != phase.paths:
            self._enter(self._folder, paths)
            self._split_if_due()

    def _close(self, offers: Sequence[Offer], lanes: Sequence[Lane]) -> None:
        talk, holders = self._world.talk, {}
        for module, closer in self._placement.closer_of.items():
            if closer == talk.rank:
                holders[module] = holder = self._holder(module)
                trainers = frozenset((self._key.id, lane.number) for lane in lanes if module in lane.modules)
                holder.see_group(Group(frozenset(), trainers))
        for offer in (each for each in offers if each.body.module in holders):
            holders[offer.body.module].offer(offer, self._key.id)
        closed = [each.text for module, holder in holders.items() for each in self._settle(holder, module)]
        for entry in (open_commit(text) for theirs in talk.gather(closed) for text in theirs):
            self._logs[entry.body.module] = self._logs[entry.body.module].extended([entry])
        if talk.rank == 0:
            in_use = [blob for log in self._logs.values() for blob in (*log.kept_blobs(), *log.milestone_blobs())]
            in_use += [*self._folder.files, *(each.body.payload for each in offers)]
            self._folder.store.remove(self._folder.store.unused(in_use))
        talk.wait_for_all()  # or the next round's payloads would be taken for unused

    def _settle(self, holder: Holder, module: str) -> Sequence[Entry]:
        """Returns the new commits."""
        while actions := holder.poll(NO_CLOCK):
            for action in actions:
                assert isinstance(action, FetchPayload | Merge | Adopt), "a lone holder has nobody to talk to"
                holder.done(NO_CLOCK, action, self._states.perform(action))
        return list(holder.log.entries[self._logs[module].round :])

    def _holder(self, module: str) -> Holder:
        return Holder(self._key, self._logs[module], True, NO_CLOCK, self._trust, lock_step=True)

    def _signed(self, lane: Lane, module: str, work: Work) -> Offer:
        return Contributor(self._key, self._holder(module), lane.number).sign(NO_CLOCK, self._logs[module], work)

    def _gathered(self, ours: Iterable[Offer]) -> list[Offer]:
        texts = self._world.talk.gather([each.text for each in ours])
        return [open_signed(Contribution, text) for theirs in texts for text in theirs]

    def _outstanding(self, saved: Iterable[str]) -> list[Offer]:
        """Those of some saved offers that have yet to be merged, and still can be."""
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

    def _batches_of(self, lane: Lane) -> Batches:
        folder = self._folder
        head_start = (lane.number - 1) // folder.phase.paths / self._training.trainers_per_path
        buckets = folder.phase.buckets_of(folder.index, lane.path)
        return Batches(folder.store, buckets, folder.config, lane.path, "train", head_start)

    def _steps_of(self, lane: Lane) -> range:
        """Its path's progress at each step of its next round."""
        steps = self._training.inner_steps
        return range(self.tokens_merged(lane), self._training.tokens_per_path, -(-self._advance // steps))[:steps]

    def _count_batch(self) -> None:
        self._progress("Training tokens", min(self._done, self._total - 1), self._total)
        self._done += self._tokens_a_batch

    def _divergence(self, module: str) -> DipacoError:
        return DipacoError(
            f"Training diverged in round {self._logs[module].round + 1} of {module}. The rounds before "
            "are kept. Lower training.learning_rate or outer.learning_rate with `dipaco-peer amend --offline "
            "--set`, and go back to a milestone with its --back-to."
        )
