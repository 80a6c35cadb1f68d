"""The commands that the page shows. Their paths are relative to the run's working directory."""

from collections.abc import Iterable
from pathlib import PurePath

from tbp_verify.rendering.document import Block, Command, Lines, Paragraph
from tbp_verify.reporting.page.context import PageContext
from tbp_verify.reporting.results import RuleResults


def build_replay_commands(
    context: PageContext, rule: RuleResults, case_ids: Iterable[str]
) -> list[Command]:
    """Build one command per case, or none if a model or rule is an object without a file."""
    if context.run.options.objects:
        return []
    path = _get_json_path(context)
    flags = _format_flags(_get_replay_options(context, rule).items())
    return [Command("tbp-verify", "replay", path, case_id, *flags) for case_id in case_ids]


def build_replay_instructions(context: PageContext, rule: RuleResults, case_id: str) -> list[Block]:
    """Show how to replay a case: as a command if possible, and otherwise in Python."""
    if commands := build_replay_commands(context, rule, [case_id]):
        text = "To compute a case again, run this in the folder from which you ran the report:"
        return [Paragraph(text), *commands]
    values = {"model": "your_model", "rule": "your_rule" if rule.own_rule else repr(rule.rule)}
    keywords = "".join(f", {name}={values[name]}" for name in _get_replay_options(context, rule))
    return [
        Paragraph("To compute a case again, pass its ID and the same objects to tv.replay:"),
        Lines(f"tv.replay({_get_json_path(context)!r}, {case_id!r}{keywords})"),
    ]


def build_report_command(context: PageContext) -> list[Block]:
    """Show how to reproduce the report."""
    options = context.run.options
    if options.objects:
        arguments = f"examples={options.examples} and seed={options.seed}"
        return [Paragraph(f"This report was made by tv.report, with {arguments}.")]
    pairs = [("model", options.model)]
    pairs += [("rule", rule) for rule in (options.rule, *options.other_rules)]
    pairs += [("set", f"{name}={value}") for name, value in context.description.settings.items()]
    for name in ("data", "columns", "examples", "seed", "out"):
        pairs.append((name, getattr(options, name)))
    command = Command("tbp-verify", "report", *_format_flags(pairs))
    return [Paragraph("This command makes the report again:"), command]


def _format_flags(options: Iterable[tuple[str, object]]) -> list[object]:
    return [*(f"--{name}", value) for name, value in options if value is not None]


def _get_json_path(context: PageContext) -> str:
    path = str(PurePath(context.run.options.out, "report.json"))
    return f"./{path}" if path.startswith("-") else path


def _get_replay_options(context: PageContext, rule: RuleResults) -> dict[str, str]:
    """Return the options that a replay requires: user code, and any rule except the first."""
    options = context.run.options
    required = {} if context.description.kind == "built in" else {"model": options.model}
    if rule.own_rule or rule is not context.results:
        index = list(context.results.by_rule).index(rule.rule)
        required["rule"] = [options.rule, *options.other_rules][index]
    return required
