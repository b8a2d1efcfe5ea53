"""Tells the sampler what watchpoints need measured, and sends the values that meet them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from time import monotonic

from ....events import Sample, Step, WatchedValue
from ....events.measurements import DEFAULT_TOLERANCE, measurements_of
from ....feed.watch_syntax import Condition, Watch, WatchList
from ...steps.task import Context, Task

Pair = tuple[float, float]

_UPDATE_EVERY_S = 1.0


class Watchpoints(Task):
    """Sends the first and the worst value that meets each watchpoint, for a rule outside to report.

    They are tested in the job, so that no hit is lost with a sample or a row that never reaches a viewer.
    """

    JOINS = False
    SENDS = (WatchedValue,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._watches = WatchList()
        self._needs: dict[str, tuple[list[Pair], list[Pair]]] = {}
        self._hits: dict[tuple[object, str | None], WatchedValue] = {}
        self._unsent: dict[tuple[object, str | None], WatchedValue] = {}
        self._update_at = 0.0
        self._is_ending = False  # The last sample and rows may still come, and `tend` may not.

    def due_in(self, clock: int) -> None:
        return None

    def current(self) -> WatchList:
        """Returns the watchpoints that are asked for now."""
        watchpoints = self.context.requests.orders.watchpoints
        if watchpoints != self._watches.watchpoints:
            self._watches = WatchList(watchpoints)
            self._needs = {}
        return self._watches

    def needs(self, name: str) -> tuple[list[Pair], list[Pair]]:
        """Returns the ranges to count in a tensor, and the tolerances with which to compare it to the step before."""
        found = self._needs.get(name)
        if found is None:
            conditions = [each for watch in self._watches.on(name) for each in watch.conditions]
            ranges = {each.arguments for each in conditions if each.arguments and not each.looks_back}
            tolerances = {each.arguments or DEFAULT_TOLERANCE for each in conditions if each.looks_back}
            found = self._needs[name] = list(ranges), list(tolerances)
        return found

    def on_sample(self, sample: Sample) -> None:
        watches = self._watches
        if not watches.on_tensors:
            return
        for tensor in measurements_of(sample, watches.on):
            for watch in watches.on(tensor.name):
                for condition in watch.conditions:
                    value = condition.measure(tensor)
                    if not isinstance(value, str) and condition.holds(value):
                        self._note_hit(watch, condition, tensor.name, value, sample.step)
                        break

    def on_rows(self, rows: Sequence[Step]) -> None:
        for watch, condition, field in self.current().on_steps:
            for row in rows:
                value = getattr(row, field)
                of_a_shard = field == "grad_norm" and row.grad_square_share is not None
                if value is not None and not of_a_shard and condition.holds(value):
                    self._note_hit(watch, condition, None, float(value), row.step)

    def _note_hit(
        self, watch: Watch, condition: Condition, tensor: str | None, value: float, step: int
    ) -> None:
        key = watch.watchpoint, tensor
        known = self._hits.get(key)
        position = watch.conditions.index(condition)
        if known is None:
            publisher = self.context.publisher
            self._hits[key] = WatchedValue(
                publisher.rank, step, watch.watchpoint, tensor, position, value, step
            )
            publisher.put(self._hits[key])
        elif position == known.condition and condition.worse(known.value, value) != known.value:
            self._hits[key] = self._unsent[key] = dataclasses.replace(known, step=step, value=value)
            if self._is_ending:
                self._send_updates()

    def tend(self) -> None:
        if self._unsent and monotonic() >= self._update_at:
            self._update_at = monotonic() + _UPDATE_EVERY_S
            self._send_updates()

    def at_exit(self, error: BaseException | None) -> None:
        self.stop()

    def stop(self) -> bool:
        self._is_ending = True
        self._send_updates()
        return True

    def _send_updates(self) -> None:
        for key in list(self._unsent):
            if (hit := self._unsent.pop(key, None)) is not None:
                self.context.publisher.put(hit)
