"""The locker process. It runs by path under `python -I -S`, so it can import only the standard library.

A connection carries one request and its reply, each a JSON packet with at most one descriptor. A `watch` connection
stays open instead, and is told of every entry that is dropped or replaced.

Every entry has a stamp from the machine's monotonic clock. Members refill a new locker with the stamps that they were
given, so a slow member can bring back neither an older value nor a key that was dropped in the meantime.
"""

import contextlib
import errno
import hashlib
import json
import os
import selectors
import socket
import struct
import sys
import time
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]

MAX_KEY_LENGTH = 1024
_PROTOCOL_VERSION = 1
_PACKET_BYTES = 65536
# The bytes of the pool's file whose locks show that it is in use. Each member locks one. The last is locked by every
# process that has the pool open, since it may yet receive a tensor.
_FIRST_MEMBER_BYTE, _MEMBER_BYTES = 1, 1024
_MEMBER_CHECK_SECONDS = 0.1
_REMEMBERED_DROPS = 65536
_FLOCK = struct.Struct("hhqqi4x")
_CREDENTIALS = struct.Struct("iII")


def socket_name(pool_id: str) -> str:
    """The name in the abstract namespace, which leaves no file behind. Hashed, since names are short."""
    digest = hashlib.sha256(pool_id.encode(errors="surrogatepass")).hexdigest()[:32]
    return f"zerolink-locker-{_PROTOCOL_VERSION}-{os.geteuid()}-{digest}"


def socket_path(pool_fd: int) -> str | None:
    """Where the socket is instead if the pool lies in a shared folder: abstract names do not cross containers."""
    link = os.readlink(f"/proc/self/fd/{pool_fd}")
    return None if link.startswith("/memfd:") else link.removesuffix(" (deleted)") + ".locker"


@contextlib.contextmanager
def address(name: str, pool_fd: int) -> Iterator[str]:
    """A path is given by way of a descriptor, since an address can have only 107 bytes."""
    if (path := socket_path(pool_fd)) is None:
        yield "\0" + name
        return
    directory = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield f"/proc/self/fd/{directory}/{os.path.basename(path)}"
    finally:
        os.close(directory)


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The process and user at the other end."""
    pid, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return pid, uid


# socket.send_fds and socket.recv_fds would do, but they ignore their flags.
def send(connection: socket.socket, message: Message, fd: int | None = None) -> None:
    rights = [] if fd is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd))]
    connection.sendmsg([json.dumps(message).encode()], rights, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> tuple[Message, int | None]:
    """The next message, and its descriptor unless there was none or this process has no room for one."""
    data, ancillary, _, _ = connection.recvmsg(_PACKET_BYTES, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
    fd = next((struct.unpack("i", rights)[0] for _, _, rights in ancillary if rights), None)
    try:
        if not data:
            raise ConnectionResetError("the peer closed the connection")
        return dict(json.loads(data)), fd
    except BaseException:
        if fd is not None:
            os.close(fd)
        raise


def has_members(pool_fd: int) -> bool:
    import fcntl  # not on Windows, where this module must still import

    query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, _FIRST_MEMBER_BYTE, _MEMBER_BYTES, 0)
    return bool(_FLOCK.unpack(fcntl.fcntl(pool_fd, fcntl.F_OFD_GETLK, query))[0] != fcntl.F_UNLCK)


class _Server:
    def __init__(self, listener: socket.socket, capacity: int) -> None:
        self._listener = listener
        self._capacity = capacity
        self._entries: dict[str, tuple[int, int]] = {}  # key: descriptor, stamp
        self._dropped: dict[str, int] = {}  # key: stamp
        self._watchers: set[socket.socket] = set()
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ, listener)

    def serve(self, pool_fd: int) -> None:
        while has_members(pool_fd):
            for ready, _ in self._selector.select(_MEMBER_CHECK_SECONDS):
                if ready.data is self._listener:
                    self._accept()
                elif ready.data.fileno() >= 0:
                    self._answer(ready.data)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            # Out of descriptors. The caller stays in the backlog until a connection closes.
            time.sleep(0.01)
            return
        if peer_of(connection)[1] != os.geteuid():
            connection.close()
            return
        connection.setblocking(False)
        self._selector.register(connection, selectors.EVENT_READ, connection)

    def _disconnect(self, connection: socket.socket) -> None:
        self._watchers.discard(connection)
        self._selector.unregister(connection)
        connection.close()

    def _answer(self, connection: socket.socket) -> None:
        fd = None
        try:
            request, fd = receive(connection)
            if request["op"] == "watch":
                self._watchers.add(connection)
                send(connection, {})
                return
            send(connection, *self._perform(request, fd))
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            pass  # One caller's death or bad request must not cost the others their descriptors.
        finally:
            if fd is not None:
                os.close(fd)
        if connection.fileno() >= 0:
            self._disconnect(connection)

    def _perform(self, request: Message, fd: int | None) -> tuple[Message, int | None]:
        key = request["key"]
        if not isinstance(key, str) or len(key) > MAX_KEY_LENGTH:
            raise ValueError("bad key")
        match request["op"]:
            case "put":
                return self._put(key, fd, time.monotonic_ns()), None
            case "refill":
                return self._put(key, fd, int(request["stamp"])), None
            case "get":
                held, stamp = self._entries.get(key, (None, None))
                return {"stamp": stamp}, held
            case "drop":
                return {"found": self._drop(key)}, None
            case "list":
                return self._page(key), None
        raise ValueError("unknown request")

    def _put(self, key: str, fd: int | None, stamp: int) -> Message:
        newest = self._entries[key][1] if key in self._entries else self._dropped.get(key, 0)
        if stamp < newest:
            return {"stamp": None}
        if fd is None or (key not in self._entries and len(self._entries) >= self._capacity):
            return {"full": len(self._entries)}
        if stamp > newest:
            entry = os.dup(fd), stamp
            self._retire(key)
            self._dropped.pop(key, None)
            self._entries[key] = entry
        return {"stamp": stamp}

    def _drop(self, key: str) -> bool:
        found = key in self._entries
        self._retire(key)
        self._dropped.pop(key, None)
        self._dropped[key] = time.monotonic_ns()
        if len(self._dropped) > _REMEMBERED_DROPS:
            del self._dropped[next(iter(self._dropped))]
        return found

    def _retire(self, key: str) -> None:
        if key not in self._entries:
            return
        fd, stamp = self._entries.pop(key)
        os.close(fd)
        for watcher in tuple(self._watchers):
            try:
                send(watcher, {"key": key, "stamp": stamp})
            except OSError:
                # The watcher is dead or far behind. If alive it reconnects, and learns what is stale as it refills.
                self._disconnect(watcher)

    def _page(self, start: str) -> Message:
        keys: list[str] = []
        size_bytes = 0
        for key in sorted(key for key in self._entries if key >= start):
            if size_bytes > _PACKET_BYTES // 2:
                return {"keys": keys, "next": key}
            keys.append(key)
            size_bytes += len(json.dumps(key)) + 2
        return {"keys": keys, "next": None}


def main(name: str, pool_fd: int) -> None:
    """Returns as soon as some locker has the name.

    If several start at once, only one can bind the socket. That one forks, and its child goes on to serve.
    """
    import fcntl  # these two are not on Windows, where this module must still import
    import resource

    listener, path = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), socket_path(pool_fd)
    try:
        if path is not None:  # a killed locker leaves its socket there, so a lock decides who may replace that
            fcntl.flock(pool_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        with address(name, pool_fd) as where:
            listener.bind(where)
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EWOULDBLOCK):
            return
        raise
    if os.fork():
        return
    # The peer's credentials are those of the process that listens, so this comes after the fork.
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    # Room is kept for connections, so that a full locker can still be asked to drop something.
    _Server(listener, capacity=limit - min(limit // 2, 2 * _MEMBER_BYTES)).serve(pool_fd)
    if path is not None:
        with contextlib.suppress(OSError):
            os.unlink(path)
            os.rmdir(os.path.dirname(path))


if __name__ == "__main__":
    main(sys.argv[1], pool_fd=sys.stdin.fileno())
