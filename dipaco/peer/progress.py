"""Turns a node's view of the swarm into the inputs of path choice, and notices when the run is complete."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property

from dipaco.averaging.log import Log, head_order, outranks
from dipaco.averaging.rules import PATIENCE_ROUNDS, Rules
from dipaco.peer.node import Node
from dipaco.peer.path_choice import PathView, in_order_of_stay, relative_speed
from dipaco.peer.rpc_client import fetch_best_log
from dipaco.run.cells import Cell
from dipaco.storage.progress import path_progress


class Planner:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._topology = node.folder.topology
        self._target = node.folder.phase.target
        self._patience = PATIENCE_ROUNDS * node.folder.config.training.round_seconds
        rules = Rules.of(node.folder.phase, next(iter(node.folder.modules)))
        self._useful_crowd = rules.useful_tokens / rules.config.round_tokens
        self._passed_over: dict[int, float] = {}
        self._unbacked_since: dict[str, float] = {}  # peers that call a module finished, and show no such log

    @cached_property
    def _data_bits(self) -> list[int]:
        numbers, index, phase = self._node.file_numbers, self._node.folder.index, self._node.folder.phase
        return [
            sum({1 << numbers[blob.id] for shard in phase.shards_of(path) for blob in index.files_of(shard)})
            for path in range(phase.paths)
        ]

    def views(self, under_way: int | None, our_speed: int) -> list[PathView]:
        """Only while the node sees the whole run."""
        node, now = self._node, self._node.host.clock()
        trainers = defaultdict[int | None, dict[str, int]](dict)
        for peer, beat in sorted(node.peer_table.live.items(), key=lambda pair: (pair[1].path_since_ms, pair[0])):
            if not node.reputation.is_doubted(peer):  # so that somebody comes to watch its modules
                trainers[beat.path][peer] = our_speed if peer == node.id else beat.tokens_per_second
        files = None if node.placement.crowded or node.mirrors.usable else node.peer_table.files_held()[0]
        out_of_reach = {module for module in node.folder.modules if not node.can_hold(module)}
        out_of_reach |= {
            module for module, held in node.modules.items() if held.holder.cut_off(now) and not held.training
        }
        crowds = {module: self._crowds(module) for module in node.folder.modules}
        return [
            PathView(
                number=number,
                tokens_left=self._target - tokens,
                trainers=in_order_of_stay(trainers[number]),
                held_share=sum(module in node.modules for module in path.modules) / len(path.modules),
                obstacle=self._obstacle(number, out_of_reach, files),
                unseen=max(0, min(crowds[module].get(number, 0) for module in path.modules) - len(trainers[number])),
                under_way=number == under_way,
                shortfall=sum(1 - relative_speed(speed, our_speed) for speed in trainers[number].values()),
                useful_crowd=self._useful_crowd,
            )
            for number, (path, tokens) in enumerate(zip(self._topology.paths, self.progress(), strict=True))
        ]

    def progress(self) -> list[int]:
        """From our own logs, and from heartbeats where they are ahead or we hold none."""
        node, tokens = self._node, dict[str, Mapping[int, int]]()
        doubted = {peer for peer, since in self._unbacked_since.items() if node.host.clock() > since + self._patience}
        for module in node.folder.modules:
            holdings = node.peer_table.holdings(module)
            claimants = (peer for peer in holdings if peer not in doubted)
            best = max(claimants, key=lambda peer: head_order(holdings[peer].head), default=None)
            ours = node.modules[module].holder.log if module in node.modules else None
            if best and (not ours or outranks(holdings[best].head, ours.head)):
                tokens[module] = self._claimed_by(best, module)
            elif ours:
                tokens[module] = ours.tokens_by_path
        return path_progress(self._topology, tokens)

    def pass_over(self, path: int) -> None:
        """Its data couldn't be fetched, whatever the heartbeats say."""
        self._passed_over[path] = self._node.host.clock() + self._patience

    async def is_complete(self) -> bool:
        """Heartbeats raise the question, and signed logs settle it."""
        node = self._node
        if node.folder.phase.state != "running":
            return node.folder.phase.state == "ended"
        if min(self.progress()) < self._target:
            return False
        tokens = await self._tokens_shown()
        unbacked = {
            peer
            for module, shown in tokens.items()
            for peer in node.peer_table.holdings(module)
            if any(count >= self._target > shown[path] for path, count in self._claimed_by(peer, module).items())
        }
        self._unbacked_since = {peer: self._unbacked_since.get(peer, node.host.clock()) for peer in unbacked}
        return min(path_progress(self._topology, tokens)) >= self._target

    async def least_progress_shown(self) -> int:
        """By signed logs alone."""
        return min(path_progress(self._topology, await self._tokens_shown()))

    async def _tokens_shown(self) -> dict[str, Counter[int]]:
        node, tokens = self._node, {}
        for module in node.folder.modules:
            held = node.modules.get(module)
            known = held.holder.log if held else Log(Rules.of(node.folder.phase, module))
            tokens[module] = (await fetch_best_log(node.host.network, node.peer_table, known)).tokens_by_path
        return tokens

    def _claimed_by(self, peer: str, module: str) -> Mapping[int, int]:
        """For our paths. Around a split, a node may count for more or fewer."""
        tokens = self._node.peer_table.holdings(module)[peer].tokens_by_path
        theirs, ours = self._node.peer_table.live[peer].paths, len(self._topology.paths)
        if theirs in (0, ours):
            return tokens
        return {path: tokens.get(path % theirs, 0) * theirs // ours for path in self._topology.paths_through(module)}

    def held_paths_fall_short(self) -> bool:
        logs = (held.holder.log for held in self._node.modules.values() if held.holder.current)
        return any(log.tokens_by_path[path] < self._target for log in logs for path in log.rules.shard_tokens)

    def heads_confirmed(self) -> bool:
        """Nothing more is on its way, and a bootstrap node has our heads."""
        node = self._node
        lasting = node.peer_table.bootstrap_nodes()
        for module, held in node.modules.items():
            holdings = node.peer_table.holdings(module)
            confirmed = any(peer in holdings and holdings[peer].head == held.holder.log.head for peer in lasting)
            if not confirmed or held.contributing or any(holding.contributing for holding in holdings.values()):
                return False
        return bool(lasting)

    def holds_news(self) -> bool:
        """Whether some module's head would leave with this node, though others are there to take it."""
        node = self._node
        for module, held in node.modules.items():
            others = [each.head for peer, each in node.peer_table.holdings(module).items() if peer != node.id]
            if others and all(head_order(held.holder.log.head) > head_order(head) for head in others):
                return True
        return False

    def _crowds(self, module: str) -> Mapping[int, int]:
        """Each path's trainers by the module's last commit. Empty unless some sit below the root, out of sight."""
        peer_table = self._node.peer_table
        root = [peer_table.holdings(module)[peer] for peer in peer_table.members(Cell(module))]
        return max(root, key=lambda each: (each.height > 0, head_order(each.head))).crowds if root else {}

    def _obstacle(self, number: int, out_of_reach: set[str], files: int | None) -> str | None:
        path = self._topology.paths[number]
        if module := next((module for module in path.modules if module in out_of_reach), None):
            return (
                f"no node in reach has {module}; after {self._patience:.0f} s it goes on from the best state in reach"
            )
        if files is not None and self._data_bits[number] & ~files:
            if self._node.mirrors.exist:
                return f"no live node has all the data of path {path.name}, and no mirror works"
            return f"no live node has all the data of path {path.name}; a bootstrap node with the shards must return"
        if self._node.host.clock() < self._passed_over.get(number, 0):
            return f"no node in reach gave us the data of path {path.name}; check this machine's connection"
        return None
