"""The job's processes, and the viewer's connection to them."""

from __future__ import annotations

from dataclasses import dataclass

from .base import Event, ProbeEvent


@dataclass(frozen=True)
class Hello(ProbeEvent):
    """A process that trains introduces itself."""

    rank: int
    world: int
    pid: int
    host: str
    command: str
    torch: str
    started: float  # When the probe began to watch. A later launch of the same rank replaces an earlier one.


@dataclass(frozen=True)
class Launch(Event):
    """The events of probes that follow are from this launch of a job, until a source names another."""

    run: str
    number: int = 1
    live: bool = False  # Its probes have the viewer's watchpoints, and judge them.
    primary: bool = True  # The screens show the ranks and tensors of the latest primary launch.


@dataclass(frozen=True)
class Fingerprint(ProbeEvent):
    """Checksums of the parameters that must be the same on every rank of `group`."""

    rank: int
    step: int
    clock: int  # Equal on ranks that are at the same point of training.
    group: str
    names: list[str]
    sums: list[int]


@dataclass(frozen=True)
class Done(ProbeEvent):
    """A request or a task has run its course."""

    rank: int
    id: str
    path: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Ended(ProbeEvent):
    rank: int
    time: float
    how: str
    detached: bool = False  # The job goes on, unwatched.


@dataclass(frozen=True)
class Link(Event):
    """How the viewer is connected to a job."""

    pid: int
    level: str  # `sleeping probe`, `injected` or `logs only`.
    waiting: str = ""  # What for, until the probe answers.
    refusal: str = ""  # Why there is no probe, and the command that would get one.


@dataclass(frozen=True)
class Load(Event):
    """What a job's processes use."""

    cpu_pct: float | None
    memory_bytes: int
    gpu_pct: float | None = None
    gpu_memory_bytes: int | None = None
