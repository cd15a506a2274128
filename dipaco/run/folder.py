"""A run on disk. `init`, `train`, `pull` and a node's state folder all use this one layout.

manifest                      the signed manifest
ticket                        the secret in the run's address, if it has one; never served
amendments/ID                 what the organiser has signed since
invitations/KEY               those that `invite` has made from this folder, without their secrets
evidence/KEY                  proof that a key cheated
blobs/ID                      tokenizer, router, data, module states and updates
base/ID                       the frozen base of a run with adapters, if it is on no hub
modules/NAME/head             a copy of the newest commit; replacing it switches the log in one step
modules/NAME/commits/ID       every commit of the log
preparation/                  the sources, and which job made which token files; never served
splitting                     an empty file, while new modules' logs are being written
switching                     an empty file, while the logs of one history replace those of another
resharding/                   a draft of new shards, until they are signed; never served
additions/ID/                 a copy of the text that one `amend --data` added; never served
adding/                       a draft of the next one, until it is signed; never served
private/                      a trainer's own state, and histories that were replaced; never served
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from dipaco.run.certificates import Invitation
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError, Invalid, Missing, TooNew, plain
from dipaco.run.evidence import Evidence
from dipaco.run.files import UNFINISHED, write_atomically
from dipaco.run.manifest import Manifest, ShardIndex
from dipaco.run.messages import open_commit
from dipaco.run.phase import Phase
from dipaco.run.policy import Amendment, Policy, in_order
from dipaco.run.signed import Signed, open_signed
from dipaco.run.store import Blob, Store
from dipaco.run.token_layout import check_buckets
from dipaco.run.topology import Topology

MANIFEST = "manifest"
BLOBS = "blobs"
BASE = "base"
MODULES = "modules"
Content = TypeVar("Content")


class RunFolder:
    """A run's folder: its signed manifest, its amendments and its blobs, seen in one phase."""

    def __init__(self, path: Path, signed: Signed[Manifest], discard_damaged: bool = False) -> None:
        self.path = path
        self.signed = signed
        self.id = signed.id
        self.store = Store(path / BLOBS, discard_damaged)
        self.private = path / "private"
        self.splitting = path / "splitting"
        self.switching = path / "switching"
        self._discard_damaged = discard_damaged
        self._unsaved: list[Signed[Amendment]] = []  # in the policy, and not yet on disk

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        if not holds_run(path):
            problem = "holds no run" if path.exists() else "does not exist, so it holds no run"
            raise DipacoError(f"{path} {problem}. Make one with `dipaco-peer init`, or fetch one with `pull`.")
        try:
            return cls(path, open_signed(Manifest, (path / MANIFEST).read_bytes()))
        except TooNew as error:
            raise DipacoError(f"{path / MANIFEST} is {error}.") from None
        except Invalid as error:
            raise DipacoError(f"{path / MANIFEST} can't be used: it is {error}. Restore it from a copy.") from None

    def save_manifest(self) -> None:
        write_atomically(self.path / MANIFEST, self.signed.text.encode())

    @cached_property
    def policy(self) -> Policy:
        policy = Policy(self.signed)
        policy.amend(self.stored_amendments())
        return policy

    @cached_property
    def phase(self) -> Phase:
        """The phase at first use: the latest revision whose index is here, with as many paths as the logs show."""
        return self._find_phase(1, latest=False)

    @cached_property
    def manifest(self) -> Manifest:
        """The manifest as revised. Its paths and shards are those after the last split."""
        return self.phase.manifest

    @cached_property
    def config(self) -> Config:
        return self.phase.config

    @cached_property
    def topology(self) -> Topology:
        return self.phase.topology

    @cached_property
    def modules(self) -> dict[str, int]:
        return self.phase.modules

    def moved_on(self, least_paths: int = 1, latest: bool = False) -> "RunFolder":
        """Return the same folder in the phase that its amendments and logs now give."""
        return self.in_phase(self._find_phase(least_paths, latest))

    def in_phase(self, phase: Phase) -> "RunFolder":
        """Return a view of this folder in another phase. Both share one store and one policy."""
        folder = RunFolder(self.path, self.signed, self._discard_damaged)
        folder.store, folder.policy, folder._unsaved = self.store, self.policy, self._unsaved
        folder.phase = Phase(self.policy, phase.paths, phase.revision)
        return folder

    def _find_phase(self, least_paths: int, latest: bool) -> Phase:
        """Work out the phase from the amendments and the stored heads. With `latest`, its index needn't be here."""
        last = Phase(self.policy)
        if (len(last.sizes) == 1 and not last.revision) or not self.signed.body.prepared:
            return last
        heads = {}
        for file in self.path.glob("modules/*/head"):
            with suppress(Invalid, FileNotFoundError):  # whoever loads that log says so
                heads[file.parent.name] = open_commit(file.read_bytes())
        revisions = range(last.revision, max([0, *(head.body.revision for head in heads.values())]) - 1, -1)
        indexed = (each for each in revisions if latest or self.store.has(self.policy.manifests[each].index))
        phase, half_split = Phase(self.policy, revision=next(indexed, last.revision)), self.splitting.exists()
        shown = [phase.paths_shown_by(head, None if half_split else module) for module, head in heads.items()]
        return phase.other(phase.revision, min(max(least_paths, phase.first_paths, *shown), phase.paths))

    def stored_amendments(self) -> list[Signed[Amendment]]:
        """Return the amendments on disk, up to the first gap in their terms."""
        found = self._read_all("amendments", self._open_amendment)
        terms = {0, *(each.body.term + 1 for each in found if each.body.successor)}
        gap = min(set(range(len(terms) + 1)) - terms)
        return [each for each in found if each.body.term < gap]

    def amend(self, amendments: Iterable[Signed[Amendment]]) -> list[Signed[Amendment]]:
        """Save and apply the amendments that are new, and return those."""
        self.save_amendments()
        new = []
        for each in in_order(amendments):  # one at a time, as a later one may be refused
            if self.policy.would_take(each):  # saved first, as one that is applied is never new again
                write_atomically(self.path / "amendments" / each.id, each.text.encode())
                new += self.policy.amend([each])
        return new

    def amend_in_memory(self, amendments: Iterable[Signed[Amendment]]) -> None:
        """Apply amendments without saving them, for a command that may yet refuse. The next `amend` saves them."""
        for each in in_order(amendments):
            self._unsaved += self.policy.amend([each])

    def save_amendments(self) -> None:
        """Save what `amend_in_memory` has applied."""
        while self._unsaved:
            write_atomically(self.path / "amendments" / self._unsaved[0].id, self._unsaved[0].text.encode())
            del self._unsaved[0]

    def stored_evidence(self) -> list[Evidence]:
        return self._read_all("evidence", self._open_evidence)

    def issued_invitations(self) -> list[Signed[Invitation]]:
        return self._read_all("invitations", lambda path: open_signed(Invitation, path.read_bytes()))

    def _read_all(self, kind: str, read: Callable[[Path], Content]) -> list[Content]:
        """Read every file of one subfolder. A node deletes a damaged one, and gets it again from its peers."""
        found = []
        for path in sorted((self.path / kind).glob("*"), key=lambda path: path.name):
            try:
                found += [] if path.suffix == UNFINISHED else [read(path)]
            except TooNew as error:
                raise DipacoError(f"{path} is {error}.") from None
            except Invalid as error:
                if not self._discard_damaged:
                    raise Missing(f"{plain(str(path), 1000)} is damaged: it is {error}") from None
                path.unlink()
        return found

    def _open_amendment(self, path: Path) -> Signed[Amendment]:
        amendment = open_signed(Amendment, path.read_bytes())
        if (amendment.id, amendment.body.run) != (path.name, self.id):
            raise Invalid("another amendment")
        return amendment

    def _open_evidence(self, path: Path) -> Evidence:
        evidence = Evidence.parse(path.read_bytes())
        if evidence.accused(self.id)[0] != path.name:
            raise Invalid("evidence against another key")
        return evidence

    def module_folder(self, module: str) -> Path:
        return self.path / MODULES / module

    @cached_property
    def index(self) -> ShardIndex:
        index = ShardIndex.parse(self.store.get(self.manifest.index))
        if len(index.paths) != len(self.manifest.shards):
            raise Invalid("the run's shard index doesn't list every path")
        if self.manifest.prepared:
            for buckets, shard in zip(index.paths, self.manifest.shards, strict=True):
                check_buckets(self.config, buckets, shard.tokens)
        return index

    def require_shards(self) -> None:
        if absent := sum(not self.store.path(blob).exists() for blob in set(self.index.files())):
            raise DipacoError(
                f"{self.path} lacks the shards: {absent:,} of the token files are missing. Use the folder that "
                "`init` made, or fetch them with `dipaco-peer pull --with-data`."
            )

    @cached_property
    def files(self) -> list[Blob]:
        """Every file that the manifest names, in the order that all peers share."""
        return list(dict.fromkeys([*self.manifest.common_files(), *self.index.files()]))


def holds_run(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def require_room_for_run(path: Path, ignoring: str = "") -> None:
    """Raise if a new run at this path would overwrite, or mix with, anything."""
    if holds_run(path):
        raise DipacoError(f"{path} already holds a run, which is never overwritten. Choose another folder.")
    if path.exists() and (not path.is_dir() or any(child.name != ignoring for child in path.iterdir())):
        raise DipacoError(f"{path} exists and is not an empty folder. Choose another.")
