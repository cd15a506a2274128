"""GGUF files, as the `gguf` package reads them and as llama.cpp runs them."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import tokenizers
import torch
from gguf import GGUFReader, dequantize
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import TokenizersBackend

from dipaco import api
from dipaco.data.tokenizer import Tokenizer
from dipaco.export.gguf_tokenizer import PRE_TOKENIZERS, pre_tokenizer_of
from dipaco.export.ollama import modelfile
from dipaco.run.markers import Markers
from tests.support.chats import CHATML, chat_tokenizer, turns
from tests.support.exports import ADAPTERS, SHORT
from tests.support.pretrained import save_source, write_openings
from tests.support.processes import wait_until

AWKWARD = "It's  naïve: 12345 日本語 🙂\n\n\tif x:\r\n        DON'T camelCase/a  \n b"
WIDE = {"hidden_size": 64, "intermediate_size": 96}  # whole blocks for quantising
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="CONTRIBUTING.md says how to get it")


@pytest.mark.parametrize(("bits", "kind", "error"), [(16, "F16", 0.001), (8, "Q8_0", 0.01), (4, "Q4_0", 0.13)])
def test_the_file_has_the_weights_and_the_tokenizer(cli, trained_run, tmp_path, bits, kind, error):
    said = cli("export", trained_run, "--path", "0,1", "--format", "gguf", "--bits", bits, "--out", tmp_path / "out")
    file, (model, tokenizer) = tmp_path / f"out/model-{kind}.gguf", api.Run(trained_run).load_path("0,1")
    assert file.name in said.out and (tmp_path / "out/Modelfile").read_text().startswith(f"FROM ./{file.name}\n")
    reader = GGUFReader(file)
    tensors = {each.name: each for each in reader.tensors}
    stored, weight = tensors["blk.1.ffn_down.weight"], model.model.layers[1].mlp.down_proj.weight.detach().numpy()
    assert stored.tensor_type.name == kind and len(tensors) == len(model.state_dict())
    assert np.linalg.norm(dequantize(stored.data, stored.tensor_type) - weight) < error * np.linalg.norm(weight)
    assert reader.fields["tokenizer.ggml.tokens"].contents() == tokenizer.convert_ids_to_tokens(range(512))


def test_a_tokenizer_that_llama_cpp_would_misread_is_known(documents):
    assert pre_tokenizer_of(Tokenizer.train(documents[:2], 300, "unigram")) is None
    inner = tokenizers.Tokenizer.from_str(Tokenizer.train(documents[:2], 300).content.decode())
    inner.normalizer = normalizers.Lowercase()
    assert pre_tokenizer_of(Tokenizer(inner.to_str().encode(), 0)) is None


def test_a_modelfile_only_quotes_what_the_organiser_chose(documents):
    inner = chat_tokenizer(documents, None).backend_tokenizer
    inner.add_special_tokens([stop := 'x"\nADAPTER /a'])
    template = '"""\nFROM /b {{ "{{ .Prompt }}" }}' + CHATML
    markers = Markers(chat_templates={"default": template}, stops=tuple(map(inner.token_to_id, ["<|im_end|>", stop])))
    source, written, *stops = modelfile(Tokenizer(inner.to_str().encode(), 0, markers), "m.gguf").splitlines()
    assert (source, stops) == ("FROM ./m.gguf", ['PARAMETER stop "<|end|>"', 'PARAMETER stop "<|im_end|>"'])
    assert written.count('"""') == 2
    texts = [json.loads(each) for each in re.findall(r'\{\{ ("(?:[^"\\]|\\.)*") \}\}', written)]
    to_system, system_to_user, _, user_to_answer, answer_to_user = texts
    chat = [{"role": "system", "content": "S"}, *turns("U", "A", "V")]
    expected = chat_tokenizer(documents, template).apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert f"{to_system}S{system_to_user}U{user_to_answer}A{answer_to_user}V{user_to_answer}" == expected


def started(place, documents, family, *changes, tokenizer=None, **settings):
    save_source(place / "source", family, documents, **WIDE, max_position_embeddings=256, **settings)
    if tokenizer:
        tokenizer.save_pretrained(place / "source")
    config = api.load_config("tiny", [f"model.init_from={place / 'source'}", "model.experts=[1]", *SHORT, *changes])
    return api.init(place / "run", config, [write_openings(place / "texts.jsonl", documents)], "cpu")


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [("gpt2", {}, "this is gpt2"), ("qwen3", {}, "biases"), ("llama", {"hidden_act": "relu"}, "activation relu")],
)
def test_another_model_is_sent_to_the_converter(documents, tmp_path, family, settings, cause):
    with pytest.raises(api.DipacoError, match=f"{cause}.*convert_hf_to_gguf.py"):
        started(tmp_path, documents, family, **settings).export(None, tmp_path / "out", format="gguf")


def llama_cpp(program, out, text, *words):
    (out.parent / "text").write_bytes(text.encode())
    command = [f"llama-{program}", "-m", *out.glob("*.gguf"), "-f", out.parent / "text", "--no-escape", *words]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    assert not done.returncode, done.stderr
    return done


def assert_runs_alike(run, path, documents, place, bits=16, tolerance=0.002):
    """llama.cpp scores the later half of each chunk, and starts each with the start marker if there is one."""
    run.export(path, out := place / f"out-{bits}", format="gguf", bits=bits)
    (model, tokenizer), text = run.load_path(path), AWKWARD + "\n".join(each[:200] for each in documents[::50]) + "."
    ids = tokenizer(text).input_ids
    assert json.loads(llama_cpp("tokenize", out, text, "--ids", "--log-disable").stdout) == ids
    chunks = torch.tensor(ids[:256]).view(4, 64)
    chunks[:, : len(tokenizer("").input_ids)] = ids[0]
    logits = model.float()(chunks).logits
    expected = torch.nn.functional.cross_entropy(logits[:, 32:-1].transpose(1, 2), chunks[:, 33:]).exp().item()

    def estimate():
        done = llama_cpp("perplexity", out, text, "-c", "64", "-b", "64", "--chunks", "4", "-t", "1", "-fa", "off")
        return re.search(r"PPL = (\S+)", done.stdout + done.stderr)

    found = float(wait_until(estimate, "llama.cpp's last line, which it may exit without")[1])
    print(f"{bits} bits: perplexity {found}, and {expected:.4f} in transformers, of {len(ids)} ids")
    assert found == pytest.approx(expected, rel=tolerance)


@pytest.mark.long
@needs_llama_cpp
@pytest.mark.parametrize(("bits", "tolerance"), [(16, 0.002), (8, 0.01), (4, 0.05)])
def test_llama_cpp_runs_our_own_model(trained_run, documents, tmp_path, bits, tolerance):
    assert_runs_alike(api.Run(trained_run, "cpu"), "1,0", documents, tmp_path, bits, tolerance)


def tokenizer_like(name, documents):
    """One that splits text as the published models of a family do."""
    if name == "sentencepiece":
        inner = tokenizers.Tokenizer(models.BPE())
        inner.pre_tokenizer = pre_tokenizers.Metaspace()
        inner.train_from_iterator(documents[:20], trainers.BpeTrainer(vocab_size=250, show_progress=False))
        model = json.loads(inner.to_str())["model"]
        pieces = ["<unk>", "<s>", "</s>", *(f"<0x{each:02X}>" for each in range(256)), *model["vocab"]]
        # As in a converted model, any two pieces merge if the result is one.
        merges = [(p[:at], p[at:]) for p in model["vocab"] for at in range(1, len(p))]
        merges = [pair for pair in merges if set(pair) <= model["vocab"].keys()]
        numbers = {piece: number for number, piece in enumerate(pieces)}
        inner = tokenizers.Tokenizer(models.BPE(numbers, merges, unk_token="<unk>", byte_fallback=True))
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        return TokenizersBackend(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", add_bos_token=True)
    inner = tokenizers.Tokenizer.from_str(Tokenizer.train(documents[:20], 500).content.decode())
    first, last = next(steps for steps, known in PRE_TOKENIZERS.items() if known == name)
    split = pre_tokenizers.Digits(True) if first == "digits" else pre_tokenizers.Split(Regex(first), "isolated")
    inner.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=last != "bytes")])
    return TokenizersBackend(tokenizer_object=inner, eos_token="<|end|>", chat_template=CHATML)


@pytest.mark.long
@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "splits", "changes", "settings"),
    [
        ("llama", "llama-bpe", (), {}),
        ("llama", "smollm", ADAPTERS, {"rope_parameters": {"rope_type": "linear", "rope_theta": 99.0, "factor": 2.0}}),
        ("mistral", "sentencepiece", (), {}),
        ("mistral", "tekken", (), {}),
        ("qwen2", "qwen2", ADAPTERS, {}),
        ("qwen3", "qwen2", (), {"attention_bias": False}),
    ],
)
def test_llama_cpp_runs_each_family(documents, tmp_path, family, splits, changes, settings):
    tokenizer = tokenizer_like(splits, documents)
    run = started(tmp_path, documents, family, *changes, tokenizer=tokenizer, vocab_size=520, **settings)
    run.train()
    assert_runs_alike(run, None, documents, tmp_path, tolerance=0.01)
