"""Applies the user's watchpoints to what is already stored: recordings and diagnostics files."""

from __future__ import annotations

import dataclasses
import functools
import math
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...events import Finding, Sample
from ...request import Watchpoint
from ...summary import WIDTH, unpack
from ..ledger import Ledger
from ..measurement import Measurement
from ..watch_syntax import Condition
from ..watches import Watches

if TYPE_CHECKING:
    from ...store.diagnostics import DiagnosticsIndex, FileTensor


class Replay:
    def __init__(self, watchpoints: Sequence[Watchpoint]) -> None:
        self.watchpoints = tuple(watchpoints)
        self._judges: dict[tuple[str, int | None], tuple[Ledger, Watches]] = {}

    def _judge(self, run: str, rank: int | None) -> tuple[Ledger, Watches]:
        if (run, rank) not in self._judges:
            ledger = Ledger()
            self._judges[run, rank] = ledger, Watches(ledger)
        ledger, watches = self._judges[run, rank]
        watches.set(self.watchpoints)
        return ledger, watches

    def on_sample(self, sample: Sample) -> None:
        _, watches = self._judge("", sample.rank)
        rows = array("d", sample.rows)
        watched = [(i, name) for i, name in enumerate(sample.names) if watches.on(name)]
        measurements = (
            Measurement(name, "", "", (), "", unpack(rows[i * WIDTH : (i + 1) * WIDTH]))
            for i, name in watched
        )
        watches.judge(measurements, sample.step)

    def on_diagnostics(self, run: str, index: DiagnosticsIndex) -> None:
        _, watches = self._judge(run, None)
        for name in index.names():
            if watches.on(name):
                watches.judge_one(name, 0, functools.partial(_measure, index.tensor(name)), stepless=True)

    def take_findings(self) -> list[Finding]:
        """For when all that there is so far has been read."""
        if not self._judges:
            self._judge("", None)
        findings = []
        for (run, rank), (ledger, watches) in self._judges.items():
            watches.report_unmatched(0)
            for finding in ledger.take_changed():
                steps = {"step": None, "last_step": None} if rank is None or finding.tensor is None else {}
                findings.append(dataclasses.replace(finding, run=run, rank=rank, **steps))  # type: ignore[arg-type]
        return findings


def _measure(tensor: FileTensor, condition: Condition) -> float | str:
    quantity = condition.quantity
    value: float | None
    if quantity in ("nan", "inf"):
        return "a diagnostics file does not count them" if tensor.non_finite else 0
    if quantity in ("abs_max", "max_min") and tensor.min is not None and tensor.max is not None:
        value = tensor.max - tensor.min if quantity == "max_min" else max(abs(tensor.min), abs(tensor.max))
        value = value if math.isfinite(tensor.min + tensor.max) else math.nan
    else:
        value = getattr(tensor, quantity, None)
    if value is None:
        return "not in this file"
    return value if math.isfinite(value) else "NaN or Inf has spoilt the file's statistic"
