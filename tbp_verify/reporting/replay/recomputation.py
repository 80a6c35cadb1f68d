"""Recomputation of a stored case, and the `Replay` that holds and prints the outcome."""

from dataclasses import dataclass

from tbp_verify.comparison.divergence import Comparison, Divergence
from tbp_verify.comparison.summaries import extract_divergence
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable, format_number, format_table
from tbp_verify.core.rules import Custom, Rule
from tbp_verify.gradients import AnyCase
from tbp_verify.models.case import Case
from tbp_verify.reporting.analysis.cross_checks import run_cross_checks
from tbp_verify.reporting.analysis.evaluation import compare_rule, compute_fingerprint
from tbp_verify.reporting.analysis.report_model import ReportModel
from tbp_verify.reporting.analysis.window_sampler import WindowSampler
from tbp_verify.reporting.results.cases import StoredCase
from tbp_verify.reporting.results.cross_checks import CrossChecks, get_worst_status


@dataclass(frozen=True, repr=False)
class Replay:
    """A report's case, recomputed. `passed` is the outcome, and printing it shows the details.

    Attributes:
        stored: The case's entry in the report.
        case: The rebuilt case.
        comparison: The rule's recomputed gradient, compared with the full gradient.
        by_route: The divergence of the rule's gradient from each independent implementation.
        checks: The agreement of each independent implementation with `comparison`.
    """

    stored: StoredCase
    case: AnyCase
    comparison: Comparison
    by_route: dict[str, Divergence]
    checks: CrossChecks

    @property
    def matches_report(self) -> bool:
        """Whether the recomputed error and cosine equal the stored values, up to rounding."""
        stored, current = self.stored, self.comparison
        # Rounding varies by machine, and a chaotic case amplifies the difference.
        check_tolerances = (check.tolerance or 0 for check in self.checks.values())
        tolerance = max(1e-6, current.rounding_floor, *check_tolerances)

        def is_close(expected: float | None, actual: float | None) -> bool:
            if expected is None or actual is None:
                return expected == actual
            return abs(expected - actual) <= tolerance * max(1, abs(actual))

        return is_close(stored.error, current.error) and is_close(stored.cosine, current.cosine)

    @property
    def passed(self) -> bool:
        """Whether no implementation disagrees and, if the case is verifiable, it matches."""
        status = get_worst_status(self.checks)
        return status == "unverifiable" or (status != "disagree" and self.matches_report)

    def __repr__(self) -> str:
        rule = self.comparison.rule
        is_user_code = isinstance(rule, Custom) or not isinstance(self.case, Case)
        metrics: dict[str, StoredCase | Divergence] = {"in the report": self.stored}
        metrics |= {"your code" if is_user_code else "engine": self.comparison, **self.by_route}
        metric_rows = [
            [name, format_number(row.error, ".12g"), format_number(row.cosine, ".12g")]
            for name, row in metrics.items()
        ]
        parts = [
            escape_unprintable(f"Case {self.stored.id}: {rule} against full on {self.case!r}"),
            format_table(["route", "error", "cosine"], metric_rows),
            *([_format_checks(self.checks)] if self.checks else []),
            repr(self.comparison),
            self._format_conclusion(),
        ]
        return "\n\n".join(parts)

    def _format_conclusion(self) -> str:
        status = get_worst_status(self.checks)
        if status == "disagree":
            return "FAIL: the routes disagree."
        if status == "unverifiable":
            return "Unverifiable: this case overflows, or amplifies rounding too much to check."
        if status and not isinstance(self.comparison.rule, Custom):
            if self.matches_report:
                return "The routes agree with each other and with the report."
            return "FAIL: the routes agree with each other, but not with the report's numbers."
        if not self.matches_report:
            return "FAIL: your code now gives other numbers for this case than it gave the report."
        checked = "Only the full gradient has" if status else "Neither gradient has"
        return f"The numbers agree with the report. {checked} a second route to check it by."


def _format_checks(checks: CrossChecks) -> str:
    rows = []
    for name, check in checks.items():
        numbers = (format_number(value, ".1e") for value in (check.difference, check.tolerance))
        rows.append([name, *numbers, check.status])
    return format_table(["engine against", "difference", "tolerance", "status"], rows)


def recompute_case(
    stored: StoredCase, model: ReportModel, rule: Rule, sampler: WindowSampler | None
) -> Replay:
    """Rebuild `stored` from its arrays or its recipe, and run every cross-check on it."""
    if (arrays := stored.numbers) and model.architecture:
        case: AnyCase = Case(model.architecture, arrays.params, arrays.inputs, arrays.targets)
        return _evaluate_case(stored, case, rule, seed=0)
    if (recipe := stored.recipe) is None:
        raise InputError(f"the report is damaged: case {stored.id} has no recipe")
    window = sampler.sample_window(recipe.steps, recipe.seed) if sampler else None
    with model.open_case(recipe, window) as case:
        if stored.fingerprint in (None, compute_fingerprint(case)):
            return _evaluate_case(stored, case, rule, recipe.seed)
    source = "NumPy" if model.kind == "built in" else "your model, or a library that it uses,"
    raise InputError(
        f"the recipe of case {stored.id} now generates a different case, because {source} draws "
        f"other values from seed={recipe.seed}; use the versions in the report's run.versions"
    )


def _evaluate_case(stored: StoredCase, case: AnyCase, rule: Rule, seed: int) -> Replay:
    comparison = compare_rule(case, rule, seed)
    gradients, checks = run_cross_checks(case, comparison, seed)
    divergences = {
        name: extract_divergence(Comparison(rule, gradient, comparison.full, comparison.counted))
        for name, gradient in gradients.items()
    }
    return Replay(stored, case, comparison, divergences, checks)
