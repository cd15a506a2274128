"""What a run takes of a machine and its link, estimated from the manifest before anything is fetched or built."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from dipaco.averaging.codec import CODECS
from dipaco.averaging.outer import outer_optimiser
from dipaco.averaging.rules import SNAPSHOT_EVERY_COMMITS, STALE_AFTER_COMMITS, Rules
from dipaco.data.batches import CACHED_FILES
from dipaco.data.bucket import LANES, STRETCHES_PER_FILE
from dipaco.run.base_model import BaseFiles
from dipaco.run.config import Config, GrowthConfig
from dipaco.run.errors import DipacoError
from dipaco.run.footprint import DRIVER_BYTES, FEWEST_BITS, Kernels, cpu_step_bytes, least_step_bytes
from dipaco.run.keys import Key
from dipaco.run.manifest import MAX_PROBE_SEQUENCES, Manifest, Shard
from dipaco.run.phase import Phase
from dipaco.run.policy import Policy
from dipaco.run.signed import sign
from dipaco.run.store import MAX_BLOB_BYTES, Blob
from dipaco.run.token_layout import layout_of, probe_layout
from dipaco.run.topology import Topology
from dipaco.run.usual_volunteer import COMFORTABLE_SHARE, COPIES_A_ROUND, HOME_UPLOAD_MBIT
from dipaco.storage.states import cache_bytes

Workload = Literal["keeping", "training on a GPU", "training on the CPU"]

PROGRAM_BYTES = 600_000_000
HOST_BYTES_PER_PARAMETER = 20  # of a path: anchors, residuals, the optimiser as it is saved, weights that a probe parks
PROBE_BYTES_PER_PARAMETER = 16  # of the largest module: the base, the change, and their sum on its way to the device
CHECKPOINT_BYTES_PER_PARAMETER = 24  # the old one and the new


@dataclass(frozen=True)
class TrafficEstimate:
    """What one volunteer sends and receives."""

    round_bytes: int  # each way
    mbit: float
    tokens_per_second: float  # a faster volunteer ends its rounds early, and so sends more
    first_download_bytes: int

    @classmethod
    def of(cls, manifest: Manifest) -> "TrafficEstimate":
        config, seconds = manifest.config, manifest.config.training.round_seconds
        codec, sizes = CODECS[config.outer.payload], [slot.size for slot in manifest.topology.slots]
        sent = sum((COPIES_A_ROUND - 1) * codec.size(size) + codec.for_merges.size(size) for size in sizes)
        first = sum(blob.size for blob in manifest.initial_weights()) + (manifest.base.size if manifest.base else 0)
        return cls(sent, 8e-6 * sent / seconds, config.round_tokens / seconds, first)

    def __str__(self) -> str:
        return (
            f"A volunteer first downloads {self.first_download_bytes / 1e6:,.1f} MB of weights, then sends and "
            f"receives about {self.round_bytes / 1e6:,.1f} MB a round: {self.mbit:,.2f} Mbit/s each way, or more if it "
            f"trains over {self.tokens_per_second:,.0f} tokens a second."
        )

    @property
    def warning(self) -> str | None:
        if self.mbit <= COMFORTABLE_SHARE * HOME_UPLOAD_MBIT:
            return None
        return (
            f"a volunteer needs an upload of about {self.mbit / COMFORTABLE_SHARE:,.0f} Mbit/s to keep up, and many "
            f"homes have {HOME_UPLOAD_MBIT}. For a swarm, raise training.round_seconds and training.inner_steps."
        )


@dataclass(frozen=True)
class ResourceLimits:
    """The most memory and disk that the user allows."""

    memory_bytes: float = math.inf
    disk_bytes: float = math.inf

    def room_to_keep(self, policy: Policy, work: Workload) -> float:
        """Return the disk that is left for others' files. Raises if the run's own needs are over the limits."""
        memory, disk = memory_needed(policy.manifests[-1], work), 0 if work == "keeping" else disk_needed(policy)
        for what, needed, allowed in (("memory", memory, self.memory_bytes), ("disk", disk, self.disk_bytes)):
            if needed > allowed:
                raise DipacoError(
                    f"Run {policy.run.id[:12]} needs about {needed / 1e9:,.2f} GB of {what} for {work}, and "
                    f"--max-{what}-gb allows {allowed / 1e9:,.2f}. Raise that if this machine can spare it."
                )
        return self.disk_bytes - disk


def work_on(device_type: str) -> Workload:
    """Return the workload of training on a device. MPS shares the machine's memory, so it counts as the CPU."""
    return "training on a GPU" if device_type == "cuda" else "training on the CPU"


def memory_needed(manifest: Manifest, work: Workload) -> int:
    """Return a node's memory if all its threads peak at once, with any base in the fewest bits.

    `benchmarks.speed.host_memory` measures the real peak.
    """
    config, model = manifest.config, manifest.config.model
    largest = max(slot.size for slot in manifest.topology.slots)
    update = CODECS[config.outer.payload].for_merges.size(largest)
    building = outer_optimiser(config.outer).state_size(largest) + 2 * update
    cached = cache_bytes(config, manifest.topology)
    keeping = PROGRAM_BYTES + cached + building
    if work == "keeping":
        return keeping
    stretches = 2 * (LANES + len(config.buckets)) * _stretch_bytes(config)
    data = 2 * (stretches + CACHED_FILES * _file_bytes(config)) + 24 * config.step_tokens
    uncached = max(0, 4 * model.trainable_parameters - cached // 2)  # a trainer keeps the shared weights in any case
    # Frozen weights pass through memory on their way in. A base does so a layer at a time, and leaves its embedding.
    frozen = 2 * model.vocabulary * model.width if model.base else 4 * model.frozen_parameters
    host = keeping + uncached + data + frozen
    host += HOST_BYTES_PER_PARAMETER * model.trainable_parameters + PROBE_BYTES_PER_PARAMETER * largest
    return host if work == "training on a GPU" else host + cpu_step_bytes(config, FEWEST_BITS)


def disk_needed(policy: Policy) -> int:
    """Return a volunteer's disk, without logs. It counts two paths, as the next is fetched while the last trains."""
    last = Phase(policy)
    config, paths, first = last.config, last.topology.paths, last.other(last.revision, last.sizes[0])
    rules = [Rules.of(last, module) for module in paths[0].modules]
    path = sum(room_for(each) + each.seed.size for each in rules)
    ahead = (LANES + len(config.buckets)) * (2 * _file_bytes(config) + 4 * _stretch_bytes(config))
    path += min(ahead, 2 * config.token_bytes * max(map(first.shard_tokens, range(first.paths))))
    probes = len(paths) * probe_layout(config).size_of(MAX_PROBE_SEQUENCES)
    checkpoint = CHECKPOINT_BYTES_PER_PARAMETER * config.model.trainable_parameters
    frozen = sum(each.size for each in (last.manifest.frozen, last.manifest.base) if each)
    return min(2, len(paths)) * path + probes + checkpoint + frozen + last.manifest.index.size


def _file_bytes(config: Config) -> int:
    return max(layout_of(config, length).file_bytes for length in config.buckets)


def _stretch_bytes(config: Config) -> int:
    """Return the least size of a stretch. It may have twice that."""
    return max(_file_bytes(config) // STRETCHES_PER_FILE, config.step_tokens * config.token_bytes)


def room_for(rules: Rules) -> int:
    """Return the disk that a module takes.

    That is two snapshots, the updates since the older, and a few contributions for each recent commit.
    """
    return 2 * rules.state_size + 2 * (
        SNAPSHOT_EVERY_COMMITS * rules.update_size + STALE_AFTER_COMMITS * rules.payload_size
    )


@dataclass(frozen=True)
class Costs:
    """All that a run takes of a volunteer's machine."""

    disk_bytes: int
    memory_bytes: dict[Workload, int]
    gpu_bytes: int  # the least
    traffic: TrafficEstimate

    @classmethod
    def of(cls, policy: Policy) -> "Costs":
        manifest = policy.manifests[-1]
        config, memory = manifest.config, {work: memory_needed(manifest, work) for work in get_args(Workload)}
        gpu = DRIVER_BYTES + least_step_bytes(config, Kernels(mixed=True), FEWEST_BITS)
        return cls(disk_needed(policy), memory, gpu, TrafficEstimate.of(manifest))

    def in_words(self, work: Workload, keep_bytes: int) -> str:
        gpu = f", at least {self.gpu_bytes / 1e9:.1f} GB of the GPU's" if work == "training on a GPU" else ""
        return (
            f"This run takes about {self.memory_bytes[work] / 1e9:,.1f} GB of memory{gpu}, and "
            f"{self.disk_bytes / 1e9:,.2f} GB of disk, with up to {keep_bytes / 1e9:,.2f} more that is kept for "
            f"others. {self.traffic} That is {self.traffic.mbit / 8e3 * 86_400:,.1f} GB a day each way."
        )

    def too_slow_at(self, mbit: float) -> str | None:
        """Return a warning if the run needs more than this cap."""
        if mbit >= (wanted := self.traffic.mbit / COMFORTABLE_SHARE):
            return None
        return f"With a cap of {mbit:g} Mbit/s, work may come too late to count. This run wants {wanted:,.1f}."


def draft_of(config: Config, topology: Topology) -> Policy:
    """Return a run with these settings and an epoch of data, as far as sizes go. It has no files."""

    def blob(size: int = 1) -> Blob:
        return Blob(id="0" * 64, size=size)

    if config.is_shape_pending:  # a volunteer's costs are those of one path, however far it splits
        config = config.model_copy(update={"growth": GrowthConfig()})
    frozen, base = config.model.frozen_parameters, config.model.base
    files = 1 + 2 * frozen // MAX_BLOB_BYTES  # of a base in 16 bits
    even = config.training.tokens_per_path
    largest = even if config.router.balanced else min(config.whole_tokens, 2 * even)  # as natural shards usually are
    manifest = Manifest(
        created_ms=0,
        config=config,
        topology=topology,
        seeds=tuple(blob(4 * slot.size) for slot in topology.slots),
        frozen=blob(4 * frozen) if frozen and not base else None,
        base=BaseFiles(weights=(blob(2 * frozen // files),) * files) if base else None,
        tokenizer=blob(),
        router=blob(),
        validation=blob(),
        test=blob(),
        index=blob(),
        shards=(Shard(documents=1, tokens=largest, probe=blob()),) * len(topology.paths),
    )
    return Policy(sign(Key.generate(), manifest))
