"""Gives the values of a printed log the epoch and the step that their own lines leave unsaid.

Most logs name an epoch before its values, and some after them. The start of a log shows which: if training values
come before any epoch is named, then the line that names one closes it. When that kind of train line comes again,
the next epoch has begun, and its values wait for its name.
"""

from __future__ import annotations

from ...common import metric_names as names
from .records import LogRecord


class Places:
    """Remembers the epoch and the step that one log named last."""

    def __init__(self) -> None:
        self.epoch: float | None = None
        self.step: int | None = None
        self.stepped_epoch: float | None = None  # The last in which training has passed step 0.
        self.has_trained = False  # A line other than a progress bar has given a train value.
        self.awaits_epoch = False  # Training is in an epoch that a later line may name.
        self._is_open = False  # More of the epoch's batches may follow.
        self._is_old = False  # The place was named in an earlier cell of a notebook.
        self._counted = 0
        self._trained_step: int | None = None  # The last that a train line has named itself.
        self._counts_aside = (
            False  # Headings have gone behind it, so they count something else until training goes on.
        )
        self._only_trained_epoch: float | None = (
            None  # It follows several with no values, and its own name no split.
        )
        self._epochs_have_steps = False  # A step has come before or with the name of an epoch.
        self._ends_in_steps = False  # None has, and train values with a step alone follow the last epoch.
        self._heading: object = None  # The epoch and the words of the last heading that may begin one.
        self._has_unstepped_values = False  # Train values with no step have come since that heading.
        self._mixed_epoch: float | None = None  # The first to begin again after such values.
        self._heads_batches = False  # Another has too, so a heading may stand above each batch.
        self._untrained_epochs: set[float] = set()  # Those that have been named since the last train value.
        self._step_is_over = False  # The last heading says so.
        self._trains_after_its_step = False  # A train value has taken the step of such a heading.
        self._steps_as_epochs = 0  # How many headings in a row have named the last train step as their epoch.
        self._starts_over = False  # After several of those, the log has gone back to the first epoch.
        self._gives_training = False  # Any line has given a train value.
        self._is_baseline = False  # The epoch is 0, and was named by an evaluation before any training.
        # The kinds of train line that came before any epoch was named.
        self._early_kinds: set[object] = set()
        self._last_early_step: int | None = None
        self._steps_restart: bool | None = None  # Whether steps count from the start again in each epoch.
        self._follows_heading = False  # No value has come since a line that only names an epoch.
        self._heading_may_close = False  # Batches came before the heading of the first epoch.
        # The evaluations that came before any epoch was named, and that no epoch's line gives.
        self._early_evaluations: set[object] = set()
        self._is_only_summed_up = True  # Each line that has named an epoch has closed it.
        self._evaluated_epochs: set[float] = set()  # Those that such evaluations were filed under.

    @property
    def closed_epoch(self) -> float | None:
        """The epoch that has just been named after its values, if any."""
        is_closed = self._early_kinds and not (self._is_open or self.awaits_epoch)
        return self.epoch if is_closed else None

    @property
    def note(self) -> str:
        """Says when the order of the lines leaves it open which epoch or launch a value is of."""
        if self._heading_may_close:
            return (
                "Batches come before the first epoch's heading, so each heading may end its epoch. tmon takes it to "
                "begin one, and values may be shown an epoch early."
            )
        if self._is_only_summed_up and self._evaluated_epochs and self.epoch not in self._evaluated_epochs:
            return (
                "An evaluation comes before the first epoch's line, and none after the last. Each is shown under the "
                "epoch above it, but may be of the epoch below it."
            )
        if self._trains_after_its_step:
            return (
                "Values follow a line that ends a step. They are shown at that step, but may be of the next."
            )
        if self._steps_as_epochs > 1:
            return (
                "Each epoch that is named equals the step just before it, so the steps seem to count epochs. "
                "STEP is then the true epoch, and EPOCH is the one that was named before."
            )
        if self._starts_over:
            return "The epochs start over. With no train values to show where, some rows may be an earlier launch's."
        if self._only_trained_epoch is not None:
            return (
                f"Values with no split first come after epoch {self._only_trained_epoch:g}, and no other epoch has "
                "any. They are shown as train, but may be those of a closing evaluation."
            )
        if self._ends_in_steps:
            return (
                f"Train values with only a step follow epoch {self.epoch:g}, which had no steps. They may be another "
                "fit's, and only --by-step shows them."
            )
        if self._mixed_epoch is not None and not self._heads_batches:
            return (
                f"Epoch {self._mixed_epoch:g} begins again, as after a relaunch or in another fit. "
                "Its values may be mixed."
            )
        return ""

    def follow(self, record: LogRecord) -> None:
        """Takes the place of a record that was read in some other way."""
        self._name(record.epoch, record.step, is_open=record.step is not None)
        self.has_trained = True
        self._see_train_value()

    def _see_lateness(self, record: LogRecord) -> None:
        is_bare = not record.placed and all(split is None for split, _, _ in record.values)
        if is_bare and not self._gives_training and len(self._untrained_epochs) > 1:
            self._only_trained_epoch = self.epoch
        elif not is_bare or self.epoch != self._only_trained_epoch:
            self._only_trained_epoch = None

    def _see_train_value(self) -> None:
        self._gives_training = True
        self._untrained_epochs.clear()
        self._starts_over = False

    def end_cell(self) -> None:
        """Notes the end of a notebook's cell. Only values that name their split may still take the last place."""
        self._is_old = True
        self._trained_step = None
        self._counts_aside = False
        self.awaits_epoch = False
        if self.epoch is None:
            self._early_kinds.clear()
            self._early_evaluations.clear()
            self._last_early_step = None

    def see_heading(self, record: LogRecord, words: list[str], closes: bool, begins: bool) -> None:
        """Takes a line that names a place and gives no objective. It may say that the place `closes` or `begins`."""
        if record.epoch is None:
            self._step_is_over = closes or "logged" in words
            self._counts_aside |= (record.step or 0) < (self._trained_step or 0)
            self.step = self._trained_step if self._counts_aside else record.step
            self._is_old = False
            return
        # Hugging Face lists `epoch = 3.0` with each of its closing results.
        is_whole = isinstance(record.epoch, int)
        if is_whole and record.step is None and not (record.bar or closes) and (begins or not words):
            if (
                self._heading == (record.epoch, words)
                and record.epoch == self.epoch
                and self._has_unstepped_values
            ):
                self._heads_batches = not begins and self._mixed_epoch not in (None, record.epoch)
                self._mixed_epoch = record.epoch if self._mixed_epoch is None else self._mixed_epoch
            self._heading = record.epoch, words
            self._has_unstepped_values = False
        is_next = record.step is None and record.epoch != self.epoch
        if is_next and record.epoch > 1 and not self.has_trained:  # Only a bar has trained.
            self._steps_as_epochs = self._steps_as_epochs + 1 if record.epoch == self._trained_step else 0
        is_first = self.epoch is None and record.epoch <= 1
        self._name(record.epoch, record.step, is_open=not closes)
        self._follows_heading = record.step is None and not record.bar
        if is_first and self._follows_heading and not closes:
            self._heading_may_close = (self._last_early_step or 0) > 1

    @property
    def open_epoch(self) -> float | None:
        return self.epoch if self._is_open else None

    def place(self, record: LogRecord, trains: bool = True) -> bool:
        """Gives a record the epoch and step that it leaves unsaid. Returns False if nothing has said them."""
        if trains:
            self._see_lateness(record)
            self._see_train_value()
            self._trained_step = self._trained_step if record.step is None else record.step
            self._counts_aside = False
            if record.step:
                self.stepped_epoch = self.epoch if record.epoch is None else record.epoch
        self._has_unstepped_values |= trains and record.step is None
        if record.placed:
            self._is_old = False
            self._step_is_over = False
        elif self._is_old and trains and (self.epoch, self.step) != (None, None):
            return False
        if not trains and record.epoch in (None, self.epoch) and self._is_behind(record.step):
            self._take_epoch(record)
            return True
        if record.epoch is not None:
            closes = trains or (bool(self._early_kinds) and record.has_objective)
            is_first = (self.epoch is None or self._is_baseline) and not self._gives_training
            self._name(record.epoch, record.step, is_open=record.step is not None or not closes)
            self._is_baseline = (
                is_first and record.epoch == 0 and record.step is None and record.has_objective
            )
            self._early_evaluations.difference_update(_series(record))
            if not self._early_evaluations:
                self._evaluated_epochs.clear()
            return True
        if trains:
            self.see_training(record)
        if record.step is not None:
            return self._place_step(record, trains)
        if self.epoch is None and self.step is None:
            if not trains and record.has_objective:
                self._early_evaluations.update(_series(record))
            return self._count(record)
        comes_before_its_step = self.epoch is None and _kind(record) in self._early_kinds
        if comes_before_its_step or (self.awaits_epoch and self.step is None) or self._is_a_setting(record):
            return False
        if self.epoch is not None and not self.awaits_epoch and self._early_evaluations & _series(record):
            self._evaluated_epochs.add(self.epoch)
        self._trains_after_its_step |= trains and self._step_is_over and not record.bar
        record.place_at(None if self.awaits_epoch else self.epoch, self.step)
        return True

    def _name(self, epoch: float | None, step: int | None, is_open: bool) -> None:
        if epoch is not None and self.epoch is not None:
            self._starts_over |= epoch <= 1 and epoch < self.epoch and len(self._untrained_epochs) > 1
        if epoch is not None:
            self._untrained_epochs.add(epoch)
        self._epochs_have_steps |= self.step is not None or step is not None
        self._ends_in_steps = False
        if step is None:
            self._trained_step = None
            self._counts_aside = False
        self._step_is_over = False
        self.epoch = epoch
        self.step = step
        self.awaits_epoch = False
        self._is_open = is_open
        self._is_only_summed_up &= not is_open
        self._is_old = False
        self._follows_heading = False
        self._is_baseline = False

    def see_training(self, record: LogRecord) -> None:
        """Learns from a train line without an epoch whether it is of the epoch that was named last."""
        kind = _kind(record)
        follows_heading = self._follows_heading
        self._follows_heading = False
        if self._is_baseline and record.step is not None:
            self.epoch = None  # The batches are of the epoch that the next evaluation names.
        self._is_baseline = False
        if self.epoch is None:
            if record.step is not None or self.step is None:
                self._early_kinds.add(kind)
            if record.step is not None:
                self._last_early_step = record.step
                self.awaits_epoch = record.step > 0
        elif kind not in self._early_kinds:
            # After a whole epoch's batches, a heading with a summary right under it is a part of that summary.
            if follows_heading and record.step is None and self._last_early_step:
                self._is_open = False
                self._heading_may_close = False
        elif self._is_open:
            return
        elif not record.bar and self._restarts(record.step):
            self._name(self.epoch + 1, record.step, is_open=True)
        else:
            self.awaits_epoch = True

    def _restarts(self, step: int | None) -> bool:
        """Takes an epoch's first step, and says whether this log's steps count within the epoch."""
        if step is None or self._last_early_step is None:
            return False
        if self._steps_restart is None:
            self._steps_restart = step <= self._last_early_step
        return self._steps_restart

    def _place_step(self, record: LogRecord, trains: bool) -> bool:
        self.step = record.step
        if self.epoch is not None and (self._is_open or not (trains or self.awaits_epoch)):
            self._take_epoch(record)
        if record.epoch is not None or self.epoch is None:
            return True
        self._ends_in_steps |= trains and not (record.bar or self._epochs_have_steps)
        return not record.bar

    def _is_behind(self, step: int | None) -> bool:
        """Whether a step lies before the one that the open epoch has reached, as an evaluation's own count does."""
        return self._is_open and step is not None and self.step is not None and step < self.step

    def _take_epoch(self, record: LogRecord) -> None:
        if record.epoch is None and self.epoch is not None:
            record.epoch = self.epoch
            record.placed_by_context = True
            record.remark = f"{record.remark} The epoch is that of an earlier line.".strip()

    def _count(self, record: LogRecord) -> bool:
        """Numbers the lines that give both training's and validation's values, in a log that names no place."""
        splits = {split for split, metric, _ in record.values if names.is_objective(metric)}
        if not {"train", "valid"} <= splits:
            return False
        self._counted += 1
        record.count_as(self._counted, "The lines have no epoch or step, so they are counted.")
        return True

    def _is_a_setting(self, record: LogRecord) -> bool:
        """Whether a lone value is like `HYDRA_FULL_ERROR=1`, or like `aux_loss: 0.4` before training has begun."""
        (split, metric, value), *others = record.values
        if others or names.is_main_objective(metric) or metric in ("acc", "accuracy"):
            return False
        is_score = bool(split) and metric.isalnum()  # It may be exactly 0 or 1.
        return (value.is_integer() and not is_score) or not (split or self.has_trained)


def _series(record: LogRecord) -> frozenset[object]:
    return frozenset((split or "train", name) for split, name, _ in record.values)


def _kind(record: LogRecord) -> object:
    return record.step is None, record.bar, _series(record)
