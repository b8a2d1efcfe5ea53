"""Every step of one rank, packed into arrays. Step objects would take five times the memory."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import compress
from operator import itemgetter
from types import NoneType
from typing import Any

from ..events import OtherUpdate, Step


class _Shape:
    """Which fields of a step, or of another optimizer's update, hold numbers, and of which types."""

    def __init__(self, names: tuple[str, ...], types: tuple[type, ...]) -> None:
        self.is_number = [kind not in (NoneType, str, tuple) for kind in types]
        self.names = list(compress(names, self.is_number))
        self.types = list(compress(types, self.is_number))


# The shape of a step, and the name and the shape of each further optimizer's update.
_Shapes = tuple[_Shape, tuple[tuple[str, _Shape], ...]]


class StepLog:
    """Steps in the order of their numbers. With `most`, the oldest are dropped once there are twice as many."""

    def __init__(self, most: int | None = None) -> None:
        self._most = most
        self._numbers = array("q")
        self._starts = array("q")  # Where each step's figures begin in `_figures`.
        self._shapes: list[_Shapes] = []
        self._figures = array("d")
        self._shape_by_types: dict[tuple[type, ...], _Shape] = {}
        self._known_shapes: dict[_Shapes, _Shapes] = {}

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Step]:
        return map(self._unpack, range(len(self)))

    def __getitem__(self, place: int) -> Step:
        return self._unpack(place)

    def numbers(self) -> Iterator[int]:
        return iter(self._numbers)

    def count_up_to(self, number: int) -> int:
        """Returns how many of the steps have this number or a lower one."""
        return bisect_right(self._numbers, number)

    def columns(self, names: Collection[str], start: int, stop: int) -> Iterator[dict[str, Sequence[float]]]:
        """Yields the named fields of some steps, far quicker than the steps can be unpacked.

        Each item is for a group of steps that have the same fields. It lacks those that are None.
        """
        starts_by_shape: dict[_Shape, list[int]] = defaultdict(list)
        for (shape, _), at in zip(self._shapes[start:stop], self._starts[start:stop]):
            starts_by_shape[shape].append(at)
        for shape, starts in starts_by_shape.items():
            # An itemgetter of one item returns no tuple, so it gets one more, which is cut off.
            pick = itemgetter(*starts, 0)
            with memoryview(self._figures) as figures:
                columns = {
                    name: pick(figures[offset:])[:-1]
                    for offset, name in enumerate(shape.names)
                    if name in names
                }
            yield columns

    def fields(self) -> set[str]:
        """The fields that any step has had."""
        own = {name for shape, _ in self._known_shapes for name in shape.names}
        return own | ({"others"} if any(others for _, others in self._known_shapes) else set())

    def get(self, number: int) -> Step | None:
        place = bisect_left(self._numbers, number)
        return self._unpack(place) if place < len(self) and self._numbers[place] == number else None

    def put(self, step: Step) -> None:
        """Stores a step, which replaces any of the same number."""
        start = len(self._figures)
        shapes = self._pack(step), tuple((other.name, self._pack(other)) for other in step.others)
        shapes = self._known_shapes.setdefault(shapes, shapes)
        place = bisect_left(self._numbers, step.step)
        if place < len(self) and self._numbers[place] == step.step:
            self._starts[place] = start
            self._shapes[place] = shapes
            return
        self._numbers.insert(place, step.step)
        self._starts.insert(place, start)
        self._shapes.insert(place, shapes)
        if self._most is not None and len(self) > 2 * self._most:
            self._drop_oldest(len(self) - self._most)

    def _pack(self, record: Step | OtherUpdate) -> _Shape:
        types = tuple(map(type, record))
        shape = self._shape_by_types.get(types)
        if shape is None:
            shape = _Shape(record._fields, types)
            self._shape_by_types[types] = shape
        figures: Iterator[Any] = compress(record, shape.is_number)
        self._figures.extend(figures)
        return shape

    def _unpack(self, place: int) -> Step:
        at = self._starts[place]

        def take(shape: _Shape) -> dict[str, Any]:
            nonlocal at
            figures = self._figures[at : at + len(shape.names)]
            at += len(figures)
            return {name: kind(value) for name, kind, value in zip(shape.names, shape.types, figures)}

        own, others = self._shapes[place]
        figures = take(own)
        updates = (OtherUpdate(name, None, None, None)._replace(**take(shape)) for name, shape in others)
        return Step(**figures, others=tuple(updates))

    def _drop_oldest(self, count: int) -> None:
        del self._numbers[:count], self._starts[:count], self._shapes[:count]
        first = min(self._starts)
        del self._figures[:first]
        self._starts = array("q", [start - first for start in self._starts])
