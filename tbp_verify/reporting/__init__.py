"""The divergence report and its replay, for the command line and for Python.

`api.write_report` connects three packages:

- `analysis` computes every number. Start at `analysis.run_analysis`.
- `results` defines the result types, whose fields are the keys of report.json.
- `page` builds the page from the results. `page.build_page` lists the sections.

A topic such as `sweeps` or `causes` has a module of that name in each package. To add a section,
list its builder in `build_page` and its figures in `FIGURE_NAMES`.

The package `replay` loads a report.json and recomputes one of its cases.
"""

# Every figure and interactive table that the page can contain. The command line needs the names
# before it may import matplotlib, so they cannot be defined in `page`.
FIGURE_NAMES = (
    *("blame", "blocks", "cases", "generated", "lags", "lengths"),
    *("map", "overview", "rule", "series", "sweeps", "worst"),
)
