"""DeepSpeed's engine, with and without ZeRO."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..hooks.internals import quiet, saved_tensors
from ..hooks.weak import WeakSet, is_in, when_freed
from .adapter import Adapter, Args, Keywords, Loop, Losses, Wrapper

# The engine's method that makes one update, at the end of each round of accumulation.
_STEP_METHOD = "_take_model_step"
_IN_BACKWARD = "_running_engine_backward"
_HIDDEN_GRADIENTS = "DeepSpeed keeps the gradients in flat buffers of its own"
# The nodes that may lie between the root of a backward and the multiplication by the loss scale.
_NODES_AFTER_SCALING = ("MulBackward", "DivBackward", "ToCopyBackward")
_MAX_NODES = 4


class DeepSpeed(Adapter):
    """Takes each update, with its number, learning rate and gradient norm, from the engine."""

    PREPARING = ("initialize_optimizer_states",)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._engine: Callable[[], Any] = lambda: None
        self._engines: WeakSet[Any] = WeakSet()
        self._wrapped: set[type] = set()

    @staticmethod
    def describe(module: nn.Module, classes: set[str]) -> Wrapper | None:
        if not hasattr(type(module), _STEP_METHOD):
            return None
        return Wrapper("module", is_engine=True, hides_gradients=_hides_gradients(module))

    def follow(self, owner: Any) -> bool:
        if not hasattr(type(owner), _STEP_METHOD) or not vars(owner).get("basic_optimizer"):
            return False
        self._engines.add(owner)
        if self._engine() is None:
            self._engine = when_freed(
                owner,
                functools.partial(setattr, self.loop, "driver", None),
                functools.partial(setattr, self.loop, "hidden_gradients", ""),
            )
            self.loop.driver = self
            self.loop.hidden_gradients = _HIDDEN_GRADIENTS if _hides_gradients(owner) else ""
        stepping = next(kind for kind in type(owner).__mro__ if _STEP_METHOD in vars(kind))
        if stepping not in self._wrapped:
            self._wrapped.add(stepping)
            guard = self.loop.guard
            failed = guard(self.loop.listener.update_failed)
            self.loop.hooks.around(
                stepping, _STEP_METHOD, guard(self._before_update), guard(self._after_update), failed
            )
        return True

    def _before_update(self, args: Args, _: Keywords) -> None:
        engine = args[0]
        if not _hides_gradients(engine):
            self.loop.listener.on_gradients()
        groups = getattr(engine.optimizer, "param_groups", None)
        self.loop.listener.before_update(id(engine), groups[0].get("lr") if groups else None)

    def _after_update(self, args: Args, *_: object) -> None:
        engine = args[0]
        skipped = not engine.was_step_applied()
        self.loop.listener.after_update(engine.global_steps, skipped, engine.get_global_grad_norm())

    def drives(self, optimizer: object) -> bool:
        for engine in self._engines:
            own = vars(engine)
            driven = own.get("basic_optimizer"), own.get("optimizer"), _inner_optimizer(engine)
            if is_in(optimizer, driven):
                return True
        return False

    def losses(self, roots: list[Tensor], gradients: Sequence[object]) -> Losses:
        engine = self._engine()
        if engine is None or not vars(engine).get(_IN_BACKWARD):  # The job may have several.
            engine = next((each for each in self._engines if vars(each).get(_IN_BACKWARD)), engine)
        if engine is None:
            return Losses(roots)
        # `engine.backward` divides the loss by the number of micro-batches. `loss.backward` divides the gradients.
        by_engine = vars(engine).get(_IN_BACKWARD, True)
        divisor = 1.0 if by_engine else float(engine.gradient_accumulation_steps())
        scale = _configured_scale(engine)
        # Whether the engine applies its scale depends on its version and its optimizer.
        if scale is None or not any(_is_multiplied(root, scale) for root in roots):
            return Losses(roots, divisor)
        return Losses(roots, divisor * scale, scale)

    @staticmethod
    def values_of(parameter: Tensor) -> Tensor | None:
        """ZeRO-3 empties each parameter, and keeps this rank's part elsewhere, with padding, or on disk."""
        if not hasattr(parameter, "ds_tensor"):
            return parameter
        held: Any = parameter
        shard = held.ds_tensor
        if shard is None or shard.numel() < getattr(shard, "ds_numel", 0):
            return None
        start = torch.distributed.get_rank(getattr(held, "ds_process_group", None)) * shard.numel()
        own: Tensor = shard.detach()[: max(0, held.ds_numel - start)]
        return own

    @staticmethod
    def data_parallel_group(module: nn.Module, parameters: list[Tensor]) -> object:
        return vars(module).get("data_parallel_group")


def _inner_optimizer(engine: Any) -> object:
    return getattr(vars(engine).get("optimizer"), "optimizer", None)


def _hides_gradients(engine: Any) -> bool:
    """Under ZeRO and in half precision, a parameter's `.grad` is absent or is not what gets applied."""
    return _inner_optimizer(engine) is not None


def _configured_scale(engine: Any) -> float | None:
    if not engine.fp16_enabled():
        return None
    scale = getattr(engine.optimizer, "loss_scale", None) or getattr(engine.optimizer, "cur_scale", None)
    return float(scale) if scale else None


def _is_multiplied(root: Tensor, scale: float) -> bool:
    """Returns whether one of the last ops that made the root multiplied it by this Python number."""
    node: Any = root.grad_fn
    for _ in range(_MAX_NODES):
        if node is None or not node.name().startswith(_NODES_AFTER_SCALING):
            return False
        saved = saved_tensors(node) if node.name().startswith("MulBackward") else None
        with quiet():
            if any(
                factor.is_cpu and factor.numel() == 1 and factor.item() == scale for _, factor in saved or ()
            ):
                return True
        node = node.next_functions[0][0]
    return False
