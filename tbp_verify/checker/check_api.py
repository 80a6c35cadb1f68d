"""`check` and `assert_gradient`: verify that a function's gradient follows a rule."""

import math
import sys
from collections.abc import Callable
from typing import Any

from tbp_verify.backends.arrays import is_module
from tbp_verify.backends.sequences import TimeAxis
from tbp_verify.checker.adapters.data import SequenceData
from tbp_verify.checker.adapters.expectation import Expect, Expectation, parse_expected_rules
from tbp_verify.checker.adapters.tolerance import Tolerance
from tbp_verify.checker.adapters.weights import InPlaceWeights, Weights
from tbp_verify.checker.messages.conclusion import TOO_SMALL
from tbp_verify.checker.stages import CheckRequest, run_check
from tbp_verify.checker.verdict import Verdict
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable, format_list
from tbp_verify.core.listeners import Observation, notify_listeners

_STEP_SIGNATURE = "step(params, state, *data_t) -> (state, loss_t)"


def check(
    fn: Callable[..., Any],
    params: Any,
    data: Any,
    expect: Expect = "full",
    step: Callable[..., Any] | None = None,
    state: Any = None,
    seed: int = 0,
    *,
    fresh: bool = True,
    resolution: float | None = None,
    rtol: float | None = None,
    time_axis: TimeAxis = 0,
    multiple_of: int = 1,
) -> Verdict:
    """Check that `fn` computes the gradient that `expect` defines, and diagnose it if not.

    Args:
        fn: The function under test, `fn(params, *data) -> (loss, grads)`, with `grads` shaped
            like `params`. It is also called on prefixes of `data`, and at other parameter values.
        params: An `nn.Module`, or a tree of NumPy, PyTorch or JAX arrays.
        data: A tuple of arrays with time on `time_axis`.
        expect: A rule, or a dict with a rule for each block or group of blocks.
        step: The forward pass of one step, `step(params, state, *data_t) -> (state, loss_t)`,
            which may call `tv.stop`. It is required to verify or to identify a truncation.
        state: The initial state for `step`: any tree, None, or a function of `params`.
        seed: The seed of the random directions and parameter values.
        fresh: Whether to check at random parameter values too. Pass False if the parameters
            are constrained.
        resolution: The relative error that a pass must rule out in every block, from 1e-7 to
            0.1. The default is 1e-4, or more in half precision.
        rtol: The relative error to allow in each block, for an intentional approximation.
        time_axis: The time axis of `data`, or one for each array, with None for an array
            that has no time axis.
        multiple_of: Only prefixes whose length is a multiple of this are tested.

    Returns:
        The verdict, which is truthy only for a pass.

    Raises:
        InputError: If an argument is invalid, or if `fn` or `step` raises or returns a value
            of the wrong form.

    Example:
        >>> def fn(w, xs):
        ...     return np.sin(xs @ w).sum(), np.cos(xs @ w) @ xs
        >>> tv.check(fn, np.ones(3), (np.eye(3),)).status
        'pass'
    """
    weights = InPlaceWeights(params, [params]) if is_module(params) else Weights(params)
    expectation = Expectation(expect, weights.initial_blocks)
    if step is None and expectation.truncations:
        raise InputError(
            f"expect={expectation.truncations[0]} requires step, but step=None; "
            f"pass {_STEP_SIGNATURE} and state, the initial state"
        )
    if step is None and state is not None:
        raise InputError(f"state requires step, but step=None; pass {_STEP_SIGNATURE}")
    if step is not None and not callable(step):
        raise InputError(f"step={step!r} is not callable; pass {_STEP_SIGNATURE}")
    sequences, tolerance = SequenceData(data, time_axis, multiple_of), Tolerance(rtol)
    request = CheckRequest(
        fn, weights, sequences, expectation, seed, fresh, resolution, tolerance, step, state
    )
    return run_check(request)


def assert_gradient(
    fn: Callable[..., Any],
    params: Any,
    data: Any,
    expect: Expect = "full",
    *args: Any,
    **options: Any,
) -> Verdict:
    """Run `check`, and raise unless the verdict is a pass.

    Under Hypothesis, an example that is too small to decide is rejected, so that a failure shrinks
    to the smallest example whose gradient is wrong. Any other inconclusive example fails the test.

    Args:
        fn: The function under test, `fn(params, *data) -> (loss, grads)`.
        params: An `nn.Module`, or a tree of arrays.
        data: A tuple of arrays with a time axis.
        expect: A rule, or a dict with a rule for each block or group of blocks.
        *args: The remaining positional arguments of `check`.
        **options: The keyword arguments of `check`.

    Returns:
        The passing verdict.

    Raises:
        AssertionError: If the verdict is a failure or inconclusive. It holds the message.
        InputError: As `check` does.
    """
    __tracebackhide__ = True
    verdict = check(fn, params, data, expect, *args, **options)
    notify_listeners(lambda: _make_observation(verdict, fn, expect))
    hypothesis = sys.modules.get("hypothesis")
    if TOO_SMALL in verdict.signatures and hypothesis and hypothesis.currently_in_test_context():
        hypothesis.event("too small to tell")
        hypothesis.reject()
    if not verdict:
        raise AssertionError(str(verdict))
    return verdict


def _make_observation(verdict: Verdict, fn: Callable[..., Any], expect: Expect) -> Observation:
    """Describe a verdict for listeners. The error of a correct block is its upper bound."""
    rules = format_list(dict.fromkeys(rule.name for rule in parse_expected_rules(expect).values()))
    errors = {**verdict.right, **verdict.errors}
    return Observation(
        "assert_gradient",
        escape_unprintable(f"{getattr(fn, '__name__', type(fn).__name__)} vs {rules}"),
        verdict.status,
        sizes={"steps": verdict.steps or 0, "weights": sum(verdict.sizes.values())},
        errors={name: error for name, error in errors.items() if math.isfinite(error)},
        message=str(verdict),
    )
