"""The rule `non_finite`, for a job with a probe."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from ...common.names import TOP_LEVEL
from ...common.wording import counted, listed
from ...events.batches import Examples, Occasion
from ...events.numerics import BatchFacts, Cause, Harm, NanChecks, NonFinite, Origin
from ..base import Coverage, Rule, StepRow
from . import batches, origins

_MAX_PLACES = 100
_UNEXPLAINED = "loss"  # The variant of the finding for a bad loss of which the probe has said nothing.
# The findings that are about the batch of their first step.
_OF_ONE_BATCH = ("non_finite", "loss_spike", "grad_spike", "diverging")


@dataclass
class _Place:
    """One place at which a NaN or Inf has arisen, once or several times."""

    first: NonFinite
    best: NonFinite  # The fact that says most about the origin.
    times: int = 0

    def matches(self, fact: NonFinite) -> bool:
        """Returns whether the fact is a repeat at this place. Lasting harm always gets a finding of its own."""
        known = self.best.origin
        origin = fact.origin
        if fact.harm.parameters or self.first.harm.parameters or fact.harm.buffers:
            return False
        if known.spread != origin.spread or known.phase != origin.phase:
            return False
        if known.exact and origin.exact:
            return (known.op, known.module, known.source) == (origin.op, origin.module, origin.source)
        rough, fine = (origin, known) if known.exact else (known, origin)
        return rough.module in (None, TOP_LEVEL) or f"{fine.module}.".startswith(f"{rough.module}.")


class NonFiniteValues(Rule):
    """A NaN or Inf has reached the loss, a gradient that was applied, a weight or a buffer.

    There is one finding for each place. If the same place strikes again, that adds to its finding.
    """

    name = "non_finite"
    severity = "error"
    needs = (NanChecks,)
    uses = (NonFinite, BatchFacts, Examples)
    kind = "NaN"
    waiting = "No step has been checked for NaN yet."

    def __init__(self) -> None:
        self._places: list[_Place] = []
        self._has_loss = False
        # The first of the latest run of steps with a non-finite norm.
        self._bad_norm_since: int | None = None

    def on_step(self, step: StepRow) -> None:
        if step.grad_norm is not None and math.isfinite(step.grad_norm):
            self._bad_norm_since = None
        elif step.grad_norm is not None and self._bad_norm_since is None:
            self._bad_norm_since = step.step
        if step.loss is None:
            return
        self._has_loss = True
        if not (math.isfinite(step.loss) or self._places or self.finding(variant=_UNEXPLAINED)):
            seen = f"Step {step.step:,}: the loss was {'NaN' if math.isnan(step.loss) else 'Inf'}."
            effect = "tmon did not see where that began, and the weights could not be checked."
            self.report(seen, effect, origins.HOW_TO_HUNT, variant=_UNEXPLAINED, exact=False, size=2)

    def on_fact(self, fact: NanChecks | NonFinite | BatchFacts | Examples) -> None:
        if isinstance(fact, BatchFacts):
            self.annotate(_OF_ONE_BATCH, fact.step, *batches.describe(fact))
        elif isinstance(fact, Examples) and fact.occasion is Occasion.WORST:
            self.annotate(_OF_ONE_BATCH, fact.step, "", examples=fact.examples)
        elif isinstance(fact, NonFinite):
            self._add(fact)

    def _add(self, fact: NonFinite) -> None:
        unexplained = self.finding(variant=_UNEXPLAINED)
        bad_loss_at = None
        if unexplained is not None and fact.since <= (unexplained.step or 0):
            bad_loss_at = unexplained.step
            self.withdraw(variant=_UNEXPLAINED)
        if fact.since < fact.step and fact.harm.parameters:
            fact = _dated_by_rows(fact, bad_loss_at, self._bad_norm_since)
        place = next((known for known in self._places if known.matches(fact)), None)
        if place is None and len(self._places) >= _MAX_PLACES and not fact.harm.parameters:
            return
        if place is None:
            place = _Place(fact, fact)
            self._places.append(place)
        elif _precision(fact.origin) > _precision(place.best.origin):
            place.best = fact
        place.times += fact.times
        self._report(place, fact.step)

    def _report(self, place: _Place, step: int) -> None:
        first = place.first
        origin = place.best.origin
        harm = first.harm
        when = f"Step {first.step:,}"
        if first.since != first.step:
            when = f"One of steps {first.since:,} to {first.step:,}"
        effect = _weights(harm)
        if place.best.step != first.step and _precision(origin)[:2] > _precision(first.origin)[:2]:
            effect += f" The op was caught when it struck again, at step {place.best.step:,}."
        elif place.times > 1:
            effect += f" It has struck {place.times:,} times, last at step {step:,}."
        fields = origins.finding_fields(origin)
        if harm.parameters:
            fields["details"] += (f"Harmed: {origins.first_of(harm.parameters, harm.parameter_count, 20)}.",)
        self.report(
            f"{when}: {origins.clause(origin)}{_reach(harm, origin)}.",
            effect,
            origins.advice(origin),
            tensor=first.origin.tensor or next(iter(harm.buffers), None),
            variant=f"{first.origin.phase} {first.step}",
            step=step,
            first=first.since,
            weights_harmed=bool(harm.parameters) if harm.weights_read else None,
            size=2,
            **fields,
        )

    def coverage(self) -> Coverage:
        checks = self.latest(NanChecks)
        if checks is None:
            return Coverage("pending", self.waiting)
        gradients = f"the gradients on {_every(checks.gradient_period)}"
        if checks.hidden_gradients:
            gradients = "the trainer's own norm of the gradients on every step"
        places = f"in {gradients}, and in the weights on {_every(checks.weight_period)}."
        # Only a pipeline's last stage has the loss.
        latest = [rank.latest for rank in self.launch.ranks.values() if rank.latest is not None]
        if latest and not (self._has_loss or any(step.loss is not None for step in latest)):
            return Coverage("blind", f"tmon sees no loss in this job, so NaN is looked for only {places}")
        remarks = []
        if checks.hidden_gradients or max(checks.gradient_period, checks.weight_period) > 1:
            remarks.append(f"NaN is looked for in the loss on every step, {places}")
        if not checks.waits_for_loss:
            remarks.append(
                "Waiting for the loss would idle the device, so a forward NaN gets its module only from a hunt."
            )
        if checks.last_unread:
            steps = counted(checks.last_unread, "step")
            remarks.append(
                f"The weights of the last {steps} were not checked: the job had dropped its model."
            )
        return Coverage("done", " ".join(remarks))


def _dated_by_rows(fact: NonFinite, bad_loss_at: int | None, bad_norm_at: int | None) -> NonFinite:
    """Narrows the span of steps in which weights went bad, by the first loss or norm that was not finite.

    On a GPU the host runs ahead, so the probe may learn of such a step only many steps later.
    """
    harm = fact.harm
    last = fact.step if bad_loss_at is None else min(fact.step, bad_loss_at - 1)
    if bad_norm_at is not None and fact.since <= bad_norm_at <= last:
        origin = fact.origin if fact.origin.phase == "backward" else Origin(Cause.GRADIENT_NORM, "backward")
        harm = dataclasses.replace(harm, loss_step=bad_loss_at or harm.loss_step)
        return dataclasses.replace(fact, step=bad_norm_at, since=bad_norm_at, origin=origin, harm=harm)
    if bad_loss_at is None or bad_loss_at > fact.step:
        return fact
    harm = dataclasses.replace(harm, loss=True, loss_step=None)
    origin = Origin(Cause.SEEN_LATE, None)
    return dataclasses.replace(fact, step=bad_loss_at, since=bad_loss_at, origin=origin, harm=harm)


def _precision(origin: Origin) -> tuple[bool, bool, bool]:
    """Returns a sort key, which is higher for an origin that tells more."""
    return origin.exact, origin.hunted, origin.script is not None


def _reach(harm: Harm, origin: Origin) -> str:
    """Returns the words that follow the origin, and say what the value reached besides the weights."""
    reached = []
    if harm.loss:
        terms = f" (its term {listed(harm.terms)})" if harm.terms else ""
        when = "" if harm.loss_step is None else f" at step {harm.loss_step:,}"
        reached.append(f"the loss{terms}{when}")
    if harm.gradients and not harm.parameters:
        reached.append("a gradient that was applied")
    if harm.buffers:
        reached.append(listed(harm.buffers, 2))
    if harm.ended:
        reached.append("the call in which the job failed")
    if reached:
        hidden = " that the loss does not show" if origin.cause is Cause.BUFFER and harm.loss is False else ""
        return f"{hidden}; it reached {listed(reached)}"
    if origin.phase == "optimizer":
        return "; the gradients were finite"
    return "" if harm.loss is None else "; the loss was finite"


def _weights(harm: Harm) -> str:
    if harm.parameters:
        return f"The weights were harmed: {counted(harm.parameter_count, 'parameter')} went non-finite."
    return "The weights were not harmed." if harm.weights_read else "The weights could not be checked."


def _every(period: int) -> str:
    return "every step" if period == 1 else f"one step in {period:,}"
