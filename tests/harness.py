"""Real training processes, and the real command."""

import io
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path

import psutil
import pytest

from tmon.feed import codec
from tmon.feed.request import Request
from tmon.run.source import backlog
from tmon_tui.cli import main

ROOT = Path(__file__).resolve().parents[1]
JOBS = ROOT / "tests" / "jobs"
# The switch for the device of every forked job: cpu, cuda or simulated. The last is jobs/lagging, at its most awkward.
SWITCH = "TMON_TEST_DEVICE"
DEVICE = "cuda" if os.environ.get(SWITCH) == "cuda" else "cpu"  # As the job knows it.
TMON = [sys.executable, "-m", "tmon"]
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(ROOT / "core"), str(ROOT / "tui"), os.getenv("PYTHONPATH")])
    ),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "DS_ACCELERATOR": "cpu",
}
# For a test of what tmon reads from real clocks, which a pause of the host can upset. The summary lists each rerun.
# A test of harm to the job never gets a second try.
reads_real_clocks = pytest.mark.flaky(reruns=1)


def slow(*values, **options):
    """A case of `parametrize` that only the slow target runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def wait_for(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def tmon(*arguments, code=0, **options):
    options = {"env": ENVIRONMENT, "text": True, "timeout": 180, **options}
    result = subprocess.run([*TMON, *map(str, arguments)], capture_output=True, check=False, **options)
    assert "Traceback" not in str(result.stderr), result.stderr
    assert code is None or result.returncode == code, (result.stdout[-2000:], result.stderr[-2000:])
    return result


def rows(*arguments, code=0):
    """Runs in this process, which is quicker."""

    def refuse(token):
        raise AssertionError(f"{token} is not strict JSON")

    with redirect_stdout(io.StringIO()) as output:
        assert main([*map(str, arguments), "--format", "json"]) == code
    return json.loads(output.getvalue(), parse_constant=refuse)


def drain(source):
    return [event for events in backlog(source) for event in events]


def serious(source, *options):
    return [row for row in rows("violations", source, *options) if row["severity"] != "info"]


def marked_line(script, case):
    lines = Path(script).read_text().splitlines()
    return f"{script}:{next(i for i, text in enumerate(lines, 1) if text.endswith(f'# origin: {case}'))}"


def started_zygote(*modules, device=None):
    """A process that has imported torch and these modules, and forks jobs. `device` overrides the switch."""
    environment = {**ENVIRONMENT, SWITCH: device} if device else ENVIRONMENT
    command = [sys.executable, str(JOBS / "zygote.py"), *modules]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    )


class Job:
    def __init__(self, folder):
        self.folder = folder
        self.stdout, self.stderr, self.recording = folder / "stdout", folder / "stderr", folder / "recording"
        folder.mkdir()
        self.stdout.touch()
        self.stderr.touch()
        self.pid = None

    def losses(self):
        lines = [
            line.split() for line in self.stdout.read_text().splitlines(keepends=True) if line.endswith("\n")
        ]
        return [words[1] for words in lines if len(words) == 2 and words[0].isdigit()]

    def latest(self):
        return float.fromhex(self.losses()[-1])

    @property
    def ended(self):
        return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE

    def steps(self, count=2):
        """Waits until it has taken this many more."""
        target = len(self.losses()) + count
        wait_for(lambda: len(self.losses()) >= target or self.ended)
        assert len(self.losses()) >= target, self.stderr.read_text()
        return self

    def wait(self, code=0):
        wait_for(lambda: self.ended, 240)
        status = int(Path(f"/proc/{self.pid}/stat").read_text().split()[-1])
        assert os.waitstatus_to_exitcode(status) == code, self.stderr.read_text()
        return self

    def finish(self):
        (self.folder / "stop").touch()
        return self.wait()

    def kill(self):
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            for each in (*process.children(recursive=True), process):
                each.send_signal(signal.SIGKILL)


class Jobs:
    def __init__(self, zygote, folder):
        self._zygote, self._folder, self.started, self._children = zygote, folder, [], []

    def _new(self):
        self.started.append(Job(self._folder / f"job-{len(self.started)}"))
        return self.started[-1]

    def fork(self, script, *arguments, request=None, record=False):
        """With a request, it runs as under `tmon run`."""
        job = self._new()
        if record:
            request = Request(**{**vars(request or Request()), "record": str(job.recording)})
        order = {
            "argv": [str(JOBS / script), *map(str, arguments)],
            "request": request and codec.dumps(request).decode(),
            **{name: str(getattr(job, name)) for name in ("stdout", "stderr", "folder")},
        }
        print(json.dumps(order), file=self._zygote.stdin, flush=True)
        job.pid = int(self._zygote.stdout.readline())
        return job

    def live(self, case, script="styles.py", pause=0.005, **options):
        """An unmodified job that is already running, and goes on until it is told to finish."""
        return self.fork(script, case, "--pause", pause, "--until", "stop", **options).steps()

    def recorded(self, script, case, steps, /, **request):
        return self.fork(script, case, "--steps", steps, request=Request(**request), record=True).wait()

    def recorded_until(self, script, case, is_enough, /, **request):
        """Recorded until `is_enough(findings)`. How many steps a finding takes can depend on the machine's speed."""
        job = self.fork(script, case, "--until", "stop", request=Request(**request), record=True).steps()
        wait_for(lambda: job.steps(20) and is_enough(rows("violations", job.recording)), 180)
        return job.finish()

    def joined_late(self, script, case, steps, /, at, **request):
        """Recorded from a point in its course: at 12.5 the probe comes half way through step 12."""
        order = codec.dumps(Request(record="recording", **request)).decode()
        arguments = int(at), at % 1, order, JOBS / script, case, "--steps", steps
        return self.fork("joined_late.py", *arguments).wait()

    def unwatched(self, script, case, steps):
        return self.fork(script, case, "--steps", steps).wait().losses()

    def spawn(self, *command, environment=ENVIRONMENT, **options):
        job = self._new()
        with job.stdout.open("a") as out, job.stderr.open("a") as err:
            arguments = list(map(str, command))
            child = subprocess.Popen(
                arguments, stdout=out, stderr=err, cwd=job.folder, env=environment, **options
            )
        self._children.append(child)
        job.pid = child.pid
        return job

    def preceded_by(self, code, *arguments):
        """A job of styles.py, in a Python of its own that first runs this code."""
        script = f"{code}; import runpy; runpy.run_module('styles', run_name='__main__', alter_sys=True)"
        environment = {**ENVIRONMENT, "PYTHONPATH": f"{ENVIRONMENT['PYTHONPATH']}:{JOBS}"}
        return self.spawn(sys.executable, "-c", script, *arguments, environment=environment)

    def close(self):
        for job in self.started:
            job.kill()
        for child in self._children:
            child.wait()
