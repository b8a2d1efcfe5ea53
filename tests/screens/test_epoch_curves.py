"""The axis on which a logged metric is drawn."""

import pytest

from fixtures.file_runs import read_text
from tmon_tui.epoch_curves import curves_of


@pytest.mark.parametrize(("steps", "axis"), [((210, 210, 210), "epoch"), ((210, 420, 630), "step")])
def test_steps_are_the_axis_only_if_they_count_on_through_the_epochs(tmp_path, steps, axis):
    text = "".join(f"epoch {epoch} step {step} val loss 0.{epoch}5\n" for epoch, step in enumerate(steps, 1))
    store = read_text(tmp_path, text).store
    assert curves_of(store, store.runs(), "loss", by_step=True)[1] == axis
