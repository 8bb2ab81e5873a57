"""Storages from ``torch.from_file(shared=True)``. They stay on their file, and travel as its path."""

import os
import weakref
from typing import Any

import torch

from .._base.errors import HandleError

_known: weakref.WeakValueDictionary[tuple[int, int, int], torch.UntypedStorage] = weakref.WeakValueDictionary()


def _mapped_file(address: int) -> tuple[str, int]:
    """The present path and the inode. The storage's own name may be relative, or lead to a newer file."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            addresses, _, _, _, inode, *path = os.fsdecode(line).removesuffix("\n").split(maxsplit=5)
            start, end = (int(part, 16) for part in addresses.split("-"))
            if start <= address < end and path:
                return path[0], int(inode)
    return "", 0


def reduce(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    path, inode = _mapped_file(storage.data_ptr())
    if not os.path.exists(path):
        raise RuntimeError(
            f"cannot send a tensor that maps {storage.filename!r}: the file has been deleted or replaced. "
            "Keep the file until the tensor has been received, or send a clone()."
        )
    _known.setdefault((os.stat(path).st_dev, inode, storage.nbytes()), storage)
    return rebuild, (path, inode, storage.nbytes())


def rebuild(path: str, inode: int, nbytes: int) -> torch.UntypedStorage:
    # from_file() would make a missing file, and lengthen a short one.
    if os.path.exists(path) and (file := os.stat(path)).st_size >= nbytes:
        key = file.st_dev, inode, nbytes
        storage: Any = _known.get(key)
        if storage is None or storage.filename is None:
            storage = torch.UntypedStorage.from_file(path, shared=True, nbytes=nbytes)
        if _mapped_file(storage.data_ptr())[1] == inode:
            _known[key] = storage
            return storage  # type: ignore[no-any-return]
    raise HandleError(
        f"cannot receive a tensor that maps {path!r}: the file has been deleted, replaced or cut short. "
        "Keep the file until the tensor has been received, or send a clone()."
    )
