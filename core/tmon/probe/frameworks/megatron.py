"""Megatron-LM, and the libraries that treat outputs and gradients as it does, such as Transformer Engine."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import Any

from torch import Tensor

from ..hooks.internals import saved_tensors
from .adapter import Adapter, Args, Keywords, Loop, Losses

_MAIN_GRADIENT = "main_grad"


class Megatron(Adapter):
    """Takes the loss before Megatron multiplies it by its loss scale, which would also hide that it was freed."""

    LIBRARY = "megatron.core.pipeline_parallel.schedules"

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._loss: Tensor | None = None  # From the start of `backward_step` until its backward begins.
        self._float16 = False

    def install(self, library: Any) -> None:
        guard = self.loop.guard
        leave = guard(self._leave)
        self.loop.hooks.around(library, "backward_step", guard(self._before_backward_step), leave, leave)

    def _before_backward_step(self, args: Args, _: Keywords) -> None:
        if len(args) < 4 or self.loop.driver is not None:  # A fork may leave backward to an engine.
            return
        output, gradient = (each[0] if isinstance(each, list) else each for each in args[1:3])
        if gradient is None and isinstance(output, Tensor):  # It is the last stage.
            self._loss = output
            self._float16 = bool(getattr(args[-1], "fp16", False))
            self.loop.driver = self

    def _leave(self, *_: object) -> None:
        self._loss = None
        if self.loop.driver is self:
            self.loop.driver = None

    def losses(self, roots: list[Tensor], gradients: Sequence[object]) -> Losses:
        loss = self._loss
        self._leave()
        if loss is None or len(roots) != 1:
            return Losses(roots)
        scale = None
        if self._float16 and roots[0] is not loss:
            saved = saved_tensors(roots[0].grad_fn) or ()
            scale = next((factor for _, factor in saved if not factor.requires_grad), None)
        return Losses([loss], None, scale)


def is_freed(root: Tensor) -> bool:
    """Returns whether a root of backward has lost its values.

    A pipeline stage's output is swapped for one uninitialised element, which no longer fits the graph.
    """
    if root.numel() != 1 or root.grad_fn is None:
        return False
    outputs: Any = getattr(root.grad_fn, "_input_metadata", None)
    if outputs is None:  # An older torch does not say, so only the shape that Megatron leaves is a sign.
        return root.shape == (1,)
    return tuple(outputs[root.output_nr].shape) != tuple(root.shape)


def has_main_gradients(parameters: Sequence[Tensor]) -> bool:
    """Returns whether gradients are in buffers of the library's, which it may reduce after backward.

    Transformer Engine without Megatron has them only for its matrices.
    """
    return any(map(hasattr, parameters, repeat(_MAIN_GRADIENT)))


def main_gradient_of(parameter: Tensor, otherwise: Tensor | None) -> Tensor | None:
    return getattr(parameter, _MAIN_GRADIENT, otherwise)
