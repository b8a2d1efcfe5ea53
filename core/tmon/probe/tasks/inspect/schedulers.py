"""Finds the job's learning rate schedulers in the variables of its running functions, and reads their settings."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from ....events import Scheduler
from ...frameworks.hugging_face import cosine_length_of
from ...hooks import frames
from ...job.scope import innermost

_CLASSES = lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau
# The names of the variables and attributes that may hold a scheduler somewhere inside.
_HOLDERS = re.compile(r"self$|trainer$|strategy$|.*sched", re.IGNORECASE)
_MAX_DEPTH = 5
_MAX_ITEMS = 16
STAGE = "_schedulers"  # It is among the names that lead to a scheduler which is one stage of a SequentialLR.


def schedulers_of(optimizer: Optimizer) -> list[tuple[Any, tuple[str, ...]]]:
    """Returns the optimizer's schedulers, each with the names of the variables and attributes that lead to it.

    A ChainedScheduler or a SequentialLR is replaced by the schedulers in it.
    """
    found: dict[int, tuple[Any, tuple[str, ...]]] = {}
    seen: set[int] = set()
    for frame in frames.stack():
        own_globals = frame.f_globals if frames.is_own_file(frame.f_code.co_filename) else {}
        for name, value in {**own_globals, **frames.variables(frame)}.items():
            for scheduler, names in _schedulers_in(value, (name,), seen):
                driven = vars(scheduler).get("optimizer")
                if isinstance(driven, Optimizer) and innermost(driven) is optimizer:
                    known_names = found.get(id(scheduler), (None, ()))[1]
                    found[id(scheduler)] = scheduler, (*known_names, *names)
    return list(found.values())


def _schedulers_in(
    value: Any, names: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[Any, tuple[str, ...]]]:
    kind = type(value)
    if issubclass(kind, _CLASSES):
        for scheduler in vars(value).get("_schedulers", [value]):
            yield scheduler, (*names, STAGE) if "_milestones" in vars(value) else names
    elif _HOLDERS.match(names[-1]) and len(names) < _MAX_DEPTH and id(value) not in seen:
        seen.add(id(value))
        if kind is list or kind is tuple:
            for item in value[:_MAX_ITEMS]:
                yield from _schedulers_in(item, names, seen)
        else:
            for name, item in frames.attributes(value).items():
                if type(name) is str:
                    yield from _schedulers_in(item, (*names, name), seen)


def line_that_steps(names: tuple[str, ...]) -> str | None:
    """Returns the line at which one of the job's running functions calls `step` on a variable of these names.

    Of several, it takes the first after the line that is running, since that is the optimizer's step.
    """
    variables = "|".join(re.escape(name) for name in names if name != "self")
    call = re.compile(rf"\b(?:{variables})(?:\[.*\])?\.step\(")
    for frame in frames.stack():
        file = frame.f_code.co_filename
        if not frames.is_own_file(file):
            continue
        lines = sorted({line for _, _, line in frame.f_code.co_lines() if line})
        later = [line for line in lines if line >= frame.f_lineno]
        earlier = [line for line in lines if line < frame.f_lineno]
        for line in later + earlier:
            if call.search(linecache.getline(file, line).partition("#")[0]):
                return f"{file}:{line}"
    return None


def calls_of(scheduler: Any) -> int | None:
    """Returns how often it has been stepped, by its own count."""
    calls = vars(scheduler).get("last_epoch")
    return calls if type(calls) is int else None


def describe(scheduler: Any, calls_per_step: int, calls_at_step_0: int) -> Scheduler:
    """Reads the settings of the kinds of scheduler that are usually meant to count epochs."""
    calls = calls_per_step, calls_at_step_0
    if isinstance(scheduler, lr_scheduler.CosineAnnealingLR):
        return Scheduler(*calls, cosine_length=int(scheduler.T_max))
    if isinstance(scheduler, lr_scheduler.StepLR):
        return Scheduler(*calls, gamma=float(scheduler.gamma), decay_every=int(scheduler.step_size))
    if isinstance(scheduler, lr_scheduler.ExponentialLR):
        return Scheduler(*calls, gamma=float(scheduler.gamma), decay_every=1)
    if isinstance(scheduler, lr_scheduler.MultiStepLR):
        milestones = tuple(sorted(map(int, scheduler.milestones.elements())))
        return Scheduler(*calls, gamma=float(scheduler.gamma), milestones=milestones)
    return Scheduler(*calls, cosine_length=cosine_length_of(scheduler))
