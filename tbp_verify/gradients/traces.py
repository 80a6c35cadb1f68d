"""The original LSTM's truncated gradient, computed forward in time by eligibility traces."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from tbp_verify.core import limits
from tbp_verify.core.arrays import Array, Blocks, to_float_array
from tbp_verify.core.errors import InputError
from tbp_verify.core.rules import TBP, Rule
from tbp_verify.models.architecture import Model
from tbp_verify.models.builtin import MODELS, resolve_model
from tbp_verify.models.case import Case, make_initial_state, validate_params
from tbp_verify.models.losses import validate_loss, validate_targets

TBP_LSTM = MODELS["tbp-lstm"]


def join_blocks_by_gate(blocks: Blocks) -> Blocks:
    """Return one matrix per gate, acting on [h(t-1), x(t), 1], or on [h(t), 1] for the readout."""
    return {
        gate.name: np.column_stack([blocks[block] for block in gate.blocks.values()])
        for gate in TBP_LSTM.gates
    }


def split_into_blocks(matrices: Blocks) -> Blocks:
    """Invert `join_blocks_by_gate`. The blocks are copies."""
    limits.check_resource_limits(
        "a copy of the weights", float_count=_count_parameters(matrices), sizes_to_reduce="hidden"
    )
    units = len(matrices["cell"])
    columns: dict[str, slice | int] = {"h": slice(units), "x": slice(units, -1), "bias": -1}
    blocks = {
        block: matrices[gate.name][:, columns[source]].copy()
        for gate in TBP_LSTM.gates
        for source, block in gate.blocks.items()
    }
    return {block: blocks[block] for block in TBP_LSTM.blocks}  # the model's own key objects


def _count_parameters(blocks: Blocks) -> int:
    return sum(block.size for block in blocks.values())


def compute_sigmoid(z: Array) -> tuple[Array, Array]:
    """Return the sigmoid of `z` and its derivative."""
    y = 1 / (1 + np.exp(-z))
    return y, y / (1 + np.exp(z))


def compute_gate_activations(w: Blocks, u: Array) -> list[tuple[Array, Array]]:
    """Return the value and the derivative of the gates i, f, g and o for the input `u`."""
    i, f, g, o = (u @ w[gate].T for gate in ("input", "forget", "cell", "output"))
    candidate = np.tanh(g), np.cosh(g) ** -2
    return [compute_sigmoid(i), compute_sigmoid(f), candidate, compute_sigmoid(o)]


def _validate_model(params: Mapping[str, ArrayLike], model: str | Model | None) -> None:
    """Require that `params` is declared as, or originates from, the built-in `tbp-lstm`."""
    # `lstm` has equal block names and shapes, so only the identity of the keys distinguishes them.
    # An update such as `{name: w - g[name] for name, w in params.items()}` keeps the key objects.
    if model is None and not set(map(id, params)) & set(map(id, TBP_LSTM.blocks)):
        raise InputError(
            "params does not come from a tbp-lstm case or recipe, and Traces computes no other "
            "model. Pass model='tbp-lstm' if the weights are of that model; otherwise use "
            "tv.gradient(case, 'tbp')"
        )
    if model is not None and (declared := resolve_model(model)) != TBP_LSTM:
        raise InputError(
            f"model is {declared.name!r}, but Traces computes only the built-in tbp-lstm; "
            "use tv.gradient(case, 'tbp')"
        )


class Traces:
    """The `tbp` gradient of a `tbp-lstm`, accumulated one step at a time in constant memory.

    With a nonzero `rate` it learns online: each step subtracts `rate` times its gradient from the
    weights, and the traces are not reset. The first step copies the weights, and fixes the input
    size and the batch size.

    Args:
        params: The weights of a `tbp-lstm`.
        model: The model of `params`. Required unless its keys come from a `tbp-lstm` case,
            recipe or gradient.
        loss: "squared" or "cross-entropy".
        state: The initial `h` and `c`, zero by default.
        rate: The learning rate.

    Raises:
        InputError: If the model of `params` is unknown or is not `tbp-lstm`, or if `loss` or `rate`
            is invalid.

    Examples:
        >>> case = tv.Recipe("tbp-lstm", steps=30, hidden=8).case()
        >>> traces = tv.Traces(case.params)
        >>> for x, target in zip(case.inputs, case.targets, strict=True):
        ...     traces.step(x, target)
        >>> traces.gradient["forget.h"].shape
        (8, 8)
    """

    def __init__(
        self,
        params: Mapping[str, ArrayLike],
        *,
        model: str | Model | None = None,
        loss: str = "squared",
        state: Mapping[str, ArrayLike] | None = None,
        rate: float = 0.0,
    ) -> None:
        validate_loss(loss)
        self.rate = rate
        if not isinstance(params, Mapping):
            raise InputError(f"params has type {type(params).__name__}; expected a dict of arrays")
        _validate_model(params, model)
        self._initial_params, self._initial_state = params, state
        self._loss = loss
        self._input_shape: tuple[int, ...] | None = None

    @property
    def rate(self) -> float:
        """The learning rate, which may be set between steps."""
        return self._rate

    @rate.setter
    def rate(self, rate: float) -> None:
        value = to_float_array(rate, "rate")
        if value.ndim or value < 0:
            raise InputError(f"rate={value} is invalid; expected a non-negative scalar")
        self._rate = float(value)

    def _allocate_traces(self, params: Blocks, state: Blocks) -> None:
        self._h, self._c = state["h"], state["c"]
        (batch, units), outputs = self._h.shape, len(params["readout.bias"])
        input_size = units + params["cell.x"].shape[1] + 1
        # The weights, their gradient and the copy for the caller; online, also the updated weights.
        copy_count = 4 if self._rate else 3
        # Three traces, one temporary of that size, and the vectors of one step.
        floats_per_sequence = (4 * units + 3) * input_size + 24 * units + 6 * outputs
        float_count = copy_count * _count_parameters(params) + batch * floats_per_sequence
        limits.check_resource_limits(
            "keeping the traces", float_count=float_count, sizes_to_reduce="batch or hidden"
        )
        self._weights = join_blocks_by_gate(params)
        self._gradient_sums = {gate: np.zeros_like(w) for gate, w in self._weights.items()}
        shape = (batch, units, input_size)
        self._traces = {gate: np.zeros(shape) for gate in ("cell", "input", "forget")}

    def step(self, x: ArrayLike, target: ArrayLike | None = None, weight: ArrayLike = 1.0) -> None:
        """Advance by one time step, and accumulate the gradient of its loss.

        Args:
            x: The input, of shape (D,) or (B, D).
            target: The target, or for cross-entropy a class label or class probabilities. None
                means that this step has no loss.
            weight: The factor of this step's loss: a scalar, or one value per sequence.

        Raises:
            InputError: If an argument has an invalid shape or is not finite, or if the traces
                exceed the memory limit.
        """
        x, weight = to_float_array(x, "x"), to_float_array(weight, "weight")
        if self._input_shape is None:
            if x.ndim not in (1, 2) or not x.size:
                raise InputError(f"x has shape {x.shape}; expected (D,) or (B, D) for one step")
            batch, features = np.atleast_2d(x).shape
            params, units, _ = validate_params(TBP_LSTM, self._initial_params, features)
            self._allocate_traces(params, make_initial_state(self._initial_state, units, batch))
            self._input_shape = x.shape
        if x.shape != self._input_shape:
            raise InputError(f"x has shape {x.shape}; the first step had {self._input_shape}")
        if weight.shape not in ((), x.shape[:-1]):
            raise InputError(f"weight has shape {weight.shape}; expected () or {x.shape[:-1]}")
        if target is not None:
            output_count = len(self._weights["readout"])
            target = validate_targets(target, self._loss, x.shape[:-1], output_count)
        self._last_readout = self._weights["readout"]
        with np.errstate(all="ignore"):
            self._update_traces(np.atleast_2d(x), target, weight.reshape(-1, 1))

    def _update_traces(self, x: Array, target: Array | None, weight: Array) -> None:
        w, e, ones = self._weights, self._traces, np.ones((len(x), 1))
        u = np.hstack([self._h, x, ones])
        gates = compute_gate_activations(w, u)
        (i, i_derivative), (f, f_derivative), (g, g_derivative), (o, o_derivative) = gates

        # e[gate][b, j, m] is the derivative of c[b, j] by the weight w[gate][j, m].
        decay, inputs = f[:, :, None], u[:, None, :]
        e["cell"] *= decay
        e["cell"] += (i * g_derivative)[:, :, None] * inputs
        e["input"] *= decay
        e["input"] += (g * i_derivative)[:, :, None] * inputs
        e["forget"] *= decay
        e["forget"] += (self._c * f_derivative)[:, :, None] * inputs
        c = self._c = f * self._c + i * g
        h = self._h = o * c
        if target is None:
            return

        v = np.hstack([h, ones])
        readout_cotangent = weight * self._compute_readout_cotangent(v @ w["readout"].T, target)
        h_cotangent = readout_cotangent @ w["readout"][:, :-1]
        c_cotangent = o * h_cotangent
        self._apply_gradient("readout", readout_cotangent.T @ v)
        self._apply_gradient("output", (h_cotangent * c * o_derivative).T @ u)
        for gate, trace in e.items():
            self._apply_gradient(gate, np.einsum("bj,bjm->jm", c_cotangent, trace))

    def _apply_gradient(self, gate: str, gradient: Array) -> None:
        self._gradient_sums[gate] += gradient
        if self._rate:  # not in place, since `output` needs the readout's previous weights
            gradient *= -self._rate
            self._weights[gate] = np.add(self._weights[gate], gradient, out=gradient)

    def _compute_readout_cotangent(self, z: Array, target: Array) -> Array:
        if self._loss == "squared":
            y, derivative = compute_sigmoid(z)
            return (y - target) * derivative
        exponentials = np.exp(z - z.max(axis=1, keepdims=True))
        scales = target.sum(axis=-1) / exponentials.sum(axis=1)
        cotangent: Array = exponentials * scales[:, None] - target
        # Each row sums to zero. Use that for the most likely class, where p - 1 cancels digits.
        cotangent[np.arange(len(z)), z.argmax(axis=1)] -= cotangent.sum(axis=1)
        return cotangent

    @property
    @np.errstate(all="ignore")
    def output(self) -> Array:
        """The last step's prediction before its weight update; for cross-entropy, the logits."""
        if self._input_shape is None:
            raise InputError("the traces have no output before their first step; call step()")
        z = self._h @ self._last_readout[:, :-1].T + self._last_readout[:, -1]
        prediction = compute_sigmoid(z)[0] if self._loss == "squared" else z
        return prediction.reshape(*self._input_shape[:-1], -1)

    @property
    def gradient(self) -> Blocks:
        """The sum of the steps' truncated gradients so far, each at its own step's weights."""
        if self._input_shape is None:
            raise InputError("the traces have no gradient before their first step; call step()")
        return split_into_blocks(self._gradient_sums)

    @property
    def params(self) -> Blocks:
        """A copy of the current weights."""
        if self._input_shape is None:
            items = self._initial_params.items()
            return {name: to_float_array(block, f"block {name!r}").copy() for name, block in items}
        return split_into_blocks(self._weights)


def supports_traces(case: Case, rule: Rule) -> bool:
    """Return whether `trace_gradient` computes the gradient of `case` under `rule`."""
    return rule == TBP and case.model == TBP_LSTM and not case.signals


def trace_gradient(case: Case) -> Blocks:
    """Compute the `tbp` gradient forward in time with `Traces`, independently of `gradient`.

    Args:
        case: A `tbp-lstm` case that has targets and no signals.

    Returns:
        The gradient of each parameter block, by name.

    Raises:
        InputError: If `case` is not such a case, or if the traces exceed the memory limit.
    """
    if not supports_traces(case, TBP) or case.targets is None:
        raise InputError(
            f"case has model {case.model.name!r}; the traces need a tbp-lstm case with targets and "
            "without signals. Use tv.gradient(case, 'tbp')"
        )
    # A Case is already validated, so bypass the validation in `step`.
    traces = Traces(case.params, model=case.model, loss=case.loss)
    traces._allocate_traces(case.params, case.state)
    with np.errstate(all="ignore"):
        for x, target, weight in zip(case.inputs, case.targets, case.mask[..., None], strict=True):
            traces._update_traces(x, target, weight)
    return split_into_blocks(traces._gradient_sums)
