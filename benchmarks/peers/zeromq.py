"""pyzmq over ipc://. It sends a tensor's own memory and reads the frame's, so the only copies are the kernel's."""

import ctypes
import tempfile
import uuid
from collections.abc import Callable
from typing import Any

import zmq
import zmq.asyncio
from workloads.payloads import NewTensor, tensor_bytes
from workloads.transports import Transport


class _Channel:
    def __init__(self, size_bytes: int, depth: int) -> None:
        self._address, self._depth = f"ipc://{tempfile.gettempdir()}/{uuid.uuid4().hex[:8]}", depth
        self._view_of = (ctypes.c_char * size_bytes).from_buffer

    def _socket(self, kind: int, context: Any = zmq.Context) -> Any:
        socket = context.instance().socket(kind)
        socket.sndhwm = socket.rcvhwm = self._depth
        socket.linger = 0
        (socket.bind if kind == zmq.PUSH else socket.connect)(self._address)
        return socket

    @staticmethod
    def _sending(socket: Any) -> Callable[[Any], Any]:
        return lambda tensor: socket.send(_lend(tensor), copy=False)

    @staticmethod
    def _receiving(socket: Any) -> Callable[[], Any]:
        return lambda: socket.recv(copy=False)

    def sender(self) -> Any:
        return self._sending(self._socket(zmq.PUSH))

    def receiver(self) -> Any:
        return self._receiving(self._socket(zmq.PULL))

    def async_sender(self) -> Any:
        return self._sending(self._socket(zmq.PUSH, zmq.asyncio.Context))

    def async_receiver(self) -> Any:
        return self._receiving(self._socket(zmq.PULL, zmq.asyncio.Context))

    def bytes_of(self, frame: Any) -> Any:
        return self._view_of(frame)


def _lend(tensor: Any) -> Any:
    """A buffer that keeps the tensor until ZeroMQ has sent it. It costs less than ``tensor.numpy()``."""
    (view := tensor_bytes(tensor)).tensor = tensor  # type: ignore[attr-defined]
    return view


class _Topic(_Channel):
    def __init__(self, size_bytes: int, depth: int, readers: int) -> None:
        super().__init__(size_bytes, depth)
        self._readers = readers

    def sender(self) -> Any:
        """It drops nothing, and waits until all the readers have subscribed."""
        socket = zmq.Context.instance().socket(zmq.XPUB)
        socket.sndhwm, socket.linger, socket.xpub_verbose, socket.xpub_nodrop = self._depth, 0, True, True
        socket.bind(self._address)
        for _ in range(self._readers):
            socket.recv()
        return self._sending(socket)

    def receiver(self) -> Any:
        (socket := self._socket(zmq.SUB)).subscribe(b"")
        return self._receiving(socket)


class ZeroMQ(Transport):
    def channel(self, payload: NewTensor, depth: int) -> _Channel:
        return _Channel(payload.size_bytes, depth)

    def topic(self, payload: NewTensor, depth: int, readers: int) -> _Topic:
        return _Topic(payload.size_bytes, depth, readers)
