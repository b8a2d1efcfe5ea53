"""The rules of one logged run, and when they get the rows of its curves."""

from __future__ import annotations

from collections import Counter

from ..events import Event, Metric, MetricColumn, MetricUpdate, Rewind
from ..events.file_facts import Unsupervised
from ..events.files import Purge
from ..run.logged_curves import LoggedCurves
from .context import RuleContext
from .log_facts import facts_of
from .log_rows import LogRows


class JudgedFiles:
    """Has one context for a run's files as a whole, and one for its rows.

    Rows are given once the files have been read, when it is known what kind of loss they show and what a relaunch
    has replaced. If that changes, they are judged again. A log that is too long for its store is judged only once,
    as it is read.
    """

    def __init__(self, whole: RuleContext, of_rows: RuleContext) -> None:
        self.whole = whole
        self.of_rows = of_rows
        self._store = whole.run.metrics
        self._rows = LogRows()
        self._facts: list[Event] = []  # Those that have been given.
        self._new_values: Counter[str] = Counter()  # By metric.
        self._has_new_metrics = False
        self._was_rewound = False

    def contexts(self) -> list[RuleContext]:
        return [self.of_rows, self.whole]

    def take(self, event: Event) -> None:
        self.whole.on_fact(event)
        if not isinstance(event, Metric | MetricUpdate) or not self.of_rows.wants_steps:
            return
        self._has_new_metrics = True
        if isinstance(event, Rewind | Purge):
            self._was_rewound = True
        elif isinstance(event, Metric | MetricColumn):
            self._new_values[event.metric] += len(event.values) if isinstance(event, MetricColumn) else 1
            if self._new_values[event.metric] >= self._store.capacity // 16:
                self._give_old_rows()

    def give_new_rows(self) -> None:
        """Call it when the files have been read to their present ends."""
        if self._has_new_metrics:
            self._has_new_metrics = False
            curves = LoggedCurves(self._store, self.whole.name)
            self._give(curves, self._facts_of(curves), spare=0)

    def _give_old_rows(self) -> None:
        """Gives the older rows of a long log before its store thins them. The newer may still lack a column."""
        self._new_values.clear()
        curves = LoggedCurves(self._store, self.whole.name)
        if curves.longest > self._store.capacity // 2:
            self._give(curves, self._facts or self._facts_of(curves), spare=self._store.capacity // 4)

    def _facts_of(self, curves: LoggedCurves) -> list[Event]:
        return facts_of(self._store, self.whole.name, curves, not self.whole.has_seen(Unsupervised))

    def _give(self, curves: LoggedCurves, facts: list[Event], spare: int) -> None:
        """Gives the rules the new rows. If the earlier rows or the facts have changed, it gives them all again."""
        is_continued = facts == self._facts and not self._was_rewound and self._rows.continues(curves)
        self._was_rewound = False
        if self._facts and not is_continued and not curves.thinned:
            self._start_again()
        if facts != self._facts:
            self._facts = facts
            for fact in facts:
                self.of_rows.on_fact(fact)
                self.whole.on_fact(fact)
        table = self._rows.take_rows(curves, spare)
        if table:
            self.of_rows.on_log_rows(table)

    def _start_again(self) -> None:
        self._rows = LogRows()
        self._facts = []
        self.of_rows.restart()
        self.of_rows.withdraw_findings()
