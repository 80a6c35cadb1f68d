"""The computation of a report's results."""

import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.comparison.summaries import Summary
from tbp_verify.core.rules import parse_rule
from tbp_verify.gradients import linearize_case
from tbp_verify.models.activations import sigmoid
from tbp_verify.reporting.analysis.causes import select_baseline_rules
from tbp_verify.reporting.analysis.equations import format_equations
from tbp_verify.reporting.analysis.generated_cases import analyze_worst_decile
from tbp_verify.reporting.analysis.plan import Plan
from tbp_verify.reporting.analysis.report_model import ReportModel
from tbp_verify.reporting.results.cases import DivergenceColumns


def test_cross_checks_cover_generated_and_worst_cases(default_report):
    results = default_report.results
    assert results.generated.summary.cases == 110
    assert results.routes["traces"].checked >= 110
    assert results.routes["reference"].checked >= len(results.worst)
    assert results.verified


@pytest.mark.parametrize("model", tv.MODELS)
def test_baseline_rules_include_layerwise_only_for_stacked_models(model):
    plan = Plan(ReportModel(model, model), [parse_rule("tbp")], examples=1, seed=0, settings={})
    rules = select_baseline_rules(plan, linearize_case(plan.base_recipe.case()))
    is_stacked = model in ("stacked-rnn", "lstm-x2", "gru-x2")
    assert (parse_rule("layerwise") in rules) == is_stacked


@pytest.mark.parametrize("name", ["tbp-lstm", "gru", "relu-rnn", "four-gate-lstm", "lstm-x2"])
def test_equations_evaluate_to_model_output(name):
    """With one unit and every weight at 0.7, each equation is a scalar Python assignment."""
    model = tv.MODELS[name]
    variables = {"W": 0.7, "b": 0.7, "x": 0.9}
    variables |= {"tanh": np.tanh, "sigmoid": sigmoid, "relu": lambda z: max(z, 0)}
    variables |= {f"{state}_": 0.4 for state in model.stage_index_by_state}
    to_python = {"[t−1]": "_", "W ": "W*", "·": "*", "−": "-", ",": " ="}
    for line in format_equations(model):
        for notation, code in to_python.items():
            line = line.replace(notation, code)
        exec(line, variables)
    params = {block: np.full(shape, 0.7) for block, shape in model.shapes(1, 1).items()}
    state = {state: [0.4] for state in model.stage_index_by_state}
    gradient = tv.gradient(tv.Case(model, params, [[0.9]], [[0.0]], state=state))
    y = variables["readout"]
    assert gradient["readout.bias"] == pytest.approx(y * y * (1 - y) if name == "tbp-lstm" else y)


def test_equations_show_stop_gradient():
    def update_neuron(current, v, z):
        v = 0.9 * v + current - tv.stop(z)
        return v, (tv.stop(v) > 1) + 0.3 * (v - tv.stop(v))

    stage = tv.Stage([tv.Gate("i", "identity", ["x"])], ["v", "z"], update_neuron, ["v", "z"])
    assert format_equations(tv.Model("spiking", [stage]))[1:] == [
        "v = 0.9·v[t−1] + i − stop(z[t−1])",
        "z = (stop(v) > 1) + 0.3·(v − stop(v))",
    ]


def make_divergence_columns(errors):
    divergences = [tv.Divergence("ok", error, 1.0, 1.0, 1.0) for error in errors.tolist()]
    return DivergenceColumns.from_divergences(divergences)


def test_worst_decile_finds_injected_traits_and_none_in_noise():
    rng = np.random.default_rng(0)
    recipes = {
        "gain": rng.choice([0.5, 1.0, 4.0, 8.0], 1000),
        "mask": rng.choice(["every", "last"], 1000),
        "steps": rng.integers(1, 64, 1000),
    }
    errors = rng.random(1000) + (recipes["gain"] >= 4) * (recipes["mask"] == "last")
    worst = analyze_worst_decile(make_divergence_columns(errors), recipes, lossless_count=0)
    assert (worst.cases, worst.least_error) == (100, np.sort(errors)[-100])
    traits = {(t.field, t.relation, t.value, t.among_worst) for t in worst.traits}
    assert traits == {("gain", "at least", 4.0, 1.0), ("mask", "is", "last", 1.0)}
    noise = make_divergence_columns(rng.random(1000))
    assert analyze_worst_decile(noise, recipes, lossless_count=0).traits == []


def test_summary_counts_vanished_gradient_as_error_of_one():
    case = tv.Recipe(steps=3).case()
    zeros = {name: np.zeros_like(block) for name, block in case.params.items()}
    vanished = tv.compare(case, lambda case, rng: zeros)
    summary = Summary.from_divergences([vanished, vanished, tv.compare(case, "full")])
    assert (summary.error.median, summary.zero, summary.vanished) == (1, 2, 2)
    assert summary.cosine.median == pytest.approx(1)


def test_summary_excludes_zero_and_overflow_from_median():
    defined = [tv.Divergence("ok", 0.2, 1, 1, 1), tv.Divergence("ok", 0.4, -1, 1, 1)]
    undefined = [tv.Divergence("zero", 0.0), tv.Divergence("overflow")]
    summary = Summary.from_divergences(defined + undefined)
    assert (summary.cases, summary.zero, summary.overflow, summary.uphill) == (4, 1, 1, 1)
    assert summary.error.median == pytest.approx(0.3)
