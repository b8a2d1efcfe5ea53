"""Samples the outputs of modules as they are called, and the gradients of those outputs."""

from __future__ import annotations

from time import perf_counter

from torch import Tensor, nn

from ...hooks.graphs import backward_is_compiled
from ...hooks.structure import tensors_in
from ...job.models import Site
from ...job.timeline import Timeline
from ...kernels import readable, readable_gradient, readable_output
from .closer_looks import needs_a_look
from .collection import MOST_CALLS
from .declared_limits import type_with_limits
from .gradient_hooks import AwaitedGradient, GradientHooks
from .sample import UNREADABLE, OpenSample, measuring, remark_on

_COMPILED_AUTOGRAD = "compiled autograd would compile again for a hook on it"
# These may return their last inner module's very tensor, or their input, whose summary then serves again. A module of
# the user's is not among them, since it may change a tensor through `.data`, which leaves no trace.
_PASSING_ON = frozenset((nn.Sequential, nn.Identity, nn.Dropout))

_Identity = tuple[int, int, int]


class OutputSampler:
    """Summarises each output of the modules that the sample concerns, and hooks its gradient."""

    def __init__(self, sample: OpenSample, hooks: GradientHooks, timeline: Timeline) -> None:
        self.sample = sample
        self._timeline = timeline
        self._hooks = hooks
        self._hooked: dict[str, int] = {}  # The number of calls, by each gradient's name.
        self._last_name = ""
        # The latest output's identity and slot, and the latest hook. The next module may return the same tensor.
        self._last_identity: _Identity | None = None
        self._last_slot = 0
        self._last_place: tuple[int, int] | None = None
        self._last_gradient: AwaitedGradient | None = None
        self._may_hook = not backward_is_compiled()
        if sample.collection.training:
            hooks.begin(self._on_gradient)

    def before_backward(self) -> None:
        """Takes the hooks off if compiled autograd has been switched on since the forward pass."""
        if self._hooked and backward_is_compiled():
            self._hooks.end()
            self._may_hook = False
            self.sample.collection.unread |= dict.fromkeys(self._hooked, _COMPILED_AUTOGRAD)

    def on_output(self, site: Site, module: nn.Module, output: object) -> None:
        sample = self.sample
        repeats_wrapped_module = site.wrapper and self._last_name == site.name
        self._last_name = site.name
        if sample.ended or repeats_wrapped_module:
            return
        tensors = [("", output)] if type(output) is Tensor else tensors_in(output)
        self._measure(site, module, tensors, _identity(output))
        if sample.collection.training and site.name not in sample.left_out:
            began = perf_counter()
            for place, tensor in tensors:  # Outside `quiet`, where a view's grad_fn could not be rebuilt.
                self._hook_gradient(site, module, f"{site.name}.grad{place}", tensor)
            sample.account.charge(perf_counter() - began)

    @measuring
    def _measure(
        self, site: Site, module: nn.Module, outputs: list[tuple[str, Tensor]], identity: _Identity | None
    ) -> None:
        sample = self.sample
        if sample.allowance is not None:
            sample.admit(site.name, [t for _, output in outputs if (t := readable(output)) is not None])
        for place, output in outputs:
            name = f"{site.name}.output{place}"
            tensor = readable_output(output)
            if tensor is None:
                sample.collection.unread[name] = UNREADABLE
                continue
            is_known = (
                identity is not None and identity == self._last_identity and type(module) in _PASSING_ON
            )
            slot = self._last_slot if is_known else None
            entry = sample.measure(
                name, "output", site, tensor, remark_on(output, site.compiled), module, slot
            )
            if entry is None:
                self._last_identity = None
                continue
            self._last_identity = identity
            self._last_slot = entry.last_slot
            if needs_a_look(site.type) and sample.collection.training:
                sample.looks.look_by_type(name, entry, site, module, tensor)

    def _hook_gradient(self, site: Site, module: nn.Module, name: str, output: Tensor) -> None:
        node = output.grad_fn
        if node is None:
            return
        calls = self._hooked[name] = self._hooked.get(name, 0) + 1
        if calls > MOST_CALLS or not self._may_hook:
            return
        label = type_with_limits(module) if self.sample.looks.diagnostics else None
        place = node._sequence_nr(), output.output_nr
        last = self._last_gradient
        if place == self._last_place and last is not None and not last.came:
            last.shared_with += ((site, name, label),)
            return
        gradient = self._hooks.add(node, place[1], site, name, label)
        self._last_gradient = gradient
        self._last_place = place
        if (base := output._base) is not None:
            self._hook_base(gradient, output, base)

    def _hook_base(self, gradient: AwaitedGradient, output: Tensor, base: Tensor) -> None:
        """Hooks the tensor that an output views too, if the module made that and it has the same values.

        A view that is later changed in place drops out of the graph, so its own gradient never comes.
        """
        if base.grad_fn is None or base.numel() != output.numel():
            return
        site = gradient.site
        maker = self._timeline.maker_of(base.grad_fn._sequence_nr())
        made_inside = maker is not None and (maker is site or maker.name.startswith(f"{site.name}."))
        if made_inside and base.is_contiguous() and output.is_contiguous():
            substitute = self._hooks.add(base.grad_fn, base.output_nr, site, gradient.name, gradient.label)
            substitute.instead_of = gradient
            substitute.shape = output.shape

    @measuring
    def _on_gradient(self, gradient: AwaitedGradient, values: tuple[Tensor | None, ...]) -> None:
        gradient.came = True
        value = values[gradient.at]
        of_view = gradient.instead_of
        if of_view is not None and of_view.came:
            return
        tensor = readable_gradient(value)
        if tensor is None:
            return
        if of_view is not None and tensor is value:
            tensor = tensor.reshape(gradient.shape)
        measure = self.sample.measure
        site = gradient.site
        entry = measure(gradient.name, "grad", site, tensor, remark_on(value, site.compiled), gradient.label)
        for site, name, label in (of_view or gradient).shared_with:
            slot = None if entry is None else entry.last_slot
            entry = measure(name, "grad", site, tensor, remark_on(value, site.compiled), label, slot) or entry

    def release(self) -> None:
        if self.sample.collection.training:
            self._hooks.end()


def _identity(output: object) -> _Identity | None:
    """Returns what tells an op's result from any other, without keeping it alive."""
    if type(output) is not Tensor or (node := output.grad_fn) is None:
        return None
    return node._sequence_nr(), output.output_nr, output._version
