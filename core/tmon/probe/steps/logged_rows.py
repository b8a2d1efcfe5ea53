"""Makes the rows of logged steps, many at a time and column by column.

It runs on the probe's thread, and runs no torch op on the job's tensors.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import mul
from typing import Any

from ...events import Step
from ..job.memory_gauge import MemoryFigures
from ..kernels.marker import Copy, Marker
from .column import Column
from .figures import AT_PEAK_S, utilization
from .interruptions import Interruptions
from .job_clock import have_passed, spans_of
from .losses import unscaled
from .phase_figures import input_figures, time_figures
from .records import StepSize
from .routine import LoggedStep, Point, Routine
from .schedule import Schedule
from .task import Task
from .token_counts import total_of

# By the name of a row's field: a sequence with a value for each step, or one value for them all.
Columns = dict[str, Any]

_HEAD = 5  # The fields of a LoggedStep before its entries.
_ENTRY_WIDTH = 4
_NO_MEMORY = MemoryFigures()
_SIZE_FIELDS = ("samples", "input_size", "tokens", "trained_tokens", "flops", AT_PEAK_S)


def is_ready(step: LoggedStep) -> bool:
    """Whether a GPU has done all of the step's work, with the copies of its numbers."""
    entries = _entries_of(step)
    values = (value for entry in entries[1:] if type(entry[3]) is tuple for value in entry[3])
    return have_passed(entries) and all(Marker.passed(each.mark) for each in values if type(each) is Copy)


def rows_of(
    routine: Routine, steps: Sequence[LoggedStep], interruptions: Interruptions, schedule: Schedule
) -> list[Step]:
    """Call it once for these steps. On a GPU, each must be ready."""
    transposed = tuple(zip(*steps))
    numbers, epochs, times, memory, nodes = transposed[:_HEAD]
    entries = _entries_of(transposed)  # Each of their fields is a column.
    values = [entry[3] for entry in entries[1:]]
    marker = routine.marker
    if marker is None:
        seconds, spans = spans_of([(Column(entry[0]), Column(entry[1])) for entry in entries], None)
    else:
        values = [[_arrived(value, marker) for value in column] for column in values]
        durations, spans_by_step = zip(*[spans_of(_entries_of(step), marker) for step in steps])
        seconds = Column(durations)
        spans = list(map(Column, zip(*spans_by_step)))
    columns: Columns = {
        "step": numbers,
        "epoch": epochs,
        "time": times,
        **time_figures(routine.labels, seconds, spans),
        **interruptions.figures_of(numbers, times),
        **dict(zip(MemoryFigures._fields, zip(*[each or _NO_MEMORY for each in memory]))),
        **_training_columns(routine, values),
        **_size_columns(routine, values, nodes, schedule),
    }
    if any(columns[AT_PEAK_S]):
        columns["mfu"] = list(map(utilization, columns[AT_PEAK_S], seconds))
    fields = [_for_each_step(columns.get(name, Step._field_defaults.get(name))) for name in Step._fields]
    return list(map(tuple.__new__, repeat(Step), zip(*fields)))


def _entries_of(step: LoggedStep) -> list[Any]:
    return [step[at : at + _ENTRY_WIDTH] for at in range(_HEAD, len(step), _ENTRY_WIDTH)]


def _for_each_step(value: Any) -> Iterable[Any]:
    return value if value and isinstance(value, list | tuple) else repeat(value)


def _arrived(value: Any, marker: Marker) -> Any:
    """Replaces the copies in an entry's value with their numbers."""
    if type(value) is tuple:
        return tuple([_arrived(each, marker) for each in value])
    if type(value) is not Copy:
        return value
    marker.release(value.mark)
    return marker.take(value)


def _training_columns(routine: Routine, values: Sequence[Sequence[Any]]) -> Columns:
    """Returns the loss, its scale, the learning rate, the gradient norm, and whether the update was skipped."""
    columns: Columns = {"loss": 0.0}
    norms = []
    for point, column in zip(routine.points, values):
        if point is Point.BACKWARD:
            losses, divisors, columns["scale"], _ = zip(*column)
            columns["loss"] += Column(map(unscaled, losses, divisors))
        elif point is Point.CLIPPING:
            norms.append([value[0] for value in column])
        elif point is Point.UPDATE:
            columns["lr"] = [value[0] for value in column]
        elif point is Point.UPDATED:
            columns["skipped"] = [bool(value and value[0]) for value in column]
    if len(norms) == 1 and routine.clipping is not None:
        # A power would raise on overflow.
        found = map(mul, norms[0], norms[0]) if routine.clipping else norms[0]
        name = "grad_square_share" if routine.clipping else "grad_norm"
        columns[name] = [None if skipped else each for each, skipped in zip(found, columns["skipped"])]
    return columns


def _size_columns(
    routine: Routine, values: Sequence[Sequence[Any]], nodes: Sequence[int], schedule: Schedule
) -> Columns:
    """Returns the figures that follow from the sizes of a step's inputs. Steps of one size share the work."""
    points = []
    columns = [nodes]
    for point, column in zip(routine.points, values):
        if point in (Point.LOADED, Point.FORWARD, Point.BACKWARD):
            points.append(point)
            columns.append([value[3] for value in column] if point is Point.BACKWARD else column)
    sizes = list(zip(*columns))
    figures = {size: _size_figures(routine, size[0], zip(points, size[1:]), schedule) for size in set(sizes)}
    return dict(zip(_SIZE_FIELDS, zip(*map(figures.__getitem__, sizes))))


def _size_figures(
    routine: Routine, nodes: int, readings: Iterable[tuple[Point, Any]], schedule: Schedule
) -> tuple[Any, ...]:
    batches = []
    inputs = []
    tokens = []
    trained = []  # For each backward.
    labels = None
    for point, value in readings:
        if point is Point.LOADED:
            batches.append(value)
        elif point is Point.BACKWARD:
            trained.append(labels if value is None else value)
        else:
            tokens.append(value[0])
            labels = value[1]
            if len(value) > 2:
                inputs.append(value[2:])
    figures: dict[str, Any] = {}
    batch_first = routine.batch_first and len(inputs) == len(trained)
    figures["samples"], figures["input_size"] = input_figures(batches, inputs, batch_first)
    if len(tokens) == len(trained) and None not in tokens:
        figures["tokens"] = total_of(tokens)
        figures["trained_tokens"] = total_of(trained)
    schedule.tell(Task.add_figures, StepSize(tuple(inputs), nodes), figures)
    return tuple(map(figures.get, _SIZE_FIELDS))
