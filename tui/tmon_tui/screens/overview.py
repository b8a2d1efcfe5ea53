"""Screen 1: is my run healthy?"""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable

from textual.widget import Widget

from ..overview import overview
from ..session import Session
from ..widgets.lines import Lines
from .finding import FindingPage
from .page import Page, key

_SLOW_S = 0.2


class OverviewPage(Page):
    BINDINGS = [
        key("enter", "open", "finding", "Open the worst finding"),
        key("L", "log_scale", "log", "Log or linear scale"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._text = Lines("text")
        self._choices: Hashable = None
        self._redraw_at = 0.0

    def body(self) -> Iterable[Widget]:
        return (self._text,)

    def offers(self, action: str) -> bool:
        return bool(self.session.findings()) if action == "open" else super().offers(action)

    def draw_body(self) -> None:
        session, (width, height) = self.session, self._text.size
        choices = width, height, session.log_scale, session.rank, id(session.run), session.file
        began = time.monotonic()
        if choices == self._choices and began < self._redraw_at:
            return
        findings, troubles = session.findings(), session.troubles()
        self._text.show(
            overview(session.run, findings, session.rank, width, height, session.log_scale, troubles)
        )
        # The chart of a very long log is slow to work out, and is then drawn less often.
        spent_s = time.monotonic() - began
        self._choices, self._redraw_at = choices, began + spent_s * 30 * (spent_s > _SLOW_S)

    def action_open(self) -> None:
        for finding in self.session.findings()[:1]:
            self.app.push_screen(FindingPage(self.session, self.tab, finding))
