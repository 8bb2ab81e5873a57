"""Loads the compiled extension. Off Linux, with ZEROLINK_DISABLE, or if it will not load, all three names are None."""

import functools
import sys
from typing import TYPE_CHECKING, Any

from .log import warn_once
from .settings import flag_from_environment

__all__ = ["ffi", "lib", "native"]


class _Lib:
    """cffi's view of the C headers. A call that could not get the pool's lock raises the reason."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(native.lib, name)
        vars(self)[name] = functools.partial(native.checked, found) if name.startswith("zl_") else found
        return vars(self)[name]


if TYPE_CHECKING:
    from .. import _native as native
    from .._native import ffi, lib
else:
    native = ffi = lib = None
    if sys.platform == "linux" and not flag_from_environment("ZEROLINK_DISABLE"):
        try:
            import zerolink_mp._native as native
        except ImportError as error:
            warn_once(
                f"cannot load its C extension ({error}), so it behaves as torch.multiprocessing",
                "install the package with pip, on a Python that has the GIL.",
            )
        else:
            ffi, lib = native.ffi, _Lib()
            native.lib.zl_python_install(id(native))
