"""Sums of squares of many tensors at once, on every back end."""

import math
import sys
import warnings

import pytest
import torch

from probe.kernels.reference import FLOATS, LAYOUTS, arrange, make
from probe.kernels.test_readable import UNREADABLE, Tagged

BACKENDS = ["c", "torch", "triton"]


def exact(t):
    return t.double().square().sum().item()


@pytest.mark.parametrize("measure", BACKENDS, indirect=True)
def test_every_dtype_and_layout_is_summed_in_float64(measure):
    ts = [make((3, 5, 8), dtype) for dtype in (*FLOATS, torch.float64, torch.int64, torch.bool)]
    ts += [arrange(make((3, 4, 16)), layout) for layout in LAYOUTS]
    ts += [
        make((70_001,)),
        torch.empty(0, 3),
        torch.tensor(3.0),
        torch.full((9,), 3e38),
        make((9,), scale=1e-40),
    ]
    assert measure("squares", ts) == pytest.approx([exact(t) for t in ts], rel=1e-12, abs=0)


@pytest.mark.parametrize("measure", BACKENDS, indirect=True)
def test_a_sum_is_non_finite_only_if_its_tensor_is(measure):
    ts = [
        torch.tensor([1.0, value, 2.0]).to(dtype)
        for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.float8_e5m2)
        for value in (math.nan, -math.inf)
    ]
    *bad, huge = measure("squares", [*ts, torch.full((5,), 1e300, dtype=torch.float64)])
    assert list(map(str, bad)) == ["nan", "inf"] * 4
    assert huge == sys.float_info.max


@pytest.mark.parametrize("measure", ["torch-float32"], indirect=True)
def test_a_device_without_float64_does_not_take_large_values_for_inf(measure):
    assert measure("squares", [torch.tensor([1e30, 1.0])]) == pytest.approx([1e60])


@pytest.mark.parametrize("kind", [kind for kind in UNREADABLE if kind != "sparse"])
def test_what_cannot_be_read_gets_minus_one(measure, kind):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        value = UNREADABLE[kind]()
    assert measure("squares", [torch.ones(2), value, torch.ones(3)]) == [2, -1, 3]


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad, torch.func.functionalize])
def test_tensors_inside_function_transforms_get_minus_one(measure, transform):
    seen = []
    transform(lambda x: (seen.extend(measure("squares", [x])), x.sum())[1])(torch.ones(3))
    assert seen == [-1]


def test_a_sparse_gradients_duplicates_are_summed_first(measure):
    table = torch.nn.Embedding(9, 4, sparse=True)
    table(torch.tensor([1, 7, 1, 1, 2])).sum().backward()
    matrix = torch.sparse_coo_tensor([[0, 1, 0], [1, 0, 1]], [1.0, 5.0, 2.0], (2, 2), check_invariants=True)
    assert measure("squares", [table.weight.grad, matrix, matrix.coalesce()]) == [44, 34, 34]
    assert not table.weight.grad.is_coalesced()


def test_parameters_and_harmless_subclasses_are_read(measure):
    assert measure("squares", [torch.nn.Parameter(torch.ones(3)), torch.ones(2).as_subclass(Tagged)]) == [
        3,
        2,
    ]
