import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from dipaco.routing import routed_model
from dipaco.routing.router import featurise
from dipaco.run.events import silent
from dipaco.run.folder import RunFolder
from dipaco.workflows.load_model import held_out, open_model


@pytest.fixture(scope="module")
def routed(trained_run):
    folder = RunFolder.open(trained_run)
    return open_model(folder, torch.device("cpu")), held_out(folder, "validation")


def test_features_see_the_first_32_tokens_and_nothing_else(routed):
    model, texts = routed
    (document,) = model.tokenizer.encode(texts[:1])
    together = featurise(model.model, [document, document[:32], document[:31], document[:5]])
    assert np.allclose(together[0], together[1], atol=1e-6)
    assert not np.allclose(together[1], together[2], atol=1e-4)
    assert np.allclose(
        together[3], model.model.hidden_states(torch.tensor(document[None, :5]))[0].mean(0).detach(), atol=1e-5
    )


def test_the_score_is_that_of_a_plain_loop_over_each_token_that_the_router_has_not_seen(routed):
    model, texts = routed
    texts = [text[:size] for text, size in zip(texts, (600, 12, 600, 40, 600, 90), strict=False)]
    nats, size = [], 0
    for text, document in zip(texts, model.tokenizer.encode(texts), strict=True):
        first = 32 if len(document) > 32 else len(document) // 2
        model.load_path(*model.route([document[:first]]))
        size += len(text.encode()) - len(model.tokenizer.decode(document[:first].tolist()).encode())
        for position in range(first, len(document)):
            window = torch.tensor(document[None, (position - 1) // 64 * 64 : position])
            nats.append(-model.model.network(window).logits[0, -1].log_softmax(0)[document[position]].item())
    score = model.score([*texts, "a", ""], silent)
    assert (score.tokens, score.documents) == (len(nats), 6)
    assert score.perplexity == pytest.approx(math.exp(np.mean(nats)), rel=1e-4)
    assert score.bits_per_byte == pytest.approx(sum(nats) / math.log(2) / size, rel=1e-4)


@pytest.mark.parametrize("reroute", [None, 100])
@pytest.mark.parametrize("length", [2, 3, 9, 32, 33])
def test_no_scored_token_of_a_short_row_reaches_the_router(routed, length, reroute):
    model, _ = routed
    text, shown = "~" * length, []
    assert len(model.tokenizer.encode([text])[0]) == length
    watched = replace(model, featurise=lambda documents: shown.extend(documents) or model.featurise(documents))
    score = watched.score([text], reroute=reroute)
    assert score.documents == 1
    assert score.tokens == length - max(map(len, shown)) == {2: 1, 3: 2, 9: 5, 32: 16, 33: 1}[length]
    assert score.bits_per_byte == pytest.approx(math.log2(score.perplexity))


def test_short_rows_are_not_padded_to_the_context(routed, monkeypatch):
    model, _ = routed
    shapes, token_losses = [], model.model.token_losses
    monkeypatch.setattr(model.model, "token_losses", lambda *both: shapes.append(both[0].shape) or token_losses(*both))
    assert model.score(["~" * 9] * 600).tokens == 3000
    assert shapes == [(512, 8), (88, 8)]


def test_eval_reports_each_path_and_the_paths_add_up(cli, trained_run, documents, tmp_path):
    (file := tmp_path / "few.jsonl").write_text(
        "\n".join(json.dumps({"text": each[:600]}) for each in documents[:300:25])
    )
    plain, rerouted = (
        json.loads(cli("eval", trained_run, "--data", file, "--json", *more).out) for more in ([], ["--reroute", 8])
    )
    for score in (plain, rerouted):
        used = [each for each in score["paths"] if each["tokens"]]
        assert [each["path"] for each in score["paths"]] == ["0,0", "0,1", "1,0", "1,1"]
        assert sum(each["tokens"] for each in used) == score["tokens"] == plain["tokens"]
        nats = sum(each["tokens"] * math.log(each["perplexity"]) for each in used)
        assert math.exp(nats / score["tokens"]) == pytest.approx(score["perplexity"])
    assert sum(each["documents"] for each in plain["paths"]) == 12
    assert rerouted["perplexity"] != plain["perplexity"]
    rows = [line.split() for line in cli("eval", trained_run, "--data", file).out.splitlines()[-4:]]
    assert [row[3] for row in rows] == [f"{e['perplexity']:.2f}" if e["tokens"] else "-" for e in plain["paths"]]


def test_before_a_split_a_path_gets_the_documents_of_all_its_descendants(routed):
    model, texts = routed
    documents, coarse = (
        model.tokenizer.encode(texts),
        replace(model, path_names=("0,0", "1,0"), path_of_shard=[0, 1, 0, 1]),
    )
    assert coarse.route(documents) == [final % 2 for final in model.route(documents)] != model.route(documents)


def test_rerouting_scores_the_same_tokens_in_the_same_windows(routed):
    model, texts = routed
    texts = [text[:900] for text in texts[:4]]
    assert model.score(texts, reroute=10**30).perplexity == pytest.approx(model.score(texts).perplexity, rel=1e-5)
    alike = replace(model, load_path=lambda path: model.load_path(None))
    assert alike.score(texts, reroute=5).perplexity == pytest.approx(alike.score(texts).perplexity, rel=1e-5)


@pytest.fixture(scope="module")
def document(routed):
    """The one whose path changes most often."""
    model, texts = routed
    documents = [each[:96] for each in model.tokenizer.encode(texts) if len(each) >= 96]
    return documents[np.argmax([np.count_nonzero(np.diff(each.paths)) for each in model.reroute(documents, 2)])]


@pytest.fixture(params=["sound", "leaky"])
def leaky(request, monkeypatch):
    """The leaky variant lets a stretch's first token count towards the choice of its own path."""
    if request.param == "leaky":
        sound = routed_model.decayed_losses_before
        monkeypatch.setattr(
            routed_model, "decayed_losses_before", lambda losses, starts: sound(np.append(losses, 0), starts + 1)
        )
    return request.param == "leaky"


def test_no_token_changes_an_earlier_loss_or_any_route_up_to_its_own(routed, document, leaky):
    model, _ = routed
    places = [place for place in range(32, 96) for _ in range(2)]
    variants = [document.copy() for _ in places]
    for variant, place, token in zip(variants, places, np.random.default_rng(0).integers(1, 512, 128), strict=True):
        variant[place] = token
    original, *changed = model.reroute([document, *variants], 2)
    assert len(set(original.paths)) > 1
    unmoved = [
        (each.paths[: place - 31] == original.paths[: place - 31]).all()
        and np.allclose(each.losses[: place - 32], original.losses[: place - 32], atol=1e-5)
        for each, place in zip(changed, places, strict=True)
    ]
    assert all(unmoved) != leaky


def test_the_probabilities_of_a_next_token_sum_to_one_where_the_path_is_chosen(routed, document, leaky):
    model, _ = routed
    (whole,) = model.reroute([document], 1)
    switches = 33 + np.flatnonzero(np.diff(whole.paths))[:3]
    contests = (model.reroute([np.append(document[:at], token) for token in range(512)], 1) for at in switches)
    totals = (sum(math.exp(-each.losses[-1]) for each in contest) for contest in contests)
    assert all(each == pytest.approx(1, abs=1e-4) for each in totals) != leaky
