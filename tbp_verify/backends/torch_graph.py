"""Finds what the autograd graph of a recording includes besides the call that made it."""

from typing import Any

import torch
from torch.autograd.graph import Node

from tbp_verify.backends.autodiff import GraphInspector
from tbp_verify.backends.torch_internals import get_leaf_tensor, get_sequence_number


def _get_next_sequence_number() -> int:
    return get_sequence_number(torch.empty(0, device="cpu", requires_grad=True).clone().grad_fn)


class TorchGraphInspector(GraphInspector):
    """Uses the sequence numbers of nodes as graph positions."""

    def __init__(self) -> None:
        super().__init__()
        self.positions = [_get_next_sequence_number()]

    def inspect_record(self, record: Any, shared_nodes: set[Any]) -> bool:
        call_start = self.positions[-1]
        self.positions.append(_get_next_sequence_number())
        # The initial state is recorded before the first call.
        first_call_end = self.positions[2] if len(self.positions) > 2 else call_start
        nodes: list[Node] = record.get_result_nodes()
        visited: set[Node] = set()
        while nodes:
            if (node := nodes.pop()) in visited or node in shared_nodes:
                continue
            position = get_sequence_number(node)
            if first_call_end < position < call_start:
                return True
            (shared_nodes if position < call_start else visited).add(node)
            for parent, _ in node.next_functions:
                if (leaf := get_leaf_tensor(parent)) is not None:
                    self.first_uses[id(leaf)] = min(
                        position, self.first_uses.get(id(leaf), position)
                    )
                elif parent is not None:
                    nodes.append(parent)
        return False
