import math
from array import array

import pytest
import torch

from tmon.common.errors import TmonError
from tmon.events import Change, Hello, Metric, Sample, Step, Steps, TensorExtras, WatchedValue
from tmon.events.measurements import DEFAULT_TOLERANCE, Measurement
from tmon.events.summary import pack
from tmon.feed.request import Ignore, Watchpoint
from tmon.feed.watch_syntax import Condition, parse
from tmon.probe.kernels import Batch, summarize
from tmon.rules.config import RuleConfig
from tmon.rules.engine import judged_run
from tmon.rules.rule_file import read_rules


def sample(values, step=0):
    rows = array("d", pack(summarize(torch.tensor(values)))).tobytes()
    return Sample(0, step, 0.0, True, ["a.output"], ["A"], [(len(values),)], ["float32"], [""], rows)


def judged(rule, *events):
    run = judged_run(RuleConfig((Watchpoint(rule),)))
    run.fold([Hello(0, 1, 7, "host", "", "", 0.0, sends_facts=True), *events])
    run.settle()
    return [finding for finding in run.findings.of() if finding.tensor]


def outcome(rule, values):
    return next((finding.severity for finding in judged(rule, sample(values))), "clean")


def test_hits_in_samples_that_were_lost_still_give_the_first_step_and_the_worst_value():
    rule = "*: max > 1"
    lost = WatchedValue(0, 5, Watchpoint(rule), "a.output", 0, 70.0, 3)
    (found,) = judged(rule, sample([0.0], 0), lost, sample([2.0], 9))
    assert (found.step, found.last_step, found.worst) == (3, 9, 70.0)
    assert found.message == "a.output has max 2 > 1 at step 9, first at step 3."


@pytest.mark.parametrize(("logged_at", "first", "worst"), [(20, 13, 9.0), (10, 10, 3.0)])
@pytest.mark.parametrize("order", [1, -1])
def test_a_hit_in_both_the_steps_and_the_logged_values_begins_with_the_earlier(
    logged_at, first, worst, order
):
    steps = Steps(0, [Step(13, 13.0, grad_norm=9.0)])
    logged = Metric("", 1, logged_at, "train", "grad_norm", 3.0)
    run = judged_run(RuleConfig((Watchpoint("run: grad_norm > 2"),)))
    for event in (Hello(0, 1, 7, "host", "", "", 0.0, sends_facts=True), *[steps, logged][::order]):
        run.fold([event])
        run.settle()
    (found,) = run.findings.of()
    assert (found.step, found.worst) == (first, worst)


def test_a_rule_is_parsed_into_data():
    assert parse(" *.lstm.output[0] :range_pct( -1,0 )>=99.9 or unchanged(atol=1) or min<-1e-3") == (
        "*.lstm.output[0]",
        (
            Condition("range_pct", (-1, 0), ">=", 99.9),
            Condition("unchanged", (1e-5, 1)),
            Condition("min", None, "<", -0.001),
        ),
    )


@pytest.mark.parametrize(
    ("rule", "column"),
    [
        ("max > 1", 1),
        ("a: maxx > 1", 4),
        ("a: max = 1", 8),
        ("a: max > nan", 10),
        ("a: max > 1 and min < 0", 12),
        ("a: range_pct(1, 0) > 5", 17),
        ("a: unchanged > 1", 14),
        ("a: max > 1,5", 11),
    ],
)
def test_a_bad_rule_points_at_the_place_and_lists_the_quantities(rule, column):
    with pytest.raises(TmonError, match=f"column {column}:") as error:
        parse(rule)
    assert "update_ratio" in error.value.hint


@pytest.mark.parametrize(
    ("rule", "values", "expected"),
    [
        ("*: max > 1", [-math.inf, 2.0], "warning"),
        ("*: max > 2", [math.inf, 2.0], "clean"),
        ("*: max > 1", [math.nan], "info"),
        ("*: max > 1 or nan > 0", [math.nan], "warning"),
        ("*: max > 9 or unchanged", [1.0], "info"),
        ("*: zero_pct >= 50", [0.0, math.nan], "warning"),
        ("b.*: max > 0", [1.0], "clean"),
    ],
)
def test_a_check_is_a_hit_or_clean_or_could_not_be_made(rule, values, expected):
    assert outcome(rule, values) == expected


def test_the_update_ratio_is_mindspores():
    before = [-5.0167350e-6, 1.2509107e-5, -4.3148934e-6, 8.1415592e-6, 2.1177532e-7, 2.9952851e-6]
    now = [2.9060817e-7, -5.1009415e-6, -2.8662325e-6, 2.6036503e-6, -5.1546101e-7, 6.0798648e-6]
    batch = Batch()
    slot = batch.compare(torch.tensor(now), torch.tensor(before), *DEFAULT_TOLERANCE)
    extras = TensorExtras(changes=[Change(*DEFAULT_TOLERANCE, *batch.values(slot))])
    tensor = Measurement("a.output", summarize(torch.tensor(now)), extras)
    assert Condition("update_ratio").measure(tensor) == pytest.approx(1.01567757052, rel=1e-7)


def test_a_rules_file_reads_the_same_with_a_byte_order_mark_and_crlf(tmp_path):
    text = '[[watch]]\nname = "big"\nrule = "*: max > 1"\nseverity = "Error"\n'
    text += '[[ignore]]\nrule = "dead_units"\ntensors = "a.*"\n'
    (tmp_path / "rules.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_rules(str(tmp_path / "rules.toml")) == RuleConfig(
        (Watchpoint("*: max > 1", "big", "error"),), (Ignore("dead_units", "a.*"),)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no rules"),
        ("[[watch]\n", "not TOML"),
        ("[[watches]]\n", "unknown entry"),
        ('[[watch]]\nname = "x"', "`rule` is missing"),
        ('[[watch]]\nrule = "a: max >"', "needs a number"),
        ('[[watch]]\nrule = "a: max > 1"\nseverity = "fatal"', "no severity"),
        ('[[ignore]]\nrule = "dead"', "no built-in rule"),
        ('[[ignore]]\nrule = "dead_units"\ntensors = 3', "must be a string"),
    ],
)
def test_a_bad_rules_file_gets_a_message_that_names_the_cause(tmp_path, text, cause):
    (tmp_path / "rules.toml").write_text(text)
    with pytest.raises(TmonError, match=cause):
        read_rules(str(tmp_path / "rules.toml"))
