"""Samples the outputs of modules as they are called, and the gradients of those outputs."""

from __future__ import annotations

from dataclasses import dataclass
from time import perf_counter
from types import MethodType
from typing import Any

from torch import Tensor, nn

from ..job.models import Site
from ..job.timeline import Timeline
from ..kernels import readable
from ..torch_api.guard import Guard
from ..torch_api.structure import tensors_in
from .collection import MOST_CALLS
from .declared_limits import type_with_limits
from .sample import UNREADABLE, OpenSample, measuring, remark_on


@dataclass(slots=True)
class _Gradient:
    """The gradient of one output, which is still to come."""

    site: Site
    name: str
    label: str | None
    at: int  # Among the gradients that its node receives.
    # Where the gradient may come in the shape of the tensor that the output views.
    shape: tuple[int, ...] = ()
    base_at: int = 0
    taken: bool = False


class OutputSampler:
    """Is told of each call of a module that the sample concerns."""

    def __init__(self, sample: OpenSample, guard: Guard, timeline: Timeline) -> None:
        self.sample = sample
        self._timeline = timeline
        self._hooks: Any = guard(self._on_gradient), guard(self._on_gradient_of_base)
        # Each hook's table and key. Their handles would be three more objects each for the garbage collector.
        self._tables: list[dict[int, Any]] = []
        self._keys: list[int] = []
        self._hooked: dict[str, int] = {}
        self._last_name = ""

    def on_output(self, site: Site, module: nn.Module, output: object) -> None:
        sample, last, self._last_name = self.sample, self._last_name, site.name
        if sample.ended or (site.wrapper and last == site.name):
            return
        tensors = tensors_in(output)
        self._measure(site, module, tensors)
        if sample.collection.training and site.name not in sample.left_out:
            began = perf_counter()
            for place, tensor in tensors:  # Outside `quiet`, where a view's grad_fn could not be rebuilt.
                self._hook_gradient(site, module, f"{site.name}.grad{place}", tensor)
            sample.account.charge(perf_counter() - began)

    @measuring
    def _measure(self, site: Site, module: nn.Module, outputs: list[tuple[str, Tensor]]) -> None:
        sample = self.sample
        if sample.allowance is not None:
            sample.admit(site.name, [t for _, output in outputs if (t := readable(output)) is not None])
        for place, output in outputs:
            name, tensor = f"{site.name}.output{place}", readable(output)
            if tensor is None:
                sample.collection.unread[name] = UNREADABLE
                continue
            entry = sample.measure(name, "output", site, tensor, remark_on(output, site.compiled), module)
            if entry is not None and sample.collection.training:
                sample.looks.for_rules(name, entry, site, module, tensor)

    def _hook_gradient(self, site: Site, module: nn.Module, name: str, output: Tensor) -> None:
        """On the graph's node, not the tensor, so that nothing of ours travels with a tensor that is saved."""
        node = output.grad_fn
        calls = self._hooked[name] = self._hooked.get(name, 0) + 1
        if node is None or calls > MOST_CALLS:
            return
        label = type_with_limits(module) if self.sample.looks.diagnostics else None
        gradient = _Gradient(site, name, label, output.output_nr)
        self._keep(node.register_prehook(MethodType(self._hooks[0], gradient)))
        # A view that is later changed in place drops out of the graph; the tensor that it views stays.
        base = output._base
        if base is None or base.grad_fn is None or base.numel() != output.numel():
            return
        maker = self._timeline.maker_of(base.grad_fn._sequence_nr())
        inside = maker is not None and (maker is site or maker.name.startswith(f"{site.name}."))
        if inside and base.is_contiguous() and output.is_contiguous():
            gradient.shape, gradient.base_at = output.shape, base.output_nr
            self._keep(base.grad_fn.register_prehook(MethodType(self._hooks[1], gradient)))

    def _keep(self, handle: Any) -> None:
        self._tables.append(handle.hooks_dict_ref())
        self._keys.append(handle.id)

    @measuring
    def _on_gradient(self, gradient: _Gradient, values: tuple[Tensor | None, ...]) -> None:
        gradient.taken, value, site = True, values[gradient.at], gradient.site
        tensor = readable(value)
        if tensor is not None:
            remark = remark_on(value, site.compiled)
            self.sample.measure(gradient.name, "grad", site, tensor, remark, gradient.label)

    @measuring
    def _on_gradient_of_base(self, gradient: _Gradient, values: tuple[Tensor | None, ...]) -> None:
        value, site = values[gradient.base_at], gradient.site
        tensor = None if gradient.taken else readable(value)
        if tensor is not None:
            tensor = tensor.reshape(gradient.shape) if tensor is value else tensor
            remark = remark_on(value, site.compiled)
            self.sample.measure(gradient.name, "grad", site, tensor, remark, gradient.label)

    def release(self) -> None:
        for table, key in zip(self._tables, self._keys):
            table.pop(key, None)
        self._tables, self._keys, self._hooks = [], [], ()
