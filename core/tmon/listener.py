"""The process beside a job that judges it when no viewer does. feed/handover.py starts it.

It runs the rules, prints and alerts, passes the rules' requests to the probes, and leaves its findings in the
feeds and in the recording. The job never waits for it, and loses no fact if it is killed.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
import sys
import time
from collections.abc import Hashable

from .alerts import Alerts
from .common.errors import TmonError
from .common.messages import message_text
from .common.wording import printable
from .feed import codec
from .feed.handover import LISTENER_VARIABLE
from .feed.privacy import without_content
from .feed.request import Request
from .readers.live.job_process import MISSED_STEPS
from .readers.live.listened_job import ListenedJob
from .report.news import News, identity_of, with_script
from .rules.config import RuleConfig
from .rules.engine import judged_run
from .run.following import follow
from .run.source import Source

_POLL_S = 0.1
_TRACED_STEPS = 2
_MAX_STEPS = 5000
_VERDICT_EVERY_S = 0.5
_VERDICT_SHARE = 0.01  # The largest share of the time that is spent on saving the findings.


def main() -> None:
    """The arguments, after tmon's folder, are the job's pid, the socket's descriptor and perhaps a pidfd."""
    pid, server_fd, *pidfd = map(int, sys.argv[2:])
    # It has inherited the job's choices about signals, which the user's command must not.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    gc.set_threshold(50_000)
    request = codec.loads(Request, os.environ.pop(LISTENER_VARIABLE))
    job = ListenedJob(pid, next(iter(pidfd), None), request, socket.socket(fileno=server_fd))
    try:
        _Listener(job).listen()
    except Exception as error:
        reason = str(error) if isinstance(error, TmonError) else repr(error)
        _say(f"The listener has stopped, so nothing more is printed or alerted. The job goes on. {reason}")
    os._exit(0)  # It holds the job's standard error, and Python's shutdown would hold that longer.


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        for line in text.splitlines():
            os.write(2, message_text(line).encode(errors="replace"))


class _Listener:
    """Acts on each change to the Run."""

    def __init__(self, job: ListenedJob) -> None:
        self._job = job
        self._run = judged_run(RuleConfig.of(job.request), _TRACED_STEPS, _MAX_STEPS)
        command = job.request.listener.on_finding if job.request.listener else None
        self._alerts = None if command is None else Alerts(command, _say, job.request.keep_batches)
        self._news = News()
        self._printed: set[Hashable] = set()
        self._verdict_at = 0.0

    def listen(self) -> None:
        try:
            follow(self._run, [self._job], self._logs(), _POLL_S, self._on_change)
        finally:
            if self._alerts is not None:
                self._alerts.close()

    def _logs(self) -> list[Source]:
        """The job's own logs are read only for alerts."""
        if self._alerts is None:
            return []
        from .readers.live.job_logs import JobLogs

        return [JobLogs(self._job.pids, self._job.name)]

    def _on_change(self, last: bool) -> None:
        if self._alerts is not None:
            self._alerts.look(self._run)
        if self._job.request.record is None:
            self._print_findings(last)
        if last or time.monotonic() >= self._verdict_at:
            self._save_findings()

    def _save_findings(self) -> None:
        """Leaves the findings in the feeds and in the recording, for viewers that come later."""
        began = time.thread_time()
        findings = [each for each in self._run.findings.unmerged() if not each.from_file]
        if not self._job.request.keep_batches:
            findings = list(map(without_content, findings))
        self._job.leave_verdict(findings)
        rest_s = (time.thread_time() - began) / _VERDICT_SHARE
        self._verdict_at = time.monotonic() + max(_VERDICT_EVERY_S, rest_s)

    def _print_findings(self, last: bool) -> None:
        if (self._job.name, MISSED_STEPS) in self._run.notes and MISSED_STEPS not in self._printed:
            self._printed.add(MISSED_STEPS)
            _say("The listener fell behind, so some steps were not judged. `--record` keeps them all.")
        for finding in self._news.findings(self._run, last):
            key = identity_of(finding), finding.severity, finding.exact, finding.step
            if (finding.severity != "info" or finding.unchecked) and key not in self._printed:
                self._printed.add(key)
                _say(f"{finding.severity}: {printable(with_script(finding))}")
