"""The top two lines of every screen."""

from __future__ import annotations

import math

from tmon.common.wording import duration, long_time, number
from tmon.report import coverage, pace, verdict
from tmon.report.losses import headline_loss
from tmon.report.speed.compiling import is_compiling

from .overview.compared_curves import compared_runs, shown_run
from .session import Session
from .text import Line, fitted, length, line, shorten

TABS = ("Overview", "Violations", "Tensors", "Ops", "Epochs", "Time", "Batch")


def status_line(session: Session, width: int) -> Line:
    run = session.run
    process = session.run.rank(session.rank)
    state = _state(session)
    title = session.file if len(session.files) > 1 and session.file else session.title
    files = session.files
    which_file = f"file {files.index(title) + 1}/{len(files)}" if len(files) > 1 else ""
    level = run.link.level if run.link and run.link.level not in ("attaching", "logs only") else ""
    # Where there is no room, the items with the highest numbers are left out.
    items = [
        (0, line(shorten(title, max(20, width // 2 if process is None else width // 4)), "strong")),
        (0, line(which_file)),
        (7, line(level, "faint")),
        (1, line(_ranks(session))),
        (0, line(state, _tone(state))),
    ]
    if process is not None and process.latest is not None:
        step = process.latest
        status = process.status
        live = state == "LIVE"
        total = status.total_steps if status else None
        left_s = pace.seconds_left(process) if live else None
        items += [
            (1, line(f"{shorten(shown_run(run), 20)}:" if compared_runs(run) else "", "faint")),
            (6, line("" if step.epoch is None else f"epoch {step.epoch}")),
            (1, line(f"step {step.step:,}" + (f"/{total:,}" if total else ""))),
            (3, _loss(session)),
            (5, line(_pace(process.step_s) if process.step_s and live else "")),
            (4, line("" if left_s is None else f"{long_time(left_s)} left")),
        ]
        if status is not None and status.cost is not None and process.ended is None:
            items.append((2, line(f"overhead {coverage.overhead(status.cost)}")))
    return fitted(items, width)


def _tone(state: str) -> str:
    if state == "LIVE":
        return "best"
    return "faint" if state.startswith("changed") else "warning strong"


def _loss(session: Session) -> Line:
    loss = headline_loss(session.run, session.rank)
    if loss is None:
        return line()
    whose = "mean" if loss.is_mean else loss.whose
    text = f"{whose} loss {number(loss.value)}".lstrip()
    return line(text, "" if math.isfinite(loss.value) else "error")


def _pace(step_s: float) -> str:
    return f"{number(1 / step_s, 2)} step/s" if step_s <= 1 else f"{number(step_s, 2)} s/step"


def _state(session: Session) -> str:
    if session.frozen:
        return "FROZEN"
    if session.monitor.hung():
        return "READ HUNG"
    if session.step is not None:
        return f"{'SEEKING' if session.seeking else 'PAST'} {session.step}"
    now = session.clock()
    changes = [
        modified for source in session.monitor.sources if (modified := getattr(source, "modified", None))
    ]
    age = f"changed {duration(max(0, now - max(changes)))} ago" if changes and session.job is None else ""
    state = verdict.state(session.run, session.rank, now)
    if is_compiling(session.run, session.rank):
        return state.replace("WAITING", "COMPILING")
    return state or age


def _ranks(session: Session) -> str:
    count = len(session.run.ranks)
    world = session.run.world
    if session.rank is not None:
        return f"rank {session.rank}/{max(count, world)}" if count else f"rank {session.rank}"
    if world > count > 0:
        return f"{count} of {world} ranks"
    return f"{count} ranks" if count > 1 else ""


def tabs_line(session: Session, current: int, width: int) -> Line:
    serious = [finding for finding in session.findings() if finding.severity != "info"]
    items = []
    for at, name in enumerate(TABS):
        count = f" {len(serious):,}" if name == "Violations" and serious else ""
        tone = serious[0].severity if count else ""
        text = f"{at + 1} {name}{count}"
        items.append((0, line(f"[{text}]", f"{tone} strong") if at == current else line(f" {text} ", tone)))
    # Tracing can move the last bits of the job's numbers, so it is never left off the screen.
    reasons = [
        r.status.tracing for r in session.run.ranks.values() if r.status and r.status.tracing and not r.ended
    ]
    asked = session.job.request if session.job is not None and session.has_probe else None
    if (session.hunting and asked) or "hunt" in reasons:
        items.append((-1, line(" TRACING: HUNT ", "warning cursor")))
    elif reasons or (asked and any(task.id not in session.run.done for task in asked.tasks)):
        items.append((-1, line(" TRACING OPS ", "warning cursor")))
    for at in reversed(range(len(TABS))):  # Where there is no room, the last tabs keep only their numbers.
        if at != current and sum(length(spans) for _, spans in items) > width:
            items[at] = (0, line(f" {at + 1} "))
    return fitted(items, width, gap="")
