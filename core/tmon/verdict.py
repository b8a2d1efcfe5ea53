"""The state of a Run in words: whether its numbers are fresh, what was checked, and what was not."""

from __future__ import annotations

from collections.abc import Sequence

from .events import Finding
from .run import Run
from .store.ranks import Rank
from .wording import counted, duration, listed, number

_SILENT_S = 4.0
# The rules on what stays the same need about this many samples.
_SAMPLES_TO_JUDGE = 5


def state(run: Run, rank: int | None, now: float) -> str:
    """LIVE, or how it is not."""
    if run.loading is not None and (run.link is None or run.link.refusal):
        return f"LOADING {run.loading:.0%}"
    ranks = [
        each for each in ([run.rank(rank)] if rank is not None else run.ranks.values()) if each and each.hello
    ]
    if not ranks:
        ended = any(each.ended for each in run.ranks.values())
        return (
            "ENDED" if ended else "" if run.link is None else "LOGS ONLY" if run.link.refusal else "WAITING"
        )
    running = [each for each in ranks if each.ended is None]
    if not running:
        return "DETACHED" if all(each.ended and each.ended.detached for each in ranks) else "ENDED"
    freshest = max(running, key=lambda each: each.heard)
    # A recording that has outgrown its allowance keeps fewer heartbeats, and another host's clock may be off.
    if now - freshest.heard > (_SILENT_S if run.link else 5 * _SILENT_S):
        return f"STALE {duration(now - freshest.heard)}"
    return _activity(freshest, now if run.link else freshest.heard)


def _activity(rank: Rank, now: float) -> str:
    status, latest = rank.status, rank.latest
    validating = status is not None and status.activity == "validation" and status.idle_s < 2
    if latest is None:
        return "VALIDATING" if validating else "WAITING"
    if now - latest.time > max(2.5, 3 * (rank.step_s or 0)):
        return "VALIDATING" if validating else f"WAITING {duration(now - latest.time)}"
    return "LIVE"


def tally(run: Run, rank: int | None = None) -> str:
    return tally_of(run.findings.of(rank))


def tally_of(findings: Sequence[Finding]) -> str:
    counts = [(sum(finding.severity == kind for finding in findings), kind) for kind in ("error", "warning")]
    return listed(counted(count, kind) for count, kind in counts if count)


def nothing_found(run: Run, rank: int | None = None) -> str:
    """For when there is no error or warning. It says how much that is worth."""
    lead = run.rank(rank)
    if lead is not None and lead.latest is not None:
        span = f"{lead.first_step:,} to {lead.latest.step:,}" if lead.steps > 1 else f"{lead.latest.step:,}"
        watched = f"{counted(lead.steps, 'step')} ({span})"
        if any(topic == "thinned" for _, topic in run.notes):
            watched = f"steps {span}"
        found = f"No error or warning in {watched} and {counted(len(run.tensors.names()), 'tensor')}."
        if run.tensors.samples < _SAMPLES_TO_JUDGE or lead.steps < 20:
            found += " That is too few steps to judge what builds up: dead units, stuck weights, spikes."
        return found
    if run.loading is not None:
        return "Still reading."
    if run.link is not None and not run.link.refusal:
        return f"Nothing has been checked yet: waiting for {run.link.waiting or 'its next step'}."
    if run.diagnostics:
        limitless = [text for (_, topic), text in run.notes.items() if topic == "limits"]
        if len(limitless) >= len(run.diagnostics):
            return f"{limitless[0].rstrip('.')}. It holds no NaN or Inf."
        return "Every declared limit that could be checked is kept, and there is no NaN or Inf."
    if run.metrics.runs():
        return "The logs report no fault. They hold no tensors, so none was checked."
    return "Nothing has been checked: there are no tensors or logs here."


def caveats(run: Run) -> list[str]:
    """All that a reader must know besides the findings."""
    lines = [run.link.refusal] if run.link is not None and run.link.refusal else []
    endings: dict[str, list[int]] = {}
    for number_, rank in sorted(run.ranks.items()):
        if rank.ended is not None and not (rank.ended.detached and rank.ended.how.endswith("watched")):
            endings.setdefault(rank.ended.how, []).append(number_)
    for how, ranks in endings.items():
        lines.append(f"{'The job' if len(ranks) == len(run.ranks) else f'Rank {listed(ranks)}'} {how}.")
    several = len({name for name, _ in run.notes} | set(run.diagnostics)) > 1 and run.link is None
    lines += [f"{name}: {text}" if several else text for (name, _), text in run.notes.items()]
    lines += dict.fromkeys(done.error for done in run.done.values() if done.error and done.id != "*")
    if run.link is not None and run.loading is not None:
        lines.append(f"Only {run.loading:.0%} of the job's logs has been read.")
    for name, count in run.unreadable_counts.items():
        first = next((line.source for line in run.unreadable if line.run == name), name)
        lines.append(f"{counted(count, 'line')} could not be read, the first at {first}.")
    world = run.world
    if world > len(run.ranks) > 0:
        lines.append(f"Only {len(run.ranks)} of the job's {world} ranks are seen here.")
    if len(run.ranks) > 1 and world > 1 and not run.comparison.compared:
        lines.append(
            "The ranks' parameters have not been compared: that takes DistributedDataParallel, and up to 25 steps."
        )
    return lines + _cost_caveat(run)


def _cost_caveat(run: Run) -> list[str]:
    lead = run.rank(None)
    status = lead.status if lead is not None and lead.ended is None else None
    if status is None or status.check_cost is None or status.check_cost <= status.budget or status.tracing:
        return []
    return [
        f"Steps are so short that the NaN check on each costs {number(100 * status.check_cost, 2)}%, "
        f"more than the budget of {number(100 * status.budget)}%."
    ]
