"""Describes the batch of a step with a NaN or a spike: the unusual micro-batch's inputs, and the gradient."""

from __future__ import annotations

import math
import statistics

from ...common.names import TOP_LEVEL
from ...common.wording import listed, number, percent, shape_text
from ...events.numerics import BatchFacts, GradientShares, InputSummary, MicroBatch
from ...events.summary import Summary
from .origins import describe_non_finite, first_of

_MAX_LINES = 16
_UNUSUAL = 2  # A loss or an input stands out at this many times the usual size.


def describe(facts: BatchFacts) -> tuple[str, tuple[str, ...]]:
    """Returns a sentence for a finding's message, and lines for its details."""
    usual = {each.name: each.summary for each in facts.usual}
    odd = _odd_micro_batch(facts.micro_batches, usual)
    clauses = []
    lines = []
    if odd is not None and odd.inputs:
        which = f" of micro-batch {odd.number + 1} of {facts.count}" if facts.count > 1 else ""
        clauses.append(_most_unusual(odd, which, usual))
        for each in odd.inputs[:_MAX_LINES]:
            earlier = f"; on an earlier step, {_statistics(usual[each.name])}" if each.name in usual else ""
            lines.append(
                f"{each.name}{which}, {shape_text(each.shape)}: {_statistics(each.summary)}{earlier}."
            )
    elif odd is not None and facts.count > 1:
        clauses.append(f"micro-batch {odd.number + 1} of {facts.count} stood out")
    elif facts.count > 1:
        lines.append(f"None of its {facts.count} micro-batches stood out, by its loss or by its inputs.")
    gradient, gradient_line = _gradient(facts.gradient)
    if gradient:
        clauses.append(gradient)
    sentence = f"On that step {'; '.join(clauses)}." if clauses else ""
    return sentence, (*lines, gradient_line)


def _odd_micro_batch(batches: tuple[MicroBatch, ...], usual: dict[str, Summary]) -> MicroBatch | None:
    """Returns the micro-batch that stands out by its loss, or else by its inputs. None if none does."""
    if len(batches) < 2:
        return next(iter(batches), None)
    for batch in batches:
        if not math.isfinite(batch.loss or 0.0):
            return batch
    *others, worst = sorted(batches, key=lambda batch: batch.loss or 0.0)
    level = statistics.median(batch.loss or 0.0 for batch in others)
    if (worst.loss or 0.0) - level > (_UNUSUAL - 1) * abs(level):
        return worst
    growths = [max((_growth(each, usual) for each in batch.inputs), default=1.0) for batch in batches]
    return batches[growths.index(max(growths))] if max(growths) > _UNUSUAL else None


def _growth(value: InputSummary, usual: dict[str, Summary]) -> float:
    """Returns how many times larger an input is than on an earlier step."""
    if value.summary.spoilt:
        return math.inf
    earlier = usual[value.name].abs_max if value.name in usual else None
    return (value.summary.abs_max or 0.0) / earlier if earlier else 1.0


def _most_unusual(batch: MicroBatch, which: str, usual: dict[str, Summary]) -> str:
    value = max(batch.inputs, key=lambda each: _growth(each, usual))
    text = f"{value.name.removeprefix(f'{TOP_LEVEL}.')}{which} had {_statistics(value.summary)}"
    if _UNUSUAL < _growth(value, usual) < math.inf:
        text += f" (earlier, at most {number(usual[value.name].abs_max)} in size)"
    return text


def _statistics(summary: Summary) -> str:
    figures = ", ".join(f"{name} {number(getattr(summary, name))}" for name in ("min", "max", "mean", "std"))
    return f"{describe_non_finite(summary)}, {figures}" if summary.non_finite else figures


def _gradient(gradient: GradientShares) -> tuple[str, str]:
    """Returns a clause for the message, and a line for the details."""
    if not gradient.read:
        return "", "The gradients of single parameters were not read on this step."
    if gradient.bad:
        is_all = gradient.bad == gradient.read
        whose = "every parameter" if is_all else first_of(gradient.names, gradient.bad, 2)
        names = first_of(gradient.names, gradient.bad, 20)
        return f"the gradient of {whose} was not finite", f"Gradients with a NaN or Inf: {names}."
    pairs = list(zip(gradient.names, gradient.shares))
    large = [pairs[0], *(pair for pair in pairs[1:] if pair[1] >= 0.05)]
    names = listed(f"{name} ({percent(share)})" for name, share in large)
    opening = (
        "the gradient is mostly in" if sum(gradient.shares) >= 0.5 else "the largest gradients are those of"
    )
    shares = listed(f"{name} {percent(share)}" for name, share in pairs)
    return f"{opening} {names}", f"Shares of the squared gradient norm: {shares}."
