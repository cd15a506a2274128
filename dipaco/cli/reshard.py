"""`grow` and `reshard`: split a run's experts, or divide its documents among the paths anew."""

import math
import re
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from dipaco.cli.amend import BUSY, amend_with, print_revision, swarm_addresses
from dipaco.cli.data_report import describe_shards, describe_tally
from dipaco.cli.prepare import open_prepared
from dipaco.cli.screens.words import plural
from dipaco.cli.terminal import command_line, run_until_stopped, showing_progress
from dipaco.peer.credentials import Credentials
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError, plain
from dipaco.run.events import Progress
from dipaco.run.files import UNFINISHED, locked
from dipaco.run.folder import RunFolder
from dipaco.run.policy import Sharding, require_organiser_key
from dipaco.run.presets import overridden, setting_names
from dipaco.storage.locks import at_one_moment, using_blobs
from dipaco.storage.logs import load_logs
from dipaco.storage.switching import Logs
from dipaco.workflows.pull import pull
from dipaco.workflows.revise import (
    RunSnapshot,
    require_amendable,
    revise,
    splitting_now,
    with_more_experts,
    with_settings,
)

if TYPE_CHECKING:
    from dipaco.workflows.reshard import Resharded


def grow_command(arguments: Namespace) -> None:
    experts = None if arguments.experts is None else _experts(arguments.experts)
    folder = open_prepared(arguments.dir, "grow")
    require_organiser_key(folder.policy, "grow")
    if experts is None or experts in folder.manifest.config.shapes or folder.phase.tree:
        if arguments.data or arguments.no_prepare:
            raise DipacoError("The run has the shards for its splits already. Leave out --data and --no-prepare.")
        require_amendable(arguments.set)
        return _split_as_prepared(folder, experts, arguments)
    require_amendable(arguments.set, with_new_shards=True)
    # Paths that don't exist yet can't label documents.
    afresh = ["router.kind=kmeans"] * (folder.manifest.config.router.kind == "discriminative")
    _with_new_shards(folder, experts, [*afresh, *arguments.set], arguments)


def reshard_command(arguments: Namespace) -> None:
    require_amendable(arguments.set, with_new_shards=True)
    folder = open_prepared(arguments.dir, "reshard")
    require_organiser_key(folder.policy, "reshard")
    _with_new_shards(folder, None, ["router.kind=discriminative", *arguments.set], arguments)


def _split_as_prepared(folder: RunFolder, experts: tuple[int, ...] | None, arguments: Namespace) -> None:
    """Bring forward a scheduled split, whose shards exist already."""

    async def change(snapshot: RunSnapshot) -> None:
        phase = snapshot.phase
        ahead = phase.manifest.config.shapes[phase.sizes.index(phase.paths) + 1 :]
        if not ahead or (experts and experts not in ahead):
            now = phase.config.model.experts
            if phase.tree:
                more = f"Give --experts one of: {', '.join(map(_shown, ahead))}." if ahead else "It can't have more."
                has = f"{plural(phase.paths, 'path')} for the {phase.sizes[-1]} kinds of text that `init` found"
                raise DipacoError(f"The run has {has}. {more}")
            raise DipacoError(
                f"The run has {_shown(now)} experts, and no split scheduled"
                + (f" into {_shown(experts)}" if experts else "")
                + f". Give --experts a multiple of them, such as {_shown(tuple(2 * each for each in now))}."
            )
        with locked(folder.path, BUSY):
            config = with_settings(folder, snapshot, arguments.set)
            _sign_split(folder, snapshot, config, experts or ahead[0], None)

    amend_with(folder, arguments, change)


def _with_new_shards(
    folder: RunFolder, experts: tuple[int, ...] | None, settings: list[str], arguments: Namespace
) -> None:
    """Make new shards and sign them. The swarm trains on meanwhile, so its logs are read again for the amendment."""
    _wanted(folder, experts, settings)  # a refusal shouldn't wait for the pull, or for torch
    # `train` would clear away the new files, which no manifest names yet
    with locked(folder.path, BUSY), using_blobs(folder.path):
        with showing_progress() as progress, _latest_model(folder, arguments, progress) as (trained, logs):
            from dipaco.model.device import choose_device
            from dipaco.workflows.reshard import discard_draft, draft_new_shards, make_new_shards

            folder.amend_in_memory(trained.policy.amendments)
            key, revision = require_organiser_key(folder.policy, arguments.command), len(folder.policy.revisions)
            config = _wanted(folder, experts, settings)
            job = (folder, config, key, arguments.data, choose_device(arguments.device), progress, (trained, logs))
            if arguments.no_prepare:
                draft = draft_new_shards(*job)
                print(f"The new router is fitted. Write its shards with `{command_line('prepare', draft)}`, in any")
                print("number of jobs. Then run this command again without --no-prepare.")
                return
            new = make_new_shards(*job)
        print(describe_tally(new.tally), _describe(new), sep="\n")

        async def change(snapshot: RunSnapshot) -> None:
            if len(folder.policy.revisions) != revision:
                raise DipacoError("The run was amended meanwhile. Run this again; the new shards are kept.")
            added = folder.policy.manifests[-1].added
            sharding = Sharding(router=new.router, index=new.index, shards=new.shards, added=added)
            _sign_split(folder, snapshot, new.config, experts, sharding)
            discard_draft(folder)
            print(describe_shards(folder.moved_on(), new.tally))

        amend_with(folder, arguments, change)
    print(f"Peers move over once they can fetch the new files: from a `bootstrap` that serves {folder.path}", end="")
    print(", or from a mirror after `publish`." if folder.policy.mirrors else ".")


@contextmanager
def _latest_model(folder: RunFolder, arguments: Namespace, progress: Progress) -> Iterator[tuple[RunFolder, Logs]]:
    """Yield the newest model. The swarm's is pulled into a scratch folder, so that a refusal leaves DIR as it was."""
    if arguments.offline:
        yield at_one_moment(folder.path, lambda now: (now, load_logs(now)))
        return
    peers = swarm_addresses(folder, arguments)
    with tempfile.TemporaryDirectory(UNFINISHED, dir=folder.path) as scratch:
        (pulled := RunFolder(Path(scratch), folder.signed)).save_manifest()
        states = (blob for log in at_one_moment(folder.path, load_logs).values() for blob in log.head_blobs())
        for blob in filter(folder.store.has, (*folder.manifest.common_files(), *states)):
            pulled.store.link_to(folder.store, blob)  # saves fetching them
        pulled = run_until_stopped(pull(pulled.path, peers, False, progress, Credentials.of_organiser(folder)))
        yield pulled, load_logs(pulled)


def _wanted(folder: RunFolder, experts: tuple[int, ...] | None, settings: list[str]) -> Config:
    """Return the config that the command asks for."""
    config = folder.policy.manifests[-1].config
    if "growth.at" in setting_names(settings):
        raise DipacoError("growth.at can't be set together with new shards. Give it to `dipaco-peer amend`.")
    wanted = overridden(with_more_experts(config, experts) if experts else config, settings)
    if wanted.tree and (wanted.router.kind != "discriminative" or wanted.router.balance):
        raise DipacoError(
            "This run's splits and its paths' shares of the work rest on the clusters that `init` found, so `reshard` "
            "can only refine those. Leave out router.kind and router.balance."
        )
    return wanted


def _sign_split(
    folder: RunFolder, snapshot: RunSnapshot, config: Config, experts: tuple[int, ...] | None, sharding: Sharding | None
) -> None:
    paths = math.prod(experts) if experts else snapshot.phase.paths
    config = splitting_now(config, folder.policy.manifests[-1].config, snapshot.logs, paths)
    print_revision(snapshot, None, *revise(folder, snapshot, config, sharding=sharding))
    if experts:
        end = (
            f"together they have {config.whole_tokens:,}"
            if config.tree
            else f"each has {config.whole_tokens // paths:,}"
        )
        print(f"The run has {paths:,} paths from now on, and ends when {end} tokens.")


def _describe(new: "Resharded") -> str:
    facts = new.comparison
    text = f"{facts.moved:.0%} of the documents change their path."
    if found := facts.perplexities:
        text += (
            f" Validation perplexity is {found.old_router:.2f} with the old router, {found.new_router:.2f} with the "
            f"new, and {found.best_path:.2f} with each document's best path."
        )
    return text


def _experts(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\[?\d{1,4}([,x] ?\d{1,4})*\]?", text.strip()):
        raise DipacoError(f"--experts can't be {plain(text)!r}. Give the experts in each level, as in 4,4.")
    return tuple(map(int, re.findall(r"\d+", text)))


def _shown(experts: tuple[int, ...]) -> str:
    return ",".join(map(str, experts))
