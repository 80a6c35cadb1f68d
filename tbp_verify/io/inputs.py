"""Build batches from a weight file, an input array, and targets or an output cotangent."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tbp_verify.core import limits
from tbp_verify.core.arrays import Array
from tbp_verify.core.errors import InputError
from tbp_verify.core.rng import create_rng
from tbp_verify.io.arrays import read_array
from tbp_verify.io.checkpoints import read_tensors, rename_tensors
from tbp_verify.io.model_topology import ModelTopology
from tbp_verify.io.padding import Mask
from tbp_verify.io.sequences import SequenceBatch, apply_step_mask, validate_no_fill_values
from tbp_verify.io.sources import RandomSignalSource, SignalFileSource, Source, TargetsSource
from tbp_verify.io.weight_layout import RecurrentWeights
from tbp_verify.models.case import Case
from tbp_verify.models.losses import validate_targets

_IGNORE_INDEX = -100  # the `ignore_index` of PyTorch's cross-entropy


@dataclass(frozen=True)
class FileOptions:
    """The options of `tbp-verify measure` that define what is measured."""

    weights: Path
    data: Path
    layer: str | None
    nonlinearity: str | None
    map: tuple[str, ...]
    ignore: tuple[str, ...]
    batch_first: bool | None
    batch_size: int | None
    lengths: Path | None
    unpadded: bool
    targets: Path | None
    readout: str | None
    loss: str | None
    last: bool
    signal: Path | None
    seed: int

    def __post_init__(self) -> None:
        if self.targets and self.signal:
            raise InputError("pass --targets or --signal, not both")
        if self.lengths and self.unpadded:
            raise InputError("pass --lengths or --unpadded, not both")
        if not self.targets and (self.readout is not None or self.loss or self.last):
            raise InputError("--readout, --loss and --last need --targets")

    def load_batches(self) -> tuple[RecurrentWeights, list[Case], Source]:
        """Return the layer's weights, one case for each batch, and a record of the source files."""
        tensors = rename_tensors(read_tensors(self.weights), self.map)
        topology = ModelTopology(tensors, self.layer, self.nonlinearity, self.ignore)
        if self.targets or self.signal:
            topology.validate_single_recurrence()
        layers = topology.layers
        sequences = SequenceBatch(self.data, layers.input_size, self.batch_first, self.lengths)
        sequence_count = sequences.sequence_count
        if (batch_size := self.batch_size or sequence_count) > sequence_count:
            raise InputError(f"--batch-size {batch_size} exceeds the {sequence_count} sequences")
        provenance: dict[str, Any] = {
            "weights": self.weights.name,
            "layer": topology.layer_name,
            "data": self.data.name,
            "left_out": sequence_count % batch_size,
        }
        source: Source
        if self.targets:
            name, case = self._build_target_case(self.targets, topology, sequences)
            source = TargetsSource(**provenance, readout=name, loss=case.loss, last=self.last)
        elif self.signal:
            case = self._build_signal_case(layers, sequences)
            source = SignalFileSource(**provenance, file=self.signal.name)
        else:
            case = self._build_signal_case(layers, sequences)
            source = RandomSignalSource(**provenance, seed=self.seed)
        if not (self.lengths or self.unpadded):
            sequences.validate_no_padding(compute_loss_mask(case))
        return layers, _split_batches(case, batch_size), source

    def _build_target_case(
        self, path: Path, topology: ModelTopology, sequences: SequenceBatch
    ) -> tuple[str, Case]:
        """Return the readout's name, and a case whose loss compares its output with the targets."""
        name, weight, bias = topology.load_readout(self.readout)
        sequences.check_memory(len(bias))
        targets, mask = self._read_targets(path, sequences, len(bias))
        if targets.shape[-1] > len(bias):  # sigmoid(z) equals softmax([0, z])[1]
            weight, bias = np.vstack([0 * weight, weight]), np.append(0.0, bias)
        layers = topology.layers
        params = layers.to_blocks()
        params |= {f"readout.{layers.output_state}": weight, "readout.bias": bias}
        model, loss = layers.build_model(readout=True), self.loss or "squared"
        return name, Case(model, params, sequences.data, targets, loss=loss, mask=mask)

    def _read_targets(
        self, path: Path, sequences: SequenceBatch, output_size: int
    ) -> tuple[Array, Mask]:
        """Return the targets, with shape (T, B, outputs), and the mask of steps with a loss."""
        array, leading_shape = read_array(path), sequences.leading_shape
        if self.last:
            leading_shape = (sequences.sequence_count,) if len(leading_shape) == 2 else ()
        is_classification = self.loss == "cross-entropy"
        if array.shape not in (leading_shape, (*leading_shape, output_size)):
            labels = f", or {leading_shape} for class labels" if is_classification else ""
            raise InputError(
                f"{path} has shape {array.shape}; expected {(*leading_shape, output_size)}{labels}"
            )
        if array.shape == leading_shape and output_size > 1 and not is_classification:
            raise InputError(
                f"{path} has one value per step, but the readout has {output_size} outputs; "
                "if they are class labels, pass --loss cross-entropy"
            )
        if self.last:
            targets, mask = array.reshape(1, sequences.sequence_count, -1), sequences.last_step_mask
        else:
            targets, mask = sequences.to_time_major(array), sequences.valid_mask
        targets = apply_step_mask(targets, mask, path)
        if is_classification:
            if output_size == 1 or array.shape == leading_shape:
                targets = targets[..., 0]
                mask = mask & (targets != _IGNORE_INDEX)
            if output_size == 1:
                targets = np.stack([1 - targets, targets], axis=-1)
            return _convert_to_probabilities(targets, mask, max(output_size, 2)), mask
        validate_no_fill_values(targets, mask, path)
        if self.loss is None and np.array_equal(np.unique(targets[mask]), [0, 1]):
            raise InputError(
                f"the targets in {path} are all 0 or 1, like class labels; pass --loss squared, "
                "--loss cross-entropy, or the gradient of another loss as --signal"
            )
        return targets, mask

    def _build_signal_case(self, layers: RecurrentWeights, sequences: SequenceBatch) -> Case:
        """Return a case whose output cotangent is `--signal`, or else standard normal noise."""
        sequences.check_memory(layers.output_size)
        if self.signal:
            signal = read_array(self.signal)
            if signal.shape != (expected := (*sequences.leading_shape, layers.output_size)):
                raise InputError(
                    f"{self.signal} has shape {signal.shape}; expected {expected}, the loss's "
                    "gradient with respect to the layer's output, with the axes of --data"
                )
            signal = sequences.to_time_major(signal)
            signal = apply_step_mask(signal, sequences.valid_mask, self.signal)
        else:
            shape = (sequences.step_count, sequences.sequence_count, layers.output_size)
            signal = create_rng(self.seed, "error signal").standard_normal(shape)
            signal *= sequences.valid_mask[..., None]
        signals = {layers.output_state: signal}
        return Case(layers.build_model(), layers.to_blocks(), sequences.data, signals=signals)


def compute_loss_mask(case: Case) -> Mask:
    """Return the (T, B) mask of steps that have a loss or a nonzero output cotangent."""
    masks = [signal.any(axis=-1) for signal in case.signals.values()]
    if case.targets is not None:
        masks.append(case.mask != 0)
    return np.asarray(np.any(masks, axis=0))


def _convert_to_probabilities(targets: Array, mask: Mask, class_count: int) -> Array:
    """Validate labels or probabilities where `mask` is true. Other steps become uniform."""
    if not mask.any():
        raise InputError(f"every label in --targets is {_IGNORE_INDEX}, so no step has a loss")
    probabilities = np.full((*mask.shape, class_count), 1 / class_count)
    probabilities[mask] = validate_targets(
        targets[mask], "cross-entropy", (int(mask.sum()),), class_count
    )
    return probabilities


def _split_batches(case: Case, batch_size: int) -> list[Case]:
    """Split `case` into full batches. A short last batch is dropped: it would look like noise."""
    batch_count = case.batch // batch_size
    parameter_count = sum(block.size for block in case.params.values())
    limits.check_resource_limits(
        f"holding {batch_count:,} batches",
        float_count=batch_count * parameter_count,
        sizes_to_reduce="their number",
    )
    return [
        case.replace(
            inputs=case.inputs[:, batch],
            targets=None if case.targets is None else case.targets[:, batch],
            mask=None if case.targets is None else case.mask[:, batch],
            signals={name: signal[:, batch] for name, signal in case.signals.items()},
            state=None,
        )
        for batch in (slice(n * batch_size, (n + 1) * batch_size) for n in range(batch_count))
    ]
