"""The facts that `status` and the dashboard show. Progress, credit and loss come from the signed logs alone."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

from dipaco.averaging.log import Log
from dipaco.peer.alarms import alarms_of, is_mirrored, single_copies
from dipaco.peer.credit import Credit, credit_table
from dipaco.peer.roster import Roster, path_progress, phase_of
from dipaco.run.errors import plain
from dipaco.run.heartbeat import MAX_LINE, Heartbeat, Reach
from dipaco.run.phase import Phase
from dipaco.run.revision import RunState
from dipaco.run.schema import Schema

LOSS_POINTS = 64


class ModuleStatus(Schema):
    name: str
    round: int
    digest: str
    holders: list[str]
    holder_digests: dict[str, str]  # what each holder last said that it has


class PathStatus(Schema):
    name: str
    tokens_merged: int
    trainers: list[str]
    losses: list[float]  # training loss of its latest rounds, oldest first


class PeerStatus(Schema):
    id: str
    role: Literal["volunteer", "bootstrap", "organiser"]
    online: bool
    path: str | None = None
    tokens_merged: int
    name: str = ""
    revoked: bool = False
    shunned_by: tuple[str, ...] = ()
    activity: str = ""
    device: str = ""
    tokens_per_second: int = 0
    tokens_lost: int = 0  # since it started
    notices: tuple[str, ...] = ()
    reach: Reach | None = None
    addresses: tuple[str, ...] = ()
    sent_bytes: int = 0
    received_bytes: int = 0


class Split(Schema):
    tokens_per_path: int  # that every present path must have
    paths: int


class Status(Schema):
    version: Literal[1] = 1
    run: str
    complete: bool
    state: RunState
    revision: int
    milestones: int  # that every module has passed
    splits: list[Split]  # those to come
    tokens_per_path: int
    loss: float | None
    single_copy: int
    single_copies: list[str]  # the modules and files that only one live node has, in words
    alarms: list[str]
    mirrors: list[str]  # those that the run names
    paths: list[PathStatus]
    modules: list[ModuleStatus]
    peers: list[PeerStatus]
    credit: list[Credit]


def build_status(logs: Mapping[str, Log], roster: Roster | None = None, now: float = 0) -> Status:
    """Without a roster it describes a folder, where nobody is online."""
    phase = phase_of(logs)
    mirrors, topology, target = phase.charter.mirrors, phase.topology, phase.config.training.tokens_per_path
    mirrored = roster is not None and is_mirrored(mirrors, roster)
    alarms = alarms_of(phase.manifest, logs, roster, now, mirrored) if roster else []
    roster = roster or Roster(phase)
    progress = path_progress(topology, {module: log.tokens_by_path for module, log in logs.items()})
    paths = [
        PathStatus(
            name=path.name,
            tokens_merged=progress[number],
            trainers=sorted(peer for peer, beat in roster.live.items() if beat.path == number),
            losses=_losses(logs[path.modules[0]], number),
        )
        for number, path in enumerate(topology.paths)
    ]
    latest = [path.losses[-1] for path in paths if path.losses]
    once, twice = roster.files_held()
    credit = credit_table(topology, logs)
    return Status(
        run=phase.charter.run.id,
        complete=min(progress) >= target or phase.state == "ended",
        state=phase.state,
        revision=phase.revision,
        milestones=min(len(log.milestones) for log in logs.values()),
        splits=[Split(tokens_per_path=tokens, paths=count) for tokens, count in phase.splits_ahead],
        tokens_per_path=target,
        loss=sum(latest) / len(latest) if latest else None,
        single_copy=(once & ~twice).bit_count(),
        single_copies=single_copies(phase.manifest, roster, mirrored),
        alarms=alarms,
        mirrors=list(mirrors),
        paths=paths,
        modules=[_module(log, roster) for log in logs.values()],
        peers=_peers(phase, roster, credit),
        credit=credit,
    )


def _module(log: Log, roster: Roster) -> ModuleStatus:
    digests = {peer: holding.head.digest for peer, holding in sorted(roster.holdings(log.rules.module).items())}
    return ModuleStatus(
        name=log.rules.module, round=log.round, digest=log.head.digest, holders=list(digests), holder_digests=digests
    )


def _peers(phase: Phase, roster: Roster, credit: list[Credit]) -> list[PeerStatus]:
    revoked = phase.charter.revoked
    beats, owners = roster.departed() | roster.live, {key: row for row in credit for key in row.keys}
    shunners = defaultdict(list)
    for peer, beat in sorted(roster.live.items()):
        for key in (key for key, doubt in beat.doubts.items() if doubt != "suspect"):
            shunners[key].append(peer)
    peers = []
    outcasts = {key for key, nodes in shunners.items() if len(nodes) > 1}  # one node alone could list any number
    for peer in sorted({*beats, *owners, *outcasts}):
        row = owners.get(peer)
        standing = {
            "name": row.name if row else "",
            "revoked": peer in revoked or bool(row and row.owner in revoked),
            "shunned_by": tuple(shunners[peer]),
        }
        peers.append(_peer(phase, peer, beats.get(peer), row.keys[peer] if row else 0).model_copy(update=standing))
    return peers


def _peer(phase: Phase, peer: str, beat: Heartbeat | None, tokens: int) -> PeerStatus:
    if beat is None:
        return PeerStatus(
            id=peer,
            role="organiser" if peer == phase.charter.run.signer else "volunteer",
            online=False,
            tokens_merged=tokens,
        )
    paths, online = phase.topology.paths, beat.stage != "gone"
    return PeerStatus(
        id=peer,
        role=beat.role,
        online=online,
        path=paths[beat.path].name if online and beat.path is not None and beat.path < len(paths) else None,
        tokens_merged=tokens,
        activity=plain(beat.activity),
        device=plain(beat.device, 40),
        tokens_per_second=beat.tokens_per_second if online else 0,
        tokens_lost=beat.tokens_lost,
        notices=tuple(plain(each, MAX_LINE) for each in beat.notices),
        reach=beat.reach,
        addresses=tuple(plain(each, MAX_LINE) for each in beat.addresses),
        sent_bytes=beat.sent_bytes,
        received_bytes=beat.received_bytes,
    )


def _losses(log: Log, path: int) -> list[float]:
    losses: list[float] = []
    for entry in reversed(log.entries if log.tokens_by_path[path] else ()):
        if own := [each.body for each in entry.contributions if each.body.path == path]:
            losses.append(sum(each.loss * each.tokens for each in own) / sum(each.tokens for each in own))
        if losses and entry.body.round <= log.round - LOSS_POINTS + 1:
            break
    return losses[::-1]
