"""TensorBoard's histograms, as tensors."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

from ...common.names import natural_key, split_name
from ...events import Event, TensorsRead
from ...events.file_facts import NonFiniteHistogram
from ...run.series import Point
from ...run.tensor_set import Tensor, TensorSet

_GRAD = re.compile(r"^grad(?:ient)?s?[/_]|[/._]grad(?:ient)?s?$")
_PREFIX = re.compile(r"^(?:weights?|param(?:eter)?s?)/|[/.]data$")
_PARAMETER = re.compile(r"(?:^|[._])(?:weight|bias)(?:_\w+)?$")
_MAX_POINTS = 512


class HistogramTensors(TensorSet):
    """The last histogram of each tag, as a tensor.

    It gives the range, the mean and the spread, and no counts by sign.
    """

    in_natural_order = True

    def __init__(self, histories: dict[str, list[Tensor]]) -> None:
        self._histories = histories
        self._names = sorted(histories, key=natural_key)

    def names(self) -> list[str]:
        return self._names

    def get(self, name: str) -> Tensor | None:
        return self._histories[name][-1] if name in self._histories else None

    def history(self, name: str, stat: str = "abs_mean") -> list[Point]:
        """Returns a statistic by step.

        The rms stands in for the mean absolute value, which a histogram lacks.
        """
        stat = "rms" if stat == "abs_mean" else stat
        points = [
            (each.step, math.nan if each.spoilt else getattr(each, stat))
            for each in self._histories.get(name, ())
        ]
        return [(step, value) for step, value in points if step is not None and value is not None]


class Histograms:
    """Gathers the histograms of one run. A new one replaces those of its tag at the same and later steps."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._histories: dict[str, list[Tensor]] = {}
        self._spoilt: tuple[Tensor, str] | None = None  # The first, and its file.
        self._changed = False

    def add(self, tag: str, step: int, time: float, histogram: Any, path: str) -> None:
        tensor = _describe(tensor_name(tag), histogram)._replace(step=step, time=time)
        history = self._histories.setdefault(tensor.name, [])
        while history and (history[-1].step or 0) >= step:
            history.pop()
        history.append(tensor)
        if len(history) > _MAX_POINTS:
            half = _MAX_POINTS // 2
            kept = [each for i, each in enumerate(history[:half]) if i % 2 == 0 or each.spoilt]
            history[:half] = kept[: half - 1]
        if tensor.spoilt and self._spoilt is None:
            self._spoilt = tensor, path
        self._changed = True

    def changes(self) -> Iterator[Event]:
        if not self._changed:
            return
        self._changed = False
        yield TensorsRead(
            self._run, HistogramTensors({name: list(each) for name, each in self._histories.items()})
        )
        if self._spoilt:
            tensor, path = self._spoilt
            lasts = self._histories[tensor.name][-1].spoilt
            yield NonFiniteHistogram(self._run, tensor.name, tensor.step or 0, path, lasts)


def tensor_name(tag: str) -> str:
    """`grads/fc.weight` gives `fc.weight.param_grad`. A tag that does not name a parameter keeps its words."""
    bare = _PREFIX.sub("", _GRAD.sub("", tag)).replace("/", ".")
    if split_name(bare)[1] or not _PARAMETER.search(bare):
        return tag.replace("/", ".")
    return f"{bare}.{'param_grad' if _GRAD.search(tag) else 'param_value'}"


def _describe(name: str, histogram: Any) -> Tensor:
    count = histogram.num
    total = histogram.sum
    squares = histogram.sum_squares
    elements = int(count) if 0 <= count < math.inf else None
    if not math.isfinite(histogram.min + histogram.max):
        return Tensor(name, elements=elements, spoilt=True, remark="histogram")
    known = Tensor(name, elements=elements, remark="histogram")
    if not elements:
        return known
    known = known._replace(min=histogram.min, max=histogram.max)
    if not (math.isfinite(total) and 0 <= squares < math.inf):
        return known
    spread = squares - total * total / count
    # Where the mean dwarfs the spread, the sum of squares has lost it.
    resolved = spread > squares * 1e-12 and count > 1
    std = math.sqrt(spread / (count - 1)) if resolved else None
    if histogram.min == histogram.max:
        std = 0.0
    return known._replace(mean=total / count, std=std, rms=math.sqrt(squares / count))
