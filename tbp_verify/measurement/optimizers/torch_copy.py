"""Float64 copies of PyTorch optimizers, on the CPU."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from tbp_verify.backends.arrays import get_epsilon, to_numpy
from tbp_verify.backends.torch_internals import (
    get_attributes_without_hooks,
    has_replaced_step,
    has_step_pre_hooks,
)
from tbp_verify.core.arrays import Blocks
from tbp_verify.core.errors import InputError, describe_exception
from tbp_verify.core.trees import Tree
from tbp_verify.measurement.optimizers.response import OptimizerCopy, validate_weights_unchanged


def prepare_torch_copies(
    optimizers: Sequence[Optimizer], weights: Mapping[str, Any], values: Mapping[str, Any]
) -> Callable[[], OptimizerCopy]:
    """Return a function that copies `optimizers`, whose `weights` must equal `values`."""
    for optimizer in optimizers:
        if has_replaced_step(optimizer) or has_step_pre_hooks(optimizer):
            raise InputError(
                f"optimizer: this {type(optimizer).__name__} has a step pre-hook or a replaced "
                "step method, which cannot run on a copy; remove it during measure"
            )
    parameter_ids = {
        id(p)
        for optimizer in optimizers
        for group in optimizer.param_groups
        for p in group["params"]
    }
    current = {name: weight for name, weight in weights.items() if id(weight) in parameter_ids}
    validate_weights_unchanged(current, values)
    return partial(_TorchCopy, optimizers, current)


def _copy_optimizer(optimizer: Optimizer, memo: dict[int, Any]) -> Optimizer:
    """Deep-copy `optimizer` with the attributes of a subclass, which `deepcopy` would drop."""
    clone = memo[id(optimizer)] = object.__new__(type(optimizer))
    # A scheduler's wrapper and a post-hook would act on the user's objects.
    attributes = get_attributes_without_hooks(optimizer)
    try:
        vars(clone).update(copy.deepcopy(attributes, memo))
    except Exception as error:
        raise InputError(
            f"optimizer: this {type(optimizer).__name__} cannot be copied "
            f"({describe_exception(error)}); pass the optimizer that it wraps, or each weight's "
            "factor in a tree like params"
        ) from error
    return clone


class _TorchCopy:
    @torch.inference_mode(False)  # type: ignore[untyped-decorator]
    def __init__(self, optimizers: Sequence[Optimizer], weights: Mapping[str, Tensor]) -> None:
        contents = [
            (optimizer.param_groups, list(optimizer.state.values())) for optimizer in optimizers
        ]
        memo = {
            id(leaf): torch.from_numpy(to_numpy(leaf)).requires_grad_(leaf.requires_grad)
            for leaf in Tree(contents, "").leaves.values()
            if torch.is_tensor(leaf) and get_epsilon(leaf)
        }
        self._weights = {name: memo[id(weight)] for name, weight in weights.items()}
        self._values = {name: weight.detach().clone() for name, weight in self._weights.items()}
        self._optimizers = [_copy_optimizer(optimizer, memo) for optimizer in optimizers]
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        # A schedule may have brought every rate to 0, and only their ratios count.
        has_schedule_ended = not any(group.get("lr") for group in groups)
        for group in groups:
            group["capturable"] = False  # requires an accelerator
            group["weight_decay"] = 0  # in Adam it would replace the later gradients' moments
            if has_schedule_ended and "initial_lr" in group:
                group["lr"] = group["initial_lr"]

    @torch.inference_mode(False)  # type: ignore[untyped-decorator]
    def compute_updates(self, gradient: Blocks) -> Blocks:
        for optimizer in self._optimizers:
            for name, weight in self._weights.items():
                weight.grad = torch.tensor(gradient[name])
                if isinstance(optimizer, torch.optim.SparseAdam):
                    weight.grad = weight.grad.sparse_mask(torch.ones_like(weight).to_sparse())
            with torch.random.fork_rng(devices=[]):
                optimizer.step()
        updates = {n: np.zeros_like(g) for n, g in gradient.items() if n not in self._weights}
        for name, weight in self._weights.items():
            updates[name] = (weight.detach() - self._values[name]).numpy()
            weight.detach().copy_(self._values[name])
        return updates

    def get_state(self, name: str) -> list[NDArray[Any]]:
        states = [optimizer.state.get(self._weights.get(name)) for optimizer in self._optimizers]
        return [to_numpy(leaf) for leaf in Tree(states, "").leaves.values() if get_epsilon(leaf)]
