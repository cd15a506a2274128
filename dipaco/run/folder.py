"""A run on disk. `init`, `train`, `pull` and a node's state folder all use this one layout.

manifest                      the signed manifest
blobs/ID                      tokenizer, router, data, module states and updates
modules/NAME/head             a copy of the newest commit; replacing it switches the log in one step
modules/NAME/commits/ID       every commit of the log
private/                      a trainer's own state, never served
"""

from functools import cached_property
from pathlib import Path

from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.files import write_atomically
from dipaco.run.manifest import Manifest, ShardIndex
from dipaco.run.signed import Signed, open_signed
from dipaco.run.store import Blob, Store

MANIFEST = "manifest"
BLOBS = "blobs"


class RunFolder:
    def __init__(self, path: Path, signed: Signed[Manifest], discard_damaged: bool = False) -> None:
        self.path = path
        self.signed = signed
        self.id = signed.id
        self.organiser = signed.signer
        self.manifest = signed.body
        self.config = signed.body.config
        self.topology = signed.body.topology
        self.modules = self.topology.modules()
        self.store = Store(path / BLOBS, discard_damaged)
        self.private = path / "private"

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        if not holds_run(path):
            problem = "holds no run" if path.exists() else "does not exist, so it holds no run"
            raise DipacoError(f"{path} {problem}. Make one with `dipaco-peer init`, or fetch one with `pull`.")
        try:
            return cls(path, open_signed(Manifest, (path / MANIFEST).read_bytes()))
        except Invalid as error:
            raise DipacoError(f"{path / MANIFEST} can't be used: it is {error}. Restore it from a copy.") from None

    def save_manifest(self) -> None:
        write_atomically(self.path / MANIFEST, self.signed.text.encode())

    def module_folder(self, module: str) -> Path:
        return self.path / "modules" / module

    @cached_property
    def index(self) -> ShardIndex:
        index = ShardIndex.parse(self.store.get(self.manifest.index))
        if len(index.paths) != len(self.topology.paths):
            raise Invalid("the run's shard index doesn't list every path")
        return index

    @cached_property
    def files(self) -> list[Blob]:
        """Every file that the manifest names, in the order that all peers share."""
        return list(dict.fromkeys([*self.manifest.base_files(), *self.index.files()]))


def holds_run(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def require_room_for_run(path: Path, ignoring: str = "") -> None:
    """Refuse a place where a new run would overwrite, or mix with, anything."""
    if holds_run(path):
        raise DipacoError(f"{path} already holds a run, which is never overwritten. Choose another folder.")
    if path.exists() and (not path.is_dir() or any(child.name != ignoring for child in path.iterdir())):
        raise DipacoError(f"{path} exists and is not an empty folder. Choose another.")
