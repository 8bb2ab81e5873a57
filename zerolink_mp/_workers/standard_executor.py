"""What ``ProcessPoolExecutor`` is while the pool is off."""

from concurrent import futures
from typing import Any

from .switched_off import refuse


class ProcessPoolExecutor(futures.ProcessPoolExecutor):
    """The standard executor, which a worker's death breaks."""

    def __init__(self, *args: Any, retries: int = 0, task_timeout: float | None = None, **keywords: Any) -> None:
        if retries or task_timeout is not None:
            refuse("retries" if retries else "task_timeout")
        super().__init__(*args, **keywords)

    if not hasattr(futures.ProcessPoolExecutor, "kill_workers"):  # before Python 3.14

        def terminate_workers(self) -> None:
            refuse("terminate_workers()")

        def kill_workers(self) -> None:
            refuse("kill_workers()")
