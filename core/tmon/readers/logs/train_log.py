"""Any trainer's log: hands each line to the reader of its shape."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from ...common import metric_names as names
from ...common.errors import TmonError
from ...common.wording import counted
from ...events import Event, Unreadable
from ...events.file_facts import LogEnded, LoggedPlace
from ...events.files import JudgedBy
from ..base.limits import MAX_TEXT_CHARACTERS, long_diagnostics_line
from ..base.relaunches import Series
from ..base.text import HOLE
from ..icefall.diagnostics import LOOKS_LIKE_DATA
from . import json_log
from .bar_steps import BarSteps
from .bulk_reader import Bulk, BulkReader, Outcome
from .endings import LogEndings
from .icefall_log import IcefallLog
from .left_out import HeldLine, LeftOutLines
from .metric_builder import MetricBuilder
from .pairs import apart_from_bar, parse_line
from .printed import PrintedLines
from .quoted_cells import NumberedLines, QuotedCells
from .records import LogRecord, UnreadableLineError, Value
from .tables import HeadedTable, read_header
from .trainers import Trainer
from .unread_figures import UnreadFigures
from .waiting_values import WaitingValues, in_epoch

_OPENING_LINES = 5
_SHOWN = 2000
_FIRST_LINE = re.compile(r"(?:[ \t]*[\r\n])*([ \t]*\S[^\r\n]*)")
_LAUNCHER = re.compile(
    r"^\s*(?:\[(?:rank|default) ?(\d{1,9})\]:? ?|(\d{1,4}): |\[\d+,(\d{1,9})\]<std\w+>: ?)", re.IGNORECASE
)
_JSON_START = re.compile(r'(?:\[\s*)?\{\s*"')
_JSON_MEMBER = re.compile(r'\s*"[^"]*": ')  # Out of its object, it has no place.
_ABOUT_TRAINING = re.compile(r"loss|epoch|step|acc", re.IGNORECASE)
_SIGN_LINES = 30
_ICEFALL_RANK = re.compile(r"\(\d+/\d+\) ")
# JSON, boxes, icefall, tutorials, W&B's summary, and the loading of weights.
_OTHER_READERS = re.compile(
    r"[\0{|=]|-{10}|finite|scale|ominating|Run summary|[Ll]oad|[Rr]estor|^\W*\[ *\d+[/,]"
)
_NAMED_AS_CSV = re.compile(r"\.[ct]sv(?:\.gz)?$")
_LETTERS = re.compile(r"[a-zA-Z]{2}|\b[FfRr][12]\b")


class TrainLog:
    """One file. `claim` is offered each line, with its source and place, and says whether it took it."""

    def __init__(self, run: str, path: str, claim: Callable[[str, str, str], bool]) -> None:
        self._run = run
        self._path = path
        self._claim = claim
        self.icefall = IcefallLog(run)
        self.has_numbers = False
        self.is_document = False
        self.json_error = ""
        self.first_garbled = 0  # The number of the first line that looks like data and cannot be read.
        self.is_text = False  # And not a table or JSON.
        self.trainer = Trainer()
        self._builder = MetricBuilder(run)
        self._printed = PrintedLines()
        self._bulk_reader = BulkReader(self)
        self._table: HeadedTable | None = None
        self._header_number = 0  # Of that table's line.
        self._quoted_cells: QuotedCells | None = None  # Of a file that is a CSV table from its first line.
        self._document: json_log.Document | None = None
        self._lines_to_try = _OPENING_LINES  # For the start of a JSON document.
        self._unplaced_objects = 0
        self._tentative: dict[tuple[str, ...], tuple[LogRecord, str, str] | None] = {}  # None once confirmed.
        self._cut_lines: list[int] = []
        self._records: list[LogRecord] = []  # Of the line that is being read.
        self._number = 0  # Of that line.
        self._passed_over = False
        self._is_accounted_for = False  # That line's values wait for their epoch, or other lines give them.
        self._is_refused = False  # That line has results, which were not taken.
        self._sign_lines = _SIGN_LINES  # How many more records a trainer's sign is looked for in.
        self.rank_pattern: re.Pattern[str] | None = None
        self._endings = LogEndings(path)
        self._ended = LogEnded(run, (), None)  # As it was last sent.
        self._latest: LogRecord | None = None
        self._left_out = LeftOutLines()
        self._waiting = WaitingValues()
        self._unread = UnreadFigures()
        self._bar_steps = BarSteps()

    @property
    def recognised(self) -> bool:
        return self.has_numbers or bool(self._ended.endings)

    @property
    def series(self) -> Collection[Series]:
        """The splits and names of all the values that it has given."""
        return self._builder.relaunches.series

    @property
    def has_only_a_header(self) -> bool:
        table = self._table
        return table is not None and table.has_objective_and_place and self._number == self._header_number

    def unplaced_problem(self) -> TmonError | None:
        """Returns why a log that has results gave no value, if that is for want of an epoch or step."""
        if not self._left_out.note:
            return None
        return TmonError(
            f"{self._path} names no epoch or step for its numbers. {self._left_out.note}",
            hint="Print the step on each line, as in `step 120 loss 0.25`.",
        )

    @property
    def unread_note(self) -> str:
        return self._unread.note(any(split != "train" for split, _ in self.series))

    def notes(self) -> dict[str, str]:
        """Returns the caveats that go with this file's numbers, by topic."""
        cut = self._cut_lines and (
            f"{counted(len(self._cut_lines), 'line')} ran past tmon's limit of {MAX_TEXT_CHARACTERS:,} characters, the "
            f"first at {self._path}:{self._cut_lines[0]}. Only the start and the end were read."
        )
        notes = self._builder.notes()
        return notes | {
            "unmarked": notes["unmarked"] or self._named_as_evaluation_note(),
            "long": cut or "",
            "unplaced": f"{self._left_out.note} {self.unread_note}".strip(),
            "order": self._printed.places.note,
            "counter": self._printed.own_counters.note,
            "loaded": self._printed.loaded_note,
            "numbered": self._left_out.numbered_note,
            "only best": self._only_best_note(),
        }

    def _named_as_evaluation_note(self) -> str:
        """Returns a note for a file such as `valid.log`, whose name is all that says what its values are."""
        words = re.findall("[a-z]+", os.path.basename(self._path).lower())
        if self.trainer.profile.name or not {"no", "without"}.isdisjoint(words):
            return ""
        named = {names.SPLITS[word] for word in words if word in names.SPLITS and word not in ("cv", "dev")}
        trains = any(names.is_learning_rate(name) or names.is_grad_norm(name) for _, name in self.series)
        if named not in ({"valid"}, {"test"}) or trains or {split for split, _ in self.series} != {"train"}:
            return ""
        return f"{self._path} is named for evaluation, but its lines name no split, so its values are shown as train."

    def _only_best_note(self) -> str:
        splits = {split for split, _ in self.series}
        if not self._printed.gives_best_validation or splits != {"train"}:
            return ""
        return f'{self._path} gives validation only on "best so far" lines, which are not read.'

    def feed(self, text: str, number: int) -> Iterator[Event]:
        """Reads whole lines. `number` is the first one's line number."""
        text = self._bar_steps.with_steps(text)
        yield from self._feed(text, number)
        self._unread.count_lines(text)
        yield from self._new_judge()
        yield from self._new_ending(number + text.count("\n"))

    def end_cell(self) -> None:
        """Notes that a cell of a notebook has ended."""
        self._printed.end_cell()
        self._endings.end_cell()
        self._stop_waiting()
        self._builder.cells.end_cell()
        self._builder.relaunches.forget_opening()

    def end_training(self) -> None:
        """Notes that the latest values were the last of a launch."""
        self._builder.relaunches.finish(self._latest.epoch if self._latest else None)

    def _new_ending(self, last_number: int) -> Iterator[LogEnded]:
        endings = tuple(self._endings.standing(last_number))
        if not endings and self.has_numbers:
            endings = tuple(self._endings.unexplained(last_number))
        goes_on = bool(endings) and self._endings.goes_on(last_number)
        if (endings, goes_on) != (self._ended.endings, self._ended.goes_on):
            latest = LoggedPlace(self._latest.place_in_words, self._latest.step) if self._latest else None
            self._ended = LogEnded(self._run, endings, latest, goes_on)
            yield self._ended

    def _feed(self, text: str, number: int) -> Iterator[Event]:
        while text:
            if self._document is not None:
                rest = self._document.feed(text)
                if rest is None:
                    return
                yield from self._close_document(self._document)
            elif self._lines_to_try and (first := _FIRST_LINE.match(text)):
                number += text.count("\n", 0, first.start(1))
                text = text[first.start(1) :]
                line = first[1].rstrip()
                self._lines_to_try -= 1
                if json_log.opens_document(line):
                    self._document = json_log.Document(number)
                    continue
                yield from self.read_line(line, number).events
                self._expect_quoted_cells(line, number)
                rest = text[len(first[1]) :]
            else:
                lines, numbers = _numbered(text, number)
                if self._quoted_cells is not None:
                    lines, numbers = self._quoted_cells.join(lines, numbers)
                if lines:
                    yield from self._bulk_reader.read(lines, numbers)
                return
            number += text.count("\n", 0, len(text) - len(rest))
            text = rest

    def _expect_quoted_cells(self, line: str, number: int) -> None:
        """Lets cells span lines if this one heads a CSV file. In other logs, an odd quote is only text."""
        if self._table is None or self._table.delimiter not in ",;\t" or self.has_numbers:
            return
        if _NAMED_AS_CSV.search(self._path) or (number == 1 and self._table.has_objective_and_place):
            self._lines_to_try = 0
            self._quoted_cells = QuotedCells(self._table.delimiter)
            self._quoted_cells.join([line], [number])

    def completes_json(self, unfinished_line: str) -> bool:
        """Whether a line without an end completes a JSON value, which often has no final newline."""
        if not unfinished_line.rstrip().endswith(("}", "]")):
            return False
        if self._document is not None:
            return self._document.would_close(unfinished_line)
        opens = json_log.OPENING.match(unfinished_line)
        return bool(opens) and json_log.Document(0).would_close(unfinished_line)

    def finish(self) -> Iterator[Event]:
        """Reads what was held back for a closing bracket or quote that never came, and lines that never got a place."""
        lines, numbers = self._quoted_cells.release() if self._quoted_cells else ((), ())
        if lines:
            yield self._unreadable(numbers[0], lines[0])
            yield from self._bulk_reader.read(["", *lines[1:]], numbers)
            yield from self._new_judge()
        if self._document is not None:
            yield from self._close_document(self._document)
            yield from self._new_judge()
        self._stop_waiting()
        if not any(split == "train" for split, _ in self.series):
            for held in self._left_out.take_numbered():
                self.is_text = True
                yield from self._file(*held)

    def _unreadable(self, number: int, line: str) -> Unreadable:
        self.first_garbled = self.first_garbled or number
        return Unreadable(self._run, f"{self._path}:{number}", line[:_SHOWN])

    def _new_judge(self) -> Iterator[JudgedBy]:
        yield from self.trainer.new_judge(self._run, self.series)

    def _close_document(self, document: json_log.Document) -> Iterator[Event]:
        self._document = None
        try:
            value = document.value()
        except ValueError as error:
            line = document.first_line + getattr(error, "lineno", 1) - 1
            self.json_error = f"{getattr(error, 'msg', error)}, at line {line}"
            self._lines_to_try = 0
            # It may be a log that only starts like JSON.
            yield from self._feed(document.text, document.first_line)
            return
        yield from self._read_json(value, document.first_line, None, "")
        if judge := json_log.best_metric(value):
            self.trainer.judge_by(*judge)
        self._records.clear()
        self.is_document = self.has_numbers
        self._lines_to_try = _OPENING_LINES

    def read_line(self, line: str, number: int) -> Outcome:
        source = f"{self._path}:{number}"
        events: list[Event] = []
        self._number = number
        self._records = []
        self._passed_over = False
        if "\0" in line:
            lost, _, line = line.rpartition(HOLE)
            if lost.strip("\0 "):
                events.append(Unreadable(self._run, source, lost[:_SHOWN]))
        line = line.replace("\b", "").replace("\0", "").rstrip()
        is_watched = self._endings.may_want(line, number)
        ending_start = self._endings.read(line, number) if is_watched else None
        if ending_start is not None:
            self._bulk_reader.look_at_all_lines()
            line = line[:ending_start]
        left_out = self._left_out.count
        self._is_accounted_for = False
        self._is_refused = False
        try:
            events.extend(self._read_shapes(line, source, number) if line else ())
        except UnreadableLineError:
            return Outcome([*events, self._unreadable(number, line)])
        is_counted = self._is_accounted_for or self._left_out.count != left_out
        if ending_start is None and not is_counted and not self.icefall.recognised:
            self._unread.see_line(line, source, bool(self._records), self._is_refused and not self._records)
            self._passed_over &= not self._unread.wants(line)
        elif ending_start is None and self._is_accounted_for:
            self._unread.excuse(line)
        if self._records:
            self._latest = self._records[-1]
            # As a process ends, its bar is drawn once more, and W&B sums up the run. A list is an old history.
            is_echo = "%|" in line or "wandb:" in line or line.startswith("[{")
            if not is_echo and ending_start is None and not self._latest.tentative:
                self._endings.see_training(number)
        if ending_start is not None:
            return Outcome(events)
        self._passed_over &= not is_watched
        record = self._records[0] if len(self._records) == 1 else None
        return Outcome(events, record, self._passed_over, record is not None and self._builder.was_redundant)

    def read_more(self, record: LogRecord, bulk: Bulk) -> Sequence[Event] | None:
        sources = [f"{self._path}:{number}" for number in bulk.numbers]
        if not self.icefall.recognised:
            return self._builder.file_more(record, bulk, sources)
        columns = self.icefall.read_more(record, bulk, sources)
        for column in () if self.icefall.trial else columns:
            self._builder.relaunches.see_column(column, record.rank)
        return columns

    def says_nothing(self, line: str, number: int) -> bool:
        if self._table or self.trainer.needs_every_line or self.icefall.recognised or self._sign_lines:
            return False
        return (
            not _OTHER_READERS.search(line)
            and len(line) <= MAX_TEXT_CHARACTERS
            and not names.may_be_about_training(line)
            and not self._endings.may_want(line, number)
            and not self._unread.wants(line)
        )

    def _read_shapes(self, line: str, source: str, number: int) -> Iterator[Event]:
        whole = line
        line = line if len(line) <= MAX_TEXT_CHARACTERS else _ends_of(line)
        if (metrics := self.icefall.read(line, source)) is not None:
            self.has_numbers = True
            self.is_text = True
            if not self.icefall.trial:
                yield from self._builder.relaunches.see(metrics, self.icefall.rank)
            yield from metrics
            if metrics and metrics[0].split == "train":
                values: list[Value] = [(each.split, each.metric, each.value or 0.0) for each in metrics]
                self._records.append(
                    LogRecord(values, metrics[0].epoch, metrics[0].step, rank=self.icefall.rank)
                )
                self.rank_pattern = _ICEFALL_RANK if self.icefall.rank else self.rank_pattern
            return
        if self._claim(line, source, self.icefall.place):
            self.has_numbers = True
            return
        if "=" in line and LOOKS_LIKE_DATA.search(line):
            if whole is not line and "module=" in line:
                raise long_diagnostics_line(self._path)
            raise UnreadableLineError
        if self.icefall.recognised:  # Its other lines mention losses that are not the model's.
            return
        launcher = _LAUNCHER.match(line)
        cut = launcher.end() if launcher else 0
        rank = int(launcher[launcher.lastindex or 0]) if launcher else 0
        bare = line[cut:]
        self.rank_pattern = _LAUNCHER if rank else self.rank_pattern
        self._recognise(bare)
        start = json_log.OPENING.match(bare) or _JSON_START.search(bare, 0, 400)
        if start:
            try:
                value = json_log.parse_line(whole[cut + start.start() :], number)
            except ValueError as error:
                if _ABOUT_TRAINING.search(bare, start.start()):
                    self.json_error = self.json_error or f"{getattr(error, 'msg', error)}, at line {number}"
                    raise UnreadableLineError from None
            else:
                shown = whole if len(whole) <= _SHOWN else None
                yield from self._read_json(value, number, shown, bare[: start.start()], rank)
                return
        if _JSON_MEMBER.match(bare):
            return
        if whole is not line:
            self._cut_lines.append(number)
        parts = apart_from_bar(bare) if bare.strip() else ()
        for record in (record for part in parts for record in self._read_text(part, source)):
            if record.is_misplaced:
                raise UnreadableLineError
            record.rank = record.rank or rank
            record.line = number
            self.rank_pattern = self.rank_pattern or (self.trainer.rank_pattern if record.rank else None)
            if self._waiting:
                yield from self._file_waiting(names_epoch=record.epoch is not None and record.has_objective)
            yield from self._file(record, source, line[:_SHOWN])
            if self._printed.places.awaits_epoch and _sums_up(record):
                self._waiting.add(HeldLine(record, source, line[:_SHOWN]))
            if record.incomplete:
                raise UnreadableLineError
        if self._waiting:
            yield from self._file_waiting(names_epoch=False)
        self._passed_over &= len(parts) < 2
        if whole is not line:
            self._passed_over = False
            if self.has_numbers and whole.count("loss") > line.count("loss"):
                raise UnreadableLineError

    def _file_waiting(self, names_epoch: bool) -> Iterator[Event]:
        """Files the values that came before the name of their epoch, if that has just been closed.

        Those that have a step stay at it, unless `names_epoch` says that this log has values by epoch too.
        """
        places = self._printed.places
        epoch = places.closed_epoch
        if epoch is None:
            if names_epoch and not places.awaits_epoch:
                self._stop_waiting()
            return
        lines = self._waiting.take_unplaced()
        for line in self._waiting.take_by_step() if names_epoch else ():
            yield from self._builder.withdraw(line.record)
            lines.append(line)
        for line in lines:
            yield from self._file(*in_epoch(line, epoch))

    def _stop_waiting(self) -> None:
        self._waiting.take_by_step()
        for line in self._waiting.take_unplaced():
            self._left_out.add(*line, self.has_numbers)

    def _leave_out(self, record: LogRecord, source: str, line: str) -> None:
        """Counts a line whose values have no place, unless a later line may name their epoch."""
        says_what_it_is = any(split or names.is_loss(name) for split, name, _ in record.values)
        may_wait = self._printed.places.awaits_epoch and record.step is None and says_what_it_is
        self._is_accounted_for = may_wait and self._waiting.add(HeldLine(record, source, line[:_SHOWN]))
        if not self._is_accounted_for:
            self._left_out.add(record, source, line[:_SHOWN], self.has_numbers)

    def _recognise(self, line: str) -> None:
        if self._sign_lines and not self.trainer.profile.name:
            self.trainer.recognise(line)
            if self.trainer.profile.name:
                self._bulk_reader.forget()
                self.trainer.follow(self._printed.places.epoch, self._printed.places.step)

    def _read_text(self, line: str, source: str) -> list[LogRecord]:
        if record := self._table.read(line, self.trainer.convert) if self._table else None:
            # Among printed values, a table with no epoch or step lists something else, such as an evaluation's tasks.
            if record.step_is_inferred and self.has_numbers and self.is_text:
                self._left_out.add(record, source, line[:_SHOWN], follows_training=True)
                return []
            return [record]
        records = self.trainer.ahead_of(line)
        if (known := self.trainer.read(line)) is not None:
            self.is_text |= bool(known)
            for record in records + known:
                if not record.placed and record.has_objective:
                    self._left_out.add(record, source, line[:_SHOWN], self.has_numbers)
            return [record for record in records + known if record.placed]
        if not _LETTERS.search(line):
            return records
        if self.trainer.reads_lines or self.trainer.knows_lines:
            return records + self._beside_known_lines(line, source)
        record = self._printed.read(line, self._number, source)
        self._is_accounted_for = self._printed.is_spare
        self._is_refused = self._printed.is_refused
        if record is not None:
            self.is_text = True
            return [*records, record]
        if table := read_header(line):
            self._table = table
            self._header_number = self._number
            self._bulk_reader.forget()
        elif self._printed.unplaced is not None:
            self._leave_out(self._printed.unplaced, source, line)
        self._passed_over = self._printed.passed_over and not (self._table or self.trainer.needs_every_line)
        return records

    def _beside_known_lines(self, line: str, source: str) -> list[LogRecord]:
        """Reads a line that the trainer's profile does not know.

        Since trainers also print settings, reports and tracebacks, it counts only if it has a loss and its own
        epoch or step.
        """
        if not self.trainer.knows_lines and (table := read_header(line)) and table.has_objective_and_place:
            self._table = table
            self._bulk_reader.forget()
            return []
        try:
            record = (
                self._printed.read(line, self._number, source) if names.may_be_about_training(line) else None
            )
        except UnreadableLineError:
            return []
        self._is_accounted_for = "wandb: " in line
        if record is None or not record.has_objective:
            return []
        if record.placed_by_context or record.step_is_inferred:
            return []
        self.is_text = True
        return [record]

    def _read_json(
        self, value: Any, number: int, line: str | None, prefix: str, rank: int = 0
    ) -> Iterator[Event]:
        if self._latest is not None and isinstance(value, dict) and "log_history" in value:
            return  # It repeats the lines above it, as ms-swift's last line does.
        head = parse_line(prefix) if prefix.strip() else None
        for record, own_number, part in json_log.records(
            value, self.trainer.convert, head.split if head else None
        ):
            if record.is_misplaced:
                yield self._unreadable(own_number or number, json.dumps(part))
                continue
            if head and not record.placed:
                record.epoch = head.record.epoch
                record.step = head.record.step
            named = any(split and names.is_worth_listing(metric) for split, metric, _ in record.values)
            rate = self.has_numbers and any(names.is_learning_rate(metric) for _, metric, _ in record.values)
            settings = sum(names.is_setting(metric) for _, metric, _ in record.values)
            main = any(names.is_main_objective(metric) for _, metric, _ in record.values)
            record.tentative = not (record.has_objective or named or rate)
            if (record.tentative and not record.placed) or (settings > 2 and not main):
                continue
            record.rank = rank
            record.line = own_number or number
            record.may_be_sorted = line is None
            if not record.placed:
                if line is None or not main:
                    if line is not None:
                        self._left_out.add(record, f"{self._path}:{number}", line, self.has_numbers)
                    continue
                if not self._printed.places.place(record):
                    self._unplaced_objects += 1
                    record.count_as(
                        self._unplaced_objects, "The lines have no epoch or step, so they are counted."
                    )
            elif not record.tentative:
                self._printed.places.follow(record)
            text = line if line is not None and part is value else json.dumps(part)[:_SHOWN]
            yield from self._file(record, f"{self._path}:{own_number or number}", text)

    def _file(self, record: LogRecord, source: str, line: str) -> list[Event]:
        events = []
        if record.tentative:
            form = tuple(name for _, name, _ in record.values)
            held = self._tentative.setdefault(form, (record, source, line))
            if held and (held[0].epoch, held[0].step) == (record.epoch, record.step):
                return []
            if held:
                self._tentative[form] = None
                events = self._builder.file(held[0], held[1], held[2].strip())
        self._records.append(record)
        self._sign_lines = max(0, self._sign_lines - 1)
        events += self._builder.file(record, source, line.strip())
        if events and not self.has_numbers:
            self.has_numbers = True
            self._unread.forget_settings()
            self._bulk_reader.look_at_all_lines()
        self._unread.see_values(
            [value for _, _, value in record.values if value not in self._builder.outranked]
        )
        return events


def _sums_up(record: LogRecord) -> bool:
    """Whether a record at a step alone is an evaluation or a summary, and not one of training's batches."""
    if record.epoch is not None or record.step is None or not record.has_objective:
        return False
    return record.step_is_inferred or all(split in ("valid", "test") for split, _, _ in record.values)


def _ends_of(line: str) -> str:
    """Returns the start and the end of a long line. It is cut at spaces, so that no number is cut."""
    half = MAX_TEXT_CHARACTERS // 2
    return f"{line[:half].rpartition(' ')[0]} | {line[-half:].partition(' ')[2]}"


def _numbered(text: str, first: int) -> NumberedLines:
    """Returns the lines, each redraw of a progress bar as one, and their numbers in the file."""
    lines = text.split("\n")
    if "\r" not in text:
        return lines, range(first, first + len(lines))
    numbers = [number for number, line in enumerate(lines, first) for _ in range(line.count("\r") + 1)]
    return text.replace("\r", "\n").split("\n"), numbers
