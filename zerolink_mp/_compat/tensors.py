"""Torch's private parts that concern tensors."""

import contextlib
import ctypes
import functools
import sys
from typing import Any

import torch

from .probe import expect, is_before, part


def _scratch(dtype: torch.dtype) -> torch.Tensor:
    """``frombuffer`` makes a real host tensor, whatever default device or tensor mode the caller is under."""
    return torch.frombuffer(bytearray(8), dtype=dtype)


@part("a tensor subclass sees the calls that we make on its tensors")
def override_switch() -> Any:
    with torch._C.DisableTorchFunction():
        expect(not torch._C._is_torch_function_enabled(), "__torch_function__ can be switched off")
    return torch._C.DisableTorchFunction


def without_overrides() -> Any:
    """A context in which no ``__torch_function__`` runs."""
    return (override_switch() or contextlib.nullcontext)()


@part("CUDA tensors from torch's allocator go torch's own way")
def version_counter() -> Any:
    """Returns a context in which changes to a tensor do not count as in-place operations."""
    preserve = torch.autograd.grad_mode._unsafe_preserve_version_counter
    with torch.inference_mode(False):
        before = (tensor := _scratch(torch.uint8))._version
        torch.autograd.graph.increment_version(tensor)
        with preserve(tensor):
            torch.autograd.graph.increment_version(tensor)
    expect(tensor._version == before + 1, "in-place operations are counted, and can be left uncounted")
    return preserve


def version(tensor: torch.Tensor) -> int | None:
    """How many in-place operations a tensor and its views have had, if torch counts. It needs `version_counter`."""
    return None if tensor.is_inference() else tensor._version


def repoint(tensor: torch.Tensor, storage: torch.UntypedStorage, *layout: Any) -> None:
    """``set_`` with an offset, a shape and strides, unseen by autograd."""
    preserve = None if tensor.is_inference() else version_counter()
    with torch.inference_mode(tensor.is_inference()), torch.no_grad(), (preserve or contextlib.nullcontext)(tensor):
        tensor.set_(storage, *layout)


def _exemption_by_mark(frames: Any) -> Any:
    """Torch 2.6 keeps a mark in a slot of the function's code. It has a call to set only the mark for "this alone"."""
    alone, with_callees = 1, 2
    prefix = "PyUnstable_Code_" if sys.version_info >= (3, 12) else "_PyCode_"
    get, put = (ctypes.pythonapi[f"{prefix}{verb}Extra"] for verb in ("Get", "Set"))
    get.argtypes = put.argtypes = ctypes.py_object, ctypes.c_ssize_t, ctypes.c_void_p
    expect(hasattr(frames, "skip_code_recursive_flag"), "a function can be exempt with all that it calls")
    frames.skip_code(code := compile("", "", "exec"))
    mark = ctypes.c_uint64()
    slot = next(slot for slot in range(255) if not get(code, slot, ctypes.byref(mark)) and mark.value == alone)
    return lambda function: put(function.__code__, slot, with_callees)


@part(
    "sending some kinds of tensor inside torch.compile may fail, a pooled storage with a NumPy array cannot be "
    "resized, and its tensor must not be used after a refused out="
)
def compiler_exemption() -> Any:
    """Returns what makes a function run as it is, with all that it calls, when compiled code falls back on Python.

    ``torch.compiler.disable`` would import the compiler, which takes a second.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if is_before(2, 8) and not hasattr(frames, "set_code_exec_strategy"):
        return _exemption_by_mark(frames)
    set_strategy, skip = frames.set_code_exec_strategy, frames._FrameAction.SKIP

    def exempt(function: Any) -> None:
        set_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))

    exempt(lambda: None)
    return exempt


@part("a conjugate or negative view arrives as a copy")
def lazy_bits() -> Any:
    """Returns what sets the two flags by which a view is its storage's conjugate or its negative."""

    def set_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> None:
        torch._C._set_conj(tensor, conj)
        torch._C._set_neg(tensor, neg)

    set_bits(tensor := _scratch(torch.complex64), True, True)
    expect(tensor.is_conj() and tensor.is_neg(), "a tensor's conjugate and negative flags can be set")
    return set_bits


def apply_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> torch.Tensor:
    if (set_bits := lazy_bits()) is not None:
        set_bits(tensor, conj, neg)
    else:
        values = tensor.detach().conj_physical() if conj else tensor.detach()
        tensor.data = -values if neg else values
    return tensor


@part("a sparse COO tensor is left to torch")
def sparse_components() -> Any:
    """The public ``indices`` and ``values`` refuse a tensor that is not coalesced."""
    indices, values = torch.Tensor._indices, torch.Tensor._values
    tensor = torch.empty(2, 3, layout=torch.sparse_coo, device="cpu")
    expect((indices(tensor).shape, values(tensor).shape) == ((2, 0), (0,)), "a sparse tensor gives its components")
    return lambda sparse: [indices(sparse), values(sparse)]


@part("a tensor subclass of a newer dtype, such as float8, cannot be attached or sent by Ray")
def newer_dtypes() -> tuple[Any, Any]:
    """The function by which torch unpickles such a tensor, and one that does so outside ``torch.load``."""
    tensor, rebuild = _scratch(torch.uint16), torch._utils._rebuild_tensor_v3
    function, arguments = tensor.__reduce_ex__(5)
    expect(function is rebuild and rebuild_newer_dtype(*arguments).dtype == tensor.dtype, "such a tensor is rebuilt")
    return rebuild, rebuild_newer_dtype


def rebuild_newer_dtype(storage: torch.UntypedStorage, *rest: Any) -> Any:
    """Torch pickles these tensors with an untyped storage, and counts on ``torch.load`` to hand back a typed one."""
    typed = torch.TypedStorage(wrap_storage=storage, dtype=torch.uint8, _internal=True)
    return torch._utils._rebuild_tensor_v3(typed, *rest)


@part("finding the current CUDA stream is slower")
def raw_stream() -> Any:
    """It is only looked up, since a call would start CUDA."""
    return torch._C._cuda_getCurrentRawStream if torch.backends.cuda.is_built() else None


@functools.cache
def _set_up_streams(ordinal: int) -> None:
    """Torch sets its streams up when it is first asked for one, which makes a context on the thread's current GPU."""
    with torch.cuda.device(ordinal):
        torch.cuda.current_stream(ordinal)


def current_cuda_stream(ordinal: int) -> int:
    _set_up_streams(ordinal)
    return int(get(ordinal) if (get := raw_stream()) else torch.cuda.current_stream(ordinal).cuda_stream)
