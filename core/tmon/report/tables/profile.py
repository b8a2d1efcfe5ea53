"""Time and memory by module, as means for one step."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from ...common.names import TOP_LEVEL, lineage
from ...common.wording import amount, number, percent, short_time, size
from ...events import ModuleCost, Profile
from .short_names import short_names_of
from .spark import bar
from .table import Column, Row, Table
from .tensors import name_column

FIELDS = (
    *("module", "type", "calls", "forward_s", "backward_s", "self_s", "share"),
    *("output_bytes", "saved_bytes", "parameters", "trainable"),
)
_DEEPEST_INDENT = 6
_BAR = 10


def _figure(title: str, field: str, text: Callable[[Any], str], optional: int = 0, width: int = 8) -> Column:
    def cell(row: Row) -> str:
        return "-" if row[field] is None else text(row[field])

    return Column(title, field, width, cell, right=True, optional=optional)


_FIGURES = (
    _figure("FORWARD", "forward_s", short_time),
    _figure("BACKWARD", "backward_s", short_time, width=9),
    _figure("SELF", "self_s", short_time),
    _figure("SHARE", "share", percent, width=6),
    Column("", "share", _BAR, lambda row: bar(row["share"], _BAR), optional=3, tone="accent"),
    _figure("OUTPUT", "output_bytes", size, width=7),
    _figure("SAVED", "saved_bytes", size, width=7),
    _figure("CALLS", "calls", number, 4, 6),
    _figure("PARAMS", "parameters", amount, 2, 7),
    _figure("TRAINED", "trainable", amount, 5),
    Column("TYPE", "type", 22, grows=2, optional=6, tone="faint"),
)


def _seconds(cost: ModuleCost) -> float | None:
    return None if cost.forward_s is None else cost.forward_s + (cost.backward_s or 0.0)


def _holders(costs: dict[str, ModuleCost]) -> dict[str, list[str]]:
    """For each module, the profiled modules that it is inside, outermost first."""
    return {
        name: [
            path
            for path in (*[TOP_LEVEL] * (not cost.apart), *lineage(name)[:-1])
            if path in costs and path != name
        ]
        for name, cost in costs.items()
    }


def profile_table(profile: Profile | None, empty: str = "") -> Table:
    """A row for each module, under its whole name. `share` is of the time of all modules."""
    costs = {cost.module or TOP_LEVEL: cost for cost in profile.modules} if profile else {}
    total_s = sum(_seconds(costs[name]) or 0.0 for name, outer in _holders(costs).items() if not outer)

    def row(name: str) -> Row:
        cost = costs[name]
        seconds = _seconds(cost)
        share = min(1.0, seconds / total_s) if seconds is not None and total_s else None
        about = f"{cost.type}  {amount(cost.parameters)} parameters, {amount(cost.trainable)} trained"
        return {**cost._asdict(), "module": name, "share": share, "caption": f"{name}  {about}"}

    names = name_column(short_names_of(tuple(costs)), 28, "module", "MODULE")
    return Table(
        [names, *_FIGURES], list(costs), row, FIELDS, lambda name: f"{name}. {costs[name].type}", empty
    )


def profile_tree(profile: Profile | None, empty: str = "") -> Table:
    """The same as a tree. A container, or a wrapper that takes no time of its own, gives its place to what it holds."""
    flat = profile_table(profile, empty)
    costs = {cost.module or TOP_LEVEL: cost for cost in profile.modules} if profile else {}
    holders = _holders(costs)
    names = short_names_of(tuple(costs))
    children: dict[str | None, list[str]] = {}
    for name, outer in holders.items():
        children.setdefault(outer[-1] if outer else None, []).append(name)
    above: dict[str, tuple[str, ...]] = {}

    def visit(name: str, chain: tuple[str, ...]) -> None:
        inside = children.get(name, [])
        cost = costs[name]
        wraps = len(inside) == 1 and (cost.self_s or 0) <= 0.05 * (_seconds(cost) or 0)
        if not (wraps or (inside and not cost.calls and name != TOP_LEVEL)):
            above[name] = chain
            chain = (*chain, name)
        for child in inside:
            visit(child, chain)

    for name in children.get(None, ()):
        visit(name, ())

    def row(name: str) -> Row:
        return {**flat.row(name), "tone": "heading" if name in children else ""}

    def fit(row: Row, width: int) -> str:
        name = row["module"]
        indent = "  " * min(len(above[name]), _DEEPEST_INDENT)
        outer = above[name][-1] if above[name] else ""
        if name == names.prefix or name == TOP_LEVEL:
            return f"{indent}{row['type']}"
        within = outer if outer != TOP_LEVEL and len(outer) > len(names.prefix) else None
        return indent + names.fit(name, width - len(indent), within)

    def starts_folded(height: int) -> list[str]:
        """Numbered blocks, where the whole tree does not fit: they are then compared at a glance."""
        return (
            [name for name in above if name in children and name[-1].isdigit()] if len(above) > height else []
        )

    columns = [dataclasses.replace(flat.columns[0], fit=fit), *_FIGURES]
    return Table(
        columns,
        list(above),
        row,
        FIELDS,
        empty=empty,
        headings=above.__getitem__,
        flat=flat,
        starts_folded=starts_folded,
        title_under=lambda name: name.removeprefix(f"{names.prefix}."),
    )


def printed_tree(profile: Profile) -> Table:
    """The tree for a text command, which has no headings to fold and no bars."""
    tree = profile_tree(profile)
    first = tree.columns[0]
    name = dataclasses.replace(first, text=lambda row: first.fit(row, 10_000) if first.fit else "")
    columns = [name, *(column for column in _FIGURES if column.title)]
    return dataclasses.replace(tree, columns=columns, row=profile_table(profile).row)
