"""The one engine that runs every rule over a Run, whether that holds a live job, a recording or logs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from .. import events as ev
from ..common import plugins
from ..feed.request import RecordedRequest, Request, Watchpoint
from ..run.judge import Judge
from ..run.launches import LaunchStore
from ..run.run import Run
from .base import Coverage, Rule, Scope, StepRow
from .config import RuleConfig
from .context import RuleContext
from .findings import Key
from .judged_files import JudgedFiles
from .ordering import StepOrder
from .registry import all_rules

# The rules on steps and samples that the probes of tmon 0.1 and 0.2 ran themselves. Their recordings hold the findings.
_JUDGED_BY_OLD_PROBES = frozenset(
    {
        *("non_finite", "scale_collapse", "loss_spike", "grad_spike", "diverging", "not_learning"),
        *("dead_units", "saturated", "near_overflow", "not_in_optimizer", "weight_stuck", "vanishing_grad"),
        *("update_too_large", "min_positive", "max_positive", "min_abs", "max_abs", "abs_limit", "whitening"),
        *("data_bound", "slowdown", "recompiling", "memory_growth", "lr_schedule", "repeated_data"),
        *("grads_not_cleared", "no_update", "no_gradient", "eval_mode", "train_mode", "scaled_clipping"),
        *("loss_input", "loss_broadcast"),
    }
)
# These kinds of check rest on what only a probe measures, so their rules are spared the rows of logs.
_KINDS_OF_JOBS = ("speed", "memory", "tensors")
# A kind of check has got as far as the least advanced of its rules.
_STATES = ("pending", "blind", "done", "idle")


def judged_run(
    config: RuleConfig | None = None,
    most_traced_steps: int | None = None,
    most_steps: int | None = None,
    only: Sequence[str] = (),
    rules: Iterable[type[Rule]] | None = None,
) -> Run:
    """Makes a Run that is judged as it is filled, by `rules` or else by all that there are."""
    config = config or RuleConfig()
    run = Run(config.ignores, most_traced_steps, most_steps, only)
    # Importing every rule takes time, which is spent only to run them or to check the user's plugins against them.
    has_plugins = bool(plugins.use(config.plugins))
    known = all_rules(config.plugins) if rules is None or has_plugins else ()
    run.judge = Engine(run, config, known if rules is None else rules)
    return run


def config_of(run: Run) -> RuleConfig:
    """What a Run is judged under, with the watchpoints that have been added since it was made."""
    return run.judge.config if isinstance(run.judge, Engine) else RuleConfig()


class _JudgedLaunch:
    """The rules of one launch of a job: one context for each rank, and one for the ranks together."""

    def __init__(self, whole: RuleContext) -> None:
        self.whole = whole
        self.ranks: dict[int, RuleContext] = {}
        self.orders: dict[int, StepOrder] = {}
        self.hellos: dict[int, ev.Hello] = {}

    def contexts(self) -> list[RuleContext]:
        return [*self.ranks.values(), self.whole]


class Engine(Judge):
    """Routes events to the contexts of the rules, and their findings back to the Run."""

    def __init__(self, run: Run, config: RuleConfig, rules: Iterable[type[Rule]]) -> None:
        self.config = config
        self._run = run
        self._rules = list(rules)
        self._launches: dict[LaunchStore, _JudgedLaunch] = {}
        self._files: dict[str, JudgedFiles] = {}
        self._recorded: dict[str, Request] = {}  # What each recorded run was started with.
        self._touched: dict[RuleContext, None] = {}  # Those that have had an event since their last review.
        self._published: dict[tuple[RuleContext, Key], ev.Finding] = {}
        # The findings of this engine and of a listener, each under its key and rank.
        self._own: dict[Hashable, ev.Finding] = {}
        self._stored: dict[Hashable, ev.Finding] = {}
        self._missing: dict[tuple[str, int], set[str]] = {}  # The kinds of fact, by run and launch.

    # ---- Events ----

    def on_job_event(self, launch: LaunchStore, event: ev.Event) -> None:
        judged = self._launches.get(launch) or self._add_launch(launch)
        self._touched[judged.whole] = None
        if isinstance(event, ev.FactsMissing):
            self._note_missing(launch.launch, event.kinds)
        rank = getattr(event, "rank", None)
        if rank is None and isinstance(event, ev.Metric):
            rank = min(launch.ranks, default=None)  # Only the lowest rank's metrics are kept.
        if rank is None:
            judged.whole.on_fact(event)
            return
        if rank not in judged.ranks:
            self._add_rank(judged, rank, event)
        if isinstance(event, ev.Hello) and judged.hellos.setdefault(rank, event) != event:
            judged.hellos[rank] = event  # A probe has begun to watch anew, and may number its steps anew.
            judged.orders[rank].release()
            judged.ranks[rank].restart()
            judged.orders[rank] = _order_for(judged.ranks[rank], judged.whole)
        self._touched[judged.ranks[rank]] = None
        judged.orders[rank].take(event)

    def _add_launch(self, launch: LaunchStore) -> _JudgedLaunch:
        rules = [rule for rule in self._rules if Scope.LAUNCH in rule.scope]
        judged = _JudgedLaunch(self._context(rules, launch.launch.run, launch))
        self._launches[launch] = judged
        return judged

    def _add_rank(self, judged: _JudgedLaunch, rank: int, first: ev.Event) -> None:
        rules = [rule for rule in self._rules if rule.scope is Scope.RANK]
        if isinstance(first, ev.Hello) and not first.sends_facts:
            rules = [rule for rule in rules if rule.name not in _JUDGED_BY_OLD_PROBES]
        whole = judged.whole
        judged.ranks[rank] = self._context(rules, whole.name, whole.launch, rank)
        judged.orders[rank] = _order_for(judged.ranks[rank], whole)

    def _context(
        self, rules: list[type[Rule]], run: str, launch: LaunchStore | None = None, rank: int | None = None
    ) -> RuleContext:
        return RuleContext(self._run, self._config_for(run), rules, run, launch, rank)

    def _config_for(self, run: str) -> RuleConfig:
        return self.config.over(self._recorded[run]) if run in self._recorded else self.config

    def on_file_event(self, run: str, event: ev.Event) -> None:
        if isinstance(event, RecordedRequest):
            self._recorded[run] = event.request
            return
        if run not in self._files:
            whole = self._context([rule for rule in self._rules if Scope.FILES in rule.scope], run)
            of_rows = self._context([rule for rule in self._rules if _judges_logs(rule)], run)
            self._files[run] = JudgedFiles(whole, of_rows)
        files = self._files[run]
        self._touched[files.of_rows] = None
        self._touched[files.whole] = None
        files.take(event)

    def after_fold(self) -> None:
        is_loading = self._run.loading is not None
        for context in list(self._touched):
            if not context.of_files and (context.launch.launch.live or not is_loading):
                context.review()
                del self._touched[context]
            self._publish(context)

    def settle(self, following: bool) -> None:
        if not following:
            for judged in self._launches.values():
                self._touched.update(dict.fromkeys(judged.contexts()))
                for order in judged.orders.values():
                    order.release()
        for files in self._files.values():
            files.give_new_rows()
        for context in self._touched:
            context.review()
            self._publish(context)
        self._touched.clear()

    def add_watchpoint(self, watchpoint: Watchpoint) -> None:
        self.config = dataclasses.replace(self.config, watchpoints=(*self.config.watchpoints, watchpoint))
        for context in self._contexts():
            context.config = self._config_for(context.name)
            context.review(everything=True)
            self._publish(context)

    def forget(self, run: str, beside_job: bool) -> None:
        gone = self._files.pop(run).contexts() if run in self._files else []
        if not beside_job:
            for launch in [launch for launch in self._launches if launch.launch.run == run]:
                gone += self._launches.pop(launch).contexts()
            self._stored = {key: each for key, each in self._stored.items() if each.run != run}
        for context in gone:
            self._touched.pop(context, None)
        for place in [place for place in self._published if place[0] in gone]:
            self._own.pop(_identity(self._published.pop(place)), None)

    def _contexts(self) -> Iterator[RuleContext]:
        for judged in self._launches.values():
            yield from judged.contexts()
        for files in self._files.values():
            yield from files.contexts()

    # ---- Findings ----

    def _publish(self, context: RuleContext) -> None:
        for key, finding in context.ledger.take_changed():
            before = self._published.pop((context, key), None)
            if before is not None:
                self._own.pop(_identity(before), None)
            if finding is not None:
                finding = self._attributed(finding, context)
                self._published[context, key] = finding
                self._own[_identity(finding)] = finding
            for each in (before, finding):
                if each is not None:
                    self._show(each)

    def _attributed(self, finding: ev.Finding, context: RuleContext) -> ev.Finding:
        return dataclasses.replace(
            finding,
            run=context.name,
            launch=context.launch.launch.number,
            rank=finding.rank if context.rank is None else context.rank,
            from_file=finding.from_file or context.of_files,
        )

    def on_stored_finding(self, finding: ev.Finding) -> None:
        if finding.message:
            self._stored[_identity(finding)] = finding
        else:
            self._stored.pop(_identity(finding), None)
        if self._replaces_own(finding):
            self._show(finding)

    def _note_missing(self, launch: ev.Launch, kinds: Iterable[str]) -> None:
        self._missing.setdefault((launch.run, launch.number), set()).update(kinds)
        for finding in filter(self._replaces_own, self._stored.values()):
            self._show(finding)

    def _show(self, like: ev.Finding) -> None:
        """Gives the Run our finding or the listener's for this key and rank, or else withdraws the one it has."""
        stored = self._stored.get(_identity(like))
        shown = (
            stored if stored is not None and self._replaces_own(stored) else self._own.get(_identity(like))
        )
        self._run.report([shown or dataclasses.replace(like, message="")])

    def _replaces_own(self, stored: ev.Finding) -> bool:
        """Whether a listener's finding replaces ours, because it was judged on facts that are missing here."""
        missing = self._missing.get((stored.run, stored.launch), set())
        if ev.ALL_FACTS in missing:
            return True
        rules = [rule for rule in self._rules if rule.name == stored.rule]
        if not rules:  # It is a watchpoint's, or that of a plugin which is not loaded.
            return stored.tensor is not None and ev.Sample.__name__ in missing
        facts = {kind.__name__ for rule in rules for kind in (*rule.needs, *rule.uses)}
        if any(rule.on_step is not Rule.on_step for rule in rules):
            facts.add(ev.Steps.__name__)
        return not missing.isdisjoint(facts)

    # ---- Coverage and requests ----

    def checks(self, rank: int | None) -> list[ev.Check]:
        process = self._run.rank(rank)
        logs = [self._files[run].of_rows for run in self._run.metrics.runs() if run in self._files]
        if logs and (process is None or process.latest is None):
            # Of the other kinds, a log shows too little for them to be called checked.
            return list(
                _summed_up(0, [each for log in logs for each in log.coverage() if each[0] == "course"])
            )
        judged = self._launches.get(self._run.launches[-1])
        if judged is None:
            return []
        checks: list[ev.Check] = []
        shared = judged.whole.coverage()
        for number, context in judged.ranks.items():
            is_old = number in judged.hellos and not judged.hellos[number].sends_facts
            if rank in (None, number) and not is_old:
                checks += _summed_up(number, [*context.coverage(), *shared])
        return checks

    def caveats(self) -> Mapping[str, str]:
        judged = self._launches.get(self._run.launches[-1])
        return {} if judged is None else judged.whole.caveats()

    def failures(self) -> list[str]:
        return sorted({rule.name for context in self._contexts() for rule in context.failures})

    def wishes(self) -> Mapping[str, Any]:
        wishes: dict[str, Any] = {}
        for context in self._contexts():
            for (_, name), value in context.wishes.items():
                if value is not None:
                    wishes[name] = _joined(wishes[name], value) if name in wishes else value
        return wishes


def _judges_logs(rule: type[Rule]) -> bool:
    """Whether a rule can make anything of the rows of a log, which come with no fact of a probe."""
    if rule.needs or rule.kind in _KINDS_OF_JOBS or not rule.judges_logs:
        return False
    return rule.scope is Scope.RANK and rule.on_step is not Rule.on_step


def _order_for(own: RuleContext, whole: RuleContext) -> StepOrder:
    def on_fact(fact: ev.Event) -> None:
        own.on_fact(fact)
        whole.on_fact(fact)

    return StepOrder(on_fact, functools.partial(_pass_step, own, whole))


def _pass_step(own: RuleContext, whole: RuleContext, step: ev.Step, amended: bool) -> None:
    if step.grad_square_share is not None:
        step = step._replace(grad_norm=None)  # It is that of a shard. PooledNorms gives the whole.
    row = tuple.__new__(StepRow, step)
    row.rank = own.rank
    row.launch = own.launch.launch.number
    own.on_step(row, amended)
    if whole.wants_steps:
        whole.on_step(row, amended)


def _identity(finding: ev.Finding) -> Hashable:
    return finding.key, finding.rank


def _summed_up(rank: int, states: Sequence[tuple[str, Coverage]]) -> Iterator[ev.Check]:
    """One Check for each kind, except those of which no rule applies."""
    for kind in dict.fromkeys(kind for kind, _ in states):
        own = [state for each, state in states if each == kind]
        least = min((each.state for each in own), key=_STATES.index)
        remark = " ".join(dict.fromkeys(each.remark for each in own if each.state == least and each.remark))
        if least != "idle" or remark:
            yield ev.Check(rank, kind, "blind" if least == "idle" else least, remark)


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, bool):
        return first or second
    if isinstance(first, tuple):
        return tuple(dict.fromkeys((*first, *second)))
    return min(first, second)
