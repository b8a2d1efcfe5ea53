"""The silent bugs on a simulated GPU, whose results come some steps late."""

import pytest

from harness import JOBS, marked_line, serious, slow
from lag import lagging, needs_compiler

pytestmark = needs_compiler

LOOP, LOSS = "loop_bugs.py", "loss_bugs.py"
OUTPUT = "output_bugs.py"


@pytest.mark.parametrize(
    ("script", "case", "steps", "rule", "mark"),
    [
        (LOOP, "tensor_decays_on_every_batch", 120, "lr_schedule", "schedule"),
        (LOSS, "logits_into_nll", 30, "loss_input", "logits_into_nll"),
        slow(LOOP, "never_cleared", 40, "grads_not_cleared", "backward"),
        slow(LOOP, "never_steps", 160, "no_update", "never_steps"),
        slow(LOOP, "zeroed_before_the_update", 40, "no_update", "cleared"),
        slow(LOOP, "detached_encoder", 30, "no_gradient", "detached_encoder"),
        slow(LOOP, "scaled_norm_clipped", 20, "scaled_clipping", "scaled_norm"),
        slow(OUTPUT, "labels_of_minus_1", 30, "loss_target", "labels_of_minus_1"),
        slow(OUTPUT, "half_too_short_for_ctc", 60, "loss_target", "ctc"),
        slow(OUTPUT, "softmax_over_one_value", 160, "constant_output", "squashed"),
        slow(OUTPUT, "without_backward", 130, "no_update", "without_backward"),
    ],
)
def test_a_bug_is_found_at_its_line(jobs, script, case, steps, rule, mark):
    (found,) = serious(lagging(jobs, script, case, steps, "--runs-ahead", "--op-us", 2000).recording)
    assert (found["rule"], found["source"]) == (rule, marked_line(JOBS / script, mark))
