"""Screen 3: the module tree, with each tensor's statistics."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from tmon.events import DiagnosticsRead, Sample
from tmon.names import tensor_kind
from tmon.tables.table import Row, Table
from tmon.tables.tensors import KINDS, STATS, file_tree, layers_table, live_tree
from tmon.tables.tree import Module, module_of

from ..session import Session
from ..text import Line, fitted, line, shorten
from .page import key
from .table_page import TablePage


def tensors_tree(session: Session, kind: str | None) -> Table:
    run = session.run
    if session.index is not None:
        indices = [run.diagnostics[name] for name in session.files] or [session.index]
        return file_tree(indices, indices.index(session.index), kind, f"This file has no {kind or 'tensor'}.")
    if run.tensors:
        empty = f"No {kind} has been seen."
    elif run.loading is not None:
        empty = "Still reading."
    elif session.has_probe and run.link is not None:
        empty = (
            f"Waiting for {run.link.waiting or 'its next step'}. Tensors show once a step has been sampled."
        )
    else:
        empty = "There are no tensors here. A job with a probe, a recording or a diagnostics file has them."
    return live_tree(run.tensors, session.rank, kind, empty)


class TensorsPage(TablePage):
    TAB = 2
    EXPORTED_AS = "tensors"
    BINDINGS = [
        key("enter", "open", "detail", "Open the tensor, or fold the module"),
        key("c", "chart", "chart", "Chart this kind of tensor across all layers"),
        key("t", "kind", "kind", "Show one kind: outputs, gradients, parameters, their gradients, buffers"),
        key("o", "ops", "ops", "The ops of this module"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._kind: str | None = None

    def choices(self) -> Hashable:
        return super().choices(), self._kind

    def data_version(self) -> Hashable:
        run = self.session.run
        return run.version(Sample, DiagnosticsRead), run.link, run.loading is None, self.session.has_probe

    def build(self) -> Table:
        return tensors_tree(self.session, self._kind)

    def caption(self, row: Row) -> list[Line]:
        name, *rest = row.get("caption", "").split("  ")
        return [
            fitted(
                [(0, line(shorten(name, self.size.width))), *enumerate(map(line, rest), 1)], self.size.width
            )
        ]

    def position(self) -> str:
        return f"{self._kind or ''} {super().position()}".strip()

    def open(self, key: Hashable, row: Row) -> None:
        self.viewer.open_tensor(row["tensor"])

    def action_kind(self) -> None:
        kinds = (None, *KINDS)
        self._kind = kinds[(kinds.index(self._kind) + 1) % len(kinds)]
        self.draw()

    def action_chart(self) -> None:
        name = self.view.key if isinstance(self.view.key, str) else None
        kind = tensor_kind(name) if name else self._kind or "grad"
        stat = self.view.order if self.view.order in STATS else STATS[0]
        self.app.push_screen(LayersPage(self.session, self.tab, kind, stat or STATS[0], name))

    def action_ops(self) -> None:
        selected = self.view.key
        if selected is not None:
            module = selected.path if isinstance(selected, Module) else module_of(str(selected))
            self.attempt(lambda: self.viewer.open_ops(f"{module}." if module else ""))


class LayersPage(TablePage):
    """One statistic across all layers, which shows the layer at which a gradient jumps."""

    EXPORTED_AS = "layers"
    BINDINGS = [
        key("m", "stat", "statistic", "The next statistic"),
        key("t", "kind", "kind", "The next kind of tensor"),
        key("escape", "back", "back", "Go back", "esc"),
    ]

    def __init__(
        self,
        session: Session,
        tab: int,
        kind: str,
        stat: str,
        start: str | None,
        value: Callable[[str], float | None] | None = None,
    ) -> None:
        super().__init__(session, tab)
        self._kind, self._stat, self._start, self._value = kind, stat, start, value

    def choices(self) -> Hashable:
        return super().choices(), self._kind, self._stat

    def data_version(self) -> Hashable:
        return self.session.run.version(Sample, DiagnosticsRead)

    def build(self) -> Table:
        flat = tensors_tree(self.session, self._kind).flat
        assert flat is not None
        return layers_table(
            flat, self._kind, self._stat, self._value or (lambda name: flat.field_of(name, self._stat))
        )

    def draw_body(self) -> None:
        super().draw_body()
        start, self._start = self._start, None
        if start is not None and self.view.go_to(start):
            super().draw_body()

    def position(self) -> str:
        return f"{self._kind} {super().position()}"

    def open(self, key: Hashable, row: Row) -> None:
        self.viewer.open_tensor(row["tensor"])

    def action_stat(self) -> None:
        self._stat = STATS[(STATS.index(self._stat) + 1) % len(STATS) if self._stat in STATS else 0]
        self._value, self.view.order = None, None
        self.draw()

    def action_kind(self) -> None:
        self._kind = KINDS[(KINDS.index(self._kind) + 1) % len(KINDS) if self._kind in KINDS else 0]
        self.draw()
