"""Two ranks on gloo each run as they do alone. Some of the probe's tasks run only in a distributed job."""

import pytest

from harness import DEVICE, drain
from jobs.combination import RANKS, STEPS
from tmon.events import ParameterPrints, PassWaits
from tmon.readers.recordings.source import Recording
from unharmed.comparison import WAYS, differences, run_combination

pytestmark = [pytest.mark.slow, pytest.mark.skipif(DEVICE != "cpu", reason="The ranks run on the CPU.")]

# Each job, and the ways in which it is watched.
CASES = [
    ("ddp", "record late-every small-budget hunt"),
    ("ddp,accumulation,reentrant-checkpoint,no-grad-validation,clipping,scaler,folds", "every late"),
    ("ddp,compile-model,tokens,masked-loss,exception", "every"),
    ("averaged-by-hand", "record late-every small-budget hunt"),
    ("averaged-by-hand,two-optimizers,loader,autocast,nan-skipped,caught-error,folds", "every late"),
    ("averaged-by-hand,closure,signal-handler,frozen-layer,hard-exit", "every"),
    ("averaged-by-hand,compile-backward", "every"),
    ("partly-sharded,accumulation,no-grad-validation", "every"),
]


@pytest.mark.parametrize(("features", "ways"), CASES)
def test_each_rank_is_unharmed(jobs, features, ways):
    alone = run_combination(jobs, features.split(","))
    last_steps = [line for line in alone.stdout if line.startswith(f"~ {STEPS - 1} ")]
    assert len(last_steps) == RANKS, alone
    for way in ways.split():
        watched = run_combination(jobs, features.split(","), WAYS[way])
        assert differences(alone, watched, WAYS[way].traces) == [], way
        if way in ("record", "every"):
            assert_distributed_tasks_ran(jobs.started[-1], features)


def assert_distributed_tasks_ran(job, features):
    """The comparison says nothing of a task that has not run."""
    events = drain(Recording(str(job.recording)))
    waits = [each for each in events if isinstance(each, PassWaits)]
    assert {each.rank for each in waits} == set(range(RANKS))
    if features.startswith("ddp"):
        # Only the callback at the end of backward gives this time.
        assert {each.rank for each in waits if each.exchange_s} == set(range(RANKS))
    else:
        assert {each.rank for each in events if isinstance(each, ParameterPrints)} == set(range(RANKS))
