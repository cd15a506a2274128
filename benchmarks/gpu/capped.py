"""A volunteer stays within --max-gpu-gb, and frees the card while it is paused.

It trains `consumer`, or adapters on random weights in the shape of Llama-3.1-8B. Memory is what the driver says that
its processes use. In a rehearsal, the volunteer's RAM stands in for that.
"""

import argparse
import json
import subprocess

import numpy as np
import psutil
import torch

from benchmarks.common import print_header, print_row
from benchmarks.gpu.nodes import CONSUMER, ENDLESS, MERGED, TOY, new_swarm, output_of, start_run, wait_for
from benchmarks.speed.large_bases import save_zeros
from dipaco.peer.resources import memory_needed
from dipaco.run.folder import RunFolder
from tests.support.pretrained import save_source

CAP_GB, TOO_FEW_GB = 8, 2
MOST_PAUSED_GB = 0.2  # less than a CUDA context
ROUNDS = 3  # enough for it to compile, and to measure a held-out loss
SHORT_ROUNDS = ["training.inner_steps=16", "training.round_seconds=30"]
ON_A_BASE = ["training.batch_size=2", "data.held_out_documents=40", *SHORT_ROUNDS]
TOY_BASE = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
TOY_BASE |= {"num_hidden_layers": 2, "intermediate_size": 64, "vocab_size": 320}
DRAWN = 1_000_003  # values, which repeat. It is a prime, so that rows differ


def save_base(folder, **changes):
    """Weights of zero would give no gradients."""
    save_source(folder, "llama", [json.__doc__] * 2)  # for its tokenizer
    save_zeros(folder, "Llama-3.1-8B", **changes)
    content = np.memmap(folder / "model.safetensors", np.uint8)
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    drawn, one = (each.bfloat16().view(torch.int16).numpy() for each in (0.02 * torch.randn(DRAWN), torch.ones(1)))
    for tensor in json.loads(content[8:start].tobytes()).values():
        values = content[start:][slice(*tensor["data_offsets"])].view(np.int16)
        values[:] = np.resize(drawn, len(values)) if len(tensor["shape"]) > 1 else one
    content.flush()


def card_gb(process):
    """Return what the driver sees a process and its children use."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    family = {each.pid for each in (process, *process.children(recursive=True))}
    rows = (map(int, line.split(",")) for line in subprocess.check_output(query, text=True).splitlines())
    return sum(mebibytes for pid, mebibytes in rows if pid in family) * 2**20 / 1e9


class Meter:
    def __init__(self, rehearsal):
        self.rehearsal = rehearsal
        self.most_gb = self.most_ram_gb = 0

    def read(self, peer):
        ram = (process := psutil.Process(peer.popen.pid)).memory_info().rss / 1e9
        now = ram if self.rehearsal else card_gb(process)
        self.most_gb, self.most_ram_gb = max(self.most_gb, now), max(self.most_ram_gb, ram)
        return now


def run_for(arguments, folder):
    if not arguments.adapters:
        return ("tiny", TOY) if arguments.rehearsal else ("consumer", [*CONSUMER, *SHORT_ROUNDS])
    save_base(folder, **TOY_BASE if arguments.rehearsal else {})
    toy = [*TOY, "model.context=64", "training.inner_steps=4"] if arguments.rehearsal else ENDLESS
    return "finetune", [f"model.init_from={folder}", *ON_A_BASE, *toy]


def check_pause(swarm, peer, meter):
    output_of(swarm, "pause", "--state-dir", peer.home)
    wait_for(peer, "Now paused", meanwhile=lambda: meter.read(peer))
    paused, merges = meter.read(peer), peer.output.count(MERGED)
    output_of(swarm, "resume", "--state-dir", peer.home)
    wait_for(peer, MERGED, merges + 1, lambda: meter.read(peer))
    print()
    print_header("Paused, GB", "Resumed")
    print_row(f"{paused:.2f}", f"{meter.read(peer):.2f}")
    assert meter.rehearsal or paused <= MOST_PAUSED_GB, "a pause doesn't free the card"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapters", action="store_true")
    parser.add_argument("--rehearsal", action="store_true")
    arguments = parser.parse_args()
    toy, meter = arguments.rehearsal, Meter(arguments.rehearsal)
    with new_swarm(toy) as swarm:
        _, address = start_run(swarm, *run_for(arguments, swarm.folder / "base"), megabytes=1 if toy else 20)
        peer = swarm.join("peer", address, *([] if toy else ["--device", "cuda", "--max-gpu-gb", CAP_GB]))
        wait_for(peer, MERGED, ROUNDS, lambda: meter.read(peer))
        speed = max(each["tokens_per_second"] for each in swarm.status(address)["peers"])
        reckoned = memory_needed(RunFolder.open(swarm.folder / "run").manifest, "training on a GPU") / 1e9
        print_header("Cap, GB", "Peak", "RAM, with mapped files", "RAM that `join` reckons", "Tokens/s")
        print_row(CAP_GB, *(f"{each:.2f}" for each in (meter.most_gb, meter.most_ram_gb, reckoned)), f"{speed:,}")
        if not arguments.adapters:  # a large base would take minutes to show the same
            check_pause(swarm, peer, meter)
            refused = swarm.join("refused", address, "--max-gpu-gb", TOO_FEW_GB)
            assert refused.popen.wait() == 1 and "--max-gpu-gb" in refused.output, "a cap that is too low isn't refused"
        assert meter.most_gb, "nvidia-smi doesn't list the volunteer. In a container, share the host's process ids"
        assert meter.most_gb <= CAP_GB, f"it took {meter.most_gb:.2f} GB"
        assert "ran out of memory" not in peer.output, "its estimate was too low, and it had to back off"


if __name__ == "__main__":
    main()
