"""The most RAM that writing an adapter run's export takes, mapped pages included, on a base of zeros. Linux only."""

import argparse
import resource
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from benchmarks.speed.large_bases import SHAPES, config_for, save_zeros
from dipaco.data.tokenizer import Tokenizer
from dipaco.export import checkpoint, gguf, plain
from dipaco.model.path import parameter_shapes
from dipaco.run.topology import build_topology


def export(source, out, bits):
    """The run is a stand-in, as `init` would hash and copy the whole base."""
    config, tokenizer = config_for(source), Tokenizer.train([__doc__], 300)
    topology = build_topology(config, parameter_shapes(config.model))
    run = SimpleNamespace(id="0" * 64, config=config, topology=topology, manifest=SimpleNamespace(base=source))
    adapters = (np.ones(slot.size, np.float32) for slot in topology.slots)
    with patch.multiple(checkpoint, obtain_base=lambda _: None, base_paths=lambda _: [source / "model.safetensors"]):
        model = checkpoint.Checkpoint(run, tokenizer, adapters)
    gguf.write(run, tokenizer, model, bits, out) if bits else plain.write(run, tokenizer, model, out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Llama-3.1-8B", choices=SHAPES)
    parser.add_argument("--blocks", type=int, help="(default: as many as the model has)")
    parser.add_argument("--gguf-bits", type=int, choices=gguf.TYPES, help="write a GGUF file, and not safetensors")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as out:
        save_zeros(Path(source), arguments.model, **{"num_hidden_layers": arguments.blocks} if arguments.blocks else {})
        export(Path(source), Path(out), arguments.gguf_bits)
        written = sum(file.stat().st_size for file in Path(out).iterdir())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"Writing {written / 1e9:.2f} GB peaks at {peak / 1e9:.2f} GB.")


if __name__ == "__main__":
    main()
