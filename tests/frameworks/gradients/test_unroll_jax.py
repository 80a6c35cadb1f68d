"""Unrolled JAX models against `jax.grad` of their own loops."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import tbp_verify as tv

XS = np.random.default_rng(0).normal(size=(7, 3))


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True):
        yield


def assert_matches_loop(run_step, params, state, grad=jax.grad):
    def compute_loss(params):
        carried, total = state, 0
        for t, x in enumerate(XS):
            if t % 3 == 0:
                carried = jax.tree.map(
                    lambda v: jax.lax.stop_gradient(v) if eqx.is_inexact_array(v) else v, carried
                )
            carried, loss = run_step(params, carried, x)
            total += loss
        return total

    case = tv.unroll(run_step, params, state, (XS,))
    gradient = tv.gradient(case, "chunk:3")
    for actual, expected in zip(
        gradient.values(), jax.tree.leaves(grad(compute_loss)(params)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-14)
    assert sum(tv.attribute(case, "chunk:3").by_edge.values()) == pytest.approx(1, abs=1e-10)


def test_equinox_dropout_with_key_in_state():
    def run_step(model, state, x):
        key, subkey = jax.random.split(state["key"])
        h = model[0](model[1](x, key=subkey), state["h"])
        return {"h": h, "key": key}, model[2](h).sum()

    key = jax.random.key(0)
    model = eqx.nn.GRUCell(3, 4, key=key), eqx.nn.Dropout(0.3), eqx.nn.MLP(4, 1, 2, 1, key=key)
    assert_matches_loop(run_step, model, {"h": jnp.zeros(4), "key": key}, eqx.filter_grad)


class NormalizedLayer(nnx.Module):
    def __init__(self, frozen_statistics):
        self.linear = nnx.Linear(3, 3, rngs=nnx.Rngs(0), param_dtype=float)
        self.norm = nnx.BatchNorm(
            3, use_running_average=frozen_statistics, rngs=nnx.Rngs(0), param_dtype=float
        )


def normalized_step(model, h, x):
    h = jnp.tanh(model.norm(model.linear(h + x)))
    return h, (h**2).sum()


def test_nnx_trains_only_params():
    assert_matches_loop(normalized_step, NormalizedLayer(True), jnp.zeros((2, 3)), nnx.grad)


@pytest.mark.parametrize("collection", ["batch_stats", "opt_state"])
def test_flax_collections_are_not_trained(collection):
    def run_step(variables, h, x):
        h = jnp.tanh(variables["params"]["w"] * h + x) / variables[collection]["norm"]["var"]
        return h, h.sum()

    variables = {"params": {"w": jnp.ones(3)}, collection: {"norm": {"var": jnp.ones(3)}}}
    assert list(tv.gradient(tv.unroll(run_step, variables, jnp.zeros(3), (XS,)))) == ["params.w"]


def test_self_modifying_module_is_rejected():
    with (
        jax.enable_x64(False),
        pytest.raises(tv.InputError, match=r"changes its params \(norm.mean"),
    ):
        tv.unroll(normalized_step, NormalizedLayer(False), jnp.zeros((2, 3)), (XS,))


@jax.custom_vjp
def compute_spikes(v):
    return (v > 0) * 1.0


compute_spikes.defvjp(
    lambda v: (compute_spikes(v), v), lambda v, cotangent: (cotangent / (1 + jnp.abs(v)) ** 2,)
)


def test_custom_vjp_with_branch_and_none_state():
    def run_step(w, state, x):
        v, t = state or (0.0, 0)
        v = (0.9 if t % 2 else 0.5) * v + w @ x - compute_spikes(jnp.ones(3) * v)
        return (v, t + 1), compute_spikes(v).sum()

    assert_matches_loop(run_step, jnp.array(XS[:3]), None)


def test_complex_weights():
    def run_step(poles, h, x):
        h = poles * h + x
        return h, (h.real**2).sum()

    assert_matches_loop(run_step, 0.8 * jnp.exp(1j * XS[0]), jnp.zeros(3, complex))


def make_rnn_case(before=lambda h: h, after=lambda h: h):
    @jax.jit
    def run_step(w, h, x):
        h = jnp.tanh(w @ before(h) + x)
        return after(h), h @ h

    return tv.unroll(run_step, jnp.array(XS[:3]) / 2, jnp.ones(3), (XS,))


@pytest.mark.parametrize("position", ["before", "after"])
def test_stop_is_accepted_and_stop_gradient_is_opened(position):
    stopped = tv.gradient(make_rnn_case(**{position: tv.stop}))["params"]
    np.testing.assert_allclose(
        stopped, tv.gradient(make_rnn_case(), "window:1")["params"], rtol=1e-10
    )
    opened = tv.gradient(make_rnn_case(**{position: jax.lax.stop_gradient}))["params"]
    np.testing.assert_allclose(opened, tv.gradient(make_rnn_case())["params"], rtol=1e-10)


def test_closure_state_is_rejected():
    stored = [jnp.ones(3)]

    def run_step(w, _, x):
        stored[0] = jnp.tanh(w @ stored[0] + x)
        return None, stored[0].sum()

    with pytest.raises(tv.InputError, match="keeps state outside"):
        tv.gradient(tv.unroll(run_step, jnp.eye(3), None, (XS,)))


def test_case_survives_weight_donation():
    case = make_rnn_case()
    expected = tv.gradient(case)["params"]
    jax.jit(lambda w: w + 1, donate_argnums=0)(case.params)
    np.testing.assert_array_equal(tv.gradient(case)["params"], expected)


def test_compiled_step_does_not_conceal_changed_outer_value():
    def run_step(w, h, x):
        h = jnp.tanh(w @ h + x)
        return h, h @ h * jnp.where(x[0] == XS[-1, 0], scale, 1)

    scale = 1.0
    case = tv.unroll(run_step, jnp.eye(3), jnp.ones(3), (XS,))
    expected = tv.gradient(case.replace(data=(XS,)))["params"]
    scale = 2.0
    np.testing.assert_array_equal(tv.gradient(case)["params"], expected)
    with pytest.raises(tv.InputError, match="call 6 differs"):
        case.replace(data=(XS,))


def test_own_generator_frozen_by_compilation_is_rejected():
    def run_step(w, h, x):
        h = jnp.tanh(w @ h + x * rng.random())
        return h, h @ h

    rng = np.random.default_rng(0)
    with pytest.raises(tv.InputError, match="keeps state outside"):
        tv.unroll(run_step, jnp.eye(3), jnp.ones(3), (XS,))
