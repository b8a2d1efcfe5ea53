"""The budget and the planner, on simulated costs. Nothing here is timed."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

from tmon.feed.request import Request
from tmon.probe.budget import accounts
from tmon.probe.budget.accounts import Budget
from tmon.probe.steps.requests import Orders, Requests
from tmon.probe.tasks.inspect.rechecks import Rechecks
from tmon.probe.tasks.sample import focus
from tmon.probe.tasks.sample.planner import Planner

# As measured on a CPU, once the job's own work has pushed the probe's code out of the caches.
LOGGING_S, ATTENDING_S = 8e-5, 8e-4


@pytest.fixture(autouse=True)
def simulated_time(monkeypatch):
    monkeypatch.setattr(accounts, "monotonic", lambda: Simulation.now)


class Simulation:
    """A job with a check that could run on every step, and modules that each cost the same to sample."""

    now = 0.0

    def __init__(self, step_s, check_s, modules, module_s):
        self.step_s, self.check_s, self.module_s = step_s, check_s, module_s
        self.names = [f"layer{i}" for i in range(modules)]
        self.budget = Budget()
        self.check = self.budget.open(every_step_share=0.45, periodic_share=0.15)
        self.planner = Planner(self.budget, lambda: self.names, lambda name: module_s)
        self.costs, self.checked, self.sampled, self.logged = [], [], {}, 0

    def run(self, steps, more=lambda clock: 0.0):
        for clock in range(len(self.costs), len(self.costs) + steps):
            more_s = more(clock)
            if more_s or not (self.check.due_in(clock) and self.planner.due_in(clock)):
                self.attend(clock, ATTENDING_S + more_s)
            else:
                self.logged += 1
                self.costs.append(LOGGING_S)
            Simulation.now += self.step_s + self.costs[-1]
        return self

    def attend(self, clock, ours_s):
        if self.logged:
            each_s = self.step_s + LOGGING_S
            self.budget.record_logged(self.logged, self.logged * each_s, self.logged * LOGGING_S, each_s)
            self.logged = 0
        if self.check.due(clock):
            self.check.charge(self.check_s)
            self.checked.append(clock)
            ours_s += self.check_s
        if share := self.planner.share_for(clock):
            self.sampled[clock] = share.names or self.names
            spent_s = len(self.sampled[clock]) * self.module_s
            self.planner.account.begin()
            self.planner.account.charge(spent_s)
            self.planner.sampled(share, ())
            self.planner.measured(share.estimate_s, spent_s)
            ours_s += spent_s
        self.costs.append(ours_s)
        self.budget.record(self.step_s + ours_s, ours_s, counts=True)


SIZES = [(0.002, 1e-5, 5, 1e-4), (0.055, 5e-3, 1001, 1e-4), (0.3, 1e-3, 500, 2e-4), (10.0, 0.02, 3000, 1e-3)]


@pytest.mark.parametrize("size", SIZES)
def test_after_the_credit_the_cost_keeps_to_one_percent_and_is_what_the_screen_says(size):
    job = Simulation(*size).run(12_000)
    mean_s = sum(job.costs[6000:]) / 6000
    # On a very short step, logging alone takes more than the budget.
    assert mean_s <= max(0.01 * job.step_s, LOGGING_S + 0.005 * job.step_s)
    assert job.budget.figures.cost == pytest.approx(mean_s / job.step_s, rel=0.25)


@pytest.mark.parametrize("size", SIZES)
def test_the_credit_is_one_second_and_expires_after_ten(size):
    job = Simulation(*size)
    job.run(round(10 / job.step_s) + 1)
    assert sum(job.costs) <= 0.01 * job.step_s * len(job.costs) + 1.0 + LOGGING_S * len(job.costs) + 0.1
    assert job.run(2).budget.allowance_s == pytest.approx(0.01 * job.step_s)


def test_a_short_job_is_checked_on_every_step():
    assert Simulation(0.0005, 1e-5, 5, 1e-4).run(600).checked == list(range(600))


@pytest.mark.parametrize("size", SIZES)
def test_no_sample_slows_its_step_by_a_tenth_not_even_the_first(size):
    job = Simulation(*size).run(3000)
    assert max(map(len, job.sampled.values())) * job.module_s <= 0.1 * max(job.step_s, 0.05)


def test_a_check_that_fits_runs_on_every_step_and_one_that_does_not_is_thinned():
    assert Simulation(0.5, 1e-3, 10, 1e-4).run(100).checked == list(range(100))
    assert len([clock for clock in Simulation(0.05, 5e-3, 10, 1e-4).run(1300).checked if clock >= 300]) < 25


def test_the_first_samples_come_at_doubling_gaps():
    assert list(Simulation(0.002, 1e-5, 20, 1e-4).run(17).sampled) == [0, 1, 2, 4, 8, 16]


def test_early_samples_do_not_overdraw_the_budget_once_the_credit_has_gone():
    job = Simulation(0.05, 1e-5, 1001, 2e-4)
    job.budget.has_credit = False
    job.budget.module_hooks_s = 8e-3
    sampled = list(job.run(1000).sampled)
    assert sampled[:7] == [0, 1, 2, 4, 8, 16, 32]
    assert sampled[7] >= job.planner.stride - 1 >= 127


@pytest.mark.parametrize(("step_s", "is_put_off"), [(0.05, True), (1.0, False)])
def test_the_first_recheck_of_a_large_model_waits_until_the_budget_allows_it(step_s, is_put_off):
    job = Simulation(step_s, 1e-5, 5, 1e-4)
    job.budget.has_credit = False
    models = SimpleNamespace(held_parameters=lambda: range(1200))
    rechecks = Rechecks(SimpleNamespace(budget=job.budget, models=models))
    rechecks.after_update(SimpleNamespace(clock=0), SimpleNamespace(key="AdamW"))
    job.run(100)
    assert (rechecks.steps_until_next(last=8, clock=100) > 28) == is_put_off


def test_every_module_has_its_turn_before_any_has_a_second():
    job = Simulation(0.3, 1e-3, 500, 2e-4).run(2000)
    turns = [name for names in job.sampled.values() for name in sorted(names, key=job.names.index)]
    assert len(turns) > 1000
    assert turns == (job.names * 100)[: len(turns)]


def test_a_jobs_own_period_cannot_hide_some_steps_for_good():
    job = Simulation(0.002, 1e-5, 5, 1e-4).run(5000)
    assert {clock % 4 for clock in job.sampled if clock > 100} == {0, 1, 2, 3}


@pytest.mark.parametrize(("step_s", "oldest_s"), [(0.055, 2.0), (0.3, 2.0), (10.0, 10.0)])
def test_the_rows_on_screen_stay_fresh_within_the_budget(monkeypatch, step_s, oldest_s):
    job, seen = Simulation(step_s, 5e-3, 1001, 1e-4), []
    job.budget.module_hooks_s = 4e-3
    screens = focus.Screens(job.budget)
    orders = Orders(budgeted=True, visible=tuple(f"layer{i}.output" for i in range(40)))

    def look(clock):
        monkeypatch.setattr(focus, "perf_counter", lambda: 100 + clock * step_s)
        names = screens.due(orders, step_is_sampled=False)
        job.planner.reserved_s = screens.reserved_s
        if not names:
            return 0.0
        seen.append(clock * step_s)
        screens.account.begin()
        screens.account.charge(len(names) * 1e-4)
        return len(names) * 1e-4 + job.budget.module_hooks_s

    job.run(3000, look)
    assert max(later - earlier for earlier, later in pairwise(seen[3:])) <= oldest_s + 1e-6
    assert sum(job.costs[1000:]) / 2000 <= 0.0102 * step_s


@pytest.mark.parametrize(("idle_s", "share"), [(600.0, 1.0), (0.0, 1 / 21)])
def test_a_pause_hides_none_of_the_cost_but_a_long_validation_is_the_jobs_time(idle_s, share):
    job = Simulation(0.3, 1e-3, 50, 2e-4).run(135)  # The last 100 come after the credit.
    before = job.budget.figures.cost
    job.budget.record(600.3, 1e-3, counts=True, idle_s=idle_s)
    assert job.budget.figures.cost == pytest.approx(share * before, rel=0.05)


def test_a_pause_between_logged_steps_does_not_hide_the_cost():
    def cost(pause_s):
        budget = Budget()
        budget.has_credit = False
        budget.record(0.0101, 0.0001, counts=True)
        paused_s = max(0.0, 0.0101 + pause_s - budget.longest_step_s)
        budget.record_logged(1000, 10.1 + pause_s, 0.1, 0.0101, paused_s)
        budget.replan()
        return budget.figures.cost

    assert cost(600.0) == pytest.approx(cost(0.0), rel=0.01)


def test_checks_come_less_often_where_logging_leaves_little_of_the_budget():
    job = Simulation(0.009, 1e-3, 5, 1e-4).run(30_000)
    assert job.budget.shared_s == pytest.approx(job.budget.allowance_s / 4)
    assert sum(job.costs[10_000:]) / 20_000 <= 0.0101 * job.step_s
    roomy = Simulation(1.0, 1e-3, 5, 1e-4).run(1000).budget
    assert roomy.shared_s == roomy.allowance_s


def test_a_new_limit_applies_at_once_and_is_no_new_request():
    requests = Requests(set(), lambda: True)
    assert requests.offer((Request(id="a"),))
    assert not requests.offer((Request(id="a", loss_limit=3.0),))
    assert requests.offer((Request(id="a", loss_limit=3.0), Request(id="b", loss_limit=2.0)))
    assert (requests.loss_limit, requests.grad_norm_limit) == (2.0, float("inf"))
