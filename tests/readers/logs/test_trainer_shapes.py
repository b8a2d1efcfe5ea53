"""Logs in the shapes that trainers print. The numbers are made up."""

# Log lines are easier to read whole.

import json
import math

import pytest

from fixtures.file_runs import read_text
from tmon.common.errors import TmonError

T, V, X = "train", "valid", "test"
BAR = "|█████     | "

# A log, and every value that it holds of the metrics that are named.
LOGS = {
    "hugging_face_dicts": (
        "{'loss': 2.5, 'grad_norm': 1.5, 'learning_rate': 5e-05, 'epoch': 0.0}\n"
        f" 25%{BAR}5/20 [00:01<00:03,  4.90it/s]\r{{'loss': 2.1, 'learning_rate': 4e-05, 'epoch': 0.5}}\n"
        f" 50%{BAR}10/20 [00:02<00:02,  4.90it/s]{{'loss': 2.0, 'learning_rate': 3e-05, 'epoch': 1.0}}\n"
        "{'eval_loss': 1.8, 'eval_accuracy': 0.6, 'eval_runtime': 1.2, 'epoch': 1.0}\n"
        "{'loss': 1.5, 'learning_rate': 2e-05, 'epoch': 1.5}\n"
        "{'train_runtime': 9.1, 'train_samples_per_second': 3.0, 'train_loss': 2.0, 'epoch': 2.0}\n"
        "***** train metrics *****\n  epoch                    =        2.0\n  train_loss               =     2.0\n",
        {(1, T, "loss"): 2.2, (1, V, "loss"): 1.8, (1, V, "accuracy"): 0.6, (2, T, "loss"): 1.5},
    ),
    "hugging_face_quoted_numbers": (
        "{'loss': '0.6931', 'grad_norm': '1.2', 'learning_rate': '4.5e-05', 'epoch': '0.5'}\n"
        "{'eval_loss': '0.61', 'eval_runtime': '0.3', 'epoch': '1'}\n"
        "{'train_runtime': '3.1', 'train_loss': '0.65', 'epoch': '1'}\n",
        {(1, T, "loss"): 0.6931, (1, V, "loss"): 0.61, (1, T, "learning_rate"): 4.5e-05},
    ),
    "speechbrain": (
        f"100%{BAR}50/50 [00:09<00:00,  5.1it/s, train_loss=2.9]\n"
        "speechbrain.utils.train_logger - epoch: 1, lr: 1.00e-03, steps: 50, optimizer: Adam - train loss: 2.95 - "
        "valid loss: 2.41, valid ACC: 3.1e-01, valid WER: 88.20\n"
        f"100%{BAR}50/50 [00:09<00:00,  5.1it/s, train_loss=1.7]\n"
        "epoch: 2, lr: 9.00e-04 - train loss: 1.75 - valid loss: 1.60, valid WER: 51.00\n"
        "Epoch loaded: 2 - test loss: 1.70, test WER: 53.50\n",
        {
            (1, T, "loss"): 2.95,
            (1, V, "loss"): 2.41,
            (2, T, "loss"): 1.75,
            (2, V, "loss"): 1.6,
            (2, X, "loss"): 1.7,
            (1, V, "wer"): 88.2,
            (2, V, "wer"): 51,
            (2, X, "wer"): 53.5,
            (1, T, "lr"): 1e-3,
            (2, T, "lr"): 9e-4,
        },
    ),
    "espnet": (
        "[gpu1:0/2] 2023-01-02 03:04:05,678 (trainer:284) INFO: 1/20epoch started\n"
        "[gpu1:0/2] 2023-01-02 03:05:05,678 (trainer:732) INFO: 1epoch:train:1-100batch: iter_time=2.8e-04, "
        "loss_ctc=230.5, loss=120.5, acc=0.013, optim0_lr0=3.4e-06, train_time=1.8\n"
        "[gpu1:0/2] 2023-01-02 03:06:05,678 (trainer:338) INFO: 1epoch results: [train] iter_time=0.002, "
        "loss_att=nan, loss=90.25, acc=0.1, time=3 hours, 11 minutes and 16.97 seconds, total_count=200, "
        "[valid] loss=70.5, cer_ctc=nan, acc=0.2, time=3 minutes and 24.54 seconds, [att_plot] time=0.28 seconds\n"
        "[gpu1:0/2] 2023-01-02 03:06:06,678 (trainer:386) INFO: The best model has been updated: valid.acc\n"
        "[gpu1:0/2] 2023-01-02 03:07:05,678 (trainer:732) INFO: 2epoch:train:1-100batch: loss=60.5, acc=0.3\n",
        {
            (1, T, "loss"): 90.25,
            (1, V, "loss"): 70.5,
            (2, T, "loss"): 60.5,
            (1, T, "acc"): 0.1,
            (1, V, "acc"): 0.2,
            (2, T, "acc"): 0.3,
        },
    ),
    "nemo": (
        "0: Training epoch 0, iteration 8/9 | lr: 5.6e-06 | global_batch_size: 32 | global_step: 8 | "
        "reduced_train_loss: 2.778 | train_step_timing in s: 0.189 | consumed_samples: 928 | val_loss: 2.861\n"
        "0: Training epoch 1, iteration 0/9 | lr: 5.8e-06 | global_batch_size: 32 | global_step: 10 | "
        "reduced_train_loss: 2.5 | train_step_timing in s: 0.189 | consumed_samples: 960 | val_loss: 2.861\n",
        {(0, T, "reduced_loss"): 2.778, (0, V, "loss"): 2.861, (1, T, "reduced_loss"): 2.5},
    ),
    "keras": (
        "Epoch 1/2\n 1/40 [..............................] - ETA: 9s - loss: 2.3000 - accuracy: 0.1000\b\b\b\r"
        "40/40 [==============================] - 2s 5ms/step - loss: 0.9000 - accuracy: 0.7000 - val_loss: 0.5000 "
        "- val_accuracy: 0.8000\n\nEpoch 00001: val_loss improved from inf to 0.50000, saving model to best.h5\n"
        "Epoch 2/2\n\x1b[1m40/40\x1b[0m \x1b[32m━━━━━━━━━━\x1b[0m 1s 3ms/step - accuracy: 0.8500 - loss: 0.4000 "
        "- val_accuracy: 0.9000 - val_loss: 0.3000\n"
        "10/10 [==============================] - 0s 2ms/step - loss: 0.3500 - accuracy: 0.8800\n",
        {(1, T, "loss"): 0.9, (1, V, "loss"): 0.5, (2, T, "loss"): 0.4, (2, V, "loss"): 0.3},
    ),
    "fairseq_simple": (
        "2023-06-13 17:32:30 | INFO | train_inner | epoch 001:    100 / 282 loss=9.153, ppl=569.3, wps=132396, "
        "num_updates=100, lr=0.00015, loss_scale=128, wall=40\n"
        '2023-06-13 17:32:38 | INFO | fairseq_cli.train | begin validation on "valid" subset\n'
        "2023-06-13 17:32:41 | INFO | valid | epoch 001 | valid on 'valid' subset | loss 7.677 | ppl 204.6 | "
        "num_updates 282 | best_loss 7.677\n"
        "2023-06-13 17:32:42 | INFO | valid1 | epoch 001 | valid on 'valid1' subset | loss 7.9 | num_updates 282\n"
        "2023-06-13 17:32:53 | INFO | fairseq.checkpoint_utils | Saved checkpoint c/checkpoint1.pt (epoch 1 @ 282 "
        "updates, score 7.677) (writing took 2.1 seconds)\n"
        "2023-06-13 17:32:54 | INFO | train | epoch 001 | loss 8.5 | ppl 362 | num_updates 282 | lr 0.0002\n",
        {(1, T, "loss"): 8.5, (1, V, "loss"): 7.677, (1, V, "valid1_loss"): 7.9},
    ),
    "lightning_bars": (
        f"Sanity Checking DataLoader 0: 100%{BAR}2/2 [00:00<00:00, 9.1it/s]\r"
        f"Epoch 0:  50%{BAR}5/10 [00:01<00:01, 5.00it/s, v_num=1, train_loss=0.900]\r"
        f"Epoch 0: 100%{BAR}10/10 [00:02<00:00, 5.00it/s, v_num=1, train_loss=0.800, val_loss=0.700]\r"
        f"Epoch 1:   0%{BAR}0/10 [00:00<?, ?it/s, v_num=1, train_loss=0.800, val_loss=0.700]\r"
        f"Epoch 1:  50%{BAR}5/10 [00:01<00:01, 5.00it/s, v_num=1, train_loss=0.600, val_loss=0.700]\r",
        {(0, T, "loss"): 0.8, (0, V, "loss"): 0.7, (1, T, "loss"): 0.6},
    ),
    "megatron": (
        "  loss_scale ...................................... 4.0\n"
        " [2024-01-02 03:04:05] iteration       10/    1000 | consumed samples: 40 | elapsed time per iteration "
        "(ms): 2152.2 | learning rate: 3.750E-05 | global batch size: 4 | lm loss: 1.203115E+01 | loss scale: 1.0 "
        "| number of nan iterations:   0 |\n"
        " validation loss at iteration 10 | lm loss value: 8.017406E+00 | lm loss PPL: 3.033300E+03 | \n"
        " validation loss at iteration 10 on test set | lm loss value: 8.5E+00 | \n",
        {(10, T, "lm loss"): 12.03115, (10, V, "lm loss"): 8.017406, (10, X, "lm loss"): 8.5},
    ),
    "nanogpt": (
        "step 250: train loss 3.1000, val loss 3.3000\niter 250: loss 3.2500, time 65.60ms, mfu 6.73%\n"
        "iter 260: loss 3.0500, time 65.60ms, mfu 6.73%",
        {(250, T, "loss"): 3.1, (250, V, "loss"): 3.3, (260, T, "loss"): 3.05},
    ),
    "modded_nanogpt": (
        "step:0/1750 val_loss:10.8258 train_time:0ms step_avg:nanms\nstep:1/1750 train_loss:10.5 train_time:90ms\n",
        {(0, V, "loss"): 10.8258, (1, T, "loss"): 10.5},
    ),
    "timm_console": (
        "Train: 3 [ 100/1251 (  8%)]  Loss: 6.900 (6.93)  Time: 0.3s, 3413.33/s  (0.4s, 2560.00/s)  LR: 1.000e-03\n"
        "Test: [   0/48]  Time: 1.1 (1.1)  Loss:  1.2000 (1.2000)  Acc@1: 70.0000 (70.0000)\n"
        "Test: [  48/48]  Time: 0.1 (0.2)  Loss:  0.9000 (1.5000)  Acc@1: 80.0000 (65.0000)\n"
        " * Acc@1 65.100 Acc@5 88.000\n",
        {(3, T, "loss"): 6.93, (3, X, "loss"): 1.5, (3, X, "acc@1"): 65.1},
    ),
    "mmengine": (
        "03/04 10:11:12 - mmengine - INFO - Epoch(train)  [1][100/500]  lr: 1.0000e-01  eta: 1:02:03  loss: 2.1000\n"
        "03/04 10:12:12 - mmengine - INFO - Epoch(val) [1][50/50]    accuracy/top1: 41.5000  data_time: 0.01\n",
        {(1, T, "loss"): 2.1, (1, V, "accuracy/top1"): 41.5},
    ),
    "mnist_example": (
        "Train Epoch: 1 [0/60000 (0%)]\tLoss: 2.305400\nTrain Epoch: 1 [640/60000 (1%)]\tLoss: 1.359700\n\n"
        "Test set: Average loss: 0.0483, Accuracy: 9838/10000 (98%)\n",
        {(1, T, "loss"): 1.83255, (1, X, "loss"): 0.0483, (1, X, "accuracy"): 98},
    ),
    "quickstart_tutorial": (
        "Epoch 1\n-------------------------------\nloss: 2.300000  [   64/60000]\nloss: 2.170000  [ 6464/60000]\n"
        "Test Error: \n Accuracy: 44.5%, Avg loss: 2.150000 \n\nEpoch 2\n-----\nloss: 2.160000  [   64/60000]\n",
        {(1, T, "loss"): 2.235, (1, X, "loss"): 2.15, (1, X, "accuracy"): 44.5, (2, T, "loss"): 2.16},
    ),
    "cifar_tutorial": (
        "[1,  2000] loss: 2.200\n[2,  2000] loss: 1.400\n",
        {(1, T, "loss"): 2.2, (2, T, "loss"): 1.4},
    ),
    "transfer_tutorial": (
        "Epoch 0/24\n----------\ntrain Loss: 0.6000 Acc: 0.7000\nval Loss: 0.2500 Acc: 0.9000\n\n"
        "Training complete in 1m 4s\nBest val Acc: 0.950000\n",
        {(0, T, "loss"): 0.6, (0, V, "loss"): 0.25, (0, T, "acc"): 0.7, (0, V, "acc"): 0.9},
    ),
    "word_language_model": (
        "| epoch   1 |   200/ 2983 batches | lr 20.00 | ms/batch 15.20 | loss  7.63 | ppl  2059.05\n"
        "| end of epoch   1 | time: 45.20s | valid loss  5.54 | valid ppl   254.68\n"
        "| End of training | test loss  5.45 | test ppl   232.76\n",
        {(1, T, "loss"): 7.63, (1, V, "loss"): 5.54, (1, X, "loss"): 5.45},
    ),
    "splits_that_hold_for_what_follows": (
        "Epoch [1/10], Train Loss: 0.5, Acc: 80.5% | Val Loss: 0.6, Acc: 78.0%, LR: 0.01 (12.3s)\n"
        "Early stopping: best epoch 1, val loss 0.1\nEpoch 2/10 - loss/train=0.4 loss/val=0.55\n"
        "[valid] epoch 3 loss 0.5\nepoch 4 (train) loss: tensor(0.2500, device='cuda:0', grad_fn=<NllLossBackward0>)\n",
        {
            (1, T, "loss"): 0.5,
            (1, V, "loss"): 0.6,
            (1, T, "acc"): 80.5,
            (1, V, "acc"): 78,
            (1, T, "lr"): 0.01,
            (2, T, "loss"): 0.4,
            (2, V, "loss"): 0.55,
            (3, V, "loss"): 0.5,
            (4, T, "loss"): 0.25,
        },
    ),
    "a_summary_beats_later_batches_of_its_epoch": (
        "epoch 1 step 10 loss 0.9\nepoch 1 loss 0.7\nepoch 1 step 20 loss 0.3\n",
        {(1, T, "loss"): 0.7},
    ),
    "prose": (
        "Loss after epoch 1: 0.75\nEpoch 2 finished with an average loss of 0.5 in 12 s\n"
        "Validation loss decreased (0.9 --> 0.8). Saving model\nEpoch 3: the loss fell by 0.1\n",
        {(1, T, "loss"): 0.75, (2, T, "loss"): 0.5},
    ),
    "the_epoch_is_named_after_its_batches": (
        "loss 0.9\nepoch 1 val loss 0.6\nloss 0.4\nepoch 2 val loss 0.5\n",
        {(1, V, "loss"): 0.6, (2, T, "loss"): 0.4, (2, V, "loss"): 0.5},
    ),
    "a_number_in_brackets_that_is_no_average": ("epoch 1 val loss 0.6 (0.02)\n", {(1, V, "loss"): 0.6}),
    "a_heading_names_the_split": (
        "Epoch 1\nloss 0.5\nRunning Validation...\n  Accuracy: 0.8\n  Loss: 0.6\nEpoch 2\nloss 0.4\n",
        {(1, T, "loss"): 0.5, (1, V, "loss"): 0.6, (1, V, "accuracy"): 0.8, (2, T, "loss"): 0.4},
    ),
    "one_name_for_both_splits": (
        "Epoch 3 loss: train 0.5 val 0.6 | acc train: 0.9, valid: 0.8\n",
        {(3, T, "loss"): 0.5, (3, V, "loss"): 0.6, (3, T, "acc"): 0.9, (3, V, "acc"): 0.8},
    ),
    "lines_without_a_place_are_counted": (
        "train loss 0.5 val loss 0.6\ntrain loss 0.4 val loss 0.55\n",
        {(1, T, "loss"): 0.5, (1, V, "loss"): 0.6, (2, T, "loss"): 0.4, (2, V, "loss"): 0.55},
    ),
    "json_under_a_title": ('Run 7\n[\n {\n  "epoch": 1,\n  "loss": 0.5\n }\n]\n', {(1, T, "loss"): 0.5}),
    "csv_with_points_between_thousands": ("step;loss\n8.549;0,5\n", {(8549, T, "loss"): 0.5}),
    "thousands": ("step 1,000 | loss 1,234.5 | tok/s 12,345\n", {(1000, T, "loss"): 1234.5}),
    "settings_before_the_numbers": (
        "Namespace(epoch=90, aux_loss=0.4, lr=0.1, seed=1)\n"
        "{'epoch': 90, 'ctc_loss': 0.3, 'lr': 0.1, 'seed': 1, 'batch_size': 8, 'num_workers': 2}\n"
        "epoch: 90\nlr: 0.1\naux_loss: 0.4\nloss_weight: 0.5\nloss: mse\nepoch 1 loss 0.5 lr 0.01\n",
        {(1, T, "loss"): 0.5, (1, T, "lr"): 0.01, (90, T, "aux_loss"): None, (90, T, "ctc_loss"): None},
    ),
    "settings_as_json_before_the_numbers": (
        '{\n  "epoch": 90,\n  "lr": 0.1,\n  "loss": "mse"\n}\nepoch 1 loss 0.5 lr 0.01\n',
        {(1, T, "loss"): 0.5, (1, T, "lr"): 0.01},
    ),
    "json_lines": (
        '{"config": {"epoch": 9, "loss": 1.0}}\n{"epoch": 1, "train": {"loss": 0.5}, "val": {"loss": 0.6}}\n'
        '{"mode": "val", "epoch": 2, "iter": 5, "loss": 0.4}\n{"epoch": 3, "split": "test", "metrics": {"loss": 0.3}}',
        {(1, T, "loss"): 0.5, (1, V, "loss"): 0.6, (2, V, "loss"): 0.4, (3, X, "loss"): 0.3},
    ),
    "trainer_state_on_one_line": (
        json.dumps(
            {
                "best_metric": 0.1,
                "epoch": 2.0,
                "global_step": 20,
                "log_history": [
                    {"epoch": 0.5, "loss": 0.9, "step": 5},
                    {"epoch": 2.0, "eval_loss": 0.4, "step": 20},
                ],
            }
        ),
        {(1, T, "loss"): 0.9, (2, V, "loss"): 0.4},
    ),
    "json_columns": (
        json.dumps({"epoch": [1, 2], "loss": [0.9, 0.8], "val_loss": [1.0, None]}, indent=1),
        {(1, T, "loss"): 0.9, (2, T, "loss"): 0.8, (1, V, "loss"): 1.0},
    ),
    "json_list_with_an_object_on_each_line": (
        '[\n{"epoch": 1, "loss": 0.9},\n{"epoch": 2, "loss": 0.8}\n]',
        {(1, T, "loss"): 0.9, (2, T, "loss"): 0.8},
    ),
    "csv_with_a_split_column": (
        "epoch,phase,loss\n1,train,0.5\n1,val,0.6\n",
        {(1, T, "loss"): 0.5, (1, V, "loss"): 0.6},
    ),
    "csv_with_a_row_for_each_value": (
        "step,tag,value\n10,Loss/train,0.5\n10,Loss/val,0.6\n",
        {(10, T, "loss"): 0.5, (10, V, "loss"): 0.6},
    ),
    "csv_from_a_european_spreadsheet": (
        "\ufeffRun 7, second try\r\n\r\nEpoch;Train Loss;VAL_LOSS\r\n1;0,5;1,234\r\n;;\r\n2;0,4;\r\n",
        {(1, T, "loss"): 0.5, (1, V, "loss"): 1.234, (2, T, "loss"): 0.4},
    ),
    "aligned_columns": (
        "epoch     train_loss  valid_loss  time\n0         0.500000    0.600000    00:12\n",
        {(0, T, "loss"): 0.5, (0, V, "loss"): 0.6},
    ),
    "markdown_table": (
        "| Epoch | Training Loss | Validation Loss |\n|---|---|---|\n| 1 | No log | 0.6 |\n| 2 | 0.4 | 0.5 |\n",
        {(1, V, "loss"): 0.6, (2, T, "loss"): 0.4, (2, V, "loss"): 0.5},
    ),
}


@pytest.mark.parametrize("shape", LOGS)
def test_a_log_gives_its_values_and_no_others(tmp_path, shape):
    text, expected = LOGS[shape]
    run = read_text(tmp_path, text)
    named = {metric for _, _, metric in expected}
    found = {key: value for key, value in run.values().items() if key[2] in named}
    assert found == {key: value for key, value in expected.items() if value is not None}
    assert (run.unreadable, run.findings()) == ([], [])


@pytest.mark.parametrize(
    "shape", [shape for shape in LOGS if "json" not in shape and "european" not in shape]
)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda line: f"{line}\r",
        lambda line: f"\x1b[32m{line}\x1b[0m",
        lambda line: f"[rank0]: {line}",
        lambda line: f"{line}\n",
        lambda line: f" 10%{BAR}1/10 [00:01<00:09, 1.0it/s]\r{line}",
    ],
    ids=["crlf", "colours", "rank_prefix", "empty_lines", "progress_bar"],
)
def test_noise_reads_as_the_clean_log_does(tmp_path, shape, spoil):
    text = LOGS[shape][0]
    spoilt = "\n".join(map(spoil, text.split("\n")))
    assert repr(read_text(tmp_path, spoilt).values()) == repr(read_text(tmp_path, text).values())


def test_a_value_keeps_the_line_that_it_came_from(tmp_path):
    row = read_text(tmp_path, "start\nepoch 1 loss 0.5\n").store.rows()[0]
    assert (row.source, row.text) == (f"{tmp_path}/train.log:2", "epoch 1 loss 0.5")


def test_a_value_in_a_json_document_names_the_line_of_its_object(tmp_path):
    document = json.dumps({"log_history": [{"step": 1, "loss": 0.9}, {"step": 2, "loss": 0.8}]}, indent=1)
    row = read_text(tmp_path, document).store.rows()[1]
    assert (row.source, row.text) == (f"{tmp_path}/train.log:7", '{"step": 2, "loss": 0.8}')


def test_fractional_epochs_without_steps_still_make_a_curve(tmp_path):
    store = read_text(tmp_path, "{'loss': 2.0, 'epoch': 0.25}\n{'loss': 1.0, 'epoch': 0.5}\n").store
    assert [(row.fraction, row.value) for row in store.rows(by_step=True)] == [(0.25, 2.0), (0.5, 1.0)]


def test_one_bad_cell_does_not_lose_its_row(tmp_path):
    run = read_text(tmp_path, "epoch,loss,val_loss\n1,#DIV/0!,0.6\n")
    assert (run.values(), len(run.unreadable)) == ({(1, V, "loss"): 0.6}, 1)


def test_the_first_nan_in_the_train_loss_is_a_finding(tmp_path):
    run = read_text(tmp_path, "step 1 loss 0.5\nstep 2 loss nan\nstep 3 loss inf\n")
    (finding,) = run.findings()
    assert (finding.rule, finding.severity, finding.step) == ("non_finite", "error", 2)
    assert math.isnan(run.values("loss")[2, T])


@pytest.mark.parametrize(
    "text",
    [
        "epoch 1 loss 0.5\nepoch 2 loss: 0.4.3\n",
        "epoch 1 loss 0.5\nepoch 2 loss: 0,4\n",
        'epoch 1 loss 0.5\n{"epoch": 2, "loss": 0.\n',
        "epoch,loss\n1,0.5\n2,0.4x\n",
        "epoch,loss\n1,0.5\n2,0.4,3,0.3\n",
        "epoch\tloss\n1\t0.5\n2\t1,234\n",
    ],
)
def test_a_line_that_looks_like_data_and_is_not_is_counted_and_not_guessed(tmp_path, text):
    run = read_text(tmp_path, text)
    assert run.values() == {(1, T, "loss"): 0.5}
    assert [line.text for line in run.unreadable] == text.splitlines()[-1:]


@pytest.mark.parametrize(
    "text",
    [
        "Dear diary,\nthe loss of 3 keys ruined day 2.\n",
        "name,age\nAda,36\n",
        '{"epoch": 100, "lr": 0.1, "batch_size": 32, "loss_scale": 2.0}\n',
        "loss_scale: 128\nepochs: 10\nlr: 0.1\n",
    ],
)
def test_a_file_of_no_known_shape_is_told_the_known_ones(tmp_path, text):
    with pytest.raises(TmonError, match=r"train\.log holds no training numbers.*Kaldi.*CSV.*JSON"):
        read_text(tmp_path, text)


def test_a_json_document_that_is_cut_short_says_where(tmp_path):
    with pytest.raises(TmonError, match=r"cut short or malformed.*line 4"):
        read_text(tmp_path, '{\n "log_history": [\n  {\n   "epoch": 1.0, "loss": 0.')


@pytest.mark.parametrize(
    "code", ["return forward_call(*input, **kwargs)", "train(model, epoch, loss)", "return loss, acc"]
)
def test_a_line_of_a_traceback_is_no_header(tmp_path, code):
    run = read_text(tmp_path, f"    {code}\n640, 672\n3.5, 5.0, 6.0\nEpoch 1 loss: 0.5\n")
    assert (run.values(), run.unreadable) == ({(1, "train", "loss"): 0.5}, [])
