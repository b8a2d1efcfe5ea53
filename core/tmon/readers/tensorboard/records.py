"""TensorBoard's event files: their records, and the few messages in them that tmon reads."""

from __future__ import annotations

import os
import re
import struct
from typing import Any

from ...common.metric_names import SPLITS
from ..base.message_classes import MessageClasses

_HEADER = struct.Struct("<QI")  # The length of the data, and the checksum of that length.
_FOOTER = struct.Struct("<I")  # The checksum of the data.
_LONGEST_RECORD = 2**31
_LENGTH_END = re.compile(rb"\0\0\0\0(?!\0\0\0\0)....", re.DOTALL)
SESSION_START = 1

# The parts of TensorFlow's messages that tmon reads.
_MESSAGES = {
    "Event": {1: "wall_time double", 2: "step int64", 5: "summary Summary", 7: "session_log SessionLog"},
    "SessionLog": {1: "status int32"},
    "Summary": {1: "value *Value"},
    "Value": {
        1: "tag bytes",
        2: "simple_value float",
        5: "histo Histogram",
        8: "tensor Tensor",
        9: "metadata Metadata",
    },
    "Histogram": {
        1: "min double",
        2: "max double",
        3: "num double",
        4: "sum double",
        5: "sum_squares double",
        6: "bucket_limit *double",
        7: "bucket *double",
    },
    "Tensor": {
        1: "dtype int32",
        4: "tensor_content bytes",
        5: "float_val *float",
        6: "double_val *double",
        7: "int_val *int32",
        8: "string_val *bytes",
        10: "int64_val *int64",
    },
    "Metadata": {1: "plugin_data PluginData"},
    "PluginData": {1: "plugin_name bytes", 2: "content bytes"},
    # Events that are parsed as one message: protobuf merges them, and so gives each field as a column.
    "Events": {2: "step *int64", 5: "summary Summaries", 7: "session_log SessionLog"},
    "Summaries": {1: "value Values"},
    "Values": {1: "tag *bytes", 2: "simple_value *float", 8: "tensor Tensor", 9: "metadata Metadatas"},
    "Metadatas": {1: "plugin_data PluginNames"},
    "PluginNames": {1: "plugin_name *bytes"},
    # What `add_hparams` writes as a plugin's content.
    "HParams": {3: "session_start_info SessionStart"},
    "SessionStart": {1: "hparams *HParam"},
    "HParam": {1: "key bytes", 2: "value Setting"},
    "Setting": {2: "number_value double", 3: "string_value bytes", 4: "bool_value bool"},
}
_PACKED = {1: "<f", 2: "<d", 3: "<i", 9: "<q", 19: "<e"}  # By TensorFlow's number for the dtype.
message_class = MessageClasses(_MESSAGES)


def _checksum(data: bytes) -> int:
    import google_crc32c

    return _masked(google_crc32c.value(data))


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def is_record_start(data: bytes, at: int = 0) -> bool:
    if len(data) < at + _HEADER.size:
        return False
    length, checksum = _HEADER.unpack_from(data, at)
    return bool(length < _LONGEST_RECORD and checksum == _checksum(data[at : at + 8]))


class RecordSplitter:
    """Cuts a stream into records. After one that is damaged, it finds the next."""

    def __init__(self) -> None:
        self.count = 0  # Of whole records.
        self.damaged: list[int] = []  # For each gap, how many records came before it.
        self._rest = bytearray()
        self._needed = 0  # The length that `_rest` must reach to hold its first record.
        self._lengths: dict[bytes, int] = {}  # Of the headers that have been checked.
        self._searching = False

    def feed(self, new: bytes) -> list[bytes]:
        from google_crc32c import value as crc_of

        self._rest += new
        # Copying a large record with each piece would take quadratic time.
        if len(self._rest) < self._needed:
            return []
        data = bytes(self._rest)
        at = 0
        self._needed = 0
        records = []
        size = len(data)
        lengths = self._lengths
        footer = _FOOTER.unpack_from
        while (start := at + _HEADER.size) <= size:
            length = lengths.get(data[at:start])
            if length is None and is_record_start(data, at):
                length = _HEADER.unpack_from(data, at)[0]
                lengths[data[at:start]] = length
            if length is not None:
                end = start + length
                if end + _FOOTER.size > size:
                    self._needed = end + _FOOTER.size - at
                    break
                record = data[start:end]
                crc = crc_of(record)
                # `_masked`, written out, since this runs once for each scalar.
                if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF == footer(data, end)[0]:
                    records.append(record)
                    at = end + _FOOTER.size
                    self._searching = False
                    continue
            if not self._searching:
                self.damaged.append(self.count + len(records))
            at = _next_candidate(data, at + 1)
            self._searching = True
        del self._rest[:at]
        self.count += len(records)
        return records

    def finish(self) -> list[bytes]:
        """Returns the records after one that was cut short, and claims more bytes than all that follow it."""
        records = []
        at = 1
        while (at := _next_candidate(self._rest, at)) + _HEADER.size <= len(self._rest):
            if not is_record_start(bytes(self._rest[at : at + _HEADER.size])):
                at += 1
                continue
            if not self._searching:
                self.damaged.append(self.count)
            self._searching = True
            self._needed = 0
            del self._rest[:at]
            records += self.feed(b"")
            at = 1
        return records


def _next_candidate(data: bytes | bytearray, at: int) -> int:
    """Returns where a record may start: the high half of its length is zero, and its checksum is not."""
    zeros = _LENGTH_END.search(data, at + 4)
    return zeros.start() - 4 if zeros else max(at, len(data) - _HEADER.size + 1)


def scalar_columns(records: list[bytes]) -> tuple[list[int], list[bytes], list[float]] | None:
    """Returns the steps, tags and numbers of the records, or None unless each holds one scalar and its step."""
    from google.protobuf.message import DecodeError

    try:
        events = message_class("Events").FromString(b"".join(records))
    except DecodeError:
        return None
    value = events.summary.value
    count = len(records)
    numbers = value.simple_value
    if not numbers and list(value.metadata.plugin_data.plugin_name) == [b"scalars"] * count:
        numbers = value.tensor.float_val or value.tensor.double_val
    if events.HasField("session_log") or not len(events.step) == len(value.tag) == len(numbers) == count:
        return None
    return list(events.step), list(value.tag), list(numbers)


def scalar_of(tensor: Any) -> float | None:
    """Returns the number in a tensor of the `scalars` plugin."""
    for values in (tensor.float_val, tensor.double_val, tensor.int_val, tensor.int64_val):
        if values:
            return float(values[0])
    layout = _PACKED.get(tensor.dtype)
    whole = layout is not None and len(tensor.tensor_content) == struct.calcsize(layout)
    return float(struct.unpack(layout, tensor.tensor_content)[0]) if layout and whole else None


def hparams_of(content: bytes) -> dict[str, str]:
    found = {}
    for entry in message_class("HParams").FromString(content).session_start_info.hparams:
        for _, value in entry.value.ListFields():
            text = (
                value.decode(errors="replace") if isinstance(value, bytes) else str(value).removesuffix(".0")
            )
            found[entry.key.decode(errors="replace")] = text
    return found


def _holds_events(folder: str) -> bool:
    try:
        return any("tfevents" in name for name in os.listdir(folder))
    except OSError:
        return False


def is_hparams_folder(folder: str) -> bool:
    """Whether `add_hparams` made the folder, which it names after the time."""
    return bool(re.fullmatch(r"\d{10}\.\d+", os.path.basename(folder)))


def folder_series(folder: str, tag: str) -> str:
    """`add_scalars("loss", {"val": x})` writes the tag `loss` to a folder `loss_val`. This gives `val`."""
    parent, name = os.path.split(os.path.abspath(folder))
    prefix = tag.replace("/", "_") + "_"
    return name.removeprefix(prefix) if name.startswith(prefix) and _holds_events(parent) else ""


def folder_split(folder: str) -> str | None:
    """Returns the split of one of a set of folders such as `train` and `validation`, which share their tags."""
    parent, name = os.path.split(os.path.abspath(folder))
    if (split := SPLITS.get(name.lower())) is None:
        return None
    found = {SPLITS[other] for other in SPLITS if _holds_events(os.path.join(parent, other))}
    return split if "train" in found and len(found) > 1 else None
