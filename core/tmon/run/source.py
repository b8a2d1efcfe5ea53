"""The base class of all sources of events: files, folders, recordings and running jobs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..events import Event


class Source:
    """Something that is polled for events. Only one thread uses it at a time."""

    name: str
    # False while more is already there to be read, so the next poll should follow at once.
    caught_up: bool = True
    over: bool = False  # It knows that nothing more will come, as when its job has ended.
    # The fields of a Request that the rules want set. The reader replaces it, and a live job passes it on.
    wishes: Mapping[str, Any] = {}

    def poll(self) -> list[Event]:
        """What is new, after a bounded amount of work. Raises TmonError for input that cannot be used."""
        raise NotImplementedError

    def finish(self) -> list[Event]:
        """For a reader that will not poll again: what was held back in case it was half written."""
        return []

    def close(self) -> None:
        """Lets go of files and processes."""


def backlog(source: Source) -> Iterator[list[Event]]:
    """Everything that a source holds now, a poll at a time."""
    yield source.poll()
    while not source.caught_up:
        yield source.poll()
    yield source.finish()
