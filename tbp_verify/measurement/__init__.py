"""`tv.measure`: the gradient error of each truncation length, and the recommended length.

`api` is the entry point. `inputs` normalizes the cases, `analysis` computes the `results`, and
`page` formats them.
"""

# Every figure and interactive table that the page can have.
FIGURE_NAMES = ("lengths",)
