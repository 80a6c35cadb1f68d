"""The section and the summary paragraphs that compare the first rule with other rules."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes

from tbp_verify.comparison.messages import describe_excluded_cases, format_cosine
from tbp_verify.comparison.summaries import Summary
from tbp_verify.core.defaults import DEFAULT_TOLERANCE
from tbp_verify.core.formatting import format_number, format_percent
from tbp_verify.core.rules import parse_rule
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import Block, Bullets, Code, Figure, Paragraph, Strong, Table
from tbp_verify.reporting.page.context import PageContext, format_median_error
from tbp_verify.reporting.results import BASE_REGIME
from tbp_verify.reporting.results.run_info import TRACES, Cost, Costs


def build_baseline_section(context: PageContext) -> list[Block]:
    """Build the table of all rules, and the comparison of window and chunk lengths."""
    regimes, costs = context.causes.regimes, context.run.costs
    by_rule = {
        rule: {name: regime.rules[rule] for name, regime in regimes.items()}
        for rule in regimes[BASE_REGIME].rules
    }
    summaries = [*regime.rules.values() for regime in regimes.values()]
    return [
        Paragraph(
            f"Each rule is measured on the same {context.summaries[BASE_REGIME].cases:,} cases of "
            "each setting as above.",
            describe_excluded_cases(summaries, "comparisons"),
        ),
        _build_rules_table(by_rule, costs),
        Bullets(*(build_rule_definition(context, name) for name in by_rule)),
        *([_build_cost_note(costs)] if costs else []),
        *_build_length_comparison(context),
    ]


def summarize_rules(context: PageContext) -> list[Block]:
    """Tabulate the user's rules, if there are several."""
    if not context.results.others:
        return []
    by_rule = {
        rule.rule: context.get_sweep_results(rule).regime_summaries for rule in context.rules
    }
    return [
        Paragraph(
            Strong("Side by side."),
            " The rules ran on the same cases. Where the page names no rule, it means the first.",
        ),
        _build_rules_table(by_rule),
        Bullets(*(build_rule_definition(context, rule.rule) for rule in context.results.others)),
    ]


def summarize_local_rule(context: PageContext) -> list[Block]:
    """Report the local rule if tbp keeps a path through a matrix, which local traces cannot."""
    links = context.description.links
    if not (errors := _format_baseline_errors(context, links.local_rule)):
        return []
    return [
        Paragraph(
            Strong("Unit by unit."),
            " This model's memory passes from unit to unit through the weights "
            f"{links.format_mixing_blocks()}. They read the previous step only by way of another "
            "state, so tbp keeps that path. The rule ",
            Code(links.local_rule),
            f" cuts it too. Its error is {errors}.",
        )
    ]


def summarize_layerwise_rule(context: PageContext) -> list[Block]:
    """Report the error of `layerwise` for a stacked model."""
    if not (errors := _format_baseline_errors(context, "layerwise")):
        return []
    return [
        Paragraph(
            Strong("Layer by layer."),
            " This model has several layers. The rule ",
            Code("layerwise"),
            " gives a layer's weights only the paths along that layer's own memory, and none "
            f"along the memory of a layer above it. Its error is {errors}.",
        )
    ]


def build_rule_definition(context: PageContext, name: str) -> Paragraph:
    """Build the sentence that defines a rule for the report's model."""
    if any(rule.rule == name and rule.own_rule for rule in context.rules):
        return Paragraph(Code(name), " is your own function.")
    return Paragraph(Code(name), f" {parse_rule(name).describe(context.description.links)}")


def _format_baseline_errors(context: PageContext, rule: str | None) -> str | None:
    """Format the errors of `rule` if it is a baseline that the user did not request."""
    regimes = context.causes.regimes
    if rule is None or rule in context.results.by_rule or rule not in regimes[BASE_REGIME].rules:
        return None
    errors = {name: format_median_error(regime.rules[rule]) for name, regime in regimes.items()}
    return context.format_by_regime(errors)


def _build_rules_table(
    by_rule: Mapping[str, Mapping[str, Summary]], costs: Costs | None = None
) -> Table:
    """Build a table with one row per rule, and three columns per regime."""
    header = [*(f"error, {name}", "cosine", "uphill") for name in next(iter(by_rule.values()))]
    rows = []
    for rule, summaries in by_rule.items():
        row: list[str] = [Code(rule)]
        for summary in summaries.values():
            cosine = format_cosine(summary.cosine.median)
            row += [format_median_error(summary), cosine, f"{summary.uphill:,}"]
        if costs:
            row += _format_cost(costs.rules[rule]) if rule in costs.rules else ["–", "–"]
        rows.append(row)
    return Table(["rule", *header, *(["ms", "MB"] if costs else [])], rows)


def _format_cost(cost: Cost) -> list[str]:
    """Return the time in milliseconds and the memory in megabytes."""
    return [format_number(1e3 * cost.seconds), format_number(cost.bytes / 1e6)]


def _build_cost_note(costs: Costs) -> Paragraph:
    size, traces_note = costs.size, ""
    if traces := costs.rules.get(TRACES):
        time, memory = _format_cost(traces)
        traces_note = f" Run forward in time, as it can be, tbp took {time} ms and {memory} MB."
    return Paragraph(
        "The last two columns are the time and the peak memory that this tool took for one "
        f"gradient of {size['batch']} sequences of {size['steps']} steps, with {size['hidden']} "
        "units. It keeps the whole sequence under every rule, so training can need far less "
        f"memory.{traces_note}"
    )


def _build_length_comparison(context: PageContext) -> list[Block]:
    causes = context.causes
    if not (causes.lengths and causes.all_lengths):
        return []
    families = {"window": "window:K", "chunk": "chunk:K"}
    families |= {"order": "order:N"} if causes.orders else {}

    def format_minimum(regime: str, family: str, max_error: float) -> str:
        minimum = causes.find_minimum_parameter(regime, family, max_error)
        maximum = max(causes.get_median_errors(regime, family))
        return f"over {maximum}" if minimum is None else str(minimum)

    rows = [
        [regime, label, *(format_minimum(regime, family, max_error) for family in families)]
        for regime, summary in context.summaries.items()
        for label, max_error in (
            (f"that of {context.results.rule}", summary.error.median),
            (format_percent(DEFAULT_TOLERANCE), DEFAULT_TOLERANCE),
        )
        if max_error is not None
    ]
    return [
        _plot_error_by_length(context),
        Paragraph(
            "How long must a window or a chunk be? The table gives the shortest one whose median "
            "error is small enough, and stays so for every longer one. Windows of every length "
            "were tried, and the chunks and orders that the figure shows."
        ),
        Table(["setting", "error at most", *families.values()], rows),
    ]


def _plot_error_by_length(context: PageContext) -> Figure:
    regimes, lengths, orders = context.causes.regimes, context.causes.lengths, context.causes.orders

    def draw_panels(panels: Sequence[Axes]) -> None:
        for axes, (name, regime) in zip(panels, regimes.items(), strict=False):
            for label, points, color in (
                ("window:K", regime.windows, plots.WINDOW_COLOR),
                ("chunk:K", regime.chunks, plots.CHUNK_COLOR),
            ):
                plots.plot_quartiles(axes, lengths, points, "error", label=label, color=color)
            if (error := context.summaries[name].error.median) is not None:
                label = context.results.rule
                plots.plot_horizontal_line(
                    axes, error, color=plots.RULE_COLOR, ls="--", label=label
                )
            plots.set_log_x(axes, lengths[1::2] or lengths)
            axes.set(title=name, xlabel="length K, in steps")
        if orders:
            for name, regime in regimes.items():
                plots.plot_quartiles(panels[-1], orders, regime.orders, "error", label=name)
            panels[-1].set(title="order:N", xlabel="order N")
            panels[-1].legend()
        panels[0].set(ylabel="error", ylim=(0, None))
        plots.set_percent_format(panels[0].yaxis)
        panels[0].legend()

    caption = "The median error of windows and chunks of each length, with the quartiles shaded."
    columns = len(regimes) + bool(orders)
    return plots.render_figure(
        "lengths", caption, draw_panels, columns=columns, height=2.4, sharey=True
    )
