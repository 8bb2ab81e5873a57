"""Several GPUs in one process."""

from collections.abc import Iterable, Sequence

import torch

from .._memory import ENABLED, home, native, slabs
from .._memory.statistics import Fallback, count_fallback
from .._sharing import empty, empty_like
from .._tensors import addresses
from . import _gpus, _mappings, _pinning, _streams, _torch, vmm

Device = torch.device | str | int


def copy_between(target: int, to: int, source: int, origin: int, nbytes: int, direct: bool) -> None:
    """Copies from one GPU's address to another's, in the order of the current streams of both."""
    sending, receiving = _streams.current(origin), _streams.current(to)
    if direct:
        _streams.join(sending, [receiving])
        _streams.copy_to_peer(target, to, source, nbytes, sending)
        _streams.join(receiving, [sending])
        return
    count_fallback(Fallback.cuda_through_host)
    lease = slabs.allocate_pinned(home(), nbytes)
    _pinning.pin(lease)
    staging = native.storage_over(lease)  # its end waits for both copies
    _streams.copy(staging.data_ptr(), source, nbytes, sending)
    _streams.join(receiving, [sending])
    _streams.copy(target, staging.data_ptr(), nbytes, receiving)


class DeviceGroup:
    """GPUs that work together. Each can reach the others' slabs wherever the hardware has peer access."""

    def __init__(self, devices: Iterable[Device]) -> None:
        if isinstance(devices, str | int | torch.device):
            raise TypeError(f"DeviceGroup takes a list of devices, such as [{devices!r}], not a single one")
        self._ordinals = [vmm.device(_torch.ordinal_of(device)).ordinal for device in devices]
        if not self._ordinals or len(set(self._ordinals)) < len(self._ordinals):
            raise ValueError(f"DeviceGroup takes one or more different GPUs, not {self._ordinals}")
        with addresses.gate:
            for mapped in _mappings.on_gpus():
                for ordinal in self._ordinals if mapped.ordinal in self._ordinals else ():
                    mapped.grant(ordinal)

    def __repr__(self) -> str:
        return f"DeviceGroup({self._ordinals})"

    @property
    def devices(self) -> tuple[torch.device, ...]:
        return tuple(torch.device("cuda", ordinal) for ordinal in self._ordinals)

    def _member(self, device: Device) -> int:
        if (ordinal := _torch.ordinal_of(device)) not in self._ordinals:
            raise ValueError(f"cuda:{ordinal} is not in {self!r}. Make a group that includes it.")
        return ordinal

    def has_peer_access(self, device: Device, owner: Device) -> bool:
        """Whether `device` can reach memory on `owner`."""
        return vmm.device(self._member(device)).can_access(self._member(owner))

    def emptiest(self) -> torch.device:
        """The GPU on which the pool has most room: free memory and free parts of slabs, within its limit."""
        return torch.device("cuda", max(self._ordinals, key=_room_bytes))

    def empty(
        self, *size: int | Sequence[int], dtype: torch.dtype | None = None, device: Device | None = None
    ) -> torch.Tensor:
        """As ``zerolink_mp.empty``, on the named GPU or else on the emptiest."""
        return empty(*size, dtype=dtype, device=self.emptiest() if device is None else f"cuda:{self._member(device)}")

    def move(self, tensor: torch.Tensor, device: Device) -> torch.Tensor:
        """A pooled copy on another GPU, outside autograd; or the tensor itself, if it is there already.

        The copy goes peer to peer, or else through pinned memory. The host does not wait: it is ordered on the current
        streams of both GPUs.
        """
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"move() takes a tensor, not {type(tensor).__name__}")
        origin, to = self._member(tensor.device), self._member(device)
        if origin == to:
            return tensor
        _streams.refuse_capture("move a tensor", [_streams.current(origin), _streams.current(to)])
        source = tensor.detach().resolve_conj().resolve_neg()
        target = empty_like(source, device=f"cuda:{to}")
        if not target.numel() or not ENABLED or (lease := native.lease_of(target.untyped_storage())) is None:
            return target.copy_(source)
        if source.stride() != target.stride():
            source = torch.empty_like(source).copy_(source)
        if (held := native.lease_of(source.untyped_storage())) is not None:
            _streams.join(_streams.current(origin), _streams.named(held.streams))
            held.streams.add(_streams.current(origin))
        with addresses.gate:
            direct = _mappings.locate(lease).grant(origin)
        lease.streams.add(_streams.current(origin))
        copy_between(target.data_ptr(), to, source.data_ptr(), origin, target.nbytes, direct)
        return target


def _room_bytes(ordinal: int) -> int:
    free_bytes = vmm.device(ordinal).free_bytes()
    if not ENABLED:
        return free_bytes
    record = slabs.record(home(), _gpus.number_of(ordinal))
    return int(min(free_bytes + record.resident_bytes, record.limit_bytes) - record.live_bytes)
