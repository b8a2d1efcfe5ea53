"""The time of each step, and its split into data, generation, forward, backward, optimizer and other."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..job.updates import Update
from ..kernels import Skipped
from ..kernels.marker import Marker
from .batches import input_sizes
from .generation import Generation
from .job_clock import JobClock
from .job_device import JobDevice
from .loaders import Loaders, LoaderWait
from .phase_figures import (
    BACKWARD,
    DATA,
    FORWARD,
    GENERATE,
    OPTIMIZER,
    OTHER,
    VALIDATION,
    input_figures,
    time_figures,
)
from .records import InputSizes, LoopStep, Phase, StepSize
from .routine import Entry, PhaseLabels, Point
from .schedule import Schedule
from .task import Backward, Context, Figures, ModelCall, Passes, Task

_MAX_MARKS = 8192  # A job may run through a whole loader between two steps.
_MAX_MARKS_OF_GENERATION = 4096  # A job may turn grad mode off and on for each token.


@dataclass(slots=True)
class StepTimes:
    """The waits for data of a step, as `step.find(StepTimes)` once its results have been read."""

    wait: LoaderWait | None = None  # The longest.


@dataclass(slots=True)
class StepMarks:
    """The moments at which one step went from one phase to the next."""

    clock: JobClock
    from_start: bool  # The first mark is the end of the step before.
    phases: list[int] = field(default_factory=list)  # The one that begins at each mark.
    points: list[tuple[Point, int]] = field(default_factory=list)  # Each with the span that follows it.
    waits: list[LoaderWait] = field(default_factory=list)  # For the training data.
    untrained_waits: int = 0  # How many of the last of them no training pass has followed yet.
    validation_dataset: int | None = None
    complete: bool = True  # No change of phase was missed.
    forward_known: bool = True
    forward_seen: bool = False
    updated: bool = False  # By an optimizer whose step we timed.
    validated: bool = False
    generates: bool = False  # The job does, though perhaps not on this step.
    generated: bool = False
    traced: bool = False
    awaits_input: bool = True
    inputs: list[InputSizes] = field(default_factory=list)  # Of the first call of each micro-batch.


class Course(NamedTuple):
    """The first fields of a Routine: the hooks that a step has passed, and what its row is made with."""

    points: tuple[Point, ...]
    labels: PhaseLabels
    batch_first: bool


class Phases(Task):
    """Marks each change of phase. A step runs from the end of the one before.

    Forward lasts from the first call of a model until backward, so it takes in the loss. Validation, with its
    loading, is in no phase. On a CPU the probe's own time is in none either.

    Generation is at first followed as validation, since neither has gradients. Only its spans get another label.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.device = JobDevice(context.models)
        self.loaders = Loaders(context, self._before_loader, self._after_loader)
        self.course: Course | None = None  # That of the latest step, if it was regular.
        self.replayed: Entry | None = None  # The entry of a logged step whose time is to stand for now.
        self.watch_next_pass: Callable[[], None] = lambda: None  # Puts a hook on modules, if there is none.
        self._generation = Generation(context, self._after_generation)
        self._marks: StepMarks | None = None
        self._like: Tensor | None = None  # That of the marks' clock.
        self._phase = OTHER
        self._marked_in = -1  # The hook call that made the latest mark.
        self._resumes = OTHER  # After the loader.
        self._last_validated = False
        self._last_batches = 0
        self._batch_first = -1, True  # For this version of the models.

    def on_listed(self, schedule: Schedule) -> None:
        self.loaders.schedule = schedule

    def start(self) -> None:
        self.loaders.start()

    def boundary(self) -> tuple[Entry, Marker | None]:
        """Returns the mark at which the latest step ended, and the marker of its device."""
        assert self._marks is not None
        return self._marks.clock.marks[0], self._marks.clock.marker

    def position(self) -> tuple[list[int], int] | None:
        """Returns the phases of the step's spans, and the index of the one under way. Any thread may ask.

        It is None on a step whose phases will not be known.
        """
        log = self.context.log
        marks = self._marks
        if entries := log.entries:
            phases = log.routine.labels.phases
            return phases, min(len(entries), len(phases)) - 1
        if marks is None or not (marks.from_start and marks.complete):
            return None
        return marks.phases, len(marks.phases) - 1

    def resume(self, boundary: Entry) -> None:
        """Starts the step's marks at the end of the latest logged step."""
        assert self._marks is not None
        self._marks.clock.marks = [boundary]

    def _switch(self, phase: int, point: Point | None = None) -> StepMarks:
        """Begins a span of this phase, unless one is under way, and notes the point that the step has reached."""
        marks = self._marks
        if marks is None:
            self.context.log.take_node_count()  # Those so far are of no step that we follow.
            self.device.look(None)
            self._like = self.device.like
            self._phase = -1
            marks = self._marks = StepMarks(JobClock(self.context.guard, self._like), from_start=False)
        if phase != VALIDATION:
            self._generation.end()
            self._generation.forget_calls()
        if phase != self._phase and marks.complete:
            if self.replayed is not None:
                marks.clock.marks.append(self.replayed)
            else:
                marks.complete = _mark(marks.clock)
                self._marked_in = self.context.guard.calls
            if marks.complete:
                marks.phases.append(phase)
        self._phase = phase
        if point is not None and marks.complete:
            marks.points.append((point, len(marks.phases) - 1))
            marks.complete = len(marks.points) < _MAX_MARKS
        return marks

    def _relabel(self, marks: StepMarks, phase: int) -> None:
        """Gives the span under way another phase."""
        if marks.complete:
            self._phase = marks.phases[-1] = phase

    # ---- Loading ----

    def _before_loader(self, wait: LoaderWait) -> None:
        marks = self._marks
        phase = self._phase
        self._resumes = phase
        self._generation.forget_calls()
        if marks is None or not marks.complete:
            return
        marks.complete = len(marks.phases) < _MAX_MARKS
        if phase == VALIDATION:
            self._count_waits_as_validation(marks)
        no_grad = self.context.tracker.phase is Phase.VALIDATION and not torch.is_grad_enabled()
        if phase == VALIDATION and (no_grad or wait.dataset == marks.validation_dataset):
            return
        self._resumes = OTHER if phase == VALIDATION else phase
        wait.span = len(self._switch(DATA, Point.LOAD).phases) - 1
        marks.waits.append(wait)
        marks.untrained_waits += 1

    def _after_loader(self) -> None:
        if self._phase == DATA:
            self._switch(self._resumes, Point.LOADED)

    def _count_waits_as_validation(self, marks: StepMarks) -> None:
        """Counts the latest waits as validation, since their batches went only into passes without gradients."""
        if not marks.untrained_waits:
            return
        marks.validation_dataset = marks.waits[-1].dataset
        while marks.untrained_waits and marks.waits[-1].dataset == marks.validation_dataset:
            marks.phases[marks.waits.pop().span] = VALIDATION
            marks.untrained_waits -= 1
        marks.untrained_waits = 0

    # ---- Passes and updates ----

    def before_validation(self, passes: Passes, call: ModelCall) -> None:
        generating = self._generation.includes(passes, call)
        if generating:
            self._generation.begin()
        if self._marks is None or self._phase == FORWARD:
            return
        was_validating = self._phase == VALIDATION
        marks = self._switch(VALIDATION)
        marks.validated = True
        if not marks.complete:
            return
        label = marks.phases[-1]
        if generating:
            # The span of the calls that have led to its discovery is taken in whole.
            if label != GENERATE and was_validating and not self._generation.was_just_discovered:
                self._begin_span(marks, GENERATE)
            marks.phases[-1] = GENERATE
            marks.generated = True
        elif label != VALIDATION or (was_validating and self._generation.may_begin):
            self._generation.end()
            self._begin_span(marks, VALIDATION)

    def _after_generation(self) -> None:
        """What follows, such as the work of a reward function, is in no phase until the next pass."""
        self._generation.end()
        marks = self._marks
        if marks is not None and marks.complete and marks.phases[-1] == GENERATE:
            self._begin_span(marks, OTHER)
        self.watch_next_pass()

    def _begin_span(self, marks: StepMarks, label: int) -> None:
        """Splits the time without gradients, which `_phase` goes on calling validation."""
        if len(marks.phases) < _MAX_MARKS_OF_GENERATION and _mark(marks.clock):
            marks.phases.append(label)

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        self.begin_forward(input_sizes(call.args, call.kwargs))

    def begin_forward(self, sizes: InputSizes) -> None:
        if self._marks is not None and (self._marks.untrained_waits or self._marks.generated):
            self._count_teacher_as_forward(self._marks)
        # A logged step sees only the first call of each pass.
        first = self._marks is None or self._marks.awaits_input
        marks = self._switch(FORWARD, Point.FORWARD if first else None)
        marks.forward_seen = True
        marks.untrained_waits = 0
        if marks.awaits_input and marks.complete:
            marks.awaits_input = False
            if sizes:
                marks.inputs.append(sizes)

    def _count_teacher_as_forward(self, marks: StepMarks) -> None:
        """Counts a pass without gradients as forward, if it leads into training on every step or after generation.

        A teacher's pass in distillation and a reference model's in DPO are examples.
        """
        if self._phase != VALIDATION or (marks.complete and marks.phases[-1] != VALIDATION):
            return
        if self._last_validated or marks.generated:
            self._relabel(marks, FORWARD)

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        if not backward.replayed:
            self.device.look(backward.losses[0] if backward.losses else None)
            self.begin_backward()

    def begin_backward(self) -> None:
        if self.loaders.waiting is not None:
            self.loaders.forget_calls()
        marks = self._marks
        if marks is not None and self._phase != FORWARD:  # Compiled code, or a big model after validation.
            self._count_teacher_as_forward(marks)
            if marks.untrained_waits and self._phase == OTHER:
                self._relabel(marks, FORWARD)
        seen = self._phase == FORWARD
        marks = self._switch(BACKWARD, Point.BACKWARD)
        marks.traced |= bool(self.context.requests.tracing)
        marks.forward_seen |= seen
        marks.forward_known &= marks.forward_seen
        marks.untrained_waits = 0
        marks.awaits_input = True
        marks.complete &= len(marks.phases) < _MAX_MARKS

    def after_backward(self, step: LoopStep) -> None:
        self._switch(OPTIMIZER if self.context.tracker.in_closure else OTHER, Point.BACKWARD_DONE)

    def before_clipping(self, step: LoopStep, norm: object) -> None:
        self._switch(self._phase, Point.CLIPPING)

    def before_update(self, step: LoopStep, update: Update) -> None:
        closure = self.context.tracker.in_closure  # Its passes come first.
        self._switch(OTHER if closure else OPTIMIZER, Point.UPDATE).updated = True

    def after_update(self, step: LoopStep, update: Update) -> None:
        self._switch(OTHER, Point.UPDATED)

    # ---- The step's end ----

    def end_step(self, step: LoopStep) -> None:
        values = step.attached(Figures).values
        marks = self._marks
        guard = self.context.guard
        values["time"] = time.time()
        nodes = self.context.log.take_node_count()
        self._generation.end()
        ended = marks is not None and (self._marked_in == guard.calls or _mark(marks.clock))
        like = self.device.like
        clock = JobClock(guard, self.device.like)
        if marks is not None and ended and like is self._like:
            clock.marks = marks.clock.marks[-1:]
        else:
            _mark(clock)
        self._marks = StepMarks(clock, from_start=True, phases=[OTHER]) if clock.marks else None
        self._like = like
        self._phase = OTHER
        self.course = None
        if marks is None:
            return
        self._last_validated = marks.validated
        marks.generates = self._generation.has_been_seen
        if not ended or not step.whole or step.mixed:
            return
        if marks.complete:
            self._count_inputs(step, marks, values)
            step.attached(Passes).size = StepSize(tuple(marks.inputs), nodes)
            self.course = self._course_of(marks) if self._marks is not None else None
        late = () if marks.clock.marker is None else (marks.clock,)
        self.context.pending.add(step, late, functools.partial(_read, step, marks, values))

    def _course_of(self, marks: StepMarks) -> Course | None:
        """Returns None if the step cannot be a routine."""
        points = tuple(point for point, _ in marks.points)
        if marks.validated or points[-1:] != (Point.UPDATED,) or any(wait.expected for wait in marks.waits):
            return None
        labels = _labels_of(marks, [marks.phases[0], *(marks.phases[span] for _, span in marks.points)])
        return Course(points, labels, not self._last_batches and self._is_batch_first())

    def _count_inputs(self, step: LoopStep, marks: StepMarks, values: dict[str, Any]) -> None:
        inputs = marks.inputs
        batches = [wait.samples for wait in marks.waits if wait.gave_batch]
        if marks.waits:
            # A loader that reads ahead takes an extra batch as a pass begins.
            ahead = len(batches) > self._last_batches and any(wait.iterator is None for wait in marks.waits)
            self._last_batches = len(batches)
            if ahead or not batches:
                batches = [None]
        plain = len(step.turns) == 1 and not step.turn.evaluation and len(inputs) == step.turn.backwards
        batch_first = plain and not (batches or self._last_batches) and self._is_batch_first()
        values["samples"], values["input_size"] = input_figures(batches, inputs, batch_first)

    def _is_batch_first(self) -> bool:
        models = self.context.models
        if self._batch_first[0] != models.version:
            roots = [root for model in models.all if (root := model.root()) is not None]
            flags = (vars(module).get("batch_first") for root in roots for module in root.modules())
            self._batch_first = models.version, not any(flag is False for flag in flags)
        return self._batch_first[1]

    def stop(self) -> bool:
        self._marks = None
        self._like = None
        self.device.like = None
        return True


def _mark(clock: JobClock) -> bool:
    try:
        clock.mark()
    except Skipped:
        return False
    return True


def _labels_of(marks: StepMarks, phases: list[int]) -> PhaseLabels:
    forward_known = marks.forward_known and marks.forward_seen
    return PhaseLabels(phases, marks.from_start, forward_known, marks.updated, marks.generates)


def _read(step: LoopStep, marks: StepMarks, values: dict[str, Any]) -> None:
    seconds, spans = marks.clock.read()
    if marks.from_start:
        values["seconds"] = seconds
    if not marks.complete:
        return
    values.update(time_figures(_labels_of(marks, marks.phases), seconds, spans))
    if not marks.from_start:
        return
    if marks.traced:
        values["loop_s"] = None
    values["epoch_wait_s"] = sum(spans[wait.span] for wait in marks.waits if wait.expected) or None
    times = step.attached(StepTimes)
    batches = [wait for wait in marks.waits if wait.gave_batch]
    times.wait = max(batches, key=lambda wait: spans[wait.span], default=None)
