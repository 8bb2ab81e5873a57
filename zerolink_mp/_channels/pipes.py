"""Pipe: the standard library's descriptors and frames, with each large pickle in a block that a short frame names.

Each direction has a scope, which owns the tickets of all that is unread. Only the ends that can read hold it, so an
item lasts as long as it would in the kernel's buffer. A writer knows the scope's name, and claims it for one send.
Where that fails, any reader that is left is no end of ours, and items go the standard way. So they do while the scope
is sealed: a reader's descriptor was handed out, perhaps to a program without the pool, and no end of ours has read
since.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import io
import os
import pickle
import select
import selectors
import sys
import termios
from multiprocessing import connection, reduction
from typing import Any

from .._base import handlers, tracing
from .._base.calls import Reduced
from .._base.errors import HandleError, PoolExhaustedError
from .._base.extension import lib, native
from .._codec import Owner, blocks, encode_in_parts, register, standard
from .._memory import family, handles
from .._memory.fallbacks import Fallback, count_fallback
from . import pressure

_standard: Any = connection  # for its private names

# The longest bodies that the standard Connection writes in one call, and that the kernel takes whole or not at all.
_SOCKET_BYTES, _FIFO_BYTES = 16384, select.PIPE_BUF - 4
_FEW_TENSORS = 4  # with more, our pickle may be longer than torch's, and so would fill the descriptor sooner
_SCOPE_BYTES = 8  # for the C code to note how far a FIFO has been read. A census knows a pipe's scope by them
_TENSOR_WEIGHTS = {
    is_socket: pressure.weight(pressure.OTHER_TENSOR_BYTES, pressure.SOCKET_BYTES if is_socket else pressure.FIFO_BYTES)
    for is_socket in (False, True)
}

# The frame that names a block is a pickle of `load(handle)`, so that a plain Connection can receive the item too.
_FIND_LOAD = pickle.PROTO + b"\3" + pickle.GLOBAL + f"{__name__}\nload\n".encode()
_BEFORE_HANDLE = _FIND_LOAD + pickle.SHORT_BINBYTES + bytes([handles.SIZE_BYTES])
_AFTER_HANDLE = pickle.TUPLE1 + pickle.REDUCE + pickle.STOP
_NAMING_BYTES = len(_BEFORE_HANDLE) + handles.SIZE_BYTES + len(_AFTER_HANDLE)


def load(handle: bytes) -> Any:
    return _standard._ForkingPickler.loads(memoryview(blocks.claim(handle, lib.ZL_MESSAGE)))


def _message_named_by(body: bytes) -> memoryview | None:
    if not body.startswith(_BEFORE_HANDLE):
        return None
    return memoryview(native.claim(body[len(_BEFORE_HANDLE) : -len(_AFTER_HANDLE)], lib.ZL_MESSAGE))


def _claim_scope(handle: bytes | None) -> native.Lease | None:
    try:
        return None if handle is None else native.claim(handle, lib.ZL_SCOPE)
    except (HandleError, PoolExhaustedError, OSError) as error:
        if handlers.raised(error):
            raise
        return None


class _Readers(Owner):
    """The scope of those who read the pipe, or the outbox if there is none. It is claimed only if it is needed."""

    def __init__(self, name: bytes | None) -> None:
        self.handles, self._name = [], name

    def find_scope(self) -> native.Lease | None:
        if self._name is not None:
            scope, self._name = _claim_scope(self._name), None
            self.scope = None if scope is None or native.is_sealed(scope) else scope
        return self.scope

    def destination(self) -> int:
        return 0 if (scope := self.scope or self.find_scope()) is None else scope.pool

    def keep(self, lease: native.Lease, extra: bytes = b"") -> Any:
        if self.destination() not in (lease.pool, 0):
            return self.lend(lease, extra)
        self.handles.append(handle := lease.offer(extra, self.scope))
        return handle


class Connection(connection.Connection):
    """One end of a Pipe. Raw bytes go through the descriptor as they are."""

    _handle: Any
    _readable: bool
    _writable: bool
    _scope: native.Lease | None = None
    """For what comes to this end."""
    _far_scope: bytes | None = None
    """The name of the scope for what this end sends."""
    _is_socket = False
    _exposed_in = 0
    """The process that has had the descriptor, and so may have made a reader that we know nothing about."""
    _ahead_bytes = 0
    """No less than what this end has sent through the pool and is still unread, with its tensors' weights."""

    def send(self, obj: Any) -> None:
        if self._handle is None or not self._writable:
            return super().send(obj)  # which raises
        owner = _Readers(self._far_scope)
        parts = encode_in_parts(obj, owner) if standard.is_unaltered() else [_standard._ForkingPickler.dumps(obj)]
        body, may_be_sent = parts[0], False
        try:
            is_long = len(parts) > 1 or len(body) > (_SOCKET_BYTES if self._is_socket else _FIFO_BYTES)
            if is_long or (owner.scope is not None and len(owner.handles) > _FEW_TENSORS):
                body = self._shorten(parts, owner)
            if owner.scope is not None and native.is_sealed(owner.scope):  # since we claimed it
                native.seal_scope(owner.scope)
            may_be_sent = True
            if len(body) > _SOCKET_BYTES:
                self._send_bytes(body)  # type: ignore[attr-defined]
            else:
                self._send(len(body).to_bytes(4) + body)  # type: ignore[attr-defined]
        except BaseException as error:
            if not may_be_sent or not handlers.raised(error):  # a signal may come just after the write
                owner.discard()
            owner.scope = None  # a traceback would keep it
            raise

    def _shorten(self, parts: list[Any], owner: _Readers) -> bytes:
        """The body of a frame that names the pickle, or if the pool cannot take that, the pickle itself."""
        if (scope := owner.find_scope()) is not None:
            try:
                if self._ahead_bytes >= pressure.UNREAD_BYTES and not self._has_room(owner):
                    pressure.wait_until(functools.partial(self._has_room, owner), self._handle)
                message = native.new_message(scope, parts)
                self._ahead_bytes += message.nbytes + len(owner.handles) * _TENSOR_WEIGHTS[self._is_socket]
                owner.handles.append(handle := message.offer(b"", scope))
                return _BEFORE_HANDLE + handle + _AFTER_HANDLE
            except PoolExhaustedError:
                pass
            finally:
                scope = message = None  # type: ignore[assignment]  # a traceback would keep them
        count_fallback(Fallback.item_not_pooled)
        return b"".join(pickle.PickleBuffer(part).raw() for part in parts)

    def _has_room(self, owner: Any) -> bool:
        """Where there is none, it raises what a write to a full descriptor would."""
        unread_bytes = native.unread_bytes(owner.scope, 0, _TENSOR_WEIGHTS[self._is_socket])
        self._ahead_bytes = min(self._ahead_bytes, unread_bytes)
        if self._ahead_bytes < pressure.UNREAD_BYTES:
            return True
        # The scope may have items that nobody will claim, such as a killed reader's. So the kernel is asked too.
        unread = b""
        with contextlib.suppress(OSError):  # a sandbox may refuse to say, and then waiting might never end
            unread = fcntl.ioctl(self._handle, termios.TIOCOUTQ if self._is_socket else termios.FIONREAD, bytes(4))
        if not any(unread):
            self._ahead_bytes = 0
            return True
        os.write(self._handle, b"")  # nothing else tells that a socket was shut down in this direction alone
        if not os.get_blocking(self._handle):
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        return False

    def recv(self) -> Any:
        if self._handle is None or not self._readable:
            return super().recv()  # which raises
        body: Any = self._read_frame(_SOCKET_BYTES)
        if type(body) is not bytes:
            body = body.getbuffer()
        elif len(body) == _NAMING_BYTES:
            body = _message_named_by(body) or body
        try:
            return _standard._ForkingPickler.loads(body)
        finally:
            del body  # a traceback would keep the block

    def recv_bytes(self, maxlength: int | None = None) -> bytes:
        if maxlength is not None or self._handle is None or not self._readable:
            return super().recv_bytes(maxlength)
        return self._standing_alone(self._read_frame(_SOCKET_BYTES))

    def _recv_bytes(self, maxsize: int | None = None) -> io.BytesIO | None:
        body = self._read_frame(_SOCKET_BYTES if maxsize is None else int(min(maxsize, _SOCKET_BYTES)), maxsize)
        if body is None:
            return None
        file = io.BytesIO(self._standing_alone(body))
        size = file.seek(0, io.SEEK_END)
        return None if maxsize is not None and size > maxsize else file

    def _standing_alone(self, body: Any) -> bytes:
        """For an item that was sent, this is its whole pickle, whose tensors no longer depend on this pipe."""
        if type(body) is not bytes:
            body = body.getvalue()
        elif len(body) == _NAMING_BYTES:
            body = bytes(_message_named_by(body) or body)
        return body if self._scope is None else native.move_to_outbox(self._scope, body)

    def _read_frame(self, short_bytes: int, most_bytes: int | None = None) -> bytes | io.BytesIO | None:
        if self._scope is not None and native.is_sealed(self._scope):
            self._exposed_in = os.getpid()  # so that closing this end seals it again
            native.unseal_scope(self._scope)
        found = native.read_frame(self._handle, short_bytes, None if self._is_socket else self._scope)
        if isinstance(found, bytes):
            return found
        read = self._recv  # type: ignore[attr-defined]
        size = int.from_bytes(read(8).getvalue()) if found == -1 else found
        return None if most_bytes is not None and size > most_bytes else read(size)

    def fileno(self) -> int:
        only_waits = (caller := sys._getframe().f_back) is not None and caller.f_globals is vars(selectors)
        if not only_waits and self._scope is not None and self._exposed_in != os.getpid():
            native.seal_scope(self._scope)
            self._exposed_in = os.getpid()
        return super().fileno()

    def _close(self, getpid: Any = os.getpid, native: Any = native) -> None:
        """The defaults keep what it needs while the interpreter ends."""
        scope, self._scope = self._scope, None
        super()._close()  # type: ignore[misc]
        # A copy of the descriptor may still be read. So unread items get the grace time, and later ones avoid the pool.
        if self._exposed_in and scope is not None and self._exposed_in == getpid():
            native.seal_scope(scope)

    def __reduce__(self) -> Reduced:
        """For a pickler that knows only the standard class, such as loky's."""
        return _standard.reduce_connection(self)  # type: ignore[no-any-return]


def _reduce(owner: Owner, end: Connection) -> Reduced:
    if not owner.may_pool:
        return end.__reduce__()
    arguments = reduction.DupFd(connection.Connection.fileno(end)), end.readable, end.writable
    return rebuild, (arguments, end._is_socket, None if end._scope is None else owner.keep(end._scope), end._far_scope)


def rebuild(arguments: tuple[Any, ...], is_socket: bool, scope: bytes | None, far_scope: bytes | None) -> Any:
    plain = _standard.rebuild_connection(*arguments)
    return _adopt(plain, is_socket, _claim_scope(scope), far_scope) if family.exists() else plain


def _adopt(plain: Any, is_socket: bool, scope: native.Lease | None, far_scope: bytes | None) -> Connection:
    plain._is_socket, plain._scope, plain._far_scope = is_socket, scope, far_scope
    plain.__class__ = Connection
    return plain  # type: ignore[no-any-return]


def _new_scope() -> native.Lease:
    scope = native.allocate(_SCOPE_BYTES, lib.ZL_SCOPE)
    memoryview(scope)[:] = bytes(_SCOPE_BYTES)
    return scope


def make(duplex: bool) -> tuple[Connection, Connection]:
    first, second = connection.Pipe(duplex)
    try:
        to_first, to_second = _new_scope(), _new_scope() if duplex else None
    except PoolExhaustedError:
        return _adopt(first, duplex, None, None), _adopt(second, duplex, None, None)
    return (
        _adopt(first, duplex, to_first, None if to_second is None else to_second.name(b"")),
        _adopt(second, duplex, to_second, to_first.name(b"")),
    )


register(Connection, send=_reduce)
tracing.add(Connection, "_read_frame", "wait", lambda end, *sizes: not connection.wait([end], 0))
