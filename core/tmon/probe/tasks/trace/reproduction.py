"""Writes captured ops as a script that runs them again. The job's text enters it only as string literals."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....common.wording import size
from .capture import Capture, Copy
from .private_files import create, save

_MAX_INLINE_ELEMENTS = 512
_MAX_INLINE_BYTES = 4 << 20
_HEAD = Path(__file__).with_name("script_head.py")


class Reproduction:
    """One script, in a folder of its own with the files of its large tensors."""

    def __init__(
        self, directory: str, max_bytes: int = 4 << 30, inline_elements: int = _MAX_INLINE_ELEMENTS
    ) -> None:
        self._directory = Path(directory)
        self._max_bytes = max_bytes
        self._inline_elements = inline_elements
        self._bytes = 0
        self._inline_bytes = 0
        self._functions: list[str] = []

    def add(self, capture: Capture) -> None:
        """Adds an op to the script. Raises OSError at the size cap or on a full disk."""
        call = capture.call
        number = len(self._functions)
        place = "".join(
            f" {word} {text}" for word, text in (("in", call.module), ("at", call.source)) if text
        )
        title = ascii(f"op {call.index} {call.schema.name}{place}")
        inline = self._inline_elements if self._inline_bytes < _MAX_INLINE_BYTES else 1
        body = _Body(f"op-{number:05}.pt", inline)
        try:
            lines = body.lines(capture, title)
        except _Unsupported as reason:
            lines = [f"return not_run({title}, {str(reason)!a})"]
            body.stored = {}
        if body.stored:
            self._bytes += sum(tensor.numel() * tensor.element_size() for tensor in body.stored.values())
            if self._bytes > self._max_bytes:
                raise OSError(0, f"it reached its cap of {size(self._max_bytes)}")
            save(body.stored, self._directory / body.file)
        self._functions.append("\n    ".join([f"@step\ndef op_{number}():", *lines]))
        self._inline_bytes += len(self._functions[-1])

    def discard(self) -> None:
        self._directory.rmdir()

    def write(self, problem: str | None = None) -> str:
        parts = [_HEAD.read_text(encoding="utf-8").rstrip(), *self._functions]
        ending = []
        if self._bytes:
            ending.append(f"FOLDERS.append(Path({os.path.abspath(self._directory)!a}))")
        if problem:
            warning = f"This script is INCOMPLETE: {problem}."
            ending.append(f"print({warning!a})")
        parts.append("\n    ".join(['if __name__ == "__main__":', *ending, "main()"]))
        path = self._directory / "repro.py"
        with create(path) as file:
            file.write(("\n\n\n".join(parts) + "\n").encode())
        return str(path)


class _Unsupported(Exception):
    """The op cannot be run by a script. The message says why."""


class _Body:
    """The function for one op."""

    def __init__(self, file: str, inline_elements: int) -> None:
        self.file = file
        self.stored: dict[str, Tensor] = {}
        self._inline_elements = inline_elements
        self._names: dict[int, str] = {}
        self._lines: list[str] = []

    def lines(self, capture: Capture, title: str) -> list[str]:
        schema = capture.call.schema
        if schema.communicates:
            raise _Unsupported("it needs the other ranks")
        if not schema.name.startswith(("aten.", "prims.", "quantized.")):
            raise _Unsupported("it is not one of torch's own ops")
        args = [self._literal(value) for value in capture.args]
        kwargs = {name: self._literal(value) for name, value in capture.kwargs.items()}
        written = [
            args[i] if i < len(args) else kwargs.get(schema.arguments[i], "None") for i in schema.writes
        ]
        recorded = [
            self._recorded(copy, f"result{i}") if schema.defines(i) else "None"
            for i, copy in enumerate(capture.outputs)
        ]
        comparable = ", comparable=False" if schema.random else ""
        if capture.generator is not None:
            on, state = capture.generator
            self.stored["generator"] = state
            self._lines.append(f"same_numbers = seed({on!a}, data['generator'])")
            comparable = ", same_numbers"
        # `from`, in random_.from, is a keyword.
        op = f"torch.ops.{schema.name}".replace(".from", ".__getattr__('from')")
        named = [
            f"**{{{name!a}: {value}}}" if name == "from" else f"{name}={value}"
            for name, value in kwargs.items()
        ]
        return [
            *([f"data = stored({self.file!a})"] if self.stored else []),
            *self._lines,
            f"result = {op}({', '.join([*args, *named])})",
            f"recorded = [{', '.join(recorded)}]",
            f"return check({title}, result, [{', '.join(written)}], recorded{comparable})",
        ]

    def _literal(self, value: Any) -> str:
        if isinstance(value, Copy):
            return self._names.get(id(value)) or self._input(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self._literal, value))}]"
        if isinstance(value, torch.device):
            return f"device({str(value)!a})"
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if isinstance(value, complex):
            return f"complex({value.real!r}, {value.imag!r})"
        if value is None or type(value) in (bool, int, float, str):
            return ascii(value)
        raise _Unsupported(f"it takes a {type(value).__name__}")

    def _input(self, copy: Copy) -> str:
        name = self._names[id(copy)] = f"x{len(self._names)}"
        values = self._values(copy, name)
        if copy.stride is None:
            self._lines.append(f"{name} = {values}.to(device({copy.device!a}))")
        else:
            offset = "" if copy.offset is None else f", {copy.offset}"
            self._lines.append(
                f"{name} = laid_out({values}, {copy.shape}, {copy.stride}, {copy.device!a}{offset})"
            )
        return name

    def _recorded(self, copy: Copy, name: str) -> str:
        values = self._values(copy, name)
        return values if copy.stride is None else f"laid_out({values}, {copy.shape}, {copy.stride}, 'cpu')"

    def _values(self, copy: Copy, name: str) -> str:
        values = copy.values
        if values is None:
            raise _Unsupported("it works on a kind of tensor that cannot be copied")
        if copy.stride is None or values.numel() > self._inline_elements:
            self.stored[name] = values
            return f"data[{name!a}]"
        return f"torch.tensor({self._literal(values.flatten().tolist())}, dtype={values.dtype})"
