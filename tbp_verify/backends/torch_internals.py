"""The private APIs of PyTorch that the package uses. Each has a test that fails if it goes."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
lazy from torch._functorch import config as functorch_config


def get_sequence_number(node: Node) -> int:
    """Return the node's position in the order in which this thread created its nodes."""
    return int(node._sequence_nr())


def get_leaf_tensor(node: Node | None) -> Tensor | None:
    """Return the tensor whose gradient the node accumulates, or None for any other node."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None  # type: ignore[union-attr]


def get_output_metadata(node: Node) -> list[Any]:
    """Return the `shape`, `dtype` and `device` of each output of the node's forward operation."""
    return list(node._input_metadata)


def get_saved_indices(node: Node) -> list[Any]:
    """Return the attributes in which a selection, such as `max` or `sort`, may save its indices."""
    return [getattr(node, name, None) for name in ("_saved_indices", "_saved_result1")]


def is_custom_function(node: Node) -> bool:
    """Return whether the node belongs to a `torch.autograd.Function`."""
    return isinstance(node, BackwardCFunction)


def get_gradient_hooks(tensor: Tensor) -> dict[int, Callable[[Tensor], Any]]:
    """Return the hooks of `tensor.register_hook`. Assigning to an entry replaces that hook."""
    return tensor._backward_hooks or {}


def get_rnn_weight_names(module: nn.RNNBase) -> set[str]:
    """Return the names of the weights that the module passes to its kernel."""
    return {name for layer in module._all_weights for name in layer}


def get_saved_buffers(attributes: dict[str, Any]) -> dict[str, Tensor]:
    """Return the buffers in `attributes`, which is a copy of `vars(module)`."""
    return dict(attributes.get("_buffers", {}))


def is_compiler_loaded() -> bool:
    """Return whether `torch.compile` may be in use, without the seconds that loading it takes."""
    return "torch._dynamo" in sys.modules


def disable_buffer_donation() -> Any:
    """Return a context in which a compiled backward pass may run with `retain_graph=True`."""
    return functorch_config.patch(donated_buffer=False)


def has_step_pre_hooks(optimizer: Optimizer) -> bool:
    """Return whether a hook was added with `register_step_pre_hook`."""
    return bool(getattr(optimizer, "_optimizer_step_pre_hooks", None))


def has_replaced_step(optimizer: Optimizer) -> bool:
    """Return whether anything but a learning rate scheduler has assigned to `optimizer.step`."""
    step = vars(optimizer).get("step")
    return step is not None and not hasattr(step, "_wrapped_by_lr_sched")


def get_attributes_without_hooks(optimizer: Optimizer) -> dict[str, Any]:
    """Return the optimizer's attributes, without a wrapper of `step` and without post-hooks."""
    attributes = {name: value for name, value in vars(optimizer).items() if name != "step"}
    return attributes | {"_optimizer_step_post_hooks": {}}
