"""Finds which of the job's variables holds more and more memory, by comparing two surveys of them.

It starts from the running functions, and not from the garbage collector's list of all objects, which takes
seconds to go through. It keeps only names and sizes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from ....events import Holder
from ...hooks import frames
from ...hooks.internals import next_sequence_nr
from ...job.footprints import footprint_of
from .registries import count_objects, registries
from .source_lines import Scope, is_own_code, source_of

_MAX_OBJECTS = 10_000
_MAX_ATTRIBUTES = 256
_MAX_DEPTH = 6
_MAX_GROWING = 128
_MAX_HOLDERS = 4  # By each measure.
# How many of a container's latest items are weighed. Tensors take more, since many may be views of one storage.
_WEIGHED_ITEMS = 4
_WEIGHED_TENSOR_ITEMS = 256
_FEW_ITEMS = 32  # A container of more is taken to hold items of one kind.
# The bounds on a chain of autograd nodes that is taken for a graph which grows from step to step.
_MIN_LINKS = 8
_MAX_LINKS = 20_000
_CONTAINERS = (dict, list, deque, tuple, set)
_PLAIN = (int, float, str, bool, type(None), type, ModuleType, FunctionType)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class _Variable(NamedTuple):
    """A value, with how the job's code reaches it."""

    path: str
    name: str  # The last name in the path.
    scope: Scope  # The function, the class or the file whose code uses that name.
    value: Any
    owner: object = None
    depth: int = 0

    def source(self) -> str | None:
        return source_of(self.name, self.scope, self.value)


class _Part(NamedTuple):
    """A tensor, an array or a plain value inside one of a container's items."""

    nbytes: float
    on_host: bool = True
    has_graph: bool = False
    storage: int = 0  # The address of a tensor's storage, which other parts may share.
    stands_for: float = 1  # So many parts of an inner container, of which only a few are read.


class Survey:
    """The job's containers at one step. Make it on the training thread, inside `quiet`."""

    def __init__(
        self, step: int, models: Iterable[nn.Module], earlier: Survey | None, with_libraries: bool
    ) -> None:
        self.holders: list[Holder] = []  # The variables that have grown most since the earlier survey.
        self._step = step
        self._sequence_nr = next_sequence_nr()
        self._lengths: dict[str, int] = {}
        growing: list[tuple[Holder, _Variable]] = []
        for variable in _variables(models, with_libraries):
            if issubclass(type(variable.value), Tensor):
                if earlier and not self.holders and _reaches_back(variable.value, earlier._sequence_nr):
                    self.holders.append(Holder(variable.path, variable.source(), True))
            elif (kind := _container_kind(variable.value)) and (length := kind.__len__(variable.value)) > 1:
                self._lengths[variable.path] = length
                if earlier is not None and step > earlier._step:
                    added = length - earlier._lengths.get(variable.path, length)
                    if added > 0 and len(growing) < _MAX_GROWING:
                        growing.append((_weighed(variable, kind, added, step - earlier._step), variable))
        self.holders += _heaviest(growing)


def _heaviest(growing: list[tuple[Holder, _Variable]]) -> Iterator[Holder]:
    """Yields the few that weigh most by each measure, with their lines."""
    measures: tuple[Callable[[Holder], float], ...] = (
        lambda each: each.items_per_step * each.host_item_bytes,
        lambda each: each.items_per_step * each.device_item_bytes,
        lambda each: each.items_per_step if each.graphs else 0,
        lambda each: each.item_objects,
    )
    variables = dict(growing)
    ranked = (sorted(filter(measure, variables), key=measure, reverse=True) for measure in measures)
    for holder in dict.fromkeys(holder for holders in ranked for holder in holders[:_MAX_HOLDERS]):
        yield dataclasses.replace(holder, source=variables[holder].source())


def _container_kind(value: object) -> Any:
    """Returns the built-in class whose methods read a container without running the job's code, or None."""
    kind = type(value)
    return next((each for each in _CONTAINERS if issubclass(kind, each)), None)


def _variables(models: Iterable[nn.Module], with_libraries: bool) -> Iterator[_Variable]:
    """Yields the job's variables and what they hold, breadth first so that each value gets its shortest name."""
    waiting: deque[_Variable] = deque()
    libraries = []
    for frame in frames.stack():
        code = frame.f_code
        own = frames.variables(frame)
        if is_own_code(code):
            waiting += (_Variable(name, name, code, value) for name, value in own.items())
            shared = dict(frame.f_globals).items()
            waiting += (_Variable(name, name, code.co_filename, value) for name, value in shared)
        elif "self" in own:
            libraries.append(own["self"])
    waiting += (_Variable(type(each).__name__, "", type(each), each) for each in (*models, *libraries))
    seen: dict[int, object] = {}  # An id is only good while its object lives.
    yield from _search(waiting, seen)
    yield from _search(deque(_Variable(*each) for each in registries(with_libraries=False)), seen)
    for each in registries(with_libraries=True) if with_libraries else ():
        if id(each.value) not in seen:
            seen[id(each.value)] = each.value
            yield _Variable(*each)


def _search(waiting: deque[_Variable], seen: dict[int, object]) -> Iterator[_Variable]:
    limit = len(seen) + _MAX_OBJECTS
    while waiting and len(seen) < limit:
        variable = waiting.popleft()
        value = variable.value
        if id(value) in seen or issubclass(type(value), _PLAIN) or variable.name.startswith("__"):
            continue
        seen[id(value)] = value
        yield variable
        if variable.depth < _MAX_DEPTH and len(waiting) < _MAX_OBJECTS:
            waiting += _inside(variable)


def _inside(variable: _Variable) -> list[_Variable]:
    """Returns what a variable holds: a method's object, an object's attributes, or a short container's items."""
    path, name, scope, value, _, depth = variable
    if type(value) is MethodType:
        return [_Variable(type(value.__self__).__name__, "", scope, value.__self__, None, depth + 1)]
    if issubclass(type(value), Tensor):
        return []
    kind = _container_kind(value)
    if kind is None:
        path = type(value).__name__ if path == "self" else path
        return [
            _Variable(f"{path}.{key}", str(key), type(value), item, value, depth + 1)
            for key, item in _attributes_of(value)
        ]
    if kind.__len__(value) > _FEW_ITEMS or kind is set:
        return []
    found = []
    for key, item in list(dict.items(value)) if kind is dict else enumerate(list(kind.__iter__(value))):
        index = repr(key) if type(key) in (str, int) else "..."
        found.append(_Variable(f"{path}[{index}]", name, scope, item, None, depth + 1))
    return found


def _attributes_of(value: object) -> Iterator[tuple[object, object]]:
    """Yields an object's attributes with its class's containers, and for a module its children and buffers."""
    of_its_class = {key: item for key, item in vars(type(value)).items() if type(item) in (dict, list)}
    is_module = issubclass(type(value), nn.Module)
    for key, item in islice((of_its_class | frames.attributes(value)).items(), _MAX_ATTRIBUTES):
        if is_module and key in ("_modules", "_buffers"):
            yield from list(
                item.items()
            )  # A scripted module's tables are not mappings, but have this method.
        elif not (is_module and key in _MODULE_INTERNALS):
            yield key, item


def _latest_items(value: Any, kind: Any, count: int) -> list[object]:
    with contextlib.suppress(RuntimeError):  # Another thread is changing it.
        if kind is dict:
            items = reversed(dict.values(value))
        elif kind in (list, deque):
            items = kind.__reversed__(value)
        else:
            items = kind.__iter__(value)
        return list(islice(items, count))
    return []


def _oldest_items(value: Any, kind: Any, count: int) -> list[object]:
    with contextlib.suppress(RuntimeError):
        return list(islice(dict.values(value) if kind is dict else kind.__iter__(value), count))
    return []


def _weighed(variable: _Variable, kind: Any, added: int, steps: int) -> Holder:
    """Describes a container that has grown by `added` items in so many steps, from its latest items."""
    value = variable.value
    owner = variable.owner
    length = kind.__len__(value)
    latest = _latest_items(value, kind, _WEIGHED_ITEMS)
    parts = _parts_of_all(latest)
    graphs = any(part.has_graph for part in parts)
    if any(part.storage for part in parts):
        latest = _latest_items(value, kind, min(added, _WEIGHED_TENSOR_ITEMS))
        oldest = _oldest_items(value, kind, min(length - added, _WEIGHED_TENSOR_ITEMS))
        parts = _newly_held(_parts_of_all(latest), _parts_of_all(oldest))
    capacity = deque.maxlen.__get__(value) if kind is deque else None
    is_dataset = issubclass(type(owner), Dataset) and not issubclass(type(owner), IterableDataset)
    if kind is dict and is_dataset:  # A cache, with an entry for each example at most.
        with contextlib.suppress(Exception):
            capacity = len(owner)  # type: ignore[arg-type]
    return Holder(
        variable.path,
        None,
        graphs=graphs,
        items=length,
        capacity=capacity if capacity and capacity >= length else None,
        items_per_step=added / steps,
        host_item_bytes=_bytes_of(parts, on_host=True) / max(1, len(latest)),
        device_item_bytes=_bytes_of(parts, on_host=False) / max(1, len(latest)),
        item_objects=count_objects(latest[0]) if latest else 0,
    )


def _newly_held(parts: list[_Part], older: list[_Part]) -> list[_Part]:
    """Keeps one part for each storage, and none for a storage that was held before, as a dataset's or a weight's."""
    known = {part.storage for part in older}
    views = Counter(part.storage for part in parts)
    new = {part.storage: part for part in parts if part.storage and part.storage not in known}
    once = [part if views[storage] == 1 else part._replace(stands_for=1) for storage, part in new.items()]
    return once + [part for part in parts if not part.storage]


def _bytes_of(parts: list[_Part], on_host: bool) -> float:
    return sum(part.nbytes * part.stands_for for part in parts if part.on_host == on_host)


def _parts_of_all(items: list[object]) -> list[_Part]:
    return [part for item in items for part in _parts_of(item)]


def _parts_of(item: Any, depth: int = 0) -> Iterator[_Part]:
    """Yields the parts of an item that take memory. A few of an inner container's items stand for all of them."""
    kind = type(item)
    if issubclass(kind, Tensor):
        storage, nbytes, *_ = footprint_of(item) or (0, 0)
        yield _Part(nbytes, item.is_cpu, item.grad_fn is not None, storage)
    elif kind.__module__ == "numpy" and kind.__name__ == "ndarray":
        yield _Part(item.nbytes)
    elif kind in (bytes, bytearray, str, int, float):
        yield _Part(sys.getsizeof(item))
    elif depth < 3 and not issubclass(kind, (*_PLAIN, nn.Module)):
        container = item if _container_kind(item) else frames.attributes(item)
        container_kind = _container_kind(container)
        latest = _latest_items(container, container_kind, 8)
        scale = container_kind.__len__(container) / max(1, len(latest))
        for inner in latest:
            for part in _parts_of(inner, depth + 1):
                yield part._replace(stands_for=part.stands_for * scale)


def _reaches_back(tensor: Tensor, sequence_nr: int) -> bool:
    """Whether a tensor's graph is a long chain that goes back past this sequence number, as `total += loss` makes."""
    node: Any = tensor.grad_fn
    links = 0
    while node is not None and links < _MAX_LINKS:
        if node._sequence_nr() < sequence_nr:
            return links >= _MIN_LINKS
        parents = [parent for parent, _ in node.next_functions if parent is not None]
        node = min(parents, key=lambda parent: parent._sequence_nr(), default=None)
        links += 1
    return False
