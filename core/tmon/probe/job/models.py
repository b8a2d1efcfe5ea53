"""The job's models, and the names that its modules, parameters and buffers have in them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule
from torch.optim import Optimizer

from ...names import TOP_LEVEL
from ..sampling.declared_limits import declares_limits
from ..torch_api import frames

# Wrappers add nothing to a name: class name, and the attribute that holds the user's module.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "OptimizedModule": "_orig_mod",
}
_MAIN_NAMES = ("model", "net", "student")


@dataclass(slots=True, eq=False)
class Site:
    """A module's place in its model."""

    name: str
    type: str
    index: int
    model: Model | None = None
    leaf: bool = True
    wrapper: bool = False
    compiled: bool = False
    generated: bool = False  # A graph that the compiler runs, and no part of the user's model.
    declares_limits: bool = False
    sharded: bool = False  # By the first FSDP, whose parameters are plain slices of a flat one.


@dataclass(slots=True, eq=False)
class Held:
    """A parameter or a buffer. It is looked up when needed, since FSDP and `.to()` swap them."""

    name: str
    site: Site
    table: dict[str, Any]
    key: str

    def get(self) -> Tensor | None:
        # A scripted module's tables are not dicts.
        return self.table[self.key] if self.key in self.table else None  # noqa: SIM401


@dataclass(eq=False)
class Model:
    root: weakref.ref[nn.Module]
    prefix: str
    parameters: list[Held] = field(default_factory=list)
    buffers: list[Held] = field(default_factory=list)
    seen_training: bool = False
    rewalks: int = 0

    def is_root(self, site: Site) -> bool:
        return bool(self.parameters) and site.name == (self.prefix or TOP_LEVEL)


class Models:
    """Holds no module strongly, so a model that the job drops is freed."""

    def __init__(self) -> None:
        self.sites: dict[int, Site] = {}  # By the id of a living module.
        self.unchecked: list[Model] = []  # New ones, whose weights nobody has looked at yet.
        self.replicated: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.compiled: list[str] = []
        self.threaded = False
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._models: dict[int, Model] = {}
        self._references: dict[int, weakref.ref[nn.Module]] = {}
        self._indices: dict[str, int] = {}

    @property
    def all(self) -> list[Model]:
        return list(self._models.values())

    def parameters(self) -> Iterator[tuple[Held, Tensor]]:
        """Each once, under its first name, however many modules share it."""
        seen = set()
        for model in self.all:
            for held in model.parameters:
                tensor = held.get()
                if tensor is not None and id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield held, tensor

    def learning_rates(self, updated: set[int]) -> dict[int, float]:
        """By each parameter's id. NaN for one that sat this step out, or whose rate is on a device."""
        rates: dict[int, float] = {}
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            lr = group.get("lr", math.nan)
            rate = (
                float(lr)
                if isinstance(lr, int | float) or (isinstance(lr, Tensor) and lr.is_cpu)
                else math.nan
            )
            rates.update((id(p), rate if id(p) in updated else math.nan) for p in group["params"])
        return rates

    def discover(self, module: nn.Module, parent: Site | None) -> Site:
        """Names a module that is called for the first time."""
        if isinstance(module, GraphModule) and next(module.parameters(), None) is None:
            site = self._add_site(module, "GraphModule", None)
            site.generated = True
            return site
        if parent is not None and parent.model is not None:
            model, root = parent.model, parent.model.root()
            # Added since we walked the model. But one that is made anew on every call is never found.
            if root is not None and (model.rewalks < 3 or _keys(module._parameters)) and model.rewalks < 100:
                model.rewalks += 1
                self._walk_model(model, root)
            if id(module) in self.sites:
                return self.sites[id(module)]
        if _keys(module._parameters) or _keys(module._modules) or len(self._references) < 3:
            self._adopt(module, _Scope())
        if id(module) not in self.sites:
            name = type(module).__name__ if parent is None else _join(parent.name, type(module).__name__)
            if parent is None and name not in self._indices:
                name = _Scope().names.get(id(module), name)
            self._add_site(module, name, None)
        return self.sites[id(module)]

    def meet_optimizer(self, optimizer: Optimizer) -> None:
        """Finds the models of parameters whose modules we never see called, as inside torch.compile."""
        self.optimizers.add(optimizer)
        unknown = _parameter_ids(optimizer) - {id(tensor) for _, tensor in self.parameters()}
        if unknown:
            scope = _Scope()
            for root in scope.roots:
                if id(root) not in self.sites and not unknown.isdisjoint(map(id, root.parameters())):
                    self._adopt(root, scope)

    def _adopt(self, module: nn.Module, scope: _Scope) -> None:
        root = scope.root_of(module)
        inner = _unwrapped(root)
        if not any(map(_keys, (inner._modules, inner._parameters, inner._buffers))):
            return
        for optimizer in scope.optimizers:
            self.optimizers.add(optimizer)
        model = self._models.get(id(inner))
        if model is None:
            model = Model(weakref.ref(inner), self._prefix(root, scope))
            self._models[id(inner)] = model
            self.unchecked.append(model)
        self._walk_model(model, root)

    def _prefix(self, root: nn.Module, scope: _Scope) -> str:
        """The main model's names are bare. Any other's begin with the name of the job's variable for it."""
        taken = {model.prefix for model in self.all}
        if "" not in taken and scope.main(root) is root:
            return ""
        name = scope.name_of(root) or type(_unwrapped(root)).__name__
        main = scope.main(root)
        clashes = taken | (set(_keys(_unwrapped(main)._modules)) if main is not None else set())
        return next(
            n for n in (name, *(f"{name}_{i}" for i in range(2, len(clashes) + 3))) if n not in clashes
        )

    def _walk_model(self, model: Model, root: nn.Module) -> None:
        model.parameters, model.buffers = [], []
        self._walk(root, model.prefix, model, False, set())

    def _walk(self, module: nn.Module, path: str, model: Model, sharded: bool, seen: set[int]) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        site = self.sites.get(id(module))
        if site is None or site.model is None:
            site = self._add_site(module, path or TOP_LEVEL, model)
        classes = {kind.__name__ for kind in type(module).__mro__}
        site.sharded = sharded = sharded or "FullyShardedDataParallel" in classes
        site.compiled = "OptimizedModule" in classes or vars(module).get("_compiled_call_impl") is not None
        if site.compiled and site.name not in self.compiled:
            self.compiled.append(site.name)
        if "DistributedDataParallel" in classes:
            self.replicated.add(module)
        self.threaded |= "DataParallel" in classes and len(vars(module).get("device_ids", ())) > 1
        inner = _inside(module)
        if inner is not None:
            site.wrapper, site.type = True, type(_unwrapped(module)).__name__
            self._walk(inner, path, model, sharded, seen)
            return
        model.parameters += [
            Held(_join(path, k), site, module._parameters, k) for k in _keys(module._parameters)
        ]
        model.buffers += [
            Held(_join(path, key), site, module._buffers, key) for key in _keys(module._buffers)
        ]
        for key, child in list(module._modules.items()):
            if child is not None:
                self._walk(child, _join(path, key), model, sharded, seen)

    def _add_site(self, module: nn.Module, name: str, model: Model | None) -> Site:
        key, sites, references, models = id(module), self.sites, self._references, self._models

        def forget(_: object) -> None:
            sites.pop(key, None)
            references.pop(key, None)
            dropped = models.pop(key, None)
            if dropped is not None:
                dropped.parameters, dropped.buffers = [], []

        index = self._indices.setdefault(name, len(self._indices))
        site = Site(name, type(module).__name__, index, model, leaf=not _keys(module._modules))
        site.declares_limits = declares_limits(site.type)
        references[key], sites[key] = weakref.ref(module, forget), site
        return site

    def clear(self) -> None:
        for collection in (self.sites, self._references, self._models, self.unchecked):
            collection.clear()


class _Scope:
    """The modules and optimizers that the job's running functions hold in variables."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self.optimizers: list[Optimizer] = []
        self._modules: dict[int, nn.Module] = {}
        for frame in frames.stack():  # Outer frames come later and win, since their names are less generic.
            users = frames.is_users_file(frame.f_code.co_filename)
            for name, value in {**(frame.f_globals if users else {}), **frames.variables(frame)}.items():
                self._look_at(name, value, users, inside=True)
        self._members = {key: set(map(id, module.modules())) for key, module in self._modules.items()}
        held = set().union(*(members - {key} for key, members in self._members.items()))
        self.roots = [module for key, module in self._modules.items() if key not in held]

    def _look_at(self, name: str, value: Any, named: bool, inside: bool) -> None:
        kind = type(value)
        if issubclass(kind, nn.Module):
            if "_modules" in vars(value):
                self._modules[id(value)] = value
                if named and name != "self":
                    self.names[id(value)] = name
        elif issubclass(kind, Optimizer):
            self.optimizers += [value] if "param_groups" in vars(value) else []
        elif inside and not name.startswith("__") and kind in (list, tuple) and len(value) <= 32:
            for i, item in enumerate(value):
                self._look_at(f"{name}.{i}", item, named, inside=False)
        elif inside and (name == "self" or (kind is dict and len(value) <= 32 and not name.startswith("__"))):
            for key, item in frames.attributes(value).items():
                self._look_at(str(key), item, named, inside=False)

    def root_of(self, module: nn.Module) -> nn.Module:
        holders = [root for root in self.roots if id(module) in self._members[id(root)]]
        return max(holders, key=lambda root: len(self._members[id(root)]), default=module)

    def name_of(self, root: nn.Module) -> str | None:
        return self.names.get(id(root)) or self.names.get(id(_unwrapped(root)))

    def main(self, root: nn.Module) -> nn.Module | None:
        """The one model that is being trained, if there is such a one."""
        others = [other for other in self.roots if _unwrapped(other) is not _unwrapped(root)]
        candidates = [root, *others]
        optimized = set().union(*map(_parameter_ids, self.optimizers))
        for test in (lambda p: True, lambda p: p.requires_grad, lambda p: id(p) in optimized):
            candidates = [c for c in candidates if any(map(test, c.parameters()))] or candidates
        if len(candidates) > 1:
            named = [c for c in candidates if self.name_of(c) in _MAIN_NAMES]
            candidates = named or ([root] if not optimized and root in candidates else [])
        return min(candidates, key=lambda c: self.name_of(c) or "", default=None)


def _keys(table: Any) -> list[str]:
    return [key for key, _ in list(table.items())]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _parameter_ids(optimizer: Optimizer) -> set[int]:
    return set(map(id, parameters_of(optimizer)))


def _inside(module: nn.Module) -> nn.Module | None:
    attribute = next((_WRAPPERS[k.__name__] for k in type(module).__mro__ if k.__name__ in _WRAPPERS), "")
    return module._modules[attribute] if attribute and attribute in module._modules else None


def _unwrapped(module: nn.Module) -> nn.Module:
    while (inner := _inside(module)) is not None:
        module = inner
    return module


def _join(path: str, name: str) -> str:
    return name if path in ("", TOP_LEVEL) else f"{path}.{name}"
