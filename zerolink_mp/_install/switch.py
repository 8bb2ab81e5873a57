"""Replacing the standard makers of channels, and torch's DataLoader, in this process."""

import multiprocessing
import threading
from multiprocessing import context

import torch.multiprocessing

from .. import _wiring
from .._base import forks
from .._data import dataloader
from .._tensors import devices
from . import children
from .startup.sitecustomize import CONTEXTS, MAKERS

_installed = False
_lock = threading.RLock()


@forks.in_child
def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


def _replace_makers() -> None:
    """It changes the classes, so contexts that a library has already fetched or subclassed follow."""
    for class_name in CONTEXTS:
        for name in ("_make", *MAKERS):
            setattr(getattr(context, class_name), name, getattr(type(_wiring.context), name))
    # These two modules hold methods that were bound at their import.
    default = context._default_context
    for module in (multiprocessing, torch.multiprocessing):
        for name in MAKERS:
            if getattr(getattr(module, name), "__self__", None) is default:  # else another library has replaced it
                setattr(module, name, getattr(default, name))


def install() -> None:
    """Makes every DataLoader behave as ours, and ``multiprocessing`` and torch's version of it hand out our channels.

    It holds for this process and for the Python processes that it starts from now on. Calling it again does nothing,
    and so does calling it while the pool is off.
    """
    global _installed
    with _lock:
        if _installed or not devices.host.has_pool:
            return
        _replace_makers()
        dataloader.adopt_all()
        children.export()
        children.add_to_preparation()
        _installed = True


install.__module__ = "zerolink_mp"
