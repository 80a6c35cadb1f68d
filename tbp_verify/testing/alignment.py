"""`assert_aligned`: assert that two rules' gradients agree, in pytest and under Hypothesis."""

from functools import partial

import hypothesis

from tbp_verify.comparison.divergence import Comparison, compare
from tbp_verify.core.formatting import escape_unprintable
from tbp_verify.core.listeners import Observation, notify_listeners
from tbp_verify.core.rules import RuleLike, parse_rule
from tbp_verify.gradients import AnyCase
from tbp_verify.models.case import Case
from tbp_verify.testing.reproduction import format_reproduction
from tbp_verify.testing.thresholds import AssertionResult, ThresholdEvaluator, Thresholds


def assert_aligned(
    case: AnyCase,
    rule: RuleLike,
    against: RuleLike = "full",
    *,
    error: float | None = None,
    cosine: float | None = None,
    each_block: bool = True,
    seed: int = 0,
) -> Comparison:
    """Assert that the gradient under `rule` is close to the gradient under `against`.

    With neither `error` nor `cosine`, the gradients must be equal up to rounding.

    Args:
        case: A `Case`, or a case from `unroll`.
        rule: The rule under test: a name, a `Rule`, or a function `(case, rng)` of your own.
        against: The reference rule.
        error: The maximum relative error.
        cosine: The minimum cosine.
        each_block: Whether the thresholds also apply to each trainable block, including the
            readout's. They always apply to the whole gradient.
        seed: The seed for sampling a stochastic rule.

    Returns:
        The result of `compare`.

    Raises:
        AssertionError: A threshold is violated, or the case is inconclusive because its gradient
            is zero, overflows or is dominated by rounding errors. The message includes code that
            rebuilds the case. Under Hypothesis, an inconclusive example is rejected instead.
        InputError: A threshold is out of range, or a rule is invalid for `case`.

    Example:
        case = tv.Recipe("lstm", steps=6).case()
        tv.assert_aligned(case, "tbp", cosine=0.5)
    """
    __tracebackhide__ = True
    thresholds = Thresholds(error, cosine, each_block)
    rule, against = parse_rule(rule), parse_rule(against)
    create_observation = partial(_create_observation, case, f"{rule} vs {against}")
    try:
        comparison = compare(case, rule, against, seed)
    except Exception as exception:
        if isinstance(case, AnyCase):
            exception.add_note(format_reproduction(case))
            result = AssertionResult("fail", [repr(exception)])
            notify_listeners(partial(create_observation, result))
        raise
    evaluator = ThresholdEvaluator(case, comparison, thresholds, seed)
    result = evaluator.evaluate_thresholds()
    notify_listeners(partial(create_observation, result, evaluator))
    if result.status == "inconclusive" and hypothesis.currently_in_test_context():
        hypothesis.event(result.lines[0])
        hypothesis.reject()
    if result.status != "pass":
        raise AssertionError(_format_message(case, result))
    return comparison


def _format_message(case: AnyCase, result: AssertionResult) -> str:
    return "\n".join([*map(escape_unprintable, result.lines), format_reproduction(case)])


def _create_observation(
    case: AnyCase,
    subject: str,
    result: AssertionResult,
    evaluator: ThresholdEvaluator | None = None,
) -> Observation:
    sizes, message = {"steps": case.steps}, _format_message(case, result)
    if isinstance(case, Case):
        sizes |= {"units": max(case.units.values()), "batch": case.batch}
    if evaluator is None:
        return Observation("assert_aligned", subject, result.status, sizes, {}, message)
    comparison, errors = evaluator.comparison, evaluator.get_block_errors()
    sizes["weights"] = sum(block.size for block in comparison.full.values())
    metrics = comparison.error, comparison.cosine
    return Observation("assert_aligned", subject, result.status, sizes, errors, message, *metrics)
