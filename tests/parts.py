"""Dividing the tests, for `pytest --part`.

A test is long if it is marked so, is a storm of kills, or starts a new interpreter, which takes seconds to import
torch. Those are about one test in eight, and take most of the time. `quick` is all the others, and `long` just those.
`sample` is the quick tests and a fixed few of the long ones.
"""

import inspect
import types
import zlib

NAMES = "all", "quick", "long", "sample"
_SAMPLED_ONE_IN = 10
_SIGNS_OF_AN_INTERPRETER = {"executable", "spawn"}


def _words_in(code):
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _words_in(constant)
        elif isinstance(constant, str):
            yield constant


def _starts_an_interpreter(function, seen):
    """It follows the function's calls through the code of the tests."""
    function = inspect.unwrap(function) if isinstance(function, types.FunctionType) else None
    if function is None or function in seen or "/tests/" not in function.__code__.co_filename:
        return False
    seen.add(function)
    words = set(_words_in(function.__code__))
    return bool(words & _SIGNS_OF_AN_INTERPRETER) or any(
        _starts_an_interpreter(function.__globals__.get(word), seen) for word in words
    )


def _is_long(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return (
        item.get_closest_marker("long") is not None
        or "storm" in item.name
        or any(isinstance(value, str) and value == "spawn" for value in values)
        or _starts_an_interpreter(item.function, set())
    )


def includes(part, item):
    if not _is_long(item):
        return part != "long"
    return part in ("all", "long") or (part == "sample" and zlib.crc32(item.name.encode()) % _SAMPLED_ONE_IN == 0)
