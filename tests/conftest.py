import contextlib
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import Jobs, started_zygote  # noqa: E402

SHARED = Path(__file__).resolve().parents[2] / "shared"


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
