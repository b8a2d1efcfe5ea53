"""The task that gives each step its `flops` and `mfu`."""

from __future__ import annotations

import functools
from collections import Counter
from threading import get_ident
from time import perf_counter
from typing import Any

import torch

from ....events import Arithmetic, throughput
from ...budget.accounts import HOOK_S
from ...hooks import graphs, internals
from ...hooks.hooks import Patch
from ...hooks.structure import tensors_in
from ...steps.figures import AT_PEAK_S
from ...steps.records import LoopStep, StepSize
from ...steps.task import Backward, Context, Figures, ModuleWatch, Passes, Task
from . import checkpoints, peaks
from .counted_step import CountedStep
from .estimates import Estimates, Flops

Args = tuple[Any, ...]

_SHARE = 0.04  # Of the budget.
_MIN_PERIOD = 256  # Steps between counts, while every step has its figure.
_FREE_COUNTS = 16  # These do not wait for the budget.
_MAX_REFUSALS = 2  # In a row, after which a model is tried only now and then.
_MODULE_S = 12 * HOOK_S  # For the hooks on one call.


class Throughput(Task):
    """Counts the first steps, until their shapes explain their FLOPs.

    It counts again after a step that the shapes do not explain, and otherwise only now and then.
    """

    JOINS = False
    SENDS = (Arithmetic,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._account = context.budget.open(periodic_share=_SHARE)
        self._estimates = Estimates()
        self._counted: CountedStep | None = None
        self._counts = 0
        self._refusals = 0
        self._lacks_figure = False  # Some step has had no estimate since the latest count.
        self._depends_on_targets = False
        self._sent: Arithmetic | None = None
        self._on_checkpoints: list[Patch] = []
        self._on_inner_backward: Patch | None = None

    def due_in(self, clock: int) -> int | None:
        if not self.context.requests.orders.ids:
            return None
        wanted = self._refusals < _MAX_REFUSALS and (self._lacks_figure or not self._estimates.is_settled)
        if wanted and self._counts < _FREE_COUNTS:
            return 0
        period = self._account.period if wanted else max(_MIN_PERIOD, self._account.period)
        # Other tasks have periods that are powers of two as well, so they share an attended step.
        return -clock % period

    # ---- A counted step ----

    def begin_step(self, step: LoopStep) -> None:
        if not step.whole or step.mixed:
            return
        self._account.begin()
        self._counts += 1
        counted = self._counted = CountedStep()
        passes = step.attached(Passes)
        passes.watches.append(ModuleWatch(None, counted.layers.on_output, counted.layers.on_input))
        self._watch_checkpoints()

    def _watch_checkpoints(self) -> None:
        hooks = self.context.hooks
        guard = self.context.guard
        hook_class = checkpoints.hook_class()
        if hook_class is not None and not self._on_checkpoints:
            self._on_checkpoints = [
                hooks.around(hook_class, "__init__", guard(self._enter_checkpoint), None),
                hooks.around(hook_class, "__exit__", guard(self._leave_checkpoint), None),
            ]
        for patch in self._on_checkpoints:
            patch.apply()

    def _in_forward(self) -> bool:
        return internals.graph_task_id() < 0 and self.context.tracker.thread == get_ident()

    def _enter_checkpoint(self, args: Args, _: object) -> None:
        if self._counted is not None and self._in_forward():
            self._counted.checkpoints.enter(args[1])

    def _leave_checkpoint(self, *_: object) -> None:
        if self._counted is not None and self._in_forward():
            self._counted.checkpoints.leave()

    @property
    def _reads_saved(self) -> bool:
        return graphs.SHOWS_SAVED_DATA or not self.context.models.saves_through_hooks

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        counted = self._counted
        if counted is None or backward.replayed:
            return
        if not internals.SHOWS_SHAPES:
            counted.refuse(throughput.OLD_TORCH)
        if not backward.losses or self.context.models.threaded:
            counted.refuse(throughput.SPLIT)
        if internals.upsets_compiled_code():  # The hooks on modules are off.
            counted.refuse(throughput.COMPILED)
        if counted.obstacle is not None:
            return
        with self._account, internals.quiet():
            counted.add_pass(backward.losses, self._reads_saved)
        if self._on_inner_backward is None:
            before = self.context.guard(self._before_inner_backward)
            self._on_inner_backward = self.context.hooks.around(torch.autograd, "backward", before, None)
        self._on_inner_backward.apply()

    def _before_inner_backward(self, args: Args, keywords: dict[str, Any]) -> None:
        """It runs on whichever thread autograd uses for the device."""
        counted = self._counted
        if counted is None or internals.graph_task_id() < 0:
            return
        began = perf_counter()
        with internals.quiet():
            roots = [root for _, root in tensors_in(args[0] if args else keywords.get("tensors"))]
            counted.add_inner_pass(roots, self._reads_saved)
        self._account.charge(perf_counter() - began)

    def after_backward(self, step: LoopStep) -> None:
        if self._on_inner_backward is not None:
            self._on_inner_backward.undo()

    def end_step(self, step: LoopStep) -> None:
        counted = self._counted
        self.stop()
        if counted is None:
            return
        self._account.charge(counted.layers.entered * _MODULE_S + self.context.budget.module_hooks_s)
        passes = step.attached(Passes)
        missed_checkpoints = checkpoints.hook_class() is not None and not self._on_checkpoints
        if passes.size is None or passes.missed or step.continues or missed_checkpoints:
            return
        read = functools.partial(self._read, counted, passes.size, step.attached(Figures).values)
        self.context.pending.add(step, (), read, self._account)

    def stop(self) -> bool:
        self._counted = None
        for patch in (*self._on_checkpoints, self._on_inner_backward):
            if patch is not None:
                patch.undo()
        return True

    # ---- The figures ----

    def _read(self, counted: CountedStep, size: StepSize, figures: dict[str, Any]) -> None:
        flops = counted.result()
        self._describe(counted)
        self._lacks_figure = False
        if flops is None:
            self._refusals += 1
            self._estimates = Estimates()
            return
        self._refusals = 0
        self._depends_on_targets |= counted.has_fused_head
        self._estimates.learn(self._with_targets(size, figures), flops)
        self._fill(figures, flops)

    def _describe(self, counted: CountedStep) -> None:
        names = peaks.gpu_names(counted.layers.devices)
        gpu = names[0] if len(set(names)) == 1 else None
        precisions: Counter[str] = Counter()
        for (dtype, is_convolution), flops in counted.by_dtype.items():
            precisions[dtype if gpu is None else peaks.precision_on(gpu, dtype, is_convolution)] += flops
        precision = max(precisions, key=precisions.__getitem__, default=None)
        peak = None if gpu is None or precision is None else peaks.peak_flops(gpu, precision)
        obstacle = counted.obstacle or (None if counted.knows_recomputation else throughput.RECOMPUTATION, "")
        publisher = self.context.publisher
        arithmetic = Arithmetic(
            publisher.rank, counted.layers.autocast, precision, gpu, peak and peak * len(names), *obstacle
        )
        if arithmetic != self._sent:
            self._sent = arithmetic
            publisher.put(arithmetic)

    def add_figures(self, size: StepSize, figures: dict[str, Any]) -> None:
        if "flops" in figures:  # The step was counted.
            return
        flops = self._estimates.estimate(self._with_targets(size, figures))
        if flops is None:
            self._lacks_figure = True
        else:
            self._fill(figures, flops)

    def _with_targets(self, size: StepSize, figures: dict[str, Any]) -> StepSize:
        """Other models do without them, since steps of one shape can then share an estimate."""
        if not self._depends_on_targets:
            return size
        return StepSize(size.inputs, size.nodes, figures.get("trained_tokens") or 0)

    def _fill(self, figures: dict[str, Any], flops: Flops) -> None:
        arithmetic = self._sent
        assert arithmetic is not None
        figures["flops"] = None if arithmetic.obstacle else flops.total
        if arithmetic.peak:
            figures[AT_PEAK_S] = flops.useful / arithmetic.peak
