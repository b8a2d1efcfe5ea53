"""The figures of the overview, each as a few words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from tmon.common.wording import amount, counted, listed, number, percent, short_time, size
from tmon.events import ModelOutline
from tmon.events.files import place_in_words
from tmon.report import pace
from tmon.report.losses import headline_loss
from tmon.report.tables.epochs import short_names
from tmon.report.throughput import arithmetic_of, flop_rate, mfu
from tmon.run.metric_sheet import digits
from tmon.run.ranks import Rank
from tmon.run.run import Run
from tmon.run.tensor_set import TensorSet

from ..text import Line, fitted, shorten

_GAP = "   "
# Each field of a step that has a chart: its name in words, and how its values are written.
CHARTED: dict[str, tuple[str, Callable[[float], str]]] = {
    "loss": ("loss", lambda value: number(value, 4)),
    "grad_norm": ("grad norm", number),
    "lr": ("lr", number),
    "device_memory_bytes": ("GPU memory allocated", size),
    "memory_bytes": ("memory", size),
    "seconds": ("step time", short_time),
    "scale": ("loss scale", number),
}


def pair(name: str, value: str | None) -> Line:
    return [(f"{name} ", "faint"), (value, "")] if value and value != "-" else []


def latest(rank: Rank, field: str, optimizer: str = "") -> Line:
    """A figure's name and its latest value, with its age if that is not from the latest step."""
    series = rank.curves.of(field, optimizer)
    name, text = CHARTED[field]
    if not len(series) or rank.latest is None:
        return []
    age = int(rank.latest.step - series.steps[-1])
    value = rank.step_s if field == "seconds" and rank.step_s else series.values[-1]
    spans = [(f"{optimizer} {name} ".lstrip(), "faint"), (text(value), "strong")]
    if age > 0 and field in ("loss", "grad_norm", "lr"):
        spans.append((f", {counted(age, 'step')} ago", "faint"))
    if field == "scale":
        spans.append((f", {rank.skipped:,} of {rank.steps:,} steps skipped", "faint"))
    return spans


def of_steps(run: Run, chosen: int | None) -> dict[tuple[str, str], Line]:
    """Every figure that was measured, by optimizer and field: of the chosen rank, or else of the lowest."""
    rank = run.rank(chosen)
    if rank is None:
        return {}
    keys = [("", field) for field in CHARTED]
    keys += [
        (name, field) for name in rank.curves.other_optimizers() for field in ("loss", "grad_norm", "lr")
    ]
    figures = {(name, field): figure for name, field in keys if (figure := latest(rank, field, name))}
    loss = headline_loss(run, chosen)
    if loss is not None and loss.whose and ("", "loss") in figures:
        figures["", "loss"] = [
            ("loss ", "faint"),
            (number(loss.value, 4), "strong"),
            (f", {loss.whose}", "faint"),
        ]
    return figures


def throughput(run: Run, rank: Rank) -> Line:
    spans: Line = []
    for field in ("samples", "tokens"):
        rate = pace.per_second(rank, field)
        if rate is not None:
            spans += [(f"{'   ' if spans else ''}{number(rate)}", ""), (f" {field}/s", "faint")]
    return [*spans, (" per rank", "faint")] if spans and run.world > 1 else spans


def flop_rates(rank: Rank) -> Line:
    """FLOP/s and MFU, as far as they are known."""
    flops_per_s = pace.per_second(rank, "flops")
    share = mfu(rank)
    spans: Line = []
    if flops_per_s is not None:
        figure, unit = flop_rate(flops_per_s)
        spans += [(figure, ""), (f" {unit}", "faint")]
    if share is not None:
        spans += [(f"{_GAP if spans else ''}{percent(share)}", ""), (" MFU", "faint")]
    return spans


def load(run: Run, with_memory: bool) -> list[Line]:
    """What the job's processes use, while they live."""
    used = run.load
    if used is None or any(rank.ended and not rank.ended.detached for rank in run.ranks.values()):
        return []
    return [
        pair("CPU", None if used.cpu_pct is None else f"{used.cpu_pct:.0f}%"),
        pair("memory", size(used.memory_bytes) if with_memory else None),
        pair("GPU", None if used.gpu_pct is None else f"{used.gpu_pct:.0f}%"),
        pair("GPU memory", size(used.gpu_memory_bytes) if used.gpu_memory_bytes else None),
    ]


def model(run: Run, rank: int | None) -> str:
    outline = next(iter(run.states(ModelOutline, rank)), None)
    if outline is None:
        return ""
    trained = "all" if outline.trained == outline.parameters else amount(outline.trained)
    arithmetic = arithmetic_of(run, outline.rank)
    dtype = outline.dtype
    if arithmetic is not None and arithmetic.autocast:
        dtype = f"{dtype} with {arithmetic.autocast} autocast".lstrip()
    parts = outline.type, f"{amount(outline.parameters)} parameters", f"{trained} trained", dtype
    return f"{', '.join(filter(None, parts))}."


def _contents(tensors: TensorSet) -> str:
    """Says how many tensors there are and, for a file whose every value was counted, how many values."""
    names = tensors.names()
    first = tensors.get(names[0]) if names else None
    if first is None or first.summary is None:
        return counted(len(names), "tensor")
    sizes: Counter[str] = Counter()
    for tensor in filter(None, map(tensors.get, names)):
        sizes[tensor.dtype] += tensor.elements or 0
    dtypes = listed(dtype for dtype, _ in sizes.most_common() if dtype)
    return f"{counted(len(names), 'tensor')}, {amount(sizes.total())} values, {dtypes}"


def of_files(run: Run, width: int, every_run: bool = False) -> Iterator[Line]:
    """Several runs have a table of their own on screen, so they are left out unless `every_run`."""
    runs = run.metrics.runs()
    shown = runs if every_run or len(runs) == 1 else []
    for name, short in short_names(shown).items():
        best = run.metrics.best(name, run.metrics.metrics(name)[0])
        if best is not None and (tracks := run.metrics.tracks(name, best.split, best.metric)):
            text = f"{number(best.value, digits(tracks[0].values[-200:]))} at {place_in_words(best)}"
            label = (f"{short}: " if len(runs) > 1 else "") + f"best {best.split} {best.metric}"
            yield pair(label, text if len(tracks[0].values) > 1 else None)
    for name in dict.fromkeys([*shown, *(of for of, _ in run.facts if of not in runs)]):
        settings = [pair(fact, value) for (of, fact), value in run.facts.items() if of == name]
        if settings and len(shown) > 1 and name in shown:
            settings.insert(0, [(f"{short_names(shown)[name]}:", "faint")])
        yield from [fitted(list(enumerate(settings)), width, gap=_GAP)] if settings else ()
    for name, tensors in run.tensors.files.items():
        about = _contents(tensors)
        yield pair(f"{shorten(name, max(20, width - len(about) - 2))}:", about)
    if run.traces.steps and not run.ranks:
        steps = run.traces.of(None)
        yield pair("ops", f"{sum(len(step.ops) for step in steps):,} in step {listed(s.step for s in steps)}")
