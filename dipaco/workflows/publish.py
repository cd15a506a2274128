"""`publish`: copies a run to a mirror, in the layout of a run's folder. Only what is named here ever leaves it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.events import Progress
from dipaco.run.files import UNFINISHED
from dipaco.run.folder import BLOBS, MANIFEST, RunFolder
from dipaco.run.messages import open_commit
from dipaco.run.mirror_urls import MAX_MIRRORS
from dipaco.run.policy import Amendment, MirrorList, require_organiser_key
from dipaco.run.signed import MAX_SIGNED_CHARACTERS, open_signed, sign
from dipaco.storage.logs import load_logs
from dipaco.workflows.publish_target import Target


def name_mirrors(folder: RunFolder, urls: tuple[str, ...], now_ms: int) -> None:
    """Replace the run's list."""
    key, policy = require_organiser_key(folder.policy, "amend"), folder.policy
    if urls != policy.mirrors:
        time_ms = max(now_ms, policy.mirror_list.time_ms + 1) if policy.mirror_list else now_ms
        mirrors = MirrorList(time_ms=time_ms, urls=urls)
        folder.amend([sign(key, Amendment(run=folder.id, term=policy.term, mirrors=mirrors))])


def require_room_for_mirrors(urls: tuple[str, ...]) -> tuple[str, ...]:
    if len(urls) > MAX_MIRRORS:
        raise DipacoError(
            f"That makes {len(urls)} mirrors; the limit is {MAX_MIRRORS}. "
            "Give a shorter list to `dipaco-peer amend DIR --mirrors`."
        )
    return urls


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
    upload("amendments", lacking(f"amendments/{each.id}" for each in folder.policy.amendments))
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
