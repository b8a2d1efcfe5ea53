"""A TensorBoard event file that is followed as it grows."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from itertools import accumulate
from operator import ne
from typing import Any

from ...common.errors import TmonError
from ...events import Event, Unreadable
from ...events.files import Purge
from ..base.followed_file import FollowedFile, RunFiles
from ..base.limits import refusing
from ..base.log_survey import Form
from ..base.tail import Rewritten
from ..base.text import head_of
from ..logs import settings
from ..logs.metric_builder import unmarked_note
from . import records as tensorboard
from .histograms import Histograms
from .scalars import TagMetricBuilder, TagPoints

_CHUNK_BYTES = 2**19
_MIN_IN_COLUMNS = 16
_LONGEST_SCALAR = 400
_WRITTEN_S = 1.0  # By then, the writer has finished the scalars of a step.


def is_event_file(path: str) -> bool:
    """Goes by the name first, since the first record may be damaged or not yet written."""
    head = head_of(path)
    if "tfevents" in os.path.basename(path) and not path.endswith(".gz"):
        return True
    return head[4:8] == bytes(4) and tensorboard.is_record_start(head)


class EventFile(FollowedFile):
    """A TensorBoard file.

    Its scalars become metrics, and its histograms tensors. Images, audio and graphs are passed over.
    """

    def __init__(self, path: str, state: RunFiles, histograms: Histograms) -> None:
        super().__init__(path, state)
        self._histograms = histograms
        self._splitter = tensorboard.RecordSplitter()
        self._scalars = TagMetricBuilder(state.run, path, os.path.dirname(path) or ".")
        self._points: dict[bytes, TagPoints] = {}
        self._plugins: dict[bytes, bytes] = {}  # By tag. Only a tag's first value need name it.
        self._has_histograms = False
        self._step: int | None = None
        self._group = 0
        self._reported = 0

    @property
    def recognised(self) -> bool:
        return bool(self._points or self._has_histograms or self.settings)

    @property
    def form(self) -> Form:
        return Form.TENSORBOARD

    @property
    def supervised(self) -> bool:
        return self._scalars.trainer.profile.supervised

    def notes(self) -> dict[str, str]:
        return {"relaunch": self._scalars.relaunches.note, "unmarked": unmarked_note(self._scalars.unmarked)}

    def problem(self) -> TmonError:
        if self._splitter.damaged and not self._splitter.count:
            return TmonError(
                f"{self.path} is named as a TensorBoard file, and is not one.", "Check the path."
            )
        return TmonError(
            f"{self.path} is a TensorBoard file with no scalars or histograms.",
            "A writer flushes every two minutes. For a whole run, give the folder.",
        )

    def _read_all(self, final: bool) -> Iterator[Event | None]:
        while (data := self.tail.read_bytes(_CHUNK_BYTES)) is not None:
            yield from self._read_records(self._splitter.feed(data))
            yield from self._scalars.flush(before_group=self._group)
            yield None
        if self.tail.successor():
            raise Rewritten
        if final or abs(time.time() - (self.tail.modified or 0.0)) > _WRITTEN_S:
            yield from self._read_records(self._splitter.finish())
            yield from self._scalars.flush()
        elif not self._scalars.awaits_epoch(self._group):
            yield from self._scalars.flush()
        for before in self._splitter.damaged[self._reported :]:
            self._reported += 1
            yield Unreadable(self._state.run, f"{self.path}:{before + 1}", "A damaged record was left out.")

    def _read_records(self, records: list[bytes]) -> Iterator[Event]:
        """Reads runs of plain scalars in columns, and halves the records until it finds such runs."""
        if len(records) < _MIN_IN_COLUMNS:
            if records:
                yield from self._read_each(records)
        elif max(map(len, records)) < _LONGEST_SCALAR and (columns := tensorboard.scalar_columns(records)):
            self._add_columns(*columns)
        else:
            yield from self._read_records(records[: len(records) // 2])
            yield from self._read_records(records[len(records) // 2 :])

    def _add_columns(self, steps: list[int], tags: list[bytes], numbers: list[float]) -> None:
        # A new group begins wherever the step changes.
        groups = list(accumulate(map(ne, steps, [self._step, *steps]), initial=self._group))[1:]
        self._step = steps[-1]
        self._group = groups[-1]
        places: dict[bytes, list[int]] = {tag: [] for tag in dict.fromkeys(tags)}
        for at, tag in enumerate(tags):
            places[tag].append(at)
        for tag, own in places.items():
            points = self._points.get(tag) or self._new_tag(tag)
            points.steps += map(steps.__getitem__, own)
            points.values += map(numbers.__getitem__, own)
            points.groups += map(groups.__getitem__, own)

    def _read_each(self, records: list[bytes]) -> Iterator[Event]:
        from google.protobuf.message import DecodeError

        parse = tensorboard.message_class("Event").FromString
        known = self._points
        for record in records:
            try:
                event = parse(record)
                step = event.step
                if step != self._step:
                    self._step = step
                    self._group += 1
                values = event.summary.value
                for value in values:
                    number = value.simple_value
                    if not number and not value.HasField("simple_value"):
                        number = self._read_other(value, step, event.wall_time)
                        if number is None:
                            continue
                    points = known.get(value.tag) or self._new_tag(value.tag)
                    points.steps.append(step)
                    points.values.append(number)
                    points.groups.append(self._group)
            except DecodeError:
                self._splitter.damaged.append(self._splitter.count)
                continue
            if not values and event.session_log.status == tensorboard.SESSION_START:
                yield from self._scalars.flush()
                yield Purge(self._state.run, step)

    def _new_tag(self, tag: bytes) -> TagPoints:
        self.tags.append(tag.decode(errors="replace"))
        self._points[tag] = self._scalars.waiting.setdefault(self.tags[-1], TagPoints())
        return self._points[tag]

    def _read_other(self, value: Any, step: int, wall_time: float) -> float | None:
        """Takes in a histogram or settings, or returns the number of a scalar that is stored as a tensor."""
        if value.HasField("histo"):
            self._has_histograms = True
            self._histograms.add(value.tag.decode(errors="replace"), step, wall_time, value.histo, self.path)
            return None
        plugin = value.metadata.plugin_data.plugin_name or self._plugins.get(value.tag, b"")
        self._plugins[value.tag] = plugin
        if plugin == b"hparams":
            self.settings |= tensorboard.hparams_of(value.metadata.plugin_data.content)
        # Hugging Face's Trainer writes its arguments as a text.
        elif plugin == b"text" and value.tag == b"args/text_summary" and value.tensor.string_val:
            with refusing(self.path):
                self.settings |= settings.parse_json(value.tensor.string_val[0].decode(errors="replace"))
        return tensorboard.scalar_of(value.tensor) if plugin == b"scalars" else None
