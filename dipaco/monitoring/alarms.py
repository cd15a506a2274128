"""What is wrong with a swarm as a whole. The functions that find trouble return typed alarms; `describe` words them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from statistics import median_high

from dipaco.averaging.log import Log
from dipaco.averaging.rules import STALL_ROUNDS
from dipaco.peer.peer_table import PeerTable
from dipaco.run.heartbeat import Holding
from dipaco.run.keys import short
from dipaco.run.manifest import Manifest
from dipaco.storage.divergence import Health
from dipaco.storage.mirror_errors import says_no_mirror_works
from dipaco.storage.progress import UNTRAINED_COPIES, has_untrained_copies, phase_of

NAMES_SHOWN = 4


class AlarmKind(Enum):
    NOBODY_ANSWERS = auto()
    UNHELD = auto()
    STALLED = auto()
    FORKED = auto()
    FILES_LOST = auto()
    BASE_LOST = auto()
    SINGLE_COPY = auto()
    DIVERGED = auto()
    UNTRAINED_COPIES = auto()


@dataclass(frozen=True)
class Alarm:
    kind: AlarmKind
    modules: tuple[str, ...] = ()
    files: int = 0  # a bit for each of the run's files, as in a heartbeat
    peer: str = ""  # that has the single copy
    base: bool = False  # that peer alone has a file of the base
    health: Health | None = None  # of a run that has diverged


def is_mirrored(mirrors: Sequence[str], peer_table: PeerTable) -> bool:
    """Return whether the run's mirrors count as a copy of its files: not if every volunteer says that none works."""
    volunteers = [beat for beat in peer_table.live.values() if beat.role == "volunteer"]
    failing = [any(map(says_no_mirror_works, beat.notices)) for beat in volunteers]
    return bool(mirrors) and not (failing and all(failing))


def swarm_alarms(logs: Mapping[str, Log], peer_table: PeerTable, now: float, mirrored: bool) -> list[Alarm]:
    """Find the modules and files that the live nodes lack, or don't advance, or disagree on."""
    if not peer_table.live:
        return [Alarm(AlarmKind.NOBODY_ANSWERS)]
    by_kind = defaultdict(list)
    for module, log in logs.items():
        holdings = peer_table.holdings(module)
        since_ms = [peer_table.live[peer].path_since_ms for peer, holding in holdings.items() if holding.contributing]
        moved_ms = max(min(since_ms, default=0), log.entries[-1].body.time_ms if log.entries else 0)
        if not holdings:
            by_kind[AlarmKind.UNHELD].append(module)
        elif since_ms and now - moved_ms / 1000 > STALL_ROUNDS * log.rules.round_seconds:
            by_kind[AlarmKind.STALLED].append(module)
        if any(_on_another_branch(holding, log) for holding in holdings.values()):
            by_kind[AlarmKind.FORKED].append(module)
    alarms = [Alarm(kind, tuple(modules)) for kind, modules in by_kind.items()]
    held, _ = peer_table.file_coverage()
    count = median_high(beat.file_count for beat in peer_table.live.values())
    if not mirrored and (lost := ~held & (1 << count) - 1):
        alarms.append(Alarm(AlarmKind.FILES_LOST, files=lost))
    if _base_only_on_nodes(phase_of(logs).manifest, mirrored) & ~peer_table.base_coverage()[0]:
        alarms.append(Alarm(AlarmKind.BASE_LOST))
    return alarms


def training_alarms(logs: Mapping[str, Log], health: Health) -> list[Alarm]:
    """Find what the logs alone show to be wrong with the model."""
    alarms = [Alarm(AlarmKind.DIVERGED, health=health)] if health.diverged else []
    return [*alarms, Alarm(AlarmKind.UNTRAINED_COPIES)] if has_untrained_copies(logs) else alarms


def single_copies(manifest: Manifest, peer_table: PeerTable, mirrored: bool) -> list[Alarm]:
    """Return an alarm for each node that alone has some module or file."""
    once, twice = peer_table.file_coverage()
    alone = 0 if mirrored else once & ~twice
    of_the_base = _base_only_on_nodes(manifest, mirrored) & ~peer_table.base_coverage()[1]
    alarms = []
    for peer, beat in sorted(peer_table.live.items()):
        modules = tuple(module for module in sorted(beat.holdings) if len(peer_table.holdings(module)) == 1)
        files, base = int(beat.files, 16) & alone, bool(int(beat.base_files, 16) & of_the_base)
        if modules or files or base:
            alarms.append(Alarm(AlarmKind.SINGLE_COPY, modules, files, peer, base))
    return alarms


def describe(alarm: Alarm, manifest: Manifest) -> str:
    """Say what is wrong, and what to do about it."""
    names = _listed([*["the base model"] * alarm.base, *alarm.modules, *_files_in_words(manifest, alarm.files)])
    match alarm.kind:
        case AlarmKind.NOBODY_ANSWERS:
            return "No node is answering. These facts are the last that were seen."
        case AlarmKind.UNHELD:
            return f"No live node holds {names}. Restart a node that did."
        case AlarmKind.STALLED:
            return f"No commit for three rounds in {names}, despite trainers. See their notices, or their output."
        case AlarmKind.FORKED:
            outlook = "The one with more work wins once they can reach each other."
            return f"Holders of {names} are on different branches. {outlook}"
        case AlarmKind.FILES_LOST:
            return f"No live node has {names}. Run `dipaco-peer bootstrap` on the run's folder."
        case AlarmKind.BASE_LOST:
            return (
                "No live node has all of the base model, so no newcomer can train. Run `dipaco-peer bootstrap` on the "
                "run's folder, or restart a volunteer."
            )
        case AlarmKind.SINGLE_COPY:
            return f"Only {short(alarm.peer)} has {names}. Keep it running, or add a node with --keep-gb to spare."
        case AlarmKind.DIVERGED:
            assert alarm.health and alarm.health.warning
            return alarm.health.warning
        case AlarmKind.UNTRAINED_COPIES:
            return UNTRAINED_COPIES


def _base_only_on_nodes(manifest: Manifest, mirrored: bool) -> int:
    """Return a bit for each file of the base that neither the hub nor a mirror has."""
    return (1 << len(base.weights)) - 1 if (base := manifest.base) and not base.hub and not mirrored else 0


def _on_another_branch(holding: Holding, log: Log) -> bool:
    return holding.head.round <= log.round and log.commit_at(holding.head.round) != holding.head.commit


def _files_in_words(manifest: Manifest, bits: int) -> list[str]:
    common = manifest.common_files()
    names = dict.fromkeys(manifest.initial_weights(), "seed weights")
    names |= {each.probe: "held-out text" for each in manifest.shards}
    names |= dict.fromkeys(manifest.held_out_splits(), "held-out text") | {manifest.index: "the index"}
    names |= {manifest.tokenizer: "the tokenizer", manifest.router: "the router"}
    words = list(dict.fromkeys(names[blob] for number, blob in enumerate(common) if bits >> number & 1))
    shards = (bits >> len(common)).bit_count()
    return [f"{shards:,} of the data files", *words] if shards else words


def _listed(names: Sequence[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
