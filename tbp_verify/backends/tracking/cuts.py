"""Groups gates into cuts, and tells truncations from targets, statistics and surrogates.

A cut interrupts a recurrence if either of these holds:

- a parameter that computed the value is applied to it again, as in any recurrent cell;
- the value reaches the same line again, through operations that the script differentiates and
  with the same parameters, as in a leaky integrator.

Such a cut is a truncation if its value enters a later iteration, or if the recurrence has no path
around it. A spiking neuron's detached reset and a straight-through estimator have such a path.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from operator import or_
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from tbp_verify.backends.source_locations import Location, Site
from tbp_verify.backends.tracking.graph import GateGraph, Node


class CutKey(NamedTuple):
    """Identifies a cut, also across processes."""

    is_truncation: bool
    locations: tuple[Location, ...]


def find_cuts(graph: GateGraph) -> dict[CutKey, list[Node]]:
    """Return the inlets of each cut whose value depends on the parameters."""
    finder = _CutFinder(graph)
    cuts: dict[CutKey, list[Node]] = defaultdict(list)
    for sites in finder.merge_series():
        inlets = [inlet for site in sites for inlet in finder.inlets_by_site[site]]
        locations = sorted({location for site in sites for location in site.locations})
        is_own = not any(site.is_internal for site in sites)
        cuts[CutKey(is_own and finder.is_truncation(inlets), tuple(locations))] += inlets
    return dict(cuts)


def _merge_masks(masks: Iterable[int]) -> int:
    """Return the union of bit masks. Reusing an equal operand keeps long masks shared."""
    return reduce(lambda a, b: a if a == b or not b else b if not a else a | b, masks, 0)


class _CutFinder:
    """Sets of inlets are bit masks, with one bit for each inlet in the order of creation."""

    def __init__(self, graph: GateGraph) -> None:
        self._graph = graph
        self._inlets = [n for n in graph.nodes if n in graph.gates and graph.origin[n] >= 0]
        self._bits = {inlet: 1 << index for index, inlet in enumerate(self._inlets)}
        self.inlets_by_site: dict[Site, list[Node]] = defaultdict(list)
        self._line_masks: dict[Site, int] = defaultdict(int)
        for inlet in self._inlets:
            self.inlets_by_site[graph.gates[inlet].site].append(inlet)
            self._line_masks[self._get_line(inlet)] |= self._bits[inlet]

        self._nearest: dict[Node, int] = {}  # the first inlet on each path upstream of a node
        for node in graph.nodes:
            parent_masks = (self._nearest[parent] for parent in graph.parents[node])
            self._nearest[node] = self._bits.get(node) or _merge_masks(parent_masks)
        # For each inlet: the inlets and the parameters from which its value was computed.
        self._sources = {inlet: self._nearest[graph.get_outlet(inlet)] for inlet in self._inlets}
        self._parameters = {n: graph.parameter_masks[graph.get_outlet(n)] for n in self._inlets}
        self._series: dict[Node, list[Node]] = {}
        for inlet in self._inlets:
            self._detect_series(inlet)
        self._recurrent = self._find_reapplied() | self._find_repeated()

    def _get_line(self, inlet: Node) -> Site:
        return self._graph.gates[inlet].site._replace(callers=())

    def _iterate_inlets(self, mask: int) -> Iterator[Node]:
        while mask:
            index = mask.bit_length() - 1
            mask ^= 1 << index
            yield self._inlets[index]

    def _detect_series(self, inlet: Node) -> None:
        """An inlet is in series with the inlets that feed it, if those feed nothing but gates."""
        if self._parameters[inlet]:
            return
        earlier = list(self._iterate_inlets(self._sources[inlet]))
        if not any(self._graph.is_used_directly[each] for each in earlier):
            self._series[inlet] = earlier
            self._sources[inlet] = _merge_masks(self._sources[each] for each in earlier)
            self._parameters[inlet] = _merge_masks(self._parameters[each] for each in earlier)

    def merge_series(self) -> list[set[Site]]:
        """Cuts in series are one cut, since opening either alone changes nothing."""
        gates, groups = self._graph.gates, DisjointSet(self.inlets_by_site)
        for inlet, earlier in self._series.items():
            for each in earlier:
                groups.merge(gates[inlet].site, gates[each].site)
        return list(groups.subsets())

    def _find_reapplied(self) -> int:
        """Return the inlets that alone connect two applications of one parameter."""
        graph, found = self._graph, 0
        for node, applied in graph.applied_masks.items():
            for parent in graph.parents[node]:
                if first_applied := applied & ~graph.parameter_masks[parent]:
                    for inlet in self._iterate_inlets(self._nearest[parent] & ~found):
                        # A value of a parameter's shape is a transformed weight, and no state.
                        if first_applied & self._parameters[inlet] & ~graph.get_shape_mask(inlet):
                            found |= self._bits[inlet]
        return found

    def _find_repeated(self) -> int:
        """Return the inlets from which the script's own graph leads to the same line."""
        graph, carried, found = self._graph, dict[Node, int](), 0
        for node in graph.nodes:
            is_script_node = graph.is_differentiated[node] and graph.parameter_masks[node]
            masks = [carried[parent] for parent in graph.get_open_parents(node)]
            carried[node] = _merge_masks([*masks, self._nearest[node] if is_script_node else 0])
        for later in self._inlets:
            candidates = carried[later] & self._line_masks[self._get_line(later)]
            for earlier in self._iterate_inlets(candidates):
                if self._parameters[earlier] & self._parameters[later]:
                    found |= self._bits[earlier] | self._bits[later] * self._spans_iterations(later)
                    break
        return found

    def _spans_iterations(self, inlet: Node) -> bool:
        graph = self._graph
        return 0 <= graph.local_origin[graph.get_outlet(inlet)] < graph.last_use[inlet]

    def is_truncation(self, inlets: list[Node]) -> bool:
        mask = reduce(or_, (self._bits[inlet] for inlet in inlets))
        if not mask & self._recurrent:
            return False
        return any(map(self._spans_iterations, inlets)) or not self._is_bypassed(mask)

    def _is_bypassed(self, mask: int) -> bool:
        """Return whether a gate's value depends on this cut, and directly on what feeds the cut."""
        return any(
            self._sources[inlet] & sources
            for sources in self._sources.values()
            for inlet in self._iterate_inlets(sources & mask)
        )
