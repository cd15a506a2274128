"""What an adapter run takes of a GPU, worked out without one, beside the estimate that chooses its bits.

`card` runs the real loading, step, probe, eval and generate code on a model of zeros, skips the arithmetic, and counts
the live tensors. `check` sets that count against the memory that a small model really takes on this CPU. `init`
measures the real command on a model of zeros. `gpu` repeats `card`'s training on a real one. Linux only.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from benchmarks.speed.large_bases import SHAPES, config_for, save_zeros, settings_for
from benchmarks.speed.live_tensors import LiveTensors
from dipaco.averaging.codec import CODECS
from dipaco.model import accumulator, memory, path, sampling
from dipaco.model.adapters import read_base
from dipaco.model.hub_kernels import import_bitsandbytes
from dipaco.model.inner import InnerLoop
from dipaco.model.network import attention_for, evaluation_attention_for
from dipaco.model.path import PathModel, parameter_shapes
from dipaco.routing.router import featurise
from dipaco.routing.scoring import token_losses
from dipaco.run import footprint
from dipaco.run.presets import load_config
from dipaco.run.pretrained import weight_files
from dipaco.run.topology import build_topology
from tests.support.devices import CPU, CUDA, pretend_a_card
from tests.support.pretrained import save_source, settings

CARD = torch.device("cpu", 1)  # whatever is sent there is copied, as to a card
WORDS = ["card", "holds", "the", "frozen", "base", "while", "each", "volunteer", "trains", "its", "adapters"]
LOOK_SECONDS = 0.001


def loaded(config, device, bits):
    model = PathModel(config.model, build_topology(config, parameter_shapes(config.model)), device, bits=bits)
    model.adapted.load(read_base(config.model.base, weight_files(config.model.init_from)))
    return model


def rows_of(config, count):
    return np.random.default_rng(0).integers(config.model.vocabulary, size=(count, config.model.context + 1))


def training_peaks(config, device, bits, fit, peak_of):
    """As in `join`, the optimiser's state is there before the base comes."""
    model = PathModel(config.model, build_topology(config, parameter_shapes(config.model)), device, bits=bits)
    inner, files = InnerLoop(model, config), weight_files(config.model.init_from)
    inner.fits[:] = [fit]
    probed = rows_of(config, 1 + path.PROBED_AT_ONCE // config.model.context if device != CPU else 1)
    return [
        peak_of(lambda: model.adapted.load(read_base(config.model.base, files))),
        peak_of(lambda: inner.step(rows_of(config, fit.tokens // config.model.context), 1e-4)),
        peak_of(lambda: model.losses(probed)),
    ]


def inference_peaks(config, bits, window, peak_of):
    """Each gets more than it takes at once."""
    model, documents = loaded(config, CARD, bits), list(rows_of(config, 2 * footprint.MOST_TOKENS_INFERRED // 1024))
    at_once = footprint.inferred_at_once(config.model)
    with patch.object(sampling, "window_for", lambda *_: window):
        return [
            peak_of(lambda: token_losses(model, documents[: 1 + at_once // config.model.context])),
            peak_of(lambda: featurise(model, documents[:1] * (1 + at_once // 32))),
            peak_of(lambda: list(sampling.sample(model, [1] * (window - 1), 2, -1, sampling.Sampling()))),
        ]


def on_a_card(source, gigabytes):
    """Return the bits, the estimate and the peaks of training, and then of inference, on an Ampere card."""
    config = config_for(source, "training.batch_size=16")
    with pytest.MonkeyPatch.context() as patches:
        card = pretend_a_card(patches, gigabytes * 1e9 / 2**30)
        memory.require_room(config, card)
        bits, fit = memory.training_bits(config, card), memory.fits_for(config, card)[0]
        estimate = footprint.step_bytes(config, fit, memory.kernels_for(config, card), bits)
        later_bits = memory.inference_bits(config.model, card)
        window = memory.window_for(config.model, card, later_bits)
        attentions = attention_for(card, torch.bfloat16, config.model.context), evaluation_attention_for(card)
    with (
        patch.dict(os.environ, DIPACO_PRECISION="bfloat16", DIPACO_COMPILE="never"),
        patch.object(accumulator, "attention_for", lambda *_: attentions[0]),
        patch.object(path, "evaluation_attention_for", lambda _: attentions[1]),
    ):
        with LiveTensors(skipping=True) as tensors:
            training = training_peaks(config, CARD, bits, fit, tensors.peak_of)
        with LiveTensors(skipping=True) as tensors:
            inference = inference_peaks(config, later_bits, window, tensors.peak_of)
    later = later_bits, window, footprint.inference_bytes(config.model, later_bits), inference
    return (bits, fit, estimate, training), later


def show_cards(arguments, scratch):
    print("| Model | Card, GB | Bits | Step | Estimate | Load | Step | Probe | Contribution, MB |", end=" ")
    print("Bits to infer | Window | Estimate | `eval` | `reshard` | `generate` |\n|---" + "|--:" * 14 + "|")
    for name in arguments.models:
        save_zeros(scratch / name, name)
        config = config_for(scratch / name)
        payload = load_config("finetune", settings_for(scratch / name)).outer.payload
        sent = CODECS[payload].size(config.model.trainable_parameters)
        for size in arguments.gigabytes:
            (bits, fit, estimate, peaks), later = in_a_process(on_a_card, scratch / name, size)
            cells = name, f"{size:g}", bits, fit, *in_gb(estimate, *peaks), f"{sent / 1e6:.1f}"
            show(*cells, *later[:2], *in_gb(later[2], *later[3]))


def on_a_real_card(source, gigabytes):
    """Return the bits, the fit, the estimate and the peaks of training, with the allocator capped."""
    config = config_for(source, "training.batch_size=16")
    memory.cap_memory(CUDA, gigabytes * 1e9)
    bits, fit = memory.training_bits(config, CUDA), memory.fits_for(config, CUDA)[0]

    def peak_of(work):
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated()

    estimate = footprint.step_bytes(config, fit, memory.kernels_for(config, CUDA), bits)
    return bits, fit, estimate, training_peaks(config, CUDA, bits, fit, peak_of)


def show_real_card(arguments, scratch):
    print("| Model | Cap, GB | Bits | Step | Estimate | Load | Step | Probe |\n|---" + "|--:" * 7 + "|")
    for name in arguments.models:
        save_zeros(scratch / name, name)
        for size in arguments.gigabytes:
            bits, fit, estimate, peaks = in_a_process(on_a_real_card, scratch / name, size)
            show(name, f"{size:g}", bits, fit, *in_gb(estimate, *peaks))


def anonymous_bytes(process="self"):
    """Return a process's memory without mapped files, which the system can drop."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon:")), 0)


def measured_peak(work, process="self"):
    done, seen = threading.Event(), [0]

    def watch():
        while not done.wait(LOOK_SECONDS):
            seen[0] = max(seen[0], anonymous_bytes(process))

    (watcher := threading.Thread(target=watch)).start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return seen[0]


def on_this_cpu(source, bits, tokens, recompute, counting):
    """Return the estimate, and the peak of a step in float32: as counted without arithmetic, or as measured."""
    import_bitsandbytes()  # its own memory isn't the model's
    os.environ.update(DIPACO_PRECISION="float32", DIPACO_COMPILE="never")
    config, fit = config_for(source, context=tokens), footprint.Fit(tokens, recompute)
    parameter_shapes(config.model)
    before = anonymous_bytes()
    with LiveTensors(skipping=True) if counting else nullcontext() as tensors:
        peak_of = tensors.peak_of if counting else lambda work: measured_peak(work) - before
        _, peak, _ = training_peaks(config, CPU, bits, fit, peak_of)
    mapped = 2 * config.model.frozen_parameters if bits == 16 else 0
    return footprint.step_bytes(config, fit, footprint.Kernels(mixed=False), bits), peak + mapped


def show_check(arguments, _scratch):
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "16384"  # so that what is freed goes back to the system
    print("| Bits | Step | Estimate | Counted | Measured |\n|--:|---|--:|--:|--:|")
    for bits, recompute in [(16, False), (8, False), (4, True)]:
        peak = partial(in_a_process, on_this_cpu, arguments.small, bits, arguments.tokens, recompute)
        show(bits, footprint.Fit(arguments.tokens, recompute), *in_gb(*peak(True), peak(False)[1], digits=3))


def show_init(arguments, scratch):
    words = np.random.default_rng(0).choice(WORDS, (200, 300))
    documents, corpus = [" ".join(each) for each in words], scratch / "corpus.jsonl"
    corpus.write_text("".join(json.dumps({"text": each}) + "\n" for each in documents))
    places = {name: str(scratch / name) for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME")}
    save_source(source := scratch / "base", "llama", documents)  # for its tokenizer
    save_zeros(source, name := arguments.models[0])
    command = ["init", scratch / "run", "--config", "consumer", "--data", corpus, *settings(*settings_for(source))]
    with subprocess.Popen([sys.executable, "-m", "dipaco", *command], env=os.environ | places) as init:
        peak = measured_peak(partial(os.waitid, os.P_PID, init.pid, os.WEXITED | os.WNOWAIT), init.pid)
    assert init.returncode == 0
    print(f"`init` of {name} peaks at {peak / 1e9:.2f} GB, beside the mapped file.")


def in_a_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def in_gb(*sizes, digits=2):
    return [f"{each / 1e9:.{digits}f}" for each in sizes]


def show(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parts = {"card": show_cards, "check": show_check, "init": show_init, "gpu": show_real_card}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["card", "check", "init"], choices=parts)
    parser.add_argument("--models", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[8])
    parser.add_argument("--small", default="HuggingFaceTB/SmolLM2-135M", help="the model of `check`, in 16 bits")
    parser.add_argument("--tokens", type=int, default=256, help="in the step of `check`")
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](arguments, Path(scratch))
        print()


if __name__ == "__main__":
    main()
