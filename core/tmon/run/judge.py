"""What a Run tells the rules. The rules know the Run, and it knows them only through this class."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..events import Check, Event, Finding
from ..feed.request import Watchpoint
from .launches import LaunchStore


class Judge:
    """Judges nothing, which suits a Run that is only read. The rule engine is the subclass that does."""

    def on_job_event(self, launch: LaunchStore, event: Event) -> None:
        """Takes an event of a probe, after the Run has stored it."""

    def on_file_event(self, run: str, event: Event) -> None:
        """Takes an event from the files of a run, after the Run has stored it."""

    def on_stored_finding(self, finding: Finding) -> None:
        """Takes a finding that a listener judged earlier."""

    def after_fold(self) -> None:
        """Reports to the Run what the latest batch of events has changed."""

    def settle(self, following: bool) -> None:
        """Is told that the sources have been read to their ends. With `following`, they will be polled again."""

    def forget(self, run: str, beside_job: bool) -> None:
        """Forgets a run. With `beside_job`, only what came from its files."""

    def add_watchpoint(self, watchpoint: Watchpoint) -> None:
        """Takes a watchpoint that the user has just added."""

    def checks(self, rank: int | None) -> list[Check]:
        """How far each kind of check has got in the launch on the screens, for one rank or for each.

        Without a step of a job, it is the check on the losses in the logs.
        """
        return []

    def caveats(self) -> Mapping[str, str]:
        """What has not been checked yet across the ranks of that launch, in a sentence for each rule."""
        return {}

    def wishes(self) -> Mapping[str, Any]:
        """The fields of a Request that the rules want set, with their values."""
        return {}

    def failures(self) -> list[str]:
        """The names of the rules that raised an exception and were switched off."""
        return []
