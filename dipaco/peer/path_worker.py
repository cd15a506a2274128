"""A volunteer's stay on one path: take up, contribute, step."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import TypeVar

from dipaco.averaging.codec import Vector
from dipaco.averaging.contributor import first_shares, nudges
from dipaco.averaging.log import Log
from dipaco.averaging.rules import STALE_AFTER_COMMITS
from dipaco.averaging.tokens import estimated_advance
from dipaco.peer.node import Node
from dipaco.peer.path_choice import relative_speed
from dipaco.peer.prefetcher import HeldOutSchedule, Prefetcher
from dipaco.peer.replica import Replica
from dipaco.peer.sender import Parcel, Sender
from dipaco.peer.tasks import BackgroundTask
from dipaco.run.errors import Missing
from dipaco.training.trainer import Trainer

Result = TypeVar("Result")
LATEST_BASE_COMMITS = STALE_AFTER_COMMITS // 2  # a base further back would soon make the work stale
CACHED_WITHIN_SECONDS = 0.01  # a state that takes longer is being replayed, and steps go on meanwhile
LONGEST_WAIT_SECONDS = 0.1


class PathWorker:
    """Made when a path is chosen. It fetches the path while the worker before it still trains.

    Until `hand_over`, the trainer is touched only on its own thread, one call at a time. The event loop stays free.
    """

    def __init__(self, node: Node, trainer: Trainer, thread: Executor, courier: Sender, path: int) -> None:
        folder = node.folder
        self.path = path
        self.name = folder.topology.paths[path].name
        self.held = [node.hold(module) for module in folder.topology.paths[path].modules]
        self._node = node
        self._trainer = trainer
        self._thread = thread
        self._courier = courier
        self._config = folder.config
        self.feed = Prefetcher(node, path, lambda: trainer.place(path))
        self._held_out = HeldOutSchedule(node, path)
        self._clock = node.host.clock
        self._chosen_at = self._clock()
        self._bases: list[Log] = []  # what each slot has taken up
        self._earlier: list[list[tuple[int, Log]]] = []  # the bases of its unsent steps before that, up to which step
        self._dropped: list[int] = []
        self._loading: dict[int, tuple[Log, BackgroundTask[Vector]]] = {}
        self._began_at, self._began_step = math.inf, trainer.place(path).steps

    def lacking(self, training_elsewhere: bool) -> str | None:
        """What it needs before it can begin. On a slow link there is always a newer commit, so that wait is limited."""
        now = self._clock()
        patient = now < self._chosen_at + self._config.training.round_seconds
        unready = (held for held in self.held if not held.holder.usable(now) or (patient and not held.holder.current))
        behind = next((held.module for held in unready), None)
        fed = self.has_data() and (self.feed.has_every_length() or not (training_elsewhere and patient))
        return behind if fed else "its data"

    def has_data(self) -> bool:
        return self.feed.is_ready(self.tokens_done())

    def starved(self) -> bool:
        return self.feed.has_failed_for(self._config.training.round_seconds) and not self.has_data()

    def in_use(self) -> set[str]:
        return {*(held.module for held in self.held), *(blob.id for blob in self.feed.files())}

    async def begin(self) -> None:
        self._bases = [held.holder.log for held in self.held]
        self._earlier, self._loading = [[] for _ in self.held], {}
        self._dropped = [held.contributor.dropped for held in self.held]
        states = [await self._weights(held, base) for held, base in zip(self.held, self._bases, strict=True)]
        await self._compute(lambda: self._trainer.enter(self.path, self.feed.batches, states))
        self._began_at = self._clock()
        self._held_out.fetch()
        for held, share in zip(self.held, first_shares(len(self.held)), strict=True):
            held.contributor.start(self._began_at)
            held.contributor.shorten(share)

    def stayed_enough(self) -> bool:
        training = self._config.training
        steps, seconds = self._trainer.place(self.path).steps - self._began_step, self._clock() - self._began_at
        return max(steps / training.inner_steps, seconds / training.round_seconds) >= training.stay_rounds

    def tokens_done(self) -> int:
        """The path's progress, with what is not merged yet: ours, and the same time's work by its other trainers."""
        node = self._node
        mates = (beat for peer, beat in node.peer_table.live.items() if beat.path == self.path and peer != node.id)
        in_sight = 1 + sum(relative_speed(beat.tokens_per_second, node.presence.tokens_per_second) for beat in mates)
        done = []
        for slot, held in enumerate(self.held):
            sent = held.contributor.outstanding
            ours = min(self._trainer.unsent_steps(slot) * self._config.step_tokens, self._config.token_cap)
            ours += sent.body.tokens if sent and sent.body.path == self.path else 0
            log = held.holder.log
            crowd = max(in_sight, log.crowds.get(self.path, 0) if node.placement.crowded else 0)
            done.append(log.tokens_by_path[self.path] + estimated_advance(log.rules, ours, crowd))
        return min(done)

    def has_unsent_work(self) -> bool:
        return any(self._trainer.unsent_steps(slot) for slot in range(len(self.held)))

    def drop_unsent(self, slot: int) -> int:
        """Count a slot's unsent work as lost, and return its tokens. The caller resets the trainer."""
        tokens = self._trainer.unsent_steps(slot) * self._config.step_tokens
        self._node.notices.lose_unsent(slot, tokens)
        return tokens

    def awaits_a_merge(self) -> Replica | None:
        return next((held for held in self.held if held.contributor.outstanding), None)

    async def step(self) -> None:
        tokens = self.tokens_done()
        await self._compute(lambda: self._trainer.step(tokens))

    async def apply(self) -> None:
        for slot, held in enumerate(self.held):
            if self._trainer.has_work_in_hand(slot):
                continue
            if held.contributor.dropped != self._dropped[slot]:
                self._dropped[slot] = held.contributor.dropped
                self._trainer.clear_residual(slot)
            log = held.holder.log
            if slot not in self._loading and log is not self._bases[slot] and held.holder.has_state:
                self._loading[slot] = log, BackgroundTask(self._node.spawn, partial(self._weights, held, log))
                await self._loading[slot][1].wait(self._patience_for_a_state())
            if slot in self._loading and self._loading[slot][1].done:
                await self._take_up_loaded(slot)

    async def contribute(self, everything: bool) -> None:
        """Hand over what is due. Or send all that can go now, and return only once it has gone."""
        if everything:
            await self._courier.settle()
            for slot in list(self._loading):
                await self._take_up_loaded(slot)
        due = [slot for slot in range(len(self.held)) if self._is_due(slot, everything)]
        if await self._courier.is_free() and due:
            await self._courier.deliver(await self._parcels(due), last_on_path=everything)
        if everything:
            await self._courier.settle()

    async def hand_over(self) -> None:
        """Sign and save all unsent work at once, even behind a contribution that is outstanding.

        A step that is under way isn't waited for. What it has changed by then is as sound as the steps before.
        """
        await self._courier.settle()
        slots = [slot for slot in range(len(self.held)) if self._trainer.unsent_steps(slot)]
        parcels = [
            Parcel(self.held[slot], self._base_of_work(slot), await asyncio.to_thread(self._trainer.take_unsent, slot))
            for slot in slots
        ]
        await self._courier.send(parcels)

    def _patience_for_a_state(self) -> float:
        """Where steps are long, one more on the old state costs more than a short wait."""
        speed = self._node.presence.tokens_per_second
        step_seconds = self._config.step_tokens / speed if speed else 0
        return min(max(CACHED_WITHIN_SECONDS, step_seconds / 100), LONGEST_WAIT_SECONDS)

    def _base_of_work(self, slot: int) -> Log:
        """That of its middle step. Others probe it there, and at a later state it would seem to harm."""
        steps = self._trainer.unsent_steps(slot)
        return next((log for until, log in self._earlier[slot] if 2 * until > steps), self._bases[slot])

    def _is_due(self, slot: int, everything: bool) -> bool:
        steps, contributor = self._trainer.unsent_steps(slot), self.held[slot].contributor
        if self._trainer.has_work_in_hand(slot) or slot in self._loading:
            return False
        return bool(steps and not contributor.outstanding) if everything else contributor.due(self._clock(), steps)

    async def _parcels(self, slots: list[int]) -> list[Parcel]:
        trainer, parcels = self._trainer, []
        unsent_steps = [trainer.unsent_steps(slot) for slot in range(len(self.held))]
        for slot in slots:
            held, base = self.held[slot], self._base_of_work(slot)
            if self._bases[slot].is_complete:  # the path's other modules are to suit it as it is
                await self._compute(partial(trainer.start_over, slot, await self._weights(held, self._bases[slot])))
                held.contributor.start(self._clock())
            else:
                held_out = None if slot else self._held_out.due(self.tokens_done())
                parcels.append(Parcel(held, base, await self._compute(partial(trainer.take_unsent, slot, held_out))))
            held.contributor.end_round()
            for other, share in nudges(unsent_steps, slot).items():
                self.held[other].contributor.shorten(share)
            self._earlier[slot], unsent_steps[slot] = [], 0
        return parcels

    async def _take_up_loaded(self, slot: int) -> None:
        held, (log, loading) = self.held[slot], self._loading.pop(slot)
        state = await loading.outcome()
        stale = log.round - self._bases[slot].fork_round(log) > STALE_AFTER_COMMITS
        if stale and (tokens := self.drop_unsent(slot)):
            text = f"{held.module} moved on while we were cut off, so {tokens:,} unsent tokens are dropped."
            self._node.notices.tell(f"drop {held.module}", f"{text} We go on from its new state.")
        await self._compute(partial(self._trainer.start_over if stale else self._trainer.apply, slot, state))
        earlier = [*self._earlier[slot], (self._trainer.unsent_steps(slot), self._bases[slot])]
        self._earlier[slot] = [
            each for each in earlier if not stale and log.round - each[1].round <= LATEST_BASE_COMMITS
        ]
        self._bases[slot] = log

    async def _weights(self, held: Replica, log: Log) -> Vector:
        try:
            return (await asyncio.to_thread(self._node.states.at_head, log)).weights
        except Missing:
            held.holder.lose_state()
            raise

    async def _compute(self, call: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, call)
