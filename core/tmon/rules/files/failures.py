"""The rule `job_failed`, for a run of which there are only logs."""

from __future__ import annotations

import dataclasses
import re
import signal
from collections.abc import Iterator, Sequence

from ...common.wording import listed
from ...events import Ended, Ending
from ...events.file_facts import LogEnded, LoggedEnding, Reporter, RunEnded
from ...stacks import meaning
from ..base import Rule, Scope
from ..ranks import ending_words as words

_TIME_LIMITS = ("TIME LIMIT", "walltime", "TERM_RUNLIMIT")
_WORKER_KILLED = re.compile(r"DataLoader worker .* (?:killed by signal|exited unexpectedly)")
_WORKER_TERMINATED = re.compile(r"DataLoader worker .* killed by signal: Terminated")
_LAUNCHER_FILE = "torch/distributed/launcher/api.py"
_MAX_OTHERS = 12


class JobFailedInLog(Rule):
    """A run's log ends in a traceback, or in a scheduler's or a launcher's report that the job has died."""

    name = "job_failed"
    severity = "error"
    scope = Scope.FILES
    uses = (RunEnded,)

    def on_fact(self, fact: RunEnded) -> None:
        self.withdraw(variant="log")
        logs = fact.logs or fact.earlier[-1:]
        if not logs:
            return
        log, first = _first_cause(logs)
        first = _as_its_cause(first)
        # Code from a string is generated, as a dataclass's __init__ is.
        frame = meaning.users_frame([each for each in first.ended.frames if each.file != "<string>"])
        latest = log.latest or next((each.latest for each in logs if each.latest), None)
        place = meaning.at(frame) + (f", after {latest.words}" if latest else "")
        seen, more, fix = _words(first, place)
        others = [each for log in logs for each in log.endings if each.source != first.source]
        if first.rank is not None and not _is_stop(first) and first.reporter is Reporter.PROCESS:
            more.append(f"It began on rank {first.rank}")
        severity = "error"
        if all(each.goes_on for each in logs):
            severity = "warning"
            more.append("The log goes on after that, so the job may have handled it or been launched again")
        if first.reporter is Reporter.UNKNOWN:
            severity = "warning"
        if _is_stop(first) or not fact.logs:
            severity = "info"
        if not fact.logs:
            more.append("A later launch has a log of its own")
        self.report(
            words.sentence(seen),
            " ".join(words.sentence(text) for text in more if text),
            fix,
            severity=severity,
            variant="log",
            step=latest.step if latest else None,
            source=frame.source if frame else first.source,
            details=tuple(_details(first, others)),
        )


def _first_cause(logs: Sequence[LogEnded]) -> tuple[LogEnded, LoggedEnding]:
    candidates = []
    for log in logs:
        blames = [_blame(ending, is_first=not at) for at, ending in enumerate(log.endings)]
        likeliest = [ending for ending, blame in zip(log.endings, blames) if blame == min(blames)]
        has_ranks = any(each.rank is not None or each.may_be_an_effect for each in log.endings)
        # A lone process dies once, so its earlier tracebacks are those of earlier launches. A later one with none
        # of the user's code is that of a helper which has outlived it, such as W&B's service.
        is_lone = not has_ranks and likeliest[-1].reporter is Reporter.PROCESS
        own = [each for each in likeliest if any(map(meaning.is_users, each.ended.frames))] or likeliest
        candidates.append((min(blames), log, own[-1] if is_lone else likeliest[0]))
    _, log, ending = min(candidates, key=lambda candidate: candidate[0])
    return log, ending


def _blame(ending: LoggedEnding, is_first: bool) -> int:
    """Lower for an ending that is more likely to have caused the others."""
    ended = _as_its_cause(ending).ended
    if ending.reporter is Reporter.UNKNOWN:
        return 13
    if is_first and (ending.reporter is Reporter.SCHEDULER or words.stop(ended) == "Ctrl-C"):
        return 0
    if ending.reporter is Reporter.MEMORY_LIMIT:
        return 3
    if ending.reporter is Reporter.WATCHDOG:
        return 5
    if _is_stop(ending):
        return 10 if words.stop(ended) == "SIGTERM" else 7
    if ending.reporter is Reporter.SCHEDULER:
        return 6
    if any(frame.file.endswith(_LAUNCHER_FILE) for frame in ended.frames):
        return 9  # A launcher that fails by itself has no ranks, so any rank's report is of another launch.
    if ended.error is not None and ending.may_be_an_effect:
        return 8
    if ended.error is not None:
        if _WORKER_KILLED.search(ended.error.message):
            return 4
        return 1 if ending.uncaught or ended.error.out_of_memory else 2
    if ended.cause is Ending.KILLED:
        return 9 if ended.signal == signal.SIGABRT else 4  # NCCL aborts a process that has lost a peer.
    return 12 if ended.code is None else 11


def _as_its_cause(ending: LoggedEnding) -> LoggedEnding:
    """Puts Ctrl-C or an out-of-memory error in the place of an exception that was raised while handling it.

    A DataLoader's worker gets SIGTERM when the whole job does, so that signal is the cause of the loader's error.
    """
    handled = ending.handled
    error = ending.ended.error
    if error is not None and _WORKER_TERMINATED.search(error.message):
        terminated = Ended(0, 0.0, Ending.KILLED, signal=signal.SIGTERM)
        return dataclasses.replace(ending, ended=terminated, handled=None)
    if handled is None or error is None or not (handled.out_of_memory or handled.type == "KeyboardInterrupt"):
        return ending
    cause = dataclasses.replace(handled, frames=(*handled.frames, *error.frames))
    return dataclasses.replace(ending, ended=dataclasses.replace(ending.ended, error=cause), handled=None)


def _is_stop(ending: LoggedEnding) -> bool:
    """Whether somebody asked the job to stop."""
    if ending.reporter is Reporter.SCHEDULER:
        return ending.reason in ("", "JOB REQUEUE", "SIGNAL Terminated")
    return words.stop(_as_its_cause(ending).ended) is not None


def _words(ending: LoggedEnding, place: str) -> tuple[str, list[str], str]:
    """Returns what was seen, the sentences that explain it, and what to do."""
    if ending.reporter is Reporter.SCHEDULER:
        reason = f", due to {ending.reason}" if ending.reason else ""
        fix = "Ask for more time, or resume from a checkpoint." if ending.reason in _TIME_LIMITS else ""
        return f"The scheduler cancelled the job{reason}{place}", [], fix
    if ending.reporter is Reporter.UNKNOWN:
        return f"The job may have died{place}. Its log ends in an error: {ending.text}", [], ""
    if ending.reporter is Reporter.TRACKER:
        return f"{ending.text}{place}", ["It does not say why"], ""
    if ending.reporter is Reporter.MEMORY_LIMIT:
        seen = f"The job ran out of memory on the host{place}, and was killed"
        return seen, [], "Ask for more memory, or use fewer DataLoader workers."
    if ending.reporter is Reporter.WATCHDOG:
        waiter = "A rank" if ending.rank is None else f"Rank {ending.rank}"
        waited = f"{waiter} waited in {ending.reason or 'a collective'} for another that had hung, died or skipped it"
        fix = "Look for an earlier error in the other ranks' logs."
        return f"The job ended with an NCCL timeout{place}", [waited], fix
    ended = ending.ended
    if ended.cause is Ending.EXITED and ended.code is None:
        return f"The job's launcher reports that a rank failed{place}", ["The log does not say why"], ""
    seen, fix = words.describe(ended, place)
    if ended.error is not None and ended.error.out_of_memory:
        return seen, [str(ended.error)], fix
    if ending.handled is not None and str(ending.handled) != str(ended.error):
        return seen, [f"It was raised while handling {ending.handled}"], fix
    if ended.cause is Ending.EXITED and not words.stop(ended):
        why = f"Its last error is: {ending.reason}" if ending.reason else "The log does not say why"
        return seen, [why], fix
    return seen, [words.BY_SIGNAL.get(ended.signal, "")], fix


def _details(first: LoggedEnding, others: Sequence[LoggedEnding]) -> Iterator[str]:
    yield f"{first.source}: {first.text}"
    yield from meaning.frame_lines(first.ended.frames)
    alike: dict[str, list[LoggedEnding]] = {}
    for ending in others:
        alike.setdefault(re.sub(r"\d+", "", ending.text), []).append(ending)
    for same in list(alike.values())[:_MAX_OTHERS]:
        ranks = sorted({each.rank for each in same if each.rank is not None})
        yield f"{same[0].source}: {same[0].text}" + (f" (ranks {listed(ranks, 8)})" if len(ranks) > 1 else "")
