"""`check` on JAX code."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import tbp_verify as tv


def make_scan_arguments(detach=lambda state: state):
    rng = np.random.default_rng(0)

    def step(params, state, token):
        h = jnp.tanh(params["embedding"][token] + params["cell"][0] @ state["h"])
        c = jax.nn.sigmoid(params["cell"][1]) * state["c"] + h
        return {"h": h * c, "c": c}, jnp.sum(jnp.cos(c))

    def make_zero_state():
        return {"h": jnp.zeros(3), "c": jnp.zeros(3)}

    def compute_loss(params, tokens):
        _, losses = jax.lax.scan(
            lambda s, token: step(params, detach(s), token), make_zero_state(), tokens
        )
        return losses.mean()

    embedding, recurrent, gate = (jnp.array(rng.normal(size=n)) for n in [(4, 3), (3, 3), 3])
    return {
        "fn": jax.jit(jax.value_and_grad(compute_loss)),
        "params": {"embedding": embedding, "cell": (recurrent, gate)},
        "data": (jnp.array([0, 3, 1, 2, 1]),),
        "step": jax.jit(step),
        "state": make_zero_state(),
    }


def test_float32_scan_passes_and_preserves_default_dtype():
    assert tv.assert_gradient(**make_scan_arguments()).resolution < 1e-5
    assert jnp.zeros(1).dtype == jnp.float32


def test_stop_gradient_passes_as_tbp_and_is_identified():
    arguments = make_scan_arguments(lambda state: state | {"h": jax.lax.stop_gradient(state["h"])})
    tv.assert_gradient(**arguments, expect="tbp")
    verdict = tv.check(**arguments)
    assert (verdict.computes, verdict.wrong) == ("cut:h", ("embedding", "cell.0", "cell.1"))


def test_numpy_weights_rounded_to_float32_pass():
    arguments = make_scan_arguments()
    params = jax.tree.map(lambda leaf: np.asarray(leaf, float), arguments["params"])
    tv.assert_gradient(**arguments | {"params": params}, resolution=1e-2)


def compute_rotation_loss(params, xs):
    def step(h, x):
        h = params["poles"] * h + params["B"] @ x
        return h, jnp.sum(h.real**2)

    return jax.lax.scan(step, 0 * params["poles"], xs)[1].sum()


def test_complex_donated_weights_follow_jax_convention():
    rng = np.random.default_rng(0)
    params = {"poles": jnp.array([0.5 + 0.6j, -0.8j]), "B": jnp.array(rng.normal(size=(2, 3)))}
    xs = jnp.array(rng.normal(size=(3, 3)))
    fn = jax.jit(
        lambda p, xs: (*jax.value_and_grad(compute_rotation_loss)(p, xs), xs + 1),
        donate_argnums=(0, 1),
    )
    assert tv.check(lambda *args: fn(*args)[:2], params, (xs,))
    assert not any(array.is_deleted() for array in (xs, *params.values()))

    def compute_conjugated(*args):
        loss, grads, _ = fn(*args)
        return loss, jax.tree.map(jnp.conj, grads)

    assert tv.check(compute_conjugated, params, (xs,)).signatures == ("conjugated",)


def test_stop_works_under_jit_and_vmap():
    def update_unit(w, v, x):
        v = 0.8 * v + w @ x
        stopped = tv.stop(v)
        return v - (stopped > 0.5) - jnp.exp(-(stopped**2)) * (v - stopped)

    @jax.jit
    def step(w, v, x):
        v = jax.vmap(update_unit, (None, 0, 0))(w, v, x)
        return v, jnp.sum(v**2)

    def compute_loss(w, xs):
        return jax.lax.scan(partial(step, w), jnp.zeros((2, 4)), xs)[1].sum()

    rng = np.random.default_rng(0)
    w, xs = jnp.array(rng.normal(size=(4, 3))), jnp.array(rng.normal(size=(3, 2, 3)))
    fn = jax.jit(jax.value_and_grad(compute_loss))
    before = fn(w, xs)[1]
    verdict = tv.assert_gradient(fn, w, (xs,), step=step, state=jnp.zeros((2, 4)))
    assert "stops" in verdict.reason
    assert np.array_equal(jax.grad(compute_loss)(w, xs), before)


def test_equinox_module_with_non_array_leaves_passes():
    class Model(eqx.Module):
        cell: eqx.nn.GRUCell
        dropout: eqx.nn.Dropout

        def __init__(self):
            self.cell = eqx.nn.GRUCell(3, 2, key=jax.random.key(0))
            self.dropout = eqx.nn.Dropout(0.1, inference=True)

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def fn(model, xs):
        return jax.lax.scan(lambda h, x: (model.cell(x, h), 0), jnp.ones(2), xs)[0].sum()

    xs = jnp.array(np.random.default_rng(0).normal(size=(2, 3)))
    assert len(tv.assert_gradient(fn, Model(), (xs,)).by_block) == 4
