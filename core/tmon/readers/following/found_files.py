"""The files of one run that tmon found by itself."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from ...common.errors import TmonError
from ...common.names import natural_key
from ...events import Event
from ..base.followed_file import FollowedFile
from ..base.log_survey import Form, LogSurvey
from .files import Files
from .likeness import have_same_values
from .survey import Surveyor

_RANKS_START_WITHIN_S = 120
_IDLE_S = 600.0
_MAX_OPEN = 8


class FoundFiles(Files):
    """The logs that were found for one run.

    A bad file is passed over, and named. Where files overlap, the latest launch's lowest rank wins.
    """

    def __init__(self, run: str, surveyor: Surveyor) -> None:
        super().__init__(run, surveyor.follow)
        self.keeps_files_open = True  # Which lets it finish a log that is rotated away.
        self._surveyor = surveyor

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self._files]

    def adopt(self, surveys: Sequence[LogSurvey]) -> None:
        """Makes these the run's logs, and opens those that are new."""
        by_path = {file.path: file for file in self._files}
        for survey in surveys:
            if file := by_path.get(survey.path):
                file.survey = survey
            else:
                self._open(survey)
        order = {
            survey.path: i for i, survey in enumerate(in_order([f.survey for f in self._files if f.survey]))
        }
        for file in self._files:
            file.precedence = order[file.path]
        self._files.sort(key=lambda file: file.precedence)

    def _open(self, survey: LogSurvey, precedence: int = 0) -> None:
        try:
            file = self._follow(survey.path, self._state)
        except TmonError:  # Gone since it was surveyed.
            return
        file.tail.park()
        # Or it was rotated here.
        if not any(file.tail.identity in other.identities for other in self._files):
            file.survey = survey
            file.precedence = precedence
            self._files.append(file)

    def _reopen(self, file: FollowedFile) -> None:
        if file.survey is not None:
            self._open(file.survey, file.precedence)

    def _read_file(self, file: FollowedFile, events: list[Event], deadline: float, final: bool) -> bool:
        done = super()._read_file(file, events, deadline, final)
        busy = (
            time.time() - (file.tail.modified or 0.0) < _IDLE_S
            and file.precedence >= len(self._files) - _MAX_OPEN
        )
        if done and not (busy and self.keeps_files_open):
            file.tail.park()
        return done

    def _reject(self, file: FollowedFile, error: TmonError) -> None:
        file.tail.close()
        self._surveyor.refuse(file.path, error)
        self._files.remove(file)


def in_order(surveys: Sequence[LogSurvey]) -> list[LogSurvey]:
    """Sorts logs so that the one to be believed most comes last."""
    undated = {survey.form for survey in surveys if survey.started is None}

    def key(survey: LogSurvey) -> tuple[object, ...]:
        delay = _RANKS_START_WITHIN_S + survey.rank if survey.rank else 0
        # A file that only evaluates may do so on other data, or with the best weights.
        standing = _trust(survey, surveys), bool(survey.points)
        if survey.form not in undated:
            return *standing, (survey.started or 0.0) - delay, -survey.age, survey.modified
        # The time of the last change is lost by copying. A launch that starts further on is a later one.
        start = survey.places[0] if survey.places else (math.inf, math.inf)
        return *standing, -survey.age, start, -survey.rank, survey.modified

    return sorted(surveys, key=lambda survey: (*key(survey), natural_key(survey.path)))


def _trust(survey: LogSurvey, others: Sequence[LogSurvey]) -> float:
    """Trainer's own history, once it is complete, outranks its console, which is rounded and may lack steps."""
    is_printed = survey.is_complete and have_same_values(
        [survey], [each for each in others if each.form is Form.TEXT]
    )
    return Form.TEXT + 0.5 if is_printed else survey.form


class LookTimer:
    """Says when to look for new files. A look on NFS is slow, and is to take a twentieth of the time at most."""

    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._began = 0.0
        self._next = 0.0

    def begin(self, anyway: bool = False) -> bool:
        self._began = time.monotonic()
        return anyway or self._began >= self._next

    def end(self) -> None:
        self._next = self._began + max(self._interval_s, 20 * (time.monotonic() - self._began))
