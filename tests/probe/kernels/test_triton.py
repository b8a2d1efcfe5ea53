"""The Triton back end, short of a GPU: what it compiles to, and when it is trusted."""

import signal
import threading
import time

import pytest
import torch

from probe.kernels import interpreter as interpreted
from probe.kernels import reference
from probe.kernels.reference import FLOATS, LAYOUTS, arrange, make
from tmon.probe.kernels import compiler, fused, gpu, trial
from tmon.probe.kernels.fused import Variant
from tmon.probe.kernels.runs import sort_tensors
from tmon.probe.kernels.summary_block import SummaryBlock

pytestmark = pytest.mark.long
COMPILED = {
    80: [
        Variant("summary", torch.float8_e4m3fn, 16, flat=False),
        Variant("summaries", torch.int64, 1),
        Variant("finite", torch.float32, 4),
        Variant("in_range", torch.float8_e5m2, 16),
        Variant("compare", torch.float16, 1, flat=False),
        Variant("channels", torch.float32, 1),
    ],
    90: [
        Variant("summary", torch.bfloat16, 8),
        Variant("summaries", torch.float32, 4),
        Variant("finite", torch.bfloat16, 8),
        Variant("squares", torch.bfloat16, 8),
        Variant("checksums", torch.int16, 8),
        Variant("in_range", torch.float32, 1, flat=False),
        Variant("compare", torch.float32, 4),
        Variant("channels", torch.float16, 8, flat=False),
    ],
    89: [Variant("summary", torch.float32, 4)],
}


@pytest.mark.parametrize("capability", COMPILED, ids="sm_{}".format)
def test_triton_kernels_compile_to_wide_loads_that_keep_subnormals(capability):
    pytest.importorskip("triton")
    kernels = [kernel for variant in COMPILED[capability] for kernel in variant.kernels(capability != 89)]
    for (name, constants), binary in zip(kernels, compiler.build(kernels, capability), strict=True):
        assert binary.cubin
        assert ".ftz" not in binary.ptx, name
        assert ("ld.global.v4" in binary.ptx) == (constants.get("VEC", 1) > 1), name


def test_a_gpu_that_crashes_tritons_compiler_leaves_the_job_alive_and_quiet(capfd):
    pytest.importorskip("triton")
    with pytest.raises(RuntimeError):
        compiler.build(Variant("finite", torch.float32, 4).kernels(True), 999)
    assert capfd.readouterr() == ("", "")


def test_triton_variants_do_not_depend_on_shapes():
    shapes = [(8 * rows, 8 * columns) for rows in range(1, 9) for columns in range(1, 9)]
    assert len({fused.summary(torch.empty(shape)).variant for shape in shapes}) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_triton_takes_every_float_in_every_layout_and_has_a_trial_for_it(dtype, layout):
    t = arrange(make((3, 4, 32), dtype), layout)
    launches = [fused.summary(t), fused.in_range(t, 0, 1), fused.compare(t, t, 0, 0)]
    launches += [fused.channels(t, dim) for dim in range(3)]
    for runs in sort_tensors([t])[0]:
        ((_, vec),) = fused.sharing(runs)
        launches += [getattr(fused, op)(runs, vec) for op in fused.LIST_OPS]
    for launch in launches:
        assert launch.variant in {case.variant for case, _ in trial._cases(launch.variant, t.device)}


def test_triton_shares_a_few_launches_between_many_parameters(interpreter):
    ts = [make((4 * (1 + seed % 3), 4), seed=seed) for seed in range(4)]
    (runs,), rest = sort_tensors(ts * 1100 + [torch.ones(3)])
    assert [(len(group.positions), vec) for group, vec in fused.sharing(runs)] == [
        (4096, 4),
        (304, 4),
        (1, 1),
    ]
    assert not rest
    ts = [*ts[:3], make((40_000,), specials=[torch.inf], share=0.00002), make((20_000,)), ts[3]]
    flags, backends = interpreter.call(interpreted.measure, "finite", (ts,))
    reference.check_finite(flags, ts)
    assert backends == {"Triton"}
    values, _ = interpreter.call(interpreted.measure, "summaries", (ts,))
    for at, t in enumerate(ts):
        reference.check_summary(values[12 * at : 12 * at + 12], t)


def test_triton_summaries_of_separate_tensors_share_their_merges(interpreter):
    ts = [make((8 + seed,), FLOATS[seed % 2], seed=seed) for seed in range(33)] + [make((20_000,))]
    for values, t in zip(interpreter.call(interpreted.measure, "each summary", ts)[0], ts, strict=True):
        reference.check_summary(values, t)


def test_a_block_of_summaries_keeps_their_partial_results_apart_and_is_merged_once():
    launches = []
    kernels = [lambda *arguments: launches.append(arguments)] * 2
    block = SummaryBlock(torch.device("cpu"), 2)
    for key, programs in enumerate((2, 1000)):
        assert block.has_room_for(programs)
        block.add(key, kernels, programs, ())
    assert (block.has_room_for(22), block.has_room_for(23)) == (True, False)
    block.merge()
    block.merge()
    rows, partials = block.rows.data_ptr(), launches[0][3]
    assert launches == [(2, 1, rows, partials), (1000, 1, rows + 96, partials + 2 * 88), (2, 1, rows)]
    assert not block.has_room_for(1)


def test_a_view_that_is_not_aligned_does_not_get_the_plan_of_one_that_is():
    t = torch.ones(68)
    assert [fused.summary_plan(t[start : start + 64]).variant.vec for start in (0, 1, 4)] == [4, 1, 4]


def test_triton_merges_more_partial_results_than_fit_one_tile(interpreter):
    t = make((130 * 4096,), mean=5, specials=[0.0])[::2]
    reference.check_summary(interpreter.call(interpreted.measure, "summary", (t,))[0], t)
    t = make((2200, 3))
    reference.check_channels(interpreter.call(interpreted.measure, "channels", (t, 1))[0], t, 1)


def test_triton_reaches_elements_beyond_32_bit_offsets(interpreter):
    values, backends = interpreter.call(interpreted.summarize_far_apart, (1 << 30) + 1)
    reference.check_summary(values, torch.arange(48))
    assert backends == {"Triton"}


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("summary", (torch.ones(5, dtype=torch.int64),)),
        ("summary", (torch.ones(16, dtype=torch.bool),)),
        ("summaries", ([torch.ones(8)], 4)),
        ("finite", ([torch.ones(7)], 1)),
        ("squares", ([torch.ones(8).bfloat16()], 8)),
        ("checksums", ([torch.ones(8).double()], 2)),
        ("in_range", (torch.ones(8, 8).bfloat16()[:, ::2], 0, 1)),
        ("compare", (torch.ones(8), torch.ones(8), 0, 0)),
        ("channels", (torch.ones(8, 8).half(), 0)),
    ],
)
def test_triton_takes_over_from_torch_once_it_has_passed_its_trial(interpreter, op, arguments):
    names = interpreter.call(interpreted.backends_until_settled, op, arguments, False)
    assert (names[0], names[-1]) == ("torch (Triton is compiling)", "Triton")


def test_a_triton_kernel_that_gives_wrong_numbers_is_never_used(interpreter):
    names = interpreter.call(interpreted.backends_until_settled, "summary", (torch.ones(8).bfloat16(),), True)
    assert names[-1] == "torch (Triton failed: its summary differs from torch's)"


@pytest.mark.parametrize(
    ("error", "name"),
    [
        (ModuleNotFoundError("No module named 'triton'", name="triton"), "torch (no Triton)"),
        (RuntimeError("Failed to find C compiler."), "torch (Triton failed: Failed to find C compiler.)"),
    ],
)
def test_a_step_does_not_wait_for_triton_and_its_failure_is_named(error, name):
    release = threading.Event()

    def build(*_):
        release.wait(60)
        raise error

    device, launch = gpu.Gpu(torch.device("cpu"), 90, build=build), fused.summary(torch.ones(4))
    assert device.run(launch) == device.run(launch) == (None, gpu.COMPILING)
    release.set()
    while device.run(launch)[1] == gpu.COMPILING:
        time.sleep(0.01)
        gpu.load_waiting_kernels()
    assert device.run(launch) == (None, name)


def test_an_exception_of_the_jobs_signal_handler_is_not_taken_for_a_failure_of_triton(raising_handler):
    device, launch = gpu.Gpu(torch.device("cpu"), 90, None), fused.summary(torch.ones(4))
    device._trusted[launch.variant] = [lambda *_: signal.raise_signal(raising_handler)] * 2
    with pytest.raises(RuntimeError, match="preempted"):
        device.run(launch)
    assert device.kernels_for(launch.variant)


@pytest.mark.parametrize(
    ("name", "fast"), [("NVIDIA H100 80GB HBM3", True), ("NVIDIA H200", True), ("NVIDIA H20", False)]
)
def test_only_gpus_that_are_fast_at_float64_sum_in_it(name, fast):
    assert gpu.Gpu(torch.device("cpu"), 90, None, name).fast_float64 == fast
