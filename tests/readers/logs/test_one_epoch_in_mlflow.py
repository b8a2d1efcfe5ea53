import statistics

import pytest

from harness import rows


def test_the_batches_of_one_epoch_in_mlflow_are_averaged(tmp_path):
    run = tmp_path / "mlruns" / "0" / ("a" * 32)
    (run / "metrics").mkdir(parents=True)
    (run / "meta.yaml").write_text(f"run_id: {run.name}\nrun_uuid: {run.name}\nstatus: 3\n")
    losses = [0.81, 0.71, 0.61, 0.51, 0.41, 0.31, 0.21]
    for name, values in (("loss", losses), ("epoch", [1] * len(losses))):
        lines = [f"{1_700_000_000_000 + 1000 * step} {value} {step}\n" for step, value in enumerate(values)]
        (run / "metrics" / name).write_text("".join(lines))
    (row,) = rows("epochs", tmp_path / "mlruns")
    assert row["value"] == pytest.approx(statistics.fmean(losses))
