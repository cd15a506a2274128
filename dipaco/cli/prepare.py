"""`prepare`: writes a run's shards. The first command that needs them all then signs their index."""

import os
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from dipaco.cli.data_report import describe_shards, describe_tally, show_notes
from dipaco.cli.terminal import command_line, showing_progress, stderr
from dipaco.data.plan import Plan, SourcesGone
from dipaco.data.preparation import Preparation
from dipaco.data.sources import Sources
from dipaco.data.survey import DocumentCounts
from dipaco.run.config import DataConfig
from dipaco.run.errors import DipacoError, plain
from dipaco.run.folder import RunFolder
from dipaco.run.manifest import MAX_SHARD_FILES
from dipaco.run.policy import require_organiser_key
from dipaco.run.presets import load_config, setting_names
from dipaco.workflows.sign_index import as_ranges, finished_shards, sign_index

SKIP_BAD_RECORDS = "data.skip_bad_records"
SHARD_VARIABLES = ("SLURM_ARRAY_TASK_ID", "SLURM_PROCID")


def prepare_command(arguments: Namespace) -> None:
    folder = RunFolder.open(arguments.dir)
    preparation = Preparation(folder)
    shards, ours = _choose_shards(arguments, preparation.shard_count())
    if folder.manifest.prepared:
        if arguments.num_shards not in (None, preparation.shard_count()):
            raise DipacoError(
                f"{folder.path} is already prepared and signed, and not in {shards:,} shards. To prepare a run in "
                "several jobs, make it with `init --no-prepare`."
            )
        print(f"{folder.path} is already prepared and signed. There is nothing to do.")
        return
    plan, reading = preparation.plan(), _reading(folder, arguments.set)
    if shards > (most := plan.most_shards(folder.config)):
        raise DipacoError(
            f"{shards:,} shards would make too many token files; the limit is {MAX_SHARD_FILES:,}. "
            f"Give --num-shards {most} or fewer."
        )
    if shards == preparation.shard_count() and all(preparation.finished(shard, shards) for shard in ours):
        with suppress(SourcesGone):  # they are no longer needed, but a change to them is worth a refusal
            plan.open_sources(reading, arguments.data, range(0), shards)
        print(f"{'The shards are' if len(ours) > 1 else f'Shard {ours[0]} of {shards} is'} already finished.")
    else:
        sources = plan.open_sources(reading, arguments.data, ours, shards)
        preparation.agree_on(shards)
        for shard in ours:
            if len(ours) == 1 or preparation.look_at(shard, shards)[0] == "missing":
                _make(folder, plan, sources, shard, shards, arguments.device)
        show_notes(sources.notes)
    if left := preparation.without_a_record(shards):
        print(f"Shards still to finish: {as_ranges(left)}. To follow them: {command_line('status', folder.path)}")
    else:
        print("All shards are there. Next, with the organiser's key, `train`, `publish` or:")
        print(command_line("bootstrap", folder.path))


def open_prepared(path: Path, command: str) -> RunFolder:
    """Open a run's folder, and sign its index first if that is still to do."""
    folder = RunFolder.open(path)
    if folder.manifest.prepared:
        return folder
    records = finished_shards(folder)
    folder = sign_index(folder, records, require_organiser_key(folder.policy, command))
    tally = sum((record.tally for record in records), DocumentCounts())
    stderr.print(f"Signed the index of run {folder.id[:12]}. {describe_tally(tally)}")
    stderr.print(describe_shards(folder, tally))
    return folder


def _reading(folder: RunFolder, settings: list[str]) -> DataConfig:
    """Return the data settings with --set applied, which may only turn on the skipping of bad records.

    A bad record stops a job, so skipping it can't change a shard that has finished. Any other setting could.
    """
    for setting in setting_names(settings):
        if setting != SKIP_BAD_RECORDS:
            raise DipacoError(
                f"`prepare` can set only {SKIP_BAD_RECORDS}, not {plain(setting)!r}: all shards must agree. "
                "Give it to `init`, for a new run."
            )
    if not settings:
        return folder.config.data
    return folder.config.data.model_copy(
        update={"skip_bad_records": load_config("tiny", settings).data.skip_bad_records}
    )


def _make(folder: RunFolder, plan: Plan, sources: Sources, shard: int, shards: int, device: str) -> None:
    from dipaco.model.device import choose_device  # a refusal, or a finished shard, shouldn't wait for torch
    from dipaco.workflows.prepare import Preparer

    preparation = Preparation(folder)
    with preparation.claimed(shard):
        if not (record := preparation.finished(shard, shards)):
            with showing_progress() as progress:
                record = Preparer(folder, plan, choose_device(device), progress).prepare(sources.parts, shard, shards)
        preparation.clear_workplace(shard)
    print(f"Finished shard {shard} of {shards}. {describe_tally(record.tally)}")


def _choose_shards(arguments: Namespace, agreed: int | None) -> tuple[int, range]:
    """Return how many shards there are, and those that this job makes, from the flags or from Slurm."""
    shards, shard, origin = arguments.num_shards or agreed or 1, arguments.shard_id, "--shard-id"
    variable = next((name for name in SHARD_VARIABLES if os.environ.get(name)), None)
    # Every Slurm job has a SLURM_PROCID, also one that is meant to do all that is left.
    if shard is None and variable and (arguments.num_shards or variable == SHARD_VARIABLES[0] or _is_one_of_several()):
        if not (text := os.environ[variable]).isdecimal():
            raise DipacoError(f"{variable} is {plain(text, 40)!r}, which is no shard's number. Give --shard-id.")
        shard, origin = int(text), variable
    if shard is None:
        if arguments.num_shards and shards > 1:
            raise DipacoError(f"Give --shard-id, from 0 to {shards - 1}, or set {' or '.join(SHARD_VARIABLES)}.")
        return shards, range(shards)
    if not arguments.num_shards and not agreed:
        raise DipacoError(f"{origin} is {shard}, but of how many? Give --num-shards.")
    if shard >= shards:
        raise DipacoError(f"{origin} is {shard}, but {shards:,} shards are numbered from 0 to {shards - 1}.")
    return shards, range(shard, shard + 1)


def _is_one_of_several() -> bool:
    return os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
