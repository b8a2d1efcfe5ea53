"""Finds a module that runs without gradients while it is in train mode."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch
from torch import nn

from ....events import PassesInTrainMode, Subject
from ...hooks.frames import own_line
from ...hooks.weak import WeakTable
from ...job.references import is_among
from ...job.scope import parameter_ids
from ...steps.records import LoopStep
from ...steps.task import Context, ModelCall, ModuleWatch, Passes
from .inspection import Inspection
from .mode_layers import is_batch_norm, is_training, mode_layers_in
from .pass_inputs import PassInput, first_tensor, input_of
from .rechecks import Rechecks

_FOLLOWED_BATCHES = 8  # Of one round.
_FIRST_ROUNDS = 4  # Later ones are inspected only as often as the rechecks come.


@dataclass(slots=True)
class _Rounds:
    """The passes of one module without gradients. Those with no training step between them make one round."""

    step: int | None = None  # Of the latest round.
    inspected: int = 0  # How many rounds have been.
    not_before: int = 0  # The first step on which another round may be inspected.
    fact: PassesInTrainMode | None = None  # Of the round that is being followed.
    latest_input: PassInput | None = None
    sent: bool = False  # A fact has been sent since the module last ran in eval mode.
    # Such passes have come on two steps in a row, or on the batch that was trained on next, as in self-conditioning.
    serves_training: bool = False
    ignores_mode: bool = False  # It has no layer that the mode would change.


class TrainMode(Inspection):
    """Looks at the first few batches of some rounds of passes without gradients. It needs no training step."""

    JOINS = True
    SUBJECT = Subject.TRAIN_MODE
    SENDS = (PassesInTrainMode,)

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        self._rounds: WeakTable[nn.Module, _Rounds] = WeakTable()

    def due_in(self, clock: int) -> int | None:
        """Is due only on the first steps. The outcome of that inspection tells the rule that this task is running."""
        return 0 if self.steps < self.FIRST_STEPS else None

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        rounds = self._rounds.get(call.module)
        if rounds is not None and rounds.latest_input is not None and rounds.step == self.step_number:
            tensor = first_tensor(call)
            if tensor is not None and rounds.latest_input.is_of(tensor):
                rounds.serves_training = True

    def before_validation(self, passes: Passes, call: ModelCall) -> None:
        module = call.module
        rounds = self._rounds.get(module)
        if not is_training(module):
            if rounds is not None and rounds.sent:
                rounds.sent = False
                self.context.publisher.put(PassesInTrainMode(self.rank, self.step_number, call.site.name))
            return
        rounds = rounds or self._rounds.setdefault(module, _Rounds())
        if rounds.ignores_mode or torch.is_grad_enabled():
            return
        if rounds.step != self.step_number:
            self._begin_round(rounds, call)
        if rounds.fact is not None:
            self._count_batch(rounds, rounds.fact, passes, call)

    def _begin_round(self, rounds: _Rounds, call: ModelCall) -> None:
        number = self.step_number
        gap = None if rounds.step is None else number - rounds.step
        rounds.step = number
        rounds.fact = None
        rounds.latest_input = None
        # Passes that come on every step are part of the training, as a teacher's or an agent's are.
        if gap == 1:
            rounds.serves_training = True
        if gap == 1 or number < rounds.not_before:
            return
        rounds.inspected += 1
        if rounds.inspected >= _FIRST_ROUNDS:
            rounds.not_before = number + self.rechecks.period
        with self.account:
            modules = list(call.module.modules())
            rounds.ignores_mode = not mode_layers_in(modules)
            active = mode_layers_in(each for each in modules if is_training(each))
            if not active:
                return
            model = call.site.model
            rounds.fact = PassesInTrainMode(
                self.rank,
                number,
                call.site.name,
                round=rounds.inspected,
                steps_since_last=gap,
                is_main_model=model is not None and model.is_root(call.site) and not model.prefix,
                layers=active,
                optimized=self._is_optimized(call.module),
                recalibrating=any(is_batch_norm(each) and each.momentum in (None, 1.0) for each in modules),
                source=own_line(),
                has_other_data=not rounds.serves_training and self._has_other_data(call),
            )

    def _has_other_data(self, call: ModelCall) -> bool:
        """Returns whether a call is given a whole batch, and not the one that the module was last trained on."""
        trained_on = self.context.latest_inputs.get(call.site)
        tensor = first_tensor(call)
        if trained_on is None or tensor is None or not tensor.dim():
            return False
        is_one_example = tensor.size(0) == 1 or (tensor.dim() == 1 and tensor.is_floating_point())
        return not is_one_example and not is_among(tensor, trained_on)

    def _is_optimized(self, module: nn.Module) -> bool:
        optimizers = list(self.context.models.optimizers)
        held = set().union(*map(parameter_ids, optimizers))
        return any(p.requires_grad and (id(p) in held or not optimizers) for p in module.parameters())

    def _count_batch(self, rounds: _Rounds, fact: PassesInTrainMode, passes: Passes, call: ModelCall) -> None:
        given = input_of(call)
        if given is not None and rounds.latest_input is not None and given.is_same(rounds.latest_input):
            rounds.fact = None
            self.context.publisher.put(dataclasses.replace(fact, repeats_a_batch=True))
            return
        fact = dataclasses.replace(fact, batches=fact.batches + 1)
        self.context.publisher.put(fact)
        rounds.sent = True
        rounds.latest_input = given
        rounds.fact = fact if fact.batches < _FOLLOWED_BATCHES else None
        if rounds.fact is not None:
            passes.watches.append(ModuleWatch(()))  # On a big model, the next pass would otherwise go unseen.
