"""The wheel, installed outside the checkout and without torch, on a job whose environment has no tmon."""

import importlib.metadata
import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from harness import ENVIRONMENT, JOBS, ROOT

pytestmark = pytest.mark.slow

PLAIN = {name: value for name, value in ENVIRONMENT.items() if name != "PYTHONPATH"}
# -S keeps out an editable tmon, which is found through a .pth file.
JOB = [sys.executable, "-S", JOBS / "styles.py", "plain", "--pause", 0.01]
JOBS_ENVIRONMENT = {**PLAIN, "PYTHONPATH": sysconfig.get_path("purelib")}


def run(*command, **options):
    options = {"env": PLAIN, "capture_output": True, "text": True, "cwd": "/", **options}
    result = subprocess.run(list(map(str, command)), check=False, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


def link_requirements(distribution, site):
    """Stands in for pip, which would need a network: only what the wheel declares becomes importable."""
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            required = importlib.metadata.distribution(requirement.name)
            tops = {file if file.parts[0] == ".." else file.parts[0] for file in required.files}
            missing = [top for top in tops - {"__pycache__"} if not (site / top).exists()]
            for top in missing:
                (site / top).parent.mkdir(parents=True, exist_ok=True)
                (site / top).symlink_to(Path(required.locate_file(top)).resolve())
            if missing:
                link_requirements(required, site)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    source, prefix = folder / "source", folder / "environment"
    for name in ("core", "tui"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)  # By way of the sdist.
    shutil.rmtree(source)
    venv.create(prefix, symlinks=True)
    (wheel,) = folder.glob("*.whl")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        prefix / "bin" / "python",
        "install",
        "--no-deps",
        "--no-index",
        wheel,
    )
    (site,) = prefix.glob("lib/python*/site-packages")
    (ours,) = importlib.metadata.distributions(path=[str(site)])
    link_requirements(ours, site)
    assert not (site / "torch").exists()
    return prefix / "bin" / "tmon"


def test_the_wheel_holds_every_file_that_tmon_reads(installed):
    (site,) = installed.parents[1].glob("lib/python*/site-packages")
    for top in (ROOT / "core", ROOT / "tui"):
        files = [path for package in top.glob("tmon*/__init__.py") for path in package.parent.rglob("*.*")]
        needed = [path.relative_to(top) for path in files if path.suffix not in (".pyc", ".c", ".h", ".so")]
        assert needed
        assert [path for path in needed if not (site / path).exists()] == []


def test_it_attaches_with_its_own_kernel_and_reads_the_stack(installed, jobs):
    job = jobs.spawn(*JOB, environment=JOBS_ENVIRONMENT).steps()
    found = json.loads(run(installed, "tensors", job.pid, "--format", "json"))
    assert "up.output" in {row["tensor"] for row in found}
    kernels = {line.split()[-1] for line in Path(f"/proc/{job.pid}/maps").read_text().splitlines()}
    (kernel,) = (path for path in kernels if "/probe/kernels/_summary" in path)
    assert Path(kernel).is_relative_to(installed.parents[1].resolve())
    assert "driver.py" in run(installed, "stack", job.pid)
    job.steps()


def test_it_starts_a_job_and_opens_the_recording(installed, jobs):
    job = jobs.spawn(
        installed,
        "run",
        "--record",
        "recording",
        "--",
        sys.executable,
        *JOB[2:],
        "--steps",
        3,
        environment=PLAIN,
    )
    steps = json.loads(run(installed, "steps", job.wait().recording, "--format", "json"))
    assert [row["step"] for row in steps] == [0, 1, 2]
    assert "loss" in run(installed, "open", job.recording)
