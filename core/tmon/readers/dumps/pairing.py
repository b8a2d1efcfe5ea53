"""Pairs the ops of two dumps, so that an extra op in one does not misalign the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from ...events import Op, Trace


class Pair(NamedTuple):
    """The same op in two dumps. A side is None where only the other dump has the op."""

    step: int
    a: Op | None
    b: Op | None


def by_step(traces: Sequence[Trace]) -> dict[int, list[Op]]:
    steps: dict[int, list[Op]] = defaultdict(list)
    for trace in traces:
        steps[trace.step] += trace.ops
    return steps


def pair_steps(a: dict[int, list[Op]], b: dict[int, list[Op]]) -> Iterator[Pair]:
    for step in sorted(a.keys() | b.keys()):
        yield from _pair_ops(step, a.get(step, []), b.get(step, []))


def _pair_ops(step: int, a: list[Op], b: list[Op]) -> Iterator[Pair]:
    """Pairs two dumps' ops by phase, module, op and occurrence.

    They come in A's order, with B's extra ops where they fall.
    """
    groups_a = _grouped(a)
    groups_b = _grouped(b)
    partners: dict[int, Op] = {}
    for key, ours in groups_a.items():
        partners.update((x.number, y) for x, y in _match(ours, groups_b.get(key, [])))
    taken = {op.number for op in partners.values()}
    extras = [op for op in reversed(b) if op.number not in taken]
    for op in a:
        partner = partners.get(op.number)
        while partner is not None and extras and extras[-1].number < partner.number:
            yield Pair(step, None, extras.pop())
        yield Pair(step, op, partner)
    yield from (Pair(step, None, op) for op in reversed(extras))


def _grouped(ops: list[Op]) -> dict[tuple[str, str | None, str], list[Op]]:
    groups = defaultdict(list)
    for op in ops:
        # Older dumps give an optimizer's ops to modules.
        groups[op.phase, None if op.phase == "optimizer" else op.module, op.op].append(op)
    return groups


def _match(a: list[Op], b: list[Op]) -> Iterator[tuple[Op, Op]]:
    """Pairs the occurrences of one op.

    Where one has more occurrences, the shapes, arguments and results say which are the extra ones.
    """
    if len(a) == len(b):
        yield from zip(a, b)
        return
    matcher = _matcher(a, b, _results)
    if sum(block.size for block in matcher.get_matching_blocks()) < min(len(a), len(b)):
        matcher = _matcher(a, b, _shapes)  # Some results differ, so they cannot align the ops.
    for _, a_start, a_end, b_start, b_end in matcher.get_opcodes():
        yield from zip(a[a_start:a_end], b[b_start:b_end])


def _matcher(a: list[Op], b: list[Op], signature: Callable[[Op], str]) -> SequenceMatcher[str]:
    return SequenceMatcher(None, list(map(signature, a)), list(map(signature, b)), autojunk=False)


def _shapes(op: Op) -> str:
    return repr((op.args, [layout.shape for layout in (*op.inputs, *op.outputs)]))


def _results(op: Op) -> str:
    return repr((_shapes(op), op.summaries))
