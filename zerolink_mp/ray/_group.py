"""A group of actors, as its driver sees it."""

from __future__ import annotations

import contextlib
import operator
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import ray
from ray.exceptions import RayActorError, RayTaskError

from .._base import errors, settings
from .._memory.statistics import Stats
from .._tensors.devices import DeviceLike
from . import _by_value, _cluster
from ._broadcast import Broadcast, Stored, stored
from ._contents import take_apart
from ._parcels import Parcel, Shipment, is_verifying, this_node
from ._worker import Worker

T = TypeVar("T")


class WorkerDiedError(errors.WorkerDiedError):
    """A worker of a `WorkerGroup` ended in the middle of a call. The group's next call replaces it."""

    __module__ = "zerolink_mp.ray"


@dataclass(eq=False)
class _Remote:
    """A worker, as the driver knows it."""

    index: int
    actor: Any
    node: str = ""
    pid: int = 0


class _Call(NamedTuple):
    worker: _Remote
    position: int
    arguments: Shipment
    result_key: str


def _new_key() -> str:
    return uuid.uuid4().hex


class WorkerGroup:
    """Ray actors that exchange tensors with the driver through the pool, wherever they share its node.

    Args:
        num_workers: How many actors to spread over the cluster. If Ray is not running, a local cluster is started.
        devices: ``"cpu"``; ``"cuda"`` for an equal share of the cluster's GPUs, chosen by Ray; or a list of devices
            that the workers take in turn. The default is ``"cuda"`` if the cluster has GPUs.
        limit: The most memory that each worker's own pool may take, such as ``"8G"``.
        verify: Whether to take a checksum of each tensor at its send, and check it at its receipt.
        start_timeout: For how many seconds to wait for Ray to place and start a worker.
    """

    __module__ = "zerolink_mp.ray"

    def __init__(
        self,
        num_workers: int,
        *,
        devices: _cluster.Devices = None,
        limit: int | float | str | None = None,
        verify: bool | None = None,
        start_timeout: float = 120,
    ) -> None:
        if isinstance(num_workers, bool) or not hasattr(num_workers, "__index__") or num_workers < 1:
            raise ValueError(f"num_workers must be a whole number, 1 or more, not {num_workers!r}")
        wanted = _cluster.parse_devices(devices)
        self._limit = None if limit is None else settings.parse_limit(limit, "limit")
        self._verify = is_verifying() if verify is None else settings.parse_flag(verify, "verify")
        self._start_timeout_s = settings.parse_seconds_as_ns(start_timeout, "start_timeout") / 1e9
        self._workers: dict[int, _Remote] = {}
        self._broadcasts: set[str] = set()
        self._forgotten: deque[str] = deque()  # broadcasts whose handles have gone
        self._turn, self._closing = threading.RLock(), threading.Lock()
        self._closed = False
        self._must_disconnect = _cluster.connect()
        try:
            self._seats = _cluster.seats(operator.index(num_workers), wanted)
            self._fill_seats()
        except BaseException:
            self.shutdown()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def map(self, function: Callable[..., T], iterable: Iterable[Any], /, *iterables: Iterable[Any]) -> list[T]:
        """As ``list(map(...))``, with each call on the next free worker. The first failure is raised at once."""
        if not callable(function):
            raise TypeError(f"map() takes a function first, not {type(function).__name__}")
        items = enumerate(zip(iterable, *iterables, strict=False))
        with self._call():
            key, shipment = _new_key(), Shipment(take_apart(function), self._verify)
            try:
                self._distribute(key, shipment, list(self._workers.values()))
                return self._run_all(key, items)
            finally:
                self._drop(key)

    def broadcast(self, obj: T) -> Broadcast[T]:
        """Puts a snapshot of `obj` on each node once. A mapped function reads it as the handle's ``value``."""
        with self._call():
            contents = take_apart(obj)
            contents = contents._replace(tensors=_by_value.copy_of(contents.tensors).land())
            key, snapshot = _new_key(), Stored(contents.assemble(), Shipment(contents, self._verify))
            try:
                self._distribute(key, snapshot.shipment, list(self._workers.values()))
            except BaseException:
                self._drop(key)
                raise
            handle: Broadcast[T] = Broadcast(key)
            stored[key] = snapshot
            self._broadcasts.add(key)
            # A finalizer may interrupt Ray's own code, so it must not call Ray. The next `_call` tells the workers.
            weakref.finalize(handle, self._forgotten.append, key)
            return handle

    def stats(self, device: DeviceLike = "cpu") -> dict[str, dict[int, Stats]]:
        """The figures of each worker's own pool, by Ray's node id and then by the worker's number."""
        with self._call():
            by_node: dict[str, dict[int, Stats]] = {}
            for worker, figures in self._ask(self._workers.values(), "stats", device).items():
                by_node.setdefault(worker.node, {})[worker.index] = figures
            return {node: dict(sorted(workers.items())) for node, workers in by_node.items()}

    def shutdown(self) -> None:
        """Ends the workers, busy or not, and Ray if the group started it. Tensors already received stay valid."""
        with self._closing:
            if self._closed:
                return
            self._closed = True
            for worker in list(self._workers.values()):
                self._dismiss(worker)
        with self._turn:  # A call on another thread now fails. Wait for it to return before ending Ray.
            while self._broadcasts:
                del stored[self._broadcasts.pop()]
            if self._must_disconnect:
                _cluster.disconnect()

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        """Lets one caller in at a time, once every worker is idle and the dead ones have been replaced."""
        with self._turn:
            self._require_open()
            while self._forgotten:
                self._broadcasts.remove(key := self._forgotten.popleft())
                del stored[key]
                self._drop(key)
            for worker, answer in [(worker, worker.actor.ping.remote()) for worker in list(self._workers.values())]:
                with contextlib.suppress(WorkerDiedError):
                    self._get(worker, answer, "while it was idle")
            self._fill_seats()
            yield

    def _require_open(self) -> None:
        if self._closed or not ray.is_initialized():
            raise RuntimeError("this WorkerGroup has been shut down, or Ray has. Make a new one.")

    def _dismiss(self, worker: _Remote) -> None:
        if self._workers.pop(worker.index, None) is not None and ray.is_initialized():
            ray.kill(worker.actor)

    def _fill_seats(self) -> None:
        """Starts each missing worker, and gives it the broadcast objects."""
        new = []
        try:
            with self._closing:
                self._require_open()
                for index, seat in enumerate(self._seats):
                    if index not in self._workers:
                        actor = ray.remote(Worker).options(**seat.options)
                        self._workers[index] = worker = _Remote(index, actor.remote())
                        new.append(worker)
            if new:
                self._set_up(new)
                for key in self._broadcasts:
                    self._distribute(key, stored[key].shipment, new)
        except BaseException:
            for worker in new:
                self._dismiss(worker)
            raise

    def _set_up(self, new: list[_Remote]) -> None:
        answers = [one.actor.set_up.remote(self._seats[one.index].gpu, self._limit, self._verify) for one in new]
        if late := ray.wait(answers, num_returns=len(answers), timeout=self._start_timeout_s)[1]:
            raise TimeoutError(
                f"{len(late)} of {len(new)} workers did not start within {self._start_timeout_s:g} s. Ray has these "
                f"resources free: {ray.available_resources()}. Free its GPUs, change devices=, or raise start_timeout."
            )
        for worker, answer in zip(new, answers, strict=True):
            worker.node, worker.pid = self._get(worker, answer, "while it started")

    def _get(self, worker: _Remote, answer: Any, when: str) -> Any:
        try:
            return ray.get(answer)
        except RayActorError as error:
            if isinstance(error, RayTaskError):  # The worker lives: the user's function called an actor that died.
                raise
            self._require_open()
            self._dismiss(worker)
            where = f" (pid {worker.pid} on node {worker.node})" if worker.pid else ""
            raise WorkerDiedError(
                f"worker {worker.index}{where} died {when}. It may have crashed, run out of memory or lost its node; "
                "Ray's account is above. The group's next call replaces it, with the broadcast objects.",
                pid=worker.pid or None,
            ) from error

    def _ask(self, workers: Iterable[_Remote], method: str, *arguments: object) -> dict[_Remote, Any]:
        answers = {worker: getattr(worker.actor, method).remote(*arguments) for worker in list(workers)}
        return {worker: self._get(worker, answer, "before it could answer") for worker, answer in answers.items()}

    def _drop(self, key: str) -> None:
        for worker in list(self._workers.values()):
            worker.actor.drop.remote(key)

    def _distribute(self, key: str, shipment: Shipment, workers: list[_Remote]) -> None:
        """Stores an object in each of `workers`, with as few copies as it can.

        A worker gets a copy only if it can reach neither the driver's memory nor that of a donor, which is a worker on
        its node that has the object already.
        """

        def offer(parcel: Parcel, node: str) -> None:
            for worker, took in self._ask((one for one in workers if one.node == node), "store", key, parcel).items():
                if took:
                    workers.remove(worker)

        if not shipment.contents.tensors:
            self._ask(workers, "store", key, shipment.by_value())
            return
        donors = [worker for worker in list(self._workers.values()) if worker not in workers]
        workers, copy = list(workers), None
        if any(worker.node == this_node() for worker in workers):
            offer(shipment.by_handle(), this_node())
        while workers:
            if not donors:
                copy = copy or ray.put(shipment.by_value())
                donors = list({worker.node: worker for worker in workers}.values())
                self._ask(donors, "store", key, copy)
                workers = [worker for worker in workers if worker not in donors]
            donor = donors.pop()
            if any(worker.node == donor.node for worker in workers):
                offer(self._ask([donor], "pass_on", key)[donor], donor.node)

    def _run_all(self, function_key: str, items: Iterator[tuple[int, tuple[Any, ...]]]) -> list[Any]:
        running: dict[Any, _Call] = {}
        results: dict[int, Any] = {}

        def submit(call: _Call, parcel: Parcel) -> None:
            running[call.worker.actor.run.remote(function_key, parcel, call.result_key, this_node())] = call

        def give_work(worker: _Remote) -> None:
            if (item := next(items, None)) is not None:
                call = _Call(worker, item[0], Shipment(take_apart(item[1]), self._verify), _new_key())
                submit(call, call.arguments.for_node(worker.node))

        try:
            for worker in list(self._workers.values()):
                give_work(worker)
            while running:
                (answer,), _ = ray.wait(list(running))
                call = running[answer]
                if (parcel := self._get(call.worker, answer, f"while it ran item {call.position}")) is None:
                    submit(call, call.arguments.by_value())
                else:
                    results[call.position] = self._open_result(call, parcel)
                    give_work(call.worker)
                del running[answer]
            self._require_open()
            return [results[position] for position in range(len(results))]
        finally:
            for call in running.values():
                call.worker.actor.drop.remote(call.result_key)
            results.clear()  # or a traceback would hold their blocks
            running.clear()

    def _open_result(self, call: _Call, parcel: Parcel) -> Any:
        if (contents := parcel.open()) is None:
            answer = call.worker.actor.copy_result.remote(call.result_key)
            contents = self._get(call.worker, answer, f"before it handed over item {call.position}").open()
        if parcel.handles is not None:
            call.worker.actor.drop.remote(call.result_key)
        return contents.assemble()
