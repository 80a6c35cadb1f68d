"""Hypothesis searches for the cases in which a rule deviates most from the full gradient."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from tbp_verify import strategies
from tbp_verify.comparison.divergence import compare
from tbp_verify.core.arrays import compute_norm, flatten_blocks, validate_integer
from tbp_verify.core.rules import Rule, parse_rule
from tbp_verify.gradients.custom import NotFiniteError
from tbp_verify.models.architecture import Model
from tbp_verify.models.case import Case
from tbp_verify.models.recipes import Recipe

UPHILL_COSINE = -0.05  # stays negative when the case is rounded for printing
_MAX_DISTINGUISHABLE_COSINE = 1 - 1e-6  # a larger cosine may differ from 1 only by float32 rounding
_MIN_PRINTABLE_NORM = 1e-2  # a smaller gradient cannot be printed and checked by hand


def _find_example[Example](
    strategy: st.SearchStrategy[Example],
    predicate: Callable[[Example], bool],
    examples: int,
    seed: int,
    *phases: Phase,
) -> Example | None:
    settings = hypothesis.settings(
        # Override every setting of a loaded profile, so that the result depends only on the seed.
        backend="hypothesis",
        max_examples=validate_integer(examples, "examples"),
        phases=[Phase.generate, *phases],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )

    def run_search() -> Example | None:
        with suppress(NoSuchExample):
            return hypothesis.find(strategy, predicate, settings=settings, random=Random(seed))
        return None

    if not hypothesis.currently_in_test_context():
        return run_search()
    # Hypothesis rejects a search inside a running test, but that state is thread-local.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(run_search).result()


def draw_examples[Example](
    strategy: st.SearchStrategy[Example], examples: int, seed: int = 0
) -> list[Example]:
    """Return `examples` distinct hashable examples, or all of them if the strategy has fewer."""
    distinct: dict[Example, None] = {}

    def record_example(example: Example) -> bool:
        distinct[example] = None
        return len(distinct) >= examples

    _find_example(strategy, record_example, 2 * examples + 10, seed)
    return list(distinct)[:examples]


def _get_min_lossy_length(rule: Rule) -> int:
    """Return the minimum sequence length at which `rule` can drop a path."""
    return rule.max_exact_length + 1


class WorstCaseSearch:
    """A search among small recipes for the minimum cosine, which the constructor runs."""

    def __init__(
        self,
        rule: Rule,
        fixed_fields: Mapping[str, Any],
        compute_cosine: Callable[[Recipe], float | None],
        examples: int,
        seed: int,
    ) -> None:
        min_steps = _get_min_lossy_length(rule)
        steps = strategies.make_integers(min_steps, min_steps + 30)
        sizes = {"steps": steps, "hidden": st.integers(1, 8)}
        self._recipes = strategies.recipes(**sizes | dict(fixed_fields))
        self._compute_cosine, self._examples, self._seed = compute_cosine, examples, seed
        self._cosines: dict[Recipe, float | None] = {}
        self._find_recipe_below(-math.inf)
        defined = {recipe: value for recipe, value in self._cosines.items() if value is not None}
        self.worst_recipe = min(defined, key=defined.__getitem__, default=None)
        self._min_cosine = min(defined.values(), default=1.0)

    def find_shrunk_recipe(self) -> Recipe | None:
        """Return a minimal recipe that is uphill like the worst, or else half as far from 1."""
        if self._min_cosine > _MAX_DISTINGUISHABLE_COSINE:
            return None
        threshold = (
            UPHILL_COSINE if self._min_cosine <= UPHILL_COSINE else (1 + self._min_cosine) / 2
        )
        return self._find_recipe_below(threshold, Phase.shrink)

    def _find_recipe_below(self, threshold: float, *phases: Phase) -> Recipe | None:
        def is_below_threshold(recipe: Recipe) -> bool:
            if recipe not in self._cosines:
                self._cosines[recipe] = self._compute_cosine(recipe)
            if (cosine := self._cosines[recipe]) is not None:
                hypothesis.target(-cosine)
            return cosine is not None and cosine <= threshold

        return _find_example(
            self._recipes, is_below_threshold, self._examples, self._seed, Phase.target, *phases
        )


def worst_case(
    model: str | Model = "tbp-lstm", rule: str | Rule = "tbp", *, examples: int = 300, seed: int = 0
) -> Recipe | None:
    """Search small random cases for the minimum cosine between a rule and the full gradient.

    Args:
        model: A `Model` with a readout, or the name of a built-in model.
        rule: A rule string such as "tbp" or "chunk:8".
        examples: The maximum number of cases to try.
        seed: The seed of the search.

    Returns:
        The recipe with the minimum cosine, or None if no cosine was defined.

    Raises:
        InputError: If `model`, `rule` or `examples` is invalid.
    """
    rule = parse_rule(rule)

    def compute_cosine(recipe: Recipe) -> float | None:
        return compare(recipe.case(), rule, seed=recipe.seed).cosine

    return WorstCaseSearch(rule, {"model": model}, compute_cosine, examples, seed).worst_recipe


def smallest_uphill(
    model: str | Model = "tbp-lstm", rule: str | Rule = "tbp", *, examples: int = 500, seed: int = 0
) -> Case | None:
    """Search for a minimal case in which a rule has a negative cosine with the full gradient.

    Args:
        model: A `Model` with a readout, or the name of a built-in model.
        rule: A rule string such as "tbp" or "chunk:8".
        examples: The maximum number of cases to try at each of three sizes.
        seed: The seed of the search.

    Returns:
        A shrunk case whose weights and data are small integers, or None if none was found.

    Raises:
        InputError: If `model`, `rule` or `examples` is invalid.
    """
    rule = parse_rule(rule)

    def is_uphill(case: Case) -> bool:
        try:
            comparison = compare(case, rule)
        except NotFiniteError:
            return False
        gradients = comparison.full, comparison.truncated
        min_norm = min(compute_norm(flatten_blocks(g, comparison.counted)) for g in gradients)
        if comparison.cosine is None or min_norm < _MIN_PRINTABLE_NORM:
            return False
        hypothesis.target(-comparison.cosine)
        return comparison.cosine < UPHILL_COSINE

    # Shrinking cannot remove a unit, so the smaller sizes are searched first.
    for extra_steps, hidden in ((0, 1), (3, 1), (3, 2)):
        steps = _get_min_lossy_length(rule) + extra_steps
        cases = strategies.tiny_cases(model, max_steps=steps, max_hidden=hidden)
        if case := _find_example(cases, is_uphill, examples, seed, Phase.target, Phase.shrink):
            return case
    return None
