"""Records a PyTorch step. The state is detached before each call, and each call keeps its graph."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tbp_verify.backends.arrays import detach_array, get_epsilon, is_module
from tbp_verify.backends.autodiff import (
    Autodiff,
    BatchedVjp,
    Step,
    StepRecord,
    VjpResult,
    parse_step_result,
)
from tbp_verify.backends.parameters import Parameters
from tbp_verify.backends.protocol import Arrays, Backend, GeneratorHandle
from tbp_verify.backends.torch_graph import TorchGraphInspector
from tbp_verify.backends.torch_internals import TorchDispatchMode, is_compiler_loaded
from tbp_verify.backends.torch_snapshot import ModelSnapshot, are_tensors_equal, swap_data
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable, format_list
from tbp_verify.core.trees import Tree


def compute_gradients(
    pairs: Sequence[tuple[Tensor, Tensor]], groups: Sequence[Arrays], create_graph: bool = False
) -> list[Arrays]:
    """Backpropagate (output, cotangent) `pairs` to each group of tensors, and retain the graph."""
    pairs = [(output, cotangent) for output, cotangent in pairs if output.requires_grad]
    if not pairs:
        return [{} for _ in groups]
    outputs, cotangents = zip(*pairs, strict=True)
    inputs = [*group.values() for group in groups]
    options = {"retain_graph": True, "create_graph": create_graph, "allow_unused": True}
    gradients = iter(torch.autograd.grad(outputs, inputs, cotangents, **options))
    return [
        {name: gradient for name in group if (gradient := next(gradients)) is not None}
        for group in groups
    ]


def _get_tensors(tree: Tree) -> Arrays:
    return {name: leaf for name, leaf in tree.leaves.items() if isinstance(leaf, Tensor)}


def _get_float_tensors(tree: Tree) -> Arrays:
    return {name: tensor for name, tensor in _get_tensors(tree).items() if get_epsilon(tensor)}


def _make_leaf(tensor: Tensor) -> Tensor:
    return (tensor.clone() if tensor.is_inference() else tensor).detach().requires_grad_()


def _force_eager() -> AbstractContextManager[Any]:
    """Disable compilation, since a compiled backward pass cannot be rerun or differentiated."""
    if not is_compiler_loaded():
        return nullcontext()
    # Only the compiler's backend is changed, because `torch.cond` and the like must be traced.
    return torch.compiler.set_stance(force_backend="eager")  # type: ignore[no-any-return]


class _RandomOperationLog(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        is_random = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
        if is_random and (kwargs or {}).get("generator") is None:
            first_output = result if torch.is_tensor(result) else result[0]
            self.lines.append(f"{operator} {first_output.numel()}\n")
        return result


class TorchStepRecord(StepRecord):
    """One call of the step, with its graph."""

    def __init__(self, step: Step, params: Any, weights: Arrays, state: Any, data: Any) -> None:
        self.input_state, self._weights = state, weights
        tree = Tree(state, "h")
        self.inputs = {name: _make_leaf(leaf) for name, leaf in _get_float_tensors(tree).items()}
        # The step may change its state in place.
        copies = {name: leaf.clone() for name, leaf in (_get_tensors(tree) | self.inputs).items()}
        state, self._traced_loss = parse_step_result(
            step(params, tree.replace_leaves(copies), *data)
        )
        tree = Tree(state, "h")
        self.outputs, self.output_state = _get_float_tensors(tree), tree.map_leaves(detach_array)
        self.loss = detach_array(self._traced_loss)

    def pair_with_outputs(self, cotangents: Arrays) -> list[tuple[Tensor, Tensor]]:
        """Return the (output, cotangent) pairs that `compute_gradients` takes."""
        return [(self.outputs[name], cotangent) for name, cotangent in cotangents.items()]

    def compute_loss_vjp(self) -> VjpResult | None:
        # Releasing the loss frees the tensors that only it needs, such as a large layer's logits.
        loss, self._traced_loss = self._traced_loss, None
        if not (torch.is_tensor(loss) and loss.requires_grad):
            return None
        pairs = [(loss, torch.ones_like(loss))]
        return VjpResult(*compute_gradients(pairs, [self._weights, self.inputs]))

    def compute_vjp(self, cotangents: Arrays) -> VjpResult:
        pairs = self.pair_with_outputs(cotangents)
        return VjpResult(*compute_gradients(pairs, [self._weights, self.inputs]))

    def compute_jvp(self, weight_tangents: Arrays, input_tangents: Arrays) -> Arrays:
        # This differentiates the VJP, because many layers do not support forward mode.
        cotangents = {n: torch.ones_like(out).requires_grad_() for n, out in self.outputs.items()}
        vjps = compute_gradients(
            self.pair_with_outputs(cotangents), [self._weights, self.inputs], create_graph=True
        )
        pairs = [
            (vjp[name].to_dense(), tangents[name])
            for vjp, tangents in zip(vjps, (weight_tangents, input_tangents), strict=True)
            for name in vjp.keys() & tangents.keys()
        ]
        return compute_gradients(pairs, [cotangents])[0] if cotangents else {}

    def find_detached_outputs(self) -> Collection[str]:
        return [name for name, output in self.outputs.items() if not output.requires_grad]

    def get_result_nodes(self) -> list[Any]:
        """Return a graph node for each differentiable output and for the loss, even for a leaf."""
        results = filter(torch.is_tensor, [*self.outputs.values(), self._traced_loss])
        traced = (result for result in results if result.requires_grad)
        return [result.grad_fn or result.clone().grad_fn for result in traced]


class TorchAutodiff(Autodiff):
    """Records steps on the user's own tensors, which temporarily hold a snapshot's values."""

    conjugates_gradient = False
    inspector_class = TorchGraphInspector

    def __init__(self, backend: Backend, parameters: Parameters) -> None:
        super().__init__(backend, parameters)
        with torch.inference_mode(False):
            self.weights = {
                name: weight if weight.requires_grad else weight.clone().requires_grad_()
                for name, weight in self.weights.items()
            }
            self._params = parameters.replace_trained(self.weights)
            tensors = filter(torch.is_tensor, (parameters.leaves | self.weights).values())
            modules = self._params.modules() if is_module(self._params) else ()
            self._snapshot = ModelSnapshot(tensors, modules)
        self._autocast_settings = [
            (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in {weight.device.type for weight in self.weights.values()}
            if torch.amp.is_autocast_available(device)
        ]

    @property
    def recorded_weights(self) -> Arrays:
        return {name: self._snapshot.copies[weight] for name, weight in self.weights.items()}

    def _find_changed_weights(self) -> list[str]:
        recorded = self.recorded_weights
        return [
            n for n, weight in self.weights.items() if not are_tensors_equal(weight, recorded[n])
        ]

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        with self.backward_context(), ExitStack() as stack:
            for setting in self._autocast_settings:
                stack.enter_context(torch.autocast(*setting, cache_enabled=False))
            yield
            if changed := self._find_changed_weights():
                raise InputError(
                    f"step changes the weights ({escape_unprintable(format_list(changed, 4))}), "
                    "which must stay fixed over the sequence; clamp, renormalize or update them "
                    "outside the step"
                )

    @contextmanager
    def backward_context(self) -> Iterator[None]:
        try:
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                self._snapshot.apply_temporarily(),
                _force_eager(),
            ):
                yield
        except torch.OutOfMemoryError as error:
            raise InputError(
                "the steps' graphs do not fit in the device's memory; use a shorter sequence or a "
                "smaller batch, or pass every= to run several steps in one call"
            ) from error

    @contextmanager
    def override_weights(self, weights: Arrays) -> Iterator[None]:
        with swap_data({tensor: weights[name] for name, tensor in self.weights.items()}):
            yield

    def record_step(
        self, step: Step, state: Any, data: tuple[Any, ...], *, may_compile: bool = False
    ) -> StepRecord:
        return TorchStepRecord(step, self._params, self.weights, state, data)

    def get_generators(self) -> list[GeneratorHandle]:
        return self._snapshot.get_generators()

    @contextmanager
    def log_random_operations(self) -> Iterator[list[str]]:
        with _RandomOperationLog() as log:
            yield log.lines

    def find_changed_attributes(self) -> list[str]:
        return self._snapshot.find_changed_attributes()

    def has_recorded_weights(self) -> bool:
        return not self._find_changed_weights()

    def copy_params(self) -> Any:
        weights = {
            name: weight if weight is self.parameters.trained[name] else weight.detach().clone()
            for name, weight in self.weights.items()
        }
        return self.parameters.replace_trained(weights)

    @contextmanager
    def enable_double_backward(self) -> Iterator[None]:
        with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
            yield

    def compute_step_vjps(
        self, records: Sequence[Any], cotangents: Sequence[Arrays]
    ) -> tuple[Arrays, list[Arrays]]:
        entries = zip(records, cotangents, strict=True)
        pairs = [*record.pair_with_outputs(entry) for record, entry in entries]
        groups = [self.weights, *(record.inputs for record in records)]
        gradient, *input_cotangents = compute_gradients(pairs, groups)
        return gradient, input_cotangents

    def make_batched_vjp(
        self, step: Step, records: Sequence[StepRecord], data: Sequence[tuple[Any, ...]]
    ) -> BatchedVjp | None:
        """Run the step once under `vmap`, with time as the batch axis."""
        states = (record.input_state for record in records)
        trees = [Tree(arguments, "") for arguments in zip(states, data, strict=True)]

        def compute_outputs(tensors: Arrays) -> Arrays:
            state, items = trees[0].replace_leaves({n: t.clone() for n, t in tensors.items()})
            output_state, _ = parse_step_result(step(self._params, state, *items))
            return _get_float_tensors(Tree(output_state, "h"))

        try:
            with warnings.catch_warnings(action="ignore"):
                names = _get_tensors(trees[0])
                stacked = {
                    name: torch.stack([tree.leaves[name] for tree in trees]) for name in names
                }
                inputs = _get_float_tensors(Tree(trees[0].replace_leaves(stacked)[0], "h"))
                for tensor in inputs.values():
                    tensor.requires_grad_()
                outputs = torch.vmap(compute_outputs)(stacked)
        except Exception:  # randomness, a branch on a value, or a layer without a batching rule
            return None

        def compute_vjps(cotangents: Sequence[Arrays]) -> tuple[Arrays, list[Arrays]]:
            zeros = {name: torch.zeros_like(output[0]) for name, output in outputs.items()}
            pairs = [
                (output, torch.stack([entry.get(name, zeros[name]) for entry in cotangents]))
                for name, output in outputs.items()
            ]
            gradient, batched = compute_gradients(pairs, [self.weights, inputs])
            rows = {name: tensor.unbind() for name, tensor in batched.items()}
            return gradient, [
                {name: rows[name][t] for name in rows} for t in range(len(cotangents))
            ]

        return compute_vjps
