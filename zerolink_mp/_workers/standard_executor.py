"""What ``ProcessPoolExecutor`` is while the pool is off."""

from concurrent import futures
from typing import Any


class ProcessPoolExecutor(futures.ProcessPoolExecutor):
    """The standard executor, which a worker's death breaks."""

    def __init__(self, *args: Any, retries: int = 0, task_timeout: float | None = None, **keywords: Any) -> None:
        if retries or task_timeout is not None:
            raise RuntimeError(
                "retries and task_timeout need zerolink_mp's memory pool, which is off in this process. "
                "Leave them out, or unset ZEROLINK_DISABLE. `zerolink doctor` says why the pool is off."
            )
        super().__init__(*args, **keywords)
