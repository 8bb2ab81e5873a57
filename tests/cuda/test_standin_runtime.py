"""A CUDA build of torch works over the stand-in runtime, on the same streams and memory as the driver."""

import os
import pickle

import pytest
import standins
import torch
from cuda_support import mapped, program, read

from zerolink_mp.cuda import _driver, vmm

pytestmark = pytest.mark.tiers("sim")
VALUES = [1, 2, 3, 4]


def on_device(values, device="cuda:0"):
    return torch.tensor(values, dtype=torch.uint8).to(device)


@pytest.mark.parametrize("peer_access", ["0", "1"])
def test_tensors_are_copied_within_and_between_devices(peer_access, monkeypatch):
    monkeypatch.setenv("CUDA_STANDIN_PEER_ACCESS", peer_access)
    assert torch.cuda.device_count() == 2
    assert torch.cuda.can_device_access_peer(0, 1) == (peer_access == "1")
    assert bytes(torch.cuda.get_device_properties(1).uuid.bytes) == vmm.device(1).uuid
    assert on_device(VALUES).clone().to("cuda:1").tolist() == VALUES


def test_kernels_raise_and_leave_the_device_usable():
    tensor = on_device(VALUES)
    for kernel in (lambda: tensor + 1, tensor.sum, lambda: tensor.fill_(3), tensor[::2].contiguous):
        with pytest.raises(RuntimeError, match="not supported"):
            kernel()
    assert tensor.tolist() == VALUES


def test_torch_runs_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(vmm.device(0).total_bytes + 1, dtype=torch.uint8, device="cuda")


def test_torch_and_the_driver_share_streams_and_memory():
    stream, source = torch.cuda.Stream(), on_device(VALUES)
    with vmm.create(0, 2 << 20) as allocation, mapped(allocation) as address:
        storage = torch._C._construct_storage_from_data_pointer(address, source.device, 4)
        target = torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage)
        with standins.held(stream), torch.cuda.stream(stream):
            target.copy_(source)
            _driver.call("cuMemsetD8Async", address, 9, 1, stream.cuda_stream)
            event = stream.record_event()
            assert (standins.pending(stream), event.query()) == (3, False)
            event.synchronize()
        assert read(address, 4) == bytes([9, 2, 3, 4])


def test_copy_from_pinned_memory_reads_it_late():
    pinned, pageable = torch.ones(4), torch.ones(4)
    with _driver.context(0):
        _driver.call("cuMemHostRegister", pinned.data_ptr(), pinned.nbytes, 3)
    with standins.held():
        copies = [source.cuda(non_blocking=True) for source in (pinned, pageable)]
        assert (pinned.is_pinned(), pageable.is_pinned(), pageable.pin_memory().is_pinned()) == (True, False, True)
        pinned[0] = pageable[0] = 5
    assert [copy.tolist()[0] for copy in copies] == [5, 1]


def test_mem_pool_takes_segments_from_a_pluggable_allocator(tmp_path):
    source, library = tmp_path / "allocator.c", tmp_path / "allocator.so"
    with vmm.create(0, 2 << 20) as allocation, mapped(allocation) as address:
        source.write_text(f"void *take(void) {{ return (void *){address}; }} void give(void) {{}}")
        assert os.spawnlp(os.P_WAIT, "cc", "cc", "-shared", "-fPIC", source, "-o", library) == 0
        allocator = torch.cuda.CUDAPluggableAllocator(str(library), "take", "give")
        pool = torch.cuda.MemPool(allocator.allocator())
        with torch.cuda.use_mem_pool(pool):
            tensor = on_device(VALUES)
        assert (tensor.data_ptr(), read(address, 4)) == (address, bytes(VALUES))
        del tensor, pool


def test_graph_replays_copies():
    source, target = on_device([0] * 4), on_device([9] * 4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        target.copy_(source)
    source.copy_(on_device(VALUES))
    assert target.tolist() == [9] * 4
    graph.replay()
    assert target.tolist() == VALUES


def test_torchs_own_ipc_shares_memory_in_stream_order():
    tensor, update = on_device([0] * 4), on_device(VALUES)
    standins.hold()
    tensor.copy_(update)
    message = pickle.dumps(torch.multiprocessing.reductions.reduce_tensor(tensor))
    source = f"""
        import pickle, torch, standins
        rebuild, arguments = pickle.loads({message!r})
        tensor = rebuild(*arguments)
        print(standins.pending())
        print(tensor.tolist())
        tensor.copy_(torch.full((4,), 7, dtype=torch.uint8))
        del tensor
    """
    with program(source) as receiver:
        assert receiver.stdout.readline() == "1\n"
        standins.release()
        assert receiver.stdout.read() == f"{VALUES}\n"
    assert tensor.tolist() == [7] * 4
