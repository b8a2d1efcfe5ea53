import sys

import pytest
import torch

from harness import JOBS, TMON, drain, reads_real_clocks, rows, serious, tmon
from tmon.events import ModelOutline
from tmon.feed.request import Request
from tmon.readers.recordings.source import Recording
from tmon.rules.engine import judged_run

STEPS = 9
NET = {
    "up.output",
    "up.grad",
    "act.output",
    "down.grad",
    "up.weight.param_value",
    "down.bias.param_grad",
    "shift.buffer",
}
COMPILED = {"up.weight.param_value", "down.bias.param_grad", "shift.buffer"}
STYLES = {
    "plain": NET | {"<top-level>.output", "<top-level>.grad"},
    "structured": {
        "pair.output[0]",
        "pair.grad[0]",
        "pair.output[2][mask]",
        "pair.output[2][empty]",
        "<top-level>.output[logits]",
    },
    "exotic_tensors": {"net.up.output", "table.weight.param_value"},
    "mixed_precision": NET,
    "checkpointed": NET,
    "checkpointed_reentrantly": {"up.output", "up.weight.param_grad"},
    "accumulating": NET,
    "called_twice": NET,
    "adversarial": {
        "generator.up.output",
        "generator.up.weight.param_grad",
        "critic.0.weight.param_grad",
        "critic.output",
    },
    "two_optimizers": NET,
    "averaged": NET | {"ema.up.output", "ema.up.weight.param_value"},
    "validating": NET,
    "in_a_thread": NET,
    "subclassed_optimizer": NET,
    "with_a_closure": NET,
    "sharpness_aware": NET,
    "with_a_scripted_part": {"0.up.output", "1.output", "1.0.weight.param_grad", "1.1.running_var.buffer"},
    "by_hand": NET,
    "loading": NET,
    "compiled": COMPILED | {"<top-level>.output", "<top-level>.grad"},
    "compiled_function": COMPILED,
    "compiled_with_a_break": COMPILED,
}


def replay(job):
    run = judged_run()
    run.fold(drain(Recording(str(job.recording))))
    return run


@pytest.mark.parametrize("case", STYLES)
def test_a_job_watched_from_its_start_keeps_its_losses_and_shows_its_tensors(jobs, case):
    job = jobs.recorded("styles.py", case, STEPS, every=1)
    assert job.losses() == jobs.unwatched("styles.py", case, STEPS)
    assert job.stderr.read_text() == ""
    run = replay(job)
    assert set(run.tensors.names()) >= STYLES[case]
    assert run.findings.of() == []
    # A thread runs ahead of what is printed.
    assert run.rank(0).latest.step - (STEPS - 1) in ((0, 1, 2) if case == "in_a_thread" else (0,))


@pytest.mark.long
@pytest.mark.parametrize("case", STYLES)
def test_a_job_that_is_joined_late_keeps_its_losses_and_shows_its_tensors(jobs, case):
    job = jobs.live(case)
    assert {row["tensor"] for row in rows("tensors", job.pid, "--steps", 2)} >= STYLES[case]
    losses = job.steps().finish().losses()
    assert losses == jobs.unwatched("styles.py", case, len(losses))


@pytest.mark.long
@pytest.mark.parametrize(
    "case", ["compiled", "compiled_function", "compiled_with_a_break", "checkpointed", "exotic_tensors"]
)
def test_tracing_breaks_no_job_and_adds_no_compiled_graph(jobs, case):
    job = jobs.live(case)
    result = tmon("ops", job.pid, "--hunt", "--steps", 2)
    assert "optimizer" in result.stdout
    assert ("hidden by torch.compile" in result.stderr) == case.startswith("compiled")
    losses = job.steps().finish().losses()
    assert losses == jobs.unwatched("styles.py", case, len(losses))


def test_a_job_compiled_while_watched_is_not_compiled_again_once_we_leave(jobs):
    job = jobs.fork(
        "styles.py", "compiled", "--steps", 60, "--pause", 0.01, request=Request(every=1, steps=3)
    ).wait()
    assert job.losses() == jobs.unwatched("styles.py", "compiled", 60)


def test_a_job_can_be_joined_while_it_is_compiling(jobs):
    job = jobs.fork("styles.py", "compiled", "--until", "stop", "--pause", 0.01)
    assert {row["tensor"] for row in rows("tensors", job.pid, "--steps", 2)} >= COMPILED
    losses = job.steps(5).finish().losses()
    assert losses == jobs.unwatched("styles.py", "compiled", len(losses))


@pytest.mark.long
def test_an_inductor_job_keeps_its_losses_whether_joined_before_or_after_compiling(jobs):
    job = jobs.live("compiled_by_inductor")
    assert {row["tensor"] for row in rows("tensors", job.pid)} >= COMPILED
    losses = job.steps().finish().losses()
    assert losses == jobs.unwatched("styles.py", "compiled_by_inductor", len(losses))
    assert losses[:5] == jobs.recorded("styles.py", "compiled_by_inductor", 5, every=1).losses()


@pytest.mark.parametrize(
    ("case", "kind", "names"),
    [
        ("with_lazy_modules", "Sequential", ("up", "down")),
        ("built_around_a_called_part", "Sequential", ("backbone.0", "head")),
        ("taken_from_a_dropped_model", "Net", ("up", "down")),
    ],
)
def test_the_model_that_trains_is_the_one_that_is_named_and_counted(jobs, case, kind, names):
    job = jobs.recorded("styles.py", case, STEPS, every=1)
    assert job.stderr.read_text() == ""
    outline = [each for each in drain(Recording(str(job.recording))) if isinstance(each, ModelOutline)][-1]
    assert (outline.type, outline.parameters) == (kind, 9 * 16 + 17 * 3)
    run = replay(job)
    assert set(run.tensors.names()) >= {f"{name}.weight.param_grad" for name in names}
    assert run.findings.of() == []


def test_spawned_loader_workers_get_no_recording_of_their_own(jobs):
    command = [sys.executable, JOBS / "styles.py", "loading_from_spawned_workers", "--steps", 9]
    job = jobs.spawn(*TMON, "run", "--record", "recording", "--", *command).wait()
    assert len(list(job.recording.glob("rank*"))) == 1
    assert [row["epoch"] for row in rows("epochs", job.recording)] == [0, 1, 2]
    assert "inferred from the passes" in tmon("epochs", job.recording).stderr


def test_every_number_is_right_and_gradients_are_unscaled_and_unclipped(jobs):
    job = jobs.live("known_values")
    found = {row["tensor"]: row for row in rows("tensors", job.pid)}
    for name, tensor in torch.load(job.folder / "truth.pt").items():
        values = tensor.detach().double()
        figures = {
            "min": values.min(),
            "max": values.max(),
            "mean": values.mean(),
            "std": values.std(),
            "abs_mean": values.abs().mean(),
        }
        assert {key: found[name][key] for key in figures} == pytest.approx(
            {k: v.item() for k, v in figures.items()}, rel=1e-6
        )
        assert (found[name]["shape"], found[name]["zero"]) == (list(tensor.shape), int((values == 0).sum()))


def test_steps_go_on_from_the_optimizers_own_count_after_a_late_attach(jobs):
    job = jobs.live("plain").steps(20)
    before = len(job.losses())
    step = rows("tensors", job.pid, "--record", job.recording)[0]["step"]
    assert before <= step <= len(job.losses())
    recorded = replay(job).rank(0).recent
    assert [each.loss for each in recorded if each.step == step] == [
        float.fromhex(job.steps().losses()[step])
    ]


def test_accumulated_losses_add_up_and_their_calls_are_pooled(jobs):
    job = jobs.recorded("styles.py", "accumulating", 3, every=1)
    run = replay(job)
    assert run.rank(0).latest.loss == job.latest()
    tensor = run.tensors.get("up.output", 0)
    assert (tensor.summary.total, tensor.remark) == (3 * 4 * 5 * 16, "3 calls")


def test_recomputation_under_checkpointing_is_not_counted_again(jobs):
    run = replay(jobs.recorded("styles.py", "checkpointed", 3, every=1))
    assert run.tensors.get("up.output", 0).summary.total == 4 * 5 * 16


def test_validation_is_kept_apart_from_training_and_the_epoch_is_the_loops_own(jobs):
    job = jobs.recorded("styles.py", "validating", 10, every=1)
    run = replay(job)
    assert (
        run.tensors.get("up.output", 0).summary.abs_max
        < 100
        < run.tensors.get("up.output", 0, False).summary.abs_max
    )
    means = [
        sum(map(float.fromhex, job.losses()[at : at + 4])) / len(job.losses()[at : at + 4])
        for at in (0, 4, 8)
    ]
    assert {row["epoch"]: row["value"] for row in rows("epochs", job.recording)} == pytest.approx(
        dict(enumerate(means, 1))
    )


@reads_real_clocks
def test_a_job_that_never_trains_still_shows_its_tensors(jobs):
    job = jobs.live("only_inference")
    found = rows("tensors", job.pid, "--timeout", 5)
    assert {(row["tensor"], row["split"]) for row in found} >= {
        ("up.output", "valid"),
        ("up.bias.param_value", "valid"),
    }


def test_only_limits_what_is_watched(jobs):
    job = jobs.live("structured")
    assert {
        row["tensor"].split(".")[0] for row in rows("tensors", job.pid, "--only", "u*", "--only", "pair")
    } == {"up", "pair"}
    assert "No module matches" in tmon("tensors", job.pid, "--only", "nothing", code=2).stderr


def test_from_step_and_steps_bound_the_work(jobs):
    run = replay(jobs.recorded("styles.py", "plain", 20, every=1, from_step=5, steps=3))
    assert list(run.tensors.sampled_steps.steps) == [5, 6, 7]


@pytest.mark.parametrize(
    ("framework", "tensor", "first"),
    [("hugging_face", "transformer.h.0.mlp.c_fc.output", 1), ("lightning", "net.up.grad", 0)],
)
def test_a_framework_keeps_its_results_and_gives_its_epochs_and_metrics(jobs, framework, tensor, first):
    plain = jobs.fork("frameworks.py", framework)
    job = jobs.fork("frameworks.py", framework, request=Request(every=1), record=True)
    results = [each.wait().stdout.read_text().splitlines()[-1].split() for each in (job, plain)]
    assert results[0] == results[1]
    run = replay(job)
    assert tensor in run.tensors
    assert [(step.step, step.epoch) for step in run.rank(0).recent] == [
        (first + i, first + i // 4) for i in range(12)
    ]
    valid = {
        row["epoch"]: row["value"]
        for row in rows("epochs", job.recording)
        if (row["split"], row["metric"]) == ("valid", "loss")
    }
    assert valid == pytest.approx(dict(enumerate(map(float, results[0][2:]), first)))
    assert serious(job.recording) == []


def test_an_optimizer_that_steps_now_and_then_adds_no_step_and_loses_none(jobs):
    rank = replay(jobs.recorded("healthy.py", "wasserstein", 50)).rank(0)
    assert (rank.latest.step, rank.steps) == (49, 50)


def test_modules_that_neither_run_nor_hold_a_tensor_are_not_waited_for(jobs):
    run = replay(jobs.recorded("styles.py", "with_idle_modules", 4, every=1))
    assert run.tensors.modules_seen() == (4, 4)


@pytest.mark.parametrize(("steps", "is_called"), [(8, False), (14, True)])
def test_a_second_model_is_either_watched_or_said_not_to_be(jobs, steps, is_called):
    run = replay(jobs.recorded("styles.py", "averaged_for_validation", steps, every=1, from_step=3))
    assert ("ema.up.weight.param_value" in run.tensors.names()) is is_called
    assert any("`ema` are not checked" in text for text in run.notes.values()) is not is_called
