"""Lays the Overview out: the verdict, then as many panels as the terminal has room for, then the notes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tmon import coverage, pace, verdict
from tmon.events import Metric
from tmon.finding_groups import grouped
from tmon.names import tensor_kind
from tmon.store.ranks import Rank
from tmon.store.tensor_set import default_stat
from tmon.tables.epochs import runs_table
from tmon.tables.heat_map import HeatMap, against_parts
from tmon.tables.stacks import stalled_lines
from tmon.tables.table import Table
from tmon.wording import printable

from .. import heat_grid, step_bars
from ..boxes import box, shares_of, side_by_side
from ..paced import Paced
from ..session import Session
from ..table_lines import table_lines
from ..text import Line, cut, fitted, line, plain, wrapped
from . import facts
from .chart_panels import ChartPanel, ChartPanels
from .headline import headline, others

_TALLEST_CHART = 14
_SMALL_WIDTH, _SMALL_HEIGHT, _LEAST_HEIGHT = 32, 7, 4
_WIDE = 120
_MOST_TENSORS_MAPPED = 20_000
_REST = 200


class Dashboard:
    """Draws a session. It keeps the heat map, which is slow to work out, between drawings."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._charts = ChartPanels()
        self._ranking: Paced[Table] = Paced(_REST)
        self._heat: Paced[HeatMap] = Paced(_REST)

    def lines(self, width: int, height: int) -> list[Line]:
        session = self._session
        run, rank = session.run, session.rank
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
        lead = session.run.rank(session.rank)
        lead = lead if lead is not None and lead.latest is not None else None
        roomy = width >= _WIDE and room >= 2 * _TALLEST_CHART
        text_panels = self._text_panels(lead, width) if roomy and lead else []
        runs = len(session.run.metrics.runs()) if lead is None and len(session.run.metrics.runs()) > 1 else 0
        for_charts = room - len(text_panels) - (min(runs + 3, max(6, room // 3)) if runs else 0)
        # Figures that get no chart go into a line of text, which in turn takes a row from the charts.
        text: list[Line] = []
        for _ in range(2):
            layout = _ChartLayout(charts, width, for_charts - len(text))
            text = self._text(lead, layout.shown, has_findings, bool(text_panels), width)
        layout = _ChartLayout(charts, width, for_charts - len(text))
        drawn = layout.draw(session.log_scale)
        spare = room - len(drawn) - len(text_panels) - len(text)
        layers = [] if runs else self._layers(width, spare)
        text_panels += self._runs(width, spare) if runs else []
        return [*(drawn or ([] if layers else [line()])), *text_panels, *layers, *text][: max(0, room)]

    def _text(
        self,
        lead: Rank | None,
        charted: Sequence[ChartPanel],
        has_findings: bool,
        has_panels: bool,
        width: int,
    ) -> list[Line]:
        run, rank = self._session.run, self._session.rank
        if lead is None:
            return [*facts.in_rows(facts.load(run, True), width), *facts.of_files(run, width)]
        phases, figures = step_bars.phases_in_a_line(lead, width), facts.of_steps(lead)
        load = [facts.throughput(run, lead), *facts.load(run, ("", "memory_bytes") not in figures)]
        for key in (*(panel.figure for panel in charted), ("", "seconds") if phases else None):
            if key is not None:
                figures.pop(key, None)
        rows = facts.in_rows([*figures.values(), *load], width)
        about = [facts.model(run, rank), coverage.how_often(run, rank)]
        about += [coverage.checked(run, rank)] if has_findings and coverage.checks(run, rank) else []
        sentences = [
            row for text in about for row in wrapped(text, width, "" if text is about[0] else "faint")
        ]
        return [*([phases] if phases and not has_panels else []), *rows, *facts.in_rows(sentences, width)]

    def _text_panels(self, lead: Rank, width: int) -> list[Line]:
        run = self._session.run
        memory = pace.memory_parts(run, self._session.rank)
        panels: list[tuple[str, Callable[[int], list[Line]]]] = [
            ("a step's phases: now, and over the run", lambda room: step_bars.phase_rows(lead, room)),
            ("by rank", lambda room: step_bars.rank_rows(run.ranks, room, 5)),
            ("what memory holds", lambda room: step_bars.memory_rows(memory, room)),
        ]
        panels = [panel for panel in panels if panel[1](width)]
        return side_by_side(
            *(
                box(line(title, "strong"), [[(" ", ""), *row] for row in body(wide - 4)], wide, _SMALL_HEIGHT)
                for (title, body), wide in zip(panels, shares_of(width, len(panels)))
            )
        )

    def _runs(self, width: int, height: int) -> list[Line]:
        run = self._session.run
        version = run.version(Metric), len(run.facts)
        table = self._ranking.get((id(run), run.loading is None), version, lambda: runs_table(run))
        if height < 4:
            return []
        body = table_lines(table, table.keys[: height - 3], width - 2)
        more = f"  the best {len(body) - 1}; 5 has them all" * (len(table.keys) >= len(body))
        return box([(f"{len(table.keys):,} runs", "strong"), (more, "faint")], body, width, len(body) + 2)

    def _layers(self, width: int, height: int) -> list[Line]:
        """The parts whose outputs and gradients differ most between blocks."""
        heat = self._heat_map() if height >= 6 else None
        if heat is None or len(heat.blocks) < 3:
            return []
        oddness = [max(cell.oddness for cell in row if cell) for row in heat.rows]
        rows = sorted(sorted(range(len(oddness)), key=lambda y: -oddness[y])[: height - 3])
        title = [
            line("layer by layer", "strong"),
            line(
                f"{default_stat(self._session.tensors).replace('_', ' ')} against the other blocks", "faint"
            ),
            heat_grid.key_line(),
        ]
        body = heat_grid.grid(heat, rows, width - 2)
        return box(fitted(list(zip((0, 2, 1), title)), width - 4), body, width, len(body) + 2)

    def _heat_map(self) -> HeatMap:
        session = self._session

        def make() -> HeatMap:
            tensors = session.tensors
            names = tensors.names() if len(tensors.names()) <= _MOST_TENSORS_MAPPED else []
            # Biases and norms differ from block to block in any healthy model. Checkpoints hold nothing else.
            flowing = [name for name in names if tensor_kind(name) in ("output", "grad", "param_grad")]
            return against_parts(tensors, flowing or names, default_stat(tensors))

        choices = id(session.run), session.rank, session.file, session.run.loading is None
        return self._heat.get(choices, session.tensors_version, make)

    def _notes(self, said: str, width: int, most: int) -> list[Line]:
        # How epochs are counted is told on their own screen.
        of_epochs = [text for (_, topic), text in self._session.run.notes.items() if topic == "epoch"]
        notes = [
            note
            for note in (*self._session.troubles(), *verdict.caveats(self._session.run))
            if note not in said and note not in of_epochs
        ]
        rows = [row for note in notes for row in wrapped(f"· {note}", width, indent="  ")]
        return rows if len(rows) <= most else [*rows[: most - 1], line("· There is more: press i.", "faint")]


class _ChartLayout:
    """The first chart is large. The others fill a grid to its right, and then a row below."""

    def __init__(self, charts: Sequence[ChartPanel], width: int, room: int) -> None:
        self._width, self._height = width, min(room, _TALLEST_CHART)
        charts = charts if room >= _LEAST_HEIGHT + 1 else []
        columns = 0 if width < 2 * _SMALL_WIDTH + 10 else 1 if width < _WIDE + 30 else 2
        self._rows = min(3 if columns == 1 else 2, self._height // _LEAST_HEIGHT)
        beside = 1 + columns * self._rows
        below = width // (_SMALL_WIDTH + 8) if room >= _TALLEST_CHART + _SMALL_HEIGHT else 0
        self._beside, self._below = charts[1:beside], charts[beside : beside + below]
        self.shown = [*charts[:1], *self._beside, *self._below]

    def draw(self, log: bool | None) -> list[Line]:
        if not self.shown:
            return []
        small = max(_SMALL_WIDTH, self._width // 4)
        stacks = [self._beside[at : at + self._rows] for at in range(0, len(self._beside), self._rows)]
        columns = [self.shown[0].draw(self._width - small * len(stacks), self._height, log)]
        for stack in stacks:
            heights = shares_of(self._height, len(stack))
            columns.append(
                [row for panel, tall in zip(stack, heights) for row in panel.draw(small, tall, log)]
            )
        widths = shares_of(self._width, len(self._below))
        below = (panel.draw(wide, _SMALL_HEIGHT, log) for panel, wide in zip(self._below, widths))
        return [*side_by_side(*columns), *side_by_side(*below)]
