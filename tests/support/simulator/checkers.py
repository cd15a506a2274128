"""Checks the promises from outside the nodes: from their disks, their messages, their steps and their output.

A failure's message starts with the name of what went wrong.
"""

import math
from collections import defaultdict

import numpy as np

from dipaco.dht.requests import PutHead, PutOffer
from dipaco.run.errors import Invalid
from dipaco.run.events import Topic
from dipaco.run.messages import Bundle, open_commit, open_input
from tests.support.simulator.history import History

LONGEST_PAUSE_SECONDS = 0.5  # between two steps
RESTARTS = (Topic.DISK_FULL, Topic.CLOCK_SET_BACK, Topic.CLOCK_OUTVOTED, Topic.NOT_ADMITTED)


class Checkers:
    def __init__(self, world):
        self._world = world
        self._run_files = {blob.id for blob in world.run.files}
        self._token_files = {blob.id for blob in world.run.index.files()}
        self.history = History(world.run, self.require, world.config_of)
        self.heads = defaultdict(dict)  # on each machine's disk, for each module
        self.sent = {}  # each contribution that was offered, with the process and the holder that made it
        self.damaged = set()
        self.unwell = set()  # machines that have had a wrong clock or a full disk, so may start afresh
        self.switches = []
        self.step_seconds = defaultdict(float)
        self._on_lost_disks = defaultdict(set)  # heads, and the run's files
        self._vouched = defaultdict(dict)  # the last head that a machine told others of
        self._step_ends = {}
        self._stuck_since = {}
        self._owed_events = []
        self._misdated = set()
        self._behind_alike = set()  # machines whose clock is behind, and that another wrong clock has agreed with
        self._saved_offers = set()

    def require(self, holds, failure):
        """The promises are made to honest swarms. With cheats in one, only that honest keys keep their good name."""
        if not holds and (failure.startswith("false accusation") or not self._has_cheats()):
            self._world.errors.append(AssertionError(failure))

    def misdated(self, head):
        """It was made under a wrong clock, so it is no part of the winning history."""
        return head in self._misdated

    def excuse(self, machine):
        """Something was done to it that rightly holds it up."""
        self._step_ends.pop(machine.process, None)
        self._stuck_since = {key: since for key, since in self._stuck_since.items() if key[0] is not machine.process}

    def expect_event(self, machine, *topics):
        """Its present process must soon tell its user of one of these."""
        self._owed_events.append((machine.process, len(machine.events), self._world.now, topics))

    def on_event(self, machine, event, text):
        match event.topic:
            case Topic.DAMAGE:
                self.require(machine in self.damaged, f"lost history: {machine} says: {text}")
            case Topic.BANNED_A_PEER:
                accused = [each for each in self._world.machines if each.key.id == event.peer]
                self.require(all(each.cheat for each in accused), f"false accusation: {machine} says: {text}")
            case Topic.CLOCK_OUTVOTED if len(self.unwell) > 1:  # by wrong clocks
                self.excuse(machine)
            case topic if topic in RESTARTS and machine in self.unwell:
                self.excuse(machine)
            case Topic.NEW_PHASE:  # the tests of growth bound this pause
                self.excuse(machine)
            case Topic.AWAITING_DATA if self._awaits_data(machine):
                self._step_ends.pop(machine.process, None)

    def _awaits_data(self, machine):
        """It started with its first file, and one that it has asked for since has yet to come."""
        return any(not self._has_file(machine, name) for name in machine.process.asked_for & self._token_files)

    def on_step(self, process, seconds):
        now = self._world.scheduler.now
        pause = now - self._step_ends.get(process, now)
        excused = not process.alive or self._hindered(process.machine) or self._may_be_done()
        self.require(excused or pause < LONGEST_PAUSE_SECONDS, f"waiting: {process} took no step for {pause:.1f} s")
        self._step_ends[process] = now + seconds
        self.step_seconds[process.machine] += seconds

    def on_pseudo_gradient(self, process, sent, trained):
        self.require(_close(sent, trained), f"double count: {process} sent other work than it did since it last sent")

    def on_apply(self, process, state, weights_less_unsent):
        self.require(self.history.has_weights(state), f"drift: {process} trains from a state that no commit has")
        self.require(_close(weights_less_unsent, state), f"drift: {process} isn't at the state plus its unsent work")

    def on_request(self, process, peer, request):
        if not process.alive:
            return
        if isinstance(request, PutHead):
            self._vouched[process.machine][request.module] = request.head.commit
        elif isinstance(request, PutOffer) and not isinstance(offered := open_input(request.input), Bundle):
            self.history.note_contribution(offered)
            if offered not in self.sent and offered.signer == process.machine.key.id:
                self.sent[offered] = process, process.node.replicas.get(offered.body.module)
                saved = offered.text.encode() in self._saved_offers
                self.require(saved or process.machine in self.damaged, f"lost history: {process} sent before it saved")

    def on_publish(self, process, heartbeat):
        self._vouched[process.machine] = {module: each.head.commit for module, each in heartbeat.body.holdings.items()}

    def on_disk_change(self, machine, folder, name, file):
        if self._has_cheats():
            return
        if name == "head":
            self._on_head(machine, folder.rpartition("/")[2], file and self.history.add(open_commit(file.content)))
        elif folder.endswith("/outbox") or "/queued/" in folder:
            self._saved_offers.update([file.content] if file and file.synced else [])
        elif len(name) == 64 and folder.endswith("/blobs"):
            if file:
                self.history.blobs.setdefault(name, file.content)
            elif name in self._run_files and machine not in self.damaged:
                held = self._on_lost_disks[name] or any(self._has_file(each, name) for each in self._world.machines)
                self.require(held, f"lost history: {machine} deleted the last copy of a file")
        elif len(name) == 64 and file and folder.endswith("/commits"):
            self.history.add(open_commit(file.content))

    def on_death(self, machine):
        """A power cut may undo a change that nobody has been told of, and no other."""
        for module in () if self._has_cheats() else self._world.modules:
            try:
                head = self.history.add(open_commit((machine.folder().module_folder(module) / "head").read_bytes()))
            except (FileNotFoundError, Invalid):
                head = None
            told = self.history.commits.get(self._vouched[machine].get(module))
            if told and not self.misdated(told) and module in self.heads[machine] and machine not in self.damaged:
                saved = head and self.history.may_replace(head, told)
                self.require(saved, f"lost history: {machine} announced {module} unsaved")
            self.heads[machine].pop(module, None)
            self.heads[machine].update({module: head} if head else {})
        self._vouched[machine] = {}

    def on_disk_lost(self, machine, partly=False):
        if hasattr(machine, "disk"):
            for module, head in self.heads[machine].items():
                self._on_lost_disks[module].add(head)
            for name in self._run_files:
                self._on_lost_disks[name].update([machine] if self._has_file(machine, name) else [])
        self._vouched[machine] = {}
        if partly:
            self.damaged.add(machine)
        else:
            self.heads[machine] = {}
            self.damaged.discard(machine)

    def look(self):
        """Called several times a round."""
        behind = self._behind()
        self._behind_alike = behind if len(behind) > 1 else self._behind_alike & behind
        for machine in self._world.machines:
            if machine.node and not machine.process.frozen and not self._hindered(machine):
                self._look_for_freeze(machine.process)
        owed, self._owed_events = self._owed_events, []
        for process, first, since, topics in owed:
            if process.alive and not any(event.topic in topics for event in process.machine.events[first:]):
                since = self._world.now if process.frozen else since
                in_time = self._world.now < since + 3 * self._world.lifetime + 2
                self.require(in_time, f"silence: {process} didn't tell of {topics[0].name}")
                self._owed_events.append((process, first, since, topics))

    def _look_for_freeze(self, process):
        """Whatever the others do, a holder with a state and a contribution gets some commit in bounded time."""
        now, config = self._world.now, self._world.config
        for module, held in process.node.replicas.items():
            key, log = (process, module), held.holder.log
            head, since = self._stuck_since.pop(key, (None, now))
            if (
                held.contributor.outstanding
                and held.holder.has_state
                and process.node.heartbeat.presence.stage != "gone"
            ):
                self._stuck_since[key] = (log.head, since if head == log.head else now)
                limit = 2 + process.node.membership.placement.depth(module) + config.swarm.cell_size / 4 + 1
                self.require(
                    head != log.head or now - since < limit, f"frozen: {module} on {process} for {limit} rounds"
                )

    def _on_head(self, machine, module, head):
        before = self.heads[machine].pop(module, None)
        if head:
            self.heads[machine][module] = head
            self._misdated.update([head] if head.latest_time > self._world.scheduler.now + 30 else [])
        if not before or machine in self.damaged or self.misdated(before):
            return
        if machine in self._behind_alike or (machine.skew < -60 and len(self._behind()) > 1):
            return  # two clocks that agree are believed, so true commits may seem misdated (docs/design/faults.md)
        if head is None:
            self._vouched[machine].pop(module, None)
            others = [
                *(heads[module] for heads in self.heads.values() if module in heads),
                *self._on_lost_disks[module],
            ]
            kept = any(other.chain_weight >= before.chain_weight for other in others)
            self.require(kept, f"lost history: {machine} let go of the best copy of {module}")
            return
        self.require(
            self.history.may_replace(head, before), f"lost history: {machine} went to a worse head of {module}"
        )
        if not head.descends_from(before):
            self.switches.append((self._world.now, machine, module))
            self.expect_event(machine, Topic.FORK, Topic.CLOCKS_DIFFER, *RESTARTS)

    def _has_cheats(self):
        return any(machine.cheat for machine in self._world.machines)

    def _behind(self):
        return {machine for machine in self._world.machines if machine.skew < -60}

    def _hindered(self, machine):
        return machine in self.damaged or machine.disk.capacity < math.inf or abs(machine.skew) > 60

    def _may_be_done(self):
        return self._world.config.training.tokens_per_path < 10**9

    def _has_file(self, machine, name):
        return (machine.folder().store.folder / name).is_file()


def _close(one, other):
    return bool(np.abs(one - other).max() < 1e-4)
