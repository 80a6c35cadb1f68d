"""The worst cases among those generated or on the series, and those found by search."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Literal

from tbp_verify import search
from tbp_verify.comparison.divergence import Comparison
from tbp_verify.comparison.summaries import extract_divergence
from tbp_verify.core.arrays import Array
from tbp_verify.core.mapper import Mapper
from tbp_verify.core.rules import Rule
from tbp_verify.gradients import AnyCase, linearize_case
from tbp_verify.models.case import Case
from tbp_verify.models.recipes import Recipe
from tbp_verify.reporting.analysis.cross_checks import run_cross_checks
from tbp_verify.reporting.analysis.evaluation import compare_rule, compute_fingerprint
from tbp_verify.reporting.analysis.plan import Plan
from tbp_verify.reporting.analysis.report_model import ReportModel
from tbp_verify.reporting.analysis.window_sampler import WindowSampler
from tbp_verify.reporting.results.cases import CaseArguments, GeneratedResults, StoredCase
from tbp_verify.reporting.results.sweeps import SeriesResults

_MAX_SEARCH_EXAMPLES = 500
_MAX_MINIMAL_CASE_STEPS = 9  # a longer case cannot be verified by hand
_DATA_FIELDS = ("batch", "input_scale", "sequence", "loss", "mask", "initial_state")
_RANK_LABELS: dict[Literal["cosine", "error"], list[str]] = {
    "cosine": ["worst", "second worst", "third worst"],
    "error": ["worst", "second worst"],
}


@dataclass(frozen=True)
class Candidate:
    """A case to cross-check and store as one of the worst."""

    id: str
    origin: str
    recipe: Recipe
    window: Array | None = None


def select_generated_candidates(generated: GeneratedResults) -> list[Candidate]:
    """Select the generated cases with the lowest cosines and the largest errors."""
    ranks = defaultdict(list)
    for metric, labels in _RANK_LABELS.items():
        for label, index in zip(labels, generated.each.rank_worst_first(metric), strict=False):
            ranks[index].append(f"{label} by {metric}")
    return [
        Candidate(str(index), f"generated: {', '.join(labels)}", generated.get_recipe(index))
        for index, labels in ranks.items()
    ]


def select_series_candidates(
    plan: Plan, results: SeriesResults, sampler: WindowSampler
) -> Iterator[Candidate]:
    """Yield the draw with the lowest cosine in each regime on the series."""
    for number, (name, regime_recipe) in enumerate(plan.regimes.items(), 1):
        for index in results.regimes[name].each.rank_worst_first("cosine")[:1]:
            seed = plan.get_seeds(index + 1)[index]
            window = sampler.sample_window(regime_recipe.steps, seed)
            # On a series, a recipe defines only the weights; the window defines the data.
            recipe = replace(
                regime_recipe,
                seed=seed,
                steps=len(window) - 1,
                inputs=results.columns,
                outputs=results.columns,
                **{field: getattr(Recipe, field) for field in _DATA_FIELDS},
            )
            yield Candidate(f"series-{number}", f"series, {name}: worst by cosine", recipe, window)


def find_worst_cases(
    plan: Plan, rule: Rule, candidates: list[Candidate], mapper: Mapper
) -> list[StoredCase]:
    """Search for further bad cases, and run every cross-check on them and on `candidates`."""
    model = plan.model
    examples = min(plan.examples, _MAX_SEARCH_EXAMPLES)

    def compute_cosine(recipe: Recipe) -> float | None:
        with model.open_case(recipe) as case:
            return compare_rule(case, rule, recipe.seed).cosine

    searcher = search.WorstCaseSearch(
        rule, plan.constant_fields, compute_cosine, examples, plan.seed
    )
    if searcher.worst_recipe:
        candidates = [*candidates, Candidate("search", "search", searcher.worst_recipe)]
    minimal = None
    # A minimal case consists of small integers, so it cannot respect the user's settings.
    if model.architecture and not plan.settings and rule.max_exact_length < _MAX_MINIMAL_CASE_STEPS:
        minimal = search.smallest_uphill(
            model.architecture, rule, examples=examples, seed=plan.seed
        )
    if not minimal and (shrunk := searcher.find_shrunk_recipe()):
        candidates = [*candidates, Candidate("shrunk", "shrunk from the search", shrunk)]
    stored = mapper(partial(_store_candidate, model, rule), candidates, f"worst cases of {rule}")
    return [*stored, _store_minimal_case(minimal, rule)] if minimal else stored


def _evaluate_case(
    case_id: str, origin: str, case: AnyCase, rule: Rule, seed: int
) -> tuple[StoredCase, Comparison]:
    fingerprint = compute_fingerprint(case)
    comparison = compare_rule(case, rule, seed)
    _, checks = run_cross_checks(case, comparison, seed)
    steps, metrics = linearize_case(case).steps, asdict(extract_divergence(comparison))
    stored = StoredCase(case_id, origin, steps, **metrics, routes=checks, fingerprint=fingerprint)
    return stored, comparison


def _store_candidate(model: ReportModel, rule: Rule, candidate: Candidate) -> StoredCase:
    recipe, window = candidate.recipe, candidate.window
    with model.open_case(recipe, window) as case:
        stored, _ = _evaluate_case(candidate.id, candidate.origin, case, rule, recipe.seed)
    return replace(stored, recipe=recipe, on_series=window is not None)


def _store_minimal_case(case: Case, rule: Rule) -> StoredCase:
    """Store a case that has no recipe, with its arrays and both gradients."""
    assert case.targets is not None
    stored, comparison = _evaluate_case("uphill", "shrunk: points uphill", case, rule, seed=0)
    params, full, truncated = (
        {name: block.tolist() for name, block in blocks.items()}
        for blocks in (case.params, comparison.full, comparison.truncated)
    )
    inputs, targets = case.inputs[:, 0].tolist(), case.targets[:, 0].tolist()
    arguments = CaseArguments(case.model.name, params, inputs, targets)
    return replace(stored, numbers=arguments, full=full, truncated=truncated)
