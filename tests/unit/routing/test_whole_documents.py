"""The default router: shards of whole documents, their nested clusters, and a path for each window."""

import json
import math
from collections import Counter
from dataclasses import replace
from functools import partial
from random import Random

import numpy as np
import pytest
import torch

from dipaco.data.tokenizer import Tokenizer
from dipaco.routing import routed_model
from dipaco.routing.fitting import Corpus
from dipaco.routing.router import featuriser
from dipaco.run.auto_shape import describe_plan
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.events import silent
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config
from dipaco.run.tree import apportion
from dipaco.workflows.fitting import fit_router
from dipaco.workflows.load_model import held_out, open_model
from tests.support.kinds import AUTO_SHAPE, documents_by_kind

CPU = torch.device("cpu")
PLENTY = Corpus(10**9, 1000)
NOTICE = "This file is free software, and comes with no warranty whatever; see the licence. "


@pytest.fixture(scope="module")
def kinds():
    return documents_by_kind(200_000)


@pytest.fixture(scope="module")
def tokenizer(kinds):
    return Tokenizer.train([text for texts in kinds.values() for text in texts], 300, "bpe")


@pytest.fixture(scope="module")
def fit(kinds, tokenizer):
    class NoModel:  # so nothing can run one
        device = CPU

    def fit(*settings, texts=None, corpus=PLENTY):
        texts = list(texts or (text for each in kinds.values() for text in each))
        Random(0).shuffle(texts)
        config = load_config("tiny", ["model.vocabulary=300", *settings])
        return fit_router(NoModel, config, tokenizer, texts, corpus, silent)

    return fit


def shares_of(fitted):
    return sorted(each / sum(fitted.tokens) for each in fitted.tokens)


def test_each_kind_gets_a_shard_of_its_own_size_and_a_prefix_tells_which(fit, tokenizer):
    fitted, unseen = fit("model.experts=[3]"), documents_by_kind(30_000, skip=200_000)
    chosen = {}
    for kind, texts in unseen.items():
        documents = tokenizer.encode(texts)
        ((chosen[kind], whole),) = Counter(fitted.route(documents)).most_common(1)
        early = fitted.route([each[:100] for each in documents]).count(chosen[kind])
        assert whole > 0.9 * len(texts) and early > 0.7 * len(texts)
    assert len(set(chosen.values())) == 3 and shares_of(fitted)[-1] > 2 * shares_of(fitted)[0]


def test_documents_that_all_start_alike_are_parted_by_the_rest(fit, kinds, tokenizer):
    texts = {kind: [NOTICE + text for text in kinds[kind]] for kind in ("code", "cipher")}
    both = [*texts["code"], *texts["cipher"]]
    fitted = fit("model.experts=[2]", texts=both)
    code, cipher = (set(fitted.route(tokenizer.encode(each))) for each in texts.values())
    assert len(code) == len(cipher) == 1 and code != cipher
    with pytest.raises(DipacoError, match="differ in their first 32 tokens"):
        fit("model.experts=[2]", "router.features=tokens", texts=both)


def test_one_kind_of_text_gets_equal_shards_by_its_first_tokens_unless_something_speaks_against_it(
    fit, kinds, tokenizer
):
    fitted, documents = fit(texts=kinds["code"]), tokenizer.encode(kinds["code"])
    assert fitted.config.router.features == "tokens" and shares_of(fitted) == pytest.approx([1 / 4] * 4, abs=0.02)
    assert fitted.route(documents) == fitted.route([each[:32] for each in documents])
    for setting in ("router.features=documents", "data.allow_local=true", "model.experts=[1]"):
        assert fit(setting, texts=kinds["code"]).config.router.reads_all
    assert fit(texts=[NOTICE + text for text in kinds["code"]]).config.router.reads_all


def test_a_small_shard_grows_only_if_it_would_be_learned_by_heart_or_lack_held_out_text(fit):
    three = partial(fit, "model.experts=[3]", "training.tokens_per_path=500000")
    natural, scarce = shares_of(three())[0], shares_of(three(corpus=Corpus(300_000, 1000)))[0]
    assert 500_000 / (natural * 300_000) > 7 and 5.5 < 500_000 / (scarce * 300_000) < 6.3
    assert natural < 0.25 and shares_of(three(corpus=Corpus(10**9, 14)))[0] == pytest.approx(4 / 14, abs=0.02)
    assert shares_of(three("router.balance=true")) == pytest.approx([1 / 3] * 3, abs=0.02)


def test_nested_clusters_split_the_most_unlike_text_off_first_and_stop_at_the_kinds(fit, kinds, tokenizer):
    fitted = fit(*AUTO_SHAPE)
    tree = fitted.config.tree
    shard = {kind: Counter(fitted.route(tokenizer.encode(texts))).most_common(1)[0][0] for kind, texts in kinds.items()}
    assert tree.sizes == (1, 2, 3) and sorted(shard.values()) == [0, 1, 2]
    assert tree.ancestor(shard["code"], 2) == tree.ancestor(shard["prose"], 2) != tree.ancestor(shard["cipher"], 2)
    assert tree.shares[shard["code"]] > tree.shares[shard["prose"]]
    assert Config.parse(fitted.config.encode()) == fitted.config and "up to its 3 kinds" in describe_plan(fitted.config)


def test_a_split_waits_for_enough_volunteers_to_give_the_largest_kind_its_part(fit, kinds):
    tree = fit(*AUTO_SHAPE, texts=[*kinds["code"], *kinds["cipher"][:12]]).config.tree
    assert tree.needs == ((1,), (2, 1)) and [tree.size_for(each) for each in (0, 2, 3, 99)] == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"only": "prose"}, "no kinds that differ"),
        ({"settings": ["training.tokens_per_path=50000"]}, "too short"),
        ({"settings": ["training.least_rounds=64"]}, "too few rounds"),
        ({"settings": ["data.allow_local=true"]}, "their own text"),
        ({"corpus": Corpus(20_000, 1000)}, "learned by heart"),
        ({"corpus": Corpus(10**9, 10)}, "lack held-out documents"),
    ],
)
def test_a_run_stays_one_path_where_a_split_would_lose_and_says_why(fit, kinds, change, why):
    texts, corpus = kinds.get(change.get("only")), change.get("corpus", PLENTY)
    config = fit(*AUTO_SHAPE, *change.get("settings", ()), texts=texts, corpus=corpus).config
    assert config.path_counts == [1] and why in describe_plan(config) and Config.parse(config.encode()) == config


def test_auto_keeps_a_presets_whole_length_and_refuses_what_needs_a_fixed_shape(cli):
    assert load_config("consumer").whole_tokens == load_config("consumer", ["model.experts=[2,2]"]).whole_tokens
    assert load_config("demo").whole_tokens == load_config("demo", ['model.experts="auto"']).whole_tokens
    for setting in ("router.features=hidden", "router.balance=true", "model.embedding=shared", "growth.experts=[[1]]"):
        with pytest.raises(DipacoError, match=f"{setting.partition('=')[0]} needs a fixed shape"):
            load_config("consumer", [setting])
    with pytest.raises(DipacoError, match='or "auto"'):
        load_config("consumer", ["model.experts=automatic"])
    assert "one path until 50% of its tokens" in cli("config", "consumer").out


def test_apportioning_gives_everyone_a_part_and_the_rest_by_weight():
    assert apportion([58, 21, 11, 10], 4) == [1, 1, 1, 1] and apportion([58, 21, 11, 10], 10) == [6, 2, 1, 1]
    assert apportion([1000, 1], 3) == [2, 1] and apportion([1, 1, 1], 2) == [1, 1, 1]


@pytest.fixture(scope="module")
def model(trained_run):
    return open_model(RunFolder.open(trained_run), CPU)


@pytest.fixture(scope="module")
def turning(model, trained_run):
    """A text whose path changes as it grows."""
    texts = held_out(RunFolder.open(trained_run), "validation")
    joined = (one[:100] + other[-600:] for one in texts for other in texts)
    return next(text for text in joined if len(set(paths_of_windows(model, model.tokenizer.encode([text])[0]))) > 1)


def paths_of_windows(model, document):
    return model.route([document[: max(32, start + 1)] for start in range(0, len(document) - 1, 64)])


def test_each_window_is_scored_by_the_one_path_that_the_text_before_it_chooses(
    model, turning, cli, trained_run, tmp_path
):
    (document,), nats = model.tokenizer.encode([turning]), []
    for number, path in enumerate(paths_of_windows(model, document)):
        model.load_path(path)
        window = torch.tensor(document[64 * number : 64 * number + 65])
        logits = model.model.network(window[None, :-1]).logits[0]
        nats += torch.nn.functional.cross_entropy(logits, window[1:], reduction="none").tolist()
    (file := tmp_path / "one.jsonl").write_text(json.dumps({"text": turning}))
    score = json.loads(cli("eval", trained_run, "--data", file, "--json").out)
    assert score["perplexity_each_window"] == pytest.approx(math.exp(np.mean(nats[31:])), rel=1e-4)
    assert score["perplexity_each_window"] != pytest.approx(score["perplexity"], rel=1e-4)


@pytest.mark.parametrize("leaky", [False, True])
def test_no_token_changes_the_path_or_the_loss_of_an_earlier_one(model, turning, monkeypatch, leaky):
    """The router here follows the last token that it is shown, so it would give away any that it saw too early."""
    if leaky:
        sound = routed_model.known_at_each_window
        monkeypatch.setattr(
            routed_model,
            "known_at_each_window",
            lambda text, size: [text[: len(each) + 1] for each in sound(text, size)],
        )
    jumpy = replace(model, featurise=lambda texts: model.router.centroids[[each[-1] % 4 for each in texts]])
    jumpy = replace(jumpy, router=replace(model.router, biases=np.zeros(4, np.float32)))
    document = model.tokenizer.encode([turning])[0]
    for place in (32, 65, 129):  # the first that each window scores
        variants = [np.append(document[:place], token) for token in range(512)]
        total = sum(math.exp(-each.each_window[-1]) for each in jumpy.routed(variants))
        assert (total == pytest.approx(1, abs=1e-4)) != leaky


def test_a_router_on_the_first_tokens_keeps_its_path(model, turning):
    first = featuriser(load_config("tiny", ["router.features=tokens"]), model.tokenizer, None, None, CPU)
    score = replace(model, featurise=first, reads_all=False).score([turning])
    assert score.perplexity_each_window == pytest.approx(score.perplexity)
