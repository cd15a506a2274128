"""The production protocol core and its local jobs, on a fake clock and network, for one module."""

import heapq
from itertools import count
from random import Random

import numpy as np

from dipaco.averaging.actions import (
    Accuse,
    Adopt,
    Announce,
    Audit,
    FetchBlobs,
    FetchLog,
    FetchPayload,
    Notify,
    Offer,
    Screen,
)
from dipaco.averaging.codec import CODECS, norm_of
from dipaco.averaging.contributor import Contributor, PseudoGradient
from dipaco.averaging.group import Group
from dipaco.averaging.holder import Holder
from dipaco.averaging.reputation import Reputation
from dipaco.averaging.rules import Rules
from dipaco.averaging.state import State
from dipaco.model.path import parameter_shapes
from dipaco.run.errors import Invalid, Missing
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key
from dipaco.run.manifest import AddedText, Manifest, Shard
from dipaco.run.messages import Commit, Contribution, contributions_in, open_commit, sign_bundle
from dipaco.run.phase import Phase
from dipaco.run.policy import Policy, Sharding
from dipaco.run.presets import load_config
from dipaco.run.signed import sign
from dipaco.run.store import Blob
from dipaco.run.topology import build_topology
from dipaco.storage.logs import load_log
from dipaco.storage.states import BadMerge, States

MODULE = "level0-expert0"  # shared by all four paths
ROUND_SECONDS = 100
ORGANISER = Key(bytes(32))
SMALL = [
    "model.experts=[1,4]",
    "model.width=8",
    "model.mlp_width=8",
    "model.vocabulary=257",
    "swarm.access=open",
    f"training.round_seconds={ROUND_SECONDS}",
    "training.tokens_per_path=1000000000",
]


def key(number):
    return Key(bytes([number + 1]) * 32)


def small_run(*changes, shard_tokens=(1000, 1000, 1000, 1000)):
    config = load_config("tiny", [*SMALL, *changes])
    topology = build_topology(config, parameter_shapes(config.model))
    unused = Blob.of(b"the protocol reads no data")
    manifest = Manifest(
        created_ms=0,
        config=config,
        topology=topology,
        seeds=tuple(Blob.of(seed_state(slot.size)) for slot in topology.slots),
        shards=tuple(Shard(documents=1, tokens=tokens, probe=unused) for tokens in shard_tokens),
        **dict.fromkeys(["tokenizer", "router", "validation", "test", "index"], unused),
    )
    return sign(ORGANISER, manifest)


def with_added_text(manifest, **changes):
    """The sharding of a revision that adds text."""
    added = AddedText(latest="a" * 64, validation=manifest.validation, test=manifest.test)
    return Sharding.of(manifest.model_copy(update={"index": Blob.of(b"more"), "added": added, **changes}))


def rules_with(*changes, **more):
    return Rules.of(Phase(Policy(small_run(*changes, **more))), MODULE)


def encoded(change, encoding="2bit"):
    """A payload and its norm."""
    payload = CODECS[encoding].encode(change)
    return payload, norm_of(CODECS[encoding].decode(payload, len(change)))


def seed_state(size):
    return State(np.linspace(-1, 1, size, dtype=np.float32)).encode()


def contribution(rules, author, change=None, **fields):
    """Returns it signed, and its payload."""
    if change is None:
        numbers = np.random.default_rng([*author.id.encode(), fields.get("sequence", 1), fields.get("lane", 0)])
        change = numbers.choice(np.float32([-(2**-7), 2**-7]), rules.size)
    payload, norm = encoded(change, rules.config.outer.payload)
    usual = {"run": rules.run, "module": rules.module, "lane": 0, "sequence": 1, "base": "0" * 64, "base_round": 0}
    usual |= {"path": 0, "steps": 1, "tokens": rules.config.round_tokens, "loss": 1.0, "payload": Blob.of(payload)}
    return sign(author, Contribution(**usual | {"incarnation": 0, "norm": norm} | fields)), payload


def commit(log, *inputs, proposer=None, **fields):
    """Its update and its digest are made up."""
    rules, known = log.rules, all(each.body.path in log.rules.shard_tokens for each in contributions_in(*inputs))
    weighing = log.weigh(inputs if known else [contribution(rules, ORGANISER)[0]])
    usual = {"run": rules.run, "module": MODULE, "round": log.round + 1, "parent": log.head.commit, "incarnation": 0}
    usual |= {"paths": rules.phase.paths, "revision": rules.phase.revision, "rules": rules.version}
    usual |= {"time_ms": 10_000 * log.round, "lock_step": False, "inputs": tuple(each.id for each in inputs)}
    usual |= {"update": Blob(id="1" * 64, size=rules.update_size), "usual": weighing.usual}
    usual |= {"state": Blob(id="2" * 64, size=rules.state_size), "weights": weighing.weights}
    return open_commit(sign_bundle(proposer or key(1), Commit(**usual | fields), inputs).text)


class Peer:
    def __init__(self, world, number, steps_per_second):
        self.key = key(number)
        self.id = self.key.id
        self.path = number % 4
        self.steps_per_second = steps_per_second
        self.folder = RunFolder(world.folder / str(number), world.run, discard_damaged=True)
        self.folder.store.put(seed_state(world.rules.size))
        self.side = 0  # of a partition
        self.frozen = False
        self.said = []
        self.sent = []
        self.start(world.now)

    def start(self, now):
        """Also a restart: all that survives is on disk."""
        self.states = States(self.folder)
        self.reputation = Reputation(self.id, self.folder.policy, now)
        self.holder = Holder(self.key, load_log(self.folder, MODULE), True, now, self.reputation)
        self.contributor = Contributor(self.key, self.holder)
        self.contributor.start(now)
        self.steps = 0.0
        if self.sent:
            self.contributor.enqueue(now, self.sent[-1])

    @property
    def log(self):
        return self.holder.log


class World:
    def __init__(self, folder):
        self.folder = folder
        self.run = small_run()
        self.rules = Rules.of(Phase(Policy(self.run)), MODULE)
        self.random = Random(0)
        self.now = 1000.0
        self.peers = {}
        self.listed = set()  # absent peers whose heartbeats have not expired
        self._numbers = np.random.default_rng(0)
        self._queue = []
        self._order = count()

    def add(self, steps_per_second=1.0):
        peer = Peer(self, len(self.peers), steps_per_second)
        self.peers[peer.id] = peer
        return peer

    def run_for(self, seconds):
        for _ in range(seconds):
            self.now += 1
            while self._queue and self._queue[0][0] <= self.now:
                _, _, peer, holder, action = heapq.heappop(self._queue)
                if holder is peer.holder:
                    self._perform(peer, action)
            for peer in self.peers.values():
                if not peer.frozen:
                    self._tick(peer)

    def settle(self):
        """Training stops, faults end, and every contribution has time to land."""
        for peer in self.peers.values():
            peer.steps_per_second, peer.steps, peer.side, peer.frozen = 0, 0, 0, False
        self.run_for(4 * ROUND_SECONDS)

    def _tick(self, peer):
        if self.now % 5 == 0 or len(peer.holder.group.holders) == 1:
            seen = [other for other in self.peers.values() if self._linked(peer, other) or other.id in self.listed]
            contributing = {each.id: bool(each.steps_per_second or each.contributor.outstanding) for each in seen}
            peer.holder.see_group(Group.of(contributing))
            for other in seen:
                peer.holder.hear(other.id, other.log.head)
        peer.steps += peer.steps_per_second
        if peer.contributor.due(self.now, int(peer.steps)):
            payload, norm = encoded(self._numbers.standard_normal(self.rules.size, np.float32) * peer.steps**0.75 / 100)
            work = PseudoGradient(peer.path, int(peer.steps), 1.0, peer.folder.store.put(payload), norm)
            peer.sent.append(peer.contributor.sign(self.now, peer.log, work))
            peer.contributor.enqueue(self.now, peer.sent[-1])
            peer.steps = 0
        for action in [*peer.contributor.poll(self.now), *peer.holder.poll(self.now)]:
            due = self.now + self.random.uniform(0, 2)
            heapq.heappush(self._queue, (due, next(self._order), peer, peer.holder, action))

    def _linked(self, peer, other):
        return peer.side == other.side and not other.frozen

    def _reach(self, peer, other_id):
        other = self.peers[other_id]
        return other if self._linked(peer, other) else None

    def _perform(self, peer, action):
        if isinstance(action, Notify):
            peer.said.append("; ".join([action.text, *action.remarks]))
        elif isinstance(action, Accuse):
            self._convict(peer, action.evidence)
        elif isinstance(action, Offer | Announce):
            other = self._reach(peer, action.peer)
            if other and isinstance(action, Offer):
                other.holder.offer(action.input, peer.id)
            elif other:
                other.holder.hear(peer.id, action.head)
        else:
            try:
                peer.holder.done(self.now, action, self._result_of(peer, action))
            except (Missing, Invalid) as error:
                if isinstance(error, BadMerge):
                    self._convict(peer, error.evidence)
                peer.holder.failed(self.now, action, str(error))
            store = peer.folder.store
            ours = [each.body.payload for each in peer.sent[-1:]]
            store.remove(store.unused([self.rules.seed, *ours, *peer.holder.blobs_in_use()]))

    def _convict(self, peer, evidence):
        key, deed = evidence.accused(self.run.id)
        peer.reputation.convicted[key] = deed
        peer.reputation.void.update({key: evidence.merge().id} if evidence.merge() else {})

    def _result_of(self, peer, job):
        if isinstance(job, Screen | Audit):
            return "admitted"  # there is no model to probe with
        if isinstance(job, FetchLog):
            if not (other := self._reach(peer, job.peer)):
                raise Missing("no answer")
            return job.known.grafted(other.log.after(job.known.landmarks()))
        if isinstance(job, FetchBlobs):
            return [self._fetch(peer, blob, job.sources) for blob in job.blobs]
        if isinstance(job, FetchPayload):
            self._fetch(peer, job.input.body.payload, job.sources)
            return peer.states.payload_problem(job.input)
        return peer.states.adopt(job) if isinstance(job, Adopt) else peer.states.merge(job)

    def _fetch(self, peer, blob, sources):
        for other in filter(None, [peer, *(self._reach(peer, source) for source in sources)]):
            if other.folder.store.has(blob):
                return other is peer or peer.folder.store.put(other.folder.store.get(blob))
        raise Missing("nobody gave it")
