"""What holds a job's memory."""

from __future__ import annotations

from .base import RankFact
from .declaring import value_class


@value_class
class Holder:
    """A variable of the job's that held more at one survey than at the one before."""

    name: str
    source: str | None  # The line that adds to it.
    graphs: bool  # It keeps autograd graphs alive.
    # These are of a container. The other kind of holder is a tensor whose graph reaches back to earlier steps.
    items: int | None = None
    capacity: int | None = None  # If it is bounded, as a cache is.
    items_per_step: float = 0.0
    host_item_bytes: float = 0.0
    device_item_bytes: float = 0.0
    item_objects: int = 0  # How many objects its latest item leads to, up to 1,000.


@value_class
class DeviceMemory:
    """One device's memory, in bytes."""

    name: str
    allocated: int
    peak: int
    total: int


@value_class
class MemorySurvey(RankFact):
    """A look at the job's variables, and at the memory that is left. It is taken only while memory rises."""

    rank: int
    step: int
    held_bytes: int | None  # As in a Step.
    available_bytes: int | None  # Before the host, or the job's control group, has none left.
    devices: tuple[DeviceMemory, ...] = ()
    holders: tuple[Holder, ...] = ()

    @property
    def part(self) -> str:
        return "latest"
