from collections import Counter

import pytest

from tmon.probe.sampling.schedule import Schedule
from tmon.probe.service.requests import Orders

ORDERS = Orders(ids=("viewer",), budgeted=True)


def simulate(step_s, check_s, sample_s, device_sample_s=0.0, steps=40_000):
    """The share of the time spent in the second half, the parts sampled in it, and the schedule."""
    schedule, spent_s, parts = Schedule(), 0.0, Counter()
    for step in range(steps):
        part = schedule.part(step, ORDERS)
        host_s = check_s + (sample_s / part.of if part else 0)
        schedule.add_device(0.0, device_sample_s if part else 0.0)
        schedule.record(step_s + host_s, host_s, 0.0, part)
        if step >= steps // 2:
            spent_s += host_s + (device_sample_s / part.of if part else 0)
            parts[part] += 1
    return spent_s / (step_s * steps / 2), parts, schedule


@pytest.mark.parametrize(("sample_s", "device_s"), [(0.0001, 0), (0.01, 0), (1.0, 0), (0.001, 0.02)])
def test_host_and_device_time_keep_to_the_budget_and_the_cost_shown_is_the_true_one(sample_s, device_s):
    share, _, schedule = simulate(0.1, 0.0002, sample_s, device_s)
    assert share <= 0.01
    assert schedule.costs()[0] == pytest.approx(share, rel=0.15)


def test_a_sample_that_would_stall_a_step_is_spread_and_every_part_gets_its_turn():
    _, parts, _ = simulate(0.1, 0.0002, 1.0)
    del parts[None]
    (count,) = {part.of for part in parts}
    assert count == len(parts) >= 32
    assert max(parts.values()) - min(parts.values()) <= 1


def test_sampling_goes_on_when_the_check_on_every_step_has_used_up_the_budget():
    _, parts, schedule = simulate(0.001, 0.0001, 0.001)
    assert len(parts) > 1
    assert schedule.costs()[1] == pytest.approx(0.1)
