"""The rules on speed and memory, on made-up courses of a run."""

import itertools
import math
import random

import pytest

from made_up import status
from tmon.common.memory_limits import available_bytes
from tmon.events import (
    Compiled,
    DeviceMemory,
    Hello,
    Loader,
    MemorySurvey,
    SampledTime,
    StackFrame,
    StackSamples,
    Step,
    Steps,
    Workload,
)
from tmon.feed.request import Setting
from tmon.rules.config import RuleConfig
from tmon.rules.engine import judged_run
from tmon.rules.performance.data_bound import DataBound
from tmon.rules.performance.memory_growth import MemoryGrowth
from tmon.rules.performance.recompiling import Recompiling
from tmon.rules.performance.slowdown import Slowdown
from tmon.rules.ranks.slow_rank import RankSlow

MB = 1_000_000


def judged(rule, steps, facts=(), **settings):
    config = RuleConfig(settings=tuple(Setting(rule.name, name, value) for name, value in settings.items()))
    run = judged_run(config, rules=[rule])
    run.fold([Hello(0, 1, 7, "host", "", "", 0.0, sends_facts=True), *facts, Steps(0, list(steps))])
    run.settle()
    assert not run.judge.failures(), run.findings.of()
    return run.findings.of()


def outcome(findings):
    """`quiet` if nothing was ever raised."""
    if not findings:
        return "quiet"
    (finding,) = findings
    return "cleared" if finding.cleared else finding.severity


def message(findings):
    return findings[0].message


def loading(wait_s, work_s=0.1, workers=0, **settings):
    steps = (Step(step, step, data_s=wait_s(step), loop_s=work_s) for step in range(300))
    return judged(DataBound, steps, [Loader(0, workers, 32, False)], **settings)


@pytest.mark.parametrize(
    ("expected", "wait_s", "options"),
    [
        ("warning", lambda step: 0.05, {}),
        ("warning", lambda step: 0.8 * (step % 8 == 0), {"workers": 8}),
        ("quiet", lambda step: 0.035, {}),
        ("warning", lambda step: 0.035, {"share": 0.2}),
        ("quiet", lambda step: 0.008, {"work_s": 0.001}),
        ("quiet", lambda step: 30.0 * (step % 50 == 0), {}),
        ("cleared", lambda step: 0.2 * (step < 100), {}),
    ],
    ids=[
        "a third",
        "in bursts",
        "a quarter",
        "a lower limit",
        "under 10 ms",
        "a new shard now and then",
        "a cold cache",
    ],
)
def test_data_bound(expected, wait_s, options):
    assert outcome(loading(wait_s, **options)) == expected


def test_data_bound_gives_the_time_to_be_won_and_the_workers_that_would_win_it():
    text = message(loading(lambda step: 0.125, work_s=0.125, workers=2))
    assert "50% of the time. A step takes 250 ms, and would take 125 ms" in text
    assert "2 workers, with 32 cores to run on. Raise num_workers to about 4," in text


def in_epochs(length, start_s, later_s=0.0, workers=2, mended_at=math.inf):
    def row(step):
        is_start = step % length < workers and step < mended_at
        epoch_wait_s = (start_s if step % length == 0 else 0.001) if is_start else None
        data_s = epoch_wait_s or later_s
        return Step(step, step, 0.01 + data_s, data_s=data_s, epoch_wait_s=epoch_wait_s, loop_s=0.01)

    return judged(DataBound, map(row, range(2000)), [Loader(0, workers, 32, False, source="train.py:7")])


@pytest.mark.parametrize(
    ("expected", "length", "start_s", "options"),
    [
        ("warning", 25, 0.25, {}),
        ("warning", 2, 0.25, {}),
        ("quiet", 200, 0.25, {}),
        ("quiet", 5, 0.05, {}),
        ("quiet", 900, 60.0, {}),
        ("cleared", 25, 0.25, {"mended_at": 200}),
    ],
    ids=["short epochs", "a batch for each worker", "long epochs", "quick starts", "two epochs", "mended"],
)
def test_data_bound_as_epochs_start(expected, length, start_s, options):
    assert outcome(in_epochs(length, start_s, **options)) == expected


def test_data_bound_names_the_loader_whose_workers_start_anew_unless_all_its_batches_are_slow():
    (finding,) = in_epochs(25, 0.249)
    assert (
        "50% of the time, as its epochs start. An epoch of 25 steps takes 500 ms, and 250 ms"
        in finding.message
    )
    assert ("persistent_workers=True" in finding.message, finding.source) == (True, "train.py:7")
    assert "Raise num_workers" in message(in_epochs(4, 0.25, later_s=0.2))
    assert "as its epochs start" not in message(in_epochs(2, 0.25, later_s=0.24, workers=1))
    assert "as its epochs start" in message(in_epochs(25, 0.5, later_s=0.012))


@pytest.mark.parametrize(
    ("expected", "sampled_s", "loop_s"),
    [("warning", 0.1, 0.11), ("quiet", 0.01, 0.11), ("quiet", 0.1, 0.005)],
    ids=["it waits", "the loop is slow for another reason", "queued work hides the wait"],
)
def test_data_bound_for_a_thread_that_prefetches(expected, sampled_s, loop_s):
    waits = SampledTime("loop", "prefetch", 50 * sampled_s, line=StackFrame("data.py", 9, "decode"))
    steps = (Step(step, step, data_s=0.0, forward_s=0.1, loop_s=loop_s) for step in range(100))
    findings = judged(DataBound, steps, [StackSamples(0, 50, (waits,))])
    assert outcome(findings) == expected
    assert [finding.source for finding in findings] in ([], ["data.py:9"])


def pacing(
    forward_s,
    steps=1000,
    size=lambda step: 1,
    queued_s=lambda step: 0.0,
    trained=lambda step: 1,
    **conditions,
):
    noise = random.Random(0)
    rows = [
        Step(
            step,
            step,
            forward_s=forward_s(step) * noise.uniform(0.95, 1.05),
            loop_s=0.0,
            input_size=size(step),
        )
        for step in range(steps)
    ]
    facts = []
    for step, queued in enumerate(itertools.accumulate(map(queued_s, range(steps)))):
        if step % 8 == 0:
            now = {name: value(step) for name, value in conditions.items()}
            facts.append(Workload(0, step, 0.0, queued, 0, trained(step), **now))
    return judged(Slowdown, rows, facts)


def doubles(step):
    return 0.1 * (1 + (step >= 300))


@pytest.mark.parametrize(
    ("expected", "forward_s", "options"),
    [
        ("warning", doubles, {}),
        ("warning", lambda step: 0.1 + 0.06 * (step >= 300), {}),
        ("warning", lambda step: 0.1 + step * 2e-4, {}),
        ("warning", lambda step: 0.1 if 600 < step < 900 else 0.3, {}),
        ("quiet", lambda step: 0.1 + 0.03 * (step >= 300), {}),
        ("quiet", lambda step: 0.01 if step < 10 else 0.1, {}),
        ("quiet", lambda step: 0.1 + 1 / (1 + step), {}),
        ("quiet", lambda step: 0.1 + 60 * (step > 200 and step % 7 == 0), {}),
        ("quiet", lambda step: 0.1 + (300 < step < 315), {}),
        ("quiet", lambda step: 0.3 - 0.005 * (step % 50), {}),
        ("quiet", lambda step: 0.001 * (1 + 2 * (step >= 300)), {"steps": 5000}),
        ("quiet", doubles, {"steps": 400, "queued_s": lambda step: doubles(step) - 0.1}),
        ("warning", doubles, {"queued_s": lambda step: doubles(step) - 0.1}),
        ("info", doubles, {"size": lambda step: 1 + (step >= 300)}),
        ("info", doubles, {"trained": lambda step: 2 + 60 * (step >= 300)}),
        ("warning", doubles, {"trained": lambda step: 2 + 60 * (step >= 30)}),
        ("cleared", lambda step: 0.1 * (1 + (300 < step < 500)), {}),
    ],
    ids=[
        *(
            "doubles",
            "rises by 60%",
            "creeps",
            "falls back after a slow start",
            "rises by 30%",
            "a quick warm-up",
        ),
        *("a slow warm-up", "validation and checkpoints", "a spell", "batches sorted by length", "2 ms more"),
        *("a host that is busy for a while", "a host that stays busy", "larger batches"),
        *("layers are unfrozen", "layers were unfrozen long before", "recovers"),
    ],
)
def test_slowdown(expected, forward_s, options):
    assert outcome(pacing(forward_s, **options)) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"queued_s": lambda step: 0.4 * (doubles(step) - 0.1)},
        {"busy_share": lambda step: 1.0, "others_share": lambda step: 0.5 if step >= 300 else 0.0},
    ],
    ids=["the training thread waits for a core", "its helpers do"],
)
def test_a_slowdown_on_a_loaded_host_blames_the_host(options):
    text = message(pacing(doubles, **options))
    assert "The host is busy" in text
    assert "Look for" not in text
    assert "host" not in message(pacing(doubles, busy_share=lambda step: 1.0, others_share=lambda step: 0.5))


def test_steps_that_a_viewer_slows_by_sampling_each_are_no_slowdown():
    assert outcome(pacing(doubles, forced=lambda step: step >= 300)) == "quiet"


def compiling(steps, each=1):
    reason = "size mismatch at index 1"
    facts = [Compiled(0, "forward", "net.py", 7, (step - 0.5,) * each, 2.0, reason) for step in sorted(steps)]
    return judged(Recompiling, (Step(step, step) for step in range(500)), facts)


def test_recompiling_counts_steps_and_clears_when_the_compiler_settles():
    assert outcome(compiling({0, 1, 200, 201, 400}, each=32)) == "quiet"
    assert outcome(compiling(range(12))) == "cleared"
    findings = compiling(range(0, 500, 40))
    assert outcome(findings) == "warning"
    assert "on 13 steps since step 0, which has taken 26 s" in message(findings)
    assert "dynamic=True" in message(findings)


def test_a_compiler_that_kept_compiling_and_then_gave_up_is_said_to_have_given_up():
    facts = [Compiled(0, "forward", "net.py", 7, (step - 0.5,), gave_up=step == 8) for step in range(9)]
    findings = judged(Recompiling, (Step(step, step) for step in (*range(9), 10_000)), facts)
    assert outcome(findings) == "warning"
    assert "has given up on forward" in message(findings)


def growing(nbytes, steps=1500, size=lambda step: 1):
    noise = random.Random(0)
    held = [int(2000 * MB + nbytes(step) + noise.uniform(0, 3 * MB)) for step in range(steps)]
    rows = (Step(step, step * 2.0, held_bytes=held[step], input_size=size(step)) for step in range(steps))
    surveys = [MemorySurvey(0, step, held[step], 7200 * MB) for step in range(0, steps, 25)]
    return judged(MemoryGrowth, rows, surveys)


@pytest.mark.parametrize(
    ("expected", "nbytes", "options"),
    [
        ("warning", lambda step: step * MB, {"steps": 230}),
        ("warning", lambda step: step * 10_000, {"steps": 16_000}),
        ("warning", lambda step: step // 50 * 30 * MB, {"steps": 600}),
        ("warning", lambda step: step * MB + 900 * MB * (step % 40 < 9), {}),
        ("warning", lambda step: max(0, step - 1000) * MB, {}),
        ("quiet", lambda step: step * 50_000, {}),
        ("quiet", lambda step: min(step, 150) * 5 * MB, {}),
        ("quiet", lambda step: 2000 * MB * (1 - math.exp(-step / 100)), {}),
        ("quiet", lambda step: 500 * MB * (step > 300), {}),
        ("quiet", lambda step: step % 120 * 5 * MB, {}),
        ("quiet", lambda step: step * MB, {"size": lambda step: 100 + step, "steps": 600}),
        ("cleared", lambda step: min(step, 400) * MB, {"steps": 600}),
        ("cleared", lambda step: step % 400 * MB, {}),
    ],
    ids=[
        *(
            "a leak",
            "a slow leak",
            "a leak in each epoch",
            "a leak under spikes",
            "a late leak",
            "under 100 MB",
        ),
        *(
            "a cache that fills",
            "a cache that fills ever more slowly",
            "one jump",
            "freed in each short epoch",
        ),
        *("longer batches", "a cache that fills for long", "freed in each long epoch"),
    ],
)
def test_memory_growth(expected, nbytes, options):
    assert outcome(growing(nbytes, **options)) == expected


def test_memory_growth_gives_the_rate_and_the_time_left():
    assert "at 20 MB a step. At this rate it runs out in about 12 min." in message(
        growing(lambda n: n * 20 * MB)
    )


def test_a_leak_on_one_of_several_devices_names_it_and_goes_by_its_room():
    def survey(step):
        leaking = 1000 * MB + step * MB
        devices = (
            DeviceMemory("cuda:0", 7900 * MB, 7900 * MB, 8000 * MB),
            DeviceMemory("cuda:1", leaking, leaking, 8000 * MB),
        )
        return MemorySurvey(0, step, None, None, devices)

    rows = (Step(step, step * 60.0, device_memory_bytes=(8900 + step) * MB) for step in range(230))
    assert "cuda:1 runs out in about 4 days 17 h" in message(
        judged(MemoryGrowth, rows, map(survey, (50, 100)))
    )


@pytest.mark.parametrize(
    ("group", "mount", "folder", "files"),
    [
        ("0::/slurm/job/step", "/ {} rw - cgroup2 none rw", "slurm/job", ("max", "current", "inactive_file")),
        (
            "4:memory:/docker/unseen",
            "/docker/unseen {} rw - cgroup none rw,memory",
            "",
            ("limit_in_bytes", "usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_the_room_that_is_left_is_the_least_of_the_hosts_and_the_control_groups(
    tmp_path, group, mount, folder, files
):
    proc = tmp_path / "proc"
    (proc / "self").mkdir(parents=True)
    (proc / "7").mkdir()
    (proc / "meminfo").write_text("MemTotal: 900 kB\nMemAvailable:   500 kB\nSwapFree: 90 kB\n")
    assert available_bytes(7, proc) == 512_000
    (proc / "7/cgroup").write_text(f"3:cpu:/\n{group}\n")
    (proc / "self/mountinfo").write_text(f"2 1 0:2 {mount.format(tmp_path / 'cgroup')}\n")
    (limits := tmp_path / "cgroup" / folder).mkdir(parents=True)
    (limits / f"memory.{files[0]}").write_text("10000\n")
    (limits / f"memory.{files[1]}").write_text("9000\n")
    (limits / "memory.stat").write_text(f"anon 6000\n{files[2]} 3000\n")
    assert available_bytes(7, proc) == 4000


def slow_of(*ranks):
    """Each rank is its data, the rest before forward, forward and optimizer, or a function of the step to those."""
    run = judged_run(rules=[RankSlow])
    for number, times in enumerate(ranks):
        for step in range(32):
            data_s, other_s, forward_s, optimizer_s = times(step) if callable(times) else times
            before = {"before_forward_s": data_s + other_s, "before_backward_s": data_s + other_s + forward_s}
            row = Step(step, step, 0.5, loss=1.0, data_s=data_s, optimizer_s=optimizer_s, **before)
            run.fold([Steps(number, [row]), status(number)])
    return [finding.variant for finding in run.findings.of()]


def test_rank_slow_blames_the_rank_that_the_others_wait_for():
    usual = 0, 0, 0.1, 0.02
    assert slow_of(usual, usual, (0, 0, 0.16, 0.032)) == ["2"], "a throttled device"
    assert slow_of((0, 0, 0.3, 0.02), (0, 0.2, 0.1, 0.02)) == ["1"], "the other waits in forward"
    assert slow_of((0, 0, 0.3, 0.02), (0, 0, 0.1, 0.22)) == ["1"], "a slow update"
    assert slow_of(usual, lambda step: (0.8 * (step % 4 == 0), 0, 0.1, 0.02)) == ["1"], "workers in bursts"
    assert slow_of(usual, (0, 0, 0.12, 0.02)) == []
    assert slow_of(lambda step: (0, 9.0 * (step % 5 == 0), 0.1, 0.02), usual) == [], (
        "rank 0 saves checkpoints"
    )
