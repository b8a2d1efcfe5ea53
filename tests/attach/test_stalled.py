"""The rule `stalled` on real jobs. The quick tests shorten its patience, in the job and in the viewer."""

import contextlib
import time

import pytest

from harness import JOBS, marked_line, wait_for
from tmon.request import Request
from tmon.run import Run
from tmon.sources.live import LiveJob
from tmon.stacks import pauses
from tmon.tables.stacks import stalled_lines

SCRIPT = JOBS / "pauses.py"
PATIENCE_S = 3.0
HEALTHY = [
    *("many_passes", "one_long_score", "evaluate"),
    *("pickles", "save_checkpoint", "writes", "compiles", "between_cells"),
    *("rank_0_saves", "rank_0_scores"),
]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(pauses, "PATIENCE_S", PATIENCE_S)


def start(jobs, case, patience_s=PATIENCE_S, **options):
    return jobs.fork(SCRIPT, case, patience_s, 2 if "rank" in case else 1, **options)


class Viewer:
    """Attaches to a job once it has paused."""

    def __init__(self, job):
        wait_for((job.folder / "paused").exists)
        self.job, self.run, self.source = job, Run(), LiveJob(job.pid, Request())
        self.warnings = set()

    def poll(self):
        self.run.fold(self.source.poll())
        self.warnings |= {f.message for f in self.run.findings.of() if f.severity != "info"}
        time.sleep(0.02)
        return self.run.findings.of()

    def stall(self, severity="warning"):
        return next((f for f in self.poll() if (f.rule, f.severity) == ("stalled", severity)), None)

    def release(self):
        (self.job.folder / "go").touch()


@pytest.fixture
def view():
    with contextlib.ExitStack() as cleanup:

        def attach(job):
            viewer = Viewer(job)
            cleanup.callback(viewer.source.close)
            return viewer

        yield attach


@pytest.mark.parametrize("watched", [True, False], ids=["watched", "stuck-before-the-attach"])
def test_a_stuck_job_is_warned_of_at_its_line_and_that_becomes_info_when_it_goes_on(
    jobs, view, impatient, watched
):
    lines = {case: case for case in ("on_a_queue", "in_c_code", "holding_the_gil", "in_a_worker", "one_rank")}
    lines |= {"one_rank_with_the_gil": "holding_the_gil"}
    if watched:
        lines |= {case: case for case in ("after_a_look_at_the_model", "train_and_evaluate")}
    started = {case: start(jobs, case, record=watched) for case in lines}
    viewers = {case: view(job) for case, job in started.items()}
    for case, viewer in viewers.items():

        def found(viewer=viewer, case=case):
            for other in viewers.values():
                other.run.fold(other.source.poll())
            stall = viewer.stall()
            return stall if stall and stall.source == marked_line(SCRIPT, lines[case]) else None

        stall = wait_for(found)
        assert stall.rank == ("rank" in case), case
        assert ("not where the others are" in stall.message) == ("rank" in case), stall.message
        assert [f.rule for f in viewer.poll() if f.severity != "info"] == ["stalled"]
        assert any(
            text.endswith(stall.source) for text, tone in stalled_lines(viewer.run) if tone == "warning"
        )
        if watched and "gil" not in case:
            assert stall.step == 4
    for viewer in viewers.values():
        viewer.release()
    for case, viewer in viewers.items():
        viewer.job.wait()
        if watched:
            assert "went on" in wait_for(lambda viewer=viewer: viewer.stall("info")).message, case
            assert stalled_lines(viewer.run) == []
