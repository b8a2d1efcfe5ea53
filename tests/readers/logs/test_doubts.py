"""Where the reader may have misread a log, it says so. Where it has not, it adds no note."""

import pytest

from fixtures import run_files
from fixtures.commands import command
from fixtures.file_runs import read, read_text


def lines(form, *rows):
    return "".join(form.format(*row) + "\n" for row in rows)


def printed(tmp_path, text):
    path = tmp_path / "train.log"
    path.write_text(text)
    return command("epochs", path)


def best_row(result):
    return next((line.split()[0] for line in result.out.splitlines() if "< best" in line), None)


TWO_SETS = [(1, "old", 0.4), (1, "new", 0.1), (2, "old", 0.3), (2, "new", 0.05)]


@pytest.mark.parametrize(
    ("header", "form"),
    [
        ("", "INFO: Epoch {}: head: {}, loss={}"),
        ("", "step {} [{}] loss {}"),
        ("epoch,model,loss\n", "{},{},{}"),
        ("", '{{"epoch": {}, "split": "{}", "loss": {}}}'),
    ],
)
def test_values_of_one_place_under_different_labels_get_a_note(tmp_path, header, form):
    note = read_text(tmp_path, header + lines(form, *TWO_SETS)).notes["mixed"]
    assert "old" in note and "new" in note and "may be validation" in note


def test_batches_without_steps_get_no_note(tmp_path):
    rows = [(epoch, 1 / (epoch + batch)) for epoch in (1, 2, 3) for batch in (0, 1)]
    assert not read_text(tmp_path, lines("epoch {} loss {:.3f}", *rows)).notes


@pytest.mark.parametrize("epochs", [(0, 0), (0, 0, 1, 2)])
def test_two_fits_that_share_their_first_epoch_get_a_note(tmp_path, epochs):
    rows = [{"epoch": epoch, "loss": 2 / (i + 1), "val_loss": 3 / (i + 1)} for i, epoch in enumerate(epochs)]
    run_files.write_wandb(tmp_path, [run_files.history(row, step) for step, row in enumerate(rows)])
    assert "Epoch 0 has several values" in read(tmp_path).notes["mixed"]


@pytest.mark.parametrize("summary", ["Epoch {} val loss {}", "Epoch {} average loss {} val loss 0.5"])
def test_steps_that_count_within_each_epoch_are_no_relaunch(tmp_path, summary):
    text = ""
    for epoch in range(1, 10):
        text += lines("step {} loss {}", *((step, epoch) for step in range(10, 200, 10)))
        text += lines(summary, (epoch, epoch))
    found = read_text(tmp_path, text)
    assert not found.notes
    assert [found.values("loss")[epoch, "train"] for epoch in range(2, 10)] == list(range(2, 10))


@pytest.mark.parametrize(
    ("valid", "best", "is_noted"),
    [((0, 0.6, 0, 0.7), "2", True), ((0, 0, 0, 0), "4", True), ((0.3, 0.002, 0, 0.001), "3", False)],
)
def test_a_loss_of_zero_is_the_best_only_if_the_loss_came_near_it(tmp_path, valid, best, is_noted):
    rows = [(epoch, 1 / epoch, loss) for epoch, loss in enumerate(valid, 1)]
    result = printed(tmp_path, lines("epoch {} train_loss {:.4f} val_loss {:.4f}", *rows))
    assert (best_row(result), "not measured" in result.err) == (best, is_noted)


def test_a_single_loss_of_zero_stays_the_best_with_a_note(tmp_path):
    result = printed(tmp_path, lines("epoch {} val_loss {}", (1, 0.0), (2, 0.6), (3, 0.5)))
    assert best_row(result) == "1"
    assert "may not have been measured" in result.err


@pytest.mark.parametrize(
    ("form", "losses", "best"),
    [
        ("step {} avg_loss={}", (-0.001, 0.002, -0.007, 0.001), None),
        ("step {} avg_loss={} acc={}", (-0.001, 0.002, -0.007, 0.001), "4"),
        ("step {} loss={}", (1.5, -0.2, -0.9, -0.8), "3"),
    ],
)
def test_a_loss_that_scatters_about_zero_picks_no_best_row(tmp_path, form, losses, best):
    result = printed(tmp_path, lines(form, *((step, loss, step / 5) for step, loss in enumerate(losses, 1))))
    assert best_row(result) == best
    assert ("scatters about 0" in result.err) == ("avg" in form)


@pytest.mark.parametrize("form", ['{{"loss": {1}}},', '{{"step": {0}, "loss": {1}}},'])
def test_json_lines_may_end_in_commas(tmp_path, form):
    found = read_text(tmp_path, lines(form, (1, 0.9), (2, 0.8), (3, 0.7)), "log.jsonl")
    assert list(found.values("loss").values()) == [0.9, 0.8, 0.7]


@pytest.mark.parametrize("at", range(3))
@pytest.mark.parametrize("ending", [",}", ","])
def test_a_json_line_with_a_comma_too_many_is_read_or_counted(tmp_path, at, ending):
    rows = [(step, ending if step == at else "}") for step in range(3)]
    found = read_text(tmp_path, lines('{{"step": {}, "loss": 0.5{}', *rows), "log.jsonl")
    assert len(found.values("loss")) + len(found.unreadable) == 3


def test_a_name_in_another_script_may_be_validation(tmp_path):
    text = lines("Epoch {} | loss: {} | 验证损失: {} | ε: 0.1", (1, 0.9, 0.8), (2, 0.7, 0.85))
    note = read_text(tmp_path, text).notes["unmarked"]
    assert "验证损失" in note
    assert "ε" not in note


def test_a_batch_line_gives_the_epoch_whatever_its_value_is_called(tmp_path):
    form = "[epoch: {0}/9, iter: 25/40] total: 1.5\nValidation accuracy: {1}\nEnd of epoch {0}"
    found = read_text(tmp_path, lines(form, (0, 0.25), (1, 0.5)))
    assert found.values("accuracy") == {(0, "valid"): 0.25, (1, "valid"): 0.5}


def test_a_train_loss_that_is_dropped_for_an_unmarked_one_gets_a_note(tmp_path):
    form = "Epoch {} loss: {}\nTraining loss: {}"
    assert "another value" in read_text(tmp_path, lines(form, (1, 0.02, 1.2), (2, 0.01, 0.9))).notes["mixed"]
    assert not read_text(tmp_path, lines(form, (1, 1.2, 1.2), (2, 0.9, 0.9))).notes


@pytest.mark.parametrize(("last", "shown"), [("loss/total", "loss/total"), ("loss/mask", "loss/box")])
def test_a_loss_term_picks_the_best_row_only_with_a_note(tmp_path, last, shown):
    result = printed(tmp_path, lines("step {} loss/box=0.5 {}=0.9", (1, last), (2, last)))
    assert result.out.splitlines()[0] == shown
    assert ("No loss is named as the total" in result.err) == (shown != last)


def test_a_first_epoch_that_the_table_lacks_gets_a_note(tmp_path):
    form = "step 10 loss 0.9\nstep 20 loss 0.8\nEpoch {} val loss 0.5"
    assert "name no epoch" in printed(tmp_path, lines(form, (1,), (2,))).err


def test_a_name_may_be_abbreviated_with_a_point(tmp_path):
    found = read_text(tmp_path, "Epoch: 1 | Test. Acc.: 97.5% | Loss: 0.08\n")
    assert found.values() == {(1, "test", "acc"): 97.5, (1, "test", "loss"): 0.08}


@pytest.mark.parametrize(
    ("form", "topic"),
    [
        ("Epoch 30 | Train Loss: 0.{0}5", "mixed"),
        ("round {0}00 / 900: loss 0.{0}5", "numbered"),
        ("step {0} loss 0.{0}5\nget best test loss 0.{0}1", "only best"),
        ("step {0} loss 0.{0}5\nRewards => Avg: 2.48e-01, Max: 5.81e-01", "unplaced"),
        ("loss 0.{0}5", None),
        ("step {0} loss 0.{0}5 val loss 0.{0}1\nbest val loss 0.{0}1", None),
    ],
)
def test_what_was_not_understood_gets_one_note(tmp_path, form, topic):
    found = read_text(tmp_path, lines(form, *((count,) for count in range(1, 9))))
    assert list(found.notes) == ([topic] if topic else [])


@pytest.mark.parametrize(
    "missed",
    [
        "CP: 0.{0}12, CR: 0.{0}34",
        "0.{0}12 0.{0}34 0.{0}56",
        "hit ratios: [0.{0}12, 0.{0}34]",
        "Epoch {0} -- train: 0.{0}12 val: 0.{0}34 ppl: 1.{0}",
        "Mean loss across all datasets: 0.{0}12",
    ],
)
def test_figures_that_no_reader_took_are_counted_and_quoted(tmp_path, missed):
    text = lines(f"Epoch {{0}} loss 7.{{0}}\n{missed}", *((epoch,) for epoch in range(100, 400)))
    note = read_text(tmp_path, text).notes["unplaced"]
    assert note.startswith("Figures were not read in 300 lines.")
    assert "train.log:2 has" in note and "0.10012" in note


@pytest.mark.parametrize(
    "remark",
    [
        "Epoch took 1{0}.25 seconds, at 3{0}.75 it/s",
        "GPU memory: 1{0}.25, elapsed: 4{0}.50",
        "Validation loss decreased (0.9{0} --> 0.8{0}). Saving the model.",
        "wrote /out/model-0.{0}25.pt with torch 2.1.{0}",
        "tensor([[0.{0}25, 0.{0}75]])",
        "which makes 7.{0}0 for this epoch",
        " 50%|#####     | 5/10 [00:01<00:01,  {0}.25it/s]",
    ],
)
def test_clocks_gauges_and_repeated_values_get_no_note(tmp_path, remark):
    text = lines(f"Epoch {{0}} loss 7.{{0}} val_loss 6.{{0}}\n{remark}", *((epoch,) for epoch in range(1, 9)))
    assert not read_text(tmp_path, "dropout: 0.15\nlabel smoothing 0.05\n" + text).notes


def test_a_closing_score_that_was_not_read_gets_a_note(tmp_path):
    text = "epoch 1 loss 0.9\nepoch 2 loss 0.7\nAccuracy of the tuned model, all told -> 93.25%\n"
    assert "93.25" in read_text(tmp_path, text).notes["unplaced"]


def test_losses_that_an_epochs_summary_displaces_get_a_note(tmp_path):
    text = "Epoch 1, train loss: 0.9\nEpoch 2, train loss: 0.7\nLoss: 0.0512\nLoss: 0.0256\n"
    assert "2 lines" in read_text(tmp_path, text).notes["unplaced"]


@pytest.mark.parametrize(
    ("text", "is_doubted"),
    [
        ("step 1 loss 0.9\nstep 2 loss 0.7\nRMSE 30.96, MAPE 0.39\n", True),
        ("step,val_loss,rmse\n1,0.9,3.5\n2,0.7,3.2\n", True),
        ("step 1 loss 0.9 rmse 3.5\nstep 2 loss 0.7 rmse 3.2\n", False),
    ],
)
def test_an_unmarked_score_is_surely_trainings_only_beside_a_train_loss(tmp_path, text, is_doubted):
    assert ("rmse" in read_text(tmp_path, text).notes.get("unmarked", "")) == is_doubted


def test_a_bar_that_shows_the_last_epochs_mean_gives_its_closing_figure(tmp_path):
    bar = "Epoch {}: {}%|##| {}/20 [00:01<00:01, 9.50it/s, v_num=0, train_loss={}]"
    rows = []
    for epoch, (stale, own) in enumerate([(0.9, 0.6), (0.6, 0.4)], 1):
        rows += [(epoch, 5 * batch, batch, stale) for batch in range(21)] + [(epoch, 100, 20, own)]
    assert read_text(tmp_path, lines(bar, *rows)).values("loss") == {(1, "train"): 0.6, (2, "train"): 0.4}


def test_an_evaluations_first_batch_is_not_its_result(tmp_path):
    form = "Epoch: [{0}][5/9] Loss 0.5 (0.6)\nTest: [0/6] Loss 0.0{0}5 (0.0{0}5)"
    found = read_text(tmp_path, lines(form, (1,), (2,)))
    assert found.values("loss") == {(1, "train"): 0.6, (2, "train"): 0.6}
    assert "Test: [0/6]" in found.notes["unplaced"]


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("Epoch {} Validation Phase Loss: {}", "loss"),
        ("Epoch {}, val loss so far is {}", "loss"),
        ("Epoch {} val loss:[ {}]", "loss"),
        ("Epoch: {} Dev Bleu Score: BLEU = {}", "bleu"),
    ],
)
def test_words_and_brackets_around_a_name_are_no_part_of_it(tmp_path, form, name):
    assert read_text(tmp_path, lines(form, (1, 0.5))).values() == {(1, "valid", name): 0.5}


def test_epoch_zero_of_a_tracked_run_is_an_epoch(tmp_path):
    rows = [{"epoch": epoch, "train_loss": 2.0 - epoch, "learning_rate": 0.1} for epoch in (0, 1)]
    run_files.write_wandb(tmp_path, [run_files.history(row, step) for step, row in enumerate(rows)])
    assert read(tmp_path).values("loss") == {(0, "train"): 2.0, (1, "train"): 1.0}


@pytest.mark.parametrize(
    ("ending", "is_reported"),
    [
        ("RuntimeError: CUDA error: unspecified launch failure\nJob finished at 04:12\n", True),
        ("2025-03-01 04:12:09 - __main__ - ERROR - Training failed: disk is full\n", True),
        ('Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    main()\n', True),
        ("ERROR: could not upload the samples\nstep 3 loss 0.6\n", False),
        ("ERROR: could not upload the samples\n" + "Writing a shard\n" * 10, False),
        ("Test Error: 0.05\n", False),
        ("ERROR: bad sample, skipping it\n", False),
    ],
)
def test_a_log_that_ends_in_an_error_of_no_known_form_gets_a_warning(tmp_path, ending, is_reported):
    findings = read_text(tmp_path, "step 1 loss 0.9\nstep 2 loss 0.7\n" + ending).findings("job_failed")
    assert [each.severity for each in findings] == (["warning"] if is_reported else [])
    assert all("may have died, after step 2" in each.message for each in findings)


def test_different_train_values_of_one_step_get_a_note(tmp_path):
    text = lines("step {} loss {}", (1, 0.9), (1, 0.7), (2, 0.6), (2, 0.4))
    assert "Several lines give the train loss of step 1" in read_text(tmp_path, text).notes["hidden"]


def test_ctrl_c_that_lightning_has_handled_is_named(tmp_path):
    text = "step 1 loss 0.9\nDetected KeyboardInterrupt, attempting graceful shutdown ...\n"
    (finding,) = read_text(tmp_path, text).findings("job_failed")
    assert (finding.severity, finding.message) == ("info", "The job was stopped by Ctrl-C, after step 1.")


def test_scores_by_class_are_no_history(tmp_path):
    path = tmp_path / "metrics.json"
    path.write_text('{\n"val": {"loss": 0.2, "accuracy": [0.99, 0.9, 0.8]}\n}\n')
    assert command("epochs", path).code == 2


@pytest.mark.parametrize(("tracked", "is_noted"), [("val_accuracy", True), ("total_loss", False)])
def test_a_train_loss_that_only_the_console_has_gets_a_note(tmp_path, tracked, is_noted):
    records = [run_files.output("step 1 loss 0.9\nstep 2 loss 0.8\n"), run_files.history({tracked: 0.5}, 2)]
    run_files.write_wandb(tmp_path, records)
    assert ("train loss" in read(tmp_path).notes.get("only printed", "")) == is_noted


def test_a_line_with_its_own_epoch_under_a_heading_for_validation_gets_a_note(tmp_path):
    form = "epoch {0}, loss {1}\nEvaluating...\nepoch {0}, loss {2}"
    assert (
        "may be validation" in read_text(tmp_path, lines(form, (1, 0.9, 0.7), (2, 0.6, 0.5))).notes["mixed"]
    )


def notebook(tmp_path, *cells):
    return read(run_files.write_notebook(tmp_path / "fit.ipynb", *cells))


def test_a_later_cells_score_is_not_trainings_and_does_not_hide_its_death(tmp_path):
    fit = run_files.cell(run_files.stream("epoch 1 loss 0.9\n"), run_files.error("RuntimeError", "bad shape"))
    found = notebook(tmp_path, fit, run_files.cell(run_files.stream("F1 score: 0.68\n", "F1 score: 0.69\n")))
    assert found.values() == {(1, "train", "loss"): 0.9}
    assert "2 lines" in found.notes["unplaced"]
    assert [each.severity for each in found.findings("job_failed")] == ["error"]


def test_an_evaluation_of_the_best_weights_does_not_replace_a_tables_last_row(tmp_path):
    table = run_files.table(("Epoch", "Training Loss", "Validation Loss"), (1, 0.6, 0.51), (2, 0.5, 0.58))
    closing = run_files.stream("{'eval_loss': 0.51, 'eval_runtime': 4.2, 'epoch': 2.0}\n")
    later = run_files.cell(run_files.stream("Error: could not load the merged model\n"))
    found = notebook(tmp_path, run_files.cell(table, closing), later)
    assert found.values("loss")[2, "valid"] == 0.58
    assert not found.findings("job_failed")


def test_a_figure_before_a_best_so_far_is_accounted_for(tmp_path):
    form = "Epoch {0} loss 0.{0}\nEpoch {0} | succ: 0.{0}25 | best succ: 0.975"
    assert "succ: 0.125" in read_text(tmp_path, lines(form, (1,), (2,), (3,))).notes["unplaced"]


@pytest.mark.parametrize("summary", ["", "Validation loss: 0.75\n"])
def test_validation_that_only_a_bar_gives_gets_a_note(tmp_path, summary):
    bar = "validating: {0}0%|##| {0}/10 [00:01<00:01, 9.50it/s, loss=0.{0}5]"
    text = (
        "Epoch 1: 100%|##| 9/9 [00:01<00:00, 9.50it/s, loss=0.9]\n" + lines(bar, (7,), (8,), (9,)) + summary
    )
    notes = read_text(tmp_path, text).notes
    assert (list(notes), "valid loss" in notes["bar"]) == (["bar"], not summary)


def test_an_evaluation_that_counts_its_own_steps_is_no_relaunch(tmp_path):
    form = "epoch {0} train step:90 loss: 0.{0}\nepoch {0} val step:0 loss: 3.25 ips: 15.2\nepoch {0} val loss: 0.{0}5"
    found = read_text(tmp_path, lines(form, (1,), (2,)))
    assert found.values("loss") == {
        (1, "train"): 0.1,
        (1, "valid"): 0.15,
        (2, "train"): 0.2,
        (2, "valid"): 0.25,
    }
    assert "relaunch" not in found.notes


def test_a_model_that_is_printed_before_training_gets_no_note(tmp_path):
    model = lines("  (drop): DropPath(prob=0.{}5)", *((count,) for count in range(10, 60)))
    assert not read_text(tmp_path, model + "step 1 loss 0.9\nstep 2 loss 0.8\n").notes


def test_an_epoch_that_is_trained_again_loses_its_old_validation(tmp_path):
    text = lines("epoch {} loss {} val_loss {}", (1, 0.9, 0.2), (2, 0.8, 0.3)) + "epoch 1 loss 0.7\n"
    assert read_text(tmp_path, text).values("loss") == {(1, "train"): 0.7}


def test_values_that_are_spaced_like_a_setting_are_read(tmp_path):
    found = read_text(tmp_path, "Epoch 1: Loss = 0.49  ||  Accuracy = 12.5%\n")
    assert found.values() == {(1, "train", "loss"): 0.49, (1, "train", "accuracy"): 12.5}


def test_a_classification_reports_accuracy_is_not_trainings(tmp_path):
    found = read_text(tmp_path, "Epoch 1 loss 0.5\n    accuracy                           0.93     10000\n")
    assert found.values() == {(1, "train", "loss"): 0.5}
    assert "0.93" in found.notes["unplaced"]


def test_batches_after_a_baseline_evaluation_are_not_of_its_epoch(tmp_path):
    form = "step {0}0 loss 0.{0}\nstep {0}5 loss 0.{0}\nEpoch {0} val_loss 0.{0}5"
    found = read_text(tmp_path, "Epoch 0 val_loss 2.5\n" + lines(form, (1,), (2,), (3,))).values("loss")
    assert (0, "train") not in found
    assert [found[epoch, "valid"] for epoch in range(4)] == [2.5, 0.15, 0.25, 0.35]


def test_evaluations_that_start_over_after_the_last_train_value_get_a_note(tmp_path):
    fits = lines("epoch {0}, validation error 0.{0}5", (1,), (2,), (3,), (1,), (2,))
    assert "start over" in read_text(tmp_path, "epoch 0, cost 0.5\n" + fits).notes["order"]


@pytest.mark.parametrize(("name", "is_doubted"), [("VAcc", True), ("v_loss", True), ("vq_loss", False)])
def test_a_v_before_an_objective_may_mean_validation(tmp_path, name, is_doubted):
    found = read_text(tmp_path, lines("E {0}/2 | Loss:0.{0} | " + name + ":0.{0}5", (1,), (2,)))
    assert found.values("loss") == {(1, "train"): 0.1, (2, "train"): 0.2}
    assert ("unmarked" in found.notes) == is_doubted


def test_a_step_in_a_sentence_before_training_places_nothing(tmp_path):
    text = "Run another pass over the graph: iter 0\nTest loss: 0.75\nstep 5 loss 0.5\n"
    assert "could not be placed" in read_text(tmp_path, text).notes["unplaced"]


@pytest.mark.parametrize(("epochs", "name"), [(1, "loss_step"), (2, "loss_epoch")])
def test_the_means_of_several_epochs_come_before_sampled_batches(tmp_path, epochs, name):
    rows = lines("{0},{0}4,0.{0}5,\n{0},{0}9,,0.{0}7", *((epoch + 1,) for epoch in range(epochs)))
    result = printed(tmp_path, "epoch,step,train_loss_step,train_loss_epoch\n" + rows)
    assert result.out.splitlines()[0] == name


def test_a_cancellation_by_a_recent_slurm_is_a_stop(tmp_path):
    text = (
        "step 1 loss 0.5\n[2026-01-02T03:04:05.678] error: *** JOB 7 ON a CANCELLED AT 2026-01-02T03:04:05 "
    )
    (finding,) = read_text(tmp_path, text + "DUE to SIGNAL Terminated ***\n").findings("job_failed")
    assert finding.severity == "info"


def test_a_bar_that_the_terminal_has_cut_is_still_a_bar(tmp_path):
    bar = "Epoch {0}: {1}0%|##| {1}/10 [00:01<00:01, 9.50it/s, train_loss=0.{2}, val_loss=0.{3}, val_acc=0."
    rows = (1, 5, 8, 9), (1, 10, 6, 9), (1, 0, 6, 7), (2, 0, 6, 7), (2, 5, 4, 7), (2, 10, 2, 7), (2, 0, 2, 5)
    found = read_text(tmp_path, lines(bar, *rows))
    assert [found.values("loss")[epoch, "valid"] for epoch in (1, 2)] == [0.7, 0.5]
    assert {name for _, _, name in found.values()} == {"loss"}
    assert list(found.notes) == [
        "bar"
    ]  # It is drawn too seldom to show whether its train loss is an average.


def test_the_length_of_an_epoch_names_no_epoch(tmp_path):
    result = printed(tmp_path, "1 epoch = 41 batches\nstep 0 | loss: 0.9\nstep 50 | loss: 0.8\n")
    assert result.out.splitlines()[1].split()[0] == "STEP"


@pytest.mark.parametrize(
    "line", ["epoch 1 testing-metric, acc: 0.5", "Test Set Evaluation: {'eval_acc': 0.5, 'epoch': 1.0}"]
)
def test_a_test_may_be_named_before_its_values(tmp_path, line):
    assert read_text(tmp_path, f"{line}\n").values() == {(1, "test", "acc"): 0.5}


def test_a_list_of_scored_examples_is_no_history(tmp_path):
    result = printed(tmp_path, '[{"text": "a", "score": 2.5}, {"text": "b", "score": 1.5}]\n')
    assert "names no epoch or step" in result.err


@pytest.mark.parametrize(("name", "is_reported"), [("logits/chosen", True), ("rewards/format/std", False)])
def test_a_loss_of_zero_beside_nan_logits_is_a_hidden_nan(tmp_path, name, is_reported):
    form = "{{'loss': {1}, 'learning_rate': 0.001, '" + name + "': {2}, 'epoch': 0.{0}}}"
    found = read_text(tmp_path, lines(form, (1, 0.7, -2.5), (2, 0.0, "nan")))
    assert bool(found.findings("non_finite")) == is_reported


def test_the_shells_report_of_a_kill_may_follow_a_bar(tmp_path):
    text = (
        "step 1 loss 0.5\n 19%|# | 2/15 [07:43<35:25, 1.71s/it]./go.sh: line 3: 1368 Killed python3 main.py\n"
    )
    assert "SIGKILL" in read_text(tmp_path, text).findings("job_failed")[0].message


def test_a_heading_may_name_its_epoch_with_an_ordinal(tmp_path):
    found = read_text(tmp_path, lines("--> Training {0}th epoch\nIter: {0}0, loss: 0.{0}", (4,), (5,)))
    assert found.values("loss") == {(4, "train"): 0.4, (5, "train"): 0.5}


def test_steps_that_follow_a_fit_by_epoch_get_a_note(tmp_path):
    text = lines("Epoch {0} loss: 0.{0}", (1,), (2,)) + lines("[{0}/20] loss: 0.{0}5", (1,), (2,))
    assert "another fit's" in read_text(tmp_path, text).notes["order"]


def test_steps_that_start_over_in_every_epoch_may_be_validation(tmp_path):
    rows = [(epoch, batch) for epoch in (1, 2) for batch in (1, 2, 3, 1, 2)]
    found = read_text(tmp_path, lines("Epoch {0} Batch {1} loss: 0.{0}{1}", *rows))
    assert "may be validation" in found.notes["relaunch"]


def test_an_evaluation_that_a_buffer_held_back_keeps_its_step(tmp_path):
    bar = " 10%|# | {0}00/900 [26:24<7:20:53, 16.07s/it]"
    trained = "{{'loss': 0.9, 'learning_rate': 0.001, 'epoch': 0.{0}}}"
    text = lines(bar + trained, (1,)) + lines(bar + "{{'eval_loss': 0.5, 'epoch': 0.1}}\n" + trained, (2,))
    (tmp_path / "train.log").write_text(text)
    table = command("epochs", tmp_path / "train.log", "--by-step").out
    (row,) = [line.split() for line in table.splitlines() if "0.5000" in line]
    assert row[:2] == ["1", "100"]


def test_different_values_under_one_counter_get_a_note(tmp_path):
    text = lines("[{}/41] loss: 0.{}", (1, 9), (1, 7), (2, 5), (2, 3))
    assert "Several lines give" in read_text(tmp_path, text).notes["hidden"]


@pytest.mark.parametrize(("last", "is_noted"), [("", True), ("Epoch 4\nLoss: 0.25\n", False)])
def test_a_bare_loss_after_only_the_last_epoch_may_be_an_evaluations(tmp_path, last, is_noted):
    text = lines("Epoch {}", (1,), (2,), (3,)) + "Loss: 0.5\n" + last
    assert ("order" in read_text(tmp_path, text).notes) == is_noted


def test_a_log_may_end_in_a_long_message_about_memory(tmp_path):
    text = "epoch 1 loss 0.5\nIt failed in the second epoch, on file a. CUDA out of memory. Tried to allocate 3 GiB.\n"
    assert read_text(tmp_path, text).findings("job_failed")[0].severity == "warning"


def test_different_averages_of_one_step_get_a_note(tmp_path):
    text = lines("Epoch 0, step 48, averaged loss 0.{}", (9,), (7,))
    assert "the train loss of epoch 0, step 48" in read_text(tmp_path, text).notes["hidden"]


def test_bare_scores_that_pile_up_at_one_step_may_be_an_evaluations(tmp_path):
    text = "Epoch 1 step 10 loss 0.5\nAcc: 0.25\nAcc: 0.75\nEpoch 1 test acc: 0.5\n"
    assert "may be an evaluation's" in read_text(tmp_path, text).notes["hidden"]


def test_the_summary_that_wandb_prints_is_no_relaunch(tmp_path):
    text = "Epoch 1\nStep 10, Loss: 0.75\nStep 20, Loss: 0.25\n\nRun summary:\n\nepoch\t0\nloss\t0.25\nstep\t20\n"
    found = read_text(tmp_path, text)
    assert found.values() == {(1, "train", "loss"): 0.5}
    assert not found.notes


@pytest.mark.parametrize(("step", "is_noted"), [(200, True), (299, False)])
def test_a_validation_after_lightnings_fit_gets_a_note(tmp_path, step, is_noted):
    text = "epoch,step,val_loss\n" + lines("{},{},0.{}", (0, 99, 9), (1, 199, 8), (2, step, 1))
    assert ("closing" in read_text(tmp_path, text).notes) == is_noted


def test_a_rate_with_no_epochs_has_not_fallen_in_the_first_epoch(tmp_path):
    rows = [
        (step, 1e-3 if step < 8000 else 1e-6, step // 1000, 1 - step / 20000) for step in range(49, 10000, 50)
    ]
    found = read_text(tmp_path, "lr-Adam,step,train_loss,epoch\n" + lines("{1},{0},,\n,{0},{3},{2}", *rows))
    assert not found.findings("lr_schedule")


def test_the_count_of_a_short_last_batch_is_no_relaunch(tmp_path):
    text = lines("Train Epoch: 1 [{}/1000 ({}%)] Loss: {}", (500, 50, 0.75), (900, 90, 0.5), (600, 100, 0.25))
    found = read_text(tmp_path, text)
    assert found.values("loss") == {(1, "train"): 0.5}
    assert not found.notes


@pytest.mark.parametrize(
    "form",
    [
        "Epoch 1/1\nloss: {}",
        "Epoch 1/1\n8/8 [======] - 1s 2ms/step - loss: {}",
        "New model\nEpoch 1/1, loss: {}",
    ],
)
def test_many_fits_of_one_epoch_get_a_note(tmp_path, form):
    notes = read_text(tmp_path, lines(form, *((1 / fit,) for fit in range(2, 12)))).notes
    assert any("Epoch 1" in note and "fit" in note for note in notes.values())


def test_one_stretch_of_batches_in_one_epoch_gets_no_note(tmp_path):
    assert not read_text(tmp_path, lines("Epoch 1, loss: {}", *((1 / i,) for i in range(2, 12)))).notes


def test_a_heading_above_each_batch_gets_no_note(tmp_path):
    rows = [(epoch, 1 / (epoch + batch)) for epoch in (1, 2, 3) for batch in (0, 1)]
    assert not read_text(tmp_path, lines("Epoch {}\nloss {:.3f}", *rows)).notes


@pytest.mark.parametrize("lead", [0, 1])
@pytest.mark.parametrize(
    "batch", ["Epoch {}: 100%|##| 8/8 [00:01<00:00, 9.50it/s, avg_loss={}]", "epoch {} step 8 loss {}"]
)
def test_lines_that_count_epochs_differently_get_a_note(tmp_path, batch, lead):
    rows = [(epoch, 1 / (epoch + 2), epoch + lead, 2 / (epoch + 2)) for epoch in range(12)]
    notes = read_text(tmp_path, lines(batch + "\nEpoch {} val loss {}", *rows)).notes
    assert ["count epochs differently" in note for note in notes.values()] == [True] * lead


def test_the_error_of_a_line_search_is_no_objective(tmp_path):
    rows = [(step, 0.9 / step, step, 1 / step) for step in (1, 2, 3)]
    found = read_text(tmp_path, lines("line search iter {} error {:.3f}\niter {} reward {:.3f}", *rows))
    assert {name for _, _, name in found.values()} == {"reward"}


@pytest.mark.parametrize(
    ("earlier", "later", "is_one_fit"),
    [
        (["epoch 0 loss 0.01\n"], "Epoch {} train loss {}", False),
        (["step 1 loss 0.02\n", "step 2 loss 0.01\n"], "step {}00 loss {}", False),
        (["step 0 loss 0.02\n", "step 50 loss 0.01\n"], "step {}00 loss {}", True),
        (["epoch 0 loss 0.01\n"], "epoch {} loss {}", True),
    ],
)
def test_a_cell_replaces_an_earlier_fit_unless_it_goes_on_with_it(tmp_path, earlier, later, is_one_fit):
    cells = earlier, [lines(later, (1, 0.9), (2, 0.8))]
    found = notebook(tmp_path, *(run_files.cell(run_files.stream(*each)) for each in cells))
    assert (0.01 in found.values("loss").values(), "relaunch" in found.notes) == (is_one_fit, not is_one_fit)


def test_a_new_fit_keeps_the_baseline_of_its_own_cell(tmp_path):
    cells = ["iter 5 loss 0.01\n"], ["epoch 0 val loss 1.5\n", "epoch 1 loss 0.9\n"]
    found = notebook(tmp_path, *(run_files.cell(run_files.stream(*each)) for each in cells))
    assert found.values("loss") == {(0, "valid"): 1.5, (1, "train"): 0.9}


def test_an_evaluations_own_iterations_do_not_move_its_place(tmp_path):
    form = "iteration {} | loss: 0.5\nworking on iteration: 0\nworking on iteration: 150\nvalidation accuracy: {}"
    found = read_text(tmp_path, lines(form, (100, 0.6), (200, 0.7)))
    assert found.values("accuracy") == {(100, "valid"): 0.6, (200, "valid"): 0.7}


@pytest.mark.parametrize(("between", "is_validation"), [(1, True), (12, False)])
def test_the_split_of_a_value_reaches_only_the_lines_near_it(tmp_path, between, is_validation):
    text = "step 9 loss 0.5\nstep 9 val acc 0.7\n" + "Some generated text.\n" * between + "reward: 0.25\n"
    assert ((9, "valid", "reward") in read_text(tmp_path, text).values()) == is_validation


def test_html_that_holds_no_losses_does_not_end_training(tmp_path):
    summary = run_files.cell(run_files.table(("Layer", "Shape"), ("dense", "(None, 4)")))
    bar = "8/8 [======] - 1s 2ms/step - loss: {}\n"
    fit = run_files.cell(run_files.stream("Epoch 1/2\n", bar.format(0.52), bar.format(0.51)))
    found = notebook(tmp_path, summary, fit)
    assert (found.values("loss"), found.notes) == ({(1, "train"): 0.51}, {})


def test_an_average_after_lines_that_say_batch_gets_no_note(tmp_path):
    form = "Epoch {0} - Batch loss: 0.9\nEpoch {0} - Batch loss: 0.7\nEpoch {0} - Average Train Loss: 0.8"
    assert not read_text(tmp_path, lines(form, (1,), (2,))).notes


@pytest.mark.parametrize("own", ["[{0}] ", ""])
def test_a_line_with_a_rising_number_of_its_own_doubts_the_step_that_it_is_given(tmp_path, own):
    rows = [(step, 10 / step, step - 10) for step in range(20, 80, 10)]
    found = read_text(tmp_path, lines("Step: {2}\n" + own + "train_loss={1:.4f}", *rows))
    assert ("counter" in found.notes) == bool(own)


def test_the_note_on_epochs_that_begin_again_names_the_first(tmp_path):
    text = lines("Epoch {} begins\nloss: {}", (0, 1.5), (0, 1.7), (8, 0.3), (8, 0.2))
    assert "Epoch 0 begins again" in read_text(tmp_path, text).notes["order"]


def test_a_name_may_have_one_letter_or_begin_with_its_dimensions(tmp_path):
    found = read_text(tmp_path, "Epoch 1 3D loss: 0.25\nF1: 0.50\n")
    assert found.values() == {(1, "train", "3d loss"): 0.25, (1, "train", "f1"): 0.5}


def test_the_summary_that_wandb_prints_is_no_steps_value(tmp_path):
    found = read_text(tmp_path, "step 9 loss 0.5\nwandb: Run summary:\nwandb:   train/train_loss 0.7512\n")
    assert (found.values(), found.notes) == ({(9, "train", "loss"): 0.5}, {})


def test_short_figures_are_not_accounted_for_by_chance(tmp_path):
    batches = lines("step {{0}}{:02} loss {:.4f}", *((i, 0.99 - i / 100) for i in range(90)))
    text = lines(batches + "held out: {1}", (1, 0.71), (2, 0.62), (3, 0.83))
    assert "held out" in read_text(tmp_path, text).notes["unplaced"]


def test_a_printed_list_of_words_heads_no_table(tmp_path):
    text = "['was', 'it', loss, 'so']\n[11, 497, 506, 3]\n11, 497, 506, 3\nstep 1 loss 0.5\n"
    found = read_text(tmp_path, text)
    assert (found.values(), found.unreadable) == ({(1, "train", "loss"): 0.5}, [])


def test_a_setting_that_is_printed_twice_gets_no_note(tmp_path):
    assert not read_text(tmp_path, "weights: accuracy=0.7, length=0.3\n" * 2 + "step 1 loss 0.5\n").notes


def test_counted_lines_with_a_rising_number_of_their_own_get_a_note(tmp_path):
    rows = [(step, 10 / step, 20 / step) for step in (10, 20, 30, 40)]
    assert "counter" in read_text(tmp_path, lines("#{} | train loss: {:.3f}, val loss: {:.3f}", *rows)).notes


def test_a_relaunch_among_two_kinds_of_line_loses_no_later_value(tmp_path):
    form = "epoch {0} step {0}00 loss {1:.4f}\nepoch {0} train acc {1:.4f}"
    rows = [(epoch, launch / epoch) for launch in (1, 2) for epoch in range(1, 41)]
    found = read_text(tmp_path, lines(form, *rows))
    assert found.values("loss") == {(epoch, "train"): round(2 / epoch, 4) for epoch in range(1, 41)}


def test_names_that_end_alike_stay_apart(tmp_path):
    text = "epoch 1 test top 1 acc: 0.2\nepoch 1 test top 5 acc: 0.4\n"
    text += "Test Mean Squared Error (MSE): 6.25\nTest Root Mean Squared Error (RMSE): 2.5\n"
    values = {name: value for (_, _, name), value in read_text(tmp_path, text).values().items()}
    assert values == {"top-1 acc": 0.2, "top-5 acc": 0.4, "mse": 6.25, "rmse": 2.5}


def test_an_average_that_replaces_another_gets_a_note(tmp_path):
    text = "epoch 1 loss 0.5\nTest mean error: 6.25\nTest largest mean error: 9.5\n"
    assert "Several lines" in read_text(tmp_path, text).notes["hidden"]


def test_a_sentence_with_numbers_heads_no_table(tmp_path):
    text = "Epoch 1 loss 0.5\nEpoch 00001: val_acc improved from -inf to 0.46, saving\n0 0 1 0 0 0 1 0 0\n"
    assert read_text(tmp_path, text).values() == {(1, "train", "loss"): 0.5}


def test_a_new_trainers_evaluation_is_not_the_last_epochs(tmp_path):
    rows = [
        {"train/global_step": 90, "train/epoch": 1.0, "train/loss": 0.5},
        {"train/global_step": 90, "train/epoch": 1.0, "eval/loss": 0.6},
        {"train/global_step": 0, "eval/loss": 0.3},
    ]
    run_files.write_wandb(tmp_path, [run_files.history(row, step) for step, row in enumerate(rows)])
    result = command("epochs", tmp_path, "--by-step")
    assert "0.3" not in result.out
    assert "left out" in result.err


def test_steps_that_start_over_many_times_may_count_within_epochs(tmp_path):
    rows = [(turn, step) for turn in range(9) for step in (1, 2)]
    assert "within epochs" in read_text(tmp_path, lines("round {} step {} loss 0.5", *rows)).notes["relaunch"]


def test_validation_that_is_given_only_where_it_improves_gets_a_note(tmp_path):
    text = "epoch 1 loss 0.5\nValidation loss decreased (inf --> 0.0832). Saving\nepoch 2 loss 0.4\n"
    assert "only best" in read_text(tmp_path, text).notes


def test_a_whole_percentage_that_is_not_read_gets_a_note(tmp_path):
    text = lines("epoch {} loss 0.5\nAccuracy of the model on the long inputs: {} %", (1, 71), (2, 83))
    assert "2 lines" in read_text(tmp_path, text).notes["unplaced"]


def test_a_loss_that_looks_like_an_iou_range_heads_no_table(tmp_path):
    found = read_text(tmp_path, lines("batch loss:{}", (3.1,), (2.951,), (2.8,), (2.7,)))
    assert list(found.values("loss").values()) == [3.1, 2.951, 2.8, 2.7]


def test_a_step_may_be_an_ordinal(tmp_path):
    found = read_text(tmp_path, lines("current step: {} step\nloss: {}", ("10th", 0.5), ("21st", 0.4)))
    assert found.values("loss") == {(10, "train"): 0.5, (21, "train"): 0.4}


def test_a_refusal_quotes_the_figures_that_were_not_read(tmp_path):
    text = lines("0m {0}s ({0}00 1%) {1:.4f}", *((i, 9 / i) for i in range(1, 40)))
    path = run_files.write_notebook(tmp_path / "a.ipynb", run_files.cell(run_files.stream(text)))
    for result in (printed(tmp_path, text), command("epochs", path)):
        assert "Figures were not read" in result.err


def test_a_list_of_steps_among_the_settings_is_no_place(tmp_path):
    assert "names no epoch or step" in printed(tmp_path, "  STEPS: (30, 50)\nValidation mAP: 59.7%\n").err


def test_a_relaunch_by_epoch_says_that_losses_by_step_are_kept(tmp_path):
    fit = "Step 0: loss=0.9\nStep 100: loss=0.5\n"
    episodes = lines("Starting episode {}\nsuccess rate: 0.5", (1,), (2,), (3,))
    assert "only a step are kept" in read_text(tmp_path, (fit + episodes) * 2).notes["relaunch"]


def test_an_accuracy_beside_a_doubtful_score_is_as_doubtful(tmp_path):
    found = read_text(tmp_path, lines("epoch {}: accuracy {}, f1 {}", (0, 0.7, 0.75), (1, 0.8, 0.85)))
    assert "accuracy and f1" in found.notes["unmarked"]


def test_an_evaluation_after_early_stopping_gets_a_note(tmp_path):
    text = "epoch 3 train loss 0.7 val loss 0.8\nEarly stopping triggered\nValidation Accuracy: 0.96\n"
    assert "early stopping" in read_text(tmp_path, text).notes["loaded"]


def test_a_refused_line_is_counted_although_others_of_its_form_were_read(tmp_path):
    text = lines("Epoch {}/3\n90/90 [======] - 1s 9ms/step - loss: 0.{}5", (1, 9), (2, 8), (3, 7))
    note = read_text(tmp_path, text + "20/20 [======] - 1s 9ms/step - loss: 0.6125\n").notes["unplaced"]
    assert "0.6125" in note


@pytest.mark.parametrize(("best", "is_noted"), [("0.{0}75", True), ("0.{0}25", False)])
def test_a_best_so_far_that_no_other_line_gives_is_counted(tmp_path, best, is_noted):
    text = lines("epoch {0} loss 0.5 accuracy 0.{0}25\nAccuracy improved to " + best, (1,), (2,), (3,))
    assert ("unplaced" in read_text(tmp_path, text).notes) == is_noted


def test_the_second_of_two_results_with_one_name_is_counted(tmp_path):
    text = lines("epoch {0} loss 0.5 top1={{'head': 0.{0}25}} top5={{'head': 0.{0}75}}", (1,), (2,), (3,))
    assert "0.175" in read_text(tmp_path, text).notes["unplaced"]


def test_batches_after_the_summary_of_their_epoch_may_be_validation(tmp_path):
    batches = "loss_a: 0.51\nloss_a: 0.52\nloss_a: 0.53\n"
    text = lines(f"epoch: {{}}\n{batches}train_loss: 0.7\n{batches}val_loss: 0.8", (1,), (2,))
    assert "follows its epoch's train loss" in read_text(tmp_path, text).notes["mixed"]


def test_a_batch_size_is_no_step(tmp_path):
    assert "names no epoch or step" in printed(tmp_path, "Train: epochs=5 batch=64\n[val] loss=0.1139\n").err


def test_a_line_like_a_header_among_others_is_no_empty_table(tmp_path):
    assert "no training numbers" in printed(tmp_path, "Fonts are loaded\nstep, error\nAll is done\n").err


def test_a_keras_fit_of_one_epoch_needs_no_heading(tmp_path):
    found = read_text(tmp_path, "127/127 [======] - 132s 1s/step - loss: 1.25 - val_loss: 1.5\n")
    assert found.values("loss") == {(127, "train"): 1.25, (127, "valid"): 1.5}


def test_the_predictions_of_hugging_faces_scripts_are_the_test(tmp_path):
    text = lines("{{'loss': 0.9, 'eval_loss': 0.{0}, 'epoch': {0}.0}}", (1,), (2,))
    found = read_text(
        tmp_path,
        text
        + "{'train_runtime': 9.5, 'train_loss': 0.7, 'epoch': 2.0}\n"
        + "***** predict metrics *****\n  predict_loss    =    0.6995\n",
    )
    assert (found.values("loss")[2, "test"], found.notes) == (0.6995, {})


def test_a_bar_that_shows_a_running_average_does_so_in_every_epoch(tmp_path):
    bar = "Epoch {}: 50%|#| {}/24 [00:01<00:01, 2.00it/s, loss={:.4f}]"
    settling = [(epoch, n, 1 + (-1) ** n / n**2) for epoch in (1, 2) for n in range(1, 25)]
    deceiving = [(3, n, 1 + (-1) ** n / 10) for n in range(1, 25)]
    assert read_text(tmp_path, lines(bar, *settling, *deceiving)).values("loss")[3, "train"] == 1.1


def test_a_row_of_a_classification_report_gives_no_score(tmp_path):
    text = "epoch 1 loss 0.5\nepoch 2 loss 0.4\n    micro-f1       0.95      0.87      0.91      1601\n"
    assert not read_text(tmp_path, text).values("micro-f1")


def test_results_after_a_dict_of_settings_are_read(tmp_path):
    text = lines("Config: {{'batch_size': 8, 'seed': 1}}, Epoch {0}/2, Train Loss: 0.{0}5", (1,), (2,))
    assert read_text(tmp_path, text).values() == {(1, "train", "loss"): 0.15, (2, "train", "loss"): 0.25}


@pytest.mark.parametrize(
    ("name", "summary", "is_noted"),
    [("loss", "", True), ("avg_loss", "", False), ("loss", "\nEpoch {0} train loss 0.5", False)],
)
def test_the_last_figure_of_a_bar_may_be_one_batchs(tmp_path, name, summary, is_noted):
    bar = f"Epoch {{0}}: 100%|#| 24/24 [00:01<00:00, 2.00it/s, {name}=0.{{0}}5]"
    assert ("bar" in read_text(tmp_path, lines(bar + summary, (1,), (2,))).notes) == is_noted


def divergences(tmp_path, losses, first=1, name="loss"):
    text = lines(f"step {{}} {name} {{:.4f}}", *((first + 10 * i, loss) for i, loss in enumerate(losses)))
    return [finding.severity for finding in read_text(tmp_path, text).findings("diverging")]


def test_a_short_first_window_after_a_resumption_is_no_divergence(tmp_path):
    assert not divergences(tmp_path, [1.4] + [13.6, 13.9] * 100, first=47700)


def test_a_run_that_diverges_again_ends_with_a_warning(tmp_path):
    assert divergences(tmp_path, [9.0] * 60 + [25.0] * 100 + [7.0] * 100 + [17.0] * 100) == ["warning"]


def test_a_logs_only_loss_is_judged_whatever_its_name(tmp_path):
    assert divergences(tmp_path, [9.0] * 60 + [25.0] * 100, name="CrossEntropyLoss") == ["warning"]


def test_the_thresholds_of_a_coco_summary_name_its_scores(tmp_path):
    summary = (
        "epoch {0} loss 0.5\n"
        " Average Precision  (AP) @[ IoU=0.50:0.95 | area=   all | maxDets=100 ] = 0.{0}01\n"
        " Average Precision  (AP) @[ IoU=0.50      | area=   all | maxDets=100 ] = 0.{0}37\n"
        " Average Precision  (AP) @[ IoU=0.50:0.95 | area= small | maxDets=100 ] = 0.0{0}1\n"
        " Average Recall     (AR) @[ IoU=0.50:0.95 | area=   all | maxDets= 10 ] = 0.{0}55"
    )
    found = read_text(tmp_path, lines(summary, (1,), (2,)))
    scores = {
        name: value
        for (epoch, split, name), value in found.values().items()
        if (epoch, split) == (2, "valid")
    }
    assert (scores, found.notes) == ({"ap": 0.201, "ap50": 0.237, "ap_small": 0.021, "ar10": 0.255}, {})
    assert printed(tmp_path, lines(summary, (1,), (2,))).out.split()[0] == "ap"


def test_a_count_before_the_loss_is_the_step(tmp_path):
    assert read_text(tmp_path, "0 | loss 8.5\n5 | loss 7.5\n").values("loss") == {
        (0, "train"): 8.5,
        (5, "train"): 7.5,
    }


def test_two_evaluations_of_one_place_get_a_note_however_close_they_are(tmp_path):
    assert "hidden" in read_text(tmp_path, "epoch 1 val acc 32.152\nepoch 1 val acc 32.098\n").notes


@pytest.mark.parametrize(
    ("form", "place"),
    [
        ("[12/25 14:25:53] END epoch:{0} loss: 0.{0}5", (2, None)),
        ("*Dec01* 2019-12-01 12:41:04 Steps {0}, Total time 1.94, Loss 0.{0}5", (None, 2)),
        ("Train {0}/10, loss 0.{0}5: 100%|#| 30/30 [00:01<00:00, 2.00it/s]", (2, 30)),
    ],
)
def test_the_place_of_a_line_is_not_its_date_or_its_bars_count(tmp_path, form, place):
    last = read_text(tmp_path, lines(form, (1,), (2,))).store.rows()[-1]
    assert (last.epoch, last.step, last.value) == (*place, 0.25)


def test_a_score_of_zero_in_the_first_epoch_is_no_setting(tmp_path):
    assert read_text(tmp_path, "Epoch 1/5\nTrain Loss: 0.5\nVal F1: 0.0000\n").values("f1") == {
        (1, "valid"): 0
    }


def test_a_bar_that_counts_the_epochs_gets_a_note(tmp_path):
    bar = "Loss: 0.{0}5: 10%|#| {0}/100 [00:01<00:00, 2.00it/s]epoch: {0}, lr=0.01"
    assert "count epochs" in read_text(tmp_path, lines(bar, (0,), (10,), (20,), (30,))).notes["order"]


def test_an_evaluations_first_batch_after_trainings_summary_is_no_value(tmp_path):
    form = (
        "epoch:{0} train step:100 loss: 3.5 ips: 32.5\nEND epoch:{0} train loss_avg: 3.25\n"
        "epoch:{0} val step:0 loss: 9.5 ips: 15.5\nEND epoch:{0} val loss_avg: 3.75"
    )
    found = read_text(tmp_path, lines(form, (1,), (2,)))
    assert {key: value for key, value in found.values().items() if key[:2] == (2, "valid")} == {
        (2, "valid", "loss_avg"): 3.75
    }
    assert "relaunch" not in found.notes


def test_the_line_of_a_loggers_module_is_no_value(tmp_path):
    text = lines(
        "Epoch {0} val loss 0.5\n[NeMo I 2020-08-05 10:00:0{0} callback:57] Accuracy: 0.{0}5", (1,), (2,)
    )
    assert {name for _, _, name in read_text(tmp_path, text).values()} == {"loss", "accuracy"}


def test_the_rest_of_an_overdrawn_bar_is_no_message(tmp_path):
    text = "Epoch 1: 22%|#| 3/9 [00:40<02:28, 9.23it/s, loss=2.25]21, 9.53it/s, loss=7.5]\n"
    assert read_text(tmp_path, text).values("loss") == {(1, "train"): 2.25}


def test_a_closing_best_is_noted_if_it_is_the_only_evaluation(tmp_path):
    text = "epoch 1 loss 0.5\nepoch 2 loss 0.4\nTraining is done and the best AP is 90.25\n"
    assert "90.25" in read_text(tmp_path, text).notes["unplaced"]


def test_batches_that_share_epoch_zero_are_listed_at_zero(tmp_path):
    path = tmp_path / "train.log"
    path.write_text(lines("{{'loss': {}, 'learning_rate': 1e-05, 'epoch': 0.0}}", (3.5,), (3.25,), (3.0,)))
    assert [row.split()[0] for row in command("epochs", path, "--by-step").out.splitlines()[2:]] == ["0"] * 3


def test_figures_between_slashes_are_accounted_for(tmp_path):
    text = lines("Epoch: {0} Dev acc: 70.{0}9 Dev fscore(p/r/f): (79.{0}8/73.{0}0/76.{0}5)", (1,), (2,))
    assert "76.15" in read_text(tmp_path, text).notes["unplaced"]


def test_a_count_right_after_the_epoch_is_the_step(tmp_path):
    text = lines("Epoch: [0][{}] Loss {} ({})", (0, 2.5, 2.5), (50, 2.0, 2.25))
    (row,) = read_text(tmp_path, text).store.rows()
    assert (row.epoch, row.step, row.value) == (0, 50, 2.25)


def test_values_under_a_line_that_ends_a_step_get_a_note(tmp_path):
    text = lines("[Step {0}] Logged\nloss: 0.{0}5", (1,), (2,))
    assert "may be of the next" in read_text(tmp_path, text).notes["order"]


def test_bars_of_several_stages_in_one_epoch_get_a_note(tmp_path):
    bar = "Stage {0} Train Epoch 1/5: 100%|#| 20/20 [19:33<00:00, 1.72it/s, loss=0.{0}5]"
    assert "starts again" in read_text(tmp_path, lines(bar, (1,), (2,))).notes["hidden"]


def test_a_validation_bar_that_its_epoch_never_sums_up_keeps_its_note(tmp_path):
    bar = "Val Epoch {}: 10%|#| 2/20 [00:01<00:09, 1.72it/s, loss=0.35]\n"
    assert "valid loss" in read_text(tmp_path, bar.format(0) + "Epoch 1 val loss 0.25\n").notes["bar"]


def test_an_evaluation_that_a_buffer_has_held_gets_no_step(tmp_path):
    bar = "50%|#| {}/1000 [01:00<01:00, 2.00it/s]"
    dicts = (
        (500, "eval_loss", 1),
        (500, "loss", 2),
        (500, "eval_loss", 2),
        (1000, "eval_loss", 3),
        (1000, "loss", 4),
    )
    found = read_text(tmp_path, lines(bar + "{{'{}': 0.5, 'epoch': {}.0}}", *dicts))
    assert [row.step for row in found.store.rows() if row.split == "valid"] == [None, 500, None]


def test_a_row_of_bare_numbers_is_no_pair(tmp_path):
    found = read_text(
        tmp_path, lines("epoch {0} acc 0.5\nMetric Train Val\nLoss 0.{0}776 0.{0}412", (1,), (2,))
    )
    assert not found.values("loss")
    assert "0.1412" in found.notes["unplaced"]


def test_a_name_that_a_line_gives_several_times_gets_a_note(tmp_path):
    text = lines("epoch {0} loss 0.5, Scale 0: flow: 0.{0}25, Scale 1: flow: 1.{0}25", (1,), (2,))
    assert "flow several times" in read_text(tmp_path, text).notes["hidden"]


def test_a_bar_of_single_batches_is_averaged_also_where_it_is_seldom_drawn(tmp_path):
    bar = "Epoch {}: 50%|#| {}/24 [00:01<00:01, 2.00it/s, loss={:.4f}]"
    noisy = [(1, n, 1 + (-1) ** n / 10) for n in range(1, 25)]
    assert (
        read_text(tmp_path, lines(bar, *noisy, (2, 1, 0.5), (2, 2, 0.25))).values("loss")[2, "train"] == 0.375
    )


def test_a_table_of_tasks_after_training_has_no_steps(tmp_path):
    found = read_text(tmp_path, "step 900 loss 2.5\nTask , Accuracy\ncopa , 0.625\npiqa , 0.675\n")
    assert found.values() == {(900, "train", "loss"): 2.5}
    assert "unplaced" in found.notes


def test_a_score_may_be_in_decibels(tmp_path):
    assert read_text(tmp_path, "epoch: 10, val PSNR : 18.25dB\n").values("psnr") == {(10, "valid"): 18.25}


def test_a_librarys_debug_message_is_no_result(tmp_path):
    text = "epoch 1 loss 0.5\nDEBUG: findfont: Matching a font with score of 0.050000.\n"
    assert read_text(tmp_path, text).values() == {(1, "train", "loss"): 0.5}


@pytest.mark.parametrize(
    "form",
    [
        "Iteration {0}: average return = 0.{0}5",
        "Step {0}: error rate 0.{0}5",
        "Step {0}: cross entropy 0.{0}5",
        "Step {0}: perplexity is 0.{0}5",
        "Epoch {0} of 4 loss 0.{0}5 12.3",
        "epoch {0}\ntrain loss 0.{0}5 200",
        "epoch {0} predict_loss: 0.{0}5",
        "Epoch {0}\nTraining 5/5: 100%|#| 5/5 [00:01<00:00, 2.00it/s, loss=0.{0}5]",
        "Training [1/2] Epoch {0}: 100%|#| 5/5 [00:01<00:00, 2.00it/s, loss=0.{0}5]",
    ],
)
def test_lines_that_resemble_prose_rows_or_passes_are_read_as_training(tmp_path, form):
    values = read_text(tmp_path, lines(form, (1,), (2,))).values()
    assert {key[:2]: value for key, value in values.items()} == {(1, "train"): 0.15, (2, "train"): 0.25}


def test_the_size_of_an_embedding_does_not_make_its_score_a_setting(tmp_path):
    scores = {f"eval_dim_768_cosine_ndcg@{k}": 0.625 for k in (1, 5, 10)}
    found = read_text(tmp_path, f"{scores | {'epoch': 1.0}}\n")
    assert found.values("dim_768_cosine_ndcg@10") == {(1, "valid"): 0.625}


def test_an_epoch_and_an_iteration_may_be_called_numbers(tmp_path):
    (row,) = read_text(tmp_path, "Epoch Number -> 1 Iteration Number: 12224 | Loss: 0.75\n").store.rows()
    assert (row.epoch, row.step, row.value) == (1, 12224, 0.75)


@pytest.mark.parametrize(("header", "form"), [("", '{{"epoch": 1, "loss": {}}}'), ("epoch,loss\n", "1,{}")])
@pytest.mark.parametrize("gap", ["", "\n"])
def test_many_rows_of_one_epoch_may_be_fits_if_they_stand_apart(tmp_path, header, form, gap):
    text = header + lines(form + gap, (0.9,), (0.7,), (0.8,), (0.6,), (0.5,))
    assert ("mixed" in read_text(tmp_path, text).notes) == bool(gap)
