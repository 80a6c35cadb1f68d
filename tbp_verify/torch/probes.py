"""Numerical probes of one autograd node. A direct call of a node runs no backward hook."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from optree import tree_map
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from tbp_verify.backends.torch_internals import (
    TorchDispatchMode,
    get_output_metadata,
    is_custom_function,
)

type Edge = tuple[Node, int]  # identifies a tensor by its grad_fn and output_nr


class SubstituteTensors(TorchDispatchMode):  # type: ignore[misc]
    """Pass `substitute(tensor)` to each operator, so a node can be probed at other saved values."""

    def __init__(self, substitute: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._substitute = substitute

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = tree_map(lambda x: self._substitute(x) if torch.is_tensor(x) else x, args)
        return operator(*args, **kwargs or {})


class _RejectAccumulation(TorchFunctionMode):  # type: ignore[misc]
    """Keep a probed backward function from adding to the `.grad` of any parameter."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.backward, torch.autograd.backward):
            raise RuntimeError("it calls backward(), as a checkpoint with use_reentrant=True does")
        return function(*args, **kwargs or {})


def get_outputs(node: Node) -> list[Edge]:
    """Return the edge of each tensor that `node`'s forward function returned."""
    return [(node, index) for index in range(len(get_output_metadata(node)))]


def get_shape(edge: Edge) -> list[int]:
    """Return the shape of the tensor at `edge`."""
    return list(get_output_metadata(edge[0])[edge[1]].shape)


def sample_tensor(edge: Edge) -> Tensor:
    """Return positive random values with the shape, dtype and device of the tensor at `edge`."""
    metadata = get_output_metadata(edge[0])[edge[1]]
    return torch.randn(metadata.shape, dtype=metadata.dtype, device=metadata.device).exp()


def find_nonzero(tensor: Tensor) -> NDArray[np.bool]:
    """Return which entries are neither zero nor NaN."""
    return np.asarray((tensor.abs() > 0).cpu())


def compute_vjps(
    node: Node, cotangents: dict[Edge, Tensor], inputs: list[Edge]
) -> list[tuple[Edge, Tensor]]:
    """Return the cotangent of each of `inputs`. Outputs missing from `cotangents` get zero."""
    outputs = get_outputs(node)
    if is_custom_function(node):
        with _RejectAccumulation():
            results = node.apply(*(cotangents.get(x, 0 * sample_tensor(x)) for x in outputs))
        results = results if isinstance(results, tuple | list) else [results]
        results = [x for x, needed in zip(results, node.needs_input_grad, strict=False) if needed]
        edges = [edge for edge in node.next_functions if edge[0]]
    else:
        results, edges = node(*map(cotangents.get, outputs)), node.next_functions
        results = results if isinstance(results, tuple) else [results]
    return [
        (edge, result.sum_to_size(get_shape(edge)))
        for edge, result in zip(edges, results, strict=True)
        if edge in inputs and result is not None
    ]
