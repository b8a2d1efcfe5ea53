"""The tasks, in the order in which they are told of each point of a step and read their results."""

from __future__ import annotations

from ..steps.phases import Phases
from ..steps.step_memory import StepMemory
from ..steps.task import Context, Task
from ..tasks.batch.examples import StepExamples
from ..tasks.experts.load import Experts
from ..tasks.faults import Faults
from ..tasks.fingerprints import Fingerprints
from ..tasks.gradients.gradient_norm import GradientNorm
from ..tasks.gradients.separate_losses import SeparateLosses
from ..tasks.inspect.all_tasks import inspections_for
from ..tasks.inspect.shared_clock import SharedClock
from ..tasks.language.token_checks import TokenChecks
from ..tasks.language.validation_overlap import ValidationOverlap
from ..tasks.memory.memory import Memory
from ..tasks.nan.batch_evidence import BatchEvidence
from ..tasks.nan.check import NonFiniteCheck
from ..tasks.nan.untrained_check import UntrainedCheck
from ..tasks.optimizer.counts import OptimizerCounts
from ..tasks.optimizer.movement import Movement
from ..tasks.outline import Outline
from ..tasks.peak.peak import Peak
from ..tasks.profile.profiling import Profiling
from ..tasks.profiler.profiler import Profiler
from ..tasks.replicas import Replicas
from ..tasks.sample.sampling import Sampling
from ..tasks.sample.watchpoints import Watchpoints
from ..tasks.speed.pass_waits import Waits
from ..tasks.speed.speed import Speed
from ..tasks.throughput.throughput import Throughput
from ..tasks.tracing import Tracing
from .pause_stacks import PauseStacks


def tasks_for(context: Context, phases: Phases, memory: StepMemory) -> list[Task]:
    """Builds the tasks. Those that open an account first are the first to be given a share of the budget."""
    faults = Faults(context.publisher)
    gradient_norm = GradientNorm(context)
    tracing = Tracing(context, faults)
    watchpoints = Watchpoints(context)
    shared_clock = SharedClock(context)
    examples = StepExamples(context)
    fingerprints = Fingerprints(context, shared_clock)
    return [
        shared_clock,
        fingerprints,
        Replicas(context, shared_clock, fingerprints.account),
        Speed(context, phases.loaders),
        Memory(context, memory.gauge),
        gradient_norm,
        SeparateLosses(context),
        NonFiniteCheck(context, faults, gradient_norm.account),
        UntrainedCheck(context, faults),
        Outline(context),
        *inspections_for(context, shared_clock),
        TokenChecks(context),
        ValidationOverlap(context),
        examples,
        BatchEvidence(context, faults, examples),
        OptimizerCounts(context),
        Movement(context),
        Experts(context),
        PauseStacks(context),
        tracing,
        Profiler(context, phases.device),
        watchpoints,
        Sampling(context, faults, watchpoints, tracing.diagnostics),
        Throughput(context),
        Peak(context, phases.device),
        Profiling(context, phases.device),  # It skips a step on which an earlier task watches modules.
        Waits(context, phases.device),  # So does this.
    ]
