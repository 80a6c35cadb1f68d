"""The result of a recording, as its user sees it."""

from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

from tbp_verify.core.errors import InputError
from tbp_verify.recording import summary
from tbp_verify.recording.metrics import Metrics
from tbp_verify.rendering.output import open_output_directory
lazy from tbp_verify.recording.page import build_page

FIGURE_NAMES = ("lengths", "history")


class TrainingResult:
    """What the cuts of a training loop cost, over one window of iterations.

    Attributes:
        error: The relative error of the loop's gradient against that with every truncation
            opened. None if no truncation was found.
        cosine: The cosine between those gradients, or None.
        first_iteration: The index of the window's first iteration.
        blocks: A `Divergence` for each parameter, by name.
        modules: A `Divergence` for each module that holds parameters, by name.
        cuts: Each `Cut`: the truncations first, and the most costly first within each kind.
        unfollowed: The locations at which a value left autograd's reach.
        lengths: The error if the gradient went through 1, 2, 4, ... iterations.
        needed_length: The least of those lengths that meets the tolerance in every parameter, or
            None.
        metrics: Every number, with the fields of `report.json`.
    """

    def __init__(self, metrics: Metrics) -> None:
        self.metrics, self.first_iteration = metrics, metrics.first_iteration
        self.error = metrics.overall.error if metrics.overall else None
        self.cosine = metrics.overall.cosine if metrics.overall else None
        self.blocks, self.modules = metrics.blocks, metrics.modules
        self.cuts, self.unfollowed = metrics.cuts, metrics.unfollowed
        self.lengths, self.needed_length = metrics.lengths, metrics.needed_length

    def records(self, table: str = "cuts") -> list[dict[str, Any]]:
        """Return the rows of a table, as `pandas.DataFrame` takes them.

        Args:
            table: "cuts", "modules", "blocks", "lengths" or "history".

        Returns:
            One dict for each row.

        Raises:
            InputError: If there is no such table.
        """
        match table:
            case "cuts":
                return [
                    vars(cut) | {"locations": ", ".join(map(str, cut.locations))}
                    for cut in self.cuts
                ]
            case "modules" | "blocks":
                return [
                    {"name": name} | asdict(each) for name, each in getattr(self, table).items()
                ]
            case "lengths" | "history":
                return [asdict(row) for row in getattr(self.metrics, table)]
        raise InputError(f"table={table!r} is not cuts, modules, blocks, lengths or history")

    def write(self, directory: str | PathLike[str], *, script_name: str | None = None) -> Path:
        """Write `report.html`, `report.md` and `report.json`.

        Args:
            directory: The output directory. Files of your own in it are never overwritten.
            script_name: The name of the recorded script, for the page to show.

        Returns:
            The path of the HTML page.
        """
        with open_output_directory(Path(directory), "run", FIGURE_NAMES) as output_directory:
            page = build_page(self.metrics, script_name)
            return output_directory.write_page(page, self.metrics, {"script": script_name})

    def __repr__(self) -> str:
        return summary.format_summary(self.metrics)
