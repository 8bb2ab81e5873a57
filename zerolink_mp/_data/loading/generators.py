"""The three global random generators that torch seeds in a worker."""

import ctypes
import pickle
import random
import sys

import torch


def save() -> bytes:
    of_torch, numpy = torch.get_rng_state(), sys.modules.get("numpy")
    states = random.getstate(), ctypes.string_at(of_torch.data_ptr(), of_torch.nbytes)
    return pickle.dumps((*states, numpy and numpy.random.get_state(legacy=False)))


def restore(saved: bytes) -> None:
    of_python, of_torch, of_numpy = pickle.loads(saved)
    random.setstate(of_python)
    torch.set_rng_state(torch.frombuffer(bytearray(of_torch), dtype=torch.uint8))
    if of_numpy is not None:
        sys.modules["numpy"].random.set_state(of_numpy)
