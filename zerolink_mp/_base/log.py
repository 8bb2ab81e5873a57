"""The ``zerolink_mp`` logger, and warnings that a process gives only once."""

import logging
import warnings

logger = logging.getLogger("zerolink_mp")

_warned: set[str] = set()


def warn_once(consequence: str, reason: object) -> None:
    """`consequence` completes a sentence that starts with the package's name. Each is given only once."""
    if consequence not in _warned:
        _warned.add(consequence)
        warnings.warn(f"zerolink_mp {consequence}: {reason}", RuntimeWarning, stacklevel=2)
