"""Muon orthogonalises, and each kind of parameter gets its own rate."""

import math

import pytest
import torch

from benchmarks.speed.inner_loop import batches_of, model_of
from dipaco.model.inner import InnerLoop
from dipaco.model.muon import FIVE_STEPS, THREE_STEPS, momentum_for, muon_update, polynomials_for, whiten
from dipaco.run.errors import DipacoError
from dipaco.run.presets import load_config
from tests.support.devices import CPU

SHAPES = [(16, 48), (48, 16), (32, 32)]


def with_singular_values(shape, values):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    return left * values @ right, left @ right


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("polynomials", "error"), [(THREE_STEPS, 0.15), (FIVE_STEPS, 0.35)])
def test_the_update_is_near_the_closest_orthogonal_matrix_at_any_scale(shape, dtype, polynomials, error):
    gradient, orthogonal = with_singular_values(shape, torch.logspace(0, -1.4, min(shape)))
    stack = torch.stack([gradient * 1e-4, gradient * 1e3, gradient * 0])
    muon_update(stack, torch.zeros_like(stack), 0.9, polynomials, dtype)
    errors = torch.linalg.matrix_norm(stack[:2] / (0.2 * math.sqrt(max(shape))) - orthogonal, 2)
    assert errors.max() < error and not stack[2].any()


@pytest.mark.parametrize("shape", [(128, 384), (128, 128)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("polynomials", [THREE_STEPS, FIVE_STEPS])
def test_rounding_never_blows_up_a_gradient_of_rank_one(shape, dtype, polynomials):
    stack = with_singular_values(shape, torch.eye(128)[0])[0][None]
    muon_update(stack, torch.zeros_like(stack), 0.9, polynomials, dtype)
    assert 0.6 < torch.linalg.matrix_norm(stack[0], 2) / (0.2 * math.sqrt(max(shape))) < 1.25


def test_momentum_is_nesterovs():
    first, second = torch.eye(2)[:, None].expand(2, 2, 2) * torch.eye(2)
    momenta = torch.zeros(1, 2, 2)
    muon_update(first[None].clone(), momenta, 0.9, THREE_STEPS, torch.float32)
    muon_update(update := second[None] - 0.45 * first, momenta, 0.9, THREE_STEPS, torch.float32)
    assert momenta[0, 0, 0] > 0 > update[0, 0, 0]  # it looks ahead of the momentum, which has yet to turn


def test_whitening_evens_out_an_update_and_keeps_its_size():
    update, _ = with_singular_values((200, 16), torch.logspace(0, -1.3, 16))
    before = update.norm().item()
    whiten(update, torch.float32)
    assert update.norm().item() == pytest.approx(before, rel=1e-4) and torch.linalg.cond(update) < 1.2


def test_a_long_run_of_large_batches_gets_the_published_muon():
    for name, expected in [("consumer", (0.95, FIVE_STEPS)), ("demo", (pytest.approx(0.717, abs=1e-3), THREE_STEPS))]:
        config = load_config(name)
        steps = config.training.tokens_per_path / config.step_tokens
        assert (momentum_for(steps), polynomials_for(config.step_tokens, config.model.width)) == expected


def first_step(*settings):
    config = load_config("tiny", ["training.weight_decay=0", *settings])
    model = model_of(config, CPU)
    before = {name: each.detach().clone() for name, each in model.network.named_parameters()}
    InnerLoop(model, config).step(batches_of(config)[-1], 1e-3)
    return {name: (each.detach() - before[name]) / 1e-3 for name, each in model.network.named_parameters()}


def test_the_embedding_has_its_own_rate_and_the_heads_step_is_whitened():
    ours, adamw = first_step("training.embedding_rate_factor=7"), first_step("training.optimizer=adamw")
    assert ours["model.embed_tokens.weight"].abs().max().item() == pytest.approx(7, rel=1e-2)
    assert ours["model.norm.weight"].abs().max().item() == pytest.approx(1, rel=1e-2)
    head, plain = ours["lm_head.weight"], adamw["lm_head.weight"]
    assert (head.norm() / plain.norm()).item() == pytest.approx(1.5, rel=1e-2) and (head * plain).sum() > 0
    assert torch.linalg.cond(head) < torch.linalg.cond(plain) / 2


def rates(*settings):
    training = load_config("demo", settings).training
    return training.learning_rate, training.embedding_rate_factor


def test_the_presets_rates_follow_the_width_unless_they_are_given():
    assert rates() == (6e-3, 5)
    assert rates("model.width=512") == rates("model.width=512.0") == (3e-3, 10)
    assert rates("model.width=512", "training.learning_rate=1e-3", "training.embedding_rate_factor=2") == (1e-3, 2)
    assert rates("model.experts=[1]", "model.tie_embeddings=true") == (6e-3, 1)


@pytest.mark.parametrize("width", ["0", "-8", "wide", "1e300"])
def test_an_impossible_width_is_refused_as_such(width):
    with pytest.raises(DipacoError, match=r"model\.width can't be"):
        rates(f"model.width={width}")
