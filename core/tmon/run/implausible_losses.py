"""Detects logged losses that cannot rank checkpoints: placeholders of 0, and the losses of policy gradients."""

from __future__ import annotations

from collections.abc import Sequence

_NEARLY_ZERO = 0.01
_WINDOW = 50


def has_isolated_zero(losses: Sequence[float | None]) -> bool:
    """Whether a loss is exactly 0 somewhere, and is otherwise never near 0."""
    return 0 in losses and not any(loss and loss < _NEARLY_ZERO for loss in losses)


def without_placeholders(losses: Sequence[float | None]) -> Sequence[float | None]:
    """Puts None for an isolated 0 that comes again. Scripts print 0 for a loss that they did not measure."""
    if losses.count(0) < 2 or not has_isolated_zero(losses):
        return losses
    return [loss or None for loss in losses]


def scatters_about_zero(losses: Sequence[float | None]) -> bool:
    """Whether a loss has both signs at its start and at its end, as a policy gradient's has however well it does."""
    count = min(len(losses) // 2, _WINDOW)
    return _has_both_signs(losses[:count]) and _has_both_signs(losses[-count:])


def _has_both_signs(losses: Sequence[float | None]) -> bool:
    return any(loss and loss < 0 for loss in losses) and any(loss and loss > 0 for loss in losses)
