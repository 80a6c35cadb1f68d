"""The user's `data`, of which the checker takes prefixes, single steps and perturbed copies."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from tbp_verify.backends.arrays import convert_like, copy_tree, get_epsilon, is_array, to_numpy
from tbp_verify.backends.sequences import Sequences, TimeAxis, get_axis_length, index_along_axis
from tbp_verify.core.arrays import Array, validate_integer
from tbp_verify.core.errors import InputError


class SequenceData(Sequences):
    """Data for code that accepts only the lengths that are multiples of `multiple_of`."""

    def __init__(self, data: Any, time_axis: TimeAxis, multiple_of: int) -> None:
        super().__init__(data, time_axis)
        self.multiple_of = validate_integer(multiple_of, "multiple_of")
        if self.steps % self.multiple_of:
            raise InputError(
                f"the length T={self.steps} is not a multiple of {self.multiple_of}; "
                "pass data of a length that the code accepts, or change multiple_of"
            )

    def round_up_length(self, steps: int) -> int:
        """Return the smallest accepted length that is at least `steps`, up to the full length."""
        return min(self.steps, -(-steps // self.multiple_of) * self.multiple_of)

    def make_length_grid(self) -> Iterator[int]:
        """Yield 1, 2, 3, 5, 8, … and T, which are odd and even, and sum to less than 4 T."""
        length, next_length = self.multiple_of, 2 * self.multiple_of
        while length < self.steps:
            yield length
            length, next_length = next_length, length + next_length
        yield self.steps

    def copy_prefix(self, steps: int, use_float64: bool) -> list[Any]:
        """Return a copy of the first `steps` steps of each item."""
        return [
            copy_tree(item, use_float64) for item in self.select_steps(self.items, slice(steps))
        ]

    def get_step_arguments(self, prefix: list[Any], step: int) -> Any:
        """Return the data arguments of one call of `step`, from the result of `copy_prefix`."""
        return self.build_arguments(self.select_steps(prefix, step))

    def with_time_axis(self, axis: int) -> Self | None:
        """Return the data with `axis` as the time axis of each item that has the same length."""
        data = copy.copy(self)
        lengths = [get_axis_length(item, axis) for item in self.items]
        data.steps = next(filter(None, lengths), 0)
        data.axes = [axis if length == data.steps else None for length in lengths]
        return data if data.steps and not data.steps % self.multiple_of else None

    def _map_sequences(self, function: Callable[[Any, int], Any]) -> Self:
        """Return a copy in which `function(item, axis)` replaces each item with a time axis."""
        data = copy.copy(self)
        data.items = [
            item if axis is None else function(item, axis)
            for item, axis in zip(self.items, self.axes, strict=True)
        ]
        return data

    def reorder_steps(self, order: list[int]) -> Self:
        """Return a copy in which step t is taken from step `order[t]`."""

        def reorder_item(item: Any, axis: int) -> Any:
            return (
                index_along_axis(item, axis, order) if is_array(item) else [item[t] for t in order]
            )

        return self._map_sequences(reorder_item)

    def perturb_step(
        self, index: int, step: int, target: Any, fraction: float, use_float64: bool
    ) -> Self:
        """Return a copy in which one step of item `index` moves by `fraction` toward `target`.

        A step that is not a floating-point array, such as a token, is replaced by `target`.
        """
        data, item, axis = copy.copy(self), self.items[index], self.axes[index]
        assert axis is not None
        data.items = self.items.copy()
        if not is_array(item):
            data.items[index] = [target if t == step else value for t, value in enumerate(item)]
            return data
        values, is_float = to_numpy(item), bool(get_epsilon(item))
        step_view = np.moveaxis(values, axis, 0)[step, ...]
        step_view += (fraction if is_float else 1) * (to_numpy(target) - step_view)
        data.items[index] = convert_like(item, values, use_float64 and is_float)
        return data

    def map_floats(self, function: Callable[[Array], Array]) -> Self:
        """Return a float64 copy with `function` applied to each floating-point sequence."""

        def map_item(item: Any, _: int) -> Any:
            if not (is_array(item) and get_epsilon(item)):
                return item
            return convert_like(item, function(to_numpy(item)), use_float64=True)

        return self._map_sequences(map_item)
