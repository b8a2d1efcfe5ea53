"""`tmon run` puts this folder on PYTHONPATH, so that every Python below it gets a sleeping probe."""

import importlib.machinery
import importlib.util
import os
import sys


def _start_probe() -> None:
    path = os.path.join(os.path.dirname(_HERE), "entry.py")
    entry = {"__file__": path, "__name__": "entry"}
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), entry)
    entry["load"]("probe.startup.launch").when_torch_is_imported()  # type: ignore[operator]


def _run_shadowed_sitecustomize() -> None:
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
try:
    if sys.version_info >= (3, 10):  # noqa: UP036 (a job may start any Python)
        _start_probe()
finally:
    _run_shadowed_sitecustomize()
