"""The answer to "is my run healthy?", as lines. The Overview draws them, and `tmon open` prints them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tmon import verdict
from tmon.events import Finding
from tmon.run import Run
from tmon.store.metrics import digits
from tmon.tables.epochs import short_names
from tmon.tables.findings import MARKS
from tmon.wording import counted, listed, number, size

from .charts import Curve, chart
from .epoch_curves import curves_of
from .text import Line, cut, fitted, line, plain, shorten, wrapped

_FEW_EPOCHS = 6


def overview(
    run: Run,
    findings: Sequence[Finding],
    rank: int | None,
    width: int,
    height: int,
    log: bool,
    extra: Sequence[str] = (),
) -> list[Line]:
    serious = [finding for finding in findings if finding.severity != "info"]
    top = _headline(run, serious, rank, width)
    figures = [row for row in _figures(run, rank, width) if plain(row)]
    room = max(2, height - len(top) - len(figures) - 2)
    notes = [
        row for note in (*extra, *verdict.caveats(run)) for row in wrapped(f"· {note}", width, indent="  ")
    ]
    notes = notes if len(notes) <= room else [*notes[: room - 1], line("· There is more: press i.", "faint")]
    room -= len(notes)
    curves, title, x_name = _curves(run, rank)
    others = serious[1 : 1 + max(0, room // 4 if curves else room)]
    listing = [_in_brief(finding, width) for finding in others]
    drawn = chart(curves, width, room - len(listing), log, title, x_name)
    return [*top, *listing, line(), *drawn, *([line()] if drawn else []), *figures, *notes]


def overview_lines(run: Run, rank: int | None, now: float) -> list[str]:
    """For a pipe: nothing is cut short, and there is no chart."""
    findings = run.findings.of(rank)
    serious = [finding for finding in findings if finding.severity != "info"]
    lines = [f"{verdict.tally(run, rank)}." if serious else verdict.nothing_found(run, rank)]
    lines += [f"{finding.severity} {finding.rule}: {finding.message}" for finding in findings[:10]]
    lines += [f"And {len(findings) - 10:,} more: `tmon violations` lists them."] if len(findings) > 10 else []
    lead = run.rank(rank)
    if lead is not None and lead.latest is not None:
        lines.append(
            f"{verdict.state(run, rank, now)}  step {lead.latest.step:,}  loss {number(lead.latest.loss, 4)}"
        )
    return [*lines, *filter(None, map(plain, _figures(run, rank, 1000))), *verdict.caveats(run)]


def _headline(run: Run, serious: Sequence[Finding], rank: int | None, width: int) -> list[Line]:
    if not serious:
        return wrapped(verdict.nothing_found(run, rank), width, "strong")
    worst = serious[0]
    more = f"Enter shows more. In all, {verdict.tally_of(serious)}."
    return [
        *wrapped(f"{worst.severity.upper()}  {worst.message}", width, f"{worst.severity} strong", most=4),
        line(more, "faint"),
    ]


def _in_brief(finding: Finding, width: int) -> Line:
    text = cut(finding.message, width - 2)
    if finding.tensor and finding.limit is not None and len(finding.message) > width - 2:
        count = f"{finding.count}/{finding.total} " if finding.total else ""
        text = f"{finding.rule[:20]} {count}at {number(finding.worst)}, against {number(finding.limit)}: "
        text += shorten(finding.tensor, width - 2 - len(text))
    return [(f"{MARKS[finding.severity]} ", finding.severity), (text, "")]


def _curves(run: Run, rank: int | None) -> tuple[list[Curve], str, str]:
    lead = run.rank(rank)
    if lead is not None and len(lead.loss):
        return [Curve("loss", list(zip(lead.loss.steps, lead.loss.values)))], "loss", "step"
    runs, names = run.metrics.runs(), run.metrics.metrics()
    if not names:
        return [], "", ""
    by_step = len(runs) == 1 and len(run.metrics.table(names[0])) < _FEW_EPOCHS
    curves, x_name = curves_of(run.metrics, names[0], by_step)
    return curves if any(len(curve.points) > 1 for curve in curves) else [], names[0], x_name


def _pair(name: str, value: str | None) -> Line:
    return [(f"{name} ", "faint"), (value, "")] if value and value != "-" else []


def _figures(run: Run, rank: int | None, width: int) -> Iterator[Line]:
    def row(*pairs: Line) -> Line:
        return fitted(list(enumerate(pairs)), width, gap="   ")

    lead = run.rank(rank)
    if lead is not None and lead.latest is not None:
        step = lead.latest
        yield row(
            _pair("lr", number(step.lr)),
            _pair("grad norm", number(lead.grad_norm)),
            _pair("step time", (lead.step_s and f"{number(lead.step_s * 1000)} ms") or None),
            _pair("loss scale", number(step.scale)),
            _pair("skipped", f"{lead.skipped:,} of {lead.steps:,}" if step.scale is not None else None),
        )
    if run.load is not None and not any(
        each.ended and not each.ended.detached for each in run.ranks.values()
    ):
        load = run.load
        yield row(
            _pair("CPU", None if load.cpu_pct is None else f"{load.cpu_pct:.0f}%"),
            _pair("memory", size(load.memory_bytes)),
            _pair("GPU", None if load.gpu_pct is None else f"{load.gpu_pct:.0f}%"),
            _pair("GPU memory", (load.gpu_memory_bytes and size(load.gpu_memory_bytes)) or None),
            _pair("ranks", str(len(run.ranks)) if len(run.ranks) > 1 else None),
        )
    if lead is not None and lead.status is not None and lead.hello is not None:
        period = lead.status.period
        yield row(
            _pair(
                "sampling",
                f"{len(run.tensors.names()):,} tensors every {counted(period, 'step') if period > 1 else 'step'}",
            ),
            _pair("back end", lead.status.backend),
            _pair("torch", lead.hello.torch),
        )
    yield from _files(run, width)


def _files(run: Run, width: int) -> Iterator[Line]:
    runs = run.metrics.runs()
    for name, short in short_names(runs).items():
        metric = run.metrics.metrics(name)[0]
        rows = [row for row in run.metrics.table(metric) if row.run == name]
        best = next((row for row in rows if row.best), None)
        value = None if best is None else best.valid or best.test or best.train
        if best is not None and value is not None and len(rows) > 1:
            where = (
                f"step {best.step:,}"
                if best.epoch is None and best.step is not None
                else f"epoch {best.epoch}"
            )
            precision = digits(cell.value for row in rows[-200:] if (cell := getattr(row, value.split)))
            text = f"{number(value.value, precision)} at {where}"
            yield _pair(f"{short}: " * (len(runs) > 1) + f"best {value.split} {metric}", text)
    for name in dict.fromkeys(of for of, _ in run.facts):
        facts = [_pair(fact, value) for (of, fact), value in run.facts.items() if of == name]
        yield fitted(list(enumerate(facts)), width, gap="   ")
    for name, index in run.diagnostics.items():
        yield _pair(f"{name}:", counted(len(index), "tensor"))
    if run.traces.steps and not run.ranks:
        steps = run.traces.of(None)
        yield _pair(
            "ops", f"{sum(len(step.ops) for step in steps):,} in step {listed(step.step for step in steps)}"
        )
