"""Strategies, fixed cases and assertions that the property tests share."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st

import tbp_verify as tv
from tbp_verify import strategies
from tbp_verify.agreement import agreement
from tbp_verify.core import resource_usage as resource_usage
from tbp_verify.core.arrays import flatten_blocks
from tbp_verify.gradients import compute_gradients

for_each_model = pytest.mark.parametrize("model", tv.MODELS)

# For a property that is also parametrized.
few_examples = settings(max_examples=settings().max_examples // 6)

SMALL_FIELDS = {"steps": st.integers(1, 10), "hidden": st.integers(1, 4)}
# Neither saturated nor chaotic, and long enough for a rule to matter.
TYPICAL_FIELDS = {
    "steps": st.integers(6, 10),
    "hidden": st.integers(4, 6),
    "inputs": st.integers(3, 4),
    "gain": st.floats(0.5, 1.5),
    "forget_bias": st.floats(-1, 2),
    "bias_scale": 0.1,
    "input_scale": 1.0,
    "sequence": "random",
    "mask": "every",
}
# One rule of each kind. `get_rule_name` turns "state" and "edge" into `cut` rules for a model.
RULES = ("full", "tbp", "snap1", "order:2", "window:3", "chunk:3", "tbptt:2,5", "state", "edge")
RULES += ("shifted:3", "layerwise", "detach:0.5", "artbp:3")
for_each_rule = pytest.mark.parametrize("rule_kind", RULES)


def get_rule_name(model, rule_kind):
    model = tv.MODELS[model]
    cuts = {"state": [*model.links.states.values()][-1], "edge": next(iter(model.edges))}
    return f"cut:{cuts[rule_kind]}" if rule_kind in cuts else rule_kind


def small_cases(**fields):
    return strategies.cases(**SMALL_FIELDS | fields)


def typical_cases(**fields):
    return strategies.cases(**TYPICAL_FIELDS | fields)


def pair_with_rules(cases, longest=5):
    """Return a strategy of (case, rule) pairs in which the rule applies to the case's model."""
    return cases.flatmap(
        lambda case: st.tuples(st.just(case), strategies.rules(case.model, longest=longest))
    )


def make_case(model, **fields):
    defaults = {"steps": 8, "hidden": 4, "batch": 2, "initial_state": True}
    return tv.Recipe(model, **defaults | fields).case()


def compute_gradient(case, rule):
    """Call the engine without the overflow warning; `agreement` handles overflows."""
    return compute_gradients(case, [rule])[0]


def assert_agree(case, rule, actual, expected):
    """Assert equality within 1e-10, or within the measured rounding sensitivity of the case."""
    result = agreement(case, rule, actual, expected)
    assert result.status != "disagree", result


def sum_gradients(gradients):
    gradients = list(gradients)
    return {name: sum(gradient[name] for gradient in gradients) for name in gradients[0]}


def flatten_cell_blocks(case, blocks):
    return flatten_blocks(blocks, case.model.cell_blocks)


def transform_edges(case, transform):
    edges = {name: transform(case.params[name]) for name in case.model.edges}
    return case.replace(params=case.params | edges)


def slice_case(case, state, start, first, stop):
    """Return steps `start` to `stop - 1`, from `state`, without the losses before step `first`."""
    steps = slice(start, stop)
    mask = case.mask * (np.arange(case.steps) >= first)[:, None]
    return case.replace(
        inputs=case.inputs[steps], targets=case.targets[steps], mask=mask[steps], state=state
    )


def measure_warm_peak_bytes(function):
    function()  # exclude the caches that the first call fills
    return resource_usage.measure_peak_bytes(function)
