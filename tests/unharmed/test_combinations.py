"""Generated combinations of ordinary features run as they do alone. `make sweep` tries thousands."""

import pytest
import torch

from jobs.combination import FEATURES, features_of
from unharmed.comparison import WAYS, differences, run_combination


def covering_seeds():
    """The first seeds that each bring a feature that no earlier one has."""
    seeds, missing = [], set(FEATURES)
    for seed in range(10_000):
        if missing & set(features_of(seed)):
            seeds.append(seed)
            missing -= set(features_of(seed))
    return seeds


SEEDS = covering_seeds()
# Combinations on which tmon once differed.
KNOWN = [
    ("dropout-in-eval,inference-validation,compile-model", "record"),
    ("dropout-in-eval,generation,attention,workers", "record"),
    ("compile-step,short-batch", "record"),
    ("compile-step,short-batch,clipping", "late"),
    ("in-backward,compiled-autograd", "late"),
    ("compile-backward,masked-loss,tokens,accumulation", "record"),
    ("teacher,caught-error", "hunt"),
    ("by-autograd-grad,signal-handler", "hunt"),
    ("folds,two-optimizers,loader", "every"),
    ("inference-validation,nan-loss", "hunt"),
    ("strict-export,script,softmax-twice", "record"),
    ("profiler,workers,fork", "profiler"),
]
# Combinations that counting FLOPs has to follow into backward.
KNOWN += [
    ("checkpoint,attention,frozen-layer,autocast", "record"),
    ("reentrant-checkpoint,attention,saved-tensor-hooks,warning", "record"),
]


def assert_unharmed(jobs, features, way, seed=0):
    if {"in-backward", "compiled-autograd"} <= set(features) and torch.__version__ < "2.12":
        pytest.skip("torch 2.11 crashes on this by itself, at a later garbage collection")
    alone = run_combination(jobs, features)
    assert alone.code != "it hangs"
    assert differences(alone, run_combination(jobs, features, WAYS[way], seed), WAYS[way].traces) == []


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_combination_is_unharmed(jobs, seed):
    ways = [name for name in WAYS if name != "sleeping"]
    assert_unharmed(jobs, features_of(seed), ways[SEEDS.index(seed) % len(ways)], seed)


@pytest.mark.parametrize(("features", "way"), [*KNOWN, ("thread,blocked-signal,fork", "sleeping")])
def test_a_known_combination_is_unharmed(jobs, features, way):
    assert_unharmed(jobs, features.split(","), way)


def test_the_comparison_sees_a_changed_bit_and_lets_only_tracing_move_it(jobs):
    alone = run_combination(jobs, [])
    label, _, loss = alone.stdout[3].rpartition(" ")
    moved = alone._replace(stdout=[*alone.stdout[:3], f"{label} {float(loss) + 1e-7}", *alone.stdout[4:]])
    assert len(differences(alone, moved)) == 2
    assert differences(alone, moved, traces=True) == []
