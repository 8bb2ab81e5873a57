"""CUDA tensors in pooled device memory. Importing this package makes no CUDA call."""

from . import vmm
from ._group import DeviceGroup
from ._segments import use_pool
from ._torch import record_stream

__all__ = ["DeviceGroup", "record_stream", "use_pool", "vmm"]
