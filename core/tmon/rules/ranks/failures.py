"""The rule `job_failed`. It is judged over all ranks, since one that fails takes the others with it."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from typing import Any

from ...common.wording import listed, size
from ...events import DeviceFailed, Ended, Ending, Hello, JobError, MemorySplit, Status, ThreadFailed
from ...run.ranks import Rank
from ...stacks import meaning
from ..base import Rule, Scope
from . import ending_words as words

_MAX_HOLDINGS = 4


class JobFailed(Rule):
    """The job has ended with an exception, a signal or an exit code other than 0.

    There is one finding for a launch: on the rank that failed first, with the others as its details.
    """

    name = "job_failed"
    severity = "error"
    scope = Scope.LAUNCH
    uses = (Ended, Hello, Status, ThreadFailed, DeviceFailed)

    def on_fact(self, fact: Any) -> None:
        if isinstance(fact, ThreadFailed):
            frame = meaning.users_frame(fact.error.frames)
            self.report(
                f"An exception ended the training thread{meaning.at(frame)}, and not the process: "
                f"{str(fact.error).rstrip('.')}.",
                variant="thread",
                rank=fact.rank,
                source=frame.source if frame else None,
            )

    def review(self) -> None:
        self.withdraw()
        endings = [rank.ended for rank in self.launch.ranks.values() if rank.ended]
        untimely = sorted(filter(_is_untimely, endings), key=_blame)
        device = self.latest(DeviceFailed)
        if untimely:
            self._report(untimely[0], untimely[1:])
        elif device is not None:
            seen = f"The job's device has failed ({device.reason})."
            self.report(seen, fix=words.LAUNCH_BLOCKING, step=device.step, rank=device.rank)

    def _report(self, ended: Ended, others: list[Ended]) -> None:
        rank = self.launch.ranks[ended.rank]
        step = rank.latest.step if rank.latest else None
        frame = meaning.users_frame(ended.frames)
        when = "before tmon had seen a step" if step is None else f"after step {step:,}"
        place = f"{meaning.at(frame)}, {when}"
        error = ended.error
        stop = words.stop(ended)
        seen, fix = words.describe(ended, place)
        more: list[str] = []
        if error is None and not stop:
            more = _explanation(ended, rank)
        elif error is not None and error.out_of_memory and not stop:
            more = [_what_held_it(error, rank, self._memory_split(ended.rank)), str(error)]
        self.report(
            words.sentence(seen),
            " ".join(words.sentence(text) for text in more if text),
            fix,
            severity="info" if stop else "error",
            step=step,
            rank=ended.rank,
            source=frame.source if frame else None,
            details=tuple(_details(ended, others)),
        )

    def _memory_split(self, rank: int) -> MemorySplit | None:
        return next((each for each in self.launch.of_kind(MemorySplit) if each.rank == rank), None)


def _is_untimely(ended: Ended) -> bool:
    """Returns whether the process failed or was stopped, and so did not finish its work."""
    clean = ended.cause is Ending.EXITED and not ended.code
    return not ended.detached and (not clean or words.stop(ended) is not None)


def _blame(ended: Ended) -> tuple[int, float, int]:
    """Returns a sort key that puts the likeliest cause first.

    A rank that only lost its peer comes last, even if that peer was told to stop.
    """
    if ended.error is not None and ended.error.lost_a_peer:
        order = 3
    elif words.stop(ended):
        order = 2
    else:
        order = 1 if ended.cause in (Ending.VANISHED, Ending.SILENT) else 0
    return order, ended.time, ended.rank


def _explanation(ended: Ended, rank: Rank) -> list[str]:
    if ended.cause is Ending.SILENT:
        return ["Its recording has stopped: it was killed, its host is lost, or it is frozen", _memory(rank)]
    if ended.cause is Ending.VANISHED:
        return ["It was probably killed by SIGKILL", words.KILLED, _memory(rank)]
    return [words.BY_SIGNAL.get(ended.signal, ""), _memory(rank) if ended.signal == signal.SIGKILL else ""]


def _memory(rank: Rank) -> str:
    values = rank.curves.of("memory_bytes").values
    if not values:
        return ""
    grown = f", up from {size(values[0])}" if values[-1] > 1.2 * values[0] else ""
    return f"It last held {size(values[-1])} of the host's memory{grown}"


def _what_held_it(error: JobError, rank: Rank, split: MemorySplit | None) -> str:
    held = [(each.what, each.size_bytes) for each in error.holdings]
    if not held and split is not None:
        parts = split.weights, split.gradients, split.optimizer_state, split.activations
        names = "weights", "gradients", "optimizer state", "activations"
        held = sorted(((name, part) for name, part in zip(names, parts) if part), key=lambda item: -item[1])
    if not held:
        return _memory(rank)
    held = [(what, count) for what, count in held if count >= held[0][1] / 100]
    return f"It held {listed([f'{size(count)} in {what}' for what, count in held], _MAX_HOLDINGS)}"


def _details(first: Ended, others: list[Ended]) -> Iterator[str]:
    yield from meaning.frame_lines(first.frames)
    if first.error is not None:
        yield from (f"{size(each.size_bytes)}: {each.what}" for each in first.error.holdings)
    ranks: dict[str, list[int]] = {}
    for ended in others:
        ranks.setdefault(ended.how, []).append(ended.rank)
    yield from (f"Rank {listed(sorted(numbers), 8)} {how}." for how, numbers in ranks.items())
