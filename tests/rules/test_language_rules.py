"""The rules on tokens, on facts that are made by hand."""

import pytest

from tmon import events as ev
from tmon.events.language import TokenCounts, ValidationRows, ValidationSet
from tmon.rules.engine import judged_run
from tmon.rules.language.inputs import PaddingWaste
from tmon.rules.language.validation import ValidationLeak

HELLO = ev.Hello(0, 1, 7, "host", "train.py", "2", 1.0, sends_facts=True)
PADDED = [TokenCounts(0, step, step, passes=1, tokens=4000, padding=3000, width=500) for step in range(1, 9)]
ROWS = ev.Steps(0, [ev.Step(step, float(step), forward_s=0.1, backward_s=0.3) for step in range(9)])


def heartbeat(step):
    return ev.Status(0, 0.0, step, "forward", 0.0, None, None, 0.01, 1, "", "")


def judged(rule, events):
    """Each event comes in a poll of its own, as it may from a live job."""
    run = judged_run(rules=[rule])
    for event in (HELLO, *events):
        run.fold([event])
    run.settle()
    return run


@pytest.mark.parametrize(
    "before_rows",
    [
        pytest.param(PADDED, id="no heartbeat"),
        pytest.param([*PADDED, heartbeat(8)], id="one block of a recording"),
        pytest.param([PADDED[0], heartbeat(1), *PADDED[1:], heartbeat(8)], id="a slow first step"),
        pytest.param(
            [PADDED[0], *[heartbeat(1)] * 4, *PADDED[1:], heartbeat(8)], id="a very slow first step"
        ),
    ],
)
def test_the_time_that_padding_takes_is_given_also_if_the_rows_come_after_all_the_facts(before_rows):
    (found,) = judged(PaddingWaste, [*before_rows, ROWS]).findings.of()
    assert "about 75% of the forward and backward passes, or 300 ms of each step." in found.message


def test_padding_is_reported_without_a_time_if_no_rows_come():
    (found,) = judged(PaddingWaste, PADDED).findings.of()
    assert "about 75% of the forward and backward passes." in found.message


@pytest.mark.parametrize(("repeated_share", "is_leak"), [(0.0, True), (0.02, True), (0.03, False)])
def test_equal_rows_are_no_leak_in_data_that_repeats_itself(repeated_share, is_leak):
    fact = ValidationRows(0, 9, 1000, (ValidationSet(100, 20),), repeated_share=repeated_share)
    run = judged(ValidationLeak, [fact])
    assert [finding.rule for finding in run.findings.of()] == (["validation_leak"] if is_leak else [])
    assert [check.state for check in run.judge.checks(None)] == (["done"] if is_leak else [])
