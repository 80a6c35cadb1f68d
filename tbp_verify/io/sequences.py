"""Load a measurement's input array, and determine its time axis and sequence lengths."""

import math
from pathlib import Path

import numpy as np

from tbp_verify.core import limits
from tbp_verify.core.arrays import Array
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import format_count
from tbp_verify.io.arrays import read_array
from tbp_verify.io.padding import Mask, detect_end_padding, detect_front_padding
from tbp_verify.io.series.fill_values import find_fill_values, find_outliers

_OUTLIER_RATIO = 1e6  # no model was trained on a value this much farther out than the others


class SequenceBatch:
    """The layer's input, with shape (T, B, D). Targets and signals have the axes of its file."""

    def __init__(
        self, path: Path, input_size: int, batch_first: bool | None, lengths_path: Path | None
    ) -> None:
        data = read_array(path)
        shape = data.shape
        if input_size == 1 and (len(shape) == 1 or (len(shape) == 2 and shape[-1] != 1)):
            shape = (*shape, 1)
        if len(shape) not in (2, 3) or shape[-1] != input_size:
            raise InputError(
                f"{path} has shape {shape}; expected the recurrent layer's input, after any "
                f"embedding, as (T, {input_size}), (T, B, {input_size}) or (B, T, {input_size})"
            )
        self.leading_shape = shape[:-1]
        if batch_first is None and len(shape) == 3 and min(self.leading_shape) > 1:
            raise InputError(
                f"{path} has shape {shape}, which could be (T, B, D) or (B, T, D); pass "
                "--time-first or --batch-first"
            )
        batch_first = shape[0] == 1 if batch_first is None else batch_first
        self._is_batch_first = len(shape) == 3 and batch_first
        self.step_count = shape[1] if self._is_batch_first else shape[0]
        self.sequence_count = math.prod(self.leading_shape) // self.step_count
        lengths = self._read_lengths(lengths_path)
        self.valid_mask: Mask = np.arange(self.step_count)[:, None] < lengths
        self.last_step_mask: Mask = np.arange(1, self.step_count + 1)[:, None] == lengths
        data = self.to_time_major(data)
        if not self.valid_mask.all():
            self._validate_end_padding(data)
        self.data = apply_step_mask(data, self.valid_mask, path)
        validate_no_fill_values(self.data, self.valid_mask, path)

    def to_time_major(self, array: Array) -> Array:
        """Convert an array with the file's leading axes to shape (T, B, size)."""
        if self._is_batch_first:
            array = array.swapaxes(0, 1)
        return array.reshape(self.step_count, self.sequence_count, -1)

    def check_memory(self, extra_size: int) -> None:
        """Check that three copies of the data fit, with `extra_size` more values per step."""
        float_count = 3 * math.prod(self.leading_shape) * (self.data.shape[-1] + extra_size)
        limits.check_resource_limits(
            "holding the data", float_count=float_count, sizes_to_reduce="the data"
        )

    def validate_no_padding(self, loss_mask: Mask) -> None:
        """Raise `InputError` if any step in `loss_mask` looks like padding."""
        padding = detect_end_padding(self.data)
        if (padding & loss_mask).any():
            sequences = format_count(int(padding[-1].sum()), "sequence")
            steps = format_count(int(padding.sum(axis=0).max()), "step")
            raise InputError(
                f"--data looks padded: in {sequences}, the last row repeats for up to {steps}, "
                "which have a loss; pass --lengths L.npy, or --unpadded if those steps are data"
            )
        if (detect_front_padding(self.data) & loss_mask).any():
            raise InputError(
                "--data looks padded at the front, at steps that have a loss; move the padding "
                "to the end and pass --lengths L.npy, or pass --unpadded if those steps are data"
            )

    def _validate_end_padding(self, data: Array) -> None:
        if np.array_equal(detect_front_padding(data), ~self.valid_mask[::-1]):
            raise InputError(
                "--lengths counts from each sequence's first step, and the data is padded at the "
                "front; move the padding to the end, or pass --unpadded if your model runs over it"
            )

    def _read_lengths(self, path: Path | None) -> Array:
        if path is None:
            return np.full(self.sequence_count, self.step_count)
        lengths = read_array(path)
        if lengths.size != self.sequence_count or lengths.squeeze().ndim > 1:
            raise InputError(
                f"{path} has shape {lengths.shape}; expected ({self.sequence_count},), the "
                "number of steps in each sequence"
            )
        if (invalid := lengths[~np.isin(lengths, np.arange(1, self.step_count + 1))]).size:
            raise InputError(
                f"{path} contains {invalid[0]:g}; expected integers from 1 to {self.step_count}"
            )
        return lengths.ravel()


def apply_step_mask(array: Array, mask: Mask, path: Path) -> Array:
    """Zero a (T, B, size) array outside `mask`. Raise `InputError` if the rest is not finite."""
    array = np.where(mask[..., None], array, 0.0)
    _raise_on_invalid_value(~np.isfinite(array), array, path, "")
    return array


def validate_no_fill_values(array: Array, mask: Mask, path: Path) -> None:
    """Raise `InputError` if a step in `mask` has a fill value or an extreme outlier."""
    fill_values = find_fill_values(array[mask]) or find_outliers(array[mask], _OUTLIER_RATIO)
    invalid = np.isin(array, fill_values) & mask[..., None]
    _raise_on_invalid_value(invalid, array, path, ", far from all its other values")


def _raise_on_invalid_value(invalid: Mask, array: Array, path: Path, detail: str) -> None:
    if invalid.any():
        step, sequence, unit = np.argwhere(invalid)[0]
        raise InputError(
            f"{path} has {array[step, sequence, unit]:g} at step {step} of sequence {sequence} "
            f"(counted from 0){detail}; if that is padding, pass --lengths L.npy, and if it is a "
            "missing value, replace it as you do in training"
        )
