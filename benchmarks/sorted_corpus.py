"""Does a corpus that is sorted by topic train as well as a mixed one?

A single path gets every topic, so the router is of no help. The last row shows what is at stake: it reads the sorted
corpus in one lane. Exits non-zero if the sorted corpus costs over 2% in perplexity.
"""

import gzip
import json
import sys
import tempfile
from pathlib import Path
from random import Random
from statistics import mean
from unittest.mock import patch

from benchmarks.alone import CPU, KEY, a_worker_on_each_core, found, perplexity_of, variant_of
from benchmarks.common import parser_for, print_header, print_row
from dipaco.data import bucket
from dipaco.run.events import silent
from dipaco.run.presets import load_config
from dipaco.training.lock_step import LockStep

SETTINGS = ("model.experts=[1]", "training.tokens_per_path=1024000", "data.held_out_documents=200", "data.sample_mb=8")
ARMS = {"Mixed": ("mixed", bucket.LANES), "Sorted": ("sorted", bucket.LANES), "Sorted, in one lane": ("sorted", 1)}
MOST_COST = 1.02


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--topic-field", default="source")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5, 6])
    arguments = parser.parse_args()
    if not arguments.data:
        parser.error("give --data: gzipped JSON Lines whose records have a text and a topic")

    def config_of(seed):
        return load_config("tiny", [*SETTINGS, *arguments.set, f"seed={seed}"])

    with tempfile.TemporaryDirectory() as name, a_worker_on_each_core() as pool:
        scratch = Path(name)
        files = write_in_both_orders(arguments.data, arguments.topic_field, scratch)
        pool.starmap(found, [(scratch / file.stem, config_of(0), [str(file)]) for file in files])
        print_header("Corpus", "Perplexity", "Ratio", "By seed")
        means = {}
        for arm, (order, lanes) in ARMS.items():
            jobs = [(scratch / order, f"{arm} {seed}", config_of(seed), lanes) for seed in arguments.seeds]
            means[arm] = mean(scores := pool.starmap(train, jobs))
            by_seed = ", ".join(f"{each:.2f}" for each in scores)
            print_row(arm, f"{means[arm]:.2f}", f"{means[arm] / means['Mixed']:.3f}", by_seed)
    if means["Sorted"] > MOST_COST * means["Mixed"]:
        sys.exit("The sorted corpus trains worse.")
    if means["Sorted, in one lane"] <= MOST_COST * means["Mixed"]:
        sys.exit("These topics are too alike to show anything.")


def write_in_both_orders(data, topic_field, scratch):
    lines = [line for name in data for line in gzip.decompress(Path(name).read_bytes()).splitlines()]
    Random(0).shuffle(lines)
    mixed, in_order = scratch / "mixed.jsonl", scratch / "sorted.jsonl"
    mixed.write_bytes(b"\n".join(lines))
    in_order.write_bytes(b"\n".join(sorted(lines, key=lambda line: json.loads(line)[topic_field])))
    return mixed, in_order


def train(path, name, config, lanes):
    folder = variant_of(path, name, config)
    with patch.object(bucket, "LANES", lanes):
        LockStep(folder, KEY, CPU, silent).run()
    return perplexity_of(folder)


if __name__ == "__main__":
    main()
