"""A given tokenizer's special tokens and chat template, in training, `eval`, `generate` and the export."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, TokenizersBackend

from dipaco import api
from dipaco.data.token_files import decode_tokens
from dipaco.data.tokenizer import Tokenizer, refuse_if_lossy
from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.folder import RunFolder
from dipaco.run.manifest import Manifest
from dipaco.run.markers import Markers
from dipaco.run.token_layout import layout_of
from dipaco.workflows import generate
from dipaco.workflows.load_model import open_model, open_tokenizer
from tests.support.pretrained import SOURCES, save_source, settings, write_openings

SPECIAL = ["<stop>", "<s>", "<|turn|>", "<|done|>", "<pad>"]
STOP, START, TURN, DONE, PAD = range(5)
TEMPLATE = "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}"
TEMPLATES = {"default": TEMPLATE, "tool_use": "tools"}
CHAT = [{"role": "user", "content": "import os"}, {"role": "assistant", "content": "def f(x):"}]
ENGLISH = ["the old miller finds a small lamp beyond the river, and the winter garden sings slowly"] * 20


def byte_pairs(starts=False, **named):
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=280, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator(ENGLISH, trainer)
    if starts:
        inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    return TokenizersBackend(tokenizer_object=inner, **named)


def save_chat_model(folder, family, documents):
    """Like Llama 3's: a start marker, two markers that end a reply, and a template that spells out the start."""
    model = save_source(folder, family, documents, bos_token_id=START, eos_token_id=[STOP, DONE])
    named = {"bos_token": "<s>", "eos_token": "<|done|>", "pad_token": "<pad>", "extra_special_tokens": ["<|turn|>"]}
    byte_pairs(starts=True, chat_template=TEMPLATES, **named).save_pretrained(folder)
    return model


def start_run(place, documents, *changes):
    data = write_openings(place / "few.jsonl", documents, 60)
    return api.init(place / "run", api.load_config("tiny", changes), [data], device="cpu")


@pytest.fixture(scope="module")
def place(documents, tmp_path_factory):
    """A source, a run from it, and that run's export."""
    place = tmp_path_factory.mktemp("chat")
    save_chat_model(place / "source", "llama", documents)
    run = start_run(place, documents, f"model.init_from={place / 'source'}", "data.packing=chunks")
    run.export("0,0", place / "out")
    return place


def test_each_document_is_trained_on_between_its_markers(place):
    run = RunFolder.open(place / "run")
    (files,) = run.index.paths[0].values()
    layout = layout_of(run.config, run.config.model.context)
    tokens = np.concatenate([decode_tokens(run.store.get(file), layout, 320) for file in files])
    ends = np.flatnonzero(tokens == DONE)
    assert len(ends) > 1 and np.flatnonzero(tokens == START).tolist() == [0, *(ends[:-1] + 1)]


def test_a_text_gets_the_sources_ids_and_one_start_marker(place):
    source, ours = AutoTokenizer.from_pretrained(place / "source"), open_tokenizer(RunFolder.open(place / "run"))
    rendered = source.apply_chat_template(CHAT, tokenize=False)
    plain, chat, empty = (each.tolist() for each in ours.encode(["the <|turn|> river", rendered, ""]))
    assert plain == source("the <|turn|> river").input_ids and plain[0] == START and TURN in plain
    assert chat == source.apply_chat_template(CHAT).input_ids and chat.count(START) == 1
    assert empty == []
    assert ours.bytes_after(rendered, chat[:2]) == len(rendered.removeprefix("<s><|turn|>"))
    assert ours.bytes_after("<|turn|>four", [START, TURN]) == 4


def test_eval_scores_what_the_source_does_after_its_start_marker(place):
    model, tokenizer = (kind.from_pretrained(place / "source") for kind in (AutoModelForCausalLM, AutoTokenizer))
    tokens = tokenizer("def f(x): return x", return_tensors="pt").input_ids
    labels = tokens.clone()
    labels[0, : tokens.shape[1] // 2] = -100
    score = api.Run(place / "run", "cpu").evaluate(["def f(x): return x"], milestone=0)
    assert score.perplexity == pytest.approx(model(tokens, labels=labels).loss.exp().item(), rel=1e-4)


def test_generate_starts_with_the_marker_and_stops_at_any_of_the_sources_ends(place, monkeypatch):
    routed, prompts = open_model(RunFolder.open(place / "run"), torch.device("cpu")), []
    reply = routed.tokenizer.encode([" river"])[0].tolist()[1:]
    monkeypatch.setattr(generate, "sample", lambda _, prompt, *__: prompts.append(prompt) or [*reply, STOP, *reply])
    assert "".join(generate.continue_text(routed, "the", 9).pieces) == " river"
    assert prompts == [AutoTokenizer.from_pretrained(place / "source")("the").input_ids]


def test_the_export_has_the_sources_markers_and_templates(place):
    source, exported = (AutoTokenizer.from_pretrained(place / name) for name in ("source", "out"))
    assert exported.chat_template == source.chat_template == TEMPLATES
    assert exported.special_tokens_map == source.special_tokens_map
    assert set(exported.all_special_ids) == set(source.all_special_ids) == {START, TURN, DONE, PAD}
    assert exported("the <|turn|> river").input_ids == source("the <|turn|> river").input_ids
    assert exported.apply_chat_template(CHAT).input_ids == source.apply_chat_template(CHAT).input_ids
    model = AutoModelForCausalLM.from_pretrained(place / "out")
    written = model.generation_config
    assert (model.config.bos_token_id, written.bos_token_id, written.pad_token_id) == (START, START, PAD)
    assert model.config.eos_token_id == written.eos_token_id == [DONE, STOP]


def test_the_export_has_the_names_that_transformers_4_reads(place):
    config, tokenizer = (json.loads((place / "out" / f"{name}config.json").read_text()) for name in ("", "tokenizer_"))
    assert {"rope_theta": config["rope_theta"], **config["rope_scaling"]} == SOURCES["llama"]["rope_parameters"]
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert tokenizer["model_input_names"] == ["input_ids", "attention_mask"]
    assert tokenizer["additional_special_tokens"] == ["<|turn|>"] and "extra_special_tokens" not in tokenizer


UNDER_VERSION_4 = """
import json, sys, transformers
assert transformers.__version__.startswith("4.")
for folder in sys.argv[2:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(sys.argv[1], return_tensors="pt")
    model.generate(**inputs, max_new_tokens=2)
    chat = tokenizer.chat_template and tokenizer.apply_chat_template([{"role": "user", "content": "hello"}])
    print(json.dumps([inputs.input_ids[0].tolist(), chat, model(**inputs).logits[0, -1].tolist()]))
"""


@pytest.mark.long
@pytest.mark.skipif("TRANSFORMERS_4" not in os.environ, reason="`make test-long` installs it, and names its folder")
def test_an_export_gives_the_same_under_transformers_4(documents, trained_run, tmp_path):
    runs = {"scratch": api.Run(trained_run, "cpu")}
    for family in SOURCES:
        save_chat_model(source := tmp_path / family / "source", family, documents)
        runs[family] = start_run(tmp_path / family, documents, f"model.init_from={source}")
    outs, text = [tmp_path / f"{name}-out" for name in runs], "def naïve(x): <|turn|> <|end|> 12345"
    for run, out in zip(runs.values(), outs, strict=True):
        run.export("0,0", out)
    environment = os.environ | {"PYTHONPATH": os.environ["TRANSFORMERS_4"], "HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", UNDER_VERSION_4, text, *outs], env=environment)
    for run, line in zip(runs.values(), printed.splitlines(), strict=True):
        (model, tokenizer), (ids, chat, logits) = run.load_path("0,0"), json.loads(line)
        assert ids == tokenizer(text).input_ids
        hello = [{"role": "user", "content": "hello"}]
        assert chat == (tokenizer.chat_template and tokenizer.apply_chat_template(hello).input_ids)
        assert torch.allclose(torch.tensor(logits), model(torch.tensor([ids])).logits[0, -1], atol=1e-4)


def tokenizer_in(folder, tokenizer, config=None, **stated):
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | stated))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **(config or {})}))
    return Tokenizer.named(str(folder), pretrained=True)


@pytest.mark.parametrize(
    ("named", "config", "stops"),
    [
        ({}, {"eos_token_id": STOP}, [STOP]),
        ({}, {"eos_token_id": [DONE, STOP]}, [DONE, STOP]),
        ({"eos_token": "<|done|>"}, {"eos_token_id": STOP}, [DONE, STOP]),
        ({"eos_token": "<stop>"}, {"eos_token_id": 50}, [STOP]),  # an ordinary token
        ({"eos_token": "<stop>"}, {"eos_token_id": 50_256}, [STOP]),
        ({}, {}, [280]),  # and not 2, the default of Llama's config
    ],
)
def test_the_end_is_the_tokenizers_or_else_the_configs(tmp_path, named, config, stops):
    assert tokenizer_in(tmp_path, byte_pairs(**named), config).stops == stops


@pytest.mark.parametrize(
    ("starts", "stated", "start"), [(True, {}, START), (False, {}, None), (False, {"add_bos_token": True}, START)]
)
def test_a_start_marker_is_used_where_the_source_adds_one(tmp_path, starts, stated, start):
    tokenizer = tokenizer_in(tmp_path, byte_pairs(starts, bos_token="<s>"), {"bos_token_id": START}, **stated)
    assert tokenizer.start_of_document == start
    assert tokenizer.for_export().encode("a b").ids == tokenizer.encode(["a b"])[0].tolist()
    assert Tokenizer.named(str(tmp_path)).start_of_document is None  # random weights expect none


def test_a_source_that_reads_markers_as_text_still_does(tmp_path):
    assert TURN not in tokenizer_in(tmp_path, byte_pairs(split_special_tokens=True)).encode(["<|turn|>"])[0]


@pytest.mark.parametrize(("stated", "start"), [({}, [1]), ({"add_bos_token": False}, [])])
def test_a_sentencepiece_model_is_read(tmp_path, stated, start):
    proto, kind = ModelProto(), ModelProto.SentencePiece
    proto.trainer_spec.model_type = proto.trainer_spec.BPE
    pieces = {"<unk>": kind.UNKNOWN, "<s>": kind.CONTROL, "</s>": kind.CONTROL}
    for rank, (piece, its_kind) in enumerate((pieces | dict.fromkeys(["▁a", "▁", "a", "b"], kind.NORMAL)).items()):
        proto.pieces.add(piece=piece, type=its_kind, score=-rank)
    (tmp_path / "tokenizer.model").write_bytes(proto.SerializeToString())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", **stated}))
    tokenizer = Tokenizer.named(str(tmp_path), pretrained=True)
    assert (tokenizer.encode(["ab"])[0].tolist(), tokenizer.end_of_document) == ([*start, 3, 6], 2)


@pytest.mark.parametrize(
    "change",
    [
        {"start": 320},
        {"stops": [2**40]},
        {"roles": {"tokenizer_file": 1}},
        {"chat_templates": {"../outside": ""}},
        {"chat_templates": {"default": "x" * 50_001}},
    ],
    ids=lambda change: str(change)[:30],
)
def test_a_manifest_carries_only_known_tokens_and_bounded_templates(place, change):
    manifest = json.loads(RunFolder.open(place / "run").manifest.encode())
    Manifest.parse(json.dumps(manifest))
    manifest["markers"] |= change
    with pytest.raises(Invalid):
        Manifest.parse(json.dumps(manifest))


def test_a_marker_that_the_tokenizer_lacks_is_refused(place):
    with pytest.raises(Invalid, match="that its tokenizer lacks"):
        Tokenizer(open_tokenizer(RunFolder.open(place / "run")).content, DONE, Markers(start=300))


def test_a_run_with_a_trained_tokenizer_stores_no_markers(trained_run):
    assert "markers" not in json.loads(RunFolder.open(trained_run).manifest.encode())


def english_only(file, kind):
    model, trainer = {
        "wordpiece": (models.WordPiece(), trainers.WordPieceTrainer),
        "unigram": (models.Unigram(), lambda **options: trainers.UnigramTrainer(unk_token="[UNK]", **options)),
        "bpe": (models.BPE(), trainers.BpeTrainer),  # it has no unknown token, and drops what it can't spell
    }[kind]
    inner = tokenizers.Tokenizer(model)
    inner.normalizer, inner.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.Whitespace()
    inner.train_from_iterator(ENGLISH, trainer(special_tokens=["[UNK]"], show_progress=False))
    inner.save(str(file))
    return file


@pytest.mark.parametrize(("kind", "unknown"), [("wordpiece", True), ("unigram", True), ("bpe", False)])
def test_a_tokenizer_that_loses_much_of_the_text_is_refused_with_the_share(tmp_path, kind, unknown):
    tokenizer = Tokenizer.named(str(english_only(tmp_path / "english.json", kind)))
    refuse_if_lossy(tokenizer, [f"{ENGLISH[0].title()}\n\t[UNK] rivér 河"], "")
    with pytest.raises(DipacoError, match="loses 50% of this text's characters") as refusal:
        refuse_if_lossy(tokenizer, ["river"] * 1000 + ["河流 石桥花"] * 1000, "")
    assert ("% of its tokens are the unknown one" in str(refusal.value)) == unknown


def test_init_and_eval_refuse_text_that_the_tokenizer_loses(cli, tmp_path):
    chosen = settings(f"data.tokenizer={english_only(tmp_path / 'english.json', 'wordpiece')}", "seed_model.steps=1")
    dice = np.random.default_rng(0)
    for name, words in (("english", ENGLISH[0].split()), ("chinese", ["river", "河流", "石桥", "花园"])):
        write_openings(tmp_path / f"{name}.jsonl", [" ".join(dice.choice(words, 60)) for _ in range(60)])
    init = ("init", tmp_path / "run", "--config", "tiny", *chosen, "--data")
    assert "Set data.tokenizer=bpe" in cli(*init, tmp_path / "chinese.jsonl", code=1).err
    cli(*init, tmp_path / "english.jsonl")
    assert "The tokenizer loses" in cli("eval", tmp_path / "run", "--data", tmp_path / "chinese.jsonl", code=1).err


def test_a_name_in_the_home_of_nobody_is_explained():
    with pytest.raises(DipacoError, match="~nobody-at-all"):
        Tokenizer.named("~nobody-at-all/tokenizer.json")
