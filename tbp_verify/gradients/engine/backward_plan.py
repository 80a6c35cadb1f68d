"""The schedules of the backward pass. It is linear, and a rule changes it only at the links.

Cotangents have an extra leading axis, the *cotangent batch*. Its size is 1 for most rules. A window
has one entry per block of losses that is still propagating, and `order` one per crossing count.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from tbp_verify.gradients.engine import kernel
from tbp_verify.gradients.engine.forward_plan import ForwardPlan
from tbp_verify.gradients.engine.layout import (
    COTANGENT_BATCH,
    COTANGENT_BATCH_MINUS_ONE,
    ONE,
    STEPS,
    Layout,
)
from tbp_verify.gradients.engine.schedule import Schedule
from tbp_verify.models.architecture import Gate

# How a rule transforms a cotangent at the links that it affects. Other links pass it unchanged.
LinkMode = Literal[
    "cut",  # drop it
    "scale",  # multiply it by a per-step factor
    "diagonal",  # propagate it through the diagonal of each edge only
    "shift",  # move it to the next entry of the cotangent batch, and drop the last entry
    "expire",  # zero one entry of the cotangent batch at some steps
]


class BackwardConfig(NamedTuple):
    """The options of a backward pass on which its schedules depend."""

    link_mode: LinkMode = "cut"
    links: frozenset[str] = frozenset()
    include_losses: bool = True  # whether to add the cotangents of the tape's losses
    signals: tuple[str, ...] = ()  # the states that receive external cotangents
    record: Literal["dropped", "states", None] = None  # further cotangents to store at each step


class BackwardPlan:
    """The backward schedules of a model and a `BackwardConfig`. The attributes below are slots.

    Attributes:
        signals: The external cotangents of each state in `config.signals`.
        gate_cotangents: The cotangents of each gate's pre-activation.
        dropped_cotangents: With `record="dropped"`, the cotangents that each link drops.
        state_cotangents: With `record="states"`, the total cotangents of each state.
        carried_cotangents: The cotangent that the following step propagated to each state. A pass
            without losses or signals takes its initial cotangents here.
        factors: In "scale" mode, the factor of each step.
        entry_indices: The index in the cotangent batch to which each step's loss is added.
        reset_indices: The index in the cotangent batch that is zeroed after each step, or -1.
        diagonals: In "diagonal" mode, each edge's weights with the off-diagonal entries zeroed.
        off_diagonals: The remainder of those weights, if dropped cotangents are recorded.
    """

    def __init__(self, forward: ForwardPlan, config: BackwardConfig) -> None:
        self.forward, self.config, model = forward, config, forward.model
        states = list(model.stage_index_by_state)
        gradient_shapes = {block: forward.shapes[block] for block in model.cell_blocks}
        self.layout = layout = Layout(gradient_shapes, forward.layout)
        self._is_batched = config.link_mode in ("shift", "expire")
        self.signals = {state: forward.add_history(layout, state) for state in config.signals}
        self.gate_cotangents = {
            gate.name: layout.add_slot(forward.gate_dims[gate.name], steps=STEPS)
            for _, gate in forward.iter_stage_gates()
        }
        self.dropped_cotangents = {
            link: forward.add_history(layout, state)
            for link, state in model.links.states.items()
            if config.record == "dropped" and link in config.links
        }
        self.state_cotangents = {
            state: forward.add_history(layout, state)
            for state in states
            if config.record == "states"
        }
        self.factors = layout.add_slot(ONE, steps=STEPS)
        self.entry_indices = layout.add_slot(ONE, ONE, STEPS)
        self.reset_indices = layout.add_slot(ONE, ONE, STEPS)
        self.diagonals = self._add_masked_edge_slots(model.edges)
        self.off_diagonals = self._add_masked_edge_slots(self.dropped_cotangents)
        cut_links = config.links if config.link_mode == "cut" else ()
        linked = [state for link, state in model.links.states.items() if link not in cut_links]
        carried = dict.fromkeys(linked if config.include_losses or config.signals else states)
        self.carried_cotangents, self._current_cotangents, self._unscaled_cotangents = (
            {state: self._add_cotangent_slot(forward.source_dims[state]) for state in names}
            for names in (carried, states, carried)
        )

        self.step, self.gradient = Schedule(), Schedule()
        self._plan_step_prologue()
        for stage_index in reversed(range(len(model.stages))):
            self._plan_stage(stage_index)
        self._plan_step_epilogue()
        for stage_index, gate in forward.iter_stage_gates():
            cotangent = self.gate_cotangents[gate.name]
            self.step.zero_if_unwritten(cotangent)
            for source, block in gate.blocks.items():
                out = layout.blocks[block]
                forward.plan_gradient(self.gradient, out, source, stage_index, cotangent)

    def _add_masked_edge_slots(self, edges: Iterable[str]) -> dict[str, int]:
        if self.config.link_mode != "diagonal":
            return {}
        return {edge: self.layout.add_slot(*self.forward.shapes[edge]) for edge in edges}

    def _add_cotangent_slot(self, width: int) -> int:
        size = COTANGENT_BATCH if self._is_batched else ONE
        return self.layout.add_slot(width, cotangent_batch=size)

    def _plan_step_prologue(self) -> None:
        """Sum each state's cotangents from the following step, the loss and the signals."""
        step, current = self.step, self._current_cotangents
        for state, slot in self.carried_cotangents.items():
            step.emit_assign(current[state], kernel.COPY, slot)
        losses = self.forward.signals.items() if self.config.include_losses else ()
        for state, slot in (*losses, *self.signals.items()):
            if self._is_batched:
                step.zero_if_unwritten(current[state])
                step.emit_accumulate(current[state], kernel.COPY_TO_INDEX, slot, self.entry_indices)
            else:
                step.emit_accumulate(current[state], kernel.COPY, slot)

    def _plan_step_epilogue(self) -> None:
        """Scale or reset the cotangents for the preceding step, and store the recorded ones."""
        step = self.step
        for state, slot in self.carried_cotangents.items():
            if (unscaled := self._unscaled_cotangents[state]) in step.written:
                step.emit_accumulate(slot, kernel.SCALE, unscaled, self.factors)
            step.zero_if_unwritten(slot)
            if self.config.link_mode == "expire":
                step.emit_assign(slot, kernel.ZERO_AT_INDEX, slot, self.reset_indices)
        for state, slot in self.state_cotangents.items():
            self._plan_batch_sum(slot, self._current_cotangents[state])
        for slot in self.dropped_cotangents.values():
            step.zero_if_unwritten(slot)

    def _plan_batch_sum(self, out: int, cotangent: int) -> None:
        """Emit the sum of `cotangent` over the cotangent batch."""
        self.step.zero_if_unwritten(out)
        if cotangent in self.step.written:
            self.step.emit_accumulate(out, kernel.COPY, cotangent)

    def _plan_stage(self, stage_index: int) -> None:
        """Emit the vector-Jacobian product of one stage."""
        forward, step = self.forward, self.step
        stage, dims = forward.model.stages[stage_index], forward.stage_dims[stage_index]
        shared_by = stage.program.junctions
        gate_slots = [
            self._add_cotangent_slot(forward.gate_dims[gate.name])
            if self._is_batched
            else self.gate_cotangents[gate.name]
            for gate in stage.gates
        ]
        # The junctions of the program are in this order: gates, carries, states, the rest.
        carries = dict(enumerate(stage.carries, len(stage.gates)))
        slots = dict(enumerate(gate_slots)) | {
            junction: self._current_cotangents[state]
            for junction, state in enumerate(stage.states, len(stage.gates) + len(carries))
        }
        for junction in range(len(slots) + len(carries), len(shared_by)):
            slots[junction] = self._add_cotangent_slot(dims[shared_by[junction]])

        for target, source, instruction in reversed(stage.program.partials):
            derivative = forward.partial_derivatives[stage_index][instruction]
            if (cotangent := slots[target]) not in step.written:
                continue
            if source in carries:
                self._plan_carry(carries[source], stage_index, cotangent, derivative)
            elif (size := shared_by[source]) > shared_by[target]:
                step.emit_accumulate(slots[source], kernel.GROUP_SUM, cotangent, argument=size)
            else:
                step.emit_multiply_add(slots[source], cotangent, derivative)
        for gate, cotangent in zip(stage.gates, gate_slots, strict=True):
            if cotangent in step.written:
                self._plan_gate(gate, stage_index, cotangent)
                if self._is_batched:
                    self._plan_batch_sum(self.gate_cotangents[gate.name], cotangent)

    def _get_destination(self, link: str, state: str, stage_index: int) -> int | None:
        """Return the slot for a stage's cotangent of `state`, or None if the rule intercepts it."""
        if not self.forward.model.reads_previous_step(state, stage_index):
            return self._current_cotangents[state]
        if link not in self.config.links or self.config.link_mode == "diagonal":
            return self.carried_cotangents[state]
        return self._unscaled_cotangents[state] if self.config.link_mode == "scale" else None

    def _plan_carry(
        self, state: str, stage_index: int, cotangent: int, derivative: int | None
    ) -> None:
        link = self.forward.model.carry_links.get((stage_index, state), "")  # "" within a step
        if (out := self._get_destination(link, state, stage_index)) is not None:
            self.step.emit_multiply_add(out, cotangent, derivative)
        if link in self.dropped_cotangents:
            self.step.emit_multiply_add(self.dropped_cotangents[link], cotangent, derivative)

    def _plan_gate(self, gate: Gate, stage_index: int, cotangent: int) -> None:
        step, layout = self.step, self.layout
        for source, block in gate.blocks.items():
            if source not in self._current_cotangents:
                continue
            weights, dropped = self.forward.weights[block], cotangent
            if (out := self._get_destination(block, source, stage_index)) is not None:
                kept_weights = self.diagonals.get(block, weights)
                step.emit_accumulate(out, kernel.MATMUL, cotangent, kept_weights)
            elif self.config.link_mode == "shift":
                # carried[1:] += cotangent[:-1] @ weights, and cotangent[-1] is dropped.
                step.zero_if_unwritten(carried := self.carried_cotangents[source])
                out = layout.add_batch_view(carried, COTANGENT_BATCH_MINUS_ONE, offset=ONE)
                step.written.add(out)
                kept = layout.add_batch_view(cotangent, COTANGENT_BATCH_MINUS_ONE)
                step.emit_accumulate(out, kernel.MATMUL, kept, weights)
                dropped = layout.add_batch_view(cotangent, ONE, offset=COTANGENT_BATCH_MINUS_ONE)
            if block in self.dropped_cotangents:
                weights = self.off_diagonals.get(block, weights)
                step.emit_assign(self.dropped_cotangents[block], kernel.MATMUL, dropped, weights)


get_backward_plan = lru_cache(256)(BackwardPlan)
