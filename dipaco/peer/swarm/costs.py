"""What a run takes of a volunteer's machine and link, reckoned before anything is fetched."""

from dataclasses import dataclass
from typing import get_args

from dipaco.peer.swarm.allowance import Work, disk_needed, memory_needed
from dipaco.peer.swarm.traffic import COMFORTABLE_SHARE, Traffic
from dipaco.run.charter import Charter
from dipaco.run.config import Config
from dipaco.run.footprint import DRIVER_BYTES, Kernels, least_step_bytes
from dipaco.run.keys import Key
from dipaco.run.manifest import Manifest, Shard
from dipaco.run.signed import sign
from dipaco.run.store import Blob
from dipaco.run.topology import Topology


@dataclass(frozen=True)
class Costs:
    disk_bytes: int
    memory_bytes: dict[Work, int]
    card_bytes: int  # the least
    traffic: Traffic

    @classmethod
    def of(cls, charter: Charter) -> "Costs":
        manifest = charter.manifests[-1]
        config, memory = manifest.config, {work: memory_needed(manifest, work) for work in get_args(Work)}
        card = DRIVER_BYTES + least_step_bytes(config, Kernels(mixed=True))
        return cls(disk_needed(charter), memory, card, Traffic.of(manifest))

    def in_words(self, work: Work, keep_bytes: int) -> str:
        card = f", at least {self.card_bytes / 1e9:.1f} GB of the GPU's" if work == "training on a GPU" else ""
        return (
            f"This run takes about {self.memory_bytes[work] / 1e9:,.1f} GB of memory{card}, and "
            f"{self.disk_bytes / 1e9:,.2f} GB of disk, with up to {keep_bytes / 1e9:,.2f} more that is kept for "
            f"others. {self.traffic} That is {self.traffic.mbit / 8e3 * 86_400:,.1f} GB a day each way."
        )

    def too_slow_at(self, mbit: float) -> str | None:
        if mbit >= (wanted := self.traffic.mbit / COMFORTABLE_SHARE):
            return None
        return f"With a cap of {mbit:g} Mbit/s, work may come too late to count. This run wants {wanted:,.1f}."


def draft_of(config: Config, topology: Topology) -> Charter:
    """A run with these settings and an epoch of data, as far as sizes go. It has no files."""

    def blob(size: int = 1) -> Blob:
        return Blob(id="0" * 64, size=size)

    manifest = Manifest(
        created_ms=0,
        config=config,
        topology=topology,
        seeds=tuple(blob(4 * slot.size) for slot in topology.slots),
        tokenizer=blob(),
        router=blob(),
        validation=blob(),
        test=blob(),
        index=blob(),
        shards=(Shard(documents=1, tokens=config.training.tokens_per_path, probe=blob()),) * len(topology.paths),
    )
    return Charter(sign(Key.generate(), manifest))
