"""Lays the Overview out: the verdict, then as many panels as the terminal has room for, then the notes."""

from __future__ import annotations

from collections.abc import Sequence

from tmon.common.wording import printable
from tmon.report import coverage, verdict
from tmon.report.finding_groups import grouped
from tmon.report.tables.stacks import stalled_lines
from tmon.run.ranks import Rank

from .. import step_bars
from ..boxes import box
from ..session import Session
from ..text import Line, cut, in_rows, line, plain, wrapped
from . import facts
from .chart_layout import TALLEST_CHART, ChartLayout
from .chart_panels import ChartPanel, ChartPanels
from .compared_curves import compared_runs
from .headline import headline, others
from .table_panels import TablePanels

_WIDE = 120
_MIN_FOR_RUNS = 7


class Dashboard:
    """Draws a session, and keeps what is slow to work out from one drawing to the next."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._charts = ChartPanels()
        self._tables = TablePanels(session)

    def lines(self, width: int, height: int) -> list[Line]:
        session = self._session
        run = session.run
        rank = session.rank
        serious = [group for group in grouped(session.findings()) if group.serious]
        top = headline(run, serious, rank, session.now, width)
        charts = self._charts.of(run, rank, [group.worst for group in serious])
        stack = stalled_lines(run, max(4, height // 3))
        top += others(serious[1:], max(2, height // (8 if charts or stack else 2)), width)
        notes = self._notes(" ".join(map(plain, top)), width, max(2, height // (6 if charts else 3)))
        if stack:
            body = [line(f" {cut(printable(text), width - 3)}", tone) for text, tone in stack]
            tall = min(len(body) + 2, height - len(top) - 2)
            top += box(line("where it is waiting", "strong"), body, width, tall)
        room = height - len(top) - len(notes)
        middle = self._panels(charts, bool(serious), width, room)
        return [*top, *middle, *notes][:height]

    def _panels(self, charts: list[ChartPanel], has_findings: bool, width: int, room: int) -> list[Line]:
        session = self._session
        tables = self._tables
        process = session.run.rank(session.rank)
        process = process if process is not None and process.latest is not None else None
        if compared_runs(session.run):  # Figures of the first run alone would pass for those of all.
            process = None
        bars = tables.bars(process, width) if process and width >= _WIDE and room >= 2 * TALLEST_CHART else []
        ranks_runs = process is None and len(session.run.metrics.runs()) > 1
        runs = tables.runs(width, max(_MIN_FOR_RUNS, room // 3)) if ranks_runs else []
        # Figures that get no chart go into a line of text, which in turn takes a row from the charts.
        text: list[Line] = []
        for _ in range(3):
            layout = ChartLayout(charts, width, room - len(bars) - len(runs) - len(text))
            before = text
            text = self._text(process, layout.shown, has_findings, bool(bars), width)
            if len(text) <= len(before):
                break
        lines = [*layout.draw(session.log_scale), *bars]
        panels = [tables.runs] if ranks_runs else []
        for panel in (*panels, tables.layers, tables.epochs):
            lines += panel(width, room - len(lines) - len(text))
        return [*(lines or [line()]), *text][: max(0, room)]

    def _text(
        self,
        process: Rank | None,
        charted: Sequence[ChartPanel],
        has_findings: bool,
        has_panels: bool,
        width: int,
    ) -> list[Line]:
        run = self._session.run
        rank = self._session.rank
        if process is None:
            return [*in_rows(facts.load(run, True), width), *facts.of_files(run, width)]
        phases = step_bars.phases_in_a_line(process, width)
        figures = facts.of_steps(run, rank)
        load = [facts.throughput(run, process), facts.flop_rates(process)]
        load += facts.load(run, ("", "memory_bytes") not in figures)
        for key in (*(panel.figure for panel in charted), ("", "seconds") if phases else None):
            if key is not None:
                figures.pop(key, None)
        rows = in_rows([*figures.values(), *load], width)
        about = [facts.model(run, rank), coverage.how_often(run, rank)]
        about += [coverage.checked(run, rank)] if has_findings and coverage.checks(run, rank) else []
        sentences = [
            row for at, text in enumerate(about) for row in wrapped(text, width, "faint" if at else "")
        ]
        return [*([phases] if phases and not has_panels else []), *rows, *in_rows(sentences, width)]

    def _notes(self, said: str, width: int, most: int) -> list[Line]:
        # How epochs are counted is told on their own screen, and why a check cannot see under `i`.
        run = self._session.run
        elsewhere = [text for (_, topic), text in run.notes.items() if topic == "epoch"]
        elsewhere += [check.remark for check in coverage.checks(run, None)]
        notes = [
            note
            for note in (*self._session.troubles(), *verdict.caveats(run))
            if note not in said and note not in elsewhere
        ]
        rows = [row for note in notes for row in wrapped(f"· {note}", width, indent="  ")]
        return rows if len(rows) <= most else [*rows[: most - 1], line("· There is more: press i.", "faint")]
