import json

from fixtures.file_runs import Folded, icefall_batch, icefall_line, icefall_validation, read
from tmon.sources.paths import open_paths


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_the_latest_launchs_lowest_rank_gives_each_epoch(tmp_path):
    launches = {
        "2024-05-02-09-00-01-0": icefall_batch(2, 0, 2.2)
        + icefall_validation(2, 2.1)
        + icefall_batch(2, 50, 1.5),
        "2024-05-02-09-00-02-1": icefall_batch(2, 50, 1.6),
        "2024-05-01-09-00-00-0": icefall_batch(1, 50, 3.0) + icefall_batch(2, 100, 9.0),
        "2024-05-01-09-00-00-1": icefall_batch(1, 50, 3.1)
        + icefall_line("The sum of a.output is not finite"),
        "2024-05-03-09-00-00": icefall_line("{'print_diagnostics': True}") + icefall_batch(2, 0, 7.0),
    }
    for name, text in launches.items():
        write(tmp_path / f"log/log-train-{name}", text)
    write(tmp_path / "greedy_search/log-decode-epoch-2", "epoch 2 loss 8.0\n")
    run = read(tmp_path)
    assert run.values("loss") == {(1, "train"): 3.0, (1, "valid"): 2.1, (2, "train"): 1.5}
    assert [finding.tensor for finding in run.findings()] == ["a.output"]
    assert run.store.runs() == [str(tmp_path)]


def test_new_files_are_found_and_a_rotated_one_is_not_read_again(tmp_path):
    write(tmp_path / "train.log", "step 1 loss 0.5\nstep 2 loss 9.0\n")
    (source,) = open_paths([str(tmp_path)])
    run = Folded().catch_up(source)
    (tmp_path / "train.log").rename(tmp_path / "train.log.1")
    write(tmp_path / "train.log", "step 2 loss 0.4\n")
    write(tmp_path / "later/eval.csv", "step,val_loss\n2,0.45\n")
    run.add(source.finish())
    assert run.values("loss") == {(1, "train"): 0.5, (2, "train"): 0.4, (2, "valid"): 0.45}
    assert run.store.runs() == [str(tmp_path)]
    source.close()


def test_one_truncated_file_does_not_lose_the_others(tmp_path):
    write(tmp_path / "a.log", "epoch 1 loss 0.5\n")
    write(tmp_path / "b.log", "epoch 2 loss 0.4\n")
    (source,) = open_paths([str(tmp_path)])
    run = Folded().catch_up(source)
    write(tmp_path / "b.log", "epoch 3 loss 0.3\n")
    assert run.catch_up(source).values("loss") == {(1, "train"): 0.5, (3, "train"): 0.3}
    source.close()


def test_a_hugging_face_directory_is_read_from_its_last_checkpoint_alone(tmp_path):
    for step, loss in ((500, 9.0), (1000, 0.5)):
        history = [{"epoch": 1.0, "step": 500, "loss": loss}]
        write(
            tmp_path / f"checkpoint-{step}/trainer_state.json", json.dumps({"log_history": history}, indent=1)
        )
    write(tmp_path / "vocab.json", json.dumps({"loss": 7, "epoch": 8}))
    write(tmp_path / "notes.txt", "nothing here\n")
    write(tmp_path / "core.out", "\0\1\2")
    assert read(tmp_path).values("loss") == {(1, "train"): 0.5}
