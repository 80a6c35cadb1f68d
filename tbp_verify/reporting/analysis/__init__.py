"""The computation of a report's results. Nothing in this package prints, plots or writes files."""

from collections.abc import Sequence

from tbp_verify.core.mapper import Mapper
from tbp_verify.core.rules import Custom, Rule
from tbp_verify.models.recipes import Recipe
from tbp_verify.reporting.analysis.bias import estimate_bias_by_regime
from tbp_verify.reporting.analysis.causes import analyze_causes
from tbp_verify.reporting.analysis.cross_checks import summarize_cross_checks
from tbp_verify.reporting.analysis.description import describe_model
from tbp_verify.reporting.analysis.generated_cases import evaluate_generated_cases, generate_recipes
from tbp_verify.reporting.analysis.plan import Plan
from tbp_verify.reporting.analysis.preflight import validate_worker_determinism
from tbp_verify.reporting.analysis.sweeps import run_series_sweeps, run_sweeps
from tbp_verify.reporting.analysis.window_sampler import WindowSampler
from tbp_verify.reporting.analysis.worst_cases import (
    find_worst_cases,
    select_generated_candidates,
    select_series_candidates,
)
from tbp_verify.reporting.results import Results, RuleResults


def run_analysis(
    plan: Plan, sampler: WindowSampler | None, mapper: Mapper, *, has_user_series: bool
) -> Results:
    """Compute every result of the report.

    Args:
        plan: The model, the rules and the sample sizes.
        sampler: The time series, or None if the model creates its own sequences.
        mapper: Distributes tasks over the workers.
        has_user_series: Whether the series is the user's; only then are its causes analyzed.

    Returns:
        The value of the `results` key of report.json.
    """
    validate_worker_determinism(plan, mapper)
    recipes = generate_recipes(plan)
    first, *others = (_analyze_rule(plan, rule, recipes, sampler, mapper) for rule in plan.rules)
    return Results(
        **vars(first),
        model=plan.model.name,
        recipes=plan.regimes,
        causes=analyze_causes(plan, mapper),
        series_causes=analyze_causes(plan, mapper, sampler) if has_user_series else None,
        others=others,
        description=describe_model(plan),
    )


def _analyze_rule(
    plan: Plan, rule: Rule, recipes: Sequence[Recipe], sampler: WindowSampler | None, mapper: Mapper
) -> RuleResults:
    generated, checks_by_id = evaluate_generated_cases(plan, rule, recipes, mapper)
    candidates = select_generated_candidates(generated)
    series_results = None
    if sampler:
        series_results = run_series_sweeps(plan, rule, mapper, sampler)
        candidates += select_series_candidates(plan, series_results, sampler)
    worst_cases = find_worst_cases(plan, rule, candidates, mapper)
    checks_by_id |= {case.id: case.routes for case in worst_cases}
    return RuleResults(
        rule=rule.name,
        generated=generated,
        random=run_sweeps(plan, rule, mapper),
        series=series_results,
        worst=worst_cases,
        routes=summarize_cross_checks(checks_by_id),
        own_rule=isinstance(rule, Custom),
        bias=estimate_bias_by_regime(plan, rule, mapper),
    )
