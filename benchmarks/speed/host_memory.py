"""How much RAM does a volunteer with a GPU need? The peak resident memory of each thing that it does. Linux only.

On the CPU it is an estimate: the weights, gradients and optimiser, which a GPU would hold, are taken off, and CUDA's
libraries come on top. With --device cuda nothing is taken off.
With --experts it compares numbers of paths, each in a process of its own.
"""

import ctypes
import gc
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import print_header, print_row
from benchmarks.speed.large_run import Holding, Volunteer, make_run, parser_for
from dipaco.averaging.merge import change_in
from dipaco.averaging.rules import SNAPSHOT_EVERY_COMMITS
from dipaco.peer.resources import memory_needed
from dipaco.run.folder import RunFolder
from dipaco.run.messages import open_commit
from tests.support.hooks import wrap

OTHER_TRAINERS = 3
REST, CUTTING, SAVING = "At rest, while its work travels", "Contributing", "Saving the optimiser"
PROBING, TAKING_UP, MOVING = "Probing", "Taking up", "Changing path"
CLOSING, CATCHING_UP, KEEPING = "Closing a round", "Catching up to a snapshot", "Keeping every other module"
ONE_AT_A_TIME = [(CUTTING,), (SAVING,), (PROBING, TAKING_UP, MOVING), (CLOSING, CATCHING_UP, KEEPING)]


class Gauge:
    def __init__(self):
        self.peaks, self.on_device = {}, 0
        self._rises, self._most_at_rest = {}, 0

    def find_what_a_gpu_would_hold(self):
        gc.collect()
        storages = (each.untyped_storage() for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
        self.on_device = sum({each.data_ptr(): each.nbytes() for each in storages if each.data_ptr()}.values())

    @contextmanager
    def watching(self, stage):
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from now
        before = self._peak()
        yield
        self.peaks[stage] = max(self.peaks.get(stage, 0), self._peak())
        self._rises[stage] = max(self._rises.get(stage, 0), self._peak() - before)
        self._most_at_rest = max(self._most_at_rest, before)

    def all_at_once(self):
        """What a stage leaves behind counts twice, so this errs on the high side."""
        return self._most_at_rest + sum(max(map(self._rises.get, stages)) for stages in ONE_AT_A_TIME)

    def _peak(self):
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) - self.on_device


def make_history(path, preset, settings):
    """Others have made a commit of each module that path 0 lacks, and a snapshot's worth of one of them."""
    holding = Holding(make_run(path, preset, settings))
    folder, history = holding.folder, {}
    for number, module in enumerate(each for each in folder.modules if each not in folder.topology.paths[0].modules):
        rounds = range(1 if number else SNAPSHOT_EVERY_COMMITS)
        history[module] = [holding.close(module, holding.from_others(module, 1)).text for _ in rounds]
        folder.store.remove([holding.logs[module].state_at(len(rounds)).id])
        (folder.module_folder(module) / "head").unlink()
    return history


def step(peer):
    peer.step()
    ctypes.CDLL(None).malloc_trim(0)  # gradients and activations would never have been in RAM


def probe(peer, offered):
    """At the commit before the head, so that the state is rebuilt if it has left the cache."""
    log, rows = peer.logs[offered.body.module], np.ones((2, peer.folder.config.model.context + 1), np.uint16)
    change = change_in(log.rules, offered, peer.folder.store.get(offered.body.payload))
    peer.trainer.gains(offered.body.module, peer.states.at(log, log.round - 1).weights, change, rows)


def volunteer(path, history, device):
    peer, gauge = Volunteer(RunFolder.open(path), device), Gauge()
    (far_behind, commits), *others = [(module, list(map(open_commit, texts))) for module, texts in history.items()]
    peer.enter(0)
    step(peer)
    if device == "cpu":
        gauge.find_what_a_gpu_would_hold()
        # From a GPU, the optimiser's state is copied to be saved.
        wrap("dipaco.model.inner.InnerLoop.export_state", lambda call, *_: {k: v.copy() for k, v in call().items()})

    def contribute():
        with gauge.watching(CUTTING):
            return [peer.signed(module, peer.trainer.pseudo_gradient(slot)) for slot, module in enumerate(peer.modules)]

    for slot, ours in enumerate(contribute()):  # from its second round on, it holds momentum and residuals
        peer.close(ours.body.module, [ours, *peer.from_others(ours.body.module, OTHER_TRAINERS)])
        peer.apply(slot)
    step(peer)
    contributions = contribute()
    with gauge.watching(REST):
        pass
    with gauge.watching(SAVING):
        peer.checkpoint()
    with gauge.watching(PROBING):
        probe(peer, contributions[0])
    with gauge.watching(CATCHING_UP):
        peer.adopt(far_behind, commits)
    with gauge.watching(KEEPING):
        for module, entries in others:
            peer.adopt(module, entries)
    for slot, ours in enumerate(contributions):
        with gauge.watching(CLOSING):
            peer.close(ours.body.module, [ours, *peer.from_others(ours.body.module, OTHER_TRAINERS)])
        with gauge.watching(TAKING_UP):
            peer.apply(slot)
    for number, each in enumerate(peer.folder.topology.paths):
        if number and len(set(each.experts)) == 1:  # between them, these paths have every module
            with gauge.watching(MOVING):
                peer.enter(number)
    return gauge.peaks | {
        "If all threads peak at once, calculated": gauge.all_at_once(),
        "Taken off each of those, as a GPU would hold it": gauge.on_device,
    }


def keeper(path):
    """It closes a round of every module, which is the most that a bootstrap node does."""
    holding, gauge = Holding(RunFolder.open(path)), Gauge()
    for module in holding.logs:
        inputs = holding.from_others(module, OTHER_TRAINERS)
        with gauge.watching("A node that only keeps"):
            holding.close(module, inputs)
    return gauge.peaks


def alone(job, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(job, *arguments).result()


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--experts", type=int, nargs="+", default=[2], help="in each of the two levels")
    arguments, columns = parser.parse_args(), []
    for experts in arguments.experts:
        with tempfile.TemporaryDirectory() as scratch:
            path, settings = Path(scratch), [*arguments.set, f"model.experts=[{experts},{experts}]"]
            history = alone(make_history, path, arguments.config, settings)
            peaks, manifest = alone(volunteer, path, history, arguments.device), RunFolder.open(path).manifest
            peaks["`join` reckons"] = memory_needed(manifest, "training on a GPU")
            peaks |= alone(keeper, path)
            columns.append(peaks | {"`bootstrap` reckons": memory_needed(manifest, "keeping")})
    weights = 4 * manifest.config.model.path_parameters
    print(f"A path's weights are {weights / 1e9:.3f} GB.\n")
    print_header("Peak", *(f"{each**2} paths, {unit}" for each in arguments.experts for unit in ("GB", "in weights")))
    for stage in columns[0]:
        print_row(stage, *(f"{each[stage] / unit:.2f}" for each in columns for unit in (1e9, weights)))


if __name__ == "__main__":
    main()
