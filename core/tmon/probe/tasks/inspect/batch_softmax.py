"""Finds a cross-entropy that is given one logit for each example, and so takes the examples for the classes."""

from __future__ import annotations

import functools
from typing import Any

from ....events import LossInput, Subject
from ...hooks import loaders
from ...hooks.internals import quiet
from ...job.cross_entropies import saved
from ...job.loss_graph import Function, Node, input_of, input_shape, loss_graph, op_of
from ...kernels import Batch, readable
from ...steps.records import LoopStep
from ...steps.task import Backward, Context
from .node_lines import TracingInspection
from .rechecks import Rechecks

_MAX_LABELS = 256
_MAX_NODES = 64
_FOLLOWED_STEPS = 4


class BatchSoftmax(TracingInspection):
    """Looks for a log_softmax over a vector as long as the batch, which is then multiplied by integer labels.

    A ranking loss takes the same softmax over a list on purpose. Its examples are not drawn at random, so only the
    batches of a DataLoader that shuffles are inspected.
    """

    SUBJECT = Subject.BATCH_SOFTMAX
    SENDS = (LossInput,)
    MAX_STEPS = 16

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        self._batch_size: int | None = None  # Of the latest loader, if that shuffles.
        self._steps_seen: list[int] = []

    def after_batch(self, iterator: Any, batch: object) -> None:
        self._batch_size = loaders.batching_of(iterator)[1] if loaders.shuffles(iterator) else None

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        super().before_backward(step, backward)
        if not self._batch_size or step.turn.backwards > 1 or len(self._steps_seen) >= _FOLLOWED_STEPS:
            return
        with self.account, quiet():
            product = _product_with_labels(backward, self._batch_size)
            labels = None if product is None else readable(saved(product, "other", self.context.models))
            if labels is None:
                return
            batch = Batch()
            slot = batch.elements(labels, 0, _MAX_LABELS)
            batch.seal()
        count = functools.partial(self._count_step, batch, slot, self.step_number, self.line_of(product))
        self.context.pending.add(None, [batch], count, self.account)

    def _count_step(self, batch: Batch, slot: int, number: int, source: str | None) -> None:
        labels = batch.values(slot)
        if sum(labels) <= 1 or not all(label >= 0 and label.is_integer() for label in labels):
            return  # They may be a distribution over the batch, or rewards.
        self._steps_seen.append(number)
        if source is not None:
            fact = LossInput(
                self.rank,
                number,
                "cross_entropy",
                "one_logit",
                steps=len(self._steps_seen),
                first_step=self._steps_seen[0],
                source=source,
            )
            self.send(fact)
        self.needs_lines = len(self._steps_seen) < _FOLLOWED_STEPS
        if self.needs_lines:
            self.extend()


def _product_with_labels(backward: Backward, batch_size: int) -> Node | None:
    """Returns the node that multiplies a log_softmax over a vector as long as the batch."""
    terms = [term for term in loss_graph(backward.losses).terms if term.function is Function.LOG_SOFTMAX]
    vectors = [term.node for term in terms if input_shape(term.node) == (batch_size,)]
    nodes: list[Node] = [loss.grad_fn for loss in backward.losses] if vectors else []
    for _ in range(_MAX_NODES):
        if not nodes:
            break
        node = nodes.pop(0)
        if op_of(node) == "Mul" and input_of(node) in vectors:
            return node
        nodes += [each for each, _ in node.next_functions if each is not None]
    return None
