"""Facts about a NaN or Inf: where it began and what it reached. Also the batch of a step that stood out."""

from __future__ import annotations

import enum
from typing import NamedTuple

from .base import RankFact, RankState
from .declaring import value_class
from .summary import Summary


class Cause(str, enum.Enum):
    """How much is known of where a NaN or Inf came from. The comments name the fields of Origin that each one sets."""

    # In the data or the forward pass.
    IN_BATCH = "in_batch"  # It was in the input of `module`.
    FORWARD_UNSEEN = "forward_unseen"  # The graph could not be searched.
    GRAPH_GONE = "graph_gone"  # Backward had freed the graph before the device sent the loss.
    SEEN_LATE = "seen_late"  # The same, and the weights had not been read before that step either.
    FROZEN_MODULES = "frozen_modules"  # It came out of `modules`, which add nothing to the graph.
    OUTSIDE_GRAPH = "outside_graph"  # A tensor without history brought it to `module`, or else to `ops[0]`.
    GRAPH_OPS = "graph_ops"  # One of `ops`, in one of `modules`, made it.
    BUFFER = "buffer"  # `module` wrote it to a buffer.
    # In backward.
    GRADIENT = "gradient"
    GRADIENT_NORM = "gradient_norm"  # Only the job's own norm showed it.
    GRADIENTS_POOLED = "gradients_pooled"  # This rank's gradients were finite before the all-reduce.
    GRADIENTS_CLIPPED = "gradients_clipped"  # All were bad when they were read, which was after clipping.
    GRADIENTS_OF = "gradients_of"  # Those of `modules`, whose order is not known.
    GRADIENT_ALONE = "gradient_alone"  # Only that of `reached`.
    GRADIENT_BETWEEN = "gradient_between"  # After `spared` and before `reached`, by `ops` or in `modules`.
    LOSS_UNSEEN = "loss_unseen"  # The step's loss never passed through backward.
    # In the weights, which are `names`.
    UPDATE = "update"
    GRADIENT_OR_UPDATE = "gradient_or_update"
    NO_OPTIMIZER = "no_optimizer"
    BEFORE_WATCHING = "before_watching"
    # Seen by a hunt, at `op`.
    OP = "op"  # It made the value from finite inputs. `operands` describes them.
    INFINITE_CONSTANT = "infinite_constant"
    NAN_CONSTANT = "nan_constant"
    GIVEN = "given"  # It was given the value, in the parameter or buffer `names[0]` if there is one.
    UNINITIALISED = "uninitialised"  # It allocated memory that held the value by chance.
    # Seen by a hunt, which saw no op make it.
    KERNEL = "kernel"  # A kernel outside the dispatcher made it, under `function` if there is one.
    KERNEL_IN_PLACE = "kernel_in_place"  # Such a kernel wrote it between the two ops of `near`.
    COLLECTIVE = "collective"  # It came out of `near[0]`.


class BadValues(NamedTuple):
    """How many elements were NaN and how many Inf. If they were not `counted`, a 1 only says which kind there was."""

    nan: int
    inf: int
    counted: bool = True

    @staticmethod
    def of(summary: Summary) -> BadValues:
        return BadValues(summary.nan, summary.neg_inf + summary.pos_inf)


class OpPlace(NamedTuple):
    """One op of a hunted step."""

    number: int
    op: str
    module: str | None
    source: str | None


class Operand(NamedTuple):
    """A tensor that an op took or gave. Its summary is None if the values were gone before they could be read."""

    dtype: str
    shape: tuple[int, ...]
    floating: bool
    summary: Summary | None
    ends: tuple[float, ...]  # The least and the greatest element, if they are known and finite.


@value_class
class Operands:
    """What a hunt saw of the op that made a NaN or Inf."""

    number: int  # The op's, within its step.
    inputs: tuple[Operand, ...]
    second_output: Operand | None  # For a likelihood, this is the total weight of its labels.
    second_is_zero: bool  # The second argument is the Python number 0.
    unread: bool  # An input was of a kind that cannot be read, so it may have been bad already.
    masked: bool  # An input held infinities that had been put there on purpose.
    leading: tuple[OpPlace, ...]  # The last few ops whose results went into it.


@value_class
class Origin:
    """Where a NaN or Inf began, as far as that is known."""

    cause: Cause
    phase: str | None
    values: BadValues | None = None
    op: str | None = None
    forward_op: str | None = None  # For an op of backward, the op that it differentiates.
    module: str | None = None
    source: str | None = None
    tensor: str | None = None
    function: str | None = None  # A custom autograd Function.
    names: tuple[str, ...] = ()  # Of parameters or buffers.
    name_count: int = 0  # Only the first few names are sent.
    exact: bool = False
    hunted: bool = False  # A hunt found it, so another would tell no more, exact or not.
    spread: bool = False  # It came from another rank.
    # The candidates that a search has left.
    ops: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    outside_modules: bool = False  # What has no module is known to have run outside them all.
    compiled: bool = False
    maybe_given: bool = False  # An operand without history may have been bad all along.
    empty_mean: bool = False
    no_labels: bool = False
    reached: str | None = None  # The last module that a bad gradient reached.
    spared: str | None = None  # The first module after that whose gradient was finite.
    # What a hunt adds.
    near: tuple[OpPlace, ...] = ()
    operands: Operands | None = None
    has_values: bool = False  # The op's tensors were kept, so that a script can be written.
    script: str | None = None
    script_error: str | None = None


@value_class
class Harm:
    """What a NaN or Inf reached."""

    loss: bool | None = None  # None if the loss was not seen.
    loss_step: int | None = None  # When it reached the loss, if that was after the step on which it arose.
    terms: tuple[str, ...] = ()  # The names, given to `tmon.log`, of the terms that it reached.
    gradients: bool = False  # A gradient that was applied.
    weights_read: bool = False
    parameter_count: int = 0
    parameters: tuple[str, ...] = ()  # The first few of those.
    buffers: tuple[str, ...] = ()
    ended: bool = False  # The job raised an exception over it.

    @property
    def done(self) -> bool:
        return bool(self.loss or self.gradients or self.parameters or self.buffers or self.ended)


@value_class
class NonFinite(RankFact):
    """A NaN or Inf has done harm. A place that strikes very often gets one fact for many `times`."""

    rank: int
    step: int
    since: int  # The first step on which it may have arisen, which is earlier if not every step was checked.
    origin: Origin
    harm: Harm
    times: int = 1
    is_first: bool = False  # Of this place.

    @property
    def part(self) -> tuple[int, Cause, str | None] | None:
        return (self.step, self.origin.cause, self.origin.tensor) if self.is_first else None


@value_class
class SkippedUpdate(RankFact):
    """A loss scaler has skipped an update, over a gradient that went bad at this origin."""

    rank: int
    step: int
    origin: Origin


@value_class
class NanChecks(RankState):
    """How often the probe looks for NaN and Inf beyond the loss. The periods are in steps."""

    rank: int
    gradient_period: int
    weight_period: int
    hidden_gradients: str  # Why only the trainer's own norm shows them, if that is so.
    waits_for_loss: bool  # So a forward fault's graph can be searched, although the loss is on a GPU.
    # At the exit, the number of final updates whose weights were gone before they could be read.
    last_unread: int = 0


class InputSummary(NamedTuple):
    """One input of the model."""

    name: str
    shape: tuple[int, ...]
    summary: Summary


class MicroBatch(NamedTuple):
    """The inputs that led to one call of backward, and its loss."""

    number: int  # Within the step, from 0.
    loss: float | None
    inputs: tuple[InputSummary, ...]


class GradientShares(NamedTuple):
    """Which parameters made up a step's gradient."""

    read: int  # The number of parameters with a gradient that is not zero.
    bad: int  # The number of those that were not finite.
    names: tuple[str, ...]  # The first bad ones if there are any, and otherwise the largest.
    shares: tuple[float, ...]  # The largest ones' shares of the squared norm.


@value_class
class BatchFacts(RankFact):
    """The batch of a step with a NaN, or with a loss or a gradient norm that stood out."""

    rank: int
    step: int
    count: int  # Of micro-batches. Of very many, only those with the highest losses are described.
    micro_batches: tuple[MicroBatch, ...]
    usual: tuple[InputSummary, ...]  # Those of an earlier step.
    gradient: GradientShares
