"""What logs and other files hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .base import Event, ProbeEvent
from .declaring import value_class

if TYPE_CHECKING:
    from ..run.diagnostics import DiagnosticsIndex

# The source of the loss that the probe works out by itself. A loss that the job logs takes its place.
WATCHED = "watched"

# The topic of a Note which says that some of the input could not be read, so that it was not checked.
LEFT_OUT = "left out"

# The name of a Fact that is no setting: the figure with which Hugging Face's Trainer closes.
WHOLE_RUN_LOSS = "mean train loss of the whole run"

# A point in training: the epoch, or -inf for none; then the step or the fraction, or inf for the epoch's end.
Place = tuple[float, float]


def place_of(epoch: int | None, step: int | None, fraction: float | None = None) -> Place:
    within = fraction if step is None else step
    return -math.inf if epoch is None else epoch, math.inf if within is None else within


# What a value covers, which says how its epoch's value is found.
SO_FAR = "so far"  # A summary, a running average or an evaluation. The last one is the epoch's value.
BATCH = "batch"  # One batch, or a few. With no summary, their mean is the epoch's value.
REDRAW = "redraw"  # A progress bar's figure, which may be either.


@value_class
class Metric(ProbeEvent):
    """One logged number. A later one for the same run, epoch, step, split and metric replaces it."""

    run: str
    epoch: int | None
    step: int | None
    split: str  # train, valid or test
    metric: str
    value: float | None  # None where it was expected and is absent; `text` then says why.
    source: str = ""  # `file:line`
    text: str = ""  # The line that it was read from, or how it was worked out.
    covers: str = SO_FAR
    fraction: float | None = None  # How far into its epoch it is, in a log that gives that and no step.
    from_file: bool = False  # And not from the probe.
    running: bool = False  # The mean of its epoch so far, which the next one makes needless.
    absence: str = ""  # Where there is no value: pending, missing or failed.

    @property
    def place(self) -> Place:
        return place_of(self.epoch, self.step, self.fraction)


def place_in_words(metric: Metric) -> str:
    """Returns where a value was logged, such as "epoch 3, step 120"."""
    parts = (("epoch", metric.epoch), ("step", metric.step))
    return ", ".join(f"{name} {number}" for name, number in parts if number is not None)


class MetricUpdate(Event):
    """An event other than a Metric that changes a run's metrics, through `MetricStore.apply`."""

    run: str


@value_class
class MetricColumn(MetricUpdate):
    """Many values of one metric in the order of training, as parallel lists. They cost far less than Metrics."""

    run: str
    split: str
    metric: str
    covers: str
    epochs: Sequence[int | None]  # All None, or none.
    steps: Sequence[int | None]  # Likewise.
    fractions: Sequence[float] | None  # Where there are no steps.
    values: Sequence[float]
    sources: Sequence[str]
    texts: Sequence[str]

    def place(self, i: int) -> Place:
        return place_of(self.epochs[i], self.steps[i], self.fractions[i] if self.fractions else None)

    def at(self, i: int) -> Metric:
        names = self.run, self.epochs[i], self.steps[i], self.split, self.metric
        fraction = self.fractions[i] if self.fractions else None
        return Metric(*names, self.values[i], self.sources[i], self.texts[i], self.covers, fraction, True)


@value_class
class Rewind(MetricUpdate):
    """Training was launched again from this place, so a metric's values beyond it are void."""

    run: str
    split: str
    metric: str
    place: Place
    inclusive: bool  # The value at the place is void too.

    def voids(self, metric: Metric) -> bool:
        beyond = metric.place >= self.place if self.inclusive else metric.place > self.place
        return beyond and (metric.split, metric.metric) == (self.split, self.metric)


@value_class
class Purge(MetricUpdate):
    """TensorBoard's mark of a restart: every value from this step on is void."""

    run: str
    step: int

    def voids(self, metric: Metric) -> bool:
        return metric.step is not None and metric.step >= self.step


@value_class
class Rival(MetricUpdate):
    """The run is one of several in a folder, which are listed by their best values."""

    run: str


@value_class
class JudgedBy(MetricUpdate):
    """The metric by which the run's trainer picks its best checkpoint."""

    run: str
    metric: str
    higher_is_better: bool | None


@value_class
class Fact(Event):
    """A setting or property of a run, such as Kaldi's num-jobs."""

    run: str
    name: str
    value: str


@value_class
class Unreadable(Event):
    """A line that looks like data and could not be read."""

    run: str
    source: str  # `file:line`
    text: str


@value_class
class Progress(Event):
    """How much of a run's files has been read."""

    run: str
    done_bytes: int
    total_bytes: int


@value_class
class Reset(Event):
    """The run's files were truncated or replaced: all that came from them is void, and is sent again."""

    run: str
    beside_job: bool = False  # The run is also a job's, and what its probes have said stands.


@value_class
class DiagnosticsRead(Event):
    """The tensors of an icefall diagnostics file, as far as it has been read."""

    run: str
    index: DiagnosticsIndex
