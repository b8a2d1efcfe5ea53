"""The protocol of tasks, and what they are given. service/assembly.py lists them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from ..job.token_inputs import TokenModels

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ...events import Event, Step
    from ..budget.accounts import Budget
    from ..frameworks.trainers import Trainers
    from ..hooks.guard import Guard
    from ..hooks.hooks import Hooks
    from ..job.epochs import Epochs
    from ..job.models import Models, Site
    from ..job.objectives import Objectives
    from ..job.optimizers import Optimizers
    from ..job.references import TensorReference
    from ..job.timeline import Timeline
    from ..job.updates import Update
    from .log import StepLog
    from .pending import PendingResults
    from .records import LoopStep, StepSize
    from .requests import Requests
    from .schedule import Schedule
    from .tracker import StepTracker


class Publisher(Protocol):
    """Takes events out of the job. Each call only queues, so any thread may make it."""

    rank: int
    introduced: bool
    steps_ended: int
    events_put: int

    def introduce(self) -> None: ...

    def put(self, event: Event) -> None: ...

    def put_steps(self, steps: Sequence[Step]) -> None: ...

    def note(self, topic: str, text: str) -> None: ...

    def wake(self) -> None: ...


@dataclass(frozen=True)
class Context:
    """What every task may use. All of it belongs to the training thread."""

    tracker: StepTracker  # To be read, never driven.
    requests: Requests  # `requests.orders` are those of the step under way.
    models: Models
    optimizers: Optimizers
    trainers: Trainers
    epochs: Epochs
    objectives: Objectives
    budget: Budget
    pending: PendingResults
    publisher: Publisher
    hooks: Hooks  # What is installed through it is taken out when the probe leaves.
    guard: Guard  # Wraps any function that the job will call.
    log: StepLog
    # The optimizers whose clipping has given the same norm as our own pass, and whether it is of one shard.
    agreed_clipping: dict[object, bool] = field(default_factory=dict)
    token_models: TokenModels = field(default_factory=TokenModels)
    # The arguments of each outermost module's latest call in training, as `weakly` gives them.
    latest_inputs: dict[Site, list[Any]] = field(default_factory=dict)


@dataclass(slots=True)
class ModuleWatch:
    """A task's wish to be told of some modules, for one step or one validation pass."""

    names: Collection[str] | None  # None for all.
    on_output: Callable[[Site, nn.Module, object], None] | None = None
    on_input: Callable[[Site, nn.Module, tuple[Any, ...]], None] | None = None


@dataclass(slots=True)
class Passes:
    """The module calls of one step, as `step.attached(Passes)`, or of one validation pass.

    Hooks on every module cost microseconds each. So on a big model they are on only while there is a watch,
    and otherwise just the first call of a pass is seen.
    """

    watches: list[ModuleWatch] = field(default_factory=list)  # Added to as the step or the pass begins.
    timeline: Timeline | None = None  # Set while every module is hooked.
    began_nr: int | None = None  # Autograd's sequence number at the first call since the last backward.
    inputs: list[list[tuple[Site, str, TensorReference]]] = field(default_factory=list)  # Of each pass.
    seen: int = 0  # Outermost calls in training.
    missed: bool = False  # The hooks were off for validation when training went on.
    validated: bool = False  # Some pass ran without gradients.
    size: StepSize | None = None  # Set as a step ends, if all of its passes were seen.


@dataclass(slots=True)
class ModelCall:
    """An outermost call of a module. It holds the job's tensors, so it must not be kept."""

    site: Site
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(slots=True)
class Backward:
    """A call of backward. It holds the graph, so it must not be kept."""

    # Its roots, or what a loss scaler made them from. Empty on a pipeline's early stage.
    losses: list[Tensor]
    divisor: Tensor | float | None  # What their sum must be divided by, to give the loss.
    scale: Tensor | float | None  # What the gradients will be multiplied by.
    weights: Sequence[Tensor | None] = ()  # One for each loss, where the job gave backward a `gradient`.
    replayed: bool = False  # Its loss has been read while its step was still logged.
    end_nr: int = 0  # Autograd's sequence number on the training thread.


@dataclass(slots=True)
class Figures:
    """The fields of a step's row, as `step.attached(Figures)`. Tasks fill them in as results are read."""

    values: dict[str, Any] = field(default_factory=dict)


class Task:
    """A measurement that runs on the steps for which it is due. A subclass overrides only what it needs.

    It is told of each point of such a step on the training thread, and sends facts through `context.publisher`.
    It is always told of `start`, validation, rows, `tmon.log`, `tend` and the job's end. A step that leaves its
    routine is attended from the middle, and a task that `JOINS` it may have missed `before_forward`.

    A method that touches tensors does so inside `with quiet():`, and never waits for a device: it hands its
    batches to `context.pending.add`. Work that grows with the model is charged to an account of the budget.
    """

    # Whether it is also told of steps that other tasks have asked for, and of those on which something is amiss.
    JOINS = True
    EVERY_STEP = False  # It is told of every attended step, since the step's row needs it.
    SENDS: tuple[type, ...] = ()  # The classes of its facts, so that the rules know what a failure costs.

    def __init__(self, context: Context) -> None:
        self.context = context

    def due_in(self, clock: int) -> int | None:
        """Returns how many steps may pass before this task must run again, or None if it needs no step.

        It is asked before each attended step, whose clock is given, and whenever the requests change.
        An answer of 0 has it run on that step. No task is told of the steps for which none is due.
        """
        return None

    def on_listed(self, schedule: Schedule) -> None:
        """The schedule has been made. A task that tells the others of a point of its own keeps it."""

    def start(self) -> None:
        """Installs hooks of its own, through `context.hooks`. Any thread may call it."""

    def begin_step(self, step: LoopStep) -> None:
        """A step begins, as the one before ends: so before its batch is loaded, and before any validation."""

    def after_batch(self, iterator: Any, batch: object) -> None:
        """A DataLoader's iterator has given a batch, perhaps on a thread that prefetches."""

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        """An outermost module is called for training. On a big model, later ones of a pass may go unseen."""

    def before_validation(self, passes: Passes, call: ModelCall) -> None:
        """An outermost module is called without gradients. On a big model, about one a second is seen."""

    def after_validation(self, passes: Passes) -> None:
        """A validation pass has ended. It is told only of one that has a watch."""

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        """Backward is about to run, so the graph still holds what it saved."""

    def await_loss(self, step: LoopStep, late: Any, losses: list[Tensor], then: Callable[[], None]) -> None:
        """The loss of a logged step is still on its GPU. A task that can afford to wait for it calls `then`."""

    def after_backward(self, step: LoopStep) -> None:
        """Backward has returned, for each micro-batch."""

    def on_gradients(self, step: LoopStep, only: list[Tensor] | None) -> None:
        """The gradients are complete, still scaled and not clipped. A later call replaces an earlier one.

        `only` lists the parameters of an optimizer that is about to step inside backward.
        """

    def before_unscaling(self, step: LoopStep, optimizer: Any) -> None:
        """A loss scaler is about to divide this optimizer's gradients by its scale."""

    def before_clipping(self, step: LoopStep, norm: Tensor) -> None:
        """torch's `clip_grad_norm_` has found the L2 norm, and has not yet changed a gradient."""

    def before_update(self, step: LoopStep, update: Update) -> None:
        """An outermost optimizer's step begins. Not for updates by hand or inside backward."""

    def after_update(self, step: LoopStep, update: Update) -> None:
        """The weights have been updated, or the update has been skipped."""

    def end_step(self, step: LoopStep) -> None:
        """`step.number` may still be None. It is set by the time that pending results are read."""

    def add_figures(self, size: StepSize, figures: dict[str, Any]) -> None:
        """Adds the figures that follow from a step's size, on whichever thread makes the rows.

        It is told of logged steps too, once for all that have the same size.
        """

    def on_row(self, step: LoopStep, row: Step) -> None:
        """A whole step's results have been read. A step that `continues` another gives that one's row anew."""

    def on_rows(self, rows: Sequence[Step]) -> None:
        """These rows are about to be sent. It is told of all rows, on whichever thread makes them."""

    def on_log(self, split: str, epoch: int | None, metrics: dict[str, object]) -> None:
        """The job has called `tmon.log`, on any thread."""

    def before_exit(self) -> None:
        """The training thread has called `sys.exit`, and its frames are still there. The job may yet go on."""

    def at_exit(self, error: BaseException | None) -> None:
        """The job is ending, with this exception if any. The step under way has not been ended yet."""

    def tend(self) -> None:
        """A few times a second, on the probe's own thread: it must run no torch op."""

    def after_rest(self, due_at: float) -> None:
        """The probe's own thread has just woken from a rest, which was to end at this `time.time()`."""

    def abandon(self) -> None:
        """The process is a forked child, which must not write to its parent's files."""

    def stop(self) -> bool:
        """Lets go of all that it holds of the job's. False if it must be called again, by the training thread."""
        return True
