"""The events that every source yields. They are folded into one Run, which rules and screens read.

`run` tells apart the things that are shown side by side: a file, a directory, a job.
"""

# Every name that is imported here is exported.
# ruff: noqa: F401
# mypy: implicit-reexport

from .base import Event, ProbeEvent, RankFact, RankState
from .batches import Example, Examples
from .endings import Ended, Ending, Gap, Holding, JobError
from .files import (
    BATCH,
    REDRAW,
    SO_FAR,
    WATCHED,
    DiagnosticsRead,
    Fact,
    JudgedBy,
    Metric,
    MetricColumn,
    MetricUpdate,
    Progress,
    Reset,
    Rewind,
    Unreadable,
)
from .findings import ALL_FACTS, FAULT, RECORDING, SEVERITIES, Check, FactsMissing, Finding, Note, TaskFailed
from .inspection import (
    Break,
    ClippedWhileScaled,
    ClippingIdle,
    GradientsCleared,
    GradientsDropped,
    GradientsMissing,
    GradientsReused,
    GraphCut,
    Inspected,
    LearningRates,
    LossBroadcast,
    LossInput,
    LossKind,
    LossTargets,
    Moment,
    Outcome,
    PassesInTrainMode,
    SamplerOrder,
    Scheduler,
    Subject,
    UpdatesInEvalMode,
    UpdatesWithoutBackward,
    WorkerBatches,
)
from .labels import ClassRuns
from .language import AttentionReach, MicroBatchWeights, TakesTokens, TokenCounts, ValidationRows
from .memory import DeviceMemory, Holder, MemorySurvey
from .numerics import BatchFacts, NanChecks, NonFinite, SkippedUpdate
from .ops import Compared, Difference, Layout, Op, Trace
from .optimization import ExpertLoad, LayerLoad, OptimizerCount, WeightMovement
from .outputs import BatchGivenFirst, OutputRows, OutputsUnused
from .peak import PeakMemory
from .process import (
    BatchPrints,
    Done,
    Fingerprint,
    Hello,
    JobState,
    Launch,
    Link,
    Load,
    ParameterPrints,
    RankProcess,
)
from .profile import MemorySplit, ModuleCost, Profile
from .randomness import EvalPasses, WorkerDraws
from .speed import Compiled, Loader, LoadingLine, PassWaits, SampledTime, StackSamples, Workload
from .stacks import Pause, Stack, StackAnswer, StackFrame, ThreadStack
from .steps import PHASES, EpochsWithdrawn, OtherUpdate, PooledNorms, Status, Step, Steps
from .tensors import Change, Detail, ModelOutline, RangeCount, Sample, TensorExtras, TensorsRead, Unread
from .throughput import Arithmetic
from .training import DeviceFailed, PrimaryOptimizer, ReinforcementLearning, ThreadFailed, TrainingSetup
from .watches import WatchedValue, Watchpoint
