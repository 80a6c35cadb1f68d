"""The time and memory of one gradient under each rule. Both vary, so they are not in `Results`."""

from dataclasses import replace
from functools import partial
from typing import Any

from tbp_verify.core.resource_usage import measure_peak_bytes, measure_seconds
from tbp_verify.core.rules import TBP, Custom
from tbp_verify.gradients import compute_gradients, linearize_case
from tbp_verify.gradients.traces import supports_traces, trace_gradient
from tbp_verify.models.case import Case
from tbp_verify.reporting.analysis.causes import select_baseline_rules
from tbp_verify.reporting.analysis.plan import Plan
from tbp_verify.reporting.results.run_info import TRACES, Cost, Costs

_BENCHMARK_SIZE: dict[str, Any] = {"steps": 256, "hidden": 32, "batch": 8}


def measure_costs(plan: Plan) -> Costs | None:
    """Benchmark the built-in rules; None for a case factory, whose memory cannot be traced."""
    if not plan.model.architecture:
        return None
    with plan.model.open_case(replace(plan.base_recipe, **_BENCHMARK_SIZE)) as case:
        assert isinstance(case, Case)
        calls: dict[str, partial[Any]] = {
            rule.name: partial(compute_gradients, case, [rule])
            for rule in select_baseline_rules(plan, linearize_case(case))
            if not isinstance(rule, Custom)
        }
        if supports_traces(case, TBP):
            calls[TRACES] = partial(trace_gradient, case)
        costs = {
            name: Cost(measure_seconds(call), measure_peak_bytes(call))
            for name, call in calls.items()
        }
    return Costs(_BENCHMARK_SIZE, costs)
