"""The options and the output directory setup that the commands share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from tbp_verify.cli import console
lazy from tbp_verify.rendering import output

# The code that opens a path reports why it is unreadable.
PATH_TYPE = click.Path(path_type=Path, readable=False)

seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="Seeds every draw."
)
jobs_option = click.option(
    "--jobs",
    type=click.IntRange(1, 256),
    help="Worker processes. The results do not depend on it.  [default: the cores, up to 4]",
)
scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Use this running Dask cluster, and not local workers."
)


def make_out_option(default: str) -> Callable[[Any], Any]:
    """Return the decorator for `--out`."""
    return click.option(
        "--out", type=PATH_TYPE, default=default, metavar="DIR", help="Where to write."
    )


@contextmanager
def prepare_output_directory(
    path: Path, command: str, figure_names: Iterable[str], stem: str = "report"
) -> Iterator[output.OutputDirectory]:
    """Open the output directory, and put the libraries' caches in its temporary subdirectory.

    Import matplotlib only inside the block, or it writes its cache to the home directory.

    Args:
        path: The value of `--out`.
        command: The name of the command.
        figure_names: Every figure and interactive table that the page can have.
        stem: The name of the page's files, without a suffix.

    Yields:
        The directory.
    """
    with output.open_output_directory(path, command, figure_names, stem) as output_directory:
        cache = str(output_directory.temp_directory.resolve())
        with console.override_environment(
            MPLCONFIGDIR=cache, MPL_IGNORE_SYSTEM_FONTS="1", HYPOTHESIS_STORAGE_DIRECTORY=cache
        ):
            yield output_directory
