"""The gradient split by lag, and the relative error of each window and chunk length."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Real

import numpy as np

from tbp_verify.comparison.divergence import Divergence, Status, compute_divergence
from tbp_verify.core.arrays import Array, compute_norm, validate_integer
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import format_number, format_percent, format_table
from tbp_verify.core.rules import FULL, Custom, Rule, RuleLike, parse_rule
from tbp_verify.gradients import AnyCase, linearize_case, sample_rule

ProgressCallback = Callable[[], object]


class Horizon:
    """The relative error of windows and chunks by their length, as returned by `horizon`.

    A `length` that is passed to a method must be a multiple of the `every` of `unroll`, and at most
    `longest` unless that covers the whole sequence. Any other raises `InputError`.

    Args:
        case: The model and data.
        longest: The maximum length in steps.
        progress: A function that is called once for each window.

    Attributes:
        by_lag: `by_lag[k]` is the norm of the gradient's component with a lag of exactly k steps,
            or of k segments for a case that was unrolled with `every`.
        status: The status of the full gradient: "ok", "zero" or "overflow".
        rounding_floor: The relative error that rounding alone can cause; 0 in float64.
    """

    @np.errstate(all="ignore")
    def __init__(
        self, case: AnyCase, longest: int, progress: ProgressCallback | None = None
    ) -> None:
        self._linearization = linearization = linearize_case(case)
        self._steps, self._segment_length = linearization.steps, linearization.segment_length
        longest = validate_integer(longest, "longest")
        self.longest = round_to_segments(longest, self._steps, self._segment_length)
        parts = linearization.split_by_lag(FULL, self.longest)
        self._full = self._compute_flat_gradient(FULL)
        self._windows: dict[int, Divergence] = {}
        self._chunks: dict[int, Divergence] = {}
        window, norms = np.zeros_like(self._full), []
        for segment_count, part in enumerate(parts, 1):
            window += part
            norms.append(compute_norm(part))
            length = min(segment_count * self._segment_length, self._steps)
            # A window as long as the sequence equals the full gradient bit for bit.
            gradient = self._full if length == self._steps else window
            self._windows[length] = compute_divergence(gradient, self._full)
            if progress:
                progress()
        self.by_lag: Array = np.array(norms)
        self.status = compute_divergence(self._full, self._full).status
        self.rounding_floor = linearization.rounding_floor

    def at_window(self, length: int) -> Divergence:
        """Look up the divergence of `window:length`.

        Args:
            length: The window length in steps.

        Returns:
            The metrics against the full gradient.
        """
        return self._windows[self._validate_length(length)]

    def at_chunk(self, length: int) -> Divergence:
        """Compute the divergence of `chunk:length`, with one backward pass that is cached.

        Args:
            length: The chunk length in steps.

        Returns:
            The metrics against the full gradient.
        """
        if self._validate_length(length) not in self._chunks:
            self._linearization.revalidate_model()
        return self._compute_chunk(length)

    def error(self, length: int) -> float | None:
        """Look up the relative error of `window:length`.

        Args:
            length: The window length in steps.

        Returns:
            The relative error, or None if it is undefined.
        """
        return self.at_window(length).error

    def chunk_error(self, length: int) -> float | None:
        """Compute the relative error of `chunk:length`.

        Args:
            length: The chunk length in steps.

        Returns:
            The relative error, or None if it is undefined.
        """
        return self.at_chunk(length).error

    def window(self, tolerance: float) -> int | None:
        """Find the minimum window length from which all up to `longest` meet a tolerance.

        Args:
            tolerance: The maximum relative error.

        Returns:
            The length, or None if the longest window exceeds the tolerance.

        Raises:
            InputError: If `tolerance` is not a number >= 0, or `status` is not "ok".
        """
        return self._find_minimum_length(self.error, tolerance, None)

    def chunk(self, tolerance: float, among: Iterable[int] | None = None) -> int | None:
        """Find the minimum chunk length from which all up to `longest` meet a tolerance.

        Args:
            tolerance: The maximum relative error.
            among: The lengths to consider; by default, all.

        Returns:
            The length, or None if the longest chunk exceeds the tolerance.

        Raises:
            InputError: If `tolerance` is not a number >= 0, or `status` is not "ok".
        """
        self._linearization.revalidate_model()
        return self._find_minimum_length(lambda k: self._compute_chunk(k).error, tolerance, among)

    def records(self) -> list[dict[str, object]]:
        """Return one dict for each window, as rows for `pandas.DataFrame`."""
        return [{"window": length} | vars(metrics) for length, metrics in self._windows.items()]

    def _compute_flat_gradient(self, rule: Rule) -> Array:
        (gradient,) = self._linearization.compute_gradients([rule])
        return self._linearization.flatten_included(gradient)

    @np.errstate(all="ignore")
    def _compute_chunk(self, length: int) -> Divergence:
        length = self._validate_length(length)
        if length not in self._chunks:
            rule = parse_rule(f"chunk:{length}") if length < self._steps else FULL
            self._chunks[length] = compute_divergence(self._compute_flat_gradient(rule), self._full)
        return self._chunks[length]

    def _find_minimum_length(
        self,
        get_error: Callable[[int], float | None],
        tolerance: float,
        among: Iterable[int] | None,
    ) -> int | None:
        if not (isinstance(tolerance, Real) and tolerance >= 0):
            raise InputError(f"tolerance must be a number of at least 0, not {tolerance!r}")
        if self.status != "ok":
            cause = "is zero" if self.status == "zero" else "overflows"
            raise InputError(f"the full gradient {cause}, so no length has a relative error")
        lengths = [
            validate_integer(k, "length") for k in (self._windows if among is None else among)
        ]
        return find_minimum_length(lengths, get_error, tolerance)

    def _validate_length(self, length: int) -> int:
        """Return `length` clipped to the sequence length."""
        clipped = min(validate_integer(length, "length"), self._steps)
        if clipped > self.longest:
            raise InputError(
                f"length={length} exceeds longest={self.longest}; "
                f"call horizon(case, longest={length})"
            )
        if clipped not in self._windows:
            raise InputError(
                f"length={length} must be a multiple of {self._segment_length}, since the case "
                f"was unrolled with every={self._segment_length}"
            )
        return clipped

    def __repr__(self) -> str:
        rows = [
            [str(k), format_number(self.error(k)), format_number(self.at_window(k).cosine)]
            for k in make_length_grid(max(self._windows), self._segment_length)
        ]
        lines = [format_table(["window", "error", "cosine"], rows)]
        if self.status != "ok":
            lines.append(f"The full gradient has status {self.status!r}.")
        if any((metrics.error or 1) <= self.rounding_floor for metrics in self._windows.values()):
            floor = format_percent(self.rounding_floor)
            lines.append(f"Errors below the rounding floor, {floor}, are noise.")
        return "\n".join(lines)


def horizon(
    case: AnyCase, longest: int = 64, *, progress: ProgressCallback | None = None
) -> Horizon:
    """Compute the relative error of every window length in one backward pass.

    Args:
        case: The model and data, from `Case`, `Recipe.case` or `unroll`.
        longest: The maximum length in steps.
        progress: A function that is called once for each window.

    Returns:
        The errors of the windows. Those of chunks are computed on demand.

    Raises:
        InputError: If `longest` is not a positive integer, or a resource limit is exceeded.

    Example:
        >>> import tbp_verify as tv
        >>> errors = tv.horizon(tv.Recipe("lstm").case())
        >>> errors.error(errors.window(tolerance=0.05)) <= 0.05
        True
    """
    return Horizon(case, longest, progress)


def find_minimum_length(
    lengths: Iterable[int], get_error: Callable[[int], float | None], tolerance: float
) -> int | None:
    """Return the minimum of `lengths` from which all longer ones meet `tolerance`, or None."""
    minimum = None
    for length in sorted(lengths, reverse=True):
        if (error := get_error(length)) is None or error > tolerance:
            break
        minimum = length
    return minimum


def round_to_segments(length: int, steps: int, segment_length: int) -> int:
    """Round a `length` below `steps` down to a positive multiple of `segment_length`."""
    return max(segment_length, length - length % segment_length) if length < steps else length


def make_length_grid(max_length: int, segment_length: int = 1) -> list[int]:
    """Return 1, 2, 3, 4, 6, 8, 12, … times `segment_length`, ending with `max_length`."""
    shifts = range(max_length.bit_length())
    lengths = {segment_length * base << shift for base in (1, 3) for shift in shifts}
    return sorted({length for length in lengths if length < max_length} | {max_length})


@dataclass(frozen=True)
class LagSplit:
    """The norms at each lag of the full gradient, and of the parts that a rule keeps and drops."""

    full: Array
    kept: Array
    dropped: Array

    @property
    def status(self) -> Status:
        if not np.isfinite([self.full, self.kept, self.dropped]).all():
            return "overflow"
        return "ok" if self.full.any() else "zero"

    def records(self) -> list[dict[str, object]]:
        """Return one dict for each lag, as rows for `pandas.DataFrame`."""
        return [
            {"lag": lag} | {name: float(norms[lag]) for name, norms in vars(self).items()}
            for lag in range(len(self.full))
        ]

    def __repr__(self) -> str:
        lags = [length - 1 for length in make_length_grid(len(self.full))]
        columns = self.full, self.kept, self.dropped
        rows = [[str(lag), *(format_number(norms[lag]) for norms in columns)] for lag in lags]
        return format_table(["steps back", "norm of full", "kept", "dropped"], rows)


@np.errstate(all="ignore")
def split_by_lag(
    case: AnyCase, rule: RuleLike = "tbp", longest: int = 64, *, seed: int = 0
) -> LagSplit:
    """Split the full gradient by lag into the parts that a rule keeps and drops.

    Args:
        case: The model and data, from `Case`, `Recipe.case` or `unroll`.
        rule: A rule string such as "tbp" or "chunk:32".
        longest: The exclusive upper bound of the lags, in steps.
        seed: The seed from which a random rule is sampled once.

    Returns:
        The norms `full`, `kept` and `dropped`, each indexed by lag.

    Raises:
        InputError: If `rule` is a function or is invalid for the case, `longest` is not a positive
            integer, or a resource limit is exceeded.
    """
    linearization, longest = linearize_case(case), validate_integer(longest, "longest")
    rule = sample_rule(parse_rule(rule), linearization, seed)
    if isinstance(rule, Custom):
        raise InputError(
            f"rule {rule.name!r} is a function, which does not expose its gradient by lag; "
            "use compare() for its relative error by block"
        )
    kept_parts, full_parts = (linearization.split_by_lag(r, longest) for r in (rule, FULL))
    norms = [
        (compute_norm(full), compute_norm(kept), compute_norm(full - kept))
        for kept, full in zip(kept_parts, full_parts, strict=True)
    ]
    return LagSplit(*np.array(norms).T)
