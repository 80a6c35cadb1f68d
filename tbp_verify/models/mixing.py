"""Detection of carries that pass through a weight matrix at every step, yet cross no edge.

In Cho et al.'s GRU, one stage computes r·h(t-1) elementwise and a gate of the next stage reads it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tbp_verify.models.stages import Stage


class MixingCarry(NamedTuple):
    """The name of a mixing carry's link, and the weight blocks through which it passes."""

    link: str
    blocks: list[str]


class _Dependency(NamedTuple):
    """The states `targets` depend on `source` through `block`, or elementwise if it is None."""

    source: str
    targets: list[str]
    block: str | None


def _iter_dependencies(stages: Sequence[Stage]) -> Iterator[_Dependency]:
    """Yield every dependency between states that does not cross an edge."""
    earlier_states: set[str] = set()
    for stage in stages:
        for index, gate in enumerate(stage.gates):
            for source, block in gate.blocks.items():
                if source in earlier_states:
                    yield _Dependency(source, stage.find_dependent_states(index), block)
        for index, state in enumerate(stage.carries, len(stage.gates)):
            yield _Dependency(state, stage.find_dependent_states(index), None)
        earlier_states.update(stage.states)


def _find_reachable(dependencies: Sequence[_Dependency], states: Sequence[str]) -> set[str]:
    reachable = set(states)
    while frontier := {*d.targets for d in dependencies if d.source in reachable} - reachable:
        reachable |= frontier
    return reachable


def _find_blocks_between(stages: Sequence[Stage], starts: Sequence[str], end: str) -> list[str]:
    """Return the blocks on the paths from the states `starts` to `end` that cross no edge."""
    dependencies = list(_iter_dependencies(stages))
    reachable = _find_reachable(dependencies, starts)
    return [
        block
        for source, targets, block in dependencies
        if block and source in reachable and end in _find_reachable(dependencies, targets)
    ]


def find_mixing_carries(
    stages: Sequence[Stage], stage_index_by_state: dict[str, int]
) -> dict[tuple[int, str], MixingCarry]:
    """Return the carries that return to their state through blocks, by stage index and state."""
    carries = {}
    for stage_index, stage in enumerate(stages):
        for argument_index, state in enumerate(stage.carries, len(stage.gates)):
            # A block leads to a later stage, so each such cycle has a carry from a later stage.
            if stage_index_by_state[state] > stage_index:
                targets = stage.find_dependent_states(argument_index)
                if blocks := _find_blocks_between(stages, targets, state):
                    carries[stage_index, state] = MixingCarry(f"{state}.into.{targets[0]}", blocks)
    return carries
