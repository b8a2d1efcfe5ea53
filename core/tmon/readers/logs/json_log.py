"""JSON, whole or by line: finds the records in it, whatever holds them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from ...common import metric_names as names
from ..base import limits
from .records import Converter, LogRecord, from_fields

OPENING = re.compile(r'\s*(?:\[\s*)*(?:\{\s*(?:"|$)|\[\s*$|\[{8})')
_TOKEN = re.compile(r'"[^"\n]*"?|[\[\]{}\n]')
_MAX_MEMBERS = 2000  # A tokenizer's vocabulary has a "loss", an "epoch" and a "step" too.
_SETTINGS = frozenset(
    ("config", "args", "hparams", "hyperparameters", "params", "settings", "cfg", "options")
)
_DECODER = json.JSONDecoder()


class _Object(dict[str, Any]):
    """A JSON object that knows the line on which it opens."""

    line = 0


class Document:
    """One JSON value, taken in piece by piece until its brackets close."""

    def __init__(self, first_line: int) -> None:
        self.first_line = first_line
        self._line = first_line
        self._pieces: list[str] = []
        self._size = 0
        self._containers = 0
        self._open: list[int] = []
        self._object_lines: list[int] = []  # In the order in which they close, which is the decoder's.

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def feed(self, text: str) -> str | None:
        """Returns what follows the value once it is whole, and None until then. Raises LimitError."""
        self._size += len(text)
        self._containers += text.count("[") + text.count("{")
        limits.check_json_size(self._size, self._containers)
        without_escapes = text.replace("\\\\", "  ").replace('\\"', "  ")
        for token in _TOKEN.finditer(without_escapes):
            mark = token[0]
            if mark == "\n":
                self._line += 1
            elif mark in "[{":
                self._open.append(self._line)
                if len(self._open) > limits.MAX_NESTING:
                    raise limits.too_deep(f"JSON, at line {self._line:,},")
            elif mark in "]}" and self._open:
                opened = self._open.pop()
                if mark == "}":
                    self._object_lines.append(opened)
                if not self._open:
                    self._pieces.append(text[: token.end()])
                    return text[token.end() :]
        self._pieces.append(text)
        return None

    def would_close(self, text: str) -> bool:
        trial = Document(self._line)
        trial._open = list(self._open)
        return trial.feed(text) is not None

    def value(self) -> Any:
        """Raises ValueError."""
        lines = iter(self._object_lines)

        def located(members: list[tuple[str, Any]]) -> _Object:
            result = _Object(members)
            result.line = next(lines, self.first_line)
            return result

        return json.loads(self.text, object_pairs_hook=located)


def opens_document(line: str) -> bool:
    """Whether a line starts a JSON value that goes on in the next. A whole value and a comma is one of JSON lines."""
    if line.lstrip() == "[":
        return True
    return line.endswith(tuple("{[,:")) and bool(OPENING.match(line)) and not Document(0).would_close(line)


def parse_line(text: str, number: int) -> Any:
    """Returns the value that the text starts with. Raises ValueError."""
    if text.count("[") + text.count("{") > limits.MAX_NESTING:
        Document(number).feed(text)
    return _DECODER.raw_decode(text.lstrip())[0]


def records(
    value: Any, convert: Converter, split: str | None = None, line: int = 0
) -> Iterator[tuple[LogRecord, int, Any]]:
    """Yields the records in a JSON value.

    Each with its line, where that is known, and the part of the value that it was read from.
    """
    if isinstance(value, list):
        for count, item in enumerate(value, 1):
            for record, item_line, part in records(item, convert, split, line):
                if not record.placed and part is item and len(value) > 1 and not _is_only_scored(record):
                    record.count_as(count, "The list has no epoch or step, so its items are counted.")
                yield record, item_line, part
    elif isinstance(value, dict) and len(value) <= _MAX_MEMBERS:
        line = getattr(value, "line", line)
        nested = False
        for found in _nested_records(value, convert, split, line):
            nested = True
            yield found
        if not nested:  # Otherwise the members beside the history are a summary of it, or settings.
            yield convert(_flatten(value), split), line, value


def _is_only_scored(record: LogRecord) -> bool:
    """Whether an item's objectives are all scores with no split, as those of a search result or an example are."""
    objectives = [(split, name) for split, name, _ in record.values if names.is_objective(name)]
    return bool(objectives) and all(not split and names.is_evaluative(name) for split, name in objectives)


def best_metric(value: Any) -> tuple[str, bool | None] | None:
    """Returns the metric that a Hugging Face state's `best_metric` is a value of, and whether higher is better."""
    history = value.get("log_history") if isinstance(value, dict) else None
    if not isinstance(history, list) or not isinstance(best := value.get("best_metric"), float):
        return None
    columns: dict[str, list[float]] = {}
    for key, item in (member for entry in history if isinstance(entry, dict) for member in entry.items()):
        if key.startswith("eval_") and isinstance(item, float):
            columns.setdefault(names.without_split(key)[1], []).append(item)
    for metric in sorted(columns, key=lambda metric: names.prominence(metric, validated=True)):
        low = min(columns[metric])
        high = max(columns[metric])
        if best in (low, high):
            return metric, None if low == high or names.is_objective(metric) else best == high
    return None


def _nested_records(
    value: dict[str, Any], convert: Converter, split: str | None, line: int
) -> Iterator[tuple[LogRecord, int, Any]]:
    columns = {key: item for key, item in value.items() if isinstance(item, list) and item and _is_flat(item)}
    own = from_fields(_flatten(value))
    listed = [names.without_split(key)[1] for key in columns]
    # Beside a single loss, lists of scores are by class, and not by epoch.
    is_by_class = any(names.is_main_objective(name) for _, name, _ in own.values) and not any(
        map(names.is_loss, listed)
    )
    if not own.placed and not is_by_class and any(map(names.is_objective, listed)):
        yield from _column_records(columns | _columns_of_objects(value, columns), split, line)
        return
    if own.placed and own.has_objective and "log_history" not in value and not _holds_list_of_objects(value):
        return
    for key, item in value.items():
        if key.lower() in _SETTINGS or key.lower().startswith("best"):
            continue
        numbered = re.fullmatch(r"(epoch|step)[ _-]?(\d{1,9})", key.lower())
        for record, item_line, part in records(item, convert, names.SPLITS.get(key.lower(), split), line):
            if numbered and not record.placed:
                setattr(record, numbered[1], int(numbered[2]))
            if (record.placed or record.is_misplaced) and record.values:
                yield record, item_line, part


def _columns_of_objects(value: dict[str, Any], columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Returns a column for each member of the objects that are listed beside the columns, one for each row."""
    lengths = {len(column) for column in columns.values()}
    found: dict[str, list[Any]] = {}
    for key, items in value.items():
        if (
            isinstance(items, list)
            and len(items) in lengths
            and all(isinstance(item, dict) for item in items)
        ):
            found |= {
                f"{key}/{name}": [item.get(name) for item in items] for name in list(items[0])[:_MAX_MEMBERS]
            }
    return found


def _column_records(
    columns: dict[str, list[Any]], split: str | None, line: int
) -> Iterator[tuple[LogRecord, int, Any]]:
    """Yields records from a list of values for each name, as in Keras's history.

    Only lists of one length are paired.
    """
    lengths = sorted({len(column) for column in columns.values()})
    for length in lengths:
        for i in range(length):
            row = {key: column[i] for key, column in columns.items() if len(column) == length}
            record = from_fields(row.items(), split)
            if not record.placed:
                record.count_as(i + 1, "The lists have no epoch or step, so their items are counted.")
            yield record, line, row


def _holds_list_of_objects(value: dict[str, Any]) -> bool:
    return any(
        isinstance(item, list)
        and item
        and isinstance(item[0], dict)
        and from_fields(_flatten(item[0])).placed
        for item in value.values()
    )


def _is_flat(items: list[Any]) -> bool:
    return not isinstance(items[0], list | dict)


def _flatten(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, item in value.items():
        if not isinstance(item, dict):
            yield prefix + key, item
        elif key.lower() in ("metrics", "metric", "logs", "data", "values", "stats", "results", "scalars"):
            yield from _flatten(item, prefix)
        elif key.lower() not in _SETTINGS and len(item) <= _MAX_MEMBERS:
            yield from _flatten(item, f"{prefix}{key}/")
