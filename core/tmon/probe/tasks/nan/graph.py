"""The autograd graph behind a loss, in the order in which its ops ran."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

# One result of a node: the node, and the result's position.
Edge = tuple[Any, int]


class Graph:
    """The nodes behind some losses. It holds the job's graph, so it must not be kept.

    Autograd numbers nodes as it makes them, but each thread counts for itself. On a GPU, a gradient penalty's
    nodes are made on autograd's own thread, so their numbers say neither when they ran nor in which module.
    """

    def __init__(self, losses: Sequence[Tensor], end_nr: int) -> None:
        """`end_nr` is the training thread's next sequence number."""
        self._edges: list[Edge] = [
            (loss.grad_fn, loss.output_nr) for loss in losses if loss.grad_fn is not None
        ]
        self.roots = [node for node, _ in self._edges]
        ranks = _ranks(self.roots)
        # A node with a lower number than a parent's was made by a backward call, after the whole forward pass.
        late: set[Any] = set()
        for node, rank in ranks.items():
            if node._sequence_nr() < rank or not late.isdisjoint(parents_of(node)):
                late.add(node)
        self.nodes = sorted(ranks, key=lambda node: (node in late, ranks[node]))
        numbered = [node for node in self.nodes if node._sequence_nr() == ranks[node] < end_nr]
        uses = Counter(ranks[node] for node in numbered)
        self._numbers = {node: ranks[node] for node in numbered if uses[ranks[node]] == 1}

    def number_of(self, node: Any) -> int | None:
        """Returns the node's place on the training thread's timeline, or None if another thread may have made it."""
        return self._numbers.get(node)

    def reaching_the_loss(self, finite: Collection[Edge]) -> set[Any]:
        """Returns the nodes from which some path leads to the loss without passing one of these finite results."""
        found: set[Any] = set()
        waiting = list(self._edges)
        while waiting:
            edge = waiting.pop()
            node = edge[0]
            if node is not None and node not in found and edge not in finite:
                found.add(node)
                waiting += node.next_functions
        return found


def parents_of(node: Any) -> list[Any]:
    """Returns the nodes of the ops that gave this one its inputs. Parameters and other leaves are left out."""
    return [parent for parent, _ in node.next_functions if parent is not None and parent.next_functions]


def _ranks(roots: list[Any]) -> dict[Any, int]:
    """Returns, with parents first, the highest sequence number among each node and all that it depends on."""
    ranks: dict[Any, int] = {}
    waiting = list(roots)
    while waiting:
        node = waiting[-1]
        parents = parents_of(node)
        unranked = [parent for parent in parents if parent not in ranks]
        if unranked:
            waiting += unranked
        else:
            ranks[waiting.pop()] = max([node._sequence_nr(), *map(ranks.__getitem__, parents)])
    return ranks
