"""Tensors over the pool: moving them in, reducing them for a pickle, and rebuilding them."""

from .._memory import ENABLED
from . import addresses, patches, pickling, pinned, placement

if ENABLED:
    placement.install()
    patches.install()
    addresses.install()
    pinned.install()
    pickling.install()
