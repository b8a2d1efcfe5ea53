"""A row for each cause of the mean step's time."""

from __future__ import annotations

import os

from ...common.wording import percent, short_time
from ..speed.causes import Cause, MeanStep
from .table import Column, Table, of_rows

FIELDS = (*Cause._fields, "rank", "steps")

_COLUMNS = (
    Column("CAUSE", "cause", 13),
    Column("TIME", "seconds", 8, lambda row: short_time(row["seconds"]), right=True),
    Column("SHARE", "share", 5, lambda row: percent(row["share"]), right=True),
)
_SOURCE = (Column("SOURCE", "source", 20),)
_SOURCE_AND_FUNCTION = (
    Column("SOURCE", "source", 12, lambda row: os.path.basename(row["source"] or "-")),
    Column("MOSTLY IN", "function", 20),
)


def speed_table(step: MeanStep | None) -> Table:
    """The largest cause comes first."""
    if step is None:
        return of_rows(_COLUMNS + _SOURCE, {}, FIELDS)
    rows = {cause.cause: {**cause._asdict(), "rank": step.rank, "steps": step.steps} for cause in step.causes}
    has_functions = any(cause.function for cause in step.causes)
    return of_rows(_COLUMNS + (_SOURCE_AND_FUNCTION if has_functions else _SOURCE), rows, FIELDS)
