"""The CUDA driver, loaded on first need: checked calls, their errors, and primary contexts."""

import functools
import importlib
from typing import Any

import torch

from .._base import forks

OUT_OF_MEMORY = 2
DEINITIALIZED = 4
NOT_READY = 600
_RDMA_FEATURES = ("GPU_DIRECT_RDMA_SUPPORTED", "GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED")

_USE_SPAWN = "CUDA does not survive a fork: use the 'spawn' or 'forkserver' start method, or fork before any CUDA call."
_END_CAPTURE = "A CUDA graph is being captured. Do this before the capture begins or after it ends."
_RESTART = "Earlier GPU work failed and the context is lost. Restart with CUDA_LAUNCH_BLOCKING=1 to find that work."
_UPDATE_DRIVER = "Install an NVIDIA driver that supports this CUDA version, and check that nvidia-smi works."
_REMEDIES = {
    1: "Check that sizes and addresses are multiples of the device's granularity and describe whole allocations.",
    2: "Free GPU memory, for example with torch.cuda.empty_cache(), or ask for less.",
    3: f"The driver is not initialised in this process. {_USE_SPAWN}",
    4: "The driver is shutting down. Release CUDA resources before the process exits.",
    34: "The libcuda.so.1 that was found is the toolkit's stub. Take its folder out of LD_LIBRARY_PATH.",
    35: _UPDATE_DRIVER,
    46: "The GPU is busy or in exclusive mode. Check its compute mode with nvidia-smi.",
    100: "No GPU is visible. Check CUDA_VISIBLE_DEVICES and, in a container, that it was given a GPU.",
    101: "This process cannot use that GPU. Check the device number and CUDA_VISIBLE_DEVICES.",
    201: "No usable CUDA context is current on this thread. Do not reset a device whose memory is in use.",
    217: "These GPUs have no peer access. Copy between them through host memory.",
    304: "A system call failed. Check that the descriptor is open, and the limit on open files (ulimit -n).",
    400: "The stream, event or handle was destroyed, or belongs to another device.",
    700: _RESTART,
    710: _RESTART,
    712: "That host memory is pinned already. Unregister it first.",
    713: "That host memory is not pinned. Unregister it once, by the address that it was registered with.",
    719: _RESTART,
    800: "The system forbids this. Check the container's device permissions and the MIG configuration.",
    801: "This GPU, driver or platform lacks the feature. zerolink_mp.cuda.vmm.devices() shows what each GPU has.",
    803: _UPDATE_DRIVER,
    900: _END_CAPTURE,
    901: "An earlier error invalidated the CUDA graph capture. End it and capture again.",
    906: _END_CAPTURE,
}
_DEFAULT_REMEDY = "Look the code up under CUresult in the CUDA driver API, and check the GPU with nvidia-smi."


class CudaError(RuntimeError):
    """CUDA could not do what was asked."""


class CudaUnavailableError(CudaError):
    """This process cannot use CUDA, or the device in question, at all."""


class DriverError(CudaError):
    """The driver function `call` returned `code`, whose name is `code_name`."""

    def __init__(self, call: str, code: int, code_name: str) -> None:
        super().__init__(call, code, code_name)
        self.call = call
        self.code = code
        self.code_name = code_name

    def __str__(self) -> str:
        return f"{self.call} failed with {self.code_name} ({self.code}). {_REMEDIES.get(self.code, _DEFAULT_REMEDY)}"


# These have no lock, which a fork could inherit while it is locked. Threads that race only call cuInit twice, which
# is allowed.
_bindings: Any = None
_forked = False


def api() -> Any:
    """Return `cuda.bindings.driver`, initialised, or raise `CudaUnavailableError` with the reason."""
    global _bindings
    if _forked:
        raise CudaUnavailableError(f"This process was forked from one that had used CUDA. {_USE_SPAWN}")
    if _bindings is None:
        _bindings = _load()
    return _bindings


def _load() -> Any:
    if torch.version.hip:
        raise CudaUnavailableError(
            f"torch {torch.__version__} is a ROCm build, and slabs need NVIDIA's GPUs. Its GPU tensors go by torch's "
            "own sharing, and host tensors still use the pool. There is nothing to install."
        )
    try:
        bindings = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise CudaUnavailableError(
            f"The CUDA bindings cannot be imported ({error}). Install them with: pip install 'cuda-python>=12.9.4,<14'"
        ) from error
    try:
        (status,) = bindings.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise CudaUnavailableError(f"The NVIDIA driver, libcuda.so.1, cannot be loaded. {_UPDATE_DRIVER}") from error
    if status:
        failure = DriverError("cuInit", int(status), status.name)
        raise CudaUnavailableError(str(failure)) from failure
    return bindings


def forked() -> bool:
    """Whether an ancestor loaded the driver and then forked, so that this process must make no driver call."""
    return _forked


def call(name: str, *arguments: Any) -> Any:
    """Call a driver function and return its outputs: None, the only one, or a tuple of several."""
    try:
        result = getattr(api(), name)(*arguments)
    except CudaError:
        raise
    except RuntimeError as error:
        raise CudaUnavailableError(f"The NVIDIA driver does not provide {name} ({error}). {_UPDATE_DRIVER}") from error
    if result[0]:
        raise DriverError(name, int(result[0]), result[0].name)
    return result[1] if len(result) == 2 else result[1:] or None


def is_done(name: str, handle: Any) -> bool:
    """Call `cuEventQuery` or `cuStreamQuery`, for which "not ready" is an answer and not an error."""
    try:
        call(name, handle)
    except DriverError as error:
        if error.code != NOT_READY:
            raise
        return False
    return True


@functools.cache
def primary_context(ordinal: int) -> Any:
    """The context that torch uses on a device. It is never released, since a tensor may need it until exit."""
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))


class context:  # a send enters this many times, and a class is quicker than a generator
    """Make a device's primary context current, then restore the thread's own: torch's current device follows it."""

    def __init__(self, ordinal: int) -> None:
        self._wanted, self._is_pushed = primary_context(ordinal), False

    def __enter__(self) -> None:
        if call("cuCtxGetCurrent") != self._wanted:
            call("cuCtxPushCurrent", self._wanted)
            self._is_pushed = True

    def __exit__(self, *exception: object) -> None:
        if self._is_pushed:
            call("cuCtxPopCurrent")


def call_in(ordinal: int, name: str, *arguments: Any) -> Any:
    """As `call`, with a device's primary context current."""
    with context(ordinal):
        return call(name, *arguments)


def has(ordinal: int, feature: str) -> bool:
    attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{feature}")
    return bool(call("cuDeviceGetAttribute", attribute, call("cuDeviceGet", ordinal)))


def fd_handle_type() -> Any:
    return api().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def allocation_properties(ordinal: int, exportable: bool) -> Any:
    bindings = api()
    properties = bindings.CUmemAllocationProp()
    properties.type = bindings.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = bindings.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    if exportable:
        properties.requestedHandleTypes = fd_handle_type()
    # A network card can register any memory from cudaMalloc, but ours only if it was made with this flag.
    # Without RDMA the flag is of no use, and a driver may refuse it.
    properties.allocFlags.gpuDirectRDMACapable = all(has(ordinal, feature) for feature in _RDMA_FEATURES)
    return properties


@forks.in_child
def _note_fork() -> None:
    global _forked
    _forked = _bindings is not None
