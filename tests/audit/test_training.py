"""The optimizer, the learning-rate search and the aggregation of training runs."""

import json
import math
from dataclasses import asdict, replace

import commands
import numpy as np
import pytest

from tbp_verify.audit import training
from tbp_verify.audit.plan import NotesPlan, derive_seeds, make_quick_plan
from tbp_verify.audit.tasks import make_recall_task
from tbp_verify.audit.training import ADAM_BETAS, Adam, RunConfig, RunResult, train_network
from tbp_verify.audit.training_comparison import run_training_comparisons, select_best_rate
from tbp_verify.comparison.divergence import Divergence
from tbp_verify.core.arrays import flatten_blocks
from tbp_verify.gradients import compute_gradients

TASK = make_recall_task("recall", 3)


def test_adam_direction_is_sign_of_constant_gradient():
    """Without the bias correction, the early steps would have another magnitude."""
    adam = Adam()
    for _ in range(30):
        np.testing.assert_allclose(adam.compute_direction(np.array([3, -0.2])), [1, -1], rtol=1e-6)


def test_adam_direction_matches_weighted_moments():
    adam, gradients = Adam(), np.random.default_rng(0).normal(size=(12, 3))
    for count in range(1, len(gradients) + 1):
        first_moment, second_moment = (
            np.average(gradients[:count] ** power, axis=0, weights=beta ** np.arange(count)[::-1])
            for power, beta in enumerate(ADAM_BETAS, 1)
        )
        direction = adam.compute_direction(gradients[count - 1])
        np.testing.assert_allclose(direction, first_moment / np.sqrt(second_moment), rtol=1e-6)


def test_training_converges_and_depends_on_rule():
    full = train_network(RunConfig(TASK, "full", 0.03, 0, NotesPlan()))
    truncated = train_network(RunConfig(TASK, "window:1", 0.03, 0, NotesPlan()))
    assert full.test_errors[0] == truncated.test_errors[0] > 0.2
    assert full.error == 0
    assert full.test_errors != truncated.test_errors
    assert {divergence.error for divergence in full.divergences} == {0}
    assert min(divergence.error for divergence in truncated.divergences) > 0.01


def test_updates_apply_adam_with_clipping_and_rate_decay(monkeypatch):
    params_history, gradient_history = [], []

    def record_gradients(case, rules):
        (gradient,) = compute_gradients(case, rules)
        scale = (0.01, 100)[len(gradient_history) % 2]  # every second gradient is clipped
        params_history.append(flatten_blocks(case.params, case.params))
        gradient_history.append(scale * flatten_blocks(gradient, case.params))
        return [{name: scale * block for name, block in gradient.items()}]

    monkeypatch.setattr(training, "compute_gradients", record_gradients)
    plan = NotesPlan(checkpoints=1, held_out=2)
    train_network(RunConfig(replace(TASK, update_count=8), "tbp", 0.1, 0, plan))
    assert {np.linalg.norm(gradient) > 1 for gradient in gradient_history} == {True, False}
    adam = Adam()
    for step, learning_rate in enumerate([0.1] * 7 + [0.05]):
        clipped = gradient_history[step] / max(1, np.linalg.norm(gradient_history[step]))
        expected = params_history[step] - learning_rate * adam.compute_direction(clipped)
        np.testing.assert_allclose(params_history[step + 1], expected, atol=1e-12)


def test_checkpoint_is_selected_by_validation_error():
    run = RunResult([0.5, 0.1, 0.1, 0.3], test_errors=[0.0, 0.1, 0.2, 0.05], diverged=False)
    assert run.error == 0.2


def test_best_rate_minimizes_validation_error_with_median_tie_break():
    def make_runs(*validation_errors, diverged=False):
        test_errors = [1 - error for error in validation_errors]
        return [RunResult(list(validation_errors), test_errors, diverged=diverged)]

    distinct = {1: make_runs(0.2, 0.2), 2: make_runs(0.5, 0.1), 3: make_runs(0.0, diverged=True)}
    assert select_best_rate(distinct) == 2
    tied = {1: make_runs(0.0), 2: make_runs(0.0), 3: make_runs(0.0), 4: make_runs(0.1)}
    assert select_best_rate(tied) == 2


def run_mock_comparison(rules, compute_error, **plan_fields):
    """Compare `rules` with a mapper that returns `compute_error(config)` instead of training.

    Returns each rule's result, and the configs that the mapper received, by label.
    """
    configs_by_label = {"tuning": [], "training": []}

    def make_run(error):
        divergences = [Divergence("ok", 0.5, 0.9, 1.0, 0.8)] * 2
        return RunResult([1, error], [1, error], divergences, {"constant": 1}, diverged=False)

    def map_configs(_, configs, label):
        configs_by_label[label] += configs
        return [make_run(compute_error(config)) for config in configs]

    task, plan = (
        replace(TASK, baselines={"constant": None}),
        NotesPlan(checkpoints=1, **plan_fields),
    )
    comparisons = run_training_comparisons([(task, rules)], plan, map_configs)
    return comparisons["recall"].rules, configs_by_label


def test_rate_grid_extends_until_best_rate_is_interior():
    best_rates = {"full": 0.03, "tbp": 3, "window:8": 0.001}

    def compute_error(config):
        return abs(math.log10(config.learning_rate / best_rates[config.rule])) / 10

    results, configs = run_mock_comparison(list(best_rates), compute_error)
    assert {rule: result.rate for rule, result in results.items()} == best_rates
    assert results["full"].rates_tried == [0.01, 0.03, 0.1]
    assert results["tbp"].rates_tried == [0.01, 0.03, 0.1, 0.3, 1, 3, 10]
    assert results["window:8"].rates_tried == [0.0003, 0.001, 0.003, 0.01, 0.03, 0.1]
    assert not any(result.is_at_grid_boundary for result in results.values())
    training_rates = {(config.rule, config.learning_rate) for config in configs["training"]}
    assert training_rates == set(best_rates.items())


def test_extension_limit_leaves_rate_at_grid_boundary():
    results, _ = run_mock_comparison(["full"], lambda config: config.learning_rate, extensions=2)
    assert (results["full"].rate, results["full"].is_at_grid_boundary) == (0.001, True)


def test_rules_share_seeds_and_tuning_seeds_are_disjoint():
    _, configs = run_mock_comparison(["full", "tbp"], lambda config: 0)
    seeds = {
        (label, rule): {config.seed for config in configs[label] if config.rule == rule}
        for label in ("tuning", "training")
        for rule in ("full", "tbp")
    }
    assert seeds["tuning", "full"] == seeds["tuning", "tbp"]
    assert seeds["training", "full"] == seeds["training", "tbp"]
    assert len(seeds["training", "full"]) == NotesPlan.runs
    assert not seeds["training", "full"] & seeds["tuning", "full"]


def test_rule_result_counts_runs_that_reach_goal():
    errors = (0.1, 0.2, 0.3, 0.8)
    results, _ = run_mock_comparison(["full"], lambda config: errors[config.seed % 4], runs=4)
    result = results["full"]
    assert (result.learned, result.learns) == (2, False)
    assert result.updates_to_goal.median == TASK.update_count
    assert (result.mean_error, result.error.median) == pytest.approx((0.35, 0.25))


def test_diverged_runs_are_counted_and_excluded_from_median():
    task = replace(make_recall_task("recall", 200), model="relu-rnn")
    plan = replace(make_quick_plan(0), rates=(1e3,))
    comparison = run_training_comparisons([(task, ["full"])], plan, commands.map_serially)["recall"]
    result = json.loads(json.dumps(asdict(comparison), allow_nan=False))["rules"]["full"]
    assert (result["diverged"], result["diverged_in_tuning"], result["learned"]) == (2, 1, 0)
    assert result["errors"] == [None, None]
    assert result["error"]["median"] is None
    assert result["mean_error"] == pytest.approx(comparison.baselines["constant answer"].median)


@pytest.mark.parametrize("tuning", [False, True])
def test_audit_seeds_derive_disjoint_ranges(tuning):
    count = NotesPlan.draws
    assert not set(derive_seeds(0, count, tuning=tuning)) & set(derive_seeds(1, count))
