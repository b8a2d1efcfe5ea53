"""Sentences as they are printed on a terminal."""

from __future__ import annotations

import os
import textwrap

from .wording import printable


def word_wrapped(text: str, width: int) -> list[str]:
    """Breaks text into lines only at spaces, so that a path or an option stays whole."""
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)


def message_text(text: str) -> str:
    """Returns a message for standard error. On a terminal, its lines break between words.

    A command after `Try:` stays whole, so that it can be copied, and so do indented lines.
    """
    lines = f"tmon: {text}".split("\n")
    try:
        width = os.get_terminal_size(2).columns
    except OSError:
        width = 0
    return "".join(f"{part}\n" for line in lines for part in _broken(printable(line), width))


def _broken(line: str, width: int) -> list[str]:
    if not 0 < width < len(line) or line.startswith(" "):
        return [line]
    words, opening, command = line.partition("Try: ")
    parts = word_wrapped(words, width)
    return [*parts, opening + command] if command else parts
