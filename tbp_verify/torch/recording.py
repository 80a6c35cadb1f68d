"""`watch`: record one forward and backward pass of a module without changing either."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from optree import tree_leaves
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from tbp_verify.backends.torch_internals import disable_buffer_donation, get_gradient_hooks
from tbp_verify.core.arrays import Blocks
from tbp_verify.core.errors import InputError
from tbp_verify.core.rules import Rule
from tbp_verify.gradients import gradient
from tbp_verify.models.case import Case
from tbp_verify.torch.module_call import ModuleCall, VerifiedPass, flatten_outputs
from tbp_verify.torch.separability import SeparabilityTest, trace_graph

_LAYER_TYPES = (nn.LSTM, nn.GRU, nn.RNN)
_BACKWARD_FUNCTIONS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_UNTESTED_REASON = "backward() was not called on a tensor in the thread of the with block"


class Seen:
    """A pass that `watch` recorded. Later changes to the model do not affect it.

    Pass it to `measure`, or use its `case` with the other analyses.

    Args:
        module: The watched layer.
        cuts_layer_only: The argument of `watch`.
    """

    def __init__(self, module: nn.RNNBase, cuts_layer_only: bool = False) -> None:
        self.parameters = dict(module.named_parameters())  # identify the weights in an optimizer
        self._is_recording = True
        self._call_count = self._backward_count = 0
        self._output_node: Node | None = None
        self._violation = None if cuts_layer_only else _UNTESTED_REASON
        self._modified_gradients: set[str] = set()  # the parameters whose hooks changed them

    @property
    def case(self) -> Case:
        """The pass in float64, for `compare`, `attribute` and `horizon`."""
        return self.verified_pass.case

    def gradient(self, rule: str | Rule = "full") -> Blocks:
        """Compute the gradient of the layer's parameters under a rule.

        Args:
            rule: A rule or its name, such as `"chunk:16"`.

        Returns:
            Float64 arrays with the keys and shapes of the module's `named_parameters()`.

        Raises:
            InputError: `rule` is invalid, or `watch` rejected the pass.
        """
        return self.verified_pass.layers.to_torch_layout(gradient(self.case, rule))

    @property
    def verified_pass(self) -> VerifiedPass:
        """The recorded pass. Raises `InputError` if it cannot be analyzed."""
        if self._call_count == 0:
            raise InputError(
                "the module was not called in the with block; run the forward pass inside it"
            )
        if self._call_count > 1:
            raise InputError(
                f"the module was called {self._call_count} times in one with block; call it once, "
                "on the whole sequence with no chunks or checkpointing, and watch each batch in "
                "its own block"
            )
        if self._backward_count == 0:
            raise InputError(
                "no backward pass reached the module in the with block; call backward() inside it "
                "on a loss that uses the module's result, with gradients enabled and its "
                "parameters not all frozen"
            )
        if self._backward_count > 1:
            raise InputError(
                f"{self._backward_count} backward passes reached the module in one with block; "
                "add the losses and call backward() once"
            )
        if self._violation:
            raise InputError(
                "watch requires a loss that is a sum of per-step terms of the layer's output, but "
                f"{self._violation}. A chunked loop would truncate that computation too; pass one "
                "step of the whole model to tbp_verify.unroll, or pass cuts_layer_only=True if "
                "your loop detaches this layer's state and nothing else"
            )
        if self._modified_gradients:
            raise InputError(
                f"a hook changes the gradient of {min(self._modified_gradients)}, and watch cannot "
                "apply it to a truncated gradient; remove the hook during watch, or pass one step "
                "of your model to tbp_verify.unroll"
            )
        return self._cached_pass

    def __repr__(self) -> str:
        if (self._call_count, self._backward_count) != (1, 1):
            return f"<Seen: calls={self._call_count}, backward passes={self._backward_count}>"
        return f"<Seen: one pass of {self._call}; measure(seen) gives the cost of each length>"

    @cached_property
    def _cached_pass(self) -> VerifiedPass:
        return self._call.verify_pass()

    def _record_forward(self, module: nn.RNNBase, input: Any, hx: Any) -> Any:
        result = type(module).forward(module, input, hx)
        if not self._is_recording:  # a reference to the patched `forward` outlived the block
            return result
        self._call_count += 1
        if self._call_count > 1:
            return result
        self._call = ModuleCall(module, input, hx, result)
        output, *final_states = _CaptureGradient.apply(
            self._record_backward, *flatten_outputs(result)
        )
        self._output_node = output.grad_fn
        if isinstance(result[0], PackedSequence):
            output = result[0]._replace(data=output)
        return output, tuple(final_states) if isinstance(module, nn.LSTM) else final_states[0]

    def _record_backward(self, cotangents: Sequence[Tensor | None]) -> None:
        if self._is_recording:
            self._call.record_cotangents(cotangents)
            self._backward_count += 1


class _SeparabilityMode(TorchFunctionMode):  # type: ignore[misc]
    """Retains the graph of a backward call that reaches the watched layer, and then tests it."""

    def __init__(self, seen: Seen) -> None:
        super().__init__()
        self._seen = seen

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        seen, kwargs, graph = self._seen, kwargs or {}, None
        if function in _BACKWARD_FUNCTIONS:
            roots = [x.grad_fn for x in tree_leaves(args[0]) if getattr(x, "grad_fn", None)]
            graph = trace_graph(seen._output_node, roots)
        if not graph:
            return function(*args, **kwargs)
        # With donated buffers, the user's pass must still succeed. The probes then fail the test.
        with disable_buffer_donation():
            result = function(*args, **kwargs | {"retain_graph": True})
        with torch.random.fork_rng(), torch.no_grad():
            test = SeparabilityTest(graph, seen._call.get_step_indices(), seen._call.batch_size)
            seen._violation = test.find_violation()
        return result


class _CaptureGradient(torch.autograd.Function):  # type: ignore[misc]
    """An identity function that passes its cotangents to a callback in each backward pass.

    It returns copies, because a hook on a view does not run after an in-place change of the view.
    """

    @staticmethod
    def forward(ctx: Any, callback: Callable[..., None], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.callback = callback
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.callback(cotangents)
        return None, *cotangents


@contextmanager
def watch(module: nn.RNNBase, *, cuts_layer_only: bool = False) -> Iterator[Seen]:
    """Record one call of an `nn.LSTM`, `nn.GRU` or `nn.RNN`, and the backward pass through it.

    The model's gradients and hooks, and the random state, are not affected.

    Args:
        module: The layer, to be called once in the block on whole sequences.
        cuts_layer_only: States that the training loop detaches this layer's state and nothing
            else, so the loss need not be a sum of per-step terms and is not tested.

    Yields:
        The recording, for `measure`. It is complete when the block ends.

    Raises:
        InputError: The pass cannot be reproduced, or the loss cannot be shown to separate by time
            step. It is raised at the latest when the block ends.

    Example:
        with watch(model.lstm) as seen:
            loss_fn(model(x), y).backward()
        print(measure(seen, chunk=32))
    """
    _validate_module(module)
    seen = Seen(module, cuts_layer_only)
    mode = nullcontext() if cuts_layer_only else _SeparabilityMode(seen)

    # A hook would not run inside all of the user's hooks, nor on a direct `module.forward(x)`.
    def forward(input: Any, hx: Any = None) -> Any:
        return seen._record_forward(module, input, hx)

    try:
        with _patch_forward(module, forward), mode, _detect_modifying_hooks(seen):
            yield seen
    finally:
        seen._is_recording, seen._output_node = False, None
    _ = seen.verified_pass


@contextmanager
def _patch_forward(module: nn.RNNBase, forward: Callable[..., Any]) -> Iterator[None]:
    """Replace the module's `forward`, which its copies and pickles do not inherit."""

    def get_unpatched_state() -> dict[str, Any]:
        return {name: value for name, value in get_state().items() if name not in overrides}

    get_state = module.__getstate__
    overrides = {"forward": forward, "__getstate__": get_unpatched_state}
    vars(module).update(overrides)
    try:
        yield
    finally:
        for name in overrides:
            del vars(module)[name]


@contextmanager
def _detect_modifying_hooks(seen: Seen) -> Iterator[None]:
    """Record each parameter whose gradient a hook changes, as masking or clipping does."""

    def run_hook(name: str, hook: Callable[[Tensor], Any], parameter_gradient: Tensor) -> Any:
        original, result = parameter_gradient.clone(), hook(parameter_gradient)
        if not torch.equal(original, parameter_gradient if result is None else result):
            seen._modified_gradients.add(name)
        return result

    registrations = [
        (get_gradient_hooks(parameter), key, hook, name)
        for name, parameter in seen.parameters.items()
        for key, hook in get_gradient_hooks(parameter).items()
    ]
    for hooks, key, hook, name in registrations:
        hooks[key] = partial(run_hook, name, hook)
    try:
        yield
    finally:
        for hooks, key, hook, _ in registrations:
            if key in hooks:
                hooks[key] = hook


def _validate_module(module: Any) -> None:
    type_name = type(module).__name__
    if isinstance(module, nn.RNNCellBase):
        raise InputError(
            f"module must take the whole sequence, got a {type_name}; pass one step of your "
            "model to tbp_verify.unroll"
        )
    if not isinstance(module, _LAYER_TYPES):
        submodules = module.named_modules() if isinstance(module, nn.Module) else ()
        names = [name for name, child in submodules if isinstance(child, _LAYER_TYPES)]
        hint = f"; pass its {' or '.join(names)}" if names else ""
        raise InputError(f"module must be an nn.LSTM, nn.GRU or nn.RNN, got a {type_name}{hint}")
    if module.bidirectional:
        raise InputError(
            "module has bidirectional=True, so truncation would change its forward values; "
            "build each direction as a module of its own, and watch one"
        )
    builtin_forwards = [layer_type.forward for layer_type in _LAYER_TYPES]
    if getattr(module.forward, "__func__", None) not in builtin_forwards:
        raise InputError(
            f"this {type_name} has its own forward, or is already watched; watch a plain "
            "nn.LSTM, nn.GRU or nn.RNN, once, or pass one step of your model to tbp_verify.unroll"
        )
