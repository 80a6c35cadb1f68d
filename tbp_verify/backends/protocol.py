"""The operations that `unroll` and the checker need from an array framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import ml_dtypes

from tbp_verify.backends.source_locations import Site

type Arrays = dict[str, Any]  # a framework's own arrays, by name
type ArrayFunction = Callable[[Arrays], Arrays]
type CotangentFactory = Callable[[str, Any], Any]  # takes the name and the value of an output


class GeneratorHandle(NamedTuple):
    """The getter and the setter of one random generator's state."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]


@dataclass
class OperationSummary:
    """What the operations of one call reveal.

    Attributes:
        epsilons: The machine epsilon of each differentiable result's dtype, by the dtype's name.
        padding_rows: The `padding_idx` of each embedding table, by the table's `id`.
    """

    epsilons: dict[str, float] = field(default_factory=dict)
    padding_rows: dict[int, int] = field(default_factory=dict)


class Backend(ABC):
    """One array framework.

    Every method that returns an array leaves it on the device of its argument, except `to_numpy`.
    The defaults suit a framework that follows the array API standard and has no global settings.

    Attributes:
        xp: The framework's array API namespace.
        autodiff_class: The subclass of `Autodiff` that records a step in this framework.
        accepts_numpy: Whether the framework can differentiate with respect to NumPy arrays that
            are mixed with its own.
        conjugates_gradient: Whether users' gradients with respect to x + iy are d/dx - i d/dy.
        has_mutable_arrays: Whether an array can be written to in place.
        generator_types: The classes of random generators that have `get_state` and `set_state`.
    """

    xp: Any
    autodiff_class: type
    accepts_numpy = False
    conjugates_gradient = False
    has_mutable_arrays = True
    generator_types: tuple[type, ...] = ()

    @abstractmethod
    def is_array(self, value: Any) -> bool:
        """Return whether `value` is one of this framework's arrays."""

    def get_epsilon(self, dtype: Any) -> float | None:
        """Return the machine epsilon of a real or complex floating-point dtype, or else None."""
        if isinstance(dtype, np.dtype) and dtype.isbuiltin == 1:  # ml_dtypes takes 0.4 s to load
            return float(np.finfo(dtype).eps) if dtype.kind in "fc" else None
        try:
            return float(ml_dtypes.finfo(dtype.name).eps)  # type: ignore[no-untyped-call]
        except TypeError, ValueError:  # integers, booleans and random keys
            return None

    def to_numpy(self, array: Any) -> NDArray[Any]:
        """Copy an array to the host, as float64 or complex128."""
        values = np.asarray(array)
        dtype = np.complex128 if values.dtype.kind == "c" else np.float64
        return values.astype(dtype, casting="same_kind")

    @abstractmethod
    def convert_like(self, template: Any, values: Any, use_float64: bool = False) -> Any:
        """Copy NumPy `values` to a new array with the class, device and layout of `template`.

        The dtype is that of `template`, or that of `values` if `use_float64` is set.
        """

    def copy_array(self, array: Any) -> Any:
        """Return a copy with its own buffer, through which a gradient still flows."""
        return array.copy()

    def copy_detached(self, array: Any) -> Any:
        """Return a copy that belongs to no graph, but is as trainable as `array`."""
        return self.copy_array(array)

    @abstractmethod
    def detach_array(self, array: Any) -> Any:
        """Return `array` as a constant to automatic differentiation."""

    def index_array(self, array: Any, index: Any) -> Any:
        """Return `array[index]`."""
        return array[index]

    def make_contiguous(self, array: Any) -> Any:
        """Return `array` in the memory layout that custom kernels expect."""
        return array

    def make_accumulator(self, array: Any) -> Any:
        """Return a copy to add to in place, in float32 or a wider dtype."""
        return self.xp.astype(array, self.xp.result_type(array.dtype, self.xp.float32))

    def are_equal(self, first: Any, second: Any) -> bool:
        """Return whether two arrays of one dtype have equal shapes and entries, NaN included."""
        if first.shape != second.shape:
            return False
        return bool(self.xp.all((first == second) | ((first != first) & (second != second))))

    def make_differentiable(self, arrays: Arrays) -> Arrays:
        """Return replacements for those floating-point `arrays` that `compute_vjp` cannot take."""
        return {}

    @abstractmethod
    def compute_vjp(
        self,
        function: ArrayFunction,
        inputs: Arrays,
        make_cotangent: CotangentFactory,
        create_graph: bool = False,
    ) -> tuple[Arrays, Arrays]:
        """Run `function(inputs)` and its backward pass.

        Args:
            function: Maps named arrays to named arrays.
            inputs: The arrays with respect to which to differentiate.
            make_cotangent: Called after the forward pass, once for each differentiable output.
            create_graph: Whether the gradients will themselves be differentiated.

        Returns:
            The outputs, and each input's gradient of the sum of `vdot(cotangent, output).real`, in
            the convention of `conjugates_gradient`. An unused input's gradient may be None.
        """

    def apply_untraced(self, function: Callable[[Any], Any], array: Any) -> Any:
        """Call `function` on the concrete values of `array`, even inside a transformation."""
        return function(self.detach_array(array))

    def compile_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return an equivalent of a pure `function` that is faster to call many times."""
        return function

    def open_stops(
        self, step: Callable[..., Any], is_open: Callable[[Site], bool]
    ) -> Callable[..., Any]:
        """Return `step` without the stop-gradients that `is_open` selects, if it can see them."""
        return step

    def disable_jit(self) -> AbstractContextManager[Any]:
        """Return a context in which a compiled function runs its Python code on every call."""
        return nullcontext()

    def enable_gradients(self) -> AbstractContextManager[Any]:
        """Return a context in which operations are recorded for differentiation."""
        return nullcontext()

    def default_to_float64(self) -> AbstractContextManager[Any]:
        """Return a context in which new floating-point arrays are float64."""
        return nullcontext()

    def capture_default_dtype(self) -> list[Callable[[], None]]:
        """Return functions that repeat any change of the default dtype in another process."""
        return []

    def observe_operations(self) -> AbstractContextManager[OperationSummary]:
        """Return a context that fills in a summary, if the framework exposes its operations."""
        return nullcontext(OperationSummary())

    def get_global_generators(self) -> list[GeneratorHandle]:
        """Return the framework's global random generators."""
        return []

    def seed_global_generators(self, seed: int) -> None:  # noqa: B027
        """Seed the framework's global random generators."""
