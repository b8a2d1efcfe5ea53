"""How a process of a job ended, or why tmon stopped watching it."""

from __future__ import annotations

import dataclasses
import enum
import re
import signal

from .base import ProbeEvent
from .declaring import value_class
from .files import Unreadable
from .stacks import StackFrame


class Ending(str, enum.Enum):
    """Why nothing more will come from a process."""

    # The process is gone.
    EXITED = "exited"
    RAISED = "raised"  # An exception that nothing caught.
    KILLED = "killed"  # By a signal.
    VANISHED = "vanished"  # It had no chance to say how, as under SIGKILL.
    SILENT = "silent"  # Its recording has stopped, and it ran where we cannot look for it.
    # The process may go on, unwatched.
    RELEASED = "released"  # The probe had done all that it was asked.
    PROBE_FAULT = "probe_fault"
    PROBE_LOST = "probe_lost"
    VIEWER_LEFT = "viewer_left"
    UNRECORDED = "unrecorded"  # Its recording stops early, for a reason that need not be the job's.


_DETACHED = {
    Ending.RELEASED: "is no longer being watched",
    Ending.PROBE_FAULT: "is no longer being watched, after a fault in the probe",
    Ending.PROBE_LOST: "has lost its probe",
    Ending.VIEWER_LEFT: "went on after the viewer left",
    Ending.UNRECORDED: "was not recorded to its end",
}
_LOST_A_PEER = re.compile(
    r"(closed|reset) by (remote )?peer|remote process exited|Broken pipe|Socket Timeout|communicator was aborted"
    r"|Timed out waiting \d+ms for|NCCL error|watchdog thread terminated",
    re.IGNORECASE,
)
_CALL = re.compile(r'^  File "(.*)", line (\d+) in (.*)\n', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(000[0-9a-f]{5}))")


@value_class
class Holding:
    """A part of the memory that was in use when it ran out."""

    what: str
    size_bytes: int


@value_class
class JobError:
    """The exception that ended a process. For a call of `sys.exit`, the one being handled, or else SystemExit."""

    type: str
    message: str = ""
    frames: tuple[StackFrame, ...] = ()  # Innermost first.
    out_of_memory: bool = False
    holdings: tuple[Holding, ...] = ()  # Largest first.

    @property
    def lost_a_peer(self) -> bool:
        """Whether it says only that another rank has stopped answering."""
        return bool(_LOST_A_PEER.search(self.message))

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


@value_class
class Ended(ProbeEvent):
    """A process has ended, or is no longer watched. A second one may follow, with its exit code or its signal."""

    rank: int
    time: float  # 0 where it is not known.
    cause: Ending
    code: int | None = None
    signal: int | None = None  # The one that killed it, or whose handler made it exit.
    error: JobError | None = None
    released: tuple[str, ...] = ()  # The requests that are finished. The probe starts anew for any other.
    traceback: str | None = None  # Of the thread that a fault struck, as Python's faulthandler prints it.

    @property
    def frames(self) -> tuple[StackFrame, ...]:
        """Where it ended, innermost first. Empty if that is not known."""
        if self.error is not None:
            return self.error.frames
        text = _ESCAPE.sub(lambda code: chr(int(code[code.lastindex or 0], 16)), self.traceback or "")
        return tuple(StackFrame(file, int(line), function) for file, line, function in _CALL.findall(text))

    @property
    def detached(self) -> bool:
        """Whether the process may go on, unwatched."""
        return self.cause in _DETACHED

    @property
    def signal_name(self) -> str:
        return next((each.name for each in signal.Signals if each == self.signal), f"signal {self.signal}")

    @property
    def how(self) -> str:
        """Completes "The job ...". It is for people: code looks at the fields."""
        match self.cause:
            case Ending.EXITED:
                return "exited" if self.code is None else f"exited with code {self.code}"
            case Ending.RAISED:
                return f"ended with {self.error or 'an exception'}".rstrip(".")
            case Ending.KILLED:
                return f"was killed by {self.signal_name}"
            case Ending.VANISHED:
                return "vanished with no last word"
            case Ending.SILENT:
                return "fell silent with no last word"
        return _DETACHED[self.cause]

    def after(self, earlier: Ended | None) -> Ended:
        """Merges this ending with an earlier one of the same process.

        Python's exit handler sends the earlier one, which has any exception. This one has the exit code or the signal.
        """
        if earlier is None or earlier.cause not in (Ending.EXITED, Ending.RAISED):
            return self
        if self.cause is Ending.EXITED and self.code is not None:
            if self.code == 0:  # So any exception was an old one, and was dealt with.
                return Ended(self.rank, earlier.time, Ending.EXITED, 0, earlier.signal)
            return dataclasses.replace(earlier, code=self.code)
        if self.cause is Ending.KILLED and earlier.cause is Ending.EXITED and not earlier.code:
            return dataclasses.replace(self, time=earlier.time)
        return earlier


@value_class
class Gap(Unreadable):
    """A part of a recording is damaged or missing, so what happened there was not checked."""


def exit_status(rank: int, time: float, code: int) -> Ended:
    """The ending for an exit code as `subprocess` gives it, which is negative for a signal."""
    if code < 0:
        return Ended(rank, time, Ending.KILLED, signal=-code)
    return Ended(rank, time, Ending.EXITED, code)
