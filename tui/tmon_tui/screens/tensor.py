"""One tensor, of a job or of a file: a panel of all that is known of it, over a table of its contents."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence

from textual.widget import Widget

from tmon.common.names import module_of
from tmon.common.wording import duration, number
from tmon.events import Detail
from tmon.events.summary import CHANNEL_STATS
from tmon.report.tables.table import Row, Table, of_rows
from tmon.report.tables.tensor_contents import line_mean, statistics_table, values_table
from tmon.report.tables.tensors import about
from tmon.run.tensor_set import Tensor, default_stat

from ..charts import Curve, chart
from ..distributions import channel_strip, histogram
from ..overview.compared_curves import tensor_curves
from ..session import Session
from ..text import Line, fitted, line, wrapped
from ..widgets.lines import Lines
from .layers import LayersPage
from .page import key
from .table_page import TablePage

_MIN_ROWS = 3
_OLD_S = 5


class TensorPage(TablePage):
    """One tensor's view. The table is a job's raw values, or the lines that a diagnostics file has on the tensor."""

    EXPORTED_AS = "tensor"
    BINDINGS = [
        key("enter", "open", "", "From a file's line to the file; from a job's tensor to its ops"),
        key("o", "ops", "ops", "The ops of this module"),
        key("c", "chart", "compare", "Compare it with the same tensor in the other layers"),
        key("m", "stat", "statistic", "The next statistic of the channels"),
        key("right", "slide(1)", "values", "Earlier and later raw values", "left right"),
        key("left", "slide(-1)", "", ""),
        key("L", "log_scale", "", "Log scale, linear scale, or whichever suits"),
        key("escape", "back", "back", "Go back", "esc"),
    ]

    def __init__(self, session: Session, tab: int, name: str, marked: Sequence[int] = ()) -> None:
        super().__init__(session, tab)
        self._tensor = name
        self._marked = marked
        self._panel = Lines("panel")
        self._stat = "abs"
        self._offset = 0
        self._value_rows = _MIN_ROWS

    def body(self) -> Iterable[Widget]:
        return self._panel, *super().body()

    def on_screen_resume(self) -> None:
        self.session.select(self._tensor, self._offset)

    def on_screen_suspend(self) -> None:
        if not isinstance(self.app.screen, TensorPage):
            self.session.select(None)

    @property
    def _detail(self) -> Detail | None:
        return self.session.tensors.detail(self._tensor)

    @property
    def _has_lines(self) -> bool:
        return bool(self.session.tensors.lines(self._tensor))

    def visible_tensors(self) -> Sequence[str]:
        return (self._tensor,)

    def offers(self, action: str) -> bool:
        detail = self._detail
        match action:
            case "stat":
                return bool(detail and detail.channels)
            case "slide":
                return bool(detail and detail.values)
            case "filter" | "sort":
                return self._has_lines
        return super().offers(action)

    def legend(self) -> list[tuple[str, str]]:
        if self._detail is None:
            return super().legend()
        return [
            (
                "histogram",
                "How many values there are of each magnitude, by powers of two. Zeros are left out",
            ),
            (
                "^ < >",
                "Where the dtype begins to lose digits and where it overflows: on the axis, or beyond it",
            ),
            (
                "channels",
                "A statistic of each channel, or the highest of several. ^ marks those of a finding",
            ),
            *super().legend(),
        ]

    def choices(self) -> Hashable:
        return super().choices(), self.size.width, self._value_rows, id(self._detail)

    def data_version(self) -> Hashable:
        return self.session.tensors_version

    def build(self) -> Table:
        tensors = self.session.tensors
        detail = self._detail
        tensor = tensors.get(self._tensor)
        if self._has_lines:
            return statistics_table(tensors, self._tensor)
        if detail is None or tensor is None:
            return of_rows((), {})
        shape = [size for size in tensor.shape or () if isinstance(size, int)]
        return values_table(detail, shape, self.size.width, self._value_rows)

    def position(self) -> str:
        return super().position() if self._has_lines else ""

    def draw_body(self) -> None:
        height = self.size.height - 3
        self.caption_lines = 4 if self._has_lines else 0
        lines = self._panel_lines(self.size.width, height)[: height - _MIN_ROWS]
        self._panel.show_all(lines)
        self._value_rows = height - len(lines) - 1
        super().draw_body()

    def _panel_lines(self, width: int, height: int) -> list[Line]:
        tensors = self.session.tensors
        detail = self._detail
        tensor = tensors.get(self._tensor)
        tall = height > 34
        if tensor is None:
            return wrapped(f"There is no {self._tensor} on this rank, in this file or at this step.", width)
        lines = [*wrapped(self._tensor, width, "strong"), *self._summary(tensor, width)]
        if validation := tensors.validation(self._tensor):
            lines.append(_statistics("validation", validation, width))
        if detail is not None:
            lines += histogram(detail.histogram, tensor.dtype, width, 6 if tall else 2)
            lines += self._channels(detail, width)
        elif tensor.time is not None:
            waiting = (
                "Waiting for the next step, for" if self.session.has_probe else "Only a running job can give"
            )
            lines += [line(), line(f"{waiting} its magnitudes, channels and raw values.", "faint"), line()]
        stat = "abs_mean" if tensor.abs_mean is not None or tensor.summary else "rms"
        chart_height = 12
        if not tall:
            chart_height = 5 if detail or self._has_lines else 10
        compared = tensor_curves(self.session.run, self.session.rank, self._tensor, stat)
        history = compared or [Curve("", tensors.history(self._tensor, stat))]
        title = stat.replace("_", " ")
        return lines + chart(
            history, width, chart_height, self.session.log_scale, title, tensors.history_axis
        )

    def _summary(self, tensor: Tensor, width: int) -> list[Line]:
        now = self.session.now
        summary = tensor.summary
        age_s = now - tensor.time if now is not None and tensor.time is not None else 0
        words = about(tensor)
        if age_s > _OLD_S:
            words[0] += f" ({duration(age_s)} ago)"
        lines = [fitted([(0, line(text, "faint")) for text in words], width)]
        if self._tensor not in self.session.tensors.unread():
            lines.append(_statistics("", tensor, width))
        if summary is not None:
            counts = {"negative": summary.negative, "zero": summary.zero, "positive": summary.positive}
            flaws = {"NaN": summary.nan, "-Inf": summary.neg_inf, "+Inf": summary.pos_inf}
            tallies = [(1, line(f"{count:,} {name}")) for name, count in counts.items()]
            tallies += [(0, line(f"{count:,} {name}", "error")) for name, count in flaws.items() if count]
            lines.append(fitted(tallies, width))
        return lines

    def _channels(self, detail: Detail, width: int) -> list[Line]:
        values = detail.channels.get(self._stat)
        if not values:
            return []
        finite = list(filter(math.isfinite, values))
        span = f", {number(min(finite))} to {number(max(finite))}" if finite else ""
        stat = {"abs": "abs mean", "positive": "share positive"}.get(self._stat, self._stat)
        title = f"{stat} of each of {len(values):,} channels (dim {detail.channel_dim}){span}"
        return [line(title, "strong"), *channel_strip(values, width, self._marked)]

    def action_open(self) -> None:
        row = self.view.row
        if row is not None and "source" in row:
            self.navigator.open_file(row["source"])
        else:
            self.action_ops()

    def action_slide(self, pages: int) -> None:
        tensor = self.session.tensors.get(self._tensor)
        shown = sum(row["values"] for row in self.view.table.rows()) if self._detail else 0
        if pages < 0:  # The last page may not be full.
            shown = max(shown, self._value_rows * (len(self.view.columns) - 1))
        offset = max(0, self._offset + pages * shown)
        if tensor is not None and offset < (tensor.elements or 0):
            self._offset = offset
            self.session.select(self._tensor, offset)

    def action_stat(self) -> None:
        self._stat = CHANNEL_STATS[(CHANNEL_STATS.index(self._stat) + 1) % len(CHANNEL_STATS)]
        self.draw()

    def action_ops(self) -> None:
        module = module_of(self._tensor)
        self.attempt(lambda: self.navigator.open_ops(f"{module}." if module else ""))

    def action_chart(self) -> None:
        row: Row = self.view.row or {}
        session = self.session
        if "stat" not in row:
            self.app.push_screen(LayersPage(session, self.tab, self._tensor, default_stat(session.tensors)))
            return
        dim = None if row["channels"] else row["dim"]  # Layers differ in which dim holds their channels.

        def value(name: str) -> float | None:
            return line_mean(session.tensors, name, row["stat"], dim)

        self.app.push_screen(LayersPage(session, self.tab, self._tensor, f"{row['stat']} mean", value=value))


def _statistics(label: str, tensor: Tensor, width: int) -> Line:
    names = ("min", "max", "mean", "std", "abs_mean")
    pairs = [
        [(f"{name.replace('_', ' ')} ", "faint"), (number(getattr(tensor, name), 4), "")]
        for name in names
        if name != "abs_mean" or tensor.abs_mean is not None
    ]
    return fitted([(0, line(label, "faint")), *enumerate(pairs)], width)
