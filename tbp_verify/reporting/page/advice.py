"""The summary's recommendations for reducing the error."""

from collections.abc import Mapping

from tbp_verify.core.defaults import DEFAULT_TOLERANCE
from tbp_verify.core.formatting import format_percent
from tbp_verify.rendering.document import Block, Bullets, Code, Paragraph, Strong
from tbp_verify.reporting.page.context import PageContext, format_median_error, format_steps
from tbp_verify.reporting.results import BASE_REGIME


def build_advice(context: PageContext) -> list[Block]:
    """Build the recommendations, unless the error is at rounding level in every regime."""
    if not any(map(context.exceeds_rounding, context.summaries.values())):
        return []
    items = [*_recommend_restoring_link(context), *_recommend_window(context)]
    return [Paragraph(Strong("What you can do.")), Bullets(*items)] if items else []


def _recommend_restoring_link(context: PageContext) -> list[Paragraph]:
    regimes, restoring = context.causes.regimes, context.causes.restoring
    if (link := next(iter(regimes[BASE_REGIME].link_shares), "")) not in restoring:
        return []
    errors = {name: format_median_error(regime.restored[link]) for name, regime in regimes.items()}
    return [
        Paragraph(
            f"Let the gradient through {context.describe_link(link)}. The rule ",
            Code(restoring[link]),
            " does that, by cutting only the other places. The error is then "
            f"{context.format_by_regime(errors)}.",
        )
    ]


def _recommend_window(context: PageContext) -> list[Paragraph]:
    if len(context.causes.all_lengths) < 2:
        return []
    windows = _format_minimum_windows(context, dict.fromkeys(context.summaries, DEFAULT_TOLERANCE))
    to_meet_tolerance = (
        f"For a median error below {format_percent(DEFAULT_TOLERANCE)} on sequences of this "
        f"length, use a window of {windows}."
    )
    if context.results.rule.startswith("window:"):
        return [Paragraph(to_meet_tolerance)]
    errors = {name: summary.error.median for name, summary in context.summaries.items()}
    windows = _format_minimum_windows(context, errors)
    # A stochastic rule's error on one sample is no target, since training averages out its noise.
    to_match = "" if context.results.bias else f"To be as accurate, give it a window of {windows}. "
    return [
        Paragraph(
            "Use ordinary truncated BPTT, which sends each loss's gradient back through a window "
            f"of the last few steps. {to_match}{to_meet_tolerance}"
        )
    ]


def _format_minimum_windows(context: PageContext, max_errors: Mapping[str, float | None]) -> str:
    """Format the shortest window that stays within each regime's entry in `max_errors`."""
    beyond_range = f"more than {format_steps(context.causes.all_lengths[-1])}"
    texts = {}
    for regime, max_error in max_errors.items():
        if max_error is not None:
            length = context.causes.find_minimum_parameter(regime, "window", max_error)
            texts[regime] = format_steps(length) if length else beyond_range
    return context.format_by_regime(texts)
