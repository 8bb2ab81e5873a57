"""Parsing settings from arguments and environment variables, and printing sizes."""

import contextlib
import math
import os
import re

_UNITS = "kmgtp"
_MAX_BYTES = 1 << 62
_FLAGS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def parse_size(value: object, setting: str) -> int:
    """A number of bytes. Every unit is a power of 1024, as in Docker: 8G, 8gb and 8 GiB are the same."""
    amount = -1.0
    if isinstance(value, str):
        if match := re.fullmatch(r"(\d+\.?\d*(?:e\d+)?|\.\d+)\s*(?:([kmgtp])i?)?b?", value.strip().lower()):
            amount = float(match[1]) * 1024 ** (_UNITS.index(match[2]) + 1 if match[2] else 0)
    elif not isinstance(value, bool) and hasattr(value, "__float__"):
        with contextlib.suppress(OverflowError):
            amount = float(value)
    if not 0 <= amount <= _MAX_BYTES:
        raise ValueError(f"{setting} must be a size, such as 8G, '1.5 GiB' or a number of bytes, not {value!r}")
    return int(amount)


def parse_limit(value: object, setting: str) -> int:
    size = parse_size(value, setting)
    if size < 1 << 20:
        raise ValueError(f"{setting} must be at least 1 MiB, not {value!r}. A number with no unit counts bytes.")
    return size


def parse_flag(value: object, setting: str) -> bool:
    try:
        return _FLAGS[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"{setting} must be 1 or 0 (or true, false, yes, no, on, off), not {value!r}") from None


def parse_seconds_as_ns(value: object, setting: str) -> int:
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(f"{setting} must be a number of seconds, 0 or more, not {value!r}")
    return int(min(seconds, 1e9) * 1e9)


# For each setting: its field of zl_settings_t, and how to read it.
_SETTINGS = {
    "limit": ("limit_bytes", parse_limit),
    "cache_limit": ("cache_limit_bytes", parse_size),
    "verify": ("verify", parse_flag),
    "pin": ("pin", parse_flag),
    "grace": ("grace_ns", parse_seconds_as_ns),
}


def from_arguments(**values: object) -> dict[str, int]:
    """Values for the fields of ``zl_settings_t``, from those arguments that are not None."""
    return {
        field: parse(values[name], name) for name, (field, parse) in _SETTINGS.items() if values.get(name) is not None
    }


def from_environment() -> dict[str, int]:
    """Values for the fields of ``zl_settings_t``, from those ZEROLINK_* variables that are set."""
    fields = {}
    for name, (field, parse) in _SETTINGS.items():
        variable = f"ZEROLINK_{name.upper()}"
        if value := os.environ.get(variable, "").strip():
            fields[field] = parse(value, variable)
    return fields


def flag_from_environment(variable: str) -> bool:
    return parse_flag(os.environ.get(variable, "").strip() or False, variable)


def format_size(nbytes: float) -> str:
    power = min(int(max(nbytes, 1)).bit_length() - 1, 50) // 10
    if power == 0:
        return f"{nbytes:.0f} B"
    return f"{nbytes / 1024**power:.1f}".removesuffix(".0") + f" {_UNITS[power - 1].upper()}iB"
