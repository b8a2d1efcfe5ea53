"""Explains why an op that a hunt has caught made a NaN or Inf from finite inputs."""

from __future__ import annotations

import math

from ...common.wording import number
from ...events.numerics import BadValues, Operand, Operands, Origin

_NEED_POSITIVE_INPUTS = ("sqrt", "rsqrt", "log", "log2", "log10", "reciprocal")
_LIKELIHOODS = ("nll_loss_forward", "nll_loss2d_forward")
_STATISTICS = ("std", "var", "std_mean", "var_mean", "mean")


def short_op(op: str) -> str:
    """Returns `exp` for `aten.exp.default`."""
    return op.split(".")[1].lstrip("_") if op.count(".") == 2 else op


def describe_values(values: BadValues | None) -> str:
    """Returns words such as `3 Inf and 1 NaN`, which have no numbers if the values were not counted."""
    if values is None:
        return "a NaN or Inf"
    if not values.counted:
        return "a NaN" if values.nan else "an Inf"
    return " and ".join(
        f"{count:,} {kind}" for count, kind in ((values.inf, "Inf"), (values.nan, "NaN")) if count
    )


def explanation(origin: Origin) -> str:
    """Returns the words that complete "The op made a NaN from"."""
    operands = origin.operands
    if operands is None:
        return "finite inputs"
    name = short_op(origin.op or "").rstrip("_")
    ends = [end for each in operands.inputs if each.floating for end in each.ends]
    if operands.unread:
        return "inputs that tmon cannot read, which may have held it already"
    if operands.masked:
        return "an input that is masked with Inf, as when a whole row is masked"
    if name in _NEED_POSITIVE_INPUTS and ends:
        return f"finite inputs, the smallest {number(min(ends))}"
    if name in _LIKELIHOODS and operands.second_output is not None and operands.second_output.ends == (0, 0):
        return "finite inputs, because every label in the batch is ignored"
    if "div" in name and _divides_by_zero(operands):
        after_the_loss = any(short_op(each.op) in _LIKELIHOODS for each in operands.leading)
        if origin.phase == "forward" and after_the_loss:
            return "finite inputs, dividing by zero, as when every label is ignored"
        return "finite inputs, dividing by zero"
    if name in _STATISTICS and operands.inputs and math.prod(operands.inputs[0].shape) < 2:
        return "a single value" if math.prod(operands.inputs[0].shape) else "an empty tensor"
    if not ends:
        return "finite inputs"
    if name == "pow":
        return f"finite inputs, which run from {number(min(ends))} to {number(max(ends))}"
    largest = max(ends if "exp" in name else map(abs, ends))
    return f"finite inputs, the largest {number(largest)}"


def details(operands: Operands) -> list[str]:
    """Returns a line for each input, and one for each op that led to this one."""
    lines = [f"Input {at}: {_describe(each)}" for at, each in enumerate(operands.inputs)]
    if operands.leading:
        lines.append(f"The ops that led to op {operands.number}:")
    for each in operands.leading:
        lines.append(f"  {each.number:>5}  {short_op(each.op)} in {each.module or '-'}  {each.source or ''}")
    return lines


def _divides_by_zero(operands: Operands) -> bool:
    if len(operands.inputs) < 2:
        return operands.second_is_zero
    divisor = operands.inputs[-1]
    return 0 in divisor.ends if divisor.summary is None else bool(divisor.summary.zero)


def _describe(operand: Operand) -> str:
    layout = f"{operand.dtype}{list(operand.shape)}"
    summary = operand.summary
    if summary is None and not operand.ends:
        return layout
    if summary is None:
        return f"{layout}, min {number(operand.ends[0])}, max {number(operand.ends[1])}"
    figures = f"min {number(summary.min)}, max {number(summary.max)}, mean {number(summary.mean)}"
    others = f", {describe_values(BadValues.of(summary))}" if summary.non_finite else ""
    return f"{layout}, {figures}, {summary.zero:,} zeros{others}"
