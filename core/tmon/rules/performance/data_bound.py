"""The rule data_bound."""

from __future__ import annotations

import math
import os
from collections import deque
from dataclasses import dataclass

from ...common.wording import counted, number, percent, short_time
from ...events import Loader, LoadingLine, StackFrame, StackSamples
from ...events.speed import PREFETCH
from ..base import DONE, Coverage, Rule, StepRow
from .epoch_waits import EpochWaits

SLOW_LOADING = "Batches are loaded too slowly"  # The cause that it shares with what follows from it.
PREFETCH_ADVICE = (
    "A thread prefetches the batches, and cannot keep up. "
    "Give its DataLoader more workers, or make loading cheaper."
)

_CLEARS_AT = 2 / 3  # The finding clears at this share of its thresholds, so that it does not come and go.
_WINDOWS = 3
_WINDOW_STEPS = 6
_WINDOW_S = 0.3
_MAX_WINDOW_STEPS = 30
_MAX_HELD_BACK = 3  # The finding waits for up to this many windows while the slow line is searched for.


def phases_of(step: StepRow) -> tuple[float, float, float, float, float] | None:
    """Returns the times of PHASES and of the rest of the loop, or None if they say nothing of the job's speed.

    They leave out validation, generation, tmon's own time, and the waits that begin an epoch.
    """
    if step.loop_s is None:
        return None
    wait_s = max(0.0, (step.data_s or 0.0) - (step.epoch_wait_s or 0.0))
    return wait_s, step.forward_s or 0.0, step.backward_s or 0.0, step.optimizer_s or 0.0, step.loop_s


@dataclass(slots=True)
class _Window:
    """Some steps in a row."""

    first: int
    steps: int = 0
    wait_s: float = 0.0
    seconds: float = 0.0
    loop_s: float = 0.0  # The part of `seconds` that can hold a wait for another thread.
    prefetch_s: float = 0.0  # The part of `wait_s` that is such a wait.


class DataBound(Rule):
    """The job spends much of its time waiting for a DataLoader.

    It judges sums and not medians: n workers deliver their batches together, so only one step in n waits.
    The waits with which epochs start are judged apart, against whole epochs.
    """

    name = "data_bound"
    settings = {"share": 0.3, "wait_s": 0.01, "epoch_start_s": 0.15}
    uses = (Loader, LoadingLine, StackSamples)
    kind = "speed"
    waiting = "Slow loading takes 18 steps or more to judge."

    def __init__(self) -> None:
        self._open: _Window | None = None
        self._windows: deque[_Window] = deque(maxlen=_WINDOWS)
        self._loader: Loader | None = None
        self._line: LoadingLine | None = None
        self._held_back = 0
        self._raised = False
        self._epochs = EpochWaits()
        self._raised_for_epochs = False
        # The totals of the last StackSamples that was used: its steps, and its wait for a prefetching thread.
        self._sampled_steps = 0
        self._sampled_wait_s = 0.0
        self._prefetch_s = 0.0  # The recent wait for such a thread, for each step.
        self._prefetch_line: StackFrame | None = None

    def coverage(self) -> Coverage:
        judged = len(self._windows) == _WINDOWS and (self._raised or not self._held_back)
        return DONE if judged else Coverage("pending", self.waiting)

    def on_fact(self, fact: Loader | LoadingLine | StackSamples) -> None:
        if isinstance(fact, StackSamples):
            self._note_prefetching(fact)
            return
        if isinstance(fact, Loader):
            self._loader = fact
        elif fact.from_outside or self._line is None or not self._line.from_outside:
            self._line = fact
        if self._held_back or self._raised:
            self._judge()

    def _note_prefetching(self, samples: StackSamples) -> None:
        """A wait for a thread that reads the loader is in no row. It is known only from samples of the stack."""
        found = next((each for each in samples.times if (each.phase, each.kind) == ("loop", PREFETCH)), None)
        steps = samples.steps - self._sampled_steps
        if steps < _WINDOW_STEPS:
            return
        if found is not None:
            self._prefetch_s = (found.seconds - self._sampled_wait_s) / steps
            self._prefetch_line = found.line
        self._sampled_steps = samples.steps
        self._sampled_wait_s = 0.0 if found is None else found.seconds

    def on_step(self, step: StepRow) -> None:
        phases = phases_of(step)
        if phases is None:
            return
        has_ended = self._epochs.add(step, self._loader.workers if self._loader else 0)
        if has_ended or self._raised_for_epochs:
            self._judge_epochs(has_ended)
        if self._open is None:
            self._open = _Window(step.step)
        window = self._open
        window.steps += 1
        window.wait_s += phases[0]
        window.loop_s += phases[-1]
        window.seconds += sum(phases) + (step.generate_s or 0.0)
        if window.steps < _WINDOW_STEPS or (window.seconds < _WINDOW_S and window.steps < _MAX_WINDOW_STEPS):
            return
        if self._loader is None or window.steps % max(1, self._loader.workers) == 0:
            window.prefetch_s = min(window.loop_s, self._prefetch_s * window.steps)
            window.wait_s += window.prefetch_s
            self._windows.append(window)
            self._open = None
            self._judge()

    def _waits(self, window: _Window, leeway: float = 1.0) -> bool:
        least_s = max(self.settings["share"] * window.seconds, self.settings["wait_s"] * window.steps)
        return window.wait_s >= leeway * least_s and window.wait_s > 0

    def _judge(self) -> None:
        windows = self._windows
        if len(windows) < _WINDOWS or self._raised_for_epochs:
            return
        whole = _Window(windows[0].first)
        for each in windows:
            whole.steps += each.steps
            whole.wait_s += each.wait_s
            whole.seconds += each.seconds
            whole.prefetch_s += each.prefetch_s
        waiting = [self._waits(each, _CLEARS_AT) for each in windows]
        if not (all(waiting) and self._waits(whole)):
            self._held_back = 0
            if self._raised and not any(waiting):
                self._raised = False
                self.clear()
            return
        self._held_back += 1
        # An alert is sent once, so it is worth waiting a moment for the line.
        searching = self._loader is not None and self._line is None
        if self._raised or not searching or self._held_back > _MAX_HELD_BACK:
            self._raised = True
            self._report(whole)

    def _judge_epochs(self, has_ended: bool) -> None:
        """Judges the latest whole epochs as one ends. In between, a long epoch can only clear the finding."""
        epochs = self._epochs
        if not epochs.has_enough or epochs.open is None:
            return
        start_s = sum(epoch.start_s for epoch in epochs.whole)
        seconds = sum(epoch.seconds for epoch in epochs.whole)
        share = self.settings["share"]
        is_long = all(epoch.start_s >= self.settings["epoch_start_s"] for epoch in epochs.whole)
        if has_ended and is_long and epochs.starts_stand_out and start_s >= share * seconds > 0:
            self._raised = False
            self._raised_for_epochs = True
            self._report_epochs(start_s, seconds)
            return
        is_small = start_s < _CLEARS_AT * share * max(seconds, epochs.open.seconds)
        if self._raised_for_epochs and (is_small or not epochs.starts_stand_out):
            self._raised_for_epochs = False
            self.clear()

    def _report_epochs(self, start_s: float, seconds: float) -> None:
        epochs = self._epochs.whole
        loader = self._loader
        line = self._slow_line()[0]
        steps = round(sum(epoch.steps for epoch in epochs) / len(epochs))
        self._report_share(
            start_s / seconds,
            ", as its epochs start",
            f"An epoch of {counted(steps, 'step')} takes {short_time(seconds / len(epochs))}, and "
            f"{short_time(start_s / len(epochs))} of that passes before its first batches come.",
            epoch_advice(loader),
            epochs[0].first,
            (loader.source if loader and loader.workers else None) or (line.source if line else None),
        )

    def _report(self, whole: _Window) -> None:
        wait_s = whole.wait_s / whole.steps
        work_s = (whole.seconds - whole.wait_s) / whole.steps
        line, how_much = self._slow_line()
        advice = loader_advice(self._loader, wait_s, work_s)
        if whole.prefetch_s > whole.wait_s / 2:
            line = self._prefetch_line
            how_much = "from a thread that is in"
            advice = PREFETCH_ADVICE
        where = ""
        if line is not None:
            where = f", {how_much} {line.function} ({os.path.basename(line.source)})"
        self._report_share(
            whole.wait_s / whole.seconds,
            where,
            f"A step takes {short_time(wait_s + work_s)}, and would take {short_time(work_s)} without the wait.",
            advice,
            whole.first,
            line.source if line else None,
        )

    def _report_share(
        self, share: float, where: str, effect: str, fix: str, first: int, source: str | None
    ) -> None:
        self.report(
            f"The job waits for data {percent(share)} of the time{where}.",
            effect,
            fix,
            first=first,
            phase="data",
            source=source,
            worst=share,
            limit=self.settings["share"],
            point=share,
            size=1 + share,
            cause=SLOW_LOADING,
        )

    def _slow_line(self) -> tuple[StackFrame | None, str]:
        """Returns the line to name, and the words that say how much of the wait is spent there."""
        if self._line is None:
            return None if self._loader is None else self._loader.first_line, "for"
        how_much = "most of it in" if self._line.share >= 0.5 else "more of it than anywhere else in"
        return self._line.line, how_much


def loader_advice(loader: Loader | None, wait_s: float, work_s: float) -> str:
    """Returns the fix for a loader that keeps each step of `work_s` waiting for `wait_s`."""
    if loader is None:
        return "Make loading cheaper, or raise the DataLoader's num_workers."
    return (
        f"The DataLoader has {counted(loader.workers, 'worker')}, with {counted(loader.cores, 'core')} "
        f"to run on. {_advice(loader, wait_s, work_s)}"
    )


def epoch_advice(loader: Loader | None) -> str:
    """Returns the fix for a loader whose first batches are slow in each epoch."""
    if loader is not None and loader.workers and not loader.persistent_workers:
        return "The DataLoader starts its workers anew for each epoch: set persistent_workers=True."
    return "Make epochs longer, as with a sampler that repeats the data, or prepare the data only once."


def _advice(loader: Loader, wait_s: float, work_s: float) -> str:
    if loader.starts_anew:
        return "Each batch comes from a new pass over it, as with next(iter(loader)): keep one iterator."
    loading_s = (wait_s + work_s) * loader.workers if loader.workers else wait_s
    needed = max(loader.workers + 1, math.ceil(loading_s / max(work_s, 1e-6)))
    if needed <= loader.cores:
        return f"Raise num_workers to about {needed}, or make loading cheaper."
    more = "Raise num_workers, and make" if loader.workers < loader.cores else "Make"
    return f"{more} loading cheaper or do it beforehand: it would take about {number(needed, 2)} workers to keep up."
