"""The settings that runs save beside their logs, and those in which runs differ."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...common.masking import masked_setting
from ..base import limits
from ..base.checkpoint_names import TRAINER_ARGUMENTS

_FILE = re.compile(
    r"(?:\w+_)?(?:hparams|hyperparam(?:eter)?s|hyp|opt|args|arguments|config|params|settings|options|cfg)\.(?:ya?ml|json)"
)
_FOLDERS = ("", ".hydra")
_LARGEST_BYTES = 2**20
_MOST = 5000
_MAX_VISITS = 100_000  # With YAML's aliases, a small file can stand for billions of members.
_LONGEST_VALUE = 2000
_DEEPEST = 6
# These differ between any two runs, and explain nothing.
_IDENTITY = re.compile(
    r"(?:.*[._-])?(?:(?:output|out|save|log|logging|work|exp|run|ckpt|checkpoint|root)[_-]?(?:dir|path|folder)"
    r"|(?:run|exp|experiment|job)[_-]?(?:name|id)|timestamp|hostname|pid|port|local_rank)|name|_wandb.*",
    re.IGNORECASE,
)


def read_folder(folder: str) -> tuple[dict[str, str], list[limits.LimitError]]:
    """Returns the settings that are saved in a folder, and the refusals of files that are past a limit.

    A file that cannot be understood holds no settings.
    """
    found: dict[str, str] = {}
    refusals = []
    for inner in _FOLDERS:
        with contextlib.suppress(OSError):
            for entry in sorted(os.scandir(os.path.join(folder, inner)), key=lambda entry: entry.name):
                if (entry.name == TRAINER_ARGUMENTS or _FILE.fullmatch(entry.name)) and entry.is_file():
                    try:
                        with limits.refusing(entry.path):
                            found |= _read_file(entry.path)
                    except limits.LimitError as error:
                        refusals.append(error)
    return found, refusals


def _read_file(path: str) -> dict[str, str]:
    if os.path.getsize(path) > _LARGEST_BYTES:
        raise limits.LimitError(f"is larger than tmon's limit of {_LARGEST_BYTES >> 20} MiB for settings")
    if os.path.basename(path) == TRAINER_ARGUMENTS:  # None of its code runs.
        from ..checkpoints.torch_file import read_attributes

        return flatten(read_attributes(path))
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        text = file.read()
    return parse_json(text) if path.endswith(".json") else _parse_yaml(text)


def parse_json(text: str) -> dict[str, str]:
    """Returns the settings in JSON, or none if it is malformed. Raises LimitError."""
    try:
        return flatten(limits.load_json(text))
    except ValueError:
        return {}


def _parse_yaml(text: str) -> dict[str, str]:
    import yaml

    class Loader(yaml.BaseLoader):
        """Makes only strings, lists and dicts, whatever classes the file's tags name."""

        depth = 0

        def compose_node(self, parent: Any, index: Any) -> Any:
            if self.depth > limits.MAX_NESTING:
                raise limits.too_deep("YAML")
            self.depth += 1
            node = super().compose_node(parent, index)
            self.depth -= 1
            return node

    try:
        return flatten(yaml.load(text, Loader))
    except (yaml.YAMLError, ValueError, OverflowError):  # The last two come from impossible escapes.
        return {}


def flatten(value: object) -> dict[str, str]:
    """Returns the settings in nested dicts, with their names joined by dots. Raises LimitError."""
    found: dict[str, str] = {}
    for visits, (name, item) in enumerate(_members(value, "", 0)):
        if visits == _MAX_VISITS:
            raise limits.LimitError(f"expands past tmon's limit of {_MAX_VISITS:,} settings")
        if name and (text := _as_text(item)) is not None:
            found[name] = text
        if len(found) == _MOST:
            break
    return found


def differences(runs: Mapping[str, Mapping[str, str]]) -> dict[str, dict[str, str]]:
    """Returns, for each run, the settings in which the runs differ. Secrets are masked."""
    values: dict[str, set[object]] = {}
    for settings in runs.values():
        for name, value in settings.items():
            values.setdefault(name, set()).add(_meaning(value))
    varied = {name for name, each in values.items() if len(each) > 1 and not _IDENTITY.fullmatch(name)}
    varied -= {name for name in varied if all(_is_path_of(run, each.get(name)) for run, each in runs.items())}
    return {
        run: {name: masked_setting(name, value) for name, value in each.items() if name in varied}
        for run, each in runs.items()
    }


def _is_path_of(run: str, value: str | None) -> bool:
    """Whether a setting, whatever it is called, only says where the run is kept. True if the run lacks it."""
    return value is None or ("/" in value and os.path.basename(value.rstrip("/")) == os.path.basename(run))


def _meaning(value: str) -> object:
    try:
        return repr(float(value))
    except ValueError:
        return value.lower()


def _members(value: object, name: str, depth: int) -> Iterator[tuple[str, object]]:
    """Yields the value and everything in its dicts, each with its name."""
    yield name, value
    if not isinstance(value, dict) or depth == _DEEPEST:
        return
    if "value" in value and value.keys() <= {"value", "desc"}:  # As Weights & Biases wraps each.
        yield from _members(value["value"], name, depth + 1)
        return
    for key, item in value.items():
        own = str(key)[:_LONGEST_VALUE] if isinstance(key, str | int | float) else "?"
        yield from _members(item, f"{name}.{own}" if name else own, depth + 1)


def _as_text(value: object) -> str | None:
    """Returns a scalar or a flat list as text, cut short if it is long. None for any other value."""
    if isinstance(value, int) and value.bit_length() > _LONGEST_VALUE:
        return None
    if value is None or isinstance(value, str | int | float):
        return str(value)[:_LONGEST_VALUE]
    if not isinstance(value, list | tuple):
        return None
    items = []
    length = 0
    for item in value:
        text = _as_text(item) if isinstance(item, str | int | float) else None
        if text is None:
            return None
        items.append(text)
        length += len(text) + 2
        if length > _LONGEST_VALUE:
            items.append("...")
            break
    return f"[{', '.join(items)}]"
