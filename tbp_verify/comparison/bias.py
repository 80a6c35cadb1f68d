"""Estimation of the bias of a random rule, separately from its sampling noise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal

import numpy as np

from tbp_verify.comparison.divergence import describe_scope
from tbp_verify.comparison.rounding import compute_rounding_threshold
from tbp_verify.comparison.sampling import MeanNorm, VectorAccumulator
from tbp_verify.core import limits
from tbp_verify.core.arrays import UNDERFLOW_THRESHOLD, Array, compute_norm, validate_integer
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable, format_list, format_percent, format_table
from tbp_verify.core.rules import Custom, RandomRule, Rule, RuleLike, parse_rule
from tbp_verify.gradients import AnyCase, create_rule_rng, linearize_case
from tbp_verify.gradients.custom import seed_global_rngs_from
from tbp_verify.gradients.linearization import Linearization
from tbp_verify.gradients.sampling import sample_gradient_vectors

_RISK = 0.01  # of a false positive in any block, and of each bound being too low
_RESOLUTION = 1e-6  # a smaller bias may be rounding error in a rule that computes in float32
_MAX_LISTED_BLOCKS = 8


@dataclass(frozen=True)
class Estimate:
    """The bias over some blocks, relative to the reference's norm. `Bias` describes the fields."""

    detected: bool
    size: float | None
    bound: float | None
    noise: float | None


@dataclass(frozen=True, repr=False)
class Bias(Estimate):
    """The result of `bias`.

    `size`, `bound` and `noise` cover the blocks that `compare` counts. They are relative to the
    reference's norm, and None if that is 0.

    Attributes:
        detected: Whether the bias is significant in the aggregate or in any block.
        size: |mean of the rule - reference|, corrected for the sampling noise.
        bound: A 99% upper confidence limit for `size`, or None if the draws support none.
        noise: The root mean square distance of one draw from the mean.
        rule: The rule under test.
        against: The reference rule.
        draws: The sample size.
        blocks: `detected`, `size`, `bound` and `noise` for each block.
        scope: The label of the blocks that the aggregate covers.
        status: "biased", "bounded", or "undecided" if the draws support neither.
    """

    rule: Rule
    against: Rule
    draws: int
    blocks: dict[str, Estimate]
    scope: str
    status: Literal["biased", "bounded", "undecided"]

    def records(self) -> list[dict[str, object]]:
        """Return one dict for each block, as rows for `pandas.DataFrame`."""
        return [{"block": name} | vars(estimate) for name, estimate in self.blocks.items()]

    def __repr__(self) -> str:
        rows = [
            [
                name,
                format_percent(estimate.size),
                "unknown" if estimate.bound is None else format_percent(estimate.bound),
                format_percent(estimate.noise),
                "biased" * (estimate is not self and estimate.detected),
            ]
            for name, estimate in [(self.scope, self), *self.blocks.items()]
        ]
        lines = [
            escape_unprintable(self._describe_status()),
            format_table(["", "bias", "at most", "noise", ""], rows),
        ]
        if self.status != "undecided" and not _has_exact_means(self.rule, self.against):
            lines.append(
                f"This excludes any separate kind of draw too rare to occur in {self.draws:,}, "
                "which could add or cancel a bias of any size."
            )
        return "\n".join(lines)

    def _describe_status(self) -> str:
        biased_blocks = [name for name, block in self.blocks.items() if block.detected]
        location = f" in {format_list(biased_blocks, _MAX_LISTED_BLOCKS)}" if biased_blocks else ""
        is_constant = all((block.noise or 0) < _RESOLUTION for block in self.blocks.values())
        if self.status == "undecided":
            return (
                f"{self.draws:,} draws cannot decide whether {self.rule} is biased against "
                f"{self.against}: its mean may depend on rare large draws, so the figures describe "
                "this sample only. Increase draws, or use a shorter sequence."
            )
        if self.status == "bounded":
            limit = "" if self.bound is None else f": it is at most {format_percent(self.bound)}"
            return (
                f"No bias of {self.rule} against {self.against} shows in {self.draws:,} draws"
                f"{limit}."
            )
        if is_constant and self.noise is not None and isinstance(self.rule, Custom):
            return (
                f"All {self.draws:,} draws of {self.rule} are off from {self.against} in just the "
                f"same way{location and ',' + location}. If the rule is meant to be random, it "
                "must draw from its rng, and give tv.gradient a seed such as rng.integers(2**32)."
            )
        return f"{self.rule} is biased against {self.against}{location}."


def _has_exact_means(*rules: Rule) -> bool:
    return not any(isinstance(rule, Custom) for rule in rules)


def bias(
    case: AnyCase, rule: RuleLike, against: RuleLike = "full", draws: int = 400, seed: int = 0
) -> Bias:
    """Test whether the mean of a rule's gradient differs from a reference, and bound the bias.

    Rules that are given by name have exact means. For a function, the 1% risk assumes that the
    tail of its draws decays no slower beyond the sample than within it.

    Args:
        case: The model and data.
        rule: A rule's name, or a function `rule(case, rng)`.
        against: The reference. If it is random, it is drawn each time from the same random numbers.
        draws: The sample size.
        seed: The seed of `rng` and of the global generators.

    Returns:
        The estimates. `status` is "undecided" if the draws support neither a bias nor a bound.

    Raises:
        InputError: If an argument is invalid, or a gradient overflows.
    """
    rule, against, linearization = parse_rule(rule), parse_rule(against), linearize_case(case)
    draws = validate_integer(draws, "draws", minimum=2)
    names = list(linearization.trainable_shapes)
    block_sizes = [
        math.prod(shape) * (2 if name in linearization.complex_blocks else 1)
        for name, shape in linearization.trainable_shapes.items()
    ]
    limits.check_resource_limits(
        "this estimate of bias",
        float_count=9 * sum(block_sizes) + 4 * draws * len(names),
        operation_count=float(draws) * linearization.steps * sum(block_sizes),
        sizes_to_reduce="the draws or the case",
    )
    rule_rng, reference_rng = create_rule_rng(seed), create_rule_rng(seed)
    gradients = sample_gradient_vectors(case, linearization, rule, rule_rng)
    references = sample_gradient_vectors(case, linearization, against, reference_rng)
    with seed_global_rngs_from(create_rule_rng(seed)):
        accumulator, reference_norms, scale = _accumulate_differences(
            gradients, references, block_sizes, draws
        )
    exact_biases: list[float] = []
    if _has_exact_means(rule, against):
        exact_biases, reference_norms = _compute_exact_norms(linearization, rule, against, scale)
    if not (accumulator.is_finite() and math.isfinite(sum(exact_biases))):
        raise InputError(
            f"the gradient of {rule} or of {against} overflows on this case, so it has no mean; "
            "use smaller weights or fewer steps"
        )

    # Half of the risk goes to the aggregate, and the individual blocks share the other half.
    included = [names.index(name) for name in linearization.included_blocks]
    groups = [(included, _RISK / 2), *(([n], _RISK / 2 / len(names)) for n in range(len(names)))]
    rounding_floor = linearization.rounding_floor
    resolution = max(_RESOLUTION, rounding_floor)
    rounding_threshold = compute_rounding_threshold(math.hypot(*reference_norms), rounding_floor)
    statistics = []
    for indices, risk in groups:
        reference_norm = math.hypot(*(reference_norms[index] for index in indices))
        tolerance = max(resolution * reference_norm + rounding_threshold, UNDERFLOW_THRESHOLD)
        mean_norm = accumulator.estimate_mean_norm(indices, risk, _RISK, tolerance)
        if exact_biases:
            exact = math.hypot(*(exact_biases[index] for index in indices))
            mean_norm = MeanNorm(exact, exact, exact, mean_norm.noise)
        statistics.append((mean_norm, reference_norm, tolerance))

    # All blocks depend on the same random numbers, so an unbounded tail in one invalidates every
    # limit. If the random numbers never changed a draw, then no part of the tail was observed.
    initial_state = create_rule_rng(seed).bit_generator.state
    uses_rng = any(rng.bit_generator.state != initial_state for rng in (rule_rng, reference_rng))
    has_variation = any(norm.noise > tolerance for norm, _, tolerance in statistics)
    has_finite_limits = all(math.isfinite(norm.upper_bound) for norm, _, _ in statistics)
    is_decided = bool(exact_biases) or (has_finite_limits and (has_variation or not uses_rng))

    aggregate, *estimates = (_make_estimate(*group, is_decided) for group in statistics)
    blocks = dict(zip(names, estimates, strict=True))
    detected = any(estimate.detected for estimate in (aggregate, *estimates))
    metrics = aggregate.size, aggregate.bound, aggregate.noise
    return Bias(
        detected,
        *metrics,
        rule,
        against,
        draws,
        blocks,
        describe_scope(linearization.included_blocks, names),
        status="biased" if detected else "bounded" if is_decided else "undecided",
    )


def _make_estimate(
    mean_norm: MeanNorm, reference_norm: float, tolerance: float, is_decided: bool
) -> Estimate:
    detected = is_decided and mean_norm.lower_bound > tolerance
    if reference_norm < UNDERFLOW_THRESHOLD:
        return Estimate(detected, None, None, None)
    size, noise = mean_norm.estimate / reference_norm, mean_norm.noise / reference_norm
    bound = mean_norm.upper_bound / reference_norm if is_decided else None
    return Estimate(detected, size, bound, noise)


def _accumulate_differences(
    gradients: Iterator[Array], references: Iterator[Array], block_sizes: list[int], draws: int
) -> tuple[VectorAccumulator, list[float], float]:
    """Return the accumulated differences, the mean reference's block norms, and their scale."""
    accumulator, first = VectorAccumulator(block_sizes, draws), next(references)
    # In units of the first reference's norm, no square overflows or underflows.
    scale = norm if (norm := compute_norm(first)) > UNDERFLOW_THRESHOLD else 1.0
    mean = first.copy()
    for reference in chain([first], islice(references, draws - 1)):
        gradient = next(gradients)
        with np.errstate(all="ignore"):
            accumulator.add_vector((gradient - reference) / scale)
            if reference is not first:
                mean += (reference - first) / draws
    mean_blocks = np.split(mean, np.cumsum(block_sizes)[:-1])
    return accumulator, [compute_norm(block) / scale for block in mean_blocks], scale


@np.errstate(all="ignore")
def _compute_exact_norms(
    linearization: Linearization, rule: Rule, against: Rule, scale: float
) -> tuple[list[float], list[float]]:
    """Return the block norms of the difference of the rules' means, and of the reference's mean."""
    steps, names = linearization.steps, linearization.trainable_shapes
    rules = [r.get_mean_rule(steps) if isinstance(r, RandomRule) else r for r in (rule, against)]
    mean, reference = linearization.compute_gradients(rules)
    biases = [compute_norm(mean[name] - reference[name]) / scale for name in names]
    return biases, [compute_norm(reference[name]) / scale for name in names]
