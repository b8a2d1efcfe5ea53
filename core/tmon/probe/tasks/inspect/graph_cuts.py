"""Follows one forward pass, to tell why modules that ran get no gradient, and at which line.

Autograd keeps no record of a `detach`. It shows in one of three ways:

- A later module is given the same memory without a graph.
- The source of the function that called the module has a call such as `.detach()` on the output.
- The next module that trains is given a copy, as made through `numpy()`. That is a tensor without a graph
  which has the width of the output, and not the size of any of the data.
"""

from __future__ import annotations

import linecache
import math
import re
import weakref
from collections.abc import Callable, Collection, Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from ....common.names import TOP_LEVEL, lineage
from ....events import Break
from ...hooks import frames, internals
from ...hooks.frames import is_own_file, own_line
from ...hooks.structure import tensors_in
from ...job.models import Site
from ...kernels import readable
from .inspection import runs_eagerly
from .mode_layers import is_training

_MAX_CALL_SITES = 4
_CUTS = re.compile(r"\.(?:detach_?\(|data\b|numpy\(|item\(|tolist\(|argmax\()|\b(?:tensor|Tensor|Variable)\(")
_EXPORTS = re.compile(r"\.(?:numpy|tolist)\(")
_SWITCHES_OFF = re.compile(r"\b(?:no_grad|inference_mode|set_grad_enabled)\b")
_ASSIGNMENT = re.compile(r"\s*(?:return\b|([\w, ]+?)\s*[-+*]?=(?!=))")


class Cut(NamedTuple):
    """How the graph is cut, and the `file:line` that does it."""

    how: Break
    source: str | None


class _CallSite(NamedTuple):
    """The line that has called a module, and the last line of its function."""

    file: str
    line: int
    end: int


class GraphCuts:
    """Is told of each module's input and output, and fills in `cuts` for the modules that get no gradient."""

    def __init__(self, without_gradient: Collection[str], with_gradient: Collection[str]) -> None:
        """The arguments name the modules whose own parameters have got no gradient, and those whose have."""
        self.cuts: dict[str, Cut] = {}  # By the module's name.
        self._without_gradient = without_gradient
        self._with_gradient = with_gradient
        # The modules that get a gradient themselves, or contain one that does.
        self._partly_trained = {path for name in with_gradient for path in (TOP_LEVEL, *lineage(name))}
        # The modules without a gradient that have run with a graph since the last one that gets a gradient.
        self._chain: list[str] = []
        self._call_sites: list[_CallSite] = []
        self._output: tuple[weakref.ref[UntypedStorage], int] | None = None  # Its storage and its address.
        self._output_shape: tuple[int, ...] = ()
        self._data_sizes: set[int] = set()  # Of the inputs without a graph that came before any chain.
        self._has_frozen_output = False  # Since the chain began, a layer with parameters has given no graph.

    def on_input(self, site: Site, module: nn.Module, args: tuple[Any, ...]) -> None:
        if (self._chain and site.name not in self._with_gradient) or not runs_eagerly():
            return
        given = (readable(tensor) for _, tensor in tensors_in(args) if not tensor.requires_grad)
        inputs = [each for each in given if each is not None]
        if not self._chain:
            self._data_sizes.update(each.numel() for each in inputs)
            return
        computed = [
            each for each in inputs if each.is_floating_point() and each.numel() not in self._data_sizes
        ]
        is_copy = not self._has_frozen_output and any(map(self._has_width_of_output, computed))
        source = _first_line(_line_that_exports, reversed(self._call_sites)) if computed else None
        self.end_chain(detached=is_copy or any(map(self._is_output, inputs)), source=source)

    def _has_width_of_output(self, tensor: Tensor) -> bool:
        """Returns whether a tensor may be the chain's output, also flattened or pooled over its positions."""
        shape = self._output_shape
        if len(shape) < 2 or tensor.ndim < 2:
            return False
        return tensor.numel() == math.prod(shape) or tensor.shape[-1] in (shape[1], shape[-1])

    def _is_output(self, tensor: Tensor) -> bool:
        """Whether a tensor has the memory of the chain's output. Freed memory may have gone to another tensor."""
        if self._output is None:
            return False
        storage, address = self._output
        return tensor.data_ptr() == address and tensor.untyped_storage() is storage()

    def on_output(self, site: Site, module: nn.Module, output: object) -> None:
        if not runs_eagerly():
            return
        lacks_gradient = site.name in self._without_gradient
        with_graph = [tensor for _, tensor in tensors_in(output) if tensor.requires_grad]
        if self._chain and not with_graph and site.leaf and next(module.parameters(), None) is not None:
            self._has_frozen_output = True
        if not torch.is_grad_enabled():
            if lacks_gradient and site.name not in self.cuts:
                self.cuts[site.name] = _without_grad(module)
            return
        if lacks_gradient and site.leaf and not with_graph:
            self.cuts[site.name] = Cut(
                Break.UNLINKED, frames.definition_of(type(module).forward) or own_line()
            )
        elif lacks_gradient and site.name not in self._partly_trained:
            self._chain.append(site.name)
        if self._chain and with_graph and site.name not in self._partly_trained:
            with internals.quiet():
                values = readable(with_graph[0].detach())
            if values is None:
                self._output = None
                self._output_shape = ()
            else:
                self._output = weakref.ref(values.untyped_storage()), values.data_ptr()
                self._output_shape = tuple(values.shape)
            self._call_sites = [*self._call_sites[1 - _MAX_CALL_SITES :], *_users_call_site()]

    def end_chain(self, detached: bool = False, source: str | None = None) -> None:
        """Records one cut for all the modules of the chain: their output was either detached or never used."""
        source = _first_line(_line_that_cuts, reversed(self._call_sites)) or source
        if source or detached:
            cut = Cut(Break.DETACHED, source or own_line())
        else:
            last = self._call_sites[-1] if self._call_sites else None
            cut = Cut(Break.UNUSED, None if last is None else f"{last.file}:{last.line}")
        self.cuts.update(dict.fromkeys(self._chain, cut))
        self._chain = []
        self._call_sites = []
        self._output = None
        self._has_frozen_output = False


def _first_line(search: Callable[[Any], str | None], places: Iterable[object]) -> str | None:
    """Returns the `file:line` that `search` finds in the first place where it finds one."""
    return next(filter(None, map(search, places)), None)


def _without_grad(module: nn.Module) -> Cut:
    """Tells why a module runs without gradients, and at which line they were switched off."""
    stack = list(frames.stack())
    if internals.in_function_forward():
        inside = [at for at, frame in enumerate(stack) if frame.f_code.co_filename.endswith("checkpoint.py")]
        outside = (
            frame for frame in stack[max(inside, default=0) :] if is_own_file(frame.f_code.co_filename)
        )
        caller = next(outside, None)
        return Cut(Break.CHECKPOINT, caller and f"{caller.f_code.co_filename}:{caller.f_lineno}")
    source = _first_line(_line_that_switches_off, stack) or own_line()
    return Cut(Break.NO_GRAD if is_training(module) else Break.FROZEN, source)


def _line_that_switches_off(frame: FrameType) -> str | None:
    """Searches upwards from the running line of one of the user's functions, for `no_grad` or the like."""
    file = frame.f_code.co_filename
    lines = range(frame.f_lineno, frame.f_code.co_firstlineno - 1, -1) if frames.is_users_file(file) else ()
    return next(
        (f"{file}:{line}" for line in lines if _SWITCHES_OFF.search(linecache.getline(file, line))), None
    )


def _users_call_site() -> list[_CallSite]:
    """Returns where the user's code called the module, or nothing if torch's did, as in a Sequential."""
    caller = next(
        each for each in frames.stack() if not each.f_code.co_filename.endswith("modules/module.py")
    )
    code = caller.f_code
    if not frames.is_users_file(code.co_filename):
        return []
    return [_CallSite(code.co_filename, caller.f_lineno, max(line or 0 for _, _, line in code.co_lines()))]


def _line_that_exports(place: _CallSite) -> str | None:
    """Searches the lines that have run since the module's call, for values that leave torch."""
    running = (frame.f_lineno for frame in frames.stack() if frame.f_code.co_filename == place.file)
    end = min((line for line in running if place.line <= line <= place.end), default=place.end)
    texts = {
        line: linecache.getline(place.file, line).partition("#")[0] for line in range(place.line, end + 1)
    }
    return next((f"{place.file}:{line}" for line, text in texts.items() if _EXPORTS.search(text)), None)


def _line_that_cuts(place: _CallSite) -> str | None:
    """Finds a line that detaches the module's output, or a variable that was assigned from it.

    A value that is only logged is not assigned, and so does not count.
    """
    names: set[str] = set()
    for line in range(place.line, place.end + 1):
        text = linecache.getline(place.file, line).partition("#")[0]
        if "backward(" in text:
            break
        assignment = _ASSIGNMENT.match(text)
        if assignment and (line == place.line or names & set(re.findall(r"\w+", text[assignment.end() :]))):
            if _CUTS.search(text):
                return f"{place.file}:{line}"
            names.update(re.findall(r"\w+", assignment[1] or ""))
    return None
