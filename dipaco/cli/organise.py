"""`init` and `train`."""

from argparse import Namespace
from pathlib import Path

from dipaco.averaging.probe import SAMPLES
from dipaco.cli.terminal import command_line, showing_progress, stderr
from dipaco.data.sources import Sources
from dipaco.run.charter import require_organiser_key
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.files import locked
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key, organiser_key_path
from dipaco.run.manifest import token_file_bytes
from dipaco.run.presets import load_config

MANY_EPOCHS = 4


def init_command(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.set)
    sources = Sources(arguments.data, config.data.text_field)
    make_run(arguments.dir, config, sources, Key.load_or_create(organiser_key_path()), arguments.device)
    print(f"It is signed with your key, {organiser_key_path()}.")
    print(f"To train it on this machine alone: {command_line('train', arguments.dir)}")
    print("Next, to open it to volunteers:")
    print(command_line("bootstrap", arguments.dir))


def make_run(path: Path, config: Config, sources: Sources, key: Key, device: str) -> RunFolder:
    from dipaco.model.device import choose_device
    from dipaco.peer.founding import found_run

    with showing_progress() as progress:
        founded = found_run(path, config, sources, key, choose_device(device), progress)
    folder, shards = founded.folder, founded.folder.manifest.shards
    trained = sum(shard.documents for shard in shards)
    sizes = sorted(shard.tokens for shard in shards)
    if sources.skipped_files:
        count, first = len(sources.skipped_files), sources.skipped_files[0]
        stderr.print(f"warning: {count:,} files, such as {first}, are not JSON Lines or text and were not read.")
    if (epochs := config.training.tokens_per_path / sizes[0]) > MANY_EPOCHS:
        stderr.print(
            f"warning: a path will see its data {epochs:,.0f} times, so it may learn it by heart. "
            "Add data, or lower training.tokens_per_path."
        )
    unprobed = sum(shard.probe.size < token_file_bytes(config, SAMPLES[0]) for shard in shards)
    if unprobed and config.swarm.screening:
        stderr.print(
            f"warning: {unprobed:,} of the paths have too little held-out text for the loss probe, so changes from "
            "them are only clipped. Add data, or raise data.held_out_documents."
        )
    empty = f" {sources.empty_records:,} records had no text." if sources.empty_records else ""
    paths = "1 path" if len(shards) == 1 else f"{len(shards)} paths"
    print(f"Made run {folder.id[:12]}: {paths} of {config.model.path_parameters:,} parameters.")
    print(f"Of {founded.documents_read:,} documents, {founded.documents_read - trained:,} are held out.{empty}")
    print(f"Shards have {sizes[0]:,} to {sizes[-1]:,} tokens. Each path trains on {config.training.tokens_per_path:,}.")
    return folder


def train_command(arguments: Namespace) -> None:
    folder = RunFolder.open(arguments.dir)
    if absent := sum(not folder.store.has(blob) for blob in folder.index.files()):
        raise DipacoError(f"{folder.path} lacks the shards ({absent:,} files). Pull it again with --with-data.")
    key = require_organiser_key(folder.charter, "train")
    from dipaco.model.device import choose_device
    from dipaco.peer.lock_step import LockStep

    with locked(folder.path, "Wait for it, or train a copy."), showing_progress() as progress:
        LockStep(folder, key, choose_device(arguments.device), progress).run()
    print("The run is complete. Next, to measure it:")
    print(command_line("eval", arguments.dir))
