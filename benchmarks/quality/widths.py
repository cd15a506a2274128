"""Whether the default rates carry from one width to another: each width trains at half, all and twice its default."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.alone import KEY, ONE_PATH, found, perplexity_of, scratch_variant
from dipaco.model.device import choose_device
from dipaco.run.events import silent
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config, overridden
from dipaco.training.lock_step import LockStep

FACTORS = (0.5, 1, 2)
MOST_ABOVE_THE_BEST = 1.02


def at_width(name, width, tokens):
    """The preset's model, with heads of the same width and an MLP of the same proportion."""
    model = load_config(name).model
    sizes = {"width": width, "heads": max(1, model.heads * width // model.width)}
    sizes["mlp_width"] = model.mlp_width * width // model.width
    settings = [f"model.{key}={size}" for key, size in sizes.items()]
    return load_config(name, [*ONE_PATH, *settings, f"training.tokens_per_path={tokens}"])


def perplexity_at(start, factor, device):
    config = RunFolder.open(start).config
    config = overridden(config, [f"training.learning_rate={factor * config.training.learning_rate}"])
    with scratch_variant(start, "variant", config) as variant:
        LockStep(variant, KEY, device, silent).run()
        return perplexity_of(variant)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--config", default="demo")
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128, 256])
    parser.add_argument("--tokens", type=int, default=307_200)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    print(f"| Width | Default rate | {' | '.join(f'{each} times' for each in FACTORS)} |\n|--:|--:|--:|--:|--:|")
    carried = []
    for width in arguments.widths:
        config, device = at_width(arguments.config, width, arguments.tokens), choose_device(arguments.device)
        with tempfile.TemporaryDirectory() as scratch:
            start = found(Path(scratch) / "start", config, arguments.data)
            scores = {factor: perplexity_at(start, factor, device) for factor in FACTORS}
        row = " | ".join(f"{each:.1f}" for each in scores.values())
        print(f"| {width} | {config.training.learning_rate:.2g} | {row} |", flush=True)
        carried.append(scores[1] <= MOST_ABOVE_THE_BEST * min(scores.values()))
    raise SystemExit(not all(carried))


if __name__ == "__main__":
    main()
