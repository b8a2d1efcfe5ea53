"""Arranges a table of tensors under the modules that hold them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ..names import TOP_LEVEL, lineage, split_name
from .table import Row, Table

_DEEPEST_INDENT = 6
_NAME_WIDTH = 30


class Module(NamedTuple):
    """The key of a heading."""

    path: str


def module_of(tensor: str) -> str:
    owner, kind = split_name(tensor)
    if kind in ("param_value", "param_grad", "buffer"):
        return owner.rpartition(".")[0]
    return "" if owner == TOP_LEVEL else owner


def as_tree(flat: Table, heading: Callable[[str], Row]) -> Table:
    """A module with modules inside it gets a heading. A leaf's few tensors go under its parent's."""
    keys, groups = _arranged(tuple(flat.keys))

    def row(key: Any) -> Row:
        if isinstance(key, Module):
            depth, name = key.path.count("."), key.path.rpartition(".")[2]
            return {**heading(key.path), "tone": "heading", "shown": " " * min(depth, _DEEPEST_INDENT) + name}
        group = groups[key]
        indent = " " * min(group.count(".") + 1, _DEEPEST_INDENT) if group else ""
        return {**flat.row(key), "shown": f"{indent}{key[len(group) + 1 :] if group else key}"}

    def headings(key: Any) -> list[Module]:
        paths = lineage(key.path.rpartition(".")[0] if isinstance(key, Module) else groups[key])
        return list(map(Module, paths)) if paths[0] else []

    columns = [
        dataclasses.replace(column, width=_NAME_WIDTH, text=lambda row: str(row["shown"]))
        if column.field == "tensor"
        else column
        for column in flat.columns
    ]
    return Table(columns, keys, row, flat.fields, empty=flat.empty, headings=headings, flat=flat)


@functools.lru_cache(maxsize=4)
def _arranged(names: tuple[str, ...]) -> tuple[list[Any], dict[str, str]]:
    """The names are in the order of a tree, and change far less often than their figures."""
    modules = [module_of(name) for name in names]
    parents = {module.rpartition(".")[0] for module in modules}
    for parent in list(parents):
        while parent:
            parent = parent.rpartition(".")[0]
            parents.add(parent)
    keys: list[Any] = []
    groups, opened = {}, {""}
    for name, module in zip(names, modules):
        group = groups[name] = module if module in parents else module.rpartition(".")[0]
        if group not in opened:
            paths = lineage(group)
            keys += [Module(path) for path in paths if path not in opened]
            opened.update(paths)
        keys.append(name)
    return keys, groups
