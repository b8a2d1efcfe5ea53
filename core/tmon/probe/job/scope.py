"""Finds the job's models, optimizers and their names in the variables of its running functions."""

from __future__ import annotations

from typing import Any, TypeGuard

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..frameworks.registry import wrapper_of
from ..hooks import frames
from .held import UNINITIALIZED

_MAIN_NAMES = ("model", "net", "student")
_MAX_ITEMS = 32


class Scope:
    """The modules, optimizers and trained tensors that the job's running functions hold in variables."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}  # By each one's id.
        self.optimizers: list[Optimizer] = []
        self._modules: dict[int, nn.Module] = {}
        for frame in frames.stack():  # Outer frames come later and win, since their names are less generic.
            is_users = frames.is_users_file(frame.f_code.co_filename)
            variables = dict(frame.f_globals) if is_users else {}
            variables.update(frames.variables(frame))
            for name, value in variables.items():
                self._look_at(name, value, is_users, inside=True)
        self._members = {key: members_of(module) for key, module in self._modules.items()}
        held = set().union(*(members - {key} for key, members in self._members.items()))
        self.roots = [module for key, module in self._modules.items() if key not in held]

    def _look_at(self, name: str, value: Any, named: bool, inside: bool) -> None:
        """Notes one variable. `named` says that the user chose its name, and `inside` that its items are wanted too."""
        kind = type(value)
        if issubclass(kind, nn.Module):
            if "_modules" not in vars(value) or not is_listable(value):
                return
            self._modules[id(value)] = value
        elif issubclass(kind, Optimizer):
            value = innermost(value)
            if "param_groups" in vars(value):
                self.optimizers.append(value)
        elif kind not in (Tensor, nn.Parameter):
            if inside and not name.startswith("__"):
                for key, item in _contents(name, value):
                    self._look_at(key, item, named, inside=False)
            return
        if named and name != "self":
            self.names[id(value)] = name

    def root_of(self, module: nn.Module) -> nn.Module:
        """Returns the largest model that holds this module, or the module itself if none does."""
        holders = [root for root in self.roots if id(module) in self._members[id(root)]]
        return max(holders, key=lambda root: len(self._members[id(root)]), default=module)

    def name_of(self, root: nn.Module) -> str | None:
        return self.names.get(id(root)) or self.names.get(id(unwrapped(root)))

    def main(self, root: nn.Module) -> nn.Module | None:
        """Returns the one model that is being trained, or None if several have an equal claim.

        Each test narrows the candidates, unless none passes it. A usual name, such as `model`, breaks a tie.
        """
        others = [other for other in self.roots if unwrapped(other) is not unwrapped(root)]
        candidates = [root, *others]
        optimized = parameter_ids(*self.optimizers)
        for test in (lambda p: True, lambda p: p.requires_grad, lambda p: id(p) in optimized):
            passing = [model for model in candidates if any(map(test, model.parameters()))]
            candidates = passing or candidates
        if len(candidates) > 1:
            named = [model for model in candidates if self.name_of(model) in _MAIN_NAMES]
            candidates = named or [model for model in candidates if model is root and not optimized]
        return min(candidates, key=lambda model: self.name_of(model) or "", default=None)

    def averaged_child(self, holder: nn.Module) -> str | None:
        """Returns the key of the trained model, if a module holds only that and untrained copies, as for an EMA."""
        # Equal layers of a stack, of which all but one are frozen, are no copies.
        if all(key.isdigit() for key, _ in holder._modules.items()):
            return None
        children = {k: child for k, child in holder._modules.items() if _has_parameters(child)}
        if len(children) < 2 or len({type(_inside_copy(child)) for child in children.values()}) > 1:
            return None
        if any(p is not None and p.requires_grad for p in holder._parameters.values()):
            return None
        optimized = parameter_ids(*self.optimizers) & set(map(id, holder.parameters()))

        def is_trained(parameter: Tensor) -> bool:
            return parameter.requires_grad and (not optimized or id(parameter) in optimized)

        trained = [key for key, child in children.items() if any(map(is_trained, child.parameters()))]
        if len(trained) != 1 or any(map(is_lazy, holder.parameters())):  # A lazy one has no shape yet.
            return None
        layouts = {
            tuple((name, parameter.shape) for name, parameter in _inside_copy(child).named_parameters())
            for child in children.values()
        }
        return trained[0] if len(layouts) == 1 else None


def is_listable(module: nn.Module) -> bool:
    """Whether torch can list a module's parameters. It cannot if the module has no hash, as a dataclass has none."""
    return type(module).__hash__ is not None


def members_of(root: nn.Module) -> set[int]:
    """Returns the ids of the modules in `root.modules()`, several times as quickly."""
    members = {id(root)}
    waiting = [root]
    while waiting:
        for _, child in vars(waiting.pop()).get("_modules", {}).items():
            if child is not None and id(child) not in members:
                members.add(id(child))
                waiting.append(child)
    return members


def _has_parameters(module: nn.Module | None) -> TypeGuard[nn.Module]:
    return module is not None and next(module.parameters(), None) is not None


def _inside_copy(module: nn.Module) -> nn.Module:
    """Returns the module inside any wrappers, torch's AveragedModel among them."""
    module = unwrapped(module)
    return unwrapped(module.get_submodule("module")) if type(module).__name__ == "AveragedModel" else module


def _contents(name: str, value: Any) -> list[tuple[str, Any]]:
    """Returns the named items of a short list or dict, or the attributes of a method's `self`."""
    kind = type(value)
    if kind in (list, tuple) and value:
        items = value if len(value) <= _MAX_ITEMS or issubclass(type(value[0]), Optimizer) else ()
        return [(f"{name}.{i}", item) for i, item in enumerate(items)]
    if name == "self" or (kind is dict and len(value) <= _MAX_ITEMS):
        return [(key if type(key) is str else name, item) for key, item in frames.attributes(value).items()]
    return []


def innermost(optimizer: Optimizer) -> Optimizer:
    """Returns the optimizer inside those that trainers wrap around it, which run no hooks."""
    for name in ("optimizer", "_optimizer"):
        inner = vars(optimizer).get(name)
        if isinstance(inner, Optimizer) and inner is not optimizer:
            return innermost(inner)
    return optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Returns an optimizer's parameters, except those of lazy modules that have not been called."""
    return [p for group in optimizer.param_groups for p in group["params"] if type(p) not in UNINITIALIZED]


def state_of(optimizer: Optimizer) -> dict[Any, Any]:
    """Returns an optimizer's state by parameter. ZeroRedundancyOptimizer keeps it in another optimizer."""
    return getattr(vars(optimizer).get("optim", optimizer), "state", {})


def parameter_ids(*optimizers: Optimizer) -> set[int]:
    return {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """Returns the user's module, if this is a wrapper such as DistributedDataParallel."""
    wrapper = wrapper_of(module)
    return module._modules[wrapper.attribute] if wrapper and wrapper.attribute in module._modules else None


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := wrapped_by(module)) is not None:
        module = inner
    return module
