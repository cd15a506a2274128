"""Makes new shards for a run that is under way, for `reshard` and `grow --experts`.

They are made in a *draft*: an unprepared run of its own in DIR/resharding, which is never served. So the work resumes
as `prepare` does, and `prepare` can share it among jobs. The run itself gains files in its store, and nothing else.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from dipaco.data.additions import read_additions
from dipaco.data.preparation import Preparation
from dipaco.data.survey import DocumentCounts
from dipaco.routing.sharding import probe_files
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.events import Progress
from dipaco.run.files import locked, write_atomically
from dipaco.run.folder import BLOBS, MANIFEST, RunFolder, holds_run
from dipaco.run.keys import Key
from dipaco.run.manifest import Manifest, Shard, ShardIndex
from dipaco.run.schema import Hash, Schema, hash_of
from dipaco.run.signed import sign
from dipaco.run.store import Blob, Store
from dipaco.run.topology import topology_of
from dipaco.storage.logs import load_logs
from dipaco.storage.switching import Logs
from dipaco.workflows.fitting import FittedRouter, check_settings
from dipaco.workflows.load_model import open_model
from dipaco.workflows.prepare import Preparer
from dipaco.workflows.refit_router import Comparison, new_encoder, refit, reread
from dipaco.workflows.sign_index import finished_shards, sign_index

DRAFT = "resharding"
_NOTE = "note.json"
Trained = tuple[RunFolder, Logs]
"""The model to fit the router to, if it is not the one in the run's own folder."""


@dataclass(frozen=True)
class Resharded:
    config: Config  # the one that was asked for, with the router's settings as a manifest has them
    router: Blob
    index: Blob
    shards: tuple[Shard, ...]
    tally: DocumentCounts
    comparison: Comparison


class _Note(Schema):
    request: Hash  # a draft for any other is stale
    comparison: Comparison


def make_new_shards(
    folder: RunFolder,
    config: Config,
    key: Key,
    sources: Sequence[str] | None,
    device: torch.device,
    progress: Progress,
    trained: Trained | None = None,
) -> Resharded:
    """Fit a router, write its shards, and copy all their files to the run's store. `config` is the new final one."""
    with _locked_draft(folder):
        draft, note = _draft(folder, config, key, sources, device, progress, trained)
        if not draft.manifest.prepared:
            _prepare(draft, config, sources, device, progress)
            draft = sign_index(draft, finished_shards(draft), key)
        manifest, tally = draft.manifest, sum((record.tally for record in finished_shards(draft)), DocumentCounts())
        files = [manifest.router, manifest.index, *(shard.probe for shard in manifest.shards), *draft.index.files()]
        for done, blob in enumerate(files, 1):
            folder.store.copy_from(draft.store, blob)
            progress("Checking the new files", done, len(files))
    published = config.model_copy(update={"router": manifest.config.router})
    return Resharded(published, manifest.router, manifest.index, manifest.shards, tally, note.comparison)


def draft_new_shards(
    folder: RunFolder,
    config: Config,
    key: Key,
    sources: Sequence[str] | None,
    device: torch.device,
    progress: Progress,
    trained: Trained | None = None,
) -> Path:
    """Only fit the router, and return the draft's folder. Jobs may `prepare` it, and `make_new_shards` finishes."""
    with _locked_draft(folder):
        return _draft(folder, config, key, sources, device, progress, trained)[0].path


def discard_draft(folder: RunFolder) -> None:
    if (folder.path / DRAFT).exists():
        with _locked_draft(folder):
            _empty(folder.path / DRAFT)


@contextmanager
def _locked_draft(folder: RunFolder) -> Iterator[None]:
    (path := folder.path / DRAFT).mkdir(exist_ok=True)
    with locked(path, "It is making new shards. Wait for it."):
        try:
            yield
        finally:
            with suppress(OSError):  # it isn't empty if there is a draft
                path.rmdir()


def _draft(
    folder: RunFolder,
    config: Config,
    key: Key,
    sources: Sequence[str] | None,
    device: torch.device,
    progress: Progress,
    trained: Trained | None = None,
) -> tuple[RunFolder, _Note]:
    """Return the draft for this request, making it if there is none or it is stale."""
    path, plans = folder.path / DRAFT, Preparation(folder)
    additions = read_additions(folder.path, folder.policy.manifests[-1].added)
    folder, logs = trained or (folder, load_logs(folder))
    texts = [each.path.absolute() for each in additions]  # as the draft's plan has them
    request = hash_of(folder.id, folder.manifest.router.id, config.shapes, config.router.encode(), *texts)
    _check_request(folder, logs, config)
    with suppress(FileNotFoundError, Invalid):
        if holds_run(path) and (note := _Note.parse((path / _NOTE).read_bytes())).request == request:
            return RunFolder.open(path), note
    model = open_model(folder, device, logs=logs)
    encoder = new_encoder(folder, config, model)
    found = reread(folder, plans, additions, config, sources, model, progress)
    fitted, comparison = refit(folder, config, model, encoder, found.splits, progress)
    probes = list(probe_files(config, found.splits.probe, model.tokenizer, fitted.route))
    _empty(path)  # only now, so that a request which is refused costs no earlier draft
    draft = RunFolder(path, sign(key, _manifest(folder, Store(path / BLOBS), fitted, probes)))
    Preparation(draft).save_plan(found.plan.model_copy(update={"run": draft.id}))
    write_atomically(path / _NOTE, (note := _Note(request=request, comparison=comparison)).encode())
    draft.save_manifest()
    return draft, note


def _check_request(folder: RunFolder, logs: Logs, config: Config) -> None:
    old = folder.manifest.config
    if config.model.model_copy(update={"experts": old.model.experts}) != old.model:
        raise DipacoError("New shards can't change the model, but for model.experts. Make a new run for that.")
    if old.model.experts not in config.shapes:
        raise DipacoError(
            f"The run has {list(old.model.experts)} experts in the end, and new ones must be split from those. "
            "Give each level a multiple of them."
        )
    check_settings(config)
    if config.router.kind != "discriminative":
        return
    if (count := config.model.path_count) != len(folder.topology.paths):
        remedy = 'Set router.kind="kmeans" now, and `reshard` after the last split.'
        remedy = (
            f"Run `dipaco-peer grow --experts {count}`, and `reshard` once they are trained." if config.tree else remedy
        )
        raise DipacoError(
            f"A discriminative router learns from trained paths, and only {len(folder.topology.paths):,} of the "
            f"{count:,} exist. {remedy}"
        )
    if not any(log.round for log in logs.values()):
        raise DipacoError(
            "A discriminative router learns from trained paths, and the run has only the seed model. "
            "`train` it, or let its swarm train, first."
        )


def _manifest(folder: RunFolder, store: Store, fitted: FittedRouter, probes: Sequence[bytes]) -> Manifest:
    """Return the draft's manifest: the run's own, with the new router and no token files yet."""
    old = folder.manifest
    for blob in (*old.initial_weights(), old.tokenizer, old.validation, old.test):
        store.copy_from(folder.store, blob)
    sizes = zip(fitted.documents, fitted.tokens, map(store.put, probes), strict=True)
    changes = {
        "config": fitted.config,
        "topology": topology_of(old.topology.slots, fitted.config.shapes),
        "router": store.put(fitted.encode()),
        "index": store.put(ShardIndex(paths=tuple({} for _ in probes)).encode()),
        "shards": tuple(Shard(documents=documents, tokens=tokens, probe=probe) for documents, tokens, probe in sizes),
        "prepared": False,
    }
    return old.model_copy(update=changes)


def _prepare(
    draft: RunFolder, config: Config, sources: Sequence[str] | None, device: torch.device, progress: Progress
) -> None:
    """Write every shard that no other job has finished or is making."""
    preparation = Preparation(draft)
    plan, shards = preparation.plan(), preparation.shard_count() or 1
    if missing := [shard for shard in range(shards) if preparation.look_at(shard, shards)[0] == "missing"]:
        parts = plan.open_sources(config.data, sources, range(shards), shards).parts
        preparation.agree_on(shards)
        preparer = Preparer(draft, plan, device, progress)
        for shard in missing:
            with preparation.claimed(shard):
                if not preparation.finished(shard, shards):
                    preparer.prepare(parts, shard, shards)
                preparation.clear_workplace(shard)


def _empty(path: Path) -> None:
    """Delete a draft's files. The manifest goes first, so that half a draft is never taken for a whole one."""
    (path / MANIFEST).unlink(missing_ok=True)
    for child in path.iterdir():
        if child.is_dir() and not child.is_symlink():
            shutil.rmtree(child)
        else:
            child.unlink()
