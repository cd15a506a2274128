"""What a forked process does to itself before it runs the command: it trains slowly, or dies at a named step.

Each hook wraps a function of the product, which has no hooks of its own. Tests pass them as `prepare`.
"""

import asyncio
import functools
import os
import pkgutil
import signal
import sys
import time
from itertools import count

from dipaco.averaging.codec import TWO_BIT, norm_of
from dipaco.run.keys import Key
from dipaco.run.messages import Contribution
from dipaco.run.signed import open_signed
from dipaco.run.store import CHUNK_BYTES, Blob
from dipaco.storage.logs import read_commit

STEP = "dipaco.model.inner.InnerLoop.step"
SEND = "dipaco.dht.wire.Stream.send"
SAVE_LOG = "dipaco.storage.logs.save_log"
MERGE = "dipaco.storage.states.States.merge"


def wrap(name, wrapper):
    """From now on a call of the function is `wrapper(call, *arguments)`, also where it was imported by name."""
    place, _, attribute = name.rpartition(".")
    original = pkgutil.resolve_name(name)

    def wrapped(*arguments, **keywords):
        return wrapper(functools.partial(original, *arguments, **keywords), *arguments)

    modules = [module for key, module in sys.modules.items() if key.startswith("dipaco.")]
    for owner in [pkgutil.resolve_name(place), *modules]:
        if vars(owner).get(attribute) is original:
            setattr(owner, attribute, wrapped)


def all_of(*hooks):
    for hook in hooks:
        hook()


def beside(home, suffix):
    return home.with_name(f"{home.name}.{suffix}")


def slow_training(home, seconds, allowance):
    """A slow machine, so that a swarm costs little CPU while a test waits.

    It notes in NAME.steps when each step ended. Once it has taken as many steps as the file `allowance` says, it
    stands still, and NAME.still exists.
    """
    taken = count()

    def step(call, *_):
        number = next(taken)
        while number >= float(allowance.read_text()):
            beside(home, "still").touch()
            time.sleep(0.1)
        beside(home, "still").unlink(missing_ok=True)
        time.sleep(seconds)
        loss = call()
        with beside(home, "steps").open("a") as journal:
            print(time.time_ns() // 1_000_000, file=journal)
        return loss

    wrap(STEP, step)


def flip_changes(home):
    """It sends the opposite of its work, and probes nothing."""
    wrap(
        "dipaco.averaging.anchor.Anchor.pseudo_gradient",
        lambda call, _, weights, *__: _flipped(call()[0], len(weights)),
    )
    wrap("dipaco.peer.validator.Validator._can_probe", lambda *_: False)


def _flipped(payload, size):
    payload = TWO_BIT.encode(-TWO_BIT.decode(payload, size))
    return payload, norm_of(TWO_BIT.decode(payload, size))


def die_sending_a_contribution(home):
    """It has offered the contribution, and a proposer is fetching it."""

    def is_contribution(_, content=b"", *__):
        saved = (open_signed(Contribution, file.read_bytes()) for file in _whole(home.glob("runs/*/private/outbox/*")))
        return content.startswith(b"DPCU") and any(each.body.payload == Blob.of(content) for each in saved)

    _die_before(SEND, is_contribution, home)


def die_serving_its_commit(home):
    """It has closed a round and announced it, and others are fetching the update."""

    def is_update(_, content=b"", *__):
        ours = (head for head in map(read_commit, home.glob("runs/*/modules/*/head")) if head.signer == _id(home))
        return content.startswith(b"DPCU") and any(head.body.update == Blob.of(content) for head in ours)

    _die_before(SEND, is_update, home)


def die_having_saved_its_commit(home):
    """Nobody has heard of the commit."""

    def save(call, _, log, *__):
        call()
        if _armed(home) and log.entries and log.entries[-1].signer == _id(home):
            _die()

    wrap(SAVE_LOG, save)


def die_before_saving_a_log(home):
    """The update is on disk, and its commit is not."""
    _die_before(SAVE_LOG, lambda *_: True, home)


def die_before_merging(home):
    _die_before(MERGE, lambda *_: True, home)


def die_half_way_through_an_upload(home, journal, receiver):
    """Notes each whole chunk that it sends. The first donor to come to its third dies, once two have arrived."""
    sent = []

    def arrived():
        try:
            files = [file.read_bytes() for file in receiver.glob("runs/*/blobs/*.part")]
        except FileNotFoundError:  # another download has just ended
            return False
        return all(any(chunk in content for content in files) for chunk in sent[:2])

    async def send(call, _, content=b"", *__):
        if _armed(home) and len(content) == CHUNK_BYTES:
            sent.append(content)
            if len(sent) >= 3 and _is_first(beside(journal, "victim")):
                while not arrived():
                    await asyncio.sleep(0.05)
                _die()
            with journal.open("a") as file:
                print(home.name, Blob.of(content).id, file=file)
        await call()

    wrap(SEND, send)


def arm(process):
    """No hook kills its process before this."""
    beside(process.home, "armed").touch()


def _die_before(name, when, home):
    def wrapper(call, *arguments):
        if _armed(home) and when(*arguments):
            _die()
        return call()

    wrap(name, wrapper)


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _armed(home):
    return beside(home, "armed").exists()


def _is_first(marker):
    try:
        marker.symlink_to(str(os.getpid()))
    except FileExistsError:
        return marker.readlink().name == str(os.getpid())
    return True


def _id(home):
    return Key.load(home / "identity.key").id


def _whole(files):
    return (file for file in files if file.suffix != ".part")


def hang_while_preparing():
    """It saves after each few documents, and stops for good once it has written more than it has saved."""
    from dipaco.workflows import prepare

    prepare.BATCH_ROWS, prepare.LEAST_SAVE_SECONDS, prepare.SAVE_SHARE = 25, 0, float("inf")
    calls = count(1)

    def add(call, *_):
        kept = call()
        if next(calls) == 4:
            print("hanging", flush=True)
            signal.pause()
        return kept

    wrap("dipaco.data.packing.Packer.add", add)


def die_at_call(name, number):
    calls = count(1)
    wrap(name, lambda call, *_: _die() if next(calls) == number else call())


def note_modules(journal):
    """Those whose weights or payloads it touches."""

    def note(call, _, subject, *__):
        log = getattr(subject, "log", subject)
        with journal.open("a") as file:
            print(log.rules.module if hasattr(log, "rules") else subject.body.module, file=file)
        return call()

    for method in ("at_head", "payload_problem", "merge", "adopt"):
        wrap(f"dipaco.storage.states.States.{method}", note)


def slow_passes(seconds):
    """For every 128 tokens."""

    def add_gradients(call, _, inputs, *__):
        time.sleep(seconds * inputs.numel() / 128)
        return call()

    wrap("dipaco.model.accumulator.Passes.add_gradients", add_gradients)


def check_replicas(journal):
    """Notes after each of a team's steps whether all its ranks have the same weights."""

    def execute(call, member, *_):
        loss = call()
        digests = member._dp_group.comm.gather([Blob.of(each.read().tobytes()).id for each in member._model.mounted])
        with journal.open("a") as file:
            file.write(f"{all(each == digests[0] for each in digests)}\n")
        return loss

    wrap("dipaco.model.data_parallel._RankLoop.execute", execute)


def without_packages(*names):
    sys.modules.update(dict.fromkeys(names))


def slow_steps(seconds):
    wrap(STEP, lambda call, *_: time.sleep(seconds) or call())


def noting_verdicts(file, go):
    """Notes the loss probe's verdict on each change of others. It takes no step until the file `go` exists."""

    def note(call, _reputation, _signer, _subject, _work, verdict, *_):
        with file.open("a") as opened:
            print(verdict, file=opened)
        return call()

    def step(call, *_):
        while not go.exists():
            time.sleep(0.05)
        return call()

    wrap("dipaco.averaging.reputation.Reputation.note_probe", note)
    wrap(STEP, step)
