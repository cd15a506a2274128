"""When does outer momentum help, given how many of a module's paths are present in a round?

A 1x4 model shares its first level among four paths. Each round, only the paths furthest behind train, as when a few
peers rotate. Every arm runs with momentum in the shared level and without it.
"""

import tempfile
from pathlib import Path

from benchmarks.alone import CPU, KEY, found, perplexity_of, variant_of
from benchmarks.common import parser_for, print_header, print_row, text_for
from dipaco.run.events import silent
from dipaco.run.presets import load_config
from dipaco.training.lock_step import LockStep

ALWAYS, ONLY_WITH_ALL = 0.0, 0.99


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--config", default="demo")
    arguments = parser.parse_args()
    config = load_config(arguments.config, ["model.experts=[1,4]", *arguments.set])
    print_header("Paths present, of 4", "Perplexity with momentum", "Without", "Ratio")
    with tempfile.TemporaryDirectory() as scratch:
        start = found(Path(scratch) / "seed", config, text_for(arguments, Path(scratch)))
        for present in (1, 2, 3):
            on, off = (perplexity(start, config, present, quorum) for quorum in (ALWAYS, ONLY_WITH_ALL))
            print_row(present, f"{on:.2f}", f"{off:.2f}", f"{on / off:.3f}")


def perplexity(start, config, present, quorum):
    outer = config.outer.model_copy(update={"momentum_quorum": quorum})
    folder = variant_of(start, f"{present}-{quorum}", config.model_copy(update={"outer": outer}))
    trainer = LockStep(folder, KEY, CPU, silent)
    while lanes := trainer.unfinished():
        trainer.run_round(sorted(lanes, key=trainer.tokens_merged)[:present])
    return perplexity_of(folder)


if __name__ == "__main__":
    main()
