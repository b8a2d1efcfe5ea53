"""The tables that `tmon trace` prints."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from ...common.wording import number, percent, short_time
from ...events import StackFrame
from ...stacks.meaning import place
from ..profiler.costs import Cost
from .short_names import short_names_of
from .table import Column, Row, Table, of_rows

FIELDS = tuple(field.name for field in dataclasses.fields(Cost))
_LONGEST_NAME = 64
# What makes a kernel's name long, and says nothing: its return type, namespaces and parameters.
_CLUTTER = re.compile(r"^void |\(anonymous namespace\)::|\b(?:at|native|c10|std)::|(?<=[\w>])\(.*\)$")


def _short_name(row: Row) -> str:
    short: str = _CLUTTER.sub("", row["name"]) if row["kind"] == "kernel" else row["name"]
    return short if len(short) <= _LONGEST_NAME else f"{short[: _LONGEST_NAME - 3]}..."


def _short_line(row: Row) -> str:
    file, _, line = (row["source"] or "").rpartition(":")
    return place(StackFrame(file, int(line), "")) if line.isdigit() else "-"


def costs_table(costs: Sequence[Cost], title: str = "NAME") -> Table:
    """A row for each cost. Columns that would be empty are left out."""
    names = short_names_of(tuple(cost.module for cost in costs if cost.module))

    def fit_module(row: Row, width: int) -> str:
        return names.fit(row["module"], width, within="", alone=True) if row["module"] else "-"

    columns = [
        Column("TIME", "seconds", 8, lambda row: short_time(row["seconds"]), right=True),
        Column("SHARE", "share", 6, lambda row: percent(row["share"]), right=True),
        Column("CALLS", "calls", 6, lambda row: number(row["calls"]), right=True),
        Column(title, "name", 20, _short_name, grows=1, is_name=True),
        Column("MOSTLY IN", "module", 16, lambda row: row["module"] or "-", grows=1, fit=fit_module),
        Column("LINE", "source", 16, _short_line, grows=1, is_name=True),
    ]
    rows = dict(enumerate(map(dataclasses.asdict, costs)))
    filled = [column for column in columns if any(row[column.field] is not None for row in rows.values())]
    return of_rows(filled, rows, FIELDS)
