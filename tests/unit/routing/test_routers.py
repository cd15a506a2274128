"""Fitting routers, their features and their files, and which paths train on a document."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.numpy import load, save
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast, RobertaConfig, RobertaModel

from dipaco.routing.encoder import Encoder
from dipaco.routing.fitting import Ancestry, Corpus, Sample, classifier_centroids, with_shares
from dipaco.routing.router import Router
from dipaco.routing.sharding import Dispatcher
from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.events import silent
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config
from dipaco.run.topology import path_experts
from dipaco.workflows import fitting
from dipaco.workflows.fitting import check_first_router, finish_router, fit_router
from dipaco.workflows.load_model import open_dispatcher, open_model, open_seed_model, open_tokenizer

CPU = torch.device("cpu")
PLENTY = Corpus(10**9, 1000)


def settings(*changes):
    """A router on the first tokens, unless the changes say otherwise."""
    return load_config("tiny", ["router.features=hidden", *changes])


def fit_clusters(config, sample, before=None):
    return fitting.fit_clusters(config, sample, PLENTY, before)


def sample_of(features, tokens=None):
    _, starts = np.unique(features, axis=0, return_inverse=True)
    tokens = np.full(len(features), 100) if tokens is None else tokens
    return Sample([np.broadcast_to(0, each) for each in tokens], list(starts[:, None]), features.astype(np.float32))


def lopsided(shares=(0.7, 0.15, 0.1, 0.04, 0.01), count=1500):
    random = np.random.default_rng(0)
    topics = random.normal(0, 3, (len(shares), 8))[random.choice(len(shares), count, p=shares)]
    return sample_of(topics + random.normal(size=(count, 8)), random.integers(50, 2000, count))


def shares_under(config, sample, router=None):
    tokens = np.array(finish_router(config, router or fit_clusters(config, sample), None, None, sample).tokens)
    return tokens / tokens.mean()


@pytest.fixture(scope="module")
def run(trained_run):
    return RunFolder.open(trained_run)


@pytest.fixture(scope="module")
def starts(documents):
    return [text[:300] for text in documents[:200]]


@pytest.mark.parametrize(("kind", "experts"), [("kmeans", "[2]"), ("kmeans", "[4,4]"), ("product", "[2,2]")])
def test_biases_even_out_the_tokens_of_lopsided_clusters(kind, experts):
    given, sample = (f"router.kind={kind}", f"model.experts={experts}"), lopsided(count=4000)
    even, left = (shares_under(settings(*given, *more), sample) for more in ([], ["router.balance=false"]))
    assert even.max() / even.min() < 1.05 < 1.5 < left.max() / left.min()


@pytest.mark.parametrize("kind", ["kmeans", "product"])
def test_without_balance_a_path_still_gets_a_quarter_of_an_even_share(kind):
    config, sample = settings(f"router.kind={kind}", "router.balance=false"), lopsided((0.97, 0.01, 0.01, 0.01))
    unfed = np.bincount(fit_clusters(config, sample).route(sample.features), sample.tokens, 4)
    assert unfed.min() / unfed.mean() < 0.1 and 0.25 <= shares_under(config, sample).min() < 0.5


@pytest.mark.parametrize("balance", ["true", "false"])
def test_documents_that_start_alike_starve_no_path_or_are_refused(balance):
    config, features = settings(f"router.balance={balance}"), lopsided(count=400).features
    features[:280] = features[0]
    assert shares_under(config, sample_of(features)).min() >= 0.25
    features[:380] = features[0]
    with pytest.raises(DipacoError, match=r"Too few documents for path .* differ in their first 32 tokens"):
        shares_under(config, sample_of(features))


def test_one_huge_document_is_no_reason_to_refuse():
    usual = lopsided(count=100)
    sample = sample_of(usual.features, [100 * usual.tokens.sum(), *usual.tokens[1:]])
    assert min(finish_router(settings(), fit_clusters(settings(), sample), None, None, sample).documents) >= 1


@pytest.mark.parametrize("paths", [2, 4])
def test_a_classifier_finds_the_labels_and_their_shares_and_starves_no_loser(paths):
    config, random = settings(f"model.experts=[{paths}]"), np.random.default_rng(0)
    topics = random.choice(paths, 900, p=np.arange(1, paths + 1) / sum(range(paths + 1)))
    features = (4 * np.eye(8)[topics] + random.normal(size=(900, 8))).astype(np.float32)
    sample = sample_of(features[100:])
    before = Ancestry((topics[100:] + 1) % paths, paths)

    def router_for(labels):
        centroids = classifier_centroids(features[:100], labels, sample, before)
        return with_shares(centroids, sample, np.bincount(labels, minlength=paths))

    router = router_for(topics[:100])
    assert np.mean(router.route(sample.features) == topics[100:]) > 0.85
    assert shares_under(config, sample, router) == pytest.approx(np.bincount(topics[:100]) * paths / 100, abs=0.03)
    shares = shares_under(config, sample, router_for(np.zeros(100, int)))
    assert shares.argmax() == 0 and 0.25 <= shares.min() < 0.4


def nested_topics():
    """Eight topics: two far apart, each of two nearer ones, each of two nearer still."""
    random = np.random.default_rng(1)
    bits = random.integers(0, 2, (800, 3))
    return bits, sample_of(np.repeat(bits * [16, 4, 1], 2, axis=1) + random.normal(0, 0.02, (800, 6)))


def test_paths_with_one_ancestor_get_documents_that_are_alike():
    growth = ("model.experts=[4,2]", "growth.at=[0.2,0.4]", "growth.experts=[[2,1],[2,2]]", "router.balance=false")
    bits, sample = nested_topics()
    routes = np.array(fit_clusters(settings(*growth), sample).route(sample.features))
    for depth in (1, 2, 3):
        assert len({(route % 2**depth, *row[:depth]) for route, row in zip(routes, bits, strict=True)}) == 2**depth


def test_product_kmeans_gives_each_level_its_own_features_and_follows_the_splits():
    random = np.random.default_rng(0)
    topics = np.stack([random.choice([0, 1, 10, 11], 600), random.choice([0, 5], 600)], axis=1)
    sample = sample_of(np.tile(topics, 2) + random.normal(0, 0.02, (600, 4)))
    growth = ("model.experts=[4,2]", "growth.at=[0.5]", "growth.experts=[[2,2]]")
    config = settings(*growth, "router.kind=product", "router.balance=false")
    experts = np.array(path_experts(config.shapes))[fit_clusters(config, sample).route(sample.features)]
    pairs = [(experts[:, 0], topics[:, 0]), (experts[:, 0] % 2, topics[:, 0] // 10), (experts[:, 1], topics[:, 1])]
    assert [len(set(zip(*pair, strict=True))) for pair in pairs] == [4, 2, 2]


@pytest.mark.parametrize("kind", ["kmeans", "product"])
def test_new_clusters_go_to_the_descendants_of_the_paths_that_had_them(kind):
    random = np.random.default_rng(0)
    topics = np.stack([random.choice([0, 1, 10, 11], 600), random.choice([0, 5], 600)], axis=1)
    sample = sample_of(np.tile(topics, 2) + random.normal(0, 0.02, (600, 4)))
    growth = ("model.experts=[4,2]", "growth.at=[0.5]", "growth.experts=[[2,2]]")
    config = settings(*growth, f"router.kind={kind}", "router.balance=false")
    for flip in range(4):
        had = (topics[:, 0] % 2 * 2 + topics[:, 1] // 5) ^ flip  # against the grain of the topics
        assert (np.array(fit_clusters(config, sample, Ancestry(had, 4)).route(sample.features)) % 4 == had).all()


@pytest.fixture(scope="module")
def encoders(run, tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("secret"), {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 512}
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(run.store.path(run.manifest.tokenizer)))
    for name, model, config in (("bert", BertModel, BertConfig), ("roberta", RobertaModel, RobertaConfig)):
        model(config(**sizes, num_hidden_layers=1, num_attention_heads=2)).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


@pytest.mark.parametrize("choice", ["embeddings", "tokens", "bert", "roberta", "random"])
def test_any_features_read_only_the_start_and_survive_their_file(run, starts, encoders, choice):
    given = {"random": ["router.kind=random"]}.get(choice, [f"router.features={choice}"])
    if choice.endswith(("bert", "berta")):
        given = ["router.features=encoder", f"router.encoder={encoders / choice}"]
    tokenizer = open_tokenizer(run)
    fitted = fit_router(open_seed_model(run, CPU), settings(*given), tokenizer, starts, PLENTY, silent)
    documents = tokenizer.encode(starts[:20])
    together = fitted.featurise([*documents, documents[0][:32], documents[0][:20], documents[0][:1]])
    assert np.allclose(together[0], together[20], atol=1e-6) and not np.allclose(together[0], together[21], atol=1e-4)
    assert np.allclose(together[21], fitted.featurise([documents[0][:20]]), atol=1e-5)
    assert fitted.featurise([]).shape == (0, together.shape[1])
    assert Router.decode(fitted.encode(), fitted.config).route(together[:20]) == fitted.route(documents)
    assert max(fitted.tokens) < 1.3 * min(fitted.tokens)
    with pytest.raises(Invalid, match="where the settings need 'dipaco/1 kmeans on documents'"):
        Router.decode(fitted.encode(), run.config)


def test_a_run_carries_its_encoder_and_not_where_it_lay(cli, encoders, starts, tmp_path):
    (file := tmp_path / "text.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in starts))
    (link := tmp_path / "secret").symlink_to(encoders / "bert")
    given = ["router.features=encoder", f"router.encoder={link}", "router.overlap=2", "seed_model.steps=1"]
    told = cli("init", tmp_path / "run", "--config", "tiny", "--data", file, *(f"--set={each}" for each in given)).out
    link.unlink()
    assert "can't carry. Export one path" in cli("export", tmp_path / "run", "--out", tmp_path / "out", code=1).err
    folder = RunFolder.open(tmp_path / "run")
    assert "secret" not in folder.signed.text and b"secret" not in folder.store.get(folder.manifest.router)
    model = open_model(folder, CPU)
    documents = model.tokenizer.encode(starts)
    assert model.route(documents) == open_dispatcher(folder, CPU).route(documents)
    assert len(set(model.route(documents))) == 4
    tally = json.loads((folder.path / "preparation" / "shard-00000.json").read_text())["tally"]
    assert sum(shard.documents for shard in folder.manifest.shards) == 2 * tally["kept"] and "Read 200 doc" in told
    assert 0 < tally["tokens_cut"] < 16 * tally["kept"]
    cli("reshard", folder.path, "--offline", "--set", "router.kind=kmeans", "--set", "router.features=documents")
    assert RunFolder.open(folder.path).config.router.encoder is None


@pytest.mark.parametrize(
    "change",
    [{"model_type": "llama"}, {"auto_map": {"AutoModel": "x/y--z.Z"}}, {"vocab_size": 999_999}, {"hidden_size": 15}],
)
def test_a_carried_encoder_is_only_what_its_weights_bear_out(encoders, change):
    arrays = Encoder.named(str(encoders / "bert")).arrays()
    arrays["shape"] = np.frombuffer(json.dumps(json.loads(arrays["shape"].tobytes()) | change).encode(), np.uint8)
    with pytest.raises(Invalid, match="the encoder"):
        Encoder.from_arrays(arrays)


def test_an_encoder_in_a_pickle_or_nowhere_is_refused(encoders, tmp_path):
    (tmp_path / "config.json").write_bytes((encoders / "bert" / "config.json").read_bytes())
    torch.save({}, tmp_path / "pytorch_model.bin")
    for name, cause in ((tmp_path, "weights in a pickle"), (tmp_path / "absent", "is not a folder")):
        with pytest.raises(DipacoError, match=cause):
            Encoder.named(str(name))


def test_a_damaged_router_is_refused(run):
    arrays, label = load(run.store.get(run.manifest.router)), {"format": "dipaco/1 kmeans on documents"}
    changes = [{"biases": np.zeros(3, np.float32)}, {"biases": np.full(4, np.nan, np.float32)}, {"x": np.zeros(1)}]
    others = [b"text", save(arrays), save(arrays, {"format": "dipaco/2 kmeans"})]
    for content in [*(save(arrays | change, label) for change in changes), *others]:
        with pytest.raises(Invalid, match="router can't be used"):
            Router.decode(content, run.config)


@pytest.mark.parametrize(
    ("given", "told"),
    [
        (["router.kind=discriminative"], "dipaco-peer reshard"),
        (["router.kind=random", "router.features=tokens"], "reads no features"),
        (["router.features=encoder"], "needs router.encoder"),
        (["router.encoder=a/b"], "is used only with"),
        (["router.overlap=5"], "at most the number of paths"),
        (["router.overlap=4", "router.mix=0.1"], "would change nothing"),
    ],
)
def test_a_setting_that_could_not_take_effect_is_refused(given, told):
    with pytest.raises(DipacoError, match=told):
        check_first_router(settings(*given))


def test_overlap_adds_the_next_best_paths_and_mix_draws_some_whatever_the_batch(run, starts):
    model = open_model(run, CPU)
    documents = model.tokenizer.encode(starts)
    features = model.featurise(documents)
    known = {document.tobytes(): row for document, row in zip(documents, features, strict=True)}

    def paths_with(*changes, batch=200):
        def featurise(some):
            return np.array([known[each.tobytes()] for each in some])

        dispatcher = Dispatcher(settings(*changes), model.router, lambda device: featurise, CPU)
        assert dispatcher.route(documents) == model.router.route(features)
        return [each for at in range(0, 200, batch) for each in dispatcher.training_paths(documents[at : at + batch])]

    best = paths_with("router.overlap=2")
    assert best == model.router.costs(features).argsort(axis=1)[:, :2].tolist()
    mixed = paths_with("router.overlap=2", "router.mix=0.5")
    assert mixed == paths_with("router.overlap=2", "router.mix=0.5", batch=7)
    moved = [new for new, old in zip(mixed, best, strict=True) if new != old]
    assert 70 < len(moved) < 115 and all(len(set(each)) == 2 for each in mixed)
    ((commonest, _),) = Counter(each[0] for each in best).most_common(1)
    assert len({new[0] for new, old in zip(mixed, best, strict=True) if old[0] == commonest}) == 4


def test_a_tie_for_the_last_place_of_an_overlap_is_settled_alone():
    router = Router(np.eye(4, dtype=np.float32), np.zeros(4, np.float32))

    def featurise(some):  # as a batch may round differently
        return np.array([[1, 0.5, 0.5 + (1e-6 if len(some) > 1 else -1e-6), 0]] * len(some), np.float32)

    dispatcher = Dispatcher(settings("router.overlap=2"), router, lambda device: featurise, CPU)
    assert dispatcher.training_paths([np.arange(40)] * 3) == [[0, 1]] * 3
