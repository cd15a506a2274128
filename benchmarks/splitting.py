"""When should the experts split? One run trains as a single path, and copies of it `grow` at different times."""

import shutil
import tempfile
from pathlib import Path

from benchmarks.alone import CPU, KEY, REROUTE, found, revised
from benchmarks.common import parser_for, print_header, print_row, text_for
from dipaco.run.events import silent
from dipaco.run.folder import RunFolder
from dipaco.run.policy import Revision
from dipaco.run.presets import load_config
from dipaco.storage.logs import load_logs
from dipaco.training.lock_step import LockStep
from dipaco.workflows.load_model import held_out, open_model
from dipaco.workflows.revise import splitting_now


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--shares", nargs="+", type=float, default=[0.5, 0.65, 0.8], help="of the run, before a split")
    arguments = parser.parse_args()
    config = load_config("demo", ["training.tokens_per_path=600000", "growth.at=[0.999]", *arguments.set])
    with tempfile.TemporaryDirectory() as name:
        shared = RunFolder.open(found(Path(name) / "shared", config, text_for(arguments, Path(name))))
        trainer = LockStep(shared, KEY, CPU, silent)
        print_header("Split at", "Perplexity", f"Re-routed every {REROUTE} tokens")
        for share in sorted(arguments.shares):
            whole = shared.config.training.tokens_per_path
            while (lanes := trainer.unfinished()) and (done := trainer.tokens_merged(lanes[0])) < share * whole:
                trainer.run_round(lanes)
            copy = shutil.copytree(shared.path, Path(name) / str(share))
            print_row(f"{done / whole:.0%}" if lanes else "Never", *(f"{each:.2f}" for each in finish_split(copy)))


def finish_split(path):
    folder = RunFolder.open(path)
    config = folder.manifest.config
    revision = Revision(number=1, config=splitting_now(config, config, load_logs(folder), config.model.path_count))
    LockStep(revised(folder, revision), KEY, CPU, silent).run()
    model, texts = open_model(RunFolder.open(path), CPU), held_out(folder, "validation")
    return [model.score(texts, reroute=every).perplexity for every in (None, REROUTE)]


if __name__ == "__main__":
    main()
