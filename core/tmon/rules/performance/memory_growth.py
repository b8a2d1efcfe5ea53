"""The rule memory_growth."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from ...common.wording import long_time, size
from ...events import Holder, MemorySurvey
from ..base import DONE, Coverage, Rule, StepRow
from .memory_floors import RISES, WINDOW_STEPS, Floor, Floors, Rise

_HOST = "host"
_DEVICE = "device"
_MANY_OBJECTS = 200
_IN_WORKERS = (
    "It grows in the DataLoader's workers.",
    "The dataset may keep what it loads, or be a large Python list, whose pages each worker copies as it reads "
    "them: keep that in an array.",
)


class _Room(NamedTuple):
    """How far one kind of memory can still grow, as a survey found it."""

    nbytes: float
    used_bytes: int
    device: str = ""  # Of several, the one that will be full first.


class MemoryGrowth(Rule):
    """The host's or the GPUs' memory rises steadily."""

    name = "memory_growth"
    settings = {"bytes": 100_000_000}
    uses = (MemorySurvey,)
    kind = "memory"
    waiting = f"Memory that grows takes {WINDOW_STEPS * (RISES + 1)} steps to judge."

    def __init__(self) -> None:
        self._floors = {place: Floors(self.settings["bytes"]) for place in (_HOST, _DEVICE)}
        self._starts: dict[str, Floor] = {}  # Of the rises that have been reported.
        self._surveys: deque[MemorySurvey] = deque(maxlen=2)
        self._unread_steps: int | None = 0  # None once a step has had its memory read.

    def coverage(self) -> Coverage:
        if any(floors.windows > RISES for floors in self._floors.values()):
            return DONE
        if (self._unread_steps or 0) > WINDOW_STEPS:
            return Coverage("blind", "The job's memory cannot be read from /proc.")
        return Coverage("pending", self.waiting)

    def on_fact(self, fact: MemorySurvey) -> None:
        self._surveys.append(fact)

    def on_step(self, step: StepRow) -> None:
        if self._unread_steps is not None:
            is_read = step.held_bytes is not None or step.device_memory_bytes is not None
            self._unread_steps = None if is_read else self._unread_steps + 1
        input_size = step.input_size or 0
        floor = self._floors[_HOST].add(
            step.step, step.time, step.held_bytes, step.workers_bytes or 0, input_size
        )
        if floor is not None:
            self._judge(_HOST, step.step, floor)
        floor = self._floors[_DEVICE].add(step.step, step.time, step.device_memory_bytes, 0, input_size)
        if floor is not None:
            self._judge(_DEVICE, step.step, floor)

    def _judge(self, place: str, step: int, latest: Floor) -> None:
        floors = self._floors[place]
        if floors.has_ended(step, latest):
            del self._starts[place]
            self.clear(variant=place)
        rise = floors.find_rise(latest)
        if rise is None:
            return
        room = self._room(place)
        holder = self._holder(place, rise.bytes_per_step)
        if holder is None or not self._will_fit(holder, place, rise, room):
            floors.rise = rise
            self._report(place, rise, room, holder)

    def _room(self, place: str) -> _Room | None:
        if not self._surveys:
            return None
        survey = self._surveys[-1]
        if place == _HOST:
            if survey.available_bytes is None or survey.held_bytes is None:
                return None
            return _Room(survey.available_bytes, survey.held_bytes)
        earlier = {device.name: device.allocated for device in self._surveys[0].devices}
        growth = {
            device.name: max(0, device.allocated - earlier.get(device.name, 0)) for device in survey.devices
        }
        if not any(growth.values()):  # There has been only one survey.
            growth = dict.fromkeys(growth, 1)
        used_bytes = sum(device.allocated for device in survey.devices)
        rooms = []
        for device in survey.devices:
            if growth[device.name]:
                # Each takes its share of the growth, above a step's peak. Other processes on it leave less.
                nbytes = max(0, device.total - device.peak) * sum(growth.values()) / growth[device.name]
                rooms.append(_Room(nbytes, used_bytes, device.name if len(growth) > 1 else ""))
        return min(rooms, default=None)

    def _holder(self, place: str, bytes_per_step: float) -> Holder | None:
        """Returns the container that explains such growth, or else one whose items' size cannot be read.

        Those are autograd graphs, and objects of many parts, such as figures.
        """
        holders = self._surveys[-1].holders if self._surveys else ()
        found = [each for each in holders if each.graphs or _growth(each, place) >= bytes_per_step / 4]
        if found:
            return max(found, key=lambda each: (each.items is not None, _growth(each, place)))
        large = [each for each in holders if each.item_objects >= _MANY_OBJECTS and each.capacity is None]
        return max(large, key=lambda each: each.item_objects, default=None)

    def _will_fit(self, holder: Holder, place: str, rise: Rise, room: _Room | None) -> bool:
        """Returns whether the holder is a bounded cache, which is still filling and will fit when it is full."""
        growth = _growth(holder, place)
        if holder.capacity is None or holder.items is None or growth < rise.bytes_per_step / 2:
            return False
        steps_to_fill = (holder.capacity - holder.items) / holder.items_per_step
        if rise.first.step > self._surveys[-1].step + steps_to_fill:  # It is full, and memory still rises.
            return False
        return room is None or steps_to_fill * growth < room.nbytes

    def _report(self, place: str, rise: Rise, room: _Room | None, holder: Holder | None) -> None:
        start = self._starts.setdefault(place, rise.first)
        left = ""
        if room is not None:
            room_bytes = max(0.0, room.nbytes - (rise.latest.nbytes - room.used_bytes))
            seconds = room_bytes / rise.nbytes * max(1e-3, rise.last.time - rise.first.time)
            left = f"At this rate {room.device or 'it'} runs out in about {long_time(seconds)}. "
        in_workers = rise.last.workers_bytes - rise.first.workers_bytes > rise.nbytes / 2
        cause, fix = _IN_WORKERS if in_workers else _cause(holder)
        self.report(
            f"{place.capitalize()} memory has grown by {size(rise.latest.nbytes - start.nbytes)} since step "
            f"{start.step:,}, at {size(rise.bytes_per_step)} a step.",
            f"{left}{cause}".strip(),
            fix,
            first=start.step,
            variant=place,
            source=None if holder is None or in_workers else holder.source,
            worst=float(rise.latest.nbytes),
            point=float(rise.latest.nbytes),
            size=2,
        )


def _growth(holder: Holder, place: str) -> float:
    """Returns the bytes by which a container grows on each step."""
    return holder.items_per_step * (holder.host_item_bytes if place == _HOST else holder.device_item_bytes)


def _cause(holder: Holder | None) -> tuple[str, str]:
    """Returns what holds the memory, and the fix."""
    if holder is None:
        return (
            "",
            "Look for tensors that are kept from step to step, as in a list, or a sum that is not detached.",
        )
    where = f"`{holder.name}`"
    if holder.source:
        where += f" ({holder.source.rpartition('/')[2]})"
    if holder.graphs:
        return (
            f"The autograd graphs of earlier steps are kept, by {where}.",
            "Use .item() or .detach() there.",
        )
    return (
        f"{where} keeps growing, and has reached {holder.items:,} items.",
        "Keep less in it, or close or remove its items once they are used.",
    )
