"""A reshard takes effect only once somebody serves its files. Until then the swarm keeps to an earlier revision."""

from collections.abc import Iterable

from dipaco.run.charter import Charter
from dipaco.run.heartbeat import Heartbeat


def revisions_in_use(charter: Charter, heartbeats: Iterable[Heartbeat]) -> list[int]:
    """For each set of shards that a live node says it is on, the last revision that has them. The latest first."""
    last = {each.index: number for number, each in enumerate(charter.manifests)}
    known = (beat.revision for beat in heartbeats if beat.revision < len(charter.manifests))
    return sorted({last[charter.manifests[revision].index] for revision in known}, reverse=True)


def revision_in_use(charter: Charter, heartbeats: Iterable[Heartbeat]) -> int:
    """With nobody in sight, the latest of all."""
    return max(revisions_in_use(charter, heartbeats), default=len(charter.revisions))
