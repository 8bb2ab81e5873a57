"""The shared layout cannot change without a new ZL_LAYOUT_VERSION."""

import re
import shutil

import pytest
from c_programs import NATIVE
from fingerprint import code_of, fingerprint, names_in

# One line for each version. Only ever add one: processes with the same version trust each other's bytes, so a line
# that is edited lets two builds corrupt each other's pools.
FINGERPRINTS = {
    3: "4e68ccb37614960f",
    4: "c2ac6f32e824b8bf",
    5: "d2b31ebccca7ce02",
    6: "7c1f5e71d9e8b8ff",
    7: "4b16958a43202aae",
}
LATEST = max(FINGERPRINTS)
RAISE_THE_VERSION = f"Raise ZL_LAYOUT_VERSION to {LATEST + 1}"

HEADER, HANDLE = "layout/layout.h", "layout/handle.c"
# A file, a text in it, and what to put in its place.
CHANGES = {
    "field added in padding": (HEADER, "uint32_t scope; ", "uint32_t scope, spare; "),
    "field removed before padding": (HEADER, "uint32_t to_free;", ""),
    "setting added": (HEADER, "uint64_t limit_bytes;", "uint64_t spare_bytes, limit_bytes;"),
    "fields of one type exchanged": (
        HEADER,
        "uint32_t tickets_end, members_end;",
        "uint32_t members_end, tickets_end;",
    ),
    "member's field retyped": (HEADER, "uint32_t uses_gpu;", "float uses_gpu;"),
    "slab's fields exchanged": (HEADER, "device, use, shift, blocks;", "device, shift, use, blocks;"),
    "journal entry retyped": (HEADER, "uint64_t old;", "int64_t old;"),
    "alignment": (HEADER, "_Alignas(16) uint64_t length;", "_Alignas(8) uint64_t length;"),
    "packing": (HEADER, "typedef struct zl_slab {", "typedef struct __attribute__((packed)) zl_slab {"),
    "new struct": (HEADER, "typedef struct zl_undo {", "struct zl_topic { int readers; };\ntypedef struct zl_undo {"),
    "kind inserted": (HEADER, "    ZL_SCOPE, ", "    ZL_SPARE, ZL_SCOPE, "),
    "events exchanged": (HEADER, "ZL_READABLE, ZL_WRITABLE,", "ZL_WRITABLE, ZL_READABLE,"),
    "enum value": (HEADER, "ZL_RUN_SPAN = 0x300", "ZL_RUN_SPAN = 0x400"),
    "macro": (HEADER, "(UINT64_C(1) << 32)", "(UINT64_C(1) << 33)"),
    "sections exchanged": (
        HEADER,
        "g.resident = g.pages + pages * sizeof(zl_page_t);",
        "g.resident = g.pages, g.pages += pages / 8;",
    ),
    "size of a table": (HEADER, "2 * g.max_blocks", "3 * g.max_blocks"),
    "size classes": (HEADER, "return 64 * (size_class + 1);", "return 32 * (size_class + 9);"),
    "slots in a span": (HEADER, "zl_min(64, ZL_SPAN_BYTES", "zl_min(32, ZL_SPAN_BYTES"),
    "handle's fields exchanged": (HEADER, "int32_t pid, fd;", "int32_t fd, pid;"),
    "view's fields exchanged": (HEADER, "uint16_t dtype, item_bytes;", "uint16_t item_bytes, dtype;"),
    "checksum": (HANDLE, "state >> 32", "state >> 31"),
    "view's encoding": (HANDLE, "list_bytes, view->strides, list_bytes);", "list_bytes, view->shape, list_bytes);"),
}
HARMLESS = {
    "comment": (HEADER, "uint64_t old;", "uint64_t /* it's { */ old; // typedef struct x;\n"),
    "spacing": (HEADER, "uint32_t device, use, shift, blocks;", "uint32_t\n\tdevice ,use,  shift,blocks ;"),
    "continued line": (HEADER, "#define ZL_NO_PAGE ", "#  define ZL_NO_PAGE \\\n  "),
    "last comma": (HEADER, "ZL_IN_SERVICE, ZL_RETIRED }", "ZL_IN_SERVICE, ZL_RETIRED, }"),
    "new function": (HEADER, "bool zl_make_contiguous(", "int zl_new(void);\nbool zl_make_contiguous("),
    "function rewritten": (HEADER, "2 * g.max_blocks", "g.max_blocks << 1"),
}


def complaint(root, scratch):
    """What to do about the tree's layout, or None. A changed layout's fingerprint is shown only for a new version."""
    version, found = fingerprint(root, scratch)
    if version == LATEST and found == FINGERPRINTS[LATEST]:
        return None
    if version == LATEST + 1:
        return f'The version is new. Add to FINGERPRINTS in tests/native/test_c_layout.py:  {version}: "{found}",'
    return (
        f"The shared layout is not that of version {LATEST}, so this build and older ones would misread each other's "
        f"pools and handles. {RAISE_THE_VERSION} in _native/{HEADER} and run this test again, or undo the change."
    )


def changed_copy(folder, *changes):
    copy = shutil.copytree(NATIVE, folder / "copy")
    for name, old, new in changes:
        text = (copy / name).read_text()
        assert text.count(old) == 1, f"{name} no longer has exactly one {old!r}: give this test another text to change"
        (copy / name).write_text(text.replace(old, new))
    return copy


def foreign_overlays(root):
    """Casts of a block's bytes to a type that layout.h does not have. zl_address() gives char *, so it takes a cast."""
    cast = re.compile(r"\((?:const )?([\w ]+?) ?\*\)\(?(?:zl_address\(|[\w>-]*pool->data\b)")
    allowed = names_in(root / HEADER) | {"char"}
    return {name for path in root.rglob("*.[ch]") for name in cast.findall(code_of(path))} - allowed


def test_the_layout_is_the_one_recorded_for_its_version(tmp_path):
    if advice := complaint(NATIVE, tmp_path):
        pytest.fail(advice, pytrace=False)


def test_nothing_shared_is_declared_outside_the_fingerprint():
    advice = f"Declare these in _native/{HEADER}. {RAISE_THE_VERSION}."
    assert not names_in(NATIVE / HEADER) & names_in(NATIVE / "base/base.h"), advice
    assert not foreign_overlays(NATIVE), advice


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_asks_for_a_new_version(tmp_path, change):
    assert RAISE_THE_VERSION in complaint(changed_copy(tmp_path, CHANGES[change]), tmp_path)


@pytest.mark.parametrize("change", HARMLESS)
def test_an_edit_that_changes_no_byte_keeps_the_fingerprint(tmp_path, change):
    assert complaint(changed_copy(tmp_path, HARMLESS[change]), tmp_path) is None


def test_only_a_new_version_is_told_its_fingerprint(tmp_path):
    raised = (HEADER, f"ZL_LAYOUT_VERSION = {LATEST}", f"ZL_LAYOUT_VERSION = {LATEST + 1}")
    for changes, told in [([CHANGES["macro"]], False), ([CHANGES["macro"], raised], True)]:
        copy = changed_copy(tmp_path / str(told), *changes)
        assert (fingerprint(copy, tmp_path)[1] in complaint(copy, tmp_path)) == told


def test_a_struct_from_elsewhere_over_a_block_is_found(tmp_path):
    overlay = ("channels/channels.h", "(zl_queue_t *)zl_address(", "(struct topic *)zl_address(")
    assert foreign_overlays(changed_copy(tmp_path, overlay)) == {"struct topic"}
