"""Torch's private parts that concern storages."""

import contextlib
import ctypes
import functools
import os
import sys
from typing import Any

import torch

from .._base.extension import native
from .probe import expect, is_before, part

_NO_POOLED_TENSORS = "all tensors go torch's own way"
_FIELD_WORDS = 11  # every torch's C++ object of a storage has at least these


def _scratch() -> Any:
    return torch.UntypedStorage(1, device="cpu")


def _tried_table(capsule: object) -> object:
    tensor, address = native.try_dlpack(capsule)
    expect(tensor.data_ptr() == address, "an imported tensor lies over the memory that it was given")
    return capsule


@part("sending and receiving a tensor is a little slower")
def dlpack_table() -> object:
    """The C functions through which we read a tensor's layout, and make a tensor over a block.

    They came during the work on torch 2.10, so a pre-release of that may lack them, or have them in another form.
    """
    if is_before(2, 11) and type(getattr(torch.Tensor, "__dlpack_c_exchange_api__", 0)) is int:
        return None
    return _tried_table(torch.Tensor.__dlpack_c_exchange_api__)


@part("all tensors go torch's own way, unless the dlpack table works")
def dlpack_capsules() -> object:
    """A table of our own that does the same."""
    return _tried_table(native.dlpack_table_over(torch._C._from_dlpack, torch._C.TensorBase))


def any_dlpack() -> object:
    return dlpack_table() or dlpack_capsules()


@part(_NO_POOLED_TENSORS)
def storage_identity() -> dict[str, Any]:
    """The base classes whose methods the C code calls, and the weak references by which it recognises a storage."""
    base: Any = torch._C.StorageBase
    from_weak, free_weak = torch.UntypedStorage._new_with_weak_ptr, torch.UntypedStorage._free_weak_ref
    weak = base._weak_ref(storage := _scratch())
    expect(weak == base._cdata.__get__(storage) and from_weak(weak) is storage, "a weak reference finds its storage")
    del storage
    expect(from_weak(weak) is None, "a weak reference lets its storage end")
    free_weak(weak)
    return {"tensor_base": torch._C.TensorBase, "storage_base": base, "from_weak": from_weak, "free_weak": free_weak}


@part("a first send is slower, and may keep a storage's old buffer")
def use_counts() -> Any:
    tensor: Any = torch.frombuffer(bytearray(1), dtype=torch.uint8)
    count = native.read_use_count if is_before(2, 9) else torch._C._storage_Use_Count
    unused, used = _scratch(), tensor.untyped_storage()
    counts = count(unused._cdata), count(used._cdata), tensor._use_count()
    expect(counts == (1, 2, 1), "a storage counts its Python object and each of its tensors")
    return count


def own_references() -> int:
    """How many references torch has to the Python object of a tensor's storage: one from 2.10, and none before."""
    tensor = torch.frombuffer(bytearray(1), dtype=torch.uint8)
    unused, used = _scratch(), tensor.untyped_storage()
    return sys.getrefcount(used) - sys.getrefcount(unused)


def tensor_count(storage: torch.UntypedStorage) -> int:
    """How many tensors use the storage, or a huge number if that cannot be known. A NumPy view keeps one of its own."""
    return sys.maxsize if (count := use_counts()) is None else int(count(storage._cdata)) - 1


@part("a storage is moved by exchanging its fields, as on an older torch")
def pointer_swap() -> Any:
    """Exchanges the memory of two storages. It came during the work on torch 2.12."""
    if is_before(2, 13) and not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        return None
    swap, first, second = torch.UntypedStorage._swap_data_ptr_, _scratch(), _scratch()  # type: ignore[attr-defined]
    addresses = first.data_ptr(), second.data_ptr()
    swap(first, second)
    expect((second.data_ptr(), first.data_ptr()) == addresses, "two storages exchange their memory")
    return swap


@part("put_async() stalls its loop while a large tensor's former memory is freed")
def lazy_clone() -> Any:
    """Makes a tensor that shares another's memory through a storage of its own, which has no Python object."""
    clone, tensor = torch._lazy_clone, torch.ones(1, dtype=torch.uint8, device="cpu")
    twin = clone(tensor)
    del tensor
    expect(twin.item() == 1, "a lazy clone keeps its memory")
    return clone


def free_without_gil(unused: list[torch.UntypedStorage]) -> None:
    """Empties the list. Torch frees a storage's memory with the GIL, and a tensor's without it, if it is the last."""
    while unused and (clone := lazy_clone()) is not None:
        with contextlib.suppress(RuntimeError):  # the memory is not from torch's allocator
            last = clone(torch.empty(0, dtype=torch.uint8, device="cpu").set_(unused.pop()))
            del last
    unused.clear()


@part("a pooled storage cannot be resized, and a tensor must not be used after a refused out= or set_()")
def resize_fields() -> tuple[int, int, int]:
    """The offsets in a storage's C++ object of its resizable flag and of its allocator, and the host's allocator.

    Nothing is written until a storage that has both and one that has neither agree on where they are.
    """
    get_allocator = ctypes.CDLL("libc10.so", os.RTLD_NOLOAD)["_ZN3c1015GetCPUAllocatorEv"]
    get_allocator.restype = ctypes.c_uint64
    allocator, size = get_allocator(), 77
    own: Any = torch.UntypedStorage(size, device="cpu")
    lent: Any = torch.frombuffer(bytearray([5] * size), dtype=torch.uint8).untyped_storage()
    own_words, lent_words = ((ctypes.c_uint64 * _FIELD_WORDS).from_address(each._cdata) for each in (own, lent))
    pairs = list(zip(own_words, lent_words, strict=True))
    expect((size, size) in pairs[:-1] and (allocator, 0) in pairs, "a storage begins with its size and its allocator")
    # The size is followed by a flag that says whether it is symbolic, and then by the one that we want.
    flag_offset, allocator_word = 8 * pairs.index((size, size)) + 9, pairs.index((allocator, 0))
    own_flag, lent_flag = (ctypes.c_uint8.from_address(each._cdata + flag_offset) for each in (own, lent))
    expect((own_flag.value, lent_flag.value) == (1, 0), "a storage's resizable flag follows its size")
    lent_words[allocator_word], lent_flag.value = allocator, 1
    expect(lent.resizable(), "a flag and an allocator make a storage resizable")
    lent.resize_(2 * size)
    expect(ctypes.string_at(lent.data_ptr(), size) == bytes([5] * size), "a storage keeps its bytes as it grows")
    return flag_offset, 8 * allocator_word, allocator


def pointer_offset(fields: tuple[int, int, int]) -> int:
    """The size follows four words: the address, the deleter, the deleter's argument and the device."""
    return fields[0] - 9 - 32


@part("a pooled CUDA storage cannot be resized")
def cuda_allocator() -> ctypes.c_uint64 | None:
    """The variable that points at torch's CUDA allocator. Asking a storage for it would make a context."""
    try:
        library = ctypes.CDLL("libc10_cuda.so", os.RTLD_NOLOAD)
    except OSError:  # a build without CUDA
        return None
    return ctypes.c_uint64.in_dll(library, "_ZN3c104cuda20CUDACachingAllocator9allocatorE")


@part("before torch 2.12, a tensor that its sender keeps goes torch's own way")
def field_swap() -> Any:
    """Exchanges the memory of two storages of one size and device, where torch has no call for that."""
    if (fields := resize_fields()) is None or (identity := storage_identity()) is None:
        return None
    native.bind(storage_base=identity["storage_base"])
    offset = pointer_offset(fields)
    swap = functools.partial(native.swap_fields, offset)
    first, second = _scratch(), _scratch()
    for each in (first, second):
        address, _, argument = (ctypes.c_uint64 * 3).from_address(each._cdata + offset)
        expect(address == argument == each.data_ptr(), "a storage's address and its deleter precede its size")
    addresses = first.data_ptr(), second.data_ptr()
    swap(first, second)
    expect((second.data_ptr(), first.data_ptr()) == addresses, "two storages exchange their memory")
    return swap


def any_swap() -> Any:
    return pointer_swap() or field_swap()


@part("a storage that maps a file privately goes torch's own way")
def shared_descriptor() -> Any:
    return torch._C.StorageBase._get_shared_fd  # type: ignore[attr-defined]


def in_torch_shared_memory(storage: torch.UntypedStorage) -> bool:
    """Torch's own ``is_shared`` cannot tell: it is true of every storage that torch has mapped from a file."""
    if not torch._C.StorageBase.is_shared(storage):  # type: ignore[attr-defined]
        return False
    try:
        return (descriptor := shared_descriptor()) is None or bool(descriptor(storage) >= 0)
    except RuntimeError:  # torch_shm_manager keeps this one, and it has no descriptor
        return True


def _method(name: str) -> str:
    """For a method that we wrap, and cannot call on trial because it makes a file or starts CUDA."""
    expect(callable(getattr(torch.UntypedStorage, name)), f"a storage has a method {name}")
    return name


@part("nothing stops a library from moving a shared storage out of the pool")
def moves_to_shared_memory() -> tuple[str, ...]:
    return _method("_share_fd_cpu_"), _method("_share_filename_cpu_")


@part("a DataLoader's workers copy each batch once more")
def shared_allocation() -> str:
    """We replace this one, so its arguments must be those that ours takes."""
    code = torch.UntypedStorage._new_shared.__code__
    arguments = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    expect(arguments == ("size", "device"), "_new_shared takes a size and a device")
    return "_new_shared"


@part("CUDA tensors from torch's allocator go torch's own way")
def cuda_export() -> str:
    return _method("_share_cuda_")


@part("cuda.use_pool() leaves allocations to torch")
def pool_release() -> Any:
    """Returns what lets torch free a MemPool's segments. It is only looked up, since a call would start CUDA.

    Destroying the MemPool does that too, but torch 2.11 then aborts if any thread is inside ``use_mem_pool``.
    While torch had MemPoolContext, before 2.8, a MemPool took every thread's allocations, and segments that were freed
    outside that context went to cudaFree and not to their own allocator.
    """
    if torch.version.cuda is None or hasattr(torch.cuda, "MemPoolContext"):
        return None
    release = torch._C._cuda_releasePool
    expect(callable(torch.cuda.CUDAPluggableAllocator.allocator), "a pluggable allocator gives what a MemPool takes")
    return lambda ordinal, pool: release(ordinal, pool.id)


@part("CUDA tensors go torch's own way")
def stream_getter() -> int | None:
    """The address of the C function that gives a deleter its thread's CUDA stream. A call would start CUDA."""
    try:
        library = ctypes.CDLL("libtorch_cuda.so", os.RTLD_NOLOAD)
    except OSError:  # a build without CUDA
        return None
    return ctypes.cast(library.aoti_torch_get_current_cuda_stream, ctypes.c_void_p).value
