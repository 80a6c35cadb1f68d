"""`record_training`. PyTorch is imported only when it is called."""

import re
from collections.abc import Callable, Collection
from importlib.util import find_spec
from numbers import Real

from tbp_verify.core.arrays import validate_integer
from tbp_verify.core.defaults import DEFAULT_ITERATION_COUNT, DEFAULT_TOLERANCE
from tbp_verify.core.errors import InputError
from tbp_verify.recording.options import AnalysisOptions
lazy from tbp_verify.recording.result import TrainingResult
lazy from tbp_verify.recording.session import TrainingRecording


def record_training(
    start: int = 0,
    iterations: int | None = None,
    every: int | None = None,
    callback: Callable[[TrainingResult], object] | None = None,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    truncations: Collection[str] = (),
    other_cuts: Collection[str] = (),
) -> "TrainingRecording":  # noqa: UP037  # `help` would otherwise import PyTorch
    """Measure what each stopped gradient costs the PyTorch training loop inside a `with` block.

    The loop runs unchanged. An iteration ends with a backward call.

    Args:
        start: The index of the first iteration to record.
        iterations: The number of iterations to record. The default is all, or 8 with `every`.
        every: If given, a new recording starts after this many iterations.
        callback: Receives each result when it is ready; in distributed training, on rank 0.
        tolerance: The relative error that the recommended length must meet in every parameter.
        truncations: The `FILE:LINE` of each cut to count as a truncation in any case.
        other_cuts: The `FILE:LINE` of each cut to leave in place in any case.

    Returns:
        A context manager. After the block, its `result` is the latest result.

    Raises:
        InputError: If an argument is invalid. The block raises it if the loop never calls
            backward, does not fit in memory, or uses a feature that cannot be followed.

    Example:
        with tv.record_training(iterations=8) as recording:
            train()
        print(recording.result)
    """
    start = validate_integer(start, "start", minimum=0)
    if every is not None:
        every = validate_integer(every, "every", minimum=2)
        iterations = min(every, DEFAULT_ITERATION_COUNT) if iterations is None else iterations
    if iterations is not None:
        iterations = validate_integer(iterations, "iterations")
    if every and iterations and iterations > every:
        raise InputError(
            f"iterations={iterations} exceeds every={every}; recordings cannot overlap"
        )
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of one result, not {callback!r}")
    if not (isinstance(tolerance, Real) and 0 < tolerance < 1):
        raise InputError(f"tolerance must be between 0 and 1, as 0.05 for 5%, not {tolerance!r}")
    if isinstance(truncations, str) or isinstance(other_cuts, str):
        raise InputError("truncations and other_cuts must be lists, such as ['train.py:88']")
    declared_kinds = dict.fromkeys(truncations, True) | dict.fromkeys(other_cuts, False)
    for reference in declared_kinds:
        if not re.fullmatch(r".+:[0-9]+", str(reference)):
            raise InputError(f"{reference!r} is not the location of a cut; write FILE:LINE")
        if reference in truncations and reference in other_cuts:
            raise InputError(f"{reference} is declared both a truncation and another cut")
    if find_spec("torch") is None:
        raise InputError("recording a training loop needs PyTorch; install the `torch` extra")
    return TrainingRecording(
        start, iterations, every, callback, AnalysisOptions(tolerance, declared_kinds)
    )
