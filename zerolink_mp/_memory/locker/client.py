"""A member's side of the locker. It starts a locker when one is first needed, and refills a new one after a kill."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
import warnings
import weakref

from ..._base import forks, memfd
from . import server
from .server import Message

_PATIENCE_SECONDS = 60.0
_RETRY_SECONDS = 0.01
# A locker that is being started is given this many retries to listen before another is tried.
_RETRIES_PER_START = 20


class LockerError(RuntimeError):
    """The locker could not be started, reached or trusted, or it is full."""


class Locker:
    """File descriptors under text keys, shared by the members of one pool.

    `pool_fd` is the pool's file, and must stay open while this object is in use. Each member locks a byte of that
    file, and the locker process ends when no byte is locked. Making this object starts nothing.

    A member keeps its own copy of each descriptor that it has put or got, until the key is dropped or replaced by
    anyone, or until `forget`. A thread watches the locker meanwhile, and refills the next one from these copies.
    A forked child starts with no copies.
    """

    def __init__(self, pool_id: str, pool_fd: int) -> None:
        self._name = server.socket_name(pool_id)
        self._pool_fd = pool_fd
        # Held from a request until its copy is recorded, so that the watcher cannot see the key's drop in between.
        self._lock = threading.RLock()
        self._copies: dict[str, tuple[int, int]] = {}  # key: descriptor, stamp
        self._watch: socket.socket | None = None
        self._watcher: threading.Thread | None = None
        _lockers.add(self)

    def put(self, key: str, fd: int) -> None:
        """Keep a duplicate of `fd` under `key`, in place of any earlier one. The caller still owns `fd`."""
        _check_key(key)
        with self._lock:
            os.fstat(fd)  # A closed number could otherwise come to mean the socket that is opened next.
            self._ensure_watching()
            reply, _ = self._request({"op": "put", "key": key}, fd)
            self._keep(key, fd, reply["stamp"])

    def get(self, key: str, timeout: float = 5.0) -> int:
        """Return a new descriptor, which the caller must close.

        Waits `timeout` seconds for a missing key, since members may be refilling a new locker, then raises `KeyError`.
        """
        _check_key(key)
        deadline = time.monotonic() + timeout
        while (fd := self._fetch(key)) is None:
            if time.monotonic() >= deadline:
                raise KeyError(key)
            time.sleep(_RETRY_SECONDS)
        return fd

    def drop(self, key: str) -> bool:
        """Close the locker's descriptor and every member's copy. Return whether the locker had the key."""
        _check_key(key)
        with self._lock:
            reply, _ = self._request({"op": "drop", "key": key})
            self.forget(key)
            return bool(reply["found"])

    def keys(self) -> list[str]:
        """The keys in order. Just after a locker was killed, those not yet refilled are missing."""
        keys: list[str] = []
        start: str | None = ""
        while start is not None:
            reply, _ = self._request({"op": "list", "key": start})
            keys += reply["keys"]
            start = reply["next"]
        return keys

    def forget(self, key: str) -> None:
        """Close this member's copy, if it has one. The locker keeps its own."""
        with self._lock:
            if copy := self._copies.pop(key, None):
                os.close(copy[0])

    def pid(self) -> int:
        """The locker's process id. Like any request, this starts one if there is none."""
        with self._connect(time.monotonic() + _PATIENCE_SECONDS) as connection:
            return server.peer_of(connection)[0]

    def close(self) -> None:
        """Close this member's copies and end its thread. The locker keeps its entries, and later calls still work."""
        with self._lock:
            for key in tuple(self._copies):
                self.forget(key)
            watcher = self._watcher
            self._stop_watching()
        if watcher is not None and watcher is not threading.current_thread():
            watcher.join()

    def _fetch(self, key: str) -> int | None:
        with self._lock:
            self._ensure_watching()
            reply, fd = self._request({"op": "get", "key": key})
            if reply["stamp"] is None:
                return None
            if fd is None:
                raise LockerError(f"No room to receive the descriptor for {key!r}. Raise the limit with ulimit -n.")
            try:
                self._keep(key, fd, reply["stamp"])
            except BaseException:
                os.close(fd)
                raise
            return fd

    def _keep(self, key: str, fd: int, stamp: int | None) -> None:
        self.forget(key)
        if stamp is not None:
            self._copies[key] = os.dup(fd), stamp

    def _request(self, request: Message, fd: int | None = None) -> tuple[Message, int | None]:
        connection, reply, received = self._exchange(request, fd)
        connection.close()
        if "full" in reply:
            raise LockerError(
                f"The locker cannot keep {request['key']!r}: it holds {reply['full']} descriptors, which is its limit. "
                "Release some, or raise the hard limit on open files (ulimit -Hn)."
            )
        return reply, received

    def _exchange(self, request: Message, fd: int | None = None) -> tuple[socket.socket, Message, int | None]:
        """Every request may be repeated, so one that a dying locker did not answer goes to the next."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            with contextlib.ExitStack() as cleanup:
                connection = cleanup.enter_context(self._connect(deadline))
                try:
                    server.send(connection, request, fd)
                    reply, received = server.receive(connection)
                except (ConnectionError, TimeoutError):
                    time.sleep(_RETRY_SECONDS)
                    continue
                cleanup.pop_all()
                return connection, reply, received

    def _connect(self, deadline: float) -> socket.socket:
        refusals = 0
        while time.monotonic() < deadline:
            with contextlib.ExitStack() as cleanup:
                connection = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                connection.settimeout(_PATIENCE_SECONDS)
                try:
                    with server.address(self._name, self._pool_fd) as address:
                        connection.connect(address)
                except (ConnectionRefusedError, FileNotFoundError):
                    if refusals % _RETRIES_PER_START == 0:
                        self._start()
                    refusals += 1
                except BlockingIOError:
                    pass  # The backlog is full.
                else:
                    self._check_user(connection)
                    cleanup.pop_all()
                    return connection
            time.sleep(_RETRY_SECONDS)
        raise LockerError(
            f"The locker at @{self._name} did not answer within {_PATIENCE_SECONDS:g} s. "
            "Find it with 'ss -xlp'; if it is stopped, continue it or kill it."
        )

    def _check_user(self, connection: socket.socket) -> None:
        pid, uid = server.peer_of(connection)
        if uid != os.geteuid():
            raise LockerError(
                f"The socket @{self._name} belongs to process {pid} of user {uid}, not to user {os.geteuid()}, "
                "so nothing was sent to it. End that process, or restart the job to get another name."
            )

    def _start(self) -> None:
        with contextlib.ExitStack() as cleanup:
            # Open the pool anew. Our own open file description might carry a member's lock. A locker that shared it
            # would keep that lock in force after the member's death, and could not see the lock itself.
            pool = cleanup.enter_context(open(f"/proc/self/fd/{self._pool_fd}", "rb", buffering=0))
            if not server.has_members(pool.fileno()):
                raise LockerError("The pool has no living member, so a locker would end at once. Join the pool first.")
            # Errors go to a file. A pipe might never reach end of file, if another thread forked while it was open.
            errors = cleanup.enter_context(open(memfd.create("zerolink-locker-errors"), "rb"))
            command = [sys.executable, "-I", "-S", os.path.abspath(server.__file__), self._name]
            try:
                status = subprocess.call(
                    command,
                    stdin=pool,
                    stdout=subprocess.DEVNULL,
                    stderr=errors,
                    cwd="/",
                    start_new_session=True,  # Ctrl-C is for the members, which may handle it and go on.
                )
            except OSError as error:
                reason = str(error)
            else:
                if status <= 0:  # If it was killed, the caller tries again.
                    return
                errors.seek(0)
                reason = errors.read().decode(errors="replace").strip() or f"exit status {status}"
        raise LockerError(
            f"Cannot start the locker: {reason}. Check that {sys.executable!r} can run {server.__file__}."
        )

    def _ensure_watching(self) -> None:
        if self._watch is not None:
            return
        connection, _, _ = self._exchange({"op": "watch"})
        try:
            connection.settimeout(None)
            for key, (fd, stamp) in tuple(self._copies.items()):
                if self._request({"op": "refill", "key": key, "stamp": stamp}, fd)[0]["stamp"] is None:
                    self.forget(key)
            watcher = threading.Thread(target=self._follow, args=(connection,), name="zerolink-locker", daemon=True)
            watcher.start()
        except BaseException:
            connection.close()
            raise
        self._watch, self._watcher = connection, watcher

    def _stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.shutdown(socket.SHUT_RDWR)
        self._watch = self._watcher = None

    def _follow(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                retired, _ = server.receive(connection)
                with self._lock:
                    if self._copies.get(retired["key"], (None, None))[1] == retired["stamp"]:
                        self.forget(retired["key"])
        with self._lock:
            connection.close()
            if self._watch is not connection:
                return
            self._watch = self._watcher = None
            try:
                if self._copies:
                    self._ensure_watching()
            except (RuntimeError, OSError) as error:
                warnings.warn(f"The locker ended and is not refilled until its next use: {error}", stacklevel=1)

    def _reset_in_child(self) -> None:
        self._lock = threading.RLock()
        if self._watch is not None:
            self._watch.close()  # Not shut down: the parent is still using it.
        self._watch = self._watcher = None
        self.close()


def _check_key(key: str) -> None:
    if not isinstance(key, str):
        raise TypeError(f"A locker key must be a str, not {type(key).__name__}.")
    if len(key) > server.MAX_KEY_LENGTH:
        raise ValueError(f"A key of {len(key)} characters is too long. Use at most {server.MAX_KEY_LENGTH}.")


@forks.in_child
def _reset_after_fork() -> None:
    for locker in tuple(_lockers):
        locker._reset_in_child()


_lockers: "weakref.WeakSet[Locker]" = weakref.WeakSet()
