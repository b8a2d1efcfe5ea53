"""The ops of a hunted step, with which tensors each took and gave. It holds no tensor."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from torch import Tensor

from ...trace.listener import Call

_MAX_LEADING_OPS = 8


class History:
    """Keeps the ops in one flat list, since a container for each op would set off Python's collector every few steps.

    Each op is its Call, or None for a view; its inputs' identities; and its outputs', negated. An op's
    position is that of its Call. A freed tensor's identity may be used again.
    """

    def __init__(self) -> None:
        self._items: list[Call | int | None] = []

    @property
    def end(self) -> int:
        return len(self._items)

    def add(self, call: Call | None, inputs: list[Tensor], outputs: list[Tensor]) -> int:
        items = self._items
        position = len(items)
        items.append(call)
        for tensor in inputs:
            items.append(tensor._cdata)
        for tensor in outputs:
            items.append(-tensor._cdata)
        return position

    def add_view(self, base: Tensor, view: Tensor) -> None:
        self._items += None, base._cdata, -view._cdata

    def leading_to(self, position: int) -> list[Call]:
        """Returns the last few ops whose results went into this one, in the order in which they ran."""
        own = itertools.takewhile(lambda item: isinstance(item, int), self._items[position + 1 :])
        inputs = {item for item in own if isinstance(item, int) and item > 0}
        return list(itertools.islice(self._makers(position, inputs), _MAX_LEADING_OPS))[::-1]

    def maker_of(self, identity: int, position: int) -> Call | None:
        """Returns the op that gave a tensor its values, past any views."""
        return next(self._makers(position, {identity}), None)

    def _makers(self, position: int, wanted: set[int]) -> Iterator[Call]:
        inputs: set[int] = set()
        outputs: set[int] = set()
        for item in reversed(self._items[:position]):
            if isinstance(item, int):
                (inputs if item > 0 else outputs).add(abs(item))
                continue
            if not wanted.isdisjoint(outputs):
                wanted = (wanted - outputs) | inputs
                if item is not None:
                    yield item
            inputs = set()
            outputs = set()
