"""The parameters of an analysis, and the recipes and seeds that follow from them.

A regime is a recipe that is studied in depth; the page calls it a setting. A draw is one seed,
which turns any recipe into a case.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tbp_verify.core.arrays import Array
from tbp_verify.core.mapper import Mapper
from tbp_verify.core.rules import Artbp, Rule, Shifted
from tbp_verify.gradients import AnyCase
from tbp_verify.models.recipes import Recipe
from tbp_verify.reporting.analysis.report_model import ReportModel
from tbp_verify.reporting.analysis.window_sampler import WindowSampler
from tbp_verify.reporting.results import BASE_REGIME

# The headline reports the regimes, so each gets this many times the draws of a sweep point.
_REGIME_DRAW_FACTOR = 5


def get_time_scale(rule: Rule) -> int:
    """Return the length that a sequence must exceed for `rule` to show its error."""
    return rule.length if isinstance(rule, Shifted | Artbp) else rule.max_exact_length


@dataclass(frozen=True)
class Plan:
    """The model, rules and sample size of a report. `preflight.create_plan` validates them."""

    model: ReportModel
    rules: Sequence[Rule]
    examples: int
    seed: int
    settings: Mapping[str, Any]  # recipe fields that the user set
    ignored_fields: Sequence[str] = ()  # recipe fields that do not affect the model's gradient

    @property
    def sweep_draw_count(self) -> int:
        """The number of draws per sweep point."""
        return min(max(self.examples // 25, 3), 400)

    @property
    def base_recipe(self) -> Recipe:
        return Recipe(self.model.name, **{"steps": self.get_sequence_length(40), **self.settings})

    @property
    def constant_fields(self) -> dict[str, Any]:
        """The fields that have the same value in every recipe."""
        names = ["model", *self.settings, *(name for name in self.ignored_fields if name != "seed")]
        return {name: getattr(self.base_recipe, name) for name in names}

    @property
    def regimes(self) -> dict[str, Recipe]:
        """The base recipe and, if a suitable field is variable, one with longer dependencies."""
        base = self.base_recipe
        if self.is_variable("forget_bias"):
            return {BASE_REGIME: base, "long memory": replace(base, forget_bias=3.0)}
        if self.is_variable("gain"):
            return {BASE_REGIME: base, "strong recurrence": replace(base, gain=2.0)}
        return {BASE_REGIME: base}

    def is_variable(self, field: str) -> bool:
        return field not in self.settings and field not in self.ignored_fields

    def get_seeds(self, count: int) -> range:
        return range(10_000 * self.seed, 10_000 * self.seed + count)

    def get_sequence_length(self, minimum: int) -> int:
        """Return a length of at least `minimum` at which every rule truncates."""
        return max(minimum, 2 * max(map(get_time_scale, self.rules)))

    def create_draws(
        self, count: int, sampler: WindowSampler | None = None, lengths: Iterable[int] = ()
    ) -> list[Draw]:
        """Create draws for recipes of the base length or of one of `lengths`."""
        lengths = {self.base_recipe.steps, *lengths}
        if sampler is None:
            return [Draw(self.model, seed) for seed in self.get_seeds(count)]
        return [
            Draw(self.model, seed, {steps: sampler.sample_window(steps, seed) for steps in lengths})
            for seed in self.get_seeds(count)
        ]

    def map_regimes[Result](
        self,
        function: Callable[[AnyCase, int], Result],
        mapper: Mapper,
        sampler: WindowSampler | None,
        label: str,
    ) -> dict[str, list[Result]]:
        """Call `function(case, seed)` for each draw of each regime, and group by regime."""
        draws = self.create_draws(_REGIME_DRAW_FACTOR * self.sweep_draw_count, sampler)
        task = partial(Draw.map_cases, function=function, recipes=list(self.regimes.values()))
        by_draw = mapper(task, draws, label)
        return {name: [row[index] for row in by_draw] for index, name in enumerate(self.regimes)}


@dataclass(frozen=True)
class Draw:
    """One seed of the model, on random sequences or on windows of a series."""

    model: ReportModel
    seed: int
    # By length. Holding only these avoids sending the whole series to each worker.
    windows: Mapping[int, Array] | None = None

    def open_case(self, recipe: Recipe) -> AbstractContextManager[AnyCase]:
        window = None if self.windows is None else self.windows[recipe.steps]
        return self.model.open_case(replace(recipe, seed=self.seed), window)

    def map_cases[Result](
        self, function: Callable[[AnyCase, int], Result], recipes: Iterable[Recipe]
    ) -> list[Result]:
        """Call `function(case, seed)` on this draw's case for each recipe."""
        results = []
        for recipe in recipes:
            with self.open_case(recipe) as case:
                results.append(function(case, self.seed))
        return results
