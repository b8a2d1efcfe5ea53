"""The hooks on modules: they tell training from validation, and hand outputs to the sampler."""

from __future__ import annotations

from threading import get_ident
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from ..job import ranks as replicas
from ..job.models import Site
from ..kernels import capturing
from ..nonfinite.check import Screen
from ..sampling.sampler import Sampler
from ..torch_api import internals
from ..torch_api.internals import graph_task_id, quiet
from ..torch_api.structure import tensors_in
from .results import Finished
from .steps import OpenStep, Steps
from .updates import close_if_passed_unseen

# A job that calls its model again and again for this long, and never backward, is not training.
_FORWARD_ONLY_S = 5.0
_MOST_INPUTS = 16


class Passes:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._validation: Sampler | None = None
        self._forward_only = False
        self._wrapper_entered = 0.0

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        steps = self._steps
        if (steps.thread is None and steps.live and not self._may_be_training(module)) or not steps.ours():
            return
        site, stack = steps.models.sites.get(id(module)), steps.timeline.stack
        if stack:
            site = site or steps.models.discover(module, stack[-1])
            if stack[-1].wrapper and steps.current is not None:
                steps.current.waited_s += perf_counter() - self._wrapper_entered  # As DDP does, for buffers.
        elif internals.jit_tracing() or internals.transforms_active() or capturing():
            return
        else:
            site = site or steps.models.discover(module, None)
            if not site.generated:
                self._begin(site, module, args)
        if site.wrapper:
            self._wrapper_entered = perf_counter()
        if not site.generated:
            steps.timeline.enter(site)

    def _may_be_training(self, module: nn.Module) -> bool:
        """A loader's threads and processes call modules too, as transforms."""
        if replicas.is_data_worker():
            self._steps.live = False
        return self._steps.live and next(module.parameters(), None) is not None

    def _begin(self, site: Site, module: nn.Module, args: tuple[Any, ...]) -> None:
        steps = self._steps
        steps.introduce()
        self._forward_only &= steps.activity == "validation"  # Any backward since has changed that.
        if self._is_validation(site, module):
            steps.activity = "validation"
            steps.loop.on_validation()
            self._validation = steps.planner.for_validation(
                steps.clients.orders(steps.counter.number), steps.timeline
            )
            steps.collect()
            return
        close_if_passed_unseen(steps)
        if not steps.live:
            return
        step = steps.open()
        steps.activity = "forward"
        if site.model is not None and site.model.is_root(site) and self._never_goes_backward(step):
            steps.tasks.end_step(None, None, whole=False)
            steps.abandon_step()
            steps.activity, self._forward_only, self._validation = "validation", True, None
            return
        inputs = [
            tensor
            for _, tensor in tensors_in(args)
            if not tensor.requires_grad and tensor.is_floating_point()
        ]
        if len(step.checks.inputs) < _MOST_INPUTS:
            step.checks.inputs += [(site, tensor) for tensor in inputs]
        steps.tasks.begin_forward(site, inputs)

    def _never_goes_backward(self, step: OpenStep) -> bool:
        step.passes += 1
        if step.passes > 1:
            self._steps.report_unheeded_loss()
        idle = step.passes > 3 and not step.backwards and not self._steps.models.optimizers
        return idle and perf_counter() - step.began > _FORWARD_ONLY_S

    def _is_validation(self, site: Site, module: nn.Module) -> bool:
        model, step = site.model, self._steps.current
        # Inside a custom Function, as under reentrant checkpointing, grad mode is off even in training.
        in_function = not internals.forward_grad_enabled() and not torch.is_inference_mode_enabled()
        if self._forward_only or not (torch.is_grad_enabled() or in_function):
            return self._forward_only or not module.training or step is None or step.passes == 0
        if model is not None and module.training:
            model.seen_training = True
        # Some jobs train a model in eval mode throughout.
        return not module.training and model is not None and model.seen_training and step is None

    def leave(self, module: nn.Module, _: object, output: object) -> None:
        steps = self._steps
        if steps.thread != get_ident() or not steps.live or graph_task_id() >= 0:
            return
        site, step = steps.models.sites.get(id(module)), steps.current
        if site is None or not steps.timeline.leave(site):
            return
        if steps.activity == "validation":
            if self._validation is not None:
                self._validation.on_output(site, module, output)
            if not steps.timeline.stack:
                self._end_validation()
        elif step is not None:
            if step.sampler is not None:
                step.sampler.on_output(site, module, output)
            if step.needs_local_gradient:
                self._watch_local_gradient(step, output)

    def _end_validation(self) -> None:
        steps, sampler, self._validation = self._steps, self._validation, None
        if steps.current is None:
            steps.timeline.clear()
        if sampler is None:
            return
        if steps.counter.number is None or self._forward_only:  # No training step may ever show them.
            sampler.on_parameters(steps.models)
            sampler.on_buffers(steps.models)
        sampler.seal()
        steps.results.add(Finished(steps.last_number, collection=sampler.release()))
        steps.collect()
        steps.planner.validation_done()

    def _watch_local_gradient(self, step: OpenStep, output: object) -> None:
        """The ranks pool their gradients during backward, after which a NaN shows on all of them alike."""
        node = next((tensor.grad_fn for _, tensor in tensors_in(output) if tensor.grad_fn is not None), None)
        if node is None:
            return
        step.needs_local_gradient, local = False, step.checks.local

        def screen(gradients: tuple[Tensor | None, ...]) -> None:
            with quiet():
                local.append(Screen(enumerate(gradients)))

        node.register_prehook(self._steps.guard(screen))
