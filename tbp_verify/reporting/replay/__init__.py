"""`tv.replay`: recomputes one case of a stored report. It runs only code that the caller passes."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import format_list
from tbp_verify.core.rules import Custom, Rule, RuleLike, parse_rule
from tbp_verify.models.builtin import resolve_model
from tbp_verify.reporting import rule_resolution
from tbp_verify.reporting.analysis.report_model import ModelLike, ReportModel
from tbp_verify.reporting.api import Report
from tbp_verify.reporting.arguments import load_model, validate_path, validate_series_path
from tbp_verify.reporting.replay.recomputation import Replay, recompute_case
from tbp_verify.reporting.replay.series import locate_series
from tbp_verify.reporting.results import Results, RuleResults
from tbp_verify.reporting.results.cases import StoredCase
from tbp_verify.reporting.results.serialization import load_report


def replay(
    report: str | Path | Report,
    id: str | int,
    *,
    model: ModelLike | None = None,
    rule: RuleLike | None = None,
    data: str | Path | None = None,
) -> Replay:
    """Rebuild one case of a report, and recompute its gradients with every implementation.

    This is the Python interface of `tbp-verify replay`. A report stores only the names of a user's
    model and rules, so they must be passed again.

    Args:
        report: The result of `tv.report`, or the path of a report's JSON, page or directory.
        id: The ID of a worst case, such as "search", or the index of a generated case.
        model: The report's model. It is required unless the model is built in.
        rule: One of the report's rules; the default is the first. It is required for a function.
        data: The path of the report's series, if the file has moved.

    Returns:
        The rebuilt `case`, its `comparison`, and whether the replay `passed`.

    Raises:
        InputError: If the report is damaged or has no such case, `model`, `rule` or `data` is
            missing or differs from the report's, or the recipe no longer generates the same case.

    Example:
        >>> tv.replay("tbp-report", "search").passed
        True
    """
    path, data = _get_json_path(report), validate_series_path(data)
    results, options, numpy_version = load_report(path)
    resolved_rule, matching_results = _select_rule(results, rule)
    report_model = _select_model(results, model)
    replays = []
    for rule_results, stored in _find_stored_cases(matching_results, str(id)):
        named_rule = rule_resolution.wrap_custom_rule(resolved_rule, rule_results.rule)
        series = rule_results.series
        sampler = locate_series(path, series, options, data) if stored.on_series else None
        replays.append(recompute_case(stored, report_model, named_rule, sampler))
    # Numbered functions share a name, so select the one whose results are reproduced.
    result = next((candidate for candidate in replays if candidate.matches_report), replays[0])
    lacks_fingerprint = result.stored.recipe and not result.stored.fingerprint
    if lacks_fingerprint and not result.matches_report and numpy_version != np.__version__:
        raise InputError(
            f"the recipe of case {result.stored.id} may now generate a different case: its metrics "
            f"differ, and the report used NumPy {numpy_version}, not {np.__version__}; replay it "
            "with that version"
        )
    return result


def _get_json_path(report: str | Path | Report) -> Path:
    path = report.path if isinstance(report, Report) else validate_path(report, "report")
    if path.is_dir():
        return path / "report.json"
    return path.with_suffix(".json") if path.suffix in (".html", ".md") else path


def _make_missing_code_error(parameter: str, name: str) -> InputError:
    return InputError(
        f"{parameter} {name!r} is user code, which a stored report never runs; pass "
        f"--{parameter} FILE.py:NAME, or {parameter}= to tv.replay"
    )


def _select_model(results: Results, argument: ModelLike | None) -> ReportModel:
    kind = results.description.kind
    if argument is None:
        if kind != "built in":
            raise _make_missing_code_error("model", results.model)
        # Resolving the name first prevents a stored "FILE.py:NAME" from being imported.
        return load_model(resolve_model(results.model))
    model = load_model(argument)
    if model.name != results.model or (model.kind == "function") != (kind == "function"):
        raise InputError(
            f"the report's model is {results.model!r}, not {model.name!r}; pass the same model"
        )
    return model


def _select_rule(results: Results, argument: RuleLike | None) -> tuple[Rule, list[RuleResults]]:
    """Return the rule, and the results stored under its name with or without a number."""
    if argument is None:
        if results.own_rule:
            raise _make_missing_code_error("rule", results.rule)
        return parse_rule(results.rule), [results]
    rule = rule_resolution.resolve_rule(argument)
    qualified_name = rule_resolution.get_qualified_name(argument, rule)
    for name in (qualified_name, rule.name):
        matches = [
            stored
            for stored in results.by_rule.values()
            if stored.own_rule == isinstance(rule, Custom)
            and name in (stored.rule, stored.rule.rpartition(rule_resolution.NUMBER_SEPARATOR)[0])
        ]
        if matches:
            return rule, matches
    names = format_list(map(repr, results.by_rule))
    raise InputError(f"the report has no rule {qualified_name!r}; it has {names}")


def _find_stored_cases(
    rules: list[RuleResults], case_id: str
) -> list[tuple[RuleResults, StoredCase]]:
    """Return the case with `case_id` of each rule that has one."""
    if cases := [(rule, case) for rule in rules if (case := _find_stored_case(rule, case_id))]:
        return cases
    named_ids = [case.id for case in rules[0].worst if not case.id.isdigit()]
    valid_ids = ", ".join([f"0 to {rules[0].generated.summary.cases - 1}", *named_ids])
    raise InputError(f"the report has no case {case_id!r}; its IDs are {valid_ids}")


def _find_stored_case(results: RuleResults, case_id: str) -> StoredCase | None:
    for case in results.worst:
        if case.id == case_id.lower():
            return case
    generated = results.generated
    if case_id not in map(str, range(generated.summary.cases)):
        return None
    index = int(case_id)
    try:
        recipe = generated.get_recipe(index)
        metrics = asdict(generated.each.get_divergence(index))
        fingerprint = generated.fingerprints[index] if generated.fingerprints else None
    except (IndexError, TypeError) as error:
        raise InputError(f"the report is damaged: case {index} is incomplete ({error})") from error
    return StoredCase(
        case_id,
        "generated",
        recipe.steps,
        **metrics,
        routes={},
        recipe=recipe,
        fingerprint=fingerprint,
    )
