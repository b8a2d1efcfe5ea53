"""Times tmon on large diagnostics files, beside the Perl script in the same run.

    python bench/diagnostics_files.py --perl show_violations.pl --sample diagnostics.out [--megabytes 100 1000]

The sample is repeated under new module names until the file has each size.
"""

from __future__ import annotations

import argparse
import fcntl
import os
import pty
import select
import struct
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path

import psutil

TMON = str(Path(sys.executable).with_name("tmon"))
RULE_NAMES = (b"min_positive", b"max_positive", b"min_abs", b"max_abs", b"abs_limit")


def write_file(sample: Path, path: Path, megabytes: int) -> None:
    lines = b"".join(line for line in sample.read_bytes().splitlines(True) if line.startswith(b"module="))
    with path.open("wb") as file:
        copy = 0
        while file.tell() < megabytes * 10**6:
            file.write(lines.replace(b"module=", b"module=m%04d." % copy))
            copy += 1


def race(commands: list[list[str]], repeats: int) -> list[float]:
    """The best time of each. They take turns, so that a busy machine slows them alike."""
    best = [float("inf")] * len(commands)
    outputs = set()
    for _ in range(repeats):
        for i, command in enumerate(commands):
            started = time.perf_counter()
            outputs.add(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            best[i] = min(best[i], time.perf_counter() - started)
    if len(outputs) > 1:
        sys.exit("tmon and the Perl script printed different things.")
    return best


def time_to_screen(path: Path, timeout_s: float = 30) -> float:
    """Until `tmon open`, on a terminal, has drawn a violation."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 40, 160, 0, 0))
    started = time.perf_counter()
    environment = {**os.environ, "TERM": "xterm-256color"}
    with subprocess.Popen(
        [TMON, "open", path], stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    ) as tmon:
        try:
            drawn = b""
            while not any(name in drawn for name in RULE_NAMES):
                if time.perf_counter() - started > timeout_s or tmon.poll() is not None:
                    sys.exit(f"tmon open drew no violation. It ended with: {drawn[-500:]!r}")
                if select.select([ours], [], [], 0.1)[0]:
                    drawn += os.read(ours, 65536)
            return time.perf_counter() - started
        finally:
            tmon.kill()
            os.close(ours)
            os.close(theirs)


def full_reading(path: Path) -> tuple[float, float]:
    """The seconds and the peak megabytes of reading every tensor."""
    started = time.perf_counter()
    peak = 0
    with psutil.Popen([TMON, "violations", path, "--format", "json"], stdout=subprocess.DEVNULL) as tmon:
        while tmon.poll() is None:
            peak = max(peak, tmon.memory_info().rss)
            time.sleep(0.02)
    if tmon.returncode:
        sys.exit("tmon violations failed.")
    return time.perf_counter() - started, peak / 10**6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--perl", required=True, help="the path of show_violations.pl")
    parser.add_argument("--sample", required=True, type=Path, help="a diagnostics file that has violations")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print("    MB  perl_s  classic_s  classic/perl  on_screen_s  full_s  full_s/100MB  full_peak_MB")
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "diagnostics.out")
            write_file(options.sample, path, megabytes)
            commands = [
                ["perl", options.perl, str(path)],
                [TMON, "violations", str(path), "--format", "classic"],
            ]
            perl_s, classic_s = race(commands, options.repeats)
            screen_s = min(time_to_screen(path) for _ in range(options.repeats))
            full_s, peak_mb = full_reading(path)
        print(
            f"{megabytes:6} {perl_s:7.2f} {classic_s:10.2f} {classic_s / perl_s:13.2f} {screen_s:12.2f} "
            f"{full_s:7.1f} {full_s * 100 / megabytes:13.1f} {peak_mb:13.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
