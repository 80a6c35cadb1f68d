"""Causes that can be identified without `step`. Each has an experiment that could refute it."""

import math
from collections.abc import Callable, Iterator
from itertools import combinations, product

import numpy as np

from tbp_verify.checker import thresholds
from tbp_verify.checker.diagnosis.diagnostics import Diagnostic
from tbp_verify.checker.diagnosis.failure import Failure, LengthResults
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.finite_differences.points import LARGE_PERTURBATION, is_matrix
from tbp_verify.checker.finite_differences.vectors import dot_arrays
from tbp_verify.checker.search.clipping import Clip, detect_clipping
from tbp_verify.checker.search.intentional_deviations import find_unclipped_wrong_blocks
from tbp_verify.checker.search.zero_derivative import classify_zero_derivative, is_unused
from tbp_verify.core.arrays import Array, Blocks, compute_norm

_TESTED_UNIT_COUNT = 4  # evenly spaced in a block, so that each of four fused gates has one
_TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "conjugated": np.conj,
    "gradient-transposed": np.transpose,
}


def find_missing_gradients(failure: Failure, names: list[str]) -> Iterator[Diagnostic]:
    """Yield the blocks whose gradient is always None or zero, or that the loss does not use."""
    checks = [*failure.checks, *failure.counterexamples.values()]
    predicates: dict[str, Callable[[str], bool]] = {
        "none": lambda name: all(name in check.result.none_blocks for check in checks),
        "zero": lambda name: not any(check.magnitudes[name] for check in checks),
        "unused": lambda name: (
            failure.get_error(name) == math.inf
            and is_unused(failure.longest_check, name)
            and is_unused(failure.given_check, name)
        ),
    }
    for signature, predicate in predicates.items():
        if matching := list(filter(predicate, names)):
            names = [name for name in names if name not in matching]
            yield Diagnostic(signature, matching)


def find_surrogate_gradients(failure: Failure, names: list[str]) -> Iterator[Diagnostic]:
    """Yield the blocks that have a gradient although the loss is piecewise constant in them."""
    check = failure.longest_check
    candidates = (name for name in names if failure.get_error(name) > 1)
    if matching := [k for k in candidates if classify_zero_derivative(check, k) == "surrogate"]:
        yield Diagnostic("surrogate", matching)


def find_clipped_gradients(failure: Failure, names: list[str]) -> Iterator[Diagnostic]:
    """Yield the blocks of each clip, with any check at which the clip leaves an error."""
    blocks_by_clip: dict[Clip, list[str]] = {}
    for name in names:
        if clip := detect_clipping(failure.counterexamples[name], name):
            rounded_clip = clip._replace(limit=float(f"{clip.limit:.5g}"))
            blocks_by_clip.setdefault(rounded_clip, []).append(name)
    if not blocks_by_clip:
        return
    points = [point for point in failure.points if point is not failure.first_check.point]
    checks = [*failure.checks, *(failure.longest_check.try_derive(point=p) for p in points)]
    for clip, blocks in blocks_by_clip.items():
        derived = (check.derive_check(names=blocks) for check in checks if check)
        counterexample = next((c for c in derived if any(find_unclipped_wrong_blocks(c))), None)
        yield Diagnostic("clipping", blocks, {"clip": clip, "counterexample": counterexample})


def find_copied_gradients(failure: Failure, names: list[str]) -> Iterator[Diagnostic]:
    """Yield the pairs of blocks with equal analytical gradients but different numerical ones."""
    check = failure.longest_check
    gradients = [each.analytical_gradient for each in failure.checks]
    for pair in combinations(check.all_names, 2):
        wrong_blocks = [name for name in pair if name in names]
        if wrong_blocks and all(np.array_equal(g[pair[0]], g[pair[1]]) for g in gradients):
            # Two biases that are added together correctly share a gradient.
            direction = check.sample_direction(pair[:1])[pair[0]]
            first, second = (check.compare_along({name: direction}) for name in pair)
            difference = abs(first.numerical.value - second.numerical.value)
            if difference > first.tolerance + second.tolerance:
                yield Diagnostic("copied", wrong_blocks, {"pair": pair})
                names = [name for name in names if name not in wrong_blocks]


def _is_corrected_by(transform: Callable[[Array], Array], check: GradientCheck, name: str) -> bool:
    """Return whether `transform` of a block's analytical gradient matches the numerical one."""
    gradient = check.analytical_gradient[name]
    transformed = transform(gradient)
    if transformed.shape != gradient.shape or np.array_equal(transformed, gradient):
        return False
    direction = check.sample_direction([name])
    target_error = thresholds.RESOLUTION * check.magnitudes[name]
    original = check.compare_along(direction, target_error=target_error)
    corrected = original._replace(analytical=dot_arrays(transformed, direction[name]))
    max_tolerance = thresholds.MAX_UNEXPLAINED_FRACTION * original.difference
    return corrected.is_match and corrected.tolerance < max_tolerance


def find_transformed_gradients(failure: Failure, names: list[str]) -> Iterator[Diagnostic]:
    """Yield the blocks whose gradient is correct once it is conjugated or transposed."""
    for signature, transform in _TRANSFORMS.items():
        if matching := [
            name
            for name in names
            if _is_corrected_by(transform, failure.counterexamples[name], name)
            and _is_corrected_by(transform, failure.longest_check, name)
        ]:
            yield Diagnostic(signature, matching)


def find_first_step_faults(
    failure: Failure, names: list[str], lengths: LengthResults
) -> Iterator[Diagnostic]:
    """Yield a fault that is visible at T=1. Any passing length in `lengths` refutes them all."""
    first = failure.first_check
    if first.steps > 1 or lengths.passing:
        return
    names = [name for name in names if failure.counterexamples[name] is first]
    second = failure.get_check(2) if failure.is_sequential else None
    if second and not first.total_magnitude and second.sum_magnitudes(names):
        yield Diagnostic("zero-at-first-step", names)
    elif second and (shifted := [k for k in names if _has_wrong_time_index(first, second, k)]):
        yield Diagnostic("time-index", shifted)
    elif name := next(
        (name for name in names if _has_wrong_activation_derivative(first, name)), None
    ):
        yield Diagnostic("slope", [name])


def _has_wrong_time_index(first: GradientCheck, second: GradientCheck, name: str) -> bool:
    """Return whether a block that is first used at T=2 is multiplied by a state at T=1.

    Such a gradient depends on the other weights but not on its own, unlike weight decay or a
    stale constant.
    """
    if (
        first.block_results[name].error < math.inf
        or not is_unused(first, name)
        or is_unused(second, name)
    ):
        return False
    perturbed = first.point.perturb_blocks(LARGE_PERTURBATION).blocks
    gradient = first.analytical_gradient[name]

    def changes_gradient(blocks: Blocks) -> bool:
        other = first.try_replace(blocks)
        return other is not None and not np.array_equal(other.analytical_gradient[name], gradient)

    return changes_gradient(perturbed) and not changes_gradient({name: perturbed[name]})


def _has_wrong_activation_derivative(check: GradientCheck, name: str) -> bool:
    """Return whether a unit's gradient is off by a factor that depends only on its own weights."""
    block = check.point.blocks[name]
    if block.ndim != 2 or not is_matrix(block):
        return False
    perturbed = check.point.perturb_blocks(1.0).blocks[name]

    def measure_perturbed(perturbed_mask: Array, unit_mask: Array) -> float | None:
        other = check.try_replace({name: np.where(perturbed_mask, perturbed, block)})
        if other is None:
            return None
        other.calibration = check.calibration
        return _measure_unit_factor(other, name, unit_mask)

    for axis, index in product((0, 1), range(_TESTED_UNIT_COUNT)):
        mask = np.zeros(block.shape, bool)
        np.moveaxis(mask, axis, 0)[block.shape[axis] * index // _TESTED_UNIT_COUNT] = True
        if factor := _measure_unit_factor(check, name, mask):
            after_own, after_others = measure_perturbed(mask, mask), measure_perturbed(~mask, mask)
            change = abs(after_own - factor) if after_own else 0.0
            if after_others and change > thresholds.MATCH_TOLERANCE * abs(factor):
                return abs(after_others - factor) < thresholds.MAX_UNEXPLAINED_FRACTION**2 * change
    return False


def _measure_unit_factor(check: GradientCheck, name: str, mask: Array) -> float | None:
    """Return the numerical over the analytical gradient within `mask`, if constant and not 1."""
    if not (norm := compute_norm(check.analytical_gradient[name] * mask)):
        return None
    target_error, factors = thresholds.MATCH_TOLERANCE * norm * check.point.scales[name], []
    for _ in range(2):
        direction = check.sample_direction([name], mask=mask)
        comparison = check.compare_along(direction, target_error=target_error)
        noise = thresholds.MIN_SIGNAL_TO_NOISE * comparison.tolerance
        if min(comparison.difference, abs(comparison.numerical.value)) <= noise:
            return None
        factors.append(comparison.numerical.value / comparison.analytical)
    is_constant = abs(factors[0] - factors[1]) <= noise / abs(comparison.analytical)
    return factors[0] if is_constant else None
