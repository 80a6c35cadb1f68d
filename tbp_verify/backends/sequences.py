"""Slices a user's `data` along its time axes."""

from collections.abc import Sequence
from numbers import Integral, Number
from typing import Any

from tbp_verify.backends.arrays import describe_value, is_array
from tbp_verify.backends.registry import get_backend
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import format_list
from tbp_verify.core.trees import Tree

TimeAxis = int | Sequence[int | None] | None


def make_argument_tuple(data: Any) -> tuple[Any, ...]:
    """Return `data` as a tuple of arguments. A bare array is one argument."""
    return tuple(data) if isinstance(data, tuple | list) else (data,)


def expand_time_axis(time_axis: TimeAxis, argument_count: int) -> list[int | None]:
    """Return the time axis of each argument."""
    axes: Any = time_axis if isinstance(time_axis, tuple | list) else [time_axis] * argument_count
    if len(axes) != argument_count or not all(isinstance(axis, Integral | None) for axis in axes):
        raise InputError(
            f"time_axis={time_axis!r} is invalid; pass one integer, or one for each item of the "
            f"data, which has {argument_count}"
        )
    return list(axes)


def is_scalar(item: Any) -> bool:
    """Return whether `item` is a number, a 0-d array or None, which have no time axis."""
    return item.ndim == 0 if is_array(item) else item is None or isinstance(item, Number)


def get_axis_length(item: Any, axis: int) -> int:
    """Return the length of an array or a sequence along `axis`, or 0 if it has no such axis."""
    if is_array(item):
        return int(item.shape[axis]) if 0 <= axis < item.ndim else 0
    try:
        return 0 if axis else len(item[:])
    except TypeError, LookupError:
        return 0


def index_along_axis(item: Any, axis: int | None, index: Any) -> Any:
    """Apply `index` to one axis of an array or a sequence. If `axis` is None, return `item`."""
    if axis is None:
        return item
    if axis or is_array(item):
        index = (*[slice(None)] * axis, index)
    return get_backend(item).index_array(item, index)


class Sequences:
    """The arguments in `data`, each an array, a list of steps or a dict of those.

    Attributes:
        items: The arrays, lists of steps and scalars in the arguments.
        axes: The non-negative time axis of each item, or None if it has none.
        steps: The length that all items share along their time axes.
    """

    _LENGTH_REMEDY = "set time_axis for each item, with None for an item that has no time axis"

    def __init__(self, data: Any, time_axis: TimeAxis) -> None:
        arguments = make_argument_tuple(data)
        argument_axes = expand_time_axis(time_axis, len(arguments))
        self._tree = Tree(
            arguments, "", lambda node: node is not arguments and self._is_step_list(node)
        )
        self.items = list(self._tree.leaves.values())
        self.axes = [
            self._resolve_axis(item, argument_axes[int(name.partition(".")[0])])
            for name, item in self._tree.leaves.items()
        ]
        lengths = {
            get_axis_length(item, axis)
            for item, axis in zip(self.items, self.axes, strict=True)
            if axis is not None
        }
        if len(lengths) != 1 or 0 in lengths:
            found = format_list(map(describe_value, self.items), 4) if self.items else "nothing"
            raise InputError(
                f"data must have time on axis {time_axis}, with one length T >= 1, but it "
                f"holds {found}; {self._LENGTH_REMEDY}"
            )
        (self.steps,) = lengths

    def _is_step_list(self, node: Any) -> bool:
        """Return whether `node` is indexed by step, and so is not a container of items."""
        return type(node) in (list, tuple)

    def _resolve_axis(self, item: Any, axis: int | None) -> int | None:
        if axis is None or is_scalar(item):
            return None
        return axis + item.ndim if axis < 0 and is_array(item) else axis

    def select_steps(self, items: list[Any], index: int | slice) -> list[Any]:
        """Apply `index` to the time axis of `items`, which are `self.items` or a prefix of each."""
        pairs = zip(items, self.axes, strict=True)
        return [index_along_axis(item, axis, index) for item, axis in pairs]

    def build_arguments(self, items: list[Any]) -> Any:
        """Return the tuple of arguments in which `items` replace `self.items`."""
        return self._tree.replace_leaves(dict(zip(self._tree.leaves, items, strict=True)))
