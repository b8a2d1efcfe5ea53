"""Tells the viewers what the model is, and what the probe cannot see of the job or has had to infer."""

from __future__ import annotations

from collections import Counter

from ...common.wording import listed
from ...events import ModelOutline, TrainingSetup
from ...events.findings import COUNTED_FROM_ATTACH
from ..hooks import internals
from ..job.models import Model
from ..job.parameters import element_count
from ..steps.losses import Clippings
from ..steps.records import LoopStep
from ..steps.task import Context, Passes, Task


class Outline(Task):
    """Sends the outline and the notes whenever they have changed. It asks for no step of its own."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._described = -1, 0  # The version of the models, and how many modules had run.
        self._setup = "", False  # The class of the primary optimizer, and whether the job clips.

    def due_in(self, clock: int) -> None:
        return None

    def _describe_setup(self, step: LoopStep) -> None:
        primary = (update for turn in step.turns for update in turn.updates if update.key == step.primary)
        optimizers = [optimizer for update in primary for optimizer in update.optimizers]
        name = type(optimizers[0]).__name__ if optimizers else self._setup[0]
        clips = self._setup[1] or any(turn.find(Clippings) for turn in step.turns)
        if (name, clips) != self._setup:
            self._setup = name, clips
            publisher = self.context.publisher
            publisher.put(TrainingSetup(publisher.rank, step.number or 0, name, clips))

    def end_step(self, step: LoopStep) -> None:
        context = self.context
        models = self.context.models
        note = self.context.publisher.note
        self._describe_setup(step)
        note("epoch", context.epochs.note)
        if not context.tracker.counted and context.trainers.number is None:
            note(
                COUNTED_FROM_ATTACH, "Steps are counted from the attach, since the optimizer keeps no count."
            )
        passes = step.attached(Passes)
        unseen = step.is_own and step.turn.backwards and not (passes.seen or passes.missed or step.mixed)
        if unseen and internals.has_compiled():
            self._say_compiled("the model")
        if self._described != (models.version, len(models.run_order)):
            self._describe()

    def after_validation(self, passes: Passes) -> None:
        if self._described[0] != self.context.models.version:
            self._describe()

    def _say_compiled(self, where: str) -> None:
        hidden = f"Modules and ops inside {listed(self.context.models.compiled) or where} are hidden by torch.compile."
        self.context.publisher.note(
            "compiled", f"{hidden} Its parameters, gradients and buffers are watched."
        )

    def _describe(self) -> None:
        models = self.context.models
        publisher = self.context.publisher
        self._described = models.version, len(models.run_order)
        if models.compiled:
            self._say_compiled("")
        if models.threaded:
            threads = (
                "DataParallel runs its replicas in threads of its own, where their outputs are not seen."
            )
            publisher.note("threaded", threads)
        unwatched = listed(f"`{name}`" for name in models.unwatched())
        publisher.note(
            "unwatched", unwatched and f"The weights of {unwatched} are not checked until the job calls it."
        )
        main = min(models.all, key=lambda model: bool(model.prefix), default=None)
        if main is None:
            return
        by_dtype: Counter[str] = Counter()
        trained = 0
        for held, parameter in models.parameters():
            if held.site.model is main:
                count = element_count(held, parameter)
                by_dtype[str(parameter.dtype).removeprefix("torch.")] += count
                if parameter.requires_grad:
                    trained += count
        # A module that neither runs nor holds a tensor is never sampled, as the dropout of a fused attention.
        slots = (*models.held_parameters(), *models.buffers())
        holders = (held.site.name for held in slots if held.get() is not None)  # A bias may be None.
        modules = list(dict.fromkeys((*models.run_order, *holders)))
        dtype = max(by_dtype, key=by_dtype.__getitem__, default="")
        publisher.put(ModelOutline(publisher.rank, _type_of(main), by_dtype.total(), trained, dtype, modules))


def _type_of(model: Model) -> str:
    """Returns the name of a model's class. It looks inside PEFT's wrappers, whose names say less."""
    module = model.root()
    if module is not None and model.averaged is not None:
        module = module._modules[model.averaged]
    while module is not None and type(module).__module__.startswith("peft.") and len(module._modules) == 1:
        module = next(iter(module._modules.values()))
    return "" if module is None else type(module).__name__
