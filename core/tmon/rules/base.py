"""The class of every rule, ours and the user's. It is `tmon.Rule`."""

from __future__ import annotations

import enum
import functools
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from ..events import Event, Finding, Metric, Step

if TYPE_CHECKING:
    from ..run.launches import LaunchStore
    from ..run.metric_history import Track
    from ..run.run import Run
    from .config import RuleConfig
    from .context import RuleContext
    from .log_table import LogTable

E = TypeVar("E", bound=Event)
R = TypeVar("R", bound="Rule")


class Scope(enum.Flag):
    """What one instance of a rule judges. LAUNCH and FILES may be combined."""

    RANK = enum.auto()  # One process of a job. It also gets an instance for the rows of each logged run.
    LAUNCH = enum.auto()  # All the ranks of one launch of a job.
    FILES = enum.auto()  # The logs, checkpoints and other files of one run.


class Coverage(NamedTuple):
    """How far a rule has got, so that an all-clear claims only what was checked."""

    # `done`: it has run. `pending`: it needs more steps. `blind`: it cannot run. `idle`: it does not apply.
    state: str
    remark: str = ""  # A sentence that says why it is pending or blind, or how it is limited.


DONE = Coverage("done")
IDLE = Coverage("idle")


class StepRow(Step):
    """A step as rules get it, with the fields of `tmon steps`. What a source does not give is None."""

    rank: int | None = None  # None for a row of a log.
    launch: int = 1
    span: int = 1  # How many steps it stands for, since the previous row.
    numbered: bool = True  # False if a log gives no step, so that `step` only counts its rows.

    @property
    def loss_scale(self) -> float | None:
        return self.scale

    @property
    def place(self) -> str:
        """Where it is, in words."""
        return f"step {self.step:,}"

    def as_origin(self) -> dict[str, Any]:
        """The keywords of `Rule.report` for a finding that began on this row."""
        return {"first": self.step}


class LogRow(StepRow):
    """A row of a log."""

    origin: tuple[Track, int]  # One of the values that it was made of.

    @functools.cached_property
    def line(self) -> Metric:
        track, at = self.origin
        return track.metric(min(at, len(track.values) - 1))

    @property
    def place(self) -> str:
        if not self.numbered:
            return f"row {self.step + 1:,}" if self.epoch is None else f"epoch {self.epoch}"
        return f"step {self.step:,}" if self.epoch is None else f"epoch {self.epoch}, step {self.step:,}"

    def as_origin(self) -> dict[str, Any]:
        first = self.step if self.numbered else None
        return {"first": first, "source": self.line.source or None, "details": (self.line.text,)}


class Rule:
    """Judges facts, and reports findings. The first line of a subclass's docstring describes it in `tmon rules`.

    A subclass sets `name`, and overrides the hooks that it needs. It runs outside the job. If it raises an
    exception, it alone is switched off. Its `__init__`, if it has one, takes no arguments.
    """

    name: ClassVar[str] = ""
    severity: ClassVar[str] = "warning"
    scope: ClassVar[Scope] = Scope.RANK
    # Named numbers and their defaults. On an instance, this holds the values from the user's rules file.
    settings: Mapping[str, float] = {}
    # The lowest and highest values of those settings beyond which the probe sends no facts.
    setting_ranges: ClassVar[Mapping[str, tuple[float, float]]] = {}
    # The classes of the events that `on_fact` gets. Until all of `needs` have come, the rule has not checked.
    needs: ClassVar[tuple[type[Event], ...]] = ()
    uses: ClassVar[tuple[type[Event], ...]] = ()
    kind: ClassVar[str] = ""  # The kind of check under which the all-clear lists it: see report/coverage.py.
    waiting: ClassVar[str] = ""  # The sentence that explains why it has not checked yet.
    judges_logs: ClassVar[bool] = True  # False if its `on_step` can do nothing with the rows of a log.

    context: RuleContext  # The engine sets it before `__init__` runs.

    # ---- Hooks ----

    def on_step(self, step: StepRow) -> None:
        """Judges a step of a job or a row of a log. Each comes once, in order, after the facts about it."""

    def skip_rows(self, table: LogTable, start: int) -> int:
        """Returns the next row of a log that `on_step` must get, from `start` on. By default it gets every row.

        This only saves time on long logs. A rule may skip rows on which it would report nothing, and must update
        its state as if it had seen them.
        """
        return start

    def on_amended_step(self, step: StepRow) -> None:
        """Judges a step that has come again with more figures, such as those of a second optimizer."""

    def on_fact(self, fact: Any) -> None:
        """Judges an event of one of the classes in `needs` and `uses`."""

    def review(self) -> None:
        """Judges the present state as a whole, after a batch of steps or facts has come.

        Batches fall differently live and in a recording. So it must report what holds now, and withdraw the rest.
        """

    def coverage(self) -> Coverage:
        """How far it has got. By default it is done once all the facts that it needs have come."""
        if all(self.context.has_seen(kind) for kind in self.needs):
            return DONE
        return Coverage("pending", self.waiting)

    # ---- What it knows ----

    @functools.cached_property
    def run(self) -> Run:
        """All that has been read. It is ahead of `on_step` and `on_fact`, so read it in `review`."""
        return self.context.run

    @property
    def config(self) -> RuleConfig:
        """The user's options. The watchpoints may have grown by the next `review`."""
        return self.context.config

    @functools.cached_property
    def launch(self) -> LaunchStore:
        """The ranks of the launch that it judges. A logged run has none."""
        return self.context.launch

    def latest(self, kind: type[E]) -> E | None:
        """The latest fact of this class up to the present step, whether or not the rule declares it."""
        return self.context.latest(kind)

    def peer(self, rule: type[R]) -> R | None:
        """The instance of another rule of the same scope, unless that has been switched off."""
        return next((each for each in self.context.rules if isinstance(each, rule)), None)

    def finding(self, tensor: str | None = None, variant: str = "") -> Finding | None:
        """What it has reported, unless that has been withdrawn or folded into its cause."""
        return self.context.ledger.findings.get((self.name, tensor, variant))

    # ---- What it says ----

    def report(
        self,
        seen: str,
        effect: str = "",
        fix: str = "",
        *,
        severity: str | None = None,
        tensor: str | None = None,
        variant: str = "",
        explains: Collection[str] = (),
        gathers: Collection[str] = (),
        **fields: Any,
    ) -> None:
        """Raises or refreshes the finding of this `tensor` and `variant`, which keeps its first step.

        The message is `seen`, `effect` and `fix` in that order. `seen` may end with a colon, if `effect` goes on
        with the sentence. `fields` are those of Finding, and these:

        - `step` is the step on which it holds, by default the present one.
        - `first` is the step on which it began, if that was earlier.
        - `point` extends its trend.
        - `rule` replaces the rule's name.

        `explains` and `gathers` name other rules. While this finding is a warning, the warnings of the first become
        its details, and those of the second are listed under the heading that its `cause` gives.
        """
        key = fields.pop("rule", self.name), tensor, str(variant)
        fields.setdefault("step", self.context.step)
        if isinstance(self.context.row, LogRow) and "source" not in fields:
            known = self.context.ledger.findings.get(key)
            fields["source"] = known.source if known else self.context.row.line.source or None
        words = str(seen), str(effect), str(fix)
        self.context.ledger.report(key, severity or self.severity, words, explains, gathers, fields)

    def warn(self, seen: str, effect: str = "", fix: str = "", **fields: Any) -> None:
        """Reports at the rule's own severity, which is `warning` unless it declares another."""
        self.report(seen, effect, fix, **fields)

    def error(self, seen: str, effect: str = "", fix: str = "", **fields: Any) -> None:
        """Reports an error, which fails `--check`."""
        self.report(seen, effect, fix, severity="error", **fields)

    def clear(self, tensor: str | None = None, variant: str = "") -> None:
        """Says that a finding has stopped holding. Its row stays, as information."""
        self.context.ledger.clear((self.name, tensor, variant), self.context.step)

    def withdraw(self, tensor: str | None = None, variant: str = "", rule: str = "") -> None:
        """Removes a finding that does not apply after all."""
        self.context.ledger.withdraw((rule or self.name, tensor, variant))

    def withdraw_all(self) -> None:
        """Removes all its findings, as a `review` may before it reports those that hold now."""
        for key in [key for key in self.context.ledger.findings if key[0] == self.name]:
            self.context.ledger.withdraw(key)

    def annotate(
        self, rules: Collection[str], step: int, sentence: str, details: tuple[str, ...] = (), **fields: Any
    ) -> None:
        """Adds a sentence, details and fields to the findings of `rules` that began on `step`, now and later."""
        self.context.ledger.annotate(rules, step, sentence, details, fields)

    def ask(self, **fields: Any) -> None:
        """Asks a live job's probe for measurements, by setting fields of the Request. None takes a field back.

        The tuples that several rules or ranks ask for are joined, and of their numbers the lowest counts.
        """
        self.context.ask(self.name, fields)
