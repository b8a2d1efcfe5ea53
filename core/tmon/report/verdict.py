"""The state of a Run in words: whether its numbers are fresh, what was checked, and what was not."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ..common.wording import counted, duration, listed, percent
from ..events import FAULT, Ending, Finding, Gap, TaskFailed
from ..events.files import LEFT_OUT
from ..run.ranks import Rank
from ..run.run import Run
from ..run.waiting import is_stalled, where_it_waits
from . import coverage

_SILENT_S = 4.0
# The overhead gets a note only if it is this far over the budget, after this many steps. The first steps cost more.
_WELL_OVER = 1.25
_STEPS_TO_SETTLE = 30


def state(run: Run, rank: int | None, now: float) -> str:
    """Returns the word for the status line: LIVE, or else why no steps are coming."""
    if run.loading is not None and (run.link is None or run.link.refusal):
        return f"LOADING {run.loading:.0%}"
    if where_it_waits(run) and is_stalled(run):
        return "STALLED"
    ranks = [
        each for each in ([run.rank(rank)] if rank is not None else run.ranks.values()) if each and each.hello
    ]
    if not ranks:
        if any(each.ended for each in run.ranks.values()):
            return "ENDED"
        if run.link is None:
            return ""
        return "LOGS ONLY" if run.link.refusal else "WAITING"
    running = [each for each in ranks if each.ended is None]
    if not running:
        return "DETACHED" if all(each.ended and each.ended.detached for each in ranks) else "ENDED"
    freshest = max(running, key=lambda each: each.heard)
    if _is_silent(run, freshest, now):
        return f"STALE {duration(now - freshest.heard)}"
    now = now if run.link else freshest.heard
    if freshest.latest is not None and not _is_late(freshest, now):
        return "LIVE"
    if _is_validating(freshest):
        return "VALIDATING"
    return "WAITING" if freshest.latest is None else f"WAITING {duration(now - freshest.latest.time)}"


def _is_silent(run: Run, rank: Rank, now: float) -> bool:
    # A recording that has outgrown its allowance keeps fewer heartbeats, and another host's clock may be off.
    return now - rank.heard > (_SILENT_S if run.link else 5 * _SILENT_S)


def _is_late(rank: Rank, now: float) -> bool:
    return rank.latest is not None and now - rank.latest.time > max(2.5, 3 * (rank.step_s or 0))


def _is_validating(rank: Rank) -> bool:
    return rank.status is not None and rank.status.activity == "validation" and rank.status.idle_s < 2


def tally(run: Run, rank: int | None = None) -> str:
    """Returns words such as `1 error and 2 warnings`, or nothing if there is neither."""
    return tally_of(run.findings.of(rank))


def tally_of(findings: Sequence[Finding]) -> str:
    counts = [(sum(finding.severity == kind for finding in findings), kind) for kind in ("error", "warning")]
    return listed(counted(count, kind) for count, kind in counts if count)


def job_ending(run: Run) -> str:
    """Says how the ranks that have ended did so. Empty while all of them run."""
    return " ".join(_endings(run, detached=False))


def told_by_findings(run: Run) -> str:
    """Returns the caveats that a list of the findings makes needless: how the job ended, if a finding says so."""
    launch = run.launches[-1].launch.number if run.launches else None
    is_told = any(each.rule == "job_failed" and each.launch == launch for each in run.findings.of())
    return job_ending(run) if is_told else ""


def interruption(run: Run, rank: int | None, now: float | None = None) -> str:
    """A sentence if the job is not training as far as can be seen: it has ended, gone silent or stopped stepping."""
    if ending := job_ending(run):
        return ending
    process = run.rank(rank)
    where = where_it_waits(run)
    if process is not None and process.ended is not None:
        return ""
    if process is None or process.latest is None:
        return where and f"No step has come since the attach. {where}"
    if now is not None and _is_silent(run, process, now):
        return f"Nothing has been heard from the job for {duration(now - process.heard)}. {where}".rstrip()
    now = now if now is not None and run.link else process.heard
    if _is_late(process, now) and (where or not _is_validating(process)):
        return f"No step has come for {duration(now - process.latest.time)}. {where}".rstrip()
    return where


def nothing_found(
    run: Run, rank: int | None = None, now: float | None = None, beside_findings: bool = False
) -> str:
    """Returns the headline for a run with no error or warning, which says what was and was not checked.

    `beside_findings` leaves it to a finding, if there is one, to say how the job ended.
    """
    process = run.rank(rank)
    stopped = interruption(run, rank, now)
    is_told = beside_findings and bool(told_by_findings(run))
    if process is not None and process.latest is not None:
        span = (
            f"{process.first_step:,} to {process.latest.step:,}"
            if process.steps > 1
            else f"{process.latest.step:,}"
        )
        watched = f"{counted(process.steps, 'step')} ({span})"
        if any(topic == "thinned" for _, topic in run.notes):
            watched = f"steps {span}"
        opening = f"{stopped} Until then, no" if stopped else "No"
        if is_told:
            opening = "Until the job ended, no"
        tensors = counted(coverage.tensors_checked(run, rank), "tensor")
        return (
            f"{opening} error or warning in {watched} and {tensors}. {coverage.checked(run, rank)}".rstrip()
        )
    if is_told:
        return "Nothing has been checked."
    if stopped:
        return f"{stopped} Nothing has been checked."
    if run.loading is not None:
        return "Still reading."
    if run.link is not None and not run.link.refusal:
        return f"Nothing has been checked yet: waiting for {run.link.waiting or 'its next step'}."
    lacking = (
        "the logs hold no training numbers" if _ended_early(run) else "there are no tensors or logs here"
    )
    return _of_files(run) or f"Nothing has been checked: {lacking}."


def _ended_early(run: Run) -> bool:
    return any(finding.rule == "job_failed" for finding in run.findings.of())


def _of_files(run: Run) -> str:
    """The all-clear on files. Empty if they hold nothing that could be checked."""
    if run.diagnostics:
        limitless = [text for (_, topic), text in run.notes.items() if topic == "limits"]
        if len(limitless) >= len(run.diagnostics):
            return f"{limitless[0].rstrip('.')}. It holds no NaN or Inf."
        return "Every declared limit that could be checked is kept, and there is no NaN or Inf."
    tensors = [each.get(name) for each in run.tensors.files.values() for name in each.names()]
    counted_whole = sum(tensor is not None and tensor.summary is not None for tensor in tensors)
    if counted_whole:
        others = len(tensors) - counted_whole
        rest = f" The other {others:,} could not be checked." if others else ""
        return f"No NaN or Inf in {counted(counted_whole, 'tensor')}.{rest}"
    logs = "The logs report no fault"
    if _ended_early(run):
        logs = "A launch ended early. The logs report no other fault"
    is_short = any(check.state == "pending" for check in run.judge.checks(None))
    short = " There are too few losses to judge divergence." if is_short else ""
    if any(tensor is not None and tensor.max is not None for tensor in tensors):
        return f"{logs}, and the histograms of {counted(len(tensors), 'tensor')} hold no NaN or Inf.{short}"
    if run.metrics.runs():
        return f"{logs}. They hold no tensor's values, so none was checked.{short}"
    return ""


def _endings(run: Run, detached: bool) -> list[str]:
    """How the ranks that have ended did so. With `detached`, also why the probe has left any that go on."""
    endings: dict[str, list[int]] = {}
    for number_, rank in sorted(run.ranks.items()):
        ended = rank.ended
        if ended is not None and (not ended.detached or (detached and ended.cause is not Ending.RELEASED)):
            endings.setdefault(ended.how, []).append(number_)
    return [
        f"{'The job' if len(ranks) == len(run.ranks) else f'Rank {listed(ranks)}'} {how}."
        for how, ranks in endings.items()
    ]


def caveats(run: Run, said: str = "") -> list[str]:
    """Returns all that a reader must know besides the findings, without the sentences that are in `said`."""
    return [text for text in keyed_caveats(run).values() if text not in said]


def file_caveats(run: Run) -> dict[Hashable, str]:
    """Only the caveats on what was read, for a command that checks for no fault."""
    return {**_notes(run), **_unreadable(run)}


def _notes(run: Run) -> dict[Hashable, str]:
    several = len({name for name, _ in run.notes} | set(run.tensors.files)) > 1 and run.link is None
    return {("note", *key): f"{key[0]}: {text}" if several else text for key, text in run.notes.items()}


def _unreadable(run: Run) -> dict[Hashable, str]:
    lines: dict[Hashable, str] = {}
    for name, count in run.unreadable_counts.items():
        first = next((line.source for line in run.unreadable if line.run == name), name)
        lines["unreadable", name] = f"{counted(count, 'line')} could not be read, the first at {first}."
    return lines


def keyed_caveats(run: Run, temporary: bool = True) -> dict[Hashable, str]:
    """Returns the caveats, each under a key that stays the same while its figures change.

    Without `temporary`, it leaves out those that may stop holding, such as that some ranks have not been seen yet.
    """
    lines: dict[Hashable, str] = {}
    if run.link is not None and run.link.refusal:
        lines["refusal"] = run.link.refusal
    lines.update((text, text) for text in _endings(run, detached=True))
    lines.update(coverage.blind_spots(run))
    lines.update(_notes(run))
    lines.update((done.error, done.error) for done in run.done.values() if done.error)
    if temporary and run.link is not None and run.loading is not None:
        lines["loading"] = f"Only {run.loading:.0%} of the job's logs has been read."
    lines.update(_unreadable(run))
    if not temporary:
        return lines
    if run.world > len(run.ranks) > 0:
        lines["ranks"] = f"Only {len(run.ranks)} of the job's {run.world} ranks are seen here."
    lines.update((("rule", name), text) for name, text in run.judge.caveats().items())
    lines.update(("cost", text) for text in cost_caveat(run))
    return lines


def why_unchecked(run: Run) -> str:
    """Why the lack of an error is no all-clear, so that `--check` must not pass. Empty if it is one."""
    if any(topic == FAULT for _, topic in run.notes):
        return "The probe failed, so what came after was not checked."
    if tasks := [failed.task for store in run.launches for failed in store.of_kind(TaskFailed)]:
        return f"A task of the probe failed ({listed(dict.fromkeys(tasks))}), so not all was checked."
    if rules := run.judge.failures():
        return f"A rule failed ({listed(rules)}), so not all was checked."
    if run.link is not None and is_stalled(run):
        return "The job is stalled, so the steps that were asked for were not checked."
    if any(topic == LEFT_OUT for _, topic in run.notes):
        return "Some of the input could not be read, so it was not checked."
    if run.versions[Gap]:
        return "The recording is damaged or cut short, so some of the run was not checked."
    if not _has_checked_anything(run):
        return "Nothing was checked."
    return ""


def _has_checked_anything(run: Run) -> bool:
    has_steps = any(rank.steps for store in run.launches for rank in store.ranks.values())
    return has_steps or bool(_of_files(run))


def cost_caveat(run: Run) -> list[str]:
    """Returns a sentence if the work that tmon does on every step is well over its budget."""
    process = run.rank(None)
    status = process.status if process is not None and process.ended is None else None
    if status is None or status.check_cost is None or status.allowance is None or status.tracing:
        return []
    if (
        process is None
        or process.steps < _STEPS_TO_SETTLE
        or status.check_cost <= _WELL_OVER * status.allowance
    ):
        return []
    return [
        f"Following each step takes {percent(status.check_cost)} of the job's time, which is over the budget of "
        f"{percent(status.allowance)}. That work cannot be done less often."
    ]
