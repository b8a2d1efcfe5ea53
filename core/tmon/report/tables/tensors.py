"""The latest summary of each tensor, from a job or from a file."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

from ...common.names import split_name
from ...common.wording import number, percent, shape_text
from ...run.run import Run
from ...run.tensor_set import STATS, Tensor, TensorSet, default_stat
from .. import importance
from .short_names import ShortNames, short_names_of
from .spark import sparkline
from .table import Column, Row, Table, figure, of_rows
from .tree import as_tree

FIELDS = (
    *("tensor", "step", "rank", "shape", "dtype", "count", "min", "max", "mean", "std", "abs_mean"),
    *("zero", "negative", "positive", "nan", "neg_inf", "pos_inf", "type", "split", "remark"),
)
KINDS = ("output", "grad", "param_value", "param_grad", "buffer", "input", "target")
_COUNTS = ("zero", "negative", "positive", "nan", "neg_inf", "pos_inf")


def _shape(row: Row) -> str:
    return "" if row.get("shape") is None else shape_text(row["shape"])


def _flaw(row: Row) -> str:
    if row.get("nan") or (row.get("non_finite") and row["nan"] is None):
        return "NaN"
    if row.get("pos_inf"):
        return "Inf"
    return "-Inf" if row.get("neg_inf") else ""


def _share(name: str) -> Callable[[Row], str]:
    return lambda row: percent(row.get(name))


def _abs_mean(row: Row) -> str:
    if row.get("unread"):
        return "unread"
    return number(row["abs_mean"]) if "abs_mean" in row else ""


def _infinities(row: Row) -> str:
    return "-" if row["pos_inf"] is None else str(row["pos_inf"] + row["neg_inf"])


def _remark(row: Row) -> str:
    return row["remark"] or ("NaN or Inf" if row["non_finite"] and row["nan"] is None else "")


_FIGURES = (
    Column("", "non_finite", 4, _flaw),
    Column("SHAPE", "count", 14, _shape, optional=4, tone="faint"),
    Column("DTYPE", "dtype", 8, optional=8, tone="faint"),
    figure("MIN", "min", 1),
    figure("MAX", "max"),
    figure("MEAN", "mean", 6),
    figure("STD", "std", 3),
    Column("ABS MEAN", "abs_mean", 8, _abs_mean, right=True),
    Column("ZEROS", "zero_share", 5, _share("zero_share"), right=True, optional=7),
    Column("IMPORTANCE", "importance", 10, _share("importance"), right=True, optional=5),
    Column("TREND", "step", 8, lambda row: sparkline(row.get("trend", ())), optional=2, tone="accent"),
    Column("STEP", "step", 7, right=True, optional=9, tone="faint"),
    Column("TYPE", "type", 16, optional=10),
    Column("REMARK", "remark", 15, optional=10),
)
_PRINTED = (
    Column("SHAPE", "shape", 0, _shape, optional=4),
    Column("DTYPE", "dtype", 0, optional=8),
    *(figure(name.upper(), name, rank) for name, rank in (("min", 2), ("max", 0), ("mean", 5), ("std", 3))),
    figure("ABS_MEAN", "abs_mean", 1),
    figure("ZERO", "zero", 6),
    figure("NAN", "nan"),
    Column("INF", "pos_inf", 0, _infinities, right=True),
    Column("REMARK", "remark", 10, _remark, grows=1),
)


def tensor_row(tensor: Tensor) -> Row:
    remark = ", ".join(filter(None, ["validation" if tensor.training is False else "", tensor.remark]))
    return {
        **{name: getattr(tensor, name) for name in (*STATS, "step", "rank", "type", "non_finite")},
        **{name: getattr(tensor.summary, name, None) for name in _COUNTS},
        "tensor": tensor.name,
        "shape": None if tensor.shape is None else list(tensor.shape),
        "dtype": tensor.dtype or None,
        "count": tensor.elements if tensor.summary is None else tensor.summary.total,
        "split": None if tensor.training is None else "train" if tensor.training else "valid",
        "remark": remark or (None if tensor.summary is None else ""),
        "tone": "error" if tensor.spoilt else "",
        "caption": "  ".join([tensor.name, *about(tensor)]),
    }


def about(tensor: Tensor) -> list[str]:
    """What kind of tensor it is, and when it was seen."""
    form = "" if tensor.shape is None else f"{tensor.dtype} {shape_text(tensor.shape)}".lstrip()
    when = "" if tensor.step is None else f"step {tensor.step:,}"
    split = "validation" if tensor.training is False else ""
    return list(filter(None, [when, tensor.remark, split, form, tensor.type]))


def printed_tensors(run: Run) -> Table:
    """A row for each rank, or for each file."""
    sets = run.tensors.sets()
    names = dict.fromkeys(name for each in sets for name in each.names())
    found = ((name, at, each.get(name)) for name in names for at, each in enumerate(sets))
    rank = figure("RANK", "rank", 0 if len(sets) > 1 else 9)
    columns = (printed_names(names), figure("STEP", "step", 7), rank, *_PRINTED)
    return of_rows(columns, {(name, at): tensor_row(t) for name, at, t in found if t is not None}, FIELDS)


def printed_names(names: Iterable[str]) -> Column:
    """The column of tensors' names in a text command, where they are whole unless a terminal is too narrow."""
    return name_column(short_names_of(tuple(names)), 34, prefix="")


def name_column(
    names: ShortNames, width: int, field: str = "tensor", title: str = "TENSOR", prefix: str | None = None
) -> Column:
    """The column of names.

    Its title gives the prefix that its rows leave out: that of all the names, unless told another.
    """
    prefix = names.prefix if prefix is None else prefix
    return Column(
        f"{title} in {prefix}" if prefix else title,
        field,
        width,
        grows=1,
        is_name=True,
        fit=lambda row, room: names.fit(row[field], room, prefix),
    )


def tensors_table(tensors: TensorSet, kind: str | None, empty: str) -> Table:
    """The tree of one kind of tensor, or of all. Its `flat` also has the rows that wrappers only pass on."""
    shares = functools.cache(lambda: importance.by_module(importance.of_parameters(tensors.for_importance())))
    unread = tensors.unread()

    def share(name: str) -> float | None:
        return shares().get(name.removesuffix(".param_value")) if name.endswith(".param_value") else None

    @functools.cache
    def row(name: str) -> Row:
        tensor = tensors.get(name)
        if tensor is None:
            return {"tensor": name, "tone": "faint", "caption": f"{name}  is not on this rank"}
        if name in unread:
            return {**tensor_row(tensor), "tone": "faint", "unread": True}
        trend = [value for _, value in tensors.history(name)]
        return {**tensor_row(tensor), "trend": trend, "importance": share(name)}

    def value(name: str, field: str) -> Any:
        if field in STATS or field == "non_finite":
            return tensors.statistic(name, field)
        if field == "tensor":
            return name
        return share(name) if field == "importance" else row(name).get(field)

    everything = tensors.names()
    chosen = [name for name in everything if split_name(name)[1].startswith(kind)] if kind else everything
    names = short_names_of(tuple(everything))
    columns = [name_column(names, 44), *_figure_columns(tensors)]
    flat = Table(columns, chosen, row, FIELDS, empty=empty, value=value)
    flat.columns_for = lambda some: [name_column(names, 44, prefix=names.prefix_of(some)), *columns[1:]]
    flat.ordered_by = "tensor" if tensors.in_natural_order else None
    return as_tree(
        flat,
        _without(chosen, tensors.passed_on()),
        names,
        lambda path: {"importance": shares().get(path), "caption": path},
    )


def _without(names: list[str], hidden: Collection[str]) -> list[str]:
    return [name for name in names if name not in hidden] if hidden else names


def _figure_columns(tensors: TensorSet) -> list[Column]:
    """The columns of figures, without those that the source cannot fill."""
    name = next((name for name in tensors.names() if name not in tensors.unread()), None)
    first = tensors.get(name) if name else None
    absent = set()
    if first is not None and first.summary is None:
        absent |= {"DTYPE", "ZEROS", "REMARK"}
    if first is not None and first.step is None:
        absent |= {"STEP"} if tensors.history(first.name) else {"STEP", "TREND"}
    if first is not None and first.shape is None:
        absent |= {"SHAPE", "TYPE"}
    if default_stat(tensors) == "rms":
        absent |= {"IMPORTANCE"}
        return [
            figure("RMS", "rms") if c.field == "abs_mean" else c for c in _FIGURES if c.title not in absent
        ]
    return [column for column in _FIGURES if column.title not in absent]
