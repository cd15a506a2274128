"""Checks the promises from outside the nodes: from their disks, their messages, their steps and their output.

Honest machines owe every promise whether or not there are cheats, and cheats owe nothing. The few cases in which a
cheat may rightly make an honest machine break one are the `_excused_...` methods, each with its reason.
"""

import math
from collections import defaultdict

import numpy as np

from dipaco.averaging.catch_up import VOID_WITHIN_COMMITS
from dipaco.averaging.misconduct import LEAST_DISTINCT_SEQUENCES
from dipaco.averaging.reputation import BANNED_WITHIN_COMMITS
from dipaco.dht.requests import PutHead, PutOffer
from dipaco.run.errors import Invalid
from dipaco.run.events import Topic
from dipaco.run.messages import Bundle, open_commit, open_input
from tests.support.simulator.history import History
from tests.support.simulator.promises import Promise, Violation

LONGEST_PAUSE_SECONDS = 0.5  # between two steps
RESTARTS = (Topic.DISK_FULL, Topic.CLOCK_SET_BACK, Topic.CLOCK_OUTVOTED, Topic.NOT_ADMITTED)


class Checkers:
    def __init__(self, world):
        self._world = world
        self._run_files = {blob.id for blob in world.run.files}
        self._token_files = {blob.id for blob in world.run.index.files()}
        self.history = History(world.run, world.config_of)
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
        self._sequences = {}
        self._exempt = set()  # pairs of a promise and a machine

    def require(self, holds, promise, machine, deed):
        """Note a violation, which the world raises after the node's turn. Raised here, the node might catch it."""
        if not holds and not machine.cheat and (promise, machine) not in self._exempt:
            self._world.errors.append(Violation(promise, f"{machine} {deed}"))

    def exempt(self, promise, *machines):
        """Release machines from one promise, for a scenario in which they must break it."""
        self._exempt.update((promise, machine) for machine in machines)

    def misdated(self, head):
        """Return whether a commit was made under a wrong clock, and so is no part of the winning history."""
        return head in self._misdated

    def excuse(self, machine):
        """Restart a machine's deadlines, after a fault that rightly held it up."""
        self._step_ends.pop(machine.process, None)
        self._forget_deadlines(machine.process)

    def _forget_deadlines(self, process):
        self._stuck_since = {key: since for key, since in self._stuck_since.items() if key[0] is not process}

    def expect_event(self, machine, *topics):
        """Require the machine's present process to log an event with one of these topics soon."""
        self._owed_events.append((machine.process, len(machine.events), self._world.now, topics))

    def on_event(self, machine, event, text):
        match event.topic:
            case Topic.DAMAGE:
                self.require(machine in self.damaged, Promise.DISK_IS_SOUND, machine, f"says: {text}")
            case Topic.BANNED_A_PEER:
                deserved = self._is_cheat(event.peer) or self._made_the_same_step(machine.key.id, event.peer)
                self.require(deserved, Promise.NO_FALSE_BAN, machine, f"says: {text}")
            case Topic.CLOCK_OUTVOTED if len(self.unwell) > 1:  # by wrong clocks
                self.excuse(machine)
            case topic if topic in RESTARTS and machine in self.unwell:
                self.excuse(machine)
            case Topic.NEW_PHASE:  # the tests of growth bound this pause
                self.excuse(machine)
            case Topic.AWAITING_DATA if self._awaits_data(machine):
                self._step_ends.pop(machine.process, None)

    def _made_the_same_step(self, *keys):
        """The toy's step depends on one token, so two can coincide on batches from which no real model's would."""
        config = self._world.config
        steps = [each for each in self.sent if each.body.tokens == config.step_tokens]
        payloads = ({each.body.payload for each in steps if each.signer == key} for key in keys)
        return config.training.batch_size >= LEAST_DISTINCT_SEQUENCES and bool(set.intersection(*payloads))

    def _awaits_data(self, machine):
        """Return whether a token file that the machine has asked for has yet to come."""
        return any(not self._has_file(machine, name) for name in machine.process.asked_for & self._token_files)

    def on_step(self, process, seconds):
        now = self._world.scheduler.now
        pause = now - self._step_ends.get(process, now)
        excused = not process.alive or self._hindered(process.machine) or self._may_be_done()
        in_time = excused or pause < LONGEST_PAUSE_SECONDS
        self.require(in_time, Promise.NOBODY_WAITS, process.machine, f"took no step for {pause:.1f} s")
        self._step_ends[process] = now + seconds
        self.step_seconds[process.machine] += seconds

    def on_pseudo_gradient(self, process, sent, trained):
        self.require(_close(sent, trained), Promise.WORK_SENT_ONCE, process.machine, "sent other work than it did")

    def on_apply(self, process, state, weights_less_unsent):
        promise, machine = Promise.TRAINER_AT_COMMIT, process.machine
        self.require(self.history.has_weights(state), promise, machine, "trains from a state that no commit has")
        self.require(_close(weights_less_unsent, state), promise, machine, "isn't at the state plus its unsent work")

    def on_request(self, process, peer, request):
        if not process.alive:
            return
        if isinstance(request, PutHead):
            self._vouched[process.machine][request.module] = request.head.commit
        elif isinstance(request, PutOffer) and not isinstance(offered := open_input(request.input), Bundle):
            self._note_sequence(offered)
            if offered not in self.sent and offered.signer == process.machine.key.id:
                self.sent[offered] = process, process.node.replicas.get(offered.body.module)
                saved = offered.text.encode() in self._saved_offers or process.machine in self.damaged
                self.require(saved, Promise.SAVED_BEFORE_SENT, process.machine, "sent before it saved")

    def on_publish(self, process, heartbeat):
        self._vouched[process.machine] = {module: each.head.commit for module, each in heartbeat.body.holdings.items()}

    def on_disk_change(self, machine, folder, name, file):
        if name == "head":
            self._on_head(machine, folder.rpartition("/")[2], file and self._on_commit(machine, file))
        elif folder.endswith("/outbox") or "/queued/" in folder:
            self._saved_offers.update([file.content] if file and file.synced else [])
        elif len(name) == 64 and folder.endswith("/blobs"):
            if file:
                self.history.blobs.setdefault(name, file.content)
            elif name in self._run_files and machine not in self.damaged:
                held = self._on_lost_disks[name] or any(self._has_file(each, name) for each in self._world.machines)
                self.require(held, Promise.LAST_COPY_KEPT, machine, "deleted the last copy of a file")
        elif len(name) == 64 and file and folder.endswith("/commits"):
            self._on_commit(machine, file)

    def on_death(self, machine):
        """Check the disk after a kill. A power cut may undo only changes that no peer has been told of."""
        for module in self._world.modules:
            try:
                head = self.history.add(open_commit((machine.folder().module_folder(module) / "head").read_bytes()))
            except (FileNotFoundError, Invalid):
                head = None
            told = self.history.commits.get(self._vouched[machine].get(module))
            if told and not self.misdated(told) and module in self.heads[machine] and machine not in self.damaged:
                saved = head and self._may_give_way(told, head)
                self.require(saved, Promise.SAVED_BEFORE_ANNOUNCED, machine, f"announced {module} unsaved")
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
        """Check the promises that have a deadline. The world calls this several times a round."""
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
                self.require(in_time, Promise.SWITCH_TOLD, process.machine, f"didn't tell of {topics[0].name}")
                self._owed_events.append((process, first, since, topics))

    def _look_for_freeze(self, process):
        """Whatever the others do, a holder with a state and a contribution gets some commit in bounded time."""
        now, config = self._world.now, self._world.config
        if not process.node.heartbeat._written:  # its first lookups may have to time out, which takes seconds
            return self._forget_deadlines(process)
        for module, held in process.node.replicas.items():
            key, log = (process, module), held.holder.log
            head, since = self._stuck_since.pop(key, (None, now))
            if (
                held.contributor.outstanding
                and held.holder.has_state
                and process.node.heartbeat.presence.stage != "gone"
            ):
                self._stuck_since[key] = (log.head, since if head == log.head else now)
                # A holder learns of a move only at the end of a beat, which lost lookups can make long.
                depth = max(process.node.membership.placement.depth(module), len(held.holder.group.digits))
                limit = 2 + depth + config.swarm.cell_size / 4 + 1
                in_time = head != log.head or now - since < limit
                self.require(in_time, Promise.ROUNDS_CLOSE, process.machine, f"got no commit of {module} in time")

    def _note_sequence(self, contribution):
        body = contribution.body
        if self._sequences.setdefault((contribution.signer, body.module, body.sequence), contribution) != contribution:
            for machine in self._machines_with(contribution.signer):
                self.require(False, Promise.SEQUENCE_USED_ONCE, machine, f"used a number twice in {body.module}")

    def _on_commit(self, machine, file):
        entry = open_commit(file.content)
        commit = self.history.add(entry)
        for contribution in commit.contributions:
            self._note_sequence(contribution)
        for promise, flaw in commit.flaws.items():
            detail = f"holds round {commit.round} of {entry.body.module}, which {flaw}"
            excused = promise is Promise.UPDATE_IS_MEAN and self._excused_as_unable_to_recompute(machine, entry)
            self.require(excused, promise, machine, detail)
        return commit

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
            self.require(kept, Promise.LAST_COPY_KEPT, machine, f"let go of the best copy of {module}")
            return
        self.require(
            self._may_give_way(before, head), Promise.NO_WORSE_HEAD, machine, f"went to a worse head of {module}"
        )
        if not head.descends_from(before):
            self.switches.append((self._world.now, machine, module))
            self.expect_event(machine, Topic.FORK, Topic.CLOCKS_DIFFER, *RESTARTS)

    def _may_give_way(self, before, after):
        return self.history.may_replace(after, before) or self._excused_as_leaving_a_bad_commit(before, after)

    def _excused_as_unable_to_recompute(self, machine, entry):
        """A holder may follow a cheat's wrong update if it lacks an input, as it fetches updates and not inputs.

        So may any holder once others have built too far on it to go back, or they would never agree again.
        """
        has_inputs = all(self._has_file(machine, each.body.payload.id) for each in entry.inputs)
        replica = machine.node and machine.node.replicas.get(entry.body.module)
        job = replica and replica._adopting
        is_deep = job and job.log.round >= entry.body.round + VOID_WITHIN_COMMITS
        return self._is_cheat(entry.signer) and (is_deep or not has_inputs)

    def _excused_as_leaving_a_bad_commit(self, before, after):
        """A holder that learns of a wrong update, or of a cheat's harm, gives up that and all that was built on it."""
        undone = before.undone_by(after)
        signers = {each.signer for commit in undone for each in commit.contributions}
        is_recent_harm = len(undone) <= BANNED_WITHIN_COMMITS and any(map(self._is_cheat, signers))
        return is_recent_harm or any(Promise.UPDATE_IS_MEAN in commit.flaws for commit in undone)

    def _is_cheat(self, key):
        return all(machine.cheat for machine in self._machines_with(key))

    def _machines_with(self, key):
        return [machine for machine in self._world.machines if machine.key.id == key]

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
