"""The instances of the rules that judge one rank, one launch or one logged run, and what they share."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

from ..events import Event, Launch, TaskFailed
from ..run.launches import LaunchStore
from ..run.run import Run
from .base import Coverage, Rule, StepRow
from .config import RuleConfig
from .findings import Ledger
from .log_table import LogTable

E = TypeVar("E", bound=Event)

FAILED = "failed"  # The variant of the finding which says that a rule has been switched off.


class RuleContext:
    """Calls its rules, and switches off any that raises an exception."""

    def __init__(
        self,
        run: Run,
        config: RuleConfig,
        rules: Iterable[type[Rule]],
        name: str,
        launch: LaunchStore | None = None,
        rank: int | None = None,
    ) -> None:
        self.run = run
        self.config = config
        self.name = name  # Of the run.
        self.rank = rank
        self.of_files = launch is None
        self.launch = launch or LaunchStore(Launch(name))
        self.ledger = Ledger(config.ignores)
        self.step: int | None = None  # That of the latest row or fact.
        self.row: StepRow | None = None  # While it is being judged.
        self.wishes: dict[tuple[str, str], Any] = {}  # By the rule and the field of Request.
        self.failures: dict[type[Rule], str] = {}
        self.rules: list[Rule] = []
        self._classes = list(rules)
        self._latest: dict[type, Event] = {}
        self._failed_tasks: list[TaskFailed] = []
        self._to_review: dict[int, Rule] = {}
        self.restart()

    def restart(self) -> None:
        """Makes new instances of the rules. Their findings stay."""
        self.rules = []
        self._latest.clear()
        self._failed_tasks.clear()
        self._to_review.clear()
        self.wishes.clear()
        for rule_class in self._classes:
            if rule_class not in self.failures:
                rule = rule_class.__new__(rule_class)
                rule.context = self
                rule.settings = self.config.settings_of(rule_class)
                self.rules.append(rule)
        self._index()
        for rule in list(self.rules):
            self._call(rule, type(rule).__init__, rule)

    def withdraw_findings(self) -> None:
        """Withdraws all but those which say that a rule has been switched off."""
        for key in [key for key in self.ledger.findings if key[2] != FAILED]:
            self.ledger.withdraw(key)

    def _index(self) -> None:
        """Lists the rules that override each hook, so that the others cost nothing."""
        judge_steps = self._overriding("on_step")
        self._on_step = [(rule, rule.on_step) for rule in judge_steps]
        self._on_amended_step = [(rule, rule.on_amended_step) for rule in self._overriding("on_amended_step")]
        self._reviewers = {id(rule): rule for rule in self._overriding("review")}
        self._review_steps = {key: rule for key, rule in self._reviewers.items() if rule in judge_steps}
        self._on_fact: dict[type, list[Rule]] = {}

    def _overriding(self, hook: str) -> list[Rule]:
        return [rule for rule in self.rules if getattr(type(rule), hook) is not getattr(Rule, hook)]

    # ---- For the rules ----

    def latest(self, kind: type[E]) -> E | None:
        return cast("E | None", self._latest.get(kind))

    def has_seen(self, kind: type[Event]) -> bool:
        return any(issubclass(seen, kind) for seen in self._latest)

    def ask(self, rule: str, fields: Mapping[str, Any]) -> None:
        for name, value in fields.items():
            self.wishes[rule, name] = value

    # ---- For the engine ----

    @property
    def wants_steps(self) -> bool:
        return bool(self._on_step or self._on_amended_step)

    def on_step(self, row: StepRow, amended: bool = False) -> None:
        self.step = row.step
        self.row = row
        for rule, hook in self._on_amended_step if amended else self._on_step:
            try:
                hook(row)
            except (Exception, SystemExit) as error:
                self._switch_off(rule, error)
        self._to_review.update(self._review_steps)
        self.row = None

    def on_log_rows(self, table: LogTable) -> None:
        """Gives each rule the rows that it does not skip. Reports come in the same order as if none were skipped."""
        rules = [rule for rule, _ in self._on_step]
        next_rows = [0] * len(rules)
        count = len(table)
        while rules and (at := min(next_rows)) < count:
            row = table.row(at)
            self.step = row.step if row.numbered else None
            self.row = row
            for index, rule in enumerate(rules):
                if next_rows[index] == at:
                    try:
                        rule.on_step(row)
                        next_rows[index] = rule.skip_rows(table, at + 1)
                    except (Exception, SystemExit) as error:
                        self._switch_off(rule, error)
                        next_rows[index] = count
        last = table.row(count - 1)
        self.step = last.step if last.numbered else None
        self._to_review.update(self._review_steps)
        self.row = None

    def on_fact(self, fact: Event) -> None:
        kind = type(fact)
        self._latest[kind] = fact
        if isinstance(fact, TaskFailed):
            self._failed_tasks.append(fact)
        if kind not in self._on_fact:
            self._on_fact[kind] = [rule for rule in self.rules if issubclass(kind, (*rule.needs, *rule.uses))]
        rules = self._on_fact[kind]
        step = getattr(fact, "step", None)
        if rules and isinstance(step, int) and not self.of_files:
            self.step = step
        for rule in rules:
            if id(rule) in self._reviewers:
                self._to_review[id(rule)] = rule
            self._call(rule, rule.on_fact, fact)

    def review(self, everything: bool = False) -> None:
        """Has the rules that were given something since their last review, or all, judge the present state."""
        due = [rule for key, rule in self._reviewers.items() if everything or key in self._to_review]
        self._to_review.clear()
        for rule in due:
            self._call(rule, rule.review)

    def coverage(self) -> list[tuple[str, Coverage]]:
        """Each rule's kind of check, and how far the rule has got."""
        states = []
        for rule in [rule for rule in self.rules if rule.kind]:
            state = self._lost_task(rule) or self._call(rule, rule.coverage)
            if state is not None:
                states.append((rule.kind, state))
        for rule_class, sentence in self.failures.items():
            states.append((rule_class.kind or rule_class.name, Coverage("blind", sentence)))
        return states

    def caveats(self) -> dict[str, str]:
        """What the rules that the all-clear does not list have to say about what they have not checked."""
        states = {rule.name: self._call(rule, rule.coverage) for rule in list(self.rules) if not rule.kind}
        return {name: state.remark for name, state in states.items() if state and state.remark}

    def _lost_task(self, rule: Rule) -> Coverage | None:
        facts = {kind.__name__ for kind in (*rule.needs, *rule.uses)}
        for failed in self._failed_tasks:
            if not facts.isdisjoint(failed.kinds):
                return Coverage("blind", f"The probe's task {failed.task} failed and was switched off.")
        return None

    def _call(self, rule: Rule, hook: Callable[..., Any], *arguments: object) -> Any:
        try:
            return hook(*arguments)
        except (Exception, SystemExit) as error:
            self._switch_off(rule, error)
            return None

    def _switch_off(self, rule: Rule, error: BaseException) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        frame = frames[min(1, len(frames) - 1)]
        frame = [each for each in frames if each.filename == frame.filename][-1]  # In the rule's own file.
        place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        when = "" if self.step is None else f" at step {self.step:,}"
        seen = f"The rule {rule.name} failed{when} ({place}: {error!r:.300})."
        effect = "It was switched off, so it has checked nothing since."
        self.failures[type(rule)] = f"{seen} {effect}"
        self.rules = [each for each in self.rules if each is not rule]
        self._index()
        fields = {"step": self.step, "unchecked": True, "source": f"{frame.filename}:{frame.lineno}"}
        self.ledger.report((rule.name, None, FAILED), "info", (seen, effect, ""), (), (), fields)
