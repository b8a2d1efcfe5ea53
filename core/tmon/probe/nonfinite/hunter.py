"""Follows each NaN and Inf from the op that makes it, so that one that does harm can be traced back."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...rules.job.origin import Origin, describe_non_finite, short_op
from ...summary import Summary
from ...wording import number
from ..job.models import Models, Site
from ..kernels import all_finite, readable, summarize
from ..sampling.collection import dtype_name
from ..tracing.capture import Capture
from ..tracing.listener import Call, Listener, Operands
from ..tracing.schema import written
from .graph_search import data_origin

# These overwrite their input, and seldom make a NaN or Inf. A large input is copied beforehand only
# once one of them has.
_SELDOM_GUILTY = frozenset(
    "add_ sub_ mul_ lerp_ addcmul_ zero_ fill_ copy_ relu_ clamp_ clamp_min_ masked_fill_ bernoulli_ "
    "_foreach_add_ _foreach_mul_ _foreach_lerp_ _foreach_addcmul_ _foreach_zero_".split()
)
_ONLY_PASS_ON = frozenset(
    "clone cat stack relu relu_ threshold_backward select_backward slice_backward zeros zeros_like "
    "zero_ ones_like max_pool2d_with_indices index index_select gather".split()
)
_ALWAYS_COPIED_BYTES = 1 << 15
_MOST_COPIED_BYTES = 64 << 20
_MOST_CAPTURES = 8
_MOST_LEADING_OPS = 8
_CONSTANTS = ("lift_fresh", "lift_fresh_copy", "scalar_tensor")
_TESTS = ("isnan", "isinf", "isfinite", "eq", "ne", "_local_scalar_dense")


@dataclass(slots=True)
class _Taint:
    origin: Origin
    order: int
    call: Call | None = None
    mask: bool = False  # Infinities that were put there on purpose, and have done nothing yet.
    positive: bool = False  # The mask holds +Inf.


class Hunter(Listener):
    """Lives for one step."""

    def __init__(self, models: Models, directory: str | None, earlier: Hunter | None) -> None:
        self._models = models
        self._directory = directory
        self._guilty: set[str] = earlier._guilty if earlier else set()
        self._taints: dict[int, _Taint] = {}  # By storage.
        self._uninitialised: dict[int, Call] = {}
        self._history: list[tuple[Call, list[int], list[int]]] = []
        self._captures = 0
        self._tested: _Taint | None = None

    def on_inputs(self, site: Site, inputs: Sequence[Tensor]) -> None:
        for tensor, summary in _non_finite(inputs):
            if _storage(tensor) not in self._taints:
                origin = data_origin(site.name, summary, exact=True)
                self._taints[_storage(tensor)] = _Taint(origin, len(self._history), mask=not summary.spoilt)

    def origin_of(self, values: Iterable[Tensor | None]) -> Origin | None:
        """The earliest origin of any of these."""
        tensors = (readable(value) for value in values)
        taints = [self._taints.get(_storage(tensor)) for tensor in tensors if tensor is not None]
        return self._origin(min(filter(None, taints), key=lambda t: (t.mask, t.order), default=None))

    def take_tested(self) -> Origin | None:
        """The origin of a bad scalar in the graph that the job has itself tested or read."""
        tested, self._tested = self._tested, None
        return self._origin(tested)

    def _origin(self, taint: _Taint | None) -> Origin | None:
        if taint is not None and taint.call is not None and taint.call.phase == "data":
            taint.origin.phase = "data"
        return taint.origin if taint is not None and taint.origin.exact else None

    def release(self) -> None:
        self._taints, self._history, self._uninitialised = {}, [], {}

    def before(self, call: Call, operands: Operands) -> dict[int, Tensor] | None:
        """Copies what the op will overwrite, for its script. None if that would cost too much."""
        schema = call.schema
        if not schema.writes or schema.is_view:
            return {}
        seldom = schema.short in _SELDOM_GUILTY and schema.short not in self._guilty
        if seldom and call.phase == "optimizer":
            return None
        targets = [t for t in written(schema, operands.args, operands.kwargs) if readable(t) is t]
        if sum(t.nbytes for t in targets) > (_ALWAYS_COPIED_BYTES if seldom else _MOST_COPIED_BYTES):
            return None
        return {id(tensor): tensor.clone() for tensor in targets}

    def after(self, call: Call, operands: Operands, outputs: list[Tensor], kept: Any) -> None:
        schema, taints = call.schema, self._taints
        self._history.append((call, [t._cdata for t in operands.inputs], [t._cdata for t in outputs]))
        if taints and schema.short in _TESTS:
            self._notice_test(operands.inputs[0])
        if schema.communicates or (schema.is_view and schema.short not in _CONSTANTS):
            return
        if not taints and schema.short in _ONLY_PASS_ON:
            return  # What it was given from outside is found at the next op that computes.
        bad = []
        for position, output in enumerate(outputs):
            tensor = (
                readable(output) if output.is_floating_point() and position not in schema.scratch else None
            )
            if tensor is None:
                continue
            if schema.uninitialised:
                self._uninitialised[_storage(tensor)] = call
                taints.pop(_storage(tensor), None)
            elif not all_finite(tensor):
                bad.append(tensor)
            elif taints and (not schema.writes or tensor.nbytes >= tensor.untyped_storage().nbytes()):
                taints.pop(_storage(tensor), None)
        if bad:
            taint = self._explain(call, operands, outputs, bad, kept)
            taints.update(dict.fromkeys(map(_storage, bad), taint))

    def _notice_test(self, value: Tensor) -> None:
        tensor = readable(value)
        if tensor is not None and tensor.dim() == 0 and tensor.is_floating_point() and not all_finite(tensor):
            taint = self._taints.get(_storage(tensor))
            if taint is not None and not taint.mask and taint.origin.phase in ("data", "forward"):
                self._tested = taint

    def _explain(
        self, call: Call, operands: Operands, outputs: list[Tensor], bad: list[Tensor], kept: Any
    ) -> _Taint:
        """Whether the op passed on what it was given, wrote a mask, or is itself an origin."""
        given = self._taints_of_inputs(call, operands, kept)
        real = [taint for taint in given if not taint.mask]
        if real:
            return min(real, key=lambda taint: taint.order)
        summaries = [summarize(tensor) for tensor in bad]
        nan, positive = any(s.nan for s in summaries), any(s.pos_inf for s in summaries)
        if given and not nan and (not positive or any(taint.positive for taint in given)):
            return given[0]
        from_data = next((taint for taint in given if taint.origin.phase == "data"), None)
        if from_data is not None and not any(word in call.schema.short for word in ("softmax", "attention")):
            return _Taint(from_data.origin, from_data.order)  # No mask is used so: the -Inf was in the data.
        scalars = (*operands.args, *operands.kwargs.values())
        on_purpose = call.schema.short in _CONSTANTS or any(
            isinstance(v, float) and math.isinf(v) for v in scalars
        )
        if on_purpose and not nan:
            origin = _blame(call, f"wrote {describe_non_finite(summaries[0])} from an infinite constant")
            return _Taint(origin, call.index, call, mask=True, positive=positive)
        return _Taint(
            self._accuse(call, operands, outputs, summaries[0], kept, bool(given)), call.index, call
        )

    def _taints_of_inputs(self, call: Call, operands: Operands, kept: Any) -> list[_Taint]:
        schema = call.schema
        overwritten = set(map(id, written(schema, operands.args, operands.kwargs)))
        ignores_target = schema.short in ("copy_", "fill_") or "out" in operands.kwargs
        found = []
        for value in operands.inputs if schema.short not in _CONSTANTS else ():
            tensor = readable(value) if value.is_floating_point() else None
            if tensor is None or (id(value) in overwritten and ignores_target):
                continue
            known = self._taints.get(_storage(tensor))
            earlier = (kept or {}).get(id(value)) if id(value) in overwritten else tensor
            if earlier is None:
                found += [known] if known else []
            elif not all_finite(earlier):
                known = known or self._from_outside(call, value, earlier)
                self._taints[_storage(tensor)] = known
                found.append(known)
        return found

    def _from_outside(self, call: Call, value: Tensor, earlier: Tensor) -> _Taint:
        """An input that was non-finite before any op of this step touched it."""
        summary = summarize(earlier)
        counts, storage = describe_non_finite(summary), _storage(value)
        maker = self._uninitialised.get(storage)
        if maker is not None:
            return _Taint(
                _blame(maker, f"left memory uninitialised, and {counts} of it were read"), maker.index
            )
        held = (item for model in self._models.all for item in (*model.parameters, *model.buffers))
        name = next(
            (h.name for h in held if (t := readable(h.get())) is not None and _storage(t) == storage), None
        )
        mask = not summary.spoilt or (name is not None and not summary.nan)
        origin = _blame(call, f"was given {name or 'a tensor'} that already held {counts}")
        if name is None and call.phase == "forward":
            origin.phase = "data"
        elif name is None and call.phase == "backward" and not mask:
            # Made where no op is seen: by another rank, or inside compiled code.
            return _Taint(Origin("backward", "", placed=True), call.index)
        return _Taint(origin, call.index, mask=mask, positive=bool(summary.pos_inf))

    def _accuse(
        self, call: Call, operands: Operands, outputs: list[Tensor], made: Summary, kept: Any, masked: bool
    ) -> Origin:
        overwritten = set(map(id, written(call.schema, operands.args, operands.kwargs)))
        lines, extremes = [], []
        for position, value in enumerate(operands.inputs[:8]):
            tensor = (kept or {}).get(id(value)) if id(value) in overwritten else readable(value)
            summary = None if tensor is None else summarize(tensor)
            lines.append(f"Input {position}: {_describe(value, summary)}")
            if summary is not None and value.is_floating_point() and summary.finite:
                extremes += [summary.min or 0.0, summary.max or 0.0]
        what = f"made {describe_non_finite(made)} from "
        if masked:
            what += "an input that is masked with Inf, as when a whole row is masked"
        elif (
            call.schema.short.rstrip("_") in ("sqrt", "rsqrt", "log", "log2", "log10", "reciprocal")
            and extremes
        ):
            what += f"finite inputs, the smallest {number(min(extremes))}"
        elif call.schema.short.startswith("nll_loss") and made.nan:
            what += "finite inputs, as when every target is ignored"
        elif "div" in call.schema.short and _divisor_has_zero(operands):
            what += "finite inputs, dividing by zero"
        else:
            largest = max(extremes if "exp" in call.schema.short else map(abs, extremes), default=0)
            what += "finite inputs" + (f", the largest {number(largest)}" if extremes else "")
        origin = _blame(call, what)
        origin.details = (*lines, *self._leading_to(call))
        self._guilty.add(call.schema.short)
        if kept is None:
            origin.details += (
                "No script: the op overwrote its input. There will be one if it strikes again.",
            )
        elif self._captures < _MOST_CAPTURES and sum(t.numel() for t in operands.inputs) < _MOST_COPIED_BYTES:
            self._captures += 1
            capture = Capture(call, operands, kept)
            capture.finish(outputs)
            origin.save_repro = lambda: self._save(capture)
        return origin

    def _save(self, capture: Capture) -> str:
        from ..tracing.reproduction import Reproduction

        script = Reproduction(tempfile.mkdtemp(prefix="tmon-repro-", dir=self._directory))
        script.add(capture)
        return script.write()

    def _leading_to(self, call: Call) -> list[str]:
        wanted, found = set(self._history[-1][1]), []
        for earlier, inputs, outputs in reversed(self._history[:-1]):
            if not wanted.isdisjoint(outputs):
                wanted = (wanted - set(outputs)) | set(inputs)
                found += [] if earlier.schema.is_view else [earlier]
                if len(found) == _MOST_LEADING_OPS:
                    break
        lines = [
            f"  {c.index:>5}  {short_op(c.schema.name)} in {c.module or '-'}  {c.source or ''}" for c in found
        ]
        return [f"The ops that led to op {call.index}:", *reversed(lines)] if lines else []


def _blame(call: Call, what: str) -> Origin:
    kind = {"backward": "grad", "optimizer": "param_value"}.get(call.phase, "output")
    tensor = call.module and f"{call.module}.{kind}"
    forward_op = call.forward.schema.name if call.forward else None
    return Origin(call.phase, what, True, call.schema.name, call.module, call.source, tensor, forward_op)


def _non_finite(values: Iterable[Tensor]) -> list[tuple[Tensor, Summary]]:
    tensors = (readable(value) for value in values if value.is_floating_point())
    return [
        (tensor, summarize(tensor)) for tensor in tensors if tensor is not None and not all_finite(tensor)
    ]


def _divisor_has_zero(operands: Operands) -> bool:
    divisor = readable(operands.inputs[-1]) if len(operands.inputs) > 1 else None
    return bool(summarize(divisor).zero) if divisor is not None else 0 in operands.args[1:2]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _describe(value: Tensor, summary: Summary | None) -> str:
    layout = f"{dtype_name(value.dtype)}{list(value.shape)}"
    if summary is None:
        return layout
    figures = f"min {number(summary.min)}, max {number(summary.max)}, mean {number(summary.mean)}"
    others = f", {describe_non_finite(summary)}" if summary.non_finite else ""
    return f"{layout}, {figures}, {summary.zero:,} zeros{others}"
