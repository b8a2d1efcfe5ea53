"""Finds parameters that an optimizer holds and that never get a gradient, and why their modules give none."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from ....events import GradientsMissing, GraphCut, Outcome, Subject
from ...hooks import internals
from ...hooks.frames import own_line
from ...job.checksums import Checksums
from ...job.models import Held
from ...job.parameters import gradients_of
from ...job.updates import IN_BACKWARD, Update
from ...steps.records import LoopStep
from ...steps.task import Backward, Context, ModelCall, ModuleWatch, Passes
from .graph_cuts import Cut, GraphCuts
from .inspection import Inspection
from .optimized import OptimizedParameters
from .rechecks import Rechecks

_FOLLOWED_UPDATES = 10
_TRACED_STEPS = 4, 7  # Of an inspection. Only a module that runs on both counts as running.
_MAX_TRACED_VALIDATIONS = 28
_MAX_OPTIMIZERS = 16


@dataclass(slots=True)
class _Missing:
    """Those of one optimizer's parameters that have had no gradient so far, by their ids."""

    name: str
    parameters: OptimizedParameters
    ids: set[int]
    total: int  # How many of the optimizer's parameters require a gradient.
    first_step: int
    updates: int = 0
    weights: Checksums | None = None  # An early reading, to tell if they are trained in some other way.
    source: str | None = None  # Of the update.
    is_traced: bool = False  # Their modules have been traced, so later inspections only count updates.
    fact: GradientsMissing | None = None
    unchanged: set[int] = field(default_factory=set)  # Those whose values have not changed either.
    behind_cuts: dict[GraphCut, set[int]] = field(default_factory=dict)

    @property
    def needs_tracing(self) -> bool:
        return bool(self.ids) and not self.is_traced


class MissingGradients(Inspection):
    """Lists the parameters that have had no gradient. If some are left after a few updates, it traces two steps."""

    SUBJECT = Subject.MISSING_GRADIENTS
    SENDS = (GradientsMissing,)
    MAX_STEPS = 64

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        self._missing: dict[Hashable, _Missing] = {}
        self._listed: set[Hashable] = set()  # The optimizers whose parameters this inspection has listed.
        self._had_gradient: set[int] = set()  # The ids of the parameters that have ever had one.
        self._traces: list[GraphCuts] = []
        self._watch: ModuleWatch | None = None
        self._backward_source: str | None = None
        self._validations = 0
        self._hidden_by_compiling = False

    def begin_inspection(self) -> None:
        self._listed = set()
        self._validations = 0

    def begin_inspected_step(self, step: LoopStep) -> None:
        ids = {key for each in self._missing.values() if each.needs_tracing for key in each.ids}
        if ids and self.steps in _TRACED_STEPS:
            with self.account:
                self._trace(step, ids)

    def _trace(self, step: LoopStep, ids: set[int]) -> None:
        models = self.context.models
        without_gradient = {held.site.name for held, each in models.parameters() if id(each) in ids}
        if self._validations < 2 and without_gradient.isdisjoint(models.run_order):
            return
        with_gradient = {
            held.site.name for held, each in models.parameters() if each.requires_grad and id(each) not in ids
        }
        self._traces.append(GraphCuts(without_gradient, with_gradient))
        self._watch = ModuleWatch(None, self._traces[-1].on_output, self._traces[-1].on_input)
        step.attached(Passes).watches.append(self._watch)

    def before_validation(self, passes: Passes, call: ModelCall) -> None:
        """Traces these passes too, since a module that runs under no_grad as each step begins looks like validation."""
        self._validations += 1
        if self._watch is not None and self._validations < _MAX_TRACED_VALIDATIONS:
            passes.watches.append(self._watch)

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        if self._watch is not None:
            self._traces[-1].end_chain()
        if self.steps == _TRACED_STEPS[0]:
            self._backward_source = own_line()

    def after_backward(self, step: LoopStep) -> None:
        for missing in self._missing.values():
            self._note_gradients(missing)

    def before_update(self, step: LoopStep, update: Update) -> None:
        if update.key in self._missing:  # The job may have put gradients there itself.
            self._note_gradients(self._missing[update.key])

    def after_update(self, step: LoopStep, update: Update) -> None:
        if update.key == IN_BACKWARD or not update.optimizers or self.context.trainers.engine is not None:
            return
        if update.key not in self._listed:
            self._listed.add(update.key)
            self._list_parameters(update)
        missing = self._missing.get(update.key)
        if missing is None:
            return
        if (self._backward_source or step.turn.backwards) and not update.skipped:
            missing.updates += 1
        if missing.updates >= 2 and missing.weights is None and missing.needs_tracing:
            missing.weights = self.checksums(missing.parameters.among(missing.ids))
            missing.source = own_line()

    def _list_parameters(self, update: Update) -> None:
        """Starts afresh with an optimizer that is new, or that has new parameters without a gradient."""
        with self.account:
            parameters = OptimizedParameters(self.context.models, update.optimizers)
            trained = [id(each) for each in parameters.all() if each.requires_grad and each.numel()]
        missing = _Missing(
            update.name, parameters, set(trained) - self._had_gradient, len(trained), self.step_number
        )
        self._note_gradients(missing)
        known = self._missing.get(update.key)
        if missing.ids and (known is None or not missing.ids <= known.ids):
            self._missing[update.key] = missing
        if len(self._missing) > _MAX_OPTIMIZERS:
            del self._missing[next(iter(self._missing))]

    def _note_gradients(self, missing: _Missing) -> None:
        if missing.ids:
            with self.account:
                parameters = missing.parameters.among(missing.ids)
                pairs = zip(parameters, gradients_of(parameters))
                self._had_gradient.update(id(each) for each, grad in pairs if grad is not None)
                missing.ids -= self._had_gradient

    def end_inspected_step(self, step: LoopStep) -> None:
        self._watch = None
        for key, missing in self._missing.items():
            if key in self._listed and missing.needs_tracing and missing.updates < _FOLLOWED_UPDATES:
                self.extend()

    # ---- The facts ----

    def end_inspection(self) -> None:
        cuts: dict[str, Cut] = {}
        if self._traces:
            cuts = {name: cut for name, cut in self._traces[-1].cuts.items() if name in self._traces[0].cuts}
        self._traces = []
        for missing in self._missing.values():
            if missing.fact is not None:
                self._refresh(missing, missing.fact)
            elif missing.needs_tracing and missing.weights is not None:
                missing.is_traced = True
                now = self.checksums(missing.parameters.among(missing.ids))
                describe = functools.partial(self._describe, missing, missing.weights, now, cuts)
                self.once_read([missing.weights, now], describe)
                if not cuts and len(missing.ids) < missing.total and internals.has_compiled():
                    self._hidden_by_compiling = True

    def _describe(self, missing: _Missing, early: Checksums, now: Checksums, cuts: dict[str, Cut]) -> None:
        models = self.context.models
        before = dict(zip(early.keys, early.values()))
        missing.unchanged = {key for key, value in zip(now.keys, now.values()) if before.get(key) == value}
        held = {id(each): where for where, each in models.parameters() if id(each) in missing.unchanged}
        groups: dict[Cut, dict[int, Held]] = defaultdict(dict)
        for key, where in held.items():
            if where.site.name in cuts:
                groups[cuts[where.site.name]][key] = where
        for cut, group in groups.items():
            modules = tuple(dict.fromkeys(where.site.name for where in group.values()))
            names = tuple(where.name for where in group.values())
            missing.behind_cuts[GraphCut(cut.how, cut.source, modules, names)] = set(group)
        running = {site.model for site in list(models.sites.values()) if site.name in models.run_order}
        missing.fact = GradientsMissing(
            self.rank,
            self.step_number,
            missing.name,
            count=len(missing.unchanged),
            total=missing.total,
            updates=missing.updates,
            first_step=missing.first_step,
            cuts=tuple(missing.behind_cuts),
            in_trained_model=bool(self._had_gradient)
            and any(where.site.model in running for where in held.values()),
            update_source=missing.source,
            backward_source=self._backward_source,
        )
        self.send(missing.fact)

    def _refresh(self, missing: _Missing, fact: GradientsMissing) -> None:
        """Sends the fact again if some have had a gradient since, or else each time that `updates` has doubled."""
        count = len(missing.unchanged - self._had_gradient)
        if count != fact.count or (count and missing.updates >= 2 * fact.updates):
            cuts = tuple(
                cut for cut, ids in missing.behind_cuts.items() if ids.isdisjoint(self._had_gradient)
            )
            missing.fact = dataclasses.replace(
                fact, step=self.step_number, count=count, updates=missing.updates, cuts=cuts
            )
            self.send(missing.fact)

    def conclude(self) -> Outcome:
        return Outcome.COMPILED if self._hidden_by_compiling else Outcome.COMPLETE
