"""Recognises checkpoints, and lists their tensors, whether they are one file or several."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from ...common.errors import TmonError
from ...common.wording import listed
from ..base import limits, text
from ..base.checkpoint_names import (
    DISTRIBUTED_METADATA,
    DISTRIBUTED_SUFFIX,
    FSDP_FOLDER,
    INDEX_SUFFIX,
    SHARD,
    is_checkpoint_name,
    model_among,
)
from . import safetensors_file

if TYPE_CHECKING:
    from .contents import NamedTensor
    from .stored import StoredTensor

_OTHER_FILES = (
    (
        b"version https://git-lfs",
        "is a Git LFS pointer, and not the checkpoint",
        "Fetch that with `git lfs pull`.",
    ),
    (b"<", "is a web page, and not a checkpoint", "The download failed. Fetch it again."),
    (b"\x1f\x8b", "is compressed with gzip", "Unpack it first."),
    (b"\x80", "is a pickle, and not one that torch.save wrote", "Save its tensors with torch.save."),
)


def is_checkpoint(path: str) -> bool:
    """Goes by the file's first bytes, and also by its name, so that a damaged checkpoint is not taken for a log."""
    if path == "-" or not os.path.isfile(path):
        return False
    head = text.head_of(path)
    by_content = safetensors_file.recognises(head) or head.startswith((b"PK\x03\x04", b"\x80"))
    return "tfevents" not in os.path.basename(path) and (by_content or is_checkpoint_name(path))


def weights_in(folder: str) -> str | None:
    """Returns the model that a library such as Transformers has saved to this folder."""
    name = model_among(_names(folder))
    if name == FSDP_FOLDER:
        return weights_in(os.path.join(folder, name))
    return name and os.path.join(folder, name)


def checkpoints_in(folder: str) -> list[str]:
    return [os.path.join(folder, name) for name in _names(folder) if is_checkpoint_name(name)]


def files_of(path: str, whole: bool) -> list[str]:
    """Returns a checkpoint's files. An index stands for its shards, and with `whole`, so does one shard."""
    folder, name = os.path.split(path)
    if name.endswith(INDEX_SUFFIX):
        files = [os.path.join(folder, each) for each in dict.fromkeys(_weight_map(path).values())]
    elif whole and (shard := SHARD.fullmatch(name)):
        files = [
            os.path.join(folder, f"{shard['stem']}-{i + 1:05}-of-{shard['count']}{shard['suffix']}")
            for i in range(int(shard["count"]))
        ]
    else:
        return [path]
    if missing := [os.path.basename(file) for file in files if not os.path.isfile(file)]:
        raise TmonError(
            f"The checkpoint in {folder or '.'} lacks {len(missing)} of its {len(files)} shards: {listed(missing)}.",
            hint="Copy the whole folder. To look at one shard, give its path.",
        )
    return files


def shard_note(path: str) -> str:
    shard = SHARD.fullmatch(os.path.basename(path))
    return (
        f"This is one of {int(shard['count'])} shards. For the whole model, give its folder." if shard else ""
    )


def read_contents(path: str, whole: bool = False) -> list[NamedTensor]:
    """Returns every tensor, with none of its values read yet."""
    with limits.refusing(path):
        return _read_contents(path, whole)


def _read_contents(path: str, whole: bool) -> list[NamedTensor]:
    from . import contents

    if os.path.basename(path) == DISTRIBUTED_METADATA:
        from . import distributed

        try:
            return _non_empty(path, contents.of_saved_object(distributed.read_tensors(path)))
        except OSError as error:
            raise text.cannot_read(error.filename or path, error) from None
    flat: dict[str, StoredTensor] = {}
    files = files_of(path, whole)
    for file in files:
        try:
            if safetensors_file.recognises(head := text.head_of(file)):
                flat |= safetensors_file.read_tensors(file)
                continue
            from . import torch_file

            if not torch_file.recognises(head) or file.endswith(DISTRIBUTED_SUFFIX):
                raise _unknown_format(file, head)
            saved = torch_file.read_tensors(file)
        except OSError as error:
            raise text.cannot_read(file, error) from None
        if files == [path]:
            return _non_empty(path, contents.of_saved_object(saved))
        flat |= {".".join((*each.holder, each.key)): each.stored for each in saved}
    if path.endswith(INDEX_SUFFIX) and (absent := [name for name in _weight_map(path) if name not in flat]):
        raise TmonError(
            f"{path} lists {listed(absent)}, which no shard holds.", "The shards may be of another save."
        )
    return _non_empty(path, contents.of_state_dict(flat))


def _non_empty(path: str, tensors: list[NamedTensor]) -> list[NamedTensor]:
    if not tensors:
        raise TmonError(f"{path} holds no tensors.", "Give the file that holds the model's weights.")
    return tensors


def _weight_map(path: str) -> dict[str, str]:
    try:
        with open(path, encoding="utf-8-sig") as file, limits.refusing(path):
            found = dict(limits.load_json(file.read(limits.MAX_JSON_BYTES + 1))["weight_map"])
        if all(name == os.path.basename(name) for name in found.values()):
            return found
    except OSError as error:
        raise text.cannot_read(path, error) from None
    except (ValueError, TypeError, KeyError):
        pass
    raise TmonError(
        f"{path} is not the index of a checkpoint: it has no `weight_map` that names the shards beside it.",
        hint="Copy it again, or give a shard's path.",
    )


def _unknown_format(path: str, head: bytes) -> TmonError:
    if not head:
        return text.empty(path)
    if path.endswith(DISTRIBUTED_SUFFIX):
        return TmonError(
            f"{path} is a part of a distributed checkpoint.",
            "Give its folder, which must also hold .metadata.",
        )
    for start, what, hint in _OTHER_FILES:
        if head.lstrip().startswith(start):
            return TmonError(f"{path} {what}.", hint)
    return TmonError(
        f"{path} is not a checkpoint in a format that tmon knows, or its start is damaged.",
        hint="It reads safetensors files, and those that torch.save writes.",
    )


def _names(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return sorted(os.listdir(folder))
    return []
