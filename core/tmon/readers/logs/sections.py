"""Gives the values of a printed log the split that an earlier line has named, and finds evaluations' batch lines."""

from __future__ import annotations

from ...common import metric_names as names
from .line_forms import form_key
from .pairs import Line
from .records import LogRecord

_EVALUATIONS = ("valid", "test")
_MAX_FORMS = 100
_REACH_LINES = 8  # Of the split that a line of values names. A heading's has no limit.


class Sections:
    """Assigns bare names after "Validating..." or `val loss` to validation, until training's names come again."""

    def __init__(self) -> None:
        self._split: str | None = None
        self._given: set[str] = set()  # The objectives that the section has given.
        self._heading_has_figures = False
        self._lapses_after: int | None = None  # The number of the last line that the split may reach.
        self._number = 0
        # The names with no place or split, since the last line that had a place.
        self._bare_names: set[str] = set()
        self._batch_names: set[str] = set()  # Those among them that came again.
        # The objectives that were marked as train, since the last batch line.
        self._summed_up: set[str] = set()
        self._counted_names: set[str] = set()  # The objectives of that batch line.
        self._train_names: set[str] = set()
        self._train_step: int | None = None
        self._train_total: int | None = None  # The 300 of training's "12/300".
        # The form, the step and the record of the last line with values, if that was an evaluation's.
        self._evaluation: tuple[bytes, int, LogRecord] | None = None
        self._batch_forms: set[bytes] = set()  # Of the lines that count an evaluation's batches as steps.

    def begin(self, split: str | None, has_figures: bool = False) -> None:
        """Takes a heading."""
        self._split = split
        self._given = set()
        self._heading_has_figures = has_figures
        self._lapses_after = None

    def move_to(self, number: int) -> None:
        """Takes the number of the line that is being read."""
        self._number = number
        if self._lapses_after is not None and number > self._lapses_after:
            self.begin(None)

    def see_bar(self, line: Line) -> None:
        """Takes a progress bar that names no place. An evaluation's is a heading too, until it has given a result."""
        is_running = line.progress != line.total
        if line.split in _EVALUATIONS and (is_running or line.split != self._split):
            self.begin(line.split)

    def see_place(self) -> None:
        """Notes that a line has named an epoch or a step."""
        self._bare_names = set()

    def apply(self, line: Line, text: str, epoch: float | None) -> None:
        """Marks a line's values with their split, or with a doubt about it. `epoch` is the one named last."""
        record = line.record
        bare = {metric for own, metric, _ in record.values if own is None and names.is_objective(metric)}
        is_evaluating = self._split in _EVALUATIONS and not self._given and record.epoch in (None, epoch)
        is_all_bare = all(own is None for own, _, _ in record.values)
        if is_evaluating and is_all_bare and self._counts_other_batches(line):
            self._mark(line)
            self._take_as_batch(line)
            record.epoch = None  # It is the one that was named last.
        elif is_evaluating and is_all_bare and record.epoch is not None and not _has_counter(line):
            self._see_summary(line, bare)
        elif not record.bar:
            self._see_line(line, bare, text)
        if any(own in (None, "train") and names.is_objective(metric) for own, metric, _ in record.values):
            self._see_training(line)
        if self._lapses_after is not None:
            self._lapses_after = self._number + _REACH_LINES

    def _see_summary(self, line: Line, bare: set[str]) -> None:
        """Takes a line such as `epoch 3 loss 0.5` that follows an evaluation's heading, and may be of either."""
        if bare & self._summed_up:
            self._mark(line)
            self._given |= bare
        else:
            line.record.is_under_evaluation = True
            self._split = None

    def _see_line(self, line: Line, bare: set[str], text: str) -> None:
        record = line.record
        if record.placed:
            self.see_place()
        elif self._split is None and line.progress is None:
            self._batch_names |= bare & self._bare_names
            self._bare_names |= bare
        # A line that only shows a sample of evaluation may pass for a heading, and the batches go on under it.
        batches_go_on = self._heading_has_figures and bare <= self._batch_names
        # An evaluation may repeat a name for each class. Only one of training's names shows that training goes on.
        trains_again = bare & self._given and (bare & self._train_names or not self._train_names)
        marks_its_own = any(own in _EVALUATIONS for own, _, _ in record.values)
        if not bare:
            self._see_marked(line, text)
        elif record.placed or line.progress is not None or trains_again or batches_go_on or marks_its_own:
            self._split = None
        elif self._split:
            self._given |= bare
            self._mark(line)

    def _see_marked(self, line: Line, text: str) -> None:
        named = [(own, metric) for own, metric, _ in line.record.values if names.is_objective(metric)]
        if all(own in _EVALUATIONS for own, _ in named) and self._has_own_counter(line, text):
            self._take_as_batch(line)
        # A bare score under a train loss is as likely validation's, so only a heading opens a section of training.
        split = named[-1][0] if named[-1][0] in _EVALUATIONS else None
        if split != self._split and line.progress is None:
            self._lapses_after = self._number
        self._split = split
        # An evaluation's own batches, such as "Test: [5/48]", may be followed by a closing line.
        self._given = {metric for own, metric in named if own == self._split and line.progress is None}

    def _see_training(self, line: Line) -> None:
        record = line.record
        self._evaluation = None
        self._train_names.update(metric for own, metric, _ in record.values if own in (None, "train"))
        if _has_counter(line):
            self._train_step = line.progress if record.step is None else record.step
            self._train_total = line.total
            self._summed_up = set()
            self._counted_names = {metric for _, metric, _ in record.values if names.is_objective(metric)}
        else:
            marked = {metric for own, metric, _ in record.values if own == "train"}
            record.follows_batches = record.epoch is None and not marked.isdisjoint(self._counted_names)
            self._summed_up |= marked

    def _counts_other_batches(self, line: Line) -> bool:
        return None not in (line.total, self._train_total) and line.total != self._train_total

    def _has_own_counter(self, line: Line, text: str) -> bool:
        """Whether an evaluation's step counts its own batches. It does if it rises while it lies behind training's."""
        step = line.record.step
        if step is None:
            return False
        form = form_key(text)
        last = self._evaluation
        self._evaluation = form, step, line.record
        if last is not None and last[0] == form and last[1] < step and len(self._batch_forms) < _MAX_FORMS:
            is_behind = "batch" in text.lower() if self._train_step is None else step < self._train_step
            if is_behind:
                self._batch_forms.add(form)
                last[2].partial = True
        return form in self._batch_forms

    def _mark(self, line: Line) -> None:
        line.record.split_is_inferred = self._lapses_after is not None or self._heading_has_figures
        line.record.values = [
            (own or self._split, metric, value) for own, metric, value in line.record.values
        ]

    @staticmethod
    def _take_as_batch(line: Line) -> None:
        if line.record.step is not None:
            line.progress = line.record.step
            line.record.step = None


def _has_counter(line: Line) -> bool:
    return line.record.step is not None or line.progress is not None
