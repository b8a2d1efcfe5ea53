"""Triton's real build, load and launch, against a CUDA driver that only records its calls."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ENVIRONMENT

HERE = Path(__file__).with_name("recording_driver")


def build_driver(folder):
    nvidia = Path(pytest.importorskip("triton").__file__).parent / "backends" / "nvidia"
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    sources = (nvidia / "driver.c").read_text() + (nvidia / "driver.py").read_text()
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", sources)))
    weak = "__attribute__((weak)) int {}() {{ return 0; }}\n"
    (folder / "rest.c").write_text("".join(weak.format(name) + weak.format(f"{name}_v2") for name in names))
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run(["cc", *flags, HERE / "libcuda.c", folder / "rest.c"], check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


@pytest.mark.parametrize(
    "ops",
    [
        ("squares",),
        pytest.param(
            ("summary", "summaries", "finite", "in_range", "compare", "channels"), marks=pytest.mark.slow
        ),
    ],
    ids=["one", "the-rest"],
)
def test_each_launch_reaches_the_driver_with_its_grid_stream_and_arguments(tmp_path, ops):
    build_driver(tmp_path)
    environment = {
        **ENVIRONMENT,
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")])),
        "TRITON_LIBCUDA_PATH": str(tmp_path),
        "TRITON_CACHE_DIR": str(tmp_path / "cache"),
        "CUDA_CALLS": str(tmp_path / "calls"),
    }
    job = subprocess.run(
        [sys.executable, HERE / "job.py", *ops], env=environment, capture_output=True, text=True
    )
    assert (job.returncode, job.stderr) == (0, "")
    expected = [json.loads(line) for line in job.stdout.splitlines()]
    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    assert [[name, *map(int, numbers)] for kind, name, *numbers in calls if kind == "launch"] == expected
    assert [call for call in calls if call[0] == "load"] == [["load", "cubin"]] * len(expected)
    assert {launch[0] for launch in expected} >= set(ops)
