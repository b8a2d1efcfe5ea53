"""Gathers the lines of a diagnostics file into tensors, and describes each once it is whole."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from ...common.names import natural_key
from ...events import DiagnosticsRead, Event, Note
from ...events.diagnostics import FileTensor, NaNSkimmed, TensorDescribed
from ...run.diagnostics import DiagnosticsIndex, IndexEntry, Span, pack_page
from . import diagnostics
from .declared_limits import declared_limits, limit_facts

_OPEN_TENSORS = 64  # Ranks that share a file cut into each other's tensors.
_FIRST_LINE = re.compile(r".{0,200}?module=([^,\n]+),(?: type=\S+)? (?:dim=0,|bin-)")
_NAN_MAXIMUM = re.compile(r", max [^\[\n]*\[[^\]\n]*nan\]")


@dataclass
class _OpenTensor:
    """A tensor of which more lines may come."""

    type: str | None
    rows: diagnostics.Rows = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    blocks: list[diagnostics.Block] = field(default_factory=list)
    described: bool = False


class DiagnosticsText:
    """The tensors of one run."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._entries: dict[str, IndexEntry] = {}
        self._open: dict[str, _OpenTensor] = {}
        self._changed = False
        self._has_limits = False
        self._repeats = False
        self._notes: dict[str, str] = {}
        self.blocks = 0

    def feed(
        self, text: str, path: str, number: int, others: Callable[[str, int], Iterator[Event]]
    ) -> Iterator[Event]:
        """Reads whole lines, starting at the line `number`. Those that are not diagnostics go to `others`."""
        page = b""
        at = 0
        while at < len(text):
            block = diagnostics.BLOCK.match(text, at)
            if block:
                end = block.end()
                page = page or pack_page(text)
                yield from self._add(block, Span(page, at, end, path, number))
            else:
                ahead = text.find("module=", text.find("\n", at) + 1 or len(text))
                end = len(text) if ahead < 0 else text.rfind("\n", at, ahead) + 1
                yield from others(text[at:end], number)
            number += text.count("\n", at, end)
            at = end

    def changes(self, caught_up: bool, settled: bool) -> Iterator[Event]:
        """Yields the events for what has been read. `settled` says that the last tensor, too, has all its lines."""
        if caught_up:
            names = list(self._open)
            for name in names if settled else names[:-1]:
                yield from self._describe(name, self._open[name])
            if self._open and not settled and self._changed:
                self._enter(*next(reversed(self._open.items())))
        if self._changed and self._entries:
            self._changed = False
            yield DiagnosticsRead(self._run, DiagnosticsIndex(self._entries))
        if caught_up and self.blocks:
            yield from self._note("limits", "" if self._has_limits else "No limits in this file")
            repeats = "Tensors come more than once, as from several ranks or runs. Each shows its last lines."
            yield from self._note("repeats", repeats if self._repeats else "")

    def _note(self, topic: str, text: str) -> Iterator[Note]:
        if self._notes.get(topic, "") != text:
            self._notes[topic] = text
            yield Note(self._run, topic, text)

    def _add(self, block: re.Match[str], span: Span) -> Iterator[Event]:
        self.blocks += 1
        name = block["name"]
        tensor = self._open.pop(name, None)
        if tensor is None:
            tensor = _OpenTensor(block["type"])
            self._repeats |= name in self._entries
        self._open[name] = tensor
        tensor.rows.update(diagnostics.rows_of(block[0]))
        tensor.spans.append(span)
        tensor.described = False
        self._changed = True
        tensor.blocks.append((block[0], span.path, span.first_line))
        self._has_limits = self._has_limits or bool(declared_limits(name, tensor.type))
        if len(self._open) > _OPEN_TENSORS:
            oldest = next(iter(self._open))
            yield from self._describe(oldest, self._open.pop(oldest))

    def _enter(self, name: str, tensor: _OpenTensor) -> FileTensor:
        described = diagnostics.describe(name, tensor.type, tensor.rows)
        self._entries[name] = IndexEntry(natural_key(name), described, tuple(tensor.spans))
        self._changed = True
        return described

    def _describe(self, name: str, tensor: _OpenTensor) -> Iterator[Event]:
        if tensor.described:
            return
        tensor.described = True
        described = self._enter(name, tensor)
        yield TensorDescribed(self._run, described, f"{tensor.spans[0].path}:{tensor.spans[0].first_line}")
        yield from limit_facts(self._run, described, tensor.blocks)


def skim(run: str, text: str, path: str) -> Iterator[Event]:
    """The facts that a quick search turns up. The full reading sends them again, with line numbers."""
    for class_name in ("Balancer[", "AbsValuePenalizer["):
        at = text.find(class_name)
        while at >= 0:
            start = text.rfind("\n", 0, at) + 1
            block = diagnostics.BLOCK.match(text, start) if ".output" in text[start:at] else None
            if block and _is_whole(block):
                tensor = diagnostics.describe(block["name"], block["type"], diagnostics.rows_of(block[0]))
                for fact in limit_facts(run, tensor, [(block[0], path, 1)]):
                    yield replace(fact, source=path)
            at = text.find(class_name, block.end() if block else text.find("\n", at))
    if "mean=nan, rms=nan" in text and _NAN_MAXIMUM.search(text):
        yield NaNSkimmed(run)


def _is_whole(block: re.Match[str]) -> bool:
    """Whether a block runs from a tensor's dim 0 to the start of a later tensor's dim 0."""
    following = _FIRST_LINE.match(block.string, block.end())
    starts = block.string.startswith(" dim=0,", block.end("head"))
    return starts and following is not None and following[1] > block["name"]
