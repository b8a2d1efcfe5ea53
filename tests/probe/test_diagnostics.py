"""Diagnostics against numpy in float64."""

import math
import re

import numpy as np
import pytest
import torch

from probe.kernels.reference import LAYOUTS, arrange, make
from tmon.probe.kernels import axes, batch, portable
from tmon.probe.tasks.icefall import diagnostics
from tmon.probe.tasks.icefall.diagnostics import Diagnostics

LINE = re.compile(
    r"module=\S+,(?: type=\S+,)? dim=(\d+), size=([\d.]+), (\S+) (percentiles: )?\[(.*)\]"
    r"(?:, norm=(\S+))?, mean=(\S+), rms=(\S+)"
)
ORDER = ["abs", "max", "min", "positive", "value", "rms", "rms-sort", "eigs", "stddev"]


@pytest.fixture(params=["c", "torch"])
def backend(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(batch, "library", None)
        monkeypatch.setattr(portable, "CHUNK", 500)


def lines_of(*tensors):
    accumulated = Diagnostics()
    for t in tensors:
        accumulated.add("x.output", None, t)
    return list(accumulated.lines())


def parsed(lines):
    return {(int(m[1]), m[3]): m for m in map(LINE.fullmatch, lines)}


def shown(match):
    return [float(value) for value in match[5].split()]


def expected_vectors(tensors, dim):
    """The sizes of the dimension, and each statistic along it."""
    rows = [np.moveaxis(np.atleast_1d(t.double().numpy()), dim, -1) for t in tensors]
    rows = [x.reshape(-1, x.shape[-1]) for x in rows]
    sizes = list(dict.fromkeys(x.shape[1] for x in rows))
    pools = [np.concatenate([x for x in rows if x.shape[1] == size]) for size in sizes]
    formulas = {
        "abs": lambda x: abs(x).mean(0),
        "max": lambda x: x.max(0),
        "min": lambda x: x.min(0),
        "positive": lambda x: (x > 0).mean(0),
        "value": lambda x: x.mean(0),
        "rms": lambda x: np.sqrt((x * x).mean(0)),
        "stddev": lambda x: x.std(0),
    }
    vectors = {name: np.concatenate([formula(x) for x in pools]) for name, formula in formulas.items()}
    if tensors[0].dim() < 2:
        return sizes, {name: vectors[name] for name in ("value", "abs", "max", "min")}
    ordered = [np.sort(np.sqrt((x * x).mean(1))) for x in rows]
    vectors["rms-sort"] = np.mean(
        [[x[min(i * len(x) // 10, len(x) - 1)] for i in range(11)] for x in ordered], 0
    )
    if len(sizes) == 1 and sizes[0] <= 512:
        x = pools[0]
        finite = np.isfinite(x).all()
        vectors["eigs"] = np.sqrt(abs(np.linalg.eigvalsh(x.T @ x / len(x)))) if finite else x[0] * np.nan
    return sizes, {name: vectors[name] for name in ORDER if name in vectors}


@np.errstate(invalid="ignore")
def check(*tensors):
    found, keys = parsed(lines_of(*tensors)), []
    for dim in range(max(1, tensors[0].dim())):
        all_sizes, vectors = expected_vectors(tensors, dim)
        for name, vector in vectors.items():
            keys.append((dim, name))
            match, sizes, count = found[dim, name], [11] if name == "rms-sort" else all_sizes, len(vector)
            assert match[2] == (f"{min(sizes)}..{max(sizes)}" if len(sizes) > 1 else str(count))
            assert bool(match[4]) == (len(sizes) > 1 or (count > 10 and count != 31))
            values = np.sort(vector)[[i * (count - 1) // 10 for i in range(11)]] if match[4] else vector
            # Products are taken in float32, which blurs the smallest eigenvalues.
            floor = np.nan_to_num(abs(vector), posinf=0).max() * (1e-3 if name == "eigs" else 1e-9)
            assert shown(match) == pytest.approx(values, rel=0.05, abs=floor, nan_ok=True), match[0]
            assert [float(match[7]), float(match[8])] == pytest.approx(
                [vector.mean(), np.sqrt((vector**2).mean())], rel=0.005, abs=floor, nan_ok=True
            ), match[0]
            assert bool(match[6]) == (name in ("value", "rms", "stddev", "eigs"))
            if match[6]:
                assert float(match[6]) == pytest.approx(np.linalg.norm(vector), rel=0.05, abs=0, nan_ok=True)
    assert list(found) == keys


@pytest.mark.parametrize("shape", [(), (40,), (31, 513), (4, 30, 70), (2, 130, 3, 5), (1, 9, 1)], ids=str)
def test_every_line_matches_float64(backend, shape):
    check(*(make(shape, mean=0.5, scale=1 + seed, seed=seed) for seed in range(3)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_do_not_matter(backend, layout):
    check(arrange(make((3, 20, 12), mean=0.5), layout))


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float16, 1e4),
        (torch.bfloat16, 1e30),
        (torch.float32, 1e-30),
        (torch.float64, 1e100),
        (torch.float8_e4m3fn, 1),
        (torch.int64, 1),
        (torch.bool, 1),
    ],
    ids=str,
)
def test_no_dtype_overflows(backend, dtype, scale):
    check(*(make((40, 12), dtype, scale=scale, seed=seed) for seed in range(2)))


@pytest.mark.parametrize("specials", [[math.nan], [math.inf], [math.inf, -math.inf, math.nan]], ids=str)
def test_nan_and_inf_show_in_the_channels_that_hold_them(backend, specials):
    check(make((30, 9)), make((30, 9), specials=specials, share=0.01), make((30, 9), seed=1))


def test_a_dimension_of_varying_size_pools_each_size_apart(backend):
    check(make((5, 12)), make((8, 12), seed=1), make((5, 12), seed=2))


def test_stddev_survives_a_large_mean_and_is_zero_for_a_constant(backend):
    check(make((200, 4), mean=1e5))
    assert shown(parsed(lines_of(*[torch.full((7, 3), 0.1)] * 3))[1, "stddev"]) == [0, 0, 0]
    huge = make((50, 3), torch.float64, scale=1e300)
    assert shown(parsed(lines_of(huge, huge))[1, "stddev"]) == pytest.approx([1e300] * 3, rel=0.3)


def test_the_number_of_dimensions_may_vary_and_empty_tensors_add_nothing(backend):
    found = parsed(lines_of(torch.ones(4), torch.ones(4, 2), torch.ones(0, 2), torch.ones(4, 2, 3)))
    assert [found[dim, "rms"][2] for dim in range(3)] == ["4", "2", "3"]
    assert lines_of(torch.ones(0, 3)) == []


def test_lines_are_sorted_by_name_and_written_as_icefall_writes_them():
    accumulated = Diagnostics()
    accumulated.add("b.output", "Balancer[0.05,0.95,0.2,100.0]", torch.tensor([[100.0, -0.001]]))
    accumulated.add("a.param_value", None, torch.arange(21.0))
    lines = list(accumulated.lines())
    assert lines[0] == (
        "module=a.param_value, dim=0, size=21, value percentiles: [0 2 4 6 8 10 12 14 16 18 20], "
        "norm=54, mean=10, rms=11.7"
    )
    assert lines[14] == (
        "module=b.output, type=Balancer[0.05,0.95,0.2,100.0], dim=1, size=2, "
        "max [1e+02 -0.001], mean=50, rms=70.7"
    )


@pytest.mark.parametrize("specials", [[], [0.0], [0.0, 1.0, 1e-30]], ids=str)
def test_the_c_kernel_picks_the_same_deciles_as_a_sort(specials):
    t = make((1, 100_003), specials=specials, share=0.3)
    ordered = sorted(t[0].abs().tolist())
    expected = [ordered[min(i * len(ordered) // 10, len(ordered) - 1)] for i in range(11)]
    assert axes.axes_of(t).rms_deciles(0).tolist() == pytest.approx(expected, rel=1e-6, abs=0)


def test_too_many_values_to_sort_are_sampled_but_keep_their_extremes(monkeypatch):
    monkeypatch.setattr(axes, "_MOST_SORTED", 5000)
    t = make((1, 50_000), mean=10)
    deciles = axes.Axes(t).rms_deciles(0)
    assert deciles[[0, 10]].tolist() == [t.min(), t.max()]
    assert deciles.tolist() == pytest.approx(t.quantile(torch.linspace(0, 1, 11)).tolist(), rel=0.01)


def test_what_would_exceed_the_memory_bound_is_left_out_with_a_warning(monkeypatch):
    monkeypatch.setattr(diagnostics, "MAX_BYTES", 20_000)
    lines = lines_of(make((4, 100, 1000)))
    assert lines[:2] == [
        "Warning: for x.output, eigs of dim 1 are left out, to save memory.",
        "Warning: for x.output, size 1000 of dim 2 is left out, to save memory.",
    ]
    assert list(parsed(lines[2:])) == [(0, n) for n in ORDER] + [(1, n) for n in ORDER if n != "eigs"]


def test_accumulation_changes_nothing_and_spans_inference_mode(backend):
    t, accumulated = make((6, 5), torch.float64).requires_grad_(), Diagnostics()
    with torch.inference_mode():
        accumulated.add("x.output", None, t)
    accumulated.add("x.output", None, t)
    assert t._version == 0
    assert list(accumulated.lines()) == lines_of(make((6, 5), torch.float64))


def test_accumulation_never_asks_a_device_for_a_value():
    # The meta device has no values, so anything that would wait for one raises.
    accumulated = Diagnostics()
    for _ in range(2):
        accumulated.add("x.output", None, torch.empty(3, 70, 5, dtype=torch.float16, device="meta"))
    with pytest.raises(NotImplementedError, match="meta"):
        list(accumulated.lines())


@pytest.mark.parametrize("asked", [1, 2, 5, 9])
def test_work_on_a_large_tensor_stops_at_the_first_piece_that_is_not_wanted(backend, asked):
    answers = [True] * (asked - 1) + [False]
    accumulated = Diagnostics(lambda: answers.pop(0))  # It raises if it is asked again.
    for _ in range(2):
        accumulated.add("x.output", None, torch.randn(200, 300))
    assert not answers
    with pytest.raises(InterruptedError):
        list(accumulated.lines())


def test_no_piece_of_work_on_a_huge_tensor_is_larger_than_a_chunk(monkeypatch):
    sizes, widened = [], portable.widened
    monkeypatch.setattr(axes, "widened", lambda t: sizes.append(t.numel()) or widened(t))
    accumulated = Diagnostics(lambda: len(sizes) < 3)
    accumulated.add("x.output", None, torch.ones(1, 1).expand(1 << 20, 1 << 20))
    assert sizes == [portable.CHUNK] * 3
