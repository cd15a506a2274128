"""Is a step on adapters as fast as plain peft's? Both take the same batches in turn, on one thread.

Exits non-zero if ours is slower. DIPACO_COMPILE and DIPACO_BASE_BITS apply to ours.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import torch

from benchmarks.alone import CPU, found
from benchmarks.common import print_header, print_row
from benchmarks.quality.plain_peft import PlainPeft
from dipaco.data.batches import DataPosition, open_batches
from dipaco.model.inner import InnerLoop
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config
from dipaco.workflows.load_model import open_seed_model

RATE = 1e-4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", nargs="+", required=True, help="training files")
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()
    settings = [f"model.init_from={arguments.model}", "model.context=512", "data.max_documents=300"]
    config = load_config("finetune", [*settings, "training.batch_size=1"])
    with tempfile.TemporaryDirectory() as name:
        folder = RunFolder.open(found(Path(name) / "run", config, arguments.data))
        torch.set_num_threads(1)
        ours = InnerLoop(open_seed_model(folder, CPU), folder.config)
        plain = PlainPeft(arguments.model, folder.config, RATE, arguments.steps + 1)
        seconds = timed({"ours": partial(ours.step, learning_rate=RATE), "plain": plain.step}, folder, arguments.steps)
    tokens = arguments.steps * folder.config.step_tokens
    print_header("Plain peft, in tokens a CPU second", "Ours", "Ratio", "Compiled")
    ratio = seconds["plain"] / seconds["ours"]
    print_row(*(f"{tokens / seconds[each]:.1f}" for each in ("plain", "ours")), f"{ratio:.2f}", ours.compiled)
    if ratio < 1:
        sys.exit("Ours is slower.")


def timed(loops, folder, steps):
    """Returns each loop's CPU seconds, after a first step that may compile."""
    batches, position, seconds = open_batches(folder, 0, "train"), DataPosition(), Counter()
    for step in range(steps + 1):
        batch, position = batches.take(position, step * folder.config.training.tokens_per_path // (steps + 1))
        for name, loop in loops.items():
            began = time.process_time()
            loop(batch)
            seconds[name] += (time.process_time() - began) * (step > 0)
    return seconds


if __name__ == "__main__":
    main()
