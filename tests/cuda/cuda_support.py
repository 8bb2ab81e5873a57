"""Helpers that work on every tier, and in child processes."""

import contextlib
import ctypes
import os
import subprocess
import sys
import textwrap

import pytest

from zerolink_mp.cuda import _driver, vmm

on_standins = pytest.mark.tiers("driver", "sim")


@contextlib.contextmanager
def mapped(allocation):
    """Yield an address at which the allocation's own device can read and write it."""
    with vmm.reserve(allocation.device, allocation.size_bytes) as reservation:
        reservation.map(allocation).set_access([allocation.device])
        yield reservation.address


def write(address, data, device=0):
    buffer = ctypes.create_string_buffer(data, len(data))
    with _driver.context(device):
        _driver.call("cuMemcpy", address, ctypes.addressof(buffer), len(data))
        _driver.call("cuCtxSynchronize")


def read(address, size_bytes, device=0):
    buffer = ctypes.create_string_buffer(size_bytes)
    with _driver.context(device):
        _driver.call("cuMemcpy", ctypes.addressof(buffer), address, size_bytes)
    return buffer.raw


@contextlib.contextmanager
def raises_code(code):
    with pytest.raises(vmm.DriverError) as caught:
        yield
    assert caught.value.code == code


@contextlib.contextmanager
def program(source, *, pass_fds=(), **variables):
    """Run `source` in a new interpreter, with text pipes to it, and kill it at the end of the block."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    command = [sys.executable, "-u", "-c", textwrap.dedent(source)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, pass_fds=pass_fds, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()
