"""Group a file's tensors into modules, and infer each module's input and output sizes."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from tbp_verify.io.arrays import Tensors

_RECURRENT_KEY = re.compile(r"(.*?)\.?((?:weight|bias)_(?:ih|hh|hr))([^.]*)", re.DOTALL)
_OPTIMIZER_KEY = re.compile(r"(^|\.)(state\.\d+|param_groups)\.|\.(exp_avg(_sq)?|momentum_buffer)$")
_METRIC_KEY = re.compile(r"(?i)loss|best|score|acc|err|metric|val|ppl|epoch|step|iter|lr|rate|time")


@dataclass(frozen=True)
class Module:
    """Tensors whose names share a prefix up to the last dot. A name without a dot is a module."""

    name: str
    tensors: Tensors

    @property
    def is_recurrent(self) -> bool:
        return any(_RECURRENT_KEY.fullmatch(key) for key in self.tensors)

    @property
    def is_linear(self) -> bool:
        """Whether it has a weight matrix, as `nn.Linear` and `nn.Embedding` both do."""
        return "weight" in self.tensors and self.tensors["weight"].ndim == 2

    @property
    def is_elementwise(self) -> bool:
        """Whether it has only vectors and scalars, as a normalization layer or a gain does."""
        return all(tensor.squeeze().ndim < 2 for tensor in self.tensors.values()) and not (
            self.is_linear or self.is_recurrent
        )

    @property
    def input_sizes(self) -> set[int]:
        """The input sizes that its shapes allow."""
        if self.is_recurrent:
            return self._get_axis_size("weight_ih_l0", 1)
        return self._get_axis_size("weight", 1) or self._get_all_sizes()

    @property
    def output_sizes(self) -> set[int]:
        """The output sizes that its shapes allow."""
        if self.is_recurrent:
            return self._get_axis_size("weight_hh_l0", 1)
        return self._get_axis_size("weight", 0) or self._get_all_sizes()

    def _get_axis_size(self, key: str, axis: int) -> set[int]:
        shape = self.tensors[key].shape if key in self.tensors else ()
        return {shape[axis]} if len(shape) > 1 else set()

    def _get_all_sizes(self) -> set[int]:
        return {size for tensor in self.tensors.values() for size in tensor.shape if size > 1}


def group_modules(tensors: Tensors) -> list[Module]:
    """Group `tensors` into modules, omitting counters, metrics and optimizer state."""
    recurrent: dict[str, Tensors] = defaultdict(dict)
    others: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in tensors.items():
        if match := _RECURRENT_KEY.fullmatch(key):
            prefix, kind, suffix = match.groups()
            recurrent[prefix][kind + (suffix or "_l0")] = tensor  # a cell is a layer without `_l0`
        elif not _is_training_state(key, tensor):
            prefix, _, leaf = key.rpartition(".")
            others[prefix or key][leaf] = tensor
    return [Module(*item) for group in (recurrent, others) for item in sorted(group.items())]


def _is_training_state(key: str, tensor: NDArray[Any]) -> bool:
    is_counter = tensor.dtype.kind in "biu" and tensor.ndim < 2 and "weight" not in key
    is_metric = (
        tensor.size == 1 and _METRIC_KEY.search(key) and not key.endswith(("weight", "bias"))
    )
    return bool(is_counter or is_metric or _OPTIMIZER_KEY.search(key) or tensor.dtype.kind in "SUM")
