"""The facts that `status` and the dashboard show. Progress, credit and loss come from the signed logs alone."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

from dipaco.averaging.log import Log
from dipaco.monitoring.alarms import describe, is_mirrored, single_copies, swarm_alarms, training_alarms
from dipaco.monitoring.history import CurvePoint, History, held_out_losses, perplexity
from dipaco.peer.peer_table import PeerTable, lifetime_seconds
from dipaco.run.errors import plain
from dipaco.run.heartbeat import MAX_LINE, Heartbeat, Reach
from dipaco.run.phase import Phase
from dipaco.run.policy import RunState
from dipaco.run.schema import Schema
from dipaco.storage.progress import Credit, credit_table, describe_shape, path_progress, phase_of

LOSS_POINTS = 64


class ModuleStatus(Schema):
    name: str
    round: int
    digest: str
    slot: int
    trainers: int
    holders: list[str]
    holder_digests: dict[str, str]  # what each holder last said that it has


class PathStatus(Schema):
    name: str
    tokens_merged: int  # with its share of those before a split
    target_tokens: int
    modules: list[str]
    trainers: list[str]
    held_out_perplexity: float | None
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
    upload_mbit: float = 0  # the mean since it started
    download_mbit: float = 0


class Split(Schema):
    tokens_per_path: int  # that every present path must have
    paths: int


class Status(Schema):
    version: Literal[1] = 1
    run: str
    complete: bool
    diverged: bool = False  # held-out loss is clearly worse than at a milestone
    best_milestone: int = 0
    state: RunState
    revision: int
    milestones: int  # that every module has passed
    splits: list[Split]  # those that are scheduled
    shape: str | None = None  # what a run that chooses its own has chosen, and why
    tokens_per_path: int  # the mean of their targets
    loss: float | None
    held_out_perplexity: float | None
    curve: list[CurvePoint]
    tokens_per_second: int | None  # merged, lately
    seconds_left: int | None
    single_copy: int
    single_copies: list[str]  # the modules and files that only one live node has, in words
    alarms: list[str]
    mirrors: list[str]  # those that the run names
    paths: list[PathStatus]
    modules: list[ModuleStatus]
    peers: list[PeerStatus]
    credit: list[Credit]


def build_status(
    logs: Mapping[str, Log], peer_table: PeerTable | None = None, now: float = 0, history: History | None = None
) -> Status:
    """Return a run's status, as `status --json` prints it. Without a peer table, nobody is online."""
    phase = phase_of(logs)
    mirrors, topology, target = phase.policy.mirrors, phase.topology, phase.config.training.tokens_per_path
    mirrored = peer_table is not None and is_mirrored(mirrors, peer_table)
    alarms = swarm_alarms(logs, peer_table, now, mirrored) if peer_table else []
    history = (history or History()).follow(logs)
    health = history.health.read(logs)
    alarms += training_alarms(logs, health)
    speed = history.tokens_per_second(now, phase.config.training.round_seconds) if peer_table else None
    peer_table, curve, held_out = (
        peer_table or PeerTable(phase),
        history.curve(phase.paths),
        held_out_losses(history.path_rounds),
    )
    losses = defaultdict(list)
    for path_round in history.path_rounds:
        if path_round.loss is not None:
            losses[path_round.path].append(path_round.loss)
    progress = path_progress(topology, {module: log.tokens_by_path for module, log in logs.items()})
    paths = [
        PathStatus(
            name=path.name,
            tokens_merged=phase.tokens_at(number, progress[number]),
            target_tokens=phase.tokens_at(number, target),
            trainers=sorted(peer for peer, beat in peer_table.live.items() if beat.path == number),
            losses=losses[number][-LOSS_POINTS:],
            modules=list(path.modules),
            held_out_perplexity=perplexity(held_out[number]) if number in held_out else None,
        )
        for number, path in enumerate(topology.paths)
    ]
    latest = [path.losses[-1] for path in paths if path.losses]
    once, twice = peer_table.file_coverage()
    credit = credit_table(topology, logs)
    left = sum(max(0, path.target_tokens - path.tokens_merged) for path in paths) if phase.state == "running" else 0
    return Status(
        run=phase.policy.run.id,
        complete=min(progress) >= target or phase.state == "ended",
        diverged=health.diverged,
        best_milestone=health.best,
        state=phase.state,
        revision=phase.revision,
        milestones=min(len(log.milestones) for log in logs.values()),
        splits=[Split(tokens_per_path=tokens, paths=count) for tokens, count in phase.splits_ahead],
        shape=describe_shape(logs),
        tokens_per_path=target,
        loss=sum(latest) / len(latest) if latest else None,
        held_out_perplexity=curve[-1].held_out_perplexity if curve else None,
        curve=curve,
        tokens_per_second=round(speed) if speed and left else None,
        seconds_left=round(left / speed) if speed and left else None,
        single_copy=(once & ~twice).bit_count(),
        single_copies=[describe(each, phase.manifest) for each in single_copies(phase.manifest, peer_table, mirrored)],
        alarms=[describe(each, phase.manifest) for each in alarms],
        mirrors=list(mirrors),
        paths=paths,
        modules=[_module(log, peer_table) for log in logs.values()],
        peers=_peers(phase, peer_table, credit),
        credit=credit,
    )


def _module(log: Log, peer_table: PeerTable) -> ModuleStatus:
    digests = {peer: holding.head.digest for peer, holding in sorted(peer_table.holdings(log.rules.module).items())}
    return ModuleStatus(
        name=log.rules.module,
        round=log.round,
        digest=log.head.digest,
        slot=log.rules.phase.modules[log.rules.module],
        trainers=sum(each.contributing for each in peer_table.holdings(log.rules.module).values()),
        holders=list(digests),
        holder_digests=digests,
    )


def _peers(phase: Phase, peer_table: PeerTable, credit: list[Credit]) -> list[PeerStatus]:
    revoked = phase.policy.revoked
    beats, owners = peer_table.departed() | peer_table.live, {key: row for row in credit for key in row.keys}
    banned_by = defaultdict(list)
    for peer, beat in sorted(peer_table.live.items()):
        for key in (key for key, doubt in beat.doubts.items() if doubt != "suspect"):
            banned_by[key].append(peer)
    peers = []
    banned = {key for key, nodes in banned_by.items() if len(nodes) > 1}  # one node alone could list any number
    for peer in sorted({*beats, *owners, *banned}):
        row = owners.get(peer)
        standing = {
            "name": row.name if row else "",
            "revoked": peer in revoked or bool(row and row.owner in revoked),
            "shunned_by": tuple(banned_by[peer]),
        }
        peers.append(_peer(phase, peer, beats.get(peer), row.keys[peer] if row else 0).model_copy(update=standing))
    return peers


def _peer(phase: Phase, peer: str, beat: Heartbeat | None, tokens: int) -> PeerStatus:
    if beat is None:
        return PeerStatus(
            id=peer,
            role="organiser" if peer == phase.policy.run.signer else "volunteer",
            online=False,
            tokens_merged=tokens,
        )
    paths, online = phase.topology.paths, beat.stage != "gone"
    seconds_up = max(1, (beat.expires_ms - beat.started_ms) / 1000 - lifetime_seconds(phase.config))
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
        upload_mbit=8e-6 * beat.sent_bytes / seconds_up,
        download_mbit=8e-6 * beat.received_bytes / seconds_up,
    )
