"""Turns finished steps into events and findings, in order, as soon as the device has done their work."""

from __future__ import annotations

import math
import time
from collections import deque
from dataclasses import dataclass, field

from ...events import Done, Step
from ...names import split_name
from ...rules.job.judge import Judge
from ...rules.job.origin import Harm, Origin
from ...rules.measurement import Measurement
from ..job.objectives import Objectives, Term
from ..job.ranks import Pending
from ..kernels import Batch
from ..nonfinite.check import Checks, Scalars, Sentinel, value_of
from ..sampling.collection import Collection
from ..sampling.schedule import Part
from ..service.publisher import Publisher

_REFRESH_FINDINGS_S = 0.5
# A host that runs far ahead of its device must not pile up our buffers without end.
_MOST_WAITING = 64


@dataclass
class Finished:
    """A step, or with no `checks` a validation pass, whose results may still be on their way."""

    step: int
    checks: Checks | None = None
    whole: bool = True
    partial: bool = False  # Only some modules are watched.
    seconds: float | None = None
    forward_s: float | None = None
    epoch: int | None = None
    lr: float | Scalars | None = None
    scale: Scalars | None = None
    skipped: bool | Scalars = False
    collection: Collection | None = None
    part: Part | None = None
    rates: dict[int, float] = field(default_factory=dict)  # Each parameter's learning rate, by its id.
    terms: list[tuple[Term, Scalars | float]] = field(default_factory=list)
    fingerprints: list[Pending] = field(default_factory=list)
    done: list[str] = field(default_factory=list)
    time: float = field(default_factory=time.time)

    def batches(self) -> list[Batch]:
        values = (self.lr, self.scale, self.skipped, *(value for _, value in self.terms))
        batches = [value.batch for value in values if isinstance(value, Scalars)]
        batches += [pending.batch for pending in self.fingerprints]
        batches += self.checks.batches() if self.checks else []
        return batches + ([self.collection.batch] if self.collection else [])


class Results:
    def __init__(
        self, publisher: Publisher, objectives: Objectives, judge: Judge, sentinel: Sentinel
    ) -> None:
        self.backends: set[str] = set()
        self.recurring = False  # A fault that spared the weights and has not been pinned down.
        self.pinned = False  # A hunt has just found an origin.
        self._earlier: list[tuple[Origin, Harm]] = []
        self._publisher = publisher
        self._objectives = objectives
        self._judge = judge
        self._sentinel = sentinel
        self.waiting: deque[Finished] = deque()
        self._squares: dict[Part, list[float]] = {}  # Of each parameter's gradient.
        self._spoilt: list[str] = []  # Parameters that the last sample found non-finite.
        self._published = 0.0

    def add(self, finished: Finished) -> None:
        self.waiting.append(finished)

    def collect(self, wait: bool = False) -> tuple[float, float]:
        """Returns the device time of what was collected: of its checks, and of its samples."""
        check_s = sample_s = 0.0
        while self.waiting:
            finished = self.waiting[0]
            batches = finished.batches()
            if wait or len(self.waiting) > _MOST_WAITING:
                for batch in batches:
                    batch.wait()
            elif not all(batch.ready() for batch in batches):
                break
            self.waiting.popleft()
            sampled_s = finished.collection.batch.device_seconds() if finished.collection else 0.0
            check_s += sum(batch.device_seconds() for batch in batches) - sampled_s
            sample_s += sampled_s * (finished.part.of if finished.part else 1)
            self._take(finished)
        self.publish_findings(force=wait)
        return check_s, sample_s

    def _take(self, finished: Finished) -> None:
        skipped = bool(value_of(finished.skipped))
        grad_norm = self._take_sample(finished, finished.collection, skipped) if finished.collection else None
        for term, value in finished.terms:
            number = value_of(value)
            if number is not None:
                self._objectives.add(term, finished.step, number)
        for pending in finished.fingerprints:
            self._publisher.put(pending.event(self._publisher.rank, finished.step))
        if finished.checks is not None:
            self._take_checks(finished, finished.checks, skipped, grad_norm)
        if finished.done:
            self.publish_findings(force=True)
            for metric in self._objectives.take_changed():
                self._publisher.put(metric)
            for request in finished.done:
                self._publisher.put(Done(self._publisher.rank, request))

    def _take_checks(
        self, finished: Finished, checks: Checks, skipped: bool, grad_norm: float | None
    ) -> None:
        loss, origin, harm = self._sentinel.verdict(checks, skipped)
        while self._earlier:
            self.report(*self._earlier.pop(), finished.step)
        spoilt, self._spoilt = self._spoilt, []
        if unexplained := self._sentinel.of_sample(spoilt, explained=bool(harm)):
            self.report(*unexplained, finished.step)
        self.pinned |= origin is not None and origin.exact
        if harm and origin is not None:
            self.report(origin, harm, finished.step)
            if not (harm.parameters or harm.buffers or origin.exact or origin.phase == "data"):
                self.recurring = True
        if not finished.whole and loss is not None and math.isfinite(loss):
            loss = None  # We may have missed some of its parts.
        step = Step(
            finished.step,
            finished.time,
            finished.seconds,
            finished.epoch,
            loss,
            value_of(finished.lr),
            None if skipped else grad_norm,
            value_of(finished.scale),
            skipped,
            before_backward_s=finished.forward_s,
        )
        self._judge.on_step(step, origin if skipped else None)
        self._publisher.put_step(step)
        if loss is not None:
            self._objectives.add_watched_loss(finished.epoch, finished.step, loss)

    def report_at_first_step(self, origin: Origin, harm: Harm) -> None:
        """For what is found before we know the step's number."""
        self._earlier.append((origin, harm))

    def report(self, origin: Origin, harm: Harm, step: int) -> None:
        self._judge.non_finite.report(origin, harm, step)

    def _take_sample(self, finished: Finished, collection: Collection, skipped: bool) -> float | None:
        """Returns the norm of all gradients, once each has been refreshed."""
        measurements = collection.measurements()
        self.backends = set(collection.batch.backends) or self.backends
        for event in collection.events(measurements, self._publisher.rank, finished.step):
            self._publisher.put(event)
        part = finished.part
        if not collection.training or part is None:
            return None
        for name, entry in collection.entries.items():
            if entry.parameter and name in measurements:
                measurements[name].lr = finished.rates.get(entry.parameter)
        values = (measurement for measurement in measurements.values() if measurement.kind == "param_value")
        self._spoilt = [split_name(r.name)[0] for r in values if r.summary.spoilt]
        completes = part.number == part.of - 1
        if finished.whole:
            self._judge.on_sample(measurements, finished.step, not skipped, completes)
        if any(measurement.remark in ("shard", "partial") for measurement in measurements.values()):
            return None  # The norm would be of this rank's part alone.
        self._squares = (
            {} if part.number == 0 else {p: s for p, s in self._squares.items() if p.of == part.of}
        )
        self._squares[part] = [_square(r) for r in measurements.values() if r.kind == "param_grad"]
        squares = [square for each in self._squares.values() for square in each]
        return (
            math.sqrt(sum(squares))
            if len(self._squares) == part.of and squares and not finished.partial
            else None
        )

    def publish_findings(self, force: bool = False) -> None:
        ledger, now = self._judge.ledger, time.monotonic()
        if force or ledger.urgent or now - self._published > _REFRESH_FINDINGS_S:
            self._published = now
            for finding in ledger.take_changed():
                self._publisher.put(finding)


def _square(measurement: Measurement) -> float:
    summary = measurement.summary
    if summary.non_finite:
        return math.nan if summary.nan else math.inf
    rms = summary.rms or 0.0
    return rms * rms * summary.total
