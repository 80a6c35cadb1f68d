"""The weight that a gradient gives to each path, from the loss of one step to an earlier step."""

from collections.abc import Iterator

import numpy as np

from tbp_verify.checker import thresholds
from tbp_verify.checker.adapters.stepper import ReplayRun, Stepper
from tbp_verify.checker.diagnosis.diagnostics import Diagnostic
from tbp_verify.checker.diagnosis.failure import Failure
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.finite_differences.points import LARGE_PERTURBATION
from tbp_verify.checker.finite_differences.vectors import add_scaled, count_real_entries
from tbp_verify.core.arrays import Array, Blocks, compute_norm
from tbp_verify.core.rules import Chunk, Full, Shifted, Span, Tbptt

_MAX_LENGTH = 6  # the number of unknowns is quadratic in the length
_EXTRA_EQUATION_COUNT = 3
_WEIGHT_DECIMALS = 3

type _Path = tuple[int, int]  # the step whose parameters receive the gradient, and the loss's step
type _PathWeights = dict[_Path, float]


def compute_reach_table(stepper: Stepper, check: GradientCheck, direction: Blocks) -> Array:
    """Return a table whose [s, t] is the derivative of the loss of step t, truncated at step s."""
    blocks, step_size = check.point.blocks, check.epsilon ** (1 / 3)
    trajectory = stepper.record_trajectory(blocks, check.steps)
    runs = [ReplayRun(Span(start, start, check.steps)) for start in range(check.steps)]
    upper = stepper.replay_runs(add_scaled(blocks, direction, step_size), trajectory, runs)
    lower = stepper.replay_runs(add_scaled(blocks, direction, -step_size), trajectory, runs)
    return np.asarray((upper - lower) / (2 * step_size))


def _fit_path_weights(
    stepper: Stepper, check: GradientCheck, names: list[str], rtol: float
) -> _PathWeights | None:
    """Return the weights, if the gradient is a weighted sum of the true paths to within `rtol`."""
    path_indices = np.triu_indices(check.steps)
    equation_count = len(path_indices[0]) + _EXTRA_EQUATION_COUNT
    if sum(count_real_entries(check.analytical_gradient[name]) for name in names) < equation_count:
        return None
    rows, derivatives = [], []
    for _ in range(equation_count):
        direction = check.sample_direction(names, alignment=check.rng.normal())
        table = compute_reach_table(stepper, check, direction)
        table = table * stepper.loss_weights.get_weights(check.steps)
        rows.append(-np.diff(table, axis=0, append=0)[path_indices])
        derivatives.append(check.project_gradient(direction))
    matrix, analytical = np.array(rows), np.array(derivatives)
    column_norms = np.linalg.norm(matrix, axis=0)
    is_measurable = column_norms > thresholds.MATCH_TOLERANCE * column_norms.max()
    matrix, paths = matrix[:, is_measurable], np.transpose(path_indices)[is_measurable]
    weights, _, rank, _ = np.linalg.lstsq(matrix, analytical, thresholds.RESOLUTION)
    residual = compute_norm(matrix @ weights - analytical)
    if rank < len(paths) or not residual < rtol * compute_norm(analytical):
        return None
    return dict(zip(map(tuple, paths.tolist()), weights.tolist(), strict=True))


def _estimate_path_weights(
    stepper: Stepper, check: GradientCheck, names: list[str]
) -> _PathWeights:
    """Return the weights if they explain the error and are equal at a second point, else none."""
    if not 1 < check.steps <= _MAX_LENGTH:
        return {}
    error = max(check.block_results[name].error for name in names if name in check.block_results)
    rtol = min(thresholds.MATCH_TOLERANCE, thresholds.MAX_UNEXPLAINED_FRACTION * error)
    weights = _fit_path_weights(stepper, check, names, rtol)
    distant = check.try_perturb(LARGE_PERTURBATION) if weights else None
    other_weights = _fit_path_weights(stepper, distant, names, rtol) if distant else None
    if not weights or not other_weights:
        return {}
    paths = [path for path in weights if path in other_weights]
    if any(abs(weights[path] - other_weights[path]) > thresholds.MATCH_TOLERANCE for path in paths):
        return {}
    return {path: round(weights[path], _WEIGHT_DECIMALS) + 0.0 for path in paths}  # never -0.0


def _get_expected_weight(rule: Full | Chunk | Tbptt | Shifted, path: _Path, steps: int) -> float:
    """Return the weight that `rule` gives to `path`."""
    source_step, loss_step = path
    if isinstance(rule, Shifted):
        return round(rule.get_lag_weight(loss_step - source_step), _WEIGHT_DECIMALS)
    spans = rule.iter_spans(steps)
    return float(any(s.start <= source_step and s.first <= loss_step < s.stop for s in spans))


def find_reweighted_paths(failure: Failure, names: list[str]) -> Iterator[Diagnostic]:
    """Yield a diagnostic if the blocks sum the correct paths, but with wrong weights."""
    rule, *other_rules = {failure.expectation.rules[name] for name in names}
    if not failure.stepper or other_rules:
        return
    check = failure.get_shortest_counterexample(names)
    weights = _estimate_path_weights(failure.stepper, check, names)
    if not isinstance(rule, Full | Chunk | Tbptt | Shifted):
        return  # other rules keep only a part of a path, so they give it no single weight
    expected = {path: _get_expected_weight(rule, path, check.steps) for path in weights}
    tolerance = thresholds.ERROR_BOUND_SIGMAS * thresholds.MATCH_TOLERANCE
    wrong_paths = [path for path in weights if abs(weights[path] - expected[path]) > tolerance]
    if not wrong_paths:
        return
    ratios = {path: weights[path] / expected[path] for path in weights if expected[path]}
    if wrong_paths == list(ratios) and max(ratios.values()) - min(ratios.values()) <= tolerance:
        # A factor on every path may be in the returned loss, and is no evidence about the paths.
        yield Diagnostic("rescaled", names, {"value": ratios[wrong_paths[0]], "steps": check.steps})
    elif len(wrong_paths) < len(weights):
        paths = {path: (weights[path], expected[path]) for path in wrong_paths}
        is_repeated = all(weights[p] > expected[p] > 0 and weights[p].is_integer() for p in paths)
        signature = "counted-twice" if is_repeated else "path-weights"
        yield Diagnostic(signature, names, {"paths": paths, "steps": check.steps})
