"""Reads the gradients that reach some nodes of the graph, during one backward."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...budget.accounts import Account
from ...hooks.graphs import backward_is_compiled
from ...hooks.guard import Guard
from ...hooks.internals import quiet
from ...job.loss_graph import Node
from ...kernels import readable_gradient

Reader = Callable[[Tensor], None]


class GradientHooks:
    """Pre-hooks on nodes of the autograd graph. It keeps their handles, and does not keep the nodes alive.

    Under compiled autograd it adds no hook, since torch would trace the hook and compile backward again.
    """

    def __init__(self, guard: Guard, account: Account) -> None:
        self._hook = guard(self._on_gradients)
        self._account = account
        self._handles: list[Any] = []

    def add(self, node: Node, output_nr: int, read: Reader) -> bool:
        """Arranges for `read` to be called, inside `quiet`, with the gradient of one of a node's outputs.

        Returns whether the hook could be added.
        """
        if backward_is_compiled():
            return False
        self._handles.append(node.register_prehook(functools.partial(self._hook, output_nr, read)))
        return True

    def _on_gradients(self, output_nr: int, read: Reader, gradients: tuple[Tensor | None, ...]) -> None:
        with self._account, quiet():
            gradient = readable_gradient(gradients[output_nr])
            if gradient is not None and gradient.is_floating_point():
                read(gradient)

    def release(self) -> None:
        """Takes the hooks off, since a graph that is retained may run again."""
        while self._handles:
            self._handles.pop().remove()
