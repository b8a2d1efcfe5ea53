"""One tensor of a job: its magnitudes, its channels, its history and its raw values."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tmon.events import Detail
from tmon.store.tensor_set import Tensor
from tmon.summary import CHANNEL_STATS
from tmon.tables.tree import module_of
from tmon.wording import duration, number, shape_text

from ..charts import Curve, chart, heat_strip, histogram
from ..session import Session
from ..text import Line, fitted, line, wrapped
from .page import key
from .text_page import TextPage

_VALUE_WIDTH = 10


class TensorPage(TextPage):
    BINDINGS = [
        key("o,enter", "ops", "ops", "The ops of this module", "o"),
        key("m", "stat", "statistic", "The next statistic of the channels"),
        key("right", "slide(1)", "values", "Earlier and later raw values", "left right"),
        key("left", "slide(-1)", "", ""),
        key("L", "log_scale", "", "Log or linear scale"),
    ]

    def __init__(self, session: Session, tab: int, name: str, marked: Sequence[int] = ()) -> None:
        super().__init__(session, tab)
        self._tensor = name
        self._marked = marked
        self._stat = "abs"
        self._offset = 0
        self._values_shown = 1

    def on_screen_resume(self) -> None:
        self.session.select(self._tensor, self._offset)

    def on_screen_suspend(self) -> None:
        if not isinstance(self.app.screen, TensorPage):
            self.session.select(None)

    def _detail(self) -> Detail | None:
        details = self.session.run.tensors.details
        detail = details.get(min(details, default=0) if self.session.rank is None else self.session.rank)
        return detail if detail is not None and detail.name == self._tensor else None

    def content(self, width: int) -> list[Line]:
        store, rank = self.session.run.tensors, self.session.rank
        tensor = store.get(self._tensor, rank)
        if tensor is None:
            return wrapped(f"There is no {self._tensor} on this rank, or at this step.", width)
        width, tall = min(width, self.size.width), self.text.size.height > 34
        lines = [*wrapped(self._tensor, width, "strong"), *self._summary(tensor, width)]
        validation = store.get(self._tensor, rank, training=False) if tensor.training else None
        if validation is not None:
            lines.append(_statistics("validation", validation, width))
        detail = self._detail()
        if detail is None:
            waiting = (
                "Waiting for the next step, for" if self.session.has_probe else "Only a running job can give"
            )
            lines += [line(), line(f"{waiting} its magnitudes, channels and raw values.", "faint"), line()]
        else:
            lines += [
                *histogram(detail.histogram, tensor.dtype, width, 6 if tall else 2),
                *self._channels(detail, width),
            ]
        history = store.history(self._tensor, rank)
        points = history
        height = 14 if tall else 5 if detail else 10
        lines += chart([Curve("", points)], width, height, self.session.log_scale, "abs mean", "step")
        rows = max(2, self.text.size.height - len(lines))
        return lines + (self._values(detail, tensor, width, rows) if detail else [])

    def _summary(self, tensor: Tensor, width: int) -> list[Line]:
        summary, age_s = tensor.summary, self.session.clock() - tensor.time
        age = f" ({duration(age_s)} ago)" if age_s > 5 and not self.session.frozen else ""
        about = (
            tensor.type,
            f"{tensor.dtype} {shape_text(tensor.shape)}",
            f"step {tensor.step:,}{age}",
            tensor.remark,
        )
        counts = {"negative": summary.negative, "zero": summary.zero, "positive": summary.positive}
        flaws = {"NaN": summary.nan, "-Inf": summary.neg_inf, "+Inf": summary.pos_inf}
        tallies = [line(f"{count:,} {name}") for name, count in counts.items()]
        tallies += [line(f"{count:,} {name}", "error") for name, count in flaws.items() if count]
        return [
            fitted([(0, line(text, "faint")) for text in about], width),
            _statistics("" if tensor.training else "validation", tensor, width),
            fitted([(0, tally) for tally in tallies], width),
        ]

    def _channels(self, detail: Detail, width: int) -> list[Line]:
        values = detail.channels.get(self._stat)
        if not values:
            return []
        finite = list(filter(math.isfinite, values))
        span = f", {number(min(finite))} to {number(max(finite))}" if finite else ""
        title = f"{self._stat} of each of {len(values):,} channels (dim {detail.channel_dim}){span}"
        return [line(title, "strong"), *heat_strip(values, width, self._marked)]

    def _values(self, detail: Detail, tensor: Tensor, width: int, rows: int) -> list[Line]:
        label_width = len(str(list(tensor.shape)).replace(" ", ""))
        across = max(1, (width - label_width) // _VALUE_WIDTH)
        self._values_shown = min(across * rows, len(detail.values))
        lines = []
        for at in range(0, self._values_shown, across):
            values = detail.values[at : at + across]
            cells = [
                (f"{number(value, 4):>{_VALUE_WIDTH}}", "" if math.isfinite(value) else "error")
                for value in values
            ]
            lines.append([(f"{_place(detail.offset + at, tensor.shape):<{label_width}}", "faint"), *cells])
        return lines

    def action_slide(self, pages: int) -> None:
        tensor = self.session.run.tensors.get(self._tensor, self.session.rank)
        offset = max(0, self._offset + pages * self._values_shown)
        if tensor is not None and offset < math.prod(tensor.shape):
            self._offset = offset
            self.session.select(self._tensor, offset)

    def action_stat(self) -> None:
        self._stat = CHANNEL_STATS[(CHANNEL_STATS.index(self._stat) + 1) % len(CHANNEL_STATS)]
        self.draw()

    def action_ops(self) -> None:
        module = module_of(self._tensor)
        self.attempt(lambda: self.viewer.open_ops(f"{module}." if module else ""))


def _statistics(label: str, tensor: Tensor, width: int) -> Line:
    names = ("min", "max", "mean", "std", "abs_mean")
    pairs = [[(f"{name} ", "faint"), (number(getattr(tensor.summary, name), 4), "")] for name in names]
    return fitted([(0, line(label, "faint")), *enumerate(pairs)], width)


def _place(flat: int, shape: tuple[int, ...]) -> str:
    indices = []
    for size in reversed(shape):
        flat, index = divmod(flat, size or 1)
        indices.append(str(index))
    return f"[{','.join(reversed(indices))}]"
