"""The task that profiles the modules, and splits the device's memory."""

from __future__ import annotations

import functools
import math
from collections import deque
from time import monotonic, perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from ....events import MemorySplit, Profile
from ...budget.accounts import HOOK_S
from ...hooks import compilations, graphs
from ...hooks.hooks import Patch
from ...hooks.internals import quiet
from ...job.timeline import Timeline
from ...steps.job_clock import UNSEEN_S
from ...steps.job_device import JobDevice
from ...steps.records import LoopStep
from ...steps.task import Backward, Context, ModuleWatch, Passes, Task
from . import memory_split
from .module_tree import ModuleTree, Piecemeal
from .profile_parts import Part, parts_of
from .profiled_step import ModuleFigures, ProfiledStep
from .saved_bytes import WHOLE_GRAPH, saved_by, storages_of_weights

# Of the budget: by default, and while a viewer shows the profile.
_SHARE = 0.05
_SHARE_IN_VIEW = 0.35
# A step may be slowed by about this share, or as much as one this long would be.
_STALL_SHARE = 0.07
_SHORTEST_STEP_S = 0.1
_MODULE_S = 60 * HOOK_S  # To profile one call, forward and backward.
_MIN_PART = 32  # Modules.
_WARM_UP_STEPS = 2
_STEADY_ROUNDS = 3
_FIRST_ROUNDS = 5  # Of a model that is measured whole.
_MAX_POSTPONED = 2
_MAX_DISCARDED = 4
_LONGEST_SILENCE_S = 900.0


class _Asked(NamedTuple):
    """What viewers ask of the profile."""

    in_view: bool = False  # A screen shows it.
    each_step: bool = False  # As `tmon profile` asks.


class Profiling(Task):
    """Profiles the modules in rounds. A round measures every module once: on one step, or a part on each of several.

    The first few rounds, and the first few for a viewer who asks, come at once. Later ones keep to the budget.
    """

    JOINS = False
    SENDS = (Profile, MemorySplit)

    def __init__(self, context: Context, device: JobDevice) -> None:
        super().__init__(context)
        self._device = device
        self._account = context.budget.open(periodic_share=_SHARE)
        self._tree = ModuleTree(context.models)
        self._asked = _Asked()
        self._urgent = True  # The round under way does not wait for the budget.
        self._rounds = 0  # Since the start, or since a viewer asked.
        self._discarded = 0  # Steps since then whose measurements could not be used.
        self._warm_steps = 0
        self._postponed = 0  # Steps in a row that were left to another task.
        self._profiled_at = 0  # The clock of the latest step that was profiled.
        self._compilation: object = None  # The latest one as that step began.
        self._parts: deque[Part] = deque()  # Those that the round has yet to measure.
        self._in_parts = False  # The latest round was.
        self._round = ModuleFigures()
        self._weights: set[int] | None = None
        self._profiled: ProfiledStep | None = None
        self._recomputation: list[Patch] = []
        self._wants_gradients = False
        self._gradient_bytes: int | None = None
        self._state_bytes: int | None = None
        self._number = 0
        self._unpublished = False
        self._publishing: Piecemeal[None] | None = None
        self._began = monotonic()
        self._published_at: float | None = None

    # ---- Planning ----

    def due_in(self, clock: int) -> int | None:
        orders = self.context.requests.orders
        if not orders.ids:
            return None
        asked = _Asked(orders.profile, orders.profile_each_step)
        if asked != self._asked:
            self._on_new_request(asked)
        if self._urgent or orders.profile_each_step or self._publishing or self._postponed:
            return 0
        # The period is worked out only now and then, and may be from before the latest run's cost was known.
        account = self._account
        least_rest = math.ceil(account.cost_s / 2 / (account.periodic_share * self.context.budget.shared_s))
        rest = min(least_rest, max(0, self._profiled_at + least_rest - clock))
        return rest + account.due_in(clock + rest)

    def begin_step(self, step: LoopStep) -> None:
        requests = self.context.requests
        self._warm_steps += 1
        if not step.whole or step.mixed or requests.tracing:
            return
        if requests.orders.profile_each_step:
            self._profile(step, None)
        elif self._warm_steps > _WARM_UP_STEPS and self._is_free(step):
            self._continue_round(step)

    def _on_new_request(self, asked: _Asked) -> None:
        if asked > self._asked:
            self._tree.steps.clear()
            self._urgent = True
            self._rounds = 0
            self._discarded = 0
            self._publishing = None
            self._parts.clear()
        self._asked = asked
        self._account.periodic_share = _SHARE_IN_VIEW if asked.in_view else _SHARE

    def _is_free(self, step: LoopStep) -> bool:
        """Whether to use this step. One that is sampled is slow enough, so a few of those in a row are passed over."""
        if self._urgent and self._rounds and not self._in_parts:  # The first view must not take long.
            return True
        busy = bool(step.attached(Passes).watches) and self._postponed < _MAX_POSTPONED
        self._postponed = self._postponed + 1 if busy else 0
        return not busy

    def _begin_round(self) -> None:
        self._round = ModuleFigures()
        self._weights = None

    def _continue_round(self, step: LoopStep) -> None:
        account = self._account
        budget = self.context.budget
        if self._publishing is not None:
            with account, quiet():
                self._publish(until=perf_counter() + self._stall_s() / 2)
            return
        if self._parts:
            self._profile(step, self._parts[0])
            return
        models = self.context.models
        self._begin_round()
        room_s = max(self._stall_s() - budget.module_hooks_s, budget.module_hooks_s)
        size = max(_MIN_PART, int(room_s / (_MODULE_S * step.turn.expected_backwards)))
        if len(models.run_order) <= size or models.last_pass is None:
            self._profile(step, None)
            return
        with account, quiet():
            self._tree.refresh()
            self._parts += parts_of(list(models.run_order), models.last_pass.sites, size, self._tree.holders)
            self._weights = storages_of_weights(models)

    def _stall_s(self) -> float:
        """Returns by how much one step may be slowed. A budget above 4% allows more."""
        budget = self.context.budget
        return _STALL_SHARE * max(budget.step_s, _SHORTEST_STEP_S) * max(1.0, budget.share * 25)

    def _profile(self, step: LoopStep, part: Part | None) -> None:
        if part is None:
            self._parts.clear()
            self._begin_round()
            self._wants_gradients = True
        self._account.begin()
        self._profiled_at = step.clock
        self._compilation = compilations.latest_record()
        passes = step.attached(Passes)
        passes.timeline = passes.timeline or Timeline()
        profiled = self._profiled = ProfiledStep(self.context.guard, passes.timeline, self._device.like, part)
        passes.watches.append(
            ModuleWatch(None if part is None else part.watched, profiled.on_output, profiled.on_input)
        )

    # ---- A profiled step ----

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        if self._profiled is None:
            return
        models = self.context.models
        with self._account, quiet():
            self._tree.refresh()
            self._weights = self._weights or storages_of_weights(models)
            count = functools.partial(saved_by, weights=self._weights, holders=self._tree.holders)
            countable = graphs.SHOWS_SAVED_DATA or not models.saves_through_hooks
            self._profiled.before_backward(backward.losses, count if countable else None)
            if self._profiled.recomputes:
                self._follow_recomputation()

    def _follow_recomputation(self) -> None:
        hooks = self.context.hooks
        guard = self.context.guard
        if not self._recomputation:
            calls = guard(self._before_recomputing), guard(self._after_recomputing)
            bounds = zip(graphs.recomputation_bounds(), calls)
            self._recomputation = [hooks.around(owner, name, call, None) for (owner, name), call in bounds]
        for patch in self._recomputation:
            patch.apply()

    def _before_recomputing(self, *_: object) -> None:
        if self._profiled is not None:
            self._profiled.before_recomputing()

    def _after_recomputing(self, *_: object) -> None:
        if self._profiled is not None:
            self._profiled.after_recomputing()

    def after_backward(self, step: LoopStep) -> None:
        if self._profiled is not None:
            with self._account:
                for patch in self._recomputation:
                    patch.undo()
                self._profiled.after_backward()

    def on_gradients(self, step: LoopStep, only: list[Tensor] | None) -> None:
        if self._wants_gradients and only is None:
            with self._account, quiet():
                self._gradient_bytes = memory_split.gradient_bytes(self.context.models, self._model_device())
            self._wants_gradients = False

    def _model_device(self) -> torch.device:
        return torch.device("cpu") if self._device.like is None else self._device.like.device

    def end_step(self, step: LoopStep) -> None:
        context = self.context
        profiled = self._profiled
        self._profiled = None
        if profiled is None:
            return
        profiled.release()
        unseen_s = len(profiled.clock.marks) * UNSEEN_S
        context.budget.add_unseen(unseen_s)
        self._account.charge(profiled.hooks_s() + unseen_s + context.budget.module_hooks_s)
        missed = not step.whole or step.mixed or step.continues or step.attached(Passes).missed
        compiled = compilations.latest_record() is not self._compilation
        disturbed = compiled or context.requests.tracing or profiled.like is not self._device.like
        if missed or disturbed or profiled.overflowed:
            self._discarded += 1
            if self._discarded >= _MAX_DISCARDED:
                self._urgent = False
            return
        if self._parts:
            self._parts.popleft()
        completes = not self._parts
        ends_urgency = completes and self._end_round(profiled.in_parts)
        read = functools.partial(self._read, step, profiled, self._round, completes, ends_urgency)
        context.pending.add(step, [profiled.clock], read, self._account)

    def _end_round(self, in_parts: bool) -> bool:
        """Counts a round, and returns whether it was the last of the rounds that do not wait for the budget."""
        self._in_parts = in_parts
        self._rounds += 1
        wanted = _FIRST_ROUNDS
        if in_parts:  # Such a round slows dozens of steps, so only a viewer gets more than one at once.
            wanted = _STEADY_ROUNDS if self._asked.in_view else 1
        if not self._urgent or self._rounds < wanted:
            return False
        self._urgent = False
        return True

    # ---- Publishing ----

    def _read(
        self,
        step: LoopStep,
        profiled: ProfiledStep,
        figures: ModuleFigures,
        completes: bool,
        ends_urgency: bool,
    ) -> None:
        figures.add(profiled.figures())
        if not completes:
            return
        self._tree.steps.append(figures)
        self._number = max(0, step.number or 0)
        self._unpublished = True
        if ends_urgency or self._is_time_to_publish():
            self._publishing = self._events(profiled.in_parts)
            self._publish(until=0.0 if profiled.in_parts else math.inf)

    def _is_time_to_publish(self) -> bool:
        """The very first round is sent at once, so that a job which dies early leaves a profile in its recording."""
        in_view, each_step = self._asked
        if each_step or self._published_at is None:
            return True
        # Ever more rarely, so that a long run's profiles do not fill its recording.
        silence_s = 1.0 if in_view else min(max(1.0, self._published_at - self._began), _LONGEST_SILENCE_S)
        return not self._urgent and monotonic() - self._published_at >= silence_s

    def _publish(self, until: float = math.inf) -> None:
        for _ in self._publishing or ():
            if perf_counter() > until:
                return
        self._publishing = None

    def _events(self, in_parts: bool) -> Piecemeal[None]:
        publisher = self.context.publisher
        steps = len(self._tree.steps)
        self._unpublished = False
        self._published_at = monotonic()
        if in_parts:
            self._wants_gradients = True
        rows = yield from self._tree.rows()
        publisher.put(Profile(publisher.rank, self._number, steps, rows, provisional=steps < _STEADY_ROUNDS))
        yield from self._split()

    def _split(self) -> Piecemeal[None]:
        models = self.context.models
        publisher = self.context.publisher
        weights = yield from memory_split.weight_bytes(models, self._model_device())
        state = yield from memory_split.optimizer_bytes(models, self._model_device())
        if state is None:  # At exit, the job may have dropped its optimizer before its model.
            state = self._state_bytes
        self._state_bytes = state
        latest = self._tree.steps[-1] if self._tree.steps else ModuleFigures()
        activations = round(latest.saved_bytes.get(WHOLE_GRAPH, 0)) if latest.has_saved else None
        if weights:
            publisher.put(
                MemorySplit(publisher.rank, self._number, weights, self._gradient_bytes, state, activations)
            )

    def at_exit(self, error: BaseException | None) -> None:
        """Sends what is unsent. A job that failed before its first profile still gets its memory split."""
        models = self.context.models
        with quiet():
            # If the job has dropped its models, we know less than we did.
            if models.all and self._unpublished:
                self._publishing = self._events(in_parts=False)
            elif models.all and error is not None and not self._tree.steps:
                self._gradient_bytes = memory_split.gradient_bytes(models, self._model_device())
                self._publishing = self._split()
            self._publish()

    def stop(self) -> bool:
        if self._profiled is not None:
            self._profiled.release()
        self._profiled = None
        self._publishing = None
        return True
