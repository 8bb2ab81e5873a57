"""As ``torch.multiprocessing.reductions``.

The functions are torch's own, because other libraries call them and index into their results. The storages in those
results still go through the pool when ForkingPickler pickles them.
"""

from torch.multiprocessing import reductions as _torch_reductions
from torch.multiprocessing.reductions import *  # noqa: F403

from ._codec import kinds as _kinds


def init_reductions() -> None:  # type: ignore[no-redef]
    """Registers torch's reducers with ForkingPickler, and ours over them. A library's wrapper of torch's stays."""
    _torch_reductions.init_reductions()
    _kinds.restore_forking_table()
