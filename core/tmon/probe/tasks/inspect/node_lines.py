"""Finds the line of the job that made a node of the autograd graph."""

from __future__ import annotations

import re
from time import monotonic

import torch

from ...hooks import internals
from ...hooks.frames import is_own_file, own_line
from ...job.loss_graph import Node
from ...steps.records import LoopStep
from ...steps.task import Backward, Context, ModelCall
from .inspection import Inspection
from .rechecks import Rechecks

MAX_BACKWARDS = 2  # Of a turn, that are inspected.
_FRAME = re.compile(r'\s*File "(.*)", line (\d+)')
_LONGEST_FORWARD_S = 10.0


class NodeStacks:
    """Has autograd keep the stack of each node that it makes, for one forward pass.

    This is torch's anomaly mode without its check for NaNs. It replaces no function, so TorchScript, export and
    fx see what they see alone. It slows that pass, so it is used only once a fault needs a line.
    """

    def __init__(self) -> None:
        self._deadline: float | None = None  # Set from `record` until `stop`.
        self._checks_nan = True  # The job's own setting, to be put back.

    def record(self) -> None:
        """Starts recording, unless the job uses anomaly mode itself or could compile torch's code for it."""
        if torch.is_anomaly_enabled() or internals.has_compiled():
            return
        self._checks_nan = torch.is_anomaly_check_nan_enabled()
        self._deadline = monotonic() + _LONGEST_FORWARD_S
        torch.set_anomaly_enabled(True, False)

    def pause(self) -> None:
        """Stops recording. Call `stop` too: a `with` block of the job's may restore the mode as it found it."""
        if self._deadline is None:
            return
        if torch.is_anomaly_enabled() and not torch.is_anomaly_check_nan_enabled():
            torch.set_anomaly_enabled(False, self._checks_nan)

    def stop(self) -> None:
        self.pause()
        self._deadline = None

    def pause_if_overdue(self) -> None:
        """Ends the recording of a forward pass that no backward follows. Any thread may call it."""
        deadline = self._deadline
        if deadline is not None and monotonic() > deadline:
            self.pause()


def line_of(node: Node) -> str | None:
    """Returns the innermost line of the job's own code that made a node, if its stack was kept."""
    for text in reversed(node.metadata.get("traceback_", ())):
        frame = _FRAME.match(text)
        if frame and is_own_file(frame[1]):
            return f"{frame[1]}:{frame[2]}"
    return None


class TracingInspection(Inspection):
    """An inspection that needs the lines that made nodes of the graph.

    The graph holds no lines by default. Once a subclass sets `needs_lines`, autograd keeps the stacks of the next
    step's nodes.
    """

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        self.needs_lines = False
        self._stacks = NodeStacks()
        self._tracing = False  # On this step.
        # The ids of the outermost modules that have been called on this step, and on the one before.
        self._called: set[int] = set()
        self._called_before: set[int] = set()
        self._was_whole = False  # Whether the step before was seen whole. If not, its modules are unknown.

    def begin_inspected_step(self, step: LoopStep) -> None:
        self._called_before = self._called
        self._called = set()
        self._tracing = self.needs_lines and self._was_whole
        self._was_whole = step.whole
        self.needs_lines = False

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        self._called.add(id(call.module))
        # A module that the step before did not call may be no part of training, like an exporter's wrapper.
        is_usual = id(call.module) in self._called_before and torch.is_grad_enabled()
        if self._tracing and is_usual and step.turn.backwards < MAX_BACKWARDS:
            self._stacks.record()

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        self._stacks.pause()

    def line_of(self, node: Node) -> str | None:
        """Returns the job's line that made a node, or else that of backward. None unless this step is traced."""
        return (line_of(node) or own_line()) if self._tracing else None

    def end_inspected_step(self, step: LoopStep) -> None:
        self.stop()

    def tend(self) -> None:
        self._stacks.pause_if_overdue()

    def abandon(self) -> None:
        self.stop()

    def stop(self) -> bool:
        self._stacks.stop()
        return True
