import contextlib
import signal
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import Jobs, started_zygote  # noqa: E402

SHARED = Path(__file__).resolve().parents[2] / "shared"

# Under nohup, or in a shell's background, these are ignored, and the processes that tests signal would inherit that.
# A handler is not inherited.
for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("../shared is absent")
    return SHARED


@pytest.fixture(scope="session")
def zygote():
    with started_zygote() as process:
        yield process


@pytest.fixture
def jobs(zygote, tmp_path):
    with contextlib.closing(Jobs(zygote, tmp_path)) as started:
        yield started
