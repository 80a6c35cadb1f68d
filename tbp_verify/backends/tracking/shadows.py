"""The differentiable counterparts of tensors that the script holds without a gradient.

A *shadow* shares a tensor's memory and has the graph that the tensor would have if no gradient were
stopped. The script never sees it, so its tensors keep their `requires_grad` flags.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tbp_verify.backends.source_locations import Site
from tbp_verify.backends.tracking.gates import attach_in_place, fork_gradient

type CutFunction = Callable[[Site, Tensor], Tensor]


@dataclass(eq=False)
class Block:
    """One execution of a `no_grad` block."""

    site: Site


@dataclass
class _Shadow:
    tensor: Tensor
    # The block that computed the value. It is cut when it is first used outside that block.
    pending: tuple[Block, Site] | None = None


class _Alias(NamedTuple):
    """The result of detaching a parameter, or a tensor that had no gradient anyway."""

    origin: Tensor
    site: Site


class ShadowTable:
    """Maps the base of each view to its shadow, so that a write through any view is followed."""

    def __init__(self, apply_cut: CutFunction) -> None:
        self.apply_cut = apply_cut
        self.block: Block | None = None
        self._entries: dict[Tensor, _Shadow | _Alias] = WeakTensorKeyDictionary()

    def _resolve_owner(self, tensor: Tensor) -> tuple[Tensor, _Shadow | None, list[Site]]:
        """Return the tensor that owns the memory, its shadow, and the cuts in between."""
        sites = []
        while True:
            entry = self._entries.get(tensor)
            if isinstance(entry, _Alias):
                tensor = entry.origin
                sites.append(entry.site)
            elif entry is None and sites and tensor.requires_grad:  # as for `weight.data`
                return tensor, _Shadow(tensor), sites
            elif entry is None and tensor._base is not None and tensor._base.dtype == tensor.dtype:
                tensor = tensor._base
            else:
                return tensor, entry, sites

    def has_shadow(self, tensor: Tensor) -> bool:
        return tensor.grad_fn is None and self._resolve_owner(tensor)[1] is not None

    def get_owner(self, tensor: Tensor) -> Tensor:
        return self._resolve_owner(tensor)[0]

    def get_pending_site(self, tensor: Tensor) -> Site | None:
        """Return the site of a value that the current block has computed."""
        entry = self._resolve_owner(tensor)[1]
        return (
            entry.pending[1] if entry and entry.pending and entry.pending[0] is self.block else None
        )

    def set_shadow(self, tensor: Tensor, shadow: Tensor, site: Site | None = None) -> None:
        """With a `site`, the value is cut there when it leaves the current block."""
        pending = (self.block, site) if self.block and site else None
        self._entries[tensor] = _Shadow(shadow, pending)

    def set_alias(self, tensor: Tensor, origin: Tensor, site: Site) -> None:
        self._entries[tensor] = _Alias(origin, site)

    def discard_shadow(self, tensor: Tensor) -> None:
        self._entries.pop(tensor, None)

    def get_differentiable(self, tensor: Tensor) -> Tensor:
        """Return the shadow of `tensor`, or `tensor` itself if it has none."""
        owner, entry, sites = self._resolve_owner(tensor)
        if entry is None or tensor.grad_fn is not None:
            return tensor
        shadow = self._view_shadow(entry, owner, tensor)
        for site in dict.fromkeys(reversed(sites)):
            shadow = self.apply_cut(site, shadow)
        # After `.detach().requires_grad_()`, the script's own leaf needs the cotangent too.
        return fork_gradient(tensor, shadow, tensor) if tensor.requires_grad else shadow

    def get_writable(self, tensor: Tensor, *, is_overwritten: bool) -> tuple[Tensor, Tensor]:
        """Return the shadow of `tensor`'s owner, and the view of it that stands for `tensor`."""
        owner, entry, _ = self._resolve_owner(tensor)
        if entry is None or (is_overwritten and tensor.numel() == owner.numel()):
            entry = _Shadow(owner.detach())
        view = self._view_shadow(entry, owner, tensor)
        return entry.tensor, view

    def attach_shadow(self, tensor: Tensor) -> None:
        """Give `tensor`'s memory its shadow's graph, before the script makes it differentiable."""
        base = tensor if tensor._base is None else tensor._base
        if self.has_shadow(base) and not base.requires_grad:
            attach_in_place(base, self.get_differentiable(base))
            self.discard_shadow(base)

    def _view_shadow(self, entry: _Shadow, owner: Tensor, tensor: Tensor) -> Tensor:
        if entry.pending and entry.pending[0] is not self.block:
            entry.tensor, entry.pending = self.apply_cut(entry.pending[1], entry.tensor), None
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        if geometry == (owner.shape, owner.stride(), owner.storage_offset()):
            return entry.tensor
        with torch.enable_grad():
            return entry.tensor.as_strided(*geometry)
