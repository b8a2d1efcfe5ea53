"""A folder that `torch.distributed.checkpoint` wrote, as FSDP does: the ranks' pieces, listed in `.metadata`."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from . import inert_pickle, torch_file
from .inert_pickle import members_of, small
from .saved_object import Path, SavedTensor
from .stored import StoredTensor, checked_shape, cut_short, damaged

_Piece = tuple[tuple[int, ...], StoredTensor]  # Where in the whole tensor it starts, and its data.


def read_tensors(path: str) -> list[SavedTensor]:
    try:
        with open(path, "rb") as file:
            metadata = members_of(inert_pickle.load(file)[0])
        return _tensors(os.path.dirname(path), metadata)
    except EOFError:
        raise cut_short(path) from None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        raise damaged(path, "it is not as torch.distributed.checkpoint writes it") from None


def _tensors(folder: str, metadata: dict[Any, Any]) -> list[SavedTensor]:
    described = {name: members_of(each) for name, each in metadata["state_dict_metadata"].items()}
    paths: dict[str, Path] = {
        name: tuple(map(str, small((metadata.get("planner_data") or {}).get(name, [name]))))
        for name in described
    }
    optimizers = {path[: path.index("param_groups")] for path in paths.values() if "param_groups" in path}
    pieces: dict[str, list[_Piece]] = {name: [] for name, each in described.items() if "chunks" in each}
    for key, value in metadata["storage_data"].items():
        index = members_of(key)
        place = members_of(value)
        if small(index["fqn"]) in pieces:
            file = os.path.join(folder, os.path.basename(place["relative_path"]))
            (saved,) = torch_file.read_tensors(
                file, range(place["offset"], place["offset"] + place["length"])
            )
            pieces[index["fqn"]].append((checked_shape(index["offset"].arguments[0]), saved.stored))
    tensors = []
    for name, own in pieces.items():
        path = paths[name]
        in_optimizer = any(path[: len(optimizer)] == optimizer for optimizer in optimizers)
        shape = checked_shape(described[name]["size"].arguments[0])
        for suffix, stored in _joined(shape, own).items():
            tensors.append(SavedTensor(path[:-1], path[-1] + suffix, stored, True, in_optimizer))
    return tensors


def _joined(shape: tuple[int, ...], pieces: list[_Piece]) -> dict[str, StoredTensor]:
    """Joins pieces that are cut along dim 0 alone. Others stay apart, and are named by where they start."""
    pieces = sorted(pieces, key=lambda piece: piece[0])
    parts = tuple(part for _, part in pieces if part.count) or (pieces[0][1],)
    whole = replace(parts[0], shape=shape, strides=None, parts=parts)
    if len(parts) == 1:
        return {"": parts[0]}
    are_alike = all(part.shape[1:] == shape[1:] and part.dtype == whole.dtype for part in parts)
    are_readable = not any(part.unread for part in parts)
    if are_alike and are_readable and sum(part.count for part in parts) == whole.count:
        return {"": whole}
    return {str(list(start)).replace(" ", ""): replace(part, remark="shard") for start, part in pieces}
