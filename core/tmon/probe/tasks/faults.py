"""Keeps what the tasks know of the job's NaNs and Infs, which are called faults here, and sends it as facts."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...events.declaring import value_class
from ...events.numerics import Harm, NonFinite, Origin, SkippedUpdate
from ..job.models import Held
from ..steps.task import Publisher

if TYPE_CHECKING:
    from .nan.hunt.hunter import Hunter

MAX_NAMES = 20  # Of the parameters or buffers that one fact names.
_MAX_PLACES = 256
# An origin that has been reported this often gets at most one more fact in each interval.
_ALWAYS_SENT = 64
_INTERVAL_S = 1.0


@value_class
class OriginWithScript(Origin):
    """An origin whose op's tensors have been kept. Its script is written only if the value turns out to matter."""

    write_script: Callable[[], str] | None = None


@dataclass(slots=True)
class _Place:
    """What has been sent about one origin."""

    times: int = 0
    sent_at: float = 0.0
    unsent: NonFinite | None = None
    script: str | None = None


class Faults:
    """The state that the checks for NaN and Inf share. Op tracing sets `hunter` for each step."""

    def __init__(self, publisher: Publisher) -> None:
        self.harmed: set[int] = set()  # The ids of trained parameters that are not finite.
        self.masks: set[str] = set()  # The names of tensors that hold infinities on purpose.
        # The step of a fault that has left the weights finite, and whose op is not known.
        self.unexplained_step: int | None = None
        self.hunt_succeeded = False  # A hunt has just found an origin.
        self.hunter: Hunter | None = None
        self.first_step: int | None = None  # The first that was watched.
        self.reported_step: int | None = None  # The step of the latest fault that was not a repeat.
        self._publisher = publisher
        self._places: dict[tuple[object, ...], _Place] = {}

    @property
    def poisoned(self) -> bool:
        """Whether some trained weights are already not finite. Later faults then only follow from that."""
        return bool(self.harmed)

    def report(self, origin: Origin, harm: Harm, step: int, since: int | None = None) -> None:
        """Sends a fact. `since` is the first step on which it may have arisen, where not every step was checked."""
        place = self._place_of(origin, NonFinite)
        is_first = not place.times or bool(harm.parameters or harm.buffers)
        place.times += 1
        times = 1 + (place.unsent.times if place.unsent else 0)
        origin = _for_sending(origin, place, with_script=True)
        since = step if since is None else since
        place.unsent = NonFinite(self._publisher.rank, step, since, origin, harm, times, is_first)
        if is_first:
            self.reported_step = step
        if is_first or place.times <= _ALWAYS_SENT or time.monotonic() > place.sent_at + _INTERVAL_S:
            self._send(place)
            self._publisher.wake()

    def report_skip(self, origin: Origin, step: int, with_script: bool) -> None:
        """Sends the origin of the gradient over which a loss scaler has skipped an update."""
        place = self._place_of(origin, SkippedUpdate)
        place.times += 1
        if place.times <= _ALWAYS_SENT or time.monotonic() > place.sent_at + _INTERVAL_S:
            place.sent_at = time.monotonic()
            self._publisher.put(
                SkippedUpdate(self._publisher.rank, step, _for_sending(origin, place, with_script))
            )

    def flush(self) -> None:
        """Sends the facts that have been held back, so that the counts are complete."""
        for place in list(self._places.values()):
            self._send(place)

    def _send(self, place: _Place) -> None:
        if place.unsent is not None:
            self._publisher.put(place.unsent)
            place.unsent = None
            place.sent_at = time.monotonic()

    def _place_of(self, origin: Origin, fact: type) -> _Place:
        key = fact, origin.cause, origin.phase, origin.op, origin.module, origin.source
        if key not in self._places and len(self._places) >= _MAX_PLACES:
            self._send(self._places.pop(next(iter(self._places))))
        return self._places.setdefault(key, _Place())


def weight_harm(harmed: Sequence[Held] | None, **fields: Any) -> Harm:
    """Returns the harm of a fault after which these weights were bad. None says that the weights were not read."""
    names = tuple(held.name for held in (harmed or ())[:MAX_NAMES])
    return Harm(
        weights_read=harmed is not None, parameter_count=len(harmed or ()), parameters=names, **fields
    )


def _for_sending(origin: Origin, place: _Place, with_script: bool) -> Origin:
    """Returns the origin without the job's tensors. Each place gets at most one script."""
    fields = {field.name: getattr(origin, field.name) for field in dataclasses.fields(Origin)}
    write_script = origin.write_script if isinstance(origin, OriginWithScript) else None
    if with_script and place.script is None and write_script is not None:
        try:
            place.script = write_script()
        except (OSError, ValueError) as error:
            fields["script_error"] = str(error)
    fields["name_count"] = len(origin.names)
    fields["names"] = origin.names[:MAX_NAMES]
    fields["script"] = place.script
    return Origin(**fields)
