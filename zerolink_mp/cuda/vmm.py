"""CUDA virtual memory management: device memory that other processes can map.

    size_bytes = vmm.device(0).round_up(1000)
    with vmm.create(0, size_bytes) as allocation, vmm.reserve(0, size_bytes) as reservation:
        mapping = reservation.map(allocation)
        mapping.set_access([0])
        with allocation.export() as descriptor:
            socket.send_fds(peer, [b"slab"], [descriptor.fileno()])

The receiver passes its descriptor to `import_allocation`, and maps the result in the same way. The memory lives until
the last allocation, mapping and descriptor of it is closed, in any process.

Every resource is a context manager, and closing twice is harmless. Garbage collection closes nothing, because it cannot
know whether queued GPU work still uses an address. Any thread may call, and its current device is left as it was.
"""

import functools
import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Self
from uuid import UUID

from .._base import forks
from . import _driver
from ._driver import CudaError, CudaUnavailableError, DriverError

__all__ = [
    "Allocation",
    "CudaError",
    "CudaUnavailableError",
    "Descriptor",
    "Device",
    "DriverError",
    "Mapping",
    "Reservation",
    "create",
    "device",
    "devices",
    "find_device",
    "import_allocation",
    "reserve",
]

_ACCESS_FLAGS = {"none": "PROT_NONE", "read": "PROT_READ", "read_write": "PROT_READWRITE"}


@dataclass(frozen=True)
class Device:
    """A GPU. `ordinal` is its number in this process only; `uuid` names it to others."""

    ordinal: int
    uuid: bytes
    name: str
    total_bytes: int
    granularity_bytes: int
    """Sizes and offsets must be multiples of this. It is 0 without `supports_vmm`."""
    supports_vmm: bool
    supports_export: bool
    supports_stream_memory_ops: bool
    supports_host_register: bool

    def round_up(self, size_bytes: int) -> int:
        """The smallest size that can be allocated and holds `size_bytes`."""
        _require_vmm(self)
        return max(1, -(-size_bytes // self.granularity_bytes)) * self.granularity_bytes

    def free_bytes(self) -> int:
        """The memory that no process is using now. Asking creates this process's context on the device."""
        return int(_driver.call_in(self.ordinal, "cuMemGetInfo")[0])

    def can_access(self, owner: "Device | int") -> bool:
        """Whether this device can be given access to memory on `owner`."""
        peer = _resolve(owner).ordinal
        return peer == self.ordinal or bool(_driver.call("cuDeviceCanAccessPeer", self.ordinal, peer))


def devices() -> tuple[Device, ...]:
    """The visible GPUs. Raises `CudaUnavailableError`, with the reason, if there is none or no driver."""
    _driver.api()
    return _list_devices()


def device(ordinal: int) -> Device:
    """The GPU that torch calls `cuda:<ordinal>`."""
    visible = devices()
    if not 0 <= ordinal < len(visible):
        raise CudaUnavailableError(f"There is no cuda:{ordinal}: {_describe_visible()}. Check CUDA_VISIBLE_DEVICES.")
    return visible[ordinal]


def find_device(uuid: bytes) -> Device:
    """The GPU that another process reported as `Device.uuid`."""
    for candidate in devices():
        if candidate.uuid == uuid:
            return candidate
    raise CudaUnavailableError(
        f"GPU-{UUID(bytes=uuid)} is not visible: {_describe_visible()}. Add it to this process's CUDA_VISIBLE_DEVICES."
    )


class _Resource:
    def __init__(self) -> None:
        self._closed = False
        self._closing = threading.RLock()

    @property
    def closed(self) -> bool:
        return self._closed

    def close(self) -> None:
        """Give the resource back. If the driver refuses, it stays open and closing can be tried again."""
        if _driver.forked():
            # The resource is the parent's, and the lock may have been held by a thread that no longer exists.
            self._closed = True
            return
        with self._closing:
            if self._closed:
                return
            try:
                self._release()
            except DriverError as error:
                if error.code != _driver.DEINITIALIZED:
                    raise
            self._closed = True

    def _release(self) -> None:
        raise NotImplementedError

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError(f"This {type(self).__name__} is closed. Use it before close(), or inside its with block.")

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} objects mean nothing in another process. "
            "Send the descriptor from Allocation.export() over a Unix socket."
        )


class Descriptor(_Resource):
    """An exported allocation, from `Allocation.export`. A child process closes it, or it would keep the memory."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        self._fd = fd
        _open_descriptors.add(self)
        os.set_inheritable(fd, False)

    def fileno(self) -> int:
        self._require_open()
        return self._fd

    def _release(self) -> None:
        _open_descriptors.discard(self)
        os.close(self._fd)


class Allocation(_Resource):
    """Physical memory with no address, from `create` or `import_allocation`. Its mappings outlive it."""

    def __init__(self, handle: Any, device: Device, size_bytes: int) -> None:
        super().__init__()
        self._handle = handle
        self.device = device
        self.size_bytes = size_bytes

    def export(self) -> Descriptor:
        """A new file descriptor that keeps the memory alive, and that any process can import."""
        self._require_open()
        with _driver.context(self.device.ordinal):
            fd = _driver.call("cuMemExportToShareableHandle", self._handle, _driver.fd_handle_type(), 0)
            return Descriptor(int(fd))

    def _release(self) -> None:
        _driver.call_in(self.device.ordinal, "cuMemRelease", self._handle)


class Reservation(_Resource):
    """A range of device addresses, from `reserve`. Closing it unmaps whatever is still mapped there."""

    def __init__(self, address: int, device: Device, size_bytes: int) -> None:
        super().__init__()
        self._mappings: set[Mapping] = set()
        self.address = address
        self.device = device
        self.size_bytes = size_bytes

    def map(self, allocation: Allocation, offset_bytes: int = 0) -> "Mapping":
        """Map the whole of `allocation` at an offset. No device can use it before `Mapping.set_access`."""
        self._require_open()
        allocation._require_open()
        size_bytes, granularity = allocation.size_bytes, allocation.device.granularity_bytes
        if offset_bytes % granularity or not 0 <= offset_bytes <= self.size_bytes - size_bytes:
            raise ValueError(
                f"Cannot map {size_bytes} bytes at offset {offset_bytes} of a {self.size_bytes}-byte reservation. "
                f"The allocation must fit, at a multiple of {granularity}."
            )
        address = self.address + offset_bytes
        for other in tuple(self._mappings):
            if address < other.address + other.size_bytes and other.address < address + size_bytes:
                raise ValueError(
                    f"Cannot map at offset {offset_bytes}: it overlaps the mapping at offset "
                    f"{other.address - self.address}. Close that one first."
                )
        with _driver.context(allocation.device.ordinal):
            _driver.call("cuMemMap", address, size_bytes, 0, allocation._handle, 0)
            mapping = Mapping(self, address, allocation.device, size_bytes)
            self._mappings.add(mapping)
        return mapping

    def _release(self) -> None:
        for mapping in tuple(self._mappings):
            mapping.close()
        _driver.call_in(self.device.ordinal, "cuMemAddressFree", self.address, self.size_bytes)


class Mapping(_Resource):
    """An allocation at an address, from `Reservation.map`. Closing unmaps it, and does not wait for GPU work."""

    def __init__(self, reservation: Reservation, address: int, device: Device, size_bytes: int) -> None:
        super().__init__()
        self._reservation = reservation
        self.address = address
        self.device = device
        self.size_bytes = size_bytes

    def set_access(
        self, devices: Iterable[Device | int], access: Literal["read_write", "read", "none"] = "read_write"
    ) -> None:
        """Set what `devices` may do with this mapping. Other devices keep the access that they had."""
        self._require_open()
        if access not in _ACCESS_FLAGS:
            raise ValueError(f"Unknown access {access!r}. Use one of: {', '.join(_ACCESS_FLAGS)}.")
        api = _driver.api()
        grants = []
        for accessor in map(_resolve, devices):
            if not accessor.can_access(self.device):
                raise CudaError(
                    f"cuda:{accessor.ordinal} has no peer access to memory on cuda:{self.device.ordinal}. "
                    "Copy between them through host memory."
                )
            grant = api.CUmemAccessDesc()
            grant.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            grant.location.id = accessor.ordinal
            grant.flags = getattr(api.CUmemAccess_flags, f"CU_MEM_ACCESS_FLAGS_{_ACCESS_FLAGS[access]}")
            grants.append(grant)
        if grants:
            _driver.call_in(self.device.ordinal, "cuMemSetAccess", self.address, self.size_bytes, grants, len(grants))

    def _release(self) -> None:
        _driver.call_in(self.device.ordinal, "cuMemUnmap", self.address, self.size_bytes)
        self._reservation._mappings.discard(self)


def create(device: Device | int, size_bytes: int) -> Allocation:
    """Allocate uninitialised memory on `device`. It can be exported if the device `supports_export`."""
    owner = _resolve_for_size(device, size_bytes)
    properties = _driver.allocation_properties(owner.ordinal, owner.supports_export)
    return Allocation(_driver.call_in(owner.ordinal, "cuMemCreate", size_bytes, properties, 0), owner, size_bytes)


def import_allocation(device: Device | int, fd: Descriptor | int, size_bytes: int) -> Allocation:
    """Import memory that was exported from `device`. The caller keeps `fd`, and may close it at once.

    The driver cannot tell an allocation's size, so the exporter must send it along with the device's UUID. A `device`
    that is given as a number is checked against the driver's. One from `find_device` is not, because the driver does
    not promise to number imported memory as this process does.
    """
    owner = _resolve_for_size(device, size_bytes)
    number = fd if isinstance(fd, int) else fd.fileno()
    with _driver.context(owner.ordinal):
        handle = _driver.call("cuMemImportFromShareableHandle", number, _driver.fd_handle_type())
        try:
            if not isinstance(device, Device):
                _check_ordinal(handle, owner.ordinal)
        except BaseException:
            _driver.call("cuMemRelease", handle)
            raise
        return Allocation(handle, owner, size_bytes)


def reserve(device: Device | int, size_bytes: int) -> Reservation:
    """Reserve addresses, aligned for `device`. This uses no device memory."""
    owner = _resolve_for_size(device, size_bytes)
    address = _driver.call_in(owner.ordinal, "cuMemAddressReserve", size_bytes, owner.granularity_bytes, 0, 0)
    return Reservation(int(address), owner, size_bytes)


def _check_ordinal(handle: Any, ordinal: int) -> None:
    if (actual := _driver.call("cuMemGetAllocationPropertiesFromHandle", handle).location.id) != ordinal:
        raise ValueError(
            f"The descriptor is of memory on cuda:{actual}, not cuda:{ordinal}. "
            "Device numbers differ between processes: send Device.uuid and use find_device()."
        )


@functools.cache
def _list_devices() -> tuple[Device, ...]:
    return tuple(_query_device(ordinal) for ordinal in range(_driver.call("cuDeviceGetCount")))


def _query_device(ordinal: int) -> Device:
    api = _driver.api()
    handle, has = _driver.call("cuDeviceGet", ordinal), functools.partial(_driver.has, ordinal)
    supports_vmm = has("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED")
    supports_export = supports_vmm and has("HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED")
    granularity_bytes = 0
    if supports_vmm:
        granularity_bytes = _driver.call(
            "cuMemGetAllocationGranularity",
            _driver.allocation_properties(ordinal, supports_export),
            api.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM,
        )
    return Device(
        ordinal=ordinal,
        uuid=bytes(_driver.call("cuDeviceGetUuid", handle).bytes),
        name=_driver.call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode(errors="replace"),
        total_bytes=_driver.call("cuDeviceTotalMem", handle),
        granularity_bytes=granularity_bytes,
        supports_vmm=supports_vmm,
        supports_export=supports_export,
        supports_stream_memory_ops=has("CAN_USE_64_BIT_STREAM_MEM_OPS"),
        supports_host_register=has("HOST_REGISTER_SUPPORTED"),
    )


def _describe_visible() -> str:
    return "this process sees " + ", ".join(f"cuda:{d.ordinal} (GPU-{UUID(bytes=d.uuid)})" for d in devices())


def _resolve(given: Device | int) -> Device:
    # A Device may have been pickled in a process that numbers its GPUs differently.
    return find_device(given.uuid) if isinstance(given, Device) else device(given)


def _require_vmm(owner: Device) -> None:
    if not owner.supports_vmm:
        raise CudaUnavailableError(
            f"cuda:{owner.ordinal} ({owner.name}) does not support virtual memory management. "
            "Use another GPU or a newer driver."
        )


def _resolve_for_size(given: Device | int, size_bytes: int) -> Device:
    owner = _resolve(given)
    if size_bytes != owner.round_up(size_bytes):
        raise ValueError(
            f"{size_bytes} bytes is not a positive multiple of cuda:{owner.ordinal}'s granularity, "
            f"{owner.granularity_bytes}. Use Device.round_up()."
        )
    return owner


@forks.in_child
def _close_inherited_descriptors() -> None:
    for descriptor in tuple(_open_descriptors):
        descriptor._closed = True
        descriptor._release()


_open_descriptors: set[Descriptor] = set()
