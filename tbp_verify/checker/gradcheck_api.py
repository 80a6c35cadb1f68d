"""`gradcheck`: verify the backward pass of any function that its framework differentiates."""

import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tbp_verify.backends.arrays import copy_tree, get_epsilon, is_module, is_torch
from tbp_verify.backends.randomness import preserve_random_state
from tbp_verify.backends.registry import iter_loaded_backends, load_backend, select_backend
from tbp_verify.backends.sequences import TimeAxis
from tbp_verify.checker.adapters.data import SequenceData
from tbp_verify.checker.adapters.expectation import Expectation
from tbp_verify.checker.adapters.outputs import OutputsAsLoss, TimedInputs
from tbp_verify.checker.adapters.tolerance import Tolerance
from tbp_verify.checker.adapters.weights import InPlaceWeights, Weights
from tbp_verify.checker.stages import CheckRequest, run_check
from tbp_verify.checker.verdict import Verdict
from tbp_verify.core.arrays import validate_integer
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import format_list
from tbp_verify.core.trees import Tree

# Options of PyTorch and JAX that set a quantity which is measured here, or that only save time.
_IGNORED_OPTIONS = {"eps", "nondet_tol", "fast_mode", "masked"}
_IGNORED_OPTIONS |= {"check_undefined_grad", "check_grad_dtypes"}
_UNSUPPORTED_OPTIONS = {"check_forward_ad", "check_batched_grad", "check_batched_forward_grad"}


def gradcheck(
    f: Callable[..., Any],
    inputs: Any,
    order: int | None = None,
    modes: Collection[str] = ("rev",),
    *,
    time_axis: TimeAxis = None,
    multiple_of: int = 1,
    seed: int = 0,
    fresh: bool = False,
    resolution: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    raise_exception: bool | None = None,
    **others: Any,
) -> Verdict:
    """Check that the backward pass of `f(*inputs)` is its derivative, in PyTorch, JAX or autograd.

    It accepts the arguments of `torch.autograd.gradcheck` and of JAX's `check_grads`, but
    measures its own step sizes and tolerances.

    Args:
        f: The function under test. It may return a tree of arrays.
        inputs: The arguments of `f`: a tuple, or a single argument.
        order: The highest order of derivative to check, as in JAX. The default is 1.
        modes: The differentiation modes, as in JAX. Only "rev" is checked, and it is required.
        time_axis: The time axis of the inputs, or one for each input, with None for an input
            that has no time axis. If it is given, prefixes are tested too.
        multiple_of: Only prefixes whose length is a multiple of this are tested.
        seed: The seed of the random directions, cotangents and inputs.
        fresh: Whether to check at random inputs of order 1 too.
        resolution: The relative error that a pass must rule out for every input, from 1e-7 to
            0.1. The default is 1e-3, or more in half precision.
        rtol: The error to allow in an input's gradient, as a fraction of its norm.
        atol: The absolute error to allow in a typical entry of an input's gradient.
        raise_exception: Whether to raise unless the verdict is a pass. The default is True if
            `order` is given, as in a call of `check_grads`, and otherwise False.
        **others: Options of `torch.autograd.gradcheck`, such as `eps`, which are ignored.

    Returns:
        The verdict, which is truthy only for a pass. Unless `raise_exception` is False, any other
        verdict issues a warning if it is discarded unread.

    Raises:
        AssertionError: If the verdict is not a pass and `raise_exception` applies.
        InputError: If an argument is invalid, if an option requests forward mode or batched
            gradients, or if `f` raises.

    Example:
        >>> assert tv.gradcheck(torch.tanh, torch.randn(3, requires_grad=True))
    """
    _validate_options(others, modes)
    if not callable(f):
        raise InputError(f"f={f!r} is not callable; pass a function of the inputs")
    inputs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    inputs = _make_differentiable(f, inputs)
    options = {"fresh": fresh, "resolution": resolution, "tolerance": Tolerance(rtol, atol)}
    max_order = validate_integer(1 if order is None else order, "order")
    for current_order in range(1, max_order + 1):
        verdict = _check_order(f, inputs, current_order, time_axis, multiple_of, seed, **options)
        if current_order > 1:
            verdict = replace(verdict, reason=f"at order {current_order}, {verdict.reason}")
        if not verdict:
            break
    if not verdict and (order is not None if raise_exception is None else raise_exception):
        raise AssertionError(str(verdict))
    return verdict if verdict or raise_exception is False else _MustUseVerdict(**vars(verdict))


class _MustUseVerdict(Verdict):
    """A verdict that warns if it is never read.

    PyTorch's gradcheck raises, so a ported test that ignores the result would pass silently.
    """

    def __getattribute__(self, name: str) -> Any:
        object.__getattribute__(self, "__dict__")["_was_read"] = True
        return super().__getattribute__(name)

    def __del__(self) -> None:
        if "_was_read" not in object.__getattribute__(self, "__dict__"):
            message = f"write `assert tv.gradcheck(...)`; nothing read this verdict: {self}"
            warnings.warn(message, stacklevel=2)


def _validate_options(options: dict[str, Any], modes: Collection[str]) -> None:
    """Reject the options that are unknown or that request an unsupported check."""
    unsupported = [f"{k}={v!r}" for k, v in options.items() if k in _UNSUPPORTED_OPTIONS and v]
    if "rev" not in modes:
        unsupported.append(f"modes={modes!r}")
    if not options.pop("check_backward_ad", True):
        unsupported.append("check_backward_ad=False")
    if unsupported:
        raise InputError(
            f"gradcheck does not support {format_list(unsupported)}, since it checks only the "
            "backward pass; use your framework's own check for that"
        )
    if unknown := options.keys() - _IGNORED_OPTIONS - _UNSUPPORTED_OPTIONS:
        raise InputError(f"gradcheck has no option {format_list(sorted(unknown))}; remove it")


def _make_differentiable(f: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    """Convert the floating-point inputs to arrays that the framework of `f` differentiates."""
    tree = Tree(inputs, "")
    floats = {name: leaf for name, leaf in tree.leaves.items() if get_epsilon(leaf)}
    if not floats:
        raise InputError("inputs holds no floating-point array; pass at least one to differentiate")
    backend = select_backend(floats.values())
    # With NumPy inputs, only the outputs show whether f is written in another framework.
    has_candidates = any(loaded.accepts_numpy for loaded in iter_loaded_backends())
    if has_candidates and backend is load_backend("numpy"):
        with suppress(Exception), preserve_random_state():  # the check reports what f raises
            backend = select_backend((), Tree(f(*copy_tree(inputs)), "").leaves.values())
    return tree.replace_leaves(backend.make_differentiable(floats))


def _check_order(
    f: Callable[..., Any],
    inputs: tuple[Any, ...],
    order: int,
    time_axis: TimeAxis,
    multiple_of: int,
    seed: int,
    **options: Any,
) -> Verdict:
    """Check the derivative of one order, as the gradient of a random projection of the outputs."""
    uses_torch = any(map(is_torch, Tree(inputs, "").leaves.values()))
    modules = [f] if is_module(f) else []
    # Code written for PyTorch's gradcheck may rely on its inputs being modified in place.
    weights = InPlaceWeights(inputs, modules) if uses_torch else Weights(inputs)
    f = f if time_axis is None else weights.backend.compile_function(f)
    sequences = TimedInputs(inputs, time_axis, multiple_of)
    seed = validate_integer(seed, "seed", minimum=0)
    outputs = OutputsAsLoss(f, sequences, list(weights.initial_blocks), order, seed)
    fn = outputs.compute_loss_and_gradient
    data = SequenceData((range(sequences.steps),), 0, multiple_of)
    expectation = Expectation("full", weights.initial_blocks)
    request = CheckRequest(fn, weights, data, expectation, seed, outputs=outputs, **options)
    with weights.backend.enable_gradients():
        verdict = run_check(request)
    if excluded := outputs.nondifferentiable_outputs:
        note = f"Left out, as outputs that need no gradient: {format_list(excluded)}."
        verdict = replace(verdict, details=(*verdict.details, note))
    if time_axis is None:
        return replace(verdict, first_failing=None, steps=None, right_at=(), wrong_at=())
    return verdict
