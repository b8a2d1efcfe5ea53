"""Every back end against the reference, over dtypes, strides, scales, NaN and Inf."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from probe.kernels import reference
from probe.kernels.reference import FLOATS, LAYOUTS, arrange, make

DTYPES = [*FLOATS, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
SHAPES = st.one_of(
    st.lists(st.sampled_from([2, 16, 1, 3, 7]), max_size=3),
    st.sampled_from([(5003,), (24, 256), (3, 9, 160), (2, 3, 2, 2, 8), (700, 5), (3, 530), (0,), (3, 0, 2)]),
)
SPECIALS = st.sampled_from([(), (), (0.0, -0.0), (math.nan,), (-math.inf,), (math.nan, math.inf, -math.inf)])


def backends(*names):
    return pytest.mark.parametrize("measure", ["c", "c-4", "c-8", "torch", *names], indirect=True)


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def tensors(draw, shapes=SHAPES, dtypes=DTYPES):
    dtype = draw(st.sampled_from([dtypes[0], *dtypes]))
    scales = {
        torch.float64: [1, 1e300, 1e-300, 1e120, 1e-320],
        torch.float32: [1, 1e30, 1e-30, 1e-42],
        torch.bfloat16: [1, 1e30, 1e-30, 1e-39],
    }
    values = make(
        tuple(draw(shapes)),
        dtype,
        scale=draw(st.sampled_from(scales.get(dtype, [1, 1e-2, 1e-6]))),
        mean=draw(st.sampled_from([0, 0, 3, -90, 1e6])),
        specials=draw(SPECIALS),
        share=draw(st.sampled_from([0.1, 0.001, 1.0])),
        seed=draw(st.integers(0, 99)),
    )
    return arrange(values, draw(st.sampled_from(LAYOUTS)))


@backends("triton")
@examples(90)
@given(t=tensors())
def test_a_summary_matches_the_reference(measure, t):
    reference.check_summary(measure("summary", t), t)


@pytest.mark.parametrize("measure", ["torch-float32", "triton-float32"], indirect=True)
@examples(60)
@given(t=tensors(dtypes=FLOATS))
def test_a_summary_without_fast_float64_is_right_to_five_digits(measure, t):
    reference.check_summary(measure("summary", t), t, rtol=1e-5)


@backends("triton")
@examples(20)
@given(ts=st.lists(tensors(dtypes=[torch.float32, torch.bfloat16, torch.float64]), max_size=6))
def test_summaries_come_back_in_the_order_of_their_tensors(measure, ts):
    values = measure("summaries", ts)
    assert len(values) == 12 * len(ts)
    for at, t in enumerate(ts):
        reference.check_summary(values[12 * at : 12 * at + 12], t)


@backends("torch-float32", "triton")
@examples(40)
@given(ts=st.lists(tensors(dtypes=FLOATS), max_size=5))
def test_finite_flags_exactly_the_tensors_with_nan_or_inf(measure, ts):
    reference.check_finite(measure("finite", ts), ts)


@backends("triton")
@examples(50)
@given(data=st.data(), t=tensors(SHAPES.filter(len)))
def test_channel_statistics_match_the_reference(measure, request, data, t):
    # The interpreter is slow, and may run a program for each channel.
    most = 24 if "triton" in request.node.name else 1000
    dims = [dim for dim in range(-1, t.dim()) if t.shape[dim] <= (most if t.stride(dim) != 1 else 1000)]
    if not dims:
        t, dims = t.unsqueeze(0), [0]
    dim = data.draw(st.sampled_from(dims))
    reference.check_channels(measure("channels", t, dim), t, dim)


@backends("torch-float32", "triton")
@examples(50)
@given(data=st.data(), t=tensors(dtypes=[*FLOATS, torch.int16]))
def test_range_counts_are_exact_at_both_ends(measure, data, t):
    present = [value for value in t.double().flatten()[:3].tolist() if not math.isnan(value)]
    beside = [math.nextafter(value, toward) for value in present for toward in (-math.inf, math.inf)]
    bound = st.sampled_from([*present, *beside, 0.0, 0.1, -math.inf, math.inf, 1e300, -1e300, 1e-300])
    low, high = sorted([data.draw(bound), data.draw(bound)])
    reference.check_in_range(measure("in_range", t, low, high), t, low, high)


@backends("triton")
@examples(50)
@given(
    x=tensors(),
    layout=st.sampled_from(LAYOUTS),
    growth=st.sampled_from([1.0, 1.01, 0.0]),
    tolerances=st.sampled_from([(1e-5, 1e-8), (0.0, 0.0), (0.01, 0.0), (0.0, 0.01)]),
)
def test_a_comparison_matches_the_reference(measure, x, layout, growth, tolerances):
    if x.dtype is torch.float64:
        x = x * 1e-8  # the sums themselves must fit in float64
    previous = arrange((x.double() * growth).to(x.dtype).contiguous(), layout)
    reference.check_compare(measure("compare", x, previous, *tolerances), x, previous, *tolerances)


@backends("torch-float32")
@examples(40)
@given(t=tensors(dtypes=[*FLOATS, torch.int16]))
def test_a_histogram_is_exact(measure, t):
    reference.check_histogram(measure("histogram", t), t)


@examples(100)
@given(data=st.data(), t=tensors())
def test_elements_come_in_row_major_order(measure, data, t):
    start, count = data.draw(st.integers(0, t.numel() + 1)), data.draw(st.integers(0, 400))
    expected = t.double().flatten()[start : start + count].tolist()
    assert measure("elements", t, start, count) == pytest.approx(expected, rel=0, abs=0, nan_ok=True)
