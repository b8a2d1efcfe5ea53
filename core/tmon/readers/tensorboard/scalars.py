"""Turns TensorBoard's scalars into metrics, each with its split, epoch and step."""

from __future__ import annotations

import math
import operator
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...common import metric_names as names
from ...common.epochs import epoch_of_last_step
from ...events import Event
from ...events.files import BATCH, SO_FAR, MetricColumn
from ..base.relaunches import TagRelaunches
from ..logs.records import is_position
from ..logs.trainers import Trainer
from .records import folder_series, folder_split

# Hugging Face closes with these. `train/train_loss` is the mean of the whole run, and no epoch's value.
_WHOLE_RUN = ("train/train_", "train/total_flos")


@dataclass
class TagPoints:
    """The scalars of one tag that have been read and not yet turned into metrics."""

    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    # Scalars that are written one after another with the same step are a group, and share their epoch.
    groups: list[int] = field(default_factory=list)


class TagMetricBuilder:
    """One for each event file. A point drops its tag's points at the same and later steps, as in TensorBoard."""

    def __init__(self, run: str, path: str, folder: str) -> None:
        self.trainer = Trainer()
        self.waiting: dict[str, TagPoints] = {}
        self.relaunches = TagRelaunches(path)
        self._run = run
        self._path = path
        self._folder = folder
        self._folder_split = folder_split(folder)
        self._series: dict[str, tuple[str, str] | None] = {}  # By tag: its split and metric, unless left out.
        self._taken: set[tuple[str, str]] = set()  # The values of `_series`.
        self._epoch: int | None = None
        self._train_step = 0
        self._unmarked: dict[str, None] = {}

    @property
    def unmarked(self) -> list[str]:
        """The metrics that are usually validation's, and whose tags name no split."""
        held_out = {series[1] for series in self._series.values() if series and series[0] != "train"}
        return [name for name in self._unmarked if name not in held_out]

    def awaits_epoch(self, group: int) -> bool:
        """Whether the last group's epoch may be still to come. Trainers write it after the other scalars."""
        tag = self._epoch_tag
        return group == 1 if tag is None else self.waiting[tag].groups[-1:] != [group]

    @property
    def _epoch_tag(self) -> str | None:
        return next((tag for tag in self.waiting if names.is_epoch(names.without_split(tag)[1])), None)

    def flush(self, before_group: float = math.inf) -> Iterator[Event]:
        """Converts the waiting points before a group. The epoch of later ones may be still to come."""
        for tag in self.waiting.keys() - self._series.keys():
            self.trainer.recognise(tag)
        ready = {tag: _take(points, before_group) for tag, points in self.waiting.items()}
        ready = {tag: points for tag, points in ready.items() if points.steps}
        for tag in ready:
            if tag not in self._series:
                self._series[tag] = self._name(tag)
        epochs = self._epochs(ready)
        if self.trainer.profile.closes_with_best:
            self._drop_closing_validation(ready)
        if self.trainer.profile.validation_follows:
            self._move_validations(ready)
        for tag, points in ready.items():
            if series := self._series[tag]:
                yield from self._metrics_of_tag(tag, series, points, epochs)
        yield from self.trainer.new_judge(self._run, filter(None, self._series.values()))

    def _name(self, tag: str) -> tuple[str, str] | None:
        """Returns the split and the metric of a tag, or None if it is left out."""
        key = self.trainer.name(tag)
        if not key or self._is_of_the_whole_run(tag):
            return None
        if series := folder_series(self._folder, tag):
            key = f"{key}/{series}"
        split, name = names.without_split(key)
        name = name.removeprefix("epoch_") if self._folder_split else name  # Keras
        if not names.is_worth_listing(name):
            return None
        if split is None and self._folder_split is None and names.is_evaluative(name):
            self._unmarked[name] = None
        found = "train" if names.is_learning_rate(name) else split or self._folder_split or "train", name
        if found in self._taken:
            found = found[0], tag.lower()
        self._taken.add(found)
        return found

    def _is_of_the_whole_run(self, tag: str) -> bool:
        return tag.startswith(_WHOLE_RUN) and any(
            each.startswith("train/train_runtime") for each in self.waiting
        )

    def _epochs(self, ready: dict[str, TagPoints]) -> dict[int, int] | None:
        """Returns the epoch of each group, in a file that has a tag for it."""
        tag = self._epoch_tag
        named = ready.get(tag or "", TagPoints())
        is_trainer = tag == "train/epoch" and "train/learning_rate" in self.waiting
        told: dict[int, int] = {}
        for group, value in zip(named.groups, named.values):
            # Of two at one step the first counts. After a fit, Lightning writes one that never ran.
            if is_position(value) and group not in told:
                told[group] = epoch_of_last_step(value, first=1 if is_trainer else 0)
        epoch = next(iter(told.values()), None) if self._epoch is None else self._epoch
        if epoch is None:
            return None
        epochs = {}
        for group in sorted(set().union(*(points.groups for points in ready.values()))):
            epoch = told.get(group, epoch)
            epochs[group] = epoch
        self._epoch = epoch
        return epochs

    def _drop_closing_validation(self, ready: dict[str, TagPoints]) -> None:
        """Drops a validation that is logged after training has ended.

        It repeats the last epoch's step, or has one that was never trained.
        """
        splits = {tag: series[0] for tag in ready if (series := self._series[tag])}
        trained = [ready[tag].steps[-1] for tag in splits if splits[tag] == "train"]
        self._train_step = max(trained, default=self._train_step)
        for tag in (tag for tag in splits if splits[tag] != "train"):
            points = ready[tag]
            before = points.steps[-2] if len(points.steps) > 1 else self.relaunches.last_step(tag)
            if before is not None and (points.steps[-1] == before or points.steps[-1] > self._train_step > 0):
                del points.steps[-1], points.values[-1], points.groups[-1]
            if not points.steps:
                del ready[tag]

    def _move_validations(self, ready: dict[str, TagPoints]) -> None:
        """Gives each validation the step of the training before it."""
        splits = {tag: series[0] for tag in ready if (series := self._series[tag])}
        trained: dict[int, int] = {}  # The step of each group that has a training value.
        for tag, split in splits.items():
            if split == "train":
                trained.update(zip(ready[tag].groups, ready[tag].steps))
        validated = {group for tag in splits if splits[tag] != "train" for group in ready[tag].groups}
        steps = {}
        for group in sorted(trained.keys() | validated):
            if group not in validated or trained.get(group, 0) > self._train_step:
                self._train_step = trained[group]
            steps[group] = self._train_step
        for tag in splits:
            ready[tag].steps = [steps[group] for group in ready[tag].groups]

    def _metrics_of_tag(
        self, tag: str, series: tuple[str, str], points: TagPoints, epochs: dict[int, int] | None
    ) -> Iterator[Event]:
        if not all(map(operator.lt, points.steps, points.steps[1:])):
            points = _picked(points, self.relaunches.surviving(points.steps))
        count = len(points.steps)
        own_epochs: list[int | None] = (
            [None] * count if epochs is None else [epochs[g] for g in points.groups]
        )
        steps: list[int | None] = [*points.steps]
        if self.trainer.profile.tensorboard_counts_epochs:
            own_epochs = steps
            steps = [None] * count
        split, name = series
        averaged = split == "train" and names.is_averaged(name) and not names.is_running_average(name)
        covers = BATCH if averaged and steps[0] is not None else SO_FAR
        origin = [self._path] * count, [f"The tag is {tag}."] * count
        column = MetricColumn(self._run, split, name, covers, own_epochs, steps, None, points.values, *origin)
        yield from self.relaunches.see(tag, column, points.steps)
        if epochs is None or all(map(operator.le, own_epochs, own_epochs[1:])):  # type: ignore[arg-type]
            yield column
        else:
            yield from map(column.at, range(count))


def _picked(points: TagPoints, indices: list[int]) -> TagPoints:
    return TagPoints(
        [points.steps[i] for i in indices],
        [points.values[i] for i in indices],
        [points.groups[i] for i in indices],
    )


def _take(points: TagPoints, before_group: float) -> TagPoints:
    count = bisect_left(points.groups, before_group)
    taken = TagPoints(points.steps[:count], points.values[:count], points.groups[:count])
    del points.steps[:count], points.values[:count], points.groups[:count]
    return taken
