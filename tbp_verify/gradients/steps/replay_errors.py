"""The exceptions for a case whose step, weights or graph have changed since `unroll`."""

from collections.abc import Iterable

from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable, format_list


def make_replay_error(result: str) -> InputError:
    """Return the exception for a replay in which `result` is not the recorded one."""
    return InputError(
        f"step must run again, and {result} differs from what unroll recorded: a value that step "
        "reads has changed since, such as an outer variable, an attribute or a random generator of "
        "your own. Call unroll again, analyse the case before that change, or pass the value in "
        "data or state"
    )


def make_stale_graph_error(weight_names: Iterable[str]) -> InputError:
    """Return the exception for a graph from before `unroll` whose weights were updated."""
    return InputError(
        "the state, the data or a tensor that step reads was computed before unroll from "
        f"{escape_unprintable(format_list(weight_names, 4))}, and an update has since invalidated "
        "its graph; analyse the case before the update, compute the tensor inside a function that "
        "you pass as state, or recompute it and call unroll again"
    )


def make_mixed_weights_error(weight_names: Iterable[str]) -> InputError:
    """Return the exception for a case with new params that still depends on the old ones."""
    return InputError(
        "replace(params=...) would mix the new weights with the old "
        f"{escape_unprintable(format_list(weight_names, 4))}: step reads them from the old model, "
        "or step, state or data holds a tensor that was computed from them. Recompute the "
        "tensor, let step use its params, and call unroll again"
    )
