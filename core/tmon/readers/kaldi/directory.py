"""What a Kaldi nnet3 experiment directory says about its training."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ..base import limits, text

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|nan|inf)"
_DIAGNOSTIC_LOG = re.compile(r"compute_(objf|prob)_(train|valid)\.(\d+|final|combined)\.log")
_TRAIN_LOG = re.compile(r"train\.(\d+)\.(\d+)\.log")
_EPOCH_LINK = re.compile(r"epoch(\d+)\.mdl")
_MODEL = re.compile(r"(\d+)\.mdl")
_OVERALL = re.compile(
    rf"Overall (?P<what>[\w -]{{1,200}}?) for '(?P<output>[^']{{1,200}})' is (?P<first>{_NUMBER})"
    rf"(?: \+ (?P<l2>{_NUMBER}))?(?: = {_NUMBER})? per frame"
)
_OCCUPANCY = re.compile(
    rf"num\+den count.{{0,200}} is (?P<counts>{_NUMBER}) per frame|posterior per frame is (?P<posterior>{_NUMBER})"
)
_ENDED = re.compile(r"# (?:Ended \(code|Finished at .* with status) (\d{1,9})")
_RATE = re.compile(rf"set-learning-rate (name=output\.affine )?learning-rate=({_NUMBER})")


class KaldiValue(NamedTuple):
    """One number of a log, and the line that it is on."""

    value: float
    source: str
    line: str


@dataclass(frozen=True)
class DiagnosticLog:
    """One run of nnet3-compute-prob or its relatives."""

    path: str
    readings: dict[str, KaldiValue] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)  # Lines, by `file:line`.
    criterion: str | None = None
    exit_code: int | None = None  # None while it runs.


def is_experiment(directory: str) -> bool:
    try:
        names = os.listdir(os.path.join(directory, "log"))
    except OSError:
        names = []
    return os.path.islink(os.path.join(directory, "epoch0.mdl")) or any(
        _DIAGNOSTIC_LOG.fullmatch(name) or _TRAIN_LOG.fullmatch(name) for name in names
    )


def parse_log(path: str, content: str) -> DiagnosticLog:
    readings: dict[str, KaldiValue] = {}
    unreadable: dict[str, str] = {}
    occupancy: dict[str, KaldiValue] = {}  # Printed ahead of the line that names its output.
    criterion: str | None = None
    exit_code: int | None = None
    lines = content.split("\n")
    for number, line in enumerate(lines, 1):
        source = f"{path}:{number}"
        if match := _OCCUPANCY.search(line):
            occupancy = {k: KaldiValue(float(v), source, line) for k, v in match.groupdict().items() if v}
        elif match := _OVERALL.search(line):
            what = match["what"]
            output = match["output"]
            name = "xent" if output.endswith("-xent") else "objf"
            if what == "accuracy":
                name = "accuracy"
            output = output.removesuffix("-xent")
            prefix = "" if output == "output" else f"{output} "
            readings[prefix + name] = KaldiValue(float(match["first"]), source, line)
            if name == "objf":
                readings.update({prefix + key: reading for key, reading in occupancy.items()})
                if match["l2"]:
                    readings[prefix + "l2"] = KaldiValue(float(match["l2"]), source, line)
                if what.endswith(" objective"):
                    criterion = what.removesuffix(" objective")
            occupancy = {}
        elif match := _ENDED.match(line):
            exit_code = int(match[1])
        elif "Overall " in line and " for '" in line and number < len(lines):
            unreadable[source] = line
    return DiagnosticLog(path, readings, unreadable, criterion, exit_code)


class Experiment:
    """A directory as last seen. `refresh` reads only the logs that have changed."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.logs: dict[tuple[str, int], DiagnosticLog] = {}  # By split and iteration.
        self.final_iteration: int | None = None  # What the combined model's logs are filed under.
        self.links: dict[int, int] = {}  # The iteration whose model ends each epoch.
        self.discriminative = False
        self.failed = False
        self.finished = False
        self.modified: float | None = None
        self._jobs: dict[int, int] = {}
        self._stamps: dict[str, tuple[int, float]] = {}

    def refresh(self, most_logs: int | None = None) -> bool:
        """Reads at most `most_logs` of the logs that have changed, and returns whether that was all of them."""
        try:
            names = os.listdir(self.directory)
            log_names = os.listdir(self._path("log")) if "log" in names else []
        except OSError as error:
            raise text.cannot_read(error.filename, error) from None
        self.failed = ".error" in names
        self.finished = "final.mdl" in names
        self.links = dict(sorted(filter(None, map(self._link, names))))
        self._jobs = {}
        for job in filter(None, map(_TRAIN_LOG.fullmatch, log_names)):
            self._jobs[int(job[1])] = max(int(job[2]), self._jobs.get(int(job[1]), 0))
        found = list(filter(None, map(_DIAGNOSTIC_LOG.fullmatch, log_names)))
        self.discriminative = bool(self.links) or any(match[1] == "objf" for match in found)
        after_last = max((int(match[3]) + 1 for match in found if match[3].isdigit()), default=0)
        self.final_iteration = None if all(match[3].isdigit() for match in found) else after_last
        files = {
            (match[2], int(match[3]) if match[3].isdigit() else after_last): self._path("log", match[0])
            for match in sorted(found, key=lambda match: match[0])
        }
        self.logs = {key: log for key, log in self.logs.items() if files.get(key) == log.path}
        read = 0
        for key, path in files.items():
            if read == most_logs:
                return False
            if self._read(key, path):
                read += 1
        return True

    def epoch_iterations(self) -> dict[int, int]:
        """Returns the log that stands for each epoch: the one before its end, as the last model has none."""
        return {epoch: max(iteration - 1, 0) for epoch, iteration in (self.links or {0: 0}).items()}

    def readings(self, split: str, iteration: int) -> dict[str, KaldiValue]:
        log = self.logs.get((split, iteration))
        return log.readings if log else {}

    def absence(self, split: str, iteration: int) -> tuple[str, str]:
        """Returns whether an iteration's objective is pending, missing or failed, and why."""
        log = self.logs.get((split, iteration))
        if log and log.exit_code:
            return "failed", f"{log.path} ended with code {log.exit_code}"
        if log and log.exit_code == 0:
            return "missing", f"{log.path} holds no objective"
        overtaken = not log and any(name == split and other > iteration for name, other in self.logs)
        if self.failed and not overtaken:
            return "failed", f"{self._path('.error')} exists"
        if overtaken or (self.finished and not log):
            return "missing", f"there is no {split} log of iteration {iteration}"
        return "pending", f"the {split} log of iteration {iteration} has no result yet"

    def facts(self) -> dict[str, str]:
        facts = {}
        criterion = next((log.criterion for log in self.logs.values() if log.criterion), None)
        if not self.discriminative:
            if self._jobs:
                first = self._jobs[min(self._jobs)]
                last = max(self._jobs.values())
                facts["num-jobs"] = str(first) if first == last else f"{first}..{last}"
                facts["num-iters"] = str(max(self._jobs) + 1)
            return facts
        if criterion:
            facts["criterion"] = criterion
        if self._jobs:
            jobs = self._jobs[min(self._jobs)]
            facts["num-jobs"] = str(jobs)
            rate, last_layer_rate = self._rates()
            if rate is not None:
                facts["effective-lrate"] = f"{rate / jobs:.3g}"
            if rate and last_layer_rate is not None:
                facts["last-layer-factor"] = f"{last_layer_rate / rate:.2f}"
        if 0 in self.links and 1 in self.links:
            facts["iters-per-epoch"] = str(self.links[1] - self.links[0])
        if criterion == "mmi":
            facts["counts"] = "not applicable: MMI has a posterior per frame instead"
        return facts

    def _path(self, *parts: str) -> str:
        return os.path.join(self.directory, *parts)

    def _link(self, name: str) -> tuple[int, int] | None:
        epoch = _EPOCH_LINK.fullmatch(name)
        if not epoch:
            return None
        try:
            model = _MODEL.match(os.path.basename(os.readlink(self._path(name))))
        except OSError:  # A copy of the model in place of the link says nothing of its iteration.
            return None
        return (int(epoch[1]), int(model[1])) if model else None

    def _read(self, key: tuple[str, int], path: str) -> bool:
        try:
            status = os.stat(path)
            stamp = status.st_size, status.st_mtime
            if key in self.logs and self._stamps.get(path) == stamp:
                return False
            self.logs[key] = parse_log(path, _content(path))
        except FileNotFoundError:  # Removed since the listing.
            return False
        except OSError as error:
            raise text.cannot_read(path, error) from None
        self._stamps[path] = stamp
        self.modified = max(self.modified or 0.0, status.st_mtime)
        return True

    def _rates(self) -> tuple[float | None, float | None]:
        """Returns the learning rate of all layers, and of the last."""
        try:
            lines = _content(self._path("log", "convert.log")).splitlines()
        except OSError:
            return None, None
        edits = next((line for line in lines if "--edits" in line and _RATE.search(line)), "")
        rates = {bool(last_layer): float(rate) for last_layer, rate in _RATE.findall(edits)}
        return rates.get(False), rates.get(True)


def _content(path: str) -> str:
    with open(path, "rb") as file:
        content = file.read(limits.MAX_LINE_BYTES + 1)
    if len(content) > limits.MAX_LINE_BYTES:
        fault = f"is a Kaldi log of over {limits.MAX_LINE_BYTES >> 20} MiB, tmon's limit"
        raise limits.LimitError(fault, path=path)
    return text.decode(content)
