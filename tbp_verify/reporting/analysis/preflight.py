"""Validation of the options, the model and the rules before the analysis starts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tbp_verify.comparison.divergence import Comparison, compare
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import format_list
from tbp_verify.core.mapper import Mapper
from tbp_verify.core.rules import FULL, Custom, Order, Rule, Tbptt
from tbp_verify.gradients import linearize_case
from tbp_verify.models.losses import LOSSES
from tbp_verify.models.recipes import MASKS, SEQUENCE_GENERATORS
from tbp_verify.reporting.analysis.evaluation import are_gradients_close
from tbp_verify.reporting.analysis.plan import Plan, get_time_scale
from tbp_verify.reporting.analysis.report_model import ReportModel
from tbp_verify.reporting.analysis.window_sampler import MAX_SEQUENCE_LENGTH

MAX_EXAMPLES = 100_000
MAX_REACH, MAX_WINDOW, MAX_ORDER = 128, 64, 16

# A model ignores a recipe field if none of these values changes its gradient.
_PROBE_VALUES: dict[str, Sequence[Any]] = {
    "steps": (24, 2, 64),
    "hidden": (4, 1, 16),
    "inputs": (2, 1, 8),
    "outputs": (4, 3),
    "batch": (2, 3),
    "gain": (2.0, 0.1),
    "forget_bias": (3.0, -3.0),
    "bias_scale": (1.0, 0.0),
    "input_scale": (3.0, 0.1),
    "sequence": tuple(SEQUENCE_GENERATORS),
    "loss": tuple(LOSSES),
    "mask": MASKS,
    "initial_state": (True,),
    "seed": (1, 2),
}
_SETTABLE_FIELDS = [name for name in _PROBE_VALUES if name != "seed"]


def create_plan(
    model: ReportModel, rules: Sequence[Rule], examples: int, seed: int, settings: Mapping[str, Any]
) -> Plan:
    """Create a plan, after running the model and the rules on a few cases to fail early."""
    _validate_limits(rules, examples)
    if unknown := [repr(name) for name in settings if name not in _SETTABLE_FIELDS]:
        raise InputError(
            f"cannot set {format_list(unknown)}; the fields are {', '.join(_SETTABLE_FIELDS)}"
        )
    if (initial_state := settings.get("initial_state", False)) not in (True, False):
        raise InputError(f"initial_state must be true or false, not {initial_state!r}")
    if settings.get("outputs") == 1:  # a softmax needs two classes
        settings = {"loss": "squared", **settings}
    if model.architecture and not model.architecture.readout:
        raise InputError(f"model {model.name!r} has no readout, which the loss needs; add one")
    plan = Plan(model, rules, examples, seed, settings)
    with model.open_case(plan.base_recipe) as case:
        linearization = linearize_case(case)
    for rule in rules:
        linearization.validate_rule(rule)
    _validate_determinism(plan, FULL, f"model {model.name!r}", "seed it with recipe.seed")
    for rule in rules:
        _validate_determinism(plan, rule, f"rule {rule.name!r}", "draw from its rng argument")
    return replace(plan, ignored_fields=_find_ignored_fields(plan))


def validate_worker_determinism(plan: Plan, mapper: Mapper) -> None:
    """Reject user code that samples unseeded at import time, which each worker does again."""
    if plan.model.kind == "built in" and not any(isinstance(rule, Custom) for rule in plan.rules):
        return
    on_workers = mapper(partial(_probe_gradient, plan), plan.rules, "trying your code")
    for rule, on_worker in zip(plan.rules, on_workers, strict=True):
        if not are_gradients_close(_probe_gradient(plan, rule), on_worker):
            raise InputError(
                f"model {plan.model.name!r} with rule {rule.name!r} gives a different gradient in "
                "a worker process; seed the random values that your file draws at import time, "
                "or draw them inside your function"
            )


def _validate_limits(rules: Sequence[Rule], examples: int) -> None:
    if rule := next(filter(_exceeds_limits, rules), None):
        raise InputError(
            f"rule {rule} exceeds the report's limits (window:{MAX_WINDOW}, order:{MAX_ORDER}, or "
            f"{MAX_REACH} steps for other rules) for sequences of up to {MAX_SEQUENCE_LENGTH} "
            "steps; use a shorter rule, tv.compare or tbp-verify measure"
        )
    if examples > MAX_EXAMPLES:
        raise InputError(
            f"examples={examples:,} exceeds the limit of {MAX_EXAMPLES:,}; "
            "reduce --examples and run several seeds"
        )


def _exceeds_limits(rule: Rule) -> bool:
    match rule:
        case Tbptt():
            return rule.reach > min(MAX_REACH, MAX_WINDOW * rule.stride)
        case Order():
            return rule.max_crossings > MAX_ORDER
    return get_time_scale(rule) > MAX_REACH


def _probe_gradient(plan: Plan, rule: Rule, **overrides: Any) -> Comparison:
    """Compare `rule` with the full gradient on the base recipe, with `overrides` applied."""
    with plan.model.open_case(replace(plan.base_recipe, **overrides)) as case:
        return compare(case, rule)


def _validate_determinism(plan: Plan, rule: Rule, label: str, remedy: str) -> None:
    if not are_gradients_close(_probe_gradient(plan, rule), _probe_gradient(plan, rule)):
        raise InputError(
            f"{label} returned different gradients for the same recipe, so cases cannot be "
            f"replayed; {remedy}, and keep no state between calls"
        )


def _find_ignored_fields(plan: Plan) -> list[str]:
    baseline = _probe_gradient(plan, FULL)

    def is_ignored(field: str) -> bool:
        probes = (_probe_gradient(plan, FULL, **{field: value}) for value in _PROBE_VALUES[field])
        return all(are_gradients_close(baseline, probe) for probe in probes)

    return [field for field in _PROBE_VALUES if field not in plan.settings and is_ignored(field)]
