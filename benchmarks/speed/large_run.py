"""A peer of any size, without a swarm around it: the product's trainer, states and store, on made-up text.

Its steps are of few tokens, uncompiled, and without Muon's orthogonalisation, as a full one takes a CPU many minutes.
No stage of a round depends on that: the weights, the optimiser's state and the payloads have their real sizes.
"""

import argparse
import os
from unittest.mock import patch

import numpy as np

from benchmarks.alone import KEY
from dipaco.averaging.actions import Adopt, Merge
from dipaco.averaging.codec import CODECS, Payload
from dipaco.averaging.contributor import PseudoGradient
from dipaco.averaging.state import State
from dipaco.data.batches import Batches
from dipaco.data.packing import Packer, files_by_path
from dipaco.data.token_files import encode_probe
from dipaco.model import muon
from dipaco.model.device import choose_device
from dipaco.model.path import parameter_shapes
from dipaco.run.folder import BLOBS, RunFolder
from dipaco.run.manifest import Manifest, Shard, ShardIndex
from dipaco.run.messages import Commit, Contribution, open_commit, sign_bundle
from dipaco.run.presets import load_config
from dipaco.run.signed import sign
from dipaco.run.store import Store
from dipaco.run.topology import build_topology
from dipaco.storage.logs import load_logs
from dipaco.storage.states import States
from dipaco.training.trainer import Trainer

SHORT_STEPS = ["training.batch_size=1", "model.context=64"]


def parser_for(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--config", default="consumer", help="a preset or a file")
    parser.add_argument("--set", action="append", default=[], help="change a setting of the run")
    parser.add_argument("--device", default="cpu", help="for the weights and the optimiser")
    return parser


def noise(size, scale, seed=0):
    values = np.random.default_rng(seed).standard_normal(size, np.float32)
    values *= np.float32(scale)
    return values


def make_run(path, preset, settings):
    """As `init` leaves it, but with all its paths from the start."""
    config = load_config(preset, ["model.experts=[2,2]", "growth.at=[]", "swarm.access=open", *SHORT_STEPS, *settings])
    model, store, numbers = config.model, Store(path / BLOBS), np.random.default_rng(0)
    topology, paths = build_topology(config, parameter_shapes(model)), range(model.path_count)
    packer = Packer(store, path / "spool", config, 0)
    tokens = packer.add([numbers.integers(1, model.vocabulary, 200 * model.context) for _ in paths], paths)
    unread = store.put(b"no stage of a round reads this")
    probe = store.put(encode_probe(numbers.integers(1, model.vocabulary, (8, model.context + 1)), config))
    manifest = Manifest(
        created_ms=0,
        config=config,
        topology=topology,
        seeds=tuple(store.put(State(noise(slot.size, 0.02, n)).encode()) for n, slot in enumerate(topology.slots)),
        index=store.put(ShardIndex(paths=files_by_path(packer.finish(), len(paths))).encode()),
        shards=tuple(Shard(documents=1, tokens=each, probe=probe) for each in tokens),
        **dict.fromkeys(["tokenizer", "router", "validation", "test"], unread),
    )
    folder = RunFolder(path, sign(KEY, manifest))
    folder.save_manifest()
    return folder


class Holding:
    """A node's logs and states. It does the jobs that a `Holder` would ask for."""

    def __init__(self, folder):
        self.folder, self.states, self.logs = folder, States(folder), dict(load_logs(folder))
        self._made_up = {}

    def signed(self, module, work, lane=1):
        log = self.logs[module]
        contribution = Contribution(
            run=self.folder.id,
            module=module,
            lane=lane,
            sequence=log.round + 1,
            incarnation=0,
            base=log.head.commit,
            base_round=log.round,
            path=work.path,
            steps=work.steps,
            tokens=work.steps * self.folder.config.step_tokens,
            loss=work.loss,
            payload=work.payload,
            norm=work.norm,
        )
        return sign(KEY, contribution)

    def from_others(self, module, trainers):
        """Contributions of noise from the module's last path. They share one payload, which saves only set-up."""
        rules, encoding = self.logs[module].rules, self.folder.config.outer.payload
        if rules.size not in self._made_up:
            content = CODECS[encoding].encode(noise(rules.size, 1e-5))
            self._made_up[rules.size] = (
                self.folder.store.put(content),
                Payload(content, rules.size, CODECS[encoding]).norm(),
            )
        work = PseudoGradient(max(rules.shard_tokens), 1, 1.0, *self._made_up[rules.size])
        return [self.signed(module, work, lane) for lane in range(2, 2 + trainers)]

    def close(self, module, inputs):
        log, inputs = self.logs[module], tuple(inputs)
        weighing = log.weigh(inputs)
        merged = self.states.merge(Merge(log, inputs, weighing))
        commit = Commit(
            run=self.folder.id,
            module=module,
            round=log.round + 1,
            parent=log.head.commit,
            incarnation=0,
            rules=log.rules.version,
            paths=self.folder.phase.paths,
            revision=0,
            time_ms=0,
            lock_step=True,
            inputs=tuple(each.id for each in inputs),
            update=merged.update,
            state=merged.state,
            usual=weighing.usual,
            weights=weighing.weights,
        )
        entry = open_commit(sign_bundle(KEY, commit, inputs).text)
        self.adopt(module, [entry], merged_here=True)
        return entry

    def adopt(self, module, entries, merged_here=False):
        before = self.logs[module]
        self.logs[module] = before.extended(entries)
        self.states.adopt(Adopt(self.logs[module], before, merged_here))


class Volunteer(Holding):
    def __init__(self, folder, device):
        super().__init__(folder)
        with patch.dict(os.environ, DIPACO_COMPILE="never"):
            self.trainer = Trainer(folder, choose_device(device))
        self.modules = ()

    def enter(self, path):
        folder = self.folder
        self.modules = folder.topology.paths[path].modules
        batches = Batches(folder.store, folder.index.paths[path], folder.config, path, "benchmark")
        self.trainer.enter(path, batches, [self.states.at_head(self.logs[each]).weights for each in self.modules])

    def step(self):
        with patch.object(muon, "_orthogonalise"):
            self.trainer.step(self.folder.config.training.tokens_per_path // 4)

    def apply(self, slot):
        self.trainer.apply(slot, self.states.at_head(self.logs[self.modules[slot]]).weights)

    def checkpoint(self):
        self.trainer.save(self.folder.private / "trainer.safetensors")
