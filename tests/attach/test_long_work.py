import signal

import psutil

from harness import TMON, rows, wait_for


def test_a_job_goes_on_once_the_viewer_that_asked_for_hours_of_diagnostics_is_interrupted(jobs):
    job = jobs.live("fit", script="huge_output.py")
    viewer = jobs.spawn(*TMON, "diagnostics", job.pid)
    wait_for(lambda: any(row["file"].endswith("icefall/diagnostics.py") for row in rows("stack", job.pid)))
    psutil.Process(viewer.pid).send_signal(signal.SIGINT)
    job.steps(20).finish()
