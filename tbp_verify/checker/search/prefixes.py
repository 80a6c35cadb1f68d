"""The search for the shortest prefix of the data on which a check fails."""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from tbp_verify.checker import thresholds
from tbp_verify.checker.errors import EVALUATION_ERRORS
from tbp_verify.checker.finite_differences.block_evaluation import evaluate_block
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.finite_differences.sampling import evaluate_by_sampling
from tbp_verify.checker.search.intentional_deviations import find_wrong_blocks, has_wrong_block

_PREFIX_ERROR_FRACTION = 0.25  # of the known error: what sampling must rule out on a prefix


def find_shortest_prefix(
    failing: GradientCheck, predicate: Callable[[GradientCheck], bool], passing_length: int = 0
) -> GradientCheck:
    """Return the shortest prefix of `failing`, above `passing_length`, where `predicate` holds."""
    data = failing.function.data
    grid = [steps for steps in data.make_length_grid() if steps > passing_length]
    while failing.steps > passing_length + data.multiple_of:
        if grid and grid[0] < failing.steps:
            steps = grid.pop(0)
        else:
            midpoint = (passing_length + failing.steps - data.multiple_of + 1) // 2
            steps = data.round_up_length(midpoint)
        check = failing.try_derive(steps=steps)
        if check and predicate(check):
            failing = check
        else:
            passing_length = steps
    return failing


def find_shortest_failure(
    failing: GradientCheck, passing_length: int = 0, use_sampling: bool = False
) -> GradientCheck:
    """Return the shortest prefix of `failing` that has a wrong block.

    If the joint comparison may miss the fault, its block is evaluated individually on each prefix.
    """
    use_sampling |= failing.is_noisy
    is_subtle = use_sampling or failing.joint_comparison.is_match
    names = list(islice(find_wrong_blocks(failing), 1)) if is_subtle else []

    def is_failing(check: GradientCheck) -> bool:
        with suppress(*EVALUATION_ERRORS):
            for name in names:
                if not evaluate_block(check, name).is_wrong and use_sampling:
                    error = min(thresholds.MAX_USABLE_ERROR, failing.block_results[name].error)
                    resolution = check.get_target_resolution(name, _PREFIX_ERROR_FRACTION * error)
                    evaluate_by_sampling(check, name, resolution)
            return has_wrong_block(check)
        return False

    return find_shortest_prefix(failing, is_failing, 0 if names else passing_length)
