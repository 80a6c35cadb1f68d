"""Gradient implementations: the engine, the reference, the traces and framework autodiff."""

import warnings
from collections.abc import Sequence

import numpy as np

from tbp_verify.core.arrays import Blocks
from tbp_verify.core.errors import InputError
from tbp_verify.core.rng import create_rng
from tbp_verify.core.rules import Custom, RandomRule, Rule, RuleLike, parse_rule
from tbp_verify.gradients.custom import CustomRuleRunner
from tbp_verify.gradients.linearization import Linearization
from tbp_verify.gradients.unrolled import Unrolled
from tbp_verify.models.case import Case

# Both are slow to import, and the first loads numba.
lazy from tbp_verify.gradients.engine.linearization import EngineLinearization
lazy from tbp_verify.gradients.steps.linearization import StepLinearization

AnyCase = Case | Unrolled


def linearize_case(case: AnyCase) -> Linearization:
    """Create the `Linearization` for the type of `case`."""
    if isinstance(case, Case):
        return EngineLinearization(case)
    if isinstance(case, Unrolled):
        return StepLinearization(case)
    raise InputError(
        f"case has type {type(case).__name__}; "
        "expected a case from tv.Case, tv.Recipe(...).case() or tv.unroll"
    )


def create_rule_rng(seed: int) -> np.random.Generator:
    """Create the generator that a random or custom rule uses for `seed`."""
    return create_rng(seed, "rule")


def sample_rule(rule: Rule, linearization: Linearization, seed: int) -> Rule:
    """Validate `rule`, and return its sample for `seed`, or itself if it is not random."""
    linearization.validate_rule(rule)
    if not isinstance(rule, RandomRule):
        return rule
    return rule.draw_sample(create_rule_rng(seed), linearization.steps)


def compute_rule_gradients(
    case: AnyCase, linearization: Linearization, rules: Sequence[Rule], seed: int = 0
) -> list[Blocks]:
    """Compute the gradient under each rule. Each rule gets an identically seeded generator."""
    samples = [sample_rule(r, linearization, seed) for r in rules if not isinstance(r, Custom)]
    builtin_gradients = iter(linearization.compute_gradients(samples) if samples else ())
    return [
        CustomRuleRunner(rule, case, linearization).compute_gradient(create_rule_rng(seed))
        if isinstance(rule, Custom)
        else next(builtin_gradients)
        for rule in rules
    ]


def compute_gradients(case: AnyCase, rules: Sequence[RuleLike], seed: int = 0) -> list[Blocks]:
    """Compute the gradient under each rule from one forward pass, with no overflow warning."""
    linearization = linearize_case(case)
    return compute_rule_gradients(case, linearization, [parse_rule(rule) for rule in rules], seed)


def gradient(case: AnyCase, rule: RuleLike = "full", *, seed: int = 0) -> Blocks:
    """Compute the gradient of a case's loss under a truncation rule.

    Args:
        case: A `Case`, or the result of `unroll`.
        rule: A rule name such as "tbp" or "chunk:8", or a function `(case, rng)` that returns a
            gradient.
        seed: The seed of a random rule, and of the `rng` that a function receives.

    Returns:
        The gradient of each parameter block, by name. If it contains inf or NaN, a `RuntimeWarning`
        is issued.

    Raises:
        InputError: If `rule` is malformed, does not apply to `case` or returns an invalid gradient,
            or if the computation exceeds the memory or operation limit.

    Examples:
        >>> case = tv.Recipe("lstm", steps=20, hidden=8).case()
        >>> tv.gradient(case, "chunk:5")["forget.h"].shape
        (8, 8)
    """
    (blocks,) = compute_gradients(case, [rule], seed)
    if any(np.count_nonzero(np.isfinite(block)) < block.size for block in blocks.values()):
        warnings.warn(f"the {parse_rule(rule)} gradient overflows", RuntimeWarning, stacklevel=2)
    return blocks
