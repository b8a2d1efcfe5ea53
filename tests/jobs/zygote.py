"""Forks a job for each line of standard input, which spares the tests importing torch a hundred times."""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import sys
import traceback

import torch
from torch._dynamo.utils import counters


def load_what_jobs_load():
    torch.set_num_threads(1)
    model = torch.nn.Linear(1, 1)
    torch.compile(model, backend="aot_eager")(torch.ones(1)).backward()
    torch.optim.Adam(model.parameters()).step()
    torch.compiler.reset()
    counters.clear()
    with contextlib.redirect_stdout(sys.stderr):
        for name in sys.argv[1:]:
            importlib.import_module(name)
    gc.collect()
    gc.freeze()


def become(order):
    for fd, path in enumerate((os.devnull, order["stdout"], order["stderr"])):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), fd)
    os.chdir(order["folder"])
    atexit._clear()
    if order["request"] is not None:
        from tmon.probe.startup.entry import load

        os.environ["TMON_REQUEST"] = order["request"]
        load("probe.startup.launch").when_torch_is_imported()
    sys.argv, code = order["argv"], 0
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        code = ending.code
    except Exception as error:
        sys.last_value, code = error, 1
        traceback.print_exc()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code)  # Taking torch apart would take a second.


load_what_jobs_load()
for line in sys.stdin:
    print(os.fork() or become(json.loads(line)), flush=True)
os._exit(0)
