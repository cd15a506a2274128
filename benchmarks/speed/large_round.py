"""Where does a round's time go at the `consumer` size? Real payloads through each stage, for all modules of a path.

Each stage's CPU time is also given in plain copies of the path's weights, timed just before, and as a share of the
round length. It leaves out hivemind's daemons and waits for the disk, which the wall time has.
"""

import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.common import print_header, print_row
from benchmarks.speed.large_run import Volunteer, make_run, parser_for
from dipaco.averaging.anchor import Anchor
from dipaco.averaging.merge import merge, outer_step
from dipaco.averaging.rules import SNAPSHOT_EVERY_COMMITS, Rules
from dipaco.dht.daemon import Listening
from dipaco.dht.network import Network
from dipaco.dht.transfer import Downloads, Uploads
from dipaco.model.path import PathModel
from dipaco.run.store import Store
from tests.support.hooks import wrap
from tests.support.processes import LOOPBACK

LINK_BITS_PER_SECOND = 20e6
COPY, SNAPSHOT = "A plain copy of the weights", "Snapshot, every eighth round"
# The product calls these from within a stage, so they are timed where they are.
WITHIN = {
    f"{PathModel.__module__}.PathModel.read": "read",
    f"{Anchor.__module__}.Anchor.pseudo_gradient": "encode",
    f"{Store.__module__}.Store.put": "hash and store",
    f"{merge.__module__}.merge": "merge",
    f"{outer_step.__module__}.outer_step": "outer step",
    f"{Rules.__module__}.Rules.digest_of": "digest",
}


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


class Stopwatch:
    def __init__(self):
        self.readings = defaultdict(lambda: np.zeros(2))
        self._stage = None
        for name, part in WITHIN.items():
            wrap(name, lambda call, *_, part=part: self._time_within(part, call))

    @contextmanager
    def timing(self, stage):
        self.readings[stage] += 0  # so that it comes before its parts
        self._stage, began = stage, clocks()
        yield
        self.readings[stage] += clocks() - began
        self._stage = None

    def _time_within(self, part, call):
        began, result = clocks(), call()
        if self._stage:
            self.readings[f"{self._stage}: {part}"] += clocks() - began
        return result


async def one_round(peer, watch, send, inputs):
    """Returns the bytes of its contributions."""
    store, sent = peer.folder.store, 0
    await asyncio.to_thread(peer.step)
    for slot, module in enumerate(peer.modules):
        rules = peer.logs[module].rules
        weights, others = np.ones(rules.size, np.float32), peer.from_others(module, inputs - 1)
        target = weights.copy()  # fresh pages cost more than the copy, and their cost varies widely
        with watch.timing(COPY):
            target[:] = weights
        del weights, target
        with watch.timing("Cut"):
            ours = peer.signed(module, peer.trainer.pseudo_gradient(slot))
        with watch.timing("Transfer on loopback"):
            await send(ours.body.payload)
        with watch.timing("Check a payload"):
            if problem := peer.states.payload_problem(ours):
                raise AssertionError(problem)
        with watch.timing("Decode, for a probe"):
            rules.codec.decode(store.get(ours.body.payload), rules.size)
        with watch.timing(f"Close, with {inputs} inputs"):
            peer.close(module, [ours, *others])
        with watch.timing("Take up"):
            peer.apply(slot)
        state = peer.states.at_head(peer.logs[module])
        with watch.timing(SNAPSHOT):
            snapshot = store.put_parts(state.parts())
        store.remove([snapshot.id])
        sent += ours.body.payload.size
    with watch.timing("Checkpoint"):
        peer.checkpoint()
    return sent


async def measure(peer, received, rounds, inputs):
    uploads, watch, readings = Uploads(peer.folder.store), Stopwatch(), []
    async with Network(Listening(None, [LOOPBACK])) as sender, Network(Listening()) as receiver:
        await sender.serve(lambda _, request, stream: uploads.send(request, stream, "contributions"))
        await receiver.dial(await sender.addresses())
        downloads = Downloads(receiver, received)
        for _ in range(1 + rounds):
            sent = await one_round(peer, watch, lambda blob: downloads.fetch(blob, [sender.id]), inputs)
            readings.append(dict(watch.readings))
            watch.readings.clear()
    return readings[1:], sent  # the first round has no momentum or error feedback to read


def with_spread(values, digits):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, SNAPSHOT_EVERY_COMMITS - 1))
    parser.add_argument("--inputs", type=int, default=4, help="to each merge")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        peer = Volunteer(make_run(Path(scratch, "run"), arguments.config, arguments.set), arguments.device)
        peer.enter(0)
        readings, sent = uvloop.run(measure(peer, Store(Path(scratch, "received")), arguments.rounds, arguments.inputs))
    config = peer.folder.config
    parameters, length = config.model.path_parameters, config.training.round_seconds
    print(f"{parameters:,} parameters in {sent:,} bytes: {sent / parameters:.3f} each. A round is {length:g} s.\n")
    print_header("Stage", "Wall seconds", "CPU seconds", "Copies", "Of a round")
    for stage in readings[0]:
        wall, cpu = zip(*(each[stage] for each in readings), strict=True)
        share = statistics.median(cpu) / length / (SNAPSHOT_EVERY_COMMITS if stage == SNAPSHOT else 1)
        copies = [each[stage][1] / each[COPY][1] for each in readings]
        print_row(stage, with_spread(wall, 2), with_spread(cpu, 2), with_spread(copies, 0), f"{share:.3%}")
    on_link = 8 * sent / LINK_BITS_PER_SECOND
    print_row("Transfer at 20 Mbit/s, calculated", f"{on_link:.2f}", "", "", f"{on_link / length:.3%}")


if __name__ == "__main__":
    main()
