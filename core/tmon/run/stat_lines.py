"""Parses the lines of a diagnostics file. The index keeps them as text, and parses those that are asked for."""

from __future__ import annotations

import re

from ..events.diagnostics import StatLine

# This pattern is lax, since the reader has already checked the text.
STAT = re.compile(
    r" dim=(\d+), size=([\d.]+), ([a-z-]+) (percentiles: |)\[([^\]]*)\]"
    r"(?:, norm=([^,\s]+)|)(?:, mean=([^,]+), rms=(\S+)|)"
)
_SCALAR = re.compile(r" (bin-boundaries|rel_grad|grad_conf)=\[([^\]]*)\]")
OLD_STATS = {"mean-abs": "abs", "pos-ratio": "positive"}


def stat_lines(block: str, path: str, first_line: int) -> list[StatLine]:
    lines = []
    for number, line in enumerate(block.split("\n"), first_line):
        source = f"{path}:{number}"
        text = line[line.find("module=") :].rstrip()
        if match := STAT.search(text):
            dim, size, stat, percentiles, values, *totals = match.groups()
            norm, mean, rms = (float(total) if total else None for total in totals)
            stat = OLD_STATS.get(stat, stat)
            lines.append(
                StatLine(
                    int(dim),
                    size,
                    stat,
                    parse_vector(values),
                    bool(percentiles),
                    mean,
                    rms,
                    norm,
                    source,
                    text,
                )
            )
        else:
            for stat, values in _SCALAR.findall(text):
                vector = parse_vector(values)
                lines.append(
                    StatLine(None, str(len(vector)), stat, vector, False, None, None, None, source, text)
                )
    return lines


def parse_vector(values: str) -> tuple[float, ...]:
    return tuple(map(float, values.split()))
