"""`recover`: writes a history that was replaced as a run's folder of its own."""

import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path

from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.run.errors import DipacoError, Invalid, Missing, plain
from dipaco.run.files import UNFINISHED, move_into_place, write_atomically
from dipaco.run.folder import MANIFEST, RunFolder, holds_run, require_room_for_run
from dipaco.run.local_base import LocalBase
from dipaco.run.phase import Phase
from dipaco.run.store import Blob, Store
from dipaco.storage.logs import load_logs, read_chain_to, save_log
from dipaco.storage.replaced import Kept, Replaced
from dipaco.storage.states import States
from dipaco.storage.switching import carried_over

_FILL = "Run `dipaco-peer pull` into a new folder, and give that as --rest-from"


def replaced_in(path: Path) -> list[tuple[RunFolder, Kept]]:
    """List the replaced histories in a run's folder, or in all runs of a node's state folder."""
    places = [] if holds_run(path) else sorted(file.parent for file in path.glob(f"runs/*/{MANIFEST}"))
    return [(folder, kept) for folder in map(RunFolder.open, places or [path]) for kept in Replaced(folder).kept]


def find_replaced(path: Path, name: str | None) -> tuple[RunFolder, Kept]:
    found = [(folder, kept) for folder, kept in replaced_in(path) if name in (None, kept.name)]
    if len(found) != 1:
        problem = "several histories" if found else f"no history named {plain(name, 40)!r}" if name else "no history"
        raise DipacoError(f"{path} keeps {problem}. `dipaco-peer recover {path}` lists their names.")
    return found[0]


def recover(folder: RunFolder, kept: Kept, out: Path, rest: RunFolder | None) -> list[str]:
    """Write a replaced history to `out` atomically. Return the modules that it lacked, which are taken from `rest`."""
    require_room_for_run(out)
    if rest and rest.id != folder.id:
        raise DipacoError(f"{rest.path} holds another run. {_FILL}.")
    scratch = out.resolve().with_name(f"{out.resolve().name}.{secrets.token_hex(4)}{UNFINISHED}")
    try:
        new = RunFolder(scratch, folder.signed)
        new.save_manifest()
        as_then = (
            each for each in folder.stored_amendments() if all(r.number <= kept.revision for r in each.body.revisions)
        )
        for amendment in as_then:
            write_atomically(scratch / "amendments" / amendment.id, amendment.text.encode())
        new = new.in_phase(Phase(new.policy, kept.paths))
        place = Replaced(folder).directory(kept)
        stores = [Store(place), folder.store, *([rest.store] if rest else [])]
        lacking = [module for module in new.modules if module not in kept.heads]
        others = carried_over(load_logs(rest), new.phase) if rest and lacking else {}
        if lacking and not rest:
            raise DipacoError(f"{folder.path} held only some modules, and not {', '.join(lacking[:4])}. {_FILL}.")
        for blob in new.manifest.common_files():
            _copy(blob, stores, new.store)
        if new.manifest.base and not new.manifest.base.hub:
            _copy_base(new, folder, rest)
        for module in new.modules:
            empty, head = Log(Rules.of(new.phase, module)), kept.heads.get(module)
            log = empty.extended(read_chain_to(place, head)) if head else others[module]
            for blob in log.head_blobs():
                _copy(blob, stores, new.store)
            States(new).at_head(log)  # checks the digest
            save_log(new, log, empty)
        move_into_place(scratch, out.resolve())
    except (Invalid, Missing) as error:
        raise DipacoError(f"That history is damaged: {error}. Recover it from another node's folder.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return lacking


def _copy_base(new: RunFolder, *others: RunFolder | None) -> None:
    """Give the new folder a base that is on no hub."""
    base = LocalBase(new)
    for other in others:
        base.look_also_in(other)
    if base.lacking():
        raise DipacoError(f"That history lacks the run's base model. {_FILL}.")
    base.keep_in_folder()


def _copy(blob: Blob, stores: Sequence[Store], target: Store) -> None:
    source = next((store for store in stores if store.has(blob)), None)
    if source is None:
        raise DipacoError(f"That history lacks the run's file {blob.id[:12]}. {_FILL}.")
    target.copy_from(source, blob)
