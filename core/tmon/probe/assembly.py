"""The observers, in the order in which they are told of each point of a step and read their results."""

from __future__ import annotations

from .job.fingerprints import Fingerprints
from .job.outline import Outline
from .loop_checks.batch_evidence import BatchEvidence
from .loop_checks.checklist import Checklist
from .nonfinite.check import NonFiniteCheck
from .nonfinite.faults import Faults
from .nonfinite.resting_check import RestingCheck
from .sampling.sampling import Sampling
from .step.observer import Context, Observer
from .tracing.tracing import Tracing
from .vitals.gradient_norm import GradientNorm
from .vitals.logged_terms import LoggedTerms
from .vitals.losses import Losses
from .vitals.memory import Memory
from .vitals.pause_stacks import PauseStacks
from .vitals.phases import Phases
from .vitals.profile import Profiling
from .vitals.separate_losses import SeparateLosses
from .vitals.speed import Speed


def observers_for(context: Context) -> list[Observer]:
    """Builds the observers. Those that open an account first are the first to be given a share of the budget."""
    faults = Faults()
    gradient_norm = GradientNorm(context)
    tracing = Tracing(context, faults)
    phases = Phases(context)
    return [
        Fingerprints(context),  # It may set the step's clock, which the others go by.
        phases,
        Speed(context, phases.loaders),
        Memory(context, phases),
        Losses(context),
        LoggedTerms(context),
        gradient_norm,
        SeparateLosses(context),
        NonFiniteCheck(context, faults, gradient_norm.account),
        RestingCheck(context, faults),
        Outline(context),
        Checklist(context),
        BatchEvidence(context),
        PauseStacks(context),
        tracing,
        Sampling(context, faults, tracing.tasks.diagnostics),
        Profiling(context, phases.device),  # It leaves a step to any other that watches modules.
    ]
