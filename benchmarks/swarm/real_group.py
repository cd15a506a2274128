"""Do the simulator's figures hold for real processes? The same run and the same number of volunteers, in both.

Both count the frames of dipaco-peer's own streams, in and out, for each module that a volunteer holds, in a round.
Exits non-zero if a mean differs by over a quarter.
"""

import json
import sys
import time
from statistics import mean

from benchmarks.common import loopback_bytes, new_run, parser_for, print_header, print_row
from benchmarks.swarm.large_groups import measure
from tests.support.hooks import beside, wrap
from tests.support.simulator.toy import SETTINGS
from tests.support.slow_swarm import SlowSwarm, heads_of, wait_for_merges

MOST_DIFFERENCE = 0.25
STEPS_IN_A_ROUND_LENGTH = 3.75  # as for a simulated machine at speed 1
SETTLING_ROUNDS = 3


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--peers", type=int, default=16)
    parser.add_argument("--experts", default="[2,2]")
    parser.add_argument("--rounds", type=float, default=4, help="round lengths to measure over")
    parser.add_argument("--round-seconds", type=float, default=60)
    arguments = parser.parse_args()
    real = measure_real(arguments)
    fake = measure(arguments.peers, arguments.experts, arguments.rounds, arguments.round_seconds, *arguments.set)
    print_header(f"{arguments.peers} volunteers", "Real", "Simulated", "Ratio")
    for name, value in real.items():
        print_row(name, f"{value:.4g}", f"{fake[name]:.4g}", f"{value / fake[name]:.2f}")
    if any(abs(real[name] / fake[name] - 1) > MOST_DIFFERENCE for name in ("mean messages", "mean kB")):
        sys.exit("The simulator and the real processes disagree.")


def measure_real(arguments):
    length = arguments.round_seconds
    settings = *SETTINGS, f"model.experts={arguments.experts}", f"training.round_seconds={length}"
    with new_run(arguments, *settings) as scratch, SlowSwarm(scratch) as swarm:
        founder, address = swarm.bootstrap(scratch / "seed")
        peers = []
        for number in range(arguments.peers):
            speed = 0.7 + 0.6 * (number * 0.618 % 1)
            step_seconds = length / STEPS_IN_A_ROUND_LENGTH / speed
            peers.append(swarm.join(f"peer{number}", address, fault=note_traffic, step_seconds=step_seconds))
            time.sleep(length / arguments.peers)
        time.sleep(SETTLING_ROUNDS * length)
        start, rounds_before, bytes_before = time.time(), _mean_round(founder), loopback_bytes()
        time.sleep(arguments.rounds * length)
        commits, all_bytes = _mean_round(founder) - rounds_before, loopback_bytes() - bytes_before
        notes = [[note for note in _notes_of(peer) if note["time"] > start] for peer in peers]
        wait_for_merges(peers, founder)
    shares = [max(1, mean(note["modules"] for note in own)) * commits for own in notes]
    messages = [(own[-1]["frames"] - own[0]["frames"]) / share for own, share in zip(notes, shares, strict=True)]
    spent = [own[-1]["bytes"] - own[0]["bytes"] for own in notes]
    kilobytes = [size / share / 1e3 for size, share in zip(spent, shares, strict=True)]
    return {
        "mean messages": mean(messages),
        "messages": max(messages),
        "mean kB": mean(kilobytes),
        "kB": max(kilobytes),
        "commits in a round length": commits / arguments.rounds,
        "mean DHT MB in a round length": (all_bytes - sum(spent) / 2) / arguments.peers / arguments.rounds / 1e6,
    }


def note_traffic(home):
    def refresh(call, replicas):
        traffic = replicas._context.host.network.traffic
        counts = {"frames": traffic.frames, "bytes": traffic.sent_bytes + traffic.received_bytes}
        with beside(home, "traffic").open("a") as journal:
            print(json.dumps({"time": time.time(), "modules": len(replicas), **counts}), file=journal)
        call()

    wrap("dipaco.peer.replicas.Replicas.refresh", refresh)


def _notes_of(process):
    return map(json.loads, beside(process.home, "traffic").read_text().splitlines())


def _mean_round(process):
    return mean(head.body.round for head in heads_of(process).values())


if __name__ == "__main__":
    main()
