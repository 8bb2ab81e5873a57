"""The public VMM layer."""

import os
import pickle
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import standins
from cuda_support import mapped, on_standins, program, raises_code, read, write
from support import kill, mp, start, stay

from zerolink_mp.cuda import _driver, vmm


@pytest.fixture
def size():
    return vmm.device(0).granularity_bytes


@pytest.fixture(autouse=True)
def nothing_leaks(tier):
    yield
    if tier != "gpu":
        assert not +standins.resources()
        assert standins.used_bytes(0) == standins.used_bytes(1) == 0


def in_fork(check):
    pid = os.fork()
    if not pid:
        try:
            check()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def test_devices_are_found_by_ordinal_and_uuid():
    for ordinal, device in enumerate(vmm.devices()):
        assert vmm.device(ordinal) == vmm.find_device(device.uuid) == device
        assert 0 < device.free_bytes() <= device.total_bytes
        unit = device.granularity_bytes
        assert [device.round_up(n) for n in (0, 1, unit, unit + 1)] == [unit, unit, unit, 2 * unit]
    with pytest.raises(vmm.CudaUnavailableError, match="no cuda:-1: this process sees cuda:0"):
        vmm.device(-1)


def test_allocations_side_by_side_are_one_range_and_can_be_remapped(size):
    with vmm.create(0, size) as first, vmm.create(0, size) as second:
        with vmm.reserve(0, 2 * size) as reservation:
            reservation.map(first).set_access([0])
            reservation.map(second, size).set_access([0])
            write(reservation.address + size - 4, b"leftrite")
        with mapped(second) as address:
            assert read(address, 4) == b"rite"


def export_and_stay(connection):
    with vmm.create(0, vmm.device(0).granularity_bytes) as allocation, mapped(allocation) as address:
        write(address, b"survivor")
        socket.send_fds(connection, [allocation.device.uuid], [allocation.export().fileno()])
        stay()


def test_memory_outlives_its_killed_exporter():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        exporter = start(mp.get_context("fork"), export_and_stay, theirs)
        uuid, (fd,), _, _ = socket.recv_fds(ours, 16, 1)
    kill(exporter)
    size = vmm.device(0).granularity_bytes
    with vmm.import_allocation(vmm.find_device(uuid), fd, size) as allocation:
        os.close(fd)
        with mapped(allocation) as address:
            assert read(address, 8) == b"survivor"


@on_standins
def test_memory_lives_until_its_last_holder_closes(size):
    allocation, reservation = vmm.create(0, size), vmm.reserve(0, size)
    mapping, descriptor = reservation.map(allocation), allocation.export()
    imported = vmm.import_allocation(0, descriptor, size)
    for holder in (allocation, descriptor, imported, reservation):
        assert vmm.device(0).free_bytes() == vmm.device(0).total_bytes - size
        holder.close()
        holder.close()
    assert mapping.closed
    assert vmm.device(0).free_bytes() == vmm.device(0).total_bytes


def test_any_thread_may_call_and_keeps_its_context(size):
    def work():
        with vmm.create(0, size) as allocation, mapped(allocation):
            return int(_driver.call("cuCtxGetCurrent"))

    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(work).result() == 0


def test_misuse_raises_before_it_reaches_the_driver(size):
    for bad_size in (0, -size, size + 1):
        with pytest.raises(ValueError, match="round_up"):
            vmm.create(0, bad_size)
    with vmm.create(0, size) as allocation, vmm.reserve(0, 2 * size) as reservation:
        for offset in (-size, 1, 2 * size):
            with pytest.raises(ValueError, match="must fit"):
                reservation.map(allocation, offset)
        mapping = reservation.map(allocation)
        with pytest.raises(ValueError, match="overlaps"):
            reservation.map(allocation)
        with pytest.raises(ValueError, match="Unknown access"):
            mapping.set_access([0], "write")
        with pytest.raises(TypeError, match="export"):
            pickle.dumps(allocation)
    for use in (allocation.export, lambda: reservation.map(allocation), lambda: mapping.set_access([0])):
        with pytest.raises(ValueError, match="is closed"):
            use()


@on_standins
def test_access_is_granted_for_each_device(size, monkeypatch):
    with vmm.create(0, size) as allocation, vmm.reserve(0, size) as reservation:
        mapping = reservation.map(allocation)
        with raises_code(1):
            read(mapping.address, 1)
        mapping.set_access([0])
        write(mapping.address, b"peer")
        with raises_code(1):
            read(mapping.address, 4, device=1)
        mapping.set_access([1], "read")
        assert read(mapping.address, 4, device=1) == b"peer"
        with raises_code(1):
            write(mapping.address, b"nope", device=1)
        monkeypatch.setenv("CUDA_STANDIN_PEER_ACCESS", "0")
        with pytest.raises(vmm.CudaError, match="cuda:1 has no peer access"):
            mapping.set_access([1])


@on_standins
@pytest.mark.parametrize("visible", ["1,0", "GPU-a1a1"])
def test_uuid_finds_the_device_under_another_number(visible, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert vmm.find_device(standins.UUIDS[1]).ordinal == 0
    with vmm.create(0, 2 << 20):
        assert (standins.used_bytes(0), standins.used_bytes(1)) == (0, 2 << 20)


@on_standins
def test_hidden_device_is_named_in_the_error(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(vmm.CudaUnavailableError, match=r"GPU-a0a0.* is not visible.*CUDA_VISIBLE_DEVICES"):
        vmm.find_device(standins.UUIDS[0])


@on_standins
def test_import_on_the_wrong_device_is_refused(size):
    with vmm.create(1, size) as allocation, allocation.export() as fd, pytest.raises(ValueError, match="on cuda:1"):
        vmm.import_allocation(0, fd, size)


@on_standins
def test_driver_error_gives_call_code_and_remedy(size):
    with pytest.raises(vmm.DriverError, match=r"cuMemCreate .* CUDA_ERROR_OUT_OF_MEMORY \(2\).*empty_cache") as caught:
        vmm.create(0, vmm.device(0).total_bytes + size)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.call, copy.code, str(copy)) == ("cuMemCreate", 2, str(caught.value))


@on_standins
@pytest.mark.parametrize(
    "call",
    [
        "cuMemCreate",
        "cuMemExportToShareableHandle",
        "cuMemImportFromShareableHandle",
        "cuMemGetAllocationPropertiesFromHandle",
        "cuMemAddressReserve",
        "cuMemMap",
        "cuMemSetAccess",
    ],
)
def test_failure_at_any_step_leaks_nothing(size, call):
    standins.fail(call, 999)
    with (
        pytest.raises(vmm.DriverError, match=f"{call} failed with CUDA_ERROR_UNKNOWN"),
        vmm.create(0, size) as allocation,
        allocation.export() as descriptor,
        vmm.import_allocation(0, descriptor, size) as imported,
        mapped(imported),
    ):
        pass
    assert int(_driver.call("cuCtxGetCurrent")) == 0


@on_standins
def test_refused_close_can_be_tried_again(size):
    with vmm.create(0, size) as allocation:
        standins.fail("cuMemRelease", 999)
        with raises_code(999):
            allocation.close()
        assert not allocation.closed


@on_standins
def test_close_during_driver_shutdown_is_quiet(size):
    reservation = vmm.reserve(0, size)
    standins.fail("cuCtxPushCurrent", 4)
    reservation.close()
    assert reservation.closed
    with _driver.context(0):
        _driver.call("cuMemAddressFree", reservation.address, size)


def test_forked_child_is_told_why_and_holds_no_descriptor(size):
    def check():
        with pytest.raises(vmm.CudaUnavailableError, match=r"forked.*spawn"):
            vmm.devices()
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.fstat(fd)
        allocation.close()

    with vmm.create(0, size) as allocation, allocation.export() as descriptor:
        fd = descriptor.fileno()
        assert not os.get_inheritable(fd)
        assert in_fork(check)


def test_child_forked_before_first_use_has_cuda():
    assert in_fork(vmm.devices)


def test_missing_bindings_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(vmm.CudaUnavailableError, match=r"pip install .cuda-python"):
        vmm.devices()


@pytest.mark.tiers("driver")
def test_missing_driver_gives_the_reason():
    source = """
        import ctypes
        from zerolink_mp.cuda import vmm
        try:
            ctypes.CDLL("libcuda.so.1")
            print("installed")
        except OSError:
            try:
                vmm.devices()
            except vmm.CudaUnavailableError as error:
                print(error)
    """
    with program(source, LD_LIBRARY_PATH="", LD_PRELOAD="") as process:
        report = process.stdout.readline()
    if report == "installed\n":
        pytest.skip("this machine has an NVIDIA driver")
    assert "libcuda.so.1, cannot be loaded" in report


def test_no_visible_device_gives_the_reason(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(vmm.CudaUnavailableError, match=r"CUDA_ERROR_NO_DEVICE.*CUDA_VISIBLE_DEVICES"):
        vmm.devices()


@on_standins
def test_device_without_vmm_is_listed_but_refused(monkeypatch):
    monkeypatch.setenv("CUDA_STANDIN_LACKS", "102")
    assert not vmm.device(0).supports_vmm
    with pytest.raises(vmm.CudaUnavailableError, match="does not support virtual memory management"):
        vmm.create(0, 2 << 20)
