"""The rule eval_mode."""

from __future__ import annotations

from ...common.wording import listed
from ...events import Subject, UpdatesInEvalMode
from .inspected import InspectionRule, at

_MAX_STRETCHES = 1000
_EFFECTS = {"Dropout": "Dropout no longer regularises", "BatchNorm": "BatchNorm's statistics are frozen"}


class EvalMode(InspectionRule):
    """A model with Dropout or BatchNorm goes on training in eval mode after its validation."""

    name = "eval_mode"
    settings = {"updates": 10}
    uses = (UpdatesInEvalMode,)
    subjects = (Subject.EVAL_MODE,)

    def __init__(self) -> None:
        super().__init__()
        # For each model, how many updates in eval mode have followed each validation, by the first one's step.
        self._stretches: dict[str, dict[int, int]] = {}

    def judge(self, fact: UpdatesInEvalMode) -> None:
        # Some jobs train in eval mode on purpose, but hardly after they have trained in train mode.
        is_stuck = fact.batches_before_attach is not None or (fact.was_in_train_mode and fact.validated)
        stretches = self._stretches.setdefault(fact.model, {})
        if is_stuck and len(stretches) < _MAX_STRETCHES:
            stretches[fact.first_step] = fact.updates
        # A loop that validates in mid-epoch, and calls train() only as an epoch begins, has such a stretch in each
        # epoch. So after the second, the finding no longer clears.
        recurs = len(stretches) > 1
        if not fact.updates and not recurs:
            self.clear(variant=fact.model)
        updates = sum(stretches.values()) if is_stuck else fact.updates
        if not fact.layers or updates < self.settings["updates"]:
            return
        seen = _seen(fact, is_stuck)
        first = min(stretches) if is_stuck else fact.first_step
        if is_stuck and recurs:
            validations = f"{len(stretches):,} validations{at(fact.source)}"
            seen = f"has gone on training in eval mode after {validations}, first at step {first:,}"
        fix = (
            "Call model.train() after each validation."
            if is_stuck
            else "Unless that is meant, call model.train()."
        )
        self.report(
            f"{fact.model or 'The model'} {seen}:",
            f"{listed(_EFFECTS[layer] for layer in fact.layers)}.",
            fix,
            severity="warning" if is_stuck else "info",
            first=first,
            variant=fact.model,
            source=fact.source,
        )


def _seen(fact: UpdatesInEvalMode, is_stuck: bool) -> str:
    line = at(fact.source)
    since = f"since step {fact.first_step:,}"
    if fact.batches_before_attach is not None:
        batches = fact.batches_before_attach
        return f"is training wholly in eval mode{line}, after only {batches:,} batches in train mode"
    if is_stuck:
        return f"was validated{line}, and has been training wholly in eval mode {since}"
    attach = ", when tmon attached" if fact.attached_late and not fact.was_in_train_mode else ""
    return f"has been training wholly in eval mode{line} {since}{attach}"
