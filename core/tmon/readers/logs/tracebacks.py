"""Reads Python's tracebacks out of a log, where those of several ranks may be mixed line by line."""

from __future__ import annotations

import dataclasses
import re
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ...common.masking import masked
from ...events import JobError, StackFrame

HEADER = "Traceback (most recent call last)"

_MAX_FRAMES = 200
_MAX_OPEN = 4096
_LONGEST_MESSAGE = 600
_LONGEST_GAP = 30  # In lines. A traceback that is interrupted for longer was only a printed stack.
_RICH_LINES = ("│", "╭", "╰")

# What launchers put before each line: torch, torchrun, `srun --label`, mpirun and Ray.
_PROCESS = re.compile(
    r"(?:\[(?:rank|default) ?\d{1,9}\]: ?| {0,3}\d{1,4}: |\[\d+,\d{1,9}\]<std\w+>: ?|\(\w+ pid=[^)]*\) )+"
)
_TORCH_RANK = re.compile(r"\[rank(\d{1,9})\]: ?")
_NUMBER = re.compile(r"\d+")
_FRAMES = (
    re.compile(r'>? +File "(?P<file>[^"]+)", line (?P<line>\d{1,9})(?:,? in (?P<function>\S+))?'),
    re.compile(r"│ (?P<file>\S+):(?P<line>\d{1,9}) in (?P<function>\S+)"),  # rich
    re.compile(r"File (?P<file>\S.{0,300}?):(?P<line>\d{1,9})(?:, in (?P<function>[^\s(]+))?"),  # IPython
    re.compile(r"(?P<file>Cell In ?\[\d+\]), line (?P<line>\d{1,9})(?:, in (?P<function>[^\s(]+))?"),
)
# IPython 7, as on Colab and Kaggle, gives a frame's line only by an arrow in its code.
_UNNUMBERED_FRAME = re.compile(
    r"(?P<file><ipython-input-[\w-]+>|(?:\S+|(?:/|\w:\\).{0,300})\.pyx?) in (?P<function><[^>]+>|[\w.]+)(?:\(|$)"
)
# IPython names the exception before the header, and prints only those that have ended their cell.
_IPYTHONS_HEADER = re.compile(r"[A-Z]\w+ {2,}")
_ARROW = re.compile(r"-*> (?P<line>\d{1,9}) ")
_EXCEPTION = re.compile(
    r"(?P<module>(?:[A-Za-z_]\w*\.)*)(?P<type>[A-Za-z_]\w*)(?:\(\w+\))?(?::(?: +(?P<message>.*))?)?$"
)
_DOUBLED = re.compile(r"(?P<types>(?P<type>[A-Z]\w{2,40}?)(?P=type)+)(?:: )+(?P<message>.*)")
_USUAL_TYPE = re.compile(r"(?:Error|Exception|Interrupt|Exit|Iteration)$")
_TWO_WORDS = re.compile(r"[A-Z]+[a-z]+[A-Z]")
_CHAINS = ("During handling of the above exception", "The above exception was the direct cause")
# These only carry another process's exception, whose traceback follows.
_CARRIER = re.compile(r"ProcessRaisedException|RayTaskError|CellExecutionError|^\w+: Caught \w+ in ")
# The process goes on after a traceback that one of these introduces.
_HARMLESS = re.compile(
    r"Exception (?:ignored|in thread|in callback)|--- Logging error|Error in (?:atexit|callback)"
)
_WARNING = re.compile(r"(?<![A-Za-z])(?:[WIV]\d{3,4} |WARN|DEBUG)")
_HELPER_FILE = re.compile(r"/(?:threading|weakref|logging/\w+|multiprocessing/(?:util|resource_\w+))\.py$")
# A queue's thread fails like this once its reader has gone. After any other error, a DataLoader waits for ever.
_READER_HAS_GONE = re.compile(
    r"BrokenPipe|Connection|EOF|closed|Bad file descriptor|KeyboardInterrupt|released too"
)
_OUTERMOST = ("<module>", "_run_module_as_main")
_OUT_OF_MEMORY = re.compile(
    r"^\w*MemoryError|out of memory|can(?:'t|not) allocate memory|not enough memory|alloc_failed|bad_alloc",
    re.IGNORECASE,
)


class Raised(NamedTuple):
    """A traceback that has been read to its exception."""

    error: JobError
    rank: int | None
    uncaught: bool  # It reaches the top of the program.
    chained: bool  # It was raised while the same process's previous exception was being handled.
    unwrapped: bool  # It is the exception that the same process's previous one carried.


@dataclass
class _Traceback:
    """One that is still being printed."""

    frames: deque[StackFrame] = field(default_factory=lambda: deque(maxlen=_MAX_FRAMES))  # Outermost first.
    headers: int = 0  # There are several if ranks print at once with no prefix.
    uncaught: bool = False
    harmless: bool = False
    chained: bool = False
    unwrapped: bool = False
    in_frame: bool = False  # The last line was a frame, or its code.


class Tracebacks:
    """Is offered the lines of one log in order, and keeps one open traceback for each process."""

    def __init__(self) -> None:
        self.raised: Raised | None = None  # What the last line completed.
        self._open: dict[str, _Traceback] = {}
        self._harmless: dict[str, int] = {}  # By process: the line on which a harmless one ended.
        self._logger: re.Pattern[str] | None = None  # What a logger put before the last header.
        self._last_line = 0

    def is_open(self, number: int) -> bool:
        if self._open and (number - self._last_line > _LONGEST_GAP or len(self._open) > _MAX_OPEN):
            self._open.clear()
        return bool(self._open)

    @property
    def is_unfinished(self) -> bool:
        """Whether a traceback that may end its process has begun, and has not reached its exception."""
        return any(each.headers and not each.harmless for each in self._open.values())

    def read(self, line: str, number: int) -> int | None:
        """Returns where in the line a traceback's text starts, or None if it has none."""
        self.raised = None
        self.is_open(number)
        start = self._read(line, number)
        if start is not None:
            self._last_line = number
        return start

    def _read(self, line: str, number: int) -> int | None:
        if HEADER in line:
            return self._read_header(line)
        process, text = self._without_prefix(line)
        if _HARMLESS.search(text):
            self._open[process] = _Traceback(harmless=True)
            return 0
        if text.startswith(_CHAINS):
            harmless = number - self._harmless.get(process, -_LONGEST_GAP) < _LONGEST_GAP
            self._open[process] = _Traceback(chained=True, harmless=harmless)
            return 0
        if text.startswith("Error executing job with overrides"):  # Hydra leaves out the outer frames.
            self._open[process] = _Traceback(uncaught=True)
            return 0
        own = self._open.get(process)
        if frame := _frame_in(text):
            own = own or self._open.setdefault(process, _Traceback())
            own.harmless |= not own.frames and bool(_HELPER_FILE.search(frame.file))
            own.uncaught |= not own.frames and frame.function in _OUTERMOST
            own.frames.append(frame)
            own.in_frame = True
            return 0
        if own is not None and own.frames and not own.frames[-1].line and (arrow := _ARROW.match(text)):
            own.frames[-1] = dataclasses.replace(own.frames[-1], line=int(arrow["line"]))
            return 0
        if own is not None and own.in_frame and text.startswith(("    ", "  [Previous", *_RICH_LINES)):
            return 0
        if error := _exception_in(text, own):
            self._close(process, own or _Traceback(), error, number)
            return 0
        if own is not None and text:
            own.in_frame = False
        return None

    def _read_header(self, line: str) -> int | None:
        before, _, after = line.partition(HEADER)
        if after.strip(" :─╮"):  # It is quoted in other text.
            return None
        ranks = list(_TORCH_RANK.finditer(before))
        follows_bar = "%|" in before or "/s]" in before
        if follows_bar:
            process = ranks[-1][0].strip() if ranks else ""
            before = ""
        else:
            prefix = _PROCESS.match(before)
            process = prefix[0].strip() if prefix else ""
            before = before[prefix.end() :] if prefix else before
        if before.strip() and before.endswith(" ") and not before.startswith(("╭", "Original")):
            self._logger = re.compile(r"\d+".join(map(re.escape, _NUMBER.split(before[:200]))))
        own = self._open.setdefault(process, _Traceback())
        if own.frames and not own.headers and not own.unwrapped:  # Those were of a printed stack.
            own = _Traceback()
            self._open[process] = own
        own.headers += 1
        own.harmless |= bool(_WARNING.search(before))
        own.uncaught |= bool(_IPYTHONS_HEADER.fullmatch(before))
        own.in_frame = True
        return line.index(HEADER) if follows_bar else 0

    def _without_prefix(self, line: str) -> tuple[str, str]:
        prefix = _PROCESS.match(line)
        text = line[prefix.end() :] if prefix else line
        if self._logger is not None and (logger := self._logger.match(text)):
            text = text[logger.end() :]
        return prefix[0].strip() if prefix else "", text

    def _close(self, process: str, own: _Traceback, error: JobError, number: int) -> None:
        error = dataclasses.replace(error, frames=tuple(reversed(own.frames)))
        is_queue = bool(own.frames) and own.frames[0].file.endswith("/multiprocessing/queues.py")
        if own.harmless or (is_queue and _READER_HAS_GONE.search(str(error))):
            self._harmless[process] = number
        else:
            self.raised = Raised(error, rank_in(process), own.uncaught, own.chained, own.unwrapped)
        own.headers = max(0, own.headers - 1)
        own.in_frame = False
        if _CARRIER.search(str(error)):
            own.unwrapped = True
        elif not own.headers:
            self._open.pop(process, None)


def rank_in(line: str) -> int | None:
    """Returns the rank that a launcher has put at the start of a line."""
    prefix = _PROCESS.match(f"{line} ")
    if prefix is None or "pid=" in prefix[0]:
        return None
    return int(_NUMBER.findall(prefix[0])[-1])


def _frame_in(text: str) -> StackFrame | None:
    for pattern in _FRAMES:
        if match := pattern.match(text):
            file = masked(match["file"]).replace("\\", "/")  # So that a library is known on Windows too.
            return StackFrame(file, int(match["line"]), match["function"] or "<module>")
    if match := _UNNUMBERED_FRAME.match(text):
        function = "<module>" if match["function"].startswith("<cell line") else match["function"]
        return StackFrame(masked(match["file"]), 0, function)
    return None


def _once(text: str) -> str:
    """Undoes the doubling of an exception that several ranks printed at once, as in `KeyErrorKeyError: : 33`."""
    doubled = _DOUBLED.match(text)
    if doubled is None:
        return text
    message = doubled["message"]
    repeats = len(doubled["types"]) // len(doubled["type"])
    one = message[: len(message) // repeats]
    return f"{doubled['type']}: {one if one * repeats == message else message}"


def _exception_in(text: str, traceback: _Traceback | None) -> JobError | None:
    """Returns the exception that a line names. With no traceback above it, only one for memory counts."""
    match = _EXCEPTION.match(_once(text))
    if match is None:
        return None
    name = match["type"]
    message = match["message"] or ""
    is_usual = bool(_USUAL_TYPE.search(name))
    out_of_memory = is_usual and bool(_OUT_OF_MEMORY.search(f"{name}: {message}"))
    if traceback is None or not (traceback.frames or traceback.headers):
        is_exception = out_of_memory and name != "Error"
    else:
        could_be_one = match["module"] or _TWO_WORDS.match(name)
        is_exception = is_usual or bool(traceback.in_frame and traceback.headers and could_be_one)
    if not is_exception:
        return None
    message = masked(message)
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[:_LONGEST_MESSAGE]}…"
    return JobError(name, message, out_of_memory=out_of_memory)
