"""A checkpoint, read a piece at a time, and again if it is saved anew."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter, deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from ...common.errors import TmonError
from ...common.names import natural_key
from ...common.wording import counted
from ...events import Detail, Event, Note, Progress, Reset, TensorsRead
from ...events.file_facts import CheckpointScanned, StoredNonFinite, StoredRole
from ...events.files import LEFT_OUT
from ...events.summary import Summary, pool
from ...run.source import Source
from ...run.tensor_set import Tensor, TensorSet
from .contents import NamedTensor, Role, shown
from .non_finite import non_finite_role
from .opening import read_contents, shard_note
from .stored import ITEM_BYTES, StoredTensor
from .summaries import c_kernel, packed_summaries

if TYPE_CHECKING:
    from .details import Distribution

_PART_BYTES = 2**24
_POLL_BYTES = 2**28
_MAX_THREADS = 4
_SAVED_S = 2.0  # A file that has been left alone for this long is no longer being written.


class _ElementRange(NamedTuple):
    """The elements of one tensor that a thread summarises in one go."""

    tensor: NamedTensor
    first: int
    stop: int


class CheckpointTensors(TensorSet):
    """A checkpoint's tensors, as far as they have been summarised."""

    in_natural_order = True

    def __init__(self, source: CheckpointSource, tensors: dict[str, Tensor], unread: dict[str, str]) -> None:
        self._source = source
        self._tensors = tensors
        self._unread = unread
        self._names = sorted(tensors, key=natural_key)

    def names(self) -> list[str]:
        return self._names

    def get(self, name: str) -> Tensor | None:
        return self._tensors.get(name)

    def select(self, name: str | None, offset: int = 0) -> None:
        self._source.selected = None if name is None else (name, offset)

    def detail(self, name: str) -> Detail | None:
        detail = self._source.detail
        return detail if detail is not None and detail.name == name else None

    def unread(self) -> Mapping[str, str]:
        return self._unread


class CheckpointSource(Source):
    """Every tensor is checked for NaN and Inf. The weights are listed, and any other that holds them."""

    def __init__(self, path: str, whole: bool = False) -> None:
        self.name = path
        # Set by the screens: a tensor, and the first value to show.
        self.selected: tuple[str, int] | None = None
        self.detail: Detail | None = None
        self._whole = whole
        self._threads = ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0))))
        self._begin()

    def _begin(self) -> None:
        self._version = self._status()
        self._contents = {each.name: each for each in read_contents(self.name, self._whole)}
        self._listed = {each.name for each in shown(list(self._contents.values()))}
        self._waiting = deque(part for each in self._contents.values() for part in _parts(each))
        self._total_bytes = sum(each.stored.byte_count for each in self._contents.values())
        self._done_bytes = 0
        self._rows: dict[str, bytes] = {}  # Of the tensor that is partly read.
        self._summaries: dict[str, Summary] = {}
        self._tensors = {name: _unread(each) for name, each in self._contents.items() if each.stored.unread}
        self._distribution: tuple[str, Distribution] | None = None
        self._detailed: tuple[str, int] | None = None
        self.detail = None
        self.caught_up = False

    def poll(self) -> list[Event]:
        if self.caught_up:
            return self._restart_if_saved_again() or self._detail_selected_tensor()
        self._summarise_more()
        self.caught_up = not self._waiting
        events: list[Event] = [self._listing(), Progress(self.name, self._done_bytes, self._total_bytes)]
        if self.caught_up and self._status() != self._version:
            raise TmonError(
                f"{self.name} was written to while it was read.", "Try again when it has been saved."
            )
        return events + self._scan_results() if self.caught_up else events

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _status(self) -> tuple[float, int] | None:
        with contextlib.suppress(OSError):
            status = os.stat(self.name)
            return status.st_mtime, status.st_size
        return None

    def _restart_if_saved_again(self) -> list[Event]:
        status = self._status()
        if status is None or status == self._version or abs(time.time() - status[0]) < _SAVED_S:
            return []
        try:
            self._begin()
        except TmonError as error:
            return [Note(self.name, "saved", f"The figures are of an earlier save. {error.message}")]
        return [Reset(self.name)]

    def _summarise_more(self) -> None:
        c_kernel()  # Once, and not in each thread.
        parts = []
        limit = self._done_bytes + _POLL_BYTES
        while self._waiting and self._done_bytes < limit:
            part = self._waiting.popleft()
            parts.append(part)
            self._done_bytes += (part.stop - part.first) * ITEM_BYTES[part.tensor.stored.dtype]
        results = self._threads.map(
            lambda part: packed_summaries(part.tensor.stored, part.first, part.stop), parts
        )
        for (tensor, _, stop), rows in zip(parts, results):
            self._rows[tensor.name] = self._rows.get(tensor.name, b"") + rows
            if stop == tensor.stored.count:
                summary = pool(self._rows.pop(tensor.name))
                self._summaries[tensor.name] = summary
                if tensor.name in self._listed or non_finite_role(tensor, summary):
                    self._tensors[tensor.name] = _described(tensor, summary)

    def _listing(self) -> TensorsRead:
        unread = {name: each.stored.unread for name, each in self._contents.items() if each.stored.unread}
        return TensorsRead(self.name, CheckpointTensors(self, dict(self._tensors), unread))

    def _scan_results(self) -> list[Event]:
        unlisted = Counter(each.role for name, each in self._contents.items() if name not in self._tensors)
        unread = [each for each in self._contents.values() if each.stored.unread]
        notes = {
            "unlisted": _unlisted_note(unlisted) if unlisted else "",
            "shard": "" if self._whole else shard_note(self.name),
            LEFT_OUT: _unread_note(unread) if unread else "",
        }
        non_finite = [
            StoredNonFinite(name, role, summary)
            for name, summary in self._summaries.items()
            if (role := non_finite_role(self._contents[name], summary))
        ]
        scanned = CheckpointScanned(self.name, len(self._summaries), non_finite)
        return [scanned, *(Note(self.name, topic, text) for topic, text in notes.items() if text)]

    def _detail_selected_tensor(self) -> list[Event]:
        selected = self.selected
        if selected is None or selected == self._detailed or selected[0] not in self._summaries:
            return []
        if self._status() != self._version:
            return []
        from . import details

        self._detailed = selected
        name, offset = selected
        stored = self._contents[name].stored
        if self._distribution is None or self._distribution[0] != name:
            self._distribution = name, details.distribution_of(stored)
        histogram, channels = self._distribution[1]
        offset = max(0, min(offset, stored.count - 1))
        values = details.values_from(stored, offset)
        self.detail = Detail(0, 0, name, histogram, 0 if channels else None, channels, offset, values)
        return [self._listing()]


def _parts(tensor: NamedTensor) -> list[_ElementRange]:
    stored = tensor.stored
    if stored.unread:
        return []
    # One whose elements are out of order is read whole, and so only once.
    size = _PART_BYTES // ITEM_BYTES[stored.dtype] if stored.strides is None else max(stored.count, 1)
    return [
        _ElementRange(tensor, at, min(at + size, stored.count)) for at in range(0, max(stored.count, 1), size)
    ]


def _unlisted_note(roles: Counter[Role]) -> str:
    parts = []
    if roles[Role.OPTIMIZER]:
        parts.append(f"{counted(roles[Role.OPTIMIZER], 'tensor')} of optimizer state")
    if roles[Role.OTHER]:
        parts.append(counted(roles[Role.OTHER], "other tensor"))
    return f"Checked for NaN and Inf, and not listed: {' and '.join(parts)}."


def _unread_note(unread: list[NamedTensor]) -> str:
    first = unread[0]
    return (
        f"{counted(len(unread), 'tensor')} could not be checked, such as {first.name}: {first.stored.unread}."
    )


def _unread(tensor: NamedTensor) -> Tensor:
    stored: StoredTensor = tensor.stored
    return Tensor(
        tensor.name, shape=stored.shape or None, dtype=stored.dtype, remark=f"unread: {stored.unread}"
    )


def _described(tensor: NamedTensor, summary: Summary) -> Tensor:
    stored = tensor.stored
    figures = summary.min, summary.max, summary.mean, summary.std, summary.abs_mean, summary.rms
    spoilt = non_finite_role(tensor, summary) not in (None, StoredRole.MASK)
    remark = stored.remark or (tensor.role.value if tensor.role is Role.OPTIMIZER else "")
    return Tensor(
        tensor.name, "", stored.shape, stored.dtype, summary.total, *figures, spoilt, summary, remark=remark
    )
