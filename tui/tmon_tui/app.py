"""Wires the screens together."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tmon.alerts import Alerts
from tmon.common.errors import TmonError
from tmon.common.wording import printable
from tmon.events import Examples
from tmon.readers.dumps.source import DumpComparison, DumpSource
from tmon.run.run import Run
from tmon.run.source import Source

from .screens.batch import BatchPage
from .screens.epochs import EpochsPage
from .screens.finding import FindingPage
from .screens.help import help_lines, note_lines
from .screens.ops import OpsPage
from .screens.overview import OverviewPage
from .screens.page import Page
from .screens.tensor import TensorPage
from .screens.tensors import TensorsPage
from .screens.text_page import TextPage
from .screens.timing import TimePage
from .screens.violations import ViolationsPage
from .session import Session
from .source_code import context, script_lines
from .terminal_app import TerminalApp
from .text import Line, line

if TYPE_CHECKING:
    from tmon.readers.live.job import LiveJob

_PAGES: tuple[Callable[[Session], Page], ...] = (
    OverviewPage,
    ViolationsPage,
    TensorsPage,
    OpsPage,
    EpochsPage,
    TimePage,
    BatchPage,
)
_REDRAW_S = 1.0
_EAGER_REDRAW_S = 0.25
_EAGER_FOR_S = 3.0


def view(
    run: Run,
    sources: Sequence[Source],
    title: str,
    ascii_only: bool,
    job: LiveJob | None = None,
    on_finding: str | None = None,
) -> int:
    keeps = job is not None and job.request.keep_batches
    alerts = None if on_finding is None else Alerts(on_finding, keep_batches=keeps)
    viewer = Viewer(Session(run, sources, title, job, alerts))
    try:
        viewer.take_over(ascii_only)
    finally:
        viewer.session.stop()
    if error := viewer.session.monitor.fatal_error:
        raise error
    return viewer.return_code or 0


class Viewer(TerminalApp[None]):
    """Holds the screens, redraws the current one, and is their Navigator."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._drawn_at = 0.0
        self._eager_until = time.monotonic() + _EAGER_FOR_S
        self._redraw_due = False

    @property
    def page(self) -> Page:
        assert isinstance(self.screen, Page)
        return self.screen

    def on_mount(self) -> None:
        for at, page in enumerate(_PAGES):
            self.install_screen(page(self.session), str(at))
        dumps = isinstance(self.session.monitor.sources[0], DumpSource | DumpComparison)
        self.push_screen(str(OpsPage.TAB if dumps else OverviewPage.TAB))
        self.session.start(self._changed)
        self.set_interval(_REDRAW_S, self.redraw)

    def on_key(self) -> None:
        self._eager_until = time.monotonic() + _EAGER_FOR_S

    def _changed(self) -> None:
        """Redraws early just after a key, when someone is waiting for what it asked.

        Otherwise once a second is enough.
        """
        if self.session.has_new_error():
            self.bell()
        if self.session.monitor.fatal_error:
            self.exit()
        elif not self._redraw_due and (
            time.monotonic() < self._eager_until or self.session.run.loading is not None
        ):
            self._redraw_due = True
            self.set_timer(max(0.01, self._drawn_at + _EAGER_REDRAW_S - time.monotonic()), self.redraw)

    def redraw(self) -> None:
        self._drawn_at = time.monotonic()
        self._redraw_due = False
        if self.screen_stack and isinstance(self.screen, Page) and not self.session.frozen:
            self.screen.draw()

    def tell(self, text: str) -> None:
        self.page.tell(text)

    def copy(self, text: str) -> None:
        self.copy_to_clipboard(
            "\n".join("\t".join(map(printable, row.split("\t"))) for row in text.split("\n"))
        )
        self.tell("Copied, if the terminal allows it. In tmux: set -g set-clipboard on")

    # ---- Going places ----

    def back(self) -> None:
        if len(self.screen_stack) > 2:
            self.pop_screen()

    def action_tab(self, at: int) -> None:
        while len(self.screen_stack) > 2:
            self.pop_screen()
        self.switch_screen(str(at))

    def _open_text(self, content: Callable[[int], list[Line]]) -> None:
        self.push_screen(TextPage(self.session, self.page.tab, content))

    def open_tensor(self, name: str, marked: Sequence[int] = ()) -> None:
        self.push_screen(TensorPage(self.session, self.page.tab, name, marked))

    def open_ops(self, words: str) -> None:
        if not self.session.has_ops:
            raise TmonError("There are no ops to show. Attach to a running job, or open a dump.")
        self.push_screen(OpsPage(self.session, self.page.tab, words))

    def open_batch(self, batch: Examples, place: tuple[int, int]) -> None:
        self.push_screen(BatchPage(self.session, self.page.tab, batch, place))

    def open_file(self, source: str) -> None:
        self._open_text(
            lambda width: [
                line(source, "strong"),
                *context(source, max(2, (self.size.height - 5) // 2), width),
            ]
        )

    def open_script(self, path: str) -> None:
        self._open_text(lambda width: script_lines(path, width))

    def action_next_finding(self) -> None:
        findings = self.session.findings()
        page = self.page
        if not findings:
            self.tell("There is no finding.")
        elif isinstance(page, FindingPage):
            keys = [finding.key for finding in findings]
            at = keys.index(page.finding.key) + 1 if page.finding.key in keys else 0
            self.switch_screen(FindingPage(self.session, page.tab, findings[at % len(findings)]))
        else:
            self.push_screen(FindingPage(self.session, page.tab, findings[0]))

    def action_help(self) -> None:
        legend = self.page.legend()
        bindings = self.page.keys()
        self._open_text(lambda width: help_lines(legend, bindings, width))

    def action_notes(self) -> None:
        self._open_text(lambda width: note_lines(self.session, width))
