"""Measures the modules on one step.

Forward is timed by the hooks on modules. Backward runs its nodes in the reverse of the order in which they were
made, so a hook on the first node of each module's run of them times it, and no tensor is wrapped or copied.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...names import TOP_LEVEL, common_module
from ..job.models import Site
from ..job.timeline import Timeline
from ..step.observer import Context
from ..torch_api import graphs, internals
from ..torch_api.structure import tensors_in
from .footprints import Footprint, bytes_of, footprint_of
from .job_clock import JobClock

# Later micro-batches of a step are taken to cost what the earlier ones did.
_ENOUGH_MARKS = 10_000
_MOST_MARKS = 100_000


@dataclass(slots=True)
class ModuleFigures:
    """One step's measurements, by module name. Times are each module's own; bytes are of its largest pass."""

    calls: dict[str, float] = field(default_factory=dict)
    forward_s: dict[str, float] = field(default_factory=dict)
    backward_s: dict[str, float] | None = None
    output_bytes: dict[str, int] = field(default_factory=dict)
    saved_bytes: dict[str, int] | None = None  # With the module's children.
    hidden: set[str] = field(default_factory=set)  # Their backward runs inside another module's node.
    activation_bytes: int | None = None


class ProfiledStep:
    """`holders` gives the names of a module and of all that hold it."""

    def __init__(
        self,
        context: Context,
        timeline: Timeline,
        like: Tensor | None,
        holders: Callable[[str], Sequence[str]],
    ) -> None:
        self.like = like
        self.clock = JobClock(context.guard, like)
        self.overflowed = False
        self._context, self._timeline, self._holders = context, timeline, holders
        self._owners: list[tuple[str, bool] | None] = []  # Of each span, and whether it is of backward.
        self._figures = ModuleFigures()
        self._calls: Counter[str] = Counter()
        self._outputs: Counter[str] = Counter()  # Of the pass under way.
        self._backwards = self._left_out = 0
        self._measuring = True
        self._since_nr = internals.next_sequence_nr()
        self._in_function: list[Site] = []  # The open calls inside a custom Function's forward.
        self._function_calls: dict[int, set[str]] = defaultdict(set)  # The outermost, by that node's number.
        self._checkpoints: dict[int, str] = {}  # By node: the module that its checkpoint computes again.
        self._interrupted: list[tuple[str, bool] | None] = []
        self._handles: list[Any] = []
        self._on_node = context.guard(self._switch_in_backward)

    def _switch(self, owner: tuple[str, bool] | None) -> None:
        self.overflowed |= len(self._owners) > _MOST_MARKS
        if not self.overflowed:
            self.clock.mark()
            self._owners.append(owner)

    # ---- Forward ----

    def on_input(self, site: Site, module: nn.Module, args: object) -> None:
        if not self._measuring:
            return
        stack = self._timeline.stack
        if len(stack) < 2 or stack[-2].name != site.name:  # A wrapper has the name of what it wraps.
            self._calls[site.name] += 1
        if not torch.is_grad_enabled() and not internals.forward_grad_enabled():
            if not self._in_function:
                self._function_calls[internals.next_sequence_nr() - 1].add(site.name)
            self._in_function.append(site)
            self._figures.hidden.add(site.name)
        self._switch((site.name, False))

    def on_output(self, site: Site, module: nn.Module, output: object) -> None:
        if not self._measuring:
            return
        outer = self._timeline.current
        self._switch(None if outer is None else (outer.name, False))
        if self._in_function and self._in_function[-1] is site:
            self._in_function.pop()
        if outer is None or outer.name != site.name:
            if type(output) is Tensor:
                self._outputs[site.name] += output.numel() * output.element_size()
            else:
                footprints = (footprint_of(tensor) for _, tensor in tensors_in(output))
                self._outputs[site.name] += sum(each.nbytes for each in set(filter(None, footprints)))

    # ---- Backward ----

    def before_backward(self, losses: Sequence[Tensor]) -> None:
        if not self._measuring:
            self._left_out += 1
            return
        self._backwards += 1
        self._end_pass()
        if not losses or graphs.backward_is_compiled():
            return
        nodes = graphs.nodes_behind(losses, self._since_nr)
        owners = [self._owner_of(number) for number, _ in nodes]
        if graphs.SHOWS_SAVED_DATA or not self._context.models.saves_through_hooks:
            self._count_saved(nodes, owners)
        self._figures.backward_s = {}
        previous: str | None = None
        for (_, node), owner in zip(nodes, owners):
            if owner != previous:
                self._handles.append(node.register_prehook(functools.partial(self._on_node, owner)))
            previous = owner
        if previous is not None:  # What follows, such as the wait for other ranks, is no module's.
            self._handles.append(nodes[-1][1].register_hook(functools.partial(self._on_node, None)))

    def _end_pass(self) -> None:
        largest = self._figures.output_bytes
        for name, nbytes in self._outputs.items():
            largest[name] = max(nbytes, largest.get(name, 0))
        self._outputs.clear()

    def _owner_of(self, number: int) -> str | None:
        """Reentrant checkpointing makes one node for a module, just before it calls that module."""
        inside = self._function_calls.get(number, ())
        if len(inside) == 1:
            self._figures.hidden.difference_update(inside)
            return next(iter(inside))
        site = self._timeline.maker_of(number)
        return None if site is None else site.name

    def _count_saved(self, nodes: list[tuple[int, Any]], owners: list[str | None]) -> None:
        models = self._context.models
        held = (each.get() for each in (*models.held_parameters(), *models.buffers()))
        weights = {each.storage for t in held if t is not None and (each := footprint_of(t))}
        saved: dict[str | None, list[Tensor]] = defaultdict(list)
        checkpoints: dict[Any, list[tuple[int, str | None]]] = defaultdict(list)
        for (number, node), owner in zip(nodes, owners):
            tensors, checkpoint = graphs.kept_by(node)
            saved[owner] += tensors
            if checkpoint is not None:
                checkpoints[checkpoint].append((number, owner))
        for checkpoint, users in checkpoints.items():
            owner = common_module(name or TOP_LEVEL for _, name in users)
            self._checkpoints.update((number, owner) for number, _ in users)
            saved[owner] += graphs.inputs_of_checkpoint(checkpoint)
        within: dict[str | None, list[Footprint]] = defaultdict(list)  # None has those of the whole graph.
        for owner, tensors in saved.items():
            footprints = [each for t in tensors if (each := footprint_of(t)) and each.storage not in weights]
            for name in (None, *(self._holders(owner) if owner and footprints else ())):
                within[name] += footprints
        figures = self._figures
        figures.activation_bytes = max(bytes_of(within.pop(None, ())), figures.activation_bytes or 0)
        largest = figures.saved_bytes = figures.saved_bytes or {}
        for name, footprints in within.items():
            largest[name or ""] = max(bytes_of(footprints), largest.get(name or "", 0))

    @property
    def recomputes(self) -> bool:
        return bool(self._checkpoints and self._handles)

    def _switch_in_backward(self, owner: str | None, *_: object) -> None:
        if self._handles:
            self._switch(None if owner is None else (owner, True))

    def before_recomputing(self) -> None:
        """The first node that needs a checkpoint's tensors would otherwise be charged for all of them."""
        node = internals.current_node()
        owner = None if node is None else self._checkpoints.get(node._sequence_nr())
        current = self._owners[-1] if self._owners else None
        self._interrupted.append(current)
        self._switch(current if owner is None else (owner, True))

    def after_recomputing(self) -> None:
        if self._interrupted:
            self._switch(self._interrupted.pop())

    def after_backward(self) -> None:
        if self._handles and self._owners and self._owners[-1] is not None:
            self._switch(None)
        self.release()
        self._measuring &= len(self._owners) < _ENOUGH_MARKS

    def release(self) -> None:
        """A graph that the job keeps must not keep our hooks."""
        handles, self._handles, self._checkpoints, self._interrupted = self._handles, [], {}, []
        for handle in handles:
            handle.remove()

    # ---- The result ----

    def hooks_s(self) -> float:
        """The probe's time in the hooks on modules and nodes."""
        return sum(seconds for seconds, owner in zip(self.clock.probes_spans(), self._owners) if owner)

    def figures(self) -> ModuleFigures:
        """Once the clock is ready."""
        self._end_pass()
        figures, scale = self._figures, 1 + self._left_out / max(1, self._backwards)
        figures.calls = {name: count * scale for name, count in self._calls.items()}
        for owner, seconds in zip(self._owners, self.clock.jobs_spans()):
            times = None if owner is None else figures.backward_s if owner[1] else figures.forward_s
            if owner is not None and times is not None:
                times[owner[0]] = times.get(owner[0], 0.0) + seconds * scale
        return figures
