"""The options of an analysis."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class AnalysisOptions:
    """Validated arguments of `record_training`.

    Attributes:
        tolerance: The relative error that the recommended length must meet.
        declared_kinds: Whether the cut at each `FILE:LINE` is a truncation, as the user states it.
        directory: Paths are reported relative to this, even if the script changes its directory.
    """

    tolerance: float
    declared_kinds: dict[str, bool]
    directory: Path = field(default_factory=Path.cwd)
