"""Fences: events behind all the streams of a GPU, including those of NCCL and of other libraries.

A fence invalidates any graph capture that is under way, and the driver cannot say whether there is one. So none is
placed during a capture that can be seen: one of torch's, on a blocking stream, or on a stream that the caller names.
ZEROLINK_CUDA_RELEASE=calls protects the others, by placing fences only inside the program's own calls of this package.
"""

import functools
import os
import time
from collections.abc import Iterable

from .._base.log import warn_once
from .._tensors import addresses
from . import _driver, _streams
from ._streams import Mark, Stream

_FIRST_DRIVER = 12050
_CAPTURE_UNSUPPORTED = 900
_CHOICES = ("background", "calls")
_SPIN_SECONDS = 0.0003
_POLL_SECONDS = 0.002

_PATIENCE_SECONDS = 1.0
_SHORT_PATIENCE_SECONDS = 0.002
_has_run_out_of_patience = False
_has_broken_a_capture = False


def require_driver() -> None:
    if _driver.call("cuDriverGetVersion") < _FIRST_DRIVER:
        raise _driver.CudaUnavailableError(
            "This NVIDIA driver cannot tell when all streams have finished with a block. Install one for CUDA 12.5 or "
            "later."
        )


@functools.cache
def _setting() -> str:
    chosen = os.environ.get("ZEROLINK_CUDA_RELEASE", "").strip().lower() or _CHOICES[0]
    if chosen not in _CHOICES:
        raise ValueError(f"ZEROLINK_CUDA_RELEASE must be one of {', '.join(_CHOICES)}, not {chosen!r}")
    return chosen


def allowed_in_background() -> bool:
    """Whether a thread that the program does not control may place a fence."""
    return _setting() == "background" and not _has_broken_a_capture


def place(ordinals: Iterable[int], suspects: Iterable[Stream] = ()) -> list[Mark] | None:
    """A fence on each GPU. None if a graph is being captured: by torch, on this thread's stream, or on a suspect."""
    global _has_broken_a_capture
    suspects, ordinals = set(suspects), list(ordinals)
    for ordinal in ordinals:
        suspects.update(((ordinal, 0), _streams.current(ordinal)))
    with addresses.gate:
        if any(map(_streams.is_capturing, suspects | addresses.capture_streams)):
            return None
        try:
            return [Mark(ordinal, _streams.EVERY) for ordinal in ordinals]
        except _driver.DriverError as error:
            if error.code != _CAPTURE_UNSUPPORTED:
                raise
    _has_broken_a_capture = True
    warn_once(
        "has invalidated a CUDA graph that another library was capturing",
        "it had to ask whether any stream still uses a tensor, which CUDA forbids during a capture. Capture again: "
        "this process now asks only inside your calls of zerolink_mp. Set ZEROLINK_CUDA_RELEASE=calls to have that "
        "from the start, and make no such call during a capture.",
    )
    return None


def _pass_within(fences: list[Mark], seconds: float) -> bool:
    started = time.monotonic()
    with _streams.relaxed():
        while True:
            waited = time.monotonic() - started  # read first, since this thread may lose its turn after it has asked
            if (have_passed := all(fence.has_passed() for fence in fences)) or waited > seconds:
                return have_passed
            if waited > _SPIN_SECONDS:
                time.sleep(min(waited / 8, _POLL_SECONDS))


def passes_soon(fences: list[Mark]) -> bool:
    """Gives other streams a limited time to finish, since their work may be waiting for the message in hand.

    A program that once has such work is likely to have it at every step, so from then on the time is much shorter.
    """
    global _has_run_out_of_patience
    if _pass_within(fences, _SHORT_PATIENCE_SECONDS if _has_run_out_of_patience else _PATIENCE_SECONDS):
        return True
    _has_run_out_of_patience = True
    return False


def wait_for_another_thread(ordinal: int, streams: set[Stream]) -> bool:
    """Waits for captures to end, and for these streams. False if the GPU's other streams did not then finish soon.

    It is for a thread that sends on behalf of another, which may begin a capture at any moment, and use any stream.
    """
    while True:
        with addresses.gate:
            if not any(map(_streams.is_capturing, streams | addresses.capture_streams)):
                fences = place([ordinal]) if allowed_in_background() else []
                if fences is not None:
                    marks = [Mark(*stream) for stream in _streams.busy(streams)]
                    break
        time.sleep(_POLL_SECONDS)
    with _streams.relaxed():
        for mark in marks:
            mark.synchronise()
    return passes_soon(fences)


def all_gpus_are_idle() -> bool:
    """Whether a call that waits for whole GPUs, as ``cudaFree`` does, would find nothing to wait for."""
    fences = place(_streams.active_ordinals())
    return fences is not None and _pass_within(fences, _SHORT_PATIENCE_SECONDS)
