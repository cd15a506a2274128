"""`train`: checks and locks the run's folder, then runs its rounds."""

import secrets
from contextlib import ExitStack

import torch

from dipaco.averaging.rules import HARMLESS_EPOCHS
from dipaco.distributed.groups import ALONE, World
from dipaco.model.base_sharing import obtain_on_all
from dipaco.model.memory import require_room
from dipaco.run.errors import DipacoError
from dipaco.run.events import Progress
from dipaco.run.files import locked, write_atomically
from dipaco.run.folder import RunFolder
from dipaco.run.policy import require_organiser_key
from dipaco.storage.locks import unserved
from dipaco.storage.switching import require_one_history
from dipaco.training.lock_step import LockStep
from dipaco.training.synchronous import Synchronous


def train(
    folder: RunFolder, device: torch.device, progress: Progress, synchronous: bool = False, world: World = ALONE
) -> None:
    _require_one_run(folder, world)
    if not folder.manifest.prepared:
        raise DipacoError(f"{folder.path} has no signed shards. Run `dipaco-peer prepare`, then `dipaco-peer train`.")
    folder.require_shards()
    _require_enough_text(folder)
    require_one_history(folder)
    if (state := folder.phase.state) != "running":
        raise DipacoError(f"The run is {state}. To train it further, run `dipaco-peer amend DIR --offline --resume`.")
    key = require_organiser_key(folder.policy, "train")
    require_room(folder.config, device)
    with ExitStack() as locks:
        if world.rank == 0:
            locks.enter_context(locked(folder.path, "Wait for it, or train a copy."))
            locks.enter_context(unserved(folder.path))
        _require_one_folder(folder, world)
        obtain_on_all(folder, world.comm)
        (Synchronous if synchronous else LockStep)(folder, key, device, progress, world).run()


def _require_one_run(folder: RunFolder, world: World) -> None:
    first, *others = world.comm.gather([folder.id[:12], str(folder.path)])
    for rank, theirs in enumerate(others, 1):
        if theirs[0] != first[0]:
            raise DipacoError(
                f"The ranks have different runs: rank 0 has {first[0]} in {first[1]}, and rank {rank} has {theirs[0]} "
                f"in {theirs[1]}. Give all of them the same folder."
            )


def _require_one_folder(folder: RunFolder, world: World) -> None:
    """Check that all ranks share one folder. Copies look alike, so rank 0 writes a file that the others must see."""
    if world.size == 1:
        return
    mark = folder.private / f"rank0-{secrets.token_hex(8)}"
    if world.rank == 0:
        write_atomically(mark, b"")
    seen = world.comm.gather((folder.private / world.comm.broadcast_json(mark.name)).exists())
    mark.unlink(missing_ok=True)
    if not all(seen):
        raise DipacoError(
            f"Rank {seen.index(False)} has a copy of the run, and not rank 0's folder. Put it on a file system that "
            "all nodes share."
        )


def _require_enough_text(folder: RunFolder) -> None:
    """Refuse a run whose length counts on volunteers' text: `train` has only the public sample."""
    config, least = folder.manifest.config, min(shard.tokens for shard in folder.manifest.shards)
    epochs = config.training.tokens_per_path / least
    if config.data.allow_local and epochs > (config.data.max_epochs or HARMLESS_EPOCHS):
        raise DipacoError(
            f"This run counts on its volunteers' own text, so `train` would read the public sample {epochs:,.1f} times "
            "and learn it by heart. Use `bootstrap` and `join --data`, or make a run without data.allow_local."
        )
