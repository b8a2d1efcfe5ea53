"""Says which checks have run on a job, how often they run, and what they cannot see."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from ..common.names import tensor_kind
from ..common.wording import listed, percent
from ..events import Check, Status
from ..run.run import Run

# What each kind of check looks for, in the order in which they are listed.
KINDS = {
    "NaN": "NaN and Inf in the loss, gradients and weights",
    "dropout": "dropout that stays active in eval mode",
    "loop": "a missing zero_grad or update, a cut graph, the wrong mode, idle clipping, a learning rate that collapses",
    "loss": "a loss function that is given the wrong input, shape or targets",
    "outputs": "one output for all the examples of a batch",
    "layout": "a batch given first to a layer that takes the sequence first",
    "data": "batches that repeat",
    "labels": "a wrong shift, an end token that is never trained, padding in the loss, rows without targets",
    "padding": "padding that is attended or wastes time, a doubled start token",
    "attention": "attention that sees the future or another document",
    "validation": "validation rows that are also training rows",
    "course": "a loss that diverges or stays at chance, and spikes",
    "speed": "a slow loader, a slowdown, recompiling",
    "memory": "memory that keeps growing",
    "tensors": "dead units, stuck weights and other faults that build up in a layer",
}
# The same in a few words. They name faults, since "Checked: loss" would read as "the loss is right".
_FAULTS = {
    "loop": "known loop bugs",
    "dropout": "dropout in eval mode",
    "loss": "misused loss functions",
    "outputs": "constant outputs",
    "layout": "a swapped batch dim",
    "data": "repeated batches",
    "labels": "label mistakes",
    "padding": "padding mistakes",
    "attention": "attention leaks",
    "validation": "validation leaks",
    "course": "divergence",
    "speed": "slowdowns",
    "memory": "memory growth",
    "tensors": "dead or stuck layers",
}
_STATES = ("done", "pending", "blind")
LABELS = {"done": "Checked for", "pending": "Too early for", "blind": "Cannot check for"}
# Without Check events, as in an older recording: the rules on what builds up need about this much.
_SAMPLES_TO_JUDGE = 5
_STEPS_TO_JUDGE = 20


def checks(run: Run, rank: int | None) -> list[Check]:
    """Returns one check of each kind. With several ranks, it is that of the rank which has checked least."""
    least: dict[str, Check] = {}
    for check in (*run.states(Check, rank), *run.judge.checks(rank)):
        if check.kind not in least or _progress(check) > _progress(least[check.kind]):
            least[check.kind] = check
    order = [*KINDS, *least]
    return sorted(least.values(), key=lambda check: (_progress(check), order.index(check.kind)))


def _progress(check: Check) -> int:
    return _STATES.index(check.state) if check.state in _STATES else len(_STATES)


def checked(run: Run, rank: int | None) -> str:
    """Which kinds of check have run, which have not had enough steps, and which cannot see."""
    all_checks = checks(run, rank)
    process = run.rank(rank)
    if not all_checks:
        if process is None or process.steps < _STEPS_TO_JUDGE or run.tensors.samples < _SAMPLES_TO_JUDGE:
            return "That is too few steps to judge what builds up: dead units, stuck weights, spikes."
        return ""
    period = _check_period(process.status) if process is not None and process.status is not None else 1
    faults = {**_FAULTS, "NaN": f"NaN (beyond the loss, every {period:,} steps)" if period > 1 else "NaN"}
    sentences = []
    for state in _STATES:
        names = [faults.get(check.kind, check.kind) for check in all_checks if check.state == state]
        if names:
            sentences.append(f"{LABELS[state]}: {', '.join(names)}.")
    return " ".join(sentences)


def tensors_checked(run: Run, rank: int | None) -> int:
    unread = run.tensors.unread(rank)
    return len(run.tensors.names()) - sum(name in run.tensors for name in unread)


def first_sample(run: Run, rank: int | None) -> str:
    """How far the first pass over a big model has got. Empty once it is over."""
    process = run.rank(rank)
    seen = run.tensors.modules_seen()
    if process is None or process.status is None or seen is None or seen[0] >= seen[1]:
        return ""
    # After one whole period, the modules that are left are those that never run.
    return f"{seen[0]:,} of {seen[1]:,} modules sampled" if process.steps <= process.status.period else ""


def how_often(run: Run, rank: int | None) -> str:
    process = run.rank(rank)
    if process is None or process.status is None:
        return ""
    status = process.status
    progress = first_sample(run, rank)
    unread = {tensor_kind(name) for name in run.tensors.unread(rank)}
    gradients = "gradient norm" if "param_grad" in unread else "gradients"
    weights = "readable weights" if "param_value" in unread else "weights"
    text = f"Loss, {gradients} and {weights} checked every step"
    if (period := _check_period(status)) > 1:
        text = f"Loss checked every step, {gradients} and {weights} every {period:,}"
    if progress or not tensors_checked(run, rank):
        return f"{text}; {progress}." if progress else f"{text}."
    every = f"{status.period:,}" if status.period > 1 else "step"
    return f"{text}, {'the readable' if unread else 'all'} tensors every {every}."


def _check_period(status: Status) -> int:
    """Returns the steps between checks of gradients and weights. A sample of all tensors counts as one."""
    return min(status.check_period, status.period)


def overhead(cost: float) -> str:
    """Formats the probe's cost. Above 100% the job's own time is a small remainder, so the figure is rough."""
    return f"{100 * cost:.1f}%" if cost < 1 else f"~{round(100 * cost, -1):.0f}%"


def budget(run: Run, rank: int | None) -> str:
    """What the probe costs, and what it may."""
    process = run.rank(rank)
    status = process.status if process is not None else None
    if status is None or status.cost is None:
        return ""
    text = f"tmon takes {overhead(status.cost)} of the job's time"
    if status.check_cost is not None and status.allowance is not None:
        text += f", and {percent(status.check_cost)} only to follow its steps"
    text += f". Its budget is {percent(status.budget)}"
    if status.allowance is not None and status.allowance > 1.05 * status.budget:
        text += f", or {percent(status.allowance)} while its starting credit lasts"
    return f"{text}. --budget sets it."


def blind_spots(run: Run) -> dict[Hashable, str]:
    """A sentence for each thing that could not be read or checked, under a key for that thing."""
    unread = run.tensors.unread(None)
    lines: dict[Hashable, str] = {}
    for reason, count in Counter(unread.values()).items():
        names = [name for name, why in unread.items() if why == reason]
        what = listed(names) if count == 1 else f"{count:,} tensors, such as {names[0]},"
        lines["unread", reason] = f"{what} could not be read: {reason.rstrip('.')}."
    for check in checks(run, None):
        if check.state == "blind" and check.remark:
            lines["blind", check.kind] = check.remark
    return lines
