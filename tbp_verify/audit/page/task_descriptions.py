"""The description of each benchmark task."""

from tbp_verify.audit import sequences, tasks
from tbp_verify.audit.tasks import AR_ORDER, BENCHMARK_MIN_LENGTH, SPLIT_YEARS, XOR_MIN_LENGTH
from tbp_verify.io.arrays import SUNSPOTS_CREDIT


def _format_years(split: tasks.Split) -> str:
    return f"{SPLIT_YEARS[split][0]}–{SPLIT_YEARS[split][-1]}"


def _format_lengths(min_length: int) -> str:
    return f"{min_length} to {sequences.get_max_length(min_length)}"


def _describe_markers(min_length: int) -> str:
    first, second = sequences.FIRST_MARKER_STEPS, min_length // 2
    return f"one among the first {first} and another among the first {second}"


_FIRST_SYMBOL_STEPS, _SECOND_SYMBOL_STEPS = (
    f"steps {first} to {last}"
    for first, last in sequences.get_order_symbol_ranges(BENCHMARK_MIN_LENGTH)
)
TASK_DESCRIPTIONS = {
    "adding": f"The network reads {_format_lengths(BENCHMARK_MIN_LENGTH)} numbers, uniform on "
    f"(−1, 1). A second input marks two of them, {_describe_markers(BENCHMARK_MIN_LENGTH)}. At the "
    "end it must give their sum.",
    "temporal order": f"The network reads {_format_lengths(BENCHMARK_MIN_LENGTH)} symbols. They "
    f"are noise, but for an X or a Y somewhere in {_FIRST_SYMBOL_STEPS} and another in "
    f"{_SECOND_SYMBOL_STEPS}. At the end it must say whether it saw XX, XY, YX or YY.",
    "delayed XOR": f"The network reads {_format_lengths(XOR_MIN_LENGTH)} random bits. A second "
    f"input marks two of them, {_describe_markers(XOR_MIN_LENGTH)}. At the end it must say whether "
    "they differ. Neither bit alone says anything about the answer.",
    "embedded Reber": "The network predicts each symbol of a string from a small grammar. The "
    "string's last symbol but one repeats its second, and only that prediction is scored. Short "
    "strings recur between training and test, each with both answers.",
    "sunspots": f"The network forecasts a year's sunspot number from the {tasks.CONTEXT_YEARS} "
    f"before it. It trains on the years up to {SPLIT_YEARS['training'][-1]}, is validated on "
    f"{_format_years('validation')} and is tested on {_format_years('test')}. AR({AR_ORDER}) is a "
    f"linear forecast from the last {AR_ORDER} years. {SUNSPOTS_CREDIT}",
}
