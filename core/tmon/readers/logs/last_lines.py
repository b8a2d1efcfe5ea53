"""The lines in which a scheduler, a launcher, a shell or a native library says that a process has ended."""

from __future__ import annotations

import re
import signal
from typing import NamedTuple

from ...common.masking import masked
from ...events import Ended, Ending, JobError
from ...events.endings import exit_status
from ...events.file_facts import Reporter

_SHELL_SIGNALS = {
    "Killed": signal.SIGKILL,
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Aborted": signal.SIGABRT,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Terminated": signal.SIGTERM,
    "Hangup": signal.SIGHUP,
    "User defined signal 1": signal.SIGUSR1,
    "User defined signal 2": signal.SIGUSR2,
    "CPU time limit exceeded": signal.SIGXCPU,
}
_DESCRIBED = f"(?P<described>{'|'.join(_SHELL_SIGNALS)})"
_START = r"(?:^|(?<=/s\])|(?<=/it\]))"  # Of a line, or of what follows a progress bar.
_USAGE_ERROR = 2
_CODE = r"(?P<code>-?[1-9]\d{0,2})\b"

# A line is tried against a pattern only if it holds the pattern's cue, so most logs never compile these.
_FORMS = (
    (
        "CANCELLED",
        Reporter.SCHEDULER,
        r"(?:slurmstepd\S* )?(?:error: )?\*\*\* (?:JOB|STEP) \S+ (?:ON \S+ )?CANCELLED(?: AT \S+)?"
        r"(?: DUE (?:TO|to) (?P<reason>[^*,]{1,60}?))?(?:,[^*]{0,80})? \*\*\*",
    ),
    ("PBS", Reporter.SCHEDULER, r"=>> PBS: job killed: (?P<reason>walltime)"),
    ("TERM_", Reporter.SCHEDULER, r"^(?P<reason>TERM_RUNLIMIT): job killed"),
    ("oom", Reporter.MEMORY_LIMIT, r"(?:slurmstepd\S* )?error: Detected \d+ oom[-_]kill event"),
    ("srun:", Reporter.MEMORY_LIMIT, r"srun: error: \S+ tasks? \S+ Out Of Memory"),
    (
        "memory limit",
        Reporter.MEMORY_LIMIT,
        r"slurmstepd\S* (?:error: )?.{0,40}[Ee]xceeded (?:job )?memory limit",
    ),
    ("PBS", Reporter.MEMORY_LIMIT, r"=>> PBS: job killed: v?mem"),
    ("TERM_", Reporter.MEMORY_LIMIT, r"^TERM_MEMLIMIT: job killed"),
    (
        "Watchdog",
        Reporter.WATCHDOG,
        r"(?:Rank (?P<rank>\d{1,9})\] )?Watchdog caught collective operation timeout"
        r"(?:.{0,60}?OpType=(?P<reason>\w+))?",
    ),
    ("exitcode", Reporter.LAUNCHER, rf"failed \(exitcode: {_CODE}\) local_rank"),
    ("death signal", Reporter.LAUNCHER, r"Received (?:Signals\.)?(?P<signal>\w+) death signal"),
    ("process received", Reporter.LAUNCHER, r"Main process received (?P<signal>SIG\w+), exiting"),
    ("return code", Reporter.LAUNCHER, rf"\] exits with return code = {_CODE}"),
    (
        "srun:",
        Reporter.LAUNCHER,
        rf"srun: error: \S+ tasks? \S+ (?:Exited with exit code {_CODE}|{_DESCRIBED})",
    ),
    (
        "on signal",
        Reporter.LAUNCHER,
        r"noticed that process rank (?P<rank>\d{1,9}) .{0,99}signal (?P<signal>\d\d?)",
    ),
    ("", Reporter.LAUNCHER, rf"{_START}\S+: line \d+: +\d+ {_DESCRIBED}(?: |$)"),
    ("", Reporter.LAUNCHER, rf"{_START}{_DESCRIBED}(?: \(core dumped\))?$"),
    # Lightning handles Ctrl-C itself, and prints no traceback.
    ("Detected Keyb", Reporter.PROCESS, r"Detected (?P<interrupt>KeyboardInterrupt), attempting graceful"),
    (".py: error: ", Reporter.PROCESS, r"^\S+\.py: (?P<usage>error): (?P<reason>.+)"),  # argparse
    ("Fatal Python", Reporter.PROCESS, rf"Fatal Python error: {_DESCRIBED}"),
    ("what():", Reporter.PROCESS, r"^\S{0,12} +what\(\): +(?P<what>.+)"),
)
CUES = tuple(dict.fromkeys((*(cue for cue, _, _ in _FORMS if cue), *_SHELL_SIGNALS)))

# The exceptions in which a launcher says how the process that it started has ended.
_LAUNCHER_ERRORS = ("ChildFailedError", "ProcessExitedException", "SignalException")
_LAUNCHER_FILE = re.compile(r"accelerate/commands/|torch/distributed/launch\.py")
_STATUS = re.compile(rf"(?:Signals\.|signal:? )(?P<signal>SIG\w+|\d+)|exit (?:status|code) {_CODE}")


class LastLine(NamedTuple):
    """What one such line says."""

    reporter: Reporter
    ended: Ended
    start: int = 0  # Where in the line it begins. A progress bar may stand before it.
    reason: str = ""
    rank: int | None = None


def read_last_line(line: str) -> LastLine | None:
    for cue, reporter, pattern in _FORMS:
        if cue in line and (match := re.search(pattern, line)):
            groups = match.groupdict()
            rank = int(groups["rank"]) if groups.get("rank") else None
            return LastLine(reporter, _ended(groups), match.start(), groups.get("reason") or "", rank)
    return None


def launchers_report(error: JobError, follows_a_failure: bool) -> Ended | None:
    """Returns how a child has ended, if this exception is only its launcher's report of that."""
    is_launcher = any(_LAUNCHER_FILE.search(frame.file) for frame in error.frames)
    ran_a_child = error.type == "CalledProcessError" and (is_launcher or follows_a_failure)
    if error.type not in _LAUNCHER_ERRORS and not ran_a_child:
        return None
    status = _STATUS.search(error.message)
    return _ended(status.groupdict()) if status else Ended(0, 0.0, Ending.EXITED)


def _ended(groups: dict[str, str | None]) -> Ended:
    if code := groups.get("code"):
        return exit_status(0, 0.0, int(code))
    if groups.get("usage"):
        return exit_status(0, 0.0, _USAGE_ERROR)
    if groups.get("interrupt"):
        return exit_status(0, 0.0, -signal.SIGINT)
    if described := groups.get("described"):
        return exit_status(0, 0.0, -_SHELL_SIGNALS[described])
    if name := groups.get("signal"):
        number = int(name) if name.isdigit() else signal.Signals.__members__.get(name)
        return Ended(0, 0.0, Ending.KILLED, signal=number)
    if what := groups.get("what"):
        out_of_memory = "out of memory" in what or "bad_alloc" in what
        error = JobError("a C++ exception", masked(what), out_of_memory=out_of_memory)
        return Ended(0, 0.0, Ending.RAISED, error=error)
    return Ended(0, 0.0, Ending.KILLED)
