"""The causes of a mean step's time, each with its line and its usual fix."""

from __future__ import annotations

from typing import NamedTuple

from ...common.wording import percent, short_time
from ...events import SampledTime
from ...events.speed import CHECKPOINT, COLLECTIVE, COMPILE, GC, PREFETCH
from ...rules.performance import data_bound, recompiling
from ...run.run import Run
from .evidence import PASSES, Evidence
from .split import Split

_SAMPLED_AS = {"checkpoint": CHECKPOINT, "communication": COLLECTIVE, "compile": COMPILE, "gc": GC}
_USUAL_FIXES = {
    "optimizer": "The update of the weights. Use the optimizer's fused=True, or more examples for each update.",
    "gc": "Python's garbage collector. Call gc.freeze() once the data and the model are loaded, "
    "and do not call gc.collect() on every step.",
    "generation": "The model generates tokens. Generate with a server such as vLLM, keep the KV cache on, "
    "or shorten the completions.",
    "validation": "Validate less often (eval_steps, val_check_interval), on fewer examples, or in larger batches.",
    "checkpoint": "Save less often (save_steps, every_n_train_steps), to a faster disk, or in the background with "
    "torch.distributed.checkpoint.async_save.",
}


class Cause(NamedTuple):
    """A row of `tmon speed`."""

    cause: str
    seconds: float
    share: float
    source: str | None
    advice: str
    function: str | None = None  # The library's function that holds most of the time of `source`.


class MeanStep(NamedTuple):
    """The mean step of one rank, and its causes with the largest first."""

    rank: int
    steps: int
    seconds: float
    causes: list[Cause]


def mean_step(run: Run, rank: int | None) -> MeanStep | None:
    """Splits the mean step of a rank, or of the lowest. Returns None if no whole step of it has been timed."""
    number = min(run.ranks, default=0) if rank is None else rank
    if number not in run.ranks:
        return None
    evidence = Evidence(run, number)
    if evidence.totals.seconds <= 0:
        return None
    split = Split(evidence)
    causes = [
        _describe(cause, seconds, evidence, split)
        for cause, seconds in sorted(split.seconds.items(), key=lambda item: -item[1])
    ]
    return MeanStep(number, evidence.totals.steps, split.step_s, causes)


def _describe(cause: str, seconds: float, evidence: Evidence, split: Split) -> Cause:
    sample = _commonest_sample(cause, evidence, split)
    source, advice = _explain(cause, sample, evidence, split)
    function = None
    # Padding is a share of the passes, and has no function of its own.
    if sample and sample.line and sample.line.source == source and cause != "padding":
        function = sample.library_function or None
    return Cause(cause, seconds, seconds / split.step_s, source, advice, function)


def _explain(
    cause: str, sample: SampledTime | None, evidence: Evidence, split: Split
) -> tuple[str | None, str]:
    """Returns the cause's line, if one is known, and its advice."""
    source = sample.line.source if sample and sample.line else None
    inside = f" Its line is mostly inside {sample.inside}." if sample and sample.inside else ""
    match cause:
        case "compute":
            return source, _compute_advice(evidence)
        case "data":
            return _explain_data(evidence, split, source)
        case "padding":
            source = next((fact.source for fact in evidence.token_counts if fact.source), source)
            fix = "Pad only to the longest row of each batch, group rows by length, or pack them."
            return source, f"{percent(evidence.padding_share)} of all tokens are padding. {fix}"
        case "compile":
            compiled = evidence.compiled
            fix = recompiling.advice(compiled.reason if compiled else "")
            return (compiled and compiled.source) or source, f"torch.compile, after the first step. {fix}"
        case "communication":
            return source, _communication_advice(evidence, split)
        case "host":
            return source, _host_advice(split) + (inside if split.phases_of(cause)[0] == "loop" else "")
        case "other":
            return source, _other_advice(evidence, split, inside)
    return source, _USUAL_FIXES[cause]


def _commonest_sample(cause: str, evidence: Evidence, split: Split) -> SampledTime | None:
    phases = split.phases_of(cause)
    samples = evidence.samples(_SAMPLED_AS.get(cause, ""), phases)
    if cause in ("communication", "host"):  # A wait in a pass has no kind of its own.
        main = phases[:1]
        samples = evidence.samples(_SAMPLED_AS.get(cause, ""), main) or evidence.samples("", main)
    return max((each for each in samples if each.line), key=lambda each: each.line_s, default=None)


def _compute_advice(evidence: Evidence) -> str:
    """It leaves out what the job is known to do already."""
    arithmetic = evidence.arithmetic
    fixes = []
    if arithmetic is None or not (arithmetic.autocast or arithmetic.dtype in ("bfloat16", "float16")):
        fixes.append("bfloat16 autocast")
    if evidence.compiled is None:
        fixes.append("torch.compile")
    fixes.append("fused attention or less activation checkpointing")
    return f"The model's forward and backward. Try {', '.join(fixes)}."


def _explain_data(evidence: Evidence, split: Split, sampled_source: str | None) -> tuple[str | None, str]:
    loader = evidence.loader
    if split.phases_of("data")[0] == "loop":
        line = evidence.samples(PREFETCH, ["loop"])[0].line
        return line.source if line else None, data_bound.PREFETCH_ADVICE
    if evidence.waits_as_epochs_start:
        source = loader.source if loader and loader.workers else None
        return source or sampled_source, f"The wait is as epochs start. {data_bound.epoch_advice(loader)}"
    source = sampled_source
    if evidence.loading_line is not None:
        source = evidence.loading_line.line.source
    elif loader and loader.first_line and (loader.workers or source is None):
        source = loader.first_line.source
    elif loader and loader.workers and loader.source:
        source = loader.source
    wait_s = split.seconds["data"]
    return source, data_bound.loader_advice(loader, wait_s, split.step_s - wait_s)


def _communication_advice(evidence: Evidence, split: Split) -> str:
    if sum(evidence.waits_for_stragglers()) > split.seconds["communication"] / 2:
        straggler = evidence.straggler
        return (
            f"This rank waits for rank {straggler}. See where that one's time goes, with --rank {straggler}."
        )
    if split.phases_of("communication")[0] not in PASSES:
        return "A collective in the loop waits for other ranks. Call it less often, and give the ranks equal work."
    return (
        "Gradients are exchanged with other ranks, or wait for them. Accumulate under no_sync(), "
        "give the ranks batches of equal length, or check the network."
    )


def _host_advice(split: Split) -> str:
    if split.phases_of("host")[0] == "loop":
        return (
            "The GPU is idle while the loop's own code runs. Do that work less often or in a DataLoader's workers, "
            "and avoid .item() on every step."
        )
    return (
        "The GPU only keeps up with the Python that launches its kernels, so this is the most that can be won. "
        "Use larger batches or torch.compile, and avoid .item() in the model."
    )


def _other_advice(evidence: Evidence, split: Split, inside: str) -> str:
    if not evidence.totals.is_itemised:
        return "Time in no phase. This recording does not tell validation, checkpoints and logging apart."
    own_s = split.taken["other", "own"]
    if own_s > split.seconds["other"] / 2:
        return (
            f"{short_time(own_s)} of it is tmon's own, or of steps whose phases were not seen. "
            "tmon takes more in its first ten seconds, and with --every."
        )
    return f"The loop's own code, such as logging, clipping, rewards and metrics. Do it less often.{inside}"
