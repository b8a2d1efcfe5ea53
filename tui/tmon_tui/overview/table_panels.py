"""The panels that take the room which the charts leave: bars, the runs, the layers and the latest epochs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from tmon.common.names import tensor_kind
from tmon.events import Fact, Metric
from tmon.report import pace
from tmon.report.tables.epochs import epochs_table, runs_table
from tmon.report.tables.heat_map import HeatMap, against_parts
from tmon.report.tables.table import Table
from tmon.run.ranks import Rank
from tmon.run.tensor_set import default_stat

from .. import heat_grid, step_bars
from ..boxes import box, shares_of, side_by_side
from ..charts import MOST_CURVES, Curve, told_apart
from ..paced import Paced
from ..session import Session
from ..table_lines import table_lines
from ..text import Line, fitted, line

_FRAME = 3  # The two edges, and a row of titles.
_BARS_HEIGHT = 7
_MAX_TENSORS_MAPPED = 20_000
_REST = 200


class TablePanels:
    """The Overview's tables.

    Each method gives a framed panel of at most `height` lines, or nothing if it has nothing to show.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._ranking: Paced[Table] = Paced(_REST)
        self._epochs: Paced[Table] = Paced(_REST)
        self._heat: Paced[HeatMap] = Paced(_REST)

    @property
    def _source(self) -> tuple[object, ...]:
        session = self._session
        return id(session.run), session.rank, session.file, session.run.loading is None

    def bars(self, process: Rank, width: int) -> list[Line]:
        run = self._session.run
        memory = pace.memory_parts(run, self._session.rank)
        panels: list[tuple[str, Callable[[int], list[Line]]]] = [
            ("a step's phases: now, and over the run", lambda room: step_bars.phase_rows(process, room)),
            ("by rank", lambda room: step_bars.rank_rows(run.ranks, room, _BARS_HEIGHT - 2)),
            ("memory, by what holds it", lambda room: step_bars.memory_rows(memory, room)),
        ]
        panels = [panel for panel in panels if panel[1](width)]
        height = max(_BARS_HEIGHT, len(pace.phase_seconds(process)) + 2)
        return side_by_side(
            *(
                box(line(title, "strong"), [[(" ", ""), *row] for row in body(wide - 4)], wide, height)
                for (title, body), wide in zip(panels, shares_of(width, len(panels)))
            )
        )

    def runs(self, width: int, height: int) -> list[Line]:
        """The ranking of runs, which is also the key to the charts."""
        run = self._session.run
        if height <= _FRAME:
            return []
        table = self._ranking.get(self._source, run.version(Metric, Fact), lambda: runs_table(run))
        charted = told_apart([Curve(name, ()) for name in run.metrics.runs()[:MOST_CURVES]])
        signs = {curve.name: curve.sign for curve in charted}
        keys = table.keys[: height - _FRAME]
        rows = zip([None, *keys], table_lines(table, keys, width - 4))
        body = [[(" ", ""), *signs.get(str(key), line(" ")), *row] for key, row in rows]
        more = f"  the best {len(keys)}; press 5 for all" if len(keys) < len(table.keys) else ""
        return box([(f"{len(table.keys):,} runs", "strong"), (more, "faint")], body, width, len(body) + 2)

    def epochs(self, width: int, height: int) -> list[Line]:
        """The last rows of the Epochs screen, for one run that has been validated."""
        run = self._session.run
        store = run.metrics
        runs = run.metrics.runs()
        if (
            height < _FRAME + 3
            or len(runs) != 1
            or all(split == "train" for split, _ in store.histories(runs[0]))
        ):
            return []
        metric = store.metrics()[0]

        def make() -> Table:
            sheet = store.sheet(runs[0], metric)
            table = epochs_table(store, metric, by_step=False)
            judged = [
                place for place, value in zip(sheet.places, sheet.values[sheet.judged]) if value is not None
            ]
            return dataclasses.replace(table, keys=judged)

        table = self._epochs.get((self._source, metric), run.version(Metric), make)
        body = table_lines(table, table.keys[_FRAME - height :], width - 2)
        return box(line(f"latest {metric}", "strong"), body, width, len(body) + 2)

    def layers(self, width: int, height: int) -> list[Line]:
        """The parts whose outputs and gradients differ most between blocks."""
        if height < _FRAME + 3:
            return []
        heat = self._heat.get(self._source, self._session.tensors_version, self._heat_map)
        if len(heat.blocks) < 3:
            return []
        oddness = heat.oddness_by_row
        rows = sorted(sorted(range(len(oddness)), key=lambda y: -oddness[y])[: height - _FRAME])
        stat = default_stat(self._session.tensors).replace("_", " ")
        title = [
            (0, line("layer by layer", "strong")),
            (2, line(f"{stat} against the other blocks", "faint")),
            (1, heat_grid.key_line()),
        ]
        body = heat_grid.grid(heat, rows, width - 2)
        return box(fitted(title, width - 4), body, width, len(body) + 2)

    def _heat_map(self) -> HeatMap:
        tensors = self._session.tensors
        names = tensors.names() if len(tensors.names()) <= _MAX_TENSORS_MAPPED else []
        # Biases and norms differ from block to block in any healthy model. Checkpoints hold nothing else.
        flowing = [name for name in names if tensor_kind(name) in ("output", "grad", "param_grad")]
        return against_parts(tensors, flowing or names, default_stat(tensors))
