"""Sends the job's stacks while its steps have stopped. The rule `stalled` judges them, outside the job."""

from __future__ import annotations

import os
import statistics
import threading
import time
import weakref
from collections import deque
from typing import TYPE_CHECKING

import torch

from ...events import Stack
from ...stacks import meaning, pauses
from ..job.ranks import rank_and_world
from ..steps.records import Phase
from ..steps.task import Context, ModelCall, Passes, Task
from .own_stack import own_threads

if TYPE_CHECKING:
    from torch import nn

    from ..hooks.hooks import Patch

_TIMED_STEPS = 8


class PauseStacks(Task):
    """Follows the step number and the count of hook calls from the probe's thread, and so costs a step nothing."""

    JOINS = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._next_number = context.tracker.next_number
        self._stepped = False
        self._tended_at = time.time()
        self._looked_at = self._tended_at
        self._since = self._tended_at  # When a step was last seen to have ended.
        self._step_times_s: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._validated: weakref.ref[nn.Module] | None = None
        self._pause: pauses.PauseWatch | None = None
        self._replay_patch: Patch | None = None
        self._replaying_thread: int | None = None

    def due_in(self, clock: int) -> None:
        return None

    def before_validation(self, passes: Passes, call: ModelCall) -> None:
        self._validated = weakref.ref(call.module)

    def at_exit(self, error: BaseException | None) -> None:
        self._follow_steps(time.time())

    def tend(self) -> None:
        now = time.time()
        self._follow_steps(now)
        self._tended_at = now
        if now - max(self._since, self._looked_at) < pauses.look_every_s():
            return
        self._looked_at = now
        self._await_a_replay()
        thread = self.context.tracker.thread or self._replaying_thread
        # A process that has not been seen to train has not introduced itself, and is read from outside.
        if thread is not None:
            self._look(now, thread)

    def _follow_steps(self, now: float) -> None:
        number = self.context.tracker.next_number
        if number is None or number == self._next_number:
            return
        count = 1 if self._next_number is None else max(1, number - self._next_number)
        if self._stepped or count > 1:
            # The time before the first step is not a step's, so the first count only bounds a step's time.
            elapsed_s = now - (self._since if self._stepped else self._tended_at)
            self._step_times_s.extend([elapsed_s / count] * min(count, _TIMED_STEPS))
        self._next_number = number
        self._stepped = True
        self._since = now
        self._end_pause()
        if self._replay_patch is not None:
            self._replay_patch.undo()

    def _await_a_replay(self) -> None:
        """Wraps the next replay of a CUDA graph, since a loop of those calls none of our other hooks."""
        if self._replay_patch is not None:
            self._replay_patch.apply()
        elif torch.cuda.is_initialized():
            hook = self.context.guard(self._on_replay)
            self._replay_patch = self.context.hooks.around(torch.cuda.CUDAGraph, "replay", hook, None)

    def _on_replay(self, *_: object) -> None:
        if self._replay_patch is not None:
            self._replay_patch.undo()
        self._replaying_thread = threading.get_ident()
        self.context.publisher.introduce()

    def _look(self, now: float, thread: int) -> None:
        context = self.context
        threads = own_threads(thread)
        if meaning.awaits_its_user(threads):
            self._end_pause()
            return
        watch = self._pause = self._pause or self._begin_pause()
        pause = watch.look(now, meaning.training_frames(threads), context.guard.calls, self._is_validating())
        if pause is not None:
            world = rank_and_world()[1]
            context.publisher.put(
                Stack(context.publisher.rank, os.getpid(), now, threads, pause=pause, world=world)
            )

    def _begin_pause(self) -> pauses.PauseWatch:
        step_s = statistics.median_low(self._step_times_s) if self._step_times_s else None
        last_step = self._next_number - 1 if self._stepped and self._next_number else None
        return pauses.PauseWatch(os.getpid(), self._since, last_step, step_s)

    def _end_pause(self) -> None:
        watch = self._pause
        self._pause = None
        if watch is not None and watch.told:
            self.context.publisher.put(Stack(self.context.publisher.rank, os.getpid(), time.time()))

    def _is_validating(self) -> bool:
        """Returns whether the job is between the first pass of a validation and putting the model in train mode."""
        model = self._validated and self._validated()
        in_eval_mode = model is not None and not vars(model).get("training")
        return in_eval_mode and self.context.tracker.phase is Phase.VALIDATION
