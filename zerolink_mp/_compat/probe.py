"""Trying a private part of torch before relying on it.

A part is a function that fetches something private, tries it on scratch data and returns it. If that raises, the part
is None from then on, and its callers do without. It is tried when first needed, which keeps the import quick.
"""

import contextlib
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._base.log import warn_once

T = TypeVar("T")

_parts: dict[str, Callable[[], object]] = {}
_results: dict[str, Any] = {}
_faults: dict[str, str] = {}


def part(loss: str) -> Callable[[Callable[[], T]], Callable[[], T | None]]:
    """`loss` says what happens without the part. A trial returns None if this torch is not meant to have it."""

    def decorate(trial: Callable[[], T]) -> Callable[[], T | None]:
        name = trial.__name__.replace("_", " ")

        def run() -> T | None:
            try:
                # The first caller may be under a dispatch mode, such as that of fake tensors, which spoils a trial.
                with getattr(torch._C, "_DisableTorchDispatch", contextlib.nullcontext)():
                    return trial()
            except Exception as error:
                _faults[name] = f"{type(error).__name__}: {error}".rstrip(".") + f". So {loss}."
            warn_once(
                f"cannot use this torch's {name}", f"{_faults[name]} Install another torch or a newer zerolink_mp."
            )
            return None

        def tried() -> T | None:
            if name not in _results:  # not functools.cache, which torch.compile would look through
                _results[name] = (torch.compiler.disable(run) if "torch._dynamo" in sys.modules else run)()
            return _results[name]  # type: ignore[no-any-return]

        _parts[name] = tried
        return tried

    return decorate


def is_before(major: int, minor: int) -> bool:
    """Whether torch is older than that release. A pre-release, such as 2.10.0a0+gitb558c98, counts as its release."""
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (major, minor)


def expect(condition: object, claim: str) -> None:
    if not condition:
        raise AssertionError(f"it is no longer true that {claim}")


def table() -> tuple[list[str], dict[str, str]]:
    """Tries every part. Returns the names of those that work, and what is wrong with each that should and does not."""
    return [name for name, tried in _parts.items() if tried() is not None], _faults
