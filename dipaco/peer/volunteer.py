"""A volunteer's main loop: choose a path, train it, and leave when the run is complete."""

import asyncio
import logging
from concurrent.futures import Executor
from contextlib import suppress

from dipaco.averaging.anchor import Diverged
from dipaco.peer.handle import NodeHandle
from dipaco.peer.keeper import Keeper
from dipaco.peer.node import Node, PhaseOver
from dipaco.peer.path_choice import choose_path
from dipaco.peer.path_worker import PathWorker
from dipaco.peer.peer_table import lifetime_seconds
from dipaco.peer.probing import Bench
from dipaco.peer.progress import Planner
from dipaco.peer.sender import Sender
from dipaco.peer.speedometer import Speedometer
from dipaco.peer.tasks import at_most
from dipaco.run.errors import DipacoError, Invalid, Missing, plain
from dipaco.training.trainer import Trainer

logger = logging.getLogger(__name__)
CONFIRM_WITHIN_ROUNDS = 2
MAX_CONFIRM_WAITS = 3
MAX_DIVERGENCES = 5
LAST_STEP_SECONDS = 0.5
LAST_MERGE_SECONDS = 1.5


async def volunteer(node: Node, trainer: Trainer, thread: Executor, watch: NodeHandle) -> None:
    """Until the run is complete."""
    worker = Volunteer(node, trainer, thread, watch)
    watch.has_work_in_hand, watch.hand_over = worker.has_work_in_hand, worker.hand_over
    node.validator.bench = Bench(trainer, thread)
    Keeper(node, worker.in_use).start()
    try:
        await worker.run()
    except PhaseOver:
        trainer.at_rest = True
        raise
    finally:
        watch.hand_over = None


class Volunteer:
    def __init__(self, node: Node, trainer: Trainer, thread: Executor, watch: NodeHandle) -> None:
        self._watch = watch
        self._node = node
        self._clock = node.host.clock
        self._trainer = trainer
        self._thread = thread
        self._config = node.folder.config
        self._target = node.folder.phase.target
        self._planner = Planner(node)
        self._courier = Sender(node, trainer, thread)
        self._chosen: PathWorker | None = None
        self._active: PathWorker | None = None
        self._rolled_back: PathWorker | None = None
        self._idle_reason = ""
        self._divergences = self._deliveries_by_then = 0
        self._speed = Speedometer(self._config)
        self._deciding = asyncio.Lock()  # free only during a step or a wait
        self._contributing: set[str] = set()

    def in_use(self) -> set[str]:
        return {name for shift in {self._chosen, self._active} if shift for name in shift.in_use()}

    def has_work_in_hand(self) -> bool:
        contributing = any(each.contributing for each in self._node.modules.values())
        return bool(self._active) or self._courier.is_saving or contributing or self._planner.holds_news()

    async def hand_over(self) -> None:
        """Save all unsent work as contributions, and give them a moment to be merged. No step follows."""
        node, loop = self._node, asyncio.get_running_loop()
        await self._deciding.acquire()
        await at_most(LAST_STEP_SECONDS, loop.run_in_executor(self._thread, lambda: None))
        with suppress(Diverged, OSError):  # then there is nothing to keep, or no room for it
            if self._active:
                await self._active.hand_over()
        self._show("leaving", training=False)

        async def merged() -> None:
            while any(held.contributing for held in node.modules.values()) or self._planner.holds_news():
                node.changed.clear()
                await node.changed.wait()

        await at_most(LAST_MERGE_SECONDS, merged())
        if any(held.contributing for held in node.modules.values()):
            logger.info("The last work is saved. The next `join` offers it again, unless the run has moved far on.")

    async def run(self) -> None:
        node = self._node
        async with self._deciding:
            await self._resume()
        node.changed.set()
        while True:
            try:
                async with self._deciding:
                    if node.next_paths is not None:
                        await self._courier.settle()
                    node.mind_the_phase()
                    if node.changed.is_set():
                        node.changed.clear()
                        self._choose()
                    waiting = await self._advance()
                if isinstance(waiting, PathWorker):
                    await self._step(waiting)
                    continue
            except Diverged:
                async with self._deciding:
                    await self._roll_back()
                continue
            except Missing as error:
                logger.warning("%s. It will be fetched again.", error)
                waiting = "fetching a damaged file again"
                for shift in filter(None, (self._chosen, self._active)):
                    shift.feed.check_again()
            if waiting is None:
                continue
            self._show(waiting, training=False)
            node.presence.tokens_per_second = 0
            idle = not self._chosen and not self._active and not node.awaits_a_revision
            if idle and await self._planner.is_complete() and await self._finish():
                return
            await node.changed.wait()

    async def _resume(self) -> None:
        """From the last phase, with its unsent work, or else from the checkpoint."""
        node, trainer, loop = self._node, self._trainer, asyncio.get_running_loop()
        has_split = trainer.phase.paths != node.folder.phase.paths
        if (path := await loop.run_in_executor(self._thread, trainer.follow, node.folder)) is not None:
            with suppress(Missing):
                await self._begin(PathWorker(node, trainer, self._thread, self._courier, path))
                if not has_split and self._target:  # after a split, everyone chooses afresh
                    self._chosen = self._active
                    node.presence.path, node.presence.path_since_ms = path, int(self._clock() * 1000)
                    node.heartbeat.publish_soon()
                return
        for slot in range(len(node.folder.topology.slots)):
            node.notices.lose_unsent(slot, trainer.unsent_steps(slot) * self._config.step_tokens)
        try:
            await loop.run_in_executor(self._thread, trainer.restore, self._courier.checkpoint)
        except Invalid:
            node.notices.tell("damage", "The optimiser's saved state is damaged, so it starts afresh. Check the disk.")

    def _choose(self) -> None:
        node, chosen = self._node, self._chosen
        if self._watch.winding_down:
            self._chosen, self._idle_reason = None, "it leaves once its last work is merged"
            return
        starved = chosen is not None and chosen.starved()
        if chosen and starved:
            self._planner.pass_over(chosen.path)
        if node.folder.phase.state != "running":
            self._idle_reason = f"the organiser has {node.folder.phase.state} the run"
            return
        if not node.heartbeat.sees_the_run:
            if not chosen or starved or self._planner.progress()[chosen.path] >= self._target:
                self._idle_reason = self._idle_reason or "looking for a path that needs us"
                node.heartbeat.want_survey()
            return
        stayed_enough = bool(chosen and chosen.stayed_enough())
        under_way = self._active.path if self._active and self._active.has_data() else None
        views = self._planner.views(under_way, self._speed.tokens_per_second)
        choice = choose_path(node.id, views, stayed_enough, self._config.round_tokens, node.host.random)
        self._idle_reason = choice.reason if choice.path is None else ""
        if choice.path == node.presence.path:
            return
        if choice.path is None:
            self._chosen = None
        elif self._active and self._active.path == choice.path:
            self._chosen = self._active
        else:
            self._chosen = PathWorker(node, self._trainer, self._thread, self._courier, choice.path)
            logger.info("Chose path %s: %s.", self._chosen.name, choice.reason)
            self._watch.reason = f"it chose path {self._chosen.name}: {choice.reason}"
        node.presence.path, node.presence.path_since_ms = choice.path, int(self._clock() * 1000)
        node.heartbeat.publish_soon()

    async def _advance(self) -> PathWorker | str | None:
        """Do the next thing. Returns the shift if that is a step, and what we wait for if there is nothing."""
        if again := self._rolled_back:
            self._rolled_back = None
            await self._begin(again)
        chosen, active = self._chosen, self._active
        lacking = None
        if chosen and chosen is not active:
            lacking = chosen.lacking(bool(active and active.tokens_done() < self._target))
        if active is None:
            if chosen is None:
                return f"waiting: {self._idle_reason}"
            if lacking:
                return f"fetching {lacking} for path {chosen.name}"
            await self._begin(chosen)
            return None
        await active.apply()
        reached = active.tokens_done() >= self._target
        leaving = chosen is not active and not lacking
        # A contribution is of one path, so before a change all modules send their work in the same moment.
        if not leaving or reached or (await self._courier.is_free() and not active.awaits_a_merge()):
            await active.contribute(everything=leaving or reached)
            if leaving and not active.has_unsent_work():
                self._active = None
                if chosen:  # at once, since by the next look it may have a newer commit to wait for
                    await self._begin(chosen)
                return None
        if reached or not active.has_data():
            held = active.awaits_a_merge()
            if reached and held:
                return f"{held.holder.waiting_for()} of {held.module}"
            return f"done with path {active.name}" if reached else f"fetching data for path {active.name}"
        self._show(f"training path {active.name}", training=not leaving)
        return active

    async def _begin(self, shift: PathWorker) -> None:
        await shift.begin()
        self._active = shift

    def _show(self, activity: str, training: bool) -> None:
        """Tell the volunteer what we do, and proposers whether to wait for us."""
        node, activity = self._node, plain(activity)
        if activity != node.presence.activity:
            node.presence.activity = activity
            logger.info("Now %s.", activity)
        for held in node.modules.values():
            held.training = training and self._active is not None and held in self._active.held
        contributing = {module for module, held in node.modules.items() if held.contributing}
        if contributing != self._contributing:
            self._contributing = contributing
            node.heartbeat.publish_soon()

    async def _step(self, shift: PathWorker) -> None:
        began = self._clock()
        await shift.step()
        self._speed.count_step(self._clock() - began)
        self._node.presence.tokens_per_second = self._speed.tokens_per_second
        self._node.validator.budget.count_step()
        self._courier.count_step()
        self._watch.tokens_trained += self._config.step_tokens
        if self._trainer.recent_loss is not None:
            self._watch.losses.append(self._trainer.recent_loss)

    async def _roll_back(self) -> None:
        with suppress(Diverged):
            await self._courier.settle()
        if self._courier.deliveries != self._deliveries_by_then:
            self._divergences, self._deliveries_by_then = 0, self._courier.deliveries
        self._divergences += 1
        if self._divergences >= MAX_DIVERGENCES:
            raise DipacoError(
                f"Training gave numbers that are not finite {MAX_DIVERGENCES} times in a row; none of it was sent. "
                "Try another --device. If other peers see the same, the run's learning rate is too high."
            )
        assert self._active
        tokens = max(map(self._active.drop_unsent, range(len(self._active.held))))
        self._node.notices.tell(
            "divergence",
            f"Training gave numbers that are not finite. None was sent; we drop {tokens:,} tokens and go back to the "
            "shared state. If this recurs, try another --device.",
        )
        self._trainer.roll_back()
        self._active, self._rolled_back = None, self._active

    async def _finish(self) -> bool:
        """Returns False if a switch of branch has meanwhile left a path short, or the run is revised."""
        node = self._node
        node.presence.stage = "complete"
        self._show("waiting for a bootstrap node to confirm the final state", training=False)
        node.heartbeat.publish_soon()
        confirmed = await self._await_confirmation()
        node.mind_the_phase()
        if self._planner.held_paths_fall_short() or node.awaits_a_revision:
            node.presence.stage = "running"
            return False
        if not confirmed:
            logger.warning(
                "No bootstrap node confirmed the final state. Our part of it is in %s; to serve it, run "
                "`dipaco-peer bootstrap --state-dir %s`. Others add theirs the same way, with --initial-peers.",
                node.folder.path,
                node.folder.path.parent.parent,
            )
        return True

    async def _await_confirmation(self) -> bool:
        """A bootstrap node that comes into sight, or starts again, gets twice the time to fetch our heads.

        That is long enough for one that has declined our last commits to give way.
        """
        node, seen = self._node, set[tuple[str, int]]()
        seconds = CONFIRM_WITHIN_ROUNDS * max(self._config.training.round_seconds, lifetime_seconds(self._config))
        deadline, last_deadline = self._clock() + seconds, self._clock() + MAX_CONFIRM_WAITS * seconds
        while not self._planner.heads_confirmed():
            before, seen = (
                seen,
                {(peer, node.peer_table.live[peer].started_ms) for peer in node.peer_table.bootstrap_nodes()},
            )
            if seen - before:
                deadline = min(self._clock() + 2 * seconds, last_deadline)
            if self._clock() >= deadline:
                return False
            node.mind_the_phase()
            node.heartbeat.want_survey()
            node.changed.clear()
            await node.changed.wait()
        return True
