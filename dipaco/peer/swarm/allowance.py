"""What a run will take of a machine, reckoned from its manifest before anything is fetched or built."""

import math
import os
from dataclasses import dataclass
from typing import Literal

from dipaco.averaging.codec import payload_size
from dipaco.averaging.rules import SNAPSHOT_EVERY_COMMITS, STALE_AFTER_COMMITS, Rules
from dipaco.averaging.state import state_size
from dipaco.data.batches import CACHED_FILES
from dipaco.data.bucket import LANES
from dipaco.data.lane import STRETCHES_PER_FILE
from dipaco.peer.storage.state_cache import cache_bytes
from dipaco.run.charter import Charter
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.footprint import cpu_step_bytes
from dipaco.run.manifest import MAX_PROBE_SEQUENCES, Manifest
from dipaco.run.phase import Phase
from dipaco.run.token_layout import layout_of, probe_layout

Work = Literal["keeping", "training on a GPU", "training on the CPU"]

PROGRAM_BYTES = 600_000_000
HOST_BYTES_PER_PARAMETER = 20  # of a path: anchors, residuals, the optimiser as it is saved, weights that a probe parks
PROBE_BYTES_PER_PARAMETER = 16  # of the largest module: the base, the change, and their sum on its way to the device
CHECKPOINT_BYTES_PER_PARAMETER = 24  # the old one and the new


@dataclass(frozen=True)
class Allowance:
    memory_bytes: float = math.inf
    disk_bytes: float = math.inf

    def room_to_keep(self, charter: Charter, work: Work) -> float:
        """The disk that is left for others' files. Raises if the run's own needs are over the allowance."""
        memory, disk = memory_needed(charter.manifests[-1], work), 0 if work == "keeping" else disk_needed(charter)
        for what, needed, allowed in (("memory", memory, self.memory_bytes), ("disk", disk, self.disk_bytes)):
            if needed > allowed:
                raise DipacoError(
                    f"Run {charter.run.id[:12]} needs about {needed / 1e9:,.2f} GB of {what} for {work}, and "
                    f"--max-{what}-gb allows {allowed / 1e9:,.2f}. Raise that if this machine can spare it."
                )
        return self.disk_bytes - disk


def work_on(device_type: str) -> Work:
    """MPS shares the machine's memory, so it counts as the CPU."""
    return "training on a GPU" if device_type == "cuda" else "training on the CPU"


def machine_memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def memory_needed(manifest: Manifest, work: Work) -> int:
    """If all of its threads peak at once. `benchmarks.host_memory` sets this against measurements."""
    config, model = manifest.config, manifest.config.model
    largest = max(slot.size for slot in manifest.topology.slots)
    building = state_size(largest) + 2 * payload_size(largest, config.outer.payload)
    cached = cache_bytes(manifest.topology)
    keeping = PROGRAM_BYTES + cached + building
    if work == "keeping":
        return keeping
    stretches = 2 * (LANES + len(config.buckets)) * _stretch_bytes(config)
    data = 2 * (stretches + CACHED_FILES * _file_bytes(config)) + 24 * config.step_tokens
    uncached = max(0, 4 * model.path_parameters - cached // 2)  # a trainer keeps the shared weights in any case
    host = keeping + uncached + data
    host += HOST_BYTES_PER_PARAMETER * model.path_parameters + PROBE_BYTES_PER_PARAMETER * largest
    return host if work == "training on a GPU" else host + cpu_step_bytes(config)


def disk_needed(charter: Charter) -> int:
    """Two paths, as a trainer fetches the next while it trains the last. Logs come on top."""
    last = Phase(charter)
    config, paths, first = last.config, last.topology.paths, last.other(last.revision, last.sizes[0])
    rules = [Rules.of(last, module) for module in paths[0].modules]
    path = sum(room_for(each) + each.seed.size for each in rules)
    ahead = (LANES + len(config.buckets)) * (2 * _file_bytes(config) + 4 * _stretch_bytes(config))
    path += min(ahead, 2 * config.model.token_bytes * max(map(first.shard_tokens, range(first.paths))))
    probes = len(paths) * probe_layout(config).size_of(MAX_PROBE_SEQUENCES)
    checkpoint = CHECKPOINT_BYTES_PER_PARAMETER * config.model.path_parameters
    return min(2, len(paths)) * path + probes + checkpoint + last.manifest.index.size


def _file_bytes(config: Config) -> int:
    return max(layout_of(config, length).file_bytes for length in config.buckets)


def _stretch_bytes(config: Config) -> int:
    """The least that a stretch has; it may have twice that."""
    return max(_file_bytes(config) // STRETCHES_PER_FILE, config.step_tokens * config.model.token_bytes)


def room_for(rules: Rules) -> int:
    """Two snapshots, the updates since the older, and a few contributions for each recent commit."""
    return 2 * state_size(rules.size) + (2 * SNAPSHOT_EVERY_COMMITS + 2 * STALE_AFTER_COMMITS) * rules.payload_size
