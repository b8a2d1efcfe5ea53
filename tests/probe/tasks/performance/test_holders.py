"""The survey of a job's variables counts each storage that a growing container keeps alive once."""

import pytest
import torch

from tmon.probe.tasks.memory.holders import Survey

BATCH_BYTES = 16 * 64 * 4
STEPS = 8


def batch():
    return torch.zeros(16, 64)


@pytest.mark.parametrize(
    ("items_of_step", "nbytes"),
    [
        pytest.param(lambda _: [batch()], BATCH_BYTES, id="a tensor"),
        pytest.param(lambda _: [batch()[0]], BATCH_BYTES, id="a view keeps all of its storage"),
        pytest.param(lambda _: batch().unbind(), BATCH_BYTES, id="a view for each row"),
        pytest.param(lambda _: [batch().unbind()], BATCH_BYTES, id="the views in one item"),
        pytest.param(lambda _: [[batch() for _ in range(20)]], 20 * BATCH_BYTES, id="tensors in one item"),
        pytest.param(lambda dataset: [dataset[3]], 0, id="a view of the dataset"),
        pytest.param(lambda dataset: [(dataset[3], batch())], BATCH_BYTES, id="beside a view of the dataset"),
    ],
)
def test_a_container_grows_by_the_storages_that_are_new(items_of_step, nbytes):
    dataset = torch.zeros(1000, 64)
    kept = []
    survey = None
    for step in (STEPS, 2 * STEPS):
        for _ in range(STEPS):
            kept.extend(items_of_step(dataset))
        survey = Survey(step, [], survey, with_libraries=False)
    growth = sum(each.items_per_step * each.host_item_bytes for each in survey.holders if each.name == "kept")
    assert growth == pytest.approx(nbytes)
