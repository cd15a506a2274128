"""Turns a node's view of the swarm into the inputs of path choice, and notices when the run is complete."""

import time
from collections import defaultdict

from dipaco.averaging.log import Log, beats
from dipaco.averaging.rules import PATIENCE_ROUNDS, Rules
from dipaco.peer.contact import fetch_best_log
from dipaco.peer.node import Node
from dipaco.peer.path_choice import PathView
from dipaco.peer.roster import path_progress
from dipaco.run.schema import hash_of


class Planner:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._topology = node.folder.topology
        self._target = node.folder.config.training.tokens_per_path
        self._data_bits = [
            sum({1 << node.file_numbers[file.blob] for file in files}) for files in node.folder.index.paths
        ]

    def views(self) -> list[PathView]:
        node = self._node
        trainers = defaultdict(list)
        for peer, beat in sorted(node.roster.live.items(), key=lambda pair: (pair[1].path_since_ms, hash_of(pair[0]))):
            trainers[beat.path].append(peer)
        files, _ = node.roster.files_held()
        out_of_reach = {module for module in self._topology.modules() if not node.can_hold(module)}
        out_of_reach |= {
            module for module, held in node.modules.items() if held.holder.cut_off(time.time()) and not held.training
        }
        return [
            PathView(
                number=number,
                tokens_left=self._target - tokens,
                trainers=tuple(trainers[number]),
                held_share=sum(module in node.modules for module in path.modules) / len(path.modules),
                obstacle=self._obstacle(number, out_of_reach, files),
            )
            for number, (path, tokens) in enumerate(zip(self._topology.paths, self.progress(), strict=True))
        ]

    def progress(self) -> list[int]:
        """From our own logs, and from heartbeats where they are ahead or we hold none."""
        node, tokens = self._node, {}
        for module in self._topology.modules():
            best = next(iter(node.roster.holdings(module).values()), None)
            ours = node.modules[module].holding() if module in node.modules else None
            if holding := best if not ours or (best and beats(best.head, ours.head)) else ours:
                tokens[module] = holding.tokens_by_path
        return path_progress(self._topology, tokens)

    async def is_complete(self) -> bool:
        """Heartbeats raise the question, and signed logs settle it."""
        node, tokens = self._node, {}
        if min(self.progress()) < self._target:
            return False
        for module in self._topology.modules():
            held = node.modules.get(module)
            known = held.holder.log if held else Log(Rules.of(node.folder.signed, module))
            tokens[module] = (await fetch_best_log(node.network, node.roster, known)).tokens_by_path
        return min(path_progress(self._topology, tokens)) >= self._target

    def held_paths_fall_short(self) -> bool:
        logs = (held.holder.log for held in self._node.modules.values() if held.holder.current)
        return any(log.tokens_by_path[path] < self._target for log in logs for path in log.rules.shard_tokens)

    def heads_confirmed(self) -> bool:
        """Nothing more is on its way, and a bootstrap node has our heads or, with none, every other holder does."""
        node = self._node
        lasting = node.roster.bootstrap_nodes()
        if not lasting and any(beat.stage != "complete" for beat in node.roster.live.values()):
            return False  # they may need our logs to see that the run is over
        for module, held in node.modules.items():
            holdings = node.roster.holdings(module)
            agreeing = {peer for peer, holding in holdings.items() if holding.head == held.holder.log.head}
            confirmed = agreeing.intersection(lasting) if lasting else agreeing >= holdings.keys() - {node.id}
            if not confirmed or held.feeding or any(holding.feeding for holding in holdings.values()):
                return False
        return True

    def _obstacle(self, number: int, out_of_reach: set[str], files: int) -> str | None:
        path = self._topology.paths[number]
        if module := next((module for module in path.modules if module in out_of_reach), None):
            seconds = PATIENCE_ROUNDS * self._node.folder.config.training.round_seconds
            return f"no node in reach has {module}; after {seconds:.0f} s it goes on from the best state in reach"
        if self._data_bits[number] & ~files:
            return f"no live node has all the data of path {path.name}; a bootstrap node with the shards must return"
        return None
