"""Readers for logs that spread one record over several lines."""

from __future__ import annotations

import re

from .numerals import parse_number
from .records import UnreadableLineError

Found = tuple[list[tuple[str, object]], str | None]  # A record's fields, and its split.

_BOX_EDGE = re.compile(r"\s*-{10,}\s*")
_BOX_LINE = re.compile(r"\s*\|( +)(?! )([^|]*)\|([^|]*)\|\s*")
_YOLO_ROW = re.compile(r"\s*(\d{1,9})/\d+\s+[\d.]+G?((?:\s+(?:[-+\d.e]+|nan|inf))+)(?::|\s*$)")
_YOLO_ALL = re.compile(r"(?:^|\s)all((?:\s+(?:[-+\d.e]+|nan))+)\s*$")
_YOLO_SCORES = re.compile(r"\s*(?:Class\s+Images|classes\s+top1)")
_YOLO_GROUP = re.compile(r"(Box|Mask|Pose)\(")
_YOLO_NAMES = {"p": "precision", "r": "recall", "map@.5": "map50", "map@.5:.95": "map50-95"}
_YOLO_COUNTS = ("labels", "targets", "instances", "images", "img_size", "size")
_CIFAR_BAR = re.compile(r"\| Loss: (\S+) \| Acc: (\S+)% \(\d+/\d+\)\s+\d+/(\d+)")
_ITERATION = re.compile(r"\biter: (\d{1,15})\s")


class LineLayout:
    """Is offered every line of one file, in order."""

    def read(self, line: str) -> list[Found] | None:
        """Returns the records that this line completes, or None for a line that is not part of the layout."""
        raise NotImplementedError

    def ahead_of(self, line: str) -> list[Found]:
        """Returns the records that were waiting for this line, which is then read as any other."""
        return []


class Boxes(LineLayout):
    """`| name | value |` on each line, between two rules, as reinforcement learning libraries print."""

    def __init__(self) -> None:
        self._fields: list[tuple[str, object]] = []
        self._section = ""

    def read(self, line: str) -> list[Found] | None:
        if self._fields and _BOX_EDGE.fullmatch(line):
            fields = self._fields
            self._fields = []
            self._section = ""
            return [(fields, None)]
        row = _BOX_LINE.fullmatch(line) if "|" in line else None
        if not row or not row[2][:1].isalpha():
            return None
        indent = row[1]
        name = row[2].rstrip()
        cell = row[3].strip()
        if not cell and name.endswith("/"):
            self._section = name
        elif (value := parse_number(cell)) is not None:
            self._fields.append((self._section + name if len(indent) > 1 else name, value))
        else:
            return None
        return []


class YoloConsole(LineLayout):
    """A header above each progress bar, and a row for `all` classes under the validation's."""

    def __init__(self) -> None:
        self._losses: list[str] = []
        self._scores: list[str] = []
        # The one that awaits its scores. The closing validation is of the best weights, and is no epoch's.
        self._epoch: int | None = None
        self._has_trained = False

    def read(self, line: str) -> list[Found] | None:
        words = line.split()
        if words[0] == "Epoch" and len(words) > 2 and words[1].lower() == "gpu_mem":
            self._losses = [
                name if "loss" in name or name in _YOLO_COUNTS else f"{name}_loss"
                for name in map(str.lower, words[2:])
            ]
            return []
        if row := _YOLO_ROW.match(line):
            self._epoch = int(row[1])
            self._has_trained = True
            if not self._losses:  # The log begins below the header, and versions differ in their columns.
                raise UnreadableLineError
            return [([("epoch", self._epoch), *_named(self._losses, row[2])], "train")]
        header = _YOLO_SCORES.match(line)
        if header:
            self._scores = _score_names(re.split(r":\s|:$", line)[0].split()[1:])
        row = _YOLO_ALL.search(line)
        if row and self._losses and not self._has_trained:  # Standard output was saved apart from the bars.
            raise UnreadableLineError
        if row and self._epoch is not None:
            epoch = self._epoch
            self._epoch = None
            return [([("epoch", epoch), *_named(self._scores, row[1])], "valid")]
        return [] if header else None


def _named(titles: list[str], numbers: str) -> list[tuple[str, object]]:
    cells = numbers.split()
    if len(cells) < len(titles):  # Only the last cell can be cut, by the bar that follows it.
        return []
    return [(title, parse_number(cell)) for title, cell in zip(titles, cells) if title not in _YOLO_COUNTS]


def _score_names(titles: list[str]) -> list[str]:
    """`Box(P R mAP50)` gives `precision(b)`, `recall(b)` and `map50(b)`, as in results.csv."""
    if any(title.startswith("Box(") for title in titles) and ")" not in "".join(titles):
        titles = [*titles[:2], "Box(P", "R", "mAP50", "mAP50-95)"]  # A narrow terminal has cut the header.
    found = []
    group = ""
    for title in titles:
        if opening := _YOLO_GROUP.match(title):
            group = f"({opening[1][0].lower()})"
            title = title[opening.end() :]
        title = title.lower().rstrip(")")
        found.append(_YOLO_NAMES.get(title, title) + group)
    return found


class CopyPaste(LineLayout):
    """Detectron2's results: a task, its metrics' names and their values, on three `copypaste:` lines.

    They come just before the train line of their iteration, except for those that follow training.
    """

    def __init__(self) -> None:
        self._first_set = ""
        self._prefix = ""
        self._task = ""
        self._names: list[str] = []
        self._waiting: list[tuple[str, object]] = []
        self._trained = False

    def read(self, line: str) -> list[Found] | None:
        if named := re.search(r"Evaluation results for (\S+) in csv format", line):
            self._first_set = self._first_set or named[1]
            self._prefix = "" if named[1] == self._first_set else f"{named[1]}/"
            return []
        if "Total training time" in line or "Starting training from" in line:
            self._trained = "Total" in line
            self._waiting = []
            return []
        _, marker, text = line.partition("copypaste: ")
        if not marker:
            return None
        values = [parse_number(cell) for cell in text.split(",")]
        if text.startswith("Task: "):
            self._task = text.removeprefix("Task: ").strip()
        elif None in values:
            self._names = text.split(",")
        else:
            self._waiting += [
                (f"{self._prefix}{self._task}/{name}", v) for name, v in zip(self._names, values)
            ]
        return self._take([]) if self._trained else []

    def ahead_of(self, line: str) -> list[Found]:
        step = _ITERATION.search(line) if self._waiting else None
        return self._take([("iteration", int(step[1]))]) if step else []

    def _take(self, place: list[tuple[str, object]]) -> list[Found]:
        fields = self._waiting
        self._waiting = []
        return [([*place, *fields], "valid")] if fields else []


class CifarBars(LineLayout):
    """The progress bars of pytorch-cifar's scripts. Only its length tells the test's from the training's."""

    def __init__(self) -> None:
        self._train_batches = ""

    def read(self, line: str) -> list[Found] | None:
        bar = _CIFAR_BAR.search(line)
        if not bar:
            return None
        self._train_batches = self._train_batches or bar[3]
        return [([("loss", bar[1]), ("acc", bar[2])], "train" if bar[3] == self._train_batches else "test")]
