"""Narrows down where a NaN or Inf began on a step whose ops were not traced."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...names import TOP_LEVEL, common_module
from ...rules.job.origin import Origin, describe_non_finite
from ...summary import Summary
from ...wording import listed
from ..job.models import Site
from ..job.timeline import Timeline
from ..kernels import all_finite, readable, summarize
from ..torch_api.internals import SHOWS_UNPACK_HOOKS, saved_tensors
from .node_evidence import Suspicion, kind_of, suspicion_of


def in_forward(losses: Sequence[Tensor], inputs: Sequence[tuple[Site, Tensor]], timeline: Timeline) -> Origin:
    """The loss is not finite, and its graph still holds what each op saved for backward."""
    masked = None
    for site, value in inputs:
        summary = _non_finite(value)
        if summary is not None and summary.spoilt:
            return data_origin(site.name, summary)
        masked = masked or (summary and data_origin(site.name, summary))
    if timeline.may_hold_hooks and not SHOWS_UNPACK_HOOKS:
        return masked or Origin("forward", "a NaN or Inf arose in the data or the forward pass", placed=True)
    search = _Search(timeline)
    roots = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
    for node in sorted(_ancestors(roots), key=lambda node: node._sequence_nr()):
        origin = search.look_at(node, masked)
        if origin is not None:
            return origin
    return search.blame(roots, "made the first NaN or Inf")


def data_origin(module: str, summary: Summary, exact: bool = False) -> Origin:
    where = "the model" if module == TOP_LEVEL else module
    what = f"the batch already held {describe_non_finite(summary)} when it entered {where}"
    return Origin("data", what, exact, module=module, tensor=f"{module}.input", placed=True)


class _Search:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._finite: set[Any] = set()  # Nodes whose result we have seen to be finite.

    def look_at(self, node: Any, masked_input: Origin | None) -> Origin | None:
        """Nodes come in the order in which they ran, so the first bad value is the nearest to the origin."""
        saved = saved_tensors(node) or []
        # Inputs first: an op that was given a NaN did not make it.
        for name, tensor in sorted(saved, key=lambda item: item[1].grad_fn is node):
            summary = _non_finite(tensor)
            if summary is None:
                self._finite.add(tensor.grad_fn if name != "result1" else None)
            elif not summary.spoilt and not kind_of(node).startswith(("Addmm", "Mm", "Convolution")):
                continue  # A mask, or CTC's table.
            elif tensor.grad_fn is None:
                return masked_input or self._from_outside(node, summary)
            else:
                return self.blame([tensor.grad_fn], f"made {describe_non_finite(summary)}")
        return None

    def _from_outside(self, node: Any, summary: Summary) -> Origin:
        """A value with no history: a target, or the output of frozen layers."""
        site, counts = self._timeline.maker_of(node._sequence_nr()), describe_non_finite(summary)
        frozen = self._timeline.graphless_before(node._sequence_nr())
        if frozen:
            module = common_module(frozen)
            what = f"{counts} came out of {listed(frozen)}, which autograd does not record"
            return Origin("forward", what, module=module, tensor=f"{module}.output", placed=True)
        where = site.name if site else f"{_op_name(node) or 'an op'}, outside the model"
        what = f"a tensor from outside the graph already held {counts} when it entered {where}"
        return Origin("data", what, module=site.name if site else None, placed=True)

    def blame(self, starts: list[Any], what: str) -> Origin:
        """Walks up from nodes whose result is bad, as far as results that are known to be finite."""
        by_suspicion: dict[Suspicion, list[Any]] = defaultdict(list)
        seen, waiting = set(), deque(starts)
        while waiting:
            node = waiting.popleft()
            parents = [parent for parent, _ in node.next_functions if parent is not None]
            if node in seen or node in self._finite or not parents:
                continue
            seen.add(node)
            suspicion = suspicion_of(node)
            by_suspicion[suspicion].append(node)
            waiting += parents if suspicion not in (Suspicion.CLEARED, Suspicion.PROVEN) else ()
        worst = max(by_suspicion, default=Suspicion.CLEARED)
        return self._origin(by_suspicion[worst] if worst > Suspicion.PASSES_ON else starts, what)

    def _origin(self, suspects: list[Any], what: str) -> Origin:
        sites = [self._timeline.maker_of(node._sequence_nr()) for node in suspects]
        names = list(dict.fromkeys(site.name for site in sites if site is not None))
        ops = list(dict.fromkeys(filter(None, map(_op_name, suspects))))
        if any(site is not None and site.compiled for site in sites):
            ops = []
        details: tuple[str, ...] = (
            "Worked out afterwards from what the graph had saved. A hunt gives the exact op and line.",
        )
        if len(names) > 1 or (names and None in sites):
            details += (f"It was one of: {listed(ops, 8)}, in {listed(names, 8)}.",)
        module = None if not names else common_module(names)
        place = f"in {module}" if module else "after the model"
        subject = "an op" if not ops else ops[0] if len(ops) == 1 else f"one of {listed(ops)}"
        return Origin(
            "forward",
            f"{subject} {place} {what}",
            op=f"aten.{ops[0]}" if len(ops) == 1 else None,
            module=module,
            tensor=module and f"{module}.output",
            placed=True,
            details=details,
        )


def in_backward(bad: Sequence[Site], good: Sequence[Site], timeline: Timeline) -> Origin:
    """A bad gradient flows towards the input, so it began just after the last module that it reached."""
    order: dict[str, int] = {}
    for at, site in enumerate(timeline.sites):
        if site is not None:
            order.setdefault(site.name, at)
    reached = [site.name for site in bad if site.name in order]
    details = ("Worked out afterwards from which gradients are finite. A hunt gives the exact op and line.",)
    if not reached:
        module = common_module(site.name for site in bad)
        what = (
            f"the gradients of {listed(dict.fromkeys(site.name for site in bad))} went non-finite in backward"
        )
        return Origin("backward", what, module=module, tensor=f"{module}.grad", placed=True, details=details)
    last = max(reached, key=order.__getitem__)
    spared = [site.name for site in good if order.get(site.name, -1) > order[last]]
    after = min(spared, key=order.__getitem__, default=None)
    suspects = timeline.makers_between(order[last] + 1, order[after] if after else len(timeline.sites))
    module = common_module(suspects or [last, after or last])
    span = f"between {after} and {last}" if after else f"between the loss and {last}"
    likely = f", most likely in {module}" if module != TOP_LEVEL else ""
    what = f"the gradient went non-finite in backward, {span}{likely}"
    return Origin("backward", what, module=module, tensor=f"{module}.grad", placed=True, details=details)


def _ancestors(roots: list[Any]) -> set[Any]:
    seen, waiting = set(), list(roots)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return seen


def _non_finite(value: Tensor) -> Summary | None:
    tensor = readable(value)
    if tensor is None or not tensor.is_floating_point() or all_finite(tensor):
        return None
    return summarize(tensor)


def _op_name(node: Any) -> str | None:
    """`NllLossBackward0` is `nll_loss`. A custom Function has no op."""
    if not re.search(r"Backward\d+$", type(node).__name__):
        return None
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind_of(node)).lower()
