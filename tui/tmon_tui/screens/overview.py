"""Screen 1: is my run healthy?"""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable

from textual.widget import Widget

from ..overview.dashboard import Dashboard
from ..session import Session
from ..widgets.lines import Lines
from .finding import FindingPage
from .heat_map import HeatMapPage
from .page import Page, key

_SLOW_S = 0.2


class OverviewPage(Page):
    """Shows the dashboard."""

    BINDINGS = [
        key("enter", "open", "finding", "Open the worst finding"),
        key("v", "heat_map", "heat map", "A heat map of the model's repeated blocks"),
        key("L", "log_scale", "log", "Log or linear scale"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._text = Lines("text")
        self._dashboard = Dashboard(session)
        self._choices: Hashable = None
        self._redraw_at = 0.0

    def body(self) -> Iterable[Widget]:
        return (self._text,)

    def offers(self, action: str) -> bool:
        if action == "heat_map":
            return bool(self.session.tensors.names())
        return bool(self.session.findings()) if action == "open" else super().offers(action)

    def legend(self) -> list[tuple[str, str]]:
        return [
            ("loss", "The latest step's. The curve is smoothed, and the faint dots are single steps"),
            ("o", "The validation loss, as the job logs it"),
            ("E W !", "On an axis: where an error or a warning began, and a value that was NaN or Inf"),
            ("grad norm", "Of all the gradients that an update used, before clipping"),
            ("data", "The share of a step that is spent waiting for a DataLoader"),
            ("Checked", "The kinds of check that have run. Press i for what limits each"),
            ("cost", "All of tmon's work inside the job, as a share of the job's own time"),
        ]

    def draw_body(self) -> None:
        session, (width, height) = self.session, self._text.size
        choices = width, height, session.log_scale, session.rank, id(session.run), session.file
        began = time.monotonic()
        if not width or (choices == self._choices and began < self._redraw_at):
            return
        self._text.show(self._dashboard.lines(width, height))
        # The chart of a very long log is slow to work out, and is then drawn less often.
        spent_s = time.monotonic() - began
        slow = spent_s > _SLOW_S and session.job is None
        self._choices, self._redraw_at = choices, began + spent_s * 30 * slow

    def action_open(self) -> None:
        for finding in self.session.findings()[:1]:
            self.app.push_screen(FindingPage(self.session, self.tab, finding))

    def action_heat_map(self) -> None:
        self.app.push_screen(HeatMapPage(self.session, self.tab, "abs_mean", None, ""))
