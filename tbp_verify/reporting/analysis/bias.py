"""The bias of a stochastic rule, whose error on a single sample is mostly noise."""

from functools import partial

from tbp_verify.comparison.bias import Estimate, bias
from tbp_verify.comparison.summaries import Quartiles
from tbp_verify.core.mapper import Mapper
from tbp_verify.core.rules import Custom, RandomRule, Rule
from tbp_verify.models.recipes import Recipe
from tbp_verify.reporting.analysis.evaluation import are_gradients_close, compare_rule
from tbp_verify.reporting.analysis.plan import Draw, Plan
from tbp_verify.reporting.results import BiasSummary

_PILOT_SAMPLES, _MIN_SAMPLES, _MAX_SAMPLES = 50, 200, 2000  # samples of the rule per case
_TARGET_STANDARD_ERROR = 0.1  # of the sample mean, relative to the full gradient's norm
_RANDOMNESS_TEST_SEEDS = range(4)


def estimate_bias_by_regime(plan: Plan, rule: Rule, mapper: Mapper) -> dict[str, BiasSummary]:
    """Estimate the bias on the first draws of each regime; empty for a deterministic rule."""
    if not _is_stochastic(plan, rule):
        return {}
    # The pilot uses a separate case, so that no test depends on samples that were inspected.
    *draws, pilot_draw = plan.create_draws(max(plan.sweep_draw_count // 10, 3) + 1)
    summaries = {}
    for name, recipe in plan.regimes.items():
        estimate_bias = partial(_estimate_case_bias, rule, recipe)
        pilot = estimate_bias(_PILOT_SAMPLES, pilot_draw)
        required = ((pilot.noise or 0) / _TARGET_STANDARD_ERROR) ** 2 if pilot else 0
        sample_count = int(round(min(max(required, _MIN_SAMPLES), _MAX_SAMPLES), -2))
        estimates = mapper(partial(estimate_bias, sample_count), draws, f"bias of {rule}")
        summaries[name] = _summarize_estimates(list(filter(None, estimates)), sample_count)
    return summaries


def _is_stochastic(plan: Plan, rule: Rule) -> bool:
    if not isinstance(rule, Custom):
        return isinstance(rule, RandomRule)
    with plan.model.open_case(plan.base_recipe) as case:
        first, *others = (compare_rule(case, rule, seed) for seed in _RANDOMNESS_TEST_SEEDS)
    return not all(are_gradients_close(first, other) for other in others)


def _estimate_case_bias(rule: Rule, recipe: Recipe, samples: int, draw: Draw) -> Estimate | None:
    """Return the estimate without its gradients, or None if the bias is undefined."""
    with draw.open_case(recipe) as case:
        if compare_rule(case, rule, draw.seed).status == "overflow":
            return None
        result = bias(case, rule, draws=samples, seed=draw.seed)
    if result.size is None:
        return None
    return Estimate(result.detected, result.size, result.bound, result.noise)


def _summarize_estimates(estimates: list[Estimate], sample_count: int) -> BiasSummary:
    bounds = [estimate.bound for estimate in estimates]
    return BiasSummary(
        cases=len(estimates),
        draws=sample_count,
        detected=sum(estimate.detected for estimate in estimates),
        size=Quartiles.from_values([estimate.size for estimate in estimates]),
        bound=Quartiles() if None in bounds else Quartiles.from_values(bounds),
        noise=Quartiles.from_values([estimate.noise for estimate in estimates]),
        undecided=bounds.count(None),
    )
