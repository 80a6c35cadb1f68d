"""The schedules of the forward pass, which record the states and their partial derivatives."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from tbp_verify.core.arrays import Array
from tbp_verify.gradients.engine import kernel
from tbp_verify.gradients.engine.layout import (
    FIRST_GATE,
    INPUTS,
    ONE,
    STEPS,
    STEPS_PLUS_ONE,
    Layout,
    Slot,
)
from tbp_verify.gradients.engine.schedule import Schedule
from tbp_verify.models.architecture import BIAS, INPUT, Gate, Model

_ARITHMETIC_OPCODES = {"add": kernel.ADD, "subtract": kernel.SUBTRACT, "multiply": kernel.MULTIPLY}
_ACTIVATION_OPCODES = {"sigmoid": kernel.SIGMOID, "tanh": kernel.TANH}


class ForwardPlan:
    """The forward schedules of a model, for any sizes.

    Attributes:
        gate_dims: The dimension of each gate's units.
        stage_dims: For each stage, the dimension of its values by their `shared_by`.
        source_dims: The dimension of the input, the bias and each state.
        weights: The slot of each parameter block.
        transposed_weights: The slot of each block's transpose.
        constants: The value to store in each constant slot.
        partial_derivatives: For each stage, the slot of each instruction that computes one.
        signals: The slot of the cotangent that each step's own loss gives a state.
        precompute: The instructions that depend on no state, run on all steps as one batch.
        step: The instructions of one time step.
        readout: The instructions of the readout, run on all steps as one batch.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.gate_dims = {gate.name: FIRST_GATE + n for n, gate in enumerate(model.gates)}
        self.stage_dims = [
            {gate.shared_by: self.gate_dims[gate.name] for gate in stage.gates}
            for stage in model.stages
        ]
        self.source_dims = {INPUT: INPUTS, BIAS: ONE} | {
            state: dims[shared_by]
            for stage, dims in zip(model.stages, self.stage_dims, strict=True)
            for state, shared_by in stage.shared_by.items()
        }
        self.shapes = {
            block: Slot(self.gate_dims[gate.name], ONE)
            if source == BIAS
            else Slot(self.source_dims[source], self.gate_dims[gate.name])
            for gate in model.gates
            for source, block in gate.blocks.items()
        }
        self.layout = layout = Layout(self.shapes)
        self.weights = layout.blocks
        self.external_inputs = {name: self.add_history(layout, name) for name in (INPUT, BIAS)}
        self.states_before, self.states_after = self.add_state_histories(layout)
        self.preactivations = {
            name: layout.add_slot(dim, steps=STEPS) for name, dim in self.gate_dims.items()
        }
        self.transposed_weights: dict[str, int] = {}
        self.constants: dict[int, Array] = {}
        self.partial_derivatives: list[dict[int | None, int | None]] = []

        self.precompute, self.step, self.readout = Schedule(), Schedule(), Schedule()
        for stage_index, stage in enumerate(model.stages):
            for gate in stage.gates:
                self._plan_preactivation(gate, stage_index)
            self._plan_update(stage_index)
        self.signals: dict[str, int] = {}
        self.readout_gradient: dict[str, int] = {}
        if model.readout:
            self._plan_readout(model.readout)

    def add_history(self, layout: Layout, source: str, steps: int = STEPS) -> int:
        """Add a slot to `layout` that has the shape of `source` at every step."""
        return layout.add_slot(self.source_dims[source], steps=steps)

    def add_state_histories(self, layout: Layout) -> tuple[dict[str, int], dict[str, int]]:
        """Add two overlapping slots per state to `layout`: before each step, and after it."""
        states = self.model.stage_index_by_state
        before = {state: self.add_history(layout, state, STEPS_PLUS_ONE) for state in states}
        return before, {state: layout.add_next_step_view(slot) for state, slot in before.items()}

    def get_source_slot(self, source: str, stage_index: int) -> int:
        """Return the slot from which a stage reads `source`."""
        if source in self.external_inputs:
            return self.external_inputs[source]
        is_previous = self.model.reads_previous_step(source, stage_index)
        return self.states_before[source] if is_previous else self.states_after[source]

    def iter_stage_gates(self) -> Iterator[tuple[int, Gate]]:
        """Iterate over the cell's gates, each with the index of its stage."""
        return ((n, gate) for n, stage in enumerate(self.model.stages) for gate in stage.gates)

    def plan_term(
        self, schedule: Schedule, out: int, source: str, stage_index: int, weights: int
    ) -> None:
        """Emit `out += source @ weights`, where `weights` is the slot of a transposed block."""
        if source == BIAS:
            schedule.emit_accumulate(out, kernel.FILL, weights)
        else:
            source_slot = self.get_source_slot(source, stage_index)
            schedule.emit_accumulate(out, kernel.MATMUL, source_slot, weights)

    def plan_gradient(
        self, schedule: Schedule, out: int, source: str, stage_index: int, cotangent: int
    ) -> None:
        """Emit the gradient of a block, given the cotangent of its gate's pre-activation."""
        source_slot = self.get_source_slot(source, stage_index)
        operands = (source_slot, cotangent) if source == BIAS else (cotangent, source_slot)
        schedule.emit_assign(out, kernel.TRANSPOSED_MATMUL, *operands)

    def _plan_preactivation(self, gate: Gate, stage_index: int) -> None:
        out, is_readout = self.preactivations[gate.name], stage_index == len(self.model.stages)
        # The input is first, so that its large product overwrites `out` and needs no temporary.
        for source in sorted(gate.blocks, key=lambda source: (source != INPUT, source != BIAS)):
            block = gate.blocks[source]
            slot = self.weights[block]
            if source != BIAS:
                slot = self.layout.add_slot(self.gate_dims[gate.name], self.source_dims[source])
                self.precompute.emit_assign(slot, kernel.TRANSPOSE, self.weights[block])
            self.transposed_weights[block] = slot
            if is_readout:
                self.plan_term(self.readout, out, source, stage_index, slot)
            elif source in self.external_inputs:
                self.plan_term(self.precompute, out, source, stage_index, slot)
                self.step.written.add(out)
            else:
                self.plan_term(self.step, out, source, stage_index, slot)

    def _plan_update(self, stage_index: int) -> None:
        """Translate the program of a stage to kernel instructions."""
        stage, dims, step = self.model.stages[stage_index], self.stage_dims[stage_index], self.step
        program = stage.program
        arguments = [self.preactivations[gate.name] for gate in stage.gates]
        arguments += [self.get_source_slot(carry, stage_index) for carry in stage.carries]
        slots = dict(enumerate(arguments))
        recorded = {partial.instruction for partial in program.partials}
        for index, state in zip(program.states, stage.states, strict=True):
            slots.setdefault(index, self.states_after[state])

        def get_slot(index: int) -> int:
            if index not in slots:
                width = dims[program.instructions[index].shared_by]
                slots[index] = self.layout.add_slot(
                    width, steps=STEPS if index in recorded else ONE
                )
            return slots[index]

        indices = {instruction: index for index, instruction in enumerate(program.instructions)}
        emitted_activations = set()
        for index in program.find_live_instructions():
            instruction = program.instructions[index]
            function = instruction.function.removesuffix(" derivative")
            operands = [*map(get_slot, instruction.operands)]
            if constant := instruction.constant:
                width = dims[instruction.shared_by] if len(constant.entries) > 1 else ONE
                row = self.layout.add_slot(width, ONE)
                self.constants[row] = np.array(constant.entries)
                step.emit_assign(get_slot(index), kernel.FILL, row)
            elif function in _ACTIVATION_OPCODES:
                # One kernel instruction computes both the value and the derivative.
                if (function, *operands) not in emitted_activations:
                    emitted_activations.add((function, *operands))
                    value, derivative = (
                        get_slot(indices[instruction._replace(function=name)])
                        for name in (function, f"{function} derivative")
                    )
                    step.emit_assign(value, _ACTIVATION_OPCODES[function], operands[0], derivative)
            elif function == "spread":
                group_size = program.instructions[instruction.operands[0]].shared_by
                step.emit_assign(get_slot(index), kernel.REPEAT, operands[0], argument=group_size)
            elif function in _ARITHMETIC_OPCODES:
                step.emit_assign(get_slot(index), _ARITHMETIC_OPCODES[function], *operands)
            elif function in kernel.UFUNC_NAMES:
                ufunc = kernel.UFUNC_NAMES.index(function)
                step.emit_assign(get_slot(index), kernel.UFUNC, operands[0], operands[-1], ufunc)
        for index, state in zip(program.states, stage.states, strict=True):
            if slots[index] != self.states_after[state]:
                step.emit_assign(self.states_after[state], kernel.COPY, slots[index])
        self.partial_derivatives.append(
            {index: None if index is None else slots[index] for index in recorded}
        )

    def _plan_readout(self, readout: Gate) -> None:
        stage_index = len(self.model.stages)
        self._plan_preactivation(readout, stage_index)
        cotangent = self.layout.add_slot(self.gate_dims[readout.name], steps=STEPS)
        self.output_cotangent, self.readout_backward = cotangent, Schedule()
        for source, block in readout.blocks.items():
            gradient = self.readout_gradient[block] = self.layout.add_slot(*self.shapes[block])
            self.plan_gradient(self.readout_backward, gradient, source, stage_index, cotangent)
            if source in self.states_after:
                signal = self.signals[source] = self.add_history(self.layout, source)
                weights = self.weights[block]
                self.readout_backward.emit_assign(signal, kernel.MATMUL, cotangent, weights)


get_forward_plan = lru_cache(64)(ForwardPlan)
