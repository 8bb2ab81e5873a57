"""A private part of torch that is missing or has changed turns off only what needs it, and says so once."""

import json
from pathlib import Path

import pytest
import torch
from support import run_script

from zerolink_mp._compat import fields, probe

JOB = Path(__file__).with_name("job.py").read_text()

MISSING_RAW_STREAM = "torch.backends.cuda.is_built = lambda: True; vars(torch._C).pop('_cuda_getCurrentRawStream', 0)"
NEXT_MAJOR_DLPACK = """
import ctypes
table, name = (ctypes.c_uint32 * 32)(2, 0), b"dlpack_exchange_api"
ctypes.pythonapi.PyCapsule_New.restype = ctypes.py_object
torch.Tensor.__dlpack_c_exchange_api__ = ctypes.pythonapi.PyCapsule_New(table, name, None)
"""
RENAMED_ALLOCATION = """
allocate = torch.UntypedStorage._new_shared
del torch.storage._StorageBase._new_shared
torch.TypedStorage._new_shared = lambda self, size, device: self._new_wrapped_storage(
    allocate(size * self._element_size(), device=device))
"""
RENAMED_VARIABLE = """
loop = torch.utils.data._utils.worker._worker_loop
names = tuple(name.replace("data_queue", "results") for name in loop.__code__.co_varnames)
loop.__code__ = loop.__code__.replace(co_varnames=names)
"""
HIDDEN_DESCRIPTOR = """
base = torch._C.StorageBase
names = {name: vars(base)[name] for name in vars(base) if not name.startswith("__") and name != "_get_shared_fd"}
torch._C.StorageBase = type("StorageBase", (), names)
"""
MOVED_FIELDS = """
import ctypes, inspect
zeros, real = ctypes.create_string_buffer(256), torch._C.StorageBase._cdata.__get__
is_on_trial = lambda: any(frame.function == "resize_fields" for frame in inspect.stack(0))
torch.UntypedStorage._cdata = property(lambda self: ctypes.addressof(zeros) if is_on_trial() else real(self))
"""
MOVED_POINTER = """
import inspect
ptr = torch._C.StorageBase.data_ptr
torch.UntypedStorage.data_ptr = lambda self: ptr(self) + any(f.function == "field_swap" for f in inspect.stack(0))
"""
LONGER_ALLOCATOR = """
import ctypes
find = ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda self, name: (lambda *arguments: 0) if name == "dladdr1" else find(self, name)
"""
MISSING_POOL_RELEASE = "torch.version.cuda = '13.0'; vars(torch._C).pop('_cuda_releasePool', 0)"
MISSING_STREAM_GETTER = """
import ctypes
ctypes.CDLL.__init__ = lambda self, name, *rest, load=ctypes.CDLL.__init__, **named: load(
    self, "libc.so.6" if name == "libtorch_cuda.so" else name, *rest, **named)
"""
needs_every_part = pytest.mark.skipif(probe.is_before(2, 12), reason="an older torch lacks some of these parts")
ALL, NONE = {"alone", "viewed", "batch"}, set()

# The part, a change that torch itself can live with, a word of the reason, and which of the job's tensors stay pooled.
CHANGES = [
    ("dlpack table", "torch.Tensor.__dlpack_c_exchange_api__ = None", "Capsule", ALL),
    ("dlpack table", NEXT_MAJOR_DLPACK, "version", ALL),
    ("dlpack capsules", "del torch._C._from_dlpack", "_from_dlpack", ALL),
    ("storage identity", "torch.UntypedStorage._new_with_weak_ptr = lambda weak: None", "weak reference", NONE),
    ("use counts", "del torch._C._storage_Use_Count", "_storage_Use_Count", ALL),
    ("use counts", "torch._C._storage_Use_Count = lambda storage: 0", "counts", ALL),
    ("pointer swap", "torch.UntypedStorage._swap_data_ptr_ = lambda a, b: None", "exchange", ALL),
    ("resize fields", "torch.UntypedStorage.resizable = lambda self: False", "a flag and an allocator", ALL),
    ("resize fields", MOVED_FIELDS, "its size and its allocator", ALL),
    ("tensor fields", "torch._C._dispatch_keys = lambda _: torch._C._dispatch_keyset_full()", "dispatch keys", ALL),
    ("lazy clone", "torch._lazy_clone = torch.zeros_like", "keeps its memory", ALL),
    ("field swap", MOVED_POINTER, "precede its size", ALL),
    ("host allocator", LONGER_ALLOCATOR, "6 methods", ALL),
    ("pool release", MISSING_POOL_RELEASE, "_cuda_releasePool", ALL),
    ("stream getter", MISSING_STREAM_GETTER, "aoti_torch_get_current_cuda_stream", ALL),
    ("cuda allocator", MISSING_STREAM_GETTER.replace("libtorch_", "libc10_"), "CUDACachingAllocator", ALL),
    ("shared descriptor", HIDDEN_DESCRIPTOR, "_get_shared_fd", ALL),
    ("moves to shared memory", "torch.UntypedStorage._share_filename_cpu_ = None", "_share_filename_cpu_", ALL),
    ("shared allocation", RENAMED_ALLOCATION, "_new_shared", ALL),
    ("override switch", "del torch._C.DisableTorchFunction", "DisableTorchFunction", ALL),
    ("version counter", "del torch.autograd.grad_mode._unsafe_preserve_version_counter", "_unsafe_preserve", ALL),
    ("compiler exemption", "del torch._C._dynamo.eval_frame.set_code_exec_strategy", "set_code_exec_strategy", ALL),
    ("lazy bits", "torch._C._set_conj = lambda tensor, conj: None", "conjugate", ALL),
    ("sparse components", "torch.Tensor._values = property(torch._C.TensorBase._values.__get__)", "property", ALL),
    ("newer dtypes", "del torch._utils._rebuild_tensor_v3", "_rebuild_tensor_v3", ALL),
    ("collation", "del torch.utils.data._utils.collate.collate_tensor_fn", "collate_tensor_fn", ALL),
    ("worker loop", RENAMED_VARIABLE, "data_queue", ALL),
    ("loader iterator", RENAMED_VARIABLE.replace("data_queue", "fetcher"), "fetcher", ALL),
    ("profiler switch", "del torch.autograd.profiler._set_is_profiler_enabled", "_set_is_profiler_enabled", ALL),
    ("raw stream", MISSING_RAW_STREAM, "_cuda_getCurrentRawStream", ALL),
    ("cuda export", "torch.UntypedStorage._share_cuda_ = None", "_share_cuda_", ALL),
]


def run_job(change, name, **env):
    report = json.loads(run_script(JOB, change, name, env={"CUDA_VISIBLE_DEVICES": "", **env}))
    return report["warnings"], {tensor for tensor, pooled in report["pooled"].items() if pooled}, report["doctor"]


def test_every_part_has_a_change_here():
    assert {part for part, *_ in CHANGES} == set(probe._parts)


def test_every_part_works_on_this_torch(name):
    warnings, pooled, doctor = run_job("", name)
    assert (warnings, doctor["status"]) == ([], "ok")
    assert pooled == ALL


@needs_every_part
@pytest.mark.parametrize(("part", "change", "reason", "stay_pooled"), CHANGES, ids=[part for part, *_ in CHANGES])
def test_changed_part_turns_off_only_what_needs_it(part, change, reason, stay_pooled, name):
    (warning,), pooled, doctor = run_job(change, name)
    assert warning.startswith(f"zerolink_mp cannot use this torch's {part}: ")
    assert reason in warning
    assert pooled == stay_pooled
    assert (doctor["status"], doctor["exit"]) == ("fallback", 0)
    assert doctor["detail"].startswith(f"The {part} cannot be used: ")
    assert doctor["detail"].count("cannot be used") == 1


@needs_every_part
def test_package_that_is_switched_off_imports_whatever_has_changed(name):
    changes = "\n".join(change for _, change, *_ in CHANGES)
    source = "import sys, torch; exec(sys.argv[1]); import zerolink_mp as mp; print(mp.empty(2).is_shared())"
    assert run_script(source, changes, env={"ZEROLINK_DISABLE": "1"}) == "True"
    _, pooled, doctor = run_job(changes, name, ZEROLINK_DISABLE="1")
    assert (pooled, doctor["status"]) == (NONE, "absent")


@pytest.mark.parametrize(
    "mode",
    [torch.inference_mode, torch.no_grad, lambda: torch.device("meta"), torch._subclasses.FakeTensorMode],
    ids=["inference", "no_grad", "default device", "fake tensors"],
)
def test_a_trial_is_not_misled_by_the_mode_of_its_first_caller(mode):
    working, faults = probe.table()
    probe._results.clear()
    with mode():
        assert probe.table() == (working, {})
    assert faults == {}


def test_fields_that_have_changed_places_turn_the_reading_of_fields_off(monkeypatch):
    def fault_with(**changes):
        del probe._results["tensor fields"]
        with monkeypatch.context() as patch:
            for name, value in changes.items():
                patch.setattr(fields, name, value)
            assert fields.tensor_fields() is None
        return probe._faults["tensor fields"]

    assert fields.tensor_fields() is not None
    assert "counts its Python object" in fault_with(_ONE_USER=fields._ONE_WEAK_USER, _ONE_WEAK_USER=fields._ONE_USER)
    assert "deleter follows" in fault_with(_DATA=fields._CONTEXT, _CONTEXT=fields._DATA)
    assert "a storage's de" in fault_with(_DELETER=fields._DEVICE, _DEVICE=fields._DELETER)
