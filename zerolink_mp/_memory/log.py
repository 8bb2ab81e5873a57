"""The ``zerolink_mp`` logger: one record for each cause in a job, however many processes and times it strikes.

Recoveries happen in C, where nothing can be logged. They leave a count in the pool, and the slow paths look there.
"""

import logging

from .extension import lib
from .pool import Pool

logger = logging.getLogger("zerolink_mp")


def once(pool: Pool, counter: int, level: int, message: str, *arguments: object) -> None:
    """Logs if the counter is above 0 and no process has yet. One whose record nobody would see leaves it to another."""
    heard = logger.isEnabledFor(level) and (level >= logging.WARNING or logger.hasHandlers())
    if heard and lib.zl_first_to_log(pool.c, counter):
        logger.log(level, message, *arguments)


def recoveries(pool: Pool) -> None:
    """Neither is a warning: workers end without releasing their tensors as a rule, and Pool.terminate() kills them."""
    once(
        pool,
        lib.ZL_LEASES_RECOVERED,
        logging.INFO,
        "recovered the leases of a process that ended while it held tensors (counted as leases_recovered)",
    )
    once(
        pool,
        lib.ZL_REPAIRS,
        logging.INFO,
        "repaired the pool after a process died in the middle of a change, which was undone (counted as repairs)",
    )
