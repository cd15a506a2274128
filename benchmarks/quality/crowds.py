"""Held-out perplexity after `train` on one path of `tiny`, as the number of trainers grows."""

import json
from statistics import fmean

from benchmarks.common import new_run, output_of, parser_for, print_header, print_row
from dipaco.run.folder import RunFolder
from dipaco.storage.logs import load_logs

SETTINGS = ("model.experts=[1]", "training.tokens_per_path=1310720")


def trial(arguments, trainers, seed):
    """Returns the perplexity, the outer steps and the tokens trained."""
    with new_run(arguments, *SETTINGS, f"training.trainers_per_path={trainers}", f"seed={seed}") as scratch:
        output_of(scratch, "train", scratch / "seed")
        score = json.loads(output_of(scratch, "eval", scratch / "seed", "--json").splitlines()[-1])
        (log,) = load_logs(RunFolder.open(scratch / "seed")).values()
        return score["perplexity"], log.round, log.head.tokens


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--trainers", type=int, nargs="+", default=[4, 1, 16, 64], help="the first is the baseline")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments, baseline = parser.parse_args(), None
    print_header("Trainers", "Outer steps", "Tokens trained", "Perplexity", "Mean", "Ratio")
    for trainers in arguments.trainers:
        scores, rounds, tokens = zip(*(trial(arguments, trainers, seed) for seed in arguments.seeds), strict=True)
        mean, each = fmean(scores), ", ".join(f"{score:.2f}" for score in scores)
        baseline = baseline or mean
        print_row(trainers, rounds[0], f"{tokens[0]:,}", each, f"{mean:.2f}", f"{mean / baseline:.3f}")


if __name__ == "__main__":
    main()
