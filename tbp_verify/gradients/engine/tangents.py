"""Forward-mode differentiation: the tangents of the states along a parameter direction."""

from functools import lru_cache

from tbp_verify.core.arrays import Blocks
from tbp_verify.gradients.engine import kernel
from tbp_verify.gradients.engine.forward_plan import ForwardPlan
from tbp_verify.gradients.engine.layout import STEPS, Layout
from tbp_verify.gradients.engine.schedule import Schedule, Workspace
from tbp_verify.gradients.engine.sized_model import SizedModel
from tbp_verify.gradients.engine.tape import Tape


class _TangentPlan:
    """The schedules of a Jacobian-vector product. The layout's blocks hold the direction."""

    def __init__(self, forward: ForwardPlan) -> None:
        self.forward, model = forward, forward.model
        slots, transposed = forward.layout.slots, forward.transposed_weights
        direction = {block: slots[transposed[block]] for block in model.cell_blocks}
        self.layout = Layout(direction, forward.layout)
        self.tangents_before, self.tangents_after = forward.add_state_histories(self.layout)
        self.precompute, self.step = Schedule(), Schedule()
        for stage_index in range(len(model.stages)):
            self._plan_stage(stage_index)

    def _plan_stage(self, stage_index: int) -> None:
        forward, layout, step = self.forward, self.layout, self.step
        stage, dims = forward.model.stages[stage_index], forward.stage_dims[stage_index]
        shared_by, partials = stage.program.junctions, stage.program.partials

        def get_tangent_slot(state: str) -> int:
            is_previous = forward.model.reads_previous_step(state, stage_index)
            return self.tangents_before[state] if is_previous else self.tangents_after[state]

        # One slot per junction of the program, in its order: gates, carries, states, the rest.
        slots = [layout.add_slot(forward.gate_dims[gate.name], steps=STEPS) for gate in stage.gates]
        step.written.update(slots)
        for gate, slot in zip(stage.gates, slots, strict=True):
            for source, block in gate.blocks.items():
                forward.plan_term(self.precompute, slot, source, stage_index, layout.blocks[block])
                if source in self.tangents_after:
                    weights = forward.transposed_weights[block]
                    step.emit_accumulate(slot, kernel.MATMUL, get_tangent_slot(source), weights)
        slots += map(get_tangent_slot, stage.carries)
        slots += [self.tangents_after[state] for state in stage.states]
        slots += [layout.add_slot(dims[group_size]) for group_size in shared_by[len(slots) :]]
        targets = {partial.target for partial in partials}
        for junction in range(len(stage.gates) + len(stage.carries), len(slots)):
            if junction not in targets:
                step.zero_if_unwritten(slots[junction])
        for target, origin, instruction in partials:
            if (group_size := shared_by[origin]) > shared_by[target]:
                step.emit_assign(slots[target], kernel.REPEAT, slots[origin], argument=group_size)
            else:
                derivative = forward.partial_derivatives[stage_index][instruction]
                step.emit_multiply_add(slots[target], slots[origin], derivative)


_get_tangent_plan = lru_cache(64)(_TangentPlan)


def count_tangent_floats(sized_model: SizedModel) -> int:
    """Return the number of floats that `compute_state_tangents` allocates."""
    return sized_model.get_allocation(_get_tangent_plan(sized_model.forward).layout).float_count


def compute_state_tangents(tape: Tape, direction: Blocks) -> Blocks:
    """Return each state's (T, B, units) tangent before each step. Omitted blocks are zero."""
    plan, params = _get_tangent_plan(tape.forward), tape.case.params
    workspace = Workspace(tape.sized_model.get_allocation(plan.layout), tape.workspace)
    for block, slot in plan.layout.blocks.items():
        transposed = workspace[slot].reshape(params[block].T.shape)
        transposed[:] = direction[block].T if block in direction else 0
    for slot in plan.tangents_before.values():
        workspace.get_history(slot)[0] = 0
    workspace.run_batched(plan.precompute)
    workspace.run_forward(plan.step)
    return {state: workspace.get_history(slot)[:-1] for state, slot in plan.tangents_before.items()}
