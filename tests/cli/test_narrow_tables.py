"""A table that is too wide for a terminal keeps a row to a line, and says which columns it leaves out."""

import math
import sys

import pytest

from made_up import job, run_of, sample, steps
from tmon.events import ModuleCost, Profile
from tmon.events.diagnostics import TensorChange
from tmon.report.profiler.costs import Cost
from tmon.report.tables.differences import checkpoints_table
from tmon.report.tables.profile import printed_tree
from tmon.report.tables.profiler import costs_table
from tmon.report.tables.steps import steps_table
from tmon.report.tables.tensors import printed_tensors
from tmon_tui.cli.printing import print_fitted, print_table

MODULES = [f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_A.default" for layer in (30, 31)]


def tensors():
    sizes = {f"{MODULES[0]}.output": 1.23e-4, f"{MODULES[1]}.output": math.nan}
    return printed_tensors(run_of(*job(sample(sizes), sample(sizes, rank=1), world=2)))


def two_steps():
    times = dict.fromkeys(("data_s", "forward_s", "backward_s", "optimizer_s", "other_s"), 0.1)
    return steps_table(run_of(*job(steps(1, 2, grad_norm=0.12345, memory_bytes=10**9, tokens=4096, **times))))


def profile():
    return printed_tree(
        Profile(0, 9, 3, [ModuleCost(name, "Linear", 1, 1, 2, 3, 8, 16, 4, 4) for name in MODULES])
    )


def trace():
    op = "autograd::engine::evaluate_function: MmBackward0"
    return costs_table([Cost(0, "op", op, 2, 0.001, 0.25, name, "/src/train.py:12") for name in MODULES])


def checkpoints():
    figures = {"a": 0.1, "b": 0.2, "max_diff": 0.004, "num_different": 512, "change": 0.5}
    return checkpoints_table(
        [TensorChange(f"{name}.weight.param_value", "differs", **figures) for name in MODULES]
    )


@pytest.mark.parametrize(
    ("make_table", "kept"),
    [
        (tensors, {"RANK", "MAX", "NAN", "INF"}),
        (two_steps, {"STEP", "LOSS", "LR", "GRAD NORM", "MS", "BACKWARD"}),
        (profile, {"FORWARD", "BACKWARD", "SHARE", "SAVED"}),
        (trace, {"TIME", "NAME", "MOSTLY IN", "LINE"}),
        (checkpoints, {"STATUS", "CHANGE", "MAX DIFF"}),
    ],
)
def test_a_table_fits_80_columns_and_is_whole_wherever_there_is_room(make_table, kept, capsys, monkeypatch):
    table = make_table()

    def printed(print_function, columns):
        monkeypatch.setenv("COLUMNS", str(columns))
        print_function(table, "table")
        out, err = capsys.readouterr()
        return out.splitlines(), err

    whole, _ = printed(print_table, 80)
    assert printed(print_fitted, 80) == (whole, "")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert printed(print_fitted, 300) == (whole, "")
    lines, note = printed(print_fitted, 80)
    assert max(map(len, lines)) <= 80 < max(map(len, whole))
    title, *rows = lines
    assert len(lines) == len(whole)
    assert all(name in title for name in kept)
    assert make_table is two_steps or ("30" in rows[0] and "31" in rows[-1])
    filled = [column for column in table.columns[1:] if any(map(column.cell, table.rows()))]
    assert all(column.title in title or column.title in note for column in filled)
