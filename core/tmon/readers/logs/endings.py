"""Keeps the signs of a process's end that one log holds, until training goes on after them."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Hashable

from ...common.masking import masked
from ...events import Ended, Ending, JobError
from ...events.file_facts import LoggedEnding, Reporter
from ..base.limits import MAX_TEXT_CHARACTERS
from . import last_lines
from .tracebacks import Raised, Tracebacks, rank_in

_ERROR_CUES = ("Error", "ERROR", "error: ", "FATAL", "CRITICAL", "out of memory")
_CUES = ("Traceback", "File ", "Logging error", "xception", "Cell In", *_ERROR_CUES, *last_lines.CUES)
# A few words of a logger may come first. A message follows, which a score such as "Test Error: 0.05" lacks.
_ERROR_MESSAGE = re.compile(
    r"[^A-Za-z]*(?:[A-Za-z]+[^A-Za-z]+){0,4}"
    r"(?:(?:[A-Za-z]*Error|error): +\[?[A-Za-z]|(?:ERROR|FATAL|CRITICAL)\W+[A-Za-z]|.*out of memory)"
)
_HANDLED = re.compile(r"warn|skip|retry|ignor|continu", re.IGNORECASE)
_BAR_COUNT = re.compile(r"\| *([1-9]\d*)/\d+ \[")
_SHOWN = 300
_MAX_ENDINGS = 256
# In lines: after this much other output, the process that printed a traceback is taken to have gone on.
_LONGEST_GAP = 40
# In lines: other ranks may log a few more steps, or empty their buffers, after one has failed.
_LONGEST_LAG = 200
_LINES_OF_FAREWELL = 3
_LINES_AFTER_AN_ERROR = 6
_STEPS_OF_GRACE = 3  # A scheduler's SIGTERM leaves the job some seconds.
_BAR_COUNTS_TO_GO_ON = 3  # A bar is drawn once more as its process ends.


class LogEndings:
    """One for each log. `standing` gives the endings of its last launch."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._tracebacks = Tracebacks()
        self._endings: list[LoggedEnding] = []
        self._overtaken: list[LoggedEnding] = []  # Uncaught exceptions after which some rank logged a step.
        self._overtaken_at = 0
        self._survived: set[Hashable] = set()  # The exceptions that this job is known to handle.
        self._last_line = 0  # The last one that was part of an ending.
        self._bar_counts: set[str] = set()
        self._bars_count = True  # A moving bar shows that the job has gone on.
        self._steps_since = 0
        # The number and text of the last line that may be an error.
        self._unexplained: tuple[int, str] | None = None

    def may_want(self, line: str, number: int) -> bool:
        """Whether `read` could make something of this line."""
        if self._endings and ("%|" in line or line.startswith("wandb:")):
            return True
        return self._tracebacks.is_open(number) or any(map(line.__contains__, _CUES))

    def read(self, line: str, number: int) -> int | None:
        """Returns where in the line the text about an ending starts, or None if it has none."""
        if len(line) > MAX_TEXT_CHARACTERS:
            line = line[:MAX_TEXT_CHARACTERS].rpartition(" ")[0]
        start = self._tracebacks.read(line, number)
        raised = self._tracebacks.raised
        last = last_lines.read_last_line(line) if start is None or raised else None
        source = f"{self._path}:{number}"
        if last is not None:
            rank = rank_in(line) if last.rank is None else last.rank
            start = last.start if "%|" in line[: last.start] or last.reporter is Reporter.SCHEDULER else 0
            text = masked(line[start:])[:_SHOWN]
            reason = masked(last.reason)[:_SHOWN]
            if last.reporter is Reporter.LAUNCHER:
                reason = self._error_before(number)
            self._add(LoggedEnding(last.reporter, last.ended, rank, source, text, reason), number)
        elif raised is not None:
            self._add_raised(raised, source, masked(line)[:_SHOWN], number)
        elif start is None:
            self._read_other(line, number)
        elif number - self._last_line <= _LONGEST_GAP:
            self._last_line = number
        if start is not None:
            self._unexplained = (number, line) if self._tracebacks.is_unfinished else None
        return start

    def end_cell(self) -> None:
        """Notes the end of a notebook's cell. A later cell's bar may count anything, so only its values count."""
        self._bars_count = False

    def see_training(self, number: int) -> None:
        """Takes note that training has logged a value on this line."""
        self._unexplained = None
        if not self._endings:
            return
        reporters = {each.reporter for each in self._endings}
        self._steps_since += 1
        follows_at_once = number <= self._last_line + 1
        if Reporter.SCHEDULER in reporters and follows_at_once and self._steps_since <= _STEPS_OF_GRACE:
            self._last_line = number
            return
        if len(self._survived) < _MAX_ENDINGS:
            self._survived.update(_kind(each.ended.error) for each in self._endings if each.ended.error)
        is_over = not reporters <= {Reporter.PROCESS}
        self._overtaken = [] if is_over else [each for each in self._endings if each.uncaught]
        self._overtaken_at = number
        self._endings = []

    def standing(self, last_number: int) -> list[LoggedEnding]:
        """Returns the endings that stand in a log of this many lines, in order."""
        if last_number - self._last_line > _LONGEST_GAP:
            return [each for each in self._endings if each.uncaught]
        return list(self._endings)

    def unexplained(self, last_number: int) -> list[LoggedEnding]:
        """Returns the error message or the unfinished traceback, if any, in which a log of this many lines ends."""
        if self._unexplained is None or last_number - self._unexplained[0] > _LINES_AFTER_AN_ERROR:
            return []
        number, line = self._unexplained
        text = masked(line.strip())[:_SHOWN]
        ended = Ended(0, 0.0, Ending.EXITED)
        return [LoggedEnding(Reporter.UNKNOWN, ended, None, f"{self._path}:{number}", text, uncaught=False)]

    def goes_on(self, last_number: int) -> bool:
        """Whether the endings are only tracebacks, and more output follows them than a dying process gives."""
        if not self._endings or any(each.reporter is not Reporter.PROCESS for each in self._endings):
            return False
        is_uncaught = any(each.uncaught for each in self._endings)
        return last_number - self._last_line > (_LONGEST_LAG if is_uncaught else _LINES_OF_FAREWELL)

    def _error_before(self, number: int) -> str:
        """Returns the error message of no known form that came shortly before this line, if any did."""
        if self._unexplained is None or number - self._unexplained[0] > _LONGEST_GAP:
            return ""
        line = self._unexplained[1]
        return masked(line.strip())[:_SHOWN] if _ERROR_MESSAGE.match(line) else ""

    def _read_other(self, line: str, number: int) -> None:
        if line.startswith("wandb:"):  # Its summary follows the traceback, and may be long.
            self._last_line += 1
        elif _ERROR_MESSAGE.match(line) and not _HANDLED.search(line):
            self._unexplained = number, line
        elif self._endings and self._bars_count and (count := _BAR_COUNT.search(line)):
            self._bar_counts.add(count[1])
            if len(self._bar_counts) >= _BAR_COUNTS_TO_GO_ON:
                self.see_training(number)

    def _add_raised(self, raised: Raised, source: str, text: str, number: int) -> None:
        if not raised.uncaught and _kind(raised.error) in self._survived:
            return
        report = last_lines.launchers_report(raised.error, follows_a_failure=bool(self.standing(number)))
        if report is not None:
            self._add(LoggedEnding(Reporter.LAUNCHER, report, None, source, text), number)
            return
        ended = Ended(0, 0.0, Ending.RAISED, error=raised.error)
        ending = LoggedEnding(Reporter.PROCESS, ended, raised.rank, source, text, uncaught=raised.uncaught)
        own = [i for i, each in enumerate(self._endings) if each.rank == raised.rank and each.ended.error]
        if own and (raised.chained or raised.unwrapped):
            earlier = self._endings[own[-1]]
            handled = (earlier.handled or earlier.ended.error) if raised.chained else earlier.handled
            uncaught = ending.uncaught or earlier.uncaught
            self._endings[own[-1]] = dataclasses.replace(ending, handled=handled, uncaught=uncaught)
            self._last_line = number
        else:
            self._add(ending, number)

    def _add(self, ending: LoggedEnding, number: int) -> None:
        self._endings = self.standing(number)
        if not ending.may_be_an_effect and self._is_of_a_new_launch(ending, number):
            self._endings = []
        if ending.may_be_an_effect and not self._endings and number - self._overtaken_at <= _LONGEST_LAG:
            self._endings = self._overtaken
        self._overtaken = []
        if len(self._endings) < _MAX_ENDINGS:
            self._endings.append(ending)
        self._last_line = number
        self._bar_counts.clear()
        self._bars_count = True
        self._steps_since = 0

    def _is_of_a_new_launch(self, ending: LoggedEnding, number: int) -> bool:
        """Whether the job was launched again, into the same file, since the endings that stand."""
        if ending.reporter is not Reporter.PROCESS:
            return False
        if number - self._last_line > _LONGEST_GAP:
            return True
        if any(each.reporter is Reporter.SCHEDULER for each in self._endings):
            return False
        if any(each.reporter is Reporter.LAUNCHER for each in self._endings):
            return ending.uncaught
        return ending.rank is not None and any(
            each.rank == ending.rank and each.uncaught and each.ended.error for each in self._endings
        )


def _kind(error: JobError) -> Hashable:
    return error.type, error.frames[:1]
