"""Default values that the API and the CLI share. This module imports nothing."""

DEFAULT_TOLERANCE = 0.05  # the relative error that a recommended truncation length must meet
DEFAULT_MAX_WINDOW = 64  # the longest window that is measured, in steps
DEFAULT_ITERATION_COUNT = 8  # the iterations of a training script in one recording
