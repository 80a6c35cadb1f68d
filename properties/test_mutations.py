"""Mutation tests: a fault injected into the package's source makes a property fail."""

import inspect
import textwrap
from contextlib import contextmanager
from functools import partial

import pytest

import tbp_verify as tv
from tbp_verify.comparison import lags
from tbp_verify.core.rules import Tbptt, parse_rule
from tbp_verify.gradients import reference
from tbp_verify.gradients.engine.backward_pass import BackwardPass, _translate_rule
from tbp_verify.gradients.engine.backward_plan import BackwardPlan
from tbp_verify.gradients.engine.forward_plan import ForwardPlan, get_forward_plan
from tbp_verify.gradients.engine.linearization import (
    EngineLinearization,
    _record_dropped_cotangents,
)
from tbp_verify.gradients.engine.sized_model import create_sized_model
from tbp_verify.gradients.engine.tangents import compute_state_tangents
from tbp_verify.models import activations, losses

from . import test_attribution, test_implementations, test_lags
from .support import make_case


def clear_plan_caches():
    """The backward and tangent plans are keyed by the forward plan, so they are rebuilt too."""
    get_forward_plan.cache_clear()
    create_sized_model.cache_clear()


@contextmanager
def mutate_function(function, old, new):
    """Temporarily recompile `function` with `old` replaced by `new` in its source."""
    function = inspect.unwrap(function)
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1, f"{old!r} must occur once in {function.__qualname__}"
    scope, original_code = dict(function.__globals__), function.__code__
    exec(source.replace(old, new), scope)
    function.__code__ = inspect.unwrap(scope[function.__name__]).__code__
    clear_plan_caches()
    try:
        yield
    finally:
        function.__code__ = original_code
        clear_plan_caches()


def assert_mutation_detected(check, function, old, new):
    check()
    with mutate_function(function, old, new), pytest.raises(AssertionError):
        check()


def bind_example(hypothesis_test, *arguments):
    return partial(hypothesis_test.hypothesis.inner_test, *arguments)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((f'e["{gate}"] *= decay', "pass") for gate in ("cell", "input", "forget")),
        *((f'e["{gate}"] +=', f'e["{gate}"] =') for gate in ("cell", "input", "forget")),
        ("i * g_derivative", "g_derivative"),
        ("g * i_derivative", "i * i_derivative"),
        ("self._c * f_derivative", "(f * self._c + i * g) * f_derivative"),
        ("c * o_derivative", "np.tanh(c) * o_derivative"),
        *((f"* {gate}_derivative", f"* {gate}_derivative * (1 + 1e-8)") for gate in "ifgo"),
        ("o * h_cotangent", "h_cotangent"),
        ('"readout", readout', '"readout", -readout'),
        ("weight * self", "2 * weight * self"),
    ],
)
def test_traces_mutation_is_detected(old, new):
    case = make_case("tbp-lstm", steps=3)
    check = bind_example(test_implementations.test_traces_equal_reference_and_engine, case)
    assert_mutation_detected(check, tv.Traces._update_traces, old, new)


def make_agreement_check(model, rule="full", **fields):
    example = make_case(model, **fields), rule
    return bind_example(test_implementations.test_implementations_agree_under_any_rule, example)


@pytest.mark.parametrize(
    ("model", "gate"),
    [(m.name, g.name) for m in tv.MODELS.values() for g in m.gates if g is not m.readout],
)
def test_relative_error_of_1e_8_in_gate_cotangent_is_detected(model, gate):
    old = "workspace.run_batched(plan.gradient)"
    new = f"workspace[plan.gate_cotangents[{gate!r}]][:] *= 1 + 1e-8; {old}"
    check = make_agreement_check(model, steps=2)
    assert_mutation_detected(check, BackwardPass.propagate_cotangents, old, new)


@pytest.mark.parametrize(
    ("model", "rule", "function", "old", "new"),
    [
        (
            "tbp-lstm",
            "full",
            activations._compute_sigmoid_with_derivative,
            "y / (1 + np.exp(z))",
            "y * y",
        ),
        ("lstm", "full", losses._differentiate_squared_loss, "(y - targets)", "2 * (y - targets)"),
        ("lstm", "full", ForwardPlan._plan_update, "if index in recorded", "if False"),
        ("lstm", "window:3", BackwardPass._fill_batch_indices, "- reach]", "- reach - 1]"),
        ("lstm", "tbptt:2,5", _translate_rule, "math.ceil(reach", "math.floor(reach"),
        ("lstm", "order:2", _translate_rule, "max_crossings + 1", "max_crossings + 2"),
        ("lstm", "snap1", BackwardPass._create_workspace, "= diagonal.", "= weights."),
        ("lstm", "cut:c", _translate_rule, '"cut", rule', '"cut", frozenset() and rule'),
        ("lstm", "artbp:3", BackwardPass._create_workspace, "self.factors", "(self.factors > 0)"),
        ("lstm", "detach:0.5", reference._run_step, "factors.get(link, 1)", "1"),
        ("lstm", "order:2", reference._run_step, "edge_state if link", "state if link"),
        ("lstm", "tbptt:2,5", Tbptt.iter_spans, "- self.reach", "- self.reach - 1"),
        ("gru-x2", "layerwise", EngineLinearization._create_passes, "TBP, links", "TBP, None"),
        ("lstm-1997", "full", BackwardPlan._plan_stage, "argument=size", "argument=3"),
    ],
)
def test_derivative_or_rule_mutation_is_detected(model, rule, function, old, new):
    assert_mutation_detected(make_agreement_check(model, rule), function, old, new)


@pytest.mark.parametrize(
    ("rule", "function", "old", "new"),
    [
        ("tbp", EngineLinearization.compute_dropped_cotangents, '"tbu,tbu->tu"', '"tbu,tbv->tu"'),
        ("tbp", compute_state_tangents, "[:-1]", "[1:]"),
        ("order:1", BackwardPlan._plan_gate, ", offset=COTANGENT_BATCH_MINUS_ONE", ""),
        ("snap1", BackwardPass._create_workspace, "(weights - diagonal)", "weights"),
        ("artbp:3", _record_dropped_cotangents, "backward.factors", "np.sign(backward.factors)"),
    ],
)
def test_attribution_mutation_is_detected(rule, function, old, new):
    case = make_case("lstm", steps=4)
    check = partial(test_attribution.assert_shares_match_definition, case, rule)
    assert_mutation_detected(check, function, old, new)


def test_lag_mutations_are_detected():
    case = make_case("lstm")
    check = partial(test_lags.assert_lags_sum_to_gradient, case, parse_rule("chunk:3"))
    assert_mutation_detected(check, BackwardPass.split_by_lag, "< lag", "<= lag")
    check = partial(test_lags.assert_horizon_equals_compare, case)
    assert_mutation_detected(check, tv.Horizon.__init__, "window += part", "window = part")


def test_memory_leaks_are_detected():
    leak = "; self.__dict__.setdefault('leaked', []).append({})"
    check = test_implementations.test_traces_memory_is_constant_in_sequence_length
    old = "= o * c"
    assert_mutation_detected(check, tv.Traces._update_traces, old, old + leak.format("c"))
    check = test_lags.test_horizon_memory_is_constant_in_window_count
    assert_mutation_detected(check, tv.Horizon.__init__, "+= part", "+= part" + leak.format("part"))


def test_minimum_length_mutation_is_detected():
    check = test_lags.test_window_requires_all_longer_windows_within_tolerance
    assert_mutation_detected(check, lags.find_minimum_length, "break", "continue")
