"""Ablations: special parameter values at which a wrong gradient is correct, revealing its fault."""

from collections.abc import Iterator

import numpy as np

from tbp_verify.checker import thresholds
from tbp_verify.checker.diagnosis.diagnostics import Diagnostic
from tbp_verify.checker.diagnosis.failure import Failure
from tbp_verify.checker.finite_differences.points import is_matrix
from tbp_verify.core.arrays import Array, Blocks

_MAX_ONSET_LENGTH = 3  # a later error may vanish only because the ablation shortens the memory
_CONFIRMATION_LENGTH = 8  # a fault that only some units trigger may miss a few steps by chance
_GATE_COUNTS = (1, 2, 3, 4)


def _removes_failure(failure: Failure, names: list[str], ablation: Blocks) -> bool:
    """Return whether the blocks `names` are correct and nonzero with `ablation` substituted."""
    point = failure.first_check.point.replace_blocks(ablation)
    max_error = thresholds.MAX_UNEXPLAINED_FRACTION * min(1.0, *map(failure.get_error, names))

    def passes_at(steps: int) -> bool:
        steps = failure.data.round_up_length(steps)
        check = failure.first_check.try_derive(steps=steps, point=point, names=names)
        if check is None or not all(check.magnitudes[name] for name in names):
            return False
        check.calibration = failure.longest_check.calibration
        comparison = check.compare_blocks(names, resolution=max_error / 4)
        bound = comparison.bound_directional_error(comparison.magnitude)
        return comparison.is_match and bound < max_error

    failing_length = max(failure.counterexamples[name].steps for name in names)
    return passes_at(failing_length) and passes_at(_CONFIRMATION_LENGTH)


def _find_minimal_ablation(failure: Failure, names: list[str], ablation: Blocks) -> Blocks | None:
    """Return `ablation` if it removes the failure, reduced to one block if one suffices."""
    if not _removes_failure(failure, names, ablation):
        return None
    singles = ({name: block} for name, block in ablation.items() if len(ablation) > 1)
    return next(
        (single for single in singles if _removes_failure(failure, names, single)), ablation
    )


def _has_square_tiles(block: Array) -> bool:
    return max(block.shape) / min(block.shape) in _GATE_COUNTS


def _symmetrize_tiles(block: Array) -> Iterator[Array]:
    """Yield `block` with its square tiles symmetrized, for each possible layout of fused gates.

    A block that is not all tiles may concatenate recurrent and input weights, in either order.
    """
    for matrix, restore_orientation in ((block, np.asarray), (block.T, np.transpose)):
        row_count, column_count = matrix.shape
        for size in (row_count // count for count in _GATE_COUNTS if row_count % count == 0):
            is_valid = size == column_count if _has_square_tiles(block) else 1 < size < column_count
            for start in {0, column_count - size} if is_valid else ():
                result = matrix.copy()
                tiles = matrix[:, start : start + size].reshape(-1, size, size)
                result[:, start : start + size] = ((tiles + tiles.mT) / 2).reshape(row_count, size)
                yield restore_orientation(result)


def _find_symmetric_ablation(failure: Failure, names: list[str]) -> Blocks | None:
    """Return symmetric matrices that remove the failure, as they do for a missing transpose."""
    blocks = failure.first_check.point.blocks
    matrices = [name for name, block in blocks.items() if block.ndim == 2 and is_matrix(block)]
    tiled = {
        k: next(_symmetrize_tiles(blocks[k])) for k in matrices if _has_square_tiles(blocks[k])
    }
    if tiled and (ablation := _find_minimal_ablation(failure, names, tiled)):
        return ablation
    largest = max(matrices, key=lambda name: blocks[name].size, default=None)
    if largest is None or largest in tiled:
        return None
    candidates = ({largest: block} for block in _symmetrize_tiles(blocks[largest]))
    return next((item for item in candidates if _removes_failure(failure, names, item)), None)


def _find_zero_ablation(failure: Failure, names: list[str]) -> Blocks | None:
    """Return zero vectors that remove the failure, as they do for a mishandled bias."""
    blocks = failure.first_check.point.blocks
    vectors = {name: np.zeros_like(block) for name, block in blocks.items() if not is_matrix(block)}
    # After the first step, a zero may remove a failure only by erasing the memory.
    fails_at_first_step = any(failure.counterexamples[name].steps == 1 for name in names)
    if not fails_at_first_step or not 0 < len(vectors) < len(blocks):
        return None
    return _find_minimal_ablation(failure, names, vectors)


def find_ablations(failure: Failure, names: list[str]) -> Iterator[Diagnostic]:
    """Yield the diagnostic of an ablation that corrects those of `names` that fail early."""
    point, max_length = failure.first_check.point, _MAX_ONSET_LENGTH * failure.data.multiple_of
    checks = failure.counterexamples
    names = [
        name for name in names if checks[name].point is point and checks[name].steps <= max_length
    ]
    if not names:
        return
    if ablation := _find_symmetric_ablation(failure, names):
        is_square = all(len(block) == len(block.T) for block in ablation.values())
        yield Diagnostic("transposed", names, {"matrices": list(ablation), "is_square": is_square})
    elif ablation := _find_zero_ablation(failure, names):
        yield Diagnostic("bias", names, {"vectors": list(ablation)})
