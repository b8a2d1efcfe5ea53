"""One statistic of like tensors, layer by layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..names import tensor_kind
from ..store.tensor_set import Tensor, TensorSet
from ..wording import number
from .blocks import places_of
from .short_names import short_names_of
from .table import Column, Row, Table, of_rows
from .tensors import name_column

_BAR = 24
_NOTABLE_JUMP, _ALARMING_JUMP = 3, 100


def alike(tensors: TensorSet, name: str, among: Sequence[str]) -> list[str]:
    """Those that play the same part as `name` in other blocks, in a module of the same type.

    A tensor that has no such peers is compared with the others of its kind.
    """
    places = places_of(tuple(tensors.names()))
    own = places.get(name)
    peers = [n for n in among if own and (place := places.get(n)) and place.part == own.part]
    peers = [n for n in peers if module_class(tensors.get(n)) == module_class(tensors.get(name))]
    return peers if len(peers) > 1 else [n for n in among if tensor_kind(n) == tensor_kind(name)]


def module_class(tensor: Tensor | None) -> str:
    return tensor.type.partition("[")[0] if tensor else ""  # A Balancer's type ends in its limits.


def layers_table(
    tensors: TensorSet, names: Sequence[str], stat: str, value: Callable[[str], float | None]
) -> Table:
    """As bars on a log scale, with each jump from the layer before."""
    values = {name: size for name in names if (size := value(name)) is not None}
    sizes = [abs(size) for size in values.values() if size and math.isfinite(size)]
    low, high = math.log10(min(sizes, default=1)), math.log10(max(sizes, default=1))
    rows, before = {}, None
    for name, size in values.items():
        usable = bool(size) and math.isfinite(size)
        length = 1 + int((math.log10(abs(size)) - low) / max(high - low, 1) * (_BAR - 1)) if usable else 0
        ratio = abs(size / before) if usable and before else None
        jump = max(ratio, 1 / ratio) if ratio else None
        rows[name] = {
            "tensor": name,
            stat: size,
            "bar": "█" * length if math.isfinite(size) else "not finite",
            "jump": jump,
            "ratio": ratio,
            "tone": "error" if not math.isfinite(size) else "warning" if (jump or 0) > _ALARMING_JUMP else "",
            "caption": name,
        }
        before = size if usable else before
    scale = f"LOG, {number(10**low, 2)} TO {number(10**high, 2)}"
    columns = (
        name_column(short_names_of(tuple(tensors.names())), 20),
        Column(stat.upper().replace("_", " ")[:12], stat, max(8, min(len(stat), 12)), right=True),
        Column("JUMP", "jump", 6, _jump, right=True),
        Column(scale, stat, _BAR, lambda row: row["bar"], help="The same figure as a bar, on a log scale"),
    )
    return of_rows(columns, rows, ("tensor", stat, "ratio"), "No such tensor has this statistic.")


def _jump(row: Row) -> str:
    if row["jump"] is None or row["jump"] < _NOTABLE_JUMP:
        return ""
    return f"{'x' if row['ratio'] > 1 else '/'}{number(row['jump'], 2)}"
