"""Makes a running CPython on x86-64 queue some source code, by calling Py_AddPendingCall on its main thread.

It runs as a short child process in a session of its own, so that suspending the viewer never leaves the job's
thread held. The job is unharmed if it dies: see detour.py.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import select
import signal
import sys
import time
from typing import TYPE_CHECKING, NamedTuple

from . import detour, system_calls
from .tracee import Registers, Tracee

if TYPE_CHECKING:
    from .unwinding import Unwinder

_SEIZE_RETRIES_S = (0.002, 0.01, 0.05, 0.2, 0.5)
_MAX_TRIES = 200
_PLACES_THAT_SHOW_MOVEMENT = 5
_EAGER_S = 10.0
_EAGER_POLL_S = 0.0002
_POLL_S = 0.01
_RETRY_S = 0.001


class InjectorOrder(NamedTuple):
    """What the injector is to do."""

    pid: int
    source: str
    functions: dict[str, int]  # The addresses of detour.FUNCTIONS.
    places: list[int]  # Where the detour may be written.
    runtime: list[tuple[int, int]]  # Where the code of Python and of the C library begins and ends.
    wake: bool  # Also interrupt a wait on one of Python's locks, so that the source runs now.


def carry_out(order: InjectorOrder) -> None:
    """Makes the job queue the source, or raises OSError.

    The injector must exit soon afterwards, since after a failure only its exit releases the job's thread.
    """
    unwinder = None
    if order.wake and system_calls.asleep_in(order.pid) in (system_calls.FUTEX, system_calls.RESTART_SYSCALL):
        from .unwinding import Unwinder

        unwinder = Unwinder(order.pid)
    # The thread would wait for itself if we stopped it while it held the lock of the pending calls. It can hold
    # that only in Python's own code or the C library's, and not for long once it has been seen to move.
    seen = set()
    for tries_left in reversed(range(_MAX_TRIES)):
        thread, stopped = _stop(order.pid)
        seen.add(stopped.rip)
        may_hold_the_lock = stopped.orig_rax < 0 and any(
            low <= stopped.rip < high for low, high in order.runtime
        )
        if not (may_hold_the_lock and tries_left and len(seen) < _PLACES_THAT_SHOW_MOVEMENT):
            break
        thread.detach()
        time.sleep(_RETRY_S)
    _divert(thread, order, _woken(thread, stopped, unwinder))


def _stop(pid: int) -> tuple[Tracee, Registers]:
    """Stops the main thread, and returns it with the registers from which it must go on."""
    thread = _seize(pid)
    thread.interrupt()
    while (stop := thread.next_stop()).signal:  # A signal got there first.
        thread.interrupt()
        thread.resume(stop.signal)
    if not stop.interrupted:
        raise OSError(errno.EAGAIN, "it is stopped")
    stopped = system_calls.repeated(thread.registers())
    thread.set_registers(stopped)
    return thread, stopped


def _seize(pid: int) -> Tracee:
    for pause_s in _SEIZE_RETRIES_S:  # Another tmon may be holding the thread for a millisecond.
        _await_a_safe_moment(pid)
        with contextlib.suppress(PermissionError):
            return Tracee(pid)
        time.sleep(pause_s)
    raise PermissionError(errno.EPERM, "ptrace is not permitted")


def _await_a_safe_moment(pid: int) -> None:
    """Waits until stopping the thread would disturb no system call.

    This delays nothing, since the source could not run before such a call returns.
    """
    eager_until = time.monotonic() + _EAGER_S
    while not system_calls.may_stop(pid):
        if select.select([0], [], [], _EAGER_POLL_S if time.monotonic() < eager_until else _POLL_S)[0]:
            raise OSError(errno.ECANCELED, "the viewer has gone")


def _woken(thread: Tracee, stopped: Registers, unwinder: Unwinder | None) -> Registers:
    """Returns registers that interrupt the thread's wait if it is on one of Python's locks, or else `stopped`."""
    if unwinder and system_calls.waits_on_a_futex(stopped) and unwinder.called_by_python(thread, stopped):
        return system_calls.interrupted(stopped)
    return stopped


def _write_detour(thread: Tracee, order: InjectorOrder) -> int:
    """Writes the detour, unless it is there already. Another tmon's is left alone, as it may yet be run."""
    image = detour.image(order.source)
    for address in order.places:
        present = thread.read(address, len(image))
        if present == image:
            return address
        if detour.MARK not in thread.read(address & ~0xFFF, 0x1000):
            thread.write(address, image)
            return address
    raise OSError(errno.ENOSPC, "its libraries leave no room for tmon's code")


def _divert(thread: Tracee, order: InjectorOrder, stopped: Registers) -> None:
    """Sends the thread through the detour, and lets it go on from `stopped`."""
    vector_state = thread.vector_state()
    address = _write_detour(thread, order)
    resumed = system_calls.restarted(stopped)
    entering, frame = detour.entering(address, order.functions, thread.signal_mask(), resumed)
    thread.write(entering.rsp, frame)
    thread.set_registers(entering)
    thread.set_signal_mask(-1)

    # From here the thread needs no help. We follow it to its last system call all the same, to hand it back
    # to the kernel as we found it: a signal that came meanwhile then interrupts its wait, as it should.
    latest = entering
    while latest.rip != address + detour.RETURN_AT:
        thread.run_to_system_call()
        try:
            stop = thread.next_stop()
        except TimeoutError:
            if latest.orig_rax == system_calls.FUTEX:
                _abandon_call(thread, entering.changed(rip=address + detour.LEAVE_AT), vector_state)
            raise
        if not stop.at_system_call:
            thread.detach(stop.signal)
            return
        latest = thread.registers()
    thread.interrupt()
    thread.resume()
    stop = thread.next_stop()
    if thread.registers().rip == latest.rip:
        thread.set_registers(stopped)
    thread.detach(stop.signal)


def _abandon_call(thread: Tracee, leaving: Registers, vector_state: bytes) -> None:
    """Abandons the injected call, when the thread has deadlocked on the lock of the pending calls."""
    thread.interrupt()
    thread.next_stop()
    if system_calls.waits_on_a_futex(thread.registers()):
        thread.set_vector_state(vector_state)
        thread.set_registers(leaving)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        carry_out(InjectorOrder(*json.loads(sys.argv[-1])))
    except OSError as error:
        with contextlib.suppress(OSError):
            os.write(1, json.dumps([error.errno, error.strerror]).encode())
        os._exit(1)
    os._exit(0)
