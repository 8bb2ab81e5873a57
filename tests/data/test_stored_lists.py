"""What an earlier release stored still opens, whole.

The files in stored/ were written by the release dbf704a, with ``pickle.dump(items)`` and ``torch.save({"records":
items})``. Never write them again: add new ones for a new format.
"""

import pickle
import re
from pathlib import Path

import pytest
from support import mp, run_script

STORED = Path(__file__).with_name("stored")
LOADERS = {
    "shared_list_v1.pickle": "pickle.loads(path.read_bytes())",
    "shared_list_v1.pt": "torch.load(path, weights_only=False)['records']",
}


@pytest.mark.parametrize("disabled", ["0", "1"], ids=["pool on", "pool off"])
@pytest.mark.parametrize("file", LOADERS)
def test_version_1_opens_in_a_program_that_has_not_imported_the_package(file, disabled):
    program = f"""
        import pathlib, pickle, sys, torch
        path = pathlib.Path(sys.argv[1])
        items = {LOADERS[file]}

        import zerolink_mp as mp
        queue = mp.Queue()
        queue.put(items)
        for copy in (items, queue.get(timeout=30), pickle.loads(pickle.dumps(items))):
            assert type(copy) is mp.SharedList
            *plain, transposed, empty, parameter, inner = copy
            assert plain == [None, 7, "café", b"\\x00\\xff", {{"path": "a/b.jpg", "box": (1.5, 2.5)}}]
            torch.testing.assert_close(transposed, torch.arange(12, dtype=torch.int16).view(3, 4).t())
            print(list(empty.shape), type(parameter).__name__, parameter.tolist(), type(inner).__name__, list(inner))
    """
    output = run_script(program, STORED / file, env={"ZEROLINK_DISABLE": disabled})
    assert output.splitlines() == ["[0, 3] Parameter [1.0, 1.0] SharedList ['inner']"] * 3


def test_what_is_stored_today_names_the_same_modules_as_version_1():
    """A new name in a stored pickle would be one more that can never move."""
    stored = (STORED / "shared_list_v1.pickle").read_bytes()
    again = pickle.dumps(mp.SharedList(pickle.loads(stored)))
    ours = re.compile(rb"zerolink_mp[a-z_.]*")
    assert set(ours.findall(again)) == set(ours.findall(stored)) == {b"zerolink_mp", b"zerolink_mp._shared_list"}


def test_a_pickled_dataloader_hook_keeps_its_name():
    stored = b"(czerolink_mp._loader\nworker_init_fn\nczerolink_mp._loader\n_run_both\nt."
    assert pickle.loads(stored) == (mp.worker_init_fn, mp.with_worker_init(print).func)
    assert b"zerolink_mp._data" not in pickle.dumps([mp.worker_init_fn, mp.with_worker_init(print)])
