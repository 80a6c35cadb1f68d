"""The stop-gradients inside a step: which truncate its state, and what the others change."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tbp_verify.backends.source_locations import Location, Site, SourceLocation, read_source
from tbp_verify.core.arrays import compute_norm, flatten_blocks
from tbp_verify.core.errors import InputError
from tbp_verify.gradients.steps.checksums import ANY_KERNEL_EXPONENT, compute_checksums
from tbp_verify.gradients.steps.recorded_pass import RecordedPass
from tbp_verify.gradients.steps.recording import Recording
from tbp_verify.gradients.steps.runner import StepRunner

_DISCOVERY_CALL_COUNT = 3


@dataclass(frozen=True)
class StepStop:
    """A stop-gradient in a step, or several in series.

    Attributes:
        locations: Its lines of code.
        is_truncation: Whether it detaches the whole state. It is then opened, and the rule cuts.
        error: For another stop, the error of the full gradient against that with this stop opened.
            None if that could not be computed.
    """

    locations: tuple[SourceLocation, ...]
    is_truncation: bool
    error: float | None = None


def find_truncation_sites(runner: StepRunner, is_connected: Callable[[], bool]) -> set[Site]:
    """Return the stops that must be opened for `is_connected()` to hold; none if ambiguous."""
    already_open, candidates = runner.open_sites, set[Site]()

    def is_connected_with(sites: Collection[Site]) -> bool:
        runner.open_stops({*already_open, *sites})
        return is_connected()

    try:
        runner.open_all_stops(candidates)
        if not is_connected():
            return set()
        needed = {site for site in candidates if not is_connected_with(candidates - {site})}
        return needed - already_open if is_connected_with(needed) else set()
    except InputError:  # the code before some stop has no derivative, or cannot be traced
        return set()
    finally:
        runner.open_stops(already_open)


def measure_stops(recorded: RecordedPass) -> list[StepStop]:
    """List the opened stops, and each other stop that changes the gradient beyond rounding."""
    runner, sites = copy.copy(recorded.runner), set[Site]()
    opened = runner.open_sites
    with suppress(InputError), runner.forward_context():
        runner.open_all_stops(sites)
        list(islice(runner.run_segments(), 1 + _DISCOVERY_CALL_COUNT))
    sites_by_line = defaultdict(set)
    for site in sites - opened:
        sites_by_line[site.locations].add(site)
    stops = [StepStop(_read_sources(opened), True)] if opened else []
    without_effect: list[set[Site]] = []

    def append_if_effective(group: set[Site]) -> bool:
        runner.open_stops(opened | group)
        error = _compute_error(recorded, runner)
        if is_effective := error is None or not error <= recorded.epsilon**0.75:
            stops.append(StepStop(_read_sources(group), False, error))
        return is_effective

    for _, group in sorted(sites_by_line.items()):
        if not append_if_effective(group):
            without_effect.append(group)
    if len(without_effect) > 1:  # they may be in series
        append_if_effective({*group for group in without_effect})
    return sorted(stops, key=lambda stop: (not stop.is_truncation, -(stop.error or 0)))


def _read_sources(sites: Collection[Site]) -> tuple[SourceLocation, ...]:
    locations: set[Location] = {*site.locations for site in sites}
    return tuple(read_source(location, Path.cwd()) for location in sorted(locations))


def _compute_error(recorded: RecordedPass, runner: StepRunner) -> float | None:
    """Return None unless `runner` reproduces the recorded forward pass, with a finite gradient."""
    runner.autodiff.clear_compiled()
    try:
        with runner.forward_context():
            recording = Recording(runner)
        opened = RecordedPass(runner, recording)
    except InputError:
        return None
    checksums = compute_checksums(recorded)
    if checksums.find_different_segment(compute_checksums(opened), ANY_KERNEL_EXPONENT) is not None:
        return None
    actual, expected = (
        flatten_blocks(
            each.sum_to_numpy(each.recording.direct_gradient, each.full_gradient),
            recorded.autodiff.weights,
        )
        for each in (recorded, opened)
    )
    norm = compute_norm(expected)
    return compute_norm(actual - expected) / norm if 0 < norm < math.inf else None
