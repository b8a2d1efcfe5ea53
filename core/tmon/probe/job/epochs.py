"""Learns the epoch from the job's training loop, and picks up what Hugging Face and Lightning log."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from ...events import Metric
from ...formats.metric_names import without_split
from ..torch_api import frames
from ..torch_api.guard import Guard
from ..torch_api.hooks import Hooks
from .objectives import Term

_EPOCH_NAMES = ("epoch", "cur_epoch", "current_epoch", "epoch_idx", "epoch_id", "epoch_index", "i_epoch")
_NOT_METRICS = re.compile(r"epoch|step|total_flos|(.*_)?(runtime|per_second|tokens_seen|preparation_time)")

# Where an epoch number may come from, best first.
_SOURCES = {
    "given": "",
    "trainer": "",
    "sampler": "The epoch is inferred from DistributedSampler.set_epoch.",
    "variable": "The epoch is inferred from the training loop's variable `{}`.",
    "loader": "The epoch is inferred from the passes over the DataLoader, counted from 0.",
}


class Loop:
    def __init__(
        self, hooks: Hooks, guard: Guard, from_start: bool, on_logged: Callable[[Term, object], None]
    ) -> None:
        self._hooks = hooks
        self._guard = guard
        self._on_logged = on_logged
        self._from_start = from_start
        self._epochs: dict[str, int] = {}
        self._variable = ""
        self._interest: dict[CodeType, str] = {}
        self._history: list[Any] | None = None  # A Hugging Face Trainer's, which only ever grows.
        self._history_read = 0
        self._lightning = False
        self._new_pass: int | None = None  # A pass has begun, of this many batches (0 if we cannot tell).

    def start(self) -> None:
        self._hooks.around(DistributedSampler, "set_epoch", None, self._guard(self._on_set_epoch))
        self._hooks.around(DataLoader, "__iter__", self._guard(self._on_pass), None)

    @property
    def epoch(self) -> int | None:
        return next((self._epochs[source] for source in _SOURCES if source in self._epochs), None)

    @property
    def note(self) -> str:
        return next((_SOURCES[s] for s in _SOURCES if s in self._epochs), "").format(self._variable)

    def give(self, epoch: int) -> None:
        """From tmon.log, which may be called only as an epoch ends: so the loop's own variable goes first."""
        if not self._epochs.keys() - {"given", "loader"}:
            self._epochs["given"] = epoch

    def _on_set_epoch(self, args: tuple[Any, ...], _: object) -> None:
        if type(args[0].epoch) is int:
            self._epochs["sampler"] = args[0].epoch

    def _on_pass(self, args: tuple[Any, ...], _: object) -> None:
        batches = args[0].batch_sampler
        # The length of any other sampler could be costly to find, or draw random numbers.
        plain = type(batches) is BatchSampler and type(batches.sampler) in (RandomSampler, SequentialSampler)
        self._new_pass = len(batches) if plain else 0

    def on_validation(self) -> None:
        self._new_pass = None

    def on_step_begin(self, step: int | None) -> None:
        batches, self._new_pass = self._new_pass, None
        if batches is None:
            return
        if "loader" in self._epochs:
            self._epochs["loader"] += 1
        elif self._from_start and step == 0:
            self._epochs["loader"] = 0
        elif batches and step and step % batches == 0:  # Otherwise we cannot know how many came before.
            self._epochs["loader"] = step // batches

    def look_at_stack(self) -> None:
        """Called inside the optimizer's step, where the training loop's frames are all on the stack."""
        for frame in frames.stack():
            code = frame.f_code
            interest = self._interest.get(code)
            if interest is None:
                interest = self._interest[code] = _interest_of(frame)
            if interest and self._read(frame, interest):
                return

    def _read(self, frame: FrameType, interest: str) -> bool:
        found = frames.variables(frame) if frame.f_code.co_name != "<module>" else frame.f_globals
        if interest in ("transformers", "lightning"):
            return self._read_trainer(found.get("self"), interest)
        epoch = found.get(interest)
        if type(epoch) is int:
            self._epochs.pop("given", None)
            self._epochs["variable"], self._variable = epoch, interest
        return type(epoch) is int

    def _read_trainer(self, owner: Any, framework: str) -> bool:
        if framework == "transformers":
            state = frames.attributes(owner).get("state")
            history = getattr(state, "log_history", None)
            if not isinstance(history, list):
                return False
            if history is not self._history:
                self._history, self._history_read = history, 0
            # Its logs call the end of the first epoch 1.0.
            self._epochs["trainer"] = math.floor(getattr(state, "epoch", 0) or 0) + 1
            return True
        trainer = frames.attributes(owner).get("trainer")
        connector = getattr(trainer, "_logger_connector", None)
        if trainer is None or not hasattr(connector, "log_metrics"):
            return False
        if not self._lightning:
            self._lightning = True
            self._hooks.around(type(connector), "log_metrics", self._guard(self._on_lightning_log), None)
        self._epochs["trainer"] = trainer.current_epoch
        return True

    def _on_lightning_log(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        trainer = args[0].trainer
        for name, value in dict(args[1] if len(args) > 1 else kwargs["metrics"]).items():
            split, metric = _split_of(name.removesuffix("_epoch").removesuffix("_step"))
            if not _NOT_METRICS.fullmatch(metric):
                self._on_logged(Term(split, metric, trainer.current_epoch, name.endswith("_epoch")), value)

    def logged(self) -> list[Metric]:
        """New entries of a Hugging Face Trainer's history. Plain data, so any thread may read it."""
        entries = (self._history or [])[self._history_read : self._history_read + 500]
        self._history_read += len(entries)
        metrics = []
        for entry in entries:
            epoch, step = entry.get("epoch"), entry.get("step")
            if "train_runtime" in entry:  # The closing summary, which is of the whole run.
                continue
            for name, value in entry.items():
                if isinstance(value, int | float) and not _NOT_METRICS.fullmatch(name):
                    split, metric = _split_of(name)
                    whole_epoch = None if epoch is None else math.ceil(epoch - 1e-9)
                    metrics.append(
                        Metric("", whole_epoch, step, split, metric, float(value), text=str(entry))
                    )
        return metrics


def _interest_of(frame: FrameType) -> str:
    code = frame.f_code
    file = code.co_filename.replace("pytorch_lightning", "lightning/pytorch")
    if file.endswith("transformers/trainer.py"):
        return "transformers"
    if "lightning/pytorch/loops/" in file:
        return "lightning"
    if "lightning/pytorch/" in file:  # Its hooks take an `epoch`, and the loops further out know more.
        return ""
    names = (
        code.co_names
        if code.co_name == "<module>"
        else (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    )
    return next((name for name in _EPOCH_NAMES if name in names), "") if frames.is_users_file(file) else ""


def _split_of(name: str) -> tuple[str, str]:
    split, metric = without_split(name)
    return split or "train", metric
