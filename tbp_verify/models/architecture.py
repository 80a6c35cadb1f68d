"""A recurrent model: stages that run in order, and a readout."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tbp_verify.core.arrays import Array
from tbp_verify.core.errors import InputError
from tbp_verify.core.rules import Links
from tbp_verify.models.mixing import MixingCarry, find_mixing_carries
from tbp_verify.models.stages import BIAS, INPUT, Gate, Stage

__all__ = ["BIAS", "INPUT", "Gate", "Model", "Stage"]


@dataclass(frozen=True)
class Model:
    """A recurrent cell, defined by its forward pass, with an optional readout.

    Args:
        name: The model's name in reports and error messages.
        stages: The stages, which run in order at each step.
        readout: The gate that computes the output. Without one, a `Case` needs `signals`.
        fixed: The blocks that are not trained, which every metric excludes.

    Raises:
        InputError: If a name is duplicated or undefined, or if no block of the cell is trained.

    Example:
        >>> stage = Stage([Gate("h", "tanh", ["h", "x", "bias"])], ["h"])
        >>> Model("elman", [stage], Gate("readout", "identity", ["h"])).edges
        {'h.h': 'h'}
    """

    name: str
    stages: Sequence[Stage]
    readout: Gate | None = None
    fixed: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "stages", tuple(self.stages))
        if not self.stages:
            raise InputError(f"model {self.name!r} needs stages, each with gates and states")
        sources = [INPUT, BIAS, *(*stage.states for stage in self.stages)]
        for kind, names in (("source", sources), ("gate", [gate.name for gate in self.gates])):
            for name, count in Counter(names).items():
                if count > 1 or not name.isidentifier():
                    raise InputError(f"{kind} name {name!r} must be unique and an identifier")
        for gate in self.gates:
            if not gate.sources or not set(gate.sources) <= set(sources):
                raise InputError(f"gate {gate.name!r} must read from {sources}, not {gate.sources}")
        for stage in self.stages:
            if not set(stage.carries) <= set(self.stage_index_by_state):
                raise InputError(f"carries {stage.carries} are not all states of {self.name!r}")
        if self.readout and self.readout.shared_by > 1:
            raise InputError(
                f"readout has shared_by={self.readout.shared_by}; it has one unit for each "
                "output, so use shared_by=1"
            )
        if isinstance(self.fixed, str) or not set(self.fixed) <= set(self.blocks):
            raise InputError(f"fixed must list blocks among {self.blocks}, not {self.fixed!r}")
        if not self.included_blocks:
            raise InputError(f"every block of the cell {self.name!r} is fixed; leave one to train")
        object.__setattr__(self, "fixed", tuple(self.fixed))

    def __hash__(self) -> int:
        return hash(self.name)  # cheap, since the engine looks up a model's plans at every call

    @cached_property
    def gates(self) -> list[Gate]:
        """Every gate, with the readout last."""
        readout = [self.readout] if self.readout else []
        return [*stage.gates for stage in self.stages] + readout

    @cached_property
    def stage_index_by_state(self) -> dict[str, int]:
        """The index of the stage that sets each state."""
        return {state: index for index, stage in enumerate(self.stages) for state in stage.states}

    def reads_previous_step(self, source: str, stage_index: int) -> bool:
        """Determine from which step a stage reads a source.

        Args:
            source: The name of a state, "x" or "bias".
            stage_index: The index of the stage.

        Returns:
            True for the previous step, False for the current step.
        """
        return self.stage_index_by_state.get(source, -1) >= stage_index

    @cached_property
    def blocks(self) -> list[str]:
        """The block names, as new string objects: `Traces` identifies a model by their identity."""
        return [f"{gate.name}.{source}" for gate in self.gates for source in gate.blocks]

    @cached_property
    def cell_blocks(self) -> list[str]:
        """Every block except the readout's, whose gradients no rule changes."""
        return _list_blocks(self.stages)

    @cached_property
    def included_blocks(self) -> list[str]:
        """The trained blocks of the cell, over which aggregate metrics are computed."""
        return [block for block in self.cell_blocks if block not in self.fixed]

    @cached_property
    def edges(self) -> dict[str, str]:
        """The blocks that read the previous step, each mapped to the state that it reads."""
        return {
            block: source
            for index, stage in enumerate(self.stages)
            for gate in stage.gates
            for source, block in gate.blocks.items()
            if self.reads_previous_step(source, index)
        }

    @cached_property
    def carries(self) -> list[str]:
        """The states that an update reads from the previous step."""
        return list(dict.fromkeys(state for _, state in self.carry_links))

    @cached_property
    def carry_links(self) -> dict[tuple[int, str], str]:
        """The link name of each carry, by stage index and state.

        It is the state's name, except that a mixing carry has its own, to be cut separately.
        """
        links = {
            (index, state): state
            for index, stage in enumerate(self.stages)
            for state in stage.carries
            if self.reads_previous_step(state, index)
        }
        return links | {key: carry.link for key, carry in self._mixing_carries.items()}

    @cached_property
    def _mixing_carries(self) -> dict[tuple[int, str], MixingCarry]:
        return find_mixing_carries(self.stages, self.stage_index_by_state)

    @cached_property
    def layers(self) -> list[range]:
        """The stage indices of each layer. A layer ends where no stage so far reads a later one."""
        layers, start, last_read = [], 0, 0
        for index, stage in enumerate(self.stages):
            sources = [*stage.carries, *(*gate.sources for gate in stage.gates)]
            source_indices = (self.stage_index_by_state.get(source, 0) for source in sources)
            last_read = max(last_read, index, *source_indices)
            if last_read == index:
                layers.append(range(start, index + 1))
                start = index + 1
        return layers

    @property
    def is_stacked(self) -> bool:
        return len(self.layers) > 1

    def get_layer_cuts(self) -> list[tuple[list[str], frozenset[str]]]:
        """Return each layer's blocks, and the links that `layerwise` cuts for their gradients."""
        carries = self.carry_links.items()
        return [
            (
                _list_blocks(self.stages[layer.start : layer.stop]),
                frozenset([*self.edges, *(link for (n, _), link in carries if n not in layer)]),
            )
            for layer in self.layers
        ]

    @cached_property
    def links(self) -> Links:
        states = self.edges | {link: state for (_, state), link in self.carry_links.items()}
        mixing = dict(self._mixing_carries.values())
        return Links(self.name, states, frozenset(self.edges), mixing=mixing)

    @property
    def cuttable(self) -> list[str]:
        """The names that a `cut` rule accepts."""
        return self.links.cuttable

    @cached_property
    def is_analytic(self) -> bool:
        """Whether a complex step gives the derivative of every update."""
        return all(stage.program.is_analytic for stage in self.stages)

    def shapes(self, inputs: int, hidden: int, outputs: int = 1) -> dict[str, tuple[int, ...]]:
        """Compute the shape of each weight block.

        Args:
            inputs: The number of input features.
            hidden: The unit count of a stage whose `width` is 1.
            outputs: The unit count of the readout.

        Returns:
            The shapes by block name.
        """
        widths = [max(1, round(hidden * stage.width)) for stage in self.stages]
        return self.compute_block_shapes(inputs, widths, outputs)

    def compute_block_shapes(
        self, inputs: int, widths: Sequence[int], outputs: int
    ) -> dict[str, tuple[int, ...]]:
        """Compute the shape of each weight block from explicit unit counts.

        Args:
            inputs: The number of input features.
            widths: The unit count of each stage.
            outputs: The unit count of the readout.

        Returns:
            The shapes by block name.
        """
        source_shapes: Mapping[str, tuple[int, ...]] = {INPUT: (inputs,), BIAS: ()} | {
            state: (units,) for state, units in self.compute_state_units(widths).items()
        }
        row_counts = {
            gate.name: math.ceil(width / gate.shared_by)
            for stage, width in zip(self.stages, widths, strict=True)
            for gate in stage.gates
        }
        return {
            block: (row_counts.get(gate.name, outputs), *source_shapes[source])
            for gate in self.gates
            for source, block in gate.blocks.items()
        }

    def compute_state_units(self, widths: Sequence[int]) -> dict[str, int]:
        """Compute the unit count of each state.

        Args:
            widths: The unit count of each stage.

        Returns:
            The unit counts by state name.
        """
        return {
            state: math.ceil(width / shared_by)
            for stage, width in zip(self.stages, widths, strict=True)
            for state, shared_by in stage.shared_by.items()
        }

    def make_diagonal_mask(self, edge: str, shape: tuple[int, ...]) -> Array:
        """Select the weights of an edge that connect a unit to itself.

        Args:
            edge: The name of a block in `edges`.
            shape: The block's shape.

        Returns:
            1 where a unit connects to itself or to a gate that it shares, and 0 elsewhere.
        """
        state = self.edges[edge]
        row_span = next(gate.shared_by for gate in self.gates if edge in gate.blocks.values())
        column_span = self.stages[self.stage_index_by_state[state]].shared_by[state]
        rows, columns = row_span * np.arange(shape[0])[:, None], column_span * np.arange(shape[1])
        overlaps = (rows < columns + column_span) & (columns < rows + row_span)
        return np.asarray(overlaps, np.float64)


def _list_blocks(stages: Sequence[Stage]) -> list[str]:
    return [*gate.blocks.values() for stage in stages for gate in stage.gates]
