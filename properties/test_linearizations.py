"""The conformance suite of `Linearization`, for the engine and each installed framework."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tbp_verify as tv
from tbp_verify.core.arrays import compute_norm, flatten_blocks

from .backends import Autograd, Engine, Jax, Torch
from .support import few_examples, make_case

RULES = ["full", "tbp", "cut:c", "cut:h+c", "chunk:3", "window:3", "tbptt:2,5", "shifted:3"]
CASE = make_case("lstm", hidden=3, forget_bias=1)


@pytest.fixture(params=[Engine, Autograd, Torch, Jax], scope="module")
def backend(request):
    backend = request.param()
    with getattr(backend, "in_float64", nullcontext)():
        yield backend


@pytest.fixture(scope="module")
def case(backend):
    return backend.create_case(CASE)


def assert_gradients_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, block in expected.items():
        assert compute_norm(actual[name] - block) <= 1e-10 * compute_norm(block), name


@pytest.mark.parametrize("rule", [*RULES, "window:1", "window:6", "shifted:11", "tbptt:3,9"])
def test_rule_equals_handwritten_loop(backend, case, rule):
    assert_gradients_close(tv.gradient(case, rule), backend.compute_loop_gradient(CASE, rule))


@settings(few_examples, suppress_health_check=list(HealthCheck))
@given(steps=st.integers(1, 7), lengths=st.tuples(st.integers(1, 8), st.integers(1, 8)))
def test_rule_equals_handwritten_loop_for_any_lengths(backend, steps, lengths):
    source, (short, long) = make_case("lstm", hidden=3, steps=steps), sorted(lengths)
    case = backend.create_case(source)
    for rule in (f"chunk:{short}", f"tbptt:{short},{long}", f"shifted:{short}"):
        assert_gradients_close(tv.gradient(case, rule), backend.compute_loop_gradient(source, rule))


@pytest.mark.parametrize("rule", ["detach:0.5", "artbp:3"])
def test_random_rule_sample_is_independent_of_backend(case, rule):
    assert_gradients_close(tv.gradient(case, rule, seed=4), tv.gradient(CASE, rule, seed=4))


def test_horizon_equals_compare(case):
    horizon = tv.horizon(case)
    for k in (1, 2, 5, 8):
        assert horizon.error(k) == pytest.approx(tv.compare(case, f"window:{k}").error, abs=1e-10)
        assert horizon.chunk_error(k) == pytest.approx(tv.compare(case, f"chunk:{k}").error)


@pytest.mark.parametrize("rule", RULES)
def test_split_by_lag_matches_engine(case, rule):
    actual, expected = tv.split_by_lag(case, rule), tv.split_by_lag(CASE, rule)
    # An unrolled case also includes the readout, which contributes only at lag 0.
    for part in ("full", "kept", "dropped"):
        np.testing.assert_allclose(
            getattr(actual, part)[1:], getattr(expected, part)[1:], atol=1e-12
        )
    first = tv.compare(case, "window:1")
    assert actual.full[0] == pytest.approx(
        compute_norm(flatten_blocks(first.truncated, first.counted))
    )


@pytest.mark.parametrize("rule", ["tbp", "cut:c", "chunk:3", "artbp:3"])
def test_attribution_matches_engine(case, rule):
    actual, expected = tv.attribute(case, rule), tv.attribute(CASE, rule)
    assert sum(actual.by_edge.values()) == pytest.approx(1, abs=1e-10)
    np.testing.assert_allclose(actual.by_step, expected.by_step, atol=1e-10)
    for state, shares in expected.by_unit.items():
        np.testing.assert_allclose(actual.by_unit[state], shares, atol=1e-10)
