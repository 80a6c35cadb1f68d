"""Test numerically whether a loss is a sum of terms that each depend on one time step.

A Hessian probe misses a loss that is linear after the steps are mixed, so this traces the steps
that every intermediate entry depends on. Each step has a bitmask with half of its bits set, and an
entry's mask is the union over its steps. An entry with more bits set is *mixed*. One probe per bit
thus finds a dependency between any two steps, by comparison with exact zero.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from functools import partial
from graphlib import TopologicalSorter
from itertools import accumulate, combinations, count, islice
from math import comb, prod
from operator import mul

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import Node

from tbp_verify.backends.torch_internals import get_saved_indices, is_custom_function
from tbp_verify.torch.probes import (
    Edge,
    SubstituteTensors,
    compute_vjps,
    find_nonzero,
    get_outputs,
    get_shape,
    sample_tensor,
)

type Mask = NDArray[np.uint32]
type Graph = dict[Node, list[Edge]]

_PERTURBATION = 1e4  # beyond the kink of a piecewise linear loss, and finite in float16
_SIGN_SAMPLE_COUNT = 8


def trace_graph(source: Node | None, roots: Iterable[Node]) -> Graph:
    """Return the nodes from `source` to `roots` in forward order, with the edges between them."""
    parents: dict[Node, list[Node]] = {}
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in parents:
            parents[node] = [parent for parent, _ in node.next_functions if parent]
            pending += parents[node]
    graph: Graph = {}
    for node in TopologicalSorter(parents).static_order():
        if (edges := [edge for edge in node.next_functions if edge[0] in graph]) or node is source:
            graph[node] = edges
    return graph


class SeparabilityTest:
    """One test of a retained graph. `step_indices` gives the step of each entry of its source."""

    def __init__(self, graph: Graph, step_indices: list[Tensor], batch_size: int) -> None:
        step_count = 1 + int(step_indices[0].max())
        self._hamming_weight = next(n for n in count(1) if comb(2 * n, n) >= step_count)
        self._bits = [1 << index for index in range(2 * self._hamming_weight)]
        codes = np.fromiter(
            map(sum, combinations(self._bits, self._hamming_weight)), np.uint32, step_count
        )
        source = next(iter(graph))
        self._masks = {(source, n): codes[steps.numpy()] for n, steps in enumerate(step_indices)}
        self._graph, self._codes, self._batch_size = graph, codes, batch_size
        self._use_counts = Counter(edge for edges in graph.values() for edge in edges)

    def find_violation(self) -> str | None:
        """Describe the first node that couples steps or cannot be tested, if there is one."""
        for node in islice(self._graph, 1, None):
            outputs = get_outputs(node)
            outputs = [edge for edge in outputs if edge in self._use_counts] or outputs
            try:
                self._masks |= self._propagate_masks(node, outputs)
                is_mixed = any(self._is_mixed(self._masks[edge]).any() for edge in outputs)
                if is_mixed and not self._is_partial_sum(node, outputs):
                    return f"{node.name()} couples time steps, or cannot be shown not to"
                if any(self._is_shifted(self._masks[edge]) for edge in outputs):
                    return f"{node.name()} shifts the sequence in time"
            except Exception as error:  # a custom backward function can raise anything
                return f"{node.name()} cannot be tested: {error}"
        return None

    def _is_mixed(self, mask: Mask) -> NDArray[np.bool]:
        return np.bitwise_count(mask) > self._hamming_weight

    def _is_shifted(self, mask: Mask) -> bool:
        """Test whether an axis of the sequence's length holds the steps at a constant offset."""
        for axis in np.flatnonzero(np.equal(mask.shape, len(self._codes))):
            rows = np.bitwise_or.reduce(np.moveaxis(mask, axis, 0).reshape(len(self._codes), -1), 1)
            if len(used := np.flatnonzero(rows)) > 1:
                offset = used[0] - np.argmax(self._codes == rows[used[0]])
                if offset and (np.roll(self._codes, offset) == rows)[used].all():
                    return True
        return False

    def _propagate_masks(self, node: Node, outputs: list[Edge]) -> dict[Edge, Mask]:
        """Return a mask for each output. It is the union of all inputs where no probe applies."""
        unions = [np.bitwise_or.reduce(self._masks[edge], None) for edge in self._graph[node]]
        union = np.bitwise_or.reduce(unions)
        is_mixed = self._is_mixed(union)
        if not is_custom_function(node):  # whose double backward can be silently zero
            with suppress(RuntimeError):  # a fused kernel has none
                return self._probe_with_jvps(node, outputs, self._bits if is_mixed else [union])
        masks = self._probe_with_vjps(node, outputs) if is_mixed else None
        return masks or {edge: np.full(get_shape(edge), union) for edge in outputs}

    def _probe_with_jvps(
        self, node: Node, outputs: list[Edge], bits: list[int]
    ) -> dict[Edge, Mask]:
        """Find the entries that each bit reaches, by differentiating the VJP in its cotangent."""
        saved = get_saved_indices(node)
        has_indices = any(isinstance(x, Tensor) and x.dtype == torch.int64 for x in saved)

        def tie_values(tensor: Tensor) -> Tensor:
            if has_indices and tensor.dtype == torch.int64:
                return torch.zeros_like(tensor)
            is_traced = tensor.grad_fn is node or (tensor.grad_fn, tensor.output_nr) in self._masks
            return torch.full_like(tensor, 0.5) if is_traced else tensor

        cotangents = {edge: sample_tensor(edge).requires_grad_() for edge in outputs}
        masks = {edge: np.zeros(get_shape(edge), np.uint32) for edge in outputs}
        # A maximum has no derivative in the entries that it rejects, so probe it at a tie too.
        for mode in (nullcontext(), SubstituteTensors(tie_values)):
            with mode, torch.enable_grad():
                edges, vjps = zip(*compute_vjps(node, cotangents, self._graph[node]), strict=True)
            directions = [sample_tensor(edge) for edge in edges]
            for bit in bits:
                tangents = [
                    direction * _test_bit(self._masks[edge], bit, direction)
                    for edge, direction in zip(edges, directions, strict=True)
                ]
                with mode:
                    jvps = torch.autograd.grad(
                        vjps, list(cotangents.values()), tangents, retain_graph=True
                    )
                for mask, jvp in zip(masks.values(), jvps, strict=True):
                    mask |= find_nonzero(jvp) * np.uint32(bit)
            if not has_indices and all(vjp.all() for vjp in vjps):
                break
        return masks

    def _probe_with_vjps(self, node: Node, outputs: list[Edge]) -> dict[Edge, Mask] | None:
        """Return masks in the row order of the first input, if first-order probes confirm them."""
        inputs, masks = self._graph[node], {}
        source = self._masks[inputs[0]]
        for edge in outputs:
            shape = get_shape(edge)
            for row_count in accumulate(shape, mul):
                if source.size % row_count == 0:
                    rows = np.bitwise_or.reduce(source.reshape(row_count, -1), axis=1)
                    if not self._is_mixed(rows).any():
                        masks[edge] = rows.repeat(prod(shape) // row_count).reshape(shape)
                        break
            else:
                return None
        for bit in self._bits:
            cotangents = {edge: sample_tensor(edge) for edge in outputs}
            for edge, cotangent in cotangents.items():
                cotangent *= ~_test_bit(masks[edge], bit, cotangent)
            for edge, vjp in compute_vjps(node, cotangents, inputs):
                if vjp[_test_bit(self._masks[edge], bit, vjp)].any():
                    return None
        return masks

    def _is_partial_sum(self, node: Node, outputs: list[Edge]) -> bool:
        """Test whether a node with mixed outputs only adds up per-step terms, each of them once."""
        inputs = [self._masks[edge] for edge in self._graph[node]]
        keeps_time_axis = any(self._has_time_axis(self._masks[edge]) for edge in outputs)
        is_unary_in_sums = len(inputs) == 1 and self._is_mixed(inputs[0]).any()
        combines_sums = is_unary_in_sums or all(mask.size == 1 for mask in inputs)
        return (
            not is_custom_function(node)
            and all(self._use_counts[edge] <= 1 for edge in outputs)
            and (combines_sums or not keeps_time_axis)
            and self._is_reduction(node, outputs)
            and self._has_separable_vjp(node, outputs)
        )

    def _has_time_axis(self, mask: Mask) -> bool:
        """Test whether entries of the same sequence depend on different sets of steps."""
        has_batch_axis = mask.shape.count(self._batch_size) == 1
        rows = (
            np.moveaxis(mask, mask.shape.index(self._batch_size), 0) if has_batch_axis else [mask]
        )
        return any(np.count_nonzero(np.unique(row)) > 1 for row in rows)

    def _is_reduction(self, node: Node, outputs: list[Edge]) -> bool:
        """Test whether each input entry reaches at most one output entry."""
        # If so, the signs of the cotangent do not affect the magnitudes of the VJP.
        cotangents = {edge: sample_tensor(edge) for edge in outputs}
        expected = compute_vjps(node, cotangents, self._graph[node])
        for _ in range(
            _SIGN_SAMPLE_COUNT if any(x.numel() > 1 for x in cotangents.values()) else 0
        ):
            signed = {edge: x * torch.randn_like(x).sign() for edge, x in cotangents.items()}
            actual = compute_vjps(node, signed, self._graph[node])
            for (_, expected_vjp), (_, actual_vjp) in zip(expected, actual, strict=True):
                if find_nonzero(actual_vjp.abs() - expected_vjp.abs()).any():
                    return False
        return True

    def _has_separable_vjp(self, node: Node, outputs: list[Edge]) -> bool:
        """Perturb the saved values of some steps, and test that no other step's VJP changes."""
        cotangents = {edge: sample_tensor(edge) for edge in outputs}

        def perturb_tensor(bit: int, tensor: Tensor) -> Tensor:
            if (mask := self._masks.get((tensor.grad_fn, tensor.output_nr))) is None:
                return tensor
            # A mixed entry has over half of the bits, so it is perturbed in both directions.
            value = _PERTURBATION * (-1) ** bit.bit_length()
            return tensor.masked_fill(_test_bit(mask, bit, tensor), value)

        def compute_perturbed_vjps(bit: int) -> list[tuple[Edge, Tensor]]:
            with SubstituteTensors(partial(perturb_tensor, bit)):
                return compute_vjps(node, cotangents, self._graph[node])

        expected = compute_perturbed_vjps(0)
        for bit in self._bits:
            for (edge, expected_vjp), (_, actual_vjp) in zip(
                expected, compute_perturbed_vjps(bit), strict=True
            ):
                mask = self._masks[edge]
                has_changed = np.asarray(
                    (~actual_vjp.isclose(expected_vjp, 0, 0, equal_nan=True)).cpu()
                )
                if (has_changed & (mask != 0) & (self._is_mixed(mask) | (mask & bit == 0))).any():
                    return False
        return True


def _test_bit(mask: Mask, bit: int, like: Tensor) -> Tensor:
    return torch.as_tensor(mask & bit != 0, device=like.device)
