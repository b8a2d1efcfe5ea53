"""What a viewer, or `tmon run`, asks of the probe."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from ..common.names import glob_pattern
from ..events import Event
from ..events import Watchpoint as Watchpoint

DEFAULT_BUDGET_PCT = 1.0
# Carries a Request from `tmon run` to every Python process below it.
ENVIRONMENT_VARIABLE = "TMON_REQUEST"


def new_id() -> str:
    return os.urandom(6).hex()


@dataclass(frozen=True)
class Ignore:
    """Switches a built-in rule off for the tensors that match a glob."""

    rule: str
    tensors: str = "*"

    def covers(self, rule: str, tensor: str | None) -> bool:
        return rule == self.rule and bool(glob_pattern(self.tensors).match(tensor or ""))


@dataclass(frozen=True)
class Setting:
    """The user's value for one of a rule's settings."""

    rule: str
    name: str
    value: float


@dataclass(frozen=True)
class Task:
    """Work that runs once, on whole steps, and ends with a Done event."""

    # trace (of ops), reproduce, dump, diagnostics, profiler (torch's own) or peak (of memory)
    kind: str
    steps: int = 1  # 0 goes on until the task is withdrawn.
    path: str | None = None
    op: int | None = None
    op_name: str | None = None  # What `op` was when the user chose it, since steps can differ.
    summaries: bool = False
    max_bytes: int = 4 << 30
    id: str = field(default_factory=new_id)


@dataclass(frozen=True)
class Listener:
    """The process that judges a job beside it, of which each host has one."""

    name: str  # Of its socket.
    python: str  # One that can import tmon, for a host on which the probe must start it.
    on_finding: str | None = None


@dataclass(frozen=True)
class Request:
    """What one viewer, or `tmon run`, asks of the probe."""

    budget_pct: float = DEFAULT_BUDGET_PCT
    every: int | None = None
    hunt: bool = False
    hunt_on_fault: bool = False  # Hunt for a while after a NaN that may recur.
    skips_to_hunt: int = 16  # That goes for a loss scaler that has skipped so many updates in a row, too.
    only: tuple[str, ...] = ()
    watchpoints: tuple[Watchpoint, ...] = ()
    ignores: tuple[Ignore, ...] = ()
    settings: tuple[Setting, ...] = ()
    plugins: tuple[str, ...] = ()  # Absolute paths. They are loaded outside the job only.
    record: str | None = None
    from_step: int = 0
    steps: int | None = None
    tasks: tuple[Task, ...] = ()
    selected: str | None = None  # The tensor whose detail view is open.
    offset: int = 0  # Where its slice of raw values begins.
    visible: tuple[str, ...] = ()  # The tensors whose rows are on screen, which are sampled first.
    suspects: tuple[str, ...] = ()  # The tensors of which a rule needs a few more samples soon.
    loader_wait_share: float = 0.15  # While the job waits this much for data, the loader's stack is sampled.
    # Each time memory has risen by this much, the job's variables may be surveyed.
    survey_bytes: int = 16_000_000
    alerts: bool = False  # Under `tmon run --on-finding`, a process outside the job waits for findings.
    listener: Listener | None = None
    stack: bool = False  # Asks only where the threads are, and installs no hook.
    profile: bool = False  # The viewer shows the module profile, which then gets more of the budget.
    batch: bool = False  # The viewer shows the examples, which are then sent more often.
    keep_batches: bool = False  # Recordings and alerts may hold the examples' content.
    # A step with a loss or a gradient norm above these may be a spike, so its batch is worth describing.
    loss_limit: float | None = None
    grad_norm_limit: float | None = None
    jump_to_describe: float = 1.9  # So is one with this many times the usual loss or norm.
    id: str = field(default_factory=new_id)

    @property
    def asks_for_work(self) -> bool:
        """Whether `tmon run` has anything to do before a viewer comes."""
        judges = self.watchpoints or self.plugins or self.settings or self.alerts
        return bool(self.every or self.hunt or self.hunt_on_fault or self.record or self.tasks or judges)


@dataclass(frozen=True)
class RecordedRequest(Event):
    """What a recorded job was started with. Its rule options apply to the launches that follow."""

    run: str
    request: Request
