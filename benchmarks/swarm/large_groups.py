"""Does any volunteer's load grow with the swarm? Whole nodes in the simulator, at several sizes.

The tensors are small, so payloads are counted and then priced at a preset's size. All other bytes are as sent.
Exits non-zero if the busiest volunteer's bytes or messages more than double from the smallest swarm to the largest.
"""

import argparse
import gc
import sys
from collections import Counter
from dataclasses import dataclass

from dipaco.averaging.codec import FOUR_BIT
from dipaco.run.presets import load_config
from tests.support.simulator.verdict import best_on_disk
from tests.support.simulator.world import World

ARRIVAL_ROUNDS = 1
SETTLING_ROUNDS = 2.5
LOOKS_PER_ROUND = 4
PRESETS = {name: FOUR_BIT.size(load_config(name, []).model.path_parameters // 2) for name in ("demo", "consumer")}


@dataclass
class Load:
    """Of one node, in and out, for each module that it holds, in a round."""

    payloads: float
    uploads: float
    other_bytes: float
    messages: float

    def bytes_at(self, payload_bytes):
        return self.payloads * payload_bytes + self.other_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", type=int, default=[100, 1000])
    parser.add_argument("--experts", nargs="+", default=["[2,2]", "[16,16]"])
    parser.add_argument("--rounds", type=float, default=4, help="round lengths to measure over")
    parser.add_argument("--round-seconds", type=float, default=60)
    arguments = parser.parse_args()
    gc.freeze()
    growth = []
    for experts in arguments.experts:
        rows = [measure(peers, experts, arguments.rounds, arguments.round_seconds) for peers in arguments.peers]
        growth += [rows[-1][name] / rows[0][name] for name in ("messages", *(f"MB at {each}" for each in PRESETS))]
        print(
            f"\n| model.experts={experts} |", " | ".join(f"{peers:,} peers" for peers in arguments.peers), "| Ratio |"
        )
        print("|---|" + "--:|" * (len(rows) + 1))
        for name, first in rows[0].items():
            ratio = f"{rows[-1][name] / first:.2f}" if first else "-"
            print(f"| {name} |", " | ".join(f"{row[name]:,.4g}" for row in rows), f"| {ratio} |", flush=True)
    if max(growth) > 2:
        sys.exit("The busiest volunteer's load more than doubles.")


def measure(peers, experts, rounds, round_seconds, *settings):
    with World(0, f"model.experts={experts}", f"training.round_seconds={round_seconds}", *settings) as world:
        (founder,) = world.found()
        volunteers = [world.add(speed=world.random.uniform(0.7, 1.3)) for _ in range(peers)]
        for machine in volunteers:
            machine.start(founder)
            world.scheduler.run_until(world.scheduler.now + ARRIVAL_ROUNDS * round_seconds / peers)
        world.wait(SETTLING_ROUNDS)
        before = {machine: _counts(machine) for machine in world.machines}
        heads, held, sent = _heads(world), Counter(), set(world.checkers.sent)
        switches = len(world.checkers.switches)
        for _ in range(int(rounds * LOOKS_PER_ROUND)):
            world.wait(1 / LOOKS_PER_ROUND)
            held.update({machine: len(machine.node.replicas) / rounds / LOOKS_PER_ROUND for machine in world.machines})
        commits = sum(
            head.round - heads[module].round for module, head in _heads(world).items() if module in heads
        ) / len(heads)
        spent = {machine: _counts(machine) - before[machine] for machine in world.machines}
        size = FOUR_BIT.size(world.run.topology.slots[0].size)
        loads = {machine: _load(spent[machine], size, max(1, held[machine]) * commits) for machine in world.machines}
        ours = [loads[machine] for machine in volunteers]
        merged = set().union(*(head.merged() for head in _heads(world).values()))
        return {
            "payloads": max(each.payloads for each in ours),
            "payloads uploaded": max(each.uploads for each in ours),
            "other kB": max(each.other_bytes for each in ours) / 1e3,
            "kB": max(each.bytes_at(size) for each in ours) / 1e3,
            **{f"MB at {name}": max(each.bytes_at(price) for each in ours) / 1e6 for name, price in PRESETS.items()},
            "messages": max(each.messages for each in ours),
            "mean payloads": sum(each.payloads for each in ours) / peers,
            "mean kB": sum(each.bytes_at(size) for each in ours) / peers / 1e3,
            "mean messages": sum(each.messages for each in ours) / peers,
            "bootstrap node: payloads": loads[founder].payloads,
            "bootstrap node: messages": loads[founder].messages,
            "mean DHT MB in a round length": sum(map(_dht_bytes, spent.values())) / peers / rounds / 1e6,
            "DHT keys read in a round length": max(spent[each]["keys_read"] for each in volunteers) / rounds,
            "DHT MB read in a round length": max(spent[each]["read_bytes"] for each in volunteers) / rounds / 1e6,
            "DHT MB served in a round length": max(spent[each]["served_bytes"] for each in volunteers) / rounds / 1e6,
            "largest DHT value, kB": max(each.process.network.directory.load.largest_value for each in volunteers)
            / 1e3,
            "largest request, kB": max(each.process.network.largest_request for each in volunteers) / 1e3,
            "most inputs of a merge": world.checkers.history.most_inputs,
            "commits in a round length": commits / rounds,
            "branch switches for each peer": (len(world.checkers.switches) - switches) / peers,
            "% of earlier contributions merged": 100 * len(sent & merged) / len(sent),
        }


def _dht_bytes(spent):
    return spent["read_bytes"] + spent["written_bytes"]


def _heads(world):
    return {module: head for module in world.run.modules if (head := best_on_disk(world, module))}


def _counts(machine):
    network = machine.process.network
    payloads = {"payload_bytes": network.payload_bytes, "uploaded_bytes": network.uploaded_payload_bytes}
    return Counter(vars(network.traffic) | vars(network.directory.load) | payloads)


def _load(spent, size, share):
    other = spent["sent_bytes"] + spent["received_bytes"] - spent["payload_bytes"]
    counts = spent["payload_bytes"] / size, spent["uploaded_bytes"] / size, other, spent["frames"]
    return Load(*(count / share for count in counts))


if __name__ == "__main__":
    main()
