"""Does any volunteer's load grow with the swarm? Whole nodes in the simulator, at several sizes.

The tensors are small, so payloads are counted and then priced at several sizes. The DHT's bytes are modelled on those
of `real_group`, and all others are as sent. Exits non-zero if the busiest volunteer's bytes or messages more than
double from the smallest swarm to the largest.
"""

import argparse
import gc
import sys
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from statistics import mean

from benchmarks.common import print_header, print_row
from dipaco.averaging.rules import Rules
from dipaco.dht import wire
from tests.support.hooks import wrap
from tests.support.simulator.verdict import best_on_disk
from tests.support.simulator.world import World

ARRIVAL_ROUNDS = 0.5
SETTLING_ROUNDS = 2
LOOKS_PER_ROUND = 4
UPDATE_MB = (1, 9, 22)  # from a small adapter to a large one


@dataclass
class Load:
    """Of one node, in and out, for each module that it holds, in a round."""

    payloads: float  # in merged updates; a contribution is smaller
    uploads: float
    messages: float
    other_bytes: float  # of those messages
    log_bytes: float  # of those bytes
    offer_bytes: float
    dht_bytes: float

    def bytes_at(self, update_bytes):
        return self.payloads * update_bytes + self.other_bytes + self.dht_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", type=int, default=[100, 1000])
    parser.add_argument("--experts", nargs="+", default=["[2,2]", "[16,16]"])
    parser.add_argument("--rounds", type=float, default=4, help="round lengths to measure over")
    parser.add_argument("--round-seconds", type=float, default=60)
    arguments = parser.parse_args()
    gc.freeze()
    _share_work()
    growth = []
    for experts in arguments.experts:
        settings = settings_for(experts, arguments.round_seconds)
        rows = [measure(arrivals_of(peers), arguments.rounds, *settings) for peers in arguments.peers]
        growth += [rows[-1][name] / rows[0][name] for name in ("messages", *map(_priced, UPDATE_MB))]
        print()
        print_header(f"model.experts={experts}", *(f"{peers:,} peers" for peers in arguments.peers), "Ratio")
        for name, first in rows[0].items():
            print_row(name, *(f"{row[name]:,.4g}" for row in rows), f"{rows[-1][name] / first:.2f}" if first else "-")
    if max(growth) > 2:
        sys.exit("The busiest volunteer's load more than doubles.")


def settings_for(experts, round_seconds):
    return f"model.experts={experts}", f"training.round_seconds={round_seconds}", "swarm.access=ticket"


def speed_of(number):
    """Return a volunteer's speed. Any few in a row are spread evenly from 0.7 to 1.3."""
    return 0.7 + 0.6 * (number * 0.618 % 1)


def arrivals_of(peers):
    """Return when each volunteer comes, in round lengths."""
    return [ARRIVAL_ROUNDS * number / peers for number in range(peers)]


def measure(arrivals, rounds, *settings, seed=0):
    with World(seed, *settings) as world:
        (founder,), peers, began = world.found(), len(arrivals), world.scheduler.now
        volunteers = [world.add(speed=speed_of(number)) for number in range(peers)]
        for at, machine in sorted(zip(arrivals, volunteers, strict=True), key=itemgetter(0)):
            world.scheduler.run_until(began + at * world.round_seconds)
            machine.start(founder)
        world.wait(SETTLING_ROUNDS)
        before = {machine: _counts(machine) for machine in world.machines}
        heads, held, sent = _heads(world), Counter(), set(world.checkers.sent)
        switches = len(world.checkers.switches)
        for _ in range(int(rounds * LOOKS_PER_ROUND)):
            world.wait(1 / LOOKS_PER_ROUND)
            held.update({machine: len(machine.node.replicas) / rounds / LOOKS_PER_ROUND for machine in world.machines})
        last = _heads(world)
        commits = mean(last[module].round - head.round for module, head in heads.items())
        spent = {machine: _counts(machine) - before[machine] for machine in world.machines}
        size = Rules.of(world.run.phase, next(iter(heads))).update_size
        loads = {machine: _load(spent[machine], size, max(1, held[machine]) * commits) for machine in world.machines}
        ours = [loads[machine] for machine in volunteers]
        kilobytes = [(each.payloads * size + each.other_bytes) / 1e3 for each in ours]
        merged = set().union(*(head.merged() for head in last.values()))
        return {
            **{_priced(mb): max(each.bytes_at(mb * 1e6) for each in ours) / 1e6 for mb in UPDATE_MB},
            "payloads": max(each.payloads for each in ours),
            "payloads uploaded": max(each.uploads for each in ours),
            "other kB": max(each.other_bytes for each in ours) / 1e3,
            "kB of logs": max(each.log_bytes for each in ours) / 1e3,
            "kB of offers": max(each.offer_bytes for each in ours) / 1e3,
            "kB of the DHT": max(each.dht_bytes for each in ours) / 1e3,
            "kB": max(kilobytes),
            "messages": max(each.messages for each in ours),
            "mean payloads": mean(each.payloads for each in ours),
            "mean other kB": mean(each.other_bytes for each in ours) / 1e3,
            "mean kB": mean(kilobytes),
            "mean messages": mean(each.messages for each in ours),
            "bootstrap node: payloads": loads[founder].payloads,
            "bootstrap node: messages": loads[founder].messages,
            "mean DHT MB in a round length": sum(each["asked_bytes"] for each in spent.values()) / peers / rounds / 1e6,
            "DHT keys read in a round length": max(spent[each]["keys_read"] for each in volunteers) / rounds,
            "largest request, kB": max(each.process.network.largest_request for each in volunteers) / 1e3,
            "most inputs of a merge": world.checkers.history.most_inputs,
            "commits in a round length": commits / rounds,
            "branch switches for each peer": (len(world.checkers.switches) - switches) / peers,
            "% of earlier contributions merged": 100 * len(sent & merged) / len(sent),
        }


def _share_work():
    """All nodes share one process here, so a commit that one has checked or deflated, the others needn't."""
    sound = set()

    def check(call, log, entry):
        if (log.commit_at(log.round), entry.id) not in sound:
            call()
            sound.add((log.commit_at(log.round), entry.id))

    wrap("dipaco.averaging.log.Log._check", check)
    wire._deflate = lru_cache(maxsize=128)(wire._deflate.__wrapped__)


def _priced(update_mb):
    return f"MB with updates of {update_mb} MB"


def _heads(world):
    return {module: head for module in world.run.modules if (head := best_on_disk(world, module))}


def _counts(machine):
    network = machine.process.network
    payloads = {"payload_bytes": network.payload_bytes, "uploaded_bytes": network.uploaded_payload_bytes}
    return Counter(vars(network.traffic) | vars(network.directory.load) | payloads | network.bytes_by_request)


def _load(spent, size, share):
    other = spent["sent_bytes"] + spent["received_bytes"] - spent["payload_bytes"]
    counts = spent["payload_bytes"] / size, spent["uploaded_bytes"] / size, spent["frames"], other
    kinds = spent["log"], spent["offer"], spent["asked_bytes"] + spent["served_bytes"]
    return Load(*(count / share for count in (*counts, *kinds)))


if __name__ == "__main__":
    main()
