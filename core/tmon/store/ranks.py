"""How each process of a job is getting on."""

from __future__ import annotations

import statistics
from collections import deque
from dataclasses import dataclass, field

from ..events import Ended, Hello, Status, Step
from ..series import Series


@dataclass
class Rank:
    hello: Hello | None = None
    status: Status | None = None
    ended: Ended | None = None
    recent: deque[Step] = field(default_factory=lambda: deque(maxlen=32))
    loss: Series = field(default_factory=Series)
    first_step: int | None = None
    steps: int = 0
    skipped: int = 0
    grad_norm: float | None = None
    heard: float = 0.0  # When its probe last said anything, by its host's clock.

    def add(self, steps: list[Step]) -> None:
        for step in steps:
            if step.loss is not None:
                self.loss.add(step.step, step.loss)
            self.first_step = step.step if self.first_step is None else self.first_step
            self.steps += not self.recent or self.recent[-1].step != step.step
            self.skipped += step.skipped
            self.grad_norm = self.grad_norm if step.grad_norm is None else step.grad_norm
            self.heard = max(self.heard, step.time)
            self.recent.append(step)

    @property
    def latest(self) -> Step | None:
        return self.recent[-1] if self.recent else None

    @property
    def step_s(self) -> float | None:
        seconds = [step.seconds for step in self.recent if step.seconds]
        return statistics.median(seconds) if seconds else None

    @property
    def forward_s(self) -> float | None:
        seconds = [step.before_backward_s for step in self.recent if step.before_backward_s and step.seconds]
        return statistics.median(seconds) if len(seconds) >= 10 else None
