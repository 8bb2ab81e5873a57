"""The names by which a pickled DataLoader hook finds its functions. They must stay here for good."""

from ._data.loader import _run_both, with_worker_init, worker_init_fn

__all__ = ["_run_both", "with_worker_init", "worker_init_fn"]
