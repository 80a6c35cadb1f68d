"""Buffer layouts: slots are declared once per model, and get offsets once per set of sizes."""

import ctypes
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tbp_verify.core import buffer_pool
from tbp_verify.core.arrays import Array

# A dimension is an index into a `Sizes` tuple. Gate n has the dimension `FIRST_GATE + n`.
ZERO, ONE, STEPS, STEPS_PLUS_ONE, BATCH = range(5)
COTANGENT_BATCH, COTANGENT_BATCH_MINUS_ONE, INPUTS, FIRST_GATE = range(5, 9)
Sizes = tuple[int, ...]

_CACHE_LINE = 8  # in floats; a SIMD vector that spans two cache lines loads at half the speed


def make_sizes(steps: int, batch: int, widths: Sizes, cotangent_batch: int = 1) -> Sizes:
    """Return the size of each dimension. `widths` is the input count, then each gate's units."""
    return (0, 1, steps, steps + 1, batch, cotangent_batch, cotangent_batch - 1, *widths)


class Slot(NamedTuple):
    """The dimensions of an array of shape (steps, cotangent_batch, rows, width).

    With `steps=ONE`, all steps use the same memory.
    """

    width: int
    rows: int = BATCH
    steps: int = ONE
    cotangent_batch: int = ONE


class Layout:
    """The slots of one buffer, identified by index.

    The first slots are the parameter blocks, without padding, so that they also form one vector.
    The indices of a layout that reads a `tape` continue after those of the tape.
    """

    def __init__(self, blocks: dict[str, Slot], tape: Layout | None = None) -> None:
        self.slots: list[Slot] = list(tape.slots) if tape else []
        self.first_slot, self.tape = len(self.slots), tape
        # For each own slot: the slot that owns its memory, its step offset and its batch offset.
        self._views: list[tuple[int, int, int]] = []
        self.blocks = {name: self.add_slot(*slot) for name, slot in blocks.items()}

    def add_slot(
        self, width: int, rows: int = BATCH, steps: int = ONE, cotangent_batch: int = ONE
    ) -> int:
        """Add a slot that owns its memory, and return its index."""
        slot = Slot(width, rows, steps, cotangent_batch)
        return self._append_slot(slot, len(self.slots), ZERO, ZERO)

    def add_next_step_view(self, base: int) -> int:
        """Add a view of `base`, which has `STEPS_PLUS_ONE` steps, without its first step."""
        return self._append_slot(self.slots[base]._replace(steps=STEPS), base, ONE, ZERO)

    def add_batch_view(self, base: int, size: int, offset: int = ZERO) -> int:
        """Add a view of a slice of the cotangent batch of `base`. The bounds are dimensions."""
        slot = self.slots[base]._replace(cotangent_batch=size)
        return self._append_slot(slot, base, ZERO, offset)

    def _append_slot(self, slot: Slot, base: int, step_offset: int, batch_offset: int) -> int:
        self.slots.append(slot)
        self._views.append((base - self.first_slot, step_offset, batch_offset))
        return len(self.slots) - 1

    @cached_property
    def columns(self) -> NDArray[np.int64]:
        """One array per field of the own slots and views. No slot may be added afterwards."""
        return np.hstack([self.slots[self.first_slot :], self._views]).T


class BufferAllocation(NamedTuple):
    """The buffer offsets of a layout at one set of sizes."""

    sizes: Sizes
    first_slot: int
    table: NDArray[np.int64]  # the slot table that the kernel reads
    table_pointer: object
    extents: list[list[int]]  # the offset and the length of each own slot
    vector_size: int  # the total size of the parameter blocks
    float_count: int


@lru_cache(1024)
def compute_allocation(layout: Layout, sizes: Sizes, tape_sizes: Sizes = ()) -> BufferAllocation:
    """Assign an offset to each slot. `tape_sizes` are the sizes of `layout.tape`, if it has one."""
    *dimensions, bases, step_offsets, batch_offsets = layout.columns
    widths, rows, steps, cotangent_batches = np.take(sizes, dimensions)
    step_sizes = (cotangent_batches * rows * widths)[bases]
    lengths = steps * step_sizes * (bases == np.arange(len(bases)))  # zero for a view
    block_count = len(layout.blocks)
    vector_size = int(lengths[:block_count].sum())
    # Align each slot after the parameter blocks to a cache line.
    lengths[block_count - 1] += -vector_size % _CACHE_LINE
    lengths[block_count:] += -lengths[block_count:] % _CACHE_LINE
    ends = lengths.cumsum()
    offsets = (ends - lengths)[bases] + np.take(sizes, step_offsets) * step_sizes
    offsets += np.take(sizes, batch_offsets) * rows * widths
    strides = step_sizes * (dimensions[2] != ONE)
    in_workspace = np.full_like(widths, layout.tape is not None)
    own_table = np.array([in_workspace, offsets, strides, widths, cotangent_batches]).T
    tape_tables = [compute_allocation(layout.tape, tape_sizes).table] if layout.tape else []
    table = np.ascontiguousarray(np.concatenate([*tape_tables, own_table]), np.int64)
    extents = np.array([offsets, steps * step_sizes]).T.tolist()
    return BufferAllocation(
        sizes, layout.first_slot, table, get_pointer(table), extents, vector_size, int(ends[-1])
    )


def get_pointer(table: NDArray[np.int64]) -> object:
    """Return a ctypes pointer that holds a reference to `table`."""
    return table.ctypes.data_as(ctypes.c_void_p)


def allocate_aligned(float_count: int) -> tuple[Array, int]:
    """Return an uninitialized buffer that is aligned to a cache line, and its address."""
    buffer = buffer_pool.allocate_buffer(float_count + _CACHE_LINE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))  # faster than .ctypes.data
    padding = -address // 8 % _CACHE_LINE
    return buffer[padding:], address + 8 * padding
