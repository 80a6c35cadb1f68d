"""Splits a copy of the user's data into the segments that their step takes."""

import math
from typing import Any

from tbp_verify.backends.arrays import copy_array, describe_value, is_array
from tbp_verify.backends.sequences import Sequences, TimeAxis, is_scalar, make_argument_tuple
from tbp_verify.core import limits
from tbp_verify.core.errors import InputError
from tbp_verify.core.trees import Tree


def copy_arrays(tree: Any) -> Any:
    """Copy every array in `tree`, and keep their gradient paths."""
    return Tree(tree, "").map_leaves(copy_array)


class SegmentedData(Sequences):
    """Data in which every item has a time axis. A segment is `every` steps, or a single step."""

    _LENGTH_REMEDY = "set time_axis, and let step close over any value that has no time axis"

    def __init__(self, data: Any, time_axis: TimeAxis, every: int | None) -> None:
        self.original, self._every = make_argument_tuple(data), every
        arrays = filter(is_array, Tree(self.original, "").leaves.values())
        limits.check_resource_limits(
            "a copy of the data",
            float_count=sum(array.nbytes for array in arrays) / 8,
            sizes_to_reduce="the sequence or the batch",
        )
        super().__init__(copy_arrays(self.original), time_axis)
        self.segment_count = math.ceil(self.steps / (every or 1))

    def _is_step_list(self, node: Any) -> bool:
        return isinstance(node, list | range)

    def _resolve_axis(self, item: Any, axis: int | None) -> int | None:
        if axis is None or not (self._is_step_list(item) or is_array(item)) or is_scalar(item):
            raise InputError(
                f"data holds {describe_value(item)}, which has no steps along time_axis={axis}; "
                f"{self._LENGTH_REMEDY}"
            )
        return super()._resolve_axis(item, axis) if is_array(item) else 0

    def copy_data(self) -> Any:
        """Return a new copy of the data, with the values that it had at construction."""
        return copy_arrays(self.build_arguments(self.items))

    def get_segment(self, index: int) -> Any:
        """Return a copy of one segment's arguments. With `every`, they keep their time axis."""
        steps = slice(index * self._every, (index + 1) * self._every) if self._every else index
        return copy_arrays(self.build_arguments(self.select_steps(self.items, steps)))
