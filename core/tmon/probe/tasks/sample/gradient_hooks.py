"""Hooks that catch the gradients of outputs. They are on the graph's nodes, so none travels with a saved tensor."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor

from ...hooks.guard import Guard
from ...job.models import Site

Gradients = tuple[Tensor | None, ...]


class AwaitedGradient:
    """The gradient of one output, which is still to come."""

    __slots__ = (
        "at",
        "came",
        "hook",
        "instead_of",
        "key",
        "label",
        "name",
        "shape",
        "shared_with",
        "site",
        "table",
    )

    site: Site
    name: str
    label: str | None
    shared_with: tuple[tuple[Site, str, str | None], ...]  # Those three, for other modules with this output.
    at: int  # Its position among the gradients that its node receives.
    came: bool
    # Set if this is the gradient of the tensor that an output views. It is used only if the output's own never comes,
    # and is then given the output's shape.
    instead_of: AwaitedGradient | None
    shape: tuple[int, ...]
    hook: MethodType
    table: dict[int, Any] | None  # Where its node keeps the hook, under `key`.
    key: int


class GradientHooks:
    """Puts one sample's hooks on the graph, and takes them off again.

    It reuses its objects, since thousands of new ones on each step would make Python's garbage collector go
    through all of the job's.
    """

    def __init__(self, guard: Guard) -> None:
        self._hook = guard(self._on_gradients)
        self._receive: Callable[[AwaitedGradient, Gradients], None] | None = None
        self._used: list[AwaitedGradient] = []
        self._spare: list[AwaitedGradient] = []

    def __len__(self) -> int:
        return len(self._used)

    def begin(self, receive: Callable[[AwaitedGradient, Gradients], None]) -> None:
        self.end()
        self._receive = receive

    def add(self, node: Any, at: int, site: Site, name: str, label: str | None) -> AwaitedGradient:
        if self._spare:
            gradient = self._spare.pop()
        else:
            gradient = AwaitedGradient()
            gradient.hook = MethodType(self._hook, gradient)
        gradient.site = site
        gradient.name = name
        gradient.label = label
        gradient.at = at
        gradient.came = False
        gradient.shared_with = ()
        gradient.instead_of = None
        handle = node.register_prehook(gradient.hook)
        gradient.table = handle.hooks_dict_ref()
        gradient.key = handle.id
        self._used.append(gradient)
        return gradient

    def _on_gradients(self, gradient: AwaitedGradient, values: Gradients) -> None:
        if self._receive is not None:
            self._receive(gradient, values)

    def end(self) -> None:
        """Takes the hooks off, since a graph that is retained may run again."""
        used = self._used
        self._used = []
        self._receive = None
        for gradient in used:
            if gradient.table is not None:
                gradient.table.pop(gradient.key, None)
            gradient.table = None
        self._spare += used

    def clear(self) -> None:
        self.end()
        self._spare = []
