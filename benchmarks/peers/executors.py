"""Pebble and loky, which are executors that outlive their workers or replace them."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from workloads.transports import Transport


class Pebble(Transport):
    @contextlib.contextmanager
    def executor(self, workers: int) -> Iterator[Any]:
        import pebble

        with pebble.ProcessPool(workers, context=self.context) as pool:
            yield SimpleNamespace(submit=lambda function, *arguments: pool.schedule(function, arguments))


class Loky(Transport):
    def executor(self, workers: int) -> Any:
        import loky

        # Its default, cloudpickle, is slower, and these tasks do not need it.
        loky.set_loky_pickler("pickle")
        return loky.ProcessPoolExecutor(workers, context=self.context)
