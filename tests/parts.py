"""Dividing the tests, for `pytest --part`.

A test is long if it is marked so, is a storm of kills, or starts a new interpreter, which takes seconds to import
torch. Those are about one test in eight, and take most of the time. `quick` is all the others, and `long` just those.
`sample` is for a run on other versions: the quick tests, and a fixed few of the long ones.

`--thin` names folders of which to take only a fixed few. In the long part that thins just a test's variants.
"""

import inspect
import types
import zlib

NAMES = "all", "quick", "long", "sample"
_LONG_ONE_IN, _THIN_ONE_IN = 20, 5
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


def includes(part, item, thin_folders):
    def is_one_in(count):
        return zlib.crc32(item.name.encode()) % count == 0

    is_spared = item.path.parent.name not in thin_folders or is_one_in(_THIN_ONE_IN)
    if part == "sample":
        return is_one_in(_LONG_ONE_IN) if _is_long(item) else is_spared
    if part == "long":
        return _is_long(item) and (is_spared or not hasattr(item, "callspec"))
    return part == "all" or not _is_long(item)
