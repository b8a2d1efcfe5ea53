"""Tells from one sample of the training thread's stack what kind of work it is at, and on which of the user's lines."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..events import StackFrame
from ..events.speed import CHECKPOINT, COLLECTIVE
from . import meaning
from .loading import is_in_loader
from .meaning import Frames

PROBE = "probe"  # The kind of work of a sample that was taken inside one of our hooks.

_COLLECTIVES = re.compile(r"/torch/distributed/distributed_c10d\.py$|/deepspeed/comm/")


class Work(NamedTuple):
    """What one sample shows."""

    kind: str = ""  # As `SampledTime.kind`.
    line: StackFrame | None = None
    inside: str = ""  # The innermost function that the line has led to, if there are no `library_calls`.
    is_blocked: bool = False  # On one of Python's locks or queues.
    library_calls: tuple[str, ...] = ()  # The functions that it has led to outside torch, outermost first.


def work_in(frames: Frames, loop: Collection[tuple[str, str]], outside_model: bool) -> Work:
    """Returns the kind of work and the line that one stack shows.

    `loop` has the file and the name of each function that the training passes run inside. Their names say nothing
    of this sample. With `outside_model`, the line is the one that calls the model, and not one of its own.
    """
    frames = meaning.without_our_wrappers(frames)
    if any("/tmon/probe/" in frame.file for frame in frames):
        return Work(PROBE)
    kind = ""
    if meaning.is_saving([frame for frame in frames if (frame.file, frame.function) not in loop]):
        kind = CHECKPOINT
    elif frames and _COLLECTIVES.search(frames[0].file):
        kind = COLLECTIVE
    calls_of_modules = [at for at, frame in enumerate(frames) if meaning.short_name(frame) == "_call_impl"]
    outer = frames[calls_of_modules[-1] :] if outside_model and calls_of_modules else frames
    library_calls = tuple(map(meaning.shown_name, meaning.library_calls(outer)))
    inside = None if library_calls else meaning.telling_call(outer)
    name = meaning.shown_name(inside) if inside else ""
    return Work(kind, meaning.users_frame(outer), name, meaning.is_blocked(frames), library_calls)


def busiest_library_function(samples: Mapping[Work, float]) -> str:
    """Returns the innermost library function that holds over half of the seconds of these samples, or "".

    The line `trainer.train()` is the source of all of a job's time, and this tells its parts apart.
    """
    seconds_by_path: dict[tuple[str, ...], float] = defaultdict(float)
    for sample, seconds in samples.items():
        for depth in range(len(sample.library_calls)):
            seconds_by_path[sample.library_calls[: depth + 1]] += seconds
    half_s = sum(samples.values()) / 2
    paths = [path for path, seconds in seconds_by_path.items() if seconds > half_s]
    return max(paths, key=len)[-1] if paths else ""


def loading_line(frames: Frames) -> StackFrame | None:
    """Returns the line of a thread that prefetches batches, or None if it waits for its batches to be taken."""
    frames = meaning.without_our_wrappers(frames)
    if not frames or (meaning.is_blocked(frames) and not is_in_loader(frames)):
        return None
    return meaning.users_frame(frames) or frames[0]
