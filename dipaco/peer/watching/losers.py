"""Has `pull` say so when one complete history has lost to another."""

import logging
from collections.abc import Mapping
from pathlib import Path

from dipaco.averaging.log import Log, beats
from dipaco.peer.storage.replaced import COMPLETE_LOST, Kept
from dipaco.peer.swarm.roster import Roster
from dipaco.run.heartbeat import Holding
from dipaco.run.keys import short

logger = logging.getLogger(__name__)
NODES_SHOWN = 4


def tell_of_losers(path: Path, roster: Roster, logs: Mapping[str, Log], lost_here: Kept | None) -> None:
    if lost_here and lost_here.complete:
        logger.warning("%s It was the one in %s, and `dipaco-peer recover %s` has it.", COMPLETE_LOST, path, path)
    nodes = {peer for peer, beat in roster.live.items() if any(each.startswith(COMPLETE_LOST) for each in beat.notices)}
    for module, log in logs.items():
        nodes.update(peer for peer, holding in roster.holdings(module).items() if _is_rival(holding, log))
    if nodes:
        logger.warning(
            "%s This pull is of the winner. These nodes say that they have the other, for `dipaco-peer recover`: %s.",
            COMPLETE_LOST,
            ", ".join(map(short, sorted(nodes)[:NODES_SHOWN])),
        )


def _is_rival(holding: Holding, log: Log) -> bool:
    """Whether a holder says that it has another complete log, which it has yet to give up."""
    whole, head = log.rules.config.training.tokens_per_path, holding.head
    on_ours = head.round <= log.round and log.commit_at(head.round) == head.commit
    done = all(holding.tokens_by_path.get(path, 0) >= whole for path in log.rules.shard_tokens)
    return done and not on_ours and head.digest != log.head.digest and beats(log.head, head)
