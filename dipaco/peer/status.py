"""The facts that `status` and the dashboard show. Progress, credit and loss come from the signed logs alone."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Literal

from dipaco.averaging.log import Log
from dipaco.peer.roster import Roster, path_progress
from dipaco.run.errors import plain
from dipaco.run.manifest import Manifest
from dipaco.run.messages import Heartbeat
from dipaco.run.schema import Schema
from dipaco.run.signed import Signed

STALL_ROUNDS = 3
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
    activity: str = ""
    device: str = ""
    tokens_per_second: int = 0


class Status(Schema):
    version: Literal[1] = 1
    run: str
    complete: bool
    tokens_per_path: int
    loss: float | None
    single_copy: int
    alarms: list[str]
    paths: list[PathStatus]
    modules: list[ModuleStatus]
    peers: list[PeerStatus]


def build_status(
    run: Signed[Manifest], logs: Mapping[str, Log], roster: Roster | None = None, now: float = 0
) -> Status:
    """Without a roster it describes a folder, where nobody is online."""
    alarms = _alarms(logs, roster, now) if roster else []
    roster = roster or Roster()
    topology, target = run.body.topology, run.body.config.training.tokens_per_path
    progress = path_progress(topology, {module: log.tokens_by_path for module, log in logs.items()})
    paths = [
        PathStatus(
            name=path.name,
            tokens_merged=progress[number],
            trainers=[peer for peer, beat in roster.live.items() if beat.path == number],
            losses=_losses(logs[path.modules[0]], number),
        )
        for number, path in enumerate(topology.paths)
    ]
    latest = [path.losses[-1] for path in paths if path.losses]
    once, twice = roster.files_held()
    credit = _credit(run.body, logs)
    return Status(
        run=run.id,
        complete=min(progress) >= target,
        tokens_per_path=target,
        loss=sum(latest) / len(latest) if latest else None,
        single_copy=(once & ~twice).bit_count(),
        alarms=alarms,
        paths=paths,
        modules=[_module(log, roster) for log in logs.values()],
        peers=[_peer(run, peer, roster.live.get(peer), credit[peer]) for peer in sorted({*roster.live, *credit})],
    )


def _module(log: Log, roster: Roster) -> ModuleStatus:
    digests = {peer: holding.head.digest for peer, holding in sorted(roster.holdings(log.rules.module).items())}
    return ModuleStatus(
        name=log.rules.module, round=log.round, digest=log.head.digest, holders=list(digests), holder_digests=digests
    )


def _peer(run: Signed[Manifest], peer: str, beat: Heartbeat | None, tokens: int) -> PeerStatus:
    if beat is None:
        return PeerStatus(
            id=peer, role="organiser" if peer == run.signer else "volunteer", online=False, tokens_merged=tokens
        )
    paths = run.body.topology.paths
    return PeerStatus(
        id=peer,
        role=beat.role,
        online=True,
        path=paths[beat.path].name if beat.path is not None and beat.path < len(paths) else None,
        tokens_merged=tokens,
        activity=plain(beat.activity),
        device=plain(beat.device, 40),
        tokens_per_second=beat.tokens_per_second,
    )


def _credit(manifest: Manifest, logs: Mapping[str, Log]) -> Counter[str]:
    """A token passes through one module of each slot, and counts once all of them have merged it."""
    by_slot: list[Counter[str]] = [Counter() for _ in manifest.topology.slots]
    for module, slot in manifest.topology.modules().items():
        by_slot[slot].update(logs[module].tokens_by_key)
    return Counter({peer: min(tokens[peer] for tokens in by_slot) for peer in set[str]().union(*by_slot)})


def _losses(log: Log, path: int) -> list[float]:
    losses: list[float] = []
    for entry in reversed(log.entries):
        if own := [each.body for each in entry.inputs if each.body.path == path]:
            losses.append(sum(each.loss * each.tokens for each in own) / sum(each.tokens for each in own))
        if len(losses) == LOSS_POINTS:
            break
    return losses[::-1]


def _alarms(logs: Mapping[str, Log], roster: Roster, now: float) -> list[str]:
    if not roster.live:
        return ["No node is answering. These facts are the last that were seen."]
    by_trouble = defaultdict(list)
    for module, log in logs.items():
        holdings = roster.holdings(module)
        since_ms = [roster.live[peer].path_since_ms for peer, holding in holdings.items() if holding.feeding]
        moved_ms = max(min(since_ms, default=0), log.entries[-1].body.time_ms if log.entries else 0)
        if not holdings:
            by_trouble["No live node holds {}. Restart a node that did."].append(module)
        elif since_ms and now - moved_ms / 1000 > STALL_ROUNDS * log.rules.round_seconds:
            by_trouble["No commit for three rounds in {}, despite trainers. Check their output."].append(module)
    return [
        trouble.format(", ".join(modules[:4]) + (f" and {len(modules) - 4} more" if len(modules) > 4 else ""))
        for trouble, modules in by_trouble.items()
    ]
