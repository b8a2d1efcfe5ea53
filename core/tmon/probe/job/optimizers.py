"""The job's optimizers: their names, how far they had got before the attach, and what else they train."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from ..hooks import frames
from ..hooks.internals import has_compiled
from ..hooks.weak import WeakSet, WeakTable, is_in
from .held import OptimizerSlot, slots_of
from .models import Models
from .scope import Scope, parameter_ids, parameters_of, state_of
from .updates import BY_HAND, IN_BACKWARD, Resumption, Update

_MAX_SCANS = 3
_MAX_SEARCHED = 16  # Optimizers for which the job's variables are searched.
_BURST = 3  # One that steps in bursts is at times this far ahead of another that steps as often.


@dataclass
class _Known:
    """An optimizer that has been seen to step."""

    key: Hashable
    name: str
    place: tuple[int, ...]  # Where each function on the stack had got to, which orders the calls of a loop.
    in_sight: bool  # The job's variables show it, and so would show any others.
    members: WeakSet[Optimizer] = field(default_factory=WeakSet)  # It, and those inside it.
    first_group: tuple[int, ...] = ()  # The ids of a few of its parameters, until it has stepped twice.
    called: int = 0  # When it last stepped, as an index into the calls of all optimizers.


class Optimizers:
    """Identifies the optimizers that step. It holds none of them strongly."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._known: WeakTable[Optimizer, _Known] = WeakTable()
        self._keys = itertools.count()
        self._calls = itertools.count()
        self._latest: _Known | None = None
        self._examined: WeakSet[Optimizer] = WeakSet()
        self._scans = 0
        # Tensors that an optimizer holds and no module does: trained as they are, or copies of the weights.
        self._unplaced: dict[int, OptimizerSlot] = {}
        self._grad_versions: dict[int, int | None] = {}

    @property
    def any_in_sight(self) -> bool:
        """Whether the job has one whose steps we will see. A step that torch.compile has compiled runs no hook."""
        if self._latest or self._models.engines:
            return True
        return bool(self._models.optimizers) and not has_compiled()

    @property
    def any_has_stepped(self) -> bool:
        return self._latest is not None

    def has_stepped(self, optimizer: Optimizer) -> bool:
        return any(optimizer in known.members for known in self._known.values())

    def identify(self, optimizer: Optimizer) -> tuple[Hashable, str, Hashable, object] | None:
        """Returns the key, name, part and learning rate of an outermost optimizer's update, quickly.

        None if it has never stepped, in which case `update_of` must be called.
        """
        known = self._known.get(optimizer)
        if known is None:
            return None
        self._latest = known
        known.called = next(self._calls)
        groups = optimizer.param_groups
        if not groups:
            return known.key, known.name, None, None
        return known.key, known.name, id(groups[0]), groups[0].get("lr")

    def update_of(self, optimizer: Optimizer, key: Hashable = None) -> Update:
        """Describes the update that an outermost optimizer is about to make."""
        known = self._known.get(optimizer)
        if known is None:
            self._known[optimizer] = self._first_seen(optimizer, key)
        elif known.first_group:
            known.first_group = ()
        if self._grad_versions:
            self._drop_master_weights(optimizer)
        identified = self.identify(optimizer)
        assert identified is not None
        key, name, part, lr = identified
        return Update(key, name, part, references=[weakref.ref(optimizer)], lr=lr)

    def _drop_master_weights(self, optimizer: Optimizer) -> None:
        """Stops following the tensors whose gradients backward did not write, since they are copies of weights."""
        for tensor in parameters_of(optimizer):
            if id(tensor) in self._grad_versions and tensor.grad is not None:
                self._unplaced.pop(id(tensor), None)
        self._grad_versions = {}

    def add_inner(self, update: Update, optimizer: Optimizer) -> None:
        """Adds an optimizer that steps inside another's step. It holds the true learning rate."""
        if is_in(optimizer, update.optimizers) or self._latest is None:
            return
        if any(outer in self._known for outer in update.optimizers[:1]):
            update.references = []
            update.lr = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
        update.add(optimizer)
        self._latest.members.add(optimizer)
        self._models.optimizers.add(optimizer)

    def _first_seen(self, optimizer: Optimizer, key: Hashable) -> _Known:
        self._models.optimizers.add(optimizer)
        self._models.follow_loose(optimizer)
        name = type(optimizer).__name__
        place = tuple(frame.f_lasti for frame in frames.stack())[::-1]
        group = tuple(map(id, parameters_of(optimizer)[:4]))
        latest = self._latest
        if latest is not None and (latest.place, latest.first_group) == (place, group):
            latest.members.add(optimizer)  # The job makes it anew for each step.
            return latest
        number = next(self._keys)
        in_sight = False
        # The search is slow, and some jobs have an optimizer for each parameter.
        if number < _MAX_SEARCHED:
            scope = Scope()
            self._models.meet_optimizers([optimizer, *scope.optimizers], scope)
            name = scope.names.get(id(optimizer), name)
            in_sight = is_in(optimizer, scope.optimizers)
        taken = {known.name for known in self._known.values()}
        name = f"{name} {number + 1}" if name in taken else name
        return _Known(number if key is None else key, name, place, in_sight, WeakSet([optimizer]), group)

    # ---- Trained tensors that no module holds ----

    def before_backward(self) -> None:
        models = self._models
        if self._latest is None and not models.optimizers and self._scans < _MAX_SCANS:
            self._scans += 1
            scope = Scope()
            models.meet_optimizers(scope.optimizers, scope)
        if len(self._examined) != len(models.optimizers):
            self._examine([optimizer for optimizer in models.optimizers if optimizer not in self._examined])
        if self._unplaced:
            self._grad_versions = {
                key: _grad_version(tensor) for key, tensor in self._unplaced_tensors().items()
            }

    def _unplaced_tensors(self) -> dict[int, Tensor]:
        """Returns those that still exist, by their ids, and forgets the others."""
        tensors = {key: tensor for key, slot in self._unplaced.items() if (tensor := slot()) is not None}
        if len(tensors) < len(self._unplaced):
            self._unplaced = {key: self._unplaced[key] for key in tensors}
        return tensors

    def _examine(self, optimizers: list[Optimizer]) -> None:
        self._examined.update(optimizers)
        for optimizer in optimizers:
            self._models.follow_loose(optimizer)
        placed = set(map(id, self._models.parameter_tensors()))
        for optimizer in optimizers:
            self._unplaced.update((slot.identity, slot) for slot in slots_of(optimizer, without=placed))

    def after_backward(self) -> None:
        """Adds to the models each tensor whose gradient backward has written, since it is trained as it is."""
        if not self._grad_versions:
            return
        before = self._grad_versions
        trained = []
        for key, tensor in self._unplaced_tensors().items():
            if key in before and _grad_version(tensor) != before[key]:
                trained.append(self._unplaced.pop(key))
                del before[key]
        if trained:
            self._models.add_loose(trained, Scope())

    # ---- After a late attach ----

    def resume(self, keys: Sequence[Hashable], seen_all: bool) -> Resumption | None:
        """Says which of the optimizers that have stepped is the primary one, and how many steps it has taken.

        It returns None if that cannot be told yet, since another optimizer may still step in this turn of the loop.
        """
        by_key = {known.key: known for known in reversed(self._known.values())}
        active = [by_key[key] for key in keys if key in by_key]
        if not active or keys[-1] == BY_HAND:
            return Resumption(keys[-1])
        members = WeakSet(member for known in active for member in known.members)
        counts = {known.key: max(map(_own_count, known.members), default=0) for known in active}
        others: list[Optimizer] = []  # Those that have not been seen to step.
        if keys[-1] != IN_BACKWARD:
            others = [optimizer for optimizer in self._models.optimizers if optimizer not in members]
            is_alone = not others and active[0].in_sight and self._cover_the_models(members)
            if not (seen_all or is_alone) or _another_keeps_pace(others, members, max(counts.values())):
                return None
        primary = _primary_among(active, counts)
        taken = _steps_taken(primary, active, counts)
        rarer = [key for key, count in counts.items() if 0 < count < taken - 1]
        if not taken:
            return Resumption(primary.key, None, rarer)
        # An earlier optimizer of the same parameters has taken the steps before this one's.
        held = parameter_ids(*primary.members)
        retired = [other for other in others if parameter_ids(other) & held]
        return Resumption(primary.key, taken + sum(map(_own_count, retired)), rarer)

    def _cover_the_models(self, optimizers: WeakSet[Optimizer]) -> bool:
        held = parameter_ids(*optimizers)
        return all(
            id(parameter) in held for _, parameter in self._models.parameters() if parameter.requires_grad
        )


def _allowed_difference(count: int) -> int:
    """Returns by how much the counts of two optimizers that step equally often may differ."""
    return min(_BURST, count // 10)


def _another_keeps_pace(others: list[Optimizer], stepped: WeakSet[Optimizer], count: int) -> bool:
    """Whether an optimizer of other parameters has taken about as many steps as those that have been seen."""
    held = parameter_ids(*stepped)
    allowed = _allowed_difference(count)
    counts = (_own_count(other) for other in others if not parameter_ids(other) & held)
    return allowed > 0 and any(abs(other - count) <= allowed for other in counts)


def _primary_among(active: list[_Known], counts: dict[Hashable, int]) -> _Known:
    """Returns the one that steps most often, and of several such the one that comes first in the loop."""
    if not all(counts.values()):
        return min(active, key=lambda known: known.place)
    most = max(counts.values())
    tied = [known for known in active if most - counts[known.key] <= _allowed_difference(most)]
    # Of those that one line steps in turn, the first is ahead, or was called first in the last round.
    return min(tied, key=lambda known: (known.place, -counts[known.key], known.called))


def _steps_taken(primary: _Known, active: list[_Known], counts: dict[Hashable, int]) -> int:
    """Returns the primary optimizer's steps, or 0 if unknown. If it keeps no count, another's is used."""
    if counts[primary.key]:
        return counts[primary.key]
    follower = max(active, key=lambda known: counts[known.key])
    count = counts[follower.key]
    is_behind = follower.called < primary.called
    return count + 1 if count and is_behind else count


def _grad_version(tensor: Tensor) -> int | None:
    return None if tensor.grad is None else tensor.grad._version


def _own_count(optimizer: Optimizer) -> int:
    """Returns the optimizer's own count of its steps, or 0 if it keeps none."""
    holders = (*itertools.islice(state_of(optimizer).values(), 16), *optimizer.param_groups)
    counts = [holder["step"] for holder in holders if isinstance(holder, dict) and "step" in holder]
    return max(map(int, counts), default=0)
