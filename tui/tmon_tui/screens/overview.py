"""Screen 1: is my run healthy?"""

from __future__ import annotations

from collections.abc import Iterable

from textual.widget import Widget

from ..overview import overview
from ..session import Session
from ..widgets.lines import Lines
from .finding import FindingPage
from .page import Page, key


class OverviewPage(Page):
    BINDINGS = [
        key("enter", "open", "finding", "Open the worst finding"),
        key("L", "log_scale", "log", "Log or linear scale"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._text = Lines("text")

    def body(self) -> Iterable[Widget]:
        return (self._text,)

    def offers(self, action: str) -> bool:
        return bool(self.session.findings()) if action == "open" else super().offers(action)

    def draw_body(self) -> None:
        session, (width, height) = self.session, self._text.size
        findings, troubles = session.findings(), session.troubles()
        self._text.show(
            overview(session.run, findings, session.rank, width, height, session.log_scale, troubles)
        )

    def action_open(self) -> None:
        for finding in self.session.findings()[:1]:
            self.app.push_screen(FindingPage(self.session, self.tab, finding))

    def action_log_scale(self) -> None:
        self.session.log_scale = not self.session.log_scale
        self.draw()
