"""What tracing needs to know of each op, worked out once from its schema."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Outputs, by position, that are workspace: in part or whole, the op leaves them uninitialised.
_SCRATCH = {
    "mkldnn_rnn_layer": (3,),
    "_cudnn_rnn": (3, 4),
    "miopen_rnn": (3, 4),
    "cudnn_batch_norm": (3,),
    "_thnn_fused_lstm_cell": (2,),
    "_thnn_fused_gru_cell": (1,),
    "_ctc_loss": (1,),
    "_embedding_bag": (1, 2, 3),
    "_embedding_bag_forward_only": (1, 2, 3),
    "_scaled_dot_product_flash_attention": (2, 3, 6, 7, 8),
    "_scaled_dot_product_efficient_attention": (1, 2, 3),
    "_scaled_dot_product_cudnn_attention": (2, 3, 6, 7, 8),
}
# These update their running statistics, though their schemas do not say so.
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
_ONLY_PASS_ON = frozenset(
    "clone cat stack relu relu_ threshold_backward select_backward slice_backward zeros zeros_like "
    "zero_ ones_like max_pool2d_with_indices index index_select gather".split()
)
_FILLS = frozenset(
    "copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ _foreach_copy_ _foreach_zero_".split()
)
# The other collectives that work in place take their results' memory first, and what they send second.
_REDUCTIONS_IN_PLACE = ("allreduce", "all_reduce", "reduce_coalesced")


@dataclass(frozen=True, slots=True)
class Schema:
    """One overload of one op."""

    name: str  # aten.addmm.default
    short: str  # addmm
    arguments: tuple[str, ...]
    writes: tuple[int, ...]  # Positions of the arguments that it changes.
    is_view: bool
    one_view: bool  # It returns one view of its first argument, and changes nothing.
    run: Callable[..., Any]  # The op, without the Python around it.
    uninitialised: bool
    random: bool
    scratch: tuple[int, ...]
    communicates: bool
    takes_lists: bool  # Of tensors.
    tensors_end: int  # No argument from this position on is a tensor.
    only_passes_on: bool  # Its results hold no NaN or Inf that its inputs did not.
    ignores_target: bool  # It does not read what it overwrites.
    ignores_inputs: bool  # It takes only their shapes and types, or makes a tensor of plain data.

    def defines(self, position: int) -> bool:
        """Whether this output's values mean anything by the time the op returns."""
        return not (self.uninitialised or self.communicates or position in self.scratch)


_schemas: dict[int, tuple[Any, Schema | None]] = {}  # By id, since an op's own hash is slow.


def schema_of(op: Any) -> Schema | None:
    """Returns what is known of an op.

    It is None for what is not a computation: the profiler's marks, metadata queries and higher-order ops.
    """
    known = _schemas.get(id(op))
    if known is None:
        known = _schemas[id(op)] = op, _read(op)
    return known[1]


def _read(op: Any) -> Schema | None:
    if not isinstance(op, torch._ops.OpOverload) or op.namespace in ("profiler", "prim"):
        return None
    short = op._schema.name.partition("::")[2]
    arguments = op._schema.arguments
    writes = tuple(
        i for i, argument in enumerate(arguments) if argument.alias_info and argument.alias_info.is_write
    )
    aliases = any(value.alias_info and not value.alias_info.is_write for value in op._schema.returns)
    communicates = "c10d" in op.namespace
    if communicates:
        ignores_target = not short.startswith(_REDUCTIONS_IN_PLACE) and short != "reduce_"
    else:
        ignores_target = short in _FILLS or any(argument.is_out for argument in arguments)
    types = [str(argument.type) for argument in arguments]
    # A Python number may come as a tensor, and the other way round.
    tensor_positions = [i for i, kind in enumerate(types) if "Tensor" in kind or "number" in kind]
    returns_one_tensor = [str(value.type) for value in op._schema.returns] == ["Tensor"]
    return Schema(
        name=str(op),
        short=short,
        arguments=tuple(argument.name for argument in arguments),
        writes=(3, 4) if short in _BATCH_NORMS else writes,
        is_view=aliases or short == "_unsafe_view" or torch.Tag.inplace_view in op.tags,
        one_view=aliases and returns_one_tensor and not writes and short != "lift_fresh",
        run=getattr(op, "_op", op) if type(op) is torch._ops.OpOverload else op,
        uninitialised=short.startswith(("empty", "new_empty")) or short in ("resize_", "resize_as_"),
        random=torch.Tag.nondeterministic_seeded in op.tags,
        scratch=_SCRATCH.get(short, ()),
        communicates=communicates,
        tensors_end=1 + max(tensor_positions, default=-1),
        only_passes_on=short in _ONLY_PASS_ON,
        ignores_target=ignores_target,
        ignores_inputs=short.endswith("_like") or short.startswith(("new_", "lift_fresh")),
        takes_lists=any("List" in kind and "Tensor" in kind for kind in types),
    )


def tensors_of(values: Iterable[object]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_of(value)
    return found


def written(schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns the tensors that the op changes in place."""
    if schema.writes == (0,) and args and isinstance(args[0], Tensor):
        return [args[0]]
    return tensors_of(args[i] if i < len(args) else kwargs.get(schema.arguments[i]) for i in schema.writes)


def results(schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any], returned: object) -> list[Tensor]:
    """Returns the tensors that the op returned, and then any others that it wrote to."""
    writes_only_its_result = not schema.writes or (len(schema.writes) == 1 and args and returned is args[0])
    if writes_only_its_result and isinstance(returned, Tensor):
        return [returned]
    outputs = tensors_of((returned,))
    if schema.writes:
        seen = set(map(id, outputs))
        outputs += [tensor for tensor in written(schema, args, kwargs) if id(tensor) not in seen]
    return outputs
