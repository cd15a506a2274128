"""What `bootstrap` takes from its DIR into the state folder."""

import logging
from contextlib import suppress

from dipaco.peer.duties import within_budget
from dipaco.peer.keeper import sizes_of
from dipaco.run.errors import DipacoError, Missing
from dipaco.run.folder import RunFolder
from dipaco.storage.logs import move_on
from dipaco.storage.switching import Logs, Switch

logger = logging.getLogger(__name__)


def import_run(source: RunFolder, logs: Logs, folder: RunFolder, keep_bytes: int, now: float) -> RunFolder:
    """Returns the node's folder, in the phase that it is in then."""
    folder.hear(source.policy.amendments)
    switch = Switch.plan(folder, logs, latest=True)
    if switch.parted and switch.ahead and switch.behind:
        raise DipacoError(
            f"{source.path} and the state folder hold two histories of the run, and each has more work in some "
            "modules. To serve the first, give another --state-dir. To serve the second, leave out DIR."
        )
    if switch.parted and switch.ahead:
        logger.warning("The state folder has another history than %s, with more work. That one is served.", source.path)
    folder.save_amendments()
    if source.store.has(index := source.manifest.index) and not folder.store.has(index):
        folder.store.copy_from(source.store, index)  # DIR may know of a reshard whose files it lacks
    folder = import_logs(source, logs, move_on(folder), now)
    import_files(source, folder, keep_bytes)
    return folder


def import_logs(source: RunFolder, logs: Logs, folder: RunFolder, now: float, split: bool = True) -> RunFolder:
    """Without `split`, the folder keeps its number of paths."""
    switch = Switch.plan(folder, logs, split=split)
    if switch.parted and switch.ahead:
        return folder
    milestones = (blob for log in switch.theirs.values() for blob in log.milestone_blobs() if source.store.has(blob))
    for blob in (*(blob for log in switch.taken.values() for blob in log.head_blobs()), *milestones):
        if not folder.store.has(blob):
            folder.store.copy_from(source.store, blob)
    switch.make(folder, now)
    return switch.folder


def import_files(source: RunFolder, folder: RunFolder, keep_bytes: int) -> None:
    with suppress(Missing):  # a damaged copy is discarded here, and so copied again
        folder.store.chunk_hashes(folder.manifest.index)
    if not folder.store.has(index := folder.manifest.index):
        if index != folder.signed.body.index and not source.store.has(index):
            return  # the run was resharded in another folder
        folder.store.copy_from(source.store, index)
    copied = worth_a_copy(folder, keep_bytes)
    for blob in filter(source.store.has, folder.files):
        lacking = not folder.store.has(blob)
        if blob.id in copied and (lacking or folder.store.path(blob).is_symlink()):  # the budget may have grown
            folder.store.copy_from(source.store, blob)
        elif lacking:  # checked when it is served, as reading a whole corpus now could take hours
            folder.store.link_to(source.store, blob)
    if linked := sum(folder.store.path(blob).is_symlink() for blob in folder.files):
        logger.info(
            "%s token files are beyond --keep-gb, so they are served from %s. Leave it there.",
            f"{linked:,}",
            source.path,
        )
    if absent := sum(not folder.store.has(blob) for blob in folder.files):
        logger.warning(
            "%s lacks %s of the run's files. Volunteers can train only if a peer or a mirror has them.",
            source.path,
            absent,
        )


def worth_a_copy(folder: RunFolder, keep_bytes: int) -> set[str]:
    """Token files beyond the budget are only linked to, since a corpus may be larger than the state folder's disk."""
    return {*within_budget(sizes_of(folder), keep_bytes), *(blob.id for blob in folder.manifest.base_files())}
