"""What must hold once the faults have stopped."""

from dipaco.peer.keeper import COPIES
from dipaco.run.errors import DipacoError
from dipaco.run.events import Topic
from dipaco.run.phase import Phase
from dipaco.run.store import Blob
from dipaco.storage.logs import load_log
from dipaco.storage.states import States
from tests.support.simulator.promises import Promise, require

PROGRESS_WITHIN_ROUNDS = 60  # a lone peer serves the paths that are behind first
AGREEMENT_WITHIN_ROUNDS = 25


def best_on_disk(world, module):
    heads = (world.checkers.heads[machine].get(module) for machine in world.up())
    return max(filter(None, heads), key=lambda head: head.chain_weight, default=None)


def require_progress(world):
    """Require a new commit of every module, on top of a history as good as any that a sound disk has now."""
    checkers, before = world.checkers, set(world.checkers.history.commits)
    sound = [machine for machine in world.up() if machine not in checkers.damaged]
    floors = [(module, head) for machine in sound for module, head in checkers.heads[machine].items()]
    floors = [(module, head) for module, head in floors if not checkers.misdated(head)]

    def progressed():
        heads = {module: best_on_disk(world, module) for module in world.modules_reached()}
        fresh = all(head and head.id not in before for head in heads.values())
        return fresh and all(checkers.history.may_replace(heads[module], floor) for module, floor in floors)

    world.wait_until(progressed, PROGRESS_WITHIN_ROUNDS, "every module to progress")


def require_agreement(world):
    """Stop training. Then require that all sent work is settled, and each module has one state on enough disks."""
    # A volunteer moves on between two steps, and the next step will never end.
    world.wait_until(lambda: _in_one_last_phase(world), AGREEMENT_WITHIN_ROUNDS, "every node to reach the last phase")
    for machine in world.machines:
        machine.speed = 0
    world.wait_until(lambda: not _disagreement(world), AGREEMENT_WITHIN_ROUNDS, lambda: _disagreement(world))
    for module in world.modules_reached():
        best = best_on_disk(world, module)
        for machine in world.holders(module):
            saved = not best or world.checkers.heads[machine].get(module) is best or machine in world.checkers.damaged
            require(saved, Promise.SAVED_BEFORE_ANNOUNCED, f"{machine} hasn't saved the best {module}")
            _require_sound(world, machine, module, best)
        _require_losses_told(world, module, best.merged() if best else set())


def require_completion(world, keeper):
    """Require that every volunteer exits by itself, and that the bootstrap node has the whole run."""
    volunteers = [machine for machine in world.up() if machine.role == "volunteer"]
    world.wait_until(lambda: not any(each.up for each in volunteers), 2 * PROGRESS_WITHIN_ROUNDS, "the run's end")
    require(all(each.process.outcome == "complete" for each in volunteers), Promise.PROGRESS, "a volunteer gave up")
    world.wait_until(lambda: keeper.count(Topic.COMPLETE), 3, "the bootstrap node to have the run")


def require_one_split(world):
    """Require that all nodes come to the same number of paths, and to more than one."""

    def agreed():
        return all(machine.node for machine in world.up()) and len(world.shapes()) == 1 and world.shapes() != {1}

    world.wait_until(agreed, PROGRESS_WITHIN_ROUNDS, lambda: f"one split, with nodes at {world.shapes()} paths")


def require_merges(world):
    """Require that every volunteer has work merged again, whatever cheats have said of it."""
    before = {machine: machine.count(Topic.MERGED) for machine in world.up() if machine.role == "volunteer"}

    def merged():
        return all(machine.count(Topic.MERGED) > count for machine, count in before.items())

    world.wait_until(merged, PROGRESS_WITHIN_ROUNDS, "every volunteer's work to be merged")


def _in_one_last_phase(world):
    phases = [machine.node.context.folder.phase for machine in world.up() if machine.node]
    return len({(each.revision, each.paths) for each in phases}) <= 1 and not any(each.splits_ahead for each in phases)


def _disagreement(world):
    """Return what the swarm has yet to settle, in words, or None."""
    up = world.up()
    if not all(machine.node for machine in up):
        return "every node to join"
    # Bootstrap nodes count as one copy, and any holder as one.
    able = [machine for machine in up if machine.keep_bytes >= 10**9]
    copies = max(1, min(COPIES, len({None if machine.role == "bootstrap" else machine for machine in able})))
    for module in world.modules_reached():
        logs = world.holders(module)
        if len({log.head for log in logs.values()}) > 1:
            return f"the holders of {module} to agree"
        if len(logs) < copies and best_on_disk(world, module):
            return f"{copies} copies of {module}"
    if any(held.contributor.outstanding for machine in up for held in machine.node.replicas.values()):
        return "every contribution to be merged or dropped"
    for blob in world.run.files:
        if sum(machine.node.context.folder.store.has(blob) for machine in up) < copies:
            return f"{copies} copies of each file"
    return None


def _require_sound(world, machine, module, best):
    damaged = machine in world.checkers.damaged
    try:
        folder = machine.folder().in_phase(Phase(machine.node.context.folder.policy, max(world.shapes())))
        state = States(folder).at_head(load_log(folder, module))
    except DipacoError as error:
        require(damaged, Promise.DISK_IS_SOUND, f"{module} can't be rebuilt from the disk of {machine}: {error}")
        return
    same = damaged or not best or Blob.of(state.encode()) == Blob.of(best.state.encode())
    require(same, Promise.DIGEST_FOLLOWS, f"the disk of {machine} gives another state of {module}")


def _require_losses_told(world, module, merged):
    for contribution, (process, sent_by) in world.checkers.sent.items():
        held = process.alive and process.node.replicas.get(module)
        if contribution.body.module == module and contribution not in merged and held is sent_by:
            told = process.node.context.notices.tokens_lost
            require(told, Promise.LOSS_TOLD, f"{process} lost work in {module} without a word")
