"""Describes an op that made a NaN or Inf, and writes the script that runs it again."""

from __future__ import annotations

import functools
import math
from typing import Any

from .....events import numerics
from .....events.numerics import BadValues, Cause, Operand, OpPlace, Origin
from ...faults import OriginWithScript
from ...sample.collection import DTYPE_NAMES
from ...trace.capture import Capture
from ...trace.listener import Call, Operands
from .history import History
from .seen_tensors import HuntedOp, LateSummaries, SeenTensor

_MAX_DESCRIBED = 8
_TENSOR_KINDS = {"backward": "grad", "optimizer": "param_value"}


class OriginOp:
    """An op that has made a NaN or Inf from finite values. Most do no harm, so making this waits for nothing."""

    def __init__(self, op: HuntedOp, masked: bool, history: History, directory: str | None) -> None:
        self._op = op
        self._masked = masked
        self._history = history
        self._directory = directory
        self._made = next(output for output in op.outputs if output.kinds)
        self._described = [*op.inputs[:_MAX_DESCRIBED], self._made, *op.outputs[1:2]]
        self._summaries = LateSummaries(self._described)

    def keep_values(self, room_bytes: int) -> int:
        """Copies the op's tensors for a script, if all of them fit. Returns the bytes that they take."""
        seen_tensors = [*self._op.inputs, *self._op.outputs]
        sizes = [None if each.values is None else each.values.nbytes for each in seen_tensors]
        fits = None not in sizes and sum(filter(None, sizes)) <= room_bytes
        taken = 0
        for seen in seen_tensors:
            taken += seen.copy_values(room_bytes - taken if fits else 0)
        return taken

    def origin(self) -> Origin:
        op = self._op
        operands = numerics.Operands(
            number=op.call.index,
            inputs=tuple(map(self._operand, op.inputs[:_MAX_DESCRIBED])),
            second_output=self._operand(op.outputs[1]) if len(op.outputs) > 1 else None,
            second_is_zero=0 in op.args[1:2],
            unread=any(each.unreadable for each in op.inputs),
            masked=self._masked,
            leading=tuple(map(place_of, self._history.leading_to(op.position))),
        )
        fields = {
            **vars(origin_at(op.call, Cause.OP, self._summaries.counts(self._made))),
            "operands": operands,
        }
        fields["exact"] = not operands.unread
        kept = all(each.plain and each.values is not None for each in (*op.inputs, *op.outputs))
        if not (kept and all(map(self._summaries.of, self._described))):
            return Origin(**fields)
        fields["has_values"] = True
        return OriginWithScript(**fields, write_script=functools.partial(_write_script, op, self._directory))

    def _operand(self, seen: SeenTensor) -> Operand:
        summary = self._summaries.of(seen)
        ends: tuple[float, ...] = seen.range.ends or ()
        if summary is not None and summary.finite:
            ends = summary.min or 0.0, summary.max or 0.0
        elif not all(map(math.isfinite, ends)):
            ends = ()
        return Operand(DTYPE_NAMES[seen.dtype], tuple(seen.shape), seen.floating, summary, ends)


def origin_at(call: Call, cause: Cause, values: BadValues | None = None) -> Origin:
    """Returns an exact origin at this op."""
    return Origin(
        cause,
        call.phase,
        values,
        op=call.schema.name,
        forward_op=call.forward.schema.name if call.forward else None,
        module=call.module,
        source=call.source,
        tensor=call.module and f"{call.module}.{_TENSOR_KINDS.get(call.phase, 'output')}",
        exact=True,
    )


def place_of(call: Call) -> OpPlace:
    return OpPlace(call.index, call.schema.name, call.module, call.source)


def _write_script(op: HuntedOp, directory: str | None) -> str:
    from ...trace.private_files import make_script_folder, script_cache
    from ...trace.reproduction import Reproduction

    kwargs = {name: _with_values(value) for name, value in op.kwargs.items()}
    inputs = _with_values(op.inputs)
    capture = Capture(op.call, Operands(tuple(_with_values(op.args)), kwargs, inputs), ran=True)
    capture.finish(_with_values(op.outputs))
    script = Reproduction(make_script_folder(directory or script_cache()))
    script.add(capture)
    return script.write()


def _with_values(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_values, value))
    return value.values if isinstance(value, SeenTensor) else value
