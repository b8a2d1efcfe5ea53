"""The hooks on backward, on GradScaler and on optimizers."""

from __future__ import annotations

import weakref
from threading import get_ident
from time import perf_counter
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..job.models import Models
from ..kernels import capturing
from ..nonfinite.check import Scalars
from ..torch_api.hooks import optimizer_depth
from ..torch_api.internals import has_compiled, quiet
from ..torch_api.structure import tensors_in
from .steps import OpenStep, Steps

Args = tuple[Any, ...]
Keywords = dict[str, Any]


class Updates:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._met: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._in_closure = False
        self._scaler_waits = False  # It is in its `step`, and has not called the optimizer.
        self._backwards_per_update = 1

    def after_scale(self, args: Args, keywords: Keywords) -> None:
        scale = getattr(args[0], "_scale", None)
        if scale is not None and args[0].is_enabled() and self._steps.ours(claims=True):
            step = self._steps.open()
            step.unscaled += [tensor for _, tensor in tensors_in(args[1:] or keywords)]
            step.scale_tensor = scale
            with quiet():
                step.scale = Scalars([scale])

    def before_backward(self, args: Args, keywords: Keywords) -> None:
        steps = self._steps
        if not steps.ours(claims=True) or capturing():
            return
        step = steps.open()
        steps.activity, steps.timeline.stack = "backward", []
        if step.forward_s is None:
            step.forward_s = perf_counter() - steps.closed_at - step.waited_s
        roots = [tensor for _, tensor in tensors_in(args[0] if args else keywords.get("tensors"))]
        # A vector is a loss for each example. Anything larger is a pipeline stage's activations.
        losses = [tensor for tensor in step.unscaled or roots if tensor.numel() == 1 or tensor.dim() == 1]
        step.unscaled = []
        if step.sampler is not None:
            step.sampler.set_scale(step.scale_tensor)
        steps.tasks.begin_backward()
        with quiet():
            steps.sentinel.before_backward(step.checks, losses, steps.tasks.hunter, steps.schedule.spare_s)

    def after_backward(self, *_: object) -> None:
        steps, step = self._steps, self._steps.current
        if step is None or steps.activity != "backward" or not steps.ours():
            return
        steps.activity = "optimizer"
        steps.tasks.end_backward()
        step.backwards, step.passes = step.backwards + 1, 0
        step.needs_local_gradient = bool(step.checks.local)
        if step.backwards >= self._backwards_per_update or self._in_closure:
            self._sample_parameters(step)
        with quiet():
            steps.sentinel.after_backward(step.checks, steps.tasks.hunter)
            # An optimizer's own steps are the only ones, unless torch.compile may be hiding them.
            unseen = not self._met and (not steps.models.optimizers or has_compiled())
            step.witness = _witness(steps.models) if unseen else None

    def _sample_parameters(self, step: OpenStep) -> None:
        step.sampled_at = step.backwards
        if step.sampler is not None:
            step.sampler.on_parameters(self._steps.models)

    def before_scaler_step(self, args: Args, keywords: Keywords) -> None:
        if self._steps.ours(claims=True):
            self._scaler_waits = True
            self._meet(args[1] if len(args) > 1 else keywords["optimizer"])

    def after_scaler_step(self, args: Args, keywords: Keywords) -> None:
        skipped, self._scaler_waits = self._scaler_waits, False
        if skipped and self._steps.ours():
            self._end(args[1] if len(args) > 1 else keywords["optimizer"], skipped=True)

    def before_update(self, optimizer: Optimizer, args: Args, keywords: Keywords) -> None:
        steps = self._steps
        if not steps.live or optimizer_depth() > 1 or not steps.ours(claims=True) or capturing():
            return
        self._meet(optimizer)
        self._in_closure = any(map(callable, (*args[1:], *keywords.values())))
        step = steps.current
        if step is None or self._in_closure:
            return
        steps.activity = "optimizer"
        if step.sampled_at != step.backwards and step.sampler is not None:
            # Sooner than we expected. GradScaler has unscaled the gradients, unless the optimizer is fused.
            step.sampler.set_scale(getattr(optimizer, "grad_scale", None))
            self._sample_parameters(step)

    def _meet(self, optimizer: Optimizer) -> Optimizer:
        steps, optimizer = self._steps, _innermost(optimizer)
        if optimizer not in self._met:
            self._met.add(optimizer)
            steps.on_new_optimizer()
            steps.models.meet_optimizer(optimizer)
            if steps.models.unchecked and steps.current is not None:
                steps.current.sampled_at = -1
            steps.introduce()
        return optimizer

    def after_update(self, optimizer: Optimizer, *_: object) -> None:
        steps = self._steps
        if not steps.live:
            steps.tasks.stop(may_leave_mode=get_ident() == steps.thread)
        elif optimizer_depth() <= 1 and steps.ours(claims=True) and not capturing():
            self._scaler_waits = self._in_closure = False
            found_inf = getattr(optimizer, "found_inf", None)  # A fused optimizer skips the step by itself.
            with quiet():
                skipped = Scalars([found_inf]) if found_inf is not None else False
            self._end(optimizer, skipped)

    def _end(self, optimizer: Optimizer, skipped: bool | Scalars) -> None:
        steps, optimizer = self._steps, self._meet(optimizer)
        step = steps.open(sampled=False)
        steps.tasks.end_update()
        with quiet():
            if not step.updated:
                self._backwards_per_update = max(1, step.backwards) if step.whole else 1
                lr = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
                step.lr = float(lr) if isinstance(lr, int | float) else Scalars([lr])
            step.updated, step.skipped = True, step.skipped or skipped
            if skipped is not True:
                steps.sentinel.after_update(step.checks, optimizer, steps.tasks.hunter)
            if step.sampler is not None:
                step.sampler.after_update(optimizer)
            ends = steps.counter.updated(optimizer, skipped is True)
        if ends:
            steps.close(step)


def close_if_passed_unseen(steps: Steps) -> None:
    """Ends a step whose gradients the job has used or dropped without any optimizer that we can see."""
    step = steps.current
    if step is None or step.updated or step.witness is None:
        return
    parameter, version, grad_version = step.witness
    grad = parameter.grad
    if grad is None or (parameter._version, grad._version) != (version, grad_version):
        with quiet():
            steps.sentinel.after_update(step.checks, None, None)
        steps.close(step)


def _witness(models: Models) -> tuple[Tensor, int, int] | None:
    for _, parameter in models.parameters():
        if type(parameter) is nn.Parameter and parameter.grad is not None:
            return parameter, parameter._version, parameter.grad._version
    return None


def _innermost(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning hand GradScaler a wrapper."""
    for name in ("optimizer", "_optimizer"):
        inner = vars(optimizer).get(name)
        if isinstance(inner, Optimizer):
            return _innermost(inner)
    return optimizer
