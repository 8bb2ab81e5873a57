"""The checks of the CUDA driver. All but `driver` make a CUDA context on each GPU."""

import os
from collections.abc import Callable

import torch

from ...cuda import _driver, _trials, vmm
from .trial import Finding, Status


def driver() -> Finding:
    try:
        gpus, version = vmm.devices(), _driver.call("cuDriverGetVersion")
    except vmm.CudaError as error:
        # A CudaError's text ends with its remedy, so these findings need none of their own.
        if torch.version.hip:
            return Finding(Status.FALLBACK, str(error))
        if torch.cuda.is_available():
            return Finding(Status.FALLBACK, f"Torch has a GPU, but CUDA tensors go torch's own way. {error}")
        if os.path.exists("/dev/nvidiactl"):
            return Finding(Status.WARNING, f"This machine has an NVIDIA device that cannot be used. {error}")
        return Finding(Status.ABSENT, f"Only CUDA tensors need this. {error}")
    names = ", ".join(f"cuda:{gpu.ordinal} is {gpu.name}" for gpu in gpus)
    detail = f"The driver offers CUDA {version // 1000}.{version % 1000 // 10}: {names}."
    if torch.version.cuda is None:
        return Finding(Status.WARNING, f"{detail} This build of torch has no CUDA.", "Install one that has.")
    return Finding(Status.OK, detail)


def _on_each_gpu(trial: Callable[[int], None], success: str, consequence: str, remedy: str) -> Finding:
    try:
        gpus = vmm.devices()
    except vmm.CudaError:
        return Finding(Status.ABSENT, "Not tried: no GPU can be reached.")
    failures = []
    for gpu in gpus:
        try:
            trial(gpu.ordinal)
        except (vmm.CudaError, OSError) as error:
            name = f"cuda:{gpu.ordinal}"
            failures.append(str(error) if str(error).startswith(name) else f"{name}: {error}")
    if failures:
        return Finding(Status.FALLBACK, " ".join([consequence, *failures]), remedy)
    return Finding(Status.OK, f"{success} on {', '.join(f'cuda:{gpu.ordinal}' for gpu in gpus)}.")


def vmm_export_and_import() -> Finding:
    return _on_each_gpu(
        _trials.sharing,
        "Exported a slab, imported it and read it back",
        "CUDA tensors go torch's own way.",
        "Update the driver. ZEROLINK_CUDA=torch makes the fallback silent.",
    )


def stream_counters() -> Finding:
    return _on_each_gpu(
        _trials.counters,
        "A stream wrote a counter in shared memory and waited for it",
        "With ZEROLINK_CUDA=vmm the host still waits for each tensor.",
        "Update the driver, or use ZEROLINK_CUDA=sync.",
    )


def pinning() -> Finding:
    return _on_each_gpu(
        _trials.pinning,
        "Pinned a page of shared memory",
        "Batches cannot be born pinned, so torch copies them once more.",
        "Raise ulimit -l (in Docker, --ulimit memlock=-1), or update the driver.",
    )
