"""What is wrong with a swarm as a whole, in words, and what to do about it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median_high

from dipaco.averaging.log import Log
from dipaco.averaging.rules import STALL_ROUNDS
from dipaco.peer.peer_table import PeerTable
from dipaco.run.heartbeat import Holding
from dipaco.run.keys import short
from dipaco.run.manifest import Manifest
from dipaco.storage.mirror_errors import NO_MIRROR_WORKS

NAMES_SHOWN = 4
_UNHELD = "No live node holds {}. Restart a node that did."
_STALLED = "No commit for three rounds in {}, despite trainers. See their notices, or their output."
_FORKED = "Holders of {} are on different branches. The one with more work wins once they can reach each other."


def is_mirrored(mirrors: Sequence[str], peer_table: PeerTable) -> bool:
    """The run's mirrors count as a copy of its files, unless every volunteer says that none works."""
    volunteers = [beat for beat in peer_table.live.values() if beat.role == "volunteer"]
    failing = [any(notice.startswith(NO_MIRROR_WORKS) for notice in beat.notices) for beat in volunteers]
    return bool(mirrors) and not (failing and all(failing))


def alarms_of(
    manifest: Manifest, logs: Mapping[str, Log], peer_table: PeerTable, now: float, mirrored: bool
) -> list[str]:
    if not peer_table.live:
        return ["No node is answering. These facts are the last that were seen."]
    by_trouble = defaultdict(list)
    for module, log in logs.items():
        holdings = peer_table.holdings(module)
        since_ms = [peer_table.live[peer].path_since_ms for peer, holding in holdings.items() if holding.contributing]
        moved_ms = max(min(since_ms, default=0), log.entries[-1].body.time_ms if log.entries else 0)
        if not holdings:
            by_trouble[_UNHELD].append(module)
        elif since_ms and now - moved_ms / 1000 > STALL_ROUNDS * log.rules.round_seconds:
            by_trouble[_STALLED].append(module)
        if any(_on_another_branch(holding, log) for holding in holdings.values()):
            by_trouble[_FORKED].append(module)
    alarms = [trouble.format(_listed(modules)) for trouble, modules in by_trouble.items()]
    held, _ = peer_table.file_coverage()
    count = median_high(beat.file_count for beat in peer_table.live.values())
    if not mirrored and (lost := _files_in_words(manifest, ~held & (1 << count) - 1)):
        alarms.append(f"No live node has {_listed(lost)}. Run `dipaco-peer bootstrap` on the run's folder.")
    return alarms


def single_copies(manifest: Manifest, peer_table: PeerTable, mirrored: bool) -> list[str]:
    """A line for each node that alone has something."""
    once, twice = peer_table.file_coverage()
    alone = 0 if mirrored else once & ~twice
    lines = []
    for peer, beat in sorted(peer_table.live.items()):
        modules = [module for module in sorted(beat.holdings) if len(peer_table.holdings(module)) == 1]
        if names := [*modules, *_files_in_words(manifest, int(beat.files, 16) & alone)]:
            lines.append(
                f"Only {short(peer)} has {_listed(names)}. Keep it running, or add a node with --keep-gb to spare."
            )
    return lines


def _on_another_branch(holding: Holding, log: Log) -> bool:
    return holding.head.round <= log.round and log.commit_at(holding.head.round) != holding.head.commit


def _files_in_words(manifest: Manifest, bits: int) -> list[str]:
    base = manifest.base_files()
    names = dict.fromkeys(manifest.initial_weights(), "seed weights")
    names |= {each.probe: "held-out text" for each in manifest.shards}
    names |= {manifest.validation: "held-out text", manifest.test: "held-out text", manifest.index: "the index"}
    names |= {manifest.tokenizer: "the tokenizer", manifest.router: "the router"}
    words = list(dict.fromkeys(names[blob] for number, blob in enumerate(base) if bits >> number & 1))
    shards = (bits >> len(base)).bit_count()
    return [f"{shards:,} of the data files", *words] if shards else words


def _listed(names: Sequence[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
