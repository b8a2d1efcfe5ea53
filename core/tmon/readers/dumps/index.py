"""Reads the index of a dump."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ...common.errors import TmonError
from ...common.names import natural_key
from ...events import Done, Trace
from ...feed import codec
from ...feed.dump_format import FORMAT, INDEX, VERSION
from ...feed.recording import has_format, payload_of


@dataclass
class Dump:
    """The dump of one rank."""

    directory: Path
    traces: list[Trace] = field(default_factory=list)
    problem: str | None = None  # Why it is incomplete.


def dump_folders(path: str) -> list[Path]:
    """Returns the folders of a dump, one for each rank, or nothing for a path that is not a dump."""
    root = Path(path)
    if not root.is_dir():
        return []
    folders = [root, *sorted(root.glob("rank-*"), key=lambda folder: natural_key(folder.name))]
    return [folder for folder in folders if has_format(folder / INDEX, FORMAT, VERSION)]


def read_dump(directory: Path) -> Dump:
    dump = Dump(directory, problem="it was never finished")
    damaged = 0
    try:
        with (directory / INDEX).open("rb") as file:
            next(file)
            for line in file:
                try:
                    event = codec.decode(payload_of(line))
                except ValueError:
                    damaged += 1
                    continue
                if isinstance(event, Trace):
                    dump.traces.append(event)
                elif isinstance(event, Done):
                    dump.problem = event.error
    except OSError as error:
        raise TmonError(
            f"Cannot read {directory / INDEX}: {error.strerror}.", "Check its permissions."
        ) from None
    if damaged:
        dump.problem = "its index is damaged"
    return dump
