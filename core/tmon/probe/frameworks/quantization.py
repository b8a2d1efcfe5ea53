"""Recognises the parameters in which quantization libraries keep packed codes.

With `bnb_4bit_quant_storage=torch.bfloat16`, as QLoRA needs under FSDP, such a parameter has a float dtype. Its
bits are no floats, and about one element in 256 reads as NaN.
"""

from __future__ import annotations

import math

from torch import nn

# The name of the parameter that holds the codes, and the attribute of its module that describes them.
_DESCRIPTIONS = {
    "weight": "quant_state",  # bitsandbytes
    "W_q": "meta",  # HQQ
}


def holds_packed_codes(module: nn.Module, key: str) -> bool:
    """Returns whether this parameter of the module holds packed codes, in whole or in part.

    The module is asked as well as the parameter, since FSDP replaces the parameter with a plain one.
    """
    if _DESCRIPTIONS.get(key) in vars(module):
        return True
    table = module._parameters
    parameter = dict.get(table, key) if isinstance(table, dict) else None
    attributes = getattr(parameter, "__dict__", {})
    if attributes.get("quant_state") is not None:
        return True
    # FSDP's flat parameter lists the parameters that it is made of.
    parts = attributes.get("_param_infos", ())
    return any(_DESCRIPTIONS.get(part.param_name) in vars(part.module) for part in parts)


def unpacked_count(module: nn.Module, key: str) -> int | None:
    """Returns how many weights a parameter's packed codes stand for, if its module says so."""
    description = vars(module).get(_DESCRIPTIONS.get(key, ""))
    shape = description.get("shape") if isinstance(description, dict) else getattr(description, "shape", None)
    return math.prod(shape) if shape else None
