"""The fields of torch's C++ objects that _native/python/fields.c uses, in place of calling torch."""

import ctypes
from typing import Any

import torch

from . import storages
from .probe import expect, part

# Places in words. Both objects begin with their methods, and a word with their counts of users and of weak users.
_COUNTS, _STORAGE, _AUTOGRAD, _EXTRAS, _TENSOR_WORDS = 1, 2, 3, 4, 22
_DATA, _DELETER, _CONTEXT, _DEVICE, _SIZE = 2, 3, 4, 5, 6
_HOST = 0xFF00  # a device's type and index, a byte each
# These count from the number of dimensions, which five sizes and five strides follow.
_OFFSET, _DTYPE, _KEYS = 11, 13, 14
_ONE_USER, _ONE_WEAK_USER, _HAS_PYTHON_OBJECT = 1, 1 << 32, 1 << 63


def _word(address: int, place: int) -> int:
    return ctypes.c_uint64.from_address(address + 8 * place).value


def _counts(address: int) -> int:
    return _word(address, _COUNTS) & ~_HAS_PYTHON_OBJECT


def _scratch(dtype: torch.dtype = torch.float32) -> Any:
    return torch.empty(900, dtype=dtype, device="cpu")


def _dtype_field(tensor: Any, shape_place: int) -> int:
    return _word(tensor._cdata, shape_place + _DTYPE) & 0xFFFF


@part("sending and receiving a small tensor is slower")
def tensor_fields() -> tuple[int, int, int, int, int] | None:
    """The offsets of a tensor's C++ object in its Python one, and of its shape in that. Then an ordinary host tensor's
    dispatch keys, outside inference mode and inside it, and the deleter of its memory.
    """
    if storages.resize_fields() is None:
        return None
    with torch.inference_mode():
        made_for_inference = _scratch()
    with torch.inference_mode(False):
        tensor, twin, other_dtype = _scratch(), _scratch(), _scratch(torch.int32)
        address, fresh = tensor._cdata, _word(twin._cdata, _STORAGE)
        expect(_counts(twin._cdata) == _ONE_USER + _ONE_WEAK_USER, "a tensor begins with its counts")
        expect(not _word(address, _AUTOGRAD) and not _word(address, _EXTRAS), "a new tensor has no autograd or extras")
        tensor.as_strided_((2, 3, 4, 5, 6), (7, 8, 9, 10, 11), 12)

        words = [_word(address, place) for place in range(_TENSOR_WORDS)]
        places = [place for place in range(_TENSOR_WORDS) if words[place : place + _OFFSET + 1] == [5, *range(2, 13)]]
        expect(len(places) == 1, "a tensor's shape, strides and offset lie together")
        held = [_word(id(tensor), place) for place in range(torch._C.TensorBase.__basicsize__ // 8)]
        expect(held.count(address) == 1, "a tensor's Python object points at its C++ one")

        def field(each: Any, place: int) -> int:
            return _word(each._cdata, places[0] + place)

        for each in (tensor, made_for_inference):
            expect(field(each, _KEYS) == torch._C._dispatch_keys(each).raw_repr(), "the dispatch keys follow the dtype")
        dtypes = [_dtype_field(each, places[0]) for each in (tensor, twin, other_dtype)]
        expect(dtypes[0] == dtypes[1] != dtypes[2], "a tensor's dtype follows its number of items")

        storage = tensor.untyped_storage()
        expect(words[_STORAGE] == storage._cdata, "a tensor points at its storage")
        found = _word(storage._cdata, _DATA), _word(storage._cdata, _SIZE)
        expect(found == (storage.data_ptr(), storage.nbytes()), "a storage has its address and its size")
        expect(_word(storage._cdata, _CONTEXT) == storage.data_ptr(), "a storage's deleter is followed by its argument")
        # In a storage from torch's allocator the address and the argument are equal, so it cannot tell them apart.
        lent: Any = torch.frombuffer(bytearray(1), dtype=torch.uint8).untyped_storage()
        address_first = _word(lent._cdata, _DATA) == lent.data_ptr() != _word(lent._cdata, _CONTEXT)
        deleters = _word(fresh, _DELETER), _word(storage._cdata, _DELETER), _word(lent._cdata, _DELETER)
        expect(address_first and deleters[0] == deleters[1] != deleters[2], "a storage's deleter follows its address")
        expect(_word(fresh, _DEVICE) & 0xFFFF == _HOST, "a storage's device precedes its size")
        expect(_counts(fresh) == _ONE_USER + _ONE_WEAK_USER, "a storage begins with its counts")
        expect(_counts(storage._cdata) == 2 * _ONE_USER + _ONE_WEAK_USER, "a storage counts its Python object")
        weak = storage._weak_ref()
        counts = _counts(weak)
        torch.UntypedStorage._free_weak_ref(weak)
        expect(counts == 2 * (_ONE_USER + _ONE_WEAK_USER), "a storage counts its weak users")

        keys = field(tensor, _KEYS), field(made_for_inference, _KEYS)
        expect(_word(twin.requires_grad_()._cdata, _AUTOGRAD), "a tensor that requires a gradient has autograd")
        return 8 * held.index(address), 8 * places[0], *keys, _word(fresh, _DELETER)


def dtype_field(dtype: torch.dtype) -> int:
    """The number by which a tensor's C++ object tells this dtype, or -1."""
    if (found := tensor_fields()) is None:
        return -1
    return _dtype_field(torch.frombuffer(bytearray(8), dtype=dtype), found[1] // 8)
