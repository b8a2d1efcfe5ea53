"""Finds the calls of dropout functions that draw random numbers in one forward pass.

It uses Python's profile function. A wrapper or a torch mode would change the kernels that the job runs, and a
wrapper would also miss a function that the job has imported by name.
"""

from __future__ import annotations

import re
import sys
from types import FrameType
from typing import Any

import torch

from ....events.randomness import Draw
from ...hooks import frames, internals
from ...hooks.guard import Guard
from ...kernels import capturing
from ...steps.task import Passes

# torch's built-in functions that draw random numbers only for dropout.
_DROPOUTS = frozenset(
    """dropout dropout_ feature_dropout feature_dropout_ alpha_dropout alpha_dropout_ feature_alpha_dropout
    feature_alpha_dropout_ native_dropout scaled_dot_product_attention lstm gru rnn_tanh rnn_relu""".split()
)
# A dropout written by hand makes its mask with these. They have other uses too, so they count only inside a
# function or a module whose name says that it drops.
_SAMPLERS = frozenset("bernoulli bernoulli_ rand rand_like uniform_".split())
_NAMED_FOR_DROPPING = re.compile(r"drop_?(out|path|connect|block)|stochastic_?depth", re.IGNORECASE)
# These draw no random numbers. If the random state moves during one, another thread is drawing.
_NEVER_RANDOM = frozenset("linear conv1d conv2d conv3d embedding matmul".split())
_WATCHED = _DROPOUTS | _SAMPLERS | _NEVER_RANDOM
_MODULE_CALL = internals.module_call_code()
_MAX_DRAWS = 8


class RandomState:
    """The state of a generator at one moment. It is on the host, so reading it waits for no device."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self._state = generator.get_state()

    def has_moved(self) -> bool:
        with internals.quiet():
            return not torch.equal(self._state, self._generator.get_state())


class DropoutTrace:
    """Traces the module call that is beginning, and stops by itself when that call returns or raises."""

    def __init__(self, generator: torch.Generator, guard: Guard, passes: Passes) -> None:
        self.draws: dict[tuple[str, str | None], Draw] = {}  # The first of each function at each line.
        self.is_disturbed = False  # Another thread drew from the generator meanwhile.
        self._generator = generator
        self._passes = passes
        self._states: list[
            RandomState | None
        ] = []  # One for each call under way. A tensor subclass nests calls.
        self._on_watched_call = guard(self._note_call)
        self._call_id = next(id(frame) for frame in frames.stack() if frame.f_code is _MODULE_CALL)
        sys.setprofile(self._on_event)

    def stop(self) -> None:
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    @internals.never_compiled
    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "return":
            if id(frame) == self._call_id:
                sys.setprofile(None)
        elif event != "call" and argument.__name__ in _WATCHED:
            self._on_watched_call(event, argument.__name__, frame.f_code.co_name)

    def _note_call(self, event: str, function: str, caller: str) -> None:
        if event == "c_call":
            self._states.append(None if capturing() else RandomState(self._generator))
            return
        before = self._states.pop() if self._states else None
        if before is not None and before.has_moved():
            self._note_draw(function, caller)

    def _note_draw(self, function: str, caller: str) -> None:
        if function in _NEVER_RANDOM:
            self.is_disturbed = True
            return
        timeline = self._passes.timeline
        site = None if timeline is None else timeline.current
        if site is None or len(self.draws) >= _MAX_DRAWS:
            return
        if function in _DROPOUTS or _NAMED_FOR_DROPPING.search(f"{caller} {site.type}"):
            is_layer = function in _DROPOUTS and site.leaf and "Dropout" in site.type
            draw = Draw(site.name, is_layer, function, frames.own_line())
            self.draws.setdefault((function, draw.source), draw)
