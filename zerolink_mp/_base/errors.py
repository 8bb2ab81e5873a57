"""The exceptions of our own."""


class PoolExhaustedError(MemoryError):
    """The pool, the cgroup or the machine has no room for a block. Nothing has been changed."""

    __module__ = "zerolink_mp"


class HandleError(RuntimeError):
    """A received handle is damaged, comes from another version, or names a pool that cannot be reached."""

    __module__ = "zerolink_mp"


class LeaseExpiredError(HandleError):
    """A received handle names memory that has since been freed."""

    __module__ = "zerolink_mp"


class IntegrityError(RuntimeError):
    """With ``verify`` on: a tensor's bytes changed between its send and its receipt."""

    __module__ = "zerolink_mp"


class WorkerDiedError(RuntimeError):
    """A worker process ended before it had finished its task. A negative `exitcode` is a signal's number."""

    __module__ = "zerolink_mp"

    def __init__(self, *args: object, pid: int | None = None, exitcode: int | None = None) -> None:
        super().__init__(*args)
        self.pid, self.exitcode = pid, exitcode
