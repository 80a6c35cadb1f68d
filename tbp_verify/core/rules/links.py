"""The links that connect a step to the previous step."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable, format_list

_LSTM_STEP_EDGES = frozenset({"h"})


@dataclass(frozen=True)
class Links:
    """The edges and carries of a model.

    An *edge* is a weight block through which a gate reads the previous step. A *carry* is a state
    that an elementwise update reads from the previous step. A user's step exposes only its states.

    Attributes:
        owner: The model's name in error messages.
        states: The state that each link reads.
        edges: The links that are edges, or None if they cannot be distinguished from carries.
        exposes_gates: Whether the cell's gates are known.
        mixing: For each carry that returns to its own state through weight blocks, those blocks.
    """

    owner: str
    states: Mapping[str, str]
    edges: frozenset[str] | None
    exposes_gates: bool = True
    mixing: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def from_state_names(cls, states: Collection[str]) -> Links:
        """Return the links of a user's step. The edge is known only for an LSTM's `h` and `c`."""
        edges = _LSTM_STEP_EDGES if set(states) == {"h", "c"} else None
        return cls("this step", {state: state for state in states}, edges, exposes_gates=False)

    @property
    def cuttable(self) -> list[str]:
        """The names that a `cut` rule accepts: the states and the links."""
        return list(dict.fromkeys([*self.states.values(), *self.states]))

    @property
    def local_rule(self) -> str | None:
        """The rule that cuts the edges and the mixing carries, or None if no carry mixes units."""
        names = [*sorted(self.edges or ()), *self.mixing]
        return f"cut:{'+'.join(names)}" if self.mixing else None

    def resolve_names(self, names: Iterable[str], rule_name: str) -> frozenset[str]:
        """Return the links that have one of `names`, or read a state at or below that path."""
        resolved: set[str] = set()
        for name in sorted(names):
            links = {
                link
                for link, state in self.states.items()
                if link == name or f"{state}.".startswith(f"{name}.")
            }
            if not links:
                raise InputError(
                    f"rule {rule_name!r}: {name!r} does not link steps in {self.owner}; "
                    f"it can cut {escape_unprintable(', '.join(self.cuttable))}"
                )
            resolved |= links
        return frozenset(resolved)

    def require_edges(self, rule_name: str) -> frozenset[str]:
        """Return the edges, or raise `InputError` if they are unknown."""
        if self.edges is None:
            raise self.make_missing_gates_error(rule_name)
        return self.edges

    def make_missing_gates_error(self, rule_name: str) -> InputError:
        """Return the exception for a rule that is undefined on a user's step."""
        examples = ", ".join(f"cut:{name}" for name in self.cuttable[:8])
        return InputError(
            escape_unprintable(
                f"rule {rule_name!r} requires the cell's gates, which a step function does not "
                f"expose; name the states to detach between steps with cut:A+B ({examples}); "
                "on an LSTM, tbp cuts its h"
            )
        )

    def format_mixing_blocks(self) -> str:
        """Return the first blocks through which the mixing carries pass, as an English list."""
        blocks = dict.fromkeys(*blocks for blocks in self.mixing.values())
        return format_list(blocks, max_items=3)

    def describe_carries(self) -> str:
        """Return a noun phrase for the paths that cross no edge."""
        phrase = "the state c" if self.edges == _LSTM_STEP_EDGES else "each unit's own memory"
        if self.mixing:
            blocks = self.format_mixing_blocks()
            return f"{phrase} and the path from unit to unit through the weights {blocks}"
        return phrase

    def describe_edges(self) -> str:
        """Return a clause that says where a path crosses an edge."""
        if self.edges == _LSTM_STEP_EDGES:
            return "the state h passes to the next step"
        return "a gate reads the previous step" + (" directly" if self.mixing else "")
