"""Starts the benchmarks' jobs, with tmon taken straight from this checkout."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "core"), str(ROOT / "tui")]

TMON = [sys.executable, "-m", "tmon"]
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join(filter(None, [*sys.path[:2], os.environ.get("PYTHONPATH")])),
    # Otherwise glibc hands memory back at random, and page faults swamp what is being measured.
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TOP_PAD_": str(64 << 20),
}


class Worker:
    """worker.py, under `tmon run` with these options if any are given."""

    def __init__(self, *arguments, run=None, environment=ENVIRONMENT):
        command = [sys.executable, str(ROOT / "bench" / "worker.py"), *arguments]
        self.process = subprocess.Popen(
            command if run is None else [*TMON, "run", *run, "--", *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self.pid = self.process.pid

    def start(self, steps):
        self.process.stdin.write(f"{steps}\n")
        self.process.stdin.flush()

    def take(self, steps):
        """Seconds for each step. Raises ValueError if the job has ended."""
        self.start(steps)
        return float(self.process.stdout.readline()) / steps

    def stop(self):
        self.process.kill()
        self.process.wait()
