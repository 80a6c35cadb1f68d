"""A user's rule on a model in PyTorch or JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import tbp_verify as tv


def run_step(model, h, x, y):
    h = model["cell"](x, h)
    return h, (model["head"](h) - y).square().sum()


@pytest.fixture
def case():
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {"cell": nn.GRUCell(2, 3), "head": nn.Linear(3, 2), "unused": nn.Linear(1, 1)}
    )
    model["head"].bias.requires_grad_(False)
    return tv.unroll(run_step, model, torch.zeros(3), (torch.randn(9, 2), torch.randn(9, 2)))


def compute_chunk3_gradient(case, rng):
    """Accumulate in `.grad` without clearing it, as a training loop does."""
    h, loss = case.state, 0
    for t, pair in enumerate(zip(*case.data, strict=True)):
        h, step_loss = case.step(case.params, h if t % 3 else h.detach(), *pair)
        loss = loss + step_loss
    loss.backward()
    return {name: weight.grad for name, weight in case.params.named_parameters()}


def test_float32_rule_matches_within_rounding(case):
    tv.assert_aligned(case, compute_chunk3_gradient, against="chunk:3")
    assert not tv.bias(case, compute_chunk3_gradient, against="chunk:3", draws=20).detected
    with pytest.raises(AssertionError, match=r"cell\.\w+ has error"):
        tv.assert_aligned(case, compute_chunk3_gradient, against="chunk:4")


def test_rule_receives_recorded_weights_and_preserves_model(case):
    weight = case.params["cell"].weight_hh
    with torch.no_grad():
        weight += 1
    trained, weight.grad = weight.clone(), torch.ones_like(weight)
    tv.assert_aligned(case, compute_chunk3_gradient, against="chunk:3")
    assert torch.equal(weight, trained)
    assert torch.equal(weight.grad, torch.ones_like(weight))


def test_jax_random_rule_bias():
    def rnn_step(p, h, x):
        h = jnp.tanh(p["w"] @ h + x)
        return h, jnp.sum(h**2)

    rng = np.random.default_rng(0)
    params, xs = {"w": jnp.array(rng.normal(0, 0.5, (2, 2)))}, jnp.array(rng.normal(size=(5, 2)))
    case = tv.unroll(rnn_step, params, jnp.zeros(2), (xs,))

    @jax.jit
    def compute_directional_derivative(p, direction):
        def compute_loss(p):
            return jax.lax.scan(lambda h, x: rnn_step(p, h, x), jnp.zeros(2), xs)[1].sum()

        return jax.jvp(compute_loss, (p,), ({"w": direction},))[1]

    def make_forward_gradient_rule(scale):
        def estimate_gradient(case, rng):
            direction = jnp.array(rng.normal(0, scale, (2, 2)))
            return {"w": compute_directional_derivative(case.params, direction) * direction}

        return estimate_gradient

    assert not tv.bias(case, make_forward_gradient_rule(1)).detected
    assert tv.bias(case, make_forward_gradient_rule(0.5)).size == pytest.approx(0.75, abs=0.1)


def test_rule_shares_dropout_and_extra_draws_are_rejected(case):
    def dropout_step(model, h, x, y):
        return run_step(model, h, nn.functional.dropout(x), y)

    def make_forward_gradient_rule(draw_normal):
        def estimate_gradient(case, rng):
            full = tv.gradient(case)
            direction = {name: draw_normal(rng, block.shape) for name, block in full.items()}
            derivative = sum(np.vdot(full[name], direction[name]) for name in full)
            return {name: derivative * direction[name] for name in full}

        return estimate_gradient

    def run_twice(case, rng):
        compute_chunk3_gradient(case, rng)
        return compute_chunk3_gradient(case, rng)

    torch_rng_rule = make_forward_gradient_rule(lambda rng, shape: torch.randn(shape).numpy())
    assert tv.bias(case, torch_rng_rule, draws=20).noise > 1
    case = case.replace(step=dropout_step)
    tv.assert_aligned(case, compute_chunk3_gradient, against="chunk:3")
    result = tv.bias(
        case, make_forward_gradient_rule(lambda rng, shape: rng.normal(size=shape)), draws=20
    )
    assert result.noise > 1
    assert not result.detected
    for rule in (torch_rng_rule, run_twice):
        with pytest.raises(tv.InputError, match="shares a random generator"):
            tv.bias(case, rule)


def test_rule_generator_is_independent_of_user_seed():
    def record_draw(case, rng):
        draws_seen.append(torch.randn(3))
        return tv.gradient(case)

    torch.manual_seed(0)
    weights, draws_seen = torch.randn(3, requires_grad=True), []
    case = tv.unroll(lambda w, h, x: (w * h + x, h.sum()), weights, torch.ones(3), torch.ones(2, 3))
    tv.bias(case, record_draw, draws=2, seed=0)
    assert not any(torch.equal(weights, draw) for draw in draws_seen)
