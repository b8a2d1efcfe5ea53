"""Detects that training was launched again, and voids what the earlier launch logged beyond that point.

A relaunch shows as a log that goes back, as a TensorBoard tag that does, or as a second file of the same run.
"""

from __future__ import annotations

import heapq
import math
import re
from collections.abc import Collection, Iterable, Sequence

from ...common import metric_names as names
from ...events import Event, Metric
from ...events.files import REDRAW, MetricColumn, Place, Rewind, place_in_words
from .log_survey import LogSurvey

_MAX_SORTED_ROWS = 10_000
_EPOCH_ROUNDING = 0.0101
_MAX_LAUNCHES_BY_STEP = 5
_MAX_OPENING_VALUES = 100
_LATER_S = 60.0
_BEFORE_EPOCHS = (-1.0, -math.inf)
_BEFORE_STEPS = (-math.inf, -math.inf)
_STREAM = re.compile(r"\.(?:log|out|err|txt)$|std(?:out|err)")
_FROM_SCRATCH = "What earlier launches logged is left out."
_RESUMED = "What earlier launches logged beyond that is left out, and the rows before it are theirs."
_JOB_ID = re.compile(r"\d{4,}")


Series = tuple[str, str]  # A split and a metric.


def rewinds(run: str, place: Place, series: Iterable[Series], logged: Collection[Series]) -> list[Rewind]:
    """Voids each series beyond a place. Those that the new launch has `logged` there are void at it too."""
    return [Rewind(run, *each, place, inclusive=each in logged) for each in series]


def is_later_launch(new: LogSurvey | None, old: LogSurvey | None) -> bool:
    """Whether a file is a later launch than another of its run, and not another rank or another copy."""
    if new is None or old is None or new.form is not old.form or new.rank != old.rank:
        return False
    return new.family == old.family or new.continues(old)


def is_resumed(log: LogSurvey, training: list[LogSurvey]) -> bool:
    """Whether another log goes on from this one, or from the other stream of the same launch."""
    streams = [each for each in training if _stem(each) == _stem(log)]
    return any(
        other.form is own.form and other.points.keys() & own.points.keys() and other.continues(own)
        for own in streams
        for other in training
        if other not in streams
    )


def is_named_as_later(other: LogSurvey, log: LogSurvey) -> bool:
    """Whether a log is named as another launch of the same job, and began after this one."""
    if _stem(other) == _stem(log):
        return other.age < log.age
    if other.rank != log.rank or re.sub(r"\d+", "", _stem(other)) != re.sub(r"\d+", "", _stem(log)):
        return False
    if other.started is not None and log.started is not None:
        return other.started > log.started + _LATER_S
    jobs = [list(map(int, _JOB_ID.findall(_stem(each)))) for each in (other, log)]
    return jobs[0] > jobs[1] if any(jobs) else other.modified > log.modified + _LATER_S


def _stem(log: LogSurvey) -> str:
    """Returns its path without what tells a launch's standard output from its standard error."""
    return _STREAM.sub("", re.sub(r"(?:\.\d{1,3})?(?:\.gz)?$", "", log.path))


class _Reaches:
    """How far each series has got.

    A log may have thousands of series and of relaunches, so a relaunch looks only at the series that reach beyond it.
    """

    def __init__(self) -> None:
        self._latest: dict[Series, Place] = {}  # Since the last cut.
        self._earlier: list[tuple[Place, Series]] = []  # A heap, with the furthest first.

    def extend(self, series: Series, place: Place) -> None:
        self._latest[series] = max(place, self._latest.get(series, place))

    def cut(self, place: Place) -> list[Series]:
        """Returns the series that may reach beyond a place. They then end there."""
        for series, furthest in self._latest.items():
            heapq.heappush(self._earlier, (_negated(furthest), series))
        self._latest = {}
        beyond: dict[Series, None] = {}
        while self._earlier and self._earlier[0][0] < _negated(place):
            beyond[heapq.heappop(self._earlier)[1]] = None
        for series in beyond:
            heapq.heappush(self._earlier, (_negated(place), series))
        return list(beyond)


class Relaunches:
    """Watches the lines of one log.

    Only train values show a relaunch, since an old checkpoint may be evaluated at any time.
    """

    def __init__(self) -> None:
        self.series: dict[Series, None] = {}  # All that the log has given.
        self._places: dict[Series, Place] = {}  # The last of each series in this launch.
        self._in_epochs: dict[Series, Place] = {}  # The same, of the values that have an epoch.
        self._starts: dict[Series, Place] = {}  # The first of each, since the last launch from scratch.
        # The evaluations since the last train value. A launch may begin with some.
        self._opening: list[Metric] = []
        self._evaluates_anew = False  # They have gone back to where the first evaluation was.
        self._start_epoch = math.inf  # Of training.
        self._start_step = math.inf  # Of the train values that have no epoch.
        self._by_epoch = _Reaches()
        self._by_step = _Reaches()  # Of the values that have no epoch.
        self.is_finished = False  # The launch has printed its closing summary, and no other has begun.
        self._closing_epoch: float | None = None
        # Of this launch's train values, which shows how often they come.
        self._first_epoch: float | None = None
        self.count = 0
        self._is_in_every_epoch = (
            True  # Each relaunch goes back to the same step as the last, one epoch later.
        )
        self._last: Metric | None = None
        self._is_resumed = False  # The last relaunch has kept what came before its place.
        self._has_steps_alone = False  # A train loss has had a step and no epoch.
        self._is_only_by_epoch = True  # Each relaunch has been, which voids none of those.
        self._lowest_rank = math.inf
        self._rows: set[Place] | None = set()  # Of a table, until it is clear that nobody has sorted it.

    def see(
        self, metrics: Sequence[Metric], rank: int = 0, may_be_sorted: bool = False, starts_over: bool = False
    ) -> list[Event]:
        """Takes the metrics of one line, and gives what must be done before they are stored.

        `starts_over` says that the line is known to begin a launch from scratch.
        """
        if not metrics:
            return []
        first = metrics[0]
        place = first.place
        keys = [(metric.split, metric.metric) for metric in metrics]
        trains = any(split == "train" for split, _ in keys)
        if trains:
            self._lowest_rank = min(self._lowest_rank, rank)
        if rank > self._lowest_rank:  # Ranks that share a file lag behind one another.
            self._reach(keys, place)
            return []
        repeated = not may_be_sorted or self._rows is None or place in self._rows
        if may_be_sorted and self._rows is not None:
            self._rows.add(place)
            self._rows = self._rows if len(self._rows) < _MAX_SORTED_ROWS else None
        back = next((metric for metric in metrics if repeated and self._goes_back(metric, place)), None)
        before: list[Event] = []
        if not trains and place < self._places.get(keys[0], place) and self._is_at_its_start(first):
            self._opening = []
            self._evaluates_anew = True
        starts_over |= self._evaluates_anew and back is not None
        if starts_over or (back is not None and self._is_at_trainings_start(back)):
            before = self._start_over(first, voids_both_kinds=starts_over)
        elif back is not None:
            before = [*self._resume(first, keys)]
        if not trains:
            self._opening += metrics if len(self._opening) < _MAX_OPENING_VALUES else ()
        elif self._opening and any(names.is_objective(name) for _, name in keys):
            self.forget_opening()
        self._reach(keys, place)
        self._arrive(keys, place)
        return before

    def see_summary(self, summary: Metric, epoch: float | None) -> list[Event]:
        """Takes a Trainer's closing summary, which may be all that a launch from scratch has logged of its training.

        Another rank's summary has no evaluation before it, and a resumed launch's is of a later epoch.
        """
        if not (self.is_finished and self._opening) or (epoch or 0) > (self._closing_epoch or 0):
            return []
        self._opening = self._opening if self._evaluates_anew else []
        return self._start_over(summary, voids_both_kinds=True)

    def forget_opening(self) -> None:
        """Notes that the evaluations so far cannot be those with which the next launch begins."""
        self._opening = []
        self._evaluates_anew = False

    def _is_at_trainings_start(self, metric: Metric) -> bool:
        """A series may have begun late, as a loss after a warm-up does, and then a resumption may reach its start."""
        if metric.epoch is not None:
            return self._is_at_its_start(metric) and metric.epoch <= self._start_epoch
        return self._is_at_its_start(metric) and metric.place[1] <= self._start_step

    def _is_at_its_start(self, metric: Metric) -> bool:
        start = self._starts.get((metric.split, metric.metric), _BEFORE_STEPS)
        return metric.place <= start and (metric.epoch is None) == (start[0] == -math.inf)

    def _arrive(self, keys: Iterable[Series], place: Place) -> None:
        for key in keys:
            self._places[key] = place
            if key not in self._starts:
                self._see_start(key, place)
            if place[0] != -math.inf:
                self._in_epochs[key] = place

    def _see_start(self, series: Series, place: Place) -> None:
        self._starts[series] = place
        if not names.is_objective(series[1]):
            return
        trains = series[0] == "train"
        if place[0] != -math.inf:  # An evaluation may be a baseline, one epoch before training's first.
            self._start_epoch = min(self._start_epoch, place[0] if trains else place[0] + 1)
        elif trains:
            self._start_step = min(self._start_step, place[1])

    def finish(self, epoch: float | None) -> None:
        """Notes that the launch has finished, so that a later evaluation does not replace that of its last epoch."""
        self.is_finished = True
        self._closing_epoch = epoch
        self.forget_opening()

    def is_from_scratch(self, epoch: float | None, step: int | None) -> bool:
        """Takes a train line's place, and says whether it follows a finished launch without going on from its end."""
        starts_over = (
            self.is_finished and epoch is None and step is not None and step <= self._start_step < math.inf
        )
        if self.is_finished and epoch is not None and self._closing_epoch is not None:
            longest_gap = 2 * (self._first_epoch or 0.0) + _EPOCH_ROUNDING
            is_early = epoch <= 1 or self._evaluates_anew
            starts_over = is_early and not 0 < epoch - self._closing_epoch <= longest_gap
        if starts_over or self._first_epoch is None:
            self._first_epoch = epoch
        return starts_over

    def _start_over(self, first: Metric, voids_both_kinds: bool) -> list[Event]:
        """Voids what has been logged, but for the evaluations that open the launch whose first train value this is.

        Losses with an epoch and those with a step alone each show a relaunch in their own turn. Steps that go back
        may also count within epochs, so one kind voids the other only if `voids_both_kinds` says so.
        """
        voided = []
        if voids_both_kinds or first.epoch is None or not self._has_steps_alone:
            voided += rewinds(first.run, _BEFORE_STEPS, self._by_step.cut(_BEFORE_STEPS), ())
        if voids_both_kinds or first.epoch is not None:
            voided += rewinds(first.run, _BEFORE_EPOCHS, self._by_epoch.cut(_BEFORE_EPOCHS), ())
        self._count_relaunch(first, is_by_epoch=first.epoch is not None and not voids_both_kinds)
        opening = [metric for metric in self._opening if metric.place <= first.place]
        self._starts = {}
        self._start_epoch = math.inf
        self._start_step = math.inf
        self._is_resumed = False
        for metric in opening:
            self._reach([(metric.split, metric.metric)], metric.place)
        return [*voided, *opening]

    def _reach(self, keys: Iterable[Series], place: Place) -> None:
        for key in keys:
            self.series[key] = None
            self._has_steps_alone |= place[0] == -math.inf and key == ("train", "loss")
            self._reaches(place).extend(key, place)

    def _reaches(self, place: Place) -> _Reaches:
        return self._by_step if place[0] == -math.inf else self._by_epoch

    def _resume(self, first: Metric, logged: Collection[Series]) -> list[Rewind]:
        """Voids what lies beyond a launch's first value, and keeps what lies before it."""
        place = first.place
        self._is_resumed = True
        beyond = self._reaches(place).cut(place)
        if place[1] == math.inf:
            # The whole epoch is trained again, so its validation is void too, unless this launch has just given it.
            logged = [*logged, *(key for key in beyond if self._places.get(key) != place)]
        self._count_relaunch(first, is_by_epoch=first.epoch is not None)
        return rewinds(first.run, place, dict.fromkeys([*beyond, *logged]), set(logged))

    def _count_relaunch(self, first: Metric, is_by_epoch: bool) -> None:
        self._places = {}
        self._in_epochs = {}
        if self._last is not None and first.epoch is not None and first.step is not None:
            self._is_in_every_epoch &= (self._last.epoch, self._last.step) == (first.epoch - 1, first.step)
        elif self._last is not None:
            self._is_in_every_epoch = False
        self._is_only_by_epoch &= is_by_epoch
        self.count += 1
        self._last = first

    def see_column(self, column: MetricColumn, rank: int) -> None:
        self._rows = None
        self._reach([(column.split, column.metric)], column.place(-1))
        if rank <= self._lowest_rank:
            self._arrive([(column.split, column.metric)], column.place(-1))

    @property
    def note(self) -> str:
        if self._last is None:
            return ""
        if self.count > 1 and self._is_in_every_epoch:
            return (
                f"The steps start over within {self.count:,} epochs in a row, last at {self._last.source}. "
                "The later pass is shown as train, but may be validation. The earlier one is left out."
            )
        if self.count > _MAX_LAUNCHES_BY_STEP and self._last.epoch is None:
            return (
                f"The steps start over {self.count:,} times, last at {self._last.source}. These may be "
                "separate fits, or count within epochs that tmon does not recognise. What earlier passes logged "
                "beyond that point is left out."
            )
        kept = ""
        if self._has_steps_alone and self._is_only_by_epoch:
            kept = " Losses that have only a step are kept, and may be an earlier launch's."
        times = "" if self.count == 1 else f" {self.count:,} times, last"
        return (
            f"Training starts over{times} from {place_in_words(self._last)}, at {self._last.source}. "
            f"{_RESUMED if self._is_resumed else _FROM_SCRATCH}{kept}"
        )

    def _goes_back(self, metric: Metric, place: Place) -> bool:
        places = self._places if place[0] == -math.inf else self._in_epochs
        last = places.get((metric.split, metric.metric))
        if last is None or place >= last or metric.split != "train" or not names.is_averaged(metric.metric):
            return False
        # Beside a loss, a score may be printed late or be that of an old checkpoint, unless its epochs start anew.
        is_score = not names.is_loss(metric.metric) and ("train", "loss") in self._places
        if is_score and not (
            metric.epoch is not None and names.is_objective(metric.metric) and self._is_at_its_start(metric)
        ):
            return False
        if metric.fraction is not None and sum(last) - sum(place) < _EPOCH_ROUNDING / 2:
            return False  # One logger rounds the epoch, and another does not.
        if place[0] != last[0]:
            return place[0] != -math.inf
        # A bar that counts from 0 again may be the validation's.
        return last[1] != math.inf and metric.covers != REDRAW


def _negated(place: Place) -> Place:
    return -place[0], -place[1]


class TagRelaunches:
    """Watches the tags of one event file.

    As in TensorBoard, a point voids the points of its own tag at the same and later steps, and no others.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._last: dict[str, tuple[int, Place]] = {}  # By tag.
        self._restart_step: int | None = None

    @property
    def note(self) -> str:
        if self._restart_step is None:
            return ""
        return (
            f"{self._path} goes back to step {self._restart_step}. "
            "As in TensorBoard, what it had logged beyond is left out."
        )

    def last_step(self, tag: str) -> int | None:
        return self._last[tag][0] if tag in self._last else None

    def surviving(self, steps: Sequence[int]) -> list[int]:
        """Returns the indices of the points that no later one of these voids."""
        kept: list[int] = []
        for i, step in enumerate(steps):
            while kept and self._voids(step, steps[kept[-1]]):
                kept.pop()
            kept.append(i)
        return kept

    def see(self, tag: str, column: MetricColumn, steps: Sequence[int]) -> list[Rewind]:
        """Takes a tag's next points, and returns what must be voided before they are stored."""
        last = self._last.get(tag)
        self._last[tag] = steps[-1], column.place(-1)
        if last is None or not self._voids(steps[0], last[0]):
            return []
        own = [(column.split, column.metric)]
        return rewinds(column.run, min(column.place(0), last[1]), own, own)

    def _voids(self, step: int, earlier_step: int) -> bool:
        if step < earlier_step:
            self._restart_step = step
        return step <= earlier_step
