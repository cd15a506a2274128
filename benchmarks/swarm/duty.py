"""How much of a volunteer's time goes to training, and what does it upload? Needs root, and vde's wirefilter.

Real processes, each on a shaped link in a network namespace. The model is small, and its round length is to its size
as `consumer`'s is. Exits non-zero if a volunteer trains under 98.5% of the time, or the mean upload is over 1.2 bytes
for each parameter and round.
"""

import os
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from statistics import mean

import numpy as np
import psutil

from benchmarks.common import new_run, parser_for, print_header, print_row
from benchmarks.swarm.paced import CALLS, calls_of, keep_pace, note_calls, send_modules_together
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config
from tests.support.hooks import all_of
from tests.support.namespaces import sealed_internet
from tests.support.processes import Swarm
from tests.support.slow_swarm import id_of, logs_of

LEAST_DUTY, MOST_BYTES = 0.985, 1.2
SPEED_SPREAD = 0.1  # the fastest volunteer is this much faster than the slowest, which takes a whole round length
PEAK_WINDOWS = 8  # in a round length
SAMPLE_SECONDS = 0.05
LISTEN = "/ip4/0.0.0.0/tcp/4001"
MODEL = ["model.width=512", "model.mlp_width=1024", "model.context=64", "seed_model.steps=0", "data.sample_mb=2"]
SETTINGS = [*MODEL, "training.tokens_per_path=1000000000", "training.warmup_steps=0", "training.learning_rate=1e-3"]


@dataclass(frozen=True)
class Case:
    volunteers: int
    settings: tuple[str, ...] = ()
    staggered: bool = True


CASES = {
    "2x2": Case(4),
    "crowd": Case(8, ("model.experts=[1,1]",)),
    "rotating": Case(2, ("training.stay_rounds=2",)),
    "2x2-unstaggered": Case(4, staggered=False),
    "crowd-unstaggered": Case(8, ("model.experts=[1,1]",), staggered=False),
}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["2x2"])
    parser.add_argument("--rounds", type=float, default=4, help="round lengths to measure over")
    parser.add_argument("--settling-rounds", type=float, default=2, help="round lengths before that")
    parser.add_argument("--upload-mbit", type=float, default=20)
    parser.add_argument("--round-trip-ms", type=float, default=100)
    parser.add_argument("--real-steps", action="store_true", help="train in full; needs a core for each volunteer")
    parser.add_argument("--show-output", action="store_true", help="print what the nodes said")
    arguments = parser.parse_args()
    results = {name: measure(CASES[name], arguments) for name in arguments.cases}
    print_header("Mean (least to most) of the volunteers", *results)
    for row in next(iter(results.values()))[0]:
        print_row(row, *(spread([each[row] for each in volunteers]) for volunteers in results.values()))
    idle = any(each["training, %"] < 100 * LEAST_DUTY for volunteers in results.values() for each in volunteers)
    if idle or any(mean(each["bytes a parameter and round"] for each in one) > MOST_BYTES for one in results.values()):
        sys.exit("A target is missed.")


def spread(values):
    return f"{mean(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def like_consumer(settings):
    consumer, size = load_config("consumer"), load_config("demo", settings).model.path_parameters
    seconds = consumer.training.round_seconds * size / consumer.model.path_parameters
    same = [f"training.{name}={getattr(consumer.training, name)}" for name in ("batch_size", "inner_steps")]
    return [*same, f"training.round_seconds={seconds:.2f}"]


def measure(case, arguments):
    settings = [*SETTINGS, *case.settings]
    settings += like_consumer([*settings, *arguments.set])
    with (
        new_run(arguments, *settings, preset="demo") as scratch,
        sealed_internet() as internet,
        Swarm(scratch) as swarm,
    ):
        config = RunFolder.open(scratch / "seed").config
        length = config.training.round_seconds
        hosts = [internet.public(f"host{number}") for number in range(case.volunteers + 1)]
        lines = [internet.shape(host, arguments.upload_mbit, arguments.round_trip_ms / 4) for host in hosts][1:]
        founder, address = swarm.bootstrap(scratch / "seed", listen=LISTEN, netns=hosts[0].netns)
        peers = []
        for number, host in enumerate(hosts[1:]):
            hook = hook_for(scratch / f"peer{number}", number / max(1, case.volunteers - 1), config, case, arguments)
            peers.append(swarm.join(f"peer{number}", address, listen=LISTEN, netns=host.netns, prepare=hook))
        for peer in peers:
            peer.wait_for("Now training")
        time.sleep(arguments.settling_rounds * length)
        began_ms, used, samples = time.time() * 1000, [processor_seconds(peer) for peer in peers], []
        start = time.monotonic()
        while (end := time.monotonic()) < start + arguments.rounds * length:
            samples.append([end, *(line.sent_bytes() for line in lines)])
            time.sleep(SAMPLE_SECONDS)
        used = [processor_seconds(peer) - before for peer, before in zip(peers, used, strict=True)]
        ended_ms, load = time.time() * 1000, os.getloadavg()[0]
        time.sleep(length / 4)  # for the founder to hear of the last commits
        merged = steps_merged(logs_of(founder).values(), began_ms, ended_ms)
        assert all(peer.popen.poll() is None for peer in peers), "a volunteer has stopped"
        if arguments.show_output:
            swarm.show_output()
        size, (times, *sent) = config.model.path_parameters, np.array(samples).T
        print(f"{case}: {size:,} parameters, rounds of {length} s, load {load:.1f}", file=sys.stderr, flush=True)
        rounds = mean(sum(merged[id_of(peer)].values()) for peer in peers) / size
        return [
            shares_of_time(calls_of(peer), start, end, seconds)
            | {
                "rounds": sum(merged[id_of(peer)].values()) / size,
                "bytes a parameter and round": (counts[-1] - counts[0]) / size / rounds,
                "mean upload, Mbit/s": 8e-6 * (counts[-1] - counts[0]) / (end - start),
                "peak over mean upload": peak_over_mean(times, counts, length),
            }
            for peer, seconds, counts in zip(peers, used, sent, strict=True)
        ]


def hook_for(home, rank, config, case, arguments):
    training = config.training
    step_seconds = training.round_seconds / training.inner_steps / (1 + SPEED_SPREAD * rank)
    hooks = [] if arguments.real_steps else [partial(keep_pace, step_seconds, training.batch_size)]
    return partial(all_of, *hooks, *([] if case.staggered else [send_modules_together]), partial(note_calls, home))


def processor_seconds(peer):
    itself = psutil.Process(peer.popen.pid)
    return sum(sum(each.cpu_times()[:2]) for each in [itself, *itself.children()])


def steps_merged(logs, began_ms, ended_ms):
    """For each key and module, the parameters of its contributions that were merged in that time."""
    merged = defaultdict(Counter)
    for log in logs:
        for entry in log.entries:
            for each in entry.contributions if began_ms <= entry.body.time_ms < ended_ms else ():
                merged[each.signer][log.rules.module] += log.rules.size
    return merged


def shares_of_time(calls, start, end, processor):
    """Time outside any call is idle. A whole pause between two steps in which the path changed counts as that."""
    seconds, pause, last, changes = Counter(), Counter(), start, 0
    for kind, began, ended, used in calls:
        if ended > start and began < end:
            began, ended = max(began, start), min(ended, end)
            pause["idle"] += began - last
            processor -= used * (kind in ("training", "probing"))
            last = ended
            (seconds if kind == "training" else pause)[kind] += ended - began
            if kind == "training":
                changes += "changing path" in pause
                seconds.update({"changing path": pause.total()} if "changing path" in pause else pause)
                pause = Counter()
    seconds.update(pause + Counter(idle=end - last))
    shares = {f"{kind}, %": 100 * seconds[kind] / (end - start) for kind in (*CALLS, "idle")}
    return shares | {"changes of path": changes, "host work, % of a core": 100 * processor / (end - start)}


def peak_over_mean(times, counts, length):
    """The busiest window of each round length, averaged over the rounds."""
    window, starts = length / PEAK_WINDOWS, times[times < times[-1] - length / PEAK_WINDOWS]
    rates = (np.interp(starts + window, times, counts) - counts[: len(starts)]) / window
    rounds = (starts - times[0]) // length
    peak = mean(rates[rounds == each].max() for each in np.unique(rounds))
    return peak / ((counts[-1] - counts[0]) / (times[-1] - times[0]))


if __name__ == "__main__":
    main()
