"""A log may hold several launches or fits. The table is the last one's, and so are the notes."""

import json

import pytest

from fixtures import run_files
from fixtures.file_runs import read, read_text


def epochs(form, numbers, **fields):
    return "".join(form.format(n=n, loss=1 / n, **fields) + "\n" for n in numbers)


def notebook(tmp_path, *cells, source="trainer.train()"):
    """Each cell is its printed text, or a list of outputs."""
    outputs = [[{"output_type": "stream", "text": cell}] if isinstance(cell, str) else cell for cell in cells]
    path = tmp_path / "train.ipynb"
    content = [{"cell_type": "code", "source": source, "outputs": each} for each in outputs]
    path.write_text(json.dumps({"cells": content, "nbformat": 4}, indent=1))
    return read(path)


def table(*rows):
    rows = [("Step", "Training Loss", "Validation Loss"), *rows]
    cells = "\n".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return {"output_type": "display_data", "data": {"text/html": f"<table>\n{cells}\n</table>"}}


def test_a_launch_from_scratch_keeps_only_its_own_baseline(tmp_path):
    first = "step 0 val loss 9.0\nstep 0 val acc 0.1\n" + epochs("step {n} loss {loss:.3f}", (1, 2, 3))
    second = "step 0 val loss 7.0\n" + epochs("step {n} loss {loss:.3f}", (1, 2))
    found = read_text(tmp_path, first + second)
    assert found.values() == {(0, "valid", "loss"): 7, (1, "train", "loss"): 1, (2, "train", "loss"): 0.5}
    assert list(found.notes) == ["relaunch"]


def test_the_note_on_a_resumed_launch_says_whose_the_earlier_rows_are(tmp_path):
    found = read_text(tmp_path, epochs("epoch {n} loss {loss:.3f}", (1, 2, 3, 4, 3)))
    assert [epoch for epoch, _ in found.values("loss")] == [1, 2, 3]
    assert "the rows before it are theirs" in found.notes["relaunch"]


def test_no_note_is_about_a_launch_that_is_left_out(tmp_path):
    doubtful = "epoch {n} loss {loss:.3f} bleu 0.25\nval loss 0.5\nval loss 0.9"
    clear = "epoch {n} loss {loss:.3f}\nval loss 0.5"
    assert {"hidden", "unmarked"} <= read_text(tmp_path, epochs(doubtful, (1, 2))).notes.keys()
    assert list(read_text(tmp_path, epochs(doubtful, (1, 2)) + epochs(clear, (1, 2))).notes) == ["relaunch"]


def test_a_note_names_each_series_whose_values_were_replaced(tmp_path):
    text = epochs("epoch {n} loss {loss:.3f}\nval loss 0.5\nval loss 0.9\ntest acc 0.5\ntest acc 0.9", (1, 2))
    note = read_text(tmp_path, text).notes["hidden"]
    assert "valid loss" in note and "test acc" in note


def test_the_scores_of_old_checkpoints_are_no_relaunch(tmp_path):
    text = epochs("epoch {n} auc 0.5 loss {loss:.3f}", range(1, 6)) + epochs("epoch {n} auc 0.75", (3, 4))
    found = read_text(tmp_path, text)
    assert len(found.values("loss")) == 5
    assert "relaunch" not in found.notes
    assert "auc goes back to epoch 3" in found.notes["hidden"]


def test_an_epoch_that_one_logger_rounds_is_no_relaunch(tmp_path):
    lines = [
        str({"loss": loss, "learning_rate": 1e-5, "epoch": shown})
        for epoch, loss in ((0.2149, 3.0), (0.4298, 2.0), (0.6447, 1.0))
        for shown in (epoch, round(epoch, 2))
    ]
    found = read_text(tmp_path, "\n".join(lines) + "\n")
    assert (found.values("loss"), found.notes) == ({(1, "train"): 2.0}, {})


def test_a_second_fit_with_no_train_loss_gets_a_note(tmp_path):
    fits = ([table((100, "No log", first), (200, "No log", first - 0.1))] for first in (0.5, 0.7))
    assert "goes back to step 100" in notebook(tmp_path, *fits).notes["hidden"]


@pytest.mark.parametrize(
    ("second", "loss", "steps"), [((190, 200, 210), 0.006, 21), ((200, 400), 0.09, 2), ((50, 100), 0.006, 2)]
)
def test_a_cell_that_resumes_a_late_checkpoint_goes_on_with_its_fit(tmp_path, second, loss, steps):
    first = epochs("step {n} loss {loss:.4f}", range(10, 201, 10))
    assert len(notebook(tmp_path, first, epochs(f"step {{n}} loss {loss}", second)).values("loss")) == steps


def test_a_table_that_a_cell_shows_twice_is_one_fit(tmp_path):
    rows = (10, 0.9, 0.8), (20, 0.7, 0.6), (30, 0.5, 0.4)
    assert not notebook(tmp_path, [table(*rows[:2]), table(*rows)]).notes


def test_a_traceback_that_rich_has_drawn_in_a_notebook_is_the_ending(tmp_path):
    drawn = (
        "\x1b[31m╭─── \x1b[1mTraceback \x1b[2m(most recent call last)\x1b[0m ───╮\n"
        "│ /home/me/tune.py:53 in tune │\n╰───╯\n\x1b[1mOutOfMemoryError: \x1b[0mCUDA out of memory.\n"
    )
    output = {"output_type": "display_data", "data": {"text/html": "<pre></pre>", "text/plain": drawn}}
    (finding,) = notebook(tmp_path, [output], source="finetune_model(x)").findings("job_failed")
    assert "tune.py:53" in finding.message


FIT = epochs("epoch {n} train loss {loss:.3f} val loss 0.5", (1, 2, 3))


@pytest.mark.parametrize(
    ("closing", "is_noted"),
    [
        ("Test accuracy: 0.81", False),
        ("Final accuracy of the model on the test set: 0.81", False),
        ("Accuracy of the network on the 10000 test images: 0.81", False),
        ("Frozen encoder test accuracy: 0.81", True),
        ("test loss 0.42\nSVM on TF-IDF: accuracy=0.81", True),
    ],
)
def test_a_closing_result_that_says_more_than_its_name_is_quoted(tmp_path, closing, is_noted):
    found = read_text(tmp_path, f"{FIT}{closing}\n")
    assert found.values("accuracy") == {(3, "test"): 0.81}
    assert (closing.splitlines()[-1] in found.notes.get("closing", "")) == is_noted


def test_a_result_that_comes_in_every_epoch_is_not_quoted(tmp_path):
    text = epochs("epoch {n} loss {loss:.3f}\nFrozen encoder test accuracy: 0.8{n}", (1, 2, 3))
    assert not read_text(tmp_path, text).notes


@pytest.mark.parametrize("fits", [1, 2])
def test_a_later_cell_may_test_any_of_several_fits(tmp_path, fits):
    found = notebook(tmp_path, *[FIT] * fits, "Test accuracy: 0.81\n")
    assert ("closing" in found.notes) == (fits > 1)


def test_a_helper_process_that_fails_after_the_job_is_not_the_cause(tmp_path):
    traceback = 'Traceback (most recent call last):\n  File "{}", line 7, in <module>\n    run()\n{}: no\n'
    text = traceback.format("/home/me/tune.py", "ValueError")
    text += traceback.format("/env/lib/python3.11/site-packages/wandb/__main__.py", "OSError")
    (finding,) = read_text(tmp_path, text).findings("job_failed")
    assert "ValueError at /home/me/tune.py:7" in finding.message


def test_a_notebooks_traceback_may_end_its_lines_itself(tmp_path):
    code = [f"     {n} x = {n}\n" for n in range(20)]
    library = "File /env/lib/python3.11/site-packages/lib/a.py:3, in f(x)\n"
    lines = [
        "KeyError   Traceback (most recent call last)\n",
        "Cell In[2], line 21\n",
        *code,
        library,
        "KeyError: 1",
    ]
    (finding,) = notebook(tmp_path, [{"output_type": "error", "traceback": lines}]).findings("job_failed")
    assert "Cell In[2]:21" in finding.message


def test_the_steps_of_a_generated_answer_are_not_trainings(tmp_path):
    answer = "**Step 1: Find the total cost of the apples.**\nStep 2. Add the two prices.\n"
    answer += "### Step 3: 4 + 5 = 9\nreward is 0.5\nStep 4"
    found = read_text(
        tmp_path, epochs("[step {n}0] loss {loss:.3f}\n" + answer + "\nreward is 0.{n}5", (1, 2, 3))
    )
    assert found.values("reward") == {(10, "train"): 0.15, (20, "train"): 0.25, (30, "train"): 0.35}
    assert "relaunch" not in found.notes


@pytest.mark.parametrize(("closing", "shown"), [(0.41237, 0.45), (0.43, 0.43)])
def test_a_closing_evaluation_of_an_earlier_checkpoint_is_no_epochs(tmp_path, closing, shown):
    dicts = [
        {"eval_loss": 0.41237, "epoch": 0.4},
        {"eval_loss": 0.45, "epoch": 0.8},
        {"train_runtime": 9.5, "train_loss": 0.7, "epoch": 1.0},
        {"eval_loss": closing, "epoch": 1.0},
    ]
    found = read_text(tmp_path, "".join(f"{each}\n" for each in dicts))
    assert found.values("loss") == {(1, "valid"): shown}
    assert ("closing" in found.notes) == (shown != closing)


def test_an_epoch_may_be_named_by_one_letter_in_brackets(tmp_path):
    found = read_text(tmp_path, epochs("[E{n}] step 10 loss {loss:.3f}", (1, 2)))
    assert found.values("loss") == {(1, "train"): 1, (2, "train"): 0.5}


def test_an_overall_value_replaces_those_of_its_samples_with_no_note(tmp_path):
    text = (
        "step {n} loss {loss:.3f}\nSample 1, val mIoU: 0.1\nSample 2, val mIoU: 0.2\nOverall val mIoU: 0.{n}5"
    )
    found = read_text(tmp_path, epochs(text, (1, 2)))
    assert (found.values("miou"), found.notes) == ({(1, "valid"): 0.15, (2, "valid"): 0.25}, {})


def test_a_launch_that_evaluates_before_it_logs_a_loss_is_from_scratch(tmp_path):
    first = [
        *(
            each
            for n in (1, 2, 3)
            for each in ({"loss": 0.9, "epoch": n - 0.5}, {"eval_loss": n, "epoch": n})
        ),
        {"train_runtime": 9.5, "train_loss": 0.7, "epoch": 3.0},
    ]
    second = [{"eval_loss": 7, "epoch": 1.0}, {"eval_loss": 6, "epoch": 2.0}, {"loss": 0.25, "epoch": 2.2}]
    found = read_text(tmp_path, "".join(f"{each}\n" for each in first + second))
    assert found.values("loss") == {(1, "valid"): 7, (2, "valid"): 6, (3, "train"): 0.25}


def test_of_launches_that_log_only_their_summaries_the_last_is_shown(tmp_path):
    dicts = [
        each
        for loss in (0.9, 0.5)
        for each in (
            {"train_runtime": 9.5, "train_loss": loss, "epoch": 3.0},
            {"eval_loss": loss, "epoch": 3.0},
        )
    ]
    found = read_text(tmp_path, "".join(f"{each}\n" for each in dicts))
    assert (found.values("loss"), list(found.notes)) == ({(3, "valid"): 0.5}, ["relaunch"])


def test_a_history_that_goes_on_where_its_console_starts_over_gets_a_note(tmp_path):
    rows = [run_files.history({"loss": 1 / (1 + step % 3)}, step) for step in range(6)]
    folder = run_files.write_wandb(tmp_path, rows, console=epochs("epoch {n} loss {loss:.3f}", (1, 2, 3)) * 2)
    assert "may be of several launches" in read(folder).notes["relaunch"]


def test_a_librarys_cython_frame_is_not_the_users_line(tmp_path):
    text = 'Traceback (most recent call last):\n  File "/home/me/data.py", line 73, in <module>\n'
    text += '  File "h5py/h5f.pyx", line 108, in h5py.h5f.create\nOSError: no\n'
    (finding,) = read_text(tmp_path, text).findings("job_failed")
    assert "/home/me/data.py:73" in finding.message


@pytest.mark.parametrize(
    "more",
    [
        [{"train_runtime": 9.6, "train_loss": 0.65, "epoch": 2.0}],  # Another rank's.
        [{"eval_loss": 0.4, "epoch": 2.0}, {"train_runtime": 0.1, "train_loss": 0.0, "epoch": 2.0}],
        [{"eval_loss": 0.4, "epoch": 3.0}, {"train_runtime": 2.5, "train_loss": 0.1, "epoch": 3.0}],
    ],
)
def test_another_summary_of_the_same_run_voids_nothing(tmp_path, more):
    dicts = [{"loss": 0.9, "epoch": 1.0}, {"loss": 0.5, "epoch": 2.0}]
    dicts += [{"train_runtime": 9.5, "train_loss": 0.7, "epoch": 2.0}, *more]
    found = read_text(tmp_path, "".join(f"{each}\n" for each in dicts))
    assert [found.values("loss")[epoch, "train"] for epoch in (1, 2)] == [0.9, 0.5]


def test_a_resumption_at_the_start_of_a_late_loss_is_not_from_scratch(tmp_path):
    rows = "".join(f"{n},{0.5 if n >= 4 else ''},{1 / n}\n" for n in (1, 2, 3, 4, 5, 6, 4, 5))
    assert len(read_text(tmp_path, f"epoch,adv_loss,loss\n{rows}", "log.csv").values("loss")) == 5


@pytest.mark.parametrize(("last", "is_noted"), [(0.6931471824645996, True), (0.5, False)])
def test_an_evaluation_that_repeats_one_during_training_is_kept(tmp_path, last, is_noted):
    losses = 0.6931471824645996, 0.75, 0.6931471824645996, 0.625, last
    found = read_text(tmp_path, "".join(f"epoch {n} val loss {loss}\n" for n, loss in enumerate(losses)))
    assert (tuple(found.values("loss").values()), "closing" in found.notes) == (losses, is_noted)


def test_a_resumption_keeps_the_validation_of_epochs_that_logged_no_train_loss(tmp_path):
    text = epochs("epoch {n} val loss {loss:.3f}", (1, 2, 3))
    text += epochs("epoch {n} train loss {loss:.3f} val loss {loss:.3f}", (4, 5, 4, 5))
    assert [epoch for epoch, split in read_text(tmp_path, text).values("loss") if split == "valid"] == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_a_new_table_voids_the_test_of_the_last_one(tmp_path):
    outputs = []
    for loss in (0.9, 0.5):
        test = {"output_type": "stream", "text": f"Test: {{'eval_loss': {loss}, 'epoch': 3.0}}\n"}
        outputs += [table((100, loss, loss), (200, loss, loss)), test]
    assert notebook(tmp_path, outputs).values("loss")[3, "test"] == 0.5


def test_a_history_that_is_printed_after_a_crash_is_no_more_training(tmp_path):
    text = 'Traceback (most recent call last):\n  File "/home/me/tune.py", line 7, in <module>\nKeyError: 1\n'
    assert read_text(tmp_path, text + "[{'loss': 4.0284, 'epoch': 0.1, 'step': 1}]\n").findings("job_failed")


def test_a_later_cells_bar_does_not_excuse_a_crash(tmp_path):
    lines = ["KeyError   Traceback (most recent call last)", "/home/me/a.ipynb Cell 12 line 5", "KeyError: 1"]
    bars = epochs("50%|#| {n}/9 [00:01<00:01, 2.00it/s]", range(1, 60))
    assert notebook(tmp_path, [{"output_type": "error", "traceback": lines}], bars).findings("job_failed")


def test_an_error_in_one_of_ipythons_callbacks_is_no_failure(tmp_path):
    error = "Error in callback <bound method f> (for post_run_cell):\nTypeError   Traceback (most recent call last)\n"
    assert not read_text(tmp_path, f"{FIT}{error}TypeError: f() takes 1 argument\n").findings("job_failed")
