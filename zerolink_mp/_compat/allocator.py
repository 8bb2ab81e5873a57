"""Torch's host allocator, and the C++ call that replaces it."""

import ctypes
import os
from collections.abc import Callable

import torch

from .._base.extension import native
from . import storages
from .probe import expect, part

_METHODS = 6  # two destructors, allocate, is_simple_data_ptr, raw_deleter and copy_data
_RTLD_DL_SYMENT = 1


def _size_of_symbol(address: int) -> int:
    place, symbol = (ctypes.c_void_p * 4)(), ctypes.POINTER(ctypes.c_uint64)()
    ctypes.CDLL(None).dladdr1(ctypes.c_void_p(address), place, ctypes.byref(symbol), _RTLD_DL_SYMENT)
    return int(symbol[2]) if symbol else 0


@part("use_pool() leaves host allocations to torch")
def host_allocator() -> Callable[[], bool] | None:
    """Returns what puts our allocator in front of torch's, and says whether torch has taken it."""
    if (fields := storages.resize_fields()) is None:
        return None
    library = ctypes.CDLL("libc10.so", os.RTLD_NOLOAD)
    get, get_default = library["_ZN3c1015GetCPUAllocatorEv"], library["_ZN3c1022GetDefaultCPUAllocatorEv"]
    replace = library["_ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh"]
    get.restype = get_default.restype = ctypes.c_void_p
    replace.argtypes, replace.restype = (ctypes.c_void_p, ctypes.c_uint8), None
    default, offset = get_default(), storages.pointer_offset(fields)

    table = ctypes.c_uint64.from_address(default).value
    table_bytes = _size_of_symbol(table)
    # Torch 2.16 has one more at the end, which only tells a GPU allocation's stream.
    expect(table_bytes // 8 - 2 in (_METHODS, _METHODS + 1), f"an allocator has {_METHODS} methods, or one more")
    methods = (ctypes.c_uint64 * _METHODS).from_address(table)
    landmark = ctypes.cast(library["_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE"], ctypes.c_void_p).value
    expect(methods[3] == landmark, "is_simple_data_ptr is an allocator's fourth method")
    scratch = torch.UntypedStorage(1, device="cpu")
    _, deleter, context, device = (ctypes.c_uint64 * 4).from_address(scratch._cdata + offset)
    raw_deleter = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p)(methods[4])(default)
    expect(deleter == raw_deleter and device & 0xFFFF == 0xFF00, "a pointer has a deleter, its argument and a device")
    expect(context == ctypes.c_uint64.from_address(scratch._cdata + offset).value, "the deleter takes the address")
    ours = native.wrap_allocator(default, offset, table_bytes)
    expect(get() in (default, ours), "no other library has replaced the allocator")

    def install() -> bool:
        if get() == default:
            replace(ours, 0)
        return bool(get() == ours)

    return install
