"""As ``torch.multiprocessing.reductions``.

The functions are torch's own, because other libraries call them and index into their results. The storages in those
results still go through the pool when ForkingPickler pickles them.
"""

from torch.multiprocessing import reductions as _torch_reductions
from torch.multiprocessing.reductions import *  # noqa: F403

from ._memory import ENABLED as _ENABLED
from ._tensors import pickling as _pickling


def init_reductions() -> None:  # type: ignore[no-redef]
    """Registers torch's reducers with ForkingPickler, and ours over them."""
    _torch_reductions.init_reductions()
    if _ENABLED:
        _pickling.register()
