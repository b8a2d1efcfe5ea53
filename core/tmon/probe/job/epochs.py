"""Learns the epoch from the job's trainer, or infers it from its training loop."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from ..frameworks.trainers import Trainers
from ..hooks import frames
from ..hooks.guard import Guard
from ..hooks.hooks import Hooks

_EPOCH_NAMES = ("epoch", "cur_epoch", "current_epoch", "epoch_idx", "epoch_id", "epoch_index", "i_epoch")

# Where an epoch number may come from, best first, each with the note that users are shown.
_SOURCES = {
    "given": "",
    "trainer": "",
    "sampler": "The epoch is inferred from DistributedSampler.set_epoch.",
    "variable": "The epoch is inferred from the training loop's variable `{}`.",
    "loader": "The epoch is inferred from the passes over the DataLoader, counted from 0.",
}


class Epochs:
    """Keeps the current epoch. It calls `on_restart` if the variable that it took for the epoch starts again."""

    def __init__(self, trainers: Trainers, from_start: bool, on_restart: Callable[[], None]) -> None:
        self.epoch: int | None = None  # From the best source that has one.
        self._trainers = trainers
        self._from_start = from_start
        self._on_restart = on_restart
        self._epochs: dict[str, int] = {}
        self._variable = ""
        self._restarting: set[str] = set()  # Names of variables that count the rounds of an inner loop.
        # Each function's candidates, by its code's id.
        self._names: dict[int, tuple[CodeType, list[str]]] = {}
        self._new_pass: int | None = None  # A pass has begun, of this many batches (0 if we cannot tell).
        self._passes_count = True  # Whether a pass over a DataLoader may be taken for an epoch.
        self._stepped = False
        self._loop: CodeType | None = None  # The function that has the variable.
        self._depth = 1  # How far up the stack from `read` that function was last found.

    def start(self, hooks: Hooks, guard: Guard) -> None:
        hooks.around(DistributedSampler, "set_epoch", None, guard(self._on_set_epoch))
        hooks.around(DataLoader, "__iter__", guard(self._on_pass), None)

    @property
    def note(self) -> str:
        return _SOURCES.get(self._source, "").format(self._variable)

    @property
    def _source(self) -> str:
        for source in _SOURCES if self._epochs else ():
            if source in self._epochs:
                return source
        return ""

    def _set(self, source: str, epoch: int | None) -> None:
        if epoch is None:
            self._epochs.pop(source, None)
        else:
            self._epochs[source] = epoch
        self.epoch = self._epochs.get(self._source)

    def give(self, epoch: int) -> None:
        """Takes the epoch that the job gave to `tmon.log`.

        That may come only as an epoch ends, so a loop variable overrides it.
        """
        if not self._epochs.keys() - {"given", "loader"}:
            self._set("given", epoch)

    def _on_set_epoch(self, args: tuple[Any, ...], *_: object) -> None:
        if type(args[0].epoch) is int:
            self._set("sampler", args[0].epoch)

    def _on_pass(self, args: tuple[Any, ...], _: object) -> None:
        batches = args[0].batch_sampler
        # The length of any other sampler could be costly to find, or draw random numbers.
        plain = type(batches) is BatchSampler and type(batches.sampler) in (RandomSampler, SequentialSampler)
        self._new_pass = len(batches) if plain else 0

    def on_validation(self) -> None:
        self._new_pass = None

    def on_training(self, step: int) -> None:
        """Counts a new epoch if a pass over a DataLoader has begun since the last step."""
        batches = self._new_pass
        first = self._from_start and not self._stepped
        self._new_pass = None
        self._stepped = True
        if batches is None or not self._passes_count:
            return
        if "loader" in self._epochs:
            self._set("loader", self._epochs["loader"] + 1)
        elif first:
            self._set("loader", 0)
        elif batches and step and step % batches == 0:  # Otherwise we cannot know how many came before.
            self._set("loader", step // batches)

    def look(self, stack: list[FrameType], step: int | None = None) -> int | None:
        """Returns the epoch. The training loop's frames must be in `stack`. `step` is given in training."""
        if step is not None:
            self.on_training(step)
        self._set("trainer", self._trainers.epoch)
        if self._trainers.epoch is not None:
            return self.epoch
        for frame in stack:
            names = (self._names.get(id(frame.f_code)) or self._classify(frame))[1]
            if names and self._read(frame, names):
                break
        return self.epoch

    def read(self, step: int) -> int | None:
        """Returns the epoch from where the latest `look` found it, and refreshes the trainer's step number.

        Call it inside the training loop, once on each step that has no `look`. It makes at most two further
        calls, unless the epoch has changed.
        """
        if self._new_pass is not None:
            self.on_training(step)
        trainers = self._trainers
        if trainers.followed is not None:
            trainers.followed.read()
            if trainers.epoch != self._epochs.get("trainer"):
                self._set("trainer", trainers.epoch)
            return self.epoch
        if self._loop is None:
            return self.epoch
        frame: FrameType | None
        try:
            frame = sys._getframe(self._depth)
        except ValueError:
            frame = None
        if frame is None or frame.f_code is not self._loop:
            frame = self._find_loop()
        if frame is not None:
            found = frame.f_globals if frame.f_code.co_name == "<module>" else frames.variables(frame)
            epoch = found.get(self._variable)
            if type(epoch) is int and epoch != self._epochs["variable"]:
                self._read(frame, [self._variable])
        return self.epoch

    def _find_loop(self) -> FrameType | None:
        """Finds the loop's frame again, when `read` is called from a new depth."""
        frame: FrameType | None = sys._getframe(1)
        depth = 0
        while frame is not None and frame.f_code is not self._loop:
            frame = frame.f_back
            depth += 1
        if frame is not None:
            self._depth = depth
        return frame

    def _classify(self, frame: FrameType) -> tuple[CodeType, list[str]]:
        """Finds which of the usual names for an epoch a function has."""
        code = frame.f_code
        own: tuple[str, ...]
        if not frames.is_users_file(code.co_filename):
            own = ()
        elif code.co_name == "<module>":
            own = code.co_names
        else:
            own = code.co_varnames + code.co_cellvars + code.co_freevars
        names = [name for name in _EPOCH_NAMES if name in own]
        self._names[id(code)] = code, names
        return code, names

    def _read(self, frame: FrameType, names: list[str]) -> bool:
        found = frames.variables(frame) if frame.f_code.co_name != "<module>" else frame.f_globals
        for name in names:
            epoch = found.get(name)
            if type(epoch) is not int or name in self._restarting:
                continue
            if name == self._variable and epoch < self._epochs["variable"]:
                self._discard_variable()
                continue
            self._epochs.pop("given", None)
            self._variable = name
            self._loop = frame.f_code
            self._set("variable", epoch)
            return True
        return False

    def _discard_variable(self) -> None:
        """Stops taking the variable for the epoch, and with it the passes over a DataLoader inside its loop."""
        in_use = self._source == "variable"
        self._restarting.add(self._variable)
        self._variable = ""
        self._loop = None
        self._passes_count = False
        self._set("variable", None)
        self._set("loader", None)
        if in_use:
            self._on_restart()
