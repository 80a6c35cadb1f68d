"""Instruction lists, and the buffer on which the kernel executes them."""

from functools import cached_property

import numpy as np

from tbp_verify.core.arrays import Array
from tbp_verify.gradients.engine import kernel, layout


class Schedule:
    """A list of instructions whose operands are slot indices.

    A slot that is not in `written` counts as zero, so the first term overwrites it.
    """

    def __init__(self) -> None:
        self.instructions: list[tuple[int, ...]] = []
        self.written: set[int] = set()

    def emit_assign(
        self, out: int, opcode: int, a: int, b: int | None = None, argument: int = 0
    ) -> None:
        """Append `out = opcode(a, b)`."""
        self.written.discard(out)
        self.emit_accumulate(out, opcode, a, b, argument)

    def emit_accumulate(
        self, out: int, opcode: int, a: int, b: int | None = None, argument: int = 0
    ) -> None:
        """Append `out += opcode(a, b)`."""
        accumulates = out in self.written
        self.instructions.append((opcode, accumulates, out, a, a if b is None else b, argument))
        self.written.add(out)

    def emit_multiply_add(self, out: int, a: int, factor: int | None) -> None:
        """Append `out += a * factor`, or `out += a` if `factor` is None."""
        self.emit_accumulate(out, kernel.COPY if factor is None else kernel.MULTIPLY, a, factor)

    def zero_if_unwritten(self, out: int) -> None:
        """Append `out = 0` unless an earlier instruction writes `out`."""
        if out not in self.written:
            self.emit_assign(out, kernel.ZERO, out)

    @cached_property
    def pointer(self) -> object:
        """The instruction table for the kernel. No instruction may be added afterwards."""
        return layout.get_pointer(np.array(self.instructions, np.int64))


class Workspace:
    """The buffer of one allocation. Its schedules can also read the slots of `tape`."""

    def __init__(self, allocation: layout.BufferAllocation, tape: Workspace | None = None) -> None:
        self.steps, self.batch = allocation.sizes[layout.STEPS], allocation.sizes[layout.BATCH]
        self._buffer, self._address = layout.allocate_aligned(allocation.float_count)
        self.vector = self._buffer[: allocation.vector_size]
        self._allocation, self._slot_table = allocation, allocation.table
        self._tape_buffer: Array = (tape or self)._buffer
        self._pointers = (allocation.table_pointer, (tape or self)._address, self._address)

    def __getitem__(self, slot: int) -> Array:
        """Return a flat view of a slot of this buffer."""
        offset, length = self._allocation.extents[slot - self._allocation.first_slot]
        return self._buffer[offset : offset + length]

    def get_history(self, slot: int) -> Array:
        """Return a (steps, B, width) view of a slot whose cotangent batch size is 1."""
        return self[slot].reshape(-1, self.batch, self._slot_table[slot, kernel.WIDTH])

    def run_batched(self, schedule: Schedule, start: int = 0, stop: int | None = None) -> None:
        """Execute `schedule` once, with the steps in `range(start, stop)` as one batch."""
        self._run_schedule(schedule, ((stop or self.steps) - start) * self.batch, start, 1, 1)

    def run_forward(self, schedule: Schedule, stop: int | None = None) -> None:
        """Execute `schedule` at each step in `range(stop)`."""
        self._run_schedule(schedule, self.batch, 0, stop or self.steps, 1)

    def run_reverse(self, schedule: Schedule, start: int = 0, stop: int | None = None) -> None:
        """Execute `schedule` at each step in `reversed(range(start, stop))`."""
        stop = stop or self.steps
        self._run_schedule(schedule, self.batch, stop - 1, stop - start, -1)

    def _run_schedule(
        self, schedule: Schedule, rows: int, start: int, steps: int, direction: int
    ) -> None:
        """Call the kernel, and resume it after each matrix product that it defers to BLAS."""
        length = len(schedule.instructions)
        arguments = (schedule.pointer, length, *self._pointers, rows, start, steps, direction)
        if (counter := kernel.run_instructions(*arguments, 0)) < 0:
            return
        with np.errstate(all="ignore"):
            while counter >= 0:
                iteration, index = divmod(counter, length)
                step = start + iteration * direction
                self._run_blas_matmul(schedule.instructions[index], rows, step)
                counter = kernel.run_instructions(*arguments, counter + 1)

    def _run_blas_matmul(self, instruction: tuple[int, ...], rows: int, step: int) -> None:
        opcode, accumulates, out, a, b, _ = instruction
        slot_table = self._slot_table
        left = self._get_matrix(a, step, rows * slot_table.item(a, kernel.COTANGENT_BATCH_SIZE))
        if opcode == kernel.TRANSPOSED_MATMUL:
            left, width = left.T, slot_table.item(b, kernel.WIDTH)
        else:
            width = slot_table.item(out, kernel.WIDTH)
        right = self._get_matrix(b, step, left.shape[1], width)
        result = self._get_matrix(out, step, len(left), width)
        if accumulates:
            result += left @ right
        else:
            np.matmul(left, right, out=result)

    def _get_matrix(self, slot: int, step: int, rows: int, width: int | None = None) -> Array:
        in_workspace, offset, stride, slot_width, _ = self._slot_table[slot].tolist()
        start, width = offset + step * stride, width or slot_width
        buffer = self._buffer if in_workspace else self._tape_buffer
        return buffer[start : start + rows * width].reshape(rows, width)
