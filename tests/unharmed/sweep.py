"""Runs many generated combinations alone and under tmon, and prints those that differ.

sweep.py [--first SEED] [--count N] [--ways N] [--features A,B] [--way NAME] [--device DEVICE]
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / folder) for folder in ("core", "tui", "tests")]

from harness import Jobs, started_zygote  # noqa: E402
from jobs.combination import PARALLELISMS, features_of  # noqa: E402
from unharmed.comparison import WAYS, differences, run_combination  # noqa: E402

# A zygote's children stay as zombies until it ends.
SEEDS_PER_ZYGOTE = 250
DISTRIBUTED_EVERY = 10  # On the CPU, one seed in this many runs as two ranks.
PRELOADED = ("torch.utils.flop_counter", "torch.export._trace", "loaded_probe")


def ways_of(seed, count):
    """Each seed takes the next few ways, so that a sweep covers them all equally."""
    names = list(WAYS)
    return [names[(seed * count + offset) % len(names)] for offset in range(count)]


def check(zygote, seed, args):
    """Returns whether the combination is the same in each of its ways."""
    features = args.features.split(",") if args.features else features_of(seed)
    if not args.features and args.device == "cpu" and seed % DISTRIBUTED_EVERY == 0:
        features.append(PARALLELISMS[seed // DISTRIBUTED_EVERY % len(PARALLELISMS)])
    device = "cpu" if args.device == "simulated" else args.device
    same = True
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Jobs(zygote, Path(folder))) as jobs:
        alone = run_combination(jobs, features, device=device)
        for name in [args.way] if args.way else ways_of(seed, args.ways):
            watched = run_combination(jobs, features, WAYS[name], seed, device)
            if found := differences(alone, watched, WAYS[name].traces):
                same = False
                print(f"--first {seed} --count 1 --way {name} --features {','.join(features)}")
                print(*(f"    {line[:300]}" for line in found[:8]), sep="\n", flush=True)
    return same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--ways", type=int, default=2, help="how many ways to try on each combination")
    parser.add_argument("--way", choices=WAYS)
    parser.add_argument("--features")
    parser.add_argument("--device", choices=("cpu", "cuda", "simulated"), default="cpu")
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.count)
    failures = 0
    for start in range(0, len(seeds), SEEDS_PER_ZYGOTE):
        with started_zygote(*PRELOADED, device=args.device) as zygote:
            part = seeds[start : start + SEEDS_PER_ZYGOTE]
            failures += sum(not check(zygote, seed, args) for seed in part)
        print(f"Up to seed {part[-1]}, {failures} of {start + len(part)} combinations differ.", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
