"""Copies of the tensors that autograd saves, so that later updates leave a graph valid."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tbp_verify.core.errors import InputError

_CHECK_INTERVAL_BYTES = 16e6
_MAX_SPECULATIVE_RATIO = 1 / 3  # to the memory that is still free


class _Copy:
    """The memory of one or more saved tensors. `values` is None once it has been discarded."""

    def __init__(self, values: Any, version: int) -> None:
        self.values, self.version, self.byte_count = values, version, 0


class _Saved(NamedTuple):
    copy: _Copy
    view: tuple[Any, ...] | None  # dtype, offset, shape and strides, if a whole storage was copied
    parameter: Tensor | None  # the live tensor, if it is a parameter or a view of one


class SavedTensorStore:
    """Saved-tensor hooks. They take precedence over those of activation checkpointing.

    Attributes:
        is_speculative: Set while an operation runs that the script itself does not differentiate.
            Its copies are discarded beyond a quarter of the memory, as in a validation pass.
        uses_live_parameters: Set during the script's own backward pass.
        byte_count: The size of the copies that the script's own operations have saved.
        dtypes: The types of the saved tensors, which show the precision of the computation.
    """

    def __init__(self, get_free_memory: Callable[[], float]) -> None:
        self.is_speculative = self.uses_live_parameters = False
        self.byte_count = 0
        self.dtypes: set[torch.dtype] = set()
        self._get_free_memory = get_free_memory
        self._next_check_bytes = _CHECK_INTERVAL_BYTES
        self._speculative: weakref.WeakSet[_Copy] = weakref.WeakSet()
        self._speculative_bytes = 0
        self._copies: weakref.WeakKeyDictionary[Any, weakref.ref[_Copy]] = (
            weakref.WeakKeyDictionary()
        )
        self.hooks = torch.autograd.graph.saved_tensors_hooks(
            self._pack_tensor, self._unpack_tensor
        )

    def invalidate_copy(self, tensor: Tensor) -> None:
        """Call before a write, because one through `.data` does not change the version."""
        if tensor.layout is torch.strided:
            self._copies.pop(tensor.untyped_storage(), None)

    def end_iteration(self) -> None:
        self._copies.clear()
        self._speculative.clear()
        self._speculative_bytes, self._next_check_bytes = 0, _CHECK_INTERVAL_BYTES

    def _pack_tensor(self, tensor: Tensor) -> _Saved:
        self.dtypes.add(tensor.dtype)
        root = tensor if tensor._base is None else tensor._base
        parameter = tensor.detach() if root.is_leaf and root.requires_grad else None
        if not _covers_storage(tensor):
            copy = _Copy(tensor.detach().clone(), 0)
            self._count_copy(copy, tensor.numel() * tensor.element_size())
            return _Saved(copy, None, parameter)
        storage = tensor.untyped_storage()
        reference = self._copies.get(storage)
        shared = reference() if reference else None
        if shared is None or shared.values is None or shared.version != tensor._version:
            shared = _Copy(storage.clone(), tensor._version)
            self._copies[storage] = weakref.ref(shared)
            self._count_copy(shared, storage.nbytes())
        elif not self.is_speculative:
            self._speculative.discard(shared)
        view = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        return _Saved(shared, view, parameter)

    def _count_copy(self, copy: _Copy, byte_count: int) -> None:
        if not self.is_speculative:
            self.byte_count += byte_count
            return
        copy.byte_count = byte_count
        self._speculative.add(copy)
        self._speculative_bytes += byte_count
        if self._speculative_bytes < self._next_check_bytes:
            return
        self._speculative_bytes = sum(each.byte_count for each in self._speculative)
        if self._speculative_bytes > _MAX_SPECULATIVE_RATIO * self._get_free_memory():
            for each in self._speculative:
                each.values = None
            self._speculative.clear()
            self._speculative_bytes = 0
        self._next_check_bytes = 1.25 * self._speculative_bytes + _CHECK_INTERVAL_BYTES

    def _unpack_tensor(self, saved: _Saved) -> Tensor:
        if self.uses_live_parameters and saved.parameter is not None:
            return saved.parameter
        values = saved.copy.values
        if values is None:
            raise InputError(
                "the activations of a no_grad block whose result reaches the loss do not fit in "
                "memory; use a smaller batch or a shorter rollout"
            )
        if saved.view is None:
            return values
        dtype, *geometry = saved.view
        return torch.empty(0, dtype=dtype, device=values.device).set_(values, *geometry)


def _covers_storage(tensor: Tensor) -> bool:
    """False for a batch that is a slice of a data set, whose storage must not be copied."""
    if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
        return False
    return bool(2 * tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes())
