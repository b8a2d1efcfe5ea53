"""An experiment directory: its logs, merged into one run."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from ..errors import TmonError
from ..formats.train_log import KNOWN_SHAPES
from ..names import natural_key
from .found_files import FoundFiles

_DEEPEST = 3  # lightning_logs/version_0/metrics.csv, under an experiment's own directory.
_MOST_DIRECTORIES = 500
_LOG_NAME = re.compile(
    r".*\.(?:log|out|err|txt|csv|tsv|jsonl?|ndjson|o\d+)(?:\.\d+)?|(?:log|stdout|stderr)(?:[-_.].*)?"
)
# Hugging Face saves these beside its history. They are large, or repeat it for the best model.
_NOT_A_LOG = re.compile(r"(?:vocab|merges|tokenizer|tokens|config|\w+_config|\w+_results)\.\w+")


class Directory(FoundFiles):
    def _notes(self) -> dict[str, str]:
        places = {os.path.dirname(path) for path in self.paths}
        merged = (
            f"Logs from {len(places)} directories are merged, and the later one wins. "
            "To compare experiments, give each as a path of its own."
        )
        return {**super()._notes(), "merged": merged if len(places) > 1 else ""}

    def _candidates(self) -> Iterable[str]:
        paths = []
        for count, (directory, children, names) in enumerate(os.walk(self.name)):
            if count == _MOST_DIRECTORIES:
                break
            deep = os.path.relpath(directory, self.name).count(os.sep) + 1 >= _DEEPEST
            children[:] = [] if deep else sorted(child for child in children if not child.startswith("."))
            paths += [
                os.path.join(directory, name)
                for name in names
                if _LOG_NAME.fullmatch(name.lower()) and not _NOT_A_LOG.fullmatch(name)
            ]
        # icefall's decoding logs and transcripts lie beside its train logs.
        if icefall := [path for path in paths if os.path.basename(path).startswith("log-train")]:
            return icefall
        # Each checkpoint holds the whole history up to it.
        states = sorted((path for path in paths if path.endswith("trainer_state.json")), key=natural_key)
        return set(paths) - set(states[:-1])

    def _problem(self) -> TmonError | None:
        if self.paths:
            return None
        return TmonError(
            f"{self.name} holds no log in a shape that tmon knows.", hint=f"It reads {KNOWN_SHAPES}."
        )
