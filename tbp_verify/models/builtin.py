"""The built-in models. To add one, append it to `MODELS` and list its name in `names.py`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import autograd.numpy as anp

from tbp_verify.core import limits
from tbp_verify.core.arrays import validate_integer
from tbp_verify.core.errors import InputError
from tbp_verify.models.architecture import BIAS, INPUT, Gate, Model, Stage


def _update_cell_state(i: Any, f: Any, g: Any, c: Any) -> tuple[Any]:
    return (f * c + i * g,)


def _update_lstm_without_tanh(i: Any, f: Any, g: Any, o: Any, c: Any) -> tuple[Any, Any]:
    (c,) = _update_cell_state(i, f, g, c)
    return c, o * c


def _update_lstm(i: Any, f: Any, g: Any, o: Any, c: Any) -> tuple[Any, Any]:
    (c,) = _update_cell_state(i, f, g, c)
    return c, o * anp.tanh(c)


def _update_lstm_1997(i: Any, o: Any, z: Any, c: Any) -> tuple[Any, Any, Any, Any]:
    # The paper's 4σ(z) - 2 is 2 tanh(z / 2), and its 2σ(c) - 1 is tanh(c / 2).
    c = c + i * (2 * anp.tanh(0.5 * z))
    return c, o * anp.tanh(0.5 * c), i, o


def _apply_output_gate(o: Any, use: Any) -> tuple[Any]:
    return (o * use,)


def _update_gru(reset: Any, update: Any, new: Any, recall: Any, h: Any) -> tuple[Any]:
    return ((1 - update) * anp.tanh(new + reset * recall) + update * h,)


def _make_lstm_gates(suffix: str = "", layer_input: str = INPUT) -> list[Gate]:
    sources = (f"h{suffix}", layer_input, BIAS)
    return [
        Gate(f"input{suffix}", "sigmoid", sources),
        Gate(f"forget{suffix}", "sigmoid", sources, forgets=True),
        Gate(f"cell{suffix}", "tanh", sources),
        Gate(f"output{suffix}", "sigmoid", sources),
    ]


def _make_lstm_layer(suffix: str, layer_input: str) -> list[Stage]:
    c, h = f"c{suffix}", f"h{suffix}"
    return [Stage(_make_lstm_gates(suffix, layer_input), (c, h), _update_lstm, (c,))]


def _make_projected_lstm_layer(suffix: str, layer_input: str) -> list[Stage]:
    c, m, h = f"c{suffix}", f"m{suffix}", f"h{suffix}"
    return [
        Stage(_make_lstm_gates(suffix, layer_input), (c, m), _update_lstm, (c,)),
        Stage([Gate(f"projection{suffix}", "identity", (m,))], (h,), width=0.5),
    ]


def _make_gru_layer(suffix: str, layer_input: str) -> list[Stage]:
    h = f"h{suffix}"
    gates = [
        Gate(f"reset{suffix}", "sigmoid", (h, layer_input, BIAS)),
        Gate(f"update{suffix}", "sigmoid", (h, layer_input, BIAS), forgets=True),
        # The reset gate scales only the recurrent half of the candidate, so each half is a gate.
        Gate(f"new{suffix}", "identity", (layer_input, BIAS)),
        Gate(f"recall{suffix}", "identity", (h, BIAS)),
    ]
    return [Stage(gates, (h,), _update_gru, (h,))]


def _make_rnn_layer(activation: str, suffix: str, layer_input: str) -> list[Stage]:
    h = f"h{suffix}"
    return [Stage([Gate(h, activation, (h, layer_input, BIAS))], (h,))]


CELLS: dict[str, Callable[[str, str], list[Stage]]] = {
    "lstm": _make_lstm_layer,
    "projected-lstm": _make_projected_lstm_layer,
    "gru": _make_gru_layer,
    "rnn": partial(_make_rnn_layer, "tanh"),
    "relu-rnn": partial(_make_rnn_layer, "relu"),
}


def make_layer_suffixes(layer_count: int) -> list[str]:
    """Return each layer's name suffix: empty for a single layer, else its index, as in PyTorch."""
    return [str(index) for index in range(layer_count)] if layer_count > 1 else [""]


def stack(cell: str, layers: int = 1, *, bias: bool = True, readout: bool = True) -> Model:
    """Build a model from layers of one of PyTorch's cells.

    Args:
        cell: "lstm", "projected-lstm", "gru", "rnn" or "relu-rnn".
        layers: The number of layers, at most 1,000.
        bias: Whether the gates of the cells have biases.
        readout: Whether a linear readout follows the last layer.

    Returns:
        The model. With several layers, each gate and state name ends in its layer's index.

    Raises:
        InputError: If `cell` is unknown, or `layers` is out of range.

    Example:
        >>> list(stack("rnn", 2).edges)
        ['h0.h0', 'h1.h1']
    """
    if not isinstance(cell, str) or (cell := cell.lower()) not in CELLS:
        raise InputError(f"unknown cell {cell!r}; the cells are {', '.join(CELLS)}")
    if validate_integer(layers, "layers") > limits.MAX_LAYERS:
        raise InputError(f"layers={layers:,} exceeds the limit of {limits.MAX_LAYERS:,}")
    stages, layer_input = [], INPUT
    for suffix in make_layer_suffixes(layers):
        stages += CELLS[cell](suffix, layer_input)
        layer_input = f"h{suffix}"
    return Model(
        cell if layers == 1 else f"{cell}-x{layers}",
        stages if bias else [_remove_biases(stage) for stage in stages],
        Gate("readout", "identity", (layer_input, BIAS)) if readout else None,
    )


def _remove_biases(stage: Stage) -> Stage:
    gates = [replace(g, sources=[s for s in g.sources if s != BIAS]) for g in stage.gates]
    return replace(stage, gates=gates)


*_CELL_STATE_GATES, _OUTPUT_GATE = _make_lstm_gates()
_SOURCES_1997 = ("h", "i", "o", INPUT, BIAS)
_GATES_1997 = (
    Gate("input", "sigmoid", _SOURCES_1997, shared_by=2),
    Gate("output", "sigmoid", _SOURCES_1997, shared_by=2),
    Gate("cell", "identity", _SOURCES_1997),
)

MODELS = {
    model.name: model
    for model in (
        Model(
            "tbp-lstm",
            [Stage(_make_lstm_gates(), ("c", "h"), _update_lstm_without_tanh, ("c",))],
            Gate("readout", "sigmoid", ("h", BIAS)),
        ),
        Model(
            "four-gate-lstm",
            [
                Stage(_CELL_STATE_GATES, ("c",), _update_cell_state, ("c",)),
                Stage([_OUTPUT_GATE, Gate("use", "tanh", ("c", BIAS))], ("h",), _apply_output_gate),
            ],
            Gate("readout", "identity", ("h", BIAS)),
        ),
        Model(
            "stacked-rnn",
            [
                Stage([Gate("s", "sigmoid", (INPUT, "s"))], ("s",)),
                Stage([Gate("z", "sigmoid", ("s", "z"))], ("z",)),
            ],
            Gate("readout", "identity", ("z",)),
        ),
        *(stack(cell) for cell in CELLS),
        stack("lstm", 2),
        stack("gru", 2),
        Model(
            "lstm-1997",
            [Stage(_GATES_1997, ("c", "h", "i", "o"), _update_lstm_1997, ("c",))],
            Gate("readout", "sigmoid", ("h", BIAS)),
        ),
    )
}


def resolve_model(model: str | Model) -> Model:
    """Return `model` itself, or the built-in model with that case-insensitive name."""
    if isinstance(model, Model):
        return model
    if not isinstance(model, str) or model.lower() not in MODELS:
        raise InputError(f"unknown model {model!r}; the models are {', '.join(MODELS)}")
    return MODELS[model.lower()]
