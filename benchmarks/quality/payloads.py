"""What do fewer bytes cost in perplexity? Each payload format under `train`, against float32. The same command resumes.

Sparse formats are tuned on the first seed's validation split. Every figure in the first table is from the test split.
"""

import argparse
import json
import math
import shutil
import statistics
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

from benchmarks.alone import a_worker_on_each_core
from benchmarks.quality.sparse import CHUNK, SparseCodec, sparse_anchor
from benchmarks.quality.trial import Laboratory, Trial
from dipaco.averaging.codec import FLOAT32
from dipaco.run.files import write_atomically
from dipaco.run.schema import hash_of
from dipaco.storage import states
from dipaco.training import trainer


@dataclass(frozen=True)
class Arm:
    payload: str = "float32"
    sparse: SparseCodec | None = None
    rate: float | None = None  # an outer step without momentum, in place of the preset's
    decay: float = 1.0  # of the error feedback
    thinned: bool = False  # the merged update is cut to a contribution's size too

    @property
    def name(self):
        if not self.sparse:
            return self.payload
        words = [f"top{self.sparse.kept}", "2bit" if self.sparse.two_bits else "float32", f"decay{self.decay}"]
        return "-".join(words + [f"rate{self.rate}"] * bool(self.rate) + ["thinned"] * self.thinned)

    @property
    def settings(self):
        """Sparse changes grow while the error feedback fills, and screening would clip them for that."""
        outer = [f"outer.learning_rate={self.rate}", "outer.momentum=0"] if self.rate else []
        return (f"outer.payload={self.payload}", *outer, *["swarm.screening=false"] * bool(self.sparse))


def sparse_loco(kept, *tunings):
    return [Arm(sparse=SparseCodec(kept), rate=rate, decay=decay) for rate, decay in tunings]


BASELINE, FOUR_BITS, TWO_BITS, TARGET = "float32", "4 bits", "2 bits", f"SparseLoCo, 104 of {CHUNK:,}"
FORMATS = {  # each with its candidates
    BASELINE: [Arm()],
    FOUR_BITS: [Arm("4bit")],
    TWO_BITS: [Arm("2bit")],
    TARGET: sparse_loco(104, (1.0, 0.95), (1.0, 0.8), (1.5, 0.8), (1.5, 0.6), (2.25, 0.6), (2.25, 0.3)),
    f"SparseLoCo, 512 of {CHUNK:,}": sparse_loco(512, (1.0, 0.8), (1.5, 0.6)),
    f"SparseLoCo, 1,024 of {CHUNK:,}": sparse_loco(1024, (1.0, 0.8), (1.5, 0.6)),
    f"Plain top-k, 104 of {CHUNK:,}": [Arm(sparse=SparseCodec(104, two_bits=False))],
}
ON_EVERY_SEED = (BASELINE, FOUR_BITS, TWO_BITS, TARGET)
CHOICES = {"2bit": [TWO_BITS], "4bit": [FOUR_BITS], "sparse": [name for name in FORMATS if FORMATS[name][0].sparse]}


@dataclass(frozen=True)
class Study:
    laboratory: Laboratory
    settings: tuple[str, ...]
    titles: tuple[str, ...]  # of its formats

    @property
    def formats(self):
        return {title: arms for title, arms in FORMATS.items() if title in self.titles}

    def trial(self, arm, seed):
        return Trial(f"{arm.name}-seed{seed}", (*self.settings, f"seed={seed}"), arm.settings)

    def result(self, arm, seed):
        result = self.laboratory.result(self.trial(arm, seed))
        return result if result and "bytes" in result else None

    def perplexity(self, arm, seed, split):
        return self.result(arm, seed).get(split, {}).get("perplexity", math.inf)

    def run(self, arm, seed):
        trial, out = self.trial(arm, seed), self.laboratory.out
        shutil.rmtree(out / "runs" / trial.name, ignore_errors=True)  # so that all of its bytes are counted
        with ExitStack() as stack:
            meter = Meter(arm, stack)
            self.laboratory.run(trial)
        result = self.laboratory.result(trial) | {"bytes": meter.per_parameter()}
        write_atomically(out / "results" / f"{trial.name}.json", json.dumps(result).encode())

    def rows(self, seeds):
        """Title: the best candidate and its seeds, for each format whose tuning is over."""
        rows = {}
        for title, arms in self.formats.items():
            if all(self.result(arm, 0) for arm in arms):
                best = min(arms, key=lambda arm: self.perplexity(arm, 0, "validation"))
                rows[title] = best, range(seeds if title in ON_EVERY_SEED else 1)
                if title == TARGET:
                    rows[f"{title}, the merged update too"] = replace(best, thinned=True), range(1)
        return rows

    def left(self, seeds):
        runs = [(arm, 0) for arms in self.formats.values() for arm in arms]
        runs += [(arm, seed) for arm, its_seeds in self.rows(seeds).values() for seed in its_seeds]
        return [run for run in dict.fromkeys(runs) if not self.result(*run)]


class Meter:
    """Puts an arm's codec in place, and counts the bytes that it makes."""

    def __init__(self, arm, stack):
        self._arm, self._merge = arm, states.merge
        self._contributions, self._updates = [], []  # bytes and values of each
        stack.enter_context(patch.object(states, "merge", self._metered_merge))
        if arm.sparse:
            anchor = sparse_anchor(arm.sparse, arm.decay, self._contributions)
            stack.enter_context(patch.object(trainer, "Anchor", anchor))

    def per_parameter(self):
        counted = {"contribution": self._contributions, "update": self._updates}
        return {name: sum(size for size, _ in each) / sum(count for _, count in each) for name, each in counted.items()}

    def _metered_merge(self, rules, inputs, weights, read):
        update, codec = self._merge(rules, inputs, weights, read), self._arm.sparse
        if not codec:
            self._contributions += [(each.body.payload.size, rules.size) for each in inputs]
            self._updates.append((len(update), rules.size))
            return update
        payload = codec.encode(FLOAT32.decode(update, rules.size))
        if self._arm.thinned:
            self._updates.append((len(payload), rules.size))
            return FLOAT32.encode(codec.decode(payload, rules.size))
        # The inputs keep different places, so the exact merge travels as all of them, and each holder adds them up.
        self._updates.append((len(inputs) * len(payload), rules.size))
        return update


def run_all(study, seeds, workers):
    """Runs of one seed share a start, which only one may make."""
    laboratory, running = study.laboratory, {}
    with a_worker_on_each_core(workers) as pool:
        while (left := study.left(seeds)) or running:
            for arm, seed in left:
                may_start = laboratory.is_founded(study.trial(arm, seed)) or all(seed != each for _, each in running)
                if (arm, seed) not in running and may_start and len(running) < workers:
                    print(f"Running {study.trial(arm, seed).name}", file=sys.stderr, flush=True)
                    running[arm, seed] = pool.apply_async(study.run, [arm, seed])
            next(iter(running.values())).wait(0.5)
            for run in [run for run, job in running.items() if job.ready()]:
                running.pop(run).get()


def tables(study, seeds):
    lines = ["| Format | Bytes a parameter | Merged update | Seeds | The first's perplexity | Against float32 |"]
    lines.append("|---|--:|--:|--:|--:|--:|")
    for title, (arm, its_seeds) in study.rows(seeds).items():
        scores = [study.perplexity(arm, seed, "test") for seed in its_seeds]
        costs = [score / study.perplexity(Arm(), seed, "test") - 1 for seed, score in enumerate(scores)]
        spread = f" ({min(costs):+.2%} to {max(costs):+.2%})" if len(costs) > 1 and title != BASELINE else ""
        sizes = study.result(arm, 0)["bytes"]
        lines.append(
            f"| {title} | {sizes['contribution']:.3f} | {sizes['update']:.3f} | {len(scores)} "
            f"| {scores[0]:.2f} | {statistics.fmean(costs):+.2%}{spread} |"
        )
    if tuned := [(title, arm) for title, arms in study.formats.items() if len(arms) > 1 for arm in arms]:
        lines += ["", "| Tuning | Outer rate | Decay | Validation perplexity |", "|---|--:|--:|--:|"]
    for title, arm in tuned:
        lines.append(f"| {title} | {arm.rate} | {arm.decay} | {study.perplexity(arm, 0, 'validation'):.2f} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality.payloads", description=__doc__)
    add = parser.add_argument
    add("--data", nargs="+", required=True, help="any sources that `init` takes")
    add("--out", type=Path, default=Path("quality/payloads"), help="gets a folder for each preset, settings and data")
    add("--config", default="demo", help="a preset or a file")
    add("--set", action="append", default=[], help="change a setting of every arm")
    add("--formats", nargs="+", choices=CHOICES, default=["2bit", "4bit"], help="to compare with float32")
    add("--tokens", type=int, default=600_000, help="for each path")
    add("--seeds", type=int, default=3)
    add("--device", default="cpu")
    add("--workers", type=int, default=1, help="processes, each on a core of its own; they share the device")
    arguments = parser.parse_args()
    if min(arguments.seeds, arguments.workers) < 1:
        parser.error("--seeds and --workers must be at least 1")
    settings = (f"training.tokens_per_path={arguments.tokens}", "growth.at=[]", *arguments.set)
    question = hash_of(arguments.config, *settings, *(Path(each).name for each in arguments.data))
    out = arguments.out / question[:12]
    titles = (BASELINE, *(title for choice in arguments.formats for title in CHOICES[choice]))
    study = Study(Laboratory(out, arguments.config, tuple(arguments.data), arguments.device), settings, titles)
    run_all(study, arguments.seeds, arguments.workers)
    (out / "table.md").write_text(text := tables(study, arguments.seeds))
    print(text)


if __name__ == "__main__":
    main()
