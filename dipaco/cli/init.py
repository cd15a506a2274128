"""`init`: makes a run from text and describes it."""

from argparse import Namespace
from pathlib import Path

from dipaco.cli.data_report import (
    describe_chats,
    describe_exposure,
    describe_shards,
    describe_sizing,
    describe_tally,
    show_notes,
)
from dipaco.cli.terminal import command_line, showing_progress, stderr
from dipaco.data.preparation import Preparation
from dipaco.data.sources import Sources
from dipaco.peer.resources import TrafficEstimate
from dipaco.run.auto_shape import describe_plan
from dipaco.run.base_model import BaseFiles
from dipaco.run.config import Config
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key, organiser_key_path
from dipaco.run.model_config import ROUTING_TOKENS
from dipaco.run.presets import load_config


def init_command(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.set)
    sources, key = Sources(arguments.data, config.data), Key.load_or_create(organiser_key_path())
    folder = make_run(arguments.dir, config, sources, key, arguments.device, prepare=not arguments.no_prepare)
    print(describe_exposure(folder.manifest.config))
    print(traffic := TrafficEstimate.of(folder.manifest))
    if traffic.warning:
        stderr.print(f"warning: {traffic.warning}")
    if arguments.no_prepare:
        plan = Preparation(folder).plan()
        most = plan.most_shards(folder.config)
        print(f"The sources have about {plan.estimated_tokens:,} tokens, for at most {most:,} shards.")
        print("Next, to write the shards here, or with --num-shards N --shard-id I in each of N jobs:")
        print(command_line("prepare", arguments.dir))
        return
    print(f"It is signed with your key, {organiser_key_path()}.")
    if not config.data.allow_local:
        print(f"To train it on this machine alone: {command_line('train', arguments.dir)}")
    print("Next, to open it to volunteers:")
    print(command_line("bootstrap", arguments.dir))


def make_run(path: Path, config: Config, sources: Sources, key: Key, device: str, prepare: bool = True) -> RunFolder:
    """Create a run with a progress display, and print what was made."""
    from dipaco.model.device import choose_device
    from dipaco.workflows.init import create_run

    with showing_progress() as progress:
        created = create_run(path, config, sources, key, choose_device(device), progress, prepare)
    folder, survey, model = created.folder, created.survey, created.folder.manifest.config.model
    show_notes([*sources.notes, *describe_chats(folder.manifest), *describe_sizing(config, folder.manifest.config)])
    paths = "1 path" if model.path_count == 1 else f"{model.path_count} paths"
    paths = f"up to {paths}" if folder.phase.tree else paths
    made = f"Made run {folder.id[:12]}" if prepare else "Made the tokenizer, seed model and router of a run"
    print(f"{made}: {paths} of {model.path_parameters:,} parameters.")
    if plan := describe_plan(folder.manifest.config):
        print(plan)
    if folder.manifest.config.router.features != config.router.features:
        print(f"The text is of one kind, so a document's first {ROUTING_TOKENS} tokens choose its path.")
    for tokens, count in folder.phase.splits_ahead:
        share = tokens / folder.config.training.tokens_per_path
        print(f"It starts with {folder.phase.paths:,} of them, and has {count:,} from {share:.0%} of its tokens on.")
    if survey.capped:
        cap = "data.max_documents" if survey.tally.kept == config.data.max_documents else "data.max_tokens"
        print(f"Reading stopped at {cap}, in file {len(survey.extents):,} of {len(sources.parts):,}.")
    elif len(survey.extents) < len(sources.parts):
        print(f"The sample is from {len(survey.extents):,} of the {len(sources.parts):,} files (data.scan_mb).")
    if base := folder.manifest.base:
        print(_describe_base(base))
    print(describe_tally(created.tally))
    if prepare:
        print(describe_shards(folder, created.tally))
    return folder


def _describe_base(base: BaseFiles) -> str:
    if not base.hub:
        return (
            "The base model is from a folder, so the run keeps a copy, and its nodes give that to every volunteer. "
            "For a model that is gated or on the hub, make the run with its name there instead."
        )
    start = f"Volunteers fetch the base model, {base.hub.repository} at commit {base.hub.commit[:12]},"
    if base.gated:
        return (
            f"{start} only from the hub, each with their own access: it is gated or private, or the hub couldn't be "
            "asked. No node passes it on."
        )
    return f"{start} from the hub, or else from each other."
