"""How far a run is, by the logs of its modules."""

from collections.abc import Mapping

from dipaco.averaging.log import Log
from dipaco.run.phase import Phase
from dipaco.run.topology import Topology

UNTRAINED_COPIES = (
    "The run was complete before its new experts were trained, so they are untrained copies of the old ones. To train "
    "them, lengthen the run with `dipaco-peer amend DIR --set training.tokens_per_path=N`, and --resume if it has "
    "ended."
)


def phase_of(logs: Mapping[str, Log]) -> Phase:
    return next(iter(logs.values())).rules.phase


def is_complete(log: Log) -> bool:
    phase = log.rules.phase
    tokens = (log.tokens_by_path[path] for path in log.rules.shard_tokens)
    return phase.state == "ended" or min(tokens) >= phase.config.training.tokens_per_path


def has_untrained_copies(logs: Mapping[str, Log]) -> bool:
    """Whether the run is over, and some module has no commit since the split that made it."""
    phase = phase_of(logs)
    if phase.paths == phase.sizes[0] or not all(map(is_complete, logs.values())):
        return False
    return any(not log.round or log.entries[-1].body.paths < phase.paths for log in logs.values())


def least_progress(logs: Mapping[str, Log]) -> int:
    """Of any path, by the logs of all modules."""
    return min(log.tokens_by_path[path] for log in logs.values() for path in log.rules.shard_tokens)


def path_progress(topology: Topology, tokens: Mapping[str, Mapping[int, int]]) -> list[int]:
    """For each path, the least over its modules of the tokens merged from it."""
    return [
        min(tokens.get(module, {}).get(index, 0) for module in path.modules)
        for index, path in enumerate(topology.paths)
    ]
