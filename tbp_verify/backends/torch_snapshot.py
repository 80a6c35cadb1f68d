"""Runs a PyTorch model as it was at an earlier time, and restores it afterwards."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from tbp_verify.backends.arrays import get_epsilon
from tbp_verify.backends.protocol import GeneratorHandle
from tbp_verify.backends.randomness import select_generators
from tbp_verify.backends.torch_internals import get_saved_buffers

# The latest copy of each tensor by its `id`, which the cases of many batches share.
_shared_copies: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def are_tensors_equal(first: Tensor, second: Tensor) -> bool:
    """Compare the dtype, the device, the shape and the entries, NaN included."""
    if (first.dtype, first.device, first.shape) != (second.dtype, second.device, second.shape):
        return False
    first, second = first.to_dense(), second.to_dense()
    # `equal` is much faster, but it is false for NaN.
    return bool(first.equal(second) or first.allclose(second, rtol=0, atol=0, equal_nan=True))


@contextmanager
def swap_data(replacements: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Temporarily give each tensor its replacement's storage, for code that holds the tensor."""
    originals = {tensor: tensor.data for tensor in replacements}
    try:
        for tensor, replacement in replacements.items():
            tensor.data = replacement
        yield
    finally:
        for tensor, original in originals.items():
            tensor.data = original


def _overwrite_tensor(tensor: Tensor, values: Tensor) -> None:
    if not are_tensors_equal(tensor, values):
        tensor.data.resize_as_(values).copy_(values)


def _get_shared_copy(tensor: Tensor) -> Tensor:
    copy = _shared_copies.get(id(tensor))
    if copy is None or not are_tensors_equal(copy, tensor):
        copy = _shared_copies[id(tensor)] = tensor.detach().clone()
    return copy


def _copy_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.copy() if type(value) in (dict, list) else value
        for name, value in attributes.items()
    }


def _set_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(attributes)


class ModelSnapshot:
    """The values of some tensors, and the attributes, buffers and training mode of some modules.

    The snapshot is applied to the user's own objects, because a step may hold references to them.
    """

    def __init__(self, tensors: Iterable[Tensor], modules: Iterable[nn.Module]) -> None:
        self.copies = {tensor: _get_shared_copy(tensor) for tensor in tensors}
        self._requires_grad = {tensor: tensor.requires_grad for tensor in self.copies}
        self._attributes: dict[nn.Module, dict[str, Any]] = {}
        self._was_applied = False
        for module in modules:
            self._add_module(module)

    def _add_module(self, module: nn.Module) -> list[Tensor]:
        """Add a module, and return those of its tensors that the snapshot did not yet have."""
        self._attributes[module] = _copy_attributes(vars(module))
        values = [*module.parameters(False), *module.buffers(False), *vars(module).values()]
        leaves = (value for value in values if isinstance(value, Tensor) and value.is_leaf)
        copies = {leaf: _get_shared_copy(leaf) for leaf in leaves if leaf not in self.copies}
        self.copies |= copies
        return list(copies)

    def get_generators(self) -> list[GeneratorHandle]:
        """Return the modules' generators and integer tensors, in which Keras keeps its seeds."""
        values = (*attributes.values() for attributes in self._attributes.values())
        seeds = (tensor for tensor in self.copies if not get_epsilon(tensor))
        return [
            *select_generators(values),
            *(GeneratorHandle(seed.clone, partial(_overwrite_tensor, seed)) for seed in seeds),
        ]

    def find_changed_attributes(self) -> list[str]:
        """Return the modules' attributes and buffers that were assigned or written to."""

        def has_changed(value: Any, saved_value: Any) -> bool:
            if value is not saved_value:
                return isinstance(value, Tensor | tuple | int | float)
            is_tensor = isinstance(value, Tensor)
            return is_tensor and not are_tensors_equal(value, self.copies.get(value, value))

        return [
            f"{type(module).__name__}.{name}"
            for module, saved in self._attributes.items()
            for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items()
            if has_changed(value, (saved | get_saved_buffers(saved)).get(name))
        ]

    @contextmanager
    def apply_temporarily(self) -> Iterator[None]:
        """Set the tensors and the modules to the snapshot, and restore them on exit."""
        with ExitStack() as stack:
            for tensor in self.copies:
                self._apply_to_tensor(tensor, stack)
            for module in self._attributes:
                self._apply_to_module(module, stack)
            if not self._was_applied:  # a step may also call modules that are not in its params
                hook = partial(self._add_called_module, stack)
                stack.enter_context(nn.modules.module.register_module_forward_pre_hook(hook))
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
                self._was_applied = True
            yield

    def _add_called_module(self, stack: ExitStack, called_module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling():  # the compiler would trace this hook too
            return
        for module in called_module.modules():
            if module not in self._attributes:
                for tensor in self._add_module(module):
                    self._apply_to_tensor(tensor, stack)
                self._apply_to_module(module, stack)

    def _apply_to_module(self, module: nn.Module, stack: ExitStack) -> None:
        stack.callback(_set_attributes, module, dict(vars(module)))
        _set_attributes(module, _copy_attributes(self._attributes[module]))

    def _apply_to_tensor(self, tensor: Tensor, stack: ExitStack) -> None:
        copy = self.copies[tensor]
        if tensor.requires_grad != self._requires_grad.get(tensor, tensor.requires_grad):
            stack.callback(tensor.requires_grad_, tensor.requires_grad)
            tensor.requires_grad_(not tensor.requires_grad)
        if tensor.is_leaf and tensor.requires_grad:
            stack.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        if are_tensors_equal(tensor, copy):
            stack.callback(_overwrite_tensor, tensor, copy)
        else:
            stack.enter_context(swap_data({tensor: copy.clone()}))
