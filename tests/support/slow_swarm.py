"""A swarm of slow volunteers for tests of faults, and what can be seen of it from outside."""

import json
import math
from contextlib import suppress
from functools import lru_cache, partial

import psutil

from dipaco.run.errors import Missing
from dipaco.run.files import write_atomically
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key
from dipaco.run.messages import Contribution, open_commit
from dipaco.run.signed import open_signed
from dipaco.run.tickets import TICKET_FILE, saved_tickets
from dipaco.storage.logs import load_logs
from tests.support.hooks import all_of, beside, slow_training
from tests.support.processes import Swarm, run_folder_of, wait_until

MERGED = "has our"
STEP_SECONDS = 0.3
ENDLESS = ("training.tokens_per_path=1000000000", "training.inner_steps=3", "training.batch_size=2")
ONE_PATH = ("model.experts=[1,1]", *ENDLESS)
_open_head = lru_cache(open_commit)  # tests poll, and signatures are slow to check


class SlowSwarm(Swarm):
    """With `ENDLESS` settings a round takes about a second, most of it asleep."""

    def __init__(self, folder):
        super().__init__(folder)
        self.allow_steps(math.inf)

    def allow_steps(self, steps):
        """Each volunteer stands still once its process has taken this many."""
        write_atomically(self.folder / "allowance", str(steps).encode())

    def slowing(self, name, step_seconds=STEP_SECONDS):
        """Return the hook that makes a volunteer slow."""
        return partial(slow_training, self.folder / name, step_seconds, self.folder / "allowance")

    def join(self, name, address, *arguments, fault=None, step_seconds=STEP_SECONDS, **how):
        """`fault` is a function of `tests.support.hooks`."""
        home = self.folder / name
        beside(home, "armed").unlink(missing_ok=True)
        hooks = [self.slowing(name, step_seconds)]
        hooks += [partial(fault, home)] if fault else []
        return super().join(name, address, *arguments, prepare=partial(all_of, *hooks), **how)

    def join_together(self, address, hows):
        """Start a volunteer at full speed for each name, with its keywords. None takes a step before all can."""
        self.allow_steps(0)
        volunteers = [self.join(name, address, step_seconds=0, **how) for name, how in hows.items()]
        for each in volunteers:
            each.wait_for("Now training")
        self.allow_steps(math.inf)
        return volunteers

    def bring_to_rest(self, volunteers):
        """Returns when no commit is to come, until steps are allowed again."""
        self.allow_steps(0)
        wait_until(lambda: all(beside(each.home, "still").exists() for each in volunteers), "training to stand still")
        for each in volunteers:
            wait_until(
                partial(_has_nothing_outstanding, each), f"the last work of {each.home.name} to be merged", pause=0.5
            )


def id_of(process):
    return Key.load(process.home / "identity.key").id


def address_of(process, known_to):
    """As another node remembers it, with the run's ticket."""
    book = run_folder_of(known_to) / "private" / "addresses.json"

    def remembered():
        addresses = json.loads(book.read_text())["addresses"] if book.exists() else []
        return next((each for each in addresses if each.endswith(id_of(process))), None)

    address = wait_until(remembered, f"{known_to.home.name} to meet {process.home.name}")
    tickets = saved_tickets(run_folder_of(known_to) / TICKET_FILE)
    return tickets[0].added_to([address])[0] if tickets else address


def entry_of(process, status):
    return next(peer for peer in status["peers"] if peer["id"] == id_of(process))


def daemon_of(process):
    (daemon,) = filter(alive, psutil.Process(process.popen.pid).children())
    return daemon


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def logs_of(process):
    def load():
        with suppress(Missing):  # a running node is switching branch
            return load_logs(RunFolder.open(run_folder_of(process)))

    return wait_until(load, f"whole logs in {process.home.name}", pause=0.2)


def heads_of(process):
    return {file.parent.name: _open_head(file.read_bytes()) for file in process.home.glob("runs/*/modules/*/head")}


def round_of(process):
    return max((head.body.round for head in heads_of(process).values()), default=0)


def outbox_of(process):
    """The latest contribution to each module that it has saved."""
    files = (file for file in process.home.glob("runs/*/private/outbox/*") if file.suffix != ".part")
    return {file.name: open_signed(Contribution, file.read_bytes()) for file in files}


def inputs_of(log, process=None):
    author = process and id_of(process)
    return [each for entry in log.entries for each in entry.inputs if author in (None, each.signer)]


def wait_for_agreement(nodes, round=1):
    """Until the nodes of a run of one path have the same heads on disk, all at that round or beyond."""

    def agreed():
        first, *others = map(heads_of, nodes)
        reached = len(first) == 2 and all(head.body.round >= round for head in first.values())
        return reached and all(heads == first for heads in others)

    wait_until(agreed, f"{', '.join(node.home.name for node in nodes)} to agree on round {round} or later", pause=0.2)


def wait_for_merges(volunteers, keeper):
    """Until the keeper's logs have new work by each of the volunteers."""

    def work():
        logs = logs_of(keeper).values()
        return [sum(log.tokens_by_key[author] for log in logs) for author in map(id_of, volunteers)]

    for each in volunteers:
        each.wait_for("Now training")
    before = work()
    names = ", ".join(each.home.name for each in volunteers)
    what = f"new work by {names} to reach {keeper.home.name}"
    wait_until(lambda: all(now > then for now, then in zip(work(), before, strict=True)), what, pause=0.5)


def _has_nothing_outstanding(process):
    logs = logs_of(process)
    return all(logs[module].refusal(each) for module, each in outbox_of(process).items())
