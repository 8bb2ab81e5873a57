"""Builds the C pool on Linux. Elsewhere the package is pure Python, and behaves as torch.multiprocessing."""

import sys
import sysconfig

from setuptools import setup

# The extension relies on the GIL, and free-threaded Python has no abi3.
if sys.platform == "linux" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup(cffi_modules=["_native/build.py:builder"], options={"bdist_wheel": {"py_limited_api": "cp311"}})
else:
    setup()
