"""Forks a job for each line of standard input, which spares the tests importing torch a hundred times."""

import json
import os
import runpy
import sys

import torch._dynamo  # noqa: F401 (every optimizer imports it)

for line in sys.stdin:
    order = json.loads(line)
    if pid := os.fork():
        print(pid, flush=True)
        continue
    for fd, path in enumerate((os.devnull, order["stdout"], order["stderr"])):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), fd)
    os.chdir(order["folder"])
    if order["request"] is not None:
        from tmon.probe.entry import load

        os.environ["TMON_REQUEST"] = order["request"]
        load("probe.launch").when_torch_is_imported()
    sys.argv = order["argv"]
    runpy.run_path(sys.argv[0], run_name="__main__")
    break
