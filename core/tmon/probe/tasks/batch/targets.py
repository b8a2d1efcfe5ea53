"""Reads the targets that reach the loss, and the loss of each, from what the graph has saved for backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ...job.cross_entropies import cross_entropies, gathers, is_reduced_by_job, saved, signed
from ...job.loss_graph import Node, input_of, input_shape, maker_of_values, op_of
from ...job.models import Models
from ...job.token_inputs import IGNORED
from ...kernels import readable
from ..inspect.gradient_hooks import GradientHooks


@dataclass(slots=True)
class Targets:
    """The targets of one cross-entropy. The tensors are our own, on the device, and of shape (rows, width)."""

    ids: Tensor  # IGNORED where the loss ignores one.
    losses: Tensor | None  # The negative log-probability of each.
    start: int | None  # The input position whose output predicts column 0. None for a separate sequence.
    classes: int | None = None  # How many the model chooses from.
    # The job reduces the losses itself, so it may mask some. Backward then sets `counted`, where it can be seen.
    is_weighted: bool = False
    counted: Tensor | None = None

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Targets:
        """Returns a copy in which `change` has been applied to each tensor."""
        return replace(
            self,
            ids=change(self.ids),
            losses=None if self.losses is None else change(self.losses),
            counted=None if self.counted is None else change(self.counted),
        )

    def note_counted(self, gradient: Tensor) -> None:
        """Takes the gradient of the unreduced losses, which is 0 for each target that the job has masked."""
        self.counted = (gradient != 0).reshape(self.ids.shape)

    def row_losses(self) -> Tensor | None:
        """Returns the mean loss of each row. It is 0 for a row without targets."""
        if self.losses is None:
            return None
        used = self.ids != IGNORED
        if self.counted is not None:
            used &= self.counted
        return self.losses.where(used, 0).sum(1) / used.sum(1).clamp(min=1)


def targets_in(
    losses: Sequence[Tensor], rows: int, length: int, models: Models, hooks: GradientHooks
) -> Targets | None:
    """Finds the one cross-entropy over a batch of this shape. Call it inside `quiet`, before backward.

    The log-probabilities are already there, so this takes memory only for one number for each target.
    Release `hooks` after backward.
    """
    nodes = cross_entropies(losses)
    read = [each for node in nodes if (each := _read(node, rows, length, models, hooks)) is not None]
    candidates = [each for each in read if each.ids.shape[1] > 1] or read
    return candidates[0] if len(candidates) == 1 else None


def _read(node: Node, rows: int, length: int, models: Models, hooks: GradientHooks) -> Targets | None:
    is_gather = gathers(node)
    target = readable(saved(node, "index" if is_gather else "target", models))
    scores = readable(saved(node, "self", models))
    if target is None or not target.numel() or target.numel() % rows:
        return None
    dim = signed(node._saved_dim) if is_gather else 1
    if is_gather and target.shape[dim] != 1:
        return None
    if target.ndim > 1 and len(target) not in (rows, target.numel()):
        return None
    width = target.numel() // rows
    is_placed, start = _start_of(node, rows, length, width)
    if not is_placed:
        return None
    ignored = IGNORED if is_gather else signed(node._saved_ignore_index)
    ids = target.long().masked_fill(target == ignored, IGNORED).reshape(rows, width)
    targets = Targets(ids, None, start, is_weighted=is_reduced_by_job(node))
    if scores is not None and scores.ndim > 1:
        targets.classes = scores.shape[dim]
        index = (target if is_gather else target.unsqueeze(dim)).long().clamp(0, targets.classes - 1)
        targets.losses = scores.detach().gather(dim, index).float().neg().reshape(rows, width)
    if targets.is_weighted:
        hooks.add(node, 0, targets.note_counted)
    return targets


def _start_of(node: Node, rows: int, length: int, width: int) -> tuple[bool, int | None]:
    """Follows the views between the model's output and the loss, to place the targets in the input's rows.

    Returns whether the targets come row by row, and the input position of the first if they follow the input's.
    """
    softmax = maker_of_values(node)[0]
    last = maker_of_values(softmax)[0] if op_of(softmax) == "LogSoftmax" else softmax
    start = 0
    full_width = width
    has_rows = width in (1, length, length - 1)
    while node is not None and node is not last:
        op = op_of(node)
        shape = input_shape(node) or ()
        if op in ("Index", "IndexSelect", "MaskedSelect", "Cat", "Stack"):
            return width == 1, None
        has_rows |= len(shape) > 2 and shape[0] == rows
        if op == "Slice" and len(shape) == 3 and signed(node._saved_dim) % 3 == 1:
            full_width = shape[1]
            start += slice(signed(node._saved_start or 0), None).indices(full_width)[0]
        node = input_of(node)
    follows_input = width > 1 and full_width in (length, length - 1)
    return has_rows, start if follows_input else None
