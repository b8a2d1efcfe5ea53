"""What is measured of a tensor besides its summary: by its module's type, or for a watchpoint or its view."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

from ....events.measurements import FLOAT_RANGES
from ...job.models import Site, declares_limits
from ...job.timeline import Timeline
from .collection import DTYPE_NAMES, Collection, Entry
from .declared_limits import channel_stats_for, read_limits, type_with_limits
from .previous import Previous
from .rectifiers import Rectifiers, is_rectifier
from .watchpoints import Watchpoints

if TYPE_CHECKING:
    from ..icefall.diagnostics import Diagnostics

_CHANNELS_FIRST = ("Conv", "BatchNorm", "InstanceNorm", "GroupNorm", "Pool")
_SATURATING = ("Tanh", "Sigmoid")


@functools.cache
def needs_a_look(type_name: str) -> bool:
    """Returns whether the outputs of such modules ever get more than a summary."""
    return type_name in _SATURATING or is_rectifier(type_name) or declares_limits(type_name)


class CloserLooks:
    """Queues the extra measurements for one sample. Its methods are called inside `quiet`."""

    def __init__(
        self,
        collection: Collection,
        timeline: Timeline,
        previous: Previous,
        rectifiers: Rectifiers,
        watchpoints: Watchpoints | None,
    ) -> None:
        self.following: set[str] | None = set()  # The modules that the next step will sample. None for all.
        self.diagnostics: Sequence[Diagnostics] = ()
        self.any_wanted = watchpoints is not None
        self._collection = collection
        self._timeline = timeline
        self._previous = previous
        self._rectifiers = rectifiers
        self._watchpoints = watchpoints
        self._sigmoids: dict[str, Entry] = {}
        self._selected: dict[str, int] = {}

    def select(self, offsets: dict[str, int]) -> None:
        """Sets the tensors whose views are open, and where their raw values begin."""
        self._selected = offsets
        self.any_wanted |= bool(offsets)

    def feed(self, diagnostics: Sequence[Diagnostics]) -> None:
        """Sets the runs of `tmon diagnostics` that are to be given every tensor."""
        self.diagnostics = diagnostics
        self.any_wanted |= bool(diagnostics)

    def wants(self, name: str) -> bool:
        """Returns whether `look` has anything to do for this tensor."""
        if self.diagnostics or name in self._selected:
            return True
        return self._watchpoints is not None and any(self._watchpoints.needs(name))

    def look_by_type(self, name: str, entry: Entry, site: Site, module: nn.Module, output: Tensor) -> None:
        """Measures what matters in the output of a module for which `needs_a_look` holds."""
        if not output.numel():
            return
        if site.declares_limits:
            self._look_at_limits(entry, site, module, output)
        elif site.type in _SATURATING:
            self._count_unsaturated(entry, site, output)
        elif output.dim() > 1:
            if entry.calls == 1 and self._rectifiers.is_due(name):
                entry.ensure_extras().finds_zero_channels = True
            if entry.extras is not None and entry.extras.finds_zero_channels:
                self._measure_channels(entry, site, output, None)

    def _look_at_limits(self, entry: Entry, site: Site, module: nn.Module, output: Tensor) -> None:
        limits = read_limits(module) if output.dim() else None
        if not limits:
            return
        extras = entry.ensure_extras()
        extras.limits = limits
        groups = getattr(module, "num_groups", 1)
        if "whitening" not in limits:
            extras.sent_stats = channel_stats_for(site.type)
            self._measure_channels(entry, site, output, getattr(module, "channel_dim", None))
        elif extras.whitening is None and output.dim() > 1 and output.shape[-1] % groups == 0:
            extras.whitening = self._collection.batch.whitening(output, groups)

    def _count_unsaturated(self, entry: Entry, site: Site, output: Tensor) -> None:
        """Counts the values at which the slope is at least 0.4% of its peak, and is not lost to rounding."""
        dtype = FLOAT_RANGES.get(DTYPE_NAMES[output.dtype])
        if dtype is None:
            return
        margin = max(1e-3, 0.75 * dtype.spacing)
        span = (-1 + 2 * margin, 1 - 2 * margin) if site.type == "Tanh" else (margin, 1 - margin)
        entry.ensure_extras().unsaturated.append(self._collection.batch.in_range(output, *span))
        if site.type == "Sigmoid":
            self._sigmoids[site.name] = entry

    def look(
        self, name: str, site: Site, entry: Entry | None, tensor: Tensor, label: nn.Module | str | None
    ) -> None:
        """Measures what watchpoints, the tensor's view and diagnostics need.

        With no `entry`, the tensor is not due, and is at most copied for the next step.
        """
        ranges, tolerances = self._watchpoints.needs(name) if self._watchpoints else ([], [])
        if entry is not None:
            for span in ranges:
                slot = self._collection.batch.in_range(tensor, *span)
                entry.ensure_extras().ranges.setdefault(span, []).append(slot)
            if tolerances and entry.calls == 1:
                self._compare(name, entry, tensor, tolerances)
            if name in self._selected and entry.calls == 1 and tensor.numel():
                self._collection.add_detail(entry, tensor, self._selected[name])
                if tensor.dim():
                    self._measure_channels(entry, site, tensor, None)
            if self.diagnostics and entry.kind not in ("buffer", "input", "target"):
                description = type_with_limits(label) if isinstance(label, nn.Module) else label
                for diagnostics in self.diagnostics:
                    diagnostics.add(name, description, tensor)
        if tolerances and (self.following is None or site.name in self.following):
            self._previous.keep(name, tensor, replace=".param_" in name)

    def _compare(
        self, name: str, entry: Entry, tensor: Tensor, tolerances: list[tuple[float, float]]
    ) -> None:
        copy = self._previous.of(name, tensor)
        if isinstance(copy, str):
            entry.ensure_extras().missing = copy
        else:
            batch = self._collection.batch
            entry.ensure_extras().changes = {pair: batch.compare(tensor, copy, *pair) for pair in tolerances}

    def _measure_channels(self, entry: Entry, site: Site, tensor: Tensor, declared: object) -> None:
        """Queues the statistics of each channel. `declared` is the module's own `channel_dim`, if it has one."""
        extras = entry.ensure_extras()
        rank = tensor.dim()
        if isinstance(declared, int) and -rank <= declared < rank:
            dim = declared % rank
        elif entry.kind.startswith("param"):
            dim = 0
        else:
            dim = 1 if rank > 2 and self._channels_come_first(site) else rank - 1
        if len(extras.channels) == entry.calls:  # The tensor's view got there first, with a guess.
            extras.channels.pop()
        extras.channel_dim = dim
        extras.channels.append(self._collection.batch.channels(tensor, dim))

    def _channels_come_first(self, site: Site) -> bool:
        """Whether the channels are on dim 1. It goes by the last layer, up to this module, whose type tells."""
        reached = False
        for earlier in reversed(self._timeline.sites):
            reached = reached or earlier is site
            if not reached or earlier is None or not earlier.leaf:
                continue
            if earlier.type.startswith(_CHANNELS_FIRST) or "Linear" in earlier.type or "Norm" in earlier.type:
                return earlier.type.startswith(_CHANNELS_FIRST)
        return False

    def finish(self) -> None:
        """Marks the sigmoids that end a model."""
        if not self._sigmoids:
            return
        last_leaf = None
        for site in self._timeline.sites:
            if site is None and last_leaf is not None and last_leaf.name in self._sigmoids:
                self._sigmoids[last_leaf.name].ensure_extras().ends_model = True
            if site is not None and site.leaf:
                last_leaf = site
