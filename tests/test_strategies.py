"""The examples of the strategies cover the documented regimes."""

import numpy as np
import pytest
from hypothesis import given, settings

import tbp_verify as tv
from tbp_verify import strategies
from tbp_verify.core.rules import RULE_SYNTAXES
from tbp_verify.gradients.engine.tape import Tape
from tbp_verify.models.activations import ACTIVATIONS


def collect_examples(strategy, count):
    examples = []
    settings(max_examples=count)(given(strategy)(lambda example: examples.append(example)))()
    return examples


@pytest.fixture(scope="module")
def cases():
    return collect_examples(strategies.cases(), 300)


def compute_sigmoid_outputs(case):
    """Return each sigmoid gate of the first stage with its output at every step."""
    tape, gates = Tape(case), case.model.stages[0].gates
    return [
        (g, ACTIVATIONS["sigmoid"].evaluate_array(tape.get_preactivations(g.name)))
        for g in gates
        if g.activation == "sigmoid"
    ]


def is_saturated(case):
    return any(np.mean(np.minimum(y, 1 - y) < 0.01) > 0.5 for _, y in compute_sigmoid_outputs(case))


def has_long_memory(case):
    retention = [y.prod(axis=0).max() for gate, y in compute_sigmoid_outputs(case) if gate.forgets]
    return case.steps >= 20 and max(retention, default=0) > 0.5


def has_large_gain(case):
    edges = [case.params[edge] for edge in case.model.edges]
    return all(np.linalg.norm(edge, 2) > 3 for edge in edges)


def find_period(inputs):
    periods = (p for p in range(1, len(inputs) // 2) if np.array_equal(inputs[p:], inputs[:-p]))
    return next(periods, None)


SEQUENCE_PREDICATES = {
    "constant": lambda x: x.any() and find_period(x) == 1,
    "periodic": lambda x: x.all() and (find_period(x) or 0) > 1,
    "sparse": lambda x: 0 < np.count_nonzero(x) < x.size / 4,
    "random": lambda x: len(x) > 8 and len(np.unique(x)) == x.size,
}
REGIMES = {
    "saturated gates": is_saturated,
    "long memory": has_long_memory,
    "large gain": has_large_gain,
    "one step": lambda case: case.steps == 1,
    "one unit": lambda case: set(case.units.values()) == {1},
    "a batch": lambda case: case.batch > 1,
    "a partial mask": lambda case: 0 < case.mask.mean() < 1,
    "an initial state": lambda case: all(state.all() for state in case.state.values()),
    "cross-entropy": lambda case: case.loss == "cross-entropy",
    **{
        kind: lambda case, test=test: test(case.inputs)
        for kind, test in SEQUENCE_PREDICATES.items()
    },
}


@pytest.mark.parametrize("regime", REGIMES)
def test_regime_frequency(cases, regime):
    assert 0.01 < np.mean([bool(REGIMES[regime](case)) for case in cases]) < 0.9


def test_cases_cover_all_models(cases):
    assert {case.model.name for case in cases} == set(tv.MODELS)


def test_sequences_shape_and_pattern_coverage():
    sequences = collect_examples(
        strategies.sequences(features=3, batch=2, min_steps=9, max_steps=30), 60
    )
    assert all(9 <= len(x) <= 30 and x.shape[1:] == (2, 3) for x in sequences)
    assert all(any(map(predicate, sequences)) for predicate in SEQUENCE_PREDICATES.values())


def test_rules_cover_all_syntaxes():
    keywords = {
        rule.name.partition(":")[0] for rule in collect_examples(strategies.rules("lstm"), 150)
    }
    assert keywords == {syntax.partition(":")[0] for syntax in RULE_SYNTAXES}


@given(strategies.recipes(model="gru", steps=5, gain=2.0))
def test_recipes_fix_given_fields(recipe):
    assert (recipe.model, recipe.steps, recipe.gain) == ("gru", 5, 2.0)


@given(strategies.tiny_cases(max_steps=3))
def test_tiny_cases_contain_small_integers(case):
    assert case.steps <= 3
    for array in (*case.params.values(), case.inputs, case.targets):
        assert np.isin(array, range(-9, 10)).all()


@pytest.mark.parametrize("model", ["tbp-lstm", "gru", "lstm-1997"])
def test_tiny_cases_mostly_have_nonzero_gradient(model):
    cases = collect_examples(strategies.tiny_cases(model), 60)
    assert np.mean([tv.compare(case).status == "ok" for case in cases]) > 0.5


def test_recipe_matches_documented_distribution():
    recipe = tv.Recipe(hidden=100, inputs=50, gain=3, forget_bias=2, input_scale=5, steps=200)
    case = recipe.case()
    assert case.params["cell.h"].std() == pytest.approx(3 / 100**0.5, rel=0.05)
    assert case.params["cell.x"].std() == pytest.approx(1 / 50**0.5, rel=0.05)
    assert case.params["forget.bias"].mean() == pytest.approx(2, abs=0.05)
    assert case.params["input.bias"].mean() == pytest.approx(0, abs=0.05)
    assert case.inputs.std() == pytest.approx(5, rel=0.05)
    np.testing.assert_array_equal(recipe.case().inputs, case.inputs)
