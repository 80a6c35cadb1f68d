"""The keys of `builtin.MODELS`, for help texts that must not import NumPy."""

BUILTIN_MODEL_NAMES = (
    "tbp-lstm",
    "lstm-1997",
    "lstm",
    "four-gate-lstm",
    "stacked-rnn",
    "gru",
    "rnn",
    "relu-rnn",
    "projected-lstm",
    "lstm-x2",
    "gru-x2",
)
