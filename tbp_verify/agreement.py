"""Comparison of independent gradient implementations, within the rounding error of the case."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from tbp_verify.core.arrays import FLOAT64_EPSILON, Array, Blocks, compute_norm, flatten_blocks
from tbp_verify.core.rng import create_rng
from tbp_verify.core.rules import Rule, parse_rule
from tbp_verify.gradients import compute_gradients
from tbp_verify.gradients.reference import compute_complex_step_derivative, reference_gradient
from tbp_verify.gradients.traces import supports_traces, trace_gradient
from tbp_verify.models.architecture import Model, Stage
from tbp_verify.models.case import Case

TOLERANCE = 1e-10  # for each block, relative to its norm
_ROUNDING_NOISE_FACTOR = 100  # the tolerance, as a multiple of the measured rounding noise
_MAX_TOLERANCE = 1e-3  # a larger tolerance would accept an incorrect gradient
_MIN_NORM = 1e-250  # below this, intermediate values underflow
_MAX_NORM = 1e200  # above this, intermediate values can overflow although the result is finite


@dataclass(frozen=True)
class Agreement:
    """The result of `agreement` for the block that agrees least.

    Attributes:
        block: The block's name, or "all" if a gradient overflows.
        difference: The norm of the difference, relative to the block's norm.
        tolerance: `TOLERANCE`, or more if that is exceeded and the case amplifies rounding errors.
    """

    block: str
    difference: float
    tolerance: float

    @property
    def status(self) -> str:
        """One of "agree", "disagree", and "unverifiable" for overflow or ill conditioning."""
        if not self.tolerance <= _MAX_TOLERANCE:
            return "unverifiable"
        return "agree" if self.difference <= self.tolerance else "disagree"


def _compute_total_norm(blocks: Blocks) -> float:
    return compute_norm(flatten_blocks(blocks, blocks))


def _compute_block_scales(model: Model, gradient: Blocks) -> dict[str, float]:
    """Return each block's norm, with a floor for blocks within the others' rounding error."""
    # The cell and the readout have separate floors, or a large readout would hide a saturated cell.
    norms = {name: compute_norm(block) for name, block in gradient.items()}
    is_cell = {name: name in model.cell_blocks for name in norms}
    floors = {
        group: 1e-5 * math.hypot(*(norms[name] for name in norms if is_cell[name] == group))
        for group in (True, False)
    }
    return {name: max(norm, floors[is_cell[name]], _MIN_NORM) for name, norm in norms.items()}


@np.errstate(all="ignore")
def agreement(
    case: Case, rule: str | Rule, actual: Blocks, expected: Blocks, *, seed: int = 0
) -> Agreement:
    """Compare two implementations' gradients of one case under one rule, block by block.

    Args:
        case: The model and data.
        rule: The rule under which both gradients were computed.
        actual: The gradient under test, by block name.
        expected: The gradient whose block norms the differences are relative to.
        seed: The seed from which a random rule was sampled.

    Returns:
        The result for the block that agrees least, whose `status` applies to the whole gradient.

    Raises:
        InputError: If the gradients differ and `rule` is invalid for the case.
    """
    norms = _compute_total_norm(actual), _compute_total_norm(expected)
    if not all(map(math.isfinite, norms)):
        is_far_from_overflow = any(norm < _MAX_NORM for norm in norms)
        return Agreement("all", math.inf, TOLERANCE if is_far_from_overflow else math.inf)
    scales = _compute_block_scales(case.model, expected)
    differences = {
        name: compute_norm(actual[name] - expected[name]) / scales[name] for name in scales
    }
    noise = rounding_noise(case, rule, seed) if max(differences.values()) > TOLERANCE else {}
    return max(
        (
            Agreement(name, difference, max(TOLERANCE, _ROUNDING_NOISE_FACTOR * noise.get(name, 0)))
            for name, difference in differences.items()
        ),
        key=lambda block: (block.status == "disagree", block.status != "agree", block.difference),
    )


@lru_cache(16)
def _perturb_model(model: Model) -> Model:
    """Return `model` with the last bit of every update argument changed."""

    def perturb_stage(stage: Stage) -> Stage:
        def update(*arguments: Any) -> Any:
            perturbed = [argument * (1 - FLOAT64_EPSILON) for argument in arguments]
            # A state has a shared gate's unit count only if the gate is returned unchanged.
            originals = dict(zip(map(id, perturbed), arguments, strict=True))
            return [originals.get(id(state), state) for state in stage.update(*perturbed)]

        return replace(stage, update=update)

    return replace(model, stages=[perturb_stage(stage) for stage in model.stages])


@np.errstate(all="ignore")
def rounding_noise(case: Case, rule: str | Rule, seed: int = 0) -> dict[str, float]:
    """Measure how much the gradient changes when the last bits of the case are perturbed.

    Args:
        case: The model and data.
        rule: The rule under which the gradient is computed.
        seed: The seed from which a random rule is sampled.

    Returns:
        For each block, the maximum change over three perturbations, relative to its norm.

    Raises:
        InputError: If `rule` is invalid for the case, or a resource limit is exceeded.
    """
    rng = create_rng(0, "nudges")

    def perturb_array(array: Array) -> Array:
        return array * (1 + 2 * FLOAT64_EPSILON * rng.uniform(-1, 1, array.shape))

    model = _perturb_model(case.model)
    (baseline,) = compute_gradients(case, [rule], seed)
    scales, changes = _compute_block_scales(case.model, baseline), []
    for _ in range(3):
        targets = None if case.targets is None else perturb_array(case.targets)
        params = {name: perturb_array(block) for name, block in case.params.items()}
        perturbed_case = case.replace(
            model=model, params=params, inputs=perturb_array(case.inputs), targets=targets
        )
        (perturbed,) = compute_gradients(perturbed_case, [rule], seed)
        changes.append(
            [compute_norm(perturbed[name] - baseline[name]) / scales[name] for name in baseline]
        )
    max_changes = np.nan_to_num(changes, nan=math.inf, posinf=math.inf).max(axis=0)
    return dict(zip(baseline, max_changes.tolist(), strict=True))


@np.errstate(all="ignore")
def estimate_by_complex_step(
    case: Case, rule: str | Rule, gradient: Blocks, probes: int = 1, *, seed: int = 0
) -> Blocks:
    """Offset each block of `gradient` by its discrepancy from complex-step derivatives.

    Along a standard normal direction, the discrepancy in the directional derivative is about the
    norm of the discrepancy in the gradient. One direction tests all blocks, normalized so that a
    small block is not masked. If that fails, each block gets its own direction, so that one
    block's fault or rounding error is not attributed to another.

    Returns:
        Blocks to pass to `agreement` together with `gradient`, or NaN if it is too large to test.
    """
    if not _compute_total_norm(gradient) < _MAX_NORM:  # no step is small enough
        return {name: np.full_like(block, np.nan) for name, block in gradient.items()}
    rng, scales = create_rng(0, "directions"), _compute_block_scales(case.model, gradient)

    def measure_discrepancy(names: Sequence[str]) -> float:
        # The step must stay infinitesimal, however large or small the gradient is.
        step_scale, discrepancies = min(1, *(scales[name] for name in names)), []
        for _ in range(probes):
            direction = {
                n: rng.normal(size=gradient[n].shape) * (step_scale / scales[n]) for n in names
            }
            analytical = np.vdot(flatten_blocks(gradient, names), flatten_blocks(direction, names))
            numerical = compute_complex_step_derivative(case, rule, direction, seed=seed)
            discrepancies.append(abs(numerical - analytical) / step_scale)
        return float(np.max(discrepancies))

    joint_discrepancy = measure_discrepancy(list(gradient))
    discrepancies = {
        name: joint_discrepancy
        if joint_discrepancy < TOLERANCE / 2
        else measure_discrepancy([name])
        for name in gradient
    }
    return {
        name: block + discrepancies[name] * scales[name] / math.sqrt(block.size)
        for name, block in gradient.items()
    }


def other_routes(
    case: Case, rule: str | Rule, engine: Blocks, *, reference: bool = True, seed: int = 0
) -> dict[str, Blocks]:
    """Compute the gradient with the implementations that are independent of the engine.

    Args:
        case: The model and data.
        rule: The rule under which the gradient is computed.
        engine: The result of `gradient(case, rule)`, which the complex step tests.
        reference: Whether to run the slow reference. It always runs if the model has no
            complex-step derivative.
        seed: The seed from which a random rule is sampled.

    Returns:
        The gradients under the keys "reference", and "traces" or else "complex step", as far as
        each applies.

    Raises:
        InputError: If `rule` is invalid for the case, or a resource limit is exceeded.
    """
    rule, is_analytic = parse_rule(rule), case.model.is_analytic
    gradients = {}
    if reference or not is_analytic:
        gradients["reference"] = reference_gradient(case, rule, seed=seed)
    if supports_traces(case, rule):
        gradients["traces"] = trace_gradient(case)
    elif is_analytic:
        gradients["complex step"] = estimate_by_complex_step(case, rule, engine, seed=seed)
    return gradients
