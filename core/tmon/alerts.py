"""`--on-finding`: runs the user's command for each new warning or error, at a limited rate."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from .common.masking import masked
from .common.wording import counted, printable
from .events import Finding
from .feed.codec import strict
from .feed.privacy import without_content
from .report.news import RANKS_SETTLE_S, identity_of
from .report.tables.findings import findings_table
from .run.run import Run

# The rate limit, which counts warnings and errors separately: so many alerts at once, and then one at a time.
BURST = 20
THEN_EVERY_S = 60.0
TIMEOUT_S = 30.0
_AT_CLOSE_S = 10.0
# A finding that clears and comes back gets a new alert at once this many times, and then only after a delay.
_MAX_QUICK_RETURNS = 3
_RETURN_AFTER_S = 600.0
_TICK_S = 0.25
_LONGEST_MESSAGE = 8000
_MAX_OUTPUT_BYTES = 4096


@dataclass
class _SentAlert:
    """What the latest alert for one finding said."""

    severity: str
    size: float
    at: float
    returns: int = 0
    cleared: bool = False

    def needs_another_for(self, finding: Finding, now: float) -> bool:
        if finding.severity != self.severity and finding.severity == "error":
            return True
        if self.cleared:
            return self.returns < _MAX_QUICK_RETURNS or now > self.at + _RETURN_AFTER_S
        return finding.size >= 2 * self.size > 0


class Alerts:
    """Call `look` after each change to the Run. Commands run on other threads, so none holds anything up.

    `say` is given what they print, and what goes wrong. The latter also stays in `troubles`.
    """

    def __init__(
        self, command: str, say: Callable[[str], None] = lambda _: None, keep_batches: bool = False
    ) -> None:
        self.troubles: deque[str] = deque(maxlen=3)
        self._command = command
        self._say = say
        self._keeps_batches = keep_batches
        self._version: Hashable = None
        self._updates: deque[tuple[dict[Hashable, Finding], float]] = deque()
        self._wakeup = threading.Event()
        self._closing = False
        self._give_up_at = math.inf
        # Only the alerts' thread uses the rest.
        self._serious: dict[Hashable, Finding] = {}
        self._due: dict[Hashable, float] = {}  # The findings that need an alert, and when to send it.
        self._sent: dict[Hashable, _SentAlert] = {}
        self._credit = {"warning": float(BURST), "error": float(BURST)}
        self._refilled = time.monotonic()
        self._said_limit = False
        self._running: list[threading.Thread] = []
        self._thread = threading.Thread(target=self._serve, name="alerts", daemon=True)

    def look(self, run: Run) -> None:
        """Queues an alert for each new or worse finding.

        It waits for a file's end, where a finding may have cleared.
        """
        version = run.version(Finding)
        if version == self._version or (run.loading is not None and run.link is None):
            return
        self._version = version
        serious = {
            identity_of(finding): finding for finding in run.findings.of() if finding.severity != "info"
        }
        self._updates.append((serious, RANKS_SETTLE_S if len(run.ranks) > 1 else 0.0))
        self._wakeup.set()
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        """Sends what is due, and gives the commands a little time to finish."""
        self._closing = True
        self._give_up_at = time.monotonic() + _AT_CLOSE_S
        self._wakeup.set()
        try:
            if self._thread.is_alive():
                self._thread.join()
        except KeyboardInterrupt:
            self._give_up_at = 0.0
            self._thread.join()

    def _serve(self) -> None:
        while True:
            closing = self._closing
            now = time.monotonic()
            if not self._updates:  # One that came back too soon may be due by now.
                self._schedule(self._serious, 0.0, now)
            while self._updates:
                self._schedule(*self._updates.popleft(), now)
            self._send_due(math.inf if closing else now)
            if closing:
                break
            settling = any(at > now for at in self._due.values())
            self._wakeup.wait(_TICK_S if settling else THEN_EVERY_S / 10)
            self._wakeup.clear()
        if self._due:
            self._trouble(
                f"{counted(len(self._due), 'finding')} got no alert, because of the limit on their rate."
            )
        for thread in self._running:
            thread.join()

    def _schedule(self, serious: dict[Hashable, Finding], delay_s: float, now: float) -> None:
        """Takes the warnings and errors that hold now, and marks as due those that are new or worse."""
        for key in self._serious.keys() - serious.keys():
            self._due.pop(key, None)
            if key in self._sent:
                self._sent[key].cleared = True
        self._serious = serious
        for key, finding in serious.items():
            sent = self._sent.get(key)
            if sent is None or sent.needs_another_for(finding, now):
                self._due.setdefault(key, now + delay_s)

    def _send_due(self, by: float) -> None:
        """Sends the alerts that are due, the worst first. Those that the rate limit holds back stay due."""
        now = time.monotonic()
        for severity, credit in self._credit.items():
            self._credit[severity] = min(BURST, credit + (now - self._refilled) / THEN_EVERY_S)
        self._refilled = now
        for key, finding in self._serious.items():
            if key not in self._due or self._due[key] > by:
                continue
            if self._credit.get(finding.severity, 0) < 1:
                self._say_limit()
                continue
            self._credit[finding.severity] -= 1
            del self._due[key]
            before = self._sent.get(key)
            returns = before.returns if before else 0
            if before and before.cleared:
                returns += 1
            self._sent[key] = _SentAlert(finding.severity, finding.size, now, returns)
            self._running = [thread for thread in self._running if thread.is_alive()]
            self._running.append(threading.Thread(target=self._alert, args=(finding,), daemon=True))
            self._running[-1].start()

    def _say_limit(self) -> None:
        if not self._said_limit:
            self._said_limit = True
            self._trouble(
                f"Findings come too fast: after {BURST}, --on-finding runs once in {THEN_EVERY_S:g} s."
            )

    def _alert(self, finding: Finding) -> None:
        try:
            problem, output = self._run_command(finding)
        except OSError as error:
            problem = f"could not be started ({error.strerror})"
            output = ""
        if problem:
            last_line = masked(output.strip().rpartition("\n")[2])
            ending = f": {last_line}" if last_line else "."
            self._trouble(f"The --on-finding command for {finding.rule} {problem}{ending}")
        elif output.strip():
            self._say(output.strip())

    def _run_command(self, finding: Finding) -> tuple[str, str]:
        """Returns what went wrong, if anything, and what the command printed.

        Its input and output are files, since a pipe could block either side.
        """
        (row,) = findings_table([finding if self._keeps_batches else without_content(finding)]).records()
        words = {
            "TMON_RULE": finding.rule,
            "TMON_SEVERITY": finding.severity,
            "TMON_MESSAGE": finding.message,
        }
        environment = {
            **os.environ,
            **{name: printable(text)[:_LONGEST_MESSAGE] for name, text in words.items()},
        }
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as printed:
            given.write(json.dumps(strict(row)).encode() + b"\n")
            given.seek(0)
            process = subprocess.Popen(
                self._command,
                shell=True,
                stdin=given,
                stdout=printed,
                stderr=printed,
                env=environment,
                start_new_session=True,
            )
            problem = self._wait_for(process)
            printed.seek(max(0, printed.seek(0, os.SEEK_END) - _MAX_OUTPUT_BYTES))
            return problem, printed.read().decode(errors="replace")

    def _wait_for(self, process: subprocess.Popen[bytes]) -> str:
        """Returns how the command failed, or "" if it succeeded."""
        began = time.monotonic()
        while time.monotonic() < min(began + TIMEOUT_S, self._give_up_at):
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = process.wait(_TICK_S)
                if code < 0:
                    return f"was killed by signal {-code}"
                return f"failed with code {code}" if code else ""
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return f"had not finished after {time.monotonic() - began:.0f} s, and was stopped"

    def _trouble(self, text: str) -> None:
        self.troubles.append(text)
        self._say(text)
