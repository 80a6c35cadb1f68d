"""The cases that Hypothesis generates, and the traits that the worst of them share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from functools import partial
from itertools import batched
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tbp_verify import search, strategies
from tbp_verify.comparison.divergence import Divergence
from tbp_verify.comparison.summaries import Summary, extract_divergence
from tbp_verify.core.mapper import Mapper
from tbp_verify.core.rules import Rule
from tbp_verify.gradients import linearize_case
from tbp_verify.models.recipes import Recipe
from tbp_verify.reporting.analysis.cross_checks import run_cross_checks
from tbp_verify.reporting.analysis.evaluation import compare_rule, compute_fingerprint
from tbp_verify.reporting.analysis.plan import Plan
from tbp_verify.reporting.analysis.report_model import ReportModel
from tbp_verify.reporting.results import ROUNDING_TOLERANCE
from tbp_verify.reporting.results.cases import (
    DivergenceColumns,
    GeneratedResults,
    Trait,
    WorstDecile,
)
from tbp_verify.reporting.results.cross_checks import CrossChecks

_CASES_PER_TASK = 25  # amortizes the cost of scheduling a task
_MIN_WORST_CASES = 10  # fewer cases share traits by chance
_MAX_TRAITS = 4
# A trait's excess frequency among the worst cases must reach both thresholds. About 200
# conditions are tested, so lower thresholds would be reached by chance.
_MIN_EXCESS, _MIN_Z_SCORE = 0.15, 3.7


class _CaseResult(NamedTuple):
    divergence: Divergence
    checks: CrossChecks
    fingerprint: str
    is_lossless: bool
    is_too_short: bool


def generate_recipes(plan: Plan) -> list[Recipe]:
    """Draw `plan.examples` recipes with Hypothesis."""
    steps = strategies.make_integers(1, plan.get_sequence_length(64))
    strategy = strategies.recipes(**{"steps": steps} | plan.constant_fields)
    return search.draw_examples(strategy, plan.examples, plan.seed)


def evaluate_generated_cases(
    plan: Plan, rule: Rule, recipes: Sequence[Recipe], mapper: Mapper
) -> tuple[GeneratedResults, dict[str, CrossChecks]]:
    """Return the results of `rule` on `recipes`, and the cross-checks by case ID."""
    batches = list(batched(enumerate(recipes), _CASES_PER_TASK, strict=False))
    evaluate_batch = partial(_evaluate_batch, plan.model, rule)
    cases = [*batch for batch in mapper(evaluate_batch, batches, f"{rule} on generated cases")]
    divergences = [case.divergence for case in cases]
    divergence_columns = DivergenceColumns.from_divergences(divergences)
    recipe_columns = {
        field.name: [getattr(recipe, field.name) for recipe in recipes] for field in fields(Recipe)
    }
    lossless_count = sum(case.is_lossless for case in cases)
    results = GeneratedResults(
        summary=Summary.from_divergences(divergences),
        recipes=recipe_columns,
        each=divergence_columns,
        fingerprints=[case.fingerprint for case in cases],
        lossless=lossless_count,
        too_short=sum(case.is_too_short for case in cases),
        worst_tenth=analyze_worst_decile(divergence_columns, recipe_columns, lossless_count),
    )
    return results, {str(index): case.checks for index, case in enumerate(cases)}


def _evaluate_batch(
    model: ReportModel, rule: Rule, batch: Sequence[tuple[int, Recipe]]
) -> list[_CaseResult]:
    results = []
    for index, recipe in batch:
        with model.open_case(recipe) as case:
            fingerprint = compute_fingerprint(case)
            comparison = compare_rule(case, rule, recipe.seed)
            _, checks = run_cross_checks(case, comparison, recipe.seed, index)
            # A lossless case must also be exact in the readout, which `comparison.error` excludes.
            error = max(comparison.error or 0, comparison.over(*comparison.full).error or 0)
            tolerance = max(ROUNDING_TOLERANCE, comparison.rounding_floor)
            is_lossless = comparison.status == "ok" and error <= tolerance
            is_too_short = is_lossless and linearize_case(case).steps <= rule.max_exact_length
        divergence = extract_divergence(comparison)
        results.append(_CaseResult(divergence, checks, fingerprint, is_lossless, is_too_short))
    return results


def analyze_worst_decile(
    divergences: DivergenceColumns, recipe_columns: Mapping[str, list[Any]], lossless_count: int
) -> WorstDecile | None:
    """Find the strongest trait of each recipe field; None if too few cases have an error."""
    ranking = divergences.rank_worst_first("error")
    worst_count = min(len(ranking) // 10, len(ranking) - lossless_count)
    if worst_count < _MIN_WORST_CASES:
        return None
    get_excess = attrgetter("excess_frequency")
    traits = []
    for field, values in recipe_columns.items():
        if field != "seed":
            candidates = _find_traits(field, np.array(values)[ranking], worst_count)
            traits.append(max(candidates, key=get_excess, default=None))
    strongest = sorted(filter(None, traits), key=get_excess, reverse=True)[:_MAX_TRAITS]
    min_error = divergences.get_defined_values("error")[ranking[worst_count - 1]]
    return WorstDecile(worst_count, min_error, strongest)


def _find_traits(field: str, values: Any, worst_count: int) -> Iterator[Trait]:
    """Yield the conditions that hold significantly more often in `values[:worst_count]`."""
    relations: dict[Any, Any] = {"is": np.equal}
    if values.dtype.kind in "if":
        relations = {"at least": np.greater_equal, "at most": np.less_equal}
    for value in np.unique(values).tolist():
        for relation, predicate in relations.items():
            matches = predicate(values, value)
            worst, others = matches[:worst_count], matches[worst_count:]
            trait = Trait(field, relation, value, worst.mean().item(), others.mean().item())
            standard_error = math.sqrt(matches.var() * (1 / len(worst) + 1 / len(others)))
            if trait.excess_frequency >= max(_MIN_EXCESS, _MIN_Z_SCORE * standard_error):
                yield trait
