"""Normalize the input of a measurement: its batches, and the layout of the measured parameters."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from tbp_verify.backends.arrays import is_complex, is_instance_of_loaded_type, to_numpy
from tbp_verify.core.arrays import Array, compute_norm
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import format_list
from tbp_verify.gradients import AnyCase
from tbp_verify.gradients.unrolled import Unrolled
from tbp_verify.io.inputs import compute_loss_mask
from tbp_verify.io.sources import Source, WatchSource
from tbp_verify.io.weight_layout import RecurrentWeights
from tbp_verify.measurement.optimizers import MeasuredWeights
from tbp_verify.measurement.results import DataSummary, NetworkSummary
from tbp_verify.models.case import Case

_CELL_RULES = ("tbp", "snap1", "order:1")


class Part(NamedTuple):
    """A subset of the parameters with its own metrics: a submodule, a layer or a gate."""

    name: str
    depth: int
    layer: int | None = None
    gate: str | None = None


@dataclass(frozen=True, kw_only=True)
class StepSource(Source):
    """Cases from `unroll`."""

    signal: str = field(default="step", init=False)
    time_axis: int | Sequence[int]


@dataclass(frozen=True, kw_only=True)
class CellSource(Source):
    """Instances of `Case`."""

    signal: str = field(default="case", init=False)
    model: str


@dataclass(frozen=True)
class AnalysisInput:
    """Batches at one set of weights, and the layout of their flat gradient vector."""

    cases: Sequence[AnyCase]
    source: Source
    network: NetworkSummary
    data: DataSummary
    weights: MeasuredWeights
    parts: Mapping[Part, Sequence[slice]]  # the slices of each part in the vector
    tensors: Mapping[str, Sequence[slice]]  # the slices of each parameter tensor
    baseline_rules: Sequence[str] = ()
    included_slices: Sequence[slice] = (slice(None),)  # select the vector from a linearization's

    @cached_property
    def groups(self) -> dict[str, Sequence[slice]]:
        """The tensors and the parts. A recommendation must meet the tolerance in each.

        Parts alone are insufficient: a large bias gradient could mask a recurrent matrix's error.
        """
        return {**self.tensors, **{part.name: slices for part, slices in self.parts.items()}}

    def compute_norms(self, vector: Array) -> Array:
        """Return the norm of `vector` in each of `groups`, followed by its total norm."""
        norms = {s: compute_norm(vector[s]) for slices in self.tensors.values() for s in slices}
        groups = [*self.groups.values(), norms]
        return np.array([math.hypot(*(norms[s] for s in slices)) for slices in groups])


def gather_slices(vector: Array, slices: Sequence[slice]) -> Array:
    """Concatenate `slices` of `vector`. A single slice returns a view."""
    return vector[slices[0]] if len(slices) == 1 else np.concatenate([vector[s] for s in slices])


def create_analysis_input(cases: Sequence[Any]) -> AnalysisInput:
    """Return the input for the `cases` argument of `measure`."""
    if cases and all(isinstance(case, Unrolled) for case in cases):
        return _create_unrolled_input(cases)
    if cases and all(isinstance(case, Case) for case in cases):
        return _create_cell_input(cases)
    if cases and all(is_instance_of_loaded_type(x, "tbp_verify.torch", "Seen") for x in cases):
        return _create_watch_input(cases)
    type_names = format_list(dict.fromkeys(type(case).__name__ for case in cases))
    raise InputError(
        "cases must be one or more cases of one kind, from unroll, watch or Case, got "
        f"{type_names}; call measure(case) or measure(*batches)"
    )


def _create_unrolled_input(cases: Sequence[Unrolled]) -> AnalysisInput:
    first, step_counts = cases[0], [case.steps for case in cases]
    weights, values = first.autodiff.weights, first.autodiff.recorded_weights
    _validate_same_weights(_are_equal(values, case.autodiff.recorded_weights) for case in cases)
    if any(case.every != first.every for case in cases):
        lengths = [case.every for case in cases]
        raise InputError(f"the cases have every={lengths}; unroll them with the same value")
    batches: list[Unrolled] = []
    for case in cases:
        batches.append(case.continue_random_state(batches))
    sizes = {name: math.prod(w.shape) * (1 + is_complex(w)) for name, w in weights.items()}
    median_steps = float(np.median(step_counts))
    return AnalysisInput(
        batches,
        StepSource(time_axis=first.time_axis),
        NetworkSummary(sum(sizes.values())),
        DataSummary(len(cases), None, max(step_counts), median_steps, first.every or 1),
        MeasuredWeights(weights, values, first.params),
        _group_by_prefix(sizes),
        _locate_tensors(sizes),
    )


def _create_cell_input(cases: Sequence[Case]) -> AnalysisInput:
    model, params = cases[0].model, cases[0].params
    _validate_same_weights(x.model == model and _are_equal(params, x.params) for x in cases)
    weights = {name: params[name] for name in model.included_blocks}
    sizes = {name: block.size for name, block in weights.items()}
    return AnalysisInput(
        cases,
        CellSource(model=model.name),
        NetworkSummary(sum(sizes.values())),
        _summarize_data(cases),
        MeasuredWeights(weights, weights, params),
        _group_by_prefix(sizes),
        _locate_tensors(sizes),
        _CELL_RULES,
    )


def _create_watch_input(recordings: Sequence[Any]) -> AnalysisInput:
    layers, cases, drifts = zip(*(seen.verified_pass for seen in recordings), strict=True)
    _validate_same_weights(other.is_equal(layers[0]) for other in layers)
    source = WatchSource(drift=max(drifts))
    return create_layer_input(layers[0], cases, source, recordings[0].parameters)


def create_layer_input(
    layers: RecurrentWeights,
    cases: Sequence[Case],
    source: Source,
    parameters: Mapping[str, Any] | None = None,
) -> AnalysisInput:
    """Return the input for PyTorch layers, in PyTorch's layout with two biases per gate.

    Args:
        layers: The weights.
        cases: The batches, whose model has one bias per gate.
        source: The origin of the weights and cotangents.
        parameters: The module's parameter objects, by which an optimizer identifies the weights.

    Returns:
        An input that includes the parameters that are not frozen.

    Raises:
        InputError: Every parameter is frozen.
    """
    trainable = [name for name in layers.gate_slices if name not in layers.frozen]
    if not trainable:
        raise InputError("every parameter is frozen; call requires_grad_() on those to measure")
    gates = [(name, gate) for name in trainable for gate in layers.gate_slices[name]]
    block_sizes = {name: cases[0].params[name].size for name in cases[0].model.included_blocks}
    gate_sizes = [block_sizes[gate.block] for _, gate in gates]
    parts, tensors = defaultdict(list), defaultdict(list)
    for (name, gate), index in zip(gates, _make_slices(gate_sizes), strict=True):
        tensors[name].append(index)
        parts[Part(f"layer {gate.layer}", 0, gate.layer)].append(index)
        parts[Part(f"layer {gate.layer}, {gate.gate}", 1, gate.layer, gate.gate)].append(index)
    network = NetworkSummary(
        parameters=sum(gate_sizes),
        cell=layers.cell,
        depth=layers.layer_count,
        inputs=layers.input_size,
        hidden=layers.hidden_size,
        outputs=layers.output_size,
        bias=layers.has_bias,
        frozen=tuple(layers.frozen),
    )
    values = {name: layers.weights[name] for name in trainable}
    block_slices = _locate_tensors(block_sizes)
    return AnalysisInput(
        cases,
        source,
        network,
        _summarize_data(cases),
        MeasuredWeights({name: (parameters or values)[name] for name in trainable}, values, values),
        parts,
        tensors,
        _CELL_RULES,
        [*block_slices[gate.block] for _, gate in gates],
    )


def _make_slices(sizes: Iterable[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def _locate_tensors(sizes: Mapping[str, int]) -> dict[str, list[slice]]:
    return {name: [index] for name, index in zip(sizes, _make_slices(sizes.values()), strict=True)}


def _group_by_prefix(sizes: Mapping[str, int]) -> dict[Part, list[slice]]:
    """Return a part for each submodule or subtree, and for each top-level parameter."""
    tensors = _locate_tensors(sizes)
    groups: dict[str, list[slice]] = defaultdict(list)
    for name, slices in tensors.items():
        path = name.split(".")
        for depth in range(max(1, len(path) - 1)):
            groups[".".join(path[: depth + 1])] += slices
    # Omit a wrapper of the whole model or of one other part, whose metrics it would repeat.
    innermost = {tuple(s.start for s in slices): name for name, slices in groups.items()}
    names = [name for offsets, name in innermost.items() if len(offsets) < len(sizes)]
    if not names:  # the model has a single submodule, so each tensor is a part
        return {Part(name, 0): slices for name, slices in tensors.items()}
    return {
        Part(name, sum(name.startswith(f"{other}.") for other in names)): groups[name]
        for name in names
    }


def _validate_same_weights(matches: Iterable[bool]) -> None:
    if not all(matches):
        raise InputError(
            "the cases have different models or weights, so their gradients cannot be averaged; "
            "create them with no optimizer step in between, or measure each separately"
        )


def _are_equal(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return list(first) == list(second) and all(
        value is second[name] or np.array_equal(to_numpy(value), to_numpy(second[name]))
        for name, value in first.items()
    )


def _summarize_data(cases: Sequence[Case]) -> DataSummary:
    """Summarize the sequence lengths. The steps after a sequence's last loss count as padding."""
    loss_steps = (compute_loss_mask(case) * np.arange(1, case.steps + 1)[:, None] for case in cases)
    lengths = np.concatenate([steps.max(axis=0) for steps in loss_steps])
    if not lengths.any():
        raise InputError(
            "the loss's cotangent is zero everywhere, so there is no gradient to measure; check "
            "the loss, its mask and the signal"
        )
    return DataSummary(len(cases), len(lengths), int(lengths.max()), float(np.median(lengths)), 1)
