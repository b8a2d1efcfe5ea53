"""The job's models, and the names that its modules, parameters and buffers have in them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count, repeat
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.fx import GraphModule
from torch.optim import Optimizer

from ...common.names import TOP_LEVEL
from ..frameworks.adapter import class_names_of
from ..frameworks.quantization import holds_packed_codes
from ..frameworks.registry import is_engine, wrapper_of
from ..hooks.weak import WeakSet, WeakTable, when_freed
from .held import BUFFERS, PARAMETERS, UNINITIALIZED, Loose, OptimizerSlot, slots_of
from .held import Held as Held
from .scope import Scope, is_listable, members_of, parameter_ids, unwrapped, wrapped_by

if TYPE_CHECKING:
    from .timeline import Timeline

_LOOSE = 0  # The key of the model that has the tensors that no module holds.
# How often a model is walked again to find a new module: one without parameters, and one with them.
_MAX_REWALKS = 3
_MAX_REWALKS_FOR_PARAMETERS = 100
_ALWAYS_SEARCHED = (
    3  # Until this many modules are known, even an empty one is searched for in the job's variables.
)


@dataclass(slots=True, eq=False)
class Site:
    """A module's place in its model."""

    name: str
    type: str
    model: Model | None = None
    leaf: bool = True
    wrapper: bool = False
    compiled: bool = False
    ignored: bool = False  # A graph that the compiler runs, or a module that has no hash.
    declares_limits: bool = False  # As icefall's Balancer does.
    shards: int = 0  # Into how many plain slices FullyShardedDataParallel cuts its parameters, if it does.
    plain: bool = True  # Neither ignored nor a wrapper.
    references: tuple[object, ...] = ()  # Weak ones, which remove it when its module or its model is freed.


@dataclass(eq=False)
class Model:
    """A module that no other holds, with all that is inside it."""

    prefix: str
    root: Callable[[], nn.Module | None] = lambda: None  # A weak reference. Loose tensors have no root.
    parameters: list[Held] = field(default_factory=list)
    buffers: list[Held] = field(default_factory=list)
    packed: list[Held] = field(default_factory=list)  # The parameters that hold quantized codes.
    seen_training: bool = False
    rewalks: int = 0
    # The key of the trained model, if the root only holds it beside copies of it.
    averaged: str | None = None

    def is_root(self, site: Site) -> bool:
        return bool(self.parameters) and site.name == (self.prefix or TOP_LEVEL)


class Models:
    """Finds and names the job's models. It holds no module or tensor strongly, so what the job drops is freed."""

    def __init__(self) -> None:
        self.sites: dict[int, Site] = {}  # By the id of a living module.
        self.version = 0  # Rises whenever a model is found, changed or dropped.
        self._raise_version = partial(next, map(partial(setattr, self, "version"), count(1)))
        # Weak sets, once there is something to hold. Most jobs have none, and every step asks.
        self.replicated: Collection[nn.Module] = ()
        self.engines: Collection[Any] = ()  # The modules that run backward and make the updates themselves.
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self._in_variables: WeakTable[nn.Module, str] = WeakTable()  # The job's modules, with their names.
        self.compiled: list[str] = []  # The names of the modules under torch.compile.
        self.threaded = False  # DataParallel runs replicas in threads of its own.
        self.saves_through_hooks = False  # The job has been seen to set hooks on saved tensors.
        self.run_order: dict[str, None] = {}  # The names of the modules that have been seen to run.
        self.last_pass: Timeline | None = None  # The latest that had every module hooked.
        self._models: dict[int, Model] = {}
        # Is called, on any thread and perhaps by the garbage collector, when the job has dropped a model.
        self.on_dropped: Callable[[], object] = tuple  # See `when_freed`.
        self._names: set[str] = set()
        self._held: list[Held] = []
        self._held_version = -1
        # The modules and keys of `_held`, if all of them can be looked up in plain dicts.
        self._places: tuple[list[Any], list[str]] | None = None

    @property
    def all(self) -> list[Model]:
        return list(self._models.values())

    def held_parameters(self) -> list[Held]:
        """Returns every parameter once, under its first name. It is the same list until `version` rises."""
        if self._held_version == self.version:
            return self._held
        first: dict[int, Held] = {}
        for model in self.all:
            for held in model.parameters:
                tensor = held.get()
                first.setdefault(id(held if tensor is None else tensor), held)
        everything = list(first.values())
        self._held = everything
        self._held_version = self.version
        self._places = None
        if all(map(_is_in_a_dict, everything)):
            self._places = [held.owner for held in everything], [held.key for held in everything]
        return everything

    def parameter_tensors(self) -> list[Tensor]:
        """Returns the tensors that `parameters` yields, several times as quickly."""
        everything = self.held_parameters()
        places = self._places
        found: Iterator[Tensor | None]
        if places is None:
            found = (held.get() for held in everything)
        else:
            modules = map(weakref.ref.__call__, places[0])
            found = map(dict.get, map(getattr, modules, repeat(PARAMETERS), repeat({})), places[1])
        return [tensor for tensor in found if tensor is not None and type(tensor) not in UNINITIALIZED]

    def parameters(self) -> Iterator[tuple[Held, Tensor]]:
        return ((held, tensor) for held in self.held_parameters() if (tensor := held.get()) is not None)

    def names(self) -> list[str]:
        """Returns the names of all modules in the order in which they run, and then those not seen to run."""
        modules = [site.name for site in list(self.sites.values())]
        holders = [held.site.name for held in self.held_parameters()]
        return list(dict.fromkeys([*self.run_order, *modules, *holders]))

    def unwatched(self) -> list[str]:
        """Returns the names of the job's other models, which have not been called, as an EMA copy may never be."""
        others = [(root, name) for root, name in self._in_variables.items() if id(root) not in self.sites]
        watched = set(map(id, self.parameter_tensors())) if others else set()
        return [name for root, name in others if not watched.issuperset(map(id, root.parameters()))]

    def buffers(self) -> list[Held]:
        return [held for model in self.all for held in model.buffers]

    def packed_tensors(self) -> list[Tensor]:
        """Returns the parameters that hold quantized codes."""
        packed = (held for model in self.all for held in model.packed)
        return [tensor for held in packed if (tensor := held.get()) is not None]

    def remember(self, timeline: Timeline) -> None:
        """Keeps the pass that has just ended, to stand in for those of steps whose modules are not hooked."""
        earlier = self.last_pass
        self.last_pass = timeline.latest_pass()
        if earlier is None or earlier.sites != self.last_pass.sites:
            self.run_order.update(dict.fromkeys(site.name for site in self.last_pass.sites if site))

    def on_saved_tensor_hooks(self, *_: object) -> None:
        self.saves_through_hooks = True

    def discover(self, module: nn.Module, parent: Site | None) -> Site:
        """Names a module that is called for the first time."""
        if not is_listable(module) or (
            isinstance(module, GraphModule) and next(module.parameters(), None) is None
        ):
            site = self._add_site(module, type(module).__name__, None)
            site.ignored = True
            site.plain = False
            return site
        if parent is not None and parent.model is not None:
            model = parent.model
            root = parent.model.root()
            # It may have been added since the model was walked. One that is made on every call is never found.
            max_rewalks = _MAX_REWALKS_FOR_PARAMETERS if _keys(module._parameters) else _MAX_REWALKS
            if root is not None and model.rewalks < max_rewalks:
                model.rewalks += 1
                self._walk_model(model, root)
            if id(module) in self.sites:
                return self.sites[id(module)]
        if _keys(module._parameters) or _keys(module._modules) or len(self.sites) < _ALWAYS_SEARCHED:
            self._add_model_of(module, Scope())
        if id(module) not in self.sites:
            name = type(module).__name__ if parent is None else _join(parent.name, type(module).__name__)
            if parent is None and name not in self._names:
                name = Scope().names.get(id(module), name)
            self._add_site(module, name, None)
        return self.sites[id(module)]

    def meet_optimizers(self, optimizers: Sequence[Optimizer], scope: Scope) -> None:
        """Finds the models of parameters whose modules we never see called, as inside torch.compile."""
        self.optimizers.update(optimizers)
        unknown = parameter_ids(*optimizers) - set(map(id, self.parameter_tensors()))
        for root in scope.roots:
            wanted = is_engine(root) or (unknown and not unknown.isdisjoint(map(id, root.parameters())))
            if wanted and id(root) not in self.sites:
                self._add_model_of(root, scope)

    def add_loose(self, slots: Sequence[OptimizerSlot], scope: Scope) -> None:
        """Adds trained tensors that no module holds. Each takes the name of the job's variable for it."""
        self.meet_optimizers(list(self.optimizers), scope)
        taken = {held.name: id(tensor) for held, tensor in self.parameters()}
        model = self._models.setdefault(_LOOSE, Model("<loose>"))
        site = Site(TOP_LEVEL, "Tensor", model)
        for slot in (slot for slot in slots if slot.identity not in taken.values()):
            name = _unused(scope.names.get(slot.identity, "unnamed"), taken)
            taken[name] = slot.identity
            model.parameters.append(Loose(name, site, slot, name))
        self._raise_version()

    def follow_loose(self, optimizer: Optimizer) -> None:
        """Looks for loose tensors in a new optimizer from now on, since the job may drop the one before."""
        if _LOOSE not in self._models:
            return
        slots = {slot.identity: slot for slot in slots_of(optimizer, without=set())}
        for held in self._models[_LOOSE].parameters:
            held.owner = slots.get(getattr(held.owner, "identity", 0), held.owner)

    def _add_model_of(self, module: nn.Module, scope: Scope) -> None:
        """Adds the largest model that holds this module, or walks it again if it is known."""
        root = scope.root_of(module)
        inner = unwrapped(root)
        if not any(map(_keys, (inner._modules, inner._parameters, inner._buffers))):
            return
        self.optimizers.update(scope.optimizers)
        for other in scope.roots:
            self._in_variables[other] = scope.name_of(other) or type(other).__name__
        model = self._models.get(id(inner))
        if model is None:
            if not self.run_order:
                self._drop_parts_of(inner)
            model = self._new_model(inner, self._prefix(root, scope))
            model.averaged = scope.averaged_child(inner)
        self._walk_model(model, root)

    def _new_model(self, root: nn.Module, prefix: str) -> Model:
        """Adds an empty model, which goes when the job drops its root."""
        model = self._models[id(root)] = Model(prefix)
        model.root = when_freed(
            root,
            partial(self._models.pop, id(root), None),
            *(partial(setattr, model, name, []) for name in ("parameters", "buffers", "packed")),
            self._raise_version,
            partial(methodcaller("on_dropped"), self),
        )
        return model

    def _drop_parts_of(self, root: nn.Module) -> None:
        """Forgets the models that turn out to be parts of this one, so that their modules are named after it.

        Before it trains, a job may call a backbone to learn its output's shape, or evaluate what it then wraps.
        """
        for key in members_of(root) & self._models.keys():
            self._models.pop(key, None)

    def _prefix(self, root: nn.Module, scope: Scope) -> str:
        """Returns the prefix of a model's names: none for the main model, and otherwise the job's variable for it."""
        taken = {model.prefix for model in self.all}
        main = scope.main(root)
        if "" not in taken and main is root:
            return ""
        name = scope.name_of(root) or type(unwrapped(root)).__name__
        clashes = taken | (set(_keys(unwrapped(main)._modules)) if main is not None else set())
        return _unused(name, clashes)

    def _walk_model(self, model: Model, root: nn.Module) -> None:
        model.parameters = []
        model.buffers = []
        self._walk(root, model.prefix, model, 0, set())
        model.packed = [held for held in model.parameters if held.packed]
        self._raise_version()

    def _walk(self, module: nn.Module, path: str, model: Model, shards: int, seen: set[int]) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        site = self.sites.get(id(module))
        if site is None or site.model is None:
            site = self._add_site(module, path or TOP_LEVEL, model)
        elif site.model is not model and site.model not in self.all:
            site.name = path or TOP_LEVEL
            site.model = model
            self._register(site, module)
            site.leaf = not _keys(module._modules)
        site.shards = shards
        site.compiled = vars(module).get("_compiled_call_impl") is not None
        children = list(module._modules.items())
        inner = None
        if children:
            self._note_wrapper(module, site)
            shards = site.shards
            inner = wrapped_by(module)
        if site.compiled and site.name not in self.compiled:
            self.compiled.append(site.name)
        if inner is not None:
            site.wrapper = True
            site.plain = False
            site.type = type(unwrapped(module)).__name__
            self._walk(inner, path, model, shards, seen)
            return
        owner = weakref.ref(module)
        for key in _keys(module._parameters):
            model.parameters.append(Held(_join(path, key), site, owner, key, holds_packed_codes(module, key)))
        for key in _keys(module._buffers):
            model.buffers.append(Held(_join(path, key), site, owner, key, table=BUFFERS))
        averaged = model.averaged if module is model.root() else None
        site.wrapper = averaged is not None
        for key, child in children:
            if child is not None:
                self._walk(child, path if key == averaged else _join(path, key), model, shards, seen)

    def _note_wrapper(self, module: nn.Module, site: Site) -> None:
        """Notes it if the module shards, replicates or compiles what it holds."""
        classes = class_names_of(module)
        wrapper = wrapper_of(module)
        if wrapper is not None and wrapper.shards:
            site.shards = wrapper.shards
        if wrapper is not None and wrapper.is_engine:
            self.engines = WeakSet([*self.engines, module])
        if "DistributedDataParallel" in classes:
            self.replicated = WeakSet([*self.replicated, module])
        if "OptimizedModule" in classes:
            site.compiled = True
        if "DataParallel" in classes and len(vars(module).get("device_ids", ())) > 1:
            self.threaded = True

    def _add_site(self, module: nn.Module, name: str, model: Model | None) -> Site:
        self._names.add(name)
        site = Site(name, type(module).__name__, model, leaf=not _keys(module._modules))
        site.declares_limits = declares_limits(site.type)
        self._register(site, module)
        return site

    def _register(self, site: Site, module: nn.Module) -> None:
        """Lists a site until its module or its model is freed.

        A part that the job keeps, as the encoder of a pretrained model, is then found again by itself.
        """
        self.sites[id(module)] = site
        remove = partial(self.sites.pop, id(module))
        root = None if site.model is None else site.model.root()
        site.references = tuple(weakref.ref(each, remove) for each in (module, root) if each is not None)

    def clear(self) -> None:
        self.sites.clear()
        self._models.clear()
        self.last_pass = None
        self._held = []
        self._held_version = -1
        self._places = None


def declares_limits(type_name: str) -> bool:
    """Whether modules of this class set limits on their outputs, as some of icefall's do."""
    return type_name.endswith("Balancer") or type_name in ("AbsValuePenalizer", "Whiten")


def _is_in_a_dict(held: Held) -> bool:
    return type(held) is Held and isinstance(getattr(held.owner(), PARAMETERS, {}), dict)


def _keys(table: Any) -> list[str]:
    """Returns the keys of a module's table. Those of a scripted module have `items`, but cannot all be iterated."""
    return list(table) if type(table) is dict else [key for key, _ in list(table.items())]


def _unused(name: str, taken: Collection[str]) -> str:
    """Returns the first of `name`, `name_2`, `name_3` and so on that is not taken."""
    numbered = (f"{name}_{number}" for number in count(2))
    return next(each for each in chain([name], numbered) if each not in taken)


def _join(path: str, name: str) -> str:
    return name if path in ("", TOP_LEVEL) else f"{path}.{name}"
