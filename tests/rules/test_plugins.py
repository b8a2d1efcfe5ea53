"""What a user can add and change: settings, rules and trainer profiles."""

import json
import re
import subprocess
import sys

import pytest

import tmon as package
from harness import ENVIRONMENT, ROOT, rows, tmon
from tmon_tui.cli import main

RULE, PROFILE = (
    re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]
    for page in ("write-a-rule.md", "reference/rules.md")
)


def written(path, text):
    path.write_text(text)
    return path


def log(folder, column, values):
    lines = "".join(f"{step},{value}\n" for step, value in enumerate(values, 1))
    return written(folder / "metrics.csv", f"step,{column}\n{lines}")


def test_the_manuals_rule_judges_a_log_and_takes_its_setting(tmp_path):
    plugin = written(tmp_path / "mine.py", RULE)
    source = log(tmp_path, "loss", [9, 12, 3, 14])
    (found,) = rows("violations", source, "--plugin", plugin)
    assert (found["rule"], found["step"], found["last_step"]) == ("high_loss", 2, 4)
    assert (found["seen"], found["source"]) == ("The loss is 14.", f"{source}:3")
    settings = written(tmp_path / "rules.toml", "[settings.high_loss]\nlimit = 13")
    assert [each["step"] for each in package.open(source, rules=settings, plugin=plugin).findings()] == [4]


def test_the_manuals_rule_judges_a_recorded_job(jobs, tmp_path):
    plugin = written(tmp_path / "mine.py", RULE)
    settings = written(tmp_path / "rules.toml", "[settings.high_loss]\nlimit = 0")
    recording = jobs.recorded("styles.py", "plain", 5).recording
    found = rows("violations", recording, "--plugin", plugin, "--rules", settings)
    assert [(each["step"], each["last_step"]) for each in found if each["rule"] == "high_loss"] == [(0, 4)]


def test_a_setting_moves_a_built_in_threshold(tmp_path):
    source = log(tmp_path, "grad_norm", [7 if at == 80 else 1 + at % 3 / 10 for at in range(100)])
    settings = written(tmp_path / "rules.toml", "[settings.grad_spike]\nfactor = 5")
    assert rows("violations", source) == []
    assert [(each["rule"], each["step"]) for each in rows("violations", source, "--rules", settings)] == [
        ("grad_spike", 81)
    ]


def test_every_rule_is_listed_once_with_the_settings_in_force(tmp_path):
    plugin = written(tmp_path / "mine.py", RULE)
    settings = written(tmp_path / "rules.toml", "[settings.grad_spike]\nfactor = 5")
    listed = rows("rules", "--plugin", plugin, "--rules", settings)
    by_name = {each["rule"]: each for each in listed}
    assert len(by_name) == len(listed)
    assert all(each["description"].endswith(".") for each in listed)
    assert by_name["grad_spike"]["settings"] == {"factor": 5}
    assert by_name["high_loss"] == {
        "rule": "high_loss",
        "severity": "warning",
        "description": "The loss is above a limit.",
        "settings": {"limit": 10},
    }


def test_the_manuals_profile_reads_a_log(tmp_path):
    plugin = written(tmp_path / "mine.py", f"import tmon\n{PROFILE}")
    source = written(tmp_path / "train.log", "acme T1 2.5\nacme T2 2.0\nacme V2 2.25\n")
    values = {
        (each["step"], each["split"], each["value"]) for each in rows("epochs", source, "--plugin", plugin)
    }
    assert values == {(1, "train", 2.5), (2, "train", 2.0), (2, "valid", 2.25)}
    assert main(["epochs", str(source)]) == 2


def test_an_installed_package_offers_its_rules(tmp_path):
    written(tmp_path / "acme_rules.py", f"print('loading')\n{RULE}")
    info = tmp_path / "acme-1.0.dist-info"
    info.mkdir()
    written(info / "METADATA", "Name: acme\nVersion: 1.0\n")
    written(info / "entry_points.txt", "[tmon.plugins]\nacme = acme_rules\n")
    environment = {**ENVIRONMENT, "PYTHONPATH": f"{ENVIRONMENT['PYTHONPATH']}:{tmp_path}"}
    listed = json.loads(tmon("rules", "--format", "json", env=environment).stdout)
    assert "high_loss" in [each["rule"] for each in listed]


def test_a_rule_that_raises_fails_the_check_and_hides_no_other_finding(tmp_path, capsys):
    plugin = written(tmp_path / "mine.py", RULE.replace("step.loss is not None", "step.los"))
    source = log(tmp_path, "loss", [1, 1, 1])
    assert main(["violations", str(source), "--plugin", str(plugin), "--check"]) == 2
    assert "high_loss failed at step 1 (mine.py:12: AttributeError" in capsys.readouterr().out
    assert (
        main(["violations", str(log(tmp_path, "loss", [1, "nan"])), "--plugin", str(plugin), "--check"]) == 1
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("def f(:", "SyntaxError"),
        ("\nimport nothing_of_the_kind", "at line 2: ModuleNotFoundError"),
        ("raise SystemExit", "SystemExit"),
        ("import tmon", "holds no rule and no trainer profile"),
        (RULE.replace('name = "high_loss"', ""), "needs a name"),
        (RULE.replace('"high_loss"', '"grad_spike"'), "as another rule is"),
        (RULE.replace('"warning"', '"fatal"'), "severity 'fatal'"),
        (RULE.replace("10}", "'ten'}"), "not finite numbers"),
        (RULE.replace("on_step", "on_steps"), "would never run"),
        ("import tmon\nP = tmon.TrainerProfile('Acme', sign='(')", "'Acme' cannot be used"),
        ("import tmon\nP = tmon.TrainerProfile('Acme')", "neither a `sign` nor `fields`"),
    ],
)
def test_a_bad_plugin_gets_a_message_that_names_the_cause(tmp_path, capsys, text, cause):
    assert main(["rules", "--plugin", str(written(tmp_path / "mine.py", text))]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[settings.grad_spik]\nfactor = 5", "no built-in rule is called `grad_spik`"),
        ("[settings.grad_spike]\nfactr = 5", "Its settings are: factor"),
        ("[settings.grad_spike]\nfactor = '5'", "must be a finite number"),
        ("[settings.grad_spike]\nfactor = nan", "must be a finite number"),
        ("[settings.grad_spike]\nfactor = 0", "must be above 0"),
        ("[settings.loss_input]\ntolerance = 0.05", "must be at least 0.1"),
        ("[settings.constant_output]\nmax_spread = 0.1", "must be at most 0.05"),
        ("[settings]\nfactor = 5", "a table for each rule"),
    ],
)
def test_a_bad_setting_gets_a_message_that_names_the_cause(tmp_path, capsys, text, cause):
    assert main(["rules", "--rules", str(written(tmp_path / "rules.toml", text))]) == 2
    assert cause in capsys.readouterr().err


def test_importing_tmon_loads_no_rule():
    code = "import sys, tmon; assert 'tmon.rules' not in sys.modules; tmon.Rule"
    subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, check=True)
