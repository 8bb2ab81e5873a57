"""Publishing CUDA tensors. Data is made on the host and only copied, since the stand-ins run no kernels."""

import uuid

import pytest
import standins
import torch
from buffers import wait_for_live_bytes
from cuda_support import program
from support import MIB, forget, keep, kept, kill, mp

from zerolink_mp.cuda import vmm

pytestmark = pytest.mark.tiers("sim", "gpu")
on_sim = pytest.mark.tiers("sim")


@pytest.fixture
def name():
    return f"test-{uuid.uuid4().hex}"


def filled(value, count=4, device="cuda"):
    return torch.full((count,), float(value)).to(device)


def overwrite(tensor, value):
    tensor.detach().copy_(torch.full(tensor.shape, float(value)))
    torch.cuda.synchronize()


def attach_and_keep(name):
    keep(x=mp.attach(name))
    return listed()


def listed():
    return kept["x"].tolist()


def overwrite_kept(value):
    overwrite(kept["x"], value)


def publish_as_a_stranger(name, value):
    mp._memory.start_new_family()
    mp.publish(name, filled(value))


def test_a_snapshot_is_one_copy_on_the_device_and_leaves_the_original(mode, start_peer, name):
    peer, original = start_peer(), filled(1)
    address = original.data_ptr()
    with mp.publish(name, original):
        overwrite(original, 2)
        assert peer.call(attach_and_keep, name) == [1] * 4
        attached = mp.attach(name)
        assert (attached.device, attached.tolist(), mp.is_pooled(attached)) == (original.device, [1] * 4, True)
        assert (mp.stats("cuda").peak_bytes, mp.stats().fallbacks) == (16, 0)
    assert (original.data_ptr(), mp.is_pooled(original)) == (address, False)


def test_a_module_stays_tied_beside_host_tensors(mode, name):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[1].weight = model[0].weight
    model.cuda()
    extras = {"row": model[0].weight.detach()[2], "host": torch.ones(2), "empty": filled(0, 0)}
    with mp.publish(name, (model, extras)):
        attached, attached_extras = mp.attach(name)
    assert attached[1].weight is attached[0].weight
    assert attached_extras["row"].data_ptr() == attached[0].weight[2].data_ptr()
    for ours, theirs in zip(
        [*attached.parameters(), *attached_extras.values()], [*model.parameters(), *extras.values()], strict=True
    ):
        assert (ours.device, ours.requires_grad, ours.tolist()) == (
            theirs.device,
            theirs.requires_grad,
            theirs.tolist(),
        )


@on_sim
def test_each_tensor_stays_on_its_own_device(mode, name):
    with mp.publish(name, [filled(number, device=number) for number in range(2)]):
        assert [(t.device.index, t.tolist()) for t in mp.attach(name)] == [(0, [0] * 4), (1, [1] * 4)]


def test_a_write_reaches_every_reader(mode, start_peer, name):
    peer = start_peer()
    mp.configure(verify=True)
    with mp.publish(name, filled(1)):
        attached = mp.attach(name)
        peer.call(attach_and_keep, name)
        peer.call(overwrite_kept, 2)
        assert attached.tolist() == mp.attach(name).tolist() == [2] * 4


def test_an_earlier_reader_keeps_its_version_and_then_it_is_freed(mode, start_peer, name):
    peer = start_peer()
    mp.publish(name, filled(1))
    peer.call(attach_and_keep, name)
    for value in range(2, 10):
        latest = mp.publish(name, filled(value))
    assert (peer.call(listed), mp.attach(name).tolist()) == ([1] * 4, [9] * 4)
    wait_for_live_bytes(32)
    peer.call(forget)
    latest.close()
    wait_for_live_bytes(0)


def test_a_strangers_tensors_outlive_its_death(mode, start_peer, name):
    peer = start_peer()
    peer.call(publish_as_a_stranger, name, 7)
    attached = mp.attach(name)
    kill(peer.process)
    with pytest.raises(KeyError):
        mp.attach(name)
    assert attached.tolist() == [7] * 4


def test_an_unrelated_program_attaches(pool, name):
    source = f"import zerolink_mp as mp; t = mp.attach({name!r}); print(t.device, t.tolist())"
    with mp.publish(name, filled(3)), program(source) as reader:
        assert reader.stdout.readline() == "cuda:0 [3.0, 3.0, 3.0, 3.0]\n"
        assert reader.wait() == 0


@on_sim
def test_the_copy_follows_queued_work_and_is_done_on_return(mode, start_peer, name):
    peer, original, later, stream = start_peer(), filled(1), filled(2), torch.cuda.Stream()
    mp.publish(name, original)  # a GPU's first use runs trials that wait, so get that over with
    with torch.cuda.stream(stream), standins.held(stream):
        original.copy_(later, non_blocking=True)
        assert standins.pending(stream)
        with mp.publish(name, original):
            assert peer.call(attach_and_keep, name) == [2] * 4


@on_sim
def test_the_copy_follows_a_stream_declared_on_a_tensor_that_is_not_pooled(mode, name):
    original, later, side = filled(1), filled(2), torch.cuda.Stream()
    mp.publish(name, original)  # a GPU's first use runs trials that wait, so get that over with
    with standins.held(side):
        with torch.cuda.stream(side):
            original.copy_(later, non_blocking=True)
        mp.cuda.record_stream(original, side)
        with mp.publish(name, original):
            assert mp.attach(name).tolist() == [2] * 4


def unfinished():
    tensor, later = mp.share(filled(1)), filled(2)
    standins.hold()
    return tensor.copy_(later, non_blocking=True)


@on_sim
@pytest.mark.filterwarnings("ignore:a CUDA tensor's sender")
def test_what_a_killed_sender_left_incomplete_is_not_published(asynchronous, start_peer, name):
    peer = start_peer()
    tensor = peer.call(unfinished)
    kill(peer.process)
    with pytest.raises(mp.HandleError, match="died before its GPU work"):
        mp.publish(name, tensor)
    with pytest.raises(KeyError):
        mp.attach(name)


def test_publishing_beside_a_capture_leaves_it_valid(mode, name):
    moved, captured = mp.share(filled(1)), mp.share(filled(2))
    graph, side, outside = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.Stream()
    mp.cuda.record_stream(captured, side)
    with torch.cuda.graph(graph, stream=side):
        captured.copy_(moved)
        with torch.cuda.stream(outside):
            published = mp.publish(name, moved)
            with pytest.raises(vmm.CudaError, match="Cannot publish a CUDA tensor while"):
                mp.publish(name, captured)
    graph.replay()
    with published:
        assert mp.attach(name).tolist() == captured.tolist() == [1] * 4


def test_a_full_device_refuses_and_the_old_version_stands(pool, name):
    mp.configure(limit=8 * MIB, device="cuda")
    with mp.publish(name, filled(1)):
        with pytest.raises(mp.PoolExhaustedError, match="on cuda:0"):
            mp.publish(name, [filled(2), filled(2, 4 * MIB)])
        assert mp.attach(name).tolist() == [1] * 4
        wait_for_live_bytes(16)


def test_without_a_pool_on_the_device_the_error_says_what_to_do(pool, name, monkeypatch):
    monkeypatch.setenv("ZEROLINK_CUDA", "torch")
    with pytest.raises(RuntimeError, match=r"cannot publish a tensor on cuda:0.*Publish a copy on the CPU"):
        mp.publish(name, [torch.ones(1), filled(1)])
    assert mp.stats().live_bytes == 0
