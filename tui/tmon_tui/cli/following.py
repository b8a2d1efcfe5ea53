"""Follows sources without the screens: for `violations --follow`, and `attach` into a pipe."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

from tmon.alerts import Alerts
from tmon.events import Finding
from tmon.readers.live.job import LiveJob
from tmon.report import verdict
from tmon.report.news import News, with_script
from tmon.run import following
from tmon.run.run import Run
from tmon.run.source import Source

from .printing import say, show

_POLL_S = 0.05


def follow(
    run: Run,
    sources: Sequence[Source],
    logs: Sequence[Source],
    command: str | None,
    on_findings: Callable[[list[Finding]], None],
) -> None:
    """Follows the run until all `sources` are over, and says each caveat once. `logs` are read beside them."""
    news = News()
    said: set[object] = set()
    keeps = any(isinstance(source, LiveJob) and source.request.keep_batches for source in sources)
    alerts = None if command is None else Alerts(command, say, keeps)

    def tell(last: bool) -> None:
        if alerts is not None:
            alerts.look(run)
        if not (last or run.loading is None or run.link is not None):
            return
        on_findings(news.findings(run, last))
        sys.stdout.flush()
        # `conclude` says how the job ended.
        ending = verdict.job_ending(run)
        for key, line in verdict.keyed_caveats(run, temporary=last).items():
            if key not in said and line not in ending:
                said.add(key)
                say(line)

    try:
        following.follow(run, sources, logs, _POLL_S, tell)
    finally:
        if alerts is not None:
            alerts.close()


def conclude(run: Run, had_error: bool = False) -> None:
    """Says how the job ended and, if nothing was found, what was checked."""
    if not (had_error or verdict.tally(run)):
        say(verdict.nothing_found(run, beside_findings=True))
    elif (ending := verdict.job_ending(run)) and not verdict.told_by_findings(run):
        say(ending)


def print_lines(findings: list[Finding]) -> None:
    for finding in findings:
        show(f"{finding.severity} {finding.rule}: {with_script(finding)}")
