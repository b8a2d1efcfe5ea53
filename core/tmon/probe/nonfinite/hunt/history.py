"""The ops of a hunted step, with which tensors each took and gave. It holds no tensor."""

from __future__ import annotations

from collections.abc import Iterator

from ...tracing.listener import Call

_MOST_LEADING_OPS = 8


class History(list[tuple[Call, list[int], list[int]]]):
    """Each op with the identities of its inputs and outputs. A freed tensor's identity may be used again."""

    def leading_to(self, position: int) -> list[Call]:
        """The last few ops whose results went into this one, in the order in which they ran."""
        calls = zip(range(_MOST_LEADING_OPS), self._makers(position, set(self[position][1])))
        return [call for _, call in calls][::-1]

    def maker_of(self, identity: int, position: int) -> Call | None:
        """The op that gave a tensor its values, past any views."""
        return next(self._makers(position, {identity}), None)

    def _makers(self, position: int, wanted: set[int]) -> Iterator[Call]:
        for call, inputs, outputs in reversed(self[:position]):
            if not wanted.isdisjoint(outputs):
                wanted = (wanted - set(outputs)) | set(inputs)
                if not call.schema.is_view:
                    yield call
