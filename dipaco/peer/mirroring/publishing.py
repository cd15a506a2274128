"""`publish`: copies a run to a target, in the layout of a run's folder. Only what is named here ever leaves."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dipaco.peer.mirroring.mirror_target import Target
from dipaco.peer.storage.logbook import load_logs
from dipaco.run.bundle import open_commit
from dipaco.run.charter import Amendment
from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.files import UNFINISHED
from dipaco.run.folder import BLOBS, MANIFEST, RunFolder
from dipaco.run.progress import Progress
from dipaco.run.signed import MAX_SIGNED_CHARACTERS, open_signed


@dataclass(frozen=True)
class Published:
    files: int
    uploaded_files: int
    uploaded_bytes: int


def publish(folder: RunFolder, target: Target, progress: Progress, once_whole: Callable[[], None]) -> Published:
    """Nothing goes before what it names. `once_whole` may amend the run: every file is there when it is called."""
    logs = [log for log in load_logs(folder).values() if log.entries]
    blobs = list(dict.fromkeys([*folder.files, *(blob for log in logs for blob in log.head_blobs())]))
    folder.require_shards()
    _require_own_place(folder, target)
    there = target.sizes(BLOBS) | target.sizes("modules") | target.sizes("amendments")
    _refuse_remains_of_another_run(folder, target, list(there))

    def upload(stage: str, files: dict[str, Path], check: Callable[[str], object] = lambda _: None) -> None:
        target.upload(files, check, lambda done: progress(f"Uploading {stage}", done, len(files)))

    def lacking(names: Iterable[str]) -> dict[str, Path]:
        return {name: folder.path / name for name in names if there.get(name) != (folder.path / name).stat().st_size}

    new = {f"{BLOBS}/{blob.id}": blob for blob in blobs if there.get(f"{BLOBS}/{blob.id}") != blob.size}
    upload("files", {name: folder.path / name for name in new}, lambda name: folder.store.chunk_hashes(new[name]))
    entries = {f"modules/{log.rules.module}": log.entries for log in logs}
    upload("logs", lacking(f"{place}/commits/{entry.id}" for place in entries for entry in entries[place]))
    # From the commits, since `train` may have moved the folder's heads meanwhile.
    upload("heads", {f"{place}/head": folder.path / place / "commits" / entries[place][-1].id for place in entries})
    once_whole()
    upload("amendments", lacking(f"amendments/{each.id}" for each in folder.charter.amendments))
    upload("the manifest", {MANIFEST: folder.path / MANIFEST})
    return Published(len(blobs), len(new), sum(blob.size for blob in new.values()))


def _require_own_place(folder: RunFolder, target: Target) -> None:
    if target.local_path and target.local_path.resolve().is_relative_to(folder.path.resolve()):
        raise DipacoError(f"{target.name} is in the run's own folder, parts of which are private. Choose another.")
    ours = folder.signed.text.encode()
    if target.read(MANIFEST, len(ours) + 1) not in (None, ours):
        raise _another_run(target)


def _refuse_remains_of_another_run(folder: RunFolder, target: Target, names: list[str]) -> None:
    """A publication that was cut short has no manifest. Its blobs do no harm, but its logs and amendments would."""
    signed = (name for name in sorted(names) if not name.startswith(BLOBS) and not name.endswith(UNFINISHED))
    if name := next(signed, None):
        text = target.read(name, MAX_SIGNED_CHARACTERS) or b""
        with suppress(Invalid):
            found = open_signed(Amendment, text) if name.startswith("amendments") else open_commit(text)
            if found.body.run != folder.id:
                raise _another_run(target)


def _another_run(target: Target) -> DipacoError:
    return DipacoError(f"{target.name} holds another run, which is never overwritten. Choose another place.")
