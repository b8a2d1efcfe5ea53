"""The task that samples tensors: it plans each step's sample, and publishes the result."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING

from torch import Tensor

from ....events import Sample, Unread
from ...budget.accounts import NODE_HOOK_S, Account
from ...hooks.weak import is_in
from ...job.scope import parameters_of
from ...job.timeline import Timeline
from ...job.updates import Update
from ...steps.figures import TurnFigures
from ...steps.records import LoopStep
from ...steps.task import Backward, Context, ModelCall, ModuleWatch, Passes, Task
from ..faults import Faults
from .collection import Collection
from .costs import SampleCosts
from .focus import Screens, Suspects
from .gradient_hooks import GradientHooks
from .planner import Planner, Share
from .sampler import Sampler, SamplerMemory
from .watchpoints import Watchpoints

if TYPE_CHECKING:
    from ..icefall.diagnostics import Diagnostics

_VALIDATION_SHARE = 0.25  # Of the budget.
_MAX_OPTIMIZERS = 64
_FORGOTTEN_AFTER_STEPS = 4096  # For an optimizer that has not stepped since.


class Sampling(Task):
    """Summarises the tensors of some modules on some steps.

    The rows that a viewer is looking at come first, about once a second. The rest take turns, within the budget.
    """

    JOINS = False
    SENDS = (Sample,)

    def __init__(
        self,
        context: Context,
        faults: Faults,
        watchpoints: Watchpoints,
        diagnostics: Callable[[], Sequence[Diagnostics]],
    ) -> None:
        super().__init__(context)
        self._faults = faults
        self._diagnostics = diagnostics
        self._memory = SamplerMemory(SampleCosts(context.models), GradientHooks(context.guard), watchpoints)
        self._planner = Planner(context.budget, self._names, self._memory.costs.of)
        self._screens = Screens(context.budget)
        self._suspects = Suspects(context.budget)
        self._forced_account = context.budget.open()
        self._sampler: Sampler | None = None
        self._share: Share | None = None
        # The next step's share, if it is planned ahead, after the requests and the clock that it is for.
        self._next: tuple[object, Share | None] | None = None
        self._served: set[object] = set()  # The viewers and watchpoints for which sampling has begun.
        self._poisoned = False  # As `Faults` said at that time.
        self._updated_at: dict[Hashable, int] = {}  # The clock of each optimizer's latest update.
        self._validation: Sampler | None = None
        self._validation_due = 0.0
        self._validation_passes = 0
        self._validation_left: set[str] = set()
        self._unread: dict[str, set[str]] = {}

    def _names(self) -> list[str]:
        orders = self.context.requests.orders
        return [name for name in self.context.models.names() if not orders.only or orders.covers(name)]

    # ---- Planning ----

    def due_in(self, clock: int) -> int | None:
        orders = self.context.requests.orders
        if not orders.ids:
            return None
        planned = self._next is not None and self._next[1] is not None
        if planned or self._must_restart() or (orders.tasks and self._diagnostics()):
            return 0
        turns = [-clock % every for every in orders.every]
        others = [self._screens.due_in(orders)]
        if orders.budgeted:
            turns.append(self._planner.due_in(clock))
            others.append(self._suspects.due_in(orders, clock))
        if self._memory.watchpoints.current().looks_back:  # Its tensors are copied on the step before.
            turns = [max(0, turn - 1) for turn in turns]
        return min((wait for wait in (*turns, *others) if wait is not None), default=None)

    def _must_restart(self) -> bool:
        """Returns whether all is to be sampled afresh: for a new viewer or watchpoint, or since NaNs came or went."""
        orders = self.context.requests.orders
        served = self._served.issuperset(orders.ids) and self._served.issuperset(orders.watchpoints)
        return not served or self._poisoned != self._faults.poisoned

    def begin_step(self, step: LoopStep) -> None:
        orders = self.context.requests.orders
        planned = self._next
        self._sampler = None
        self._share = None
        self._next = None
        if not (orders.ids and step.whole) or step.mixed:
            return
        restarts = self._must_restart()
        if restarts:
            self._served.update(orders.ids, orders.watchpoints)
            self._poisoned = self._faults.poisoned
            self._planner.restart()
        if planned is not None and planned[0] == (orders.ids, step.clock) and not restarts:
            share = planned[1]
        else:
            share = self._plan(step.clock, restarts)
        following = None
        if self._memory.watchpoints.current().looks_back:
            following = self._plan(step.clock + 1, restarts)
            self._next = (orders.ids, step.clock + 1), following
        diagnostics = self._diagnostics() if orders.tasks else ()
        share = Share(None) if diagnostics else share
        focus = self._screens.due(orders, step_is_sampled=share is not None)
        account = self._screens.account
        if orders.budgeted and share is None and not focus:
            focus = self._suspects.due(orders, step.clock)
            account = self._suspects.account
        self._planner.reserved_s = self._screens.reserved_s + self._suspects.reserved_s
        if share is None and following is None and not focus:
            return
        account = account if share is None else self._account_of(share)
        account.begin()
        self._share = share
        self._sampler = self._sampler_for(step.attached(Passes), share, account, step.clock, focus, following)
        self._sampler.sample.looks.feed(diagnostics)

    def _account_of(self, share: Share) -> Account:
        return self._forced_account if share.allowance_s is None else self._planner.account

    def _plan(self, clock: int, restarts: bool) -> Share | None:
        orders = self.context.requests.orders
        if orders.every and (restarts or any(clock % every == 0 for every in orders.every)):
            return Share(None)
        return self._planner.share_for(clock, self.context.tracker.expected()) if orders.budgeted else None

    def _sampler_for(
        self,
        passes: Passes,
        share: Share | None,
        account: Account,
        clock: int | None,
        focus: set[str] | None = None,
        following: Share | None = None,
    ) -> Sampler:
        passes.timeline = passes.timeline or Timeline()
        sampler = Sampler(self.context, self._memory, passes.timeline, account, clock)
        sampler.choose(share, focus or set(), following)
        passes.watches.append(ModuleWatch(sampler.sample.concerned, sampler.outputs.on_output))
        return sampler

    # ---- A training step ----

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        if self._sampler is not None:
            self._sampler.on_call(call)

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        if self._sampler is not None:
            self._sampler.outputs.before_backward()
            self._sampler.on_losses(backward.losses)
            self._sampler.set_scale(backward.scale)

    def on_gradients(self, step: LoopStep, only: list[Tensor] | None) -> None:
        if self._sampler is not None:
            self._sampler.held.on_parameters(only, True)

    def before_update(self, step: LoopStep, update: Update) -> None:
        if self._sampler is not None and step.turn.passes and not self._sampler.held.has_parameters:
            # With no backward, the job has put the gradients there itself.
            self._sampler.held.on_parameters(None, not step.turn.backwards)

    def after_update(self, step: LoopStep, update: Update) -> None:
        self._updated_at[update.key] = step.clock
        if self._sampler is not None:
            self._sampler.held.after_update(update)

    def end_step(self, step: LoopStep) -> None:
        sampler = self._sampler
        share = self._share
        self._sampler = None
        usable = step.whole and not step.mixed and step.turns[0].passes > 0
        if sampler is not None and usable:
            sampler.finish(self._idle_parameters(step))
            unseen_s = len(self._memory.gradient_hooks) * NODE_HOOK_S
            self.context.budget.add_unseen(unseen_s)
            sampler.sample.account.charge(unseen_s)
        collection = sampler.release() if sampler is not None else None
        self._memory.previous.advance()
        if sampler is None:
            return
        missed = not usable or step.attached(Passes).missed
        if share is not None and share.allowance_s is not None:
            whole = share.names or self._names()
            if missed or not step.is_own:
                self._planner.put_back([name for name in self._names() if name in whole], overdue=True)
            else:
                self._planner.put_back(sampler.sample.left_out)
                self._planner.sampled(share, self._absent(step))
        if collection is not None and usable:
            completes = share is not None and share.completes and not sampler.sample.left_out and not missed
            read = functools.partial(self._read, step, collection, sampler, completes)
            self.context.pending.add(step, [collection.batch], read, sampler.sample.account)
            if sampler.sample.account is self._planner.account:
                self.context.pending.add(step, (), functools.partial(self._learn_cost, sampler))

    def _absent(self, step: LoopStep) -> list[Hashable]:
        """Returns the optimizers that step now and then, and did not on this step."""
        latest = list(self._updated_at.items())[-_MAX_OPTIMIZERS:]
        self._updated_at = {key: at for key, at in latest if step.clock - at < _FORGOTTEN_AFTER_STEPS}
        present = {update.key for turn in step.turns for update in turn.updates}
        return [
            key for key in self._updated_at if key not in present and self.context.tracker.will_return(key)
        ]

    def _idle_parameters(self, step: LoopStep) -> set[int]:
        """Returns the parameters of optimizers that did not step, whose gradients are left from an earlier step."""
        optimizers = self.context.models.optimizers
        stepped = [each for turn in step.turns for update in turn.updates for each in update.optimizers]
        if not stepped or len(optimizers) == len(stepped):
            return set()
        idle = [
            each
            for each in optimizers
            if not is_in(each, stepped) and self.context.optimizers.has_stepped(each)
        ]
        updated = {id(parameter) for each in stepped for parameter in parameters_of(each)}
        return {id(parameter) for each in idle for parameter in parameters_of(each)} - updated

    def _learn_cost(self, sampler: Sampler) -> None:
        allowance = sampler.sample.allowance
        self._planner.measured(allowance.estimate_s if allowance else 0.0, sampler.sample.account.latest_s)
        self.context.budget.sample_period = self._planner.refresh_steps

    def _read(self, step: LoopStep, collection: Collection, sampler: Sampler, completes: bool) -> None:
        context = self.context
        number = max(0, step.number or 0)
        collection.read()
        self._note_backends(collection)
        extras = collection.extras()
        for detail in collection.details(extras, context.publisher.rank, number):
            context.publisher.put(detail)
        for name, each in extras.items():
            if each.zero_channels is not None and self._memory.rectifiers.note(name, each):
                self._suspects.add([name])
        lr = sampler.held.add_rates(extras)
        skipped = any(turn.source.attached(TurnFigures).skipped for turn in step.turns)
        self._report_unread(collection.unread)
        samples = list(collection.samples(context.publisher.rank, number))
        for summaries in samples:
            own = {name: extras[name] for name in filter(extras.__contains__, summaries.names)}
            last = summaries is samples[-1]
            sample = dataclasses.replace(
                summaries, extras=own, lr=lr, skipped=skipped, completes=completes and last
            )
            context.publisher.put(sample)
            self._memory.watchpoints.on_sample(sample)
        collection.recycle()

    def _report_unread(self, unread: dict[str, str]) -> None:
        context = self.context
        if context.trainers.hidden_gradients:
            trained = (
                held.name for held, parameter in context.models.parameters() if parameter.requires_grad
            )
            unread |= {f"{name}.param_grad": context.trainers.hidden_gradients for name in trained}
        for reason in set(unread.values()):
            known = self._unread.setdefault(reason, set())
            names = {name for name, why in unread.items() if why == reason}
            if not names <= known:
                known |= names
                context.publisher.put(Unread(context.publisher.rank, reason, sorted(known)))

    def _note_backends(self, collection: Collection) -> None:
        if collection.batch.backends:
            self.context.budget.backends = ", ".join(sorted(collection.batch.backends))

    # ---- Validation ----

    def before_validation(self, passes: Passes, call: ModelCall) -> None:
        orders = (
            self.context.requests.orders if self.context.tracker.step else self.context.requests.refresh(0)
        )
        self._validation_passes += 1
        forced = any(self._validation_passes % every == 0 for every in orders.every)
        if orders.ids and (forced or (orders.budgeted and perf_counter() >= self._validation_due)):
            share = (
                Share(None) if forced else Share(self._validation_left or None, self._planner.allowance_s())
            )
            self._forced_account.begin()
            self._validation = self._sampler_for(passes, share, self._forced_account, None)
            self._validation.on_call(call)

    def after_validation(self, passes: Passes) -> None:
        sampler = self._validation
        self._validation = None
        tracker = self.context.tracker
        if sampler is None:
            return
        if tracker.step is None:  # No training step may ever show them.
            sampler.held.on_parameters(None, False)
            sampler.held.on_buffers()
        sampler.seal()
        collection = sampler.release()
        self._validation_left = set(sampler.sample.left_out)
        if collection is None:
            return
        number = max(0, (tracker.next_number or 0) - 1)

        def read() -> None:
            collection.read()
            self._note_backends(collection)
            for sample in collection.samples(self.context.publisher.rank, number):
                self.context.publisher.put(sample)

        self.context.pending.add(None, [collection.batch], read, sampler.sample.account)
        cost_s = 2 * sampler.sample.account.latest_s + self.context.budget.module_hooks_s
        self._validation_due = perf_counter() + cost_s / (_VALIDATION_SHARE * self.context.budget.share)

    def stop(self) -> bool:
        for sampler in filter(None, (self._sampler, self._validation)):
            sampler.release()
        self._sampler = None
        self._validation = None
        self._memory.previous.clear()
        self._memory.costs.clear()
        self._memory.spare_entries.clear()
        self._memory.gradient_hooks.clear()
        return True
