"""The machine code through which the job's main thread queues a call, and then restores itself.

The thread is sent into it by one change of its registers, and needs nothing more from the injector. So the
injector may die at any moment: before that change the job is as it was, and after it the job finds its own
way back. A signal frame would do much the same, but `rt_sigreturn` makes the kernel forget how much is left of
an interrupted sleep.
"""

from __future__ import annotations

import struct

from .tracee import Registers

FUNCTIONS = ("__errno_location", "Py_IsInitialized", "Py_AddPendingCall", "PyRun_SimpleString")
MARK = b"tmon:x64"
_RED_ZONE = 128
_DIRECTION_FLAG = 1 << 10
_SAVED = "rax rbx rcx rdx rsi rdi rbp r8 r9 r10 r11 r12 r13 r14 r15 eflags rip".split()

# rbp points to the frame that `entering` lays out.
_ENTER = (
    "b80e000000 bf02000000 488d7528 31d2 41ba08000000 0f05"  # rt_sigprocmask(SIG_SETMASK, all, 0, 8)
    # The thread's own stack may be a small one, as in a signal handler. So it maps 128 kB, which hold
    # the vector registers at the bottom and a stack at the top.
    "b809000000 31ff be00000200 ba03000000 41ba22000000 4983c8ff 4531c9 0f05"  # mmap(0, 128 kB, ...)
    "4889c3 4885c0 784c"  # mov rbx, rax; test rax, rax; js LEAVE
    "83c8ff 83caff 480fae23"  # or eax, -1; or edx, -1; xsave64 [rbx]
    "488da300000200"  # lea rsp, [rbx + 128 kB]
    "ff5500 4989c5 448b30"  # call __errno_location; mov r13, rax; mov r14d, [rax]
    "ff5508 85c0 740b"  # call Py_IsInitialized; test eax, eax; jz past the next line
    "488b7d18 488b7520 ff5510"  # Py_AddPendingCall(PyRun_SimpleString, source)
    "45897500"  # mov [r13], r14d
    "83c8ff 83caff 480fae2b"  # or eax, -1; or edx, -1; xrstor64 [rbx]
    "4889ec"  # mov rsp, rbp
    "b80b000000 4889df be00000200 0f05"  # munmap(rbx, 128 kB)
)
_LEAVE = "b80e000000 bf02000000 488d7530 31d2 41ba08000000 0f05"  # rt_sigprocmask(SIG_SETMASK, its own, 0, 8)
_RETURN = (
    "488d6538"  # lea rsp, [rbp + 56]
    "58 5b 59 5a 5e 5f 5d 4158 4159 415a 415b 415c 415d 415e 415f 9d"  # pop each of _SAVED but the last
    "c28000"  # ret 128, which also steps back over the red zone
)

# Offsets into `image`.
_ENTER_AT = len(MARK)
LEAVE_AT = _ENTER_AT + len(bytes.fromhex(_ENTER))
RETURN_AT = LEAVE_AT + len(bytes.fromhex(_LEAVE))
_SOURCE_AT = RETURN_AT + len(bytes.fromhex(_RETURN))


def image(source: str) -> bytes:
    """What is written into the job: a mark, the machine code, and the Python source that is to run."""
    data = MARK + bytes.fromhex(_ENTER + _LEAVE + _RETURN) + source.encode() + b"\0"
    return data + bytes(-len(data) % 8)


def entering(
    address: int, functions: dict[str, int], signal_mask: int, resumed: Registers
) -> tuple[Registers, bytes]:
    """The registers that start the detour at `address`, and the frame that must lie at their rsp.

    The thread ends up with `resumed` and `signal_mask`.
    """
    words = [functions[name] for name in FUNCTIONS] + [address + _SOURCE_AT, -1, signal_mask]
    words += [getattr(resumed, name) for name in _SAVED]
    frame = struct.pack(f"<{len(words)}q", *words)
    at = resumed.rsp - _RED_ZONE - len(frame)
    flags = resumed.eflags & ~_DIRECTION_FLAG
    return resumed.changed(rip=address + _ENTER_AT, rsp=at, rbp=at, orig_rax=-1, eflags=flags), frame
