import pytest

from tmon.events import Status
from tmon.report import coverage
from tmon.rules.engine import judged_run


@pytest.mark.parametrize(("cost", "text"), [(0.0072, "0.7%"), (0.122, "12.2%"), (1.539, "~150%")])
def test_an_overhead_above_the_jobs_own_time_is_shown_as_rough(cost, text):
    assert coverage.overhead(cost) == text


@pytest.mark.parametrize(
    ("allowance", "ending"), [(0.01, "1%"), (0.11, "1%, or 11% while its starting credit lasts")]
)
def test_the_help_names_the_credit_only_while_it_lasts(allowance, ending):
    run = judged_run()
    run.fold([Status(0, 1.0, 5, "forward", 0.0, 0.008, 0.002, 0.01, 8, "C", "", allowance)])
    assert coverage.budget(run, 0).endswith(f"Its budget is {ending}. --budget sets it.")
