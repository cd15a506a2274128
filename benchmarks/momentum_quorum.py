"""When does outer momentum help, given how many of a module's paths are present in a round?

A 1x4 model shares its first level among four paths. Each round, only the paths furthest behind train, as when a few
peers rotate. Every arm runs with momentum in the shared level and without it.
"""

import tempfile
from pathlib import Path

import torch

from benchmarks.common import parser_for, print_header, print_row, text_for
from dipaco.data.sources import Sources
from dipaco.peer.founding import found_run
from dipaco.peer.lock_step import LockStep
from dipaco.peer.using import held_out, open_model
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key
from dipaco.run.presets import load_config
from dipaco.run.progress import silent
from dipaco.run.signed import sign

CPU = torch.device("cpu")
ALWAYS, ONLY_WITH_ALL = 0.0, 0.99


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--config", default="demo")
    arguments = parser.parse_args()
    config, key = load_config(arguments.config, ["model.experts=[1,4]", *arguments.set]), Key.generate()
    print_header("Paths present, of 4", "Perplexity with momentum", "Without", "Ratio")
    with tempfile.TemporaryDirectory() as scratch:
        sources = Sources(text_for(arguments, Path(scratch)), config.data)
        start = found_run(Path(scratch) / "seed", config, sources, key, CPU, silent).folder
        for present in (1, 2, 3):
            on, off = (perplexity(start, key, present, quorum) for quorum in (ALWAYS, ONLY_WITH_ALL))
            print_row(present, f"{on:.2f}", f"{off:.2f}", f"{on / off:.3f}")


def perplexity(start, key, present, quorum):
    outer = start.config.outer.model_copy(update={"momentum_quorum": quorum})
    manifest = start.manifest.model_copy(update={"config": start.config.model_copy(update={"outer": outer})})
    folder = RunFolder(start.path.with_name(f"{present}-{quorum}"), sign(key, manifest))
    for blob in start.files:
        folder.store.copy_from(start.store, blob)
    trainer = LockStep(folder, key, CPU, silent)
    while lanes := trainer.unfinished():
        trainer.run_round(sorted(lanes, key=trainer.tokens_merged)[:present])
    return open_model(folder, CPU).score(held_out(folder, "validation"), silent).perplexity


if __name__ == "__main__":
    main()
