"""Generate the line of Python that rebuilds a case through the public API."""

import dataclasses
import re
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from tbp_verify.core.arrays import Array
from tbp_verify.core.limits import MAX_LAYERS
from tbp_verify.core.trees import Tree
from tbp_verify.gradients import AnyCase
from tbp_verify.models.architecture import Model
from tbp_verify.models.builtin import CELLS, MODELS, stack
from tbp_verify.models.case import Case
from tbp_verify.models.recipes import Recipe

_MAX_PRINTED_VALUES = 5_000  # about 100 kB of text


def format_reproduction(case: AnyCase) -> str:
    """Return the code that rebuilds `case` after an explanation, or the reason there is none."""
    if not isinstance(case, Case):
        return (
            "This case came from unroll, so only your own code can build it again. Under "
            "Hypothesis, use the arguments of the falsifying example."
        )
    model = _format_builtin_model(case.model)
    format_arguments = partial(_format_arguments, model or "model")
    if case.recipe is not None:
        expression = f"tv.Recipe({format_arguments(_get_nondefault_fields(case.recipe))}).case()"
    elif (value_count := _count_values(case)) <= _MAX_PRINTED_VALUES:
        expression = f"tv.Case({format_arguments(_get_nondefault_arguments(case))})"
    else:
        return (
            f"This case holds {value_count:,} numbers, too many to print. A case of any size "
            "that comes straight from a Recipe gets a line to paste."
        )
    model_note = "" if model else f", where `model` is your Model {case.model.name!r}"
    heading = f"To build the case again after `import tbp_verify as tv`{model_note}:"
    return f"{heading}\ncase = {expression}"


def _format_builtin_model(model: Model) -> str | None:
    """Return the expression for a built-in model or stack. A user's model can share its name."""
    if MODELS.get(model.name) == model:
        return repr(model.name)
    name_match = re.fullmatch(rf"({'|'.join(CELLS)})(?:-x([1-9][0-9]*))?", model.name)
    if name_match and (layer_count := int(name_match[2] or 1)) <= MAX_LAYERS:
        for bias, readout in product((True, False), repeat=2):
            if stack(name_match[1], layer_count, bias=bias, readout=readout) == model:
                options = ", bias=False" * (not bias) + ", readout=False" * (not readout)
                return f"tv.stack({name_match[1]!r}, {layer_count}{options})"
    return None


def _format_arguments(model: str, options: dict[str, Any]) -> str:
    return ", ".join(
        [model, *(f"{name}={_to_builtin(value)!r}" for name, value in options.items())]
    )


def _get_nondefault_fields(recipe: Recipe) -> dict[str, Any]:
    return {
        field.name: value
        for field in dataclasses.fields(recipe)
        if field.name != "model" and (value := getattr(recipe, field.name)) != field.default
    }


def _get_nondefault_arguments(case: Case) -> dict[str, Any]:
    """Return the arguments of `Case` that differ from their defaults."""
    arguments = {
        "params": case.params,
        "inputs": case.inputs,
        "targets": case.targets,
        "loss": None if case.loss == "squared" else case.loss,
        "mask": None if (case.mask == 1).all() else case.mask,
        "state": {name: state for name, state in case.state.items() if state.any()} or None,
        "signals": case.signals or None,
    }
    return {name: value for name, value in arguments.items() if value is not None}


def _count_values(case: Case) -> int:
    return sum(np.size(leaf) for leaf in Tree(_get_nondefault_arguments(case), "").leaves.values())


def _to_builtin(value: Any) -> Any:
    """Convert arrays to lists and Python numbers, whose `repr` round-trips exactly."""
    if isinstance(value, dict):
        return {name: _to_builtin(item) for name, item in value.items()}
    if isinstance(value, np.ndarray) and _has_small_integers(value):
        return value.astype(int).tolist()
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _has_small_integers(array: Array) -> bool:
    return bool(np.all((array == np.round(array)) & (np.abs(array) < 1e6)))
