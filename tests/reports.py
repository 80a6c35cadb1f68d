"""Parsers for a report's Markdown and CSV files."""

import csv
import re
import shlex


def read_report_text(output_directory):
    """Return report.md without its inline markup."""
    markdown = (output_directory / "report.md").read_text(encoding="utf-8")
    return re.sub(r"\\(.)|[`*]", lambda match: match[1] or "", markdown)


def parse_table(text, *columns):
    """Return the rows of the first table that has `columns`, keyed by their first cell."""
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        header, _, *rows = (
            [cell.strip() for cell in line[1:-1].split("|")] for line in table.splitlines()
        )
        if set(columns) <= set(header):
            # Reversed, so that the first of several columns with one title takes precedence.
            return {row[0]: dict(zip(header[::-1], row[::-1], strict=True)) for row in rows}
    raise AssertionError(f"no table has the columns {columns}")


def find_line(text, start):
    """Return the text from the first occurrence of `start` to the end of its line."""
    return text[text.index(start) :].partition("\n")[0]


def parse_percentages(text):
    """Return each percentage in `text` as a fraction."""
    numbers = re.findall(r"(-?[\d,.]+(?:e-\d+)?)%", text)
    return [float(number.replace(",", "")) / 100 for number in numbers]


def read_figure_csv(output_directory, name):
    """Return the rows of a figure's or an interactive table's CSV."""
    with (output_directory / f"figures/report-{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_replay_commands(output_directory):
    """Return the arguments of the replay command of each worst case."""
    return [shlex.split(row["command"])[1:] for row in read_figure_csv(output_directory, "worst")]
