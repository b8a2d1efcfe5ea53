"""Findings, worst first."""

from __future__ import annotations

from collections.abc import Sequence

from ..events import Finding
from ..rules.job.origin import short_op
from .spark import sparkline
from .table import Column, Row, Table, figure

FIELDS = (
    *("rule", "severity", "tensor", "step", "rank", "message", "dim", "count", "total", "worst", "limit"),
    *("phase", "op", "module", "source", "exact", "repro", "weights_harmed", "last_step", "run"),
)
MARKS = {"error": "E", "warning": "W", "info": "i"}


def _subject(row: Row) -> str:
    return str(row["tensor"] or row["module"] or (row["op"] and short_op(row["op"])) or "the run")


_ON_SCREEN = (
    Column("", "severity", 1, lambda row: MARKS.get(row["severity"], "?")),
    Column(
        "COUNT", "share", 8, lambda row: f"{row['count']}/{row['total']}" if row["total"] else "", right=True
    ),
    Column("TENSOR", "tensor", 18, _subject, grows=3, is_name=True),
    Column("RULE", "rule", 12, grows=1),
    figure("WORST", "worst", width=7),
    figure("LIMIT", "limit", width=5),
    Column("SINCE", "step", 6, right=True),
    Column("TREND", "last_step", 8, lambda row: sparkline(row["trend"], floor=0), optional=1),
    Column("MESSAGE", "message", 50, grows=6, optional=2),
)
_PRINTED = (
    Column("SEVERITY", "severity", 0),
    Column("RULE", "rule", 0),
    Column("MESSAGE", "message", 0),
)


def findings_table(findings: Sequence[Finding], printed: bool = False, empty: str = "") -> Table:
    by_key = {
        (*finding.key, finding.rank if finding.rule == "non_finite" else None): finding
        for finding in findings
    }

    def row(key: tuple[object, ...]) -> Row:
        finding = by_key[key]  # type: ignore[index]
        share = finding.count / finding.total if finding.total and finding.count is not None else None
        return {
            **vars(finding),
            "share": share,
            "tone": finding.severity,
            "caption": finding.message,
            "finding": finding,
        }

    def label(key: tuple[object, ...]) -> str:
        finding = by_key[key]  # type: ignore[index]
        return f"{finding.tensor or ''} {finding.rule} {finding.severity} {finding.module or ''}"

    columns: Sequence[Column] = _ON_SCREEN
    if printed:
        columns = (*([Column("RUN", "run", 0)] if len({f.run for f in findings}) > 1 else []), *_PRINTED)
    elif all(finding.step is None for finding in findings):
        trends = any(finding.trend for finding in findings)
        columns = [c for c in _ON_SCREEN if c.title != "SINCE" and (trends or c.title != "TREND")]
    return Table(columns, list(by_key), row, FIELDS, label, empty)
