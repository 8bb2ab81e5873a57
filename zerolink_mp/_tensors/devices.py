"""The Device seam: all that differs between the places where a storage can live."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch.multiprocessing import reductions as torch_reductions

from .._base.calls import Reduced
from .._base.extension import native
from .._codec import Owner
from .._memory import failures
from .._memory.fallbacks import Fallback, count_fallback
from .._memory.statistics import Stats

DeviceLike = torch.device | str | int | None
"""What a user may pass as ``device=``."""


class Device:
    """The interface, and also the Device that leaves everything to torch. With the pool off, it is the only one.

    One Device serves all GPUs, so some methods take an ordinal. On the host that is 0.
    """

    has_pool = False
    """Whether there is pooled memory here."""
    pools_tensors = False
    """Whether tensors can be in it. That also takes some private parts of torch."""

    # Placing storages.

    def new_storage(self, nbytes: int, ordinal: int) -> torch.UntypedStorage | None:
        """A storage over a new block, or None if torch is to allocate."""

    def start_serving(self) -> bool:
        """Has torch's own allocations on this thread take blocks, until `stop_serving`. False if they will not."""
        return False

    def stop_serving(self) -> None: ...

    def storage_over(self, lease: native.Lease) -> torch.UntypedStorage:
        """A storage that keeps the block. Only a Device that pools tensors recognises it afterwards."""
        return torch.frombuffer(lease, dtype=torch.uint8).untyped_storage()

    def lease_of(self, storage: torch.UntypedStorage, /) -> native.Lease | None:
        """None if the storage is not over a block."""

    def contains(self, storage: torch.UntypedStorage) -> bool:
        return self.lease_of(storage) is not None

    def move_in(
        self, item: torch.Tensor | torch.UntypedStorage, owner: Owner | None = None, keep_old_buffer: bool = False
    ) -> native.Lease | None:
        """Puts a storage in a block, in place, unless it is in one. None if it has to stay where it is.

        `owner` is given if that is for a send by a channel. With `keep_old_buffer`, a host storage keeps its former
        memory in the attribute ``_zerolink_old_buffer``.
        """

    def share(self, items: Iterable[torch.Tensor | torch.UntypedStorage]) -> None:
        """`move_in` for many items, at the user's request."""
        for item in items:
            self.move_in(item)

    def was_moved_for(self, owner: Owner, storage: torch.UntypedStorage) -> bool:
        """Whether `move_in` moved this storage along with an earlier one of the owner's message."""
        return False

    def copy_in(self, storage: torch.UntypedStorage) -> native.Lease | None:
        """A new block with a finished copy of the storage, or None."""

    def map(self, lease: native.Lease) -> None:
        """Makes a block of a slab usable in this process."""

    # Sending and receiving.

    def reduce_if_ordinary(self, owner: Owner, tensor: torch.Tensor) -> Reduced | None:
        """A short cut for a GPU tensor. None means "take the long way"."""

    def order_send(self, lease: native.Lease, storage: torch.UntypedStorage, owner: Owner, wait: bool) -> bytes | None:
        """Sees that a receiver reads after the work that is queued on the block. The result is for `receive`."""

    def checksum(self, lease: native.Lease, start: int, end: int) -> int:
        """The CRC-32 of a range of the block. The sender must have called `order_send` with `wait`."""
        raise failures.pool_is_off()

    def receive(self, handle: bytes, promise: bytes | None) -> torch.UntypedStorage:
        raise failures.pool_is_off()

    def reduce_unpooled(self, storage: torch.UntypedStorage) -> Reduced:
        """How to send a storage that `move_in` has left where it is."""
        if storage.device.type == "cpu":
            count_fallback(Fallback.device)
        return torch_reductions.reduce_storage(storage)  # type: ignore[no-any-return]

    # Short cuts for plain host tensors, which the host does in C. None means "take the long way".

    def empty_if_plain(self, size: tuple[object, ...], dtype: torch.dtype) -> torch.Tensor | None: ...

    def stack_if_plain(self, samples: object) -> torch.Tensor | None: ...

    def describe_if_plain(self, tensor: torch.Tensor, pool: int) -> tuple[native.Lease, bytes] | None: ...

    def receive_plain(self, handle: bytes) -> torch.Tensor:
        raise failures.pool_is_off()

    # The calls of the same names in `_sharing/control.py`.

    def configure(self, fields: dict[str, int], ordinal: int) -> None: ...

    def stats(self, ordinal: int) -> Stats:
        return Stats()

    def reserve(self, nbytes: int, ordinal: int) -> None: ...

    def empty_cache(self, ordinal: int | None) -> None:
        """None stands for every device of the pool."""


host = _torch_own = Device()
loaded: dict[str, Device] = {}
"""By name: "cpu", and once they have been used, "cuda" and "pinned"."""
_loaders: dict[str, Callable[[], Device]] = {}


def choose(for_host: Device, **loaders: Callable[[], Device]) -> None:
    """Called once, by the wiring. The other Devices are in a higher layer, and each is loaded at its first use."""
    global host
    host = loaded["cpu"] = for_host
    _loaders.update(loaders)


def named(name: str) -> Device:
    if name in _loaders and name not in loaded:
        loaded[name] = _loaders[name]()
    return loaded.get(name, _torch_own)


def name_of(item: torch.Tensor | torch.UntypedStorage) -> str:
    return "cuda" if item.is_cuda else item.device.type


def of(item: torch.Tensor | torch.UntypedStorage) -> Device:
    return named(name_of(item))


def parse(device: DeviceLike) -> torch.device:
    """The CPU by default. A bare number means that GPU."""
    if device is None:
        return torch.device("cpu")
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def ordinal_of(device: torch.device) -> int:
    """A GPU with no number is this thread's current one."""
    if device.index is not None or device.type != "cuda":
        return device.index or 0
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0
