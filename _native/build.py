"""The cffi build script for ``zerolink_mp._native``."""

from pathlib import Path

from cffi import FFI

# Relative to the project's root, where setuptools runs.
SOURCES = Path("_native")

# Each header's marked part is Python's to call. cffi must meet a type before its first use, so lower folders go first.
FOLDERS = ["base", "layout", "records", "pool", "device", "samples", "inspect"]
BEGIN, END = "/* cffi: begin */", "/* cffi: end */"
headers = [f"{folder}/{folder}.h" for folder in FOLDERS]
interface = "".join((SOURCES / header).read_text().split(BEGIN)[1].split(END)[0] for header in headers)
install = "void zl_python_install(uintptr_t module);"

# A C++ exception from torch's allocator passes through our C, which needs unwind tables on every architecture. But our
# cleanup functions must not run when Python ends a daemon thread at exit, since that thread does not have the GIL. They
# would with -fexceptions, which some distributions add to every build.
UNWINDING = ["-funwind-tables", "-fno-exceptions"]

builder = FFI()
builder.cdef(interface + install)
builder.set_source(
    "zerolink_mp._native",
    "".join(f'#include "{header}"\n' for header in headers) + install,
    sources=sorted(map(str, SOURCES.rglob("*.c"))),
    depends=sorted(map(str, SOURCES.rglob("*.h"))),
    include_dirs=[str(SOURCES)],
    define_macros=[("_GNU_SOURCE", "1"), ("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-std=c11", "-O2", "-flto", "-fvisibility=hidden", *UNWINDING],
    extra_link_args=["-O2", "-flto", "-pthread"],
    py_limited_api=True,
)
