"""Facts about the training loop, the loss and the data, which the probe gathers on a few steps.

Each sums up what is known of its `part`, and is sent only when that has changed. A count of 0 says that what an
earlier fact described has stopped. A `source` is the `file:line` of the job's own code. The rules in rules/loop/
and rules/data/ judge them.
"""

from __future__ import annotations

import enum

from .base import RankFact
from .declaring import value_class


class Subject(str, enum.Enum):
    """What an inspection is of."""

    BATCH_SOFTMAX = "batch softmax"
    CLASS_ORDER = "class order"
    CLEARED_GRADIENTS = "cleared gradients"
    DROPPED_GRADIENTS = "dropped gradients"
    EVAL_MODE = "eval mode"
    IDLE_CLIPPING = "idle clipping"
    LEARNING_RATES = "learning rates"
    LOADERS = "loaders"
    LOSS_FUNCTIONS = "loss functions"
    LOSS_KINDS = "loss kinds"
    LOSS_TARGETS = "loss targets"
    MISSING_BACKWARDS = "missing backwards"
    MISSING_GRADIENTS = "missing gradients"
    OUTPUTS = "outputs"
    RANK_BATCHES = "rank batches"
    REUSED_GRADIENTS = "reused gradients"
    SCALED_CLIPPING = "scaled clipping"
    SEQUENCE_LAYERS = "sequence layers"
    TRAIN_MODE = "train mode"


class Outcome(str, enum.Enum):
    """How an inspection has ended."""

    COMPLETE = "complete"
    UNFINISHED = "unfinished"  # It is following something that takes more steps.
    ABSENT = "absent"  # The job has nothing of the kind, such as no DataLoader.
    UNSEEN = "unseen"  # The job has it, and tmon cannot see it.
    COMPILED = "compiled"  # Some of it is inside compiled code or a custom Function.
    NO_SHAPES = "no shapes"  # This version of torch hides the shapes in its autograd graph.


@value_class
class Inspected(RankFact):
    """An inspection has ended. All that it found has been sent before this."""

    rank: int
    step: int
    subject: Subject
    outcome: Outcome

    @property
    def part(self) -> str:
        return self.subject.value


# ---- The loop ----


@value_class
class GradientsReused(RankFact):
    """Gradients that an update had used were still there when the next backward added to them."""

    rank: int
    step: int
    optimizer: str
    reused: int = 0  # On how many of the `updates` that were inspected.
    updates: int = 0
    first_step: int = 0
    parameters: tuple[str, ...] = ()  # Their names, if the optimizer's other gradients were cleared.
    has_step_call: bool = True  # False for updates by hand or inside backward.
    source: str | None = None  # Of the backward.

    @property
    def part(self) -> str:
        return self.optimizer


@value_class
class GradientsCleared(RankFact):
    """Backward made gradients, and they were zero or gone when the optimizer stepped."""

    rank: int
    step: int
    optimizer: str
    updates: int = 0  # In a row, of those that were inspected.
    first_step: int = 0
    source: str | None = None  # Of the update.

    @property
    def part(self) -> str:
        return self.optimizer


@value_class
class GradientsDropped(RankFact):
    """Gradients were made and dropped again and again, and the bits of their weights have not changed."""

    rank: int
    step: int
    optimizer: str  # The class of the one that holds them. Empty in a job that has no optimizer.
    parameters: int
    drops: int = 0
    first_step: int = 0
    of_inputs: bool = False  # Backward also gives a gradient to a tensor that is no weight.
    has_stepped: bool = False  # This optimizer was seen to step earlier.
    had_stepped_before_attach: bool = False
    others_step: bool = False  # Some other optimizer has stepped meanwhile.
    shared_with_others: bool = False  # One of those holds these parameters too.
    at_training_line: bool = False  # An update has followed a backward with this call stack before.
    in_train_mode: bool = False  # Some model is.
    source: str | None = None  # Of the backward.

    @property
    def part(self) -> tuple[str, int]:
        return self.optimizer, self.parameters


@value_class
class UpdatesWithoutBackward(RankFact):
    """Forward passes and updates took turns with no backward and no gradient, and no weight's bits have changed."""

    rank: int
    step: int
    optimizer: str = ""  # Its class.
    updates: int = 0  # In a row.
    first_step: int = 0
    source: str | None = None  # Of the update or, where a trainer makes that, of the forward pass.

    @property
    def part(self) -> str:
        return ""


class Break(str, enum.Enum):
    """What lies between a module that ran and the loss."""

    CHECKPOINT = "checkpoint"  # A reentrant one, with no input that needs a gradient.
    NO_GRAD = "no_grad"
    DETACHED = "detached"
    UNLINKED = "unlinked"  # Its output is not made from its parameters in a way that autograd follows.
    FROZEN = "frozen"  # It ran under no_grad and in eval mode.
    UNUSED = "unused"


@value_class
class GraphCut:
    """One place at which the autograd graph is cut, and what lies behind it."""

    how: Break
    source: str | None
    modules: tuple[str, ...]
    parameters: tuple[str, ...]


@value_class
class GradientsMissing(RankFact):
    """An optimizer holds parameters that have never had a gradient, and whose bits have not changed."""

    rank: int
    step: int
    optimizer: str
    count: int = 0  # Of the `total` that need a gradient.
    total: int = 0
    updates: int = 0  # That were inspected.
    first_step: int = 0
    cuts: tuple[GraphCut, ...] = ()  # For those whose modules ran.
    in_trained_model: bool = False  # They belong to a model that runs, and other parameters get gradients.
    update_source: str | None = None
    backward_source: str | None = None

    @property
    def part(self) -> str:
        return self.optimizer


@value_class
class UpdatesInEvalMode(RankFact):
    """A model was trained while all of its layers were in eval mode."""

    rank: int
    step: int
    model: str  # Empty for the main one.
    updates: int = 0  # In a row, of those that were inspected.
    first_step: int = 0
    layers: tuple[str, ...] = ()  # Which of `Dropout` and `BatchNorm` it has.
    was_in_train_mode: bool = False  # At an earlier update that was seen.
    validated: bool = False  # Between that update and the first in eval mode.
    attached_late: bool = False
    batches_before_attach: int | None = None  # In train mode, as BatchNorm has counted them.
    source: str | None = None

    @property
    def part(self) -> str:
        return self.model


@value_class
class PassesInTrainMode(RankFact):
    """A module in train mode ran without gradients, before `step`. No batches means that it ran in eval mode."""

    rank: int
    step: int
    module: str
    batches: int = 0  # Different ones, with no step between them.
    round: int = 0  # Counts the rounds of such batches that were inspected.
    steps_since_last: int | None = None  # Since it last ran so.
    is_main_model: bool = False
    layers: tuple[str, ...] = ()  # Which of `Dropout` and `BatchNorm` are active.
    optimized: bool = False  # An optimizer holds some of its parameters.
    recalibrating: bool = False  # A BatchNorm's momentum is None or 1, as when its statistics are made anew.
    source: str | None = None
    # Training calls this module too, and the round's first batch has several rows and is not one of training's.
    has_other_data: bool = False
    repeats_a_batch: bool = False  # The round went on with its last batch again.

    @property
    def part(self) -> tuple[str, int]:
        """The last few rounds stand side by side."""
        return self.module, self.round % 4


@value_class
class ClippedWhileScaled(RankFact):
    """One of torch's clipping functions ran before the loss scaler divided the gradients by its scale."""

    rank: int
    step: int
    updates: int = 0
    first_step: int = 0
    threshold: float = 0.0
    scale: float = 1.0
    source: str | None = None

    @property
    def part(self) -> str:
        return ""


class Moment(str, enum.Enum):
    """When a call that clips nothing comes."""

    BEFORE_BACKWARD = "before backward"
    AFTER_UPDATE = "after update"
    NO_PARAMETERS = "no parameters"  # At any time, for an empty list.


@value_class
class ClippingIdle(RankFact):
    """One of torch's clipping functions was called at this line, and no update used what it had clipped."""

    rank: int
    step: int
    source: str | None
    moment: Moment | None = None
    threshold: float = 0.0
    steps: int = 0  # On which it was seen, in one inspection.
    first_step: int = 0
    is_clipped_elsewhere: bool = False  # As many other calls did clip as there are optimizers.

    @property
    def part(self) -> str:
        return self.source or ""


@value_class
class Scheduler:
    """A learning rate scheduler that is stepped on every batch."""

    calls_per_step: int
    calls_at_step_0: int  # By its own count, worked back from the step of the fact.
    cosine_length: int | None = None  # In calls, for a cosine that is meant to fall once.
    gamma: float | None = None  # What each decay multiplies the learning rate by.
    decay_every: int | None = None  # In calls.
    milestones: tuple[int, ...] = ()  # The calls on which it decays, if they are not evenly spaced.
    is_a_stage: bool = False  # It is one of several that run in turn, so its count starts in mid-run.


@value_class
class LearningRates(RankFact):
    """What the step rows do not show of an optimizer's learning rates. They have only its first group's."""

    rank: int
    step: int
    optimizer: str  # Empty for the primary optimizer. Otherwise its name in `Step.others`.
    first_step: int  # On which it was first seen. A new optimizer may take over an old one's name.
    attached_late: bool = False
    initial_lr: float | None = None  # The highest that a scheduler started from.
    other_lr: float | None = None  # To one digit: the highest of the groups that differ from the first.
    scheduler: Scheduler | None = None
    source: str | None = None  # The line that steps its scheduler, or else the optimizer.

    @property
    def part(self) -> str:
        return self.optimizer


# ---- The loss ----


@value_class
class LossKind(RankFact):
    """What the autograd graph shows of the loss that one optimizer minimises."""

    rank: int
    step: int
    optimizer: str  # Empty for the primary optimizer. Otherwise its name in `Step.others`.
    supervised: bool  # It compares outputs with fixed targets, so it ought to fall.
    classes: int | None = None  # If it is a cross-entropy.
    terms: int = 1  # How many micro-batches' losses add up to a step's.
    plain: bool = False  # It is that cross-entropy's mean, and nothing else.
    adversarial: bool = False  # Several optimizers take turns, each with passes of its own, as in a GAN.

    @property
    def part(self) -> str:
        return self.optimizer


# The error of a log-probability in half precision. An `excess` up to this is no fact, and is not sent.
LOG_PROBABILITY_ROUNDING = 0.1


@value_class
class LossInput(RankFact):
    """A loss function was given something other than the logits or log-probabilities that it takes."""

    rank: int
    step: int
    function: str  # `cross_entropy`, `binary_cross_entropy_with_logits`, `nll_loss` or `ctc_loss`.
    # `softmax`, `sigmoid`, `log_softmax`, or empty for any other op. `one_logit` for one logit of each example.
    made_by: str
    # For log-probabilities. After log_softmax, how far the log of their sum is from 0. Otherwise their largest.
    excess: float | None = None
    steps: int = 0  # On which it was seen.
    first_step: int = 0
    source: str | None = None

    @property
    def part(self) -> tuple[str, str]:
        return self.function, self.made_by


@value_class
class LossBroadcast(RankFact):
    """An element-wise loss function, or an op of a loss written by hand, broadcast both its input and its target."""

    rank: int
    step: int
    function: str  # As autograd names it.
    input_shape: tuple[int, ...]
    shape: tuple[int, ...]  # After broadcasting.
    steps: int = 0  # On which it was seen.
    first_step: int = 0
    source: str | None = None

    @property
    def part(self) -> str:
        return self.function


@value_class
class LossTargets(RankFact):
    """What one inspection has seen of a loss's targets. It is sent if some could not be fitted, or once could not."""

    rank: int
    step: int
    function: str  # `binary_cross_entropy_with_logits`, or `ctc_loss` with `zero_infinity`.
    index: int  # Among the terms of the loss.
    low: float = 0.0  # The range of the targets that get a gradient, widened to hold 0.
    high: float = 0.0
    infinite: int = 0  # Of the losses of so many `utterances`.
    utterances: int = 0
    steps: int = 0  # That were inspected.
    first_step: int = 0
    source: str | None = None

    @property
    def part(self) -> tuple[str, int]:
        return self.function, self.index


# ---- The data ----


@value_class
class WorkerBatches(RankFact):
    """How alike the batches of a DataLoader's workers are."""

    rank: int
    step: int
    dataset: str  # Its class.
    iterable: bool
    workers: int
    batches: int  # That were compared.
    copies: int  # Of those, how many equal one from another worker in the same round.
    most_equal: int  # The size of the largest set of equal batches.
    source: str | None = None

    @property
    def part(self) -> str:
        return self.dataset


@value_class
class SamplerOrder(RankFact):
    """The job trains on a pass that a DistributedSampler has shuffled."""

    rank: int
    step: int
    dataset: str  # Its class.
    seed: int  # Of this pass's shuffle.
    previous_seed: int | None  # Of the last pass that was seen to be trained on.
    sampler_epoch: int
    epoch: int | None  # The job's.
    attached_late: bool = False
    source: str | None = None

    @property
    def part(self) -> str:
        return self.dataset
