"""Journeys through a recorded run of a wrapped model: Llama with LoRA, under Trainer."""

import dataclasses
import gzip

import pytest

from harness import ROOT, drain, rows, tmon
from tmon.events import Ended, Hello, Link, Load, Steps
from tmon.readers.recordings.source import Recording
from tmon_tui.glossary import explain

FOLDER = ROOT / "tests" / "fixtures" / "lora"


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    (folder / "rank0.jsonl").write_bytes(gzip.decompress((FOLDER / "recording.jsonl.gz").read_bytes()))
    return folder


@pytest.fixture
def events(recording, look_at, monkeypatch):
    """What a viewer had received shortly before the end."""
    monkeypatch.chdir(recording)
    received = [event for event in drain(Recording(".", until=200)) if not isinstance(event, Ended)]
    monkeypatch.chdir(FOLDER)
    return [Link(4121, "injected"), Load(98.0, 581_000_000), *received]


@pytest.mark.asyncio
async def test_from_a_slow_job_to_its_line(look_at, events):
    async with look_at(events=events) as user:
        user.sees("1-overview")
        await user.press("6")
        user.sees("2-time")
        await user.press("s", "s", "s", "s")
        user.sees("3-slowest")
        await user.press("2")
        user.sees("4-violations")
        await user.press("enter", "enter")
        assert "time.sleep(self.pause_s)" in user.selected


@pytest.mark.asyncio
async def test_to_the_layer_that_drifts(look_at, events):
    async with look_at(events=events) as user:
        await user.press("3")
        user.sees("1-tensors")
        await user.press("slash", *"lora_ param_value", "enter")
        user.sees("2-adapters")
        await user.press("j", "c")
        user.sees("3-compared")
        await user.press("escape", "v")
        user.sees("4-heat-map")
        await user.press("v")
        user.sees("5-over-time")
        await user.press("enter")
        assert ".layers.7." in user.session.job.request.selected


@pytest.mark.asyncio
async def test_wide(look_at, events):
    async with look_at(events=events, size=(160, 45)) as user:
        user.sees("overview")
        await user.press("6")
        user.sees("time")
        await user.press("1")
        await user.resize(122, 39)
        user.sees_in_colour("picture")


@pytest.mark.asyncio
async def test_the_rank_that_holds_the_others_up(look_at, events):
    def waiting_in_backward(step):
        if step.data_s is None or step.backward_s is None:
            return step
        return step._replace(data_s=0.0, backward_s=step.backward_s + step.data_s)

    others = [
        dataclasses.replace(event, rank=rank)
        if isinstance(event, Hello)
        else Steps(rank, list(map(waiting_in_backward, event.steps)))
        for rank in (1, 2)
        for event in events
        if isinstance(event, Hello | Steps)
    ]
    async with look_at(events=[*events, *others]) as user:
        await user.press("6")
        user.sees("time")


@pytest.mark.asyncio
async def test_help_explains_every_column(look_at, events):
    async with look_at(events=events, size=(240, 30)) as user:
        for keys in ("2", "3", "3c", "5", "6"):
            await user.press(*keys)
            columns = user.viewer.page.view.columns
            assert [column.title for column in columns if column.title and not explain(column)] == []
        await user.press("question_mark")
        assert "Forward and backward, without the modules inside it" in user.text


def test_the_profile_of_a_recording_has_whole_names_in_json_and_a_tree_as_text(recording):
    costs = {row["module"]: row for row in rows("profile", recording)}
    adapter = costs["base_model.model.model.layers.7.self_attn.q_proj.lora_A.default"]
    assert (adapter["parameters"], adapter["trainable"], adapter["output_bytes"]) == (
        1024,
        1024,
        8 * 48 * 8 * 4,
    )
    assert costs["<top-level>"]["share"] == 1
    lines = tmon("profile", recording).stdout.splitlines()
    assert lines[0].startswith("A step takes")
    assert lines[4].startswith("LlamaForCausalLM ")
    assert "There is no module profile of rank 3" in tmon("profile", recording, "--rank", 3, code=2).stderr


def test_importance_starts_with_what_tells_modules_apart(recording):
    shares = [line.split()[0] for line in tmon("importance", recording).stdout.splitlines()[1:]]
    assert shares
    assert "100%" not in shares
