"""Adapters alone, and merged into their base."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from dipaco.model.hub_kernels import import_bitsandbytes
from dipaco.run.folder import RunFolder
from dipaco.workflows.load_model import open_model
from tests.support.devices import CPU
from tests.support.exports import ADAPTERS, tuned

TOKENS = torch.arange(1, 40)[None]


@pytest.mark.parametrize("family", ["qwen2", pytest.param("gpt2", marks=pytest.mark.long)])
def test_peft_loads_a_path_or_the_average_onto_the_base(cli, documents, tmp_path, family):
    import_bitsandbytes()
    from peft import PeftModel

    run, logits = tuned(tmp_path, documents, family, *ADAPTERS), {}
    for name, words in {"path": ["--path", 1], "merged": ["--merged", "--no-eval"]}.items():
        assert "PeftModel" in cli("export", run.folder, *words, "--format", "peft", "--out", tmp_path / name).out
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "source", dtype=torch.float32)
        logits[name] = PeftModel.from_pretrained(base, tmp_path / name)(TOKENS).logits
        cli("export", run.folder, *words, "--out", tmp_path / f"plain-{name}")
        plain = AutoModelForCausalLM.from_pretrained(tmp_path / f"plain-{name}", dtype=torch.float32)
        torch.testing.assert_close(logits[name], plain(TOKENS).logits, atol=0.08, rtol=0)
    routed = open_model(RunFolder.open(run.folder), CPU)
    routed.load_path(1)
    torch.testing.assert_close(logits["path"], routed.model.network(TOKENS).logits, atol=0.08, rtol=0)
    assert (logits["path"] - logits["merged"]).abs().max() > 0.5
    ids = AutoTokenizer.from_pretrained(tmp_path / "path")("def main").input_ids
    assert ids == routed.tokenizer.encode(["def main"])[0].tolist()
    assert str(tmp_path) not in (tmp_path / "path/adapter_config.json").read_text()
