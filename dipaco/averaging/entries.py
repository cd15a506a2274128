"""A log's commits in memory. Parsed, one takes six times the room of its text, so the old ones are packed."""

import zlib
from collections.abc import Iterator, Sequence
from typing import overload

from dipaco.run.messages import Entry, reopen_commit


class Entries(Sequence[Entry]):
    """A sequence of commits, of which the older ones are compressed."""

    def __init__(self, packed: tuple[tuple[str, bytes], ...] = (), recent: Sequence[Entry] = ()) -> None:
        self.packed = packed  # each one's id, and its text compressed
        self.recent = list(recent)

    def __len__(self) -> int:
        return len(self.packed) + len(self.recent)

    def __iter__(self) -> Iterator[Entry]:
        return super().__iter__() if self.packed else iter(self.recent)

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> "Entries": ...
    def __getitem__(self, index: int | slice) -> "Entry | Entries":
        at, old = range(len(self))[index], len(self.packed)
        if isinstance(at, range):
            assert at.step == 1
            return Entries(self.packed[at.start : at.stop], self.recent[max(0, at.start - old) : max(0, at.stop - old)])
        return self.recent[at - old] if at >= old else reopen_commit(zlib.decompress(self.packed[at][1]).decode())

    def last(self, count: int) -> Sequence[Entry]:
        return self.recent[-count:] if len(self.recent) >= count or not self.packed else self[-count:]

    def id_at(self, index: int) -> str:
        return self.packed[index][0] if index < len(self.packed) else self.recent[index - len(self.packed)].id

    def packing(self, count: int) -> "Entries":
        """Return a copy with `count` more of them packed."""
        more = tuple((entry.id, zlib.compress(entry.text.encode())) for entry in self.recent[:count])
        return Entries(self.packed + more, self.recent[count:])
