"""Where a step's time and the model's memory go, as bars."""

from __future__ import annotations

from collections.abc import Mapping

from tmon.common.wording import short_time, size
from tmon.report import pace
from tmon.report.tables.spark import BLOCKS, bar
from tmon.run.curves import PHASE_FIELDS
from tmon.run.ranks import Rank

from .text import Line, fitted, length, line

_TONES = {
    "data": "second",
    "generate": "strong",
    "forward": "accent",
    "backward": "blue",
    "optimizer": "green",
    "other": "faint",
}
_LETTERS = {"data": "d", "generate": "g", "forward": "f", "backward": "b", "optimizer": "o", "other": "."}
_BEFORE_BACKWARD = ("data", "generate", "forward")


def gauge(share: float, width: int, tone: str) -> Line:
    filled = bar(share, width)
    return [(filled, tone), ("·" * (width - len(filled)), "faint")]


def phases_in_a_line(rank: Rank, width: int, head: Line | None = None) -> Line:
    """The step's phases as one line, after `head` or the mean step's time. Empty if they were not measured."""
    phases = pace.phase_seconds(rank)
    total = sum(phases.values())
    if not total:
        return []
    shares = {phase: seconds / total for phase, seconds in phases.items() if seconds / total >= 0.02}
    head = head or [("mean step ", "faint"), (short_time(total), "strong")]
    labels = {phase: [(f"{phase} ", "faint"), (f"{share:.0%}", "")] for phase, share in shares.items()}
    room = min(40, width - length(head) - sum(length(label) + 3 for label in labels.values()))
    bars = {phase: f" {'■' * int(share * room)}".rstrip() for phase, share in shares.items()}
    by_share = sorted(shares, key=lambda phase: -shares[phase])  # The smallest is the first to be left out.
    items = [(1 + by_share.index(phase), [*labels[phase], (bars[phase], _TONES[phase])]) for phase in shares]
    return fitted([(0, head), *items], width)


def phase_rows(rank: Rank, width: int) -> list[Line]:
    """A bar for each phase's share of the recent steps, and beside it the phase's time over the whole run."""
    phases = pace.phase_seconds(rank)
    total = sum(phases.values())
    if not total:
        return []
    bar_width = min(24, (width - 25) // 2)
    histories = {phase: _history(rank, phase, width - 25 - bar_width) for phase in phases}
    # One scale for all, which a single slow step, such as the first, does not flatten.
    tops = sorted(max(moment) for moment in zip(*histories.values()))
    top = (tops[-1 - len(tops) // 16] if tops else 0.0) or 1.0
    return [
        [
            (f"{phase:<10}", "faint"),
            (f"{short_time(seconds):>8} {seconds / total:4.0%} ", ""),
            *gauge(seconds / total, bar_width, _TONES[phase]),
            (" ", ""),
            ("".join(BLOCKS[min(6, int(value / top * 7))] for value in histories[phase]), _TONES[phase]),
        ]
        for phase, seconds in phases.items()
    ]


def _history(rank: Rank, phase: str, width: int) -> list[float]:
    series = rank.curves.of(PHASE_FIELDS[phase])
    values: list[float] = []
    for mean in series.means(min(width, len(series))) if len(series) else [0.0] * width:
        values.append(mean if mean is not None else values[-1] if values else 0.0)
    return values


def rank_rows(ranks: Mapping[int, Rank], width: int, most: int) -> list[Line]:
    """Each rank's step, a letter for each phase. Ranks wait for each other, so the slow one's backward is short."""
    timed = {number: phases for number, rank in sorted(ranks.items()) if (phases := pace.phase_seconds(rank))}
    if len(timed) < 2:
        return []
    shown = list(timed)
    # Those that reach backward last hold up the others. The quickest is for comparison.
    if len(shown) > most:
        by_delay = sorted(
            timed, key=lambda number: sum(timed[number].get(phase, 0.0) for phase in _BEFORE_BACKWARD)
        )
        shown = [*by_delay[:-most:-1], by_delay[0]]
    cell_s = (max(sum(timed[number].values()) for number in shown) or 1.0) / (width - 19)
    rows = []
    for number in shown:
        row = [(f"{f'rank {number}':<10}", "faint"), (f"{short_time(sum(timed[number].values())):>8} ", "")]
        elapsed = 0.0
        for phase, seconds in timed[number].items():
            cells = round((elapsed + seconds) / cell_s) - round(elapsed / cell_s)
            row.append((_LETTERS[phase] * cells, f"{_TONES[phase]} cursor"))
            elapsed += seconds
        rows.append(row)
    return rows


def memory_rows(parts: Mapping[str, int], width: int) -> list[Line]:
    total = sum(parts.values()) or 1
    return [
        [
            (f"{name:<12}", "faint"),
            (f"{size(count):>7} {count / total:4.0%} ", ""),
            *gauge(count / total, width - 25, "accent"),
        ]
        for name, count in parts.items()
    ]


def memory_in_a_line(parts: Mapping[str, int], width: int) -> Line:
    items = [[(f"{name} ", "faint"), (size(count), "")] for name, count in parts.items()]
    return fitted([(1, line("memory", "strong")), *((0, item) for item in items)], width) if parts else []
