"""Runs a job alone and under tmon, and lists what differs. Every feature of the probe needs a way here."""

import difflib
import math
import os
import random
import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

import tmon
from harness import DEVICE
from tmon.feed import codec
from tmon.feed.request import Listener, Request, Task, Watchpoint, new_id

WATCHPOINTS = (Watchpoint("*.param_value: update_ratio > 9"), Watchpoint("*.output: range_pct(0, 1) > 100"))


class Way(NamedTuple):
    """How a job is watched."""

    request: Request
    records: bool = True
    late: bool = False  # The probe arrives at some point of a step, and leaves at another.

    @property
    def traces(self):
        return self.request.hunt or any(task.kind == "trace" for task in self.request.tasks)


WAYS = {
    "sleeping": Way(Request(), records=False),
    "record": Way(Request()),
    "small-budget": Way(Request(budget_pct=0.001)),  # Most steps are then only logged.
    "every": Way(Request(every=1, profile=True, keep_batches=True, watchpoints=WATCHPOINTS)),
    "listener": Way(Request(listener=Listener(new_id(), sys.executable))),
    "late": Way(Request(), late=True),
    "late-small-budget": Way(Request(budget_pct=0.001), late=True),
    "late-every": Way(Request(every=1), late=True),
    "hunt": Way(Request(hunt=True)),
    "late-ops": Way(Request(tasks=(Task("trace", steps=0),)), late=True),
    "peak": Way(Request(tasks=(Task("peak", steps=99),))),
    # It meets the job's first interlude and its own profiler. The late one is left in mid-step.
    "profiler": Way(Request(tasks=(Task("profiler", steps=30, path="."),))),
    "late-profiler": Way(Request(tasks=(Task("profiler", steps=99, path="."),)), late=True),
}


class Outcome(NamedTuple):
    """All that a job has shown."""

    code: int | str
    stdout: list[str]
    stderr: list[str]
    faults: list[str]  # Of the probe. A probe that has switched itself off proves nothing.


def outcome_of(job, timeout_s, meanwhile=lambda: None):
    deadline = time.monotonic() + timeout_s
    while not job.ended and time.monotonic() < deadline:
        meanwhile()
        time.sleep(0.01)
    code = "it hangs"
    if job.ended:
        code = os.waitstatus_to_exitcode(int(Path(f"/proc/{job.pid}/stat").read_text().split()[-1]))
    job.kill()
    # Frames differ by the script that ran the job, and torch's log lines begin with a time and a pid.
    stderr = [re.sub(r"^\[rank\d+\]: ?", "", line) for line in job.stderr.read_text().splitlines()]
    stderr = [line for line in stderr if not line.startswith((" ", "tmon: "))]
    # The profiler of a CUDA build of torch prints this once, with the time, on a host that has no GPU.
    stderr = [line for line in stderr if "gpuGetDeviceCount failed" not in line]
    stderr = [re.sub(r"^(\[?[WEI]\d+|USDT:\S+) [\d:.]+ ([\d:]+ )?", "", line) for line in stderr]
    stderr = [re.sub(r"\b\d{14,15}\b", "ID", line) for line in stderr]  # Dynamo's guards name objects by id.
    return Outcome(code, job.stdout.read_text().splitlines(), stderr, probe_faults(job))


def probe_faults(job):
    if not any(job.recording.glob("rank*")):
        return []
    return [
        text
        for text in tmon.open(job.recording).caveats()
        if "fault of its own" in text or "switched off" in text
    ]


def run_combination(jobs, features, way=None, seed=0, device=DEVICE, timeout_s=240):
    """Runs combination.py, alone if there is no way. The seed picks the points of a late visit."""
    arguments = ",".join(features) or "plain", "--device", device
    if way is None:
        job = jobs.fork("combination.py", *arguments)
    elif not way.late:
        job = jobs.fork("combination.py", *arguments, request=way.request, record=way.records)
    else:
        chooser = random.Random(seed)
        arrival = chooser.randrange(1, 100)
        request = codec.dumps(Request(**{**vars(way.request), "record": "recording"})).decode()
        job = jobs.fork("visited.py", request, arrival, arrival + chooser.randrange(5, 300), *arguments)
    return outcome_of(job, timeout_s)


def differences(alone, watched, traces=False):
    """Returns a line for each thing that tmon has changed. Op tracing may move the last bits of numbers."""
    found = [f"probe: {fault}" for fault in watched.faults]
    if watched.code != alone.code:
        found.append(f"exit: {alone.code} alone, and {watched.code} under tmon")
    stdout = list(watched.stdout)
    for index, (expected, line) in enumerate(zip(alone.stdout, stdout)):
        if traces and is_close(expected, line):
            stdout[index] = expected
    for before, after in ((alone.stdout, stdout), (alone.stderr, watched.stderr)):
        found += [line for line in difflib.unified_diff(before, after, n=0) if not line.endswith("\n")]
    return found


def is_close(expected, line):
    label, _, value = line.rpartition(" ")
    if not (label.startswith("~") and expected.startswith(label)):
        return False
    if label == "~ weights":
        return True
    return math.isclose(float(value), float(expected.rpartition(" ")[2]), rel_tol=0.02, abs_tol=1e-4)
