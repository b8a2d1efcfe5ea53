"""The rule non_finite, for checkpoints and TensorBoard's histograms."""

from __future__ import annotations

from typing import Any

from ...common.names import split_name
from ...common.wording import listed
from ...events import SEVERITIES
from ...events.file_facts import CheckpointScanned, NonFiniteHistogram, StoredNonFinite, StoredRole
from ..base import Rule, Scope

_MAX_ONE_BY_ONE = 8
_MAX_LISTED = 200
# The severity, and the end of the sentence.
_VERDICTS = {
    StoredRole.WEIGHT: ("error", "so use an earlier checkpoint."),
    StoredRole.OPTIMIZER: (
        "error",
        "so a run that resumes with this optimizer state will get NaN in its weights.",
    ),
    StoredRole.OTHER: ("warning", "though it is no weight."),
    StoredRole.MASK: ("info", "as a mask does."),
}


def also_not_finite(names: list[str]) -> tuple[str, ...]:
    """The lines of a finding's details that list further tensors."""
    if not names:
        return ()
    more = [f"... and {len(names) - _MAX_LISTED:,} more."] if len(names) > _MAX_LISTED else []
    return f"Also not finite ({len(names):,}):", *names[:_MAX_LISTED], *more


class NonFiniteCheckpoint(Rule):
    """A checkpoint holds NaN or Inf. Each tensor gets a finding, and where there are many, one stands for all."""

    name = "non_finite"
    severity = "error"
    scope = Scope.FILES
    needs = (CheckpointScanned,)

    def on_fact(self, fact: CheckpointScanned) -> None:
        for severity in SEVERITIES:
            tensors = [each for each in fact.non_finite if _VERDICTS[each.role][0] == severity]
            if len(tensors) <= _MAX_ONE_BY_ONE:
                for tensor in tensors:
                    self._report(tensor, "")
                continue
            worst = max(tensors, key=_size)  # It is a weight, if any of them is.
            others = also_not_finite([each.name for each in tensors if each is not worst])
            opening = f"{len(tensors):,} of {fact.tensor_count:,} tensors hold NaN or Inf. "
            self._report(worst, opening, details=others)

    def _report(self, tensor: StoredNonFinite, opening: str, **fields: Any) -> None:
        summary = tensor.summary
        counts = {"NaN": summary.nan, "+Inf": summary.pos_inf, "-Inf": summary.neg_inf}
        flaws = listed(f"{count:,} {kind}" for kind, count in counts.items() if count)
        severity, effect = _VERDICTS[tensor.role]
        self.report(
            f"{opening}{tensor.name} holds {flaws} in {summary.total:,} values,",
            effect,
            severity=severity,
            tensor=tensor.name,
            size=_size(tensor),
            count=summary.non_finite,
            total=summary.total,
            module=split_name(tensor.name)[0].rpartition(".")[0] if _is_of_the_model(tensor) else None,
            weights_harmed=tensor.role is StoredRole.WEIGHT,
            **fields,
        )


def _is_of_the_model(tensor: StoredNonFinite) -> bool:
    return tensor.role in (StoredRole.WEIGHT, StoredRole.MASK)


def _size(tensor: StoredNonFinite) -> float:
    share = tensor.summary.non_finite / tensor.summary.total
    return 1 + share if _is_of_the_model(tensor) else share


class NonFiniteHistograms(Rule):
    """A TensorBoard histogram holds NaN or Inf."""

    name = "non_finite"
    severity = "error"
    scope = Scope.FILES
    uses = (NonFiniteHistogram,)

    def on_fact(self, fact: NonFiniteHistogram) -> None:
        self.report(
            f"The histogram of {fact.tensor} holds NaN or Inf at step {fact.step:,}.",
            "" if fact.lasts else "Its last one does not.",
            severity="error" if fact.lasts else "warning",
            tensor=fact.tensor,
            first=fact.step,
            source=fact.path,
        )
