"""The repeated blocks at a glance, so that the one of 80 that drifts is seen at once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from textual.widget import Widget

from tmon.common.names import tensor_kind
from tmon.report.tables.blocks import places_of
from tmon.report.tables.heat_map import HeatCell, HeatMap, against_parts, against_time, starts_at_zero
from tmon.report.tables.short_names import short_names_of
from tmon.report.tables.table import matching
from tmon.report.tables.tensors import KINDS
from tmon.run.tensor_set import STATS

from .. import heat_grid
from ..paced import Paced
from ..session import Session
from ..text import Line, line, shorten, wrapped
from ..widgets.lines import Lines
from .page import Page, key

_FRAME_LINES = 5  # The title, the block numbers, the key, the oddest cell and the one under the cursor.
_REST = 60


class HeatMapPage(Page):
    """Blocks against their parts; or against time, for the tensors that are like `followed`."""

    NOTABLE = "oddest"  # The word for the cell that the cursor starts on.
    BINDINGS = [
        key("enter", "open", "detail", "Open the tensor under the cursor"),
        key("v", "flip", "parts/time", "This part against time, or all parts again"),
        key("b", "baseline", "baseline", "Compare each block with its own first sample, or with the others"),
        key("m", "stat", "statistic", "The next statistic"),
        key("t", "kind", "kind", "Show one kind: outputs, gradients, parameters and so on"),
        key("slash", "filter", "filter", "Filter the tensors; every word must match", "/"),
        key("j,down", "move(1, 0)", "", "Move between rows; so do the arrows, PgUp and PgDn", "j k"),
        key("k,up", "move(-1, 0)", "", ""),
        key("pagedown", "move(15, 0)", "", ""),
        key("pageup", "move(-15, 0)", "", ""),
        key("g,home", "move(-1000000, 0)", "", "First and last row", "g G"),
        key("G,end", "move(1000000, 0)", "", ""),
        key("right", "move(0, 1)", "", "Move between blocks", "left right"),
        key("left", "move(0, -1)", "", ""),
        key("escape", "back", "back", "Go back", "esc"),
    ]

    def __init__(
        self, session: Session, tab: int, stat: str, kind: str | None, words: str, followed: str | None = None
    ) -> None:
        super().__init__(session, tab)
        self._stat = stat
        self._kind = kind
        self._words = words
        self._followed = followed
        self._text = Lines("text")
        self._heat = HeatMap([], [], [])
        self._oddest: tuple[int, int] | None = None
        self._paced: Paced[HeatMap] = Paced(_REST)
        self._choices: Hashable = None
        self._row = 0
        self._block = 0
        self._top = 0
        # Against time. Until the user chooses, whichever suits the tensor.
        self._by_peers: bool | None = None

    def body(self) -> Iterable[Widget]:
        return (self._text,)

    @property
    def _room(self) -> int:
        return max(2, self._text.size.height - _FRAME_LINES)

    @property
    def _cell(self) -> HeatCell | None:
        return self._heat.rows[self._row][self._block] if self._heat.rows else None

    def _compares_blocks(self) -> bool:
        if self._followed is not None and self._by_peers is None:
            tensors = self.session.tensors
            self._by_peers = starts_at_zero(tensors, self._followed, tensors.names(), self._stat)
        return self._followed is None or bool(self._by_peers)

    def offers(self, action: str) -> bool:
        return self._followed is not None if action == "baseline" else super().offers(action)

    def visible_tensors(self) -> Sequence[str]:
        return [cell.tensor for cell in self._heat.rows[self._row] if cell] if self._heat.rows else ()

    def legend(self) -> list[tuple[str, str]]:
        return [
            (
                "columns",
                "The model's repeated blocks, in order. Where several share a column, the oddest shows",
            ),
            (
                "by parts",
                "Each magnitude is compared with that part's median in the blocks that were sampled at about "
                "that step. In a model with stages, such as a ResNet, those are the blocks of its stage",
            ),
            (
                "by time",
                "Each is compared with that block's first sample or, after b, with the other blocks at that step",
            ),
            ("░ ▒ █", "At least 1.5, 3 and 10 times larger"),
            ("- = ≡", "At least 1.5, 3 and 10 times smaller"),
            ("· !", "Usual, or no further off than neighbouring blocks are from each other; NaN or Inf"),
            ("blank", "The block has no sample from about that step, or too few of the others have"),
        ]

    def position(self) -> str:
        return " ".join(filter(None, [self._kind, self._words and f"/{self._words}"]))

    def _rebuild(self) -> None:
        """The cursor starts on the oddest cell, and then keeps to its row as new samples come."""
        session = self.session
        source = id(session.run), session.rank, session.file
        choices = (
            source,
            self._stat,
            self._kind,
            self._words,
            self._followed,
            self._room,
            self._compares_blocks(),
        )
        heat = self._paced.get(choices, self._version(), self._build)
        if heat is self._heat:
            return
        label = self._heat.labels[self._row : self._row + 1]
        self._oddest = self._notable(heat)
        self._heat = heat
        if choices != self._choices:
            self._row, self._block = self._oddest or (0, 0)
            self._choices = choices
            self._top = self._row - self._room // 2
        elif label and label[0] in heat.labels:
            self._row = heat.labels.index(label[0])

    def _version(self) -> Hashable:
        return self.session.tensors_version

    def _notable(self, heat: HeatMap) -> tuple[int, int] | None:
        return heat.oddest()

    def _build(self) -> HeatMap:
        tensors = self.session.tensors
        names = matching(tensors.names(), self._words)
        if self._followed is not None:
            return against_time(
                tensors, self._followed, names, self._stat, self._room, self._compares_blocks()
            )
        return against_parts(tensors, [n for n in names if self._kind in (None, tensor_kind(n))], self._stat)

    def draw_body(self) -> None:
        self._rebuild()
        heat = self._heat
        width = self.size.width
        room = self._room
        self._row = max(0, min(self._row, len(heat.rows) - 1))
        self._block = max(0, min(self._block, len(heat.blocks) - 1))
        self._top = max(0, self._row - room + 1, min(self._top, self._row, len(heat.rows) - room))
        if self._oddest is None:
            missing = "has a history" if self._followed else "is in more than one block"
            self._text.show([line(), *wrapped(f"No such tensor {missing}, with this statistic.", width)])
            return
        rows = range(self._top, min(len(heat.rows), self._top + room))
        grid = heat_grid.grid(heat, rows, width, (self._row, self._block))
        oddest = heat.rows[self._oddest[0]][self._oddest[1]]
        foot = [heat_grid.key_line(), self._describe(self.NOTABLE, oddest)]
        foot += [self._describe("cursor", self._cell)] if self._cell is not oddest else []
        self._text.show([line(self._title(rows), "strong"), *grid, *[line()] * (room - len(rows)), *foot])

    def _title(self, rows: range) -> str:
        stat = self._stat.replace("_", " ")
        tensors = self.session.tensors
        count = len(self._heat.rows)
        if self._followed is None:
            some = f", parts {rows.start + 1} to {rows.stop} of {count}" if len(rows) < count else ""
            return f"{stat} of each part, against the blocks' median{some}"
        names = tuple(tensors.names())
        place = places_of(names).get(self._followed)
        words = f": {stat}, against {'the other blocks' if self._by_peers else 'its first sample'}"
        if place is None:
            return tensor_kind(self._followed) + words
        return short_names_of(names).fit(self._followed, self.size.width - len(words), place.block) + words

    def _describe(self, label: str, cell: HeatCell | None) -> Line:
        if cell is None:
            return [
                (f"{label} ", "faint"),
                (f"{self._heat.blocks[self._block]} has no sample to compare here", ""),
            ]
        words = heat_grid.in_words(cell, "usual" if self._compares_blocks() else "its first")
        if cell.step and self._followed is None:
            words += f" (step {cell.step:,.0f})"
        room = self.size.width - len(label) - len(words) - 2
        name = short_names_of(tuple(self.session.tensors.names())).fit(cell.tensor, room, alone=True)
        return [(f"{label} ", "faint"), (shorten(name, room), "strong"), (f" {words}", "")]

    def action_move(self, rows: int, blocks: int) -> None:
        self._row += rows
        self._block += blocks
        self.draw()

    def action_open(self) -> None:
        if self._cell is not None:
            self.navigator.open_tensor(self._cell.tensor)

    def action_flip(self) -> None:
        row = self._heat.rows[self._row] if self._heat.rows else []
        cell = self._cell or next(filter(None, row), None)
        self._followed = cell.tensor if cell is not None and self._followed is None else None
        self._by_peers = None
        self.draw()

    def action_baseline(self) -> None:
        self._by_peers = not self._compares_blocks()
        self.draw()

    def action_stat(self) -> None:
        self._stat = STATS[(STATS.index(self._stat) + 1) % len(STATS)]
        self.draw()

    def action_kind(self) -> None:
        kinds = (None, *KINDS)
        self._kind = kinds[(kinds.index(self._kind) + 1) % len(kinds)]
        self._followed = None
        self.draw()

    async def action_filter(self) -> None:
        await self.ask("/", lambda _: None, self._filter, self._words)

    def _filter(self, words: str) -> None:
        self._words = words.strip()
        self.draw()
