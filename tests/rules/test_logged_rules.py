import pytest

from fixtures.file_runs import read_text


def trainer_log(*pairs):
    lines = (
        f"{{'loss': {loss}, 'grad_norm': {norm}, 'epoch': {i / 10}}}"
        for i, (loss, norm) in enumerate(pairs, 1)
    )
    return "\n".join(lines)


def test_a_loss_of_zero_with_a_nan_gradient_norm_is_a_nan_loss(tmp_path):
    (finding,) = read_text(tmp_path, trainer_log((2.0, 1.0), (0.0, "nan"), (0.0, "nan"))).findings()
    assert (finding.rule, finding.severity, finding.source) == (
        "non_finite",
        "error",
        f"{tmp_path}/train.log:2",
    )


@pytest.mark.parametrize(
    "pairs", [[(2.0, "nan"), (1.0, 1.0)], [(0.1, 1.0), (0.0, 0.001)], [(2.0, "nan"), (0.0, 0.0)]]
)
def test_a_skipped_step_and_a_loss_that_rounds_to_zero_are_not(tmp_path, pairs):
    assert read_text(tmp_path, trainer_log(*pairs)).findings() == []


def test_a_nan_that_a_relaunch_has_replaced_is_only_a_warning_until_the_next(tmp_path):
    text = "step 1 loss 0.5\nstep 2 loss 0.4\nstep 3 loss nan\nstep 2 loss 0.4\nstep 3 loss 0.3\n"
    for more, expected in (("", ("warning", 3)), ("step 4 loss nan\n", ("error", 4))):
        assert [(each.severity, each.step) for each in read_text(tmp_path, text + more).findings()] == [
            expected
        ]


@pytest.mark.parametrize(
    ("text", "alarms"),
    [
        ("step 1 g_loss 0.5 d_loss 0.6\nstep 2 g_loss nan d_loss 0.6\n", True),
        ("step 1 loss 0.5 aux_loss 0.6\nstep 2 loss 0.4 aux_loss nan\n", False),
        ("step 1 ctc_loss 0.5 att_loss nan\nstep 2 ctc_loss 0.4 att_loss nan\n", False),
    ],
)
def test_a_term_that_turns_nan_counts_in_a_log_with_no_total(tmp_path, text, alarms):
    assert bool(read_text(tmp_path, text).findings()) == alarms
