"""Our rounds beside hivemind's `DecentralizedAverager`: four processes average the same tensors, with the same faults.

A fault strikes one of them when a third of a calm round's bytes have passed. Bytes are all that crosses loopback, so
run it in a network namespace of its own. Exits non-zero if our survivors ever differ.
"""

import asyncio
import math
import multiprocessing
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch

from benchmarks.common import loopback_bytes, new_run, parser_for, print_header, print_row
from dipaco.averaging.contributor import PseudoGradient
from dipaco.dht.daemon import Listening
from dipaco.peer.credentials import Credentials
from dipaco.peer.node import Presence
from dipaco.peer.startup import NodeOptions, entering
from dipaco.peer.supervisor import take_part
from dipaco.run.folder import RunFolder
from dipaco.storage.state_dir import StateDir
from tests.processes import LOOPBACK
from tests.protocol_world import encoded

PEERS = 4
TIMEOUT_SECONDS = 5  # the averager's for each chunk, and our turn
GIVE_UP_SECONDS = 120
SETTINGS = (
    "swarm.screening=false",  # the tensors are random, and there is no model to probe with
    *("model.experts=[1]", "model.width=256", "model.mlp_width=1024", "model.blocks=8", "model.heads=4"),
    *("seed_model.steps=1", "outer.momentum=0", f"training.round_seconds={4 * TIMEOUT_SECONDS}"),
)
FAULTS = {"none": None, "one is killed": psutil.Process.kill, "one is frozen": psutil.Process.suspend}
_context = multiprocessing.get_context("forkserver")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    arguments = parser.parse_args()
    with new_run(arguments, *SETTINGS) as scratch:
        print(f"{RunFolder.open(scratch / 'seed').topology.slots[0].size:,} values\n")
        print_header("Fault", "System", "Seconds", "Slowest", "MB", "Survivors agree", "Largest difference")
        disagreed = False
        for fault in arguments.faults:
            strike = FAULTS[fault]
            for system, peer in {"dipaco-peer": our_peer, "averager, float16": their_peer}.items():
                seconds, sizes, gaps = zip(
                    *(trial(scratch, peer, strike) for _ in range(arguments.trials)), strict=True
                )
                costs = f"{median(seconds):.1f}", f"{max(seconds):.1f}", f"{median(sizes) / 1e6:.0f}"
                print_row(fault, system, *costs, f"{gaps.count(0)} of {len(gaps)}", f"{max(gaps):.2g}")
                disagreed |= peer is our_peer and max(gaps) > 0
    if disagreed:
        sys.exit("Our survivors differ.")


def trial(scratch, peer, strike):
    """A calm round, then the one that counts. Returns its seconds and bytes, and how far apart the survivors end.

    A round that some survivor never ends takes infinitely long.
    """
    with tempfile.TemporaryDirectory(dir=scratch) as folder, _group(peer, scratch / "seed", Path(folder)) as group:
        pipes, (_, victim) = [pipe for pipe, _ in group], group[-1]
        before = loopback_bytes()
        _begin(pipes, 1)
        _answers(pipes)
        calm, before, started = loopback_bytes() - before, loopback_bytes(), time.monotonic()
        family = [victim, *victim.children(recursive=True)]
        _begin(pipes, 2)
        if strike:
            while loopback_bytes() < before + calm / 3:
                time.sleep(0.001)
            for each in family:
                strike(each)
            pipes.pop()
        try:
            _answers(pipes)
        except TimeoutError:
            return math.inf, loopback_bytes() - before, math.inf
        seconds, size = time.monotonic() - started, loopback_bytes() - before
        _begin(pipes, None)
        results = np.stack(_answers(pipes))
    return seconds, size, float(np.ptp(results, axis=0).max())


@contextmanager
def _group(peer, seed, folder):
    group, addresses = [], []
    try:
        for number in range(PEERS):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=peer, args=(theirs, number, seed, folder / str(number), addresses))
            process.start()
            theirs.close()
            group.append((ours, psutil.Process(process.pid)))
            addresses = addresses or _answers([ours])[0]
        _answers([pipe for pipe, _ in group[1:]])
        yield group
    finally:
        for _, process in group:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    each.kill()


def _begin(pipes, round):
    for pipe in pipes:
        pipe.send(round)


def _answers(pipes):
    if not all(pipe.poll(GIVE_UP_SECONDS) for pipe in pipes):
        raise TimeoutError("a peer hangs")
    return [pipe.recv() for pipe in pipes]


def tensor_of(number, round, size):
    return np.random.default_rng([number, round]).standard_normal(size, np.float32)


def their_peer(pipe, number, seed, folder, addresses):
    import hivemind

    multiprocessing.set_start_method("fork", force=True)  # which hivemind needs
    torch.set_num_threads(1)
    size = RunFolder.open(seed).topology.slots[0].size
    tensors = {round: torch.from_numpy(tensor_of(number, round, size)) for round in (1, 2)}
    dht = hivemind.DHT(addresses, start=True, host_maddrs=[LOOPBACK], nat_port_map=False)
    averager = hivemind.DecentralizedAverager(
        [torch.zeros(size)],
        dht,
        start=True,
        prefix="benchmark",
        target_group_size=PEERS,
        next_chunk_timeout=TIMEOUT_SECONDS,
        compression=hivemind.compression.Float16Compression(),  # its 8-bit codecs fail on NumPy 2.4
    )
    pipe.send([str(each) for each in dht.get_visible_maddrs()])
    while round := pipe.recv():
        with averager.get_tensors() as (tensor,):
            tensor.copy_(tensors[round])
        pipe.send(len(averager.step(timeout=GIVE_UP_SECONDS)))
    with averager.get_tensors() as (tensor,):
        pipe.send(tensor.numpy())


def our_peer(pipe, number, seed, folder, addresses):
    async def average(node):
        (module,) = node.context.folder.modules
        held = node.replicas.hold(module)
        held.training, rules = True, held.holder.log.rules
        tensors = {round: tensor_of(number, round, rules.size) for round in (1, 2)}
        node.heartbeat.publish_soon()
        pipe.send(list(node.addresses))

        async def until(condition):
            while not condition():
                node.changed.clear()
                await node.changed.wait()

        await until(lambda: len(held.holder.group.trainers) == PEERS)
        while round := await asyncio.to_thread(pipe.recv):
            content, norm = await asyncio.to_thread(encoded, tensors[round])
            payload = await asyncio.to_thread(node.context.folder.store.put, content)
            await held.contribute(
                held.holder.log, PseudoGradient(0, rules.config.training.inner_steps, 0, payload, norm)
            )
            await until(lambda: not held.contributor.outstanding)
            pipe.send(held.holder.log.round)
        pipe.send(node.replicas._states.at_head(held.holder.log).weights)

    async def run():
        state, source = StateDir(folder, None), RunFolder.open(seed)
        credentials = Credentials().with_tickets_of(source)
        options = NodeOptions(state, Listening(state.identity, [LOOPBACK]), addresses, 0, credentials)
        async with entering(options) as host:
            own = state.enter(source.signed)
            for blob in source.files:
                own.store.copy_from(source.store, blob)
            await host.network.dial(addresses)
            await take_part(host, own, Presence("volunteer", 0), options, average)

    asyncio.run(run())


if __name__ == "__main__":
    main()
