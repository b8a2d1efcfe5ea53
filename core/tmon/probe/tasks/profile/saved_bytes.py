"""Counts what the nodes of an autograd graph keep for backward, by module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ....common.names import TOP_LEVEL, common_module
from ...hooks import graphs
from ...job.footprints import Footprint, bytes_of, footprint_of
from ...job.models import Models

WHOLE_GRAPH = ""  # In place of a module's name.


class OwnedNode(NamedTuple):
    """A node, with its sequence number and the module that made it."""

    number: int
    node: Any
    owner: str | None


class Saved(NamedTuple):
    """What a graph keeps."""

    nbytes: dict[str, int]  # For each module with its children. A tensor that several keep counts once.
    checkpoints: dict[int, str]  # By a node's number: the module that is computed again for it.


def storages_of_weights(models: Models) -> set[int]:
    """Returns the storages of weights and buffers, which are there whether or not a graph keeps them."""
    held = (each.get() for each in (*models.held_parameters(), *models.buffers()))
    return {each.storage for tensor in held if tensor is not None and (each := footprint_of(tensor))}


def _kept_alive(tensor: Tensor) -> Footprint | None:
    """Returns the memory that a saved tensor keeps alive.

    A view of an activation keeps all of it. A slice of the data keeps nothing that would not be there anyway.
    """
    found = footprint_of(tensor)
    return found._replace(offset=0, nbytes=found.storage_bytes) if found and tensor.requires_grad else found


def saved_by(
    nodes: Iterable[OwnedNode], weights: Collection[int], holders: Callable[[str], Sequence[str]]
) -> Saved:
    """Counts what these nodes keep, apart from the weights. `holders` names a module and all that hold it."""
    saved: dict[str | None, list[Tensor]] = defaultdict(list)
    users: dict[Any, list[OwnedNode]] = defaultdict(list)
    for each in nodes:
        tensors, checkpoint = graphs.kept_by(each.node)
        if tensors:
            saved[each.owner] += tensors
        if checkpoint is not None:
            users[checkpoint].append(each)
    checkpoints: dict[int, str] = {}
    for checkpoint, inside in users.items():
        block = common_module(each.owner or TOP_LEVEL for each in inside)
        checkpoints.update((each.number, block) for each in inside)
        saved[block] += graphs.inputs_of_checkpoint(checkpoint)
    within: dict[str, list[Footprint]] = defaultdict(list)
    for owner, tensors in saved.items():
        footprints = [found for t in tensors if (found := _kept_alive(t)) and found.storage not in weights]
        for name in (WHOLE_GRAPH, *(holders(owner) if owner and footprints else ())):
            within[name] += footprints
    return Saved({name: bytes_of(footprints) for name, footprints in within.items()}, checkpoints)
