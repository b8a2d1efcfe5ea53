"""The task that compares the rows of validation with those of training, by their hashes."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sized
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import IterableDataset

from ....events.language import RowPlace, ValidationRows, ValidationSet
from ...hooks import loaders
from ...hooks.frames import own_line
from ...hooks.internals import quiet
from ...job.models import Site
from ...steps.records import LoopStep
from ...steps.task import Backward, Context, ModelCall, ModuleWatch, Passes, Task
from ..batch.shown import show_row
from .row_hashes import MIN_TOKENS, RowHashes, is_only_tokens

_FIRST_STEPS = 32
_STEPS_AFTER_A_MATCH = 128
_ENOUGH_MATCHES = 8
_MAX_ROUNDS = 3
_MAX_BATCHES = 32  # Of one loader in a round.
_MAX_TRAINING_ROWS = 1 << 15  # Later ones are compared with the validation rows, and not kept.
_MAX_SETS = 16


@dataclass(slots=True)
class _Round:
    """The validation passes between two training passes."""

    step: int
    source: str | None
    calls: Counter[Hashable] = field(default_factory=Counter)  # By loader, where None stands for no loader.
    batches: dict[Hashable, list[list[int]]] = field(default_factory=dict)


class ValidationOverlap(Task):
    """Hashes the training rows of the first steps, and then of as many as the budget allows.

    A loader is known by the length of its dataset, since trainers wrap a dataset anew for each evaluation.
    """

    SENDS = (ValidationRows,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._account = context.budget.open(every_step_share=0.05, periodic_share=0.02)
        self._site: Site | None = None  # Of the model that is trained on tokens.
        self._steps_left = _FIRST_STEPS  # On which it runs whatever the budget.
        self._is_reading = False
        self._backwards = 0
        self._loader: Hashable = None  # The key of the one that gave the latest batch since a training pass.
        self._dataset: tuple[int, Hashable] = 0, None  # The id of the latest, and its loader's key.
        self._training_loaders: set[Hashable] = set()
        self._round: _Round | None = None
        self._rounds = 0
        self._source: str | None = None
        self._trained_on: dict[int, int] = {}  # For each hash, the first step that had it.
        self._training_rows = 0
        self._repeated_rows = 0  # Training rows that equal another of their own batch.
        self._validated_on: dict[int, int] = {}  # For each hash, the step of the first round that had it.
        self._sets: dict[Hashable, set[int]] = {}  # The hashes of each loader's validation rows.
        self._common: set[int] = set()  # Hashes that repeat within a batch or a round, and so prove nothing.
        self._matches: set[int] = set()  # Hashes that both training and validation have had.
        self._example: RowPlace | None = None

    def due_in(self, clock: int) -> int | None:
        if self._site is None:
            return None  # It meets the model on a step that other tasks attend.
        return 0 if self._steps_left > 0 else self._account.due_in(clock)

    def begin_step(self, step: LoopStep) -> None:
        self._backwards = 0
        self._is_reading = self._site is None or self._account.due(step.clock, forced=self._steps_left > 0)
        if self._site is not None:
            self._steps_left -= 1

    def after_batch(self, iterator: Any, batch: object) -> None:
        if self._site is not None and self._rounds < _MAX_ROUNDS:
            dataset = loaders.dataset_of(iterator)
            if id(dataset) != self._dataset[0]:
                self._dataset = id(dataset), _key_of(dataset)
            self._loader = self._dataset[1]

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        self._backwards += 1

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        self._end_round()
        if not torch.is_grad_enabled():
            return
        if self._loader is not None and len(self._training_loaders) < _MAX_SETS:
            self._training_loaders.add(self._loader)
        self._loader = None
        add_hashes = functools.partial(self._add_training, step, self._backwards)
        if self._is_reading and self._read(call, add_hashes):
            self._site = call.site

    def before_validation(self, passes: Passes, call: ModelCall) -> None:
        if self._site is None or call.site.model is not self._site.model or self._rounds >= _MAX_ROUNDS:
            return
        current = self._round or _Round(self.context.tracker.next_number or 0, own_line())
        loader = self._loader
        if loader in self._training_loaders or len(current.calls) >= _MAX_SETS:
            return
        current.calls[loader] += 1
        if current.calls[loader] > _MAX_BATCHES:
            return
        if self._read(call, lambda hashes: current.batches.setdefault(loader, []).append([*hashes.values()])):
            self._round = current
            passes.watches.append(ModuleWatch(()))  # The hooks then stay on, and so see the next batch.

    def before_exit(self) -> None:
        self._end_round()

    def at_exit(self, error: BaseException | None) -> None:
        self._end_round()

    def _read(self, call: ModelCall, then: Callable[[dict[int, int]], None]) -> bool:
        """Hashes the rows of a call, and returns whether it has any that can be compared."""
        with quiet():
            found = self.context.token_models.find(call.site, call.module, call.args, call.kwargs)
        if found is None:
            return False
        model, inputs = found
        if inputs.ids is None or model.is_time_first or inputs.shape[1] < MIN_TOKENS:
            return False
        with self._account, quiet():
            if not is_only_tokens(call, inputs.shape):
                return False
            hashes = RowHashes(model, inputs)
        self.context.pending.add(None, [hashes.batch], lambda: then(hashes.values()), self._account)
        return True

    def _end_round(self) -> None:
        if self._round is not None:
            self.context.pending.add(None, (), functools.partial(self._add_round, self._round))
            self._round = None
            self._rounds += 1

    # ---- Once the hashes are on the host ----

    def _add_training(self, step: LoopStep, micro_batch: int, hashes: dict[int, int]) -> None:
        number = step.clock if step.number is None else step.number
        self._training_rows += len(hashes)
        self._repeated_rows += len(hashes) - len(set(hashes.values()))
        if len(self._common) < _MAX_TRAINING_ROWS:
            self._common |= _repeated([*hashes.values()])
        has_news = False
        for row, value in hashes.items():
            if len(self._trained_on) < _MAX_TRAINING_ROWS:
                self._trained_on.setdefault(value, number)
            if not self._is_match(value, number) or value in self._common:
                continue
            if value not in self._matches or self._example is None:
                has_news = True
            self._matches.add(value)
            if self._example is None:
                self._example = RowPlace(number, micro_batch, row)
                show_row(step, micro_batch, row)
        if has_news:
            self._send()

    def _is_match(self, value: int, trained_on: int | None) -> bool:
        """Returns whether validation has had a row.

        A pass without gradients just before or after the row's own step is part of training, and does not count.
        """
        validated_on = self._validated_on.get(value)
        return validated_on is not None and trained_on is not None and abs(trained_on - validated_on) > 1

    def _add_round(self, done: _Round) -> None:
        self._source = done.source
        sets = dict(done.batches)
        without_loader = sets.pop(None, [])
        if without_loader and done.calls[None] <= _MAX_BATCHES:
            # Without a loader, one half may be the training data on purpose, as in nanoGPT's `estimate_loss`.
            middle = len(without_loader) // 2
            sets |= {"first half": without_loader[:middle], "second half": without_loader[middle:]}
        for loader, batches in sets.items():
            values = [value for batch in batches for value in batch]
            self._common |= _repeated(values)
            self._sets.setdefault(loader, set()).update(values)
            for value in values:
                self._validated_on.setdefault(value, done.step)
        self._matches |= {
            value for value in self._validated_on if self._is_match(value, self._trained_on.get(value))
        }
        if self._matches and len(self._matches) < _ENOUGH_MATCHES and self._rounds <= 1:
            self._steps_left = _STEPS_AFTER_A_MATCH
        self._send()

    def _send(self) -> None:
        distinct = (
            rows - self._common for loader, rows in self._sets.items() if loader not in self._training_loaders
        )
        sets = [ValidationSet(len(rows), len(rows & self._matches)) for rows in distinct if rows]
        publisher = self.context.publisher
        number = self.context.tracker.next_number or 0
        fact = ValidationRows(
            publisher.rank,
            number,
            training_rows=len(self._trained_on),
            sets=tuple(sets),
            example=self._example,
            source=self._source,
            repeated_share=self._repeated_rows / max(1, self._training_rows),
        )
        publisher.put(fact)


def _key_of(dataset: object) -> Hashable:
    """Returns a dataset's length, for which its loader's sampler also asks, or the id of a dataset that has none."""
    if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset):
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(dataset)
    return id(dataset)


def _repeated(values: list[int]) -> set[int]:
    return {value for value, count in Counter(values).items() if count > 1}
