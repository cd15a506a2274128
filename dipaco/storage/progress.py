"""What follows from a run's logs alone: its progress, its milestones and each owner's credit."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.run.auto_shape import LATEST_SHARE, describe_plan
from dipaco.run.certificates import open_certificate
from dipaco.run.errors import DipacoError, plain
from dipaco.run.heartbeat import Heartbeat
from dipaco.run.phase import Phase
from dipaco.run.schema import Schema
from dipaco.run.store import Store
from dipaco.run.topology import Topology

UNTRAINED_COPIES = (
    "The run was complete before its new experts were trained, so they are untrained copies of the old ones. To train "
    "them, lengthen the run with `dipaco-peer amend DIR --set training.tokens_per_path=N`, and --resume if it has "
    "ended."
)
NOT_KEPT = "Only `train` and bootstrap nodes with --keep-gb to spare keep milestones, so try a later one"


def phase_of(logs: Mapping[str, Log]) -> Phase:
    return next(iter(logs.values())).rules.phase


def is_complete(log: Log) -> bool:
    phase = log.rules.phase
    tokens = (log.tokens_by_path[path] for path in log.rules.shard_tokens)
    return phase.state == "ended" or min(tokens) >= phase.config.training.tokens_per_path


def has_untrained_copies(logs: Mapping[str, Log]) -> bool:
    """Return whether the run is over, and some module has no commit since the split that made it."""
    phase = phase_of(logs)
    if phase.paths == phase.sizes[0] or not all(map(is_complete, logs.values())):
        return False
    return any(not log.round or log.entries[-1].body.paths < phase.paths for log in logs.values())


def least_progress(logs: Mapping[str, Log]) -> int:
    """Return the fewest tokens that any of these logs has of any path."""
    return min(log.tokens_by_path[path] for log in logs.values() for path in log.rules.shard_tokens)


def paths_due(logs: Mapping[str, Log], elsewhere: int = 1) -> int:
    """Return how many paths the run should have, by these logs and by how many some node has `elsewhere`."""
    chosen = max(elsewhere, *(log.tally.shape.paths for log in logs.values()))
    return phase_of(logs).paths_due(least_progress(logs), chosen)


def deepest_split(
    phase: Phase, logs: Mapping[str, Log], live: Mapping[str, Heartbeat], initial: Collection[str]
) -> int:
    """Return the most paths that a node has split into. A complete run is final, unless an initial peer has more.

    Logs alone can't tell: the commits that chose a deeper split may have lost a fork in every module that we know.
    """
    is_final = all(module in logs and is_complete(logs[module]) for module in phase.modules)
    claims = (beat.paths for peer, beat in live.items() if not is_final or peer in initial)
    return max((paths for paths in claims if paths in phase.sizes), default=1)


def describe_shape(logs: Mapping[str, Log]) -> str | None:
    """Say what shape the run has chosen or may choose, and why. None if its organiser has fixed the shape."""
    phase = phase_of(logs)
    if not (tree := phase.tree) or not phase.manifest.prepared:
        return describe_plan(phase.manifest.config)
    shape = max((log.tally.shape for log in logs.values()), key=lambda each: (each.paths, each.crowd))
    crowd = f"about {shape.crowd:,} volunteer{'s' * (shape.crowd != 1)}"
    if phase.paths > 1:
        why = f"{crowd} were training, and its text has {tree.sizes[-1]} kinds"
        if tree.size_for(shape.crowd) != phase.paths:
            why = "some node had split so far, and the others followed"
        why = "the organiser asked for it" if tree.ordered == phase.paths else why
        return f"It split into {phase.paths} paths: {why}."
    if phase.state == "ended":
        return "It ended as one path."
    if tree.ordered > 1:
        at = phase.manifest.config.growth.at[0]
        return f"It splits into {tree.ordered} paths at {at:.0%} of its tokens: the organiser asked for it."
    if least_progress(logs) > LATEST_SHARE * phase.config.training.tokens_per_path > phase.earliest_split:
        return f"It stays one path: a split takes {tree.least_crowd} volunteers, and fewer came in time."
    lately = f" Lately it has had {crowd}." * bool(shape.crowd)
    return f"{describe_plan(phase.manifest.config)}{lately}"


def path_progress(topology: Topology, tokens: Mapping[str, Mapping[int, int]]) -> list[int]:
    """Return each path's progress: the least over its modules of the tokens merged from it."""
    return [
        min(tokens.get(module, {}).get(index, 0) for module in path.modules)
        for index, path in enumerate(topology.paths)
    ]


def at_milestone(logs: Mapping[str, Log], number: int) -> dict[str, Log]:
    """Return the logs at a milestone. 0 is the seed model, and one from before a split has the modules of that time."""
    if number > (passed := min(len(log.milestones) for log in logs.values())):
        raise DipacoError(f"The run hasn't reached milestone {number:,}. Give one from 0, the seed model, to {passed}.")
    chains = {module: log.entries[: log.milestones[number - 1] if number else 0] for module, log in logs.items()}
    now = phase_of(logs)
    then = now.other(now.revision, max([now.sizes[0], *(chain[-1].body.paths for chain in chains.values() if chain)]))
    return {module: Log(Rules.of(then, module)).extended(chains[module]) for module in then.modules}


def stored_milestones(store: Store, logs: Iterable[Log]) -> dict[int, tuple[int, ...]]:
    """Return each milestone at which all these modules can be rebuilt here, with their rounds."""
    logs = list(logs)
    return {
        number: rounds
        for number, rounds in enumerate(zip(*(log.milestones for log in logs), strict=False), 1)
        if all(store.has(blob) for log, round in zip(logs, rounds, strict=True) for blob in log.blobs_for(round))
    }


class Credit(Schema):
    owner: str  # a key without a certificate is its own
    name: str
    tokens: int
    keys: dict[str, int]


def credit_table(topology: Topology, logs: Mapping[str, Log]) -> list[Credit]:
    """Return each owner's credit, the most first.

    A key's owner, and an owner's name, are from the latest certificate.
    """
    filed = sorted(
        (certificate.sequence, certificate.text) for log in logs.values() for certificate in log.certificates.values()
    )
    members = [open_certificate(text) for _, text in filed]
    owners, names = {each.key: each.owner for each in members}, {each.owner: each.name for each in members if each.name}
    by_owner: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for key, tokens in sorted(_tokens_by_key(topology, logs).items()):
        by_owner[owners.get(key, key)][key] = tokens
    table = [
        Credit(owner=owner, name=plain(names.get(owner, "")), tokens=sum(keys.values()), keys=keys)
        for owner, keys in by_owner.items()
    ]
    return sorted(table, key=lambda each: (-each.tokens, each.owner))


def _tokens_by_key(topology: Topology, logs: Mapping[str, Log]) -> dict[str, int]:
    """Return each key's tokens. A token passes through one module of each slot, and counts once all have merged it."""
    by_slot: list[Counter[str]] = [Counter() for _ in topology.slots]
    for module, slot in topology.modules().items():
        by_slot[slot].update(logs[module].tokens_by_key)
    return {key: min(tokens[key] for tokens in by_slot) for key in set[str]().union(*by_slot)}
