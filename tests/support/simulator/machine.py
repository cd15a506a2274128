"""A volunteer's or an organiser's computer, and the things that happen to it."""

import math
from random import Random

from dipaco.dht.daemon import Listening
from dipaco.peer.bootstrap import serve_run
from dipaco.peer.credentials import Credentials
from dipaco.peer.handle import NodeHandle
from dipaco.peer.host import Host
from dipaco.peer.join import VolunteerRole
from dipaco.peer.schedule import leave
from dipaco.peer.supervisor import NodeOptions, open_run, supervise, wait_for_run
from dipaco.peer.tasks import TrainerThread
from dipaco.run.errors import DipacoError, first_cause
from dipaco.run.events import Event, Topic
from dipaco.run.folder import RunFolder
from dipaco.run.schema import hash_of
from dipaco.storage.state_dir import StateDir
from tests.support.simulator.disk import Disk, Mount
from tests.support.simulator.loop import ProcessLoop
from tests.support.simulator.network import FakeNetwork
from tests.support.simulator.toy import TICKET


class Machine:
    def __init__(self, world, name, key, role, speed=1.0, keep_bytes=10**9, behind_nat=False, source=None):
        """At speed 1, a full round of steps takes 80% of the round length."""
        self.world = world
        self.name = name
        self.key = key
        self.role = role
        self.speed = speed
        self.keep_bytes = keep_bytes
        self.behind_nat = behind_nat
        self.source = source  # the DIR that a founder serves
        self.address = f"/dns/{name}.invalid/tcp/1/p2p/{key.id}"
        self.dht_id = int(hash_of(key.id)[:15], 16)
        self.credentials = Credentials(tickets=(TICKET,) if world.run.policy.by_ticket else ())
        self.cheat = None  # how it misbehaves, if it does
        self.data = None  # stands in for the files of `join --data`
        self.skew = 0.0
        self.upload_rate = self.download_rate = math.inf  # bytes a second
        self.initial_peers = []
        self.output = []
        self.events = []  # those of its lines that have one
        self.tokens_trained = 0
        self.process = None
        self.up = False
        self.wipe()

    def __repr__(self):
        return self.name

    def clock(self):
        return self.world.scheduler.now + self.skew

    def link_rate(self, receiver):
        return min(self.upload_rate, receiver.download_rate)

    def step_seconds(self):
        training = self.world.config.training
        usual = 0.8 * training.round_seconds / training.inner_steps
        return usual / self.speed * self.world.random.uniform(0.95, 1.05) if self.speed else math.inf

    def said(self, words):
        return [line for line in self.output if words in line]

    def count(self, topic):
        return sum(event.topic is topic for event in self.events)

    def bans(self, other):
        """Return how often it has reported that it bans another machine's key."""
        return self.events.count(Event(Topic.BANNED_A_PEER, peer=other.key.id))

    @property
    def node(self):
        return self.process.node if self.up else None

    def folder(self):
        """Return its run folder, on a mount of its own that outlasts the process."""
        return RunFolder(Mount(self.disk).root / "state" / "runs" / self.world.run.id[:32], self.world.run.signed)

    def start(self, *through):
        assert not self.up
        self.initial_peers = [each.address for each in through] or self.initial_peers
        self.process, self.up = Process(self), True
        self.world.links.machines[self.key.id] = self
        return self

    def kill(self, power_cut=False):
        if self.up:
            self.process.die()
            if power_cut:
                self.disk.cut_power(self.world.random)
            self.world.checkers.on_death(self)

    def crash_after(self, disk_changes):
        """Cut the power after so many more changes to its disk, in the middle of whatever it is writing."""
        self.process.mount.changes_left = disk_changes

    def interrupt(self):
        """Press Ctrl-C."""
        if self.up and not self.process.leaving:
            self.process.loop.thaw()
            self.process.leaving = self.process.loop.create_task(leave(self.process.main, self.process.handle))
            self.process.leaving.add_done_callback(self.process.stop_after_leaving)

    def freeze(self):
        self.process.loop.freeze()
        self.world.checkers.excuse(self)

    def thaw(self):
        if self.up and self.process.frozen:
            self.process.loop.thaw()
            self.world.checkers.excuse(self)

    def wipe(self):
        """Give it an empty disk. It keeps its key."""
        assert not self.up
        self.world.checkers.on_disk_lost(self)
        self.disk = Disk(lambda *change: self.world.checkers.on_disk_change(self, *change))

    def damage(self, choose):
        """Cut short, alter or delete the stored file that `choose` picks from their paths."""
        files, random = dict(self.disk.files()), self.world.random
        if (path := choose(sorted(files))) is None:
            return
        self.world.checkers.on_disk_lost(self, partly=True)
        content, (folder, _, name) = files[path].content, path.rpartition("/")
        place = random.randrange(len(content) or 1)
        altered = content[:place] + bytes([content[place] ^ 1 if content else 0]) + content[place + 1 :]
        del self.disk.folders[folder][name]
        if (new := random.choice([content[:place], altered, None])) is not None:
            self.disk.folders[folder][name] = file = type(files[path])(new)
            file.synced = True


class Process:
    def __init__(self, machine):
        world = self.world = machine.world
        self.machine = machine
        self.alive = True
        self.node = self.trainer = None
        self.asked_for = set()
        self.handle, self.leaving = NodeHandle(), None
        self.outcome = None  # "complete", "interrupted", "killed", or the words that it exits with
        self.mount = Mount(machine.disk, lambda: machine.kill(power_cut=True))
        self.loop = ProcessLoop(world.scheduler, self, lambda: world.random.random() * 0.02, world.errors.append)
        self.network = FakeNetwork(world.links, self, world.checkers.on_request)
        started_ms = int(machine.clock() * 1000)
        self.host = Host(machine.key, self.network, machine.clock, Random(world.random.random()), started_ms)
        self.main = self.loop.create_task(self._run())
        self.main.add_done_callback(self._exit)

    def __repr__(self):
        return self.machine.name

    @property
    def frozen(self):
        return self.loop.backlog is not None

    def on_publish(self, heartbeat):
        self.world.checkers.on_publish(self, heartbeat)

    def stop_after_leaving(self, task):
        self.world.errors += [task.exception()] if self.alive and task.exception() else []
        self.main.cancel()

    def die(self):
        self._stop("killed")
        self.loop.thaw()
        self.main.cancel()

    def _stop(self, outcome):
        self.outcome, self.alive, self.mount.alive, self.machine.up = outcome, False, False, False
        self.network.close()

    async def _run(self):
        machine, host = self.machine, self.host
        state = StateDir(self.mount.root / "state", None)
        options = NodeOptions(
            state, Listening(), machine.initial_peers, machine.keep_bytes, machine.credentials, handle=self.handle
        )
        if machine.role == "bootstrap":
            return await serve_run(host, options, machine.source, lambda *ready: None)
        folder, _ = await open_run(host, options, await wait_for_run(host, options), "training on the CPU")
        trainer = self.trainer = self.world.trainer_for(folder, self)
        if machine.cheat:
            machine.cheat.corrupt_trainer(trainer)
        thread = TrainerThread(trainer, trainer)
        role = VolunteerRole(thread, options, options.keep_bytes, "training on the CPU", data=machine.data)
        await supervise(host, folder, options, role)

    def _exit(self, task):
        error = None if task.cancelled() else task.exception()
        if not self.alive:
            return
        if error and not isinstance(first_cause(error), DipacoError | OSError):
            self.world.errors.append(error)
        self._stop(str(first_cause(error)) if error else "interrupted" if task.cancelled() else "complete")
        self.world.note(self.machine, f"exit: {self.outcome}")
