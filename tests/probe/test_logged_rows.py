"""The rows of logged steps, which are made column by column, from entries with made-up times."""

from itertools import chain
from types import SimpleNamespace

from tmon.events import Step
from tmon.probe.hooks.stretches import Stretches
from tmon.probe.steps.figures import AT_PEAK_S
from tmon.probe.steps.interruptions import Interruptions
from tmon.probe.steps.logged_rows import rows_of
from tmon.probe.steps.phase_figures import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER
from tmon.probe.steps.routine import PhaseLabels, Point, Routine

MICRO_BATCH = (Point.LOAD, Point.LOADED, Point.FORWARD, Point.BACKWARD, Point.BACKWARD_DONE)
POINTS = (*MICRO_BATCH, *MICRO_BATCH, Point.CLIPPING, Point.UPDATE, Point.UPDATED)
PHASES = [OTHER, *[DATA, OTHER, FORWARD, BACKWARD, OTHER] * 2, OTHER, OPTIMIZER, OTHER]


def logged(number, length, found_inf=None, memory=None):
    """Each span takes `length` seconds, of which a quarter is the probe's. A batch has 4 rows of that length."""
    micro_batch = [None, 4, (4 * length, None, 2, 4, 4 * length), (6.0 * length, 2.0, 2.0, length), None]
    values = [None, *micro_batch, *micro_batch, (0.5,), (0.01, False), found_inf]
    entries = [(at * length, at * length / 4, None, value) for at, value in enumerate(values)]
    return tuple(chain((number, 3, 100.0 * number, memory, 50), *entries))


def add_figures(point, size, figures):
    figures["flops"] = 10 * sum(sizes[2] for sizes in size.inputs)
    figures[AT_PEAK_S] = 13.0


def test_each_step_of_a_batch_gets_its_own_figures():
    routine = Routine(POINTS, PhaseLabels(PHASES, updated=True), False, "key", None, False, None)
    interruptions = Interruptions(SimpleNamespace(hooks=SimpleNamespace(compilations=Stretches())))
    interruptions.collections.stamps.extend([-150.0, 152.0])
    steps = [
        logged(1, 4),
        logged(2, 8, memory=(7, 6, None, None, None, None)),
        logged(3, 4, found_inf=(1.0,)),
    ]
    first, second, third = rows_of(routine, steps, interruptions, SimpleNamespace(tell=add_figures))
    assert first == Step(
        step=1,
        time=100.0,
        epoch=3,
        loss=24.0,
        scale=2.0,
        lr=0.01,
        grad_norm=0.5,
        seconds=52,
        data_s=6,
        forward_s=6,
        backward_s=6,
        optimizer_s=3,
        other_s=31,
        loop_s=18,
        before_forward_s=9,
        before_backward_s=12,
        gc_s=0,
        samples=8,
        input_size=32,
        tokens=32,
        trained_tokens=8,
        flops=320,
        mfu=0.25,
    )
    assert (second.loss, second.forward_s, second.tokens, second.flops, second.mfu) == (
        48,
        12,
        64,
        640,
        0.125,
    )
    assert (second.gc_s, second.memory_bytes, second.held_bytes) == (2, 7, 6)
    assert third == first._replace(step=3, time=300.0, skipped=True, grad_norm=None)
