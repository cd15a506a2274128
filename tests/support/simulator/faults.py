"""Draws a swarm and its faults from a seed, injects the faults, stops them, and requires the swarm to recover."""

import math
from random import Random

from dipaco.peer.credentials import Credentials
from dipaco.peer.rpc_client import clock_tolerance
from dipaco.run.certificates import Guest
from tests.support.simulator import cheats
from tests.support.simulator.network import Weather
from tests.support.simulator.toy import ORGANISER, tree_of
from tests.support.simulator.verdict import (
    require_agreement,
    require_completion,
    require_merges,
    require_one_split,
    require_progress,
)
from tests.support.simulator.world import World

TOPOLOGIES = {"[1]": 2400, "[2]": 1200, "[1,2]": 1200, "[2,2]": 600}  # with the tokens for each path of a finite run
MOST_MACHINES = 8
CHEATS_EVERY_SEEDS = 20
CHANGES_EVERY_SEEDS = 5  # such a run splits, and is revised, while the faults go on. So do half of those on a base
ADAPTERS_IN_SEVEN_SEEDS = 2
UNSCREENED_EVERY_SEEDS = 32  # screening refuses copies, which hides whether sequence numbers would
TREE_EVERY_SEEDS = 11  # such a run chooses its own shape
TREES = [tree_of((0, 0), shares=(2, 1)), tree_of((0, 0, 0, 1)), tree_of((0, 0, 1, 1), (1, 2, 4), (3, 1, 2, 1))]
TREES += [tree_of((0, 0, 0), (1, 3), (1, 1, 4)), tree_of((0, 0, 1), None, (5, 2, 1), ((1,), (2, 1), (2, 1, 1)))]
PROBED = ("training.batch_size=8", "training.inner_steps=4")  # rounds long enough for a failed probe to count
REVISED = ("training.stay_rounds=1", "training.stay_rounds=3", "training.learning_rate=0.03")
REVISED += ("training.least_rounds=5", "outer.learning_rate=0.5", "outer.momentum=0.5")
WAYS = [cheats.FlippedSign, cheats.Noise, cheats.NotANumber, cheats.HugeScale, cheats.Replay, cheats.Copy]
WAYS += [cheats.InflatedTokens, cheats.BadCommits, cheats.OldDigest, cheats.Silence, cheats.OutOfTurn]


def has_a_tree(seed):
    return seed % TREE_EVERY_SEEDS == TREE_EVERY_SEEDS - 1


def simulate(seed, echo=False):
    """Run one seed, and return its world. Raises `Violation` if a promise is broken."""
    choose = Random(f"settings {seed}").choice
    experts, finite = choose(["[1]", "[1,2]", *TOPOLOGIES]), choose([True, False, False, False])
    settings = [f"model.experts={experts}", f"training.round_seconds={choose([4, 4, 6, 6, 6, 12, 60])}"]
    settings += [f"swarm.cell_size={choose([2, 2, 8])}", *[f"training.tokens_per_path={TOPOLOGIES[experts]}"] * finite]
    settings += [f"swarm.access={choose(['ticket'] * 6 + ['open'] * 3 + ['invited'])}"]
    way = seed % CHEATS_EVERY_SEEDS == CHEATS_EVERY_SEEDS - 1 and choose(WAYS)
    adapters = seed % 7 < ADAPTERS_IN_SEVEN_SEEDS
    changing = seed % CHANGES_EVERY_SEEDS == CHANGES_EVERY_SEEDS - 2 or (adapters and choose([True, False]))
    if way or (adapters and not finite and not has_a_tree(seed)):  # on a base, short rounds are never probed
        finite = False
        settings += [*PROBED, "training.tokens_per_path=1000000000"]
    settings += ["swarm.screening=false"] * (seed % UNSCREENED_EVERY_SEEDS == 4)
    tree = choose(TREES) if has_a_tree(seed) else None
    if tree:
        finite = not way and choose([True, False])
        tokens = choose([1200, 2401]) if finite else 10**9
        settings += [f"training.tokens_per_path={tokens}", f"growth.at=[{choose([30, 100, 300, 600]) / tokens}]"]
    elif changing and experts != "[1]":
        tokens = TOPOLOGIES[experts] if finite else 10**9
        settings += [f"growth.at=[{choose([30, 100, 200, 500]) / tokens}]"]
    with World(seed, *settings, tree=tree, adapters=adapters, echo=echo) as world:
        drawn = [*settings, way and way.__name__, adapters and "adapters", tree]
        world.note(None, " ".join(map(str, filter(None, drawn))))
        faults = FaultInjector(world, way, changing)
        faults.inject()
        faults.stop(keep_founder=finite)
        if way:
            require_merges(world)
        if tree and not finite:
            faults.gather(tree.least_crowd)
            require_one_split(world)
        if finite:
            require_completion(world, faults.founder)
        else:
            require_progress(world)
            require_agreement(world)
    return world


class FaultInjector:
    """Starts the swarm and draws its faults. Each seed has only some kinds, so that one doesn't always hide another.

    A `fault_...` method applies one fault to a machine, and may return a function that undoes it.
    """

    def __init__(self, world, way, revised):
        self._world = world
        self._random = random = world.random
        self.founder = self._add("bootstrap", source=world.run).start()
        for _ in range(4 if way else random.choice([1, 2, 2, 3, 3, 4, 5])):
            self._arrive()
        for _ in range(random.randint(1, 2) if way else 0):
            way(self._add()).machine.start(self.founder)
        kinds = [getattr(self, name) for name in sorted(vars(FaultInjector)) if name.startswith("fault_")]
        self._kinds = random.sample(kinds, random.randint(1, 6)) + [self.revision] * revised
        self._undo = []

    def inject(self):
        world, random = self._world, self._random
        world.wait(random.uniform(0, 2))
        end = world.now + random.uniform(2, 6) * random.choice([1] * 11 + [4])
        while world.now < end:
            if up := world.up():
                fault, machine = random.choice(self._kinds), random.choice(up)
                world.note(None, f"{fault.__name__} ({machine})")
                if undo := fault(machine):
                    self._undo.append((world.now + random.choice([0, 0.3, 1, 3, 10]) * random.random(), undo))
            world.wait(random.expovariate(1.5) + 0.01)
            due, self._undo = (
                [each for each in self._undo if each[0] <= world.now],
                [each for each in self._undo if each[0] > world.now],
            )
            for _, undo in due:
                undo()

    def stop(self, keep_founder):
        """Undo every fault, remove the cheats, and leave a swarm that is able to recover."""
        world, random = self._world, self._random
        world.note(None, "calm")
        world.links.weather = Weather()
        for _, undo in self._undo:
            undo()
        for machine in world.up():
            machine.kill() if machine.cheat else machine.crash_after(math.inf)
        world.wait(0.5)
        for machine in (each for each in world.machines if not each.cheat):
            outcome = machine.process.outcome
            if outcome == "complete" or (outcome not in (None, "interrupted") and random.random() < 0.7):
                machine.start()
        for machine in world.up():
            if machine.process.outcome is None and not machine.node and machine is not self.founder:
                keep_founder = True  # its only way in may be gone
        if not any(machine.role == "volunteer" for machine in world.up()):
            self._arrive()
            keep_founder = True
        others = [machine for machine in world.up() if machine is not self.founder]
        sound = [machine.folder().store for machine in others if machine not in world.checkers.damaged]
        spread = all(any(store.has(blob) for store in sound) for blob in world.run.files)
        if world.run.manifest.base:
            bases = (each.node.fetcher.base for each in others if each.node and each not in world.checkers.damaged)
            spread = spread and any(base.is_whole for base in bases)
        if keep_founder or not spread or all(machine.behind_nat for machine in others) or random.random() < 0.3:
            self.founder.kill()
            self.founder.start()
        self._introduce()

    def gather(self, count):
        """Leave at least so many volunteers, of one speed."""
        while sum(machine.role == "volunteer" for machine in self._world.up()) < count:
            self._arrive()
        for machine in self._world.machines:
            machine.speed = 1

    def _introduce(self):
        """Restart each node that knows of no live one with an address, as its owner would have to."""
        world = self._world
        hub = next(machine for machine in world.up() if not machine.behind_nat)
        for machine in world.up():
            book = machine.folder().private / "addresses.json"
            known = machine.node and machine not in world.checkers.damaged and book.is_file()
            knows_hub = hub.address in machine.initial_peers or (known and hub.key.id.encode() in book.read_bytes())
            if machine is not hub and not knows_hub:
                machine.kill()
                machine.start(hub)

    def _arrive(self):
        world, random = self._world, self._random
        options = {"speed": random.choice([1, 1, 1, 0.3, 3]), "behind_nat": random.random() < 0.2}
        options["keep_bytes"] = random.choice([10**9, 10**9, 10**9, 200_000, 0])
        entries = [machine for machine in world.up() if not machine.behind_nat] or [self.founder]
        machine = self._add(**options)
        machine.skew = random.uniform(-0.45, 0.45) * clock_tolerance(world.config)
        machine.start(random.choice(entries))

    def _add(self, *role, **options):
        world, machine = self._world, self._world.add(*role, **options)
        if world.run.policy.by_invitation:
            machine.credentials = Credentials(guest=Guest.issue(ORGANISER, world.run.id, machine.key, 10**13))
        return machine

    def _restart(self, machine):
        return lambda: machine.up or machine.start()

    def revision(self, machine):
        if machine.node:
            self._world.revise(machine, self._random.choice(REVISED))

    def fault_weather(self, machine):
        choose = self._random.choice
        self._world.links.weather = Weather(
            choose([0.02, 0.2, 0.5]), 1, choose([0, 0.02]), choose([0, 0.05, 0.3]), choose([0, 0.3])
        )

    def fault_one_way_link(self, machine):
        others = self._random.sample(self._world.machines, self._random.randint(1, len(self._world.machines)))
        links = {self._random.choice([(machine, other), (other, machine)]) for other in others if other is not machine}
        self._world.links.blocked |= links
        return lambda: self._world.links.blocked.difference_update(links)

    def fault_partition(self, machine):
        world = self._world
        world.heal()
        world.partition([each for each in world.machines if each is machine or self._random.random() < 0.3])
        return world.heal

    def fault_freeze(self, machine):
        machine.freeze()
        return machine.thaw

    def fault_kill(self, machine):
        machine.kill(power_cut=self._random.random() < 0.5)
        return self._restart(machine)

    def fault_kill_all(self, machine):
        for each in self._world.up():
            each.kill(power_cut=True)
            self._undo.append((self._world.now + self._random.uniform(0, 2), self._restart(each)))

    def fault_crash_while_writing(self, machine):
        machine.crash_after(self._random.randrange(60))
        self._undo.append((self._world.now + 2, self._restart(machine)))

    def fault_reinstall(self, machine):
        machine.kill()
        machine.wipe()
        return self._restart(machine)

    def fault_leave(self, machine):
        machine.interrupt() if self._random.random() < 0.5 else machine.kill()

    def fault_arrival(self, machine):
        if len(self._world.machines) < MOST_MACHINES:
            self._arrive()

    def fault_speed(self, machine):
        machine.speed = self._random.choice([0.3, 1, 3])

    def fault_slow_link(self, machine):
        machine.upload_rate = 20_000 / self._world.round_seconds
        return lambda: setattr(machine, "upload_rate", math.inf)

    def fault_clock(self, machine):
        usual = machine.skew
        if abs(usual) > 60:
            return None
        machine.skew += self._random.choice([-300, 300])
        self._world.checkers.unwell.add(machine)

        def mend():
            machine.skew = usual
            self._world.checkers.excuse(machine)

        return mend

    def fault_full_disk(self, machine):
        disk = machine.disk
        disk.capacity = disk.used_bytes() + self._random.randrange(5000)
        self._world.checkers.unwell.add(machine)

        def free():
            disk.capacity = math.inf
            self._world.checkers.excuse(machine)

        return free

    def fault_damage(self, machine):
        machine.damage(lambda paths: self._random.choice(paths) if paths else None)

    def fault_daemon_dies(self, machine):
        machine.process.network.directory.lost = True

    def fault_nan(self, machine):
        if machine.process.trainer:
            machine.process.trainer.model.poisoned = True
