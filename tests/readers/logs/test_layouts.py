"""A printed value gets its epoch and its split from the lines around it, in whichever order a script prints them."""

import pytest

from fixtures.file_runs import read, read_text

EPOCHS = (1, 2, 3, 4)


def log(*forms):
    """Each epoch's lines. Its train loss is the epoch and 0.25, and its valid loss the epoch and 0.5."""
    text = ""
    for epoch in EPOCHS:
        fields = {"e": epoch, "t": epoch + 0.25, "v": epoch + 0.5}
        for form in forms:
            for batch in range(1, 13) if "{b}" in form or "{g}" in form else (1,):
                scatter = 0.125 if batch % 2 else -0.125
                batches = {"tb": fields["t"] + scatter, "vb": fields["v"] + scatter}
                text += form.format(b=batch, g=12 * (epoch - 1) + batch, **fields, **batches) + "\n"
    return text


def by_epoch(found, split):
    rows = [row for row in found.store.rows() if (row.split, row.metric) == (split, "loss")]
    return {row.epoch: row.value for row in rows if row.epoch is not None}


def expected(offset, epochs=EPOCHS):
    return {epoch: epoch + offset for epoch in epochs}


BAR = "{b}%|##| {b}/12 [00:01<00:01, 2.00it/s"
RIGHT = {
    "a bare result after an evaluation's bar": (
        "Epoch {e} step {g} loss {tb}",
        f"Evaluating: {BAR}]",
        "Loss: {v}",
    ),
    "a bare loss beside a marked one": ("Epoch {e}", "Validating...", "Loss: {t}, Val loss: {v}"),
    "bars that a summary repeats": (
        f"Training: {BAR}, loss={{tb}}]",
        "Epoch {e} train loss {t} val loss {v}",
    ),
    "batches that are called complete": ("Epoch {e} is {b} percent complete, loss of {tb}", "Val loss: {v}"),
    "a heading that says start": ("Start epoch {e}:", "Train loss: {t}", "Val loss: {v}"),
    "an evaluation's batches, with none of training's": (
        "Epoch {e} train loss {t}",
        "Epoch {e} val batch {b} loss {vb}",
        "Val loss: {v}",
    ),
    "validation between global steps and the epoch's line": (
        "step {g} loss {tb}",
        "Val loss: {v}",
        "Epoch {e} train loss: {t}",
    ),
    "the same, with validation at its own step": (
        "step {g} loss {tb}",
        "step {e}99 val loss {v}",
        "Epoch {e} train loss: {t}",
    ),
    "a heading that is the start of a summary": (
        "batch {b} loss {tb}",
        "Epoch {e}/4",
        "Train loss: {t}, Val loss: {v}",
    ),
    "an evaluation that counts its batches": (
        "Epoch {e} step 10{g} loss {tb}",
        "Epoch {e} val batch {b} loss {vb}",
        "Loss: {v}",
    ),
    "an evaluation whose batches look like training's": (
        "Epoch {e} [{b}/12] loss {tb}",
        "Validating...",
        "Epoch {e} [{b}/50] loss {vb}",
        "Val loss: {v}",
    ),
    "a bare summary after training's own": (
        "Epoch {e} train loss {t}",
        "Validating...",
        "Epoch {e} loss {v}",
    ),
    "a summary of train batches": (
        "Epoch {e}/4",
        "step {g} train loss {tb}",
        "Train loss: {t}",
        "Val loss: {v}",
    ),
}


@pytest.mark.parametrize("forms", RIGHT.values(), ids=RIGHT)
def test_values_get_their_epoch_and_split_with_no_note(tmp_path, forms):
    found = read_text(tmp_path, log(*forms))
    assert by_epoch(found, "train") == expected(0.25)
    assert by_epoch(found, "valid") == expected(0.5)
    assert not found.notes


def test_values_without_steps_wait_for_the_line_that_ends_their_epoch(tmp_path):
    found = read_text(
        tmp_path, log("Train loss: {t}", "Val loss: {v}", "Epoch {e} done") + "Train loss: 9.5\n"
    )
    assert by_epoch(found, "train") == expected(0.25, EPOCHS[1:])
    assert by_epoch(found, "valid") == expected(0.5, EPOCHS[1:])
    assert found.notes["unplaced"].startswith("3 lines")


def test_validation_stays_at_its_step_where_no_value_has_an_epoch(tmp_path):
    found = read_text(tmp_path, log("step {g} loss {tb}", "Val loss: {v}", "Epoch {e} done in 3s"))
    valid = {(row.epoch, row.step): row.value for row in found.store.rows() if row.split == "valid"}
    assert valid == {(None, 12 * epoch): epoch + 0.5 for epoch in EPOCHS}
    assert not found.notes


DOUBTFUL = {
    "the last of an evaluation's batch lines": ("Epoch {e} train loss {t}", "Val [{b}/12] loss {vb}"),
    "follows the start of an evaluation": (
        "Epoch {e} step {g} loss {tb}",
        "Validating...",
        "Epoch {e} loss {v}",
    ),
    "One of the two names no split": ("Epoch {e} loss {v}", "Epoch {e} train loss {t}"),
    "may be of the epoch below it": ("Val loss: {v}", "Epoch {e} train loss {t}"),
    "each heading may end its epoch": ("batch {b} loss {tb}", "Val loss: {v}", "Epoch {e}/4"),
    "names no split for loss": ("Epoch {e} eval_accuracy={v}, loss={v}",),
    "names no split for accuracy": ("Epoch {e} train loss {t}", "Accuracy: {v}"),
}


@pytest.mark.parametrize(("words", "forms"), DOUBTFUL.items(), ids=DOUBTFUL)
def test_a_layout_that_leaves_room_for_doubt_gets_a_note(tmp_path, words, forms):
    assert words in " ".join(read_text(tmp_path, log(*forms)).notes.values())


def test_an_evaluation_before_training_shifts_no_epoch(tmp_path):
    found = read_text(tmp_path, "Val loss: 9.5\n" + log("Epoch {e} train loss {t}", "Val loss: {v}"))
    assert by_epoch(found, "valid") == expected(0.5)
    assert list(found.notes) == ["unplaced"]


def test_an_evaluation_of_the_best_weights_is_not_the_last_epochs(tmp_path):
    text = log("Epoch {e} step {g} loss {tb}", "Val loss: {v}", "Epoch {e} done")
    found = read_text(tmp_path, text + "Loading best model\nVal loss: 1.5\n")
    assert by_epoch(found, "valid") == expected(0.5)
    assert found.notes["unplaced"].startswith("1 line")


def test_a_test_of_loaded_weights_gets_a_note(tmp_path):
    text = log("Epoch {e} train loss {t}") + "Loading the weights\nTest loss: 1.5\n"
    assert (
        "The test loss is shown at epoch 4, but follows the loading"
        in read_text(tmp_path, text).notes["loaded"]
    )


def test_a_keras_epoch_without_its_heading_does_not_replace_the_one_before(tmp_path):
    bars = "1/9 [>....] - ETA: 3s - loss: 9.5\n9/9 [=====] - 4s 9ms/step - loss: {0}\n"
    found = read_text(
        tmp_path, "Epoch 1/3\n" + bars.format(1.25) + bars.format(2.25) + "Epoch 3/3\n" + bars.format(3.25)
    )
    assert by_epoch(found, "train") == expected(0.25, (1, 3))
    assert found.notes["unplaced"].startswith("2 lines")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "train.py: error: unrecognized arguments: --lr",
            "code 2. Its last error is: unrecognized arguments: --lr",
        ),
        (
            "ERROR: no such data set\nsrun: error: n1: task 0: Exited with exit code 1",
            "code 1. Its last error is: ERROR: no such data set",
        ),
    ],
)
def test_an_exit_code_comes_with_the_error_before_it(tmp_path, text, words):
    (finding,) = read_text(tmp_path, text + "\n").findings("job_failed")
    assert words in finding.message


def test_scores_by_class_all_stay_in_their_evaluation(tmp_path):
    found = read_text(tmp_path, log("Epoch {e} loss {t}") + "Validation\nCats: IoU=0.25\nDogs: IoU=0.75\n")
    assert found.values("iou") == {(4, "valid"): 0.75}
    assert "Several lines give the valid iou" in found.notes["hidden"]


def test_a_closing_score_without_a_split_gets_a_note_even_beside_validations(tmp_path):
    found = read_text(tmp_path, log("Epoch {e} val acc {v} train loss {t}") + "Loss: 0.25, Acc: 0.75\n")
    assert "names no split for acc" in found.notes["unmarked"]


def test_a_relaunch_that_only_headings_show_gets_a_note(tmp_path):
    text = log("Epoch {e}/4", "Val loss: {v}") + "Epoch 1/4\nVal loss: 1.5\n"
    assert "The epochs start over" in read_text(tmp_path, text).notes["order"]


@pytest.mark.parametrize(
    ("name", "topics"), [("valid.log", ["unmarked"]), ("train_val.log", []), ("no_val.log", [])]
)
def test_a_file_that_is_named_for_validation_gets_a_note(tmp_path, name, topics):
    (tmp_path / name).write_text(log("Epoch {e} loss {v}"))
    assert list(read(tmp_path / name).notes) == topics


def test_a_first_epoch_that_begins_twice_gets_a_note(tmp_path):
    text = "Epoch 1 begin\nloss: 2.5\nloss: 1.5\n" + log("Epoch {e} begin", "loss: {t}", "loss: {t}")
    assert "Epoch 1 begins again" in read_text(tmp_path, text).notes["order"]
    assert not read_text(tmp_path, log("Epoch {e}\nloss: {tb} of 1{b}s")).notes


def test_yolos_scores_keep_their_names_under_a_header_that_is_cut(tmp_path):
    text = "  Epoch  GPU_mem  box_loss  Instances  Size\n  1/2  4.1G  5.944  123  640: 1\n"
    text += "  Class  Images  Instances  Box(P  R  mAP50  m\n  all  100  578  0.5  0.375  0.25  0.125\n"
    assert read_text(tmp_path, text).values("map50-95(b)") == {(1, "valid"): 0.125}


def test_an_abbreviated_term_is_not_the_loss(tmp_path):
    found = read_text(tmp_path, "Epoch 1, Total Loss: 1.75, Rec. Loss: 1.5, Val. Loss: 2.5\n")
    assert found.values() == {
        (1, "train", "total loss"): 1.75,
        (1, "train", "rec loss"): 1.5,
        (1, "valid", "loss"): 2.5,
    }


def test_a_score_that_is_printed_late_is_no_relaunch(tmp_path):
    found = read_text(tmp_path, log("step {e} train loss {t} psnr {v}") + "step 2 train psnr 9.5\n")
    assert found.values("loss") == {(step, "train"): step + 0.25 for step in EPOCHS}


def test_finished_bars_with_no_epoch_get_a_note(tmp_path):
    found = read_text(tmp_path, log("loss {t}: 100%|##| 16/16 [00:52<00:00, 3.27s/it]"))
    assert "A progress bar starts again" in found.notes["hidden"]


@pytest.mark.parametrize(("last", "severities"), [("nan", ["warning"]), ("0.5", [])])
def test_validation_shows_a_nan_where_there_is_no_train_loss(tmp_path, last, severities):
    found = read_text(tmp_path, f"epoch 1 val loss 0.75\nepoch 2 val loss {last}\n")
    assert [finding.severity for finding in found.findings("non_finite")] == severities


def test_a_fold_is_no_step(tmp_path):
    found = read_text(tmp_path, log("fold[0/5] epoch[{e}/4] loss: {t}"))
    assert [row.step for row in found.store.rows()] == [None] * len(EPOCHS)


def test_a_closing_average_is_not_counted_among_the_lines_that_it_sums_up(tmp_path):
    found = read_text(tmp_path, log("Loss: {t}") + "Average Loss: 2.75\n")
    assert found.values("loss") == {(step, "train"): step + 0.25 for step in EPOCHS}


def test_validation_that_starts_over_gets_a_note(tmp_path):
    assert "The epochs start over" in read_text(tmp_path, log("Epoch {e} val psnr {v}") * 2).notes["order"]


def test_objects_that_are_listed_beside_a_historys_columns_are_read(tmp_path):
    found = read_text(tmp_path, '{"train_loss": [0.5, 0.25], "val": [{"f1": 0.125}, {"f1": 0.75}]}\n')
    assert found.values("f1") == {(1, "valid"): 0.125, (2, "valid"): 0.75}


def test_another_keras_fit_does_not_replace_the_validation(tmp_path):
    bar = "{0}/{0} [=====] - 4s 9ms/step - loss: 0.5 - val_loss: {1}\n"
    found = read_text(tmp_path, "Epoch 1/1\n" + bar.format(9, 0.75) + bar.format(20, 9.5))
    assert by_epoch(found, "valid") == {1: 0.75}


def test_a_relaunch_is_seen_between_steps_that_have_no_epoch(tmp_path):
    launch = log("step {g} loss {tb}", "Epoch {e} average loss {t}")
    found = read_text(tmp_path, launch + launch[: launch.index("step 25 ")])
    assert by_epoch(found, "train") == expected(0.25, (1, 2))
    assert "starts over from epoch 1" in found.notes["relaunch"]


def test_yolos_scores_that_were_saved_apart_from_its_bars_are_counted(tmp_path):
    header = "  Epoch  GPU_mem  box_loss  cls_loss  Instances  Size\n"
    text = f"{header}  all  100  578  0.503  0.374  0.388  0.205\n" * 2
    text += "  1/2  4.1G  5.944  6.374  123  640: 100%|##| 9/9 [00:53<00:00, 7.78it/s]\n"
    assert len(read_text(tmp_path, text).unreadable) == 2


@pytest.mark.parametrize(
    ("error", "count"),
    [("OSError: [Errno 28] No space left on device", 1), ("BrokenPipeError: [Errno 32]", 0)],
)
def test_a_queue_that_cannot_send_a_batch_has_failed_the_job(tmp_path, error, count):
    frame = (
        '  File "/usr/lib/python3.8/multiprocessing/queues.py", line 239, in _feed\n    obj = dumps(obj)\n'
    )
    text = f"{log('Epoch {e} loss {t}')}Traceback (most recent call last):\n{frame}{error}\n"
    assert len(read_text(tmp_path, text).findings("job_failed")) == count
