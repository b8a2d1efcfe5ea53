"""The inspections leave a job as it is alone, also while they follow a bug."""

import pytest

from harness import JOBS, marked_line, serious, slow
from tmon.feed.request import Request


@pytest.mark.parametrize(
    "conversion",
    [
        "scripted",
        "exported_strictly",
        "warned_of",
        "traced_for_onnx",
        *map(slow, ("traced", "exported", "traced_by_fx", "compiled_whole", "saved_and_loaded")),
    ],
)
def test_a_model_with_a_faulty_loss_is_converted_as_it_is_alone(jobs, conversion):
    alone = jobs.fork("converted.py", conversion).wait()
    watched = jobs.fork("converted.py", conversion, request=Request(), record=True).wait()
    assert watched.stdout.read_text() == alone.stdout.read_text()
    assert watched.stderr.read_text() == alone.stderr.read_text()
    assert [row["rule"] for row in serious(watched.recording)] == ["loss_input"]


@pytest.mark.parametrize(
    ("script", "case", "steps"),
    [
        ("loop_bugs.py", "never_cleared", 3),
        ("loop_bugs.py", "never_steps", 12),
        ("loop_bugs.py", "detached_encoder", 3.5),
        ("loss_bugs.py", "same_order_again", 3),
        slow("loop_bugs.py", "cleared_before_the_update", 2),
        slow("loop_bugs.py", "validated_in_train_mode", 20),
        slow("loop_bugs.py", "stuck_in_eval", 23),
        slow("loop_bugs.py", "scaled_norm_clipped", 2),
        slow("loop_bugs.py", "cosine_on_every_batch", 2),
        slow("loss_bugs.py", "logits_into_nll", 2),
        slow("loss_bugs.py", "workers_share_a_seed", 4),
    ],
)
def test_nothing_that_the_job_drops_during_an_inspection_stays_alive(jobs, script, case, steps):
    job = jobs.fork("dropped.py", script, case, steps, request=Request(), record=True).wait()
    assert job.stdout.read_text().splitlines() == ["weakly referenced tensors: 0", "alive: []"]


@pytest.mark.parametrize("block", ["off", slow("on"), slow("compiles")])
def test_the_search_for_the_line_of_a_loss_leaves_anomaly_mode_as_the_job_has_it(jobs, block):
    alone = jobs.fork("own_anomaly_mode.py", block).wait()
    watched = jobs.fork("own_anomaly_mode.py", block, request=Request(), record=True).wait()
    assert watched.stdout.read_text() == alone.stdout.read_text()
    (found,) = serious(watched.recording)
    assert found["source"] == marked_line(JOBS / "own_anomaly_mode.py", "loss")
