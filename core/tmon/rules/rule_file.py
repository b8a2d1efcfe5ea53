"""Reads and checks the user's options on rules: watchpoints, plugins, and TOML files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from ..common.errors import TmonError
from ..common.toml_file import read_toml
from ..events import SEVERITIES
from ..feed import watch_syntax
from ..feed.request import Ignore, Setting, Watchpoint
from .base import Rule
from .config import RuleConfig
from .registry import all_rules, built_in_rules, is_number

_TABLES = {"watch": ("rule", "name", "severity"), "ignore": ("rule", "tensors")}
_HINT = (
    "It holds [[watch]] tables (rule, name, severity), [[ignore]] tables (rule, tensors) and [settings.RULE]."
)


def read_config(watch: Sequence[str], rule_files: Sequence[str], plugins: Sequence[str]) -> RuleConfig:
    """Raises TmonError for any of them that cannot be used."""
    for text in watch:
        watch_syntax.parse(text)
    paths = tuple(map(os.path.abspath, plugins))
    if paths:
        all_rules(paths)
    files = [read_rules(path, paths) for path in rule_files]
    return RuleConfig(
        (*map(Watchpoint, watch), *(watchpoint for file in files for watchpoint in file.watchpoints)),
        tuple(ignore for file in files for ignore in file.ignores),
        tuple(setting for file in files for setting in file.settings),
        paths,
    )


def read_rules(path: str, plugins: Sequence[str] = ()) -> RuleConfig:
    """Reads one rules file, which may name the rules of these plugins."""
    document = _document(path)
    for key in document.keys() - {*_TABLES, "settings"}:
        raise TmonError(f"{path} has an unknown entry, `{key}`.", _HINT)
    rules = all_rules(plugins)
    tables = enumerate(_tables(document, "watch", path), 1)
    watchpoints = tuple(_watchpoint(table, f"{path}, [[watch]] {number}") for number, table in tables)
    ignores = tuple(Ignore(**table) for table in _tables(document, "ignore", path))
    for ignore in ignores:
        _named(ignore.rule, rules, path)
    settings = _settings(document.get("settings", {}), rules, path)
    if not (watchpoints or ignores or settings):
        raise TmonError(f"{path} holds no rules.", _HINT)
    return RuleConfig(watchpoints, ignores, settings)


def _document(path: str) -> dict[str, Any]:
    try:
        return read_toml(path, _HINT)
    except OSError as error:
        raise TmonError(f"Cannot read the rules in {path}: {error.strerror}.", "Check the path.") from None


def _tables(document: dict[str, Any], name: str, path: str) -> list[dict[str, str]]:
    tables = document.get(name, [])
    tables = tables if isinstance(tables, list) else [tables]
    for number, table in enumerate(tables, 1):
        if not isinstance(table, dict) or "rule" not in table:
            raise TmonError(f"{path}, [[{name}]] {number}: `rule` is missing.", _HINT)
        for key, value in table.items():
            if key not in _TABLES[name] or not isinstance(value, str):
                problem = "must be a string" if key in _TABLES[name] else "is not a known key"
                raise TmonError(f"{path}, [[{name}]] {number}: `{key}` {problem}.", _HINT)
    return tables


def _watchpoint(table: dict[str, str], place: str) -> Watchpoint:
    severity = table.get("severity", "warning").lower()
    if severity not in SEVERITIES:
        raise TmonError(
            f"{place}: no severity is called `{severity}`.", f"Use one of {', '.join(SEVERITIES)}."
        )
    try:
        watch_syntax.parse(table["rule"])
    except TmonError as error:
        raise TmonError(f"{place}: {error.message}", error.hint) from None
    return Watchpoint(table["rule"], table.get("name", ""), severity)


def _named(name: str, rules: Sequence[type[Rule]], path: str) -> list[type[Rule]]:
    named = [rule for rule in rules if rule.name == name]
    if not named:
        raise TmonError(
            f"{path}: no built-in rule is called `{name}`, and no plugin has one of that name.",
            f"The rules are: {', '.join(sorted({rule.name for rule in rules}))}.",
        )
    return named


def _settings(tables: object, rules: Sequence[type[Rule]], path: str) -> tuple[Setting, ...]:
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise TmonError(
            f"{path}: settings go in a table for each rule.", "Write [settings.grad_spike], for example."
        )
    settings = []
    for name, table in tables.items():
        named = _named(name, rules, path)
        defaults = {key: value for rule in named for key, value in rule.settings.items()}
        is_ours = any(rule in built_in_rules() for rule in named)
        for key, value in table.items():
            place = f"{path}, [settings.{name}]"
            if key not in defaults:
                hint = f"Its settings are: {', '.join(defaults)}." if defaults else "It has no settings."
                raise TmonError(f"{place}: {name} has no setting called `{key}`.", hint)
            hint = f"Its default is {defaults[key]:g}."
            if not is_number(value):
                raise TmonError(f"{place}: `{key}` must be a finite number.", hint)
            if is_ours and value <= 0 < defaults[key]:
                raise TmonError(
                    f"{place}: `{key}` must be above 0.", f"{hint} [[ignore]] switches a rule off."
                )
            for low, high in (rule.setting_ranges[key] for rule in named if key in rule.setting_ranges):
                if not low <= value <= high:
                    bound = f"at least {low:g}" if value < low else f"at most {high:g}"
                    raise TmonError(
                        f"{place}: `{key}` must be {bound}.", "The probe sends nothing beyond that."
                    )
            settings.append(Setting(name, key, value))
    return tuple(settings)
