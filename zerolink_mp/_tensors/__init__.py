"""Tensors over the pool: moving them in, reducing them for a pickle, and rebuilding them."""

from .._memory import ENABLED
from . import patches, pickling, placement

if ENABLED:
    placement.install()
    patches.install()
    pickling.install()
