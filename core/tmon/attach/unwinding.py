"""Tells a wait of Python's own from one of C code, by unwinding the stack out of the C library.

Python runs pending calls when its wait on a lock is interrupted, and then waits on. C code may take the same
interruption for a failure.
"""

from __future__ import annotations

import contextlib

from elftools.common.exceptions import ELFError
from elftools.dwarf.callframe import FDE, RegisterRule
from elftools.elf.elffile import ELFFile

from .symbols import C_LIBRARY, INTERPRETER, code_of, loaded
from .tracee import Registers, Tracee

# As DWARF numbers them.
_RBP = 6
_RSP = 7
_DEEPEST = 8
_CALL = b"\xe8"
_CALL_THROUGH_GOT = b"\xff\x15"


class Unwinder:
    """Reads the C library's unwind tables, which takes a moment: make it before the thread is stopped."""

    def __init__(self, pid: int) -> None:
        self._interpreter = code_of(pid, INTERPRETER, executable=True)
        self._functions: list[tuple[range, int, FDE]] = []
        for elf, base in loaded(pid, C_LIBRARY):
            with contextlib.suppress(ELFError):
                self._functions += _functions(elf, base)

    def called_by_python(self, thread: Tracee, registers: Registers) -> bool:
        address = self._first_caller_outside(thread, registers)
        if not any(low <= address < high for low, high in self._interpreter):
            return False
        # An interpreter with ctypes built in makes C's calls too, but through a register.
        before = thread.read(address - 6, 2)
        return before[1:] == _CALL or before == _CALL_THROUGH_GOT

    def _first_caller_outside(self, thread: Tracee, registers: Registers) -> int:
        """The address that the C library will return to, or 0 where that cannot be told."""

        def word(address: int) -> int:
            return int.from_bytes(thread.read(address, 8), "little")

        address = int(registers.rip)
        known = {_RBP: registers.rbp, _RSP: registers.rsp}
        for _ in range(_DEEPEST):
            found = next((each for each in self._functions if address - 1 in each[0]), None)
            if found is None:
                return address
            _, base, function = found
            row = [row for row in function.get_decoded().table if base + row["pc"] < address][-1]
            if row["cfa"].reg not in known:
                break
            frame = known[row["cfa"].reg] + row["cfa"].offset
            if _RBP in row and row[_RBP].type == RegisterRule.OFFSET:
                known[_RBP] = word(frame + row[_RBP].arg)
            address = word(frame - 8)
            known[_RSP] = frame
        return 0


def _functions(elf: ELFFile, base: int) -> list[tuple[range, int, FDE]]:
    """Returns the addresses of each function of a library, with the library's base and the unwind entry."""
    tables = elf.get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)
    entries = tables.EH_CFI_entries() if tables.has_EH_CFI() else ()
    functions = []
    for entry in entries:
        if isinstance(entry, FDE):
            start = base + entry["initial_location"]
            functions.append((range(start, start + entry["address_range"]), base, entry))
    return functions
