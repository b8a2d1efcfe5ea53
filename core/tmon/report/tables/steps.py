"""A row for each step and rank."""

from __future__ import annotations

from collections.abc import Callable

from ...common.wording import number, percent, size
from ...run.run import Run
from ...run.steps import StepLog
from .table import Column, Row, Table

_TIMES = ("seconds", "data_s", "generate_s", "forward_s", "backward_s", "optimizer_s", "other_s")
FIELDS = (
    *("step", "rank", "epoch", "loss", "lr", "grad_norm", "loss_scale", "skipped", *_TIMES),
    *("memory_bytes", "device_memory_bytes", "device_reserved_bytes", "device_peak_bytes"),
    *("gc_s", "samples", "tokens", "trained_tokens", "flops", "mfu", "time", "launch", "others"),
)

# The launch, which of a rank's logs, the step, the rank, and the step's place in that log.
_Key = tuple[int, int, int, int, int]


def _column(title: str, name: str, text: Callable[[float], str] = str, optional: int = 0) -> Column:
    def cell(row: Row) -> str:
        return "-" if row[name] is None else text(row[name])

    return Column(title, name, 8, cell, right=True, optional=optional)


def _figure(value: float) -> str:
    return number(value, 5)


def _milliseconds(seconds: float) -> str:
    return number(1000 * seconds)


def _others(row: Row) -> str:
    return "; ".join(
        f"{other['name']}: loss {number(other['loss'], 5)}, lr {number(other['lr'])}, "
        f"grad norm {number(other['grad_norm'], 5)}"
        for other in row["others"]
    )


_ALWAYS = ("step", "loss", "lr", "grad_norm", "seconds")
_COLUMNS = (
    _column("LAUNCH", "launch"),
    _column("STEP", "step"),
    _column("RANK", "rank"),
    _column("EPOCH", "epoch", optional=3),
    _column("LOSS", "loss", _figure),
    _column("LR", "lr", number),
    _column("GRAD NORM", "grad_norm", _figure),
    _column("SCALE", "loss_scale", _figure, 1),
    Column("", "skipped", 7, lambda row: "skipped" if row["skipped"] else ""),
    _column("MS", "seconds", _milliseconds),
    *(_column(name.removesuffix("_s").upper(), name, _milliseconds, 4) for name in _TIMES[1:]),
    _column("TOKENS", "tokens", optional=5),
    _column("TRAINED", "trained_tokens", optional=7),
    _column("FLOPS", "flops", number, 8),
    _column("MFU", "mfu", percent, 2),
    _column("MEMORY", "memory_bytes", size, 6),
    _column("DEVICE", "device_memory_bytes", size, 2),
    Column("OTHER OPTIMIZERS", "others", 20, _others, optional=9),
)


def steps_table(run: Run) -> Table:
    """Launch by launch, and in each by step and then by rank."""
    logs: dict[tuple[int, int, int], StepLog] = {
        (launch.launch.number, count, rank): log
        for launch in run.launches
        for rank, process in launch.ranks.items()
        for count, log in enumerate(process.logs)
    }
    keys = sorted(
        (launch, count, step, rank, place)
        for (launch, count, rank), log in logs.items()
        for place, step in enumerate(log.numbers())
    )

    def row(key: _Key) -> Row:
        launch, count, _, rank, place = key
        step = logs[launch, count, rank][place]
        others = [other._asdict() for other in step.others]
        return {**step._asdict(), "rank": rank, "launch": launch, "loss_scale": step.scale, "others": others}

    shown = {*_ALWAYS, *(name for log in logs.values() for name in log.fields())}
    shown |= {"loss_scale"} if "scale" in shown else set()
    if not any(rank.skipped for launch in run.launches for rank in launch.ranks.values()):
        shown.discard("skipped")
    shown |= {name for name, at in (("launch", 0), ("rank", 2)) if len({key[at] for key in logs}) > 1}
    return Table([column for column in _COLUMNS if column.field in shown], keys, row, FIELDS)
