"""The terms of the objective that the job gives to `tmon.log`, or logs through its trainer."""

from __future__ import annotations

import numbers
from dataclasses import dataclass, field
from threading import get_ident

from torch import Tensor

from ..hooks import frames
from ..job.objectives import Term
from .pending import Number, batches_of, number_of, value_of
from .records import Phase
from .task import Context, Task

_MAX_TERMS = 256


@dataclass(slots=True)
class TurnTerms:
    """The training terms that were logged on one turn, so that one that goes NaN can be named."""

    terms: list[tuple[str, Number]] = field(default_factory=list)


class LoggedTerms(Task):
    """Takes in the metrics that the job logs.

    A tensor's value comes with the other late results, so that nobody waits for the device.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        context.trainers.listener.on_logged = self._on_trainers_log

    def on_log(self, split: str, epoch: int | None, metrics: dict[str, object]) -> None:
        epochs = self.context.epochs
        if epoch is not None:
            epochs.give(epoch)
        elif self.context.tracker.thread == get_ident():
            stack = frames.callers()
            self.context.trainers.look(stack)
            epochs.look(stack)
        for name, value in metrics.items():
            self._keep(Term(split, name, epochs.epoch if epoch is None else epoch), value)

    def _on_trainers_log(self, split: str, metric: str, epoch: int, whole: bool, value: object) -> None:
        self._keep(Term(split, metric, epoch, whole), value)

    def _keep(self, term: Term, value: object) -> None:
        context = self.context
        tracker = self.context.tracker
        training = tracker.thread == get_ident()
        if not (isinstance(value, numbers.Real) or (isinstance(value, Tensor) and training)):
            return
        number = float(value) if isinstance(value, numbers.Real) else number_of(value)
        in_step = training and tracker.phase not in (Phase.DATA, Phase.VALIDATION)
        step = tracker.step if in_step else None
        # A logged step has no record yet, but its number is certain.
        is_logged = in_step and bool(context.log.entries)
        number_under_way = tracker.next_number or 0
        last = number_under_way if is_logged else max(0, number_under_way - 1)
        terms = None
        if is_logged:
            terms = context.log.terms
        elif step is not None:
            terms = step.turn.attached(TurnTerms).terms
        if terms is not None and term.split == "train" and len(terms) < _MAX_TERMS:
            terms.append((term.metric, number))

        def read() -> None:
            found = value_of(number)
            if found is not None:
                context.objectives.add(term, last if step is None else step.number, found)

        if training:
            context.pending.add(step, batches_of([number]), read)
            context.pending.collect()
        else:
            read()
