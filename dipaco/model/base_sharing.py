"""Gives the first rank's base to the ranks on other machines, so that a job downloads it once."""

import math

import torch

from dipaco.distributed.collectives import Communicator
from dipaco.run.base_cache import BaseCache
from dipaco.run.base_model import BaseFiles
from dipaco.run.files import move_into_place
from dipaco.run.folder import RunFolder
from dipaco.run.local_base import LocalBase
from dipaco.run.store import Blob

PIECE_BYTES = 1 << 24


def obtain_on_all(folder: RunFolder, comm: Communicator) -> None:
    """Get a run's base into every rank's cache. Only the first asks the hub, as the others may not reach it."""
    if not (pinned := folder.signed.body.base):
        return
    base = LocalBase(folder)
    if comm.rank == 0:
        base.obtain()
    comm.barrier()
    base.lacking()  # links to what the rank's own machine has
    share_base(pinned, comm)


def share_base(pinned: BaseFiles, comm: Communicator) -> None:
    """Send the others the files that they lack. The first rank must have them all."""
    cache, files = BaseCache(), list(dict.fromkeys(pinned.weights))
    lacking = [blob for blob in files if comm.rank and not cache.holds(blob)]
    if lacking:
        cache.require_room(lacking)
    wanted = {name for names in comm.gather([blob.id for blob in lacking]) for name in names}
    for blob in (each for each in files if each.id in wanted):
        if comm.rank == 0:
            _send(cache, blob, comm)
        else:
            _receive(cache, blob, comm)
    for blob in lacking:
        with cache.downloading(blob, math.inf):  # another rank of this machine may still be writing it
            cache.chunk_hashes(blob)


def _send(cache: BaseCache, blob: Blob, comm: Communicator) -> None:
    with cache.path(blob).open("rb") as file:
        while piece := file.read(PIECE_BYTES):
            comm.broadcast(torch.frombuffer(bytearray(piece), dtype=torch.uint8))


def _receive(cache: BaseCache, blob: Blob, comm: Communicator) -> None:
    """Take part in each broadcast. Of the ranks that share a cache, one writes the file."""
    sizes = (min(PIECE_BYTES, blob.size - start) for start in range(0, blob.size, PIECE_BYTES))
    pieces = (comm.broadcast(torch.empty(size, dtype=torch.uint8)).numpy().data for size in sizes)
    with cache.downloading(blob, 0) as ours:
        if ours and not cache.has(blob):
            with cache.unfinished(blob).open("wb") as file:
                file.writelines(pieces)
            move_into_place(cache.unfinished(blob), cache.path(blob))
    for _ in pieces:
        pass
