"""Measures the modules on one step: all of them, or one part of the model.

Forward is timed by the hooks on modules. Backward runs its nodes in the reverse of the order in which they were
made, so a hook on the first node of each module's run of them times it, and no tensor is wrapped or copied.
"""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...hooks import graphs
from ...hooks.guard import Guard
from ...hooks.internals import current_node, forward_grad_enabled, next_sequence_nr
from ...hooks.structure import tensors_in
from ...job.footprints import footprint_of
from ...job.models import Site
from ...job.timeline import Timeline
from ...steps.job_clock import JobClock
from .profile_parts import Part
from .saved_bytes import OwnedNode, Saved

# Later micro-batches of a step are taken to cost what the earlier ones did.
_ENOUGH_MARKS = 10_000
_MAX_MARKS = 100_000


@dataclass(slots=True)
class ModuleFigures:
    """Measurements for one step, by module name. Times are each module's own; bytes are of its largest pass."""

    calls: dict[str, float] = field(default_factory=dict)
    forward_s: dict[str, float] = field(default_factory=dict)
    backward_s: dict[str, float] = field(default_factory=dict)
    output_bytes: dict[str, float] = field(default_factory=dict)
    saved_bytes: dict[str, float] = field(default_factory=dict)  # With the module's children.
    hidden: set[str] = field(default_factory=set)  # Their backward runs inside another module's node.
    has_backward: bool = False
    has_saved: bool = False

    def add(self, part: ModuleFigures) -> None:
        """Adds the figures of another part of the model."""
        for kind in ("calls", "forward_s", "backward_s", "output_bytes", "saved_bytes"):
            totals = getattr(self, kind)
            for name, value in getattr(part, kind).items():
                totals[name] = totals.get(name, 0) + value
        self.hidden |= part.hidden
        self.has_backward |= part.has_backward
        self.has_saved |= part.has_saved


class ProfiledStep:
    """Times the modules on one step. Without a `part`, it measures every module."""

    def __init__(self, guard: Guard, timeline: Timeline, like: Tensor | None, part: Part | None) -> None:
        self.like = like
        self.in_parts = part is not None
        self.clock = JobClock(guard, like)
        self.overflowed = False
        self._guard = guard
        self._timeline = timeline
        self._names = None if part is None else part.names
        # For each span: its module, whether it is of backward, and autograd's sequence number at its start.
        self._owners: list[str | None] = []
        self._in_backward: list[bool] = []
        self._numbers: list[int] = []
        self._position = -1  # The timeline's length at the latest mark of forward.
        self._timing = False  # The latest module to be called is one of ours.
        self._measuring = True
        self._backwards = 0  # Those that were measured.
        self._left_out = 0  # Those that were not.
        self._figures = ModuleFigures()
        self._outputs: Counter[str] = Counter()  # Of the pass under way.
        self._in_function: list[Site] = []  # The open calls inside a custom Function's forward.
        self._function_calls: dict[int, set[str]] = defaultdict(set)  # The outermost, by that node's number.
        self._checkpoints: dict[int, str] = {}
        self._interrupted: list[str | None] = []
        self._handles: list[Any] = []

    def _switch(self, owner: str | None, in_backward: bool) -> None:
        """Begins a span of time that belongs to this module, or to none."""
        if len(self._owners) > _MAX_MARKS:
            self.overflowed = True
        else:
            self.clock.mark()
            self._owners.append(owner)
            self._in_backward.append(in_backward)
            self._numbers.append(-1 if in_backward else next_sequence_nr())

    # ---- Forward ----

    def _end_span(self) -> None:
        """Discards the span under way if a module that we do not watch has run during it."""
        position = len(self._timeline.sites)
        if self._timing and self._names is not None and position != self._position + 1:
            self._owners[-1] = None
            self._timing = False
        self._position = position

    def on_input(self, site: Site, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self._measuring:
            return
        self._end_span()
        stack = self._timeline.stack
        calls = self._figures.calls
        name = site.name if site.model is not None else _name_at(stack, len(stack))
        was_timing = self._timing
        inline = site.model is None and len(stack) > 1
        self._timing = self._names is None or (was_timing if inline else site.name in self._names)
        if not torch.is_grad_enabled() and not forward_grad_enabled():
            if not self._in_function:
                self._function_calls[next_sequence_nr() - 1].add(name)
            self._in_function.append(site)
            self._figures.hidden.add(name)
        if self._timing and _name_at(stack, len(stack) - 1) != name:  # A wrapper has its module's name.
            calls[name] = calls.get(name, 0) + 1
        if self._timing or was_timing:
            self._switch(name if self._timing else None, False)

    def on_output(self, site: Site, module: nn.Module, output: object) -> None:
        if not self._measuring:
            return
        self._end_span()
        name = site.name
        stack = self._timeline.stack
        outer = _name_at(stack, len(stack))
        if self._timing:
            self._switch(outer or None, False)
            self._timing = bool(outer)
        if self._in_function and self._in_function[-1] is site:
            self._in_function.pop()
        has_row = outer != name and (site.model is not None or not outer)
        if has_row and (self._names is None or name in self._names):
            if type(output) is Tensor:
                self._outputs[name] += output.numel() * output.element_size()
            else:
                footprints = (footprint_of(tensor) for _, tensor in tensors_in(output))
                self._outputs[name] += sum(each.nbytes for each in set(filter(None, footprints)))

    # ---- Backward ----

    def before_backward(
        self, losses: Sequence[Tensor], count_saved: Callable[[list[OwnedNode]], Saved] | None
    ) -> None:
        self._timing = False
        if not self._measuring:
            self._left_out += 1
            return
        self._backwards += 1
        _keep_largest(self._figures.output_bytes, self._outputs)
        self._outputs.clear()
        if not losses or graphs.backward_is_compiled():
            return
        nodes = self._own_nodes([loss.grad_fn for loss in losses])
        self._figures.has_backward = True
        if count_saved is not None:
            saved, self._checkpoints = count_saved(nodes)
            _keep_largest(self._figures.saved_bytes, saved)
            self._figures.has_saved = True
        self._hook(nodes)

    def _own_nodes(self, roots: list[Any]) -> list[OwnedNode]:
        """Finds the nodes that the timed modules made, in the order in which backward runs them.

        It walks from the loss. Keeping nodes from the forward pass would keep a graph that the job drops alive.
        """
        spans = [(number, owner) for number, owner in zip(self._numbers, self._owners) if number >= 0]
        numbers = [0, *(number for number, _ in spans)]
        owners = [None, *(owner for _, owner in spans)]
        functions = {
            number: next(iter(names)) for number, names in self._function_calls.items() if len(names) == 1
        }
        since_nr = numbers[1] - 1 if spans else 0
        nodes = []
        for number, node in graphs.nodes_behind(roots, range(since_nr, next_sequence_nr())):
            # Reentrant checkpointing makes one node for a module, just before it calls that module.
            owner = functions.get(number) or owners[bisect_right(numbers, number) - 1]
            # The module that ends a part is watched too, but its node belongs to the next part.
            is_ours = owner is not None and (number not in functions or owner in (self._names or ()))
            if is_ours or self._names is None:
                nodes.append(OwnedNode(number, node, owner))
        return nodes

    def _hook(self, nodes: list[OwnedNode]) -> None:
        """Hooks the first node of each module's run of nodes, and the last node before any gap.

        The time in a gap, such as another part's or the wait for other ranks, belongs to no module.
        """
        gaps = [nr for nr, owner in zip(self._numbers, self._owners) if owner is None and nr >= 0]
        # Not stored: in a cycle, our CUDA events would wait for a garbage collector, perhaps a forked worker's.
        on_node = self._guard(self._switch_in_backward)
        timed: str | None = None
        for (number, node, owner), following in zip(nodes, [*nodes[1:], None]):
            if owner != timed:
                self._handles.append(node.register_prehook(functools.partial(on_node, owner)))
            timed = owner
            ends = following is None or bisect_right(gaps, following.number) != bisect_right(gaps, number)
            if ends and owner is not None:
                self._handles.append(node.register_hook(functools.partial(on_node, None)))
                timed = None

    @property
    def recomputes(self) -> bool:
        return bool(self._checkpoints and self._handles)

    def _switch_in_backward(self, owner: str | None, *_: object) -> None:
        if self._handles:
            self._switch(owner, True)

    def before_recomputing(self) -> None:
        """Charges a checkpoint's recomputation to its block, and not to the first node that needs its tensors."""
        node = current_node()
        block = None if node is None else self._checkpoints.get(node._sequence_nr())
        self._interrupted.append(self._owners[-1] if block is not None and self._owners else None)
        if block is not None:
            self._switch(block, True)

    def after_recomputing(self) -> None:
        owner = self._interrupted.pop() if self._interrupted else None
        if owner is not None:
            self._switch(owner, True)

    def after_backward(self) -> None:
        if self._handles and self._owners and self._owners[-1] is not None:
            self._switch(None, True)
        self.release()
        if len(self._owners) >= _ENOUGH_MARKS:
            self._measuring = False

    def release(self) -> None:
        """Removes our hooks, since the job may keep the graph."""
        for handle in self._handles:
            handle.remove()
        self._handles = []
        self._checkpoints = {}
        self._interrupted = []

    # ---- The result ----

    def hooks_s(self) -> float:
        """Returns the probe's time in the hooks on modules and nodes."""
        return sum([seconds for seconds, owner in zip(self.clock.probes_spans(), self._owners) if owner])

    def figures(self) -> ModuleFigures:
        """Returns the step's figures. Call it once the clock is ready."""
        figures = self._figures
        scale = 1 + self._left_out / max(1, self._backwards)
        _keep_largest(figures.output_bytes, self._outputs)
        figures.calls = {name: count * scale for name, count in figures.calls.items()}
        for owner, in_backward, seconds in zip(self._owners, self._in_backward, self.clock.short_spans()):
            if owner is not None:
                times = figures.backward_s if in_backward else figures.forward_s
                times[owner] = times.get(owner, 0.0) + seconds * scale
        return figures


def _name_at(stack: list[Site], depth: int) -> str:
    """Names the innermost of `depth` open calls. A module that no model holds counts as its caller's own code."""
    while depth > 1 and stack[depth - 1].model is None:
        depth -= 1
    return stack[depth - 1].name if depth > 0 else ""


def _keep_largest(largest: dict[str, float], latest: dict[str, int]) -> None:
    for name, nbytes in latest.items():
        largest[name] = max(nbytes, largest.get(name, 0))
