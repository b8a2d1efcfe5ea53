"""Works out, from the names and values in a log, the facts about its loss that a probe would have sent."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ..events import Event, LossKind, ReinforcementLearning
from ..run.logged_curves import LoggedCurves
from ..run.metric_history import Track
from ..run.metrics import MetricStore

# A log that holds one of these is of a GAN or of reinforcement learning, whose loss need not fall.
_UNSUPERVISED = re.compile(
    r"(?<![a-z])(rew(ard)?s?|returns?|episod(e|es|ic)|epsilon|policy|actor|critic|td|q_values?|adv(ersarial)?|gan"
    r"|disc(riminator)?|generator|[dg]_?loss|loss_?[dg]|err[dg]|(gen|dis)_loss|loss_(gen|dis))(?![a-z])"
)
# A log does not give the number of classes. Every loss is near ln(k) for some k, so only these are tried.
_USUAL_CLASSES = (*range(2, 11), 100, 200, 1000, 30522, 32000, 50257, 128256)
_PARTS = 12  # The loss must be near ln(k) in each of this many parts of the run.


@dataclass(frozen=True)
class ValidationScore(Event):
    """Whether the validation score has climbed, so that the model learns whatever its loss does.

    A detector's loss may rise meanwhile, as more of its boxes come to count.
    """

    has_climbed: bool


def facts_of(store: MetricStore, run: str, curves: LoggedCurves, supervised: bool) -> list[Event]:
    """What the names and the values of a log's metrics show of its loss."""
    if not supervised or any(_UNSUPERVISED.search(name) for _, name in curves.histories):
        # A log does not tell a policy from a GAN. A policy's loss jumps more, so assuming one avoids false alarms.
        return [LossKind(0, 0, "", supervised=False), ReinforcementLearning(0, 0)]
    loss = curves.loss()
    kind = LossKind(0, 0, "", supervised=True, classes=_classes(loss) if loss else None)
    return [kind, ValidationScore(_score_has_climbed(store, run, curves))]


def _finite(values: Sequence[float | None]) -> list[float]:
    return [value for value in values if value is not None and math.isfinite(value)]


def _classes(loss: Track) -> int | None:
    """The number of classes, if the loss has been near its logarithm all along. A healthy one may well end there."""
    values = _finite(loss.values)
    if len(values) < 2:
        return None
    first_step = loss.steps[0] or 0
    if loss.epochs[0] > 1 or first_step > (loss.steps[-1] or 0) - first_step:
        return None  # It was resumed, so the start is not in this log.
    level = statistics.fmean(values[len(values) // 2 :])
    classes = min(_USUAL_CLASSES, key=lambda count: abs(math.log(count) - level))
    chance = math.log(classes)
    if abs(level / chance - 1) > 0.01:
        return None
    size = max(1, len(values) // _PARTS)
    middles = [statistics.median(values[at : at + size]) for at in range(0, len(values) - size + 1, size)]
    half = len(middles) // 2
    if statistics.median(middles[:half]) - statistics.median(middles[half:]) > 0.01 * chance:
        return None  # It is still falling, and only passes through that level.
    return classes if all(0.95 * chance <= middle <= 1.25 * chance for middle in middles) else None


def _score_has_climbed(store: MetricStore, run: str, curves: LoggedCurves) -> bool:
    metrics = store.metrics(run)
    track = curves.track("valid", metrics[0].__eq__) if metrics else None
    score = _finite(track.values) if track else []
    if len(score) < 2 or not store.direction(run, metrics[0]):
        return False
    return score[-1] > 2 * score[0] >= 0 and score[-1] > 0.8 * max(score)
