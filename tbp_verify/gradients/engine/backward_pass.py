"""Execution of a backward plan on a tape, under one rule."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tbp_verify.core.arrays import Array, Blocks
from tbp_verify.core.rules import Cut, Full, LinkRule, Links, Order, Rule, Snap1, Tbp, Tbptt
from tbp_verify.gradients.engine.backward_plan import BackwardConfig, LinkMode, get_backward_plan
from tbp_verify.gradients.engine.layout import BATCH
from tbp_verify.gradients.engine.schedule import Workspace
from tbp_verify.gradients.engine.sized_model import SizedModel
from tbp_verify.gradients.engine.tape import Tape


def _translate_rule(rule: Rule, links: Links, steps: int) -> tuple[LinkMode, frozenset[str], int]:
    """Return the link mode, the affected links and the cotangent batch size of `rule`."""
    match rule:
        case Tbp() | Full() | Cut():
            return "cut", rule.get_affected_links(links), 1
        case LinkRule():
            return "scale", rule.get_affected_links(links), 1
        case Snap1():
            return "diagonal", links.require_edges(rule.name), 1
        case Order(max_crossings=max_crossings) if steps > rule.max_exact_length:
            return "shift", links.require_edges(rule.name), max_crossings + 1
        case Tbptt(stride=stride, reach=reach) if steps > rule.max_exact_length:
            # The blocks of losses that reach step 0 never expire, so they share one batch entry.
            expiring_count = math.ceil(steps / stride) - reach // stride
            return "expire", frozenset(), min(expiring_count + 1, math.ceil(reach / stride))
    assert isinstance(rule, Order | Tbptt), rule
    return "cut", frozenset(), 1


class BackwardPass:
    """The backward pass of one rule, for cases of one model and size.

    Args:
        sized_model: The model and the sizes.
        rule: A `LinkRule`, `Tbptt`, `Order` or `Snap1`.
        links: Overrides the links that `rule` affects.
        **options: The remaining fields of `BackwardConfig`.
    """

    def __init__(
        self,
        sized_model: SizedModel,
        rule: Rule,
        links: frozenset[str] | None = None,
        **options: Any,
    ) -> None:
        self.sized_model, self.rule, forward = sized_model, rule, sized_model.forward
        link_mode, affected_links, self.cotangent_batch_size = _translate_rule(
            rule, forward.model.links, sized_model.steps
        )
        config = BackwardConfig(link_mode, affected_links if links is None else links, **options)
        self.plan = get_backward_plan(forward, config)

    @property
    def factors(self) -> Array:
        """The factor by which a `LinkRule` scales the cotangents at each step."""
        assert isinstance(self.rule, LinkRule)
        return np.array(self.rule.get_factors(self.sized_model.steps))

    def count_floats(self, batched_steps: int | None = None) -> int:
        """Return the peak float count, with the temporaries of a BLAS product and an edge mask."""
        batch_size = self.cotangent_batch_size
        allocation = self.sized_model.get_allocation(self.plan.layout, batch_size, batched_steps)
        max_width = max(self.sized_model.widths[1:])
        mask_size = 4 * max_width**2 if self.plan.diagonals else 0
        return allocation.float_count + batch_size * allocation.sizes[BATCH] * max_width + mask_size

    def _create_workspace(self, tape: Tape, batched_steps: int | None = None) -> Workspace:
        plan, case, batch_size = self.plan, tape.case, self.cotangent_batch_size
        allocation = self.sized_model.get_allocation(plan.layout, batch_size, batched_steps)
        workspace = Workspace(allocation, tape.workspace)
        for edge, slot in plan.diagonals.items():
            weights = case.params[edge]
            diagonal = weights * case.model.make_diagonal_mask(edge, weights.shape)
            workspace[slot][:] = diagonal.ravel()
            if edge in plan.off_diagonals:
                workspace[plan.off_diagonals[edge]][:] = (weights - diagonal).ravel()
        if plan.config.link_mode == "scale":
            factors = workspace[plan.factors].reshape(-1, case.batch)
            factors[:] = self.factors[: len(factors), None]
        for slot in plan.carried_cotangents.values():
            workspace[slot].fill(0)
        return workspace

    def propagate_cotangents(self, tape: Tape, signals: Blocks | None = None) -> Workspace:
        """Run the pass. The `vector` of the result is the gradient of the cell's blocks."""
        plan, workspace = self.plan, self._create_workspace(tape)
        for state, signal in (tape.case.signals if signals is None else signals).items():
            workspace[plan.signals[state]][:] = signal.ravel()
        if plan.config.link_mode == "shift":
            workspace[plan.entry_indices].fill(0)
        elif plan.config.link_mode == "expire":
            self._fill_batch_indices(workspace[plan.entry_indices], workspace[plan.reset_indices])
        workspace.run_reverse(plan.step)
        workspace.run_batched(plan.gradient)
        return workspace

    def _fill_batch_indices(self, entry_indices: Array, reset_indices: Array) -> None:
        """Assign each block of losses an entry of the cotangent batch, used as a ring buffer."""
        assert isinstance(self.rule, Tbptt)
        steps, stride, reach = len(entry_indices), self.rule.stride, self.rule.reach
        untruncated_count = reach // stride
        # The blocks that reach step 0 use entry 0, and the n-th block after them uses entry n.
        block_numbers = np.maximum(0, np.arange(steps) // stride - untruncated_count + 1)
        entry_indices[:] = block_numbers % self.cotangent_batch_size
        first_steps = np.arange(untruncated_count * stride, steps, stride)
        reset_indices.fill(-1)
        reset_indices[first_steps + stride - reach] = entry_indices[first_steps]

    def split_by_lag(self, tape: Tape, max_lags: NDArray[np.intp]) -> Iterator[Array]:
        """Propagate the cotangents of all losses as one batch, one lag at a time.

        Args:
            tape: The forward pass. This pass must have no losses and no signals of its own.
            max_lags: For each step, the last lag at which the cotangent of its loss is kept.

        Yields:
            The cell's gradient at lag 0, 1, ..., T - 1.
        """
        plan, case = self.plan, tape.case
        cotangents = {
            state: np.zeros((self.cotangent_batch_size, case.steps, *value.shape))
            for state, value in case.state.items()
        }
        for state, slot in tape.forward.signals.items():
            cotangents[state][0] += tape.workspace.get_history(slot)
        for state, signal in case.signals.items():
            cotangents[state][0] += signal
        for lag in range(case.steps):
            workspace = self._create_workspace(tape, batched_steps=case.steps - lag)
            expired = np.flatnonzero(max_lags[lag:] < lag)
            for state, slot in plan.carried_cotangents.items():
                carried = workspace[slot].reshape(cotangents[state].shape)
                carried[:] = cotangents[state]
                carried[:, expired] = 0
                cotangents[state] = carried[:, 1:]  # a view, which `plan.step` updates
            workspace.run_batched(plan.step)
            workspace.run_batched(plan.gradient)
            yield workspace.vector
