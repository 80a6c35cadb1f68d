"""Records consecutive iterations of a training loop, without changing what they compute."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from tbp_verify.backends.tracking.gates import insert_gate
from tbp_verify.backends.tracking.graph import find_leaves, get_next_sequence_number
from tbp_verify.backends.tracking.interception import find_stored_apply_methods, track_cuts
from tbp_verify.backends.tracking.saved_tensors import SavedTensorStore
from tbp_verify.backends.tracking.tracker import Call, CutTracker
from tbp_verify.core import limits
from tbp_verify.core.errors import InputError
from tbp_verify.recording import distributed
from tbp_verify.recording.names import ScriptNames

type Gradients = dict[int, Tensor]  # by the `id` of each parameter; a missing one is zero

_MEMORY_HEADROOM = 1.2  # for the graph's nodes, and the cotangents of the analysis


class Iteration(NamedTuple):
    """One backward call. `input_ids` is None unless the call selects its inputs."""

    outputs: Sequence[Tensor]
    cotangents: Sequence[Tensor]
    input_ids: frozenset[int] | None
    loss_scale: float


def add_gradient(total: Gradients, key: int, gradient: Tensor, factor: float) -> None:
    """Add to a dense sum in at least float32."""
    gradient = gradient.detach().to_dense().to(torch.promote_types(gradient.dtype, torch.float32))
    if key in total:
        total[key].add_(gradient, alpha=factor)
    else:
        total[key] = gradient * factor


class Window:
    """Starts recording when it is created, and stops in `close`.

    Attributes:
        script_gradient: The sum of what the backward calls produced, without any loss scale.
        skipped_count: The iterations whose scaled gradient overflowed, which `GradScaler` skips.
    """

    def __init__(self, first_iteration: int, planned_count: int | None) -> None:
        self.first_iteration, self._planned_count = first_iteration, planned_count
        self.iterations: list[Iteration] = []
        self.boundaries = [get_next_sequence_number()]
        self.script_gradient: Gradients = {}
        self.leaves: dict[int, Tensor] = {}
        self.names = ScriptNames()
        self.skipped_count = self._validated_count = 0
        self.store = SavedTensorStore(_get_free_memory)
        self.tracker = CutTracker(insert_gate, self.store)
        self._loss_scale: float | None = None
        self._stack = ExitStack()
        self._stack.enter_context(self._observe_loss_scale())
        # The script may load the compiler later, so its stance is set here in any case.
        self._stack.enter_context(torch.compiler.set_stance("force_eager"))
        self._stack.enter_context(track_cuts(self.tracker, find_stored_apply_methods()))

    @property
    def iteration_count(self) -> int:
        return len(self.boundaries) - 1

    def close(self) -> None:
        self._stack.close()

    def _observe_loss_scale(self) -> Any:
        scale_loss = torch.amp.GradScaler.scale

        def scale_and_record(scaler: Any, outputs: Any) -> Any:
            scaled = scale_loss(scaler, outputs)
            self._loss_scale = scaler.get_scale() if scaler.is_enabled() else None
            return scaled

        return patch.object(torch.amp.GradScaler, "scale", scale_and_record)

    def run_backward(
        self,
        engine: Call,
        outputs: Any,
        cotangents: Any,
        create_graph: bool,
        inputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Run one backward call of the script, keep its graph, and record its gradient."""
        if not all(isinstance(each, Tensor) for each in (*outputs, *inputs)):
            self.tracker.unsupported = "a backward call on a GradientEdge"
            self.boundaries.append(get_next_sequence_number())
            return engine(outputs, cotangents, True, create_graph, inputs, *args, **kwargs)
        leaves = find_leaves(output.grad_fn for output in outputs if output.grad_fn)
        selected = [each for each in inputs if each.is_leaf] if inputs else leaves
        trained = [leaf for leaf in selected if not self.tracker.shadows.has_shadow(leaf)]
        if inputs and len(trained) < len(selected):
            self.tracker.report_gradient_of_cut()
        self._register_leaves(trained)
        gradients: Gradients = {}
        with ExitStack() as stack:
            for leaf in trained if kwargs["accumulate_grad"] else ():
                hook = _make_recording_hook(gradients, id(leaf))
                stack.callback(leaf.register_hook(hook).remove)
            self.store.uses_live_parameters = True
            stack.callback(setattr, self.store, "uses_live_parameters", False)
            # Naming the leaves keeps the script's pass out of the shadows' operations.
            result = engine(
                tuple(outputs),
                cotangents,
                True,
                create_graph,
                tuple(inputs or leaves),
                *args,
                **kwargs,
            )
        if not kwargs["accumulate_grad"]:
            for tensor, gradient in zip(inputs, result, strict=True):
                _make_recording_hook(gradients, id(tensor))(gradient)
        input_ids = frozenset(map(id, trained)) if inputs else None
        cotangents = [cotangent.detach().clone() for cotangent in cotangents]
        self._end_iteration(
            Iteration(outputs, cotangents, input_ids, self._loss_scale or 1), gradients
        )
        return result

    def _register_leaves(self, leaves: Sequence[Tensor]) -> None:
        if any(id(leaf) not in self.leaves for leaf in leaves):
            self.leaves |= {id(leaf): leaf for leaf in leaves}
            self.names.scan_stack()

    def _end_iteration(self, iteration: Iteration, gradients: Gradients) -> None:
        self.boundaries.append(get_next_sequence_number())
        self.store.end_iteration()
        if self._loss_scale and not all(g.isfinite().all() for g in gradients.values()):
            self.skipped_count += 1
        else:
            self.iterations.append(iteration)
            for key, gradient in gradients.items():
                add_gradient(self.script_gradient, key, gradient, 1 / iteration.loss_scale)

    def validate_resources(self) -> None:
        """Raise `InputError` as soon as the rest of the window is sure to be of no use."""
        if (count := self.iteration_count) in (0, self._validated_count):
            return
        self._validated_count = count
        if count == 1:
            distributed.find_replicated_parameters(self.names.modules)
        bytes_per_iteration = _MEMORY_HEADROOM * max(self.store.byte_count, 1) / count
        gradient_bytes = sum(gradient.nbytes for gradient in self.script_gradient.values())
        # The analysis holds three more gradients, and two copies in float64.
        available_bytes = _get_free_memory() - 7 * gradient_bytes
        max_count = max(0, int(count + available_bytes / bytes_per_iteration))
        if max_count < (self._planned_count or count + 1):
            raise InputError(
                f"each recorded iteration takes {bytes_per_iteration / 1e9:.2g} GB, so only "
                f"{max_count} fit in memory; set iterations to at most {max_count}, or use a "
                "smaller batch"
            )

    def select_parameters(self) -> dict[int, Tensor]:
        """Return the trained tensors, without inputs that merely require a gradient."""
        updated = self.tracker.updated_ids | self.tracker.optimized_ids
        parameters = {
            key: leaf
            for key, leaf in self.leaves.items()
            if isinstance(leaf, nn.Parameter) or key in updated
        }
        # A parameter that only a truncated path reaches gets no gradient from the script.
        unreached = {
            key: parameter
            for key, parameter in self.names.tensors.items()
            if key in self.tracker.optimized_ids and parameter.requires_grad
        }
        return (parameters or self.leaves) | unreached


def _make_recording_hook(gradients: Gradients, key: int) -> Call:
    def record_gradient(gradient: Tensor | None) -> None:
        if gradient is not None:
            add_gradient(gradients, key, gradient, 1)

    return record_gradient


def _get_free_memory() -> float:
    """Return the free bytes of the GPU if one is in use, and otherwise those of the host."""
    if not torch.cuda.is_initialized():
        return limits.get_available_memory()
    cached_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return float(torch.cuda.mem_get_info()[0] + cached_bytes)
