"""Nothing asks the hub for native code."""

import subprocess
import sys

import pytest
import torch

SCRIPT = """
import sys, kernels, torch, transformers
asked = []
kernels.get_kernel = lambda name, **_: asked.append(name)
from dipaco.model.adapters import with_adapters
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, vocab_size=8)
with_adapters(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)), 1)
assert "bitsandbytes" in sys.modules and sys.modules["kernels"] is kernels
print(asked)
"""


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="only there does bitsandbytes ask")
def test_adapters_are_built_without_the_hubs_kernels():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.stdout.strip() == "[]", result.stdout + result.stderr
    assert "pip install" not in result.stderr
