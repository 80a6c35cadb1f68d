"""Runs a PyTorch step as if some of its stop-gradients were absent."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tbp_verify.backends.source_locations import Site
from tbp_verify.backends.tracking.gates import fork_gradient
from tbp_verify.backends.tracking.interception import find_stored_apply_methods, track_cuts
from tbp_verify.backends.tracking.locations import find_site
from tbp_verify.backends.tracking.saved_tensors import SavedTensorStore
from tbp_verify.backends.tracking.tracker import Call, CutTracker
from tbp_verify.core.errors import InputError
from tbp_verify.core.limits import get_available_memory
from tbp_verify.core.trees import Tree


def open_torch_stops(step: Call, is_open: Callable[[Site], bool]) -> Call:
    """Implement `Backend.open_stops` for PyTorch."""
    stored_methods = list(find_stored_apply_methods())
    store = SavedTensorStore(get_available_memory)

    def run_opened_step(*arguments: Any) -> Any:
        outer_callers = set(find_site("").callers)

        def apply_cut(site: Site, source: Tensor) -> Tensor:
            callers = tuple(caller for caller in site.callers if caller not in outer_callers)
            if source.requires_grad and is_open(site._replace(callers=callers)):
                return fork_gradient(source, source)
            return source.detach()

        def get_differentiable(leaf: Any) -> Any:
            return tracker.shadows.get_differentiable(leaf) if isinstance(leaf, Tensor) else leaf

        tracker = CutTracker(apply_cut, store)
        with track_cuts(tracker, stored_methods):
            result = step(*arguments)
        if tracker.unsupported:
            raise InputError(
                f"cannot follow the stop-gradients of step through {tracker.unsupported}"
            )
        return Tree(result, "").map_leaves(get_differentiable)

    return run_opened_step
