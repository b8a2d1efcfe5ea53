"""Finds a model that is trained while all of its layers are in eval mode."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import nn

from ....events import Subject, UpdatesInEvalMode
from ...hooks import internals
from ...hooks.frames import own_line
from ...hooks.weak import WeakSet
from ...job.models import Model
from ...job.scope import parameter_ids
from ...job.updates import BY_HAND, Update
from ...steps.pending import Scalars
from ...steps.records import LoopStep
from ...steps.task import Context, ModelCall, Passes
from .inspection import Inspection
from .mode_layers import is_batch_norm, is_training, mode_layers_in, runs_in_train_mode
from .rechecks import Rechecks

_FOLLOWED_UPDATES = 10
_MAX_OPTIMIZERS = 16


@dataclass(slots=True)
class _Mode:
    """The mode of one model at the updates of one optimizer."""

    model: Model
    # A layer in train mode, if there is one. While its mode stays the same, the others need not be read.
    layer: weakref.ref[nn.Module] | None = None
    training: bool = False
    was_training: bool = False
    updates: int = 0  # How many in a row were made in eval mode.
    fact: UpdatesInEvalMode | None = None
    passes_without_grad: int = 0  # How many the job had made by the latest update.


class EvalMode(Inspection):
    """Reads the `training` flag of one layer at each attended update, such as the first after a validation.

    So a validation never makes it due. Only a model that is found in eval mode does, for a few steps.
    """

    JOINS = True
    SUBJECT = Subject.EVAL_MODE
    SENDS = (UpdatesInEvalMode,)

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        self._modes: dict[Hashable, list[_Mode]] = {}
        self._models_versions: dict[Hashable, int] = {}  # When each optimizer's models were listed.
        self._passes_without_grad = 0
        # Since the last update.
        self._models_run_in_train_mode: WeakSet[Model] = WeakSet()
        self._passes_in_eval_mode = 0
        self._validation_source: str | None = None
        self._has_validation_source = False  # It is looked up once for each inspection.

    def begin_inspection(self) -> None:
        self._has_validation_source = False

    def before_validation(self, passes: Passes, call: ModelCall) -> None:
        self._passes_in_eval_mode += 1
        if not torch.is_grad_enabled():
            self._passes_without_grad += 1
        if not self._has_validation_source and not runs_in_train_mode(call.module):
            self._has_validation_source = True
            self._validation_source = own_line()

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        # Some jobs are in eval mode only around their updates.
        if call.site.model is not None and runs_in_train_mode(call.module):
            self._models_run_in_train_mode.add(call.site.model)

    def after_backward(self, step: LoopStep) -> None:
        if self.context.tracker.by_hand:
            self.after_update(step, Update(BY_HAND))

    def after_update(self, step: LoopStep, update: Update) -> None:
        modes = self._modes.get(update.key)
        if modes is None or self._models_versions[update.key] != self.context.models.version:
            modes = self._list_models(update)
        for mode in modes:
            layer = None if mode.layer is None else mode.layer()
            if layer is None or is_training(layer) != mode.training or (self.running and not mode.training):
                self._read_all_layers(mode)
            if mode.training or mode.model in self._models_run_in_train_mode:
                self._note_train_mode(mode)
            elif step.whole:
                self._note_eval_mode(mode, step)
            mode.passes_without_grad = self._passes_without_grad
        for mode in modes:
            self._models_run_in_train_mode.discard(mode.model)
        self._passes_in_eval_mode = 0

    def _list_models(self, update: Update) -> list[_Mode]:
        """Lists the models that an update trains, and keeps what is known of each."""
        models = self.context.models
        if len(self._modes) > _MAX_OPTIMIZERS:
            oldest = next(iter(self._modes))
            del self._modes[oldest], self._models_versions[oldest]
        known = {mode.model: mode for mode in self._modes.get(update.key, ())}
        with self.account:
            held = set().union(*map(parameter_ids, update.optimizers))
            trained = [(each.site.model, id(p) in held) for each, p in models.parameters() if p.requires_grad]
            # An optimizer that holds no model's parameters holds master copies, so it trains all the models.
            own = [model for model, is_held in trained if is_held] or [model for model, _ in trained]
        alive = [model for model in dict.fromkeys(own) if model is not None and model.root() is not None]
        self._modes[update.key] = [known.get(model) or _Mode(model) for model in alive]
        self._models_versions[update.key] = models.version
        return self._modes[update.key]

    def _read_all_layers(self, mode: _Mode) -> None:
        with self.account:
            layers = [each for each in _modules_of(mode.model) if not each._modules]
            layer = next((each for each in layers if is_training(each)), layers[-1] if layers else None)
        mode.layer = None if layer is None else weakref.ref(layer)
        mode.training = layer is None or is_training(layer)

    def _note_train_mode(self, mode: _Mode) -> None:
        if mode.updates:
            self.correct(UpdatesInEvalMode(self.rank, self.step_number, mode.model.prefix))
        mode.was_training = True
        mode.updates = 0
        mode.fact = None

    def _note_eval_mode(self, mode: _Mode, step: LoopStep) -> None:
        mode.updates += 1
        if mode.updates == 1:
            self._describe(mode, step)
        elif mode.updates == 2:
            mode.model.seen_training = False  # So that its passes are no longer taken for validation.
        assert mode.fact is not None
        wanted_updates = _FOLLOWED_UPDATES if mode.fact.layers else 2
        if mode.updates < wanted_updates:
            if not self.running:
                self.run_now()
            self.extend()
        has_doubled = mode.updates >= 2 * mode.fact.updates
        if mode.fact.layers and mode.updates > 1 and (mode.updates <= _FOLLOWED_UPDATES or has_doubled):
            mode.fact = dataclasses.replace(mode.fact, step=self.step_number, updates=mode.updates)
            self.send(mode.fact)

    def _describe(self, mode: _Mode, step: LoopStep) -> None:
        """Notes what is known at the first update in eval mode."""
        with self.account:
            modules = _modules_of(mode.model)
            layers = mode_layers_in(modules)
        # Training in eval mode looks like validation too. The passes of a compiled model may go unseen.
        ran_without_grad = self._passes_without_grad > mode.passes_without_grad
        validated = ran_without_grad or self._passes_in_eval_mode > step.turn.backwards
        mode.fact = UpdatesInEvalMode(
            self.rank,
            self.step_number,
            mode.model.prefix,
            first_step=self.step_number,
            layers=layers,
            was_in_train_mode=mode.was_training,
            validated=validated or internals.has_compiled(),
            attached_late=self.rechecks.attached_late,
            source=self._validation_source or own_line(),
        )
        # After a late attach, only BatchNorm's count of batches shows that the model has ever been in train mode.
        norms = [each for each in modules if is_batch_norm(each)]
        if norms and self.rechecks.attached_late and not mode.was_training and self.context.tracker.counted:
            with internals.quiet():
                count = Scalars([norms[-1].num_batches_tracked])
            most = self.step_number * max(1, step.turn.backwards)
            self.context.pending.add(None, [count.batch], functools.partial(_add_batches, mode, count, most))


def _modules_of(model: Model) -> list[nn.Module]:
    root = model.root()
    return [] if root is None else list(root.modules())


def _add_batches(mode: _Mode, count: Scalars, most: int) -> None:
    """Adds BatchNorm's count of batches to the fact, unless it is too high to be from this job."""
    batches = int(sum(count.values()))
    if mode.fact is not None and 0 < batches <= most:
        mode.fact = dataclasses.replace(mode.fact, batches_before_attach=batches)
