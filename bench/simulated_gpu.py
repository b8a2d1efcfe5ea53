"""What the probe costs a simulated GPU with a step of 100 ms, on which the host runs ahead of the device.

    python bench/simulated_gpu.py [--steps N]

The device is the tests' (tests/jobs/on_lagging_device.py). Its clock counts CPU time and simulated waits.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import ENVIRONMENT, ROOT, TMON

# With the device's microseconds for each op.
MODELS = {"modules_101": 350, "modules_1001": 35}
SETTLING_STEPS = 8


def device_steps(model, steps, run=None):
    """`run` has the options of `tmon run`, if the job is to be watched."""
    job = [sys.executable, ROOT / "tests/jobs/on_lagging_device.py", "--runs-ahead", "--op-us", MODELS[model]]
    job += ["deep.py", model, "--steps", steps]
    command = job if run is None else [*TMON, "run", "--record", "recording", *run, "--", *job]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(list(map(str, command)), cwd=folder, env=ENVIRONMENT, capture_output=True, check=True)
        return json.loads(Path(folder, "device.json").read_text())[:steps]


def settled(steps, key, average=statistics.fmean):
    return average(step[key] for step in steps[SETTLING_STEPS:])


def report(model, count):
    plain, watched = device_steps(model, 4 * SETTLING_STEPS), device_steps(model, count, run=[])
    hunted = device_steps(model, SETTLING_STEPS + 4, run=["--hunt"])
    step_s, ops = settled(plain, "seconds"), settled(plain, "job_launches")
    idle_s = settled(watched, "idle_s") - settled(plain, "idle_s")
    figures = {
        "idle time added": f"{idle_s / step_s:.2%}",
        "launches on a usual step": settled(watched, "probe_launches", statistics.median_low),
        "the first step, over a plain first": f"{watched[0]['seconds'] / plain[0]['seconds']:.2f}",
        "the slowest later step, over a plain": f"{max(step['seconds'] for step in watched[1:]) / step_s:.2f}",
        "a hunt's waits in a step": settled(hunted, "probe_waits", max),
    }
    print(f"\n{model}, {1000 * step_s:.0f} ms and {ops:,.0f} launches a step")
    for name, figure in figures.items():
        print(f"{name:<40}{figure:>8}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    for model in MODELS:
        report(model, args.steps)


if __name__ == "__main__":
    main()
