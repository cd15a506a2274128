"""Keeps a volunteer within `--max-disk-gb` when rounds close far sooner than the round length."""

from collections.abc import Callable, Collection, Iterable

from dipaco.run.store import Blob, Store

LOOK_SECONDS = 2


class OutdatedBlobs:
    """The blobs that modules have stopped using. A keeper's sweep leaves them for one or two round lengths.

    That wait protects a blob that is stored but has yet to be named. These were named, so they may go at once.
    """

    def __init__(self, store: Store, spare_bytes: float) -> None:
        self._store, self._spare_bytes = store, spare_bytes
        self._seen: set[Blob] = set()

    def trim(self, of_modules: Iterable[Blob], needed: Callable[[], Collection[str]]) -> None:
        """Note what modules use now. If what they used before is over the spare disk, delete all but `needed`."""
        used = set(of_modules)
        outdated = {blob for blob in self._seen - used if self._store.has(blob)}
        if sum(blob.size for blob in outdated) > self._spare_bytes:
            self._store.remove(sorted({blob.id for blob in outdated}.difference(needed())))
            outdated.clear()
        self._seen = used | outdated
