"""A row for each example of a step."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ...common.wording import counted, number, shape_text
from ...events import Example, Examples, Finding
from ...events.batches import Occasion, RowInput
from ...run.run import Run
from .table import Column, Row, Table, figure, of_rows

FIELDS = (
    *("step", "rank", "micro_batch", "row", "tokens", "trained_tokens", "padding", "loss"),
    *("text", "trained_text", "inputs", "label", "reward", "advantage"),
)
WITHHELD = "This holds only counts, places and losses. Record with --keep-batches to keep the examples."

_INPUT_FIELDS = ("name", "shape", "non_finite", "min", "max", "mean", "std")
_MAX_CELL = 400
_LONG_OPENING = 16


def batches_of(run: Run, rank: int | None, step: int | None = None) -> list[Examples]:
    """Returns each rank's examples of a step, lowest rank first. The default is the latest whole batch."""
    known = run.states(Examples, rank)
    if step is None:
        whole = [each for each in known if each.occasion is Occasion.LATEST] or known
        step = max((each.step for each in whole if each.rank == whole[0].rank), default=None)
    by_size = sorted((each for each in known if each.step == step), key=lambda each: len(each.examples))
    by_rank = {each.rank: each for each in by_size}
    return [by_rank[each] for each in sorted(by_rank)]


def batch_behind(run: Run, finding: Finding) -> tuple[Examples, tuple[int, int]] | None:
    """Returns the examples to which a finding leads, and the micro-batch and row that it is about."""
    if finding.examples:
        place = finding.examples[0].micro_batch, finding.examples[0].row
    elif finding.row is not None:
        place = finding.micro_batch or 0, finding.row
    else:
        return None
    step = finding.step if finding.example_step is None else finding.example_step
    is_current = finding.launch == run.launches[-1].launch.number
    sent = [each for each in run.states(Examples, finding.rank) if each.step == step and is_current]
    for batch in sorted(sent, key=lambda each: -len(each.examples)):
        if any((each.micro_batch, each.row) == place for each in batch.examples):
            return batch, place
    if not finding.examples:
        return None
    return Examples(finding.rank or 0, step or 0, Occasion.WORST, 0, finding.examples), place


def record_of(example: Example, step: int | None, rank: int | None) -> Row:
    """Returns the fields of JSON and CSV."""
    text = example.text
    own = {
        "step": step,
        "rank": rank or 0,
        "text": text.text if text else None,
        "trained_text": text.trained_text if text else None,
        "inputs": [{name: getattr(each, name) for name in _INPUT_FIELDS} for each in example.inputs],
    }
    return {name: own[name] if name in own else getattr(example, name) for name in FIELDS}


def describe_input(value: RowInput) -> str:
    figures = []
    if value.min is not None and not value.shape:
        figures.append(number(value.min))
    elif value.min is not None:
        figures.append(f"{number(value.min)} to {number(value.max)}")
        figures += [f"mean {number(value.mean)}", f"std {number(value.std)}"]
    if value.non_finite:
        figures.insert(0, f"{value.non_finite:,} NaN or Inf")
    name = f"{value.name} {shape_text(value.shape)}" if value.shape else value.name
    return f"{name}: {', '.join(figures)}" if figures else name


def content_of(example: Example) -> str:
    """Returns an example in one line. A completion is told by itself, since its group shares the prompt."""
    text = example.text
    if text is None:
        return "; ".join(map(describe_input, example.inputs))
    is_completion = example.reward is not None or example.advantage is not None
    return (text.trained_text if is_completion else None) or text.text


def describe_batch(batch: Examples) -> str:
    examples = batch.examples
    if batch.occasion is Occasion.WORST:
        is_ranked = any(each.loss is not None or each.inputs for each in examples)
        which = "the worst rows" if is_ranked else "the first rows, whose losses are unknown,"
        return f"Step {batch.step:,}: {which} of micro-batch {examples[0].micro_batch}."
    parts = [counted(len(examples), "row")]
    if len(examples) < batch.rows:
        parts = [f"{len(examples):,} of {batch.rows:,} rows"]
    tokens = sum(each.tokens or 0 for each in examples)
    padding = sum(each.padding or 0 for each in examples)
    if tokens or padding:
        parts.append(counted(tokens, "token"))
        if all(each.trained_tokens is not None for each in examples):
            parts.append(f"{sum(each.trained_tokens or 0 for each in examples):,} trained")
        parts.append(f"{padding:,} of padding")
    return f"Step {batch.step:,}: {', '.join(parts)}."


def _count(title: str, field: str, help: str, optional: int = 0) -> Column:
    return Column(title, field, len(title) + 1, right=True, optional=optional, help=help)


_COLUMNS = (
    _count("RANK", "rank", "The process whose batch this is"),
    _count("MICRO", "micro_batch", "The micro-batch: which of the step's calls of backward, from 0"),
    _count("ROW", "row", "The row of that micro-batch, from 0"),
    _count("TOKENS", "tokens", "How many tokens the row has, without padding"),
    _count("TRAINED", "trained_tokens", "How many of them are targets of the loss"),
    Column("PAD", "padding", 5, right=True, optional=2, help="How many tokens are padding"),
    Column("LOSS", "loss", 7, right=True, help="The row's mean loss over its targets"),
    figure("REWARD", "reward", width=7),
    _count("ADVANTAGE", "advantage", "The reward, compared with the others of its group", optional=1),
    Column("LABEL", "label", 12, help="The row's class"),
)


def batch_table(batches: Sequence[Examples], empty: str = "") -> Table:
    """The key of a row is its micro-batch, its row and its rank."""
    rows = {
        (example.micro_batch, example.row, batch.rank): {
            **record_of(example, batch.step, batch.rank),
            "content": content_of(example),
            "example": example,
        }
        for batch in batches
        for example in batch.examples
    }

    def is_shown(column: Column) -> bool:
        values = {row[column.field] for row in rows.values()}
        if column.field == "rank":
            return len(values) > 1
        return bool(values - {0} if column.field == "micro_batch" else values - {None})

    columns = list(filter(is_shown, _COLUMNS))
    if any(row["content"] for row in rows.values()):
        title = "TEXT" if any(row["text"] is not None for row in rows.values()) else "INPUTS"
        texts = [row["content"] for row in rows.values() if row["text"] is not None]
        cell = functools.partial(_content_cell, skipped=_shared_opening(texts))
        columns.append(Column(title, "content", 16, cell, grows=1, wraps=True))
    return of_rows(columns, rows, FIELDS, empty)


def _shared_opening(texts: list[str]) -> int:
    """Returns the length of the whole words that all texts begin with, such as a system prompt, if they are long."""
    first = min(texts, default="")
    last = max(texts, default="")
    shared = first[: next((at for at, pair in enumerate(zip(first, last)) if pair[0] != pair[1]), 0)]
    length = max(shared.rfind(" "), shared.rfind("\n")) + 1
    return length if length >= _LONG_OPENING else 0


def _content_cell(row: Row, skipped: int) -> str:
    content: str = row["content"]
    content = f"...{content[skipped:]}" if skipped else content
    return content if len(content) <= _MAX_CELL else f"{content[:_MAX_CELL]}..."
