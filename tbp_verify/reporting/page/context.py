"""The input of every section builder, and the formatting that the sections share."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath

from tbp_verify.comparison.summaries import Summary
from tbp_verify.core.formatting import format_count, format_list, format_percent
from tbp_verify.models.recipes import Recipe
from tbp_verify.reporting.results import BASE_REGIME, ROUNDING_TOLERANCE, Results, RuleResults
from tbp_verify.reporting.results.causes import Causes
from tbp_verify.reporting.results.description import ModelDescription
from tbp_verify.reporting.results.run_info import RunInfo
from tbp_verify.reporting.results.sweeps import SweepResults

FIELD_LABELS = {
    "steps": "sequence length",
    "hidden": "number of units",
    "inputs": "number of inputs",
    "outputs": "number of outputs",
    "batch": "batch size",
    "gain": "recurrent gain",
    "forget_bias": "forget bias",
    "bias_scale": "scale of the biases",
    "input_scale": "scale of the inputs",
    "sequence": "kind of sequence",
    "loss": "loss",
    "mask": "mask on the loss",
    "initial_state": "random initial state",
    "seed": "seed",
}


@dataclass(frozen=True)
class PageContext:
    """The results, with accessors that select the first rule and the page's primary input.

    The primary input is the user's series if there is one, and otherwise random sequences.
    """

    results: Results
    run: RunInfo

    @property
    def rules(self) -> list[RuleResults]:
        return list(self.results.by_rule.values())

    @property
    def description(self) -> ModelDescription:
        return self.results.description

    @property
    def has_user_series(self) -> bool:
        return self.results.series_causes is not None

    @property
    def is_factory_model(self) -> bool:
        return self.description.kind == "function"

    @property
    def series_name(self) -> str:
        data = self.run.options.data
        return PurePath(data).name if data else "the sunspot series"

    def get_sweep_results(self, rule: RuleResults) -> SweepResults:
        return rule.series if rule.series and self.has_user_series else rule.random

    @property
    def sweep_results(self) -> SweepResults:
        return self.get_sweep_results(self.results)

    @property
    def causes(self) -> Causes:
        return self.results.series_causes or self.results.causes

    @property
    def base_recipe(self) -> Recipe:
        return self.results.recipes[BASE_REGIME]

    @property
    def summaries(self) -> dict[str, Summary]:
        """The first rule's summary in each regime."""
        return self.sweep_results.regime_summaries

    def exceeds_rounding(self, summary: Summary) -> bool:
        """Return whether the median error is above the model's rounding floor."""
        floor = max(ROUNDING_TOLERANCE, self.description.rounding_floor)
        return (summary.error.median or 0) > floor

    def format_by_regime(self, texts: Mapping[str, str]) -> str:
        """Join one text per regime into a phrase, naming the regimes if there are several."""
        if len(self.summaries) == 1:
            return format_list(texts.values())
        return format_list(f"{text} {format_regime(name)}" for name, text in texts.items())

    def describe_link(self, name: str) -> str:
        """Return a clause that locates the link in the model."""
        state = self.description.states[name]
        if blocks := self.description.mixing.get(name):
            weights = format_list(blocks, 3)
            return f"where the previous step's {state} goes on to the weights {weights}"
        if self.is_factory_model:
            return f"where the state {state} is passed to the next step"
        if name in (self.description.edges or ()):
            return f"where {format_gate(name.partition('.')[0])} reads the previous step's {state}"
        return f"where each unit carries its {state} to the next step"


def format_median_error(summary: Summary) -> str:
    """Format the median error as a percentage."""
    return format_percent(summary.error.median)


def format_gate(name: str) -> str:
    """Format a gate's name as a noun phrase."""
    return f"the {name} gate"


def format_regime(name: str) -> str:
    """Format a regime's name as a prepositional phrase."""
    return "at ordinary weights" if name == BASE_REGIME else f"with {name}"


def format_steps(count: int | None) -> str:
    """Format a number of steps with its unit."""
    return format_count(count or 0, "step")


def format_field_value(value: object) -> str:
    """Format the value of a recipe field."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:g}" if isinstance(value, float) else str(value)
