"""The `run` key of report.json: options and timings, which can differ for equal results."""

from dataclasses import dataclass, field

TRACES = "traces"  # the key of `trace_gradient` in `Costs.rules`


@dataclass(frozen=True)
class Options:
    """The options as the user gave them. A model or rule object is stored as its name."""

    model: str
    rule: str
    examples: int
    seed: int
    jobs: int | None
    data: str | None
    other_rules: list[str] = field(default_factory=list)
    columns: str | None = None
    out: str = "."
    data_from_out: str | None = None  # `data` relative to the output directory
    objects: bool = False  # whether a model or rule was an object, which no command can name


@dataclass(frozen=True)
class Cost:
    """The time and peak memory of one gradient."""

    seconds: float
    bytes: int


@dataclass(frozen=True)
class Costs:
    """The cost of each built-in rule, on a case whose recipe has the fields in `size`."""

    size: dict[str, int]
    rules: dict[str, Cost]


@dataclass(frozen=True)
class RunInfo:
    """The options and the resource usage of one run."""

    options: Options
    seconds: float
    costs: Costs | None
