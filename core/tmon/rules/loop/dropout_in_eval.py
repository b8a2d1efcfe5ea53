"""The rule dropout_in_eval."""

from __future__ import annotations

from ...common.names import TOP_LEVEL
from ...events.randomness import Draw, EvalPasses
from ..base import DONE, IDLE, Coverage, Rule
from .inspected import at

_PASSES = 2  # One traced pass is not enough, since another thread may have drawn numbers during a call.
_OBSTACLES = {
    "compiled": "The model draws random numbers in eval mode, and compiled code hides whether dropout does.",
    "profiled": "The model draws random numbers in eval mode, and a profiler hides whether dropout does.",
    "threads": "Another thread draws random numbers during validation, which hides whether dropout does.",
    "device": "tmon reads the random state only of CPUs and CUDA devices, so it cannot see dropout in eval mode.",
}


class DropoutInEval(Rule):
    """A dropout stays active while its model is in eval mode."""

    name = "dropout_in_eval"
    needs = (EvalPasses,)
    kind = "dropout"
    waiting = (
        "The model draws random numbers in eval mode. It takes two more passes to see whether dropout does."
    )

    def __init__(self) -> None:
        self._facts: dict[str, EvalPasses] = {}

    def on_fact(self, fact: EvalPasses) -> None:
        self._facts[fact.module] = fact
        if fact.traced < _PASSES or _is_meant(fact):
            return
        for draw in fact.draws:
            where = "The model" if draw.module == TOP_LEVEL else f"The module {draw.module}"
            self.report(
                f"{where}{at(draw.source)} applies dropout while the model is in eval mode:",
                "validation is noisy and too low, and so are the model's predictions in use.",
                f"{_fix_for(draw)} If it is meant, as for Monte Carlo dropout, ignore this rule.",
                variant=draw.source or draw.module,
                source=draw.source,
                size=5,
            )

    def coverage(self) -> Coverage:
        facts = [fact for fact in self._facts.values() if not _is_meant(fact)]
        for fact in facts:
            if fact.obstacle:
                return Coverage("blind", _OBSTACLES.get(fact.obstacle, ""))
        for fact in facts:
            if fact.is_random and fact.traced < _PASSES and (fact.draws or not fact.traced):
                return Coverage("pending", self.waiting)
        return DONE if facts else IDLE


def _is_meant(fact: EvalPasses) -> bool:
    """Returns whether it looks like Monte Carlo dropout, which repeats a batch or puts Dropout back in train mode."""
    return fact.repeats_a_batch or fact.has_dropout_in_train_mode


def _fix_for(draw: Draw) -> str:
    if draw.is_layer:
        return "model.eval() does not reach this layer: make it in __init__, as an attribute or in an nn.ModuleList."
    if draw.function == "scaled_dot_product_attention":
        return "Pass dropout_p=0.0 unless self.training."
    if "dropout" in draw.function:
        return "Pass training=self.training."
    return "Apply it only if self.training."
