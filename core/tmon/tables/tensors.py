"""The latest summary of each tensor, from a job or from a diagnostics file."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .. import importance
from ..names import split_name
from ..run import Run
from ..store.tensor_set import Tensor
from ..store.tensors import TensorStore
from ..wording import number, shape_text
from .spark import sparkline
from .table import Column, Row, Table, figure, of_rows
from .tree import as_tree

if TYPE_CHECKING:
    from ..store.diagnostics import DiagnosticsIndex

FIELDS = (
    *("tensor", "step", "rank", "shape", "dtype", "count", "min", "max", "mean", "std", "abs_mean"),
    *("zero", "negative", "positive", "nan", "neg_inf", "pos_inf", "type", "split", "remark"),
)
STATS = ("abs_mean", "rms", "std", "abs_max", "mean", "min", "max")
_FILE_ATTRIBUTES = {name: name for name in (*STATS, "type") if name != "abs_max"} | {"flaws": "non_finite"}
KINDS = ("output", "grad", "param_value", "param_grad", "buffer")


def _shape(row: Row) -> str:
    return "" if "shape" not in row else shape_text(row["shape"])


def _flaw(row: Row) -> str:
    if row.get("nan") or row.get("not_finite"):
        return "NaN"
    return "Inf" if row.get("pos_inf") else "-Inf" if row.get("neg_inf") else ""


def _percent(name: str) -> Callable[[Row], str]:
    def text(row: Row) -> str:
        share = row.get(name)
        if share is None:
            return ""
        return (
            "<0.1%"
            if 0 < share < 0.001
            else ">99%"
            if 0.995 <= share < 0.999999
            else f"{number(100 * share, 2)}%"
        )

    return text


_COLUMNS = (
    Column("TENSOR", "tensor", 40, grows=1, is_name=True),
    Column("", "flaws", 4, _flaw),
    Column("SHAPE", "count", 14, _shape, optional=5),
    Column("DTYPE", "dtype", 8, optional=8),
    figure("MIN", "min", 1),
    figure("MAX", "max"),
    figure("MEAN", "mean", 6),
    figure("STD", "std", 4),
    figure("ABS MEAN", "abs_mean"),
    Column("ZERO", "zero_share", 5, _percent("zero_share"), right=True, optional=7),
    Column("IMP", "importance", 6, _percent("importance"), right=True, optional=3),
    Column("TREND", "step", 8, lambda row: sparkline(row.get("trend", ())), optional=2),
    Column("STEP", "step", 7, right=True, optional=9),
    Column("TYPE", "type", 16, optional=10),
    Column("REMARK", "remark", 15, optional=10),
)
_PRINTED = (
    Column("TENSOR", "tensor", 0),
    Column("STEP", "step", 0, right=True),
    Column("RANK", "rank", 0, right=True),
    Column("SHAPE", "shape", 0, _shape),
    Column("DTYPE", "dtype", 0),
    *(figure(name.upper(), name) for name in ("min", "max", "mean", "std", "abs_mean", "zero", "nan")),
    Column("INF", "pos_inf", 0, lambda row: number(_infinities(row), 20), right=True),
    Column(
        "REMARK", "remark", 0, lambda row: row["remark"] or ("NaN or Inf" if row.get("not_finite") else "")
    ),
)


def _infinities(row: Row) -> int | None:
    return None if row["pos_inf"] is None else int(row["pos_inf"] + row["neg_inf"])


def _live_row(tensor: Tensor) -> Row:
    summary = tensor.summary
    remark = tensor.remark if tensor.training else ", ".join(filter(None, ["validation", tensor.remark]))
    shape = shape_text(tensor.shape)
    return {
        **summary._asdict(),
        "tensor": tensor.name,
        "step": tensor.step,
        "rank": tensor.rank,
        "shape": list(tensor.shape),
        "dtype": tensor.dtype,
        "count": summary.total,
        "type": tensor.type,
        "split": "train" if tensor.training else "valid",
        "remark": remark,
        "rms": summary.rms,
        "abs_max": summary.abs_max,
        "flaws": summary.non_finite,
        "zero_share": summary.zero / summary.total if summary.total else None,
        "tone": "error" if summary.spoilt else "",
        "caption": f"{tensor.name}  {tensor.type}  {tensor.dtype} {shape}  step {tensor.step:,}  {remark}",
    }


def _file_row(index: DiagnosticsIndex, name: str) -> Row:
    tensor = index.tensor(name)
    extremes = [abs(value) for value in (tensor.min, tensor.max) if value is not None]
    fixed = all(size.isdigit() for size in tensor.shape)
    return {
        **dict.fromkeys(FIELDS),
        **{stat: getattr(tensor, stat) for stat in STATS if stat != "abs_max"},
        "tensor": name,
        "shape": [int(size) if size.isdigit() else size for size in tensor.shape],
        "count": math.prod(map(int, tensor.shape)) if fixed and ".param_" in name else None,
        "type": tensor.type or "",
        "abs_max": max(extremes) if len(extremes) == 2 else None,
        "not_finite": tensor.non_finite,
        "flaws": int(tensor.non_finite),
        "tone": "error" if tensor.non_finite else "",
        "caption": f"{name}  {tensor.type or ''}  {'x'.join(tensor.shape)}",
    }


def printed_tensors(run: Run) -> Table:
    """A row for each rank."""
    store, rows = run.tensors, {}
    for name in store.names():
        for rank in store.ranks():
            tensor = store.get(name, rank)
            if tensor is not None:
                rows[name, str(rank)] = _live_row(tensor)
    for path, index in run.diagnostics.items():
        rows.update({(name, path): _file_row(index, name) for name in index.names()})
    return of_rows(_PRINTED, rows, FIELDS)


def live_importance(store: TensorStore, rank: int | None = None) -> dict[str, float]:
    weights = {}
    for name in store.names():
        parameter, kind = split_name(name)
        grad = store.get(name, rank) if kind == "param_grad" else None
        value = store.get(f"{parameter}.param_value", rank) if grad else None
        if value is not None and grad is not None:
            size = value.summary.total if "shard" in value.remark else math.prod(value.shape)
            spoilt = value.summary.non_finite or grad.summary.non_finite
            weights[parameter] = (
                math.nan if spoilt else (value.summary.abs_mean or 0) * (grad.summary.abs_mean or 0) * size
            )
    return importance.shares(weights)


@functools.lru_cache(maxsize=4)
def file_importance(index: DiagnosticsIndex) -> dict[str, float]:
    return importance.from_diagnostics(index)


def importance_table(shares: dict[str, float]) -> Table:
    ranked = sorted(shares.items(), key=lambda item: (-item[1] if item[1] == item[1] else -math.inf, item[0]))
    columns = Column("SHARE", "share", 0, lambda row: f"{row['share']:.4g}"), Column("MODULE", "module", 0)
    return of_rows(
        columns, {name: {"module": name, "share": share} for name, share in ranked}, ("module", "share")
    )


def live_tree(store: TensorStore, rank: int | None, kind: str | None, empty: str) -> Table:
    # With many ranks, the first one's shares stand for all: pooling every parameter would hold up a key.
    ranks = store.ranks()
    shares = functools.cache(
        lambda: live_importance(store, ranks[0] if rank is None and len(ranks) > 16 else rank)
    )

    @functools.cache
    def row(name: str) -> Row:
        tensor, history = store.get(name, rank), store.history(name, rank)
        if tensor is None:
            return {"tensor": name, "tone": "faint", "caption": f"Rank {rank} has no {name}."}
        return {**_live_row(tensor), "trend": [value for _, value in history]}

    return _tree(_COLUMNS, store.names(), row, shares, kind, empty)


def file_tree(indices: Sequence[DiagnosticsIndex], shown: int, kind: str | None, empty: str) -> Table:
    """With several files, a trend runs through them."""
    index = indices[shown]

    def row(name: str) -> Row:
        others = [each.tensor(name).abs_mean for each in indices if name in each] if len(indices) > 1 else []
        return {**_file_row(index, name), "trend": [value for value in others if value is not None]}

    absent = {"DTYPE", "ZERO", "STEP", "REMARK", *(["TREND"] if len(indices) == 1 else [])}
    columns = [column for column in _COLUMNS if column.title not in absent]
    table = _tree(columns, _file_order(index), row, lambda: file_importance(index), kind, empty)
    assert table.flat is not None
    from_row = table.flat.row

    def value(name: str, field: str) -> Any:
        if field == "importance":
            return (
                file_importance(index).get(name.removesuffix(".param_value"))
                if name.endswith(".param_value")
                else None
            )
        attribute = _FILE_ATTRIBUTES.get(field)
        return from_row(name).get(field) if attribute is None else getattr(index.tensor(name), attribute)

    table.flat.value, table.flat.ordered_by = value, "tensor"
    return table


@functools.lru_cache(maxsize=4)
def _file_order(index: DiagnosticsIndex) -> list[str]:
    return index.names()


def _tree(
    columns: Sequence[Column],
    names: list[str],
    row: Callable[[str], Row],
    shares: Callable[[], dict[str, float]],
    kind: str | None,
    empty: str,
) -> Table:
    def with_share(name: str) -> Row:
        owner, its_kind = split_name(name)
        return {**row(name), "importance": shares().get(owner) if its_kind == "param_value" else None}

    chosen = names if kind is None else [name for name in names if split_name(name)[1].startswith(kind)]
    flat = Table(columns, chosen, with_share, FIELDS, empty=empty)
    return as_tree(flat, lambda path: {"importance": shares().get(path), "caption": path})


def statistics_table(index: DiagnosticsIndex | None, name: str) -> Table:
    """Every line of one tensor in a diagnostics file, those of its channel dim first."""
    rows = {}
    if index is not None and name in index:
        tensor = index.tensor(name)
        for line in sorted(index.lines(name), key=lambda line: line.dim != tensor.channel_dim):
            channels = line.dim == tensor.channel_dim
            guess = (
                " (* is the channel dim, at a guess)"
                if tensor.channel_dim_guessed
                else " (* is the channel dim)"
            )
            spoilt = line.stat != "stddev" and not all(map(math.isfinite, line.values))
            rows[line.dim, line.stat] = {
                **dataclasses.asdict(line),
                "channels": channels,
                "tone": "error" if spoilt else "",
                "caption": line.text + (guess if channels else ""),
            }
    columns = (
        Column("DIM", "dim", 3, lambda row: number(row["dim"]) + "*" * row["channels"]),
        Column("SIZE", "size", 7, right=True),
        Column("STAT", "stat", 8),
        figure("MEAN", "mean"),
        figure("RMS", "rms", 1),
        Column("", "percentiles", 11, lambda row: sparkline(row["values"], 11), optional=2),
        Column("     MIN      10%      50%      90%      MAX", "percentiles", 48, _spread, grows=1),
    )
    return of_rows(
        columns,
        rows,
        ("dim", "size", "stat", "values", "percentiles", "mean", "rms", "norm"),
        f"This file has no {name}.",
    )


def _spread(row: Row) -> str:
    """The caption has every value."""
    values = sorted(row["values"], key=lambda value: math.inf if math.isnan(value) else value)
    return " ".join(
        f"{number(values[i * (len(values) - 1) // 10], 2):>8}" for i in (0, 1, 5, 9, 10) if values
    )


def layers_table(flat: Table, kind: str, stat: str, value: Callable[[str], float | None]) -> Table:
    """One statistic across all layers, as bars on a log scale, with each jump from the layer before."""
    values = {name: value(name) for name in map(str, flat.keys) if split_name(name)[1].startswith(kind)}
    sizes = [abs(size) for size in values.values() if size and math.isfinite(size)]
    low, high = math.log10(min(sizes, default=1)), math.log10(max(sizes, default=1))
    rows, before = {}, None
    for name, size in values.items():
        if size is None:
            continue
        usable = bool(size) and math.isfinite(size)
        length = 1 + int((math.log10(abs(size)) - low) / max(high - low, 1) * 23) if usable else 0
        jump = abs(size / before) if usable and before else None
        bar = "█" * length if math.isfinite(size) else "not finite"
        tone = "error" if not math.isfinite(size) else "warning" if jump and not 0.01 < jump < 100 else ""
        leap = None if jump is None else max(jump, 1 / jump)
        rows[name] = {
            "tensor": name,
            stat: size,
            "bar": bar,
            "jump": leap,
            "ratio": jump,
            "tone": tone,
            "caption": name,
        }
        before = size if usable else before
    columns = (
        Column("TENSOR", "tensor", 20, lambda row: split_name(row["tensor"])[0], grows=1, is_name=True),
        figure(stat.upper()[:12], stat, width=12),
        Column("JUMP", "jump", 7, _jump, right=True),
        Column(f"LOG, {number(10**low, 2)} TO {number(10**high, 2)}", stat, 24, lambda row: row["bar"]),
    )
    return of_rows(columns, rows, ("tensor", stat, "ratio"), f"No {kind} has this statistic.")


def _jump(row: Row) -> str:
    if row["jump"] is None or row["jump"] < 3:
        return ""
    return f"{'x' if row['ratio'] > 1 else '/'}{number(row['jump'], 2)}"
