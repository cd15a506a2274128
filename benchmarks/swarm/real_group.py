"""What does a real volunteer spend beside payloads, and do the simulator's figures hold for real processes?

The same volunteers run in both, and both count the frames of dipaco-peer's own streams, in and out, for each module
that a volunteer holds, in a round. The real count leaves out the run's files, as the simulator has next to no text.
Packets are counted on loopback, so nothing else may use that meanwhile. Exits non-zero if a mean differs by over a
quarter, or if a volunteer sends over 2 MB a round beside payloads and files.
"""

import json
import os
import sys
import time
from collections import Counter
from functools import partial
from statistics import mean

import psutil

from benchmarks.common import loopback_bytes, new_run, parser_for, print_header, print_row
from benchmarks.swarm.large_groups import SETTLING_ROUNDS, arrivals_of, measure, settings_for, speed_of
from benchmarks.swarm.paced import pace_every_step
from dipaco.dht.wire import Traffic
from dipaco.run.folder import RunFolder
from tests.support.forking import FORKS
from tests.support.hooks import all_of, beside, wrap
from tests.support.processes import Swarm
from tests.support.simulator.toy import SETTINGS
from tests.support.slow_swarm import heads_of

MOST_DIFFERENCE = 0.25
MOST_CONTROL_MB = 2
SEEDS = 3  # of the simulator; one varies by about a tenth
STEPS_IN_A_ROUND_LENGTH = 3.75  # as for a simulated machine at speed 1
# So that a probe can tell that a real change helps, as it can of a simulated one.
CLEAR_GAINS = "training.batch_size=16", "training.learning_rate=0.002", "seed_model.steps=0"
FEW_FILES = "data.file_tokens=100000"
STREAM = "dipaco.dht.wire.Stream"
CONTROL = "all but payloads and files"


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--peers", type=int, default=16)
    parser.add_argument("--experts", default="[2,2]")
    parser.add_argument("--rounds", type=float, default=3, help="round lengths to measure over")
    parser.add_argument("--round-seconds", type=float, default=60)
    arguments = parser.parse_args()
    os.environ["DIPACO_COMPILE"] = "never"
    FORKS.set_forkserver_preload(["tests.support.preloaded", "benchmarks.swarm.large_groups"])
    settings = *settings_for(arguments.experts, arguments.round_seconds), *CLEAR_GAINS, FEW_FILES
    arrivals, real, sent, costs = measure_real(arguments, settings)
    print_header("Sent by the mean volunteer in a round length", "kB")
    for kind, size in sent.items():
        print_row(kind, f"{size / 1e3:.1f}")
    print(f"\n{costs}\n")
    runs = [measure(arrivals, arguments.rounds, *settings, *arguments.set, seed=seed) for seed in range(SEEDS)]
    fake = {name: mean(run[name] for run in runs) for name in real}
    print_header(f"{arguments.peers} volunteers", "Real", "Simulated", "Ratio")
    for name, value in real.items():
        print_row(name, f"{value:.4g}", f"{fake[name]:.4g}", f"{value / fake[name]:.2f}")
    if any(abs(real[name] / fake[name] - 1) > MOST_DIFFERENCE for name in ("mean messages", "mean kB")):
        sys.exit("The simulator and the real processes disagree.")
    if sent[CONTROL] > MOST_CONTROL_MB * 1e6:
        sys.exit(f"A volunteer sends over {MOST_CONTROL_MB} MB a round beside payloads and files.")


def measure_real(arguments, settings):
    """Return when volunteers came, the figures that the simulator has too, bytes by kind, and the machine's costs."""
    length, rounds, count = arguments.round_seconds, arguments.rounds, arguments.peers
    with new_run(arguments, *SETTINGS, *settings) as scratch, Swarm(scratch) as swarm:
        note = partial(note_traffic, files=set(RunFolder.open(scratch / "seed").files))
        founder, address = swarm.bootstrap(scratch / "seed", prepare=partial(note, scratch / "founder"))
        peers, began = [], time.time()
        for number, at in enumerate(arrivals_of(count)):
            time.sleep(max(0, began + at * length - time.time()))
            name, step_seconds = f"peer{number}", length / STEPS_IN_A_ROUND_LENGTH / speed_of(number)
            hooks = partial(pace_every_step, step_seconds), partial(note, scratch / name)
            peers.append(swarm.join(name, address, prepare=partial(all_of, *hooks)))
        for peer in peers:
            peer.wait_for("Now training")
        came = [_notes_of(peer)[0][0] for peer in peers]  # later than planned, on a busy machine
        time.sleep(max(0, max(came) + SETTLING_ROUNDS * length - time.time()))
        start, before = time.time(), _totals(founder, peers)
        time.sleep(rounds * length)
        end, after = time.time(), _totals(founder, peers)
        memory = sum(each.memory_full_info().pss for each in psutil.Process().children(recursive=True))
        assert all(each.popen.poll() is None for each in swarm.processes), "a node has stopped"
        held, spent = zip(*(_spent(each, start, end) for each in (*peers, founder)), strict=True)
    commits, wire, seconds = (last - first for first, last in zip(before, after, strict=True))
    shares = [max(1, modules) * commits for modules in held[:count]]
    messages = [own["frames"] / share for own, share in zip(spent, shares, strict=False)]
    kilobytes = [own["bytes"] / share / 1e3 for own, share in zip(spent, shares, strict=False)]
    by_kind = sum(spent, Counter())
    framed, _ = by_kind.pop("bytes") / 2, by_kind.pop("frames")
    by_kind = dict(by_kind.most_common()) | {"packets, libp2p and Kademlia": wire - by_kind.total()}
    by_kind[CONTROL] = wire - by_kind["payloads"] - by_kind.get("files", 0)
    figures = {
        "mean messages": mean(messages),
        "messages": max(messages),
        "mean kB": mean(kilobytes),
        "kB": max(kilobytes),
        "commits in a round length": commits / rounds,
        "mean DHT MB in a round length": (wire - framed - by_kind.get("files", 0)) / count / rounds / 1e6,
    }
    costs = (
        f"With its daemon, a volunteer took {before[2] / count:.1f} CPU seconds to start and settle, and then "
        f"{seconds / count / (end - start):.2%} of a core. All processes took {memory / 1e9:.1f} GB."
    )
    arrivals = [(at - min(came)) / length for at in came]
    return arrivals, figures, {kind: size / count / rounds for kind, size in by_kind.items()}, costs


def note_traffic(home, files):
    """At every beat, a line of NAME.traffic has the node's totals, and the bytes that it has sent of each kind."""
    sent, journal = Counter(), beside(home, "traffic").open("a", buffering=1)

    def label(stream, request):
        stream.kind = f"{request.kind} requests and replies"
        if request.kind == "blob" and request.blob in files:
            stream.kind, stream._traffic = "files", Traffic()
        return request

    def send_request(call, stream, request):
        label(stream, request)
        return call()

    async def receive_request(call, stream, *_):
        return label(stream, await call())

    def send(call, stream, content=b"", *_):
        kind = getattr(stream, "kind", "heartbeats")
        sent["payloads" if kind != "files" and content[:4] in (b"DPCU", b"DPCS") else kind] += len(content)
        return call()

    def refresh(call, replicas):
        traffic = replicas._context.host.network.traffic
        counts = {"frames": traffic.frames, "bytes": traffic.sent_bytes + traffic.received_bytes, **sent}
        print(json.dumps([time.time(), len(replicas), counts]), file=journal)
        call()

    for hook in (send_request, receive_request, send):
        wrap(f"{STREAM}.{hook.__name__}", hook)
    wrap("dipaco.peer.replicas.Replicas.refresh", refresh)


def _notes_of(process):
    return [json.loads(line) for line in beside(process.home, "traffic").read_text().split("\n")[:-1]]


def _spent(process, start, end):
    """Return how many modules a node held between two times, and what it added to its totals."""
    notes = _notes_of(process)
    first, last = ([counts for at, _, counts in notes if at <= moment][-1] for moment in (start, end))
    return mean(modules for at, modules, _ in notes if start < at <= end), Counter(last) - Counter(first)


def _totals(founder, peers):
    """Return the mean module's round, the bytes on loopback, and the volunteers' CPU seconds."""
    volunteers = [psutil.Process(each.popen.pid) for each in peers]
    seconds = sum(sum(each.cpu_times()[:2]) for one in volunteers for each in (one, *one.children()))
    return mean(head.body.round for head in heads_of(founder).values()), loopback_bytes(), seconds


if __name__ == "__main__":
    main()
