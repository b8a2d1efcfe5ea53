import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import ENVIRONMENT, JOBS, Jobs  # noqa: E402

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("../shared is absent")
    return SHARED


@pytest.fixture(scope="session")
def zygote():
    command = [sys.executable, str(JOBS / "zygote.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT
    ) as process:
        yield process


@pytest.fixture
def jobs(zygote, tmp_path):
    with contextlib.closing(Jobs(zygote, tmp_path)) as started:
        yield started
