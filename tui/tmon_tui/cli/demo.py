"""`tmon demo`."""

from __future__ import annotations

import ctypes
import dataclasses
import importlib.util
import signal
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from tmon.errors import TmonError
from tmon.request import Request
from tmon.sources.live import LiveJob

from .attach import follow
from .options import request_from
from .run import environment_for

_SCRIPT = Path(__file__).resolve().parents[1] / "examples" / "train.py"
_HUNTED = ("exp-overflow", "zero-length", "bad-batch", "adam-eps")
_PR_SET_PDEATHSIG = 1


def main(args: Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        raise TmonError(
            "The demo trains a model, and this environment has no torch.", "Try: pip install torch"
        )
    request = request_from(args)
    request = dataclasses.replace(request, hunt=request.hunt or args.fault in _HUNTED)
    with tempfile.TemporaryDirectory(prefix="tmon-demo-") as folder:
        command = [sys.executable, str(_SCRIPT), "--log", f"{folder}/train.log"]
        command += ["--fault", args.fault] if args.fault else []
        command += [] if sys.stdout.isatty() else ["--epochs", "8"]
        prctl = ctypes.CDLL(None).prctl
        job = subprocess.Popen(
            command,
            env=environment_for(Request()),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),  # It ends however we do.
        )
        try:
            return follow(LiveJob(job.pid, request), args.ascii)
        finally:
            job.kill()
            job.wait()
