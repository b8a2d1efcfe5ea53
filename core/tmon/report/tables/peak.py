"""What is alive at a step's peak of memory, as a table and in words."""

from __future__ import annotations

from dataclasses import replace

from ...common.wording import percent, shape_text, size
from ...events import PeakMemory
from ...events.peak import ACTIVATIONS, EARLIER_ACTIVATIONS, TEMPORARY_GRADIENTS, PeakPart
from .short_names import short_names_of
from .table import Column, Row, Table, of_rows

FIELDS = (
    "rank",
    "step",
    "device",
    "phase",
    "kind",
    "module",
    "bytes",
    "share",
    "tensors",
    "shape",
    "dtype",
    "node",
)
_NOTABLY_HIGHER = 1.05


def _module_text(kind: str, module: str | None) -> str:
    if module is None and kind in (ACTIVATIONS, EARLIER_ACTIVATIONS, TEMPORARY_GRADIENTS):
        return "outside modules"
    return module or "-"


def _largest_text(row: Row) -> str:
    return "-" if row["shape"] is None else f"{shape_text(row['shape'])} {row['dtype']}"


_COLUMNS = (
    Column(
        "SIZE",
        "bytes",
        8,
        lambda row: size(row["bytes"]),
        right=True,
        help="What these tensors take at the peak",
    ),
    Column("SHARE", "share", 6, lambda row: percent(row["share"]), right=True, help="Of the peak"),
    Column(
        "KIND",
        "kind",
        19,
        help="Temporary gradients pass through backward. Other is the rest of what CUDA has given out",
    ),
    Column(
        "MODULE",
        "module",
        16,
        lambda row: _module_text(row["kind"], row["module"]),
        grows=2,
        is_name=True,
        help="The one that made or saved them. A * stands for several",
    ),
    Column(
        "TENSORS",
        "tensors",
        7,
        lambda row: f"{row['tensors']:,}" if row["tensors"] else "-",
        right=True,
        optional=2,
        help="How many there are",
    ),
    Column("LARGEST", "shape", 22, _largest_text, grows=1, help="The largest tensor's shape and dtype"),
    Column(
        "OF NODE",
        "node",
        24,
        lambda row: row["node"] or "-",
        grows=1,
        optional=3,
        help="The autograd node that saved or made the largest",
    ),
)


def peak_table(peaks: list[PeakMemory], most: int | None = None) -> Table:
    """A row for each part of each rank's peak, or for the `most` largest."""
    rows = [_row(peak, part) for peak in peaks for part in peak.parts[:most]]
    names = short_names_of(tuple(row["module"] for row in rows if row["module"]))

    def fit(row: Row, width: int) -> str:
        if not row["module"]:
            return _module_text(row["kind"], None)
        return names.fit(row["module"], width, within="", alone=True)

    columns = [replace(each, fit=fit) if each.field == "module" else each for each in _COLUMNS]
    return of_rows(columns, dict(enumerate(rows)), FIELDS)


def _row(peak: PeakMemory, part: PeakPart) -> Row:
    whole = {"rank": peak.rank, "step": peak.step, "device": peak.device, "phase": peak.phase}
    return {**whole, **part._asdict(), "bytes": part.nbytes, "share": part.nbytes / peak.nbytes}


def peak_text(peak: PeakMemory) -> str:
    memory = "Memory" if peak.device == "cpu" else f"Memory on {peak.device}"
    return f"{memory} peaks at {size(peak.nbytes)} on step {peak.step:,}, {_moment_text(peak)}."


def _moment_text(peak: PeakMemory) -> str:
    """Says when the peak comes, as in `in backward, at MmBackward0 of lm_head`."""
    if peak.phase == "optimizer":
        return "in the update"
    running = " of ".join(filter(None, (peak.node, peak.module)))
    return f"in {peak.phase}, at {running}" if running else f"as {peak.phase} ends"


def limit_text(peak: PeakMemory) -> str:
    """Says what the peak may leave out. It is empty if the allocator bears the peak out."""
    if peak.allocator_peak_bytes is None:
        return "This leaves out temporaries, such as those inside an op or the update."
    if peak.allocator_peak_bytes > _NOTABLY_HIGHER * peak.nbytes:
        highest = size(peak.allocator_peak_bytes)
        return f"torch has seen {highest}: on another step, in validation, or inside an op."
    return ""
