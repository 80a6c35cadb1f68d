"""From a recorded window to the error of the script's gradient, and the cost of each cut."""

import glob
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath

import torch

from tbp_verify.backends.arrays import to_numpy
from tbp_verify.backends.source_locations import read_source
from tbp_verify.backends.tracking.cuts import CutKey, find_cuts
from tbp_verify.backends.tracking.graph import GateGraph, Node
from tbp_verify.comparison.divergence import Divergence, compute_divergence
from tbp_verify.core.arrays import flatten_blocks
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import format_list
from tbp_verify.recording import distributed
from tbp_verify.recording.backward_passes import BackwardPasses, compute_norms
from tbp_verify.recording.metrics import Cut, LengthError, Metrics
from tbp_verify.recording.options import AnalysisOptions
from tbp_verify.recording.window import Gradients, Window

# A parameter's gradient below this many epsilons of the whole is rounding, as for a key's bias.
_ROUNDING_FACTOR = 16


def analyze_window(window: Window, options: AnalysisOptions) -> Metrics:
    """Compute every figure of a closed window. All processes must call this together."""
    if reasons := distributed.gather_union(
        [window.tracker.unsupported] if window.tracker.unsupported else []
    ):
        raise InputError(f"cannot follow {reasons[0]}")
    if not all(distributed.gather_union([bool(window.iterations)])):
        raise InputError(
            f"the scaled gradient overflowed in all {window.iteration_count} recorded iterations; "
            "start later, when GradScaler has settled"
        )
    analysis = _Analysis(window, options.declared_kinds)
    tolerance, directory = options.tolerance, options.directory
    cuts = [cut for key in analysis.keys if (cut := analysis.measure_cut(key, directory))]
    cuts.sort(key=lambda cut: (not cut.is_truncation, -(cut.error or 0)))
    has_truncation = any(cut.is_truncation and cut.error != 0 for cut in cuts)
    overall, blocks, modules = analysis.compare_gradients() if has_truncation else (None, {}, {})
    lengths = analysis.measure_lengths(window.iteration_count) if has_truncation else []
    failing = [each.length for each in lengths if not each.worst_error <= tolerance]
    unfollowed = distributed.gather_union(window.tracker.unfollowed)
    return Metrics(
        first_iteration=window.first_iteration,
        iteration_count=window.iteration_count,
        skipped_count=window.skipped_count,
        process_count=distributed.get_process_count(),
        tensor_count=len(analysis.names),
        tolerance=tolerance,
        cuts=tuple(cuts),
        unfollowed=tuple(read_source(each, directory) for each in unfollowed),
        overall=overall,
        blocks=blocks,
        modules=modules,
        lengths=tuple(lengths),
        needed_length=next((n.length for n in lengths if n.length > max(failing, default=0)), None),
        has_inner_truncation=any(distributed.gather_union([bool(analysis.select_open_inlets(1))])),
    )


def _apply_declared_kinds(
    cuts: Mapping[CutKey, list[Node]], declared_kinds: Mapping[str, bool]
) -> dict[CutKey, list[Node]]:
    def is_at(key: CutKey, reference: str) -> bool:
        return any(PurePath(str(each)).match(glob.escape(reference)) for each in key.locations)

    keys = distributed.gather_union(cuts)
    for reference in declared_kinds:
        if not any(is_at(key, reference) for key in keys):
            known = {PurePath(str(each)).name for key in keys for each in key.locations}
            names = format_list(sorted(known), 8)
            raise InputError(f"no recorded cut is at {reference}; the cuts are at {names}")
    declared_cuts: dict[CutKey, list[Node]] = defaultdict(list)
    for key, inlets in cuts.items():
        kinds = (kind for reference, kind in declared_kinds.items() if is_at(key, reference))
        declared_cuts[key._replace(is_truncation=next(kinds, key.is_truncation))] += inlets
    return dict(declared_cuts)


class _Analysis:
    def __init__(self, window: Window, declared_kinds: Mapping[str, bool]) -> None:
        replicated = distributed.find_replicated_parameters(window.names.modules)
        parameters = replicated or window.select_parameters()
        self.names = window.names.assign_names(parameters)
        roots = [out.grad_fn for each in window.iterations for out in each.outputs if out.grad_fn]
        self._graph = graph = GateGraph(roots, window.boundaries, list(parameters.values()))
        self._cuts = _apply_declared_kinds(find_cuts(graph), declared_kinds)
        self.keys = distributed.gather_union(self._cuts)
        ordered = {key: parameters[key] for key in self.names}
        self._passes = BackwardPasses(window, ordered, list(graph.gates.values()))
        self._script_gradient = self._passes.script_gradient
        self._truncations = [
            n for key, inlets in self._cuts.items() if key.is_truncation for n in inlets
        ]
        self._lost = self._compute_increment(self._truncations)
        self._full_norms = self._compute_total_norms(self._lost)
        if not self._full_norms.isfinite().all():
            raise InputError(
                f"the gradient is not finite in iterations {window.first_iteration} to "
                f"{window.first_iteration + window.iteration_count - 1}; record fewer or others"
            )

    def _compute_increment(self, inlets: Collection[Node]) -> Gradients:
        return self._passes.compute_increment([self._graph.gates[inlet] for inlet in inlets])

    def _compute_total_norms(self, increment: Gradients) -> torch.Tensor:
        return compute_norms(self._script_gradient[key] + each for key, each in increment.items())

    def _compute_missing_norms(self, opened: Collection[Node]) -> torch.Tensor:
        """Return each parameter's distance from the full gradient, with only `opened` open."""
        increment = self._compute_increment(opened)
        return compute_norms(self._lost[key] - each for key, each in increment.items())

    def measure_cut(self, key: CutKey, directory: Path) -> Cut | None:
        """Return None for a cut whose value reaches no loss, or only through another closed cut."""
        inlets = self._cuts.get(key, [])
        locations = tuple(read_source(each, directory) for each in key.locations)
        if key.is_truncation:
            others = set(self._truncations) - set(inlets)
            difference, total = self._compute_missing_norms(others), self._full_norms
        else:
            try:
                increment = self._compute_increment(inlets)
            except InputError:
                return Cut(locations, False, None)
            difference, total = (
                compute_norms(increment.values()),
                self._compute_total_norms(increment),
            )
        is_used = any(self._graph.is_used_directly[inlet] for inlet in inlets)
        if not difference.any() and not any(distributed.gather_union([is_used])):
            return None
        error = float(difference.norm() / total.norm())
        return Cut(locations, key.is_truncation, error if math.isfinite(error) else None)

    def compare_gradients(self) -> tuple[Divergence, dict[str, Divergence], dict[str, Divergence]]:
        """Return the divergence of the whole gradient, of each parameter, and of each module."""
        truncated = {name: to_numpy(self._script_gradient[key]) for key, name in self.names.items()}
        full = {
            name: truncated[name] + to_numpy(self._lost[key]) for key, name in self.names.items()
        }

        def compare_group(names: Collection[str]) -> Divergence:
            return compute_divergence(flatten_blocks(truncated, names), flatten_blocks(full, names))

        members = defaultdict(list)
        for name in full:
            members[name.rpartition(".")[0] or name].append(name)
        blocks = {name: compare_group([name]) for name in full}
        return compare_group(full), blocks, {m: compare_group(n) for m, n in members.items()}

    def select_open_inlets(self, length: int) -> list[Node]:
        """Return the truncations that lie within a group of `length` iterations."""
        origin, last_use = self._graph.origin, self._graph.last_use
        return [n for n in self._truncations if origin[n] // length == last_use[n] // length]

    def measure_lengths(self, iteration_count: int) -> list[LengthError]:
        """Return the error if the truncations stayed only at every 1, 2, 4, ... iterations."""
        total = self._full_norms.norm()
        epsilon = max(torch.finfo(each.dtype).eps for each in self._lost.values())
        denominators = self._full_norms.clamp(min=_ROUNDING_FACTOR * epsilon**0.75 * total)
        results = []
        for length in (1 << power for power in range((iteration_count - 1).bit_length())):
            missing = self._compute_missing_norms(self.select_open_inlets(length))
            worst_error, index = (missing / denominators).max(dim=0)
            worst_name = list(self.names.values())[index]
            results.append(
                LengthError(length, float(missing.norm() / total), float(worst_error), worst_name)
            )
        return results
