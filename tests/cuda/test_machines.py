"""Machines with several GPUs, with RDMA, or with AMD's GPUs."""

import json
import multiprocessing
import os
import pickle
import re
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import buffers
import pytest
import torch
from buffers import new, read, values
from cuda_support import on_standins
from support import KIB, MIB, dumps, keep, kept, mp, send_to_self

from zerolink_mp._cli import main
from zerolink_mp.cuda import _driver, _torch, vmm

pytestmark = pytest.mark.usefixtures("pool")
with_real_torch = pytest.mark.tiers("sim", "gpu")


def count_gpus():
    return len(vmm.devices())


@pytest.fixture
def two_gpus(tier, start_peer):
    if tier == "gpu" and start_peer().call(count_gpus) < 2:
        pytest.skip("needs two GPUs")


def contexts():
    return [gpu.ordinal for gpu in vmm.devices() if _driver.call("cuDevicePrimaryCtxGetState", gpu.ordinal)[1]]


def on_another_thread(function, *arguments):
    """A new thread's current GPU is 0, whatever the program has chosen."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def pinned():
    return mp.empty(KIB, dtype=torch.uint8, pin_memory=True)


def dump_pinned():
    return dumps(pinned())


def is_pinned(tensor):
    with _driver.context(contexts()[0]):
        return not _driver.api().cuMemHostGetDevicePointer(tensor.data_ptr(), 0)[0]


@pytest.mark.parametrize("how", ["allocated", "received"])
def test_pinning_makes_no_context_on_a_gpu_that_the_process_does_not_use(two_gpus, start_peer, how):
    message = start_peer().call(dump_pinned)
    new(KIB, device=1)
    tensor = on_another_thread(pinned) if how == "allocated" else on_another_thread(pickle.loads, message)
    assert (contexts(), is_pinned(tensor)) == ([1], True)
    del tensor
    mp.empty_cache()
    assert contexts() == [1]


def test_a_receiver_that_has_not_chosen_its_gpu_pins_once_it_has(two_gpus, start_peer):
    peer = start_peer()
    messages = peer.call(dump_pinned), peer.call(dump_pinned)
    _torch.initialise()
    early = pickle.loads(messages[0])
    assert (contexts(), mp.stats().fallback_reasons) == ([], {"cuda_not_pinned": 1})
    new(KIB, device=1)
    late = pickle.loads(messages[1])
    assert (contexts(), is_pinned(early), is_pinned(late)) == ([1], True, True)


@on_standins
def test_with_one_gpu_a_receiver_pins_from_the_first_tensor(start_peer, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    message = start_peer().call(dump_pinned)
    _torch.initialise()
    assert is_pinned(pickle.loads(message))


def test_slabs_make_no_context_on_the_peers_that_they_are_granted_to(two_gpus, mode, start_peer):
    peer = start_peer()
    peer.call(keep, x=new(MIB, 3, device=1))
    assert (peer.call(read, "x"), peer.call(contexts), contexts()) == ([3], [1], [1])


def through(queue, tensor):
    queue.put(tensor)
    return queue.get()


def under_use_pool():
    with mp.cuda.use_pool(1):
        return send_to_self(torch.empty(4, device=1))


def publish_and_attach(tensor):
    with mp.publish(name := f"test-{uuid.uuid4().hex}", tensor):
        return mp.attach(name)


@with_real_torch
@pytest.mark.parametrize("is_current", [True, False], ids=["current", "only named"])
def test_no_call_makes_a_context_on_a_gpu_that_the_process_does_not_use(two_gpus, mode, is_current):
    if is_current:
        torch.cuda.set_device(1)
    calls = {
        "empty_async": lambda _: mp.empty_async(4, device=1).result(),
        "empty": lambda _: mp.empty(4, device=1),
        "pinned empty_async": lambda _: mp.empty_async(4, pin_memory=True).result(),
        "reserve": lambda _: mp.reserve("2M", device=1).result(),
        "share": mp.share,
        "record_stream": lambda tensor: mp.cuda.record_stream(tensor, torch.cuda.Stream(1)),
        "Queue": lambda tensor: through(mp.Queue(), tensor),
        "standard queue": lambda tensor: through(multiprocessing.Queue(), tensor),
        "use_pool": lambda _: under_use_pool(),
        "publish": publish_and_attach,
        "resize": lambda tensor: mp.share(tensor).untyped_storage().resize_(KIB),
        "stats": lambda _: mp.stats(0),
        "empty_cache": lambda _: mp.empty_cache(),
    }
    for name, call in calls.items():
        call(torch.empty(4, device=1))
        assert contexts() == [1], name


@with_real_torch
def test_a_gpu_that_is_first_used_later_can_write_to_an_earlier_slab(two_gpus):
    """Torch copies on the source's GPU, and tells nobody when it starts to use one. So the grant cannot wait."""
    target = mp.empty(24, device=1)
    assert contexts() == [1]
    assert target.copy_(torch.arange(24.0).to(0)).tolist() == list(range(24))


def see_gpus(names):
    os.environ["CUDA_VISIBLE_DEVICES"] = names


def where_and_what(name):
    return buffers.ordinal_of(kept[name]), read(name)


@pytest.mark.parametrize("visible", ["1", "1,0"])
def test_a_receiver_does_not_rely_on_the_drivers_number_for_imported_memory(two_gpus, start_peer, monkeypatch, visible):
    monkeypatch.setenv("CUDA_STANDIN_EXPORTERS_ORDINAL", "1")
    peer = start_peer()
    peer.call(see_gpus, visible)
    peer.call(keep, x=new(MIB, 5, device=1))
    assert peer.call(where_and_what, "x") == (0, [5])


RDMA_ATTRIBUTES = (110, 116)


def rdma_can_register(storage):
    attribute = _driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE
    return bool(_driver.call_in(0, "cuPointerGetAttribute", attribute, storage.data_ptr()))


def from_use_pool(nbytes):
    with mp.cuda.use_pool():
        return torch.empty(nbytes, dtype=torch.uint8, device="cuda").untyped_storage()


@pytest.mark.parametrize("make", [new, pytest.param(from_use_pool, marks=with_real_torch)])
def test_rdma_can_register_a_slab_on_both_sides(start_peer, make):
    peer, attribute = start_peer(), _driver.api().CUdevice_attribute
    if not all(_driver.call("cuDeviceGetAttribute", attribute(number), 0) for number in RDMA_ATTRIBUTES):
        pytest.skip("this GPU has no RDMA for VMM memory")
    storage = make(MIB)
    assert (rdma_can_register(storage), peer.call(rdma_can_register, storage)) == (True, True)


@on_standins
@pytest.mark.parametrize("attribute", RDMA_ATTRIBUTES, ids=["for VMM memory", "at all"])
def test_a_gpu_without_rdma_still_has_slabs(monkeypatch, attribute):
    monkeypatch.setenv("CUDA_STANDIN_LACKS", str(attribute))
    storage = new(MIB, 1)
    assert (values(storage), rdma_can_register(storage)) == ([1], False)


NVIDIA_ADVICE = re.compile("pip install|[Ii]nstall (a|an|one|them)|nvidia-smi")


@pytest.fixture
def rocm(monkeypatch):
    """A ROCm build of torch calls its GPUs cuda too, and does not bring NVIDIA's bindings."""
    monkeypatch.setattr(torch.version, "hip", "7.1.0")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)


@on_standins
def test_on_rocm_no_command_or_call_advises_nvidias_software(rocm, capsys):
    assert main(["doctor", "--json", "cuda-driver", "cuda-vmm"]) == 0
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert [check["status"] for check in checks.values()] == ["fallback", "absent"]
    assert main(["bench", "--device", "cuda"]) == 1
    with pytest.raises(vmm.CudaUnavailableError) as refusal:
        mp.cuda.DeviceGroup([0])
    for text in (checks["cuda-driver"]["detail"], capsys.readouterr().err, str(refusal.value)):
        assert "ROCm" in text and "torch's own sharing" in text and not NVIDIA_ADVICE.search(text), text


def listed(tensor):
    return tensor.tolist()


@pytest.mark.tiers("sim")
@pytest.mark.filterwarnings("error:zerolink_mp")
def test_on_rocm_gpu_and_pinned_tensors_are_torchs_own(rocm, start_peer):
    peer, tensor = start_peer(), torch.arange(4).cuda()
    assert peer.call(listed, tensor) == [0, 1, 2, 3]
    with mp.cuda.use_pool():
        made = [tensor, torch.empty(4, device="cuda"), mp.empty(4, device="cuda"), pinned()]
    assert ([mp.is_pooled(each) for each in made], made[-1].is_pinned()) == ([False] * 4, True)
    mp.empty_cache()
    assert (mp.stats("cuda").resident_bytes, list(mp.stats().fallback_reasons)) == (0, ["device"])


def choose_before_the_import():
    torch.cuda.set_device(1)
    on_another_thread(follow)


def choose_after_the_import():
    on_another_thread(follow)
    torch.empty(1, device="cuda:0")
    torch.cuda.set_device(1)


def choose_as_an_accelerator():
    on_another_thread(follow)
    torch.empty(1, device="cuda:0")
    torch.accelerator.set_device_index(1)


def never_choose_but_use():
    on_another_thread(follow)
    torch.empty(1, device="cuda:1")


def choose_and_later_use_another():
    choose_before_the_import()
    torch.empty(1, device="cuda:0")


def follow():
    from zerolink_mp.cuda import _current

    _current.follow_the_program()


def device_for_the_program():
    from zerolink_mp.cuda import _current

    with _current.as_the_program():
        return mp.empty(4, device="cuda").device.index


@with_real_torch
@pytest.mark.parametrize(
    ("choose", "used"),
    [
        (choose_before_the_import, [1]),
        (never_choose_but_use, [1]),
        (choose_after_the_import, [0, 1]),
        (choose_as_an_accelerator, [0, 1]),
        (choose_and_later_use_another, [0, 1]),
    ],
)
def test_a_thread_that_receives_for_the_program_uses_the_programs_gpu(two_gpus, choose, used):
    choose()
    assert (on_another_thread(device_for_the_program), contexts()) == (1, used)


@with_real_torch
def test_a_thread_that_has_chosen_a_gpu_keeps_its_own(two_gpus):
    follow()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(torch.cuda.set_device, 0).result()
        torch.cuda.set_device(1)
        assert thread.submit(device_for_the_program).result() == 0
    with torch.cuda.device(0):
        assert device_for_the_program() == 0


@with_real_torch
def test_rays_own_thread_puts_tensors_from_another_node_on_the_actors_gpu(two_gpus):
    """It starts no cluster: it calls the transport as Ray does."""
    pytest.importorskip("ray")
    from zerolink_mp.ray import _contents, _parcels, _transport

    torch.cuda.set_device(1)
    sent = [torch.arange(4).cuda(), torch.empty(0, device="cuda")]
    parcel = _parcels.Shipment(_contents.take_apart(sent), verify=False).by_value()
    pieces = [piece._replace(gpu_uuid="of another node") for piece in parcel.copy.pieces]
    metadata = _transport._Metadata([], "cuda", parcel=parcel._replace(copy=parcel.copy._replace(pieces=pieces)))
    arrived = on_another_thread(_transport.Transport().recv_multiple_tensors, "id", metadata, None)
    assert [(tensor.device.index, tensor.tolist()) for tensor in arrived] == [(1, [0, 1, 2, 3]), (1, [])]
    assert contexts() == [1]
