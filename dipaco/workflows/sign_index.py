"""Signs the index of a run's token files once every shard is finished. That fixes the run's id."""

from collections.abc import Sequence
from itertools import groupby

from dipaco.data.packing import files_by_path
from dipaco.data.preparation import Preparation, ShardRecord
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.files import locked
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key
from dipaco.run.manifest import MAX_SHARD_FILES, Shard, ShardIndex
from dipaco.run.signed import sign
from dipaco.run.token_layout import bucket_tokens, can_be_trained

RANGES_SHOWN = 20


def finished_shards(folder: RunFolder) -> list[ShardRecord]:
    """Return the records of all shards, or raise and name those that are unfinished."""
    preparation = Preparation(folder)
    shards = preparation.shard_count()
    if shards is None:
        raise DipacoError(f"{folder.path} has no shards yet: all are missing. Run `dipaco-peer prepare {folder.path}`.")
    found = [preparation.look_at(shard, shards) for shard in range(shards)]
    unfinished = {
        state: [shard for shard, each in enumerate(found) if each[0] == state] for state in ("missing", "running")
    }
    if told := [f"{state}: {as_ranges(numbers)}" for state, numbers in unfinished.items() if numbers]:
        raise DipacoError(
            f"Not all {shards:,} shards of {folder.path} are finished ({'; '.join(told)}). Make each missing one with "
            f"`dipaco-peer prepare {folder.path} --num-shards {shards} --shard-id I`, and wait for those that run."
        )
    return [record for _, record in found if record]


def sign_index(folder: RunFolder, records: Sequence[ShardRecord], key: Key) -> RunFolder:
    """Store the shard index and sign the manifest that names it. Return the folder under its final id."""
    config, paths = folder.manifest.config, folder.manifest.topology.paths
    by_path = files_by_path([stream for record in records for stream in record.streams], len(paths))
    if (count := sum(len(stream.files) for record in records for stream in record.streams)) > MAX_SHARD_FILES:
        raise DipacoError(
            f"The shards have {count:,} token files; the limit is {MAX_SHARD_FILES:,}. Prepare the run in fewer "
            "shards, or make it again with a higher data.file_tokens."
        )
    shards = []
    for number, (buckets, drafted) in enumerate(zip(by_path, folder.manifest.shards, strict=True)):
        documents = sum(record.documents[number] for record in records)
        if not can_be_trained(config, buckets):
            raise too_few_for(paths[number].name, documents, config)
        shards.append(Shard(documents=documents, tokens=sum(bucket_tokens(config, buckets)), probe=drafted.probe))
    with locked(Preparation(folder).path, "It is signing the index. Try again in a moment."):
        if (present := RunFolder.open(folder.path)).manifest.prepared:
            return present
        index = folder.store.put(ShardIndex(paths=by_path).encode())
        manifest = folder.manifest.model_copy(update={"index": index, "shards": tuple(shards), "prepared": True})
        final = RunFolder(folder.path, sign(key, manifest))
        final.store.remove(final.store.unused([*final.files, folder.manifest.index]))  # what killed jobs left
        final.save_manifest()
        final.store.remove([folder.manifest.index.id])
    return final


def too_few_for(path: str, documents: int, config: Config) -> DipacoError:
    return DipacoError(
        f"Too few documents for path {path}: it got {documents:,}, and no sequence to train on. Add documents that "
        f"differ{config.router.where} and have {config.least_trained:,} or more, "
        "or lower model.experts."
    )


def as_ranges(numbers: Sequence[int]) -> str:
    """Write numbers as ranges, in the form that `sbatch --array` takes."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs[:RANGES_SHOWN]]
    return ",".join(shown) + (" and more" if len(runs) > RANGES_SHOWN else "")
