"""Sizes that the probe reports of a job, where the plain reading would be wrong."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tmon.probe.job.models import Models
from tmon.probe.job.parameters import element_count
from tmon.probe.service import holdings
from tmon.probe.tasks.memory.holders import Survey


def test_packed_codes_count_as_the_weights_that_they_stand_for():
    layer = nn.Linear(64, 32)
    layer.weight = nn.Parameter(torch.zeros(64 * 32 // 2, 1, dtype=torch.uint8), requires_grad=False)
    layer.quant_state = SimpleNamespace(shape=torch.Size([32, 64]))
    models = Models()
    models.discover(layer, None)
    assert [element_count(*each) for each in models.parameters()] == [64 * 32, 32]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_growing_list_is_found_in_a_model_with_a_scripted_part():
    model = nn.Sequential(torch.jit.script(nn.Sequential(nn.BatchNorm1d(2))))
    model.outputs = [torch.zeros(100), torch.zeros(100)]
    earlier = Survey(0, [model], None, with_libraries=False)
    model.outputs += [torch.zeros(100) for _ in range(20)]
    (holder,) = [each for each in Survey(10, [model], earlier, False).holders if each.items == 22]
    assert (holder.items_per_step, holder.host_item_bytes) == (2, 400)


def test_only_the_gpu_that_ran_out_of_memory_is_counted(monkeypatch):
    def weight_on(index, nbytes):
        storage = SimpleNamespace(device=torch.device("cuda", index), _cdata=index, nbytes=lambda: nbytes)
        return "weights", SimpleNamespace(untyped_storage=lambda: storage)

    monkeypatch.setattr(holdings, "_tensors", lambda: [weight_on(0, 700), weight_on(1, 300)])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: [750, 900][device.index])
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: [800, 1000][device.index])
    found = holdings.holdings("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of")
    assert {each.what: each.size_bytes for each in found} == {
        "activations saved for backward": 600,
        "weights": 300,
        "free in torch's cache": 100,
    }
