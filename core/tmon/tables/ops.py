"""A traced step: op by op, under its modules, or as totals."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ..events import Layout, Op
from ..rules.job.origin import describe_non_finite
from ..store.traces import TracedStep
from ..summary import WIDTH, Summary, unpack
from ..wording import counted, number, size
from .table import Column, Row, Table, of_rows

FIELDS = ("step", "epoch", "index", "phase", "op", "module", "source", "args", "inputs", "outputs", "rank")
_PHASES = {"forward": "fwd", "backward": "bwd", "optimizer": "optim"}
NO_MODULE = "(outside any module)"


class Stretch(NamedTuple):
    """The key of a heading: consecutive ops of one module and phase."""

    phase: str
    module: str | None
    occurrence: int


def layout_text(layout: Layout, whole: bool = False) -> str:
    dtype = layout.dtype if whole else re.sub("^(b?f|u?i)(loat|nt)", r"\1", layout.dtype)
    text = f"{dtype}[{','.join(map(str, layout.shape))}]"
    return f"{text} stride ({','.join(map(str, layout.stride))}) {layout.device}" if whole else text


def summaries_of(op: Op) -> list[Summary | None]:
    return [unpack(row) if row is not None and len(row) == WIDTH else None for row in op.summaries]


def op_row(traced: TracedStep, op: Op) -> Row:
    summaries = [summary for summary in summaries_of(op) if summary is not None]
    bad = next((summary for summary in summaries if summary.spoilt), None)
    if bad is not None:
        values = describe_non_finite(bad)
    else:
        values = f"{number(summaries[0].min, 2)}..{number(summaries[0].max, 2)}" if summaries else ""
        values += " -Inf" if summaries and summaries[0].neg_inf else ""
    inputs = " ".join(map(layout_text, op.inputs[:4]))
    return {
        **op._asdict(),
        "index": op.number,
        "step": traced.step,
        "epoch": traced.epoch,
        "rank": traced.rank,
        "inputs": [layout._asdict() for layout in op.inputs],
        "outputs": [layout._asdict() for layout in op.outputs],
        "name": op.op.removeprefix("aten.").removesuffix(".default"),
        "in": inputs,
        "out": " ".join(map(layout_text, op.outputs[:3])),
        "values": values,
        "largest": math.inf if bad else summaries[0].abs_max if summaries else None,
        "line": os.path.basename(op.source or ""),
        "tone": "error" if bad else "",
        "caption": f"{op.phase} in {op.module or NO_MODULE}: {op.op}({', '.join(filter(None, [inputs, op.args]))})",
        "the_op": op,
    }


_INDEX = Column("OP", "index", 5, right=True)
_REST = (
    Column("INPUTS", "in", 24, grows=2, optional=2),
    Column("OUTPUTS", "out", 16, grows=1),
    Column("VALUES", "largest", 17, lambda row: row.get("values", "")),
    Column("SOURCE", "line", 13, grows=1, is_name=True, optional=1),
)


def ops_table(traced: TracedStep | None, empty: str = "") -> Table:
    ops = {op.number: op for op in traced.ops} if traced else {}

    def row(index: int) -> Row:
        assert traced is not None
        return op_row(traced, ops[index])

    columns = (
        _INDEX,
        Column("NAME", "name", 14, grows=1),
        Column("PHASE", "phase", 5, lambda row: _PHASES.get(row["phase"], "data")),
        Column("MODULE", "module", 14, lambda row: row["module"] or "", grows=2, is_name=True),
        *_REST,
    )
    flat = Table(
        columns, list(ops), row, FIELDS, lambda i: f"{ops[i].op} {ops[i].module}. {ops[i].phase}", empty
    )
    keys: list[Any] = []
    under: dict[int, Stretch] = {}
    counts: dict[Stretch, int] = {}
    seen: Counter[tuple[str, str | None]] = Counter()
    for place, members in groupby(ops.values(), lambda op: (op.phase, op.module)):
        stretch, indices = Stretch(*place, seen[place]), [op.number for op in members]
        seen[place] += 1
        keys += [stretch, *indices]
        under.update(dict.fromkeys(indices, stretch))
        counts[stretch] = len(indices)

    def grouped_row(key: Any) -> Row:
        if not isinstance(key, Stretch):
            return row(key)
        title = f"{key.phase}  {key.module or NO_MODULE}  ({counted(counts[key], 'op')})"
        return {"banner": title, "tone": "heading", "caption": title}

    grouped = (_INDEX, Column("NAME", "name", 20, grows=1), *_REST)
    return Table(
        grouped,
        keys,
        grouped_row,
        FIELDS,
        empty=empty,
        flat=flat,
        headings=lambda key: [under[key]] if key in under else [],
    )


def totals_table(traced: TracedStep | None, by: str, empty: str = "") -> Table:
    """Calls, and the bytes of their outputs, by `op` or by `module`."""
    calls: Counter[str] = Counter()
    volume: Counter[str] = Counter()
    for op in traced.ops if traced else ():
        name = op.op if by == "op" else op.module or NO_MODULE
        calls[name] += 1
        volume[name] += _bytes(op.outputs)
    everything = sum(volume.values()) or 1
    rows = {
        name: {by: name, "calls": calls[name], "bytes": count, "share": count / everything, "caption": name}
        for name, count in volume.most_common()
    }
    columns = (
        Column(by.upper(), by, 20, grows=1, is_name=True),
        Column("CALLS", "calls", 7, right=True),
        Column("OUTPUT BYTES", "bytes", 12, lambda row: size(row["bytes"]), right=True),
        Column("SHARE", "share", 18, lambda row: f"{row['share']:4.0%} {'█' * round(row['share'] * 13)}"),
    )
    return of_rows(columns, rows, (by, "calls", "bytes"), empty)


def _bytes(layouts: Sequence[Layout]) -> int:
    bits = (re.search(r"\d+", layout.dtype) for layout in layouts)
    return sum(
        math.prod(layout.shape) * (int(found[0]) if found else 8) // 8 for layout, found in zip(layouts, bits)
    )
