"""The effect of each erratum in the second note's formulas and models."""

from dataclasses import replace

from tbp_verify.audit.instrumentation import compute_outputs, compute_state_cotangents
from tbp_verify.comparison.divergence import Divergence, compare, compute_divergence
from tbp_verify.core.arrays import Blocks, flatten_blocks
from tbp_verify.gradients import gradient
from tbp_verify.models.builtin import MODELS
from tbp_verify.models.case import Case
from tbp_verify.models.recipes import Recipe

_INTENDED_MODEL = MODELS["four-gate-lstm"]
_MEMORY_STAGE, _USE_STAGE = _INTENDED_MODEL.stages
# In one stage with the other gates, the use gate reads c from the previous step.
_MERGED_STAGE = replace(
    _MEMORY_STAGE,
    gates=[*_MEMORY_STAGE.gates, *_USE_STAGE.gates],
    states=("c", "h"),
    update=lambda i, f, g, o, use, c: (
        *_MEMORY_STAGE.update(i, f, g, c),
        *_USE_STAGE.update(o, use),
    ),
)
PRINTED_MODELS = {
    "stale-use": replace(_INTENDED_MODEL, stages=[_MERGED_STAGE]),
    "forget-short-term": replace(
        _INTENDED_MODEL, stages=[replace(_MEMORY_STAGE, carries=("h",)), _USE_STAGE]
    ),
}
FOUR_GATE_RECIPE = Recipe(_INTENDED_MODEL, forget_bias=3)


def sum_total_derivatives(case: Case) -> Blocks:
    """Return Σ (∂E/∂s(t)) (ds(t)/dW), with ds(t)/dW taken through all earlier steps too."""
    cotangents = compute_state_cotangents(case, "full", "s")
    return gradient(case.replace(targets=None, signals={"s": cotangents}))


def measure_errata(seed: int) -> dict[str, Divergence]:
    """Compare each printed quantity with the intended one, on one random case per model."""
    stacked_case = Recipe("stacked-rnn", mask="last", seed=seed).case()
    printed = flatten_blocks(sum_total_derivatives(stacked_case), ("s.x", "s.s"))
    intended = flatten_blocks(gradient(stacked_case), ("s.x", "s.s"))
    effects = {
        "total-derivative": compute_divergence(printed, intended),
        "two-steps": compare(stacked_case, "window:2").blocks["s.x"],
    }
    four_gate_case = replace(FOUR_GATE_RECIPE, seed=seed).case()
    for name, model in PRINTED_MODELS.items():
        printed_outputs = compute_outputs(four_gate_case.replace(model=model))
        effects[name] = compute_divergence(printed_outputs, compute_outputs(four_gate_case))
    return effects


def count_gradient_entries(seed: int) -> dict[str, int]:
    """Return the size of the stacked network's gradient for one step and for many, by length."""
    cases = (Recipe("stacked-rnn", steps=steps, seed=seed).case() for steps in (1, Recipe.steps))
    return {str(case.steps): flatten_blocks(gradient(case), case.params).size for case in cases}


def find_zero_gradient_blocks(seed: int) -> list[str]:
    """Return the blocks whose `tbp` gradient is zero when the use gate reads c(t-1)."""
    case = replace(FOUR_GATE_RECIPE, model=PRINTED_MODELS["stale-use"], seed=seed).case()
    return [name for name, block in gradient(case, "tbp").items() if not block.any()]
