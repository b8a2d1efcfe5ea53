"""Keeps the notes that are about single values, for as long as those values are shown."""

from __future__ import annotations

from collections import defaultdict

from ...common import metric_names as names
from ...common.wording import listed
from ...events import Metric
from ...events.files import Rewind
from ..base.relaunches import Series


class Doubts:
    """One for each log. Under each topic it holds the first value of each series that may have been misread."""

    def __init__(self) -> None:
        self._topics: defaultdict[str, dict[Series, tuple[Metric, str]]] = defaultdict(dict)

    def add(self, topic: str, metric: Metric, text: str = "") -> None:
        self._topics[topic].setdefault((metric.split, metric.metric), (metric, text))

    def settle(self, topic: str, metric: Metric) -> None:
        """Drops a topic's doubt about this value's series."""
        self._topics[topic].pop((metric.split, metric.metric), None)

    def is_in_epoch(self, topic: str, metric: Metric) -> bool:
        """Whether a topic has a doubt about this value's series in this value's epoch."""
        doubt = self._topics[topic].get((metric.split, metric.metric))
        return doubt is not None and doubt[0].epoch == metric.epoch

    def settle_all(self, topic: str) -> None:
        self._topics[topic].clear()

    def void(self, rewind: Rewind) -> None:
        series = rewind.split, rewind.metric
        for doubts in self._topics.values():
            if series in doubts and rewind.voids(doubts[series][0]):
                del doubts[series]

    def names(self, topic: str) -> list[str]:
        return [name for _, name in self._topics[topic]]

    def note(self, *topics: str) -> str:
        """For each topic, words the doubt about the series that matters most, and names the other series."""
        sentences = []
        for doubts in filter(None, map(self._topics.get, topics)):
            first, *others = sorted(doubts, key=lambda each: names.prominence(each[1], each[0] != "train"))
            sentences.append(doubts[first][1])
            if others:
                sentences.append(f"The same holds for the {listed(map(' '.join, others))}.")
        return " ".join(sentences)
