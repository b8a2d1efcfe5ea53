"""The words for how a job ended, which are the same whether its probe or its log tells of it."""

from __future__ import annotations

import re
import signal

from ...events import Ended

LAUNCH_BLOCKING = "CUDA_LAUNCH_BLOCKING=1 shows which call caused it."
_STOPS = {signal.SIGINT: "Ctrl-C", signal.SIGTERM: "SIGTERM"}
_STOPPING_ERRORS = {"KeyboardInterrupt": signal.SIGINT, "SIGTERMException": signal.SIGTERM}
_DEVICE_FAULT = re.compile(r"(CUDA|HIP) error|device-side assert")
KILLED = "That is usually the kernel's out-of-memory killer, or a scheduler: see `dmesg` or `sacct`."
_CRASHED = "That is a fault in native code."
_WARNED = "A scheduler may send that ahead of its time limit, and the job has no handler for it."
BY_SIGNAL: dict[int | None, str] = {
    **dict.fromkeys((signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE), _CRASHED),
    **dict.fromkeys((signal.SIGUSR1, signal.SIGUSR2), _WARNED),
    signal.SIGKILL: KILLED,
    signal.SIGXCPU: "It has used up its limit of CPU time.",
    signal.SIGBUS: "That is often a full /dev/shm, or a mapped file that has been cut short.",
    signal.SIGHUP: "Its terminal was closed. Start it under tmux or nohup.",
}


def describe(ended: Ended, place: str) -> tuple[str, str]:
    """Returns how and where the job ended, and what to do about it. `place` follows the verb."""
    error = ended.error
    if request := stop(ended):
        return f"The job was stopped by {request}{place}", ""
    if error is None:
        return f"The job {ended.how}{place}", ""
    if error.out_of_memory:
        return f"The job ran out of memory{place}", ""
    what = ended.how if error.type == "SystemExit" else f"ended with {error.type}"
    seen = f"The job {what}{place}" + (f": {error.message}" if error.message else "")
    is_device_fault = _DEVICE_FAULT.search(error.message)
    return seen, f"A GPU reports faults late: {LAUNCH_BLOCKING}" if is_device_fault else ""


def sentence(text: str) -> str:
    """Adds a full stop to text that may be the job's own, and may have one."""
    return text if text.endswith((".", "?", "!")) else f"{text}."


def stop(ended: Ended) -> str | None:
    """Returns `Ctrl-C` or `SIGTERM` if the job was stopped on request, and otherwise None."""
    from_error = _STOPPING_ERRORS.get(ended.error.type) if ended.error else None
    from_code = (ended.code or 0) - 128  # Shells, and jobs that copy them, exit with 128 plus the signal.
    numbers = ended.signal, from_error, from_code
    return next((name for number, name in _STOPS.items() if number in numbers), None)
