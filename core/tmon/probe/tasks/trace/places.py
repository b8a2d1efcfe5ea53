"""Works out the phase, the module and the source line that each traced op belongs to."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ...hooks import frames
from ...hooks.frames import is_users_file
from ...hooks.internals import current_node, module_call_code
from ...job.autograd_nodes import custom_function
from ...job.models import Models
from ...job.timeline import Timeline
from .listener import Call
from .node_makers import NodeMakers
from .schema import Schema

_ENGINE_FILES = (torch.autograd.__file__, torch.autograd.graph.__file__)
_INDUCTOR = os.path.join(os.path.dirname(torch.__file__), "_inductor", "")
_MODULE_CALL = module_call_code()

# For each of the user's files, the text of the lines met so far. None for the files that are passed over.
_lines: dict[str, dict[int, str] | None] = {}


class Places:
    """Numbers and places the ops of one step."""

    def __init__(self, timeline: Timeline, models: Models) -> None:
        self.calls: list[Call] = []
        self._unlisted = 0  # Views that have been counted, but are not in `calls`.
        self._timeline = timeline
        self._models = models
        self._phase = "forward"
        self._since_update = 0  # The index of the first call since the latest update or change of phase.
        self._makers = NodeMakers()
        # What tells apart the node that the last backward op ran for. The node would keep its graph alive.
        self._node_key: tuple[type, int] | None = None
        self._differentiated: Call | None = None  # That node's forward op.
        self._updating: Any = None  # The node in whose hook an optimizer steps.
        self._owners: dict[int, str] | None = None

    def begin_phase(self, phase: str) -> None:
        if phase == "forward" and self._phase == "optimizer":  # No update came: that was the next batch.
            for call in self.calls[self._since_update :]:
                if call.phase == "optimizer":
                    call.phase = "data"
        self._phase = phase
        self._since_update = len(self.calls)
        self._node_key = None
        self._updating = None

    def begin_update_in_backward(self) -> None:
        self._updating = current_node()

    def note_update(self) -> None:
        self._since_update = len(self.calls)

    def add(self, schema: Schema, inputs: list[Tensor]) -> Call:
        """Places an op that is about to run."""
        node = current_node()
        index = len(self.calls) + self._unlisted
        if node is not None and node is not self._updating:
            key = (type(node), node._sequence_nr())
            if key != self._node_key:
                self._node_key = key
                self._differentiated = self._forward_op(node)
            forward = self._differentiated
            if forward is not None:
                call = Call(index, schema, "backward", forward.module, forward.source, forward)
            else:
                call = self._without_forward_op(index, schema, node)
            if torch.is_grad_enabled():  # Checkpointing and `create_graph` add to the graph in backward.
                self._add_maker(call, inputs)
        elif node is not None or self._phase == "optimizer":
            call = Call(index, schema, "optimizer", None, _users_line())
        else:
            phase = "forward" if self._phase == "data" and _adds_to_the_graph(schema, inputs) else self._phase
            stack = self._timeline.stack
            call = Call(index, schema, phase, stack[-1].name if stack else None, _users_line())
            self._add_maker(call, inputs)
        self.calls.append(call)
        return call

    def add_view(self, schema: Schema) -> None:
        """Counts a view op, and places it only if it may get a node in the graph."""
        in_backward = current_node() is not None and not torch.is_grad_enabled()
        if schema.short == "detach" or self._phase == "optimizer" or in_backward:
            self._unlisted += 1
        else:
            self.add(schema, [])

    def _add_maker(self, call: Call, inputs: list[Tensor]) -> None:
        if call.schema.short != "detach":  # Autograd's own, as it saves a result.
            # An op that changes a view gets its node only after it has run.
            late = bool(call.schema.writes and inputs and inputs[0]._is_view() and inputs[0].requires_grad)
            self._makers.add(call, late)

    def _forward_op(self, node: Any) -> Call | None:
        maker = None if custom_function(node) else self._makers.maker_of(node)
        return maker and (maker.forward or maker)

    def _without_forward_op(self, index: int, schema: Schema, node: Any) -> Call:
        """Places a backward op that has no forward op.

        A custom Function's backward is code of its own, which may call modules, as reentrant checkpointing does.
        Any other such node stores a parameter's gradient, or was made by an op that is not known.
        """
        if not custom_function(node):
            return Call(index, schema, "backward", self._owner(getattr(node, "variable", None)), None)
        module = self._recomputed_module() if torch.is_grad_enabled() else None
        return Call(
            index, schema, "backward", module or self._module_of(node), _users_line(within_backward=True)
        )

    def _recomputed_module(self) -> str | None:
        """Returns the innermost module that backward has called. The hooks on modules ignore such calls."""
        for frame in frames.stack():
            if frame.f_code is _MODULE_CALL:
                site = self._models.sites.get(id(frames.variables(frame).get("self")))
                return site.name if site else None
            if frame.f_code.co_filename in _ENGINE_FILES:
                break
        return None

    def _module_of(self, node: Any) -> str | None:
        """Returns the module that called a custom Function. The timeline knows only the forward pass's nodes."""
        candidates = self._makers.candidates(node)
        if any(call.phase == "backward" for call in candidates):
            return candidates[0].module if len(candidates) == 1 else None
        site = self._timeline.maker_of(node._sequence_nr())
        return site.name if site else None

    def _owner(self, parameter: object) -> str | None:
        if self._owners is None:
            self._owners = {id(tensor): held.site.name for held, tensor in self._models.parameters()}
        return self._owners.get(id(parameter))


def in_inductor_call() -> bool:
    """Whether the op comes from code that Inductor has generated, whose ops must pass through untouched.

    Under `reduce-overhead` such code allocates in a CUDA graph's pool even while it warms up, and then raises if
    anything but its own outputs is still alive there.

    Such code calls no module and starts no backward, so the search ends at the nearest of those.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not _MODULE_CALL:
        if code.co_filename.startswith(_INDUCTOR):
            return True
        if code.co_filename in _ENGINE_FILES:
            break
        frame = frame.f_back
    return False


def _adds_to_the_graph(schema: Schema, inputs: list[Tensor]) -> bool:
    computes = not schema.is_view and schema.short != "_local_scalar_dense"
    return computes and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)


def _users_line(within_backward: bool = False) -> str | None:
    """Returns the `file:line` of the innermost frame outside torch, the standard library and the probe."""
    frame: FrameType | None = sys._getframe(3)  # Past most of the tracer's own.
    while frame is not None:
        file = frame.f_code.co_filename
        try:
            lines = _lines[file]
        except KeyError:
            lines = _lines[file] = {} if is_users_file(file) else None
        if lines is not None:
            number = frame.f_lineno
            return lines.get(number) or lines.setdefault(number, f"{file}:{number}")
        if within_backward and file in _ENGINE_FILES:
            break  # Beyond it is only the job's call of backward().
        frame = frame.f_back
    return None
