"""Checking the arguments that a Pool and an executor have in common."""

import numbers
import os


def cpu_count() -> int:
    """As the standard pools count, which from Python 3.13 is the cores that this process may use."""
    return getattr(os, "process_cpu_count", os.cpu_count)() or 1


def check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be >= {least}, not {value}")


def check_initializer(initializer: object) -> None:
    if initializer is not None and not callable(initializer):
        raise TypeError("initializer must be a callable")
