import math

import pytest

from tmon.common.metric_names import higher_is_better
from tmon.events import BATCH, WATCHED, Metric, Rewind
from tmon.report.tables.epochs import best_within_an_epoch
from tmon.run.metric_sheet import digits
from tmon.run.metrics import MetricStore


def store_of(*rows, capacity=1000):
    store = MetricStore(capacity)
    for row in rows:
        store.add(Metric("run", *row))
    return store


def test_a_table_has_the_gap_the_change_and_the_best_epoch():
    losses = {1: (1.0, 1.5), 2: (0.5, 0.75), 3: (0.25, math.nan), 4: (0.125, 1.0)}
    rows = [(e, None, s, "loss", v) for e, pair in losses.items() for s, v in zip(("train", "valid"), pair)]
    table = store_of(*rows).sheet("run", "loss")
    assert [(row.gap, row.change) for row in table[:2]] == [(0.5, None), (0.25, -0.75)]
    assert [row.epoch for row in table if row.best] == [2]


@pytest.mark.parametrize(
    ("higher", "metrics"),
    [
        (False, ["loss", "lm loss", "dice_loss", "top1_err", "WER", "ppl", "neg_log_likelihood"]),
        (True, ["objf", "accuracy", "acc@1", "top5", "bleu", "metrics/map50(b)", "f1", "top_k_accuracy"]),
        (None, ["lr", "grad_norm", "loss_scale", "counts", "samples_per_second"]),
    ],
)
def test_a_metrics_name_gives_its_direction(higher, metrics):
    assert [higher_is_better(metric) for metric in metrics] == [higher] * len(metrics)


def test_a_metric_without_a_direction_has_no_best_and_is_not_the_default():
    store = store_of(
        (1, None, "train", "lr", 0.1), (1, None, "valid", "acc", 0.5), (1, None, "train", "loss", 1)
    )
    assert store.metrics() == ["acc", "loss", "lr"]
    assert [row.best for row in store.sheet("run", "lr")] == [False]


def test_a_logged_loss_stands_in_for_the_watched_one_until_its_file_is_forgotten():
    store = store_of((1, 5, "train", "loss", 9.0, WATCHED))
    store.add(Metric("run", 1, 5, "train", "total_loss", 0.5, "train.log:1", from_file=True))
    assert [row.value for row in store.rows()] == [0.5]
    store.forget("run")
    assert [(row.value, row.source) for row in store.rows()] == [(9.0, "")]


def test_two_names_for_the_loss_share_a_table():
    (row,) = store_of((1, 9, "train", "loss_epoch", 0.5), (1, 9, "valid", "loss", 0.75)).sheet("run", "loss")
    assert (row.train.metric, row.gap) == ("loss_epoch", 0.25)


def test_a_relaunch_voids_what_lies_beyond_it():
    store = MetricStore()
    for step, loss in ((10, 3), (20, 9), (30, 8)):
        store.add(Metric("run", 1, step, "train", "loss", loss, from_file=True))
    assert store.sheet("run", "loss")[0].train.value == 8
    store.apply(Rewind("run", "train", "loss", (1, 20), inclusive=True))
    store.add(Metric("run", 1, 25, "train", "loss", 1, from_file=True))
    assert [(row.step, row.value) for row in store.rows(by_step=True)] == [(10, 3), (25, 1)]
    assert store.sheet("run", "loss")[0].train.value == 1
    store.forget("run")
    assert (store.runs(), store.latest("run", "train", "loss")) == ([], None)


def test_thinning_keeps_spikes_non_finite_points_and_every_epochs_value():
    special = {1234: 99.0, 2345: math.inf}
    rows = [(step // 100, step, "train", "loss", special.get(step, 1 / (step + 1))) for step in range(20_000)]
    store = store_of(*rows, capacity=1000)
    curve = [(row.step, row.value) for row in store.rows(by_step=True)]
    assert len(curve) <= 1000
    assert set(special.items()) <= set(curve)
    assert [row.value for row in store.rows()] == [1 / (100 * epoch + 100) for epoch in range(200)]


def test_digits_are_enough_to_tell_neighbours_apart():
    assert digits([0.947786, 0.947791, math.nan, None]) == 6
    assert digits([2.0, 2.0, 1.0]) == 4


def test_the_best_validation_may_lie_within_an_epoch_and_that_is_said():
    store = store_of(
        *((1 + i // 2, 10 * i, "valid", "loss", loss) for i, loss in enumerate((0.9, 0.8, 0.5, 0.7)))
    )
    assert (
        best_within_an_epoch(store, "run", "loss")
        == "The best valid loss of all is 0.5, at epoch 2, step 20."
    )


def test_thinning_leaves_each_epochs_mean_exact():
    store = MetricStore(1000)
    for step in range(9000):
        store.add(Metric("run", step // 3000, step, "train", "loss", float(step % 7 + step), covers=BATCH))
    means = [sum(step % 7 + step for step in range(at, at + 3000)) / 3000 for at in (0, 3000, 6000)]
    assert [row.value for row in store.rows()] == pytest.approx(means, rel=1e-11)
