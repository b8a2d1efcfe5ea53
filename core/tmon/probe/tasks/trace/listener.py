"""One op as it runs, and the interface of whatever follows ops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...job.timeline import Timeline
from .schema import Schema


@dataclass(slots=True)
class Call:
    """One call of an op. It is kept until the step ends, so it holds no tensor."""

    index: int
    schema: Schema
    phase: str
    module: str | None
    source: str | None
    forward: Call | None = None  # For a backward op, the op that it differentiates.
    host_s: float = 0.0  # Once it has run.


@dataclass(slots=True)
class Operands:
    """An op's arguments, and the tensors among them."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]


class Listener:
    """The base of whatever follows ops. It is shown each op of a step, on whichever thread runs it."""

    interrupted: str | None = None  # Why some of the step's ops went unseen.
    needs_views = True  # If not, an op that only returns a view comes to `on_view` alone, which is quicker.

    def begin(self, timeline: Timeline) -> None:
        """Tracing starts, with the step's module calls going into this timeline."""

    def on_view(self, base: Tensor, view: Tensor) -> None:
        """Takes the place of `before` and `after` for a view, if the listener does not need views."""

    def before(self, call: Call, operands: Operands) -> Any:
        """Is called before an op runs. Whatever it returns is handed to `after` as `kept`."""
        return None

    def after(self, call: Call, operands: Operands, outputs: list[Tensor], kept: Any) -> None:
        raise NotImplementedError

    def interrupt(self, why: str) -> None:
        self.interrupted = why

    def end_step(self, calls: list[Call], step: int, epoch: int | None) -> str | None:
        """Returns why the work cannot go on, if it cannot."""
        return None

    def close(self, problem: str | None) -> str | None:
        """Returns the path of what was made."""
        return None


class Several(Listener):
    """Shows each op to each of a list."""

    def __init__(self, listeners: list[Listener]) -> None:
        self._listeners = listeners

    def begin(self, timeline: Timeline) -> None:
        for listener in self._listeners:
            listener.begin(timeline)

    def before(self, call: Call, operands: Operands) -> list[Any]:
        return [listener.before(call, operands) for listener in self._listeners]

    def after(self, call: Call, operands: Operands, outputs: list[Tensor], kept: Any) -> None:
        for listener, its_own in zip(self._listeners, kept):
            listener.after(call, operands, outputs, its_own)

    def interrupt(self, why: str) -> None:
        for listener in self._listeners:
            listener.interrupt(why)
