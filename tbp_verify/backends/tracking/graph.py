"""The structure of an autograd graph that contains gates."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tbp_verify.backends import torch_internals
from tbp_verify.backends.tracking.gates import ANCHOR, Gate, get_gate

type Node = Any


def get_next_sequence_number() -> int:
    """Return a number above that of every autograd node so far, and below every later one."""
    return int(torch.autograd._get_sequence_nr())


def get_parents(node: Node) -> list[Node]:
    """Return the nodes to which `node` passes its cotangents."""
    return [parent for parent, _ in node.next_functions if parent is not None]


def find_leaves(roots: Iterable[Node]) -> list[Tensor]:
    """Return the leaves that a backward pass from `roots` reaches, with every gate closed."""
    pending = list(roots)
    visited, leaves = set(pending), []
    while pending:
        node = pending.pop()
        if (leaf := getattr(node, "variable", None)) is not None and leaf is not ANCHOR:
            leaves.append(leaf)
        for parent in get_parents(node):
            if parent not in visited:
                visited.add(parent)
                pending.append(parent)
    return leaves


class GateGraph:
    """The nodes that the losses reach when every gate is open.

    Args:
        roots: The nodes of the losses.
        boundaries: The sequence number at the start of the recording, and after each iteration.
        parameters: The trained tensors. A set of them is a bit mask.

    Attributes:
        nodes: In the order of their creation. Nodes from before the recording are left out.
        parents: The inputs of each node, without leaves. An inlet has none.
        gates: The gate of each inlet.
        local_origin: The last iteration that applied a parameter upstream of a node, with every
            gate closed; -1 if there is none.
        origin: The same with every gate open.
        last_use: The last iteration that combines a node's value with parameters or in a loss.
        is_used_directly: Whether that happens with every gate closed.
        is_differentiated: Whether the script's own backward passes reach a node.
        parameter_masks: The parameters upstream of a node, with every gate closed.
        applied_masks: The parameters that are operands of a node, for each node that has some.
    """

    def __init__(
        self, roots: Sequence[Node], boundaries: Sequence[int], parameters: Collection[Tensor]
    ) -> None:
        self.parents: dict[Node, list[Node]] = {}
        self.gates: dict[Node, Gate] = {}
        self._boundaries = boundaries
        self._bits = {id(parameter): 1 << index for index, parameter in enumerate(parameters)}
        self._shape_masks: dict[tuple[int, ...], int] = defaultdict(int)
        for parameter in parameters:
            self._shape_masks[_sort_shape(parameter.shape)] |= self._bits[id(parameter)]
        input_masks = self._collect_nodes(roots)
        self.nodes = sorted(self.parents, key=torch_internals.get_sequence_number)
        self._propagate_forward(input_masks)
        self._propagate_backward(set(roots))

    def _collect_nodes(self, roots: Sequence[Node]) -> dict[Node, int]:
        """Fill `parents` and `gates`, and return the parameters that are inputs of each node."""
        pending, input_masks = list(roots), dict[Node, int]()
        while pending:
            if (node := pending.pop()) in self.parents:
                continue
            self.parents[node], input_masks[node] = [], 0
            if gate := get_gate(node):
                self.gates[node] = gate
                pending.append(gate.outlet.grad_fn)
            for parent in get_parents(node):
                if (leaf := getattr(parent, "variable", None)) is not None:
                    input_masks[node] |= self._bits.get(id(leaf), 0)
                elif torch_internals.get_sequence_number(parent) >= self._boundaries[0]:
                    self.parents[node].append(parent)
                    pending.append(parent)
        return input_masks

    def _propagate_forward(self, input_masks: dict[Node, int]) -> None:
        self.local_origin: dict[Node, int] = {}
        self.origin: dict[Node, int] = {}
        self.parameter_masks: dict[Node, int] = {}
        self.applied_masks: dict[Node, int] = {}
        weight_masks: dict[Node, int] = {}  # of a parameter's transpose, cast or activation
        for node in self.nodes:
            parents, upstream = self.parents[node], input_masks[node]
            own = self._get_iteration(node) if upstream else -1
            self.local_origin[node] = max([own, *(self.local_origin[p] for p in parents)])
            self.origin[node] = max([own, *(self.origin[p] for p in self.get_open_parents(node))])
            applied = upstream
            for parent in parents:
                upstream |= self.parameter_masks[parent]
                applied |= weight_masks.get(parent, 0)
            self.parameter_masks[node] = upstream
            if (
                applied
                and all(p in weight_masks for p in parents)
                and applied & self.get_shape_mask(node)
            ):
                weight_masks[node] = applied
            elif applied:
                self.applied_masks[node] = applied

    def _propagate_backward(self, roots: set[Node]) -> None:
        self.last_use = dict.fromkeys(self.nodes, -1)
        self.is_used_directly = dict.fromkeys(self.nodes, False)
        self.is_differentiated = {node: node in roots for node in self.nodes}
        for node in reversed(self.nodes):
            if self.parameter_masks[node] or node in roots:
                self.last_use[node], self.is_used_directly[node] = self._get_iteration(node), True
            for parent in self.get_open_parents(node):
                self.last_use[parent] = max(self.last_use[parent], self.last_use[node])
            for parent in self.parents[node]:
                self.is_used_directly[parent] |= self.is_used_directly[node]
                self.is_differentiated[parent] |= self.is_differentiated[node]

    def get_shape_mask(self, node: Node) -> int:
        """Return the parameters that have the shape of the node's output, in any order of axes."""
        shape = torch_internals.get_output_metadata(node)[0].shape
        return self._shape_masks.get(_sort_shape(shape), 0)

    def _get_iteration(self, node: Node) -> int:
        return bisect_right(self._boundaries, torch_internals.get_sequence_number(node)) - 1

    def get_outlet(self, inlet: Node) -> Node:
        return self.gates[inlet].outlet.grad_fn

    def get_open_parents(self, node: Node) -> list[Node]:
        return [self.get_outlet(node)] if node in self.gates else self.parents[node]


def _sort_shape(shape: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(size for size in shape if size != 1))
