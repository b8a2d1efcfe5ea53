"""Events and requests as strict JSON. Decoding checks every type, since the other side may not be ours."""

from __future__ import annotations

import base64
import dataclasses
import functools
import json
import math
import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .. import events
from ..summary import WIDTH

T = TypeVar("T")


def _subclasses(kind: type[events.Event]) -> Iterator[type[events.Event]]:
    for subclass in kind.__subclasses__():
        yield from (subclass, *_subclasses(subclass))


_EVENTS = {kind.__name__.lower(): kind for kind in _subclasses(events.ProbeEvent)}


def dumps(value: object) -> bytes:
    """Non-finite numbers become the strings "nan", "inf" and "-inf", and bytes become base64."""
    try:
        return _ENCODER.encode(value).encode()
    except ValueError:
        return _ENCODER.encode(strict(value)).encode()


def strict(value: object) -> object:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    return value


def _plain(value: object) -> object:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else vars(value)


_ENCODER = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":"), default=_plain)


def loads(kind: type[T], data: bytes | str) -> T:
    """Raises ValueError for anything but a well-formed `kind`."""
    try:
        return typing.cast(T, _reader(typing.cast(Any, kind))(json.loads(data)))
    except (TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"not a {kind.__name__}: {error}") from error


def encode(event: events.Event) -> bytes:
    return dumps({"event": type(event).__name__.lower(), **vars(event)})


def kind_of(payload: bytes) -> str:
    """The name of an encoded event, without decoding it."""
    return payload[:40].removeprefix(b'{"event":"').partition(b'"')[0].decode(errors="replace")


def decode(payload: bytes) -> events.Event:
    kind = _EVENTS.get(kind_of(payload))
    if kind is None:
        raise ValueError("not an event")
    event = loads(kind, payload)
    if isinstance(event, events.Sample):
        columns = (event.names, event.types, event.shapes, event.dtypes, event.remarks)
        if any(len(column) * WIDTH * 8 != len(event.rows) for column in columns):
            raise ValueError("a sample's columns differ in length")
    return event


@functools.cache
def _reader(hint: Any) -> Callable[[Any], Any]:
    """Builds the function that turns parsed JSON into a value of this type."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        present = _reader(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin in (list, tuple):
        item = _reader(arguments[0])
        return lambda value: origin(map(item, value))
    if origin is dict:
        entry = _reader(arguments[1])
        return lambda value: {key: entry(item) for key, item in value.items()}
    if isinstance(hint, type) and issubclass(hint, tuple):
        readers = list(map(_reader, typing.get_type_hints(hint).values()))
        return lambda value: hint(*[read(item) for read, item in zip(readers, value)])
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        fields = {name: _reader(kind) for name, kind in typing.get_type_hints(hint).items()}
        return lambda value: hint(**{key: fields[key](item) for key, item in value.items() if key in fields})
    scalars: dict[Any, Callable[[Any], Any]] = {
        str: sys.intern,
        int: int,
        float: float,
        bool: bool,
        bytes: base64.b64decode,
    }
    return scalars[hint]
