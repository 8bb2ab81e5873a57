"""Loads the compiled extension, where there is one and the user has not turned it off."""

import sys
import warnings
from typing import TYPE_CHECKING

from .settings import flag_from_environment

__all__ = ["LOADED", "ffi", "lib", "native"]

LOADED = False
if TYPE_CHECKING:
    from .. import _native as native
    from .._native import ffi, lib
else:
    native = ffi = lib = None
    if sys.platform == "linux" and not flag_from_environment("ZEROLINK_DISABLE"):
        try:
            import zerolink_mp._native as native
        except ImportError as error:
            warnings.warn(
                f"zerolink_mp cannot load its C extension ({error}), so it behaves as torch.multiprocessing. "
                "Install the package with pip, on a Python that has the GIL.",
                RuntimeWarning,
                stacklevel=2,
            )
        else:
            ffi, lib = native.ffi, native.lib
            lib.zl_python_install(id(native))
            LOADED = True
