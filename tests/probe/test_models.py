"""What the probe knows of a model goes when the job drops it."""

import gc

import pytest
from torch import nn

from tmon.probe.job.models import Models


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_part_that_outlives_its_model_is_found_again_by_itself(in_a_cycle):
    models = Models()
    dropped = []
    models.on_dropped = lambda: dropped.append(models.all)
    whole = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    whole.cycle = [whole] if in_a_cycle else None
    part = whole[0]
    assert models.discover(part, None).name == "0"
    version = models.version
    del whole
    gc.collect()
    assert (dropped, models.sites, models.held_parameters()) == ([[]], {}, [])
    assert models.version > version
    models.discover(part, None)
    assert [held.name for held in models.held_parameters()] == ["weight", "bias"]
