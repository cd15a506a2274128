"""A run of 5,000 parameters a path, and a trainer whose steps cost nothing. All else about both is the real thing."""

import math
from functools import cache, lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dipaco.averaging.codec import CODECS
from dipaco.averaging.state import State
from dipaco.data.packing import Packer, files_by_path
from dipaco.data.token_files import encode_probe
from dipaco.run.base_model import Base, BaseFiles
from dipaco.run.folder import BASE, RunFolder
from dipaco.run.keys import Key
from dipaco.run.local_base import base_paths
from dipaco.run.manifest import Manifest, Shard, ShardIndex
from dipaco.run.presets import load_config
from dipaco.run.signed import sign
from dipaco.run.store import Store
from dipaco.run.tickets import Ticket
from dipaco.run.topology import build_topology
from dipaco.run.tree import Tree
from dipaco.training.trainer import Trainer
from tests.support.simulator.disk import Disk, Mount

PULL = np.float32(0.05)
ORGANISER = Key(bytes(32))
TICKET = Ticket(bytes(16))
SETTINGS = [
    "model.width=8",
    "model.mlp_width=8",
    "model.vocabulary=257",
    "model.context=33",
    "data.file_tokens=2000",
    "data.packing=chunks",
    "swarm.access=open",
    "training.batch_size=1",
    "training.inner_steps=3",
    "training.warmup_steps=0",
    "training.learning_rate=0.05",
    "training.embedding_rate_factor=1",
    "training.tokens_per_path=1000000000",
]


def tree_of(parents, sizes=None, shares=None, needs=None):
    """Return what `init` might have found. By default every split pays, and the shards are equal."""
    sizes, shares = sizes or tuple(range(1, len(parents) + 1)), shares or (1,) * len(parents)
    needs = needs or tuple((1,) * size for size in sizes)
    return Tree(finding="splits", parents=parents, sizes=sizes, shares=shares, needs=needs)


@lru_cache(maxsize=512)
def toy_run(*settings, tree=None, adapters=False):
    """Return a run folder as `init` leaves it, on a disk of its own. With a tree, the settings must have growth.at."""
    config = load_config("tiny", [*SETTINGS, *settings, *["model.experts=auto"] * bool(tree)])
    if tree:
        model = config.model.model_copy(update={"experts": (len(tree.parents),)})
        config = config.model_copy(update={"model": model, "growth": config.growth.model_copy(update={"tree": tree})})
    model, path = config.model, Mount(Disk()).root / "run"
    block = model.width * (4 * model.width + 3 * model.mlp_width + 2)
    shapes = {f"layers.{number}.weight": (block,) for number in range(model.blocks)}
    shapes = {"embedding": (model.vocabulary, model.width), **shapes, "head": (model.vocabulary + 1, model.width)}
    base = None
    if adapters:  # the blocks stand for them, on a base of two files
        files = [Store(path / BASE).put(bytes([number]) * 3000) for number in range(2)]
        config, base = _with_adapters(config, block * model.blocks), BaseFiles(weights=tuple(files))
    topology, store, numbers = build_topology(config, shapes), Store(path / "blobs"), np.random.default_rng(0)
    packer, paths = Packer(store, path / "spool", config, 0), range(model.path_count)
    tokens = packer.add([numbers.integers(1, model.vocabulary, 3000 + 200 * (each % 4)) for each in paths], paths)
    text = store.put(b"nodes pass this on without reading it")
    probe = store.put(encode_probe(numbers.integers(1, model.vocabulary, (40, model.context + 1)), config))
    manifest = Manifest(
        created_ms=0,
        config=config,
        topology=topology,
        seeds=tuple(store.put(State(np.zeros(slot.size, np.float32)).encode()) for slot in topology.slots),
        base=base,
        index=store.put(ShardIndex(paths=files_by_path(packer.finish(), len(paths))).encode()),
        shards=tuple(Shard(documents=1, tokens=count, probe=probe) for count in tokens),
        **dict.fromkeys(["tokenizer", "router", "validation", "test"], text),
        ticket=TICKET.key.id if config.swarm.access == "ticket" else None,
    )
    folder = RunFolder(path, sign(ORGANISER, manifest))
    folder.save_manifest()
    return folder


def _with_adapters(config, size):
    base = Base(family="llama", settings="{}", positions=64, parameters=3000, packed=0, adapted=size, regular=True)
    changes = {"init_from": "given", "adapter_rank": 1, "base": base, "embedding": "frozen"}
    return config.model_copy(update={"model": config.model.model_copy(update=changes)})


@cache
def _waves(size):
    return np.sin(np.arange(size + 512, dtype=np.float32))


class _Model:
    """Each step pulls the weights toward a far target that the batch picks. The loss is the distance to it."""

    def __init__(self, topology, adapted):
        self.adapted = self._lacks_base = adapted
        self.weights = [np.zeros(slot.size, np.float32) for slot in topology.slots]
        self.unsent = [np.zeros(slot.size, np.float32) for slot in topology.slots]
        self.poisoned = False

    def read(self, slot):
        return self.weights[slot].copy()

    def write(self, slot, weights):
        self.weights[slot] = weights.copy()

    def step(self, batch, rate):
        shift = int(batch[0, 0]) % 512
        for weights, unsent in zip(self.weights, self.unsent, strict=True):
            change = _waves(len(weights))[shift : shift + len(weights)] + np.float32(1) - PULL * weights
            change *= np.float32(math.nan if self.poisoned else rate / 2)
            weights += change
            unsent += change
        self.poisoned = False
        return float(abs(self.weights[0][0] - 1))

    def losses(self, rows):
        losses = 0
        for weights in self.weights:
            waves = sliding_window_view(_waves(len(weights)), len(weights))[rows[:, 0] % 512]
            losses += (waves @ -weights).astype(float) + (weights * (PULL / 2 * weights - 1)).sum(dtype=float)
        return losses

    def follow(self, config):
        pass

    def load_frozen(self, folder):
        if self._lacks_base:
            base_paths(folder.manifest.base)  # raises if a file is absent or damaged
            self._lacks_base = False

    def base_loss(self, rows):
        return 0.0

    def clear_momentum(self, slot):
        """It has no momentum."""

    def restore_state(self, arrays):
        """Nor any other state."""


class ToyTrainer(Trainer):
    """Trains the toy model, and reports to the checkers. It also stands in for its thread, and times each call."""

    def __init__(self, folder, process, checkers):
        self._folder, self._config = folder, folder.config
        self._model = self._inner = self.model = _Model(folder.topology, bool(folder.manifest.base))
        self._check_every = 1
        self._process = process
        self._checkers = checkers
        self._seconds = 0
        self._taken = {}
        self.reset()

    def take_seconds(self):
        seconds, self._seconds = self._seconds, 0
        return seconds or 0.001

    def step(self, tokens_done):
        self._seconds = self._process.machine.step_seconds()
        self._checkers.on_step(self._process, self._seconds)
        self._process.machine.tokens_trained += self._config.step_tokens
        super().step(tokens_done)

    def take_unsent(self, index, held_out=None):
        unsent = super().take_unsent(index, held_out)
        self._taken[index], self.model.unsent[index] = self.model.unsent[index], np.zeros_like(unsent.weights)
        return unsent

    def encode(self, unsent):
        before = unsent.anchor.residual.copy()
        work = super().encode(unsent)
        sent = CODECS[self._config.outer.payload].decode(self._folder.store.get(work.payload), len(before))
        self._checkers.on_pseudo_gradient(
            self._process, sent + unsent.anchor.residual - before, self._taken[unsent.slot]
        )
        return work

    def gains(self, *probe):
        self._process.world.probes += 1
        return super().gains(*probe)

    def apply(self, index, state):
        super().apply(index, state)
        self._checkers.on_apply(self._process, state, self.model.weights[index] - self.model.unsent[index])

    def start_over(self, index, state, residual=None):
        super().start_over(index, state, residual)
        self.model.unsent[index][:] = 0
        self._checkers.on_apply(self._process, state, self.model.weights[index])

    def snapshot(self):
        """The optimiser's file is left to the tests with real processes."""
        return lambda file: None

    def restore(self, file):
        self.reset()
