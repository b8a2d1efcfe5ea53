"""Tells a checkpoint's weights from its other tensors, and names them as a running job does."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

from .stored import StoredTensor

if TYPE_CHECKING:
    from .saved_object import Path, SavedTensor

_GENERIC_KEY = re.compile(
    r"(?:model|module|net|network)?_?(?:state_?dict|state|dict|weights|params)?", re.IGNORECASE
)
_OPTIMIZER = re.compile(r"optim|(?:^|_)opt(?:_|$)", re.IGNORECASE)
_BOOKKEEPING = re.compile(
    r"rng|random|callbacks|loops|sched|scaler|sampler|hyper_param|metric|history|best|losses"
)
_WRAPPER = re.compile(r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_QUANT_STATE = ".quant_state."
_PARAMETER = re.compile(r".*\..*|weight|bias")
_BUFFER = re.compile(
    r"(?:.*\.)?(?:running_(?:mean|var)|num_batches_tracked|position_ids|inv_freq|m(?:in|ax)_val)"
)


class Role(Enum):
    """What a tensor is to the run."""

    WEIGHTS = "weights"
    OPTIMIZER = "optimizer state"
    OTHER = "other"  # Such as the best loss so far, or a random generator's state.


class NamedTensor(NamedTuple):
    """One tensor of a checkpoint."""

    name: str
    stored: StoredTensor
    role: Role


def of_state_dict(tensors: dict[str, StoredTensor]) -> list[NamedTensor]:
    """Names the tensors of a flat state dict, all of which are weights or buffers."""
    named = [
        NamedTensor(_with_kind(name, stored), stored, Role.WEIGHTS)
        for name, stored in zip(_without_wrappers(tensors), tensors.values())
    ]
    return _with_packed_codes(named)


def of_saved_object(saved: Sequence[SavedTensor]) -> list[NamedTensor]:
    """Names the tensors of a saved object.

    The model's weights lose the keys that lead to them, and a second model, such as an average, keeps its own.
    """
    holders: dict[tuple[Path, Role], list[SavedTensor]] = {}
    for each in saved:
        holders.setdefault((each.holder, _role(each)), []).append(each)
    models = [holder for holder, role in holders if role is Role.WEIGHTS]
    found: dict[str, NamedTensor] = {}
    for (holder, role), tensors in holders.items():
        prefix = holder
        if role is Role.WEIGHTS:
            prefix = () if len(models) == 1 else _without_generic_keys(holder)
        names = [".".join((*prefix, key)) for key in _without_wrappers([each.key for each in tensors])]
        for each, name in zip(tensors, names):
            name = _with_kind(name, each.stored, each.is_buffer or role is not Role.WEIGHTS)
            if name in found:
                name = f"{holder[0] if holder else 'other'}.{name}"
            while name in found:
                name = f"{len(found)}.{name}"
            found[name] = NamedTensor(name, each.stored, role)
    return _with_packed_codes(list(found.values()))


def _with_packed_codes(tensors: list[NamedTensor]) -> list[NamedTensor]:
    """Marks each tensor that has a `.quant_state.*` sibling.

    bitsandbytes may store 4-bit codes under a float dtype, where some of them would read as NaN.
    """
    packed = {each.name.partition(_QUANT_STATE)[0] for each in tensors if _QUANT_STATE in each.name}
    return [
        each._replace(stored=each.stored.as_packed_codes())
        if each.name.rpartition(".")[0] in packed
        else each
        for each in tensors
    ]


def shown(tensors: Sequence[NamedTensor]) -> list[NamedTensor]:
    """Returns the weights, or every tensor of a file that has none, such as an optimizer's state."""
    return [each for each in tensors if each.role is Role.WEIGHTS] or list(tensors)


def _role(saved: SavedTensor) -> Role:
    if saved.in_optimizer or any(map(_OPTIMIZER.search, saved.holder)):
        return Role.OPTIMIZER
    named_as_parameter = bool(_PARAMETER.fullmatch(saved.key))
    if any(_BOOKKEEPING.search(key.lower()) for key in (*saved.holder, saved.key)) and not named_as_parameter:
        return Role.OTHER
    sizeable = saved.stored.count > 1 and saved.stored.is_floating
    in_state_dict = saved.among_tensors and not saved.key.isdigit()
    is_weight = named_as_parameter or sizeable or in_state_dict or saved.stored.unread
    return Role.WEIGHTS if is_weight else Role.OTHER


def _without_generic_keys(holder: Path) -> Path:
    return tuple(key for key in holder if not _GENERIC_KEY.fullmatch(key))


def _without_wrappers(keys: Iterable[str]) -> list[str]:
    """Removes the prefixes that DistributedDataParallel, torch.compile and FSDP add to names."""
    keys = list(keys)
    names = [_WRAPPER.sub("", key) for key in keys]
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return names if len(set(names)) == len(names) else keys


def _with_kind(name: str, stored: StoredTensor, is_buffer: bool = False) -> str:
    """Appends `.param_value` or `.buffer`.

    A state dict does not mark its buffers, so their usual names decide.
    """
    whole_numbers = not (stored.is_floating or stored.unread or name.endswith("weight"))
    return f"{name}.{'buffer' if is_buffer or whole_numbers or _BUFFER.fullmatch(name) else 'param_value'}"
