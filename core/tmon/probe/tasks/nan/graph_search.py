"""Narrows down where a NaN or Inf began on a step whose ops were not traced."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ....common.names import common_module
from ....events.numerics import BadValues, Cause, Origin
from ....events.summary import Summary
from ...hooks.internals import SHOWS_UNPACK_HOOKS, saved_tensors
from ...job.autograd_nodes import COMPILED_FUNCTION, custom_function, kind_of, op_name
from ...job.models import Models, Site
from ...job.parameters import is_packed
from ...job.timeline import Timeline
from ...kernels import all_finite, readable, summarize
from .graph import Edge, Graph
from .node_evidence import Suspicion, averages_nothing, ignores_every_label, suspicion_of

# These can add nothing to the graph even as it is recorded.
_DO_NOTHING = re.compile("Identity|Flatten|Unflatten|.*Dropout.*|DropPath|StochasticDepth")
# The names under which an op saves what it made. Fused attention has its own.
_RESULT = re.compile(r"result\d*|output|log_?sumexp")
_SAVE_NOTHING = Suspicion.PASSES_ON, Suspicion.UNLIKELY


def in_forward(
    graph: Graph, inputs: Sequence[tuple[Site, Tensor]], timeline: Timeline, models: Models
) -> Origin:
    """Finds the origin of a bad loss in its graph, which still holds what each op saved for backward."""
    masked = None  # An input that holds -Inf is to blame only if nothing in the graph is.
    for site, value in inputs:
        summary = _non_finite(value)
        if summary is not None:
            tensor = f"{site.name}.input"
            origin = Origin(Cause.IN_BATCH, "data", BadValues.of(summary), module=site.name, tensor=tensor)
            if summary.spoilt:
                return origin
            masked = masked or origin
    if timeline.may_hold_hooks and not SHOWS_UNPACK_HOOKS:
        return masked or Origin(Cause.FORWARD_UNSEEN, "forward")
    return _Search(graph, timeline, models).origin(masked)


class _Saved(NamedTuple):
    """A tensor that was saved for backward."""

    values: Tensor
    node: Any  # The node that made it, or None if it has no history.


def _may_be_by_design(node: Any, summary: Summary, by_product: bool, reaches_loss: bool) -> bool:
    """Whether a saved tensor that is not finite may be so in a healthy pass too.

    Masks hold infinities. So do by-products: memory-efficient attention pads its logsumexp with +Inf, and CTC's
    table is -Inf or uninitialised wherever no path leads.
    """
    if summary.nan:
        return by_product and not reaches_loss
    if by_product or not reaches_loss:
        return True
    return not summary.spoilt and not kind_of(node).startswith(("Addmm", "Mm", "Convolution"))


class _Search:
    """One search of one graph."""

    def __init__(self, graph: Graph, timeline: Timeline, models: Models) -> None:
        self._models = models
        self._graph = graph
        self._timeline = timeline
        self._finite: set[Edge] = set()  # The results that have been seen to be finite.

    def origin(self, masked_input: Origin | None) -> Origin:
        """Returns the origin. Nodes come in the order in which they ran, so the first bad value is nearest to it."""
        bad = [(node, *found) for node in self._graph.nodes for found in self._read_saved(node)]
        harmful = self._graph.reaching_the_loss(self._finite)
        for node, name, tensor in bad:
            summary = summarize(tensor.values)
            # A by-product is neither an input nor a result. Compiled code and fused kernels save them.
            by_product = tensor.node is None and bool(_RESULT.fullmatch(name) or custom_function(node))
            if _may_be_by_design(node, summary, by_product, node in harmful):
                continue
            values = BadValues.of(summary)
            if tensor.node is not None:
                return self.blame([tensor.node], values)
            if by_product:
                return masked_input or self.blame([node], values)
            return masked_input or self._from_outside(node, summary)
        return self.blame(self._graph.roots, None)

    def _read_saved(self, node: Any) -> list[tuple[str, _Saved]]:
        """Returns what the node saved that is not finite. Inputs come first: an op did not make what it was given."""
        bad = []
        for name, tensor in saved_tensors(node) or ():
            values = readable(tensor)
            if values is not None and values.is_floating_point() and not all_finite(values):
                if not is_packed(values, self._models):
                    bad.append((name, _Saved(values, tensor.grad_fn)))
            elif values is not None and tensor.grad_fn is not None:
                self._finite.add((tensor.grad_fn, tensor.output_nr))
        return sorted(bad, key=lambda item: item[1].node is node or _RESULT.fullmatch(item[0]) is not None)

    def _site_of(self, node: Any) -> Site | None:
        number = self._graph.number_of(node)
        return None if number is None else self._timeline.maker_of(number)

    def _knows_place_of(self, nodes: list[Any]) -> bool:
        """Whether a node without a module was certainly made outside all modules."""
        return self._timeline.complete and None not in map(self._graph.number_of, nodes)

    def _from_outside(self, node: Any, summary: Summary) -> Origin:
        """Returns the origin of a bad value that has no graph, such as a target or the output of frozen layers."""
        site = self._site_of(node)
        values = BadValues.of(summary)
        placed = self._knows_place_of([node])
        graphless = self._timeline.graphless_before(node._sequence_nr()) if placed else []
        frozen = tuple(each.name for each in graphless if not _DO_NOTHING.fullmatch(each.type))
        if frozen and site is not None:
            module = common_module(frozen)
            tensor = f"{module}.output"
            return Origin(
                Cause.FROZEN_MODULES, "forward", values, module=module, tensor=tensor, modules=frozen
            )
        return Origin(
            Cause.OUTSIDE_GRAPH,
            "data",
            values,
            module=site.name if site else None,
            ops=(op_name(node) or "an op",),
            modules=frozen,
            outside_modules=placed,
        )

    def blame(self, starts: list[Any], values: BadValues | None) -> Origin:
        """Walks up from nodes whose result is bad, as far as results that are known to be finite."""
        by_suspicion: dict[Suspicion, list[Any]] = defaultdict(list)
        finite = {node for node, position in self._finite if position == 0}
        seen = set()
        waiting = deque(starts)
        while waiting:
            node = waiting.popleft()
            parents = [parent for parent, _ in node.next_functions if parent is not None]
            if node in seen or node in finite or not parents:
                continue
            seen.add(node)
            suspicion = suspicion_of(node)
            by_suspicion[suspicion].append(node)
            if suspicion not in (Suspicion.CLEARED, Suspicion.PROVEN):
                waiting += parents
        worst = max(by_suspicion, default=Suspicion.CLEARED)
        suspects = by_suspicion[worst] if worst > Suspicion.PASSES_ON else starts
        # An operand that has no history, and that no node saved, may have been bad all along.
        unsaved = [node for level in _SAVE_NOTHING for node in by_suspicion[level] if _takes_a_constant(node)]
        maybe_given = bool(unsaved) and worst <= Suspicion.UNLIKELY
        if maybe_given:
            suspects = list(dict.fromkeys(suspects + unsaved)) if worst > Suspicion.PASSES_ON else unsaved
        return self._origin(suspects, values, maybe_given)

    def _origin(self, suspects: list[Any], values: BadValues | None, maybe_given: bool) -> Origin:
        if not suspects:
            return Origin(Cause.FORWARD_UNSEEN, "forward")
        sites = list(map(self._site_of, suspects))
        names = tuple(dict.fromkeys(site.name for site in sites if site is not None))
        ops = tuple(dict.fromkeys(op_name(node) or custom_function(node) or "an op" for node in suspects))
        compiled = COMPILED_FUNCTION in ops or any(site is not None and site.compiled for site in sites)
        is_one_op = len(ops) == 1 and not compiled
        module = common_module(names) if names and None not in sites else None
        return Origin(
            Cause.GRAPH_OPS,
            "forward",
            values,
            op=f"aten.{ops[0]}" if is_one_op and op_name(suspects[0]) else None,
            function=custom_function(suspects[0]) if is_one_op else None,
            module=module,
            tensor=module and f"{module}.output",
            ops=ops,
            modules=names,
            outside_modules=self._knows_place_of(suspects),
            compiled=compiled,
            maybe_given=maybe_given,
            empty_mean=all(map(averages_nothing, suspects)),
            no_labels=len(suspects) == 1 and any(map(ignores_every_label, _with_numerator(suspects[0]))),
        )


def _takes_a_constant(node: Any) -> bool:
    joins = kind_of(node) in ("Add", "Sub", "Cat", "Stack", "Where")
    return joins and any(parent is None for parent, _ in node.next_functions)


def _with_numerator(node: Any) -> list[Any]:
    """Returns the node, and for a division its numerator's, as when a summed loss is divided by a count of labels."""
    return [node, *(parent for parent, _ in node.next_functions[:1] if parent and kind_of(node) == "Div")]


def _non_finite(value: Tensor) -> Summary | None:
    tensor = readable(value)
    if tensor is None or not tensor.is_floating_point() or all_finite(tensor):
        return None
    return summarize(tensor)
