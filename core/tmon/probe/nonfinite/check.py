"""The check on every step: has a NaN or Inf reached the loss, an applied gradient, a weight or a buffer?"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer

from ...names import common_module
from ...rules.job.origin import Harm, Origin
from ...wording import listed
from ..job.models import Held, Model, Models, Site, parameters_of
from ..job.timeline import Timeline
from ..kernels import Batch, all_finite, readable, summarize
from . import graph_search

if TYPE_CHECKING:
    from .hunter import Hunter

# On a CPU only a few small gradients near each model's input are read after backward, since a bad one
# flows that way. One that passes them by still shows in the weights.
_TRIPWIRE_ELEMENTS = 1 << 14
_RETRY_WAITING_EVERY = 1000


class Screen:
    """Which of some tensors hold a NaN or Inf. On a GPU the answer comes later."""

    def __init__(self, values: Iterable[tuple[int, object]]) -> None:
        tensors = [(key, tensor) for key, value in values if (tensor := readable(value)) is not None]
        self.keys = [key for key, _ in tensors]
        self.batch = Batch()
        self._slot = self.batch.finite([tensor for _, tensor in tensors])
        self.batch.seal()

    def bad(self) -> list[int]:
        flags = self.batch.values(self._slot)
        return [key for key, flag in zip(self.keys, flags) if flag] if any(flags) else []


class Scalars:
    """Values of one-element tensors. On a GPU they come later."""

    def __init__(self, values: Iterable[object]) -> None:
        self.batch = Batch()
        tensors = (readable(value) for value in values)
        self._slots = [self.batch.elements(t, 0, 1) for t in tensors if t is not None and t.numel() == 1]
        self.batch.seal()

    def values(self) -> list[float]:
        return [self.batch.values(slot)[0] for slot in self._slots]


def value_of(value: float | Scalars | None) -> float | None:
    return next(iter(value.values()), None) if isinstance(value, Scalars) else value


@dataclass
class Checks:
    """What was checked on one step."""

    timeline: Timeline
    inputs: list[tuple[Site, Tensor]] = field(default_factory=list)
    losses: list[Scalars] = field(default_factory=list)
    terms: list[tuple[str, Scalars | float]] = field(default_factory=list)
    gradients: list[Screen] = field(default_factory=list)
    local: list[Screen] = field(default_factory=list)  # A gradient from before the ranks pooled theirs.
    weights: list[Screen] = field(default_factory=list)
    buffers: list[Screen] = field(default_factory=list)
    loss_origin: Origin | None = None
    gradient_origin: Origin | None = None
    state_origin: Origin | None = None
    gradients_applied: bool = False
    gradients_seen: bool = False  # All of them, and they were finite.

    def batches(self) -> list[Batch]:
        screens = (*self.gradients, *self.local, *self.weights, *self.buffers)
        return [loss.batch for loss in self.losses] + [screen.batch for screen in screens]


class Sentinel:
    def __init__(self, models: Models) -> None:
        self._models = models
        self.poisoned = False  # The weights are already harmed, so all that follows is no news.
        self._known_bad: set[str] = set()  # Masks, and what has been reported.
        self._reported: set[str] = set()  # Parameters.
        self._tripwire: tuple[int, list[Held]] = -1, []
        self._wait_s = 0.0
        self._steps_unwaited = 0

    def baseline(self, model: Model) -> tuple[Origin, Harm] | None:
        """What is non-finite before we have seen a step is a mask, unless it is a NaN or a weight at +Inf."""
        held = [*model.parameters, *model.buffers]
        screen = Screen((i, item.get()) for i, item in enumerate(held))
        screen.batch.wait()
        parameters, buffers = [], []
        for i in screen.bad():
            tensor = readable(held[i].get())
            assert tensor is not None
            summary = summarize(tensor)
            if i < len(model.parameters) and summary.spoilt:
                parameters.append(held[i].name)
                self._reported.add(held[i].name)
                continue
            self._known_bad.add(held[i].name)
            if summary.nan and held[i].key.startswith("running_"):
                buffers.append(f"{held[i].name}.buffer")
        if self.poisoned or not (parameters or buffers):
            return None
        self.poisoned = bool(parameters)
        name = f"{parameters[0]}.param_value" if parameters else buffers[0]
        what = f"{name} was already non-finite when tmon began to watch, so its origin is earlier"
        return Origin(None, what, tensor=name, placed=True), Harm(
            None, parameters=(*parameters,), buffers=(*buffers,)
        )

    def before_backward(
        self, checks: Checks, losses: Sequence[Tensor], hunter: Hunter | None, spare_s: float
    ) -> None:
        scalars = Scalars(loss if loss.numel() == 1 else loss.double().sum() for loss in losses)
        checks.losses.append(scalars)
        if not scalars.batch.ready() and (hunter is not None or self._can_wait(spare_s)):
            began = perf_counter()
            scalars.batch.wait()
            self._wait_s = perf_counter() - began
        news = checks.loss_origin is None and not self.poisoned
        if news and scalars.batch.ready() and not math.isfinite(sum(scalars.values())):
            hunted = hunter.origin_of(losses) if hunter else None
            checks.loss_origin = hunted or graph_search.in_forward(losses, checks.inputs, checks.timeline)
        checks.inputs.clear()

    def _can_wait(self, spare_s: float) -> bool:
        """Waiting for the loss keeps its graph for the search. The wait is measured afresh now and then."""
        self._steps_unwaited += 1
        if self._wait_s <= spare_s or self._steps_unwaited >= _RETRY_WAITING_EVERY:
            self._steps_unwaited = 0
        return self._steps_unwaited == 0

    def after_backward(self, checks: Checks, hunter: Hunter | None) -> None:
        """Now, since clipping spreads a NaN to every gradient."""
        if self.poisoned or checks.loss_origin or checks.gradient_origin:
            return
        held = self._tripwires() if hunter is None and self._weights_would_show_it() else None
        screen = self._screen_gradients(held)
        if hunter is not None:
            screen.batch.wait()
        if not screen.batch.ready():
            checks.gradients.append(screen)
        elif screen.bad():
            self._locate_gradients(checks, screen if held is None else self._screen_gradients(None), hunter)

    def _weights_would_show_it(self) -> bool:
        """torch's own optimizers carry a bad gradient into the weight. One that takes its sign may not."""
        kinds = [type(optimizer) for optimizer in self._models.optimizers]
        return all(kind.__module__.startswith("torch.optim.") and kind.__name__ != "Rprop" for kind in kinds)

    def _tripwires(self) -> list[Held] | None:
        count = sum(len(model.parameters) for model in self._models.all)
        if self._tripwire[0] != count:
            trained = [pair for pair in self._models.parameters() if pair[1].requires_grad]
            chosen = [held for held, tensor in trained if not tensor.is_cpu]
            for model in self._models.all:
                own = [
                    (held, tensor) for held, tensor in trained if held.site.model is model and tensor.is_cpu
                ]
                small = [held for held, tensor in own if tensor.numel() <= _TRIPWIRE_ELEMENTS]
                chosen += dict.fromkeys(
                    [*small[:2], *small[len(small) // 2 :][:1]] or [held for held, _ in own[:1]]
                )
            self._tripwire = count, chosen
        return self._tripwire[1]

    def _screen_gradients(self, chosen: list[Held] | None) -> Screen:
        pairs = self._models.parameters() if chosen is None else ((held, held.get()) for held in chosen)
        return Screen((id(p), _gradient(p)) for _, p in pairs if p is not None)

    def _locate_gradients(self, checks: Checks, screen: Screen, hunter: Hunter | None) -> None:
        screen.batch.wait()
        held = {id(parameter): (item, parameter) for item, parameter in self._models.parameters()}
        bad = {key for key in screen.bad() if key in held}
        if not bad:  # The job has dropped its model since.
            checks.gradient_origin = Origin("backward", "a gradient went non-finite in backward", placed=True)
            return
        hunted = hunter.origin_of([_gradient(held[key][1]) for key in bad]) if hunter else None
        good = [held[key][0].site for key in screen.keys if key in held and key not in bad]
        origin = hunted or graph_search.in_backward([held[key][0].site for key in bad], good, checks.timeline)
        if checks.local and not origin.exact:
            for local in checks.local:
                local.batch.wait()
            if not any(local.bad() for local in checks.local):
                what = (
                    "the gradients were non-finite once the ranks had pooled them, though finite here before"
                )
                origin = Origin("backward", what, placed=True, spread=True)
        checks.gradient_origin = origin

    def after_update(self, checks: Checks, optimizer: Optimizer | None, hunter: Hunter | None) -> None:
        if optimizer is None:
            parameters = [parameter for _, parameter in self._models.parameters()]
        else:
            parameters = parameters_of(optimizer)
        screen = Screen((id(parameter), parameter) for parameter in parameters if parameter.requires_grad)
        checks.weights.append(screen)
        if hunter is not None:
            screen.batch.wait()
        if self.poisoned or not screen.batch.ready():
            return
        harmed = set(self._harmed(screen))
        if not harmed and checks.gradient_origin is None:
            return
        gradients = Screen((id(parameter), _gradient(parameter)) for parameter in parameters)
        gradients.batch.wait()
        checks.gradients_applied |= bool(gradients.bad())
        checks.gradients_seen = bool(gradients.keys) and not gradients.bad()
        if checks.gradients_seen and harmed:
            checks.gradient_origin = None  # The job mended them, so they are not what did the harm.
        if checks.gradients_applied and not (checks.loss_origin or checks.gradient_origin):
            self._locate_gradients(checks, gradients, hunter)
            if (
                checks.gradient_origin
                and not checks.gradient_origin.exact
                and len(gradients.bad()) == len(gradients.keys) > 1
            ):
                what = (
                    "a gradient went non-finite in backward; by the update, perhaps through clipping, all had"
                )
                checks.gradient_origin = Origin(
                    "backward", what, placed=True, spread=checks.gradient_origin.spread
                )
        if hunter is not None and harmed and checks.state_origin is None:
            checks.state_origin = hunter.origin_of([p for p in parameters if id(p) in harmed])

    def _harmed(self, screen: Screen) -> list[int]:
        """The ids of parameters that went bad. One that holds -Inf on purpose counts only for a NaN."""
        bad = screen.bad()
        if not bad or not self._known_bad:
            return bad
        masks = {id(p): readable(p) for held, p in self._models.parameters() if held.name in self._known_bad}
        return [key for key in bad if (mask := masks.get(key)) is None or summarize(mask).nan]

    def at_end(self, checks: Checks, hunter: Hunter | None) -> None:
        checks.inputs.clear()
        held = [
            item for model in self._models.all for item in model.buffers if item.name not in self._known_bad
        ]
        floats = [(item, t) for item in held if (t := item.get()) is not None and t.is_floating_point()]
        if not floats:
            return
        screen = Screen((id(item), tensor) for item, tensor in floats)
        checks.buffers.append(screen)
        if hunter is not None and checks.state_origin is None:
            screen.batch.wait()
            checks.state_origin = hunter.origin_of([t for item, t in floats if id(item) in screen.bad()])

    def verdict(self, checks: Checks, skipped: bool) -> tuple[float | None, Origin | None, Harm]:
        """Once every batch is ready: the loss, where things went wrong, and what that reached."""
        losses = [value for scalars in checks.losses for value in scalars.values()]
        loss = sum(losses) if losses else None
        parameters = self._names([key for screen in checks.weights for key in self._harmed(screen)])
        buffers = self._bad_buffers([key for screen in checks.buffers for key in screen.bad()])
        if self.poisoned:
            self.poisoned = bool(parameters) or not checks.weights
            return loss, None, Harm()
        self.poisoned = bool(parameters)
        for screen in checks.gradients:
            if checks.gradient_origin is None and screen.bad():
                self._locate_gradients(checks, screen, None)
        harm = Harm(
            loss=None if loss is None else not math.isfinite(loss),
            terms=tuple(
                dict.fromkeys(name for name, term in checks.terms if not math.isfinite(value_of(term) or 0.0))
            ),
            gradients=checks.gradients_applied and not skipped,
            parameters=parameters,
            buffers=tuple(f"{held.name}.buffer" for held in buffers),
        )
        return loss, self._origin(checks, harm, buffers), harm

    def of_sample(self, bad: list[str], explained: bool) -> tuple[Origin, Harm] | None:
        """Parameters that no optimizer updates, such as an average's, are seen only when they are sampled."""
        news = tuple(name for name in bad if name not in self._reported)
        self._reported.update(bad)
        if not news or explained or self.poisoned:
            return None
        what = f"by this step, something other than an optimizer had made {listed(news, 2)} non-finite"
        return Origin(None, what, tensor=f"{news[0]}.param_value", placed=True), Harm(
            loss=None, parameters=news
        )

    def _origin(self, checks: Checks, harm: Harm, buffers: list[Held]) -> Origin | None:
        if harm.loss:
            late = "a NaN or Inf arose in the data or the forward pass, whose graph was gone before the device told us"
            return checks.loss_origin or Origin("forward", late, placed=True)
        if checks.gradient_origin is not None and (harm.parameters or harm.gradients or not harm):
            if harm.loss is None and not checks.gradient_origin.exact:
                what = (
                    "a NaN or Inf arose before the update, in a step whose loss never passed through backward"
                )
                return Origin(None, what, placed=True)
            return checks.gradient_origin
        if harm.parameters:
            name = f"{harm.parameters[0]}.param_value"
            module = common_module(parameter.rpartition(".")[0] for parameter in harm.parameters)
            if checks.state_origin is not None:
                checks.state_origin.tensor, checks.state_origin.module = name, module
                return checks.state_origin
            what = f"the optimizer's update made {listed(harm.parameters, 2)} non-finite"
            if not (checks.gradients_seen or checks.gradients):
                what += ", or a gradient did that was cleared before we could look"
            return Origin("optimizer", what, module=module, tensor=name, placed=True)
        if buffers:
            origin = checks.state_origin or Origin(
                "forward",
                f"{buffers[0].site.name} made a NaN or Inf that the loss does not show",
                module=buffers[0].site.name,
                placed=True,
            )
            origin.tensor = harm.buffers[0]
            return origin
        return None

    def _names(self, ids: list[int]) -> tuple[str, ...]:
        if not ids:
            return ()
        names = {id(parameter): held.name for held, parameter in self._models.parameters()}
        return tuple(names.get(key, "<outside any module>") for key in dict.fromkeys(ids))

    def _bad_buffers(self, ids: list[int]) -> list[Held]:
        found = []
        for held in (item for model in self._models.all for item in model.buffers if ids):
            tensor = readable(held.get()) if id(held) in ids and held.name not in self._known_bad else None
            if tensor is not None:
                self._known_bad.add(held.name)
                summary = summarize(tensor)
                if summary.spoilt or all_finite(tensor):  # -Inf alone is a mask.
                    found.append(held)
        return found


def _gradient(parameter: Tensor) -> Tensor | None:
    grad = parameter.grad if parameter.is_leaf else None
    return grad._values() if grad is not None and grad.is_sparse else grad
