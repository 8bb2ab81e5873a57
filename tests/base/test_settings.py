"""configure() and the environment variables behind it."""

import psutil
import pytest
from support import GIB, MIB, run_script, script

import zerolink_mp as mp


def test_default_limit_fits_the_machine():
    assert 0 < mp.stats().limit_bytes <= psutil.virtual_memory().total


def test_sizes_are_read_as_people_type_them():
    sizes = {"2G": 2 * GIB, "3gb": 3 * GIB, "1.5 GiB": 1536 * MIB, " 64 m ": 64 * MIB, "33554432": 32 * MIB, GIB: GIB}
    for typed, expected in sizes.items():
        mp.configure(limit=typed)
        assert mp.stats().limit_bytes == expected, typed


@pytest.mark.parametrize("setting", ["limit", "cache_limit"])
def test_bad_size_names_the_setting_and_changes_nothing(setting):
    before = mp.stats().limit_bytes
    for bad in ("lots", "", "-1G", "8 parsecs", "1.2.3G", "nan", -5, float("inf"), 10**400, [1]):
        with pytest.raises((ValueError, TypeError), match=rf"\b{setting}\b"):
            mp.configure(**{"limit": GIB, setting: bad})
        assert mp.stats().limit_bytes == before


def change_the_grace_until(stop):
    while not stop.is_set():
        for seconds in range(1, 100):
            mp.configure(grace=seconds)


def test_a_setting_survives_another_process_changing_a_different_one(fork):
    stop = fork.Event()
    other = fork.Process(target=change_the_grace_until, args=(stop,))
    other.start()
    try:
        for limit_bytes in range(GIB, GIB + 5000):
            mp.configure(limit=limit_bytes)
            assert mp.stats().limit_bytes == limit_bytes
    finally:
        stop.set()
        other.join()
    assert other.exitcode == 0


def test_settings_left_out_keep_their_values():
    mp.configure(limit=GIB)
    mp.configure(verify=True, cache_limit=0)
    assert mp.stats().limit_bytes == GIB


def test_settings_apply_to_the_whole_family(peer):
    peer.call(mp.configure, limit="48M")
    assert mp.stats().limit_bytes == 48 * MIB


def test_environment_sets_the_limit_the_cache_and_verification():
    program = """
        import pytest
        import zerolink_mp as mp

        mp.empty(8 << 20).zero_()
        print(mp.stats().limit_bytes >> 20, mp.stats().resident_bytes <= 4 << 20)
        queue, tensor = mp.Queue(), mp.empty(100).zero_()
        queue.put(tensor)
        tensor[0] = 1
        with pytest.raises(mp.IntegrityError):
            queue.get()
    """
    env = {"ZEROLINK_LIMIT": "0.25 GiB", "ZEROLINK_CACHE_LIMIT": "2m", "ZEROLINK_VERIFY": "1"}
    assert run_script(program, env=env) == "256 True"


@pytest.mark.parametrize("variable", ["ZEROLINK_LIMIT", "ZEROLINK_VERIFY"])
def test_bad_value_in_the_environment_names_the_variable(variable):
    with script("import zerolink_mp as mp; mp.empty(1)", env={variable: "plenty"}) as program:
        last_line = program.communicate()[1].splitlines()[-1]
    assert program.returncode == 1
    assert variable in last_line
    assert "plenty" in last_line
