"""Torch's private parts by which we follow its DataLoader and its profiler, and keep out of its compiler."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch

from .probe import expect, part
from .tensors import compiler_exemption


@part("the DataLoader hook leaves the stacking of samples to torch")
def collation() -> tuple[Any, Any]:
    """The table that ``default_collate`` consults, and torch's own entry in it for tensors."""
    module = importlib.import_module("torch.utils.data._utils.collate")
    expect(torch.Tensor in module.default_collate_fn_map, "the table of collators has an entry for tensors")
    return module.default_collate_fn_map, module.collate_tensor_fn


@part("a worker's slices are sent with their whole storage, and a batch that cannot be sent is not reported")
def worker_loop() -> Any:
    """Returns the class that a DataLoader takes in place of a batch, and raises in the training loop."""
    module = importlib.import_module("torch.utils.data._utils.worker")
    code = getattr(module._worker_loop, "__code__", None)
    if code is not None and code.co_filename == module.__file__:  # else another library has wrapped it
        expect("data_queue" in code.co_varnames, "a worker has its result queue in the variable data_queue")
    expect(callable(torch._utils.ExceptionWrapper.reraise), "a worker's error can be raised again")
    return torch._utils.ExceptionWrapper


def find_result_queue() -> object:
    """The queue on which this DataLoader worker returns batches. Torch keeps it only in a local variable."""
    for top in sys._current_frames().values() if worker_loop() else ():
        frame: Any = top
        while frame is not None and frame.f_code.co_name != "_worker_loop":
            frame = frame.f_back
        if frame is not None and "data_queue" in (variables := frame.f_locals):
            if isinstance(variables, dict):  # before Python 3.13 this is a copy, which would keep the batch alive
                variables.pop("data", None)
            return variables["data_queue"]
    return None


@part("torch.profiler does not show our spans")
def profiler_switch() -> Any:
    module = torch.autograd.profiler
    module._set_is_profiler_enabled(not (before := module._is_profiler_enabled))
    flipped = module._is_profiler_enabled
    module._set_is_profiler_enabled(before)
    expect(flipped != before, "one switch says whether the profiler records")
    return module


def is_profiling() -> bool:
    return (module := profiler_switch()) is not None and bool(module._is_profiler_enabled)


def follow_profiler(tell: Callable[[bool], None]) -> None:
    """Calls `tell` now, and whenever torch's profiler starts or stops recording."""
    if (module := profiler_switch()) is None:
        return
    set_enabled = module._set_is_profiler_enabled

    @functools.wraps(set_enabled)
    def set_and_tell(enable: bool) -> None:
        set_enabled(enable)
        tell(enable)

    module._set_is_profiler_enabled = set_and_tell
    tell(is_profiling())


def exempt_from_compiler(*modules: ModuleType) -> None:
    """The compiler takes up any function that runs under a compiled one, and cannot follow those that pickle."""
    if (exempt := compiler_exemption()) is not None:
        for module in modules:
            for function in vars(module).values():
                if isinstance(function, FunctionType) and function.__globals__ is vars(module):
                    exempt(function)
