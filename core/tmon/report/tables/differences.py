"""What differs between two dumps, two diagnostics files or two checkpoints."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...common.names import split_name
from ...common.wording import counted, number
from ...events import Difference
from .table import Column, Row, Table, figure, of_rows
from .tensors import printed_names

if TYPE_CHECKING:
    from ...events.diagnostics import TensorChange

_FIELDS = ("step", "index", "op", "module", "status", "max_diff", "num_different")
_FILE_FIELDS = (*_FIELDS, "tensor", "stat", "dim", "a", "b", "ratio")
STATUS_WORDS = {
    "equal": "equal",
    "differs": "different",
    "only_a": "only in A",
    "only_b": "only in B",
    "unread": "unread",
}
_TONES = {"differs": "error", "only_a": "warning", "only_b": "warning"}


def describe(difference: Difference) -> str:
    place = f"Step {difference.step:,}, op {difference.index}: {difference.op} in {difference.module or 'no module'}"
    place += f" ({difference.source})" if difference.source else ""
    if difference.status != "differs":
        return f"{place} is {STATUS_WORDS.get(difference.status, difference.status)}."
    if not difference.num_different:
        return f"{place} differs: {difference.remark}."
    elements = counted(difference.num_different, "element")
    if difference.max_diff is None:
        return f"{place} differs in {elements}."
    return f"{place} differs by up to {number(difference.max_diff)}, in {elements}."


def first_parting(differences: Sequence[Difference]) -> Difference | None:
    """Returns the first op whose values differ. If there is none, the first op that only one run has."""
    unequal = [difference for difference in differences if difference.status != "equal"]
    return next((d for d in unequal if d.status == "differs"), next(iter(unequal), None))


def dumps_table(differences: Sequence[Difference]) -> Table:
    def row(i: int) -> Row:
        difference = differences[i]
        line = os.path.basename(difference.source or "")
        tone = _TONES.get(difference.status, "")
        return {
            **vars(difference),
            "line": line,
            "tone": tone,
            "caption": describe(difference),
            "difference": difference,
        }

    columns = (
        Column("STEP", "step", 5, right=True),
        Column("OP", "index", 4, right=True),
        Column(
            "NAME", "op", 12, lambda row: row["op"].removeprefix("aten.").removesuffix(".default"), grows=1
        ),
        Column("MODULE", "module", 12, grows=2, is_name=True),
        Column("STATUS", "status", 7),
        figure("MAX DIFF", "max_diff"),
        figure("ELEMENTS", "num_different"),
        Column("SOURCE", "line", 16, optional=1, is_name=True),
    )
    fields = (*_FIELDS, "phase", "source", "rank", "remark", "file_a", "file_b")

    def label(i: int) -> str:
        return "{op} {module} {phase} {status}".format_map(vars(differences[i]))

    return Table(columns, range(len(differences)), row, fields, label, "Nothing has been compared yet.")


def diagnostics_table(changes: Sequence[TensorChange]) -> Table:
    columns = (
        Column("TENSOR", "tensor", 0),
        Column("STATUS", "status", 0),
        Column("STAT", "stat", 0),
        *(figure(name.upper(), name) for name in ("dim", "a", "b")),
        figure("B/A", "ratio"),
    )
    return of_rows(columns, _change_rows(changes), _FILE_FIELDS)


def checkpoints_table(changes: Sequence[TensorChange]) -> Table:
    def change(row: Row) -> str:
        return "-" if row["change"] is None else f"{number(100 * row['change'])}%".replace("inf%", "inf")

    columns = (
        printed_names(each.tensor for each in changes),
        Column("STATUS", "status", 0),
        Column("CHANGE", "change", 0, change, right=True),
        figure("MAX DIFF", "max_diff", 1),
        figure("ELEMENTS", "num_different", 2),
        figure("RMS A", "a", 3),
        figure("RMS B", "b", 3),
        Column("REMARK", "remark", 20, grows=1),
    )
    return of_rows(columns, _change_rows(changes), (*_FILE_FIELDS, "change", "remark", "tied_to"))


def _change_rows(changes: Sequence[TensorChange]) -> dict[int, Row]:
    return {
        index: {
            **vars(change),
            "step": None,
            "index": index,
            "op": None,
            "module": split_name(change.tensor)[0],
        }
        for index, change in enumerate(changes)
    }
