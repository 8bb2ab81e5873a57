"""The kernels that the races use. The stand-ins run none, so there each is a copy or a wait with the same timing.

Everything here is queued on the current stream, and the host does not wait.
"""

import contextlib
import ctypes
import os
import threading
import time

import torch
from support import PATIENCE_S

from zerolink_mp.cuda import _driver

ON_HARDWARE = os.environ.get("ZEROLINK_TEST_CUDA") == "gpu"
_CYCLES_PER_SECOND = 2e9
# Far longer than anything that a test does meanwhile. A real kernel cannot be cut short, so there it is only long.
_STALL_SECONDS = 5 if ON_HARDWARE else PATIENCE_S

_busy_until = {}


def spin(seconds=0.01):
    """Keeps the stream busy. On the stand-ins, calling the result ends that early."""
    if ON_HARDWARE:
        torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))
        return lambda: None
    if torch.cuda.is_current_stream_capturing():
        return lambda: None
    word = ctypes.c_uint32.from_address(address := int(_driver.call_in(0, "cuMemHostAlloc", 4, 0)))
    stream, now = torch.cuda.current_stream().cuda_stream, time.monotonic()
    _busy_until[stream] = max(now, _busy_until.get(stream, now)) + seconds
    _driver.call_in(0, "cuStreamWaitValue32", stream, address, 1, 0)
    timer = threading.Timer(_busy_until[stream] - now, setattr, [word, "value", 1])
    timer.daemon = True
    timer.start()
    return lambda: setattr(word, "value", 1)


def stall():
    return spin(_STALL_SECONDS)


@contextlib.contextmanager
def stalled(stream):
    """Keeps a stream busy for the whole of a with block, and fails if anything in the block waited for it."""
    with torch.cuda.stream(stream):
        end = stall()
        (over := torch.cuda.Event()).record()
    try:
        yield
        assert not over.query(), "the host waited for a stream that it had no reason to wait for"
    finally:
        end()


def fill(tensor, value):
    if ON_HARDWARE:
        return tensor.fill_(value)
    return tensor.copy_(torch.full(tensor.shape, value, dtype=tensor.dtype), non_blocking=True)


def extremes(tensor):
    """The least and the greatest value, on the GPU. The stand-ins take the first and the last."""
    if ON_HARDWARE:
        return torch.stack(tensor.aminmax())
    flat, result = tensor.view(-1), tensor.new_empty(2)
    result[:1].copy_(flat[:1])
    result[1:].copy_(flat[-1:])
    return result


def copy(target, source):
    return torch.mul(source, 1, out=target) if ON_HARDWARE else target.copy_(source)


def load():
    """Runs each kernel once. A kernel is loaded at its first launch, which may wait for the whole GPU."""
    scratch = torch.empty(2, 1 << 20, dtype=torch.int32, device="cuda")
    spin(0.001)
    extremes(copy(scratch[0], fill(scratch[1], 0)))
    torch.cuda.synchronize()
