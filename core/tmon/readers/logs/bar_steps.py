"""Finds the steps of the dicts that Hugging Face's Trainer prints, which only its progress bar counts."""

from __future__ import annotations

import re
import statistics
from itertools import pairwise
from typing import NamedTuple

_DICT = re.compile(r"\{'[^{}\n\r]*'epoch': '?(?P<epoch>\d+(?:\.\d+)?(?:e-\d+)?)'?(?:, [^{}\n\r]*)?\}")
_OWN_STEP = re.compile(r"'(?:global_step|step|iteration)['/]")
_BAR = re.compile(
    r"\| *(?P<done>\d{1,9})/(?P<total>\d{1,9}) \[[\d:]+<[\d:?]+, *(?P<rate>[\d.]+|\?)(?P<unit>it/s|s/it)"
)
_LONGEST_COUNT = 14
_KEPT_CHARACTERS = 2**15
_FASTEST_PER_S = 9.0  # tqdm draws ten times a second at most, so a faster bar may lag.
_EPOCH_ROUNDING = 0.0051
_EPOCH_DRIFT = 0.1  # An epoch's last step may be a short one.


class _Printed(NamedTuple):
    """One dict, and the count of the training's bar before it."""

    end: int
    epoch: float
    trains: bool
    step: int | None


class BarSteps:
    """Adds its step to each dict of a launch whose bar is in step with them.

    It is not where standard output was buffered, so that the dicts reached the file late and in lumps, or
    where only some of the bar's counts were kept. The Trainer logs at the multiples of one number, which shows that.
    """

    def __init__(self) -> None:
        self._before = ""  # The end of the earlier text, which may hold the bar.
        self._total = ""  # Of the training's bar. Evaluations have bars of their own.
        self._step: int | None = None
        self._lagging: int | None = None  # The last count that was one short.
        self._last_trained: _Printed | None = None
        self._epoch = 0.0
        self._interval = 1  # In steps, from one train dict to the next.
        self._is_over = False
        self._in_step: bool | None = None  # None until this launch's first dicts have been seen.

    def with_steps(self, text: str) -> str:
        before = self._before
        self._before = (before + text[-_KEPT_CHARACTERS:])[-_KEPT_CHARACTERS:]
        if "'epoch': " not in text or not (self._in_step or "%|" in before or "%|" in text):
            return text
        text = before + text
        pieces = []
        start = len(before)
        for number, launch in enumerate(self._launches(text, start)):
            if number:
                self._in_step = None
            for printed in self._counted(text, launch):
                pieces += [text[start : printed.end], f"  (step {printed.step}, by the progress bar)"]
                start = printed.end
        return "".join([*pieces, text[start:]])

    def _launches(self, text: str, start: int) -> list[list[re.Match[str]]]:
        """Splits the dicts where training starts anew. The first list goes on with the earlier text's launch."""
        launches: list[list[re.Match[str]]] = [[]]
        for match in _DICT.finditer(text, start):
            if _OWN_STEP.search(match[0]):
                continue
            if _trains(match):
                epoch = float(match["epoch"])
                if self._is_over or epoch < self._epoch:
                    launches.append([])
                self._epoch = epoch
                self._is_over = False
            self._is_over |= "'train_runtime'" in match[0]
            launches[-1].append(match)
        return launches

    def _counted(self, text: str, launch: list[re.Match[str]]) -> list[_Printed]:
        if self._in_step is None:
            first = next(filter(_trains, launch), None)
            if first is None:
                return []
            percent = text.rfind("%|", max(0, first.start() - _KEPT_CHARACTERS), first.start())
            bar = _BAR.search(text, percent, first.start()) if percent >= 0 else None
            if bar is None or (bar["unit"] == "it/s" and float(bar["rate"].strip("?") or 0) > _FASTEST_PER_S):
                self._in_step = False
                return []
            self._total = bar["total"]
            self._step = None
            self._lagging = None
        elif not self._in_step:
            return []
        found = []
        start = max(0, launch[0].start() - _KEPT_CHARACTERS) if launch else 0
        for match in launch:
            slash = text.rfind(f"/{self._total} [", start, match.start())
            count = (
                text[max(0, slash - _LONGEST_COUNT) : slash].rpartition("|")[2].strip() if slash > 0 else ""
            )
            self._step = int(count) if count.isdecimal() else self._step
            start = match.end()
            found.append(_Printed(match.end(), float(match["epoch"]), _trains(match), self._step))
        if self._in_step is None:
            # `logging_first_step` adds step 1, and the last step may be logged too.
            steps = [
                each.step or 0 for each in found if each.trains and each.step not in (1, int(self._total))
            ]
            self._interval = statistics.mode([after - before for before, after in pairwise(steps)] or [1])
            self._in_step = _agree(found) and all(-step % self._interval <= 1 for step in steps)
        if not self._in_step:
            return []
        found = [self._with_its_training(self._caught_up(each)) for each in found if each.step is not None]
        return [each for each in found if each.trains or self._keeps_pace(each)]

    def _keeps_pace(self, evaluation: _Printed) -> bool:
        """Whether an evaluation's step fits its epoch. A buffer may have held it while the bar moved on."""
        last = self._last_trained
        if last is None or not last.step:
            return True
        least = (evaluation.step or 0) * (last.epoch - _EPOCH_ROUNDING) / last.step
        return least <= (evaluation.epoch + _EPOCH_ROUNDING) * (1 + _EPOCH_DRIFT)

    def _with_its_training(self, printed: _Printed) -> _Printed:
        """Gives an evaluation the step of the train dict of its epoch, if a buffer held it while the bar moved on."""
        last = self._last_trained
        if printed.trains:
            self._last_trained = printed
        elif last is not None and last.step and printed.step and printed.epoch == last.epoch:
            epochs_since = last.epoch * (printed.step / last.step - 1)
            if epochs_since > 2 * _EPOCH_ROUNDING:
                return printed._replace(step=last.step)
        return printed

    def _caught_up(self, printed: _Printed) -> _Printed:
        """Adds the step by which a bar lags where the dict is printed before the bar is moved on."""
        following = (printed.step or 0) + 1
        if (
            printed.trains
            and self._interval > 2
            and not following % self._interval
            and following <= int(self._total)
        ):
            self._lagging = printed.step
        return printed._replace(step=following) if printed.step == self._lagging else printed


def _trains(match: re.Match[str]) -> bool:
    return "'loss': " in match[0]


def _agree(dicts: list[_Printed]) -> bool:
    """Whether the bar moves between any two steps that are logged, and at the pace of their epochs."""
    trained = [each for each in dicts if each.trains]
    steps = [each.step or 0 for each in trained]
    if not all(before < after for before, after in pairwise([0, *steps])):
        return False
    least = max((each.epoch - _EPOCH_ROUNDING) / step for each, step in zip(trained, steps))
    most = min((each.epoch + _EPOCH_ROUNDING) / step for each, step in zip(trained, steps))
    return least <= most * (1 + _EPOCH_DRIFT)
