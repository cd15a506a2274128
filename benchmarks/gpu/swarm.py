"""Trains `consumer` for some minutes with two volunteers on one card, and checks the result."""

import argparse
import json
import signal
import time

from benchmarks.common import print_header, print_row
from benchmarks.gpu.nodes import CONSUMER, MERGED, TOY, new_swarm, output_of, start_run, wait_for
from dipaco.run.folder import RunFolder
from dipaco.storage.logs import load_logs
from tests.support.processes import run_folder_of

MERGES = 4  # of each volunteer's work
ROUND_SECONDS = 40


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearsal", action="store_true")
    toy = parser.parse_args().rehearsal
    run = ("tiny", TOY, 1) if toy else ("consumer", [*CONSUMER, f"training.round_seconds={ROUND_SECONDS}"], 200)
    with new_swarm(toy) as swarm:
        _, address = start_run(swarm, *run)
        peers = [swarm.join(name, address, "--device", "cpu" if toy else "cuda") for name in ("first", "second")]
        for peer in peers:
            wait_for(peer, "Now training")
        began = time.monotonic()
        for peer in peers:
            wait_for(peer, MERGED, MERGES)
        seconds, status = time.monotonic() - began, swarm.status(address)
        for peer in peers:
            peer.signal(signal.SIGINT)
        volunteers = [each for each in status["peers"] if each["role"] == "volunteer"]
        print_header("Volunteer", "Tokens/s lately", f"Merged in {seconds:.0f} s, with compiling", "Lost", "Notices")
        for number, each in enumerate(volunteers, 1):
            figures = (f"{each[name]:,}" for name in ("tokens_per_second", "tokens_merged", "tokens_lost"))
            print_row(number, *figures, " ".join(each["notices"]))
        for peer in peers:
            peer.popen.wait()
        check_result(swarm, address, peers)
        assert not any(each["shunned_by"] for each in volunteers), "an honest volunteer is shunned"


def check_result(swarm, address, peers):
    output_of(swarm, "pull", result := swarm.folder / "result", "--initial-peers", address)
    verifying = swarm.start("verify", "verify", result)  # on the CPU, while `eval` has the card
    output = output_of(swarm, "eval", result, "--baseline", "--json")
    scores, _ = json.JSONDecoder().raw_decode(output, output.index("{"))  # among its log's lines
    before, after = scores["baseline"]["before"], scores["baseline"]["after"]
    logs = [log for each in (result, *map(run_folder_of, peers)) for log in load_logs(RunFolder.open(each)).values()]
    print()
    print_header("Rounds", "Held-out perplexity before", "After")
    print_row(logs[0].round, f"{before:,.1f}", f"{after:,.1f}")
    verifying.finish(seconds=None)
    common = min(log.round for log in logs) - 1  # the last may have a rival
    assert len({log.prefix(common).head.digest for log in logs}) == 1, "the holders disagree"
    assert after < 0.8 * before, "the model has hardly learned"


if __name__ == "__main__":
    main()
