"""Several GPUs in one process."""

from collections.abc import Iterable, Sequence

import torch

from .._base.extension import native
from .._memory import home, slabs
from .._memory.fallbacks import Fallback, count_fallback
from .._tensors import addresses, creation
from .._tensors.devices import named
from . import _gpus, _mappings, _pinning, _streams, _torch, vmm

DeviceLike = torch.device | str | int


def copy_between(target: int, to: int, source: int, origin: int, nbytes: int, direct: bool) -> None:
    """Copies from the address `source` on GPU `origin` to `target` on GPU `to`, in order on both current streams.

    Without `direct`, the bytes pass through pinned host memory.
    """
    sending, receiving = _streams.current(origin), _streams.current(to)
    if direct:
        _streams.join(sending, [receiving])
        _streams.copy_to_peer(target, to, source, nbytes, sending)
        _streams.join(receiving, [sending])
        return
    count_fallback(Fallback.cuda_through_host)
    lease = slabs.allocate_pinned(home(), nbytes)
    _pinning.pin(lease)
    staging = native.storage_over(lease)  # once this is dropped, its block is not reused until both copies are done
    _streams.copy(staging.data_ptr(), source, nbytes, sending)
    _streams.join(receiving, [sending])
    _streams.copy(target, staging.data_ptr(), nbytes, receiving)


class DeviceGroup:
    """GPUs that work together. Each can reach the others' slabs wherever the hardware has peer access."""

    def __init__(self, devices: Iterable[DeviceLike]) -> None:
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

    def _ordinal_in_group(self, device: DeviceLike) -> int:
        if (ordinal := _torch.ordinal_of(device)) not in self._ordinals:
            raise ValueError(f"cuda:{ordinal} is not in {self!r}. Make a group that includes it.")
        return ordinal

    def has_peer_access(self, device: DeviceLike, owner: DeviceLike) -> bool:
        """Whether `device` can reach memory on `owner`."""
        return vmm.device(self._ordinal_in_group(device)).can_access(self._ordinal_in_group(owner))

    def emptiest(self) -> torch.device:
        """The GPU on which the pool has most room: free memory and free parts of slabs, within its limit."""
        return torch.device("cuda", max(self._ordinals, key=_room_bytes))

    def empty(
        self, *size: int | Sequence[int], dtype: torch.dtype | None = None, device: DeviceLike | None = None
    ) -> torch.Tensor:
        """As ``zerolink_mp.empty``, on the named GPU or else on the emptiest."""
        where = self.emptiest() if device is None else torch.device("cuda", self._ordinal_in_group(device))
        return creation.allocate(torch.empty(*size, dtype=dtype, device="meta"), where)  # type: ignore[arg-type]

    def move(self, tensor: torch.Tensor, device: DeviceLike) -> torch.Tensor:
        """A pooled copy on another GPU, outside autograd; or the tensor itself, if it is there already.

        The copy goes peer to peer, or else through pinned memory. The host does not wait: it is ordered on the current
        streams of both GPUs.
        """
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"move() takes a tensor, not {type(tensor).__name__}")
        origin, to = self._ordinal_in_group(tensor.device), self._ordinal_in_group(device)
        if origin == to:
            return tensor
        _streams.refuse_capture("move a tensor", [_streams.current(origin), _streams.current(to)])
        source = tensor.detach().resolve_conj().resolve_neg()
        target = creation.allocate(creation.template_like(source), torch.device("cuda", to))
        if not target.numel() or (lease := named("cuda").lease_of(target.untyped_storage())) is None:
            return target.copy_(source)
        if source.stride() != target.stride():
            source = torch.empty_like(source).copy_(source)
        if (held := native.lease_of(source.untyped_storage())) is not None:
            _streams.join(_streams.current(origin), tuple(held.streams))
        with addresses.gate:
            direct = _mappings.locate(lease).grant(origin)
        copy_between(target.data_ptr(), to, source.data_ptr(), origin, target.nbytes, direct)
        return target


def _room_bytes(ordinal: int) -> int:
    free_bytes = vmm.device(ordinal).free_bytes()
    if not named("cuda").has_pool:
        return free_bytes
    record = slabs.record(home(), _gpus.number_of(ordinal))
    return int(min(free_bytes + record.resident_bytes, record.limit_bytes) - record.live_bytes)
