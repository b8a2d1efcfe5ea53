"""Makes each step's row from what has been measured, and hands the rows to the publisher in order."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from ...events import OtherUpdate, PrimaryOptimizer, Step
from ..kernels import capturing
from ..kernels.devices import wait_until
from ..kernels.marker import Marker
from . import logged_rows
from .figures import AT_PEAK_S, TurnFigures, utilization
from .interruptions import Interruptions
from .pending import PATIENCE_S
from .records import LoopStep
from .routine import MAX_QUEUED_ROWS, LoggedStep, Routine
from .schedule import Schedule
from .task import Context, Figures, Passes, Task

_MAX_OTHERS = 8


class Rows:
    """The rows that wait to be sent. A step that continues another gives that one's row again, with what it adds."""

    def __init__(
        self,
        context: Context,
        schedule: Schedule,
        interruptions: Interruptions,
        on_bad_row: Callable[[], None],
    ) -> None:
        """`on_bad_row` is called for a step that was skipped or has a NaN, which a GPU may tell only much later."""
        # The rows of attended steps, and between them the routines that hold the logged ones.
        self.queue: deque[Step | Routine] = deque(maxlen=MAX_QUEUED_ROWS)
        self._context = context
        self._schedule = schedule
        self._interruptions = interruptions
        self._on_bad_row = on_bad_row
        self._lock = threading.Lock()
        self._reads: Marker | None = None  # The GPU that the probe's thread has been set up to read.
        self._latest_logged: Step | None = None
        self._turns: list[TurnFigures] = []
        self._values: dict[str, Any] = {}
        self._whole = False
        self._primary: Hashable = None
        self._number: int | None = None  # Of the step that these figures are of.
        self._counted: int | None = None  # The latest step whose loss is in the mean of its epoch.

    def publish(self, step: LoopStep) -> None:
        assert step.number is not None
        turns = [turn.source.attached(TurnFigures) for turn in step.turns]
        values = step.attached(Figures).values
        if step.continues:
            self._catch_up(step.number, step.primary)
            self._add_to_last(turns, values)
            if step.turn.backwards:  # They were those of the passes before.
                self._values.update(flops=None, mfu=None)
        else:
            size = step.attached(Passes).size
            if size is not None:
                self._schedule.tell(Task.add_figures, size, values)
            values["mfu"] = utilization(values.pop(AT_PEAK_S, None), values.get("seconds"))
            self._turns = turns
            self._values = values
            self._whole = step.whole
            self._number = step.number
        main = next((turn for turn in self._turns if step.primary in turn.rates), self._turns[0])
        # Of a step that we saw only in part, we may have missed some of the loss. But a NaN is a NaN.
        if step.number < 0 or not (self._whole or (main.loss is not None and not math.isfinite(main.loss))):
            return
        row = self._row(step.number, step.primary, main)
        context = self._context
        self._name_primary(step.number, main.first_of(step.primary), main)
        context.publisher.steps_ended += 1
        self.queue.append(row)
        if _is_bad(row):
            self._on_bad_row()
        self._schedule.tell(Task.on_row, step, row)

    def _catch_up(self, number: int, primary: Hashable) -> None:
        """If the step that is being continued was logged, its figures replace those of the last attended one."""
        if self._number == number:
            return
        self._number = number
        self.flush(wait=True)
        row = self._latest_logged
        if row is None or row.step != number or not self._turns:
            return
        main = self._turns[0]
        main.loss = row.loss
        main.scale = row.scale
        main.grad_norm = row.grad_norm
        main.grad_square_share = row.grad_square_share
        main.skipped = row.skipped
        main.rates = {key: (name, row.lr if key == primary else lr) for key, (name, lr) in main.rates.items()}
        self._values = {name: value for name, value in row._asdict().items() if name in self._values}

    def flush(self, wait: bool = False) -> None:
        """Sends the rows whose figures have come. The training thread must `wait`, and the probe's must not."""
        if not self.queue or not self._lock.acquire(wait, PATIENCE_S if wait else -1):
            return
        try:
            rows = self._take_ready(wait)
            self._count_losses(rows)
            self._schedule.tell(Task.on_rows, rows)
            self._context.publisher.put_steps(rows)
        finally:
            self._lock.release()

    def _take_ready(self, wait: bool) -> list[Step]:
        rows = []
        queue = self.queue
        for _ in range(len(queue)):
            first = queue[0]
            if isinstance(first, Step):
                rows.append(self._with_interruptions(first))
            else:
                is_over = len(queue) > 1  # Asked first, since until then the job may add steps to it.
                rows += self._take_logged(first, wait)
                if first.steps or not is_over:
                    break
            queue.popleft()
        return rows

    def _with_interruptions(self, row: Step) -> Step:
        columns = self._interruptions.figures_of([row.step], [row.time])
        if row.seconds is None:
            return row
        return row._replace(**{name: column[0] for name, column in columns.items()})

    def _take_logged(self, routine: Routine, wait: bool) -> list[Step]:
        marker = routine.marker
        steps = []
        for _ in range(len(routine.steps)):
            if marker is not None and not self._has_arrived(routine.steps[0], marker, wait):
                break
            steps.append(routine.steps.popleft())
        if not steps:
            return []
        rows = logged_rows.rows_of(routine, steps, self._interruptions, self._schedule)
        self._latest_logged = rows[-1]
        if any(map(_is_bad, rows)):
            self._on_bad_row()
        return rows

    def _has_arrived(self, step: LoggedStep, marker: Marker, wait: bool) -> bool:
        if wait:
            return not capturing() and wait_until(lambda: logged_rows.is_ready(step), PATIENCE_S)
        if marker is not self._reads:
            marker.enter_reading_thread()
            self._reads = marker
        return logged_rows.is_ready(step)

    def _count_losses(self, rows: list[Step]) -> None:
        for row in rows:
            if row.loss is not None and row.step != self._counted:
                self._counted = row.step
                self._context.objectives.add_watched_loss(row.epoch, row.step, row.loss)

    def _name_primary(self, number: int, key: Hashable, main: TurnFigures) -> None:
        if main.rates and key != self._primary:
            self._primary = key
            publisher = self._context.publisher
            publisher.put(PrimaryOptimizer(publisher.rank, number, main.rates[key][0], hash(key)))

    def _add_to_last(self, turns: list[TurnFigures], values: dict[str, Any]) -> None:
        self._turns += [turn for turn in turns if not any(turn is known for known in self._turns)]
        del self._turns[_MAX_OTHERS + 1 : -1]
        for name, value in values.items():
            known = self._values.get(name)
            if name == "seconds" or (name.endswith("_s") and not name.startswith("before_")):
                self._values[name] = None if known is None or value is None else known + value

    def _row(self, number: int, primary: Hashable, main: TurnFigures) -> Step:
        primary = main.first_of(primary)
        others = [
            OtherUpdate(name, turn.of(key).loss, lr, turn.of(key).grad_norm)
            for turn in self._turns
            for key, (name, lr) in list(turn.rates.items())[:_MAX_OTHERS]
            if turn is not main or key != primary
        ]
        own = main.of(primary)
        return Step(
            number,
            **{"time": time.time(), **self._values},
            loss=own.loss,
            lr=main.rates[primary][1] if main.rates else None,
            grad_norm=own.grad_norm,
            grad_square_share=None if main.own else main.grad_square_share,
            scale=main.scale,
            skipped=main.skipped,
            others=tuple(others[:_MAX_OTHERS]),
        )


def _is_bad(row: Step) -> bool:
    total = (row.loss or 0.0) + (row.grad_norm or 0.0) + (row.grad_square_share or 0.0)
    return row.skipped or not math.isfinite(total)
