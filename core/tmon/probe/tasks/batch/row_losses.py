"""Works out the loss of each row or token, where no cross-entropy in the graph gives it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...hooks.structure import items_in
from ...job.cross_entropies import saved
from ...job.loss_graph import Function, loss_graph, op_of
from ...job.models import Models
from ...job.token_inputs import IGNORED, TokenInputs, TokenModel
from ...kernels import readable
from .targets import Targets

# The most elements of which a float32 copy is made at once, which is 16 MB.
_MAX_ELEMENTS = 1 << 22

_ELEMENT_WISE: dict[str, Callable[..., Tensor]] = {
    "MseLoss": F.mse_loss,
    "SmoothL1Loss": F.smooth_l1_loss,
    "HuberLoss": F.huber_loss,
    "BinaryCrossEntropyWithLogits": F.binary_cross_entropy_with_logits,
}
_SETTINGS = ("beta", "delta", "pos_weight", "weight")


def element_wise_losses(losses: Sequence[Tensor], rows: int, models: Models) -> Tensor | None:
    """Returns the mean of each row, if the graph has just one loss function, and that compares element by element."""
    terms = loss_graph(losses).terms
    if len(terms) != 1 or terms[0].weighted or terms[0].chosen_from:
        return None
    node = terms[0].node
    function = _ELEMENT_WISE.get(op_of(node))
    is_of_difference = terms[0].function in (Function.ABSOLUTE, Function.SQUARED)
    given = readable(saved(node, "self", models)) if function or is_of_difference else None
    if given is None or not given.ndim or len(given) != rows or not 0 < given.numel() <= _MAX_ELEMENTS:
        return None
    given = given.detach().float()
    if function is None:
        exponent = getattr(node, "_saved_exponent", 1)
        each = given.abs() ** exponent if isinstance(exponent, int | float) else None
    else:
        target = readable(saved(node, "target", models))
        if target is None or target.shape != given.shape:
            return None
        settings = {name: getattr(node, f"_saved_{name}", None) for name in _SETTINGS}
        settings = {name: value for name, value in settings.items() if value is not None}
        each = function(given, target.detach().float(), reduction="none", **settings)
    return None if each is None else each.reshape(rows, -1).mean(1)


def targets_in_output(
    model: TokenModel, inputs: TokenInputs, output: object, reads_logits: bool
) -> Targets | None:
    """Pairs the labels of a Transformers model with the `log_probs` or the `logits` that it has returned."""
    labels = inputs.labels
    if labels is None or not model.shifts_labels:
        return None
    fields = dict(items_in(output))
    ids = labels if model.is_encoder_decoder or inputs.labels_are_shifted else labels[:, 1:]
    log_probs = readable(fields.get("log_probs"))
    if log_probs is not None and (log_probs.shape, log_probs.device) == (ids.shape, ids.device):
        return Targets(ids.clone(), log_probs.detach().float().neg(), 0)
    logits = readable(fields.get("logits")) if reads_logits else None
    is_causal = model.special.mask is None or model.is_encoder_decoder
    if logits is None or logits.ndim != 3 or logits.shape[:2] != labels.shape:
        return None
    if not is_causal or logits.device != ids.device:
        return None
    return Targets(ids.clone(), _token_losses(logits.detach(), ids), 0, logits.shape[2])


def _token_losses(logits: Tensor, ids: Tensor) -> Tensor:
    """Returns each target's cross-entropy. It takes a few positions at a time, since logits can take gigabytes."""
    losses = torch.empty(ids.shape, dtype=torch.float32, device=logits.device)
    index = ids.long().clamp(0, logits.shape[2] - 1).unsqueeze(2)
    size = max(1, _MAX_ELEMENTS // logits.shape[2])
    for row in range(len(ids)):
        for start in range(0, ids.shape[1], size):
            span = slice(start, min(start + size, ids.shape[1]))
            part = logits[row, span].float()
            losses[row, span] = part.logsumexp(1) - part.gather(1, index[row, span]).squeeze(1)
    return losses.masked_fill_(ids == IGNORED, 0)
