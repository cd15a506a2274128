"""A run's base on this machine: finds its files or fetches them from the hub, and knows which may be passed on.

Every use goes through the cache. A base that came from a folder is also kept in the run's own `base/`, since nothing
else could bring it back.
"""

import logging
import math
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from dipaco.run.base_cache import BaseCache, stamp_of
from dipaco.run.base_model import MAX_BASE_FILES, BaseFiles, HubFiles
from dipaco.run.errors import DipacoError, plain
from dipaco.run.files import move_into_place, replacing
from dipaco.run.folder import BASE, RunFolder, holds_run
from dipaco.run.store import CHUNK_BYTES, MAX_BLOB_BYTES, Blob, Store, blob_id, hash_chunks, read_chunks

logger = logging.getLogger(__name__)
PUBLIC, GATED = "public", "gated"  # marks in the cache, beside those that are a run's id
_IN_HUB_CACHE = re.compile(r"/models--(?P<repository>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})/(?P<name>.+)")


class LocalBase:
    def __init__(self, folder: RunFolder) -> None:
        pinned = folder.signed.body.base
        assert pinned
        self.pinned = pinned
        self.files = list(dict.fromkeys(pinned.weights))
        self.cache = BaseCache()
        self._folder = folder
        self._kept = [Store(folder.path / BASE)]
        if holds_run(folder.path.parent):  # it is a draft inside the run's folder
            self._kept.append(Store(folder.path.parent / BASE))

    def look_also_in(self, other: RunFolder | None) -> None:
        self._kept += [Store(other.path / BASE)] if other else []

    def find(self, blob: Blob) -> bool:
        """Return whether the cache has a file, after linking to any copy on this machine. It may hash the file."""
        cache, hub = self.cache, self.pinned.hub
        found = cache.holds(blob)
        for store in [] if found and cache.is_marked(blob, self._folder.id) else self._kept:
            if cache.is_copy(store.path(blob), blob):
                self.note_from_the_run(blob)
                found = found or cache.adopt(store.path(blob), blob)
        if hub and not found:
            from dipaco.run import base_hub  # only a run that names the hub pays for its client

            file = base_hub.in_hub_cache(hub, self.pinned.name_of(blob))
            found = file is not None and cache.adopt(file, blob)
            if found and not hub.gated and base_hub.is_public(hub):
                cache.mark(blob, PUBLIC)
        if found and self.pinned.gated:
            cache.mark(blob, GATED)
        return found

    def lacking(self) -> list[Blob]:
        return [blob for blob in self.files if not self.find(blob)]

    def bytes_here(self) -> int:
        return sum(map(self.cache.bytes_here, self.pinned.weights))

    def may_serve(self, blob: Blob) -> bool:
        """Return whether a file may go to this run's peers and mirrors.

        A manifest's word isn't enough, as it could name the hash of any model in the cache. Either the hub has given
        the file without a token, or it is known that the run itself hands it out.
        """
        if self.pinned.gated or blob not in self.files:
            return False
        public, gated, of_the_run = (self.cache.is_marked(blob, mark) for mark in (PUBLIC, GATED, self._folder.id))
        return public or (of_the_run and not gated)

    def note_from_the_run(self, blob: Blob) -> None:
        """Record that the run's folder, one of its peers or one of its mirrors had this file."""
        self.cache.mark(blob, self._folder.id)

    def note_from_the_hub(self, blob: Blob) -> None:
        self.cache.mark(blob, GATED if self.pinned.gated else PUBLIC)

    def keep_in_folder(self) -> None:
        """Link or copy the cache's files into the run's folder, where it lacks a sound one."""
        store = self._kept[0]
        for blob in self.files:
            if not self.cache.is_copy(store.path(blob), blob):
                store.copy_from(self.cache, blob)

    def require_access(self) -> None:
        """Raise if the base is gated, isn't here, and the hub refuses this user. No answer is no refusal."""
        if (hub := self.pinned.hub) and hub.gated and self.lacking():
            from dipaco.run.base_hub import HubFailed, require_access

            try:
                require_access(hub)
            except HubFailed as error:
                if error.lasting:
                    raise

    def obtain(self) -> None:
        """Get all the files into the cache without a swarm, or raise."""
        if not (lacking := self.lacking()):
            return
        if not (hub := self.pinned.hub):
            raise DipacoError(
                f"{self._kept[0].path(lacking[0])} is missing or damaged. It is part of the run's base model, which "
                f"is on no hub. Run `dipaco-peer pull` on the folder again, or copy {BASE}/ from the organiser's."
            )
        from dipaco.run.base_hub import HubFailed

        self.cache.require_room(lacking)
        logger.info("Fetching the base model, %s, into %s.", hub.repository, self.cache.folder)
        try:
            for blob in lacking:
                self._download(hub, blob)
        except HubFailed as error:
            others = "" if hub.gated else " While the swarm is up, `dipaco-peer pull` gets it from peers instead."
            raise DipacoError(f"{error}{others}") from None

    def _download(self, hub: HubFiles, blob: Blob) -> None:
        from dipaco.run.base_hub import download
        from dipaco.run.hub import REPORT_EVERY_SECONDS, log_fetched

        cache, reported_at = self.cache, time.monotonic()
        with cache.downloading(blob, 0) as ours:
            if not ours:
                logger.info("Waiting for another process that is fetching the same file.")
        with cache.downloading(blob, math.inf):
            if cache.holds(blob):
                return
            for _ in download(hub, self.pinned.name_of(blob), blob, cache, CHUNK_BYTES):
                if time.monotonic() > reported_at + REPORT_EVERY_SECONDS:
                    reported_at = time.monotonic()
                    log_fetched(self.bytes_here(), self.pinned.size)
            self.note_from_the_hub(blob)
            move_into_place(cache.unfinished(blob), cache.path(blob))


def obtain_base(folder: RunFolder) -> None:
    """Get a run's base into the cache, if it has one: from this machine, or else from the hub."""
    if folder.signed.body.base:
        LocalBase(folder).obtain()


def base_paths(pinned: BaseFiles) -> list[Path]:
    """Return the base's files in the cache. Raises `Missing` if one is absent or damaged."""
    cache = BaseCache()
    for blob in pinned.weights:
        cache.chunk_hashes(blob)
    return [cache.path(blob) for blob in pinned.weights]


def pin_base(files: Sequence[Path], run_path: Path) -> BaseFiles:
    """Hash a model's safetensors files, and put them in the cache. Unless they are the hub's, the run keeps them."""
    if len(files) > MAX_BASE_FILES or max(file.stat().st_size for file in files) > MAX_BLOB_BYTES:
        raise DipacoError(
            f"A base may have {MAX_BASE_FILES} files of {MAX_BLOB_BYTES >> 30} GiB each. Save it again, with another "
            "max_shard_size for `save_pretrained`."
        )
    cache, hub, blobs = BaseCache(), _origin_of(files), []
    for file in files:
        stamp, hashes = stamp_of(file), hash_chunks(read_chunks(file))
        blobs.append(blob := Blob(id=blob_id(hashes), size=stamp[1]))
        if not hub and cache.is_marked(blob, GATED) and not cache.is_marked(blob, PUBLIC):
            raise DipacoError(
                f"{plain(str(file), 1000)} is a file of a gated model that another run here uses, so no node would "
                "pass it on. Give model.init_from that model's name on the hub."
            )
        kept = Store(run_path / BASE)
        if not cache.holds(blob):
            if not hub:  # no link, as the user may save other weights over that file
                with replacing(kept.path(blob)) as scratch:
                    shutil.copyfile(file, scratch)
            if stamp_of(file) != stamp:
                raise DipacoError(f"{plain(str(file), 1000)} changed while it was read. Try again once it is saved.")
            cache.note_checked(blob, stamp_of(source := file if hub else kept.path(blob)), hashes)
            cache.adopt(source, blob)
        elif not hub:
            kept.copy_from(cache, blob)
        if hub:
            cache.mark(blob, GATED if hub.gated else PUBLIC)
    return BaseFiles(weights=tuple(blobs), hub=hub)


def _origin_of(files: Sequence[Path]) -> HubFiles | None:
    """Return where files are on the hub, if they lie in its cache: fetched by name, or given as a snapshot's folder."""
    found = [match for file in files if (match := _IN_HUB_CACHE.search(str(file.parent.resolve() / file.name)))]
    if len(found) < len(files):
        return None
    from dipaco.run.base_hub import is_public

    repository, names = found[0]["repository"].replace("--", "/"), tuple(match["name"] for match in found)
    try:
        hub = HubFiles(repository=repository, commit=found[0]["commit"], names=names, gated=True)
    except ValidationError:
        raise DipacoError(
            f"A run can't name the files of {plain(repository)}: each must end in .safetensors, and have only letters, "
            "digits and ._+- in its name. Save it again with `save_pretrained`, and give that folder."
        ) from None
    return hub.model_copy(update={"gated": not is_public(hub)})
