import math

import numpy as np
import pytest
import torch

from dipaco.peer.using import held_out, open_model
from dipaco.routing.features import featurise
from dipaco.routing.kmeans import fit_router
from dipaco.run.folder import RunFolder
from dipaco.run.progress import silent


@pytest.fixture(scope="module")
def routed(trained_run):
    folder = RunFolder.open(trained_run)
    return open_model(folder, torch.device("cpu")), held_out(folder, "validation")


@pytest.mark.parametrize("paths", [2, 4, 16])
def test_biases_even_out_the_tokens_of_lopsided_clusters(paths):
    random = np.random.default_rng(0)
    topics = random.normal(0, 3, (5, 8))[random.choice(5, 4000, p=[0.7, 0.15, 0.1, 0.04, 0.01])]
    features, tokens = (topics + random.normal(size=(4000, 8))).astype(np.float32), random.integers(50, 2000, 4000)

    def unevenness(balance):
        shares = np.bincount(fit_router(features, tokens, paths, balance, 0).route(features), tokens, paths)
        return shares.max() / shares.min()

    assert unevenness(balance=True) < 1.05 < 1.5 < unevenness(balance=False)


def test_features_see_the_first_32_tokens_and_nothing_else(routed):
    model, texts = routed
    (document,) = model.tokenizer.encode(texts[:1])
    together = featurise(model.model, [document, document[:32], document[:31], document[:5]])
    assert np.allclose(together[0], together[1], atol=1e-6)
    assert not np.allclose(together[1], together[2], atol=1e-4)
    assert np.allclose(
        together[3], model.model.hidden_states(torch.tensor(document[None, :5]))[0].mean(0).detach(), atol=1e-5
    )


def test_the_score_is_that_of_a_plain_loop_over_each_token_after_the_32nd(routed):
    model, texts = routed
    texts = [text[:600] for text in texts[:6]]
    nats, size = [], 0
    for text, document in zip(texts, model.tokenizer.encode(texts), strict=True):
        model.load_path(*model.route([document]))
        size += len(text.encode()) - len(model.tokenizer.decode(document[:32].tolist()).encode())
        for position in range(32, len(document)):
            window = torch.tensor(document[None, (position - 1) // 64 * 64 : position])
            nats.append(-model.model.network(window).logits[0, -1].log_softmax(0)[document[position]].item())
    score = model.score([*texts, "too short"], silent)
    assert (score.tokens, score.documents) == (len(nats), 6)
    assert score.perplexity == pytest.approx(math.exp(np.mean(nats)), rel=1e-4)
    assert score.bits_per_byte == pytest.approx(sum(nats) / math.log(2) / size, rel=1e-4)
