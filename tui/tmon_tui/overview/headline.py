"""The top of the Overview: the verdict, and the other findings in a line each."""

from __future__ import annotations

from collections.abc import Sequence

from tmon.common.wording import number, printable
from tmon.report import verdict
from tmon.report.finding_groups import FindingGroup
from tmon.report.tables.findings import MARKS
from tmon.run.run import Run

from ..text import Line, cut, line, plain, without_wrappers, wrapped
from .compared_curves import compared_runs, shown_run

_MAX_LINES = 4  # Of a finding, which Enter opens in full.
_MAX_LINES_IF_CLEAR = 8  # The all-clear ends with what was not checked, which must not be cut off.


def headline(
    run: Run, serious: Sequence[FindingGroup], rank: int | None, now: float | None, width: int
) -> list[Line]:
    """The worst finding; or failing that the all-clear, which only a job that is seen to be training gets."""
    if serious:
        group = serious[0]
        severity = group.worst.severity
        opening = "" if len(group.findings) == 1 else f"{group.title}."
        text = f"{opening} The worst: {group.worst.message}" if opening else group.worst.message
        stopped = (
            verdict.interruption(run, rank, now) if group.worst.rule not in ("stalled", "job_failed") else ""
        )
        stressed = opening or group.worst.seen or text
        lines = _labelled(severity.upper(), severity, text, stressed, width, _MAX_LINES)
        return lines + wrapped(stopped, width, "strong", most=2)
    text = verdict.nothing_found(run, rank, now)
    if compared_runs(run):
        text = f"{shown_run(run)}: {text}"
    process = run.rank(rank)
    if process is None or process.latest is None or process.ended or verdict.interruption(run, rank, now):
        return wrapped(text, width, "strong", most=_MAX_LINES_IF_CLEAR)
    return _labelled("OK", "best", text, "", width, _MAX_LINES_IF_CLEAR)


def _labelled(label: str, label_tone: str, text: str, stressed: str, width: int, most: int) -> list[Line]:
    """A headline behind its label. Its opening, `stressed`, says what was found, and takes the label's tone."""
    badge = f" {label} "
    rows = [plain(row) for row in wrapped(f"{'x' * len(badge)} {text}", width, most=most)]
    rows[0] = rows[0][len(badge) :]
    left = len(printable(stressed)) + 1 if stressed else 0
    tone = f"{label_tone} strong"
    lines: list[Line] = []
    for row in rows:
        lines.append([(row[: max(0, left)], tone), (row[max(0, left) :], "")])
        left -= len(row) + 1
    return [[(badge, f"{label_tone} strong cursor"), *lines[0]], *lines[1:]]


def others(groups: Sequence[FindingGroup], most: int, width: int) -> list[Line]:
    """The other findings in at most `most` lines, of which the last says how many more there are."""
    if len(groups) <= most:
        return [_in_brief(group, width) for group in groups]
    left = [finding for group in groups[max(0, most - 1) :] for finding in group.findings]
    more = line(f"And {verdict.tally_of(left)}: press 2.", "faint")
    return [*(_in_brief(group, width) for group in groups[: max(0, most - 1)]), more]


def _in_brief(group: FindingGroup, width: int) -> Line:
    finding = group.worst
    text = cut(finding.message if len(group.findings) == 1 else f"{group.title}.", width - 2)
    if len(group.findings) == 1 and finding.tensor and finding.limit is not None and text != finding.message:
        count = f"{finding.count}/{finding.total} " if finding.total else ""
        text = f"{finding.rule[:20]} {count}at {number(finding.worst)}, against {number(finding.limit)}: "
        text += without_wrappers(finding.tensor, width - 2 - len(text))
    return [(f"{MARKS[finding.severity]} ", finding.severity), (text, "")]
