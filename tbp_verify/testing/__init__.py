"""`assert_aligned` and the pytest plugin.

pytest imports this package in every run, so this module imports nothing.
"""

# Every figure and interactive table that the page can have.
FIGURE_NAMES = ("spread", "tests")
