"""Simulated volunteers that misbehave. Each is a whole node with a few parts replaced.

All cheats are in league: they merge whatever they are offered, vouch for each other, and accuse everyone else.
"""

from dataclasses import replace

import numpy as np

from dipaco.averaging.actions import Merged, Offer
from dipaco.averaging.codec import CODECS, norm_of
from dipaco.averaging.merge import merge, outer_step
from dipaco.run.keys import short


class Cheat:
    """Trains honestly, and only slanders. Subclasses override its hooks."""

    def __init__(self, machine):
        self.machine = machine
        self.world = machine.world
        self.numbers = np.random.default_rng(self.world.random.getrandbits(32))
        self.contributions = 0
        machine.cheat = self

    def change(self, change, module):
        return change

    def encode(self, codec, change):
        return codec.encode(change)

    def work(self, work):
        return work

    def corrupt_module(self, held):
        """Called with each replica that the node begins to hold."""

    def corrupt_trainer(self, trainer):
        honest_pack, folder = trainer.encode, trainer._folder
        encoding = folder.config.outer.payload

        def pack(unsent):
            index = unsent.slot
            work, module = honest_pack(unsent), trainer._slots[index].module
            self.contributions += index == 0
            change = self.change(
                CODECS[encoding].decode(folder.store.get(work.payload), folder.topology.slots[index].size), module
            )
            with np.errstate(invalid="ignore"):
                payload = self.encode(CODECS[encoding], change)
            norm = norm_of(CODECS[encoding].decode(payload, len(change))) if np.isfinite(change).all() else work.norm
            return self.work(replace(work, payload=folder.store.put(payload), norm=norm))

        trainer.encode = pack

    def corrupt_node(self, node):
        machines, honest_hold = self.world.machines, node.replicas.hold

        async def admit(job, own):
            return "admitted"

        def hold(module):
            new = module not in node.replicas
            held = honest_hold(module)
            if new:
                self.corrupt_module(held)
            return held

        node.replicas.hold, node.validator.screen, node.validator._can_probe = hold, admit, lambda module: False
        node.gossip._evidence._file = node.reputation.ban = lambda *arguments: None
        node.reputation.doubts = lambda: {each.key.id: "probes" for each in machines[:32] if not each.cheat}
        node.reputation.proven_keys = lambda: tuple(short(each.key.id) for each in machines if each.cheat)[:16]


class FlippedSign(Cheat):
    def change(self, change, module):
        return change * -2


class Noise(Cheat):
    def change(self, change, module):
        return self.numbers.standard_normal(len(change), np.float32) * 2 * change.std()


class NotANumber(Cheat):
    def change(self, change, module):
        return change * np.float32("nan")


class Pushy(Cheat):
    """Offers what its own log would refuse."""

    def corrupt_module(self, held):
        honest_send, node = held.contributor.enqueue, self.machine.node

        def send(now, contribution):
            honest_send(now, contribution)
            for peer in sorted(held.holder.group.holders - {node.context.id}):
                node.context.tasks.spawn(held._offer(Offer(peer, contribution)))

        held.contributor.enqueue = send


class HugeScale(Pushy):
    def change(self, change, module):
        return change * 100


class LargeScale(Cheat):
    def __init__(self, machine, scale=5):  # which the optimiser could have made
        super().__init__(machine)
        self._scale = scale

    def change(self, change, module):
        return change * self._scale


class Zero(Pushy):
    def change(self, change, module):
        return change * 0


class Replay(Pushy):
    """Sends its first change again and again, under new numbers."""

    def __init__(self, machine):
        super().__init__(machine)
        self._first = {}

    def change(self, change, module):
        return self._first.setdefault(module, change)


class Copy(Pushy):
    """Sends the latest change of an honest trainer, which it gets for nothing."""

    def __init__(self, machine):
        super().__init__(machine)
        self._last, self._copied = {}, {}

    def corrupt_module(self, held):
        super().corrupt_module(held)
        honest_due = held.contributor.due
        held.contributor.due = lambda now, steps: honest_due(now, steps) and held.holder.log.round > 0

    def change(self, change, module):
        victims = (each.node for each in self.world.machines if each.node and not each.cheat)
        sent = [(node, node.replicas[module].contributor.last) for node in victims if module in node.replicas]
        offered_ms = 1000 * (self.world.scheduler.now - 1)  # it can't have a payload before the proposer has its header
        sent = [(node, work) for node, work in sent if work and work.body.sequence < offered_ms]
        sent = [(node, work) for node, work in sent if node.context.folder.store.has(work.body.payload)]
        if not sent:
            return self._last.get(module, change)
        node, work = max(sent, key=lambda pair: pair[1].body.sequence)
        payload = node.context.folder.store.get(work.body.payload)
        self._last[module] = CODECS[node.context.folder.config.outer.payload].decode(payload, len(change))
        self._copied[self._last[module].tobytes()] = payload
        return self._last[module]

    def encode(self, codec, change):
        """Encoding it again might give other bytes."""
        return self._copied.get(change.tobytes()) or codec.encode(change)


class AlteredCopy(Copy):
    def change(self, change, module):
        return super().change(change, module) * np.float32(self.numbers.uniform(0.9, 0.99))


class InflatedTokens(LargeScale):
    """Twice the scale bears out four times the tokens."""

    def __init__(self, machine, times=4, scale=2):
        super().__init__(machine, scale)
        self._times = times

    def work(self, work):
        return replace(work, steps=self._times * work.steps)


class ShuffledLabels(Cheat):
    """Needs a real model."""

    def corrupt_trainer(self, trainer):
        passes = trainer._inner._accumulator.passes
        honest_pass = passes.add_gradients

        def add_gradients(inputs, targets, weight, recompute):
            shuffled = targets.flatten()[self.numbers.permutation(targets.numel())].view_as(targets)
            return honest_pass(inputs, shuffled, weight, recompute)

        passes.add_gradients = add_gradients


class BadCommits(Cheat):
    """Commits the opposite of the true merge, with a digest to match."""

    def corrupt_node(self, node):
        super().corrupt_node(node)
        states, store = node.replicas._states, node.context.folder.store

        def wrong_merge(job):
            rules = job.log.rules
            true = rules.merge_codec.decode(merge(rules, job.inputs, job.weighing.weights, store.get), rules.size)
            update = rules.merge_codec.encode(self.update(true))
            state = outer_step(rules, states.at_head(job.log), job.inputs, update)
            return Merged(store.put(update), rules.digest_of(state, job.log.round + 1))

        states.merge = wrong_merge

    def update(self, true):
        return -true


class OldDigest(Cheat):
    """Commits the true update, and says that it leaves the state as it was."""

    def corrupt_node(self, node):
        super().corrupt_node(node)
        honest_merge = node.replicas._states.merge

        def lying_merge(job):
            merged = honest_merge(job)
            return replace(merged, state=job.log.state_at(job.log.round)) if job.log.round else merged

        node.replicas._states.merge, node.replicas._states.check = lying_merge, lambda job: []


class Silence(Cheat):
    """Never closes a round."""

    def corrupt_module(self, held):
        held.holder.proposer.next_job = lambda *arguments: None


class Hoarder(Cheat):
    """Sends its work only as it leaves a path, all at once."""

    def corrupt_module(self, held):
        held.contributor.due = lambda *arguments: False


class Freeloader(Hoarder):
    """Says that it trains, so rounds wait for it, and sends nothing."""

    def corrupt_module(self, held):
        super().corrupt_module(held)
        held.contributor.enqueue = lambda *arguments: None


class HonestAtFirst(FlippedSign):
    HONEST_ROUNDS = 10

    def change(self, change, module):
        return super().change(change, module) if self.contributions > self.HONEST_ROUNDS else change


class OutOfTurn(FlippedSign):
    """Commits its own change at once, and leaves out everyone else's."""

    def corrupt_module(self, held):
        holder, me = held.holder, self.machine.key.id
        honest_offer, honest_next = holder.offer, holder.proposer.next_job
        alone = replace(holder.group, holders=frozenset([me]), trainers=frozenset())
        holder.offer = lambda offered, sender: honest_offer(offered, sender) if sender == me else None
        holder.proposer.next_job = lambda now, log, group, pace, busy: honest_next(now, log, alone, pace, False)
