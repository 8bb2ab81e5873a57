"""The pool's figures for Prometheus. They are kept in the pool, so one process's endpoint covers the whole job."""

import operator
import threading
from collections.abc import Iterator, Mapping
from typing import Self

try:
    import prometheus_client
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
except ImportError as error:
    raise ImportError(
        "zerolink_mp.metrics needs prometheus_client. Install it with: pip install prometheus_client"
    ) from error

from . import _memory
from ._base import forks
from ._memory import census
from ._memory.fallbacks import Fallback
from ._tensors import devices

__all__ = ["Collector", "Server", "render", "serve"]

_BY_DEVICE = {
    "live_bytes": "Bytes of the storages, cached samples and unread messages that something still refers to.",
    "live_blocks": "Storages and unread messages that something still refers to.",
    "resident_bytes": "Memory that the pool has taken, live or cached.",
    "pinned_bytes": "The part of resident memory that is in pinned slabs.",
    "peak_bytes": "The highest live bytes so far.",
    "limit_bytes": "The most memory that the pool's blocks may take.",
}


def _counter(name: str, value: int, documentation: str) -> Metric:
    return CounterMetricFamily(f"zerolink_{name}", documentation, value)


def _gauge(name: str, value: int, documentation: str) -> Metric:
    return GaugeMetricFamily(f"zerolink_{name}", documentation, value)


def _by_device(name: str, values: Mapping[str, float], documentation: str) -> Metric:
    family = GaugeMetricFamily(f"zerolink_{name}", documentation, labels=["device"])
    for device, value in values.items():
        family.add_metric([device], value)
    return family


def _families(found: census.Census) -> Iterator[Metric]:
    """No label names a process or a queue, since the number of time series would then grow without bound."""
    traffic = found.traffic
    yield _counter("tensors_sent", traffic.tensors_sent, "Tensors sent through the pool.")
    yield _counter("copied_bytes", traffic.copied_bytes, "Bytes of storages copied into the pool.")
    yield _counter("zero_copy_bytes", traffic.zero_copy_bytes, "Bytes sent with no copy, being in the pool already.")

    for name, documentation in _BY_DEVICE.items():
        yield _by_device(name, {device: getattr(stats, name) for device, stats in found.devices.items()}, documentation)
    fragmentation = {device: found.fragmentation(device) for device in found.devices}
    yield _by_device("fragmentation_ratio", fragmentation, "The share of the pages or slabs in use that is not live.")
    yield _gauge("published_bytes", found.published_bytes, "Bytes of published objects.")

    yield _gauge("unread_messages", found.unread_messages, "Messages waiting in all queues.")
    yield _gauge("unread_tensors", found.unread_tensors, "Tensors sent and not yet received, over every channel.")
    yield _gauge("unread_bytes", found.unread_bytes, "Bytes of unread messages and tensors, each storage once.")
    depths = [queue.messages for queue in found.queues]
    yield _gauge("queues", len(depths), "Queues in the pool.")
    yield _gauge("queue_depth", max(depths, default=0), "Messages waiting in the deepest queue.")
    yield _gauge("topics", sum(each.kind == "topic" for each in found.backlogs), "Topics in the pool.")
    yield _gauge("processes", sum(member.alive for member in found.members), "Living processes that use the pool.")

    yield _gauge("cached_samples", sum(cache.samples for cache in found.caches), "Samples that CachedDatasets keep.")
    yield _gauge("cached_sample_bytes", sum(cache.size_bytes for cache in found.caches), "Memory of CachedDatasets.")
    yield _counter("sample_hits", found.sample_hits, "Reads of a CachedDataset that found the sample.")
    yield _counter("sample_misses", found.sample_misses, "Reads of a CachedDataset that had to make the sample.")

    fallbacks = CounterMetricFamily("zerolink_fallbacks", "Times that the usual path was not taken.", labels=["reason"])
    for reason in Fallback:
        fallbacks.add_metric([reason.name], found.devices["cpu"].fallback_reasons.get(reason.name, 0))
    yield fallbacks
    yield _counter("leases_recovered", found.leases_recovered, "Leases taken back from processes that had ended.")
    yield _counter("repairs", found.repairs, "Changes to the pool undone because a process died in the middle.")
    yield _counter("integrity_failures", found.integrity_failures, "Tensors that failed their checksum under verify.")
    yield _counter("loader_restarts", found.loader_restarts, "Workers of a DataLoader that died and were replaced.")
    yield _gauge(
        "pool_enabled", int(devices.host.has_pool), "0 where the package only stands in for torch.multiprocessing."
    )


class Collector(registry.Collector):
    """For a registry of your own, beside your own metrics: ``registry.register(Collector())``."""

    def describe(self) -> Iterator[Metric]:
        return _families(census.Census())

    def collect(self) -> Iterator[Metric]:
        """As ``stats()`` does, it first takes back what dead processes held."""
        if not devices.host.has_pool:
            return self.describe()
        _memory.collect()
        return _families(census.take(_memory.home(), locked=True))


def _new_registry() -> prometheus_client.CollectorRegistry:
    own = prometheus_client.CollectorRegistry()
    own.register(Collector())
    return own


def render() -> str:
    """The metrics in Prometheus's text format."""
    return prometheus_client.generate_latest(_new_registry()).decode()


class Server:
    """A running endpoint, from `serve`. It does not keep the program alive, and a forked child does not get it."""

    def __init__(self, port: int, addr: str) -> None:
        try:
            self._http, self._thread = prometheus_client.start_http_server(port, addr, _new_registry())
        except (OSError, UnicodeError) as error:
            raise OSError(
                getattr(error, "errno", None),
                f"cannot serve metrics on {addr!r}, port {port}: {getattr(error, 'strerror', error)}. Give an address "
                "of this machine and a free port, or port=0 for any. One process's endpoint covers the whole job.",
            ) from error
        self._closing = threading.Lock()
        _running.add(self)

    @property
    def port(self) -> int:
        return self._http.server_port

    def close(self) -> None:
        """Stops serving and frees the port. Closing again does nothing."""
        if self not in _running:
            return
        with self._closing:
            self._http.shutdown()
            self._http.server_close()
            self._thread.join()
            _running.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def serve(port: int = 8000, addr: str = "127.0.0.1") -> Server:
    """Serves the metrics over HTTP from a background thread. With ``port=0`` the system chooses the port."""
    if isinstance(port, bool) or not hasattr(port, "__index__"):
        raise TypeError(f"port must be an integer, such as 8000, not {port!r}")
    if not 0 <= port <= 65535:
        raise ValueError(f"port must be from 1 to 65535, or 0 for any free one, not {port}")
    if not isinstance(addr, str):
        raise TypeError(f"addr must be a string, such as '127.0.0.1', not {addr!r}")
    return Server(operator.index(port), addr)


_running: set[Server] = set()


@forks.in_child
def _leave_ports_to_parent() -> None:
    """A DataLoader worker would otherwise keep the port bound after the parent has closed it."""
    while _running:
        _running.pop()._http.socket.close()
