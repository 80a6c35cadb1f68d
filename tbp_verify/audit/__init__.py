"""Experiments that test published claims about the LSTM's truncated gradient.

`notes_audit` runs the audit of the two tutorial notes, with one module per claim. `paper_audit`
replicates the 1997 paper. `page` formats the results, in modules of the same names. The field
names of the result dataclasses are the keys of `audit.json`.
"""

# Every figure and interactive table that the page can have.
FIGURE_NAMES = (
    *("alignment", "carry", "cost", "gates", "lags", "learning", "online", "slips", "stacked"),
    *("second-slips", "adding", "temporal-order"),
)
