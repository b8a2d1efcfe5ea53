"""Finds functions, and room for a little code, in the files that a running process has mapped."""

from __future__ import annotations

import itertools
import mmap
import os
import re
from collections.abc import Iterable, Iterator

from elftools.common.exceptions import ELFError
from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.hash import ELFHashSection, GNUHashSection

from .process import Mapping, mappings

C_LIBRARY = re.compile(r"libc[.-]|libpthread[.-]|ld-musl")
INTERPRETER = re.compile(r"libpython3\.\d")
_NEVER_UNLOADED = re.compile(r"lib(c|m|pthread|stdc\+\+|gcc_s|c10|gomp)[.-]|ld-|libpython3|libtorch")
_MAX_PLACES = 3


def addresses(pid: int, names: Iterable[str]) -> dict[str, int]:
    """The addresses of functions of Python or of the C library.

    Raises LookupError with the name of one that is not found.
    """
    found = {}
    for name in names:
        # The executable's own copy is the one that runs, where an extension has also loaded libpython.
        files = loaded(pid, INTERPRETER, executable=True) if name.startswith("Py") else loaded(pid, C_LIBRARY)
        address = next(filter(None, (_look_up(elf, base, name) for elf, base in files)), None)
        if address is None:
            raise LookupError(name)
        found[name] = address
    return found


def padding(pid: int, size: int) -> list[int]:
    """Addresses of `size` executable bytes that nothing uses: the end of the last page of a library's code."""
    code = {mapping.end for mapping in mappings(pid) if mapping.executable}
    ends = (
        base + segment["p_vaddr"] + segment["p_memsz"]
        for elf, base in loaded(pid, _NEVER_UNLOADED, executable=True)
        for segment in elf.iter_segments("PT_LOAD")
        if segment["p_flags"] & P_FLAGS.PF_X
    )
    page_ends = (end + spare for end in ends if (spare := -end % mmap.PAGESIZE) >= size)
    return [end - size for end in itertools.islice(filter(code.__contains__, page_ends), _MAX_PLACES)]


def code_of(pid: int, names: re.Pattern[str], executable: bool = False) -> list[tuple[int, int]]:
    """Returns the address ranges of the code of the libraries whose names match, and perhaps of the executable."""
    own = executable and os.readlink(f"/proc/{pid}/exe")
    return [
        (mapping.start, mapping.end)
        for mapping in mappings(pid)
        if mapping.executable and (mapping.path == own or names.match(os.path.basename(mapping.path)))
    ]


def loaded(pid: int, names: re.Pattern[str], executable: bool = False) -> Iterator[tuple[ELFFile, int]]:
    """Yields each library whose name matches, with the base that is added to its addresses.

    With `executable`, the process's executable comes first.
    """
    own = os.readlink(f"/proc/{pid}/exe")
    starts = [mapping for mapping in mappings(pid) if mapping.offset == 0]
    chosen = [mapping for mapping in starts if executable and mapping.path == own][:1]
    chosen += [mapping for mapping in starts if names.match(os.path.basename(mapping.path))]
    for mapping in chosen:
        for path in _paths_of(pid, mapping, own):
            try:
                with open(path, "rb") as file:
                    elf = ELFFile(file)
                    if elf["e_machine"] == "EM_X86_64" and elf.elfclass == 64:
                        lowest = min(segment["p_vaddr"] for segment in elf.iter_segments("PT_LOAD"))
                        yield elf, mapping.start - lowest // mmap.PAGESIZE * mmap.PAGESIZE
                break
            except (OSError, ELFError):
                continue


def _paths_of(pid: int, mapping: Mapping, executable: str) -> Iterator[str]:
    """Paths that open a mapped file. None leads to a file that has replaced it, whose addresses would be wrong."""
    if mapping.path == executable:
        yield f"/proc/{pid}/exe"
    yield f"/proc/{pid}/map_files/{mapping.start:x}-{mapping.end:x}"
    if not mapping.path.endswith(" (deleted)"):
        yield f"/proc/{pid}/root{mapping.path}"


def _look_up(elf: ELFFile, base: int, name: str) -> int | None:
    for section in elf.iter_sections():
        symbol = section.get_symbol(name) if isinstance(section, GNUHashSection | ELFHashSection) else None
        if (
            symbol is not None
            and symbol["st_shndx"] != "SHN_UNDEF"
            and symbol["st_info"]["type"] == "STT_FUNC"
        ):
            return int(base + symbol["st_value"])
    return None
