"""CachedDataset. `records` turns a sample into bytes, and ``_memory/samples.py`` keeps those."""

from __future__ import annotations

import functools
import operator
import pickle
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import Dataset, IterableDataset

from .._base import handlers, settings
from .._base.calls import Reduced
from .._base.errors import PoolExhaustedError
from .._base.extension import lib, native
from .._codec import Block, register
from .._memory.fallbacks import Fallback, count_fallback
from .._tensors import devices
from . import records

if TYPE_CHECKING:
    from .._memory.samples import Samples

_LEAST_LIMIT_BYTES = 1024


@functools.cache
def _let_malloc_keep_a_batch() -> None:
    """Allocates and frees one large block, after which glibc keeps twice that much unless the user has tuned it.

    Otherwise it gives a batch's samples back to the kernel, and faulting them in again is most of a read.
    """
    bytes(31 << 20)


class _Store:
    """Another process gets the same samples. Any other pickle, or a deep copy, starts empty or opens the name."""

    def __init__(self, length: int, limit_bytes: int | None, name: str | None) -> None:
        self.arguments = length, limit_bytes, name
        self.samples: Samples | None = None
        if devices.host.has_pool:
            try:
                self.samples = self._open(length, limit_bytes, name)
            except PoolExhaustedError as error:
                if handlers.raised(error):
                    raise
                count_fallback(Fallback.cache_no_room)

    def _open(self, length: int, limit_bytes: int | None, name: str | None) -> Samples:
        from .._memory.samples import Samples, new_table

        if name is None:
            return Samples(new_table(length, limit_bytes))
        from .._memory import registry

        entry = registry.open_block("cache", name, lib.ZL_SAMPLES, lambda: new_table(length, limit_bytes))
        if (known := Samples(entry.lease).length) != length:
            del entry  # or the traceback would keep the name taken
            raise ValueError(
                f"the cache named {name!r} is in use for a dataset of {known:,} samples, and this one has {length:,}. "
                "Give each dataset a name of its own, and every rank the whole dataset."
            )
        self._entry = entry
        return Samples(entry.lease)

    def __reduce__(self) -> Reduced:
        return _Store, self.arguments


def _join(arguments: tuple[int, int | None, str | None], lease: native.Lease, spare_bytes: int) -> _Store:
    from .._memory.samples import Samples

    store = object.__new__(_Store)
    store.arguments, store.samples = arguments, Samples(lease, spare_bytes)
    return store


def _send(owner: object, store: _Store) -> Reduced:
    if (samples := store.samples) is None:
        return store.__reduce__()
    return _join, (store.arguments, Block(samples.lease, lib.ZL_SAMPLES), samples.spare_bytes)


register(_Store, send=_send)


def _parse_limit(limit: object) -> int:
    nbytes = settings.parse_size(limit, "limit")
    if 0 < nbytes < _LEAST_LIMIT_BYTES or (not nbytes and any(digit in str(limit) for digit in "123456789")):
        raise ValueError(f"limit={limit!r} is too small for any sample. A number with no unit counts bytes: try '8G'.")
    return nbytes


class CachedDataset(Dataset[Any]):
    """Keeps samples in shared memory as they are read, so that each is made once for all workers and epochs.

    Args:
        dataset: A map-style dataset that gives the same sample for an index each time.
        limit: The most memory to take, such as "8G". By default half of what is free. Other samples are made each time.
        transform: Applied at each read, to a private copy of the sample. Random augmentation belongs here.
        name: This user's programs on one machine share the cache of a name. The first to make it sets its limit.
    """

    __module__ = "zerolink_mp"

    def __init__(
        self,
        dataset: Any,
        limit: int | float | str | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        name: str | None = None,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not (
            hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        ):
            raise TypeError(
                f"CachedDataset() takes a map-style dataset, with __getitem__ and __len__, not {type(dataset).__name__}"
                ". Samples are kept by their index, so a stream of them cannot be cached."
            )
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of one sample, not {type(transform).__name__}")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, such as 'train', not {type(name).__name__}")
        if name == "":
            raise ValueError("name must not be empty. Leave it out for a cache that only this job uses.")
        self.dataset, self.transform, self._length = dataset, transform, len(dataset)
        self._store = _Store(self._length, None if limit is None else _parse_limit(limit), name)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        """Without this, an IndexError from inside the dataset would pass for its end."""
        return map(self.__getitem__, range(self._length))

    def __getitem__(self, index: int) -> Any:
        try:
            position = operator.index(index)
        except TypeError:
            raise TypeError(
                f"a CachedDataset is read by one integer at a time, not by {type(index).__name__}. "
                "Give a DataLoader a sampler of integers, or a batch_sampler of lists of them."
            ) from None
        if not -self._length <= position < self._length:
            raise IndexError(f"index {position} is out of range for a CachedDataset of {self._length} samples")
        sample = self._read(position % self._length)
        return sample if self.transform is None else self.transform(sample)

    def _read(self, index: int) -> Any:
        samples = self._store.samples
        if samples is not None and (nbytes := samples.find(index)):
            _let_malloc_keep_a_batch()
            try:
                return records.decode(functools.partial(samples.read, index), nbytes)
            except records.RecordGoneError:
                pass
        record = self._encode(self.dataset[index], index)
        # A miss gives a copy too: the dataset may keep what it returned, and every epoch must see the same.
        sample = records.decode_bytes(record)
        if samples is not None:
            samples.keep(index, record)
        return sample

    @staticmethod
    def _encode(sample: object, index: int) -> bytes:
        try:
            return records.encode(sample)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
            if handlers.raised(error):
                raise
            raise TypeError(
                f"cannot cache sample {index}: {str(error).rstrip('.')}. Each sample must pickle, so have the dataset "
                "return plain data, and make the object from it in `transform`."
            ) from error

    def __repr__(self) -> str:
        return f"<CachedDataset of {self._length} samples of {type(self.dataset).__name__}>"
