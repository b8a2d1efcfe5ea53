"""Turns the lines of a recording into events, and gives each event of an open block only once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ...events import Event, Steps
from ...feed import codec, logged_values
from ...feed.blocks import Block, is_block
from ...feed.recording import RULE_OPTIONS
from ..base.limits import check_expansion
from .migration import from_format_1, with_what_was_seen


def is_rule_options(payload: bytes) -> bool:
    return payload.startswith(b'{"%b":' % RULE_OPTIONS.encode())


class LineDecoder:
    """Decodes one file. A block is seen several times as it grows in the second line, and last when it is appended."""

    def __init__(self, version: int) -> None:
        self._migrate = from_format_1 if version == 1 else None
        self._appended = 0  # The number of the latest block that has been appended.
        self._packed_bytes = 0
        self._unpacked_bytes = 0
        # What the open block held when it was last seen.
        self._open = 0  # Its number.
        self._payloads: Counter[bytes] = Counter()
        self._steps = 0
        self._logged = 0

    def events(self, payload: bytes) -> list[Event]:
        """Decodes an appended line. Raises ValueError, or LimitError."""
        if is_rule_options(payload):
            return []
        if not is_block(payload):
            return [with_what_was_seen(codec.decode(payload, self._migrate))]
        block = codec.loads(Block, payload)
        if not block.block:
            return list(map(codec.decode, self._payloads_of(block)))
        events = list(self._unseen(block))
        self._appended = block.block
        self._open = 0
        return events

    def open_events(self, block: Block) -> list[Event]:
        """Decodes the second line. Raises ValueError, or LimitError."""
        return list(self._unseen(block)) if block.block > self._appended and block.data else []

    def _payloads_of(self, block: Block) -> list[bytes]:
        payloads = block.payloads()
        self._packed_bytes += len(block.data)
        self._unpacked_bytes += sum(map(len, payloads))
        check_expansion(self._packed_bytes, self._unpacked_bytes)
        return payloads

    def _unseen(self, block: Block) -> Iterator[Event]:
        if block.block != self._open:
            self._open = block.block
            self._payloads = Counter()
            self._steps = 0
            self._logged = 0
        payloads = self._payloads_of(block)
        seen = self._payloads
        self._payloads = Counter(payloads)
        for payload in payloads:
            if seen[payload] > 0:
                seen[payload] -= 1
            elif codec.kind_of(payload) == logged_values.KIND:
                metrics = logged_values.decode(payload)
                yield from metrics[self._logged :]
                self._logged = len(metrics)
            elif isinstance(event := codec.decode(payload), Steps):
                yield Steps(event.rank, event.steps[self._steps :])
                self._steps = len(event.steps)
            else:
                yield event
