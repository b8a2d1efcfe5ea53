"""Tells listening tasks of each call of `clip_grad_norm_` and `clip_grad_value_`, and of its threshold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...hooks import frames, internals
from ...hooks.hooks import Patch
from ...steps.task import Context

# The job may have imported a clipping function by name, so these helpers of torch's are wrapped in its place.
# The first is given the gradients. The second exists from torch 2.6 on, and is called even if there are none.
_GROUPING = "_group_tensors_by_device_and_dtype"
_SCALING = "_clip_grads_with_norm_"
_THRESHOLDS = "max_norm", "clip_value"


class Clipping(NamedTuple):
    """One call of a clipping function. It holds the job's tensors, so it must not be kept."""

    threshold: float
    gradients: Sequence[Tensor]
    has_parameters: bool = True


Listener = Callable[[Clipping], None]


class ClippingCalls:
    """Wraps the helpers of torch's clipping functions, only while some task listens."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._listeners: list[Listener] = []
        self._patches: list[Patch] = []

    @staticmethod
    def can_be_seen() -> bool:
        """Returns whether the wrappers may be installed.

        They may not if compiled code depends on the helpers, since it would be compiled again when they change.
        """
        module = torch.nn.utils.clip_grad
        if internals.upsets_compiled_code() or not hasattr(module, _GROUPING):
            return False
        return not (internals.has_compiled() and internals.compiled_code_reads(module))

    def listen(self, listener: Listener) -> None:
        """Adds a listener. Call it only if `can_be_seen`, and after a whole step, by when the loop is compiled."""
        if listener in self._listeners:
            return
        self._listeners.append(listener)
        if not self._patches:
            module = torch.nn.utils.clip_grad
            for name, hook in ((_GROUPING, self._on_grouping), (_SCALING, self._on_scaling)):
                if hasattr(module, name):
                    self._patches.append(
                        self._context.hooks.around(module, name, self._context.guard(hook), None)
                    )
        for patch in self._patches:
            patch.apply()

    def leave(self, listener: Listener) -> None:
        if listener not in self._listeners:
            return
        self._listeners.remove(listener)
        if not self._listeners:
            for patch in self._patches:
                patch.undo()

    def _on_grouping(self, args: tuple[Any, ...], _: object) -> None:
        variables = frames.variables(next(frames.stack()))  # Only the caller's frame has the threshold.
        threshold = next((variables[name] for name in _THRESHOLDS if name in variables), None)
        self._tell(threshold, args[0][0], has_parameters=True)

    def _on_scaling(self, args: tuple[Any, ...], _: object) -> None:
        if len(args) > 1 and type(args[0]) is list and all(each.grad is None for each in args[0]):
            self._tell(args[1], (), has_parameters=bool(args[0]))

    def _tell(self, threshold: object, gradients: Sequence[Tensor], has_parameters: bool) -> None:
        if isinstance(threshold, int | float) and self._context.tracker.thread == get_ident():
            for listener in self._listeners:
                listener(Clipping(float(threshold), gradients, has_parameters))
