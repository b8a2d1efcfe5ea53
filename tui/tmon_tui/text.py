"""Lines of toned text: what every widget draws. It is never markup, so a job's text stays text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from rich.cells import cell_len, set_cell_size

from tmon.common.wording import printable

Span = tuple[str, str]  # Text, and its tones with spaces between.
Line = list[Span]


def line(text: str = "", tone: str = "") -> Line:
    return [(text, tone)]


def plain(spans: Line) -> str:
    return "".join(text for text, _ in spans)


def length(spans: Line) -> int:
    return cell_len(printable(plain(spans)))


def exactly(spans: Line, width: int) -> Line:
    """Returns the line, cut or padded to this width."""
    spare = width - length(spans)
    if spare >= 0:
        return [*spans, (" " * spare, "")]
    kept: Line = []
    for text, tone in spans:
        if width > 0:
            kept.append((set_cell_size(text := printable(text), min(width, cell_len(text))), tone))
            width -= cell_len(text)
    return kept


def wrapped(text: str, width: int, tone: str = "", indent: str = "", most: int | None = None) -> list[Line]:
    rows = [
        row
        for part in text.split("\n")
        for row in textwrap.wrap(
            printable(part), max(10, width), subsequent_indent=indent, break_on_hyphens=False
        )
    ]
    if most is not None and len(rows) > most:
        rows[most - 1 :] = [cut(" ".join(rows[most - 1 :]), width)]
    return [line(row, tone) for row in rows]


def cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, max(0, width - 1)) + "…"


def shorten(name: str, width: int) -> str:
    """Abbreviates a dotted name's words, outermost first, for where the names beside it are not known.

    Numbers tell layers apart, so they stay, and so does each part of a word such as `lora_A` or `q_proj`.
    """
    if cell_len(name) <= width:
        return name
    indent = name[: len(name) - len(name.lstrip())]
    parts = name.lstrip().split(".")
    for letters in (3, 1):
        for i, part in enumerate(parts[:-2]):
            stem = part.rstrip("0123456789")
            parts[i] = "_".join(piece[:letters] for piece in stem.split("_")) + part[len(stem) :]
            if cell_len(name := indent + ".".join(parts)) <= width:
                return name
    head = (width - 1) // 3
    return set_cell_size(name, head) + "…" + set_cell_size(name[::-1], max(0, width - 1 - head))[::-1]


def without_wrappers(name: str, width: int, kept_words: int = 2) -> str:
    """A dotted name that loses its first words, up to those that are numbered, before any is abbreviated."""
    words = name.split(".")
    for start in range(len(words) - kept_words + 1):
        name = ("…" if start else "") + ".".join(words[start:])
        if cell_len(name) <= width or any(map(str.isdigit, "".join(words[start : start + 2]))):
            break
    return shorten(name, width)


def padded(text: str, width: int, right: bool = False) -> str:
    gap = " " * (width - cell_len(text))
    return gap + text if right else text + gap


def fitted(items: list[tuple[int, Line]], width: int, gap: str = "  ") -> Line:
    """Joins the items, leaving out those with the highest numbers until the rest fit."""
    kept = [item for item in items if plain(item[1])]
    while len(kept) > 1 and sum(length(spans) + len(gap) for _, spans in kept) - len(gap) > width:
        kept.remove(max(reversed(kept), key=lambda item: item[0]))
    return [span for i, (_, spans) in enumerate(kept) for span in ([(gap, "")] if i else []) + spans]


def in_rows(items: Iterable[Line], width: int, gap: str = "   ") -> list[Line]:
    """Lays out items, as many to a row as fit."""
    rows: list[Line] = []
    for item in filter(None, items):
        if rows and length(rows[-1]) + len(gap) + length(item) <= width:
            rows[-1] += [(gap, ""), *item]
        else:
            rows.append(list(item))
    return rows
