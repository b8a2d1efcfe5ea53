"""The findings of one rank, launch or logged run, as the rules raise, refresh and clear them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..events import SEVERITIES, Finding
from ..feed.request import Ignore

Key = tuple[str, str | None, str]  # The rule, the tensor and the variant.

# What a run shows when its weights do not move, and when they move wildly.
SIGNS_OF_NO_PROGRESS = ("not_learning", "weight_stuck", "zero_gradient", "updates_lost")
SIGNS_OF_INSTABILITY = (
    "diverging",
    "loss_spike",
    "grad_spike",
    "update_too_large",
    "dead_units",
    "saturated",
)
# What instability leaves behind. Adam remembers the huge gradients, so its later updates round away.
LASTING_DAMAGE = ("dead_units", "saturated", "weight_stuck", "zero_gradient")

# Other views of a model that learns nothing. A bug that explains not_learning explains these too.
_WITH_NOT_LEARNING = ("vanishing_grad", "constant_output")
_TREND_POINTS = 16
_MAX_ANNOTATIONS = 1024
# The fields that are sorted or drawn, where a wrong type from a user's rule would fail far from that rule.
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("step", "first", "last_step"), int | None),
    **dict.fromkeys(("tensor", "source"), str | None),
    **dict.fromkeys(("count", "total", "worst", "limit"), int | float | None),
    **dict.fromkeys(("size", "point"), int | float),
    "cause": str,
    "details": tuple,
}


@dataclass(slots=True)
class _Cause:
    """A warning that accounts for the findings of other rules."""

    explains: Collection[str]
    gathers: Collection[str]
    effects: dict[str, str] = field(default_factory=dict)  # What each of those rules saw.


class _Annotation(NamedTuple):
    """What has been learnt about the step on which a finding began."""

    sentence: str
    details: tuple[str, ...]
    fields: Mapping[str, Any]


class Ledger:
    """Holds the latest version of each finding, and remembers which have changed.

    A warning that another warning explains is folded into that one, so that the user sees one finding for one cause.
    """

    def __init__(self, ignores: Sequence[Ignore] = ()) -> None:
        self.findings: dict[Key, Finding] = {}  # As their rules gave them.
        self._ignores = ignores
        self._causes: dict[Key, _Cause] = {}
        self._headings: dict[Key, str] = {}
        self._annotations: dict[tuple[str, int | None], _Annotation] = {}
        self._changed: dict[Key, None] = {}

    def report(
        self,
        key: Key,
        severity: str,
        words: tuple[str, str, str],
        explains: Collection[str],
        gathers: Collection[str],
        fields: dict[str, Any],
    ) -> None:
        """Raises or refreshes a finding. `Rule.report` describes the arguments."""
        rule, tensor, _ = key
        if severity not in SEVERITIES:
            raise ValueError(f"severity must be one of {', '.join(SEVERITIES)}, not {severity!r}")
        _check_types({"tensor": tensor, **fields})
        if any(ignore.covers(rule, tensor) for ignore in self._ignores):
            return
        if severity == "warning" and any(rule in cause.effects for cause in self._causes.values()):
            return
        self.findings[key] = self._made(key, severity, words, fields)
        self._changed[key] = None
        if severity != "warning":
            self._causes.pop(key, None)
        elif (explains or gathers) and key not in self._causes:
            if "not_learning" in explains:
                explains = (*explains, *_WITH_NOT_LEARNING)
            self._causes[key] = _Cause(explains, gathers)
            for other in [each for each in self.findings if each[0] in explains or each[0] in gathers]:
                self._place(other)
        self._place(key)

    def _made(self, key: Key, severity: str, words: tuple[str, str, str], fields: dict[str, Any]) -> Finding:
        known = self.findings.get(key)
        step = fields.pop("step")
        has_changed_state = known is not None and (known.cleared or known.severity != severity)
        begins_again = has_changed_state and "first" in fields
        first = fields.pop("first", step)
        if known is not None and known.step is not None and not begins_again:
            first = known.step
        if "point" in fields:
            trend = known.trend if known else ()
            fields["trend"] = (*trend, fields.pop("point"))[-_TREND_POINTS:]
        fields.setdefault("last_step", step)
        seen, effect, fix = words
        message = " ".join(part for part in words if part) or f"{key[0]} was found."
        if seen.endswith((":", ",", ";")):
            seen = f"{seen[:-1]}."
            effect = effect[:1].upper() + effect[1:]
        return Finding(
            key[0],
            severity,
            message,
            key[1],
            first,
            variant=key[2],
            seen=seen,
            effect=effect,
            fix=fix,
            **fields,
        )

    def clear(self, key: Key, step: int | None) -> None:
        """Notes that a condition has stopped holding. Its row stays, as information."""
        known = self.findings.get(key)
        if known is None or known.cleared or known.unchecked:
            return
        opening = "Cleared. Before that:" if step is None else f"Cleared at step {step:,}. Before that:"
        self._causes.pop(key, None)
        self._changed[key] = None
        self.findings[key] = dataclasses.replace(
            known,
            severity="info",
            cleared=True,
            message=f"{opening} {known.message}",
            seen=f"{opening} {known.seen}",
            count=None if known.count is None else 0,
            trend=(*known.trend, 0.0)[-_TREND_POINTS:] if known.trend else (),
            channels=(),
            size=0.0,
        )

    def withdraw(self, key: Key) -> None:
        """Removes a finding that does not apply at all."""
        if self.findings.pop(key, None) is not None:
            self._causes.pop(key, None)
            self._headings.pop(key, None)
            self._changed[key] = None

    def annotate(
        self,
        rules: Collection[str],
        step: int,
        sentence: str,
        details: tuple[str, ...],
        fields: Mapping[str, Any],
    ) -> None:
        """Adds to the findings of these rules that began on this step, now and later.

        A second call for the same step replaces only what it gives.
        """
        for rule in rules:
            earlier = self._annotations.get((rule, step), _Annotation("", (), {}))
            self._annotations[rule, step] = _Annotation(
                sentence or earlier.sentence, details or earlier.details, {**earlier.fields, **fields}
            )
        for key, finding in self.findings.items():
            if finding.step == step and finding.rule in rules:
                self._changed[key] = None
        if len(self._annotations) > _MAX_ANNOTATIONS:
            used = {(finding.rule, finding.step) for finding in self.findings.values()}
            for old in list(self._annotations)[: _MAX_ANNOTATIONS // 2]:
                if old not in used:
                    del self._annotations[old]

    def _place(self, key: Key) -> None:
        """Folds a finding that still holds into its cause, or puts a warning under its cause's heading."""
        finding = self.findings.get(key)
        self._headings.pop(key, None)
        if finding is None or finding.severity == "error" or finding.cleared or finding.unchecked:
            return
        for other, cause in list(self._causes.items()):
            if other == key or (finding.severity == "info" and finding.rule not in cause.explains):
                continue
            came_later = finding.tensor is None and (finding.step or 0) >= (self.findings[other].step or 0)
            if finding.rule in cause.explains or (came_later and finding.rule in cause.gathers):
                self._fold(key, other)
                return
            if finding.rule in cause.gathers:
                self._headings[key] = self.findings[other].cause
                self._changed[key] = None

    def _fold(self, key: Key, into: Key) -> None:
        """Makes one finding a detail of another. Only what it saw is kept, since the rest guesses at the cause."""
        effects = self._causes[into].effects
        effects.setdefault(key[0], self.findings[key].seen)
        if key in self._causes:
            effects.update(self._causes[key].effects)
        self.withdraw(key)
        self._changed[into] = None

    def take_changed(self) -> list[tuple[Key, Finding | None]]:
        """The findings that have changed since the last call, as they are shown. None stands for a withdrawn one."""
        changed = list(self._changed)
        self._changed.clear()
        return [(key, self._shown(key) if key in self.findings else None) for key in changed]

    def _shown(self, key: Key) -> Finding:
        finding = self.findings[key]
        changes: dict[str, Any] = {}
        details = finding.details
        if key in self._headings:
            changes["cause"] = self._headings[key]
        if key in self._causes:
            effects = self._causes[key].effects
            details += tuple(f"It follows from this ({rule}): {seen}" for rule, seen in effects.items())
        annotation = self._annotations.get((finding.rule, finding.step))
        if annotation is not None:
            changes.update(annotation.fields, message=f"{finding.message} {annotation.sentence}".rstrip())
            details += annotation.details
        return dataclasses.replace(finding, details=details, **changes)


def _check_types(fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if name in _TYPES and not isinstance(value, _TYPES[name]):
            expected = getattr(_TYPES[name], "__name__", _TYPES[name])
            raise TypeError(f"`{name}` must be {expected}, not {type(value).__name__}")
