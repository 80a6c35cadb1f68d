"""A model at one set of sizes, with the values that depend only on those, cached."""

import math
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from tbp_verify.core import limits
from tbp_verify.core.arrays import Array, Blocks
from tbp_verify.gradients.engine.forward_plan import get_forward_plan
from tbp_verify.gradients.engine.layout import (
    BufferAllocation,
    Layout,
    compute_allocation,
    make_sizes,
)
from tbp_verify.models.architecture import Model
from tbp_verify.models.case import Case

_FLOAT64 = np.dtype(np.float64)


class SizedModel:
    """The block shapes, buffer allocations and cost estimates of a model at fixed sizes."""

    def __init__(
        self, model: Model, steps: int, batch: int, shapes: tuple[tuple[int, ...], ...], inputs: int
    ) -> None:
        self.forward, self.steps, self.batch = get_forward_plan(model), steps, batch
        self.shapes = dict(zip(model.blocks, shapes, strict=True))
        units = [self.shapes[gate.blocks[gate.sources[0]]][0] for gate in model.gates]
        self.widths = (inputs, *units)
        self.sizes = make_sizes(steps, batch, self.widths)
        offsets = list(accumulate(map(math.prod, shapes), initial=0))
        slices = (slice(*bounds) for bounds in pairwise(offsets))
        self.block_slices = dict(zip(model.blocks, slices, strict=True))
        self.parameter_count = offsets[-1]
        byte_offsets = (8 * offset for offset in offsets[:-1])
        self._views = list(zip(model.blocks, shapes, byte_offsets, strict=True))
        self._cell_views = self._views[: len(model.cell_blocks)]
        self.tape_allocation = compute_allocation(self.forward.layout, self.sizes)
        # NumPy's temporaries: one matrix product, and the terms of the loss.
        temporary_count = steps * batch * (max(units) + 5 * units[-1])
        self.tape_float_count = self.tape_allocation.float_count + temporary_count
        self._operations_per_pass = steps * batch * (self.parameter_count + 100 * sum(units))

    def get_allocation(
        self, layout: Layout, cotangent_batch: int = 1, batched_steps: int | None = None
    ) -> BufferAllocation:
        """Allocate a layout that reads the tape, per step or with `batched_steps` as one batch."""
        steps = 1 if batched_steps else self.steps
        sizes = make_sizes(steps, (batched_steps or 1) * self.batch, self.widths, cotangent_batch)
        return compute_allocation(layout, sizes, self.sizes)

    def check_resource_limits(self, task: str, *, float_count: float, pass_count: float) -> None:
        """Raise `InputError` if `task` is too large. A pass uses each parameter once per step."""
        limits.check_resource_limits(
            task,
            float_count=float_count,
            operation_count=pass_count * self._operations_per_pass,
            sizes_to_reduce="steps, batch, hidden or the truncation length",
        )

    def split_into_blocks(self, vector: Array) -> Blocks:
        """Return views of a vector of the cell's blocks, optionally followed by the readout's."""
        views = self._views if len(vector) == self.parameter_count else self._cell_views
        return {name: np.ndarray(shape, _FLOAT64, vector, offset) for name, shape, offset in views}


create_sized_model = lru_cache(1024)(SizedModel)


def get_sized_model(case: Case) -> SizedModel:
    """Return the cached `SizedModel` for the model and the sizes of `case`."""
    input_count = case.inputs.shape[-1]
    return create_sized_model(case.model, case.steps, case.batch, case.shapes, input_count)
