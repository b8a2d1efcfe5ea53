import functools
import importlib.util
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from probe.kernels import interpreter as interpreted
from tmon.probe.kernels import Batch, batch, native, portable


def through_batch(op, *arguments):
    work = Batch()
    slots = getattr(work, op)(*arguments)
    work.seal()
    assert work.ready()
    return [value for slot in (slots if op == "summaries" else [slots]) for value in work.values(slot)]


@pytest.fixture(scope="session")
def interpreter():
    if not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    process = interpreted.Interpreter()
    yield process
    process.close()


@pytest.fixture(scope="session")
def narrow_library(tmp_path_factory):
    """Builds the loops that processors with vectors of fewer floats get."""
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")

    @functools.cache
    def build(lanes):
        path = tmp_path_factory.mktemp("narrow") / "narrow.so"
        source = Path(native.__file__).with_name("summary.c")
        command = ["cc", "-O3", "-shared", "-fPIC", f"-DMOST_LANES={lanes}", source, "-o", path]
        subprocess.run(command, check=True)
        return native.Library(str(path))

    return build


@pytest.fixture
def raising_handler():
    """The number of a signal whose handler raises a RuntimeError, as a job's may."""

    def handler(*_):
        raise RuntimeError("preempted")

    earlier = signal.signal(signal.SIGUSR1, handler)
    yield signal.SIGUSR1
    signal.signal(signal.SIGUSR1, earlier)


@pytest.fixture
def measure(request, monkeypatch):
    """`measure(op, *arguments)` gives Batch's values from the back end that the test's parameter names."""
    name = getattr(request, "param", "c")
    if name.startswith("triton"):
        process = request.getfixturevalue("interpreter")
        return lambda op, *arguments: process.call(interpreted.measure, op, arguments, name == "triton")[0]
    if name == "c":
        assert batch.library, "the C kernel is not built"
    elif name.startswith("c-"):
        monkeypatch.setattr(batch, "library", request.getfixturevalue("narrow_library")(int(name[2:])))
    else:
        monkeypatch.setattr(batch, "library", None)
        monkeypatch.setattr(portable, "CHUNK", 3000)
        if name == "torch-float32":
            monkeypatch.setattr(portable, "wide_dtype", lambda device: torch.float32)
    return through_batch
