"""PyTorch tensors."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, cast

import array_api_compat.torch
import numpy as np
import torch
from array_api_compat import is_torch_array
from numpy.typing import NDArray
from torch.nn.functional import embedding, embedding_bag
from torch.overrides import TorchFunctionMode

from tbp_verify.backends.arrays import get_dtype_name, get_epsilon
from tbp_verify.backends.protocol import (
    ArrayFunction,
    Arrays,
    Backend,
    CotangentFactory,
    GeneratorHandle,
    OperationSummary,
)
from tbp_verify.backends.source_locations import Site
from tbp_verify.backends.torch_autodiff import TorchAutodiff, compute_gradients
from tbp_verify.backends.torch_snapshot import are_tensors_equal
lazy from tbp_verify.backends.tracking.opening import open_torch_stops


class _OperationObserver(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.summary = OperationSummary()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        # Under autocast, the results have a lower precision than the parameters.
        if torch.is_tensor(result) and result.requires_grad:
            self.summary.epsilons[get_dtype_name(result)] = get_epsilon(result) or 0.0
        if function in (embedding, embedding_bag) and kwargs.get("padding_idx") is not None:
            self.summary.padding_rows[id(args[1])] = kwargs["padding_idx"] % len(args[1])
        return result


class TorchBackend(Backend):
    """PyTorch, which differentiates with respect to the tensors that have `requires_grad`."""

    xp = array_api_compat.torch
    autodiff_class = TorchAutodiff
    generator_types = (torch.Generator,)

    def is_array(self, value: Any) -> bool:
        return is_torch_array(value)

    def get_epsilon(self, dtype: Any) -> float | None:
        is_inexact = dtype.is_floating_point or dtype.is_complex
        return float(torch.finfo(dtype).eps) if is_inexact else None

    def to_numpy(self, array: Any) -> NDArray[Any]:
        tensor = array.detach().to_dense().cpu().resolve_conj().resolve_neg()
        tensor = tensor.cdouble() if tensor.is_complex() else tensor.double()
        return super().to_numpy(tensor.numpy(force=True))

    def convert_like(self, template: Any, values: Any, use_float64: bool = False) -> Any:
        dtype = None if use_float64 else template.dtype
        tensor = torch.tensor(np.array(values, order="C"), dtype=dtype, device=template.device)
        if template.layout == torch.strided and not template.is_contiguous():
            tensor = torch.empty_like(template, dtype=tensor.dtype).copy_(tensor)
        return tensor.requires_grad_(template.requires_grad)

    def copy_array(self, array: Any) -> Any:
        return array.clone()

    def copy_detached(self, array: Any) -> Any:
        return array.detach().clone().requires_grad_(array.requires_grad)

    def detach_array(self, array: Any) -> Any:
        return array.detach()

    def make_contiguous(self, array: Any) -> Any:
        return array.contiguous()

    def make_accumulator(self, array: Any) -> Any:
        return super().make_accumulator(array.to_dense())

    def are_equal(self, first: Any, second: Any) -> bool:
        return are_tensors_equal(first, second)

    def make_differentiable(self, arrays: Arrays) -> Arrays:
        tensors = {name: array for name, array in arrays.items() if self.is_array(array)}
        # If the user has marked any tensor, then the others are constants.
        marked = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        return {
            name: tensor.detach().clone().requires_grad_()
            for name, tensor in (marked or tensors).items()
            if not (marked and tensor.is_leaf)
        }

    def compute_vjp(
        self,
        function: ArrayFunction,
        inputs: Arrays,
        make_cotangent: CotangentFactory,
        create_graph: bool = False,
    ) -> tuple[Arrays, Arrays]:
        outputs = function(inputs)
        pairs = [
            (output, make_cotangent(name, output))
            for name, output in outputs.items()
            if getattr(output, "requires_grad", False)
        ]
        (gradients,) = compute_gradients(pairs, [inputs], create_graph)
        return outputs, dict.fromkeys(inputs) | gradients

    def enable_gradients(self) -> AbstractContextManager[Any]:
        return cast(AbstractContextManager[Any], torch.enable_grad())

    @contextmanager
    def default_to_float64(self) -> Iterator[None]:
        original_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            yield
        finally:
            torch.set_default_dtype(original_dtype)

    def capture_default_dtype(self) -> list[Callable[[], None]]:
        dtype = torch.get_default_dtype()
        return [] if dtype == torch.float32 else [partial(torch.set_default_dtype, dtype)]

    @contextmanager
    def observe_operations(self) -> Iterator[OperationSummary]:
        with _OperationObserver() as observer:
            yield observer.summary

    def open_stops(
        self, step: Callable[..., Any], is_open: Callable[[Site], bool]
    ) -> Callable[..., Any]:
        return open_torch_stops(step, is_open)

    def get_global_generators(self) -> list[GeneratorHandle]:
        generators = [GeneratorHandle(torch.get_rng_state, torch.set_rng_state)]
        for module in _get_initialized_accelerators():
            generators.append(GeneratorHandle(module.get_rng_state_all, module.set_rng_state_all))
        if torch.backends.mps.is_available():
            generators.append(GeneratorHandle(torch.mps.get_rng_state, torch.mps.set_rng_state))
        return generators

    def seed_global_generators(self, seed: int) -> None:
        # torch.manual_seed would also seed a device that is initialized later.
        torch.default_generator.manual_seed(seed)
        for module in _get_initialized_accelerators():
            module.manual_seed_all(seed)


def _get_initialized_accelerators() -> list[Any]:
    return [module for module in (torch.cuda, torch.xpu) if module.is_initialized()]
