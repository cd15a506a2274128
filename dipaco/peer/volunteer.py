"""A volunteer's main loop: choose a path, train it, and leave when the run is complete."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass

from dipaco.averaging.anchor import Diverged
from dipaco.peer.context import NodeContext
from dipaco.peer.fetcher import BlobFetcher
from dipaco.peer.heartbeat import HeartbeatLoop
from dipaco.peer.membership import Membership
from dipaco.peer.notices import TrainingStats
from dipaco.peer.path_choice import PathChooser
from dipaco.peer.path_worker import PathWorker
from dipaco.peer.peer_table import lifetime_seconds
from dipaco.peer.phase_monitor import PhaseMonitor, PhaseOver
from dipaco.peer.probe_budget import ProbeBudget
from dipaco.peer.progress import RunProgress
from dipaco.peer.replicas import Replicas
from dipaco.peer.sender import Sender
from dipaco.peer.tasks import TrainerThread, at_most, next_change
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError, Invalid, Missing, plain
from dipaco.run.events import Event, Topic
from dipaco.training.trainer import Trainer

logger = logging.getLogger(__name__)
CONFIRM_WITHIN_ROUNDS = 2
MAX_CONFIRM_WAITS = 3
MAX_DIVERGENCES = 5
LAST_STEP_SECONDS = 0.5
LAST_MERGE_SECONDS = 1.5
SPEED_WINDOW_SECONDS = 3


@dataclass(frozen=True)
class _Waiting:
    activity: str
    topic: Topic = Topic.ACTIVITY


class StepMeter:
    """Counts a volunteer's steps: for its speed, its screen, and the time that loss probes may take."""

    def __init__(self, config: Config, stats: TrainingStats, probe_budget: ProbeBudget) -> None:
        self.stats = stats
        self.tokens_per_second = 0  # until it is known
        self._config = config
        self._probe_budget = probe_budget
        self._steps, self._seconds = 0, 0.0

    def count(self, seconds: float, loss: float | None) -> None:
        self._steps, self._seconds = self._steps + 1, self._seconds + max(seconds, 1e-6)
        if self._seconds >= SPEED_WINDOW_SECONDS or self._steps >= self._config.training.inner_steps:
            self.tokens_per_second = max(1, round(self._steps * self._config.step_tokens / self._seconds))
            self._steps, self._seconds = 0, 0.0
        self._probe_budget.count_step(max(seconds, 1e-6))
        self.stats.tokens_trained += self._config.step_tokens
        if loss is not None:
            self.stats.losses.append(loss)


class Volunteer:
    """Drives one `PathWorker` at a time, and has the next one fetch its path meanwhile."""

    def __init__(
        self,
        context: NodeContext,
        thread: TrainerThread[Trainer],
        membership: Membership,
        fetcher: BlobFetcher,
        replicas: Replicas,
        progress: RunProgress,
        phase: PhaseMonitor,
        heartbeat: HeartbeatLoop,
        chooser: PathChooser,
        meter: StepMeter,
    ) -> None:
        self._context = context
        self._thread, self._trainer = thread, thread.trainer
        self._membership = membership
        self._fetcher = fetcher
        self._replicas = replicas
        self._progress = progress
        self._phase = phase
        self._heartbeat, self._presence = heartbeat, heartbeat.presence
        self._chooser, self._supply = chooser, chooser.supply
        self._meter = meter
        self._sender = Sender(context, thread)
        self._target = context.folder.phase.target
        self._changed = phase.ended.subscribe(replicas.changed.subscribe())
        self._deciding = asyncio.Lock()  # free only during a step or a wait
        self._chosen: PathWorker | None = None
        self._active: PathWorker | None = None
        self._rolled_back: PathWorker | None = None
        self._idle_reason = ""
        self._divergences = self._batches_sent_by_then = 0
        self._contributing: set[str] = set()
        self._awaits_survey = self._winding_down = self._stopped = False

    async def run(self) -> None:
        """Train until the run is complete. Raises `PhaseOver` between two steps, with no work half sent."""
        try:
            async with self._deciding:
                await self._resume()
            self._changed.set()
            while not await self._step_or_wait():
                pass
        except PhaseOver:
            self._trainer.at_rest = True
            raise
        finally:
            self._stopped = True

    def in_use(self) -> set[str]:
        """Return the modules and files that training needs."""
        return {name for worker in {self._chosen, self._active} if worker for name in worker.in_use()}

    def has_work_in_hand(self) -> bool:
        """Return whether it is training, or has work that is not yet saved, merged or passed on."""
        return bool(self._active) or self._sender.is_saving or self._has_unmerged_work()

    def wind_down(self) -> None:
        """Send what there is, and take no more steps."""
        self._winding_down = True
        self._changed.set()

    async def leave(self) -> None:
        """Save all unsent work as contributions, and give them a moment to be merged. No step follows."""
        if self._stopped:
            return
        await self._deciding.acquire()
        await at_most(LAST_STEP_SECONDS, self._thread.call(lambda: None))
        with suppress(Diverged, OSError):  # then there is nothing to keep, or no room for it
            if self._active:
                await self._active.send_everything_now()
        self._show("leaving", training=False)
        await at_most(LAST_MERGE_SECONDS, self._wait_until_merged())
        if any(replica.contributing for replica in self._replicas.values()):
            logger.info("The last work is saved. The next `join` offers it again, unless the run has moved far on.")

    async def _step_or_wait(self) -> bool:
        """Do one turn of the main loop. Return whether the run is complete."""
        try:
            async with self._deciding:
                if self._phase.is_over:
                    await self._sender.flush()
                self._phase.raise_if_over()
                if self._changed.is_set():
                    self._changed.clear()
                    self._choose()
                next_up = await self._prepare_step()
            if isinstance(next_up, PathWorker):
                await self._step(next_up)
        except Diverged:
            async with self._deciding:
                await self._roll_back()
            return False
        except Missing as error:
            logger.warning("%s. It will be fetched again.", error)
            next_up = _Waiting("fetching a damaged file again")
            for worker in filter(None, (self._chosen, self._active)):
                worker.prefetcher.check_again()
        if not isinstance(next_up, _Waiting):
            return False
        self._show(next_up.activity, training=False, topic=next_up.topic)
        self._presence.tokens_per_second = 0
        idle = not self._chosen and not self._active and not self._phase.awaits_a_revision
        if idle and await self._progress.is_complete() and await self._finish():
            return True
        await self._changed.wait()
        return False

    async def _prepare_step(self) -> PathWorker | _Waiting | None:
        """Apply commits, contribute and change paths as is due. Return who steps next, or what we wait for."""
        if again := self._rolled_back:
            self._rolled_back = None
            await self._begin(again)
        chosen, active, lacking = self._chosen, self._active, None
        if chosen and chosen is not active:
            lacking = chosen.lacking(bool(active and active.tokens_done() < self._target))
        if active is None:
            if chosen is None:
                return _Waiting(f"waiting: {self._idle_reason}")
            if lacking:
                topic = Topic.ACTIVITY if chosen.has_data() else Topic.AWAITING_DATA
                return _Waiting(f"fetching {lacking} for path {chosen.name}", topic)
            await self._begin(chosen)
            return None
        await active.apply_commits()
        reached = active.tokens_done() >= self._target or not self._supply.has_any(active.path)
        leaving = chosen is not active and not lacking and not self._awaits_survey
        # A contribution is of one path, so before a change all modules send their work in the same moment.
        if not leaving or reached or (await self._sender.is_free() and not active.awaits_a_merge()):
            await active.contribute(everything=leaving or reached)
            if leaving and not active.has_unsent_work():
                self._active = None
                if chosen:  # at once, since by the next look it may have a newer commit to wait for
                    await self._begin(chosen)
                return None
        if reached and (replica := active.awaits_a_merge()):
            return _Waiting(f"{replica.holder.waiting_for()} of {replica.module}")
        if reached:
            return _Waiting(f"done with path {active.name}")
        if not active.has_data():
            return _Waiting(f"fetching data for path {active.name}", Topic.AWAITING_DATA)
        self._show(f"training path {active.name}", training=not leaving)
        return active

    async def _step(self, worker: PathWorker) -> None:
        began = self._context.now()
        await worker.step()
        self._meter.count(self._context.now() - began, self._trainer.recent_loss)
        self._presence.tokens_per_second = self._meter.tokens_per_second
        self._sender.count_step()

    async def _resume(self) -> None:
        """Go on from the last phase, with its unsent work, or else from the optimiser's checkpoint."""
        folder, notices, trainer = self._context.folder, self._context.notices, self._trainer
        has_split = trainer.phase.paths != folder.phase.paths
        if (path := await self._thread.call(trainer.follow, folder)) is not None:
            with suppress(Missing):
                await self._begin(self._worker_for(path))
                if has_split:  # everyone chooses afresh
                    self._set_awaits_survey(bool(self._target))
                elif self._target:
                    self._chosen = self._active
                    self._announce_path(path)
                return
        for slot in range(len(folder.topology.slots)):
            notices.lose_unsent(slot, trainer.unsent_steps(slot) * folder.config.step_tokens)
        try:
            await self._thread.call(trainer.restore, self._sender.checkpoint)
        except Invalid:
            notices.warn(Topic.DAMAGE, "The optimiser's saved state is damaged, so it starts afresh. Check the disk.")

    def _choose(self) -> None:
        """Review which path to train, and announce a change."""
        chosen, active, state = self._chosen, self._active, self._context.folder.phase.state
        if self._winding_down or self._membership.sees_the_run:
            self._set_awaits_survey(False)
        if self._winding_down:
            self._chosen, self._idle_reason = None, "it leaves once its last work is merged"
            return
        starved = chosen is not None and chosen.starved()
        if chosen and starved:
            self._chooser.pass_over(chosen.path)
        if state != "running":
            self._idle_reason = f"the organiser has {state} the run"
            return
        if not chosen and self._fetcher.base and (obstacle := self._fetcher.base.obstacle()):
            self._idle_reason = obstacle  # it may take hours, in which a path's holders mustn't count on us
            return
        if not self._membership.sees_the_run:
            done = chosen and self._progress.by_path()[chosen.path] >= self._target
            if not chosen or starved or done or not self._supply.has_any(chosen.path):
                self._idle_reason = self._idle_reason or "looking for a path that needs us"
                self._membership.request_survey()
            return
        stayed_enough = bool(chosen and chosen.stayed_enough())
        under_way = active.path if active and active.has_data() else None
        choice = self._chooser.choose(under_way, self._meter.tokens_per_second, stayed_enough)
        self._idle_reason = choice.reason if choice.path is None else ""
        if choice.path == self._presence.path:
            return
        if choice.path is None:
            self._chosen = None
        elif active and active.path == choice.path:
            self._chosen = active
        else:
            self._chosen = self._worker_for(choice.path)
            logger.info("Chose path %s: %s.", self._chosen.name, choice.reason)
            self._meter.stats.path_reason = f"it chose path {self._chosen.name}: {choice.reason}"
        self._announce_path(choice.path)

    def _set_awaits_survey(self, awaits: bool) -> None:
        """Train the old path on until a choice can be made. One survey won't do, as it may go stale during a step."""
        self._awaits_survey = self._membership.keeps_surveying = awaits

    def _worker_for(self, path: int) -> PathWorker:
        context, presence, membership = self._context, self._presence, self._membership
        worker = PathWorker(
            context, presence, membership, self._fetcher, self._replicas, self._thread, self._sender, self._supply, path
        )
        worker.prefetcher.changed.subscribe(self._changed)
        return worker

    def _announce_path(self, path: int | None) -> None:
        self._presence.path, self._presence.path_since_ms = path, int(self._context.now() * 1000)
        self._heartbeat.publish_soon()

    async def _begin(self, worker: PathWorker) -> None:
        await worker.begin()
        self._active = worker

    def _show(self, activity: str, training: bool, topic: Topic = Topic.ACTIVITY) -> None:
        """Tell the user what we do, and proposers whether to wait for us."""
        if (activity := plain(activity)) != self._presence.activity:
            self._presence.activity = activity
            Event(topic).log(logger, f"Now {activity}.")
        for replica in self._replicas.values():
            replica.training = training and self._active is not None and replica in self._active.replicas
        contributing = {module for module, replica in self._replicas.items() if replica.contributing}
        if contributing != self._contributing:
            self._contributing = contributing
            self._heartbeat.publish_soon()

    async def _roll_back(self) -> None:
        """Drop the unsent work after a step that gave numbers that aren't finite."""
        with suppress(Diverged):
            await self._sender.flush()
        if self._sender.batches_sent != self._batches_sent_by_then:
            self._divergences, self._batches_sent_by_then = 0, self._sender.batches_sent
        self._divergences += 1
        if self._divergences >= MAX_DIVERGENCES:
            raise DipacoError(
                f"Training gave numbers that are not finite {MAX_DIVERGENCES} times in a row; none of it was sent. "
                "Try another --device. If other peers see the same, the run's learning rate is too high."
            )
        assert self._active
        tokens = max(map(self._active.drop_unsent, range(len(self._active.replicas))))
        self._context.notices.warn(
            Topic.NOT_FINITE,
            f"Training gave numbers that are not finite. None was sent; we drop {tokens:,} tokens and go back to the "
            "shared state. If this recurs, try another --device.",
        )
        self._trainer.roll_back()
        self._active, self._rolled_back = None, self._active

    def _has_unmerged_work(self) -> bool:
        return any(replica.contributing for replica in self._replicas.values()) or self._progress.has_unshared_head()

    async def _wait_until_merged(self) -> None:
        changed = self._replicas.changed.subscribe()
        while self._has_unmerged_work():
            await next_change(changed)

    async def _finish(self) -> bool:
        """Wait for the final state to be safe. Return False if a fork or a revision has meanwhile made more work."""
        folder = self._context.folder
        self._presence.stage = "complete"
        self._show("waiting for a bootstrap node to confirm the final state", training=False)
        self._heartbeat.publish_soon()
        confirmed = await self._await_confirmation()
        self._phase.raise_if_over()
        if self._progress.has_unfinished_path() or self._phase.awaits_a_revision:
            self._presence.stage = "running"
            return False
        if not confirmed:
            logger.warning(
                "No bootstrap node confirmed the final state. Our part of it is in %s; to serve it, run "
                "`dipaco-peer bootstrap --state-dir %s`. Others add theirs the same way, with --initial-peers.",
                folder.path,
                folder.path.parent.parent,
            )
        return True

    async def _await_confirmation(self) -> bool:
        """Wait for our heads to be final, and for a bootstrap node to have them. Return whether one does.

        One that comes into sight, or starts again, gets twice the time. That is long enough for one that has declined
        our last commits to give way.
        """
        config, now, peer_table = self._context.config, self._context.now, self._membership.peer_table
        seconds = CONFIRM_WITHIN_ROUNDS * max(config.training.round_seconds, lifetime_seconds(config))
        deadline, last_deadline, seen = now() + seconds, now() + MAX_CONFIRM_WAITS * seconds, set[tuple[str, int]]()
        while self._progress.heads_may_change() or not self._progress.heads_confirmed():
            before, seen = seen, {(peer, peer_table.live[peer].started_ms) for peer in peer_table.bootstrap_nodes()}
            if seen - before:
                deadline = min(now() + 2 * seconds, last_deadline)
            if now() >= deadline:
                return self._progress.heads_confirmed()
            self._phase.raise_if_over()
            self._membership.request_survey()
            self._changed.clear()
            await self._changed.wait()
        return True
