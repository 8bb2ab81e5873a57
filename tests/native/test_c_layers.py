"""Each folder of _native/ uses only the folders below it, and no two files use each other."""

import graphlib
import re
import shutil

import pytest
from c_programs import CC, NATIVE, PYTHON, STRICT, compile_each, run, symbols

STACK = ["base", "layout", "records", "pool"]
# For each folder, the others that it may use.
BELOW = {folder: STACK[:height] for height, folder in enumerate(STACK)} | {
    "channels": STACK,
    "device": STACK,
    "inspect": STACK,
    "samples": STACK,
    "sync": STACK,
    "python": [*STACK, "channels", "device", "sync"],
}


def uses_by_include(root):
    """Triples of a file, a file that it uses, and how."""
    for path in root.rglob("*.[ch]"):
        for name in re.findall(r'^\s*#\s*include\s*["<](.+)[">]', path.read_text(), re.MULTILINE):
            for found in {(folder / name).resolve() for folder in (path.parent, root)}:
                if found.is_file():
                    yield path.relative_to(root), found.relative_to(root.resolve()), "#include"


def uses_by_symbol(objects):
    """The same triples, from a map of each source file to its object file."""
    definer = {name: source for source, found in objects.items() for name in symbols(found, "-g", "--defined-only")}
    for source, found in objects.items():
        yield from ((source, definer[name], name) for name in symbols(found, "-u") if name in definer)


def upward(uses):
    return [
        f"{user} uses {used} ({how})"
        for user, used, how in uses
        if used.parts[0] not in [user.parts[0], *BELOW[user.parts[0]]]
    ]


def sort_files(uses):
    """Raises CycleError, which names the files, if there is a circle."""
    graph = graphlib.TopologicalSorter()
    for user, used, _ in uses:
        graph.add(str(user), str(used))
    return list(graph.static_order())


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """Unoptimised, so that no call is folded away."""
    sources = sorted(NATIVE.rglob("*.c"))
    built = compile_each([*CC, *STRICT, *PYTHON, "-DZL_DEBUG"], sources, tmp_path_factory.mktemp("layers"))
    return {source.relative_to(NATIVE): found for source, found in zip(sources, built, strict=True)}


def test_each_folder_has_a_place_and_one_header_with_its_contract():
    assert {path.relative_to(NATIVE).parts[0] for path in NATIVE.rglob("*.[ch]")} == set(BELOW)
    for folder in BELOW:
        (header,) = (NATIVE / folder).rglob("*.h")
        assert re.search(r"Offers: .* Needs: .* Locking: ", header.read_text().split("*/")[0], re.DOTALL), header


def test_no_include_goes_up_or_sideways():
    assert upward(uses_by_include(NATIVE)) == []


def test_no_symbol_comes_from_above_or_beside(objects):
    assert upward(uses_by_symbol(objects)) == []


def test_there_is_no_circle_among_the_files(objects):
    order = sort_files(uses_by_symbol(objects))
    assert order.index("records/tables.c") < order.index("pool/lock.c") < order.index("python/module.c")


@pytest.mark.parametrize("line", ['#include "pool/pool.h"', '#include "../pool/pool.h"', "#include <pool/pool.h>"])
def test_an_upward_include_is_found(tmp_path, line):
    copy = shutil.copytree(NATIVE, tmp_path / "copy")
    (copy / "records/planted.c").write_text(line)
    assert upward(uses_by_include(copy)) == ["records/planted.c uses pool/pool.h (#include)"]


def test_an_upward_call_is_found_without_its_include(objects, tmp_path):
    source = next(source for source in objects if source.as_posix() == "records/heap.c")
    planted = tmp_path / "heap.c"
    planted.write_text((NATIVE / source).read_text() + "void zl_lock(zl_pool_t *); void up(void) { zl_lock(0); }")
    run(*CC, *STRICT, "-c", planted, "-o", tmp_path / "heap.o")
    uses = list(uses_by_symbol(objects | {source: tmp_path / "heap.o"}))
    assert upward(uses) == ["records/heap.c uses pool/lock.c (zl_lock)"]
    with pytest.raises(graphlib.CycleError):
        sort_files(uses)
