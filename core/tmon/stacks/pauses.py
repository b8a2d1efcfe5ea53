"""Follows a process whose steps have stopped: whether it still moves, and when to tell a viewer where it is."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from ..events import Pause
from . import activity, meaning

# A job that has not moved for this long has stalled. The other times here are fractions of it,
# so that a test can shorten them all.
PATIENCE_S = 30.0
_PATIENCE_STEPS = 10
_ONSET_STEPS = 3

# Shares of one core. Idle DataLoader workers take far less than the first.
_BUSY_CHILDREN = 0.02
_BUSY_PROCESS = 0.1
_LONGEST_GAP_S = 20.0


def onset_s() -> float:
    """The time without a step that counts as a pause."""
    return PATIENCE_S / 6


def look_every_s() -> float:
    return PATIENCE_S / 30


class _CpuGauge:
    """Whether some processes are at work, judged over several seconds. Until it can tell, they are."""

    def __init__(self, read_cpu_s: Callable[[], float], share: float) -> None:
        self._read_cpu_s = read_cpu_s
        self._share = share
        self._last: tuple[float, float] | None = None  # A time, and the CPU seconds by then.
        self._busy = True

    def is_busy(self, now: float) -> bool:
        if self._last is None or now - self._last[0] >= onset_s():
            before = self._last
            self._last = (now, self._read_cpu_s())
            self._busy = before is None or self._last[1] - before[1] > self._share * (now - before[0])
        return self._busy


class PauseWatch:
    """One pause of one process. It is shown the training thread's stack about once a second.

    `step` is the last one before the pause, and `step_s` the usual time of one, where they are known.
    """

    def __init__(self, pid: int, since: float, step: int | None = None, step_s: float | None = None) -> None:
        self._pid = pid
        self._since = since
        self._step = step
        self._step_s = step_s
        self._place: object = None
        self._work: activity.Work | None = None
        self._still_since = since
        self._looked_at = since
        self._own_cpu = _CpuGauge(lambda: activity.cpu_s(pid), _BUSY_PROCESS)
        self._childrens_cpu = _CpuGauge(lambda: activity.childrens_cpu_s(pid), _BUSY_CHILDREN)
        self._on_gpu: bool | None = None
        self._chore: meaning.Chore | None = None
        self._stuck_since: float | None = None
        self._told: tuple[float, Hashable] | None = None

    @property
    def told(self) -> bool:
        """Whether a viewer has heard of the pause, and so must hear of its end."""
        return self._told is not None

    @property
    def undecided(self) -> bool:
        """Whether it has stopped moving only lately, which is when it must be looked at most often."""
        return 0 < self._looked_at - self._still_since < PATIENCE_S

    def look(
        self, now: float, frames: meaning.Frames, progress: Hashable = None, validating: bool = False
    ) -> Pause | None:
        """Takes in the stack, and returns the Pause if viewers should be sent it now.

        Any change of `progress` counts as a move.
        """
        work = activity.work(self._pid)
        if self._work is None:
            self._still_since = max(self._since, now - 2 * look_every_s())
        elif (
            (frames, progress) != self._place
            or work.went_on_since(self._work, now - self._looked_at)
            or now - self._looked_at > _LONGEST_GAP_S  # What it did while we were stopped is unknown.
        ):
            self._still_since = now
        self._place = (frames, progress)
        self._work = work
        self._looked_at = now
        if now - self._since < max(onset_s(), _ONSET_STEPS * (self._step_s or 0.0)):
            return None
        if self._on_gpu is None:
            self._on_gpu = activity.uses_a_gpu(self._pid)
        if self._stuck_since != self._still_since:  # A stall is not excused by the work that ends it.
            self._chore = meaning.chore(frames, validating) or self._chore_by_cpu_time(now, frames)
            if self._chore is meaning.VALIDATION and self._is_locked(now, frames):
                self._chore = None
        chore = self._chore
        patience_s = max(
            PATIENCE_S * (chore.patience if chore else 1), _PATIENCE_STEPS * (self._step_s or 0.0)
        )
        if now - self._still_since >= patience_s:
            self._stuck_since = self._still_since
        name = chore.name if chore else ""
        pause = Pause(self._since, self._still_since, patience_s, self._step, name, self._on_gpu)
        return pause if self._should_report(now, pause) else None

    def _is_locked(self, now: float, frames: meaning.Frames) -> bool:
        """Whether it waits on a lock while no thread or child works."""
        if not (meaning.is_main_thread(frames) and activity.main_thread_waits_on_a_lock(self._pid)):
            return False
        return not any([self._own_cpu.is_busy(now), self._childrens_cpu.is_busy(now)])

    def _chore_by_cpu_time(self, now: float, frames: meaning.Frames) -> meaning.Chore | None:
        """Finds work that shows only as CPU time: that of workers that fill a buffer, or of a long first step."""
        if meaning.waits_for_children(frames) and self._childrens_cpu.is_busy(now):
            return meaning.HELPED
        # A wait for a GPU spins, so there CPU time says nothing.
        if self._step_s is None and not self._on_gpu and meaning.computes(frames[:1]):
            return meaning.COMPUTING if self._own_cpu.is_busy(now) else None
        return None

    def _should_report(self, now: float, pause: Pause) -> bool:
        still_s = now - pause.still_since
        state = None
        if still_s >= onset_s():
            state = pause.still_since, pause.chore, still_s >= pause.patience_s
        # An unchanged state is sent ever more rarely, so that a night's hang does not fill a recording.
        every_s = min(max(onset_s(), (now - pause.since) / 10), 2 * PATIENCE_S)
        if self._told is not None and self._told[1] == state and now - self._told[0] < every_s:
            return False
        self._told = now, state
        return True
