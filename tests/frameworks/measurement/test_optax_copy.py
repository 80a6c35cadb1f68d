"""The scaled error against the weights that an Optax transformation reaches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax.flatten_util import ravel_pytree

import tbp_verify as tv


@pytest.fixture(autouse=True)
def _enable_float64():
    with jax.enable_x64(True):
        yield


def run_step(params, hidden, token):
    hidden = jnp.tanh(params["cell"] @ hidden + params["embedding"][token])
    return hidden, ((hidden - 1) ** 2).sum()


def create_case(params, last_token=2):
    return tv.unroll(run_step, params, jnp.zeros(3), (jnp.array([0, 1, 0, 1, 1, last_token]),))


def train_model(transformation, last_token=2):
    rng = np.random.default_rng(0)
    params = {name: jnp.array(rng.normal(size=(3, 3)) / 2) for name in ("cell", "embedding")}
    gradient = dict(tv.gradient(create_case(params, last_token)))
    state = TrainState.create(apply_fn=None, params=params, tx=transformation)
    for _ in range(8):
        noisy = {name: block * rng.normal(size=(3, 3)) for name, block in gradient.items()}
        state = state.apply_gradients(grads=noisy)
    return state


def compute_expected_error(state, case, is_last_token_unseen=False):
    apply_gradient = jax.jit(lambda state, gradient: state.apply_gradients(grads=gradient))

    def compute_weights(rule, scale):
        gradient, updated_state = dict(tv.gradient(case, rule)), state
        gradient["embedding"][-1] *= not is_last_token_unseen
        for factor in [scale] + [0] * 100:
            updated_state = apply_gradient(
                updated_state, {name: factor * g for name, g in gradient.items()}
            )
        return ravel_pytree(updated_state.params)[0]

    baseline, full = compute_weights("full", 0), compute_weights("full", 1e-6)
    difference = compute_weights("chunk:2", 1e-6) - full
    return pytest.approx(np.linalg.norm(difference) / np.linalg.norm(full - baseline), rel=0.02)


def measure_results(case, optimizer):
    return tv.measure(case, chunk=2, longest=2, optimizer=optimizer).figures


TRANSFORMATIONS = {
    "schedule": optax.adamw(optax.linear_schedule(1e-3, 0, 500), weight_decay=0.1),
    "inactive clipping": optax.chain(optax.clip_by_global_norm(1e3), optax.adamax(1e-3)),
    "injected": optax.inject_hyperparams(optax.rmsprop)(1e-3),
    "partition": optax.partition(
        {"sgd": optax.sgd(1e-4, momentum=0.9), "adam": optax.adam(1e-3)},
        {"cell": "sgd", "embedding": "adam"},
    ),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_scaled_error_matches_updates_of_initialized_entries(name):
    state = train_model(TRANSFORMATIONS[name], last_token=0)
    case = create_case(state.params)
    expected = compute_expected_error(state, case, is_last_token_unseen=True)
    for optimizer in (state, (state.tx, state.opt_state)):
        results = measure_results(case, optimizer)
        assert (results.scaled.error, results.assumed_optimizer) == (expected, None)


def test_bare_adam_state_reports_assumption():
    state = train_model(optax.adamw(1e-3))
    case = create_case(state.params)
    result = tv.measure(case, chunk=2, longest=2, optimizer=state.opt_state)
    assert result.figures.scaled.error == compute_expected_error(state, case)
    assert result.results["assumed_optimizer"] in str(result)


@pytest.mark.parametrize("transformation", [optax.sgd(0.1), optax.lamb(0.1), optax.rmsprop(0.1)])
def test_other_bare_state_or_transformation_raises(transformation):
    state = train_model(transformation)
    for optimizer in (state.opt_state, transformation):
        with pytest.raises(tv.InputError, match=r"\(transformation, state\)"):
            measure_results(create_case(state.params), optimizer)


@pytest.mark.parametrize(
    "transformation",
    [
        optax.lion(1e-3),
        optax.lamb(1e-3),
        optax.chain(optax.add_decayed_weights(1.0), optax.adam(1e-3)),
        optax.MultiSteps(optax.adam(1e-3), 4),
        optax.chain(optax.clip_by_global_norm(0.1), optax.adam(1e-3)),
        optax.chain(optax.clip(0.1), optax.sgd(1e-3)),
    ],
)
def test_nonlinear_or_unsupported_transformation_raises(transformation):
    state = train_model(transformation)
    with pytest.raises(tv.InputError, match="no scaled error"):
        measure_results(create_case(state.params), state)


def test_train_state_weights_must_match_case():
    state = train_model(optax.adam(1e-3))
    variables, data = {"params": state.params}, (jnp.array([0, 1, 0, 1, 1, 2]),)
    case = tv.unroll(lambda v, *args: run_step(v["params"], *args), variables, jnp.zeros(3), data)
    expected = compute_expected_error(state, create_case(state.params))
    assert measure_results(case, state).scaled.error == expected
    with pytest.raises(tv.InputError, match="differ from the case's"):
        measure_results(case, state.apply_gradients(grads=state.params))
