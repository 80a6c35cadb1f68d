"""The sequence of experiments that turns a failing check into a diagnosis."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tbp_verify.checker import thresholds
from tbp_verify.checker.diagnosis import causes
from tbp_verify.checker.diagnosis.ablations import find_ablations
from tbp_verify.checker.diagnosis.diagnostics import Diagnostic
from tbp_verify.checker.diagnosis.factors import find_constant_factors
from tbp_verify.checker.diagnosis.failure import Failure, LengthResults
from tbp_verify.checker.diagnosis.localization import ErrorLocation, locate_error
from tbp_verify.checker.diagnosis.path_weights import find_reweighted_paths
from tbp_verify.checker.diagnosis.rule_identification import find_skipped_step, identify_rules
from tbp_verify.checker.errors import EVALUATION_ERRORS
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.search.intentional_deviations import estimate_shared_error
from tbp_verify.checker.search.search import FailureSearch
from tbp_verify.checker.search.time_axis import SHORT_PREFIX_LENGTH

type _Experiment = Callable[[Failure, list[str]], Iterator[Diagnostic]]

_MAX_LOCATED_BLOCKS = 4
# Each explains the whole error of the blocks that it reports. The next receives the other blocks.
_EXPERIMENTS: list[_Experiment] = [
    causes.find_missing_gradients,
    causes.find_surrogate_gradients,
    causes.find_clipped_gradients,
    find_constant_factors,
    causes.find_copied_gradients,
    causes.find_transformed_gradients,
    identify_rules,
]


@dataclass
class Diagnosis:
    """Everything that the message of a failure reports."""

    failure: Failure
    lengths: LengthResults
    locations: dict[str, ErrorLocation]
    diagnostics: list[Diagnostic]
    unexplained_blocks: list[str]  # the wrong blocks whose error no diagnostic fully explains
    unexplained_lengths: LengthResults
    has_epsilon_guard: bool


def diagnose_failure(first_check: GradientCheck, search: FailureSearch) -> Diagnosis:
    """Run the experiments on the blocks that are wrong at `first_check` or at a related check."""
    failure = Failure(first_check, search)
    lengths = failure.classify_lengths(failure.wrong_blocks)
    diagnostics: list[Diagnostic] = []
    names = failure.wrong_blocks
    for experiment in _EXPERIMENTS:
        diagnostics += _run_experiment(experiment, failure, names)
        names = [name for name in names if not any(name in item.blocks for item in diagnostics)]

    is_subset = names and names != failure.wrong_blocks
    unexplained_lengths = failure.classify_lengths(names) if is_subset else lengths
    hints = _find_hints(failure, names, unexplained_lengths)
    largest = sorted(names, key=lambda name: -first_check.analytical_gradient[name].size)
    locations = {
        k: found for k in largest[:_MAX_LOCATED_BLOCKS] if (found := locate_error(failure, k))
    }
    has_guard = not diagnostics and _has_epsilon_guard(failure)
    return Diagnosis(
        failure, lengths, locations, diagnostics + hints, names, unexplained_lengths, has_guard
    )


def _run_experiment(
    experiment: _Experiment, failure: Failure, names: list[str]
) -> list[Diagnostic]:
    """Return the diagnostics of `experiment`, or none if the user's code cannot run it."""
    with suppress(*EVALUATION_ERRORS):
        return list(experiment(failure, names)) if names else []
    return []


def _find_hints(failure: Failure, names: list[str], lengths: LengthResults) -> list[Diagnostic]:
    """Run the experiments that identify a fault without accounting for all of its error."""
    hints = _run_experiment(partial(causes.find_first_step_faults, lengths=lengths), failure, names)
    signatures = [hint.signature for hint in hints]
    if signatures == ["zero-at-first-step"]:
        hints = _run_experiment(find_skipped_step, failure, list(hints[0].blocks)) or hints
    elif "time-index" not in signatures:
        hints += _run_experiment(find_ablations, failure, names)
    return hints or _run_experiment(find_reweighted_paths, failure, names)


def _has_epsilon_guard(failure: Failure) -> bool:
    """Return whether all blocks are wrong: at large biases, or slightly and on a short prefix."""
    first = failure.first_check
    if first.point.kind == "saturated":
        return estimate_shared_error(first) < math.inf
    min_error = min(estimate.error for estimate in failure.estimates.values())
    is_small = min_error < thresholds.EPSILON_GUARD_ERROR
    if not is_small and first.point.kind != "long_memory":
        return False
    prefix = failure.get_check(min(first.steps, failure.data.round_up_length(SHORT_PREFIX_LENGTH)))
    max_error = thresholds.EPSILON_GUARD_ERROR if is_small else math.inf
    return prefix is not None and estimate_shared_error(prefix) < max_error
