"""The exception for each status of the C calls."""

import errno
import os

from .._base.errors import HandleError, LeaseExpiredError, PoolExhaustedError
from .._base.extension import ffi, lib


def pool_is_off() -> HandleError:
    return HandleError(
        "cannot receive a pooled tensor: the pool is off in this process. Set ZEROLINK_DISABLE for all or for none."
    )


def error_for(status: int, pool_address: int, error_number: int = 0) -> Exception:
    match ffi.string(ffi.cast("zl_status_t", status)):
        case "ZL_EXPIRED":
            return LeaseExpiredError(
                "cannot receive a tensor whose memory has been freed. Either these bytes were loaded before and that "
                "tensor was dropped, or their channel has ended, or their sender ended longer ago than the grace "
                "time. Load each message once; for messages that wait long, use zerolink_mp.Queue or raise `grace`."
            )
        case "ZL_DAMAGED":
            return HandleError(
                "cannot receive a tensor: its handle is truncated or altered. Pass pickled bytes on whole, and use "
                "torch.save() for tensors that are to be stored."
            )
        case "ZL_VERSION":
            return HandleError(
                "cannot receive a tensor: its handle or pool has another layout version than this zerolink_mp "
                f"({lib.ZL_LAYOUT_VERSION}). Install the same release for every process."
            )
        case "ZL_NO_ADDRESSES":
            return PoolExhaustedError(
                "cannot map more of the pool: this process has used up its address space. "
                "Raise ulimit -v (RLIMIT_AS), or send this process smaller tensors."
            )
        case "ZL_NO_TASKS":
            return ValueError("task_done() called too many times")
        case "ZL_NO_MEMBERS":
            return PoolExhaustedError(
                f"cannot join the pool: it has {lib.ZL_MAX_MEMBERS - 1} member processes, or serves 256 containers, "
                "which is the most. Run fewer at a time, or start some as separate programs, which get pools of their "
                "own. A program that opens a named queue or a topic is a member of that one's pool too."
            )
        case "ZL_NO_POOLS":
            return PoolExhaustedError(
                "cannot join another pool: this process holds tensors or queues from 1,024 of them, which is the most. "
                "Drop or clone() tensors that came from other programs."
            )
        case "ZL_NO_MEMORY":
            return PoolExhaustedError(
                "cannot send: the machine, the memory cgroup or the file system of ZEROLINK_DIR has no room left. "
                "Read what has been sent, give queues a maxsize, or give the job more memory."
            )
        case "ZL_NO_TICKETS":
            return PoolExhaustedError(
                "cannot send: the pool's table of unread tensors and messages is full. "
                "Read what has been sent, or give queues a maxsize."
            )
    if error_number in (errno.ENOENT, errno.EBADF) and pool_address:
        cause = "its descriptor has been closed, and no other process has one. Do not close descriptors wholesale"
    elif error_number == errno.EACCES:
        cause = "it belongs to another user. Change user before importing zerolink_mp"
    else:
        cause = f"{os.strerror(error_number)}. Check ulimit -n, -v and -f"
    return OSError(error_number, f"cannot use the zerolink_mp pool: {cause}, or set ZEROLINK_DISABLE=1.")
