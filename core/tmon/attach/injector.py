"""Makes a running CPython on x86-64 queue our bootstrap, by calling Py_AddPendingCall on its main thread.

This file runs as a short child process in a session of its own, with signals blocked: an injector that
dies in the middle of a call would take the job with it. It imports nothing of tmon's.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import json
import os
import signal
import sys
import time

_CONT, _GETREGS, _SETREGS, _DETACH = 7, 12, 13, 17
_GETREGSET, _SETREGSET, _SEIZE, _INTERRUPT, _GETSIGMASK, _SETSIGMASK = (
    0x4204, 0x4205, 0x4206, 0x4207, 0x420A, 0x420B,
)  # fmt: skip
_NT_X86_XSTATE = 0x202
_EVENT_STOP = 128
_WALL = 0x40000000
_RED_ZONE = 128
_DIRECTION_FLAG = 1 << 10
_SYS_FUTEX = 202
_RESTARTS = (-512, -514, -516)  # What the kernel keeps in rax for a system call that it will restart.
_PRIVATE_ANONYMOUS, _READ_WRITE = 0x22, 3
_WAIT_S = 2.0

_REGISTERS = (
    "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss "
    "fs_base gs_base ds es fs gs"
)
_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.restype = ctypes.c_long
_libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]


class _Registers(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in _REGISTERS.split()]


class _Thread:
    """The job's main thread, while we hold it."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._running = True
        self._held_back: list[int] = []

    def _ptrace(self, request: int, address: int = 0, data: object = 0) -> None:
        if _libc.ptrace(request, self._pid, address, data) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def _next_stop(self, timeout_s: float | None = _WAIT_S) -> tuple[int, bool]:
        """The signal, and whether it is only our interrupt or a group stop."""
        deadline = time.monotonic() + (timeout_s or 0)
        while True:
            pid, status = os.waitpid(self._pid, _WALL | (os.WNOHANG if timeout_s else 0))
            if pid and not os.WIFSTOPPED(status):
                raise ProcessLookupError(errno.ESRCH, "it ended")
            if pid:
                self._running = False
                return os.WSTOPSIG(status), status >> 16 == _EVENT_STOP
            if time.monotonic() > deadline:
                raise TimeoutError(errno.ETIMEDOUT, "its main thread did not respond")
            time.sleep(0.00005)

    def _resume(self, deliver: int = 0) -> None:
        self._ptrace(_CONT, 0, deliver)
        self._running = True

    def queue(self, addresses: dict[str, int], code: bytes, wake: bool) -> None:
        self._ptrace(_SEIZE)
        self._ptrace(_INTERRUPT)
        number, ours = self._next_stop()
        while not ours:  # A signal got there first.
            self._resume(number)
            self._ptrace(_INTERRUPT)
            number, ours = self._next_stop()
        try:
            if number != signal.SIGTRAP:
                raise OSError(errno.EAGAIN, "it is stopped")
            self._queue_and_restore(addresses, code, wake)
        finally:
            self._ptrace(_DETACH)
            for number in self._held_back:
                os.kill(self._pid, number)

    def _queue_and_restore(self, addresses: dict[str, int], code: bytes, wake: bool) -> None:
        saved, mask = _Registers(), ctypes.c_uint64()
        # The vector registers too: the thread may be in the middle of a matrix product.
        xstate = ctypes.create_string_buffer(1 << 15)
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(xstate), len(xstate))
        self._ptrace(_GETREGS, 0, ctypes.byref(saved))
        self._ptrace(_GETREGSET, _NT_X86_XSTATE, vector)
        self._ptrace(_GETSIGMASK, 8, ctypes.byref(mask))
        memory = os.open(f"/proc/{self._pid}/mem", os.O_RDWR)
        try:
            # Signals that come meanwhile stay pending, with all that they carry.
            self._ptrace(_SETSIGMASK, 8, ctypes.byref(ctypes.c_uint64(~(1 << signal.SIGSEGV - 1))))
            buffer = self._call(
                saved, memory, addresses["mmap"], 0, len(code), _READ_WRITE, _PRIVATE_ANONYMOUS, -1, 0
            )
            if buffer == -1:
                raise OSError(errno.ENOMEM, "it could not map a page")
            os.pwrite(memory, code, buffer)
            if (
                self._call(
                    saved, memory, addresses["Py_AddPendingCall"], addresses["PyRun_SimpleString"], buffer
                )
                & 1
            ):
                raise OSError(errno.EBUSY, "its queue of pending calls is full")
            if wake and saved.orig_rax == _SYS_FUTEX and saved.rax in _RESTARTS:
                # Python runs pending calls when a wait on a lock is interrupted, and then waits on.
                saved.rax, saved.orig_rax = -errno.EINTR, -1
        finally:
            if self._running:
                self._ptrace(_INTERRUPT)
                self._next_stop(timeout_s=None)
            self._ptrace(_SETREGSET, _NT_X86_XSTATE, vector)
            self._ptrace(_SETREGS, 0, ctypes.byref(saved))
            self._ptrace(_SETSIGMASK, 8, ctypes.byref(mask))
            os.close(memory)

    def _call(self, saved: _Registers, memory: int, function: int, *arguments: int) -> int:
        registers = _Registers.from_buffer_copy(saved)
        for name, value in zip(("rdi", "rsi", "rdx", "rcx", "r8", "r9"), arguments):
            setattr(registers, name, value)
        registers.rsp = ((saved.rsp - 2 * _RED_ZONE) & ~15) - 8
        registers.rip, registers.rax, registers.orig_rax = function, 0, -1
        registers.eflags &= ~_DIRECTION_FLAG
        os.pwrite(memory, bytes(8), registers.rsp)  # It returns to address 0, and the fault stops it.
        self._ptrace(_SETREGS, 0, ctypes.byref(registers))
        while True:
            self._resume()
            number, group_stop = self._next_stop()
            if number == signal.SIGSEGV:
                break
            if not group_stop:
                self._held_back.append(number)
        self._ptrace(_GETREGS, 0, ctypes.byref(registers))
        if registers.rip:
            raise OSError(errno.EFAULT, "the call faulted")
        return int(registers.rax)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    order = json.loads(sys.argv[1])
    try:
        _Thread(order["pid"]).queue(order["addresses"], order["code"].encode() + b"\0", order["wake"])
    except OSError as error:
        with contextlib.suppress(OSError):
            os.write(1, json.dumps([error.errno, error.strerror]).encode())
        sys.exit(1)


if __name__ == "__main__":
    main()
