"""A script's printed lines, where the epoch or the split of a number may stand on an earlier line."""

from __future__ import annotations

import re

from ...common import metric_names as names
from .own_counters import OwnCounters
from .pairs import Line, parse_line
from .places import Places
from .records import LogRecord, UnreadableLineError, Value
from .sections import Sections

# `  name = 3`, `name ..... 3` and `"name": 3,` are how settings are listed, one to a line.
_ONE_SETTING = re.compile(
    r'(?:^|\s)\s[\w.-]+ += \S+\s*$|\.{5} \S+\s*$|(?:^|\s\s)\s?(["\'])[^"\']+\1: \S+\s*$'
)
# A row of scikit-learn's report, or a name and several bare figures. It does not say which column is which.
_REPORT_ROW = re.compile(
    r" *[\w-][\w -]{0,40}? {4,}[01]\.\d+(?: {2,}[01]\.\d+){0,2} +\d+| *[a-zA-Z]\w*(?: +\d+\.\d{3,}){2,8}"
)
# An optimizer's own iterations are not training's, and their "error" is no objective.
_INNER_SOLVER = re.compile(r"[Ll]ine[ _-]?[Ss]earch")
_WANDB_SUMMARY = re.compile(r"wandb: +\S.* \S+$")
_DUMP = names.word_set(
    "namespace args arguments config configuration cfg hparams hyperparameters options opts settings"
)
# A line with one of these is about some other epoch, or about none.
_ELSEWHERE = names.word_set(
    "best better lowest highest minimum maximum early stopping stopped loaded loading restored restoring resumed "
    "resuming previous expected target until pretrained baseline sanity improving"
)
_NO_HEADING = _ELSEWHERE | {"saving", "saved", "checkpoint", "every", "total", "max", "warmup", "will"}
_BEST_SO_FAR = names.word_set("best improved decreased increased")
_CLOSING = frozenset(("done", "finished", "complete", "completed", "end", "ended", "took"))
_BEGINNING = frozenset(("begin", "begins", "beginning", "start", "starts", "starting", "started"))
_AVERAGING = frozenset(("avg", "average", "averaged", "mean", "running"))
_SUMMING_UP = _AVERAGING | {"summary", "results", "overall"}
_LOADING = names.word_set("load loaded loading reloaded reloading restored restoring")
_WEIGHTS = names.word_set("best weights checkpoint model")
_WHOLE_RUN = frozenset(("final", "overall"))
_LONGEST_HEADING = 8  # In words.
_LONGEST_STEP_HEADING = 4
_FIGURE = re.compile(r"(?<![\w.:/-])-?\d+\.\d{2,}(?:e[-+]\d+)?(?![\w.:/])")


class PrintedLines:
    """Reads the lines of one file in order, and decides which of them give results."""

    def __init__(self) -> None:
        self.places = Places()
        self.own_counters = OwnCounters()
        self.passed_over = False  # The last line says nothing about training, whatever its numbers.
        self.unplaced: LogRecord | None = None  # The last line's values, if nothing says where they belong.
        self.is_spare = False  # Other lines give the last line's values, as they may a progress bar's.
        self.is_refused = False  # The last line has results, which were not taken.
        self.gives_best_validation = False  # A line gives a validation's best value so far.
        self._is_in_summary = False  # As a run ends, W&B lists the last value of each name.
        self._sections = Sections()
        self._keras_batches: str | None = None
        self._keras_is_over = False  # The training's bar has reached its end since the last heading.
        self._lacks_heading = False  # It has then begun again.
        self._train_label: tuple[str, ...] | None = None  # The words of the last train line.
        self._printed_series: set[tuple[str, str]] = set()  # Those that lines other than bars have given.
        # The words for the weights that were loaded since the last train line.
        self._loaded: set[str] = set()
        self._after_loading: LogRecord | None = None  # An evaluation of those weights.

    @property
    def loaded_note(self) -> str:
        record = self._after_loading
        if record is None:
            return ""
        split, metric, _ = next(value for value in record.values if names.is_objective(value[1]))
        return (
            f"The {split} {metric} is shown at {record.place_in_words}, but follows the loading of saved weights or "
            "early stopping, so it may be of earlier weights."
        )

    def end_cell(self) -> None:
        """Ends the reach of the last heading, at the end of a notebook's cell."""
        self.places.end_cell()
        self._sections.begin(None)

    def read(self, text: str, number: int, source: str) -> LogRecord | None:
        self._sections.move_to(number)
        self.passed_over = False
        self.unplaced = None
        self.is_spare = False
        self.is_refused = False
        self._is_in_summary = text == "Run summary:" or (self._is_in_summary and text.count("\t") == 1)
        if self._is_in_summary or _WANDB_SUMMARY.search(text):
            self.is_spare = True
            return None
        if _is_one_setting(text) or _REPORT_ROW.fullmatch(text) or _INNER_SOLVER.search(text):
            return None
        line = parse_line(text)
        # Results may follow a printed dict of settings.
        if not _DUMP.isdisjoint(line.words) and "}, " in text:
            text = text.rpartition("}, ")[2]
            line = parse_line(text) if "}" not in text else line
        record = line.record
        record.line = number
        words = set(line.words)
        if words & _DUMP or _lists_settings(line):
            return None
        if line.garbled and not words & _ELSEWHERE and (record.placed or line.progress is not None):
            raise UnreadableLineError
        if "DEBUG" in text and not (record.placed or line.split or any(map(names.is_loss, words))):
            return None  # Libraries speak of scores and errors of their own.
        if record.is_misplaced:
            if record.has_objective and not words & _ELSEWHERE:
                raise UnreadableLineError
            return None
        if words & _BEST_SO_FAR and line.split in ("valid", "test") and _FIGURE.search(text):
            self.gives_best_validation = True
        if record.bar and not record.placed and not line.keras_batches:
            self._sections.see_bar(line)
        loaded = words & _WEIGHTS if words & _LOADING else set()
        if {"early", "stopping"} <= words and words.isdisjoint(("counter", "patience")):
            loaded.add("model")  # Scripts then go back to their best weights, often without a word.
        self._loaded |= loaded
        if not record.has_objective:
            names_something = record.placed or line.split or any(map(names.is_objective, words))
            self.passed_over = not (names_something or loaded)
            return self._read_without_objective(line, text)
        self.is_refused = line.progress is None and record.step != 0  # And not one of a pass's batches.
        if words & _ELSEWHERE or (line.keras_batches and not self._takes_keras_bar(line, line.keras_batches)):
            return None
        series = {(own or "train", name) for own, name, _ in record.values if names.is_objective(name)}
        self.is_spare = record.bar and not line.keras_batches and series <= self._printed_series
        if record.bar and line.progress == 0 and not self._keeps_closing_validation(line):
            return None
        if "checkpoint" in words and not self.places.has_trained:  # It describes the one that was loaded.
            return None
        self._sections.apply(line, text, self.places.epoch)
        trains = any(
            own in (None, "train") and names.is_objective(metric) for own, metric, _ in record.values
        )
        record.label = tuple(line.words)
        if not (self._place_training(line, words) if trains else self._place_evaluation(line)):
            return None
        self.is_refused = False
        self.own_counters.see(line, source)
        record.partial = line.progress is not None
        record.running |= self._sums_up(record, words, trains)
        self._train_label = record.label if trains else self._train_label
        if not record.bar:
            self._printed_series |= series
        return record

    def _keeps_closing_validation(self, line: Line) -> bool:
        """Keeps only the validation of a bar that is reset under the epoch that it has finished, as Lightning's is."""
        record = line.record
        if record.epoch is None or record.epoch != self.places.epoch or self.places.step != line.total:
            return False
        if all(split == "valid" for split, name, _ in record.values if names.is_objective(name)):
            return False  # It may be an evaluation's own bar.
        record.values = [value for value in record.values if value[0] == "valid"]
        line.progress = line.total
        return record.has_objective

    def _sums_up(self, record: LogRecord, words: set[str], trains: bool) -> bool:
        """Whether a line gives an average. `done` shows that only where it sets the line apart from the batches'."""
        if record.partial:
            return not trains and not words.isdisjoint(_AVERAGING)
        stands_out = not trains or self._train_label not in (None, record.label)
        return not words.isdisjoint(_SUMMING_UP) or (stands_out and not words.isdisjoint(_CLOSING))

    def _takes_keras_bar(self, line: Line, batches: str) -> bool:
        """Whether a Keras bar is part of the epoch. One of another length is an evaluation's, as after training."""
        record = line.record
        self._keras_batches = self._keras_batches or batches
        if batches != self._keras_batches:
            if any(split is None and names.is_objective(name) for split, name, _ in record.values):
                return False  # It is of a test or of another fit.
            record.values = [value for value in record.values if value[0] == "valid"]
            return record.has_objective and not (record.bar or self._lacks_heading)
        self._lacks_heading |= self._keras_is_over and record.bar and self.places.epoch is not None
        self._keras_is_over |= not record.bar
        if self._lacks_heading:
            self.unplaced = record
            return False
        is_of_a_fit = self.places.step is not None or any(split == "valid" for split, _, _ in record.values)
        if not record.bar and self.places.epoch is None and is_of_a_fit:
            record.step = int(batches[:15])  # A run of one epoch has no heading.
        return True

    def _place_training(self, line: Line, words: set[str]) -> bool:
        record = line.record
        if not record.placed and words & _WHOLE_RUN:
            return False
        is_spare = not record.placed and self._is_a_spare_bar(line)
        if record.step is None:
            record.step = line.progress
        if is_spare:
            self.places.see_training(record)
            return False
        if not self.places.place(record):
            self.unplaced = None if self.is_spare else record
            return False
        self.places.has_trained |= not record.bar
        self._loaded = set()
        self._after_loading = None
        return True

    def _place_evaluation(self, line: Line) -> bool:
        record = line.record
        is_in_epoch = record.epoch is not None and record.epoch == self.places.epoch
        counts_anew = (
            record.step == 0
            and is_in_epoch
            and (self.places.step or self.places.stepped_epoch == record.epoch)
        )
        if line.progress == 0 or counts_anew:  # An evaluation's first batch says little of the whole.
            return False
        if not record.placed and self._is_a_spare_bar(line):
            return False
        if is_in_epoch and record.step is None and line.progress is not None and not record.bar:
            record.epoch = None  # Its batches are at the step that training has reached.
        is_of_saved_weights = bool(self._loaded) and not record.placed
        validates = any(own == "valid" for own, _, _ in record.values)
        is_of_the_best = is_of_saved_weights and validates and "best" in self._loaded
        if is_of_the_best or not self.places.place(record, trains=False):
            self.unplaced = record
            return False
        if is_of_saved_weights and self._train_label is not None:
            self._after_loading = record
        return True

    def _is_a_spare_bar(self, line: Line) -> bool:
        """Whether it is a progress bar in a log that prints its train values too."""
        return line.record.bar and self.places.has_trained and not line.keras_batches

    def _read_without_objective(self, line: Line, text: str) -> LogRecord | None:
        """Reads a heading, or a line whose names are unknown and may be results."""
        record = line.record
        values = record.values
        heading = self._read_heading(line, text)
        if not _may_be_results(line, values):
            return heading
        record.values = values
        record.tentative = True
        if record.step is None and record.epoch is not None:
            record.step = line.progress
        return record if self.places.place(record, trains=False) else None

    def _read_heading(self, line: Line, text: str) -> LogRecord | None:
        """Takes a heading's place and split. Returns a record of its learning rate, if it gives one."""
        record = line.record
        words = _telling_words(line)
        if record.bar and not record.placed:
            return None
        if record.placed:
            self._sections.see_place()
        if not words & _NO_HEADING and (record.placed or (line.split and len(line.words) <= 5)):
            ends_in_a_figure = not record.placed and text.rstrip(" .?")[-1:] in "=0123456789"
            self._sections.begin(line.split, ends_in_a_figure)
        if not record.placed or words & _NO_HEADING or line.settings > 1:
            return None
        if line.settings and record.epoch is None and not self.places.has_trained:
            return None  # As in `epochs=50 batch=64`.
        rates = [value for value in record.values if names.is_learning_rate(value[1])]
        # Programs count passes of their own, so before training a step's heading must be a short one.
        is_lone_step = record.epoch is None and not self.places.has_trained
        if len(line.words) > (_LONGEST_STEP_HEADING if is_lone_step else _LONGEST_HEADING) and not rates:
            return None
        self.places.see_heading(
            record,
            line.words,
            closes=not words.isdisjoint(_CLOSING),
            begins=not words.isdisjoint(_BEGINNING) and not line.split,
        )
        if record.epoch is not None:
            self._keras_batches = None
            self._keras_is_over = False
            self._lacks_heading = False
        if not rates or (line.settings and not self.places.has_trained):
            return None
        if record.epoch is None:
            record.epoch = self.places.open_epoch
        record.values = rates
        return record


def _is_one_setting(text: str) -> bool:
    has_one_value = text.count(" = ") == 1 or "....." in text or (text.count(":") == 1 and " = " not in text)
    return has_one_value and bool(_ONE_SETTING.search(text[-200:]))


def _lists_settings(line: Line) -> bool:
    return line.settings > 2 and not any(names.is_main_objective(name) for _, name, _ in line.record.values)


def _telling_words(line: Line) -> set[str]:
    """Returns a line's words. Beside both an epoch and a step, `total` and `max` name values and not a run's length."""
    is_batch_line = line.record.epoch is not None and line.record.step is not None
    return set(line.words) - {"total", "max"} if is_batch_line else set(line.words)


def _may_be_results(line: Line, values: list[Value]) -> bool:
    """Whether a line without a known objective has a place or a split, and a figure that could be one."""
    return (
        (line.record.placed or any(split for split, _, _ in values))
        and not line.settings
        and _NO_HEADING.isdisjoint(_telling_words(line))
        and any(
            value % 1 and names.is_averaged(name) and names.is_worth_listing(name)
            for _, name, value in values
        )
    )
