"""Puts a job that was written for the CPU on another device, as its author would have with `.to(device)`.

`torch.set_default_device` will not do. It is a function mode, which a real job lacks, and it breaks DataLoader.
Random values are still drawn on the CPU, so that a job has the same data and first weights on every device.
Functions such as `randn_like` are not covered, and draw other values on a GPU.
"""

import functools
import importlib
import inspect
import os
import sys
import threading

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import dataloader

_FACTORIES = (
    "arange",
    "as_tensor",
    "empty",
    "eye",
    "full",
    "linspace",
    "logspace",
    "ones",
    "tensor",
    "zeros",
)
_DRAWN_ON_THE_CPU = ("from_numpy", "rand", "randint", "randn", "randperm")

_loading = threading.local()


def place_on(device, folders):
    """Moves the tensors and layers that code in `folders` makes, and every batch from a DataLoader."""
    importlib.import_module(
        "torch.distributed.optim"
    )  # It scripts code that calls the factories, which must still be torch's own.

    job_pid = os.getpid()

    def called_by_job(keywords):
        if (
            keywords.get("device") is not None
            or keywords.get("pin_memory")
            or getattr(_loading, "active", False)
        ):
            return False
        return os.getpid() == job_pid and sys._getframe(2).f_code.co_filename.startswith(folders)

    def moved(t):
        return t.detach().to(device, non_blocking=True).requires_grad_(t.requires_grad) if t.is_cpu else t

    def placing(make, on_cpu_first):
        def make_on_device(*arguments, **keywords):
            if torch.compiler.is_dynamo_compiling():
                return make(*arguments, **{"device": device, **keywords})
            if not called_by_job(keywords) or torch._C._len_torch_function_stack():
                return make(*arguments, **keywords)
            if on_cpu_first:
                return moved(make(*arguments, **keywords))
            return make(*arguments, **{**keywords, "device": device})

        return make_on_device

    def moving(initialize):
        @functools.wraps(initialize)
        def initialize_and_move(layer, *arguments, **keywords):
            initialize(layer, *arguments, **keywords)
            if called_by_job(keywords):
                layer._apply(lambda t: t.to(device) if t.is_cpu else t)

        return initialize_and_move

    for name in (*_FACTORIES, *_DRAWN_ON_THE_CPU):
        setattr(torch, name, placing(getattr(torch, name), name in _DRAWN_ON_THE_CPU))
    for kind in vars(nn).values():
        is_layer = inspect.isclass(kind) and issubclass(kind, nn.Module)
        if (is_layer and "device" in inspect.signature(kind).parameters) or kind in (nn.RNN, nn.GRU, nn.LSTM):
            kind.__init__ = moving(kind.__init__)
    torch.Tensor.numpy = _numpy
    _place_batches(moved)
    _redirect_device_types(device)


class _Mirror(np.ndarray):
    """The values of a tensor on the device. A job writes to it to change the tensor by no op that can be seen."""

    def put(self, *arguments):
        super().put(*arguments)
        self._write_back()

    def __setitem__(self, index, value):
        super().__setitem__(index, value)
        self._write_back()

    def __array_function__(self, function, types, arguments, keywords):
        result = super().__array_function__(function, types, arguments, keywords)
        if function is np.copyto:
            arguments[0]._write_back()
        return result

    def _write_back(self):
        with torch._C._DisableTorchDispatch():
            self.tensor.data.copy_(torch.from_numpy(np.asarray(self)))


def _numpy(t, **options):
    if t.is_cpu:
        return torch._C.TensorBase.numpy(t, **options)
    with torch._C._DisableTorchDispatch():
        mirror = t.cpu().numpy(**options).view(_Mirror)
    mirror.tensor = t
    return mirror


def _place_batches(moved):
    """As in a real job, a DataLoader works on the CPU, and each batch is moved once it has been handed over."""
    base = dataloader._BaseDataLoaderIter
    start = base.__init__

    def start_on_cpu(iterator, loader):
        fields = getattr(loader.dataset, "__dict__", {})
        fields.update(tree_map_only(torch.Tensor, torch.Tensor.cpu, dict(fields)))
        start(iterator, loader)

    def next_on_device(iterator):
        _loading.active = True
        try:
            batch = base.__next__(iterator)
        finally:
            _loading.active = False
        return tree_map_only(torch.Tensor, moved, batch)

    # The line that asks for a batch must still be the job's.
    next_on_device.__code__ = next_on_device.__code__.replace(co_filename=dataloader.__file__)
    base.__init__ = start_on_cpu
    for kind in (dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter):
        kind.__next__ = next_on_device


def _redirect_device_types(device):
    """Makes `autocast("cpu")` and `GradScaler("cpu")` apply to the device."""

    def redirecting(initialize):
        def initialize_for_device(self, *arguments, **keywords):
            if arguments[:1] == ("cpu",) and sys._getframe(1).f_globals["__name__"].split(".")[0] != "torch":
                arguments = (device, *arguments[1:])
            initialize(self, *arguments, **keywords)

        return initialize_for_device

    for kind in (torch.autocast, torch.amp.GradScaler):
        kind.__init__ = redirecting(kind.__init__)
