"""Finds functions in a running process, from the dynamic symbols of what it has mapped."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import BinaryIO

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.hash import ELFHashSection, GNUHashSection

from .process import Mapping, mappings

_HOLDERS = {
    "mmap": re.compile(r"libc[.-]|ld-musl"),
    "Py_AddPendingCall": re.compile(r"libpython3\.\d"),
    "PyRun_SimpleString": re.compile(r"libpython3\.\d"),
}


def addresses(pid: int) -> dict[str, int]:
    """Raises LookupError with the name of one that cannot be found."""
    executable = os.readlink(f"/proc/{pid}/exe")
    starts = [mapping for mapping in mappings(pid) if mapping.offset == 0]
    found = {}
    for name, holder in _HOLDERS.items():
        # The executable's own copy is the one that runs, where an extension has also loaded libpython.
        candidates = [m for m in starts if m.path == executable][:1] if name != "mmap" else []
        candidates += [m for m in starts if holder.match(os.path.basename(m.path))]
        address = next(
            filter(None, (_address(pid, mapping, executable, name) for mapping in candidates)), None
        )
        if address is None:
            raise LookupError(name)
        found[name] = address
    return found


def _address(pid: int, mapping: Mapping, executable: str, name: str) -> int | None:
    for path in _ways_to(pid, mapping, executable):
        try:
            with open(path, "rb") as file:
                return _look_up(file, mapping.start, name)
        except (OSError, ELFError):
            continue
    return None


def _ways_to(pid: int, mapping: Mapping, executable: str) -> Iterator[str]:
    """Never by a path whose file has been replaced since: its addresses would be wrong."""
    if mapping.path == executable:
        yield f"/proc/{pid}/exe"
    yield f"/proc/{pid}/map_files/{mapping.start:x}-{mapping.end:x}"
    if not mapping.path.endswith(" (deleted)"):
        yield f"/proc/{pid}/root{mapping.path}"


def _look_up(file: BinaryIO, start: int, name: str) -> int | None:
    elf = ELFFile(file)
    if elf["e_machine"] != "EM_X86_64" or elf.elfclass != 64:
        return None
    lowest = min(segment["p_vaddr"] for segment in elf.iter_segments("PT_LOAD")) & ~0xFFF
    for section in elf.iter_sections():
        symbol = section.get_symbol(name) if isinstance(section, GNUHashSection | ELFHashSection) else None
        if (
            symbol is not None
            and symbol["st_shndx"] != "SHN_UNDEF"
            and symbol["st_info"]["type"] == "STT_FUNC"
        ):
            return int(start - lowest + symbol["st_value"])
    return None
