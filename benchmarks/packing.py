"""Length buckets against concatenate-and-chunk: tokens a second, and perplexity after equal time.

One path is trained with `train`'s code. Steps of each packing are timed first, in turn, and each then gets the tokens
that fit in --seconds, so that its learning rate decays in full.
"""

import tempfile
import time
from pathlib import Path
from statistics import mean

from benchmarks.alone import CPU, KEY, a_worker_on_each_core, found, perplexity_of, variant_of
from benchmarks.common import parser_for, print_header, print_row, text_for
from dipaco.data.batches import Batches, DataPosition
from dipaco.model.device import compute_repeatably
from dipaco.model.inner import InnerLoop
from dipaco.run.events import silent
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config
from dipaco.training.lock_step import LockStep
from dipaco.workflows.load_model import open_seed_model

SETTINGS = ("model.experts=[1]", "model.context=512", "training.batch_size=4", "seed_model.steps=1")
ARMS = {
    "Chunks": ("chunks", []),
    "Buckets": ("buckets", []),
    "Buckets, no curriculum": ("buckets", ["curriculum.growth=1"]),
}
TIMED_STEPS = 60


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--seconds", type=float, default=180, help="of one core, for each run")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    arguments = parser.parse_args()

    def config_of(packing, *more):
        return load_config("demo", [*SETTINGS, f"data.packing={packing}", *arguments.set, *more])

    with tempfile.TemporaryDirectory() as name, a_worker_on_each_core() as pool:
        scratch, packings = Path(name), ("chunks", "buckets")
        data = text_for(arguments, scratch)
        paths = pool.starmap(found, [(scratch / each, config_of(each), data) for each in packings])
        speeds = pool.apply(steps_a_second, [paths, config_of("buckets", "curriculum.growth=1")])
        step_tokens = config_of("chunks").step_tokens
        budgets = {
            each: round(speed * arguments.seconds) * step_tokens for each, speed in zip(packings, speeds, strict=True)
        }
        jobs = {
            (arm, seed): pool.apply_async(
                train,
                [
                    scratch / packing,
                    f"{arm} {seed}",
                    config_of(packing, *more, f"seed={seed}", f"training.tokens_per_path={budgets[packing]}"),
                ],
            )
            for seed in arguments.seeds
            for arm, (packing, more) in ARMS.items()
        }
        print_header("Packing", "Tokens", "Seconds", "Tokens a second", "Ratio", "Perplexity", "Ratio", "By seed")
        first = None
        for arm, (packing, _) in ARMS.items():
            times, scores = zip(*(jobs[arm, seed].get() for seed in arguments.seeds), strict=True)
            speed = budgets[packing] / mean(times)
            first = first or (speed, mean(scores))
            row = [f"{budgets[packing]:,}", f"{mean(times):.0f}", f"{speed:,.0f}", f"{speed / first[0]:.3f}"]
            by_seed = ", ".join(f"{each:.1f}" for each in scores)
            print_row(arm, *row, f"{mean(scores):.1f}", f"{mean(scores) / first[1]:.3f}", by_seed)


def steps_a_second(paths, steady):
    """With no curriculum, a few steps have the whole run's mixture of lengths."""
    folders = [RunFolder.open(path) for path in paths]
    compute_repeatably(steady.model, CPU)
    steppers = [
        _timed_steps(folder, steady if folder.config.data.packing == "buckets" else folder.config) for folder in folders
    ]
    rounds = [[next(each) for each in steppers] for _ in range(1 + TIMED_STEPS)]
    return [TIMED_STEPS / sum(times) for times in zip(*rounds[1:], strict=True)]


def _timed_steps(folder, config):
    inner, place = InnerLoop(open_seed_model(folder, CPU), config), DataPosition()
    batches = Batches(folder.store, folder.index.paths[0], config, 0, "timing")
    while True:
        started = time.process_time()
        batch, place = batches.take(place, 0)
        inner.step(batch, config.training.learning_rate / 10)
        yield time.process_time() - started


def train(path, name, config):
    folder = variant_of(path, name, config)
    trainer, started = LockStep(folder, KEY, CPU, silent), time.process_time()
    trainer.run()
    return time.process_time() - started, perplexity_of(folder)


if __name__ == "__main__":
    main()
