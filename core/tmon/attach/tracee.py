"""One thread of another process, held through ptrace on x86-64."""

from __future__ import annotations

import ctypes
import errno
import os
import signal
import time
from typing import NamedTuple

_POKETEXT = 4
_CONT = 7
_GETREGS = 12
_SETREGS = 13
_DETACH = 17
_SYSCALL = 24
_GETREGSET = 0x4204
_SETREGSET = 0x4205
_SEIZE = 0x4206
_INTERRUPT = 0x4207
_GETSIGMASK = 0x420A
_SETSIGMASK = 0x420B
_NT_X86_XSTATE = 0x202
# Without it, a stop at a system call would become a fatal SIGTRAP if we died.
_TRACESYSGOOD = 1
_EVENT_STOP = 128
_WALL = 0x40000000
_WAIT_S = 2.0

_REGISTERS = (
    "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss "
    "fs_base gs_base ds es fs gs"
)
_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.restype = ctypes.c_long
_libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]


class Registers(ctypes.Structure):
    """The general registers, as the kernel's `user_regs_struct`."""

    _fields_ = [(name, ctypes.c_int64) for name in _REGISTERS.split()]

    def changed(self, **values: int) -> Registers:
        copy = Registers.from_buffer_copy(self)
        for name, value in values.items():
            setattr(copy, name, value)
        return copy


class Stop(NamedTuple):
    """Why the thread has stopped. With none of these, job control has stopped its whole process."""

    interrupted: bool  # By us.
    at_system_call: bool
    signal: int  # The one that it was about to receive, or 0.


class Tracee:
    """A seized thread. When this process ends, however it does, the kernel lets the thread go on."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._ptrace(_SEIZE, 0, _TRACESYSGOOD)

    def _ptrace(self, request: int, address: int = 0, data: object = 0) -> None:
        if _libc.ptrace(request, self._pid, address, data) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def next_stop(self) -> Stop:
        # WNOWAIT leaves a signal with the thread, which then still gets it if we die.
        options = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT | _WALL
        deadline = time.monotonic() + _WAIT_S
        while True:
            late = time.monotonic() > deadline
            if (found := os.waitid(os.P_PID, self._pid, options)) is not None:
                break
            if late:
                raise TimeoutError(errno.ETIMEDOUT, "its main thread did not respond")
            time.sleep(0.00001)
        if found.si_code != os.CLD_TRAPPED and found.si_code != os.CLD_STOPPED:
            raise ProcessLookupError(errno.ESRCH, "it ended")
        event, number = divmod(found.si_status, 256)
        at_system_call = number == signal.SIGTRAP | 0x80
        interrupted = (event, number) == (_EVENT_STOP, signal.SIGTRAP)
        return Stop(interrupted, at_system_call, 0 if event or at_system_call else number)

    def interrupt(self) -> None:
        self._ptrace(_INTERRUPT)

    def resume(self, deliver: int = 0) -> None:
        self._ptrace(_CONT, 0, deliver)

    def run_to_system_call(self) -> None:
        self._ptrace(_SYSCALL)

    def detach(self, deliver: int = 0) -> None:
        self._ptrace(_DETACH, 0, deliver)

    def registers(self) -> Registers:
        registers = Registers()
        self._ptrace(_GETREGS, 0, ctypes.byref(registers))
        return registers

    def set_registers(self, registers: Registers) -> None:
        self._ptrace(_SETREGS, 0, ctypes.byref(registers))

    def vector_state(self) -> bytes:
        """Raises OSError on a processor without XSAVE."""
        state = ctypes.create_string_buffer(1 << 15)
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(state), len(state))
        self._ptrace(_GETREGSET, _NT_X86_XSTATE, vector)
        return state.raw[: vector[1]]

    def set_vector_state(self, saved: bytes) -> None:
        state = ctypes.create_string_buffer(saved)
        self._ptrace(_SETREGSET, _NT_X86_XSTATE, (ctypes.c_size_t * 2)(ctypes.addressof(state), len(saved)))

    def signal_mask(self) -> int:
        mask = ctypes.c_int64()
        self._ptrace(_GETSIGMASK, 8, ctypes.byref(mask))
        return mask.value

    def set_signal_mask(self, mask: int) -> None:
        self._ptrace(_SETSIGMASK, 8, ctypes.byref(ctypes.c_int64(mask)))

    def read(self, address: int, count: int) -> bytes:
        with open(f"/proc/{self._pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), count, address)

    def write(self, address: int, data: bytes) -> None:
        """Writes whole words, also into code. The first goes last, so its presence shows that the write is whole."""
        for at in reversed(range(0, len(data), 8)):
            self._ptrace(_POKETEXT, address + at, int.from_bytes(data[at : at + 8], "little"))
