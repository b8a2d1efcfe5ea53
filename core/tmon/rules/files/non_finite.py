"""One finding for all the NaN and Inf in a run's files, led by the best evidence of their origin."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...events import Finding, Metric
from ...formats.diagnostics import FileTensor
from ...formats.metric_names import is_main_objective
from ...names import natural_key, split_name, tensor_kind

_LISTED = 200
_FEW_PARAMETERS = 4  # More than these were spoilt by an update, and are the effect, not the cause.
_PHASES = {"output": "forward", "grad": "backward", "param_grad": "backward"}


class Origin(Finding):
    """Replaces the earlier one of its run even when better evidence names another tensor."""

    @property
    def key(self) -> tuple[str, str, str | None, str]:
        return self.run, self.rule, None, self.variant


class Sighting(NamedTuple):
    """A line of icefall's --inf-check."""

    time: str
    tensor: str
    place: str
    source: str
    line: str


class NonFinite:
    def __init__(self, run: str) -> None:
        self._run = run
        self._sighting: Sighting | None = None
        self._survived = False  # Training went on after the sighting.
        self._scaled = False
        self._logged: dict[str, None] = {}
        self._metric: Metric | None = None
        self._bad: dict[str, tuple[FileTensor, str]] = {}
        self._clean_outputs: set[str] = set()  # The parents of modules whose output is finite.
        self._changed = False

    def see_sighting(self, sighting: Sighting) -> None:
        first = self._sighting
        if (
            first is None
            or "" < sighting.time < first.time  # Another rank's file.
            or (self._is_skipped_step() and self._survived and _phase(sighting.tensor) == "forward")
        ):
            self._sighting, self._survived = sighting, False
        self._changed |= self._sighting is sighting or sighting.tensor not in self._logged
        self._logged[sighting.tensor] = None

    def see_scaled_batch(self) -> None:
        """A batch under a GradScaler has ended with a finite loss."""
        self._changed |= self._sighting is not None and not self._survived
        self._scaled = self._survived = True

    def see_metric(self, metric: Metric) -> None:
        # Other columns hold NaN for "not measured", and Inf for "no best yet".
        if self._metric or metric.value is None or math.isfinite(metric.value):
            return
        if metric.split == "train" and is_main_objective(metric.metric):
            self._metric, self._changed = metric, True

    def see_tensor(self, tensor: FileTensor, source: str) -> None:
        if tensor.non_finite:
            self._bad[tensor.name] = tensor, source
            self._changed = True
        elif _phase(tensor.name) == "forward":
            self._clean_outputs.add(_parent(tensor.name))
            self._changed |= bool(self._bad)

    def changes(self) -> list[Finding]:
        changed, self._changed = self._changed, False
        if changed and self._sighting:
            return [self._from_sighting(self._sighting)]
        if changed and self._bad and not (self._metric and self._only_masks()):
            return [self._from_tensors()]
        if changed and self._metric:
            return [self._from_metric(self._metric)]
        return []

    def _is_skipped_step(self) -> bool:
        return self._scaled and self._sighting is not None and _phase(self._sighting.tensor) == "backward"

    def _only_masks(self) -> bool:
        return all(
            _phase(name) == "forward" and tensor.min == -math.inf and (tensor.max or 0) < math.inf
            for name, (tensor, _) in self._bad.items()
        )

    def _parameters(self) -> list[str]:
        return sorted((name for name in self._bad if name.endswith(".param_value")), key=natural_key)

    def _from_sighting(self, first: Sighting) -> Finding:
        module = split_name(first.tensor)[0]
        message = f"{first.tensor} is the first tensor that the log reports as not finite{first.place}."
        if own := [name for name in self._parameters() if _parent(name) == module]:
            message += f" Its parameter {own[0]} is not finite, which is the likely cause."
        harmless = self._is_skipped_step() and self._survived and not self._bad and not self._metric
        harmless = harmless and all(_phase(name) == "backward" for name in self._logged)
        if harmless:
            message += " Only gradients were hit and training went on, so the GradScaler skipped those steps."
        return self._finding(
            message, first.tensor, first.source, first.line, "warning" if harmless else "error"
        )

    def _from_tensors(self) -> Finding:
        parameters = self._parameters()
        few = len(parameters) <= _FEW_PARAMETERS

        def likelihood(name: str) -> tuple[int, bool, bool, int, str]:
            kind = {"forward": 1, "backward": 3}.get(_phase(name) or "", 0 if few else 2)
            # The origin has finite neighbours that ran before it, and is an overflow before it is a NaN.
            neighbours = _parent(name) in self._clean_outputs
            overflow = self._bad[name][0].max == math.inf
            return kind, not overflow, not neighbours, -name.count("."), natural_key(name)

        name = min(self._bad, key=likelihood)
        source = self._bad[name][1]
        if self._only_masks():
            message = f"{name} holds -inf, as a mask does. No gradient or parameter is affected."
            return self._finding(message, name, source, None, "info")
        if len(self._bad) == 1:
            message = f"{name} holds NaN or Inf."
        elif name in parameters and few:
            message = f"{len(self._bad):,} tensors hold NaN or Inf. The likely origin is {name}."
        else:
            message = (
                f"{len(self._bad):,} tensors hold NaN or Inf. {name} is a guess at the origin: the file "
                "is not in execution order. Run with --inf-check True to be sure."
            )
        return self._finding(message, name, source, None, "error")

    def _from_metric(self, metric: Metric) -> Finding:
        place = ", ".join(
            f"{k} {v}" for k, v in (("epoch", metric.epoch), ("step", metric.step)) if v is not None
        )
        message = (
            f"The train {metric.metric} is {metric.value} at {place}. The log does not say where that began."
        )
        return Origin(
            "non_finite",
            "error",
            message,
            step=metric.step,
            run=self._run,
            source=metric.source,
            details=(metric.text,),
        )

    def _finding(self, message: str, tensor: str, source: str, line: str | None, severity: str) -> Finding:
        others = [name for name in {**self._logged, **self._bad} if name != tensor]
        details = [line] if line else []
        if others:
            details += [f"Also not finite ({len(others):,}):", *others[:_LISTED]]
        if len(others) > _LISTED:
            details.append(f"... and {len(others) - _LISTED:,} more.")
        return Origin(
            "non_finite",
            severity,
            message,
            tensor,
            run=self._run,
            size=len(others) + 1,
            phase=_phase(tensor),
            module=_parent(tensor) if ".param_" in tensor else split_name(tensor)[0],
            source=source,
            exact=False,
            weights_harmed=bool(self._parameters()) if self._bad else None,
            details=tuple(details),
        )


def _phase(tensor: str) -> str | None:
    return _PHASES.get(tensor_kind(tensor))


def _parent(tensor: str) -> str:
    return split_name(tensor)[0].rpartition(".")[0]
