"""The examples of a step, against each job's own account of them."""

import csv
import dataclasses
import io
import json
import statistics
import sys
import types

import pytest
import torch

from harness import JOBS, TMON, drain, rows, serious, tmon, wait_for
from tmon.alerts import Alerts
from tmon.events import Detail, Examples
from tmon.feed.privacy import without_content
from tmon.feed.verdict import VerdictReader
from tmon.probe.job.token_inputs import TokenInputs
from tmon.probe.job.tokenizer import SpecialTokens, Tokenizer
from tmon.probe.tasks.batch.rewards import Completion, reward_of
from tmon.probe.tasks.batch.row_losses import targets_in_output
from tmon.readers.recordings.source import Recording
from tmon.rules.engine import judged_run
from unharmed.comparison import WAYS, differences, outcome_of

pytestmark = pytest.mark.long
SPIKE_STEP = 60
WORDS = ["<pad>", "<s>", "</s>", "=cmd", "[bold]", "\x1b[2J", "secret", *(f"word{n}" for n in range(13))]
# With so small a budget, nearly all steps are only logged.
LOGGED = {"budget_pct": 0.001}


def truth(job):
    return [
        json.loads(line) for line in (job.folder / "truth.jsonl").read_text().splitlines(True) if "\n" in line
    ]


def words(ids):
    return " ".join(WORDS[token] for token in ids)


def assert_chats(shown, told, decode=words):
    assert [(row["micro_batch"], row["row"]) for row in shown] == [
        (at // 4, at % 4) for at in range(len(told))
    ]
    for row, own in zip(shown, told):
        assert (row["text"], row["trained_text"]) == (decode(own["ids"]), decode(own["targets"]))
        assert (row["tokens"], row["trained_tokens"]) == (len(own["ids"]), len(own["targets"]))
        assert row["padding"] == 18 - len(own["ids"])
        assert row["loss"] == pytest.approx(statistics.fmean(own["losses"]), abs=1e-5)


def assert_counts(shown, told, knows_targets=True):
    for row in shown:
        own = told[row["step"]]
        assert row["tokens"] == sum(len(each["ids"]) for each in own)
        assert row["trained_tokens"] == (sum(len(each["targets"]) for each in own) if knows_targets else None)


@pytest.mark.parametrize("case", ["chats", "shifted-labels", "masked-by-hand", "gathered", "no-mask"])
def test_rows_and_counts_are_the_jobs_own_however_its_loss_is_written(jobs, case):
    job = jobs.recorded("batches.py", case, 60, keep_batches=True, **LOGGED)
    shown = rows("batch", job.recording)
    assert_chats(shown, truth(job)[shown[0]["step"]])
    steps = rows("steps", job.recording)
    assert len(steps) == 60
    assert_counts(steps, truth(job), knows_targets=case not in ("masked-by-hand", "gathered"))


@pytest.mark.parametrize("case", ["hidden-loss", pytest.param("compiled", marks=pytest.mark.slow)])
def test_labels_and_logits_stand_in_where_the_graph_hides_the_loss(jobs, case):
    job = jobs.recorded("batches.py", case, 19, keep_batches=True, **LOGGED)
    shown = rows("batch", job.recording)
    assert_chats(shown, truth(job)[shown[0]["step"]])
    assert_counts(rows("steps", job.recording), truth(job))


@pytest.mark.slow
def test_a_hidden_loss_is_worked_out_for_one_step_after_an_attach_in_a_forward_pass(jobs):
    job = jobs.live("slow-hidden-loss", "batches.py", pause=0)
    shown = rows("batch", job.pid)
    texts = [row["text"] for row in shown]  # Its steps are counted from the attach.
    (told,) = [step for step in truth(job.steps()) if [words(each["ids"]) for each in step] == texts]
    assert_chats(shown, told)


@pytest.mark.parametrize(
    ("case", "way"),
    [
        ("hidden-loss", "every"),
        ("autocast", "every"),
        ("saved-by-hooks", "small-budget"),
        ("rewarded", "every"),
        ("images", "record"),
        pytest.param("compiled", "every", marks=pytest.mark.slow),
    ],
)
def test_reading_examples_leaves_the_job_as_it_is(jobs, case, way):
    alone = outcome_of(jobs.fork("batches.py", case, "--steps", 22), 240)
    watched = jobs.fork("batches.py", case, "--steps", 22, request=WAYS[way].request, record=True)
    assert alone.code == 0
    assert differences(alone, outcome_of(watched, 240)) == []
    assert rows("batch", watched.recording)


def test_the_losses_of_a_large_vocabulary_are_worked_out_a_few_positions_at_a_time():
    logits = torch.randn(1, 1, 150_000).expand(2, 80, -1).bfloat16()
    labels = torch.randint(150_000, (2, 80))
    model = types.SimpleNamespace(shifts_labels=True, is_encoder_decoder=False, special=SpecialTokens())
    inputs = TokenInputs(labels, None, labels, None, None, False, False)
    with torch.profiler.profile(profile_memory=True) as profile:
        targets = targets_in_output(model, inputs, {"logits": logits}, reads_logits=True)
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 16 << 20
    assert targets.losses.allclose(-logits[0, 0].float().log_softmax(0)[labels[:, 1:]])


def test_without_a_tokenizer_the_text_is_ids_and_any_recorded_step_can_be_chosen(jobs):
    job = jobs.recorded("batches.py", "no-tokenizer", 6, keep_batches=True, every=1)
    assert_chats(
        rows("batch", job.recording, "--step", 3), truth(job)[3], lambda ids: " ".join(map(str, ids))
    )
    assert rows("batch", job.recording)[0]["step"] == 5
    assert "no batch of step 9" in tmon("batch", job.recording, "--step", 9, code=2).stderr


def test_a_running_job_shows_its_text_and_a_viewers_recording_holds_none(jobs, tmp_path):
    job = jobs.live("chats", "batches.py")
    shown = rows("batch", job.pid, "--record", tmp_path / "viewed")
    steps = rows("steps", job.pid, "--steps", 3)
    job.finish()
    assert any(_matches(shown, told) for told in truth(job))
    assert len(steps) == 3
    assert all(row["tokens"] == row["trained_tokens"] + 24 for row in steps)
    kept = rows("batch", tmp_path / "viewed")
    assert kept == [row | {"text": None, "trained_text": None} for row in shown]
    assert b"secret" not in everything_in(tmp_path / "viewed")


def _matches(shown, told):
    return [row["text"] for row in shown] == [words(own["ids"]) for own in told]


def everything_in(recording):
    return b"".join(repr(event).encode() for event in drain(Recording(str(recording))))


def test_time_first_tokens_are_shown_as_the_texts_that_they_are(jobs):
    job = jobs.recorded("batches.py", "time-first", 3, keep_batches=True, every=1)
    for step in (0, 2):
        shown = [(row["text"], row["trained_text"]) for row in rows("batch", job.recording, "--step", step)]
        told = [
            tuple(" ".join(map(str, own[name])) for name in ("ids", "targets")) for own in truth(job)[step]
        ]
        assert shown == told


def test_completions_have_their_rewards(jobs):
    job = jobs.recorded("batches.py", "rewarded", 3, keep_batches=True)
    shown = rows("batch", job.recording)
    told = truth(job)[shown[0]["step"]]
    assert [{"text": row["trained_text"], "reward": row["reward"]} for row in shown] == told
    assert sum(row["advantage"] for row in shown) == pytest.approx(0, abs=1e-6)


def test_images_have_a_thumbnail_a_range_and_a_label_and_no_tokens(jobs):
    job = jobs.recorded("batches.py", "images", 3, keep_batches=True)
    shown = rows("batch", job.recording)
    for row, own in zip(shown, truth(job)[shown[0]["step"]], strict=True):
        (pixels,) = row["inputs"]
        assert (row["label"], pixels["shape"], pixels["max"]) == (own["label"], [3, 96, 96], own["max"])
        assert row["loss"] == pytest.approx(own["loss"])
    batch = next(event for event in drain(Recording(str(job.recording))) if isinstance(event, Examples))
    thumbnail = batch.examples[0].inputs[0].thumbnail
    assert (thumbnail.width, len(thumbnail.pixels)) == (32, 32 * 32 * 3)
    assert max(thumbnail.pixels[:48]) < 64 < 192 < min(thumbnail.pixels[48:96])
    assert {(row["tokens"], row["trained_tokens"]) for row in rows("steps", job.recording)} == {(None, None)}


def worst_example(finding, job):
    worst = finding["examples"][0]
    assert (worst["step"], worst["micro_batch"], worst["row"]) == (SPIKE_STEP, 1, 2)
    assert worst["loss"] == pytest.approx(statistics.fmean(truth(job)[SPIKE_STEP][6]["losses"]))
    return worst


def spike_in(findings):
    return next(row for row in findings if row["rule"] == "loss_spike")


@pytest.mark.slow
def test_a_spike_names_its_row_and_no_text_reaches_a_recording_or_an_alert(jobs):
    options = "--record", "recording", "--every", 1, "--on-finding", "cat >> alerts"
    script = sys.executable, JOBS / "batches.py", "chats", "--steps", SPIKE_STEP + 5
    job = jobs.spawn(*TMON, "run", *options, "--", *script).wait()
    alerts = job.folder / "alerts"
    wait_for(lambda: alerts.exists() and "loss_spike" in alerts.read_text(), 60)
    assert worst_example(spike_in(serious(job.recording)), job)["text"] is None
    listeners = wait_for(lambda: list(job.recording.glob("listener-*")))
    stored = wait_for(
        lambda: [
            each
            for each in VerdictReader().changes(listeners[0].read_bytes())
            if getattr(each, "examples", ())
        ]
    )
    assert "secret" not in alerts.read_text() + repr(stored)
    assert b"secret" not in everything_in(job.recording)


def test_with_keep_batches_a_spike_has_its_text_which_stays_text(jobs, tmp_path):
    job = jobs.recorded("batches.py", "chats", SPIKE_STEP + 5, every=1, keep_batches=True)
    worst = worst_example(spike_in(serious(job.recording)), job)
    assert worst["text"] == words(truth(job)[SPIKE_STEP][6]["ids"])
    printed = tmon("batch", job.recording, "--step", SPIKE_STEP, "--format", "csv").stdout
    assert list(csv.DictReader(io.StringIO(printed)))[6]["trained_text"].startswith("'=cmd [bold] \\x1b[2J")
    run = judged_run()
    run.fold(drain(Recording(str(job.recording))))
    run.settle()
    for keeps in (False, True):
        alerts = Alerts(f"cat >> {tmp_path / str(keeps)}", keep_batches=keeps)
        alerts.look(run)
        alerts.close()
        told = spike_in(map(json.loads, (tmp_path / str(keeps)).read_text().splitlines()))
        assert worst_example(told, job)["text"] == (worst["text"] if keeps else None)


def test_a_spike_on_a_logged_step_has_its_row_and_its_counts(jobs):
    """The loss passes the limit only in the second micro-batch, so the first has been logged."""
    job = jobs.recorded("batches.py", "chats", SPIKE_STEP + 5, loss_limit=15, keep_batches=True, **LOGGED)
    worst = worst_example(spike_in(serious(job.recording)), job)
    assert worst["text"] == words(truth(job)[SPIKE_STEP][6]["ids"])
    assert_counts(rows("steps", job.recording), truth(job))


def test_a_character_of_several_tokens_is_shown_whole():
    class Bytes(Tokenizer):
        def decode(self, ids):
            return bytes(ids).decode(errors="replace")

    assert Bytes(None).pieces(list("a猫 b".encode())) == ["a", "", "", "猫", " ", "b"]


def test_a_shuffled_completion_gets_its_own_reward_or_none():
    scored = [Completion("yes", 1.0, 0.0), Completion("yes, no", 0.0, 0.0), Completion("no", 5.0, 0.7)]
    found = [reward_of(scored, *row) for row in [(0.7, "?"), (0.0, "yes</s>"), (0.0, "yes, no"), (0.0, "?")]]
    assert found == [5.0, 1.0, 0.0, None]


def test_the_raw_values_of_an_input_are_private_too():
    ids = Detail(0, 1, "<top-level>.input[input_ids]", [], None, {}, 0, [5.0, 6.0])
    weights = dataclasses.replace(ids, name="layers.0.input_layernorm.weight.param_value")
    assert (without_content(ids).values, without_content(weights)) == ([], weights)


@pytest.mark.parametrize(
    ("case", "request_", "rule"), [("outlier", {"every": 1}, "loss_spike"), ("nan", LOGGED, "non_finite")]
)
def test_the_row_behind_a_spike_or_a_nan_is_found_in_a_large_batch(jobs, case, request_, rule):
    job = jobs.recorded("batches.py", case, SPIKE_STEP + 20, **request_)
    finding = next(row for row in serious(job.recording) if row["rule"] == rule)
    worst = finding["examples"][0]
    assert (worst["step"], worst["row"]) == (SPIKE_STEP, 277)
    assert worst["loss"] == "nan" if case == "nan" else worst["loss"] > 100
    assert (worst["inputs"][0]["non_finite"], worst["inputs"][0]["max"]) == (int(case == "nan"), None)
