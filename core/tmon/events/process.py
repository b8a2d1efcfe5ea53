"""The job's processes, and the viewer's connection to them."""

from __future__ import annotations

from dataclasses import field
from typing import NamedTuple

from .base import Event, ProbeEvent, RankState
from .declaring import value_class


@value_class
class Hello(ProbeEvent):
    """The first event of a process that trains, which says who it is."""

    rank: int
    world: int
    pid: int
    host: str
    command: str
    torch: str
    started: float  # When the probe began to watch.
    process: str = ""  # Tells it from other processes with its pid: see feed/process_identity.py.
    attempt: str = ""  # On one host, ranks that differ in this are of different launches.
    sends_facts: bool = False  # The probes of tmon 0.1 and 0.2 sent findings instead.


@value_class
class Launch(Event):
    """The events of probes that follow are from this launch of a job, until a source names another."""

    run: str
    number: int = 1
    live: bool = False  # It is read from a running job, and not from a recording.
    primary: bool = True  # The screens show the ranks and tensors of the latest primary launch.


@value_class
class Fingerprint(ProbeEvent):
    """Checksums of the parameters that must be the same on every rank of `group`."""

    rank: int
    step: int
    clock: int  # Equal on ranks that are at the same point of training.
    group: str
    names: list[str]
    sums: list[int]


class Glimpse(NamedTuple):
    """The first few values of a weight matrix, and of its gradient as the update begins."""

    weights: list[float]
    gradient: list[float]


@value_class
class ParameterPrints(ProbeEvent):
    """Checksums of the trained parameters that no wrapper keeps equal, before one step's update.

    Some may be replicas of another rank's and some its own shards. The ranks' gradients show which.
    """

    rank: int
    step: int
    names: list[str]
    sums: list[int]
    # Of the gradients, after backward and as the update begins. It is 0 for one that is zero, absent or tiny.
    gradient_sums: list[list[int]]
    matrices: list[int]  # The positions of those with two or more dimensions.
    glimpses: dict[str, Glimpse]
    batch: int | None = None  # A checksum of the model's inputs.
    has_shards: bool = False  # A library shards the job's other parameters.
    fsdp_ranks: list[int] = field(default_factory=list)  # The data-parallel group, if that library is FSDP.
    may_be_ignored: bool = False  # That FSDP keeps no record of the parameters that it was told to leave out.
    source: str | None = None  # Of the update.


@value_class
class BatchPrints(RankState):
    """Checksums of the model's inputs on some recent steps. They should differ between the ranks of `group`."""

    rank: int
    group: list[int]
    clocks: list[int]  # Equal on ranks that are at the same point of training.
    sums: list[int]
    source: str | None = None  # The line that calls the model.


@value_class
class Done(ProbeEvent):
    """A request or a task has run its course."""

    rank: int
    id: str
    path: str | None = None
    error: str | None = None


@value_class
class RankProcess:
    """A process of a live job that has sent its Hello, and what it has answered."""

    pid: int
    rank: int
    answers: tuple[Done, ...] = ()  # To this viewer's request and tasks.
    fault: str = ""  # What its probe said as it failed.

    def answer(self, id: str) -> Done | None:
        return next((done for done in self.answers if done.id == id), None)


@value_class
class JobState(Event):
    """How far a live job has got with the viewer's request. It follows the events that it sums up."""

    run: str
    ranks: tuple[RankProcess, ...] = ()  # Of the latest launch, the lowest rank first.
    awaits_ranks: bool = False  # The job has more ranks, which have yet to send their Hello.
    over: bool = False  # Nothing more will come: the job has ended, or we have left it.


@value_class
class Link(Event):
    """How the viewer is connected to a job."""

    pid: int
    level: str  # `attaching`, `sleeping probe`, `injected` or `logs only`.
    waiting: str = ""  # What for, until the probe answers.
    refusal: str = ""  # Why there is no probe, and the command that would get one.


@value_class
class Load(Event):
    """What a job's processes use."""

    cpu_pct: float | None
    memory_bytes: int
    gpu_pct: float | None = None
    gpu_memory_bytes: int | None = None
