"""A swarm of simulated machines."""

import hashlib
from random import Random

from dipaco.monitoring.observer import Observer
from dipaco.peer.heartbeat import GOODBYE_SECONDS
from dipaco.peer.peer_table import lifetime_seconds
from dipaco.run.keys import Key
from dipaco.run.policy import Amendment, Revision
from dipaco.run.presets import overridden
from dipaco.run.signed import sign
from tests.support.simulator.checkers import Checkers
from tests.support.simulator.directory import FakeDirectory
from tests.support.simulator.loop import ProcessLoop, Scheduler
from tests.support.simulator.machine import Machine
from tests.support.simulator.network import FakeNetwork, Links
from tests.support.simulator.promises import Promise, Violation
from tests.support.simulator.stand_ins import standing_in
from tests.support.simulator.toy import ORGANISER, ToyTrainer, toy_run

START = 1_800_000_000.0
LOOKS_PER_ROUND = 4


class World:
    """The machines, their links and clock, and the checkers. Use it in a `with` block. Times are in round lengths."""

    def __init__(self, seed, *settings, tree=None, adapters=False, echo=False):
        self.seed = seed
        self.random = Random(seed)
        self.scheduler = Scheduler(START)
        self.links = Links(self.random)
        self.machines = []
        self.errors = []
        self.probes = 0
        self.trace = hashlib.sha256()
        self._settings = settings
        self._tree = tree
        self._adapters = adapters
        self._echo = echo
        self._sides = []
        self._amendments = []

    def __enter__(self):
        with standing_in(self.scheduler):  # apart, or a run that isn't cached yet would use up scratch names
            self.run = self.make_run()
        self._stand_ins = standing_in(self.scheduler)
        self._stand_ins.__enter__()
        self.config = self.run.manifest.config
        self.modules = self.run.manifest.topology.modules()  # after the last split
        self.revisions = 0
        self.round_seconds = self.config.training.round_seconds
        self.lifetime = lifetime_seconds(self.config) / self.round_seconds
        self.checkers = Checkers(self)
        return self

    def __exit__(self, *exception):
        for machine in self.up():
            machine.process.die()
        self.scheduler.run_until(self.scheduler.now + 2 * GOODBYE_SECONDS)
        self._stand_ins.__exit__(None, None, None)

    def make_run(self):
        return toy_run(*self._settings, tree=self._tree, adapters=self._adapters)

    def trainer_for(self, folder, process):
        return ToyTrainer(folder, process, self.checkers)

    @property
    def now(self):
        return (self.scheduler.now - START) / self.round_seconds

    def note(self, machine, text, event=None):
        line = f"{self.now:7.2f} {machine or '*'}: {text}"
        self.trace.update(line.encode())
        if machine:
            machine.output.append(text)
        if event:
            machine.events.append(event)
            self.checkers.on_event(machine, event, text)
        if self._echo:
            print(line)

    def add(self, role="volunteer", key=None, **options):
        name = f"{role[0]}{len(self.machines)}"
        key = key or Key(hashlib.sha256(f"{self.seed} {name}".encode()).digest())
        self.machines.append(Machine(self, name, key, role, **options))
        if self._echo:
            print(f"{name} is {key.id[-8:]} {options}")
        return self.machines[-1]

    def found(self, volunteers=0, **options):
        """Returns a bootstrap node with the run, then that many volunteers, all started."""
        founder = self.add("bootstrap", source=self.run).start()
        return [founder, *(self.add(**options).start(founder) for _ in range(volunteers))]

    def up(self):
        return [machine for machine in self.machines if machine.up]

    def shapes(self):
        """Return the numbers of paths that the nodes have."""
        return {machine.node.context.folder.phase.paths for machine in self.up() if machine.node}

    def modules_reached(self):
        """Return the modules after the last split. A run that chooses its shape may stop short of all."""
        return self.run.phase.other(0, max(self.shapes(), default=1)).modules if self._tree else self.modules

    def holders(self, module):
        """Return the log of each node whose heartbeat names the module."""
        held = ((machine, machine.node and machine.node.replicas.get(module)) for machine in self.machines)
        return {machine: each.holder.log for machine, each in held if each and each.advertised}

    def partition(self, side):
        others = [machine for machine in self.machines if machine not in side]
        self.links.blocked |= {pair for one in side for other in others for pair in ((one, other), (other, one))}
        self._sides = [side, others]

    def heal(self):
        self.links.blocked.clear()
        for side in self._sides:
            FakeDirectory.estrange([machine.process.network.directory for machine in side if machine.up])
        self._sides = []

    def config_of(self, revision):
        revised = (each.config for amendment in self._amendments for each in amendment.body.revisions)
        return [self.run.manifest.config, *revised][revision]

    def revise(self, through, *settings, **more):
        """Sign the next revision as the organiser, and give it to one node."""
        self.revisions += 1
        revision = Revision(number=self.revisions, config=overridden(self.config, settings), **more)
        self._amendments.append(sign(ORGANISER, Amendment(run=self.run.id, term=0, revisions=(revision,))))

        async def deliver(node):
            node.gossip.amend(self._amendments)

        through.process.loop.call_soon(through.node.context.tasks.spawn, deliver(through.node))

    def wait(self, rounds):
        end = self.now + rounds
        self.wait_until(lambda: self.now >= end - 1e-6, rounds, "time to pass")

    def wait_until(self, condition, rounds, what):
        end = self.scheduler.now + rounds * self.round_seconds
        while not condition():
            if self.scheduler.now >= end:
                raise Violation(Promise.PROGRESS, f"waited {rounds:g} rounds for {what() if callable(what) else what}")
            self.scheduler.run_until(min(end, self.scheduler.now + self.round_seconds / LOOKS_PER_ROUND))
            if self.errors:
                raise self.errors[0]
            self.checkers.look()

    def status(self, through):
        """Return the status that `dipaco-peer status` would read through that machine."""
        machine = Machine(self, "observer", Key(bytes([1]) * 32), "observer", behind_nat=True)
        watcher = _Watcher(machine)
        watcher.loop = ProcessLoop(self.scheduler, watcher, lambda: 0, self.errors.append)
        network = FakeNetwork(self.links, watcher, lambda *request: None)
        observer = Observer(network, self.run.signed, [through.address], machine.clock, through.credentials)
        task = watcher.loop.create_task(observer.refresh())
        while not task.done():
            self.scheduler.run_until(self.scheduler.now + 0.1)
        return task.result()


class _Watcher:
    alive, frozen = True, False

    def __init__(self, machine):
        self.machine = machine
        self.world = machine.world
