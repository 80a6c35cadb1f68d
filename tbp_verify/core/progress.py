"""The progress bar."""

import sys
import time
from collections.abc import Generator, Iterable

lazy from rich import progress
lazy from rich.console import Console


def track_progress[Item](
    items: Iterable[Item], label: str, total: int | None = None, delay: float = 0.5
) -> Generator[Item]:
    """Iterate over `items`, with a progress bar if standard error is a terminal.

    Args:
        items: The iterable to track.
        label: The text before the bar. It is never parsed as markup.
        total: The number of items, or None if it is unknown.
        delay: The number of seconds before the bar appears.

    Yields:
        Each item.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield from items
        return
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True, force_jupyter=False),
        refresh_per_second=2,
        transient=True,
        redirect_stdout=False,  # the output of a user's code must stay on its own stream
        redirect_stderr=False,
    )
    task, start_time = bar.add_task(label, total=total), time.monotonic() + delay
    try:
        for item in items:
            if time.monotonic() >= start_time:
                bar.start()
            yield item
            bar.advance(task)
    finally:
        bar.live.stop()
