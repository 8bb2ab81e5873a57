"""Carrying an exception from a worker to the training loop, with its type and its fields."""

from __future__ import annotations

import contextlib
import pickle
import sys
import traceback
from types import MemberDescriptorType
from typing import Any, NoReturn

from ..._compat import loaders


class WorkerTraceback(Exception):
    """The ``__cause__`` of an error from a worker."""


class Failure(loaders.ErrorWrapper):  # type: ignore[misc]
    """Pickle alone would call the exception's class with its ``args``, which few custom classes are written for."""

    def __init__(self, error: BaseException | None = None, where: str = "") -> None:
        error = sys.exception() if error is None else error
        assert error is not None
        self.where = where
        self.text = "".join(traceback.format_exception(error)) if where else ""
        self.summary = traceback.format_exception_only(error)[0].strip()
        builtin = next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins")
        self.whole = _dumps(error)
        self.pickles_itself = any(
            getattr(type(error), name) is not getattr(builtin, name) for name in ("__reduce__", "__reduce_ex__")
        )
        self.classes = [_dumps(cls) for cls in type(error).__mro__ if issubclass(cls, BaseException)]
        self.arguments = [_Value(argument) for argument in builtin.__reduce__(error)[1]]  # type: ignore[call-arg]
        self.fields = {name: _Value(value) for name, value in _fields(error).items()}

    def reraise(self) -> NoReturn:
        raise self._rebuild()  # in a variable, it would make a cycle that keeps the iterator and its workers

    def _rebuild(self) -> BaseException:
        error = self._first_that_loads()
        if self.where:
            error.__cause__ = WorkerTraceback(f"{self.where}:\n{self.text.rstrip()}")
            with contextlib.suppress(Exception):  # a frozen dataclass takes no note
                error.add_note(f"Raised {self.where}.")
        return error

    def _first_that_loads(self) -> BaseException:
        ways: list[tuple[Any, bytes]] = [(self._assemble, pickled) for pickled in self.classes]
        ways.insert(0 if self.pickles_itself else 1, (pickle.loads, self.whole))
        for load, pickled in ways:
            with contextlib.suppress(Exception):
                if isinstance(error := load(pickled), BaseException):
                    return error
        return RuntimeError(self.summary)

    def _assemble(self, pickled_class: bytes) -> Any:
        cls = pickle.loads(pickled_class)
        builtin = next(base for base in cls.__mro__ if base.__module__ == "builtins")
        arguments = [argument.load() for argument in self.arguments]
        error = builtin.__new__(cls, *arguments)
        builtin.__init__(error, *arguments)
        for name, value in self.fields.items():
            with contextlib.suppress(AttributeError):  # it is read-only, and so was set from the arguments
                object.__setattr__(error, name, value.load())
        return error


class _Value:
    """One that cannot be pickled, or not loaded, arrives as its repr."""

    def __init__(self, value: object) -> None:
        self.pickled = _dumps(value)
        try:
            self.text = repr(value)[:1000]
        except Exception:
            self.text = object.__repr__(value)

    def load(self) -> Any:
        try:
            return pickle.loads(self.pickled)
        except Exception:
            return self.text


def _dumps(value: object) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception:
        return b""


def _fields(error: BaseException) -> dict[str, Any]:
    fields = {"args": error.args, **vars(error)} if isinstance(error, OSError) else dict(vars(error))
    for cls in type(error).__mro__:
        for name, member in vars(cls).items():
            # An AttributeError refers to the object that lacked the attribute, which may be the whole dataset.
            is_slot = isinstance(member, MemberDescriptorType) and (cls, name) != (AttributeError, "obj")
            if is_slot and not name.startswith("__") and hasattr(error, name):
                value = getattr(error, name)
                if value is not None or cls.__module__ != "builtins":  # an OSError would print a None that was set
                    fields[name] = value
    return fields
