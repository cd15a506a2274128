"""`publish`: copies a run to a mirror through fsspec, in the layout of a run's folder. Nothing private is copied."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.events import Progress
from dipaco.run.files import UNFINISHED, move_into_place
from dipaco.run.folder import BASE, BLOBS, MANIFEST, RunFolder
from dipaco.run.local_base import LocalBase
from dipaco.run.messages import open_commit
from dipaco.run.mirror_urls import MAX_MIRRORS, without_secrets
from dipaco.run.policy import Amendment, MirrorList, require_organiser_key
from dipaco.run.signed import MAX_SIGNED_CHARACTERS, open_signed, sign
from dipaco.run.store import Blob
from dipaco.storage.logs import load_logs

UPLOADS_AT_ONCE = 8
# These have no folders, and show a file only once it is whole. A rename there would be a second copy.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "az", "oss", "oci", "hf"}


class Target:
    """The mirror that `publish` writes to. Any thread may use it, and names are relative to its root."""

    def __init__(self, url: str) -> None:
        self.name = without_secrets(url)
        self.served_at: str | None = None  # where it can be read, if it is public
        self._url = url
        self._own = threading.local()
        if not url.strip():
            raise DipacoError("The URL is empty. Give a folder, or a URL such as s3://my-bucket/my-run.")
        if url.startswith(("http://", "https://")):
            raise DipacoError(
                f"{self.name} can only be read. Publish to the folder or bucket behind it, and give it as --public-url."
            )
        with self._explaining():
            self._first, root = self._connect()
        self._root = str(root).rstrip("/")
        protocols = self._first.protocol
        self._is_object_store = not _OBJECT_STORES.isdisjoint([protocols] if isinstance(protocols, str) else protocols)
        self.local_path = Path(root) if isinstance(self._first, LocalFileSystem) else None

    def sizes(self, folder: str) -> dict[str, int]:
        """Return the size of every file below a folder, which needn't exist."""
        found: dict[str, dict[str, Any]] = {}
        with self._explaining(), suppress(FileNotFoundError):
            found = self._system().find(self._place(folder), detail=True)
        return {f"{folder}/{path.rpartition(f'{folder}/')[2]}": facts["size"] for path, facts in found.items()}

    def read(self, name: str, limit: int) -> bytes | None:
        """Return the start of a file, or None if it isn't there."""
        with self._explaining(), suppress(FileNotFoundError):
            size = self._system().size(self._place(name))
            return bytes(self._system().cat_file(self._place(name), start=0, end=min(size, limit))) if size else b""
        return None

    def upload(self, files: Mapping[str, Path], check: Callable[[str], object], report: Callable[[int], None]) -> None:
        """Upload files in parallel, so that no reader sees one before it is whole.

        `check` may refuse a name, and `report` gets the number done.
        """

        def send(name: str) -> None:
            check(name)
            self._put(files[name], name)

        pool = ThreadPoolExecutor(UPLOADS_AT_ONCE)
        try:
            for done, future in enumerate(as_completed([pool.submit(send, name) for name in files]), 1):
                future.result()
                report(done)
        finally:
            pool.shutdown(cancel_futures=True)

    def _put(self, source: Path, name: str) -> None:
        place = self._place(name)
        with self._explaining():
            system = self._system()
            if self._is_object_store:
                system.put_file(str(source), place)
                return
            system.makedirs(place.rpartition("/")[0], exist_ok=True)
            system.put_file(str(source), place + UNFINISHED)
            if self.local_path:
                move_into_place(Path(place + UNFINISHED), Path(place))
            else:
                system.mv(place + UNFINISHED, place)

    def _place(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _connect(self) -> Any:
        return url_to_fs(self._url, skip_instance_cache=True, use_listings_cache=False)

    def _system(self) -> Any:
        """Return this thread's file system. A driver such as FTP's has one connection, which threads can't share."""
        if self._first.async_impl or threading.current_thread() is threading.main_thread():
            return self._first
        if not hasattr(self._own, "system"):
            self._own.system, _ = self._connect()
        return self._own.system

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each driver has errors of its own
            cause = without_secrets(str(error) or type(error).__name__).rstrip(".")
            raise DipacoError(f"Can't publish to {self.name}: {cause}. {self._remedy(error)}") from error

    def _remedy(self, error: Exception) -> str:
        if isinstance(error, ImportError):
            return "This kind of URL needs a driver for fsspec; add it with `pip install`."
        if "://" not in self._url or self._url.startswith("file://"):
            return "Check the path, its permissions and the free space. The same command then resumes."
        if self._url.startswith("s3://"):
            return (
                "Check that the bucket exists, and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL. "
                "The same command then resumes."
            )
        return "Check the URL, your credentials and the connection. The same command then resumes."


def name_mirrors(folder: RunFolder, urls: tuple[str, ...], now_ms: int) -> None:
    """Sign an amendment that replaces the run's list of mirrors."""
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
    without_base: bool = False  # the run has one, which stays on the hub


def publish(folder: RunFolder, target: Target, progress: Progress, once_whole: Callable[[], None]) -> Published:
    """Upload what the mirror lacks, each file before whatever names it.

    `once_whole` is called when all blobs and logs are there, and may amend the run.
    """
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
    base, new_base = _upload_base(folder, target, progress) if folder.manifest.base else ([], [])
    entries = {f"modules/{log.rules.module}": log.entries for log in logs}
    upload("logs", lacking(f"{place}/commits/{entry.id}" for place in entries for entry in entries[place]))
    # From the commits, since `train` may have moved the folder's heads meanwhile.
    upload("heads", {f"{place}/head": folder.path / place / "commits" / entries[place][-1].id for place in entries})
    once_whole()
    upload("amendments", lacking(f"amendments/{each.id}" for each in folder.policy.amendments))
    upload("the manifest", {MANIFEST: folder.path / MANIFEST})
    uploaded, without_base = [*new.values(), *new_base], bool(folder.manifest.base and not base)
    return Published(len(blobs) + len(base), len(uploaded), sum(blob.size for blob in uploaded), without_base)


def _upload_base(folder: RunFolder, target: Target, progress: Progress) -> tuple[list[Blob], list[Blob]]:
    """Upload the base, unless it is gated or only on the hub. Return its files, and those that the mirror lacked."""
    base = LocalBase(folder)
    if not base.pinned.hub:
        base.obtain()
    if not all(base.find(blob) and base.may_serve(blob) for blob in base.files):
        return [], []
    there = target.sizes(BASE)
    new = {f"{BASE}/{blob.id}": blob for blob in base.files if there.get(f"{BASE}/{blob.id}") != blob.size}
    files = {name: base.cache.path(blob).resolve() for name, blob in new.items()}
    target.upload(files, lambda _: None, lambda done: progress("Uploading the base model", done, len(files)))
    return base.files, list(new.values())


def _require_own_place(folder: RunFolder, target: Target) -> None:
    """Refuse a target that is inside the run's folder, or that has another run's manifest."""
    if target.local_path and target.local_path.resolve().is_relative_to(folder.path.resolve()):
        raise DipacoError(f"{target.name} is in the run's own folder, parts of which are private. Choose another.")
    ours = folder.signed.text.encode()
    if target.read(MANIFEST, len(ours) + 1) not in (None, ours):
        raise _another_run(target)


def _refuse_remains_of_another_run(folder: RunFolder, target: Target, names: list[str]) -> None:
    """Refuse another run's logs or amendments, left without a manifest by a `publish` that was cut short."""
    signed = (name for name in sorted(names) if not name.startswith(BLOBS) and not name.endswith(UNFINISHED))
    if name := next(signed, None):
        text = target.read(name, MAX_SIGNED_CHARACTERS) or b""
        with suppress(Invalid):
            found = open_signed(Amendment, text) if name.startswith("amendments") else open_commit(text)
            if found.body.run != folder.id:
                raise _another_run(target)


def _another_run(target: Target) -> DipacoError:
    return DipacoError(f"{target.name} holds another run, which is never overwritten. Choose another place.")
