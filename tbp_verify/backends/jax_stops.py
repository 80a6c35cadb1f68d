"""Runs a JAX step as if some of its `stop_gradient` calls were absent, by rewriting its jaxpr."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from array_api_compat import is_jax_array
from jax.extend.core import Jaxpr, jaxpr_as_fun, primitives

from tbp_verify.backends.source_locations import Location, Site
from tbp_verify.core.trees import Tree

_JAX_DIRECTORY = Path(jax.__file__).parent
_INTERNAL_DIRECTORIES = f"{_JAX_DIRECTORY}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}"
# Functions such as `softmax` stop gradients that cancel anyway.
_LIBRARY_DIRECTORIES = tuple(
    f"{_JAX_DIRECTORY / '_src' / name}{os.sep}" for name in ("nn", "ops", "scipy")
)


def open_jax_stops(step: Callable[..., Any], is_open: Callable[[Site], bool]) -> Callable[..., Any]:
    """Implement `Backend.open_stops` for JAX."""

    def run_opened_step(params: Any, state: Any, *data: Any) -> Any:
        result_trees = []

        def trace_step() -> list[Any]:
            result_trees.append(tree := Tree(step(params, state, *data), ""))
            return [leaf for leaf in tree.leaves.values() if is_jax_array(leaf)]

        # The arguments are constants of the jaxpr, so the step may still branch on a Python value.
        arrays = iter(jaxpr_as_fun(_rewrite_jaxprs(jax.make_jaxpr(trace_step)(), is_open))())
        return result_trees[0].map_leaves(lambda leaf: next(arrays) if is_jax_array(leaf) else leaf)

    return run_opened_step


def _rewrite_jaxprs(value: Any, is_open: Callable[[Site], bool]) -> Any:
    """Rewrite a jaxpr, or the jaxprs in a parameter of `scan`, `cond`, `jit` and the like."""
    if type(value) in (tuple, list):
        return type(value)(_rewrite_jaxprs(item, is_open) for item in value)
    if not isinstance(value, Jaxpr):
        return value
    equations = []
    for equation in value.eqns:
        if equation.primitive is not primitives.stop_gradient_p:
            params = {
                name: _rewrite_jaxprs(each, is_open) for name, each in equation.params.items()
            }
            equation = equation.replace(params=params)
        elif (site := _find_site(equation)) and is_open(site):
            equation = equation.replace(primitive=primitives.copy_p)
        equations.append(equation)
    return value.replace(eqns=equations)


def _find_site(equation: Any) -> Site | None:
    """Return None for a stop-gradient of JAX's own. A traceback ends at its jaxpr's boundary."""
    traceback = equation.source_info.traceback
    frames = [
        (code.co_filename, traceback.code_addr2line(code, offset), offset)
        for code, offset in (zip(*traceback.raw_frames(), strict=True) if traceback else ())
    ]
    callers = tuple(
        dict.fromkeys(each for each in frames if not each[0].startswith(_INTERNAL_DIRECTORIES))
    )
    if not callers or any(path.startswith(_LIBRARY_DIRECTORIES) for path, *_ in frames):
        return None
    return Site((Location(*callers[0][:2], "stop_gradient"),), callers=callers)
