"""Trains one path: takes inner steps, hands pseudo-gradients to the sender, and applies new commits."""

import asyncio
import math
from dataclasses import dataclass, field

from dipaco.averaging.codec import Vector
from dipaco.averaging.contributor import first_shares, nudges
from dipaco.averaging.log import Log
from dipaco.averaging.rules import STALE_AFTER_COMMITS
from dipaco.averaging.tokens import estimated_advance
from dipaco.data.batches import open_batches
from dipaco.peer.context import NodeContext, Presence
from dipaco.peer.fetcher import BlobFetcher
from dipaco.peer.membership import Membership
from dipaco.peer.path_choice import relative_speed
from dipaco.peer.prefetcher import HeldOutSchedule, Prefetcher
from dipaco.peer.replica import Replica
from dipaco.peer.replicas import Replicas
from dipaco.peer.sender import Outgoing, Sender
from dipaco.peer.tasks import BackgroundTask, TrainerThread
from dipaco.peer.text_supply import TextSupply
from dipaco.run.events import Topic
from dipaco.training.trainer import Trainer

LATEST_BASE_COMMITS = STALE_AFTER_COMMITS // 2  # a base further back would soon make the work stale
CACHED_WITHIN_SECONDS = 0.01  # a state that takes longer is being replayed, and steps go on meanwhile
LONGEST_WAIT_SECONDS = 0.1


@dataclass
class _SlotCommits:
    """Which commits one slot's weights rest on. The trainer's `SlotState` has the numbers, and knows of no logs."""

    applied: Log
    dropped: int  # the contributor's count, when the residual was last cleared
    earlier: list[tuple[int, Log]] = field(default_factory=list)  # of its unsent steps, each up to which step
    loading: tuple[Log, BackgroundTask[Vector]] | None = None
    misled: bool = False  # its unsent work was made on a cheat's branch, of this module or another


class PathWorker:
    """A volunteer's stay on one path. It fetches the path while the worker before it still trains.

    Until `send_everything_now`, the model is touched only on the trainer's thread. The event loop stays free.
    """

    def __init__(
        self,
        context: NodeContext,
        presence: Presence,
        membership: Membership,
        fetcher: BlobFetcher,
        replicas: Replicas,
        thread: TrainerThread[Trainer],
        sender: Sender,
        supply: TextSupply,
        path: int,
    ) -> None:
        entry = context.folder.topology.paths[path]
        self.path, self.name = path, entry.name
        self.replicas = [replicas.hold(module) for module in entry.modules]  # by slot
        batches = supply.batches(path, open_batches(context.folder, path, context.id))
        self.prefetcher = Prefetcher(context, fetcher, thread.trainer, path, batches)
        self._context, self._config = context, context.config
        self._presence = presence
        self._membership = membership
        self._thread, self._trainer = thread, thread.trainer
        self._sender = sender
        self._held_out = HeldOutSchedule(context, fetcher, path)
        self._slots: list[_SlotCommits] = []
        self._chosen_at = context.now()
        self._began_at, self._began_step = math.inf, self._trainer.position(path).steps

    def lacking(self, training_elsewhere: bool) -> str | None:
        """Return what it needs before it can begin. A slow link always has a newer commit, so that wait is limited."""
        now = self._context.now()
        patient = now < self._chosen_at + self._config.training.round_seconds
        unready = (
            each for each in self.replicas if not each.holder.usable(now) or (patient and not each.holder.current)
        )
        behind = next((replica.module for replica in unready), None)
        has_data = self.has_data() and (self.prefetcher.has_every_length() or not (training_elsewhere and patient))
        return behind if has_data else "the frozen weights" if self.prefetcher.lacks_frozen() else "its data"

    def has_data(self) -> bool:
        return self.prefetcher.is_ready(self.tokens_done())

    def starved(self) -> bool:
        """Return whether its data couldn't be fetched for a round length."""
        return self.prefetcher.has_failed_for(self._config.training.round_seconds) and not self.has_data()

    def in_use(self) -> set[str]:
        """Return the modules and files that it needs."""
        return {*(replica.module for replica in self.replicas), *(blob.id for blob in self.prefetcher.files())}

    async def begin(self) -> None:
        """Load the path's newest states into the trainer."""
        self._slots = [_SlotCommits(replica.log, replica.contributor.dropped) for replica in self.replicas]
        states = [await each.weights_at(slot.applied) for each, slot in zip(self.replicas, self._slots, strict=True)]
        await self._thread.call(self._trainer.enter, self.path, self.prefetcher.batches, states)
        self._began_at = self._context.now()
        self._held_out.fetch()
        for replica, share in zip(self.replicas, first_shares(len(self.replicas)), strict=True):
            replica.contributor.start(self._began_at)
            replica.contributor.shorten(share)
            replica.audit_own_log()

    async def step(self) -> None:
        await self._thread.call(self._trainer.step, self.tokens_done())

    async def contribute(self, everything: bool) -> None:
        """Give the sender the work that is due. With `everything`, send all that can go, and wait until it has."""
        if everything:
            await self._sender.flush()
            for index, slot in enumerate(self._slots):
                if slot.loading:
                    await self._apply_loaded(index)
        due = [index for index in range(len(self._slots)) if self._is_due(index, everything)]
        if await self._sender.is_free() and due:
            await self._sender.start(await self._take_unsent(due), last_on_path=everything)
        if everything:
            await self._sender.flush()

    async def apply_commits(self) -> None:
        """Move each slot to its module's newest state. One that has to be replayed is applied at a later call."""
        for index, (replica, slot) in enumerate(zip(self.replicas, self._slots, strict=True)):
            if self._trainer.is_in_flight(index):
                continue
            if replica.contributor.dropped != slot.dropped:
                slot.dropped = replica.contributor.dropped
                self._trainer.clear_residual(index)
            if not slot.loading and replica.log is not slot.applied and replica.holder.has_state:
                slot.loading = replica.log, BackgroundTask(self._context.tasks, replica.weights_at, replica.log)
                await slot.loading[1].wait(self._patience_for_a_state())
            if slot.loading and slot.loading[1].done:
                await self._apply_loaded(index)
        for index, slot in enumerate(self._slots):
            if slot.misled and not self._trainer.is_in_flight(index):
                await self._drop_misled_work(index)

    async def send_everything_now(self) -> None:
        """Sign and save all unsent work at once, even behind a contribution that is outstanding.

        A step that is under way isn't waited for. What it has changed by then is as sound as the steps before.
        """
        await self._sender.flush()
        trainer, batch = self._trainer, []
        for index, replica in enumerate(self.replicas):
            if trainer.unsent_steps(index) and not self._slots[index].misled:
                batch.append(
                    Outgoing(replica, self._base_of(index), await asyncio.to_thread(trainer.take_unsent, index))
                )
        await self._sender.send(batch)

    def stayed_enough(self) -> bool:
        training, seconds = self._config.training, self._context.now() - self._began_at
        steps = self._trainer.position(self.path).steps - self._began_step
        return max(steps / training.inner_steps, seconds / training.round_seconds) >= training.stay_rounds

    def tokens_done(self) -> int:
        """Return the path's progress, with what isn't merged yet: ours, and an estimate for its other trainers."""
        live, me, speed = self._membership.peer_table.live, self._context.id, self._presence.tokens_per_second
        others = (beat for peer, beat in live.items() if beat.path == self.path and peer != me)
        in_sight, done = 1 + sum(relative_speed(beat.tokens_per_second, speed) for beat in others), []
        for index, replica in enumerate(self.replicas):
            sent, log = replica.contributor.outstanding, replica.log
            ours = min(self._trainer.unsent_steps(index) * self._config.step_tokens, self._config.token_cap)
            ours += sent.body.tokens if sent and sent.body.path == self.path else 0
            crowd = max(in_sight, log.crowds.get(self.path, 0) if self._membership.placement.crowded else 0)
            done.append(log.tokens_by_path[self.path] + estimated_advance(log.rules, self.path, ours, crowd))
        return min(done)

    def has_unsent_work(self) -> bool:
        return any(self._trainer.unsent_steps(index) for index in range(len(self.replicas)))

    def drop_unsent(self, index: int) -> int:
        """Count a slot's unsent work as lost, and return its tokens. The caller resets the trainer."""
        tokens = self._trainer.unsent_steps(index) * self._config.step_tokens
        self._context.notices.lose_unsent(index, tokens)
        return tokens

    def awaits_a_merge(self) -> Replica | None:
        return next((replica for replica in self.replicas if replica.contributor.outstanding), None)

    def _patience_for_a_state(self) -> float:
        """Return how long to wait for a new state. One more long step on the old state costs more than a short wait."""
        speed = self._presence.tokens_per_second
        step_seconds = self._config.step_tokens / speed if speed else 0
        return min(max(CACHED_WITHIN_SECONDS, step_seconds / 100), LONGEST_WAIT_SECONDS)

    def _base_of(self, index: int) -> Log:
        """Return the log of the unsent work's middle step.

        Others probe the work at that state. Probed against a newer one, honest work appears to raise the loss.
        """
        steps, slot = self._trainer.unsent_steps(index), self._slots[index]
        return next((log for until, log in slot.earlier if 2 * until > steps), slot.applied)

    def _is_due(self, index: int, everything: bool) -> bool:
        steps, contributor = self._trainer.unsent_steps(index), self.replicas[index].contributor
        if self._trainer.is_in_flight(index) or self._slots[index].loading or self._slots[index].misled:
            return False
        if everything:
            return bool(steps and not contributor.outstanding)
        return contributor.due(self._context.now(), steps)

    async def _take_unsent(self, indices: list[int]) -> list[Outgoing]:
        """Take these slots' unsent work from the trainer, and start their next rounds."""
        trainer, thread, batch = self._trainer, self._thread, []
        unsent_steps = [trainer.unsent_steps(index) for index in range(len(self.replicas))]
        for index in indices:
            replica, slot, base = self.replicas[index], self._slots[index], self._base_of(index)
            if slot.applied.is_complete:  # so discard its local change, and train the others against it
                await thread.call(trainer.start_over, index, await replica.weights_at(slot.applied))
                replica.contributor.start(self._context.now())
            else:
                held_out = None if index else self._held_out.due(self.tokens_done(), unsent_steps[index])
                batch.append(Outgoing(replica, base, await thread.call(trainer.take_unsent, index, held_out)))
            replica.contributor.end_round()
            for other, share in nudges(unsent_steps, index).items():
                self.replicas[other].contributor.shorten(share)
            slot.earlier, unsent_steps[index] = [], 0
        return batch

    async def _drop_misled_work(self, index: int) -> None:
        """Start a slot afresh. Work on a cheat's branch undoes the cheat's harm, so elsewhere it harms."""
        replica, slot = self.replicas[index], self._slots[index]
        state = await replica.weights_at(slot.applied)
        if tokens := self.drop_unsent(index):
            text = f"We had followed commits that proved harmful, so {tokens:,} unsent tokens are dropped."
            self._context.notices.warn(Topic.WORK_DROPPED, f"{text} Nothing to do.", replica.module)
        await self._thread.call(self._trainer.start_over, index, state)
        await self._thread.call(self._trainer.clear_momentum, index)
        slot.earlier, slot.misled = [], False
        replica.audit_own_log()  # the cheat may have had company

    async def _apply_loaded(self, index: int) -> None:
        """Move a slot to the state that was loaded. Its unsent work stays on top, unless it has gone stale."""
        module, slot = self.replicas[index].module, self._slots[index]
        assert slot.loading
        (log, loading), slot.loading = slot.loading, None
        state = await loading.outcome()
        left = slot.applied.entries[slot.applied.fork_round(log) :]
        if any(map(self.replicas[index].holder.reputation.distrusts, left)):
            for each in self._slots:
                each.misled = True
        if stale := log.round - slot.applied.fork_round(log) > STALE_AFTER_COMMITS:
            if tokens := self.drop_unsent(index):
                text = f"{module} moved on while we were cut off, so {tokens:,} unsent tokens are dropped."
                self._context.notices.warn(Topic.WORK_DROPPED, f"{text} We go on from its new state.", module)
            await self._thread.call(self._trainer.start_over, index, state)
        else:
            await self._thread.call(self._trainer.apply, index, state)
        earlier = [] if stale else [*slot.earlier, (self._trainer.unsent_steps(index), slot.applied)]
        slot.earlier = [each for each in earlier if log.round - each[1].round <= LATEST_BASE_COMMITS]
        slot.applied = log
