"""The figures of one rank's steps over the whole run, for charts."""

from __future__ import annotations

from collections import defaultdict
from itertools import compress, product

from ..events import PHASES, Step
from .series import NoisySeries

PHASE_FIELDS = {phase: f"{phase}_s" for phase in (PHASES[0], "generate", *PHASES[1:], "other")}
_OF_AN_UPDATE = ("loss", "lr", "grad_norm")
_FIELDS = (*_OF_AN_UPDATE, "scale", "seconds", "memory_bytes", "device_memory_bytes", *PHASE_FIELDS.values())
_MAX_WAITING = 8192


class StepCurves:
    """A series for each field of Step that is charted, and for those of each further optimizer.

    Steps wait until a curve is asked for, or there are many, since a column at a time is far quicker to add.
    """

    def __init__(self) -> None:
        self._series: dict[tuple[str, str], NoisySeries] = defaultdict(NoisySeries)
        self.epoch_ends: dict[int, int] = {}  # The last step that was seen of each epoch.
        self._latest: Step | None = None
        self._waiting: list[Step] = []  # In rising order.

    def add(self, step: Step) -> None:
        """Adds a step.

        It may come again, with figures that were read late. A newer one with a lower number is a restart.
        """
        latest = self._latest
        if self._waiting and (step.step <= self._waiting[-1].step or len(self._waiting) >= _MAX_WAITING):
            self._add_waiting()
        if latest is not None and step.step < latest.step and step.time > latest.time:
            self._add_waiting()
            for series in self._series.values():
                series.forget_from(step.step)
        if latest is None or step.time >= latest.time:
            self._latest = step
            if step.epoch is not None:
                self.epoch_ends[step.epoch] = step.step
        self._waiting.append(step)

    def _add_waiting(self) -> None:
        if not self._waiting:
            return
        columns = dict(zip(Step._fields, zip(*self._waiting)))
        self._waiting = []
        numbers = columns["step"]
        for field in _FIELDS:
            values = columns[field]
            is_known = [value is not None for value in values]
            if any(is_known):
                self._series["", field].extend(
                    list(compress(numbers, is_known)), list(compress(values, is_known))
                )
        for number, others in compress(zip(numbers, columns["others"]), columns["others"]):
            for other, field in product(others, _OF_AN_UPDATE):
                value = getattr(other, field)
                if value is not None:
                    self._series[other.name, field].put(number, value)

    def of(self, field: str, optimizer: str = "") -> NoisySeries:
        """The curve of a field, which is empty if it was never measured. By default, of the primary optimizer."""
        self._add_waiting()
        return self._series.get((optimizer, field)) or NoisySeries()

    def other_optimizers(self) -> list[str]:
        self._add_waiting()
        return list(dict.fromkeys(optimizer for optimizer, _ in self._series if optimizer))
