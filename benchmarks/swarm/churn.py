"""What does it cost when volunteers keep coming and going?

For each seed, one run is trained twice by real processes to the same number of merged tokens: by volunteers who stay,
and by as many who are replaced all the time. Exits non-zero if under 99% of sent tokens are merged, or perplexity
ends over 3% above the calm swarm's.
"""

import json
import shutil
import sys
from functools import partial
from statistics import mean

from benchmarks.common import Visitors, new_run, output_of, parser_for, print_header, print_row
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config
from dipaco.storage.logs import load_logs
from tests.support.hooks import beside, wrap
from tests.support.slow_swarm import SlowSwarm, heads_of

LEAST_MERGED = 0.99
MOST_PERPLEXITY = 1.03


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--config", default="tiny")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--peers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=60, help="the run's length")
    parser.add_argument("--stay", type=float, default=20, help="the mean stay, in rounds")
    parser.add_argument("--step-seconds", type=float, default=0.15, help="added to each step")
    arguments = parser.parse_args()
    names = "Departures", "Sent tokens merged", "Trained tokens merged", "Perplexity, calm", "With churn", "Ratio"
    print_header("Seed", *names, "Merged tokens, churn / calm")
    passed = [compare(arguments, seed) for seed in arguments.seeds]
    if not all(passed):
        sys.exit("Churn cost more than it may.")


def compare(arguments, seed):
    tokens = arguments.rounds * load_config(arguments.config, arguments.set).round_tokens
    with new_run(arguments, f"seed={seed}", f"training.tokens_per_path={tokens}", preset=arguments.config) as scratch:
        calm = train(scratch, "calm", arguments, seed, stay=1e9)
        churned = train(scratch, "churn", arguments, seed, arguments.stay)
    ratio = churned["perplexity"] / calm["perplexity"]
    shares = f"{churned['of sent']:.1%}", f"{churned['of trained']:.1%}"
    perplexities = f"{calm['perplexity']:.2f}", f"{churned['perplexity']:.2f}", f"{ratio:.3f}"
    print_row(seed, churned["departures"], *shares, *perplexities, f"{churned['tokens'] / calm['tokens']:.3f}")
    return churned["of sent"] >= LEAST_MERGED and ratio <= MOST_PERPLEXITY


def train(scratch, name, arguments, seed, stay):
    (scratch / name).mkdir()
    pulled = scratch / name / "pulled"
    with SlowSwarm(scratch / name) as swarm:
        founder, address = swarm.bootstrap(shutil.copytree(scratch / "seed", scratch / name / "run"))
        join = partial(swarm.join, address=address, fault=note_what_is_sent, step_seconds=arguments.step_seconds)
        visitors = Visitors(join, arguments.peers, stay, seed)
        visitors.follow(
            round=lambda: mean([head.body.round for head in heads_of(founder).values()] or [0]),
            done=lambda: "The run is complete" in founder.output,
        )
        output_of(scratch, "pull", pulled, "--initial-peers", address)
    output_of(scratch, "verify", pulled)
    folder = RunFolder.open(pulled)
    merged = {each.id: each.body.tokens for log in load_logs(folder).values() for each in log.contributions_after(0)}
    sent = dict(map(json.loads, _lines(visitors, "sent")))
    trained = len(_lines(visitors, "steps")) * folder.config.step_tokens * len(folder.topology.slots)
    assert merged.keys() <= sent.keys()
    return {
        "departures": visitors.departures,
        "tokens": sum(merged.values()),
        "of sent": sum(merged.values()) / sum(sent.values()),
        "of trained": sum(merged.values()) / trained,
        "perplexity": json.loads(output_of(scratch, "eval", pulled, "--json").splitlines()[-1])["perplexity"],
    }


def note_what_is_sent(home):
    def send(call, _, now, contribution):
        with beside(home, "sent").open("a") as journal:
            print(json.dumps([contribution.id, contribution.body.tokens]), file=journal)
        call()

    wrap("dipaco.averaging.contributor.Contributor.enqueue", send)


def _lines(visitors, suffix):
    journals = (beside(each.home, suffix) for each in visitors.everyone)
    return [line for journal in journals if journal.exists() for line in journal.read_text().splitlines()]


if __name__ == "__main__":
    main()
