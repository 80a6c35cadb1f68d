"""Temporary patches for the parts of PyTorch that a function mode does not see."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import BuiltinMethodType, CellType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd import Function
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.checkpoint import CheckpointFunction

from tbp_verify.backends.torch_internals import is_compiler_loaded
from tbp_verify.backends.tracking.operations import Kind, collect_tensors
from tbp_verify.backends.tracking.tracker import Call, CutTracker

type StoredMethod = tuple[Any, Callable[[Any], None]]  # the method, and a function that rebinds it

_ORIGINAL_APPLY: Any = vars(Function)["apply"]


@contextmanager
def intercept_backward(run_engine: Call, on_return: Callable[[], None]) -> Iterator[None]:
    """Route every backward pass through `run_engine(original, *args, **kwargs)`.

    `on_return` is called when the outermost call has returned. A function mode can be entered or
    left there, which is not possible inside the engine.
    """
    depth = 0

    def wrap_call(function: Call) -> Call:
        @wraps(function)
        def call_and_notify(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            depth += 1
            try:
                result = function(*args, **kwargs)
            finally:
                depth -= 1
            if not depth:
                on_return()
            return result

        return call_and_notify

    with ExitStack() as stack:
        for owner, name in (
            (Tensor, "backward"),
            (torch.autograd, "backward"),
            (torch.autograd, "grad"),
        ):
            stack.enter_context(patch.object(owner, name, wrap_call(getattr(owner, name))))
        engine = wrap_call(partial(run_engine, torch.autograd._engine_run_backward))
        stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", engine))
        yield


@contextmanager
def track_cuts(tracker: CutTracker, stored_methods: Iterable[StoredMethod]) -> Iterator[None]:
    """Activate `tracker`, with the result of `find_stored_apply_methods()`."""
    with ExitStack() as stack:
        if is_compiler_loaded():  # compiled code would hide its operations
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_intercept_custom_functions(tracker, stored_methods))
        stack.enter_context(_pause_during_optimizer_steps(tracker))
        variable_class = type(torch.autograd.Variable)
        stack.enter_context(patch.object(variable_class, "__call__", _make_variable, create=True))
        tracker.__enter__()
        stack.callback(_remove_mode, tracker)
        yield


def _remove_mode(tracker: CutTracker) -> None:
    """Remove the tracker from any depth of the stack, and any finished one that is still there."""
    tracker.is_paused = tracker.is_finished = True
    modes = [
        torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
    ]
    for mode in reversed(modes):
        if not (isinstance(mode, CutTracker) and mode.is_finished):
            torch._C._push_on_torch_function_stack(mode)


def _make_variable(_: type, data: Tensor, requires_grad: bool = False, **__: Any) -> Tensor:
    """The legacy `Variable(h.data)`, whose constructor would drop the shadow."""
    return data.detach().requires_grad_(requires_grad)


@contextmanager
def _set_paused(tracker: CutTracker, is_paused: bool) -> Iterator[None]:
    was_paused, tracker.is_paused = tracker.is_paused, is_paused
    try:
        yield
    finally:
        tracker.is_paused = was_paused or tracker.is_finished


@contextmanager
def _intercept_custom_functions(
    tracker: CutTracker, stored_methods: Iterable[StoredMethod]
) -> Iterator[None]:
    def apply_function(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if tracker.is_paused:
            return _ORIGINAL_APPLY(cls, *args, **kwargs)
        if cls is CheckpointFunction:  # a recomputation would use later weights
            is_differentiated = any(tensor.requires_grad for tensor in collect_tensors(args, []))
            with torch.set_grad_enabled(is_differentiated and torch.is_grad_enabled()):
                return args[0](*args[2:])
        with _set_paused(tracker, True):
            return tracker.run_operation(Kind.COMPUTE, partial(_ORIGINAL_APPLY, cls), args, kwargs)

    with ExitStack() as stack:
        stack.enter_context(patch.object(Function, "apply", classmethod(apply_function)))
        for method, setter in stored_methods:
            setter(partial(apply_function, method.__self__))
            stack.callback(setter, method)
        yield


def find_stored_apply_methods() -> Iterator[StoredMethod]:
    """Find aliases such as `spike = Spike.apply`, each with a function that rebinds it."""
    classes, pending = [], Function.__subclasses__()
    while pending:
        cls = pending.pop()
        pending += cls.__subclasses__()
        if not cls.__module__.startswith(("torch.", "tbp_verify.")):
            classes.append(cls)
    referrers = gc.get_referrers(*classes) if classes else []
    methods = {
        id(m): m for m in referrers if type(m) is BuiltinMethodType and m.__name__ == "apply"
    }
    for holder in gc.get_referrers(*methods.values()) if methods else ():
        if type(holder) is CellType:
            yield holder.cell_contents, partial(setattr, holder, "cell_contents")
        elif holder is not methods:
            entries = holder if type(holder) is dict else getattr(holder, "__dict__", {})
            owner = holder if type(entries) is not dict else None
            for key, value in list(entries.items()):
                if id(value) in methods:
                    yield (
                        value,
                        partial(setattr, owner, key)
                        if owner
                        else partial(entries.__setitem__, key),
                    )


@contextmanager
def _pause_during_optimizer_steps(tracker: CutTracker) -> Iterator[None]:
    """An update counts as a constant. Only a closure, which runs the model, is followed."""

    def resume_within(value: Any) -> Any:
        return _set_paused(tracker, False)(value) if callable(value) else value

    def pause_tracker(optimizer: Any, args: Any, kwargs: Any) -> Any:
        tracker.is_paused = True
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        tracker.optimized_ids.update(map(id, parameters))
        if any(map(tracker.shadows.has_shadow, parameters)):
            tracker.unsupported = (
                "an optimizer that updates a detached tensor; make it an nn.Parameter"
            )
        return (args[0], *map(resume_within, args[1:])), {
            k: resume_within(v) for k, v in kwargs.items()
        }

    def resume_tracker(*_: Any) -> None:
        tracker.is_paused = tracker.is_finished

    with (
        register_optimizer_step_pre_hook(pause_tracker),
        register_optimizer_step_post_hook(resume_tracker),
    ):
        yield
