"""Follows GradScaler and its subclasses: what they multiply the loss by, and which steps they skip."""

from __future__ import annotations

from threading import get_ident
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..frameworks.adapter import Args, Keywords, Losses
from ..hooks.guard import Guard
from ..hooks.hooks import Hooks, Patch
from ..hooks.structure import tensors_in

# The key under which a scaled loss's node keeps the loss. So the loss lives exactly as long as its graph does.
_UNSCALED = "tmon_unscaled_loss"


class ScalerListener(Protocol):
    """Is told of a scaler's part in an update, on whichever thread that happens."""

    def before_unscaling(self, optimizer: Optimizer) -> None: ...

    def before_scaler_step(self) -> None: ...

    def after_scaler_step(self, optimizer: Optimizer) -> None: ...


class Scalers:
    """Wraps the methods of loss scalers.

    Every step needs the wrapper on `scale`, a scaled step needs that on `step`, and only tasks need `unscale_`.
    A subclass may override any method without calling the base's, so each class's own are wrapped.
    """

    def __init__(self, hooks: Hooks, guard: Guard, listener: ScalerListener) -> None:
        # By thread: the scale, if a loss has been scaled since the last backward. The scaler changes it in place.
        self.scales: dict[int, Tensor] = {}
        self._hooks = hooks
        self._guard = guard
        self._listener = listener
        self._wrapped: set[type] = set()
        self._unscaling: list[Patch] = []
        self._stepping: list[Patch] = []

    def start(self) -> None:
        self._wrap_classes(torch.amp.GradScaler)
        self._hooks.around(torch.amp.GradScaler, "__init__", self._guard(self._on_construction), None)

    def wrap_steps(self, unscaling: bool, stepping: bool) -> None:
        """Puts the wrappers of `unscale_` and of `step` on, as they are at first, or takes them off."""
        for patch in self._unscaling:
            patch.switch(unscaling)
        for patch in self._stepping:
            patch.switch(stepping)

    def _on_construction(self, *_: object) -> None:
        self._wrap_classes(torch.amp.GradScaler)

    def _wrap_classes(self, kind: type[Any]) -> None:
        guard = self._guard
        own = () if kind in self._wrapped else vars(kind)
        self._wrapped.add(kind)
        if "scale" in own:
            self._hooks.around(kind, "scale", None, guard(self._after_scale))
        if "step" in own:
            self._stepping.append(
                self._hooks.around(kind, "step", guard(self._before_step), guard(self._after_step))
            )
        if "unscale_" in own:
            self._unscaling.append(self._hooks.around(kind, "unscale_", guard(self._before_unscale), None))
        for subclass in kind.__subclasses__():
            self._wrap_classes(subclass)

    def _after_scale(self, args: Args, keywords: Keywords, result: object) -> None:
        scale = getattr(args[0], "_scale", None)
        if scale is None or not args[0]._enabled:
            return
        self.scales[get_ident()] = scale
        if isinstance(result, Tensor) and len(args) == 2:
            pairs = [(result, args[1])]
        else:
            pairs = [
                (new, old) for (_, new), (_, old) in zip(tensors_in(result), tensors_in(args[1:] or keywords))
            ]
        for scaled, loss in pairs:
            node = scaled.grad_fn
            if node is not None and node is not loss.grad_fn:
                node.metadata[_UNSCALED] = loss  # type: ignore[index]

    def losses(self, roots: list[Tensor]) -> Losses | None:
        """Finds the losses that the roots of a backward were scaled from. None if no scaler has scaled any."""
        scale = self.scales.pop(get_ident(), None)
        if scale is None:
            return None
        losses = []
        for root in roots:
            node: Any = root.grad_fn
            loss = None if node is None else node.metadata.get(_UNSCALED)
            if loss is None:  # The job has done more to the scaled loss.
                return Losses(roots, scale, scale)
            losses.append(loss)
        return Losses(losses, None, scale)  # A scaled loss can overflow where the loss does not.

    def _before_unscale(self, args: Args, keywords: Keywords) -> None:
        self._listener.before_unscaling(args[1] if len(args) > 1 else keywords["optimizer"])

    def _before_step(self, *_: object) -> None:
        self.scales.pop(get_ident(), None)
        self._listener.before_scaler_step()

    def _after_step(self, args: Args, keywords: Keywords, _: object) -> None:
        self._listener.after_scaler_step(args[1] if len(args) > 1 else keywords["optimizer"])
