"""The summary text of a measurement, for the terminal and the top of the report page."""

from collections.abc import Iterator
from functools import partial

from tbp_verify.comparison.divergence import describe_rounding_floor
from tbp_verify.comparison.messages import capitalize_first
from tbp_verify.core import formatting
from tbp_verify.core.formatting import escape_unprintable, format_count, format_list, format_number
from tbp_verify.io.sources import (
    FileSource,
    RandomSignalSource,
    SignalFileSource,
    TargetsSource,
    WatchSource,
)
from tbp_verify.measurement.inputs import CellSource, StepSource
from tbp_verify.measurement.results import LengthRange, MeasurementResults, Metrics, Recommendation
from tbp_verify.rendering.document import Code, Paragraph, Strong

format_percent = partial(formatting.format_percent, digits=3)
format_steps = partial(format_count, singular="step")
_MAX_LISTED_PARTS, _MAX_LISTED_STATES = 4, 12


def format_error(metrics: Metrics) -> str:
    """Format the error, or its upper bound if the remainder bound is not negligible."""
    if metrics.error is None or metrics.is_converged:
        return format_percent(metrics.error)
    return f"up to {format_percent(metrics.error + metrics.doubt)}"


def format_bias(metrics: Metrics) -> str:
    """Format the bias estimate."""
    return "unknown" if metrics.bias is None else format_percent(metrics.bias)


def format_interval(metrics: Metrics) -> str:
    """Format the confidence interval of the bias. It is empty below three batches."""
    if metrics.high is None:
        return "" if metrics.low is None else "no upper limit"
    return f"{format_percent(metrics.low)} to {format_percent(metrics.high)}"


def _describe_parameters(results: MeasurementResults) -> str:
    count = results.network.parameters
    match results.source:
        case StepSource():
            return f"all {format_count(count, 'trained parameter')}"
        case CellSource(model=model):
            return f"the {format_count(count, 'cell weight')} of {model}"
        case FileSource(layer=layer) if layer:
            return f"the {format_count(count, 'parameter')} of the layer {layer!r} alone"
    return f"this recurrent layer's own {format_count(count, 'parameter')}"


def format_headline(results: MeasurementResults) -> str:
    """Return the error at the requested chunk length, followed by the recommendation."""
    requested, parameters = results.asked, _describe_parameters(results)
    chunks = f"chunks of {format_steps(requested.length)}"
    if results.is_truncated:
        is_whole_model = isinstance(results.source, StepSource | CellSource)
        state = "the state" if is_whole_model else "the layer's state"
        error, worst_error = format_percent(requested.error), format_percent(requested.worst_error)
        text = (
            f"detaching {state} between {chunks} puts the gradient of {parameters} off by {error} "
            f"(cosine {format_number(requested.cosine, '.3f')})"
        )
        if requested.worst_part and worst_error != error:
            text += f", and that of {escape_unprintable(requested.worst_part)} by {worst_error}"
    else:
        text = f"{chunks} never cut these sequences, so their cost to {parameters} is unknown"
    if isinstance(results.source, RandomSignalSource):
        text = f"under a random error signal, not your loss, {text}"
    return f"{capitalize_first(text)}. {_format_advice(results)}"


def _describe_rule(recommendation: Recommendation) -> str:
    if recommendation.rule == "full":
        return f"the whole sequence ({format_steps(recommendation.steps_kept)})"
    chunks = f"chunks of {format_steps(recommendation.stride)}"
    if recommendation.stride == recommendation.steps_kept:
        return chunks
    return f"{chunks} that each reach back through the chunk before ({recommendation.rule})"


def _format_advice(results: MeasurementResults) -> str:
    cheapest, tolerance = results.remedies[0], format_percent(results.tolerance)
    rule, averaged = _describe_rule(cheapest), results.shift_averaged
    if cheapest.deciding_part:
        rule += f", as decided by {escape_unprintable(cheapest.deciding_part)}"
    if not (results.is_truncated and results.asked.meets_tolerance_in_all_parts(results.tolerance)):
        return f"To keep the error within {tolerance} in every part, use {rule}."
    if averaged and averaged.meets_tolerance_in_all_parts(results.tolerance):
        alternative = f"; so are {rule}" if cheapest.time * cheapest.memory < 1 else ""
        return f"That is within your tolerance of {tolerance} in every part{alternative}."
    return (
        f"That is within {tolerance} only because of where the cuts fall on these sequences. "
        f"To be within it wherever they fall, use {rule}."
    )


def build_summary(results: MeasurementResults) -> Iterator[Paragraph]:
    """Yield the paragraphs below the headline, omitting topics that have no sentences."""
    for title, sentences in (
        ("Where.", _describe_part_errors(results)),
        ("Stops in the step.", _describe_stops(results)),
        ("Why.", _describe_lost_paths(results)),
        ("What to do.", _describe_recommendations(results)),
        ("How sure.", [*_describe_noise(results), *_describe_caveats(results)]),
    ):
        if text := " ".join(sentences):
            yield Paragraph(Strong(title), f" {text}")
    yield _describe_data(results)
    yield Paragraph("Gradient error does not predict the final loss: only training can tell that.")


def _describe_part_errors(results: MeasurementResults) -> Iterator[str]:
    parts = [part for part in results.parts if not part.depth and part.share]
    if len(parts) > 1 and results.is_truncated:
        parts.sort(key=lambda part: -(part.error or 0))
        errors = (f"{format_percent(part.error)} in {part.name}" for part in parts)
        yield f"The error is {format_list(errors, _MAX_LISTED_PARTS)}."
    if unreachable := [part.name for part in results.parts if not part.share]:
        names = format_list(unreachable, _MAX_LISTED_PARTS)
        yield f"No gradient reaches {names}, even without truncation."
    if results.scaled and results.is_truncated:
        yield (
            f"After the optimizer's present scaling it is {format_error(results.scaled)}, over the "
            "weights that the optimizer moves."
        )
        if results.assumed_optimizer:
            yield (
                f"That assumes {results.assumed_optimizer}; for any other, pass "
                "optimizer=(transformation, state)."
            )


def _describe_stops(results: MeasurementResults) -> Iterator[str]:
    for stop in results.stops:
        operations = " + ".join(dict.fromkeys(each.operation for each in stop.locations))
        subject = f"The {operations} at {format_list(map(str, stop.locations))}"
        if stop.is_truncation:
            yield f"{subject} cuts the whole state, so it is opened, and the chunks cut instead."
        else:
            effect = "an unknown amount" if stop.error is None else format_percent(stop.error)
            yield f"{subject} is left in place; it puts the full gradient off by {effect}."


def _describe_lost_paths(results: MeasurementResults) -> Iterator[str]:
    if results.unseen is None or results.cuts is None:
        yield (
            f"With every={results.data.every}, how far the gradient reaches and which paths are "
            "lost are unknown; unroll one step at a time to measure them."
        )
        return
    if (window := results.needed.window) is None:
        longest = results.curves.window[-1]
        yield (
            f"The gradient reaches back more than {format_steps(longest.length)}: longer paths "
            f"still hold {format_error(longest)} of it, and up to "
            f"{format_percent(longest.worst_error)} in {longest.worst_part}."
        )
    elif window == results.data.steps:
        yield f"The gradient reaches back through all {format_steps(window)}."
    else:
        yield (
            f"The gradient reaches back about {format_steps(window)}"
            f"{_format_length_range(results.needed.window_range)}: longer paths hold under "
            f"{format_percent(results.tolerance)} of it in every part."
        )
    if results.is_truncated:
        yield (
            f"Paths too long for your chunks ever to see cost {format_error(results.unseen)}. "
            f"Shorter paths that a cut happens to fall on cost {format_error(results.cuts)}; an "
            "overlap would keep those."
        )


def _format_length_range(lengths: LengthRange | None) -> str:
    if lengths is None or lengths.shortest == lengths.longest:
        return ""
    if lengths.longest is None:
        return " (though these batches are too noisy to be sure)"
    return f" (given the noise, as many as {lengths.longest} may be needed)"


def _describe_recommendations(results: MeasurementResults) -> Iterator[str]:
    for recommendation in results.remedies:
        has_overlap = recommendation.stride < recommendation.steps_kept
        length_range = "" if has_overlap else _format_length_range(results.needed.chunk_range)
        error = format_error(recommendation)
        if recommendation.worst_error:
            error += f", and at most {format_percent(recommendation.worst_error)} in any part"
        yield (
            f"With {_describe_rule(recommendation)}{length_range}, the error is {error}. That "
            f"holds the activations of {format_steps(recommendation.steps_kept)} and runs each "
            f"step {'twice' if has_overlap else 'once'}."
        )


def _describe_noise(results: MeasurementResults) -> Iterator[str]:
    has_random_signal = isinstance(results.source, RandomSignalSource)
    if results.noise is None or has_random_signal or not results.is_truncated:
        return
    yield f"One batch's full gradient differs from the mean by {format_percent(results.noise)}."
    requested, interval = results.asked, format_interval(results.asked)
    if requested.bias is None:
        note = "" if requested.high is None else f" (95% interval {interval})"
        yield (
            f"Your chunks' bias is unknown{note}: it is lost in the noise, so pool more or larger "
            "batches."
        )
        return
    note = f"95% interval {interval}" if interval else "an interval needs 3 batches"
    yield f"Without that noise, your chunks' bias is {format_percent(requested.bias)} ({note})."
    if (batch_count := results.break_even_batch_count) is None:
        return
    if batch_count <= 1:
        yield "It outweighs the noise even in a single update."
    else:
        rounded_count = max(2, float(f"{batch_count:.2g}"))
        count = "over a million" if batch_count > 1e6 else f"about {rounded_count:,.0f}"
        yield f"It outweighs the noise only in a mean of {count} batches."


def _describe_caveats(results: MeasurementResults) -> Iterator[str]:
    chunk_length, averaged = results.needed.chunk, results.shift_averaged
    if results.is_truncated:
        yield from describe_rounding_floor(results.asked.error, results.rounding_floor)
    if results.rounding_floor > results.tolerance:
        yield "Your tolerance is below the rounding floor, so measure in a wider type."
    is_passing = results.asked.meets_tolerance_in_all_parts(results.tolerance)
    if is_passing and averaged and not averaged.meets_tolerance_in_all_parts(results.tolerance):
        yield (
            f"Averaged over where their cuts could fall, your chunks cost {format_error(averaged)},"
            f" and up to {format_percent(averaged.worst_error)} in {averaged.worst_part}."
        )
    if results.needed.is_limited_by_longest:
        yield "Shorter chunks might do; raise `longest` to follow the longest paths."
    if chunk_length == results.data.steps:
        yield "Longer sequences may need longer chunks still. Measure some to find out."
    elif 2 * chunk_length >= results.data.median_steps:
        yield (
            f"Chunks of {chunk_length} cut at least half of these sequences once or never. If you "
            "train on longer ones, measure those: they may need more."
        )


def format_state_names(results: MeasurementResults) -> str:
    """List the states that are detached at a chunk boundary."""
    names = (f"state[{name}]" if name.isdigit() else name for name in results.states)
    return format_list(names, _MAX_LISTED_STATES)


def _describe_data(results: MeasurementResults) -> Paragraph:
    data, source = results.data, results.source
    sequences = "sequences" if data.sequences is None else format_count(data.sequences, "sequence")
    steps = ("up to " if data.median_steps < data.steps else "") + format_steps(data.steps)
    text = f"Measured on {sequences} of {steps} in {format_count(data.batches, 'batch', 'batches')}"
    if isinstance(source, FileSource) and source.left_out:
        text += f" (without the last {format_count(source.left_out, 'sequence')}, short of a batch)"
    match source:
        case WatchSource():
            return Paragraph(f"{text}, under the error signal of your own backward pass.")
        case SignalFileSource(file=file):
            return Paragraph(f"{text}, under the error signal in ", Code(file), ".")
        case TargetsSource(loss=loss, last=last, readout=readout):
            text += f", under the {loss} loss at {'the last' if last else 'every'} step"
            return Paragraph(f"{text} of the linear readout ", Code(readout), ".")
        case RandomSignalSource(seed=seed):
            return Paragraph(
                f"{text}, under white noise (seed {seed}) on every output. That shows how long the "
                "layer remembers, not what your task needs: for that, pass --targets or --signal."
            )
        case StepSource(time_axis=axis):
            return Paragraph(
                f"{text}, taking axis {axis} of the data as time (time_axis). "
                f"Each cut detaches all of the state: {format_state_names(results)}."
            )
    return Paragraph(f"{text}, under the sum of the steps' losses.")
