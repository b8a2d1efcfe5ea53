"""Looks at each op of a step as it runs, and hands those that may matter to be judged."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from .....events.numerics import Origin
from ....hooks import internals
from ....job.autograd_nodes import custom_function
from ....job.models import Models, Site
from ....job.timeline import Timeline
from ....kernels import dropped_when_freed, readable
from ....kernels.batch import finite_on_host
from ...trace.listener import Call, Listener, Operands
from ...trace.schema import tensors_of, written
from .backlog import Backlog, Judged
from .causes import CONSTANTS, Causes, Taint, Unfilled, earliest
from .history import History
from .seen_tensors import HuntedOp, SeenTensor, StorageState, deferred_summary, inner_tensors, strided_copy

# These overwrite their input, and seldom make a NaN or Inf. A large input is copied beforehand only
# once one of them has.
_SELDOM_ORIGINS = frozenset(
    "add_ sub_ mul_ lerp_ addcmul_ zero_ fill_ copy_ relu_ clamp_ clamp_min_ masked_fill_ bernoulli_ "
    "_foreach_add_ _foreach_mul_ _foreach_lerp_ _foreach_addcmul_ _foreach_zero_".split()
)
_ALWAYS_COPIED_BYTES = 1 << 15
_MAX_COPIED_BYTES = 64 << 20
_MAX_COPIED_TENSORS = 256
_TESTS = ("isnan", "isinf", "isfinite", "eq", "ne", "_local_scalar_dense")

Copies = dict[int, Tensor]  # Of what an op on the CPU overwrites, by identity.


class Trail:
    """Where some tensors' values came from, as of one moment. It is made before anyone knows if they are finite."""

    def __init__(self) -> None:
        self.judged: Judged | None = None
        self.taints: dict[int, Taint] = {}

    def origin(self, keys: Iterable[int] | None = None) -> Origin | None:
        """Returns the earliest origin of these keys, or of all, once they have turned out bad. It may wait."""
        if self.judged is not None:
            self.judged.wait()
        wanted = self.taints.keys() if keys is None else self.taints.keys() & keys
        taint = earliest(self.taints[key] for key in wanted)
        return taint.origin() if taint is not None else None


class Hunter(Listener):
    """Hunts one step. On a CPU, an op whose results are finite costs one read of them and is not judged."""

    needs_views = False

    def __init__(self, models: Models, directory: str | None, earlier: Hunter | None) -> None:
        # The names of the ops that have made a NaN or Inf so far, alone and paired with their modules.
        self._earlier_origins: set[object] = earlier._earlier_origins if earlier else set()
        self._backlog: Backlog = earlier._backlog if earlier else Backlog()
        self._backlog.begin_step()
        models.on_dropped = self._backlog.drop_weights
        self._history = History()
        self._causes = Causes(models, self._history, directory, self._earlier_origins)
        self._memories: dict[int, StorageState] = {}  # By the id of each storage that is alive.
        self._tested: Trail | None = None

    # ---- What the checks ask ----

    def on_inputs(self, site: Site, inputs: Sequence[Tensor]) -> None:
        with self._backlog.lock:
            seen_tensors = self._read([tensor for tensor in inputs if not finite_on_host(tensor)])
            verdict = functools.partial(self._causes.enter_model, site.name, seen_tensors, self._history.end)
            self._backlog.add(verdict, seen_tensors, rooms=1)

    def trail_of_losses(self, losses: Sequence[Tensor]) -> Trail:
        """Returns the trail of the losses. It reads them, since no later op would show one from a custom Function."""
        trail = Trail()
        position = self._history.end

        def note() -> None:
            for key, loss in enumerate(seen_tensors):
                if loss.kinds:
                    trail.taints[key] = self._causes.taint_of(loss, None, position)

        with self._backlog.lock:
            seen_tensors = self._read(losses)
            self._backlog.add(note, seen_tensors, rooms=1)
        trail.judged = self.judged()
        return trail

    def trail(
        self, values: Sequence[Tensor | None], keys: Sequence[int], add_to: Trail | None = None
    ) -> Trail:
        """Returns the trail of gradients, weights or buffers, which the caller reads, and knows by these keys."""
        trail = add_to or Trail()
        memories = self._known(values)

        def note() -> None:
            for key, memory in zip(keys, memories):
                state = memory.state if memory else None
                if state is not None and self.interrupted is None:
                    trail.taints[key] = (
                        self._causes.of_unread(state) if isinstance(state, Unfilled) else state
                    )

        with self._backlog.lock:
            self._backlog.add(note)
        trail.judged = self.judged()
        return trail

    def take_tested(self) -> Trail | None:
        """Returns the trail of the scalars that the job has tested or read in the forward pass, since the last call."""
        tested = self._tested
        self._tested = None
        if tested is not None:
            tested.judged = self.judged()
        return tested

    def judged(self) -> Judged:
        """Returns a marker that is ready once all the ops so far have been judged."""
        return Judged(self._backlog)

    # ---- The ops ----

    def begin(self, timeline: Timeline) -> None:
        self._causes.timeline = timeline

    def on_view(self, base: Tensor, view: Tensor) -> None:
        self._history.add_view(base, view)

    def before(self, call: Call, operands: Operands) -> HuntedOp | Copies | None:
        """Reads what the op will overwrite, and copies it for a script unless that would cost too much."""
        schema = call.schema
        backlog = self._backlog
        if schema.communicates:
            return self._before_collective(call, operands)
        if not schema.writes or schema.is_view or schema.uninitialised:
            return None
        targets = written(schema, operands.args, operands.kwargs)
        max_bytes = self._max_copied_bytes(call, targets)
        # An optimizer's tensors were checked after its last step, and have been followed since.
        trusted = schema.ignores_target or call.phase == "optimizer"
        needs_no_record = _is_on_host if trusted else _is_finite_on_host
        if backlog.judged == backlog.added and all(map(needs_no_record, targets)):
            return _copies(targets, max_bytes) if max_bytes else None
        with backlog.lock:
            op = self._hunted_op(call, operands)
            overwritten = {tensor._cdata for tensor in targets}
            replaced = [each for each in op.inputs if each.identity in overwritten]
            backlog.protect(each.storage for each in replaced)
            if not schema.ignores_target:
                backlog.read(replaced)
            nbytes = sum(each.values.nbytes for each in replaced if each.values is not None)
            fits = nbytes <= min(max_bytes, backlog.free_bytes)
            for each in replaced:
                each.copy_values(max_bytes if fits else 0)
        return op

    def _max_copied_bytes(self, call: Call, targets: list[Tensor]) -> int:
        name = call.schema.short
        if name in self._earlier_origins or not (
            name in _SELDOM_ORIGINS or len(targets) > _MAX_COPIED_TENSORS
        ):
            return _MAX_COPIED_BYTES
        return 0 if call.phase == "optimizer" else _ALWAYS_COPIED_BYTES

    def after(self, call: Call, operands: Operands, outputs: list[Tensor], kept: Any) -> None:
        schema = call.schema
        causes = self._causes
        is_view = schema.is_view and schema.short not in CONSTANTS
        position = self._history.add(None if is_view else call, operands.inputs, outputs)
        if is_view:
            return
        if schema.communicates or schema.uninitialised:
            self._after_unfilled(call, position, outputs, kept)
            return
        if schema.short in _TESTS and call.phase in ("data", "forward"):
            self._notice_test(operands.inputs[0])
        if schema.scratch:
            outputs = [output for at, output in enumerate(outputs) if at not in schema.scratch]
        if len(outputs) != 1 or type(outputs[0]) is not Tensor:
            outputs = [each for output in outputs for each in inner_tensors(output) or [output]]
        if not causes.unused_taints and not (schema.writes and self._any_known(outputs)):
            if schema.only_passes_on and self._may_pass_unread(operands.inputs, outputs):
                return
            for output in outputs:
                if not finite_on_host(output):
                    break
            else:
                return
        self._queue(call, position, operands, outputs, kept)

    def _any_known(self, tensors: list[Tensor]) -> bool:
        """Whether writing to these changes what is known of some memory."""
        if not (self._causes.has_seen_bad_values or self._causes.unfilled):
            return False
        return any(memory is not None and memory.state is not None for memory in self._known(tensors))

    def _known(self, values: Sequence[Tensor | None]) -> list[StorageState | None]:
        return [
            None if t is None else self._memories.get(id(t.untyped_storage())) for t in map(readable, values)
        ]

    def _may_pass_unread(self, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        """Whether an op that only moves values can go unread. The next op that computes would show a bad input."""
        if (
            self._causes.has_seen_bad_values
            or self._causes.unfilled
            or not all(t.is_cpu for t in (*inputs, *outputs))
        ):
            return False
        return not any(custom_function((t if t._base is None else t._base).grad_fn) for t in inputs)

    def _queue(
        self,
        call: Call,
        position: int,
        operands: Operands,
        outputs: list[Tensor],
        kept: HuntedOp | Copies | None,
    ) -> None:
        """Reads the tensors of an op that has run, and queues it to be judged."""
        schema = call.schema
        backlog = self._backlog
        if not any(output.is_floating_point() for output in outputs):
            return
        with backlog.lock:
            overwritten = {tensor._cdata for tensor in written(schema, operands.args, operands.kwargs)}
            op = kept if isinstance(kept, HuntedOp) else self._hunted_op(call, operands)
            if not isinstance(kept, HuntedOp):
                replaced = [each for each in op.inputs if each.identity in overwritten]
                for each in replaced:
                    each.values = kept.get(each.identity) if kept else None
                    if not (schema.ignores_target or call.phase == "optimizer"):
                        each.range.kinds = 0  # As `before` found.
                backlog.read(each for each in replaced if each.kinds is None and not schema.ignores_target)
            op.position = position
            op.outputs = self._read(outputs)
            if not schema.ignores_inputs:
                backlog.read(each for each in op.inputs if each.identity not in overwritten)
            self._causes.room_bytes = backlog.room_bytes
            rooms = 1
            if call.phase == "optimizer" and any(each.values is None for each in op.inputs):
                rooms = 0  # It can have no script.
            if (schema.short, call.module) in self._earlier_origins:
                rooms += 1
            backlog.add(functools.partial(self._causes.follow, op), [*op.inputs, *op.outputs], rooms)

    def _before_collective(self, call: Call, operands: Operands) -> HuntedOp | None:
        schema = call.schema
        if schema.short == "wait_tensor":
            return None
        with self._backlog.lock:
            op = self._hunted_op(call, operands)
            targets = tensors_of(operands.args[:1]) if schema.short.endswith("_") else []
            op.outputs = [SeenTensor(target, self._memory_of) for target in targets]
            self._backlog.protect(each.storage for each in op.outputs)
            self._backlog.read(op.inputs[len(targets) if schema.ignores_target else 0 :])
        return op

    def _after_unfilled(self, call: Call, position: int, outputs: list[Tensor], op: HuntedOp | None) -> None:
        """Notes a collective or an `empty`, whose results are not there yet. They are read by the op that uses them."""
        with self._backlog.lock:
            if op is not None:
                op.position = position
                op.outputs = op.outputs or [SeenTensor(output, self._memory_of) for output in outputs]
                self._backlog.add(functools.partial(self._causes.communicate, op), [*op.inputs, *op.outputs])
            elif call.schema.uninitialised and outputs[0].is_floating_point() and not call.schema.writes:
                op = HuntedOp(call, position, [], {}, [], [SeenTensor(outputs[0], self._memory_of)])
                initial = None
                # In a custom Function the memory is for a kernel to fill, so what it holds now does not matter.
                if not _in_custom_function():
                    self._backlog.read(op.outputs)
                    initial = None if op.outputs[0].kinds == 0 else deferred_summary(op.outputs[0])[0]
                self._backlog.add(functools.partial(self._causes.allocate, op, initial), op.outputs)

    def _notice_test(self, value: Tensor) -> None:
        """Notes the origin of a scalar that the job tests, since it may be a loss that the job then skips."""
        if value.dim() or not value.is_floating_point() or finite_on_host(value):
            return
        trail = self._tested = self._tested or Trail()

        def note() -> None:
            state = scalar.memory.state
            if scalar.kinds and isinstance(state, Taint) and not state.mask:
                trail.taints[0] = state

        with self._backlog.lock:
            (scalar,) = self._read([value])
            self._backlog.add(note, [scalar])

    def _hunted_op(self, call: Call, operands: Operands) -> HuntedOp:
        inputs: list[SeenTensor] = []
        args = self._with_seen_tensors(operands.args, inputs)
        kwargs = {name: self._with_seen_tensors(value, inputs) for name, value in operands.kwargs.items()}
        return HuntedOp(call, self._history.end, args, kwargs, inputs)

    def _with_seen_tensors(self, value: Any, found: list[SeenTensor]) -> Any:
        if isinstance(value, Tensor):
            seen = SeenTensor(value, self._memory_of)
            found += [seen, *(SeenTensor(part, self._memory_of) for part in inner_tensors(value))]
            return seen
        return (
            [self._with_seen_tensors(item, found) for item in value]
            if isinstance(value, list | tuple)
            else value
        )

    def _read(self, tensors: Sequence[Tensor]) -> list[SeenTensor]:
        seen_tensors = [SeenTensor(tensor, self._memory_of) for tensor in tensors]
        self._backlog.read(seen_tensors)
        return seen_tensors

    def _memory_of(self, storage: Any) -> StorageState:
        memory = self._memories.get(id(storage))
        if memory is None:
            memory = StorageState(dropped_when_freed(storage, self._memories))
            self._memories[id(storage)] = memory
        return memory


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _is_finite_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu and finite_on_host(tensor)


def _copies(targets: list[Tensor], max_bytes: int) -> Copies | None:
    tensors = [tensor for tensor in targets if readable(tensor) is tensor]
    if sum([tensor.nbytes for tensor in tensors]) > max_bytes:
        return None
    return {
        tensor._cdata: copy for tensor in tensors if (copy := strided_copy(tensor, max_bytes)) is not None
    }


def _in_custom_function() -> bool:
    return internals.in_function_forward() or custom_function(internals.current_node()) is not None
