"""How much memory the pool holds for what is in use, after a long churn of mixed sizes."""

import math
import random
from pathlib import Path

import torch

from .payloads import PAGE_BYTES
from .timing import Effort, Figures
from .transports import Zerolink

_SMALLEST_BYTES = 1 << 10
_LARGEST_BYTES = 24 << 20
_LIVE_TENSORS = 128


def _memfd_bytes() -> int:
    """The pool's memory as the kernel counts it. Unlike ``stats()``, that includes the pool's own records."""
    # The listing includes its own descriptor, which is closed by the time that it is looked at.
    links = [link for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]
    files = [link.stat() for link in links if str(link.readlink()).startswith("/memfd:")]
    held_bytes = sum({file.st_ino: file.st_blocks * 512 for file in files}.values())
    if not held_bytes:
        raise RuntimeError("this kernel does not report a memfd's memory: use --rows to leave out fragmentation")
    return held_bytes


def churn(transport: Zerolink, effort: Effort) -> Figures:
    """Replace tensors at random, with sizes spread evenly on a log scale.

    The power-of-two figure is the least that such an allocator could reserve for the same tensors: each size
    rounded up, with no free block and no records. The pool's figure includes both.
    """
    allocate = transport.shared_allocator()
    generator = random.Random(0)

    def new_tensor() -> torch.Tensor:
        tensor = allocate(round(math.exp(generator.uniform(math.log(_SMALLEST_BYTES), math.log(_LARGEST_BYTES)))))
        # A page that was never written takes no memory, which would flatter the pool.
        tensor[::PAGE_BYTES] = tensor[-1] = 1
        return tensor

    live = [new_tensor() for _ in range(_LIVE_TENSORS)]
    transport.audit_tensors(live)
    for _ in range(1_000 if effort.quick else 20_000):
        live[generator.randrange(_LIVE_TENSORS)] = new_tensor()
    transport.mp.empty_cache()

    sizes = [tensor.nbytes for tensor in live]
    return {
        "pool": _memfd_bytes() / sum(sizes),
        "power_of_two": sum(1 << (size - 1).bit_length() for size in sizes) / sum(sizes),
    }
