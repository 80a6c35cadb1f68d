"""The document model. Every string in it is plain text, never markup."""

import os
import shlex
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tbp_verify.core.formatting import escape_unprintable, format_table


class Code(str):
    """Text in a fixed-width font."""


class Strong(str):
    """Text in bold."""


class Paragraph(tuple[str, ...]):
    """A sequence of text spans: `str`, `Code` or `Strong`."""

    def __new__(cls, *parts: str) -> Paragraph:
        return super().__new__(cls, parts)

    def __str__(self) -> str:
        return escape_unprintable("".join(self))


class Bullets(tuple[Paragraph, ...]):
    """A bulleted list."""

    def __new__(cls, *items: Paragraph) -> Bullets:
        return super().__new__(cls, items)

    def __str__(self) -> str:
        return "\n".join(f"- {item}" for item in self)


class Lines(tuple[str, ...]):
    """Lines in a fixed-width font, such as equations."""

    def __new__(cls, *lines: str) -> Lines:
        return super().__new__(cls, lines)

    def __str__(self) -> str:
        return "\n".join(map(escape_unprintable, self))


class Command(tuple[str, ...]):
    """A shell command for the reader to copy, given as its arguments."""

    def __new__(cls, *arguments: object) -> Command:
        return super().__new__(cls, map(str, arguments))

    def __str__(self) -> str:
        if os.name == "nt":
            return escape_unprintable(subprocess.list2cmdline(self))
        return " ".join(map(_quote_argument, self))


def _quote_argument(argument: str) -> str:
    if argument.isprintable():
        return shlex.quote(argument)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(argument)) + "'"


@dataclass(frozen=True)
class Table:
    """A static table. Its first column stays visible while the others scroll, so keep it short."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __str__(self) -> str:
        return format_table(self.header, self.rows)


@dataclass(frozen=True)
class Column:
    """A column of an `InteractiveTable`: numbers or text, with None for a missing value."""

    title: str
    values: Sequence[Any]
    formatter: Callable[[Any], str] = str
    is_detail: bool = False  # shown only when its row is expanded

    def format_value(self, value: Any) -> str:
        """Return the text of a cell."""
        return "–" if value is None else escape_unprintable(self.formatter(value))


@dataclass(frozen=True)
class InteractiveTable:
    """A table that the reader can sort and filter. Without scripts, only its first rows appear."""

    name: str  # part of its CSV file's name
    caption: str
    columns: Sequence[Column]
    commands: Sequence[Command] = ()  # one for each row, or none

    def __len__(self) -> int:
        return len(self.columns[0].values)

    @property
    def csv_rows(self) -> list[dict[str, Any]]:
        """All rows, with unformatted values."""
        columns = {column.title: column.values for column in self.columns}
        if self.commands:
            columns["command"] = list(map(str, self.commands))
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@dataclass(frozen=True)
class Panel:
    """One plot of a figure. Its size is in points."""

    svg: str
    title: str
    width: float
    height: float


@dataclass(frozen=True)
class Figure:
    """A grid of panels, which becomes a single column on a narrow screen."""

    name: str  # part of its SVG and CSV files' names
    caption: str
    panels: Sequence[Panel]
    column_count: int
    svg: str  # all the panels as one image
    csv_rows: Sequence[dict[str, Any]]


Block = Paragraph | Bullets | Lines | Command | Table | InteractiveTable | Figure


@dataclass(frozen=True)
class Section:
    """A titled sequence of blocks."""

    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Document:
    """A page. Its summary, which is `opening`, `headline` and `lead`, precedes the sections."""

    title: str
    headline: str
    lead: Sequence[Block]
    sections: Sequence[Section]
    opening: Sequence[Block] = ()

    def iter_blocks(self) -> Iterator[Block]:
        """Yield every block in reading order."""
        yield from self.opening
        yield from self.lead
        yield from (*section.blocks for section in self.sections)

    def format_summary(self) -> str:
        """Return the summary as plain text, without figures and interactive tables."""
        blocks = [*self.opening, Paragraph(self.headline), *self.lead]
        return "\n".join(
            str(block) for block in blocks if not isinstance(block, Figure | InteractiveTable)
        )
