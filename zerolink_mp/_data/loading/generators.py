"""The three global random generators that torch seeds in a worker. They are saved after every batch."""

import ctypes
import pickle
import random
import struct
import sys
from typing import Any

import torch

_TWISTER = struct.Struct("625I")  # the 624 words of a Mersenne Twister, and its place among them

_last_of_numpy: tuple[bytes, bytes] = b"", b""
"""The twister's memory, and the pickled state that it stands for."""


def _save_numpys(module: Any) -> bytes:
    """get_state() takes longer than a small batch does, so it is skipped while nothing has been drawn."""
    global _last_of_numpy
    bits: Any = getattr(module, "get_bit_generator", object)()  # from NumPy 1.24
    memory = b""
    if type(bits) is module.MT19937:
        memory = ctypes.string_at(bits.ctypes.state_address, _TWISTER.size)
        if memory == _last_of_numpy[0]:
            return _last_of_numpy[1]
    state = module.get_state(legacy=False)
    # A spare normal value is used up with no change to the twister.
    _last_of_numpy = b"" if state["has_gauss"] else memory, pickle.dumps(state)
    return _last_of_numpy[1]


def save() -> bytes:
    version, words, spare = random.getstate()
    of_torch, numpy = torch.get_rng_state(), sys.modules.get("numpy")
    of_python = version, _TWISTER.pack(*words), spare
    of_numpy = numpy and _save_numpys(numpy.random)
    return pickle.dumps((of_python, ctypes.string_at(of_torch.data_ptr(), of_torch.nbytes), of_numpy))


def restore(saved: bytes) -> None:
    global _last_of_numpy
    (version, words, spare), of_torch, of_numpy = pickle.loads(saved)
    random.setstate((version, _TWISTER.unpack(words), spare))
    torch.set_rng_state(torch.frombuffer(bytearray(of_torch), dtype=torch.uint8))
    if of_numpy is not None:
        sys.modules["numpy"].random.set_state(pickle.loads(of_numpy))
        _last_of_numpy = b"", b""
