"""A gate stands for one stopped gradient, which a later backward pass can let through.

A gate is two autograd nodes with no edge between them, so the script's own backward pass stops at
it. The *inlet* receives the cotangent of the value after the cut. The *outlet* is attached to the
value before the cut. The inlet is created last, so a single-threaded backward pass, which runs the
newest node first, completes it before it reaches the outlet.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tbp_verify.backends.source_locations import Site

# The original method: the tracker replaces `Function.apply` to observe the user's functions.
_apply_function: Any = vars(Function)["apply"]
# An inlet needs an input that requires a gradient. It never receives one.
ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


class Gate:
    """The state of one gate. Only its inlet refers to it, so an unused gate is freed."""

    def __init__(self, site: Site, source: Tensor) -> None:
        self.site = site
        self.mailbox: list[Tensor] = []  # cotangents that the outlet has yet to send on
        self.outlet: Tensor = _apply_function(_Outlet, source, self.mailbox)
        self.is_receiving = False


class _Outlet(Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, source: Tensor, mailbox: list[Tensor]) -> Tensor:
        ctx.mailbox, ctx.shape, ctx.dtype, ctx.device = (
            mailbox,
            source.shape,
            source.dtype,
            source.device,
        )
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        total = torch.zeros(ctx.shape, dtype=ctx.dtype, device=ctx.device)
        while ctx.mailbox:
            total += ctx.mailbox.pop()
        return total, None


class _Inlet(Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, values: list[Tensor], gate: Gate) -> Tensor:
        ctx.tbp_gate = gate
        ctx.set_materialize_grads(False)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[None, None, None]:
        if cotangent is not None and ctx.tbp_gate.is_receiving:
            ctx.tbp_gate.mailbox.append(cotangent)
        return None, None, None


class _Fork(Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, values: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.source_count = len(sources)
        ctx.set_materialize_grads(False)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *[cotangent] * ctx.source_count


class _Attach(Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, source: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor]:
        return None, cotangent


def insert_gate(site: Site, source: Tensor) -> Tensor:
    """Return `source`'s value, on the same memory, behind a new closed gate."""
    with torch.enable_grad():
        result: Tensor = _apply_function(_Inlet, ANCHOR, [source], Gate(site, source))
    return result


def fork_gradient(value: Tensor, *sources: Tensor) -> Tensor:
    """Return a tensor on `value`'s memory that passes its cotangent to each of `sources`."""
    with torch.enable_grad():
        result: Tensor = _apply_function(_Fork, [value], *sources)
    return result


def attach_in_place(tensor: Tensor, source: Tensor) -> None:
    """Make `tensor`, which requires no gradient yet, pass its cotangent to `source`."""
    _apply_function(_Attach, tensor, source)


def get_gate(node: Any) -> Gate | None:
    """Return the gate of an autograd node that is an inlet."""
    return getattr(node, "tbp_gate", None)
