"""Tells from its autograd graph what kind of loss each optimizer minimises."""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ....events import LossKind, ReinforcementLearning, Subject
from ...job.loss_graph import (
    Function,
    LossGraph,
    LossTerm,
    Node,
    input_of,
    input_shape,
    loss_graph,
    maker_of_values,
    op_of,
)
from ...job.updates import Update
from ...steps.records import LoopStep
from ...steps.task import Backward, Context, ModelCall, Passes
from ..gradients.separate_losses import GradientSources
from .inspection import Inspection, curve_name
from .rechecks import Rechecks

_MAX_BACKWARDS = 2  # Of a turn.
_TARGET_NETWORK_STEPS = (
    2  # A copy of the model counts as one if it runs without gradients on this many steps.
)
_ENVIRONMENTS = ("gym", "gymnasium", "dm_env", "pettingzoo", "torchrl", "isaacgym", "isaaclab")
_REGRESSION = Function.ELEMENT_WISE, Function.ABSOLUTE, Function.SQUARED
_OF_POLICIES = {"Minimum", "Logsumexp"}  # PPO's clipping, and the log-probabilities of a Categorical.
_OF_A_CATEGORICAL = {"Logsumexp", "Gather"}
_OF_A_GAUSSIAN = {"Neg", "Log"}  # Either shows that a squared difference may be a log-probability.
_MEAN = 1  # A reduction, as ATen numbers them.
_VOCABULARY = 64  # A cross-entropy over this many classes is weighted by a mask, and not by rewards.


class _Kind(NamedTuple):
    """The fields of LossKind that one graph shows."""

    supervised: bool
    classes: int | None = None
    plain: bool = False
    rewarded: bool = False


@dataclass(slots=True)
class _TurnKinds:
    """The kinds of a turn's losses, by the number of each backward, counted from 0."""

    by_backward: dict[int, _Kind] = field(default_factory=dict)


class LossKinds(Inspection):
    """Sends the fact LossKind on the first step, and again whenever an inspection finds another kind."""

    SUBJECT = Subject.LOSS_KINDS
    SENDS = (LossKind, ReinforcementLearning)
    FIRST_STEPS = 8

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        self._trained_classes: set[int] = set()  # Their ids.
        self._target_network_steps: set[int] = set()  # On which such a class ran without gradients.
        self._has_target_network = False
        self._competing: set[Hashable] = (
            set()
        )  # Optimizers that each have a backward of their own, as in a GAN.
        self._adversarial = False

    def begin_inspection(self) -> None:
        self._trained_classes = set()
        self._target_network_steps = set()
        self._competing = set()

    def end_inspection(self) -> None:
        self._has_target_network = len(self._target_network_steps) >= _TARGET_NETWORK_STEPS

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        self._trained_classes.add(id(type(call.module)))

    def before_validation(self, passes: Passes, call: ModelCall) -> None:
        if self.running and id(type(call.module)) in self._trained_classes:
            self._target_network_steps.add(self.steps)

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        if step.turn.backwards > _MAX_BACKWARDS or not backward.losses:
            return
        has_target_network = (
            self._has_target_network or len(self._target_network_steps) >= _TARGET_NETWORK_STEPS
        )
        with self.account:
            kind = _kind_of(loss_graph(backward.losses), has_target_network)
        step.turn.attached(_TurnKinds).by_backward[step.turn.backwards - 1] = kind

    def end_inspected_step(self, step: LoopStep) -> None:
        if not step.whole:
            return
        for turn in step.turns:
            source = turn.source
            kinds = source.attached(_TurnKinds).by_backward
            sources = source.find(GradientSources)
            if not kinds:
                continue
            for update in turn.updates:
                own = sources.own_of(update, source) if sources else None
                calls = own.backwards if own else range(max(1, source.backwards))
                self._competing.add(update.key if own else source.updates[0].key)
                if seen := [kind for number, kind in kinds.items() if number in calls]:
                    # The step may not have its number yet, nor know its primary optimizer.
                    send = functools.partial(self._send, step, update, seen[-1], len(calls))
                    self.context.pending.add(step, (), send)
        if len(self._competing) > 1:
            self._adversarial = True

    def _send(self, step: LoopStep, update: Update, kind: _Kind, terms: int) -> None:
        # Of networks that train in turns, as a GAN's do, only a plain classifier is sure to be supervised.
        may_be_adversary = self._adversarial and (kind.classes or 0) <= 2
        fact = LossKind(
            self.rank,
            step.number or 0,
            curve_name(step, update),
            supervised=kind.supervised and not may_be_adversary,
            classes=kind.classes,
            terms=terms,
            plain=kind.plain,
            adversarial=self._adversarial,
        )
        self.send(fact)
        if kind.rewarded:
            self.send(ReinforcementLearning(self.rank, fact.step))


def _kind_of(graph: LossGraph, has_target_network: bool) -> _Kind:
    """Tells a loss with fixed targets from one whose targets move, which need not fall as the model learns.

    A target network is a copy of the model that runs without gradients on each step, and may make the targets.
    """
    terms = graph.terms
    in_environment = any(name in sys.modules for name in _ENVIRONMENTS)
    if in_environment or graph.ops & _OF_POLICIES:
        return _Kind(supervised=False, rewarded=in_environment or graph.ops >= _OF_A_CATEGORICAL)
    if not terms:
        return _Kind(supervised=graph.hidden and not has_target_network)
    if not all(_has_fixed_targets(term, graph.ops, has_target_network) for term in terms):
        return _Kind(supervised=False)
    classes = {_classes_of(term) for term in terms}
    plain = len(terms) == 1 and graph.ops <= {"Div"} and takes_mean(terms[0].node)
    return _Kind(True, classes.pop() if len(classes) == 1 else None, plain)


def takes_mean(node: Node) -> bool:
    """Returns whether a node is that of a loss function which was called with `reduction="mean"`."""
    return getattr(node, "_saved_reduction", None) == _MEAN


def _has_fixed_targets(term: LossTerm, ops: set[str], has_target_network: bool) -> bool:
    if term.function in _REGRESSION:
        compared = term.node if term.function is Function.ELEMENT_WISE else input_of(term.node)
        of_chosen_actions = op_of(maker_of_values(compared)[0]) == "Gather"
        # A Gaussian policy weights its log-probabilities by rewards. Other weights are masks, or those of a
        # diffusion model's time steps.
        by_rewards = term.weighted and term.function is Function.SQUARED and bool(ops & _OF_A_GAUSSIAN)
        return not (has_target_network or by_rewards or of_chosen_actions)
    soft_targets = term.function is Function.LOG_SOFTMAX and not term.chosen_from
    return not term.weighted or soft_targets or (_classes_of(term) or 0) >= _VOCABULARY


def _classes_of(term: LossTerm) -> int | None:
    if term.function in (Function.BCE, Function.BCE_WITH_LOGITS):
        return 2
    shape = input_shape(term.node) if term.function in (Function.NLL, Function.LOG_SOFTMAX) else None
    if not shape:
        return None
    dim = min(1, len(shape) - 1) if term.function is Function.NLL else -1
    return shape[dim] if shape[dim] > 1 else None
