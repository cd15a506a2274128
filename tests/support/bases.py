"""Stand-ins for a base's files and for the run that pins them."""

from random import Random
from types import SimpleNamespace

from dipaco.run.local_base import LocalBase
from dipaco.run.store import CHUNK_BYTES, Blob

CONTENT = Random(0).randbytes(3 * CHUNK_BYTES + 5)
BLOB = Blob.of(CONTENT)


def folder_of(path, pinned):
    """All that `LocalBase` asks of a run's folder. Its id follows from its name."""
    return SimpleNamespace(
        path=path, id=Blob.of(path.name.encode()).id, signed=SimpleNamespace(body=SimpleNamespace(base=pinned))
    )


def base_of(path, pinned):
    return LocalBase(folder_of(path, pinned))
