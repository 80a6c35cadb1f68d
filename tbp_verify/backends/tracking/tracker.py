"""A function mode that follows values through `detach`, `.data`, `no_grad` and buffers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tbp_verify.backends.source_locations import Location, Site
from tbp_verify.backends.tracking.gates import fork_gradient
from tbp_verify.backends.tracking.locations import find_block_site, find_location, find_site
from tbp_verify.backends.tracking.operations import (
    Kind,
    classify_function,
    collect_tensors,
    map_tensors,
)
from tbp_verify.backends.tracking.saved_tensors import SavedTensorStore
from tbp_verify.backends.tracking.shadows import Block, CutFunction, ShadowTable

type Call = Callable[..., Any]


class CutTracker(TorchFunctionMode):  # type: ignore[misc]
    """Gives every value a shadow from the point at which its gradient is stopped.

    Args:
        apply_cut: Returns the differentiable value after a cut, given the value before it.
        store: Receives the tensors that autograd saves. None leaves them to autograd.

    Attributes:
        is_paused: While set, operations run as they would without the tracker.
        unfollowed: The locations at which a value that depends on the weights was lost.
        unsupported: A description of code that would make any result wrong, if there was some.
        updated_ids: The `id` of each trainable tensor that was written in place.
        optimized_ids: The `id` of each tensor of an optimizer that took a step.
    """

    def __init__(self, apply_cut: CutFunction, store: SavedTensorStore | None = None) -> None:
        super().__init__()
        self.shadows, self._store = ShadowTable(apply_cut), store
        self.is_paused = self.is_finished = False
        self.unfollowed: dict[Location, None] = {}
        self.unsupported: str | None = None
        self.updated_ids: set[int] = set()
        self.optimized_ids: set[int] = set()
        self._inference_location: Location | None = None

    def __torch_function__(
        self, function: Call, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, kind = kwargs or {}, classify_function(function)
        if self.is_paused or kind is Kind.METADATA:
            return function(*args, **kwargs)
        if kind is Kind.SET_GRAD_MODE:
            if args[0] or torch.is_grad_enabled():
                self.shadows.block = None if args[0] else Block(find_block_site())
            return function(*args)
        return self.run_operation(kind, function, args, kwargs)

    def run_operation(self, kind: Kind, function: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one operation of the script. The mode must not be active."""
        tensors = collect_tensors((args, kwargs), [])
        if kind is Kind.COMPUTE and kwargs.get("inplace"):
            kind = Kind.UPDATE
        if not self._can_follow(tensors):
            return function(*args, **kwargs)
        if torch.is_grad_enabled():
            self.shadows.block = None
        elif self.shadows.block is None:  # the recording began inside the block
            self.shadows.block = Block(find_site("no_grad")._replace(callers=()))
        if kind is Kind.COMPUTE and kwargs.get("out") is None:
            return self._run_computation(function, args, kwargs, tensors)
        if kind is Kind.COMPUTE:
            return self._run_with_output(function, args, kwargs, tensors)
        if kind in (Kind.UPDATE, Kind.OVERWRITE):
            return self._run_write(kind, function, args, kwargs, tensors)
        return self._run_special(kind, function, args, kwargs, tensors)

    def _is_tracked(self, tensor: Tensor) -> bool:
        return bool(tensor.requires_grad) or self.shadows.has_shadow(tensor)

    def _can_follow(self, tensors: list[Tensor]) -> bool:
        if torch.is_inference_mode_enabled():
            if any(map(self._is_tracked, tensors)):
                self._inference_location = find_location("inference_mode")
            return False
        if torch._C._are_functorch_transforms_active():
            if any(tensor.is_floating_point() for tensor in tensors):
                self.unsupported = f"a torch.func transform at {find_location('')}"
            return False
        if not torch._C._is_fwd_grad_enabled():  # in a custom function that was not intercepted
            if any(map(self.shadows.has_shadow, tensors)):
                self.unsupported = (
                    f"the custom function at {find_location('')}, which is called through a "
                    "stored reference to its `apply`"
                )
            return False
        if self._inference_location and any(
            t.is_inference() and t.is_floating_point() and t.numel() > 1 for t in tensors
        ):
            self.unfollowed[self._inference_location] = None
        return True

    def _get_saving_hooks(self, *, is_speculative: bool) -> AbstractContextManager[Any]:
        if self._store is None:
            return nullcontext()
        self._store.is_speculative = is_speculative
        hooks: AbstractContextManager[Any] = self._store.hooks
        return hooks

    def _run_computation(
        self, function: Call, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        is_differentiated = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        has_shadows = any(map(self.shadows.has_shadow, tensors))
        if is_differentiated:
            if has_shadows:
                args, kwargs = map_tensors(self.shadows.get_differentiable, (args, kwargs))
            with self._get_saving_hooks(is_speculative=False):
                return function(*args, **kwargs)
        if not has_shadows and not any(t.requires_grad for t in tensors):
            return function(*args, **kwargs)
        shadow_args, shadow_kwargs = map_tensors(self.shadows.get_differentiable, (args, kwargs))
        try:
            with torch.enable_grad(), self._get_saving_hooks(is_speculative=True):
                result = function(*shadow_args, **shadow_kwargs)
        except RuntimeError:
            return self._run_unfollowed(function, args, kwargs)
        outputs = collect_tensors(result, [])
        # An operation may return an argument, as `.contiguous()` does.
        shadows = collect_tensors((shadow_args, shadow_kwargs), [])
        replacements = {id(shadow): tensor for shadow, tensor in zip(shadows, tensors, strict=True)}
        addresses = {_get_address(t) for t in tensors if not t.requires_grad}
        new_outputs = [output for output in outputs if id(output) not in replacements]
        if new_outputs and all(_get_address(output) in addresses for output in new_outputs):
            return function(*args, **kwargs)  # views, which find their shadows through their base
        for index, output in enumerate(outputs):
            if output.requires_grad and id(output) not in replacements:
                replacements[id(output)] = plain = output.detach()
                self.shadows.set_shadow(plain, output, self._make_block_site(index))
        return map_tensors(lambda output: replacements.get(id(output), output), result)

    def _make_block_site(self, output_index: int) -> Site | None:
        block = self.shadows.block
        return block.site._replace(producer=(find_location(""), output_index)) if block else None

    def _run_unfollowed(self, function: Call, args: Any, kwargs: Any) -> Any:
        """Run an operation that autograd rejects. An error of the script's own is raised again."""
        result = function(*args, **kwargs)
        self.unfollowed[find_location(getattr(function, "__name__", "operation"))] = None
        return result

    def _run_with_output(
        self, function: Call, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        """Autograd rejects `out=`, so compute the result and then copy it."""
        output = kwargs["out"]
        if not any(map(self._is_tracked, tensors)):
            return function(*args, **kwargs)
        inputs = {name: value for name, value in kwargs.items() if name != "out"}
        result = self.run_operation(Kind.COMPUTE, function, args, inputs)
        for target, value in zip(
            collect_tensors(output, []), collect_tensors(result, []), strict=True
        ):
            if target.shape != value.shape:
                self.shadows.discard_shadow(target.resize_(value.shape))
            self.run_operation(Kind.OVERWRITE, Tensor.copy_, (target, value), {})
        return output

    def _run_write(
        self, kind: Kind, function: Call, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        targets = collect_tensors(args[0], []) if args else tensors[:1]
        for target in targets if self._store else ():
            self._store.invalidate_copy(target)  # type: ignore[union-attr]
        owners = [self.shadows.get_owner(target) for target in targets]
        if parameters := [owner for owner in owners if self._is_parameter(owner)]:
            self.updated_ids.update(map(id, parameters))
            return function(*args, **kwargs)  # an update counts as a constant
        if not any(map(self._is_tracked, tensors)):
            return function(*args, **kwargs)
        if torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
            for target in targets:
                self.shadows.attach_shadow(target)
            return self._run_computation(function, args, kwargs, tensors)
        if any(owner.requires_grad for owner in owners):  # the script's graph ignores this write
            return function(*args, **kwargs)
        if len(targets) != 1 or not args or args[0] is not targets[0]:
            return self._run_unfollowed(function, args, kwargs)
        return self._write_to_shadow(kind, function, args, kwargs)

    def _is_parameter(self, owner: Tensor) -> bool:
        is_trainable_leaf = owner.is_leaf and owner.requires_grad
        return isinstance(owner, nn.Parameter) or (
            is_trainable_leaf and not self.shadows.has_shadow(owner)
        )

    def _write_to_shadow(self, kind: Kind, function: Call, args: Any, kwargs: Any) -> Any:
        shadows, target = self.shadows, args[0]
        site = self._make_block_site(0)
        # A value leaves its block where it is stored. Cutting the buffer instead would make each
        # write to it look like one more step of a recurrence.
        is_store = kind is Kind.OVERWRITE and shadows.get_pending_site(target) is None

        def get_operand(tensor: Tensor) -> Tensor:
            operand = shadows.get_differentiable(tensor)
            if not (is_store and site and operand.requires_grad):
                return operand
            pending = shadows.get_pending_site(tensor)
            return shadows.apply_cut(site._replace(locations=(pending or site).locations), operand)

        operands, options = map_tensors(get_operand, (args[1:], kwargs))
        is_overwritten = getattr(function, "__name__", "") == "copy_"
        shadow, view = shadows.get_writable(target, is_overwritten=is_overwritten)
        try:
            with torch.enable_grad(), self._get_saving_hooks(is_speculative=True):
                result = function(view, *operands, **options)
        except RuntimeError:
            return self._run_unfollowed(function, args, kwargs)
        owner = shadows.get_owner(target)
        if shadow.requires_grad:
            shadows.set_shadow(owner, shadow, None if is_store else site)
        else:
            shadows.discard_shadow(owner)
        return target if result is view else result

    def _run_special(
        self, kind: Kind, function: Call, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        if not tensors:
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        source = tensors[-1] if kind is Kind.SET_DATA or name == "new_tensor" else tensors[0]
        if kind is Kind.DETACH_IN_PLACE:
            shadow = source.requires_grad and self._cut_value(source, name)
            function(*args, **kwargs)
            if shadow is not False:
                self.shadows.set_shadow(source, *shadow)
            return source
        result = function(*args, **kwargs)
        if kind is Kind.DETACH:
            self._follow_detach(source, result, ".data" if name == "__get__" else "detach")
        elif kind is Kind.SET_DATA:
            self._follow_assignment(args[0], source)
        elif kind is Kind.READ_GRADIENT:
            if result is not None and source.requires_grad and self.shadows.has_shadow(source):
                self.report_gradient_of_cut()
        elif self._is_tracked(source) and not self._is_parameter(self.shadows.get_owner(source)):
            is_whole_copy = isinstance(result, Tensor) and result.shape == source.shape
            if kind is Kind.DETACHED_COPY and is_whole_copy and result.dtype == source.dtype:
                shadow, site = self._cut_value(source, name.strip("_"))
                self.shadows.set_shadow(result, fork_gradient(result, shadow), site)
            elif source.numel() > 1:  # a scalar is taken for a logged metric
                self.unfollowed[find_location(name.strip("_").replace("array", "numpy"))] = None
        return result

    def report_gradient_of_cut(self) -> None:
        self.unsupported = (
            f"the gradient of a detached tensor that is read at {find_location('')}: the script "
            "may pass it across the cut, or treat the tensor as a new parameter"
        )

    def _cut_value(self, source: Tensor, operation: str) -> tuple[Tensor, Site | None]:
        """Return the shadow of a detached value, and its site if the cut is still pending."""
        site, block = find_site(operation), self.shadows.block
        shadow = self.shadows.get_differentiable(source)
        if block is None:
            return self.shadows.apply_cut(site, shadow), None
        return fork_gradient(source, shadow), site._replace(
            locations=(*block.site.locations, *site.locations)
        )

    def _follow_detach(self, source: Tensor, result: Tensor, operation: str) -> None:
        if self._is_parameter(source):
            self.shadows.set_alias(result, source, find_site(operation))
        elif source.requires_grad or self.shadows.get_pending_site(source):
            self.shadows.set_shadow(result, *self._cut_value(source, operation))
        elif source.is_floating_point() or source.is_complex():
            self.shadows.set_alias(result, source, find_site(operation))

    def _follow_assignment(self, target: Tensor, source: Tensor) -> None:
        """Follow `target.data = source`."""
        if self._is_parameter(target):
            self.updated_ids.add(id(target))
        elif self._is_tracked(source) and target.grad_fn is None:
            self.shadows.set_shadow(target, *self._cut_value(source, ".data"))
        else:
            self.shadows.discard_shadow(target)


def _get_address(tensor: Tensor) -> int:
    return (
        int(tensor.untyped_storage().data_ptr()) if tensor.layout is torch.strided else id(tensor)
    )
