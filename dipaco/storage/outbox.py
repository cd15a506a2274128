"""A volunteer's contributions to one module, saved before they are sent so that a restart offers them again."""

from contextlib import suppress

from dipaco.run.errors import Invalid
from dipaco.run.files import write_atomically
from dipaco.run.folder import RunFolder
from dipaco.run.messages import Contribution
from dipaco.run.signed import Signed, open_signed


class Outbox:
    def __init__(self, folder: RunFolder, module: str) -> None:
        self._store = folder.store
        self._latest = folder.private / "outbox" / module
        self._queue = folder.private / "queued" / module

    def load(self, signer: str) -> list[Signed[Contribution]]:
        """Return the saved contributions whose payloads are still stored, the oldest first."""
        found = []
        for file in (self._latest, *self._queue.glob("*")):
            with suppress(FileNotFoundError, Invalid):
                found.append(open_signed(Contribution, file.read_bytes()))
        usable = (each for each in found if each.signer == signer and self._store.has(each.body.payload))
        return sorted(usable, key=lambda each: each.body.sequence)

    def save(self, contribution: Signed[Contribution]) -> None:
        """Save a contribution over all earlier ones, which are merged or dropped by now."""
        write_atomically(self._latest, contribution.text.encode())
        self._clear_queue()

    def queue(self, contribution: Signed[Contribution]) -> None:
        """Save a contribution behind one that is outstanding."""
        write_atomically(self._queue / contribution.id, contribution.text.encode())

    def clear(self) -> None:
        self._latest.unlink(missing_ok=True)
        self._clear_queue()

    def _clear_queue(self) -> None:
        for file in list(self._queue.glob("*")):
            file.unlink(missing_ok=True)
