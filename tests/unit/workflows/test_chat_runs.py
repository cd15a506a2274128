"""Runs on conversations, from `init` to the export, against `transformers` with one conversation at a time."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from dipaco import api
from dipaco.data.conversation import Conversation
from dipaco.data.rows import packed, pieces_of
from dipaco.data.token_files import decode_probe, decode_tokens
from dipaco.model.inner import InnerLoop
from dipaco.model.micro_batches import regrouped
from dipaco.run.folder import RunFolder
from dipaco.run.token_layout import layout_of
from dipaco.run.token_marks import are_targets, ids_of
from dipaco.workflows import generate
from dipaco.workflows.load_model import open_model, open_seed_model, open_tokenizer
from tests.support.chats import chats_of, save_instruct, turns
from tests.support.devices import CPU
from tests.support.pretrained import settings
from tests.support.ranks import finish, train_on
from tests.support.source_files import json_lines
from tests.support.training import ONE_PATH, assert_trained_alike

SHORT = ("training.batch_size=2", "training.inner_steps=2", "training.tokens_per_path=2048", "model.experts=[2]")


@pytest.fixture(scope="module")
def made(documents, tmp_path_factory):
    place, chats = tmp_path_factory.mktemp("chats"), chats_of(documents)
    source = save_instruct(place / "source", documents)
    (place / "messages.jsonl").write_text(json_lines({"messages": chat} for chat in chats))
    changes = [f"model.init_from={place / 'source'}", "model.context=256", *SHORT]
    run = api.init(place / "run", api.load_config("tiny", changes), [place / "messages.jsonl"], "cpu")
    tokenizer, folder = AutoTokenizer.from_pretrained(place / "source"), RunFolder.open(place / "run")
    return SimpleNamespace(place=place, chats=chats, source=source, tokenizer=tokenizer, run=run, folder=folder)


def plain_loss(made, chats):
    """The mean loss of the answers and their end markers, and how many tokens those are."""
    total, count = 0, 0
    for chat in chats:
        asked = len(made.tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True).input_ids)
        tokens = made.tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids[:, :-1]  # less a line end
        logits = made.source(tokens).logits[0, asked - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, tokens[0, asked:], reduction="sum")
        count += len(logits)
    return total / count, count


def rows_of(made, chats):
    encoded = open_tokenizer(made.folder).encode(list(map(Conversation, chats)))
    return packed([piece for each in encoded for piece in pieces_of(each, 512, 0)], 512)


def test_a_step_and_a_probe_have_the_loss_and_gradient_of_each_answer_alone(made):
    rows, model = rows_of(made, made.chats[:7]), open_seed_model(made.folder, CPU)
    expected, _ = plain_loss(made, made.chats[:7])
    assert len(rows) < 4 and model.losses(rows).mean() == pytest.approx(expected.item(), rel=1e-5)
    config = made.folder.config
    config = config.model_copy(update={"training": config.training.model_copy(update={"clip_norm": 1e9})})
    assert InnerLoop(model, config).step(rows, 0).item() == pytest.approx(expected.item(), rel=1e-5)
    name = "model.layers.0.mlp.up_proj.weight"
    (gradient,) = torch.autograd.grad(expected, made.source.get_parameter(name))
    assert torch.allclose(model.network.get_parameter(name).grad, gradient, atol=1e-6)


def test_micro_batches_fit_and_have_little_padding(made):
    parts = regrouped(rows := rows_of(made, made.chats), 1000, CPU)
    real = sum(np.flatnonzero(targets >= 0)[-1] + 1 for part in parts for targets in part.targets)
    assert max(part.inputs.size for part in parts) <= 1000 and sum(part.inputs.size for part in parts) < 1.05 * real
    assert sum((part.targets >= 0).sum() for part in parts) == are_targets(rows).sum()


def test_files_and_probes_hold_whole_conversations_that_the_users_words_route(made):
    folder, texts = made.folder, {made.tokenizer.apply_chat_template(c, tokenize=False)[:-1]: c for c in made.chats}
    for path, name in enumerate(made.run.paths):
        (file,) = folder.index.files_of(path)
        rows = decode_tokens(folder.store.get(file), layout_of(folder.config, 256), 320).reshape(-1, 257)
        probe = decode_probe(folder.store.get(folder.manifest.shards[path].probe), folder.config)
        parts = regrouped(np.concatenate([rows, probe], dtype=np.int64), 1, CPU)
        found = [texts[made.tokenizer.decode([*part.inputs[0], part.targets[0, -1]])] for part in parts]
        assert len(found) == folder.manifest.shards[path].documents + len(probe) > 20
        assert set(made.run.route([chat[0]["content"] for chat in found])) == set(made.run.route(found)) == {name}


def test_eval_gives_the_answers_beside_the_whole_and_scores_written_chats_alike(made, cli):
    written = [made.tokenizer.apply_chat_template(chat, tokenize=False) for chat in made.chats]
    score = json.loads(cli("eval", made.folder.path, "--data", made.place / "messages.jsonl", "--json").out)
    as_text, (loss, count) = made.run.evaluate(written), plain_loss(made, made.chats)
    assert (score["tokens"], score["perplexity"]) == (as_text.tokens, as_text.perplexity) and not as_text.assistant
    assert score["bits_per_byte"] == as_text.bits_per_byte and score["tokens"] > count
    expected = {"perplexity": pytest.approx(math.exp(loss.item()), rel=1e-5), "tokens": count, "conversations": 80}
    assert score["assistant"] == expected == vars(made.run.evaluate(made.chats, reroute=16).assistant)
    assert "The assistant's turns: perplexity" in cli("eval", made.folder.path).out


def test_the_router_sees_no_scored_token(made):
    model, seen = open_model(made.folder, CPU), []
    routed = type(model)(**vars(model) | {"featurise": lambda each: seen.extend(each) or model.featurise(each)})
    chat = Conversation(turns("import os " * 20, "Done."))
    assert routed.score([chat]).tokens + len(seen[0]) == len(model.tokenizer.encode([chat])[0])
    assert model.tokenizer.decode(seen[0].tolist()).count("import os") > 2


def test_generate_answers_a_users_turn_and_stops_at_its_end(made, cli, monkeypatch):
    prompts, reply = [], made.tokenizer("Yes<|im_end|>more").input_ids
    monkeypatch.setattr(generate, "sample", lambda _, prompt, *__: prompts.append(prompt) or iter(reply))
    assert [cli("generate", made.folder.path, "Why?", *raw).out for raw in ([], ["--raw"])] == ["Yes\n", "Why?Yes\n"]
    asked = made.tokenizer.apply_chat_template(turns("Why?"), add_generation_prompt=True).input_ids
    assert prompts == [asked, made.tokenizer("Why?").input_ids]


def test_added_conversations_keep_their_turns_also_in_a_reshard(made, documents, cli, copy, tmp_path):
    run, data = copy(made.folder.path), tmp_path / "more.jsonl"
    data.write_text(json_lines({"messages": chat} for chat in chats_of(documents[100:], 40)))
    cli("amend", run, "--data", data, "--offline")
    cli("reshard", run, *settings("router.kind=kmeans", "router.features=tokens"), "--offline")
    folder = RunFolder.open(run)
    rows = [decode_tokens(folder.store.get(each), layout_of(folder.config, 256), 320) for each in folder.index.files()]
    parts = regrouped(np.concatenate(rows, dtype=np.int64).reshape(-1, 257), 1, CPU)
    assert len(parts) > 90 and {part.targets[0, -1] for part in parts} == set(folder.manifest.markers.stops)
    assert json.loads(cli("eval", run, "--json").out)["added"]["assistant"]["conversations"]


@pytest.mark.long
@pytest.mark.parametrize("how", [(), ("--synchronous",)])
def test_ranks_with_unequal_numbers_of_targets_train_as_one_does(made, cli, copy, swarm, tmp_path, how):
    changes = (f"model.init_from={made.place / 'source'}", "model.context=256", *SHORT, *ONE_PATH)
    cli(
        "init",
        start := tmp_path / "start",
        "--config",
        "tiny",
        "--data",
        made.place / "messages.jsonl",
        *settings(*changes),
    )
    alone, together = copy(start, "alone"), copy(start, "together")
    cli("train", alone, *how)
    finish(train_on(swarm, 2, together, *how))
    assert_trained_alike(start, together, alone)


def test_a_trained_tokenizer_gets_a_template_and_learns_from_long_chats_among_text(documents, cli, tmp_path):
    chats = chats_of(documents, 60)
    records = [*({"messages": chat} for chat in chats), *({"text": text[:200]} for text in documents[60:80])]
    (data := tmp_path / "mixed.jsonl").write_text(json_lines(records))
    init = ("init", tmp_path / "run", "--config", "tiny", "--data", data, *settings(*SHORT, "seed_model.steps=1"))
    assert "Leave out data.packing" in cli(*init, *settings("data.packing=chunks"), code=1).err
    assert "of the conversations are longer than model.context" in cli(*init).out
    run = api.Run(tmp_path / "run", "cpu")
    run.train()
    assert run.evaluate(chats).assistant.perplexity < 0.9 * run.evaluate(chats, milestone=0).assistant.perplexity
    run.export("0", tmp_path / "out")
    exported, ours = AutoTokenizer.from_pretrained(tmp_path / "out"), open_tokenizer(RunFolder.open(run.folder))
    tokens = exported.apply_chat_template(turns("Hi", "Yes")).input_ids
    assert tokens == ids_of(ours.encode([Conversation(turns("Hi", "Yes"))])[0]).tolist()
    assert exported.decode(tokens) == "User:\nHi\n\nAssistant:\nYes<|end|>" and tokens[-1] == exported.eos_token_id
