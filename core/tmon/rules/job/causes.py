"""Keeps one cause to one finding, and adds to a finding what is learnt of its step afterwards."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ...events import Finding
from ..ledger import Key, Ledger

# What a run shows when its weights do not move, and when they move wildly.
STANDSTILL = ("not_learning", "weight_stuck", "vanishing_grad")
UPHEAVAL = ("diverging", "loss_spike", "grad_spike", "update_too_large", "dead_units", "saturated")
# What is left afterwards. Adam remembers the huge gradients, so its later updates round away.
WRECKAGE = ("dead_units", "saturated", "vanishing_grad", "weight_stuck")

# The findings that are about the batch of their first step.
_OF_ONE_BATCH = ("non_finite", "loss_spike", "grad_spike")
_MOST_BATCHES = 256


@dataclass(slots=True)
class _Cause:
    """A warning that accounts for the findings of other rules."""

    explains: Collection[str]
    gathers: Collection[str]
    effects: dict[str, str] = field(default_factory=dict)  # By each rule, one of its messages.


class CausalLedger(Ledger):
    """`report` takes two more fields, each a collection of rules, which hold while the finding is a warning.

    The warnings of the rules that it `explains` become its details. Those of the rules that it `gathers` keep
    their rows, under its `cause`, if they name a tensor or came first.
    """

    def __init__(self) -> None:
        super().__init__()
        self.undescribed: set[int] = set()  # Steps whose batch a finding is, or may soon be, about.
        self._causes: dict[Key, _Cause] = {}
        self._batches: dict[int, tuple[str, tuple[str, ...]]] = {}
        self._plain: dict[Key, Finding] = {}  # As their rules gave them, of those that we add to.

    def report(
        self, rule: str, severity: str, tensor: str | None, step: int | None, message: str, **fields: Any
    ) -> None:
        key = rule, tensor, fields.get("variant", "")
        explains, gathers = fields.pop("explains", ()), fields.pop("gathers", ())
        if severity == "warning" and any(rule in cause.effects for cause in self._causes.values()):
            return
        super().report(rule, severity, tensor, step, message, **fields)
        finding = self.findings.get(key)
        if finding is None or not (self._causes or explains or gathers or rule in _OF_ONE_BATCH):
            return
        self._plain[key] = finding
        if rule in _OF_ONE_BATCH and finding.step is not None and finding.step not in self._batches:
            self.undescribed.add(finding.step)
        if severity != "warning":
            self._causes.pop(key, None)
        elif (explains or gathers) and key not in self._causes:
            self._causes[key] = _Cause(explains, gathers)
            for other in [each for each in self.findings if each[0] in (*explains, *gathers)]:
                self._settle(other)
        self._settle(key)

    def describe_batch(self, step: int, sentence: str, details: tuple[str, ...]) -> None:
        """Adds a description of a step's batch to the findings about that step, now and later."""
        self._batches[step] = sentence, details
        if len(self._batches) > _MOST_BATCHES:
            del self._batches[next(iter(self._batches))]
        for key, finding in list(self.findings.items()):
            if key[0] in _OF_ONE_BATCH and finding.step == step:
                self._settle(key)

    def clear(self, rule: str, tensor: str | None, step: int, variant: str = "") -> None:
        self._forget((rule, tensor, variant))
        super().clear(rule, tensor, step, variant)

    def withdraw(self, rule: str, tensor: str | None, variant: str = "") -> None:
        self._forget((rule, tensor, variant))
        super().withdraw(rule, tensor, variant)

    def _forget(self, key: Key) -> None:
        self._causes.pop(key, None)
        self._plain.pop(key, None)

    def _settle(self, key: Key) -> None:
        """Folds a finding into its cause, or rewrites it with all that is to be added."""
        if key not in self.findings or self.findings[key].cleared:
            return
        finding = self._plain.setdefault(key, self.findings[key])
        message, details, heading = finding.message, finding.details, finding.cause
        for other, cause in list(self._causes.items()) if finding.severity == "warning" else ():
            later = finding.tensor is None and (finding.step or 0) > (self.findings[other].step or 0)
            if finding.rule in cause.explains or (later and finding.rule in cause.gathers):
                self._fold(key, other)
                return
            if finding.rule in cause.gathers:
                heading = self.findings[other].cause
        if key in self._causes:
            effects = self._causes[key].effects
            details += tuple(f"It follows from this ({rule}): {seen}" for rule, seen in effects.items())
        if finding.rule in _OF_ONE_BATCH and finding.step in self._batches:
            sentence, lines = self._batches[finding.step]
            message, details = f"{message} {sentence}".rstrip(), details + lines
        self.findings[key] = dataclasses.replace(finding, message=message, details=details, cause=heading)
        self._changed.add(key)

    def _fold(self, key: Key, into: Key) -> None:
        """Makes one finding a detail of another.

        Only the first sentence is kept, which says what was seen. The rest guesses at the cause.
        """
        own, effects = self._causes.get(key), self._causes[into].effects
        news = {
            key[0]: self._plain[key].message.split(". ")[0].rstrip(".") + ".",
            **(own.effects if own else {}),
        }
        self.withdraw(*key)
        if not news.keys() <= effects.keys():
            effects.update(news)
            self._settle(into)
