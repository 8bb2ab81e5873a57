"""The stand-in driver is strict and lazy enough for other tests to rely on."""

import ctypes
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import standins
from cuda_support import mapped, on_standins, program, raises_code

from zerolink_mp._base import memfd
from zerolink_mp.cuda import _driver, vmm
from zerolink_mp.cuda._driver import call, is_done

pytestmark = on_standins
UNIT = 2 << 20
NON_BLOCKING = 1


@pytest.fixture(autouse=True)
def context():
    with _driver.context(0):
        yield


@pytest.fixture
def memory(context):
    with vmm.create(0, UNIT) as allocation, mapped(allocation) as address:
        ctypes.memset(address, 0, 64)
        yield address


@pytest.fixture
def streams(context):
    return call("cuStreamCreate", NON_BLOCKING), call("cuStreamCreate", NON_BLOCKING)


def peek(address):
    return ctypes.string_at(address, 1)[0]


def test_calls_need_a_context_on_their_own_thread():
    with ThreadPoolExecutor(1) as executor, raises_code(201):
        executor.submit(call, "cuStreamCreate", 0).result()


def test_vmm_contract_is_enforced():
    with vmm.create(0, 2 * UNIT) as allocation, vmm.reserve(0, 4 * UNIT) as reservation:
        start, handle = reservation.map(allocation).address, allocation._handle
        for code, *violation in [
            (801, "cuMemMap", start + 2 * UNIT, UNIT, UNIT, handle, 0),
            (801, "cuMemMap", start + 2 * UNIT, UNIT, 0, handle, 0),
            (1, "cuMemMap", start + UNIT, 2 * UNIT, 0, handle, 0),
            (1, "cuMemMap", start + 3 * UNIT, 2 * UNIT, 0, handle, 0),
            (1, "cuMemUnmap", start, UNIT),
            (1, "cuMemAddressFree", start, 4 * UNIT),
            (1, "cuMemAddressReserve", 4096, 0, 0, 0),
        ]:
            with raises_code(code):
                call(*violation)
    with raises_code(1):
        call("cuMemRelease", handle)
    with open(os.devnull) as other, raises_code(1):
        vmm.import_allocation(0, other.fileno(), UNIT)


@pytest.mark.tiers("driver")
def test_memory_is_finite_across_processes(monkeypatch):
    monkeypatch.setenv("CUDA_STANDIN_MEMORY_BYTES", str(2 * UNIT))
    with program(f"from cuda_support import vmm; vmm.create(0, {2 * UNIT}); print(); input()") as other:
        assert other.stdout.readline() == "\n"
        with raises_code(2):
            vmm.create(0, UNIT)
    with vmm.create(0, 2 * UNIT):
        assert vmm.device(0).free_bytes() == 0


@pytest.mark.parametrize("waits", [True, False])
def test_held_work_exposes_a_missing_wait(memory, streams, waits):
    writer, reader = streams
    event = call("cuEventCreate", 0)
    standins.hold()
    call("cuMemsetD8Async", memory, 7, 1, writer)
    call("cuEventRecord", event, writer)
    if waits:
        call("cuStreamWaitEvent", reader, event, 0)
    call("cuMemcpyDtoDAsync", memory + 8, memory, 1, reader)
    assert not is_done("cuEventQuery", event)
    call("cuStreamSynchronize", reader)
    assert peek(memory + 8) == (7 if waits else 0)
    standins.run()
    assert (standins.pending(), is_done("cuEventQuery", event)) == (0, True)


@pytest.mark.parametrize(("flags", "seen"), [(0, 7), (NON_BLOCKING, 0)])
def test_default_stream_waits_for_blocking_streams_only(memory, flags, seen):
    stream = call("cuStreamCreate", flags)
    with standins.held(stream):
        call("cuMemsetD8Async", memory, 7, 1, stream)
        call("cuMemcpyDtoDAsync", memory + 8, memory, 1, 0)
        call("cuStreamSynchronize", 0)
    assert peek(memory + 8) == seen


def test_stream_waits_for_a_word_that_another_process_writes(memory, streams):
    fd = memfd.create("counters")
    os.ftruncate(fd, 4096)
    page = mmap.mmap(fd, 4096)
    word = ctypes.addressof(ctypes.c_char.from_buffer(page))
    with raises_code(1):
        call("cuStreamWaitValue64", streams[0], word, 5, 0)
    call("cuMemHostRegister", word, 4096, 3)
    with raises_code(712):
        call("cuMemHostRegister", word, 4096, 3)
    call("cuStreamWaitValue64", streams[0], call("cuMemHostGetDevicePointer", word, 0), 5, 0)
    call("cuMemsetD8Async", memory, 7, 1, streams[0])
    call("cuStreamWriteValue64", streams[1], word, 4, 0)
    assert (page[0], standins.pending(streams[0])) == (4, 2)
    with program(f"import os; os.pwrite({fd}, bytes([6]), 0)", pass_fds=[fd]):
        while peek(memory) != 7:
            time.sleep(0.001)
    call("cuMemHostUnregister", word)
    with raises_code(713):
        call("cuMemHostUnregister", word)


def test_synchronising_runs_the_held_write_that_it_waits_for(memory, streams):
    standins.hold()
    call("cuStreamWriteValue64", streams[0], memory, 9, 0)
    call("cuStreamWaitValue64", streams[1], memory, 9, 0)
    call("cuStreamSynchronize", streams[1])
    assert peek(memory) == 9


def test_work_on_unmapped_memory_is_a_lasting_fault():
    standins.hold()
    with vmm.create(0, UNIT) as allocation, mapped(allocation) as address:
        call("cuMemsetD8Async", address, 7, 1, 0)
    for _ in range(2):
        with raises_code(700):
            call("cuCtxSynchronize")
    assert standins.reset() == 700


def test_captured_work_runs_only_at_launch(memory, streams):
    call("cuStreamBeginCapture", streams[0], _driver.api().CUstreamCaptureMode(0))
    call("cuMemsetD8Async", memory, 7, 1, streams[0])
    assert [int(call("cuStreamIsCapturing", stream)) for stream in streams] == [1, 0]
    graph = call("cuGraphInstantiate", call("cuStreamEndCapture", streams[0]), 0)
    assert peek(memory) == 0
    call("cuGraphLaunch", graph, streams[1])
    assert peek(memory) == 7


def test_unsafe_call_in_any_thread_invalidates_a_capture_unless_relaxed(streams):
    def synchronise(mode):
        with _driver.context(0):
            call("cuThreadExchangeStreamCaptureMode", mode)
            call("cuStreamSynchronize", streams[1])

    modes = _driver.api().CUstreamCaptureMode
    call("cuStreamBeginCapture", streams[0], modes.CU_STREAM_CAPTURE_MODE_GLOBAL)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(synchronise, modes.CU_STREAM_CAPTURE_MODE_RELAXED).result()
        with raises_code(900):
            executor.submit(synchronise, modes.CU_STREAM_CAPTURE_MODE_GLOBAL).result()
    with raises_code(901):
        call("cuStreamEndCapture", streams[0])


def test_calls_are_counted_and_fail_when_told(monkeypatch):
    before = standins.calls()
    standins.fail("cuCtxSynchronize", 719, after=1)
    call("cuCtxSynchronize")
    with raises_code(719):
        call("cuCtxSynchronize")
    call("cuCtxSynchronize")
    assert standins.calls() - before == {"cuCtxSynchronize": 3}
    monkeypatch.setenv("CUDA_STANDIN_FAIL", "cuMemCreate=801")
    with raises_code(801):
        vmm.create(0, UNIT)


def test_function_that_is_not_modelled_raises():
    with pytest.raises(vmm.CudaUnavailableError, match="does not provide cuModuleUnload"):
        call("cuModuleUnload", 0)
