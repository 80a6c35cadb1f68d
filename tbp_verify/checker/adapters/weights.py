"""Converts the user's `params` to named float64 or complex128 blocks, and back."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from tbp_verify.backends.arrays import convert_like, copy_detached, is_complex, is_torch, to_numpy
from tbp_verify.backends.parameters import Parameters
from tbp_verify.backends.registry import select_backend
from tbp_verify.core.arrays import Blocks, compute_norm
from tbp_verify.core.errors import InputError
from tbp_verify.core.trees import Tree
lazy from tbp_verify.backends.torch_snapshot import ModelSnapshot, swap_data


class Weights:
    """A tree of parameters, of which every call receives a new copy.

    Attributes:
        initial_blocks: The user's values of the trained parameters.
        padding_rows: For an embedding table, the row that is never trained.
    """

    def __init__(self, params: Any) -> None:
        parameters = Parameters(params)
        self._params, self.leaves = params, parameters.leaves
        self.canonical_names = parameters.canonical_names
        self.backend = select_backend(parameters.trained.values())
        self.initial_blocks = {name: to_numpy(leaf) for name, leaf in parameters.trained.items()}
        self.padding_rows: dict[str, int] = {}
        for name, block in self.initial_blocks.items():
            if not math.isfinite(compute_norm(block)):
                raise InputError(f"parameter {name!r} holds NaN or infinity; pass finite values")
        if not any(block.size for block in self.initial_blocks.values()):
            raise InputError("params holds no numbers; pass at least one array that is not empty")
        self._tree = Tree(params, "params")

    @property
    def complex_names(self) -> list[str]:
        """The names of the complex blocks."""
        return [name for name, block in self.initial_blocks.items() if is_complex(block)]

    @property
    def frozen_names(self) -> list[str]:
        """The names of the floating-point tensors that are not trained."""
        return [
            name
            for name, leaf in self.leaves.items()
            if name not in self.canonical_names and is_torch(leaf) and leaf.is_floating_point()
        ]

    def round_to_dtypes(self, blocks: Blocks) -> Blocks:
        """Return the nearest values that the user's dtypes can represent."""
        leaves = self.get_trained_leaves(self.build_params(blocks, use_float64=False))
        return {name: to_numpy(leaf) for name, leaf in leaves.items()}

    def _restore_padding_rows(self, blocks: Blocks) -> Blocks:
        blocks = blocks | {name: blocks[name].copy() for name in self.padding_rows}
        for name, row in self.padding_rows.items():
            blocks[name][row] = self.initial_blocks[name][row]
        return blocks

    def build_params(self, blocks: Blocks, use_float64: bool) -> Any:
        """Return the `params` argument that holds the values `blocks`."""
        trained = {
            name: convert_like(self.leaves[name], block, use_float64)
            for name, block in self._restore_padding_rows(blocks).items()
        }
        aliases = self.canonical_names
        leaves = {
            name: trained[aliases[name]] if name in aliases else copy_detached(leaf, use_float64)
            for name, leaf in self.leaves.items()
        }
        return self._tree.replace_leaves(leaves)

    def get_trained_leaves(self, params: Any) -> dict[str, Any]:
        """Return the trained arrays in a result of `build_params`, by block name."""
        leaves = Tree(params, "params").leaves
        return {name: leaves.get(name) for name in self.initial_blocks}

    def flatten_gradients(self, grads: Any) -> dict[str, Any]:
        """Return the leaves of the user's `grads`, by parameter name."""
        return Tree(grads, "params").leaves

    def preserve_params(self) -> AbstractContextManager[None]:
        """Return a context that undoes the effects of `build_params` on the user's objects."""
        return nullcontext()


class InPlaceWeights(Weights):
    """PyTorch tensors to which the user's code may hold references, as an `nn.Module` does.

    Every call receives the user's own objects, with new values and no `.grad`. The other
    parameters and the buffers of `modules` are reset and converted along with them.
    """

    def __init__(self, params: Any, modules: Iterable[Any]) -> None:
        super().__init__(params)
        self._modules = [*module.modules() for module in modules]
        module_parameters = (*module.parameters(recurse=False) for module in self._modules)
        tensors = filter(is_torch, [*self.leaves.values(), *module_parameters])
        self._original_data = {tensor: tensor.data for tensor in tensors}
        self._block_names = {self.leaves[name]: name for name in self.initial_blocks}
        self._buffers = [
            (module, name, buffer)
            for module in self._modules
            for name, buffer in module.named_buffers(recurse=False)
        ]
        self._active_swap = ExitStack()

    def build_params(self, blocks: Blocks, use_float64: bool) -> Any:
        self._unload_values()
        blocks = self._restore_padding_rows(blocks)
        replacements = {
            tensor: convert_like(data, blocks[self._block_names[tensor]], use_float64)
            if tensor in self._block_names
            else copy_detached(data, use_float64)
            for tensor, data in self._original_data.items()
        }
        self._active_swap.enter_context(swap_data(replacements))
        for module, name, buffer in self._buffers:
            setattr(module, name, copy_detached(buffer, use_float64))
        return self._params

    def _unload_values(self) -> None:
        for tensor in self._original_data:
            tensor.grad = None
        self._active_swap.close()

    def get_trained_leaves(self, params: Any) -> dict[str, Any]:
        return {name: self.leaves[name] for name in self.initial_blocks}

    def flatten_gradients(self, grads: Any) -> dict[str, Any]:
        """Match a list to the order of `parameters()`, with or without the frozen ones."""
        if isinstance(grads, list | tuple):
            for names in (self.initial_blocks, dict(self._params.named_parameters())):
                if len(grads) == len(names):
                    return dict(zip(names, grads, strict=True))
        return super().flatten_gradients(grads)

    @contextmanager
    def preserve_params(self) -> Iterator[None]:
        with ModelSnapshot(self._original_data, self._modules).apply_temporarily():
            try:
                yield
            finally:
                self._unload_values()
