"""The overview for a pipe: nothing is cut short, and there is no chart."""

from __future__ import annotations

from tmon.report import coverage, verdict
from tmon.report.finding_groups import grouped
from tmon.report.tables.findings import with_run_names
from tmon.run.run import Run

from ..text import in_rows, plain
from . import facts

_MAX_ROWS = 10
_WIDTH = 1000


def overview_lines(run: Run, rank: int | None, now: float) -> list[str]:
    tally = verdict.tally(run, rank)
    groups = grouped(with_run_names(run.findings.of(rank), run.metrics.runs()))
    lines = [f"{tally}." if tally else verdict.nothing_found(run, rank, now, beside_findings=True)]
    for group in groups[:_MAX_ROWS]:
        worst = group.worst
        several = len(group.findings) > 1
        opening = (
            f"{worst.severity}: {group.title}. The worst" if several else f"{worst.severity} {worst.rule}"
        )
        lines.append(f"{opening}: {worst.message}")
    if len(groups) > _MAX_ROWS:
        lines.append(f"And {len(groups) - _MAX_ROWS:,} more: `tmon violations` lists them.")
    process = run.rank(rank)
    if process is not None and process.latest is not None:
        figures = in_rows(facts.of_steps(run, rank).values(), _WIDTH)
        lines.append(
            f"{verdict.state(run, rank, now)}  step {process.latest.step:,}  {''.join(map(plain, figures))}"
        )
    lines += [
        facts.model(run, rank),
        coverage.how_often(run, rank),
        *map(plain, facts.of_files(run, _WIDTH, every_run=True)),
    ]
    said = f"{lines[0]} {verdict.told_by_findings(run)}"
    return [*filter(None, lines), *verdict.caveats(run, said)]
