"""What an attach takes in time and memory, and how the probe scales with modules and with steps.

python bench/attach.py [--only latency|modules|steps|startup]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

from harness import ENVIRONMENT, TMON, Worker


def timed(*command):
    began = time.perf_counter()
    subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def resident_mb(pid):
    return psutil.Process(pid).memory_info().rss / 1e6


def latency():
    worker = Worker("conv", "cpu")
    worker.take(30)
    step_s, before = worker.take(10), resident_mb(worker.pid)
    worker.start(10**6)
    times = []
    for _ in range(8):
        times.append(timed(*TMON, "tensors", str(worker.pid)))
        time.sleep(1)  # So that the probe has left, and each attach is an injection.
    print(f"`tmon tensors PID`, two steps being {2 * step_s:.2f} s: first {times[0]:.2f} s, ", end="")
    print(f"then {statistics.median(times[1:]):.2f} s (at most {max(times):.2f})")
    timed(*TMON, "violations", str(worker.pid), "--steps", "50")
    print(f"Added to the job's resident memory: {resident_mb(worker.pid) - before:.1f} MB")
    worker.stop()


def modules():
    """Each module has two parameters, so six tensors."""
    for count in (1000, 10_000):
        plain, watched = Worker(str(count), "cpu"), Worker(str(count), "cpu", run=["--every", "1"])
        added = [watched.take(10_000 // count) - plain.take(10_000 // count) for _ in range(8)][2:]
        each = [1e6 * seconds / (6 * count) for seconds in added]
        spread = f"{min(each):.0f} to {max(each):.0f}"
        print(f"{count:,} modules, --every 1: {statistics.median(each):.0f} µs a tensor ({spread})")
        plain.stop()
        watched.stop()


def steps():
    with tempfile.TemporaryDirectory() as folder:
        worker = Worker("2", "cpu", run=["--every", "10", "--record", folder])
        sizes = []
        for _ in range(10):
            worker.take(10_000)
            sizes.append(f"{resident_mb(worker.pid):.1f}")
        print(f"Resident MB after each 10,000 of 100,000 recorded steps: {' '.join(sizes)}")
        worker.stop()


def startup():
    pairs = [(timed(sys.executable, "-c", "pass"), timed(*TMON, "--help")) for _ in range(20)]
    bare, ours = map(min, zip(*pairs))
    print(f"`tmon --help`: {1000 * ours:.0f} ms, {ours / bare:.1f}x a bare Python start")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (latency, modules, steps, startup)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    for name in parser.parse_args().only:
        parts[name]()
