import os
import subprocess
import sys

from fixtures.file_runs import Folded
from tmon.sources.base import drain
from tmon.sources.job_logs import JobLogs

JOB = """
import os, sys
files = [open("metrics.csv", "a"), open("weights.pt", "wb"), open("rank0.jsonl", "w"), open("other.log")]
files[0].write("epoch,val_loss\\n1,0.6\\n")
files[1].write(b"\\0epoch 5 loss 5.0\\n")
files[2].write('{"format": "tmon-recording"}\\n{"epoch": 6, "loss": 6.0}\\n')
fifo = os.open("fifo", os.O_RDWR)
print("epoch 1 loss 0.5")
for file in (*files[:3], sys.stdout):
    file.flush()
print("ready", file=sys.stderr, flush=True)
sys.stdin.readline()
print("epoch 2 loss 0.4")
"""


def test_only_the_logs_that_a_job_writes_are_followed_and_they_outlast_it(tmp_path):
    (tmp_path / "other.log").write_text("epoch 7 loss 7.0\n")
    os.mkfifo(tmp_path / "fifo")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        open(tmp_path / "nohup.out", "w") as output,
        subprocess.Popen([sys.executable, "-c", JOB], cwd=tmp_path, stdout=output, **pipes) as job,
    ):
        assert job.stderr.readline() == b"ready\n"
        source = JobLogs(lambda: [job.pid], "job")
        run = Folded().catch_up(source)
        assert sorted(map(os.path.basename, source.paths)) == ["metrics.csv", "nohup.out"]
    run.add(drain(source))
    source.close()
    assert run.values("loss") == {(1, "train"): 0.5, (1, "valid"): 0.6, (2, "train"): 0.4}
    assert (run.store.runs(), run.notes) == (["job"], {})
