"""Real CUDA tensors. Data is made on the host and only copied, since the stand-ins run no kernels."""

import gc
import multiprocessing
import pickle
import threading
from concurrent import futures

import pytest
import standins
import torch
from buffers import wait_for_live_bytes
from support import MIB, dumps, echo, finish, give, keep, kept, mp, send_to_self, start, wait_until

from zerolink_mp._compat import storages
from zerolink_mp._tensors import addresses, layouts
from zerolink_mp.cuda import _fences, _streams, vmm

pytestmark = pytest.mark.tiers("sim", "gpu")
on_sim = pytest.mark.tiers("sim")


def counting(count=24, dtype=torch.float32, device="cuda"):
    return torch.arange(count).to(dtype).to(device)


def listed(name):
    return kept[name].tolist()


def overwrite(name, value):
    kept[name].detach().copy_(torch.full(kept[name].shape, value, dtype=kept[name].dtype))
    torch.cuda.synchronize()


def fallbacks():
    return dict(mp.stats().fallback_reasons)


def test_a_first_send_moves_the_tensor_and_both_sides_share_it(mode, start_peer):
    peer, tensor = start_peer(), counting()
    peer.call(keep, x=tensor)
    assert mp.is_pooled(tensor)
    assert peer.call(listed, "x") == tensor.tolist() == list(range(24))
    peer.call(overwrite, "x", 5)
    assert tensor.tolist() == [5] * 24
    assert peer.call(give, "x").untyped_storage() is tensor.untyped_storage()
    assert (mp.stats("cuda").live_bytes, mp.stats().live_bytes, fallbacks()) == (96, 0, {})


def test_views_follow_their_storage(mode, start_peer, any_torch):
    peer, base = start_peer(), counting()
    tail = base[20:]
    peer.call(keep, x=base[18:22])
    peer.call(overwrite, "x", 0)
    assert tail.tolist() == [0, 0, 22, 23]


def describe(tensor):
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.device
    return type(tensor), layout, tensor.requires_grad, tensor.is_conj(), vars(tensor), whole.tolist()


class Tagged(torch.Tensor):
    pass


def with_attribute(tensor):
    tensor.note = "kept"
    return tensor


KINDS = {
    "bfloat16": lambda: counting(dtype=torch.bfloat16),
    "bool": lambda: counting(dtype=torch.bool),
    "scalar": lambda: torch.tensor(3.0).cuda(),
    "transposed slice": lambda: counting().view(4, 6)[1:].t(),
    "expanded": lambda: counting(3).expand(5, 3),
    "conjugate": lambda: counting(dtype=torch.complex64).conj(),
    "parameter": lambda: torch.nn.Parameter(counting()),
    "leaf": lambda: counting().requires_grad_(),
    "attribute": lambda: with_attribute(counting()),
    "subclass": lambda: counting().as_subclass(Tagged),
    "empty": lambda: counting(0),
}


def test_each_kind_arrives_as_it_was(mode, start_peer):
    peer = start_peer()
    for name, make in KINDS.items():
        tensor = make()
        assert peer.call(describe, tensor) == describe(tensor), name
        assert mp.is_pooled(tensor) == (name != "empty"), name


def describe_parts(tensor):
    return tensor.layout, tensor.shape, [(part.tolist(), mp.is_pooled(part)) for part in layouts.components(tensor)]


def test_a_sparse_tensor_over_pooled_parts_can_be_sent(pool, start_peer):
    peer = start_peer()
    rows, columns, values = mp.share([torch.tensor(part).cuda() for part in ([0, 1, 2], [1, 0], [5.0, 6.0])])
    for tensor in (
        torch.sparse_coo_tensor(columns[None], values, (2,), check_invariants=False),
        torch.sparse_csr_tensor(rows, columns, values, (2, 2), check_invariants=False),
    ):
        assert peer.call(describe_parts, tensor) == describe_parts(tensor)


def test_a_non_leaf_is_refused_as_by_torch(pool):
    with pytest.raises(RuntimeError, match="non-leaf"):
        dumps(counting().requires_grad_().clone())


def produce(queue):
    queue.put({"batch": counting(), "host": torch.ones(2)})


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue", "standard"])
def test_a_tensor_outlives_its_producer_on_any_queue(mode, kind):
    queue = multiprocessing.Queue() if kind == "standard" else getattr(mp, kind)()
    finish(start(mp.get_context("fork"), produce, queue))
    message = queue.get()
    assert (message["batch"].tolist(), message["host"].tolist()) == (list(range(24)), [1, 1])
    del message
    wait_for_live_bytes(0)


def answer(tensor, queue):
    queue.put((tensor, tensor.clone()))


def test_a_spawned_child_takes_a_tensor_as_its_argument(asynchronous):
    context, tensor = mp.get_context("spawn"), counting()
    queue = context.Queue()
    finish(start(context, answer, tensor, queue))
    same, clone = queue.get()
    assert (same.data_ptr(), clone.tolist()) == (tensor.data_ptr(), list(range(24)))


def test_the_public_calls_take_cuda_devices(pool):
    made = [
        mp.empty(3, 5, device="cuda"),
        mp.empty(3, 5, device=0),
        mp.empty_async(3, 5, device="cuda:0").result(),
        mp.empty_like(torch.empty(5, 3).t(), device="cuda"),
    ]
    assert [(mp.is_pooled(t), t.shape, t.device) for t in made] == [(True, (3, 5), torch.device("cuda:0"))] * 4
    assert made[3].stride() == (1, 3)
    model = torch.nn.Linear(2, 2)
    weights = model.weight.tolist()
    mp.share(model.cuda())
    assert (mp.is_pooled(model.weight), model.weight.tolist()) == (True, weights)
    assert mp.empty(0, device="cuda").is_cuda


def test_two_threads_move_a_storage_once(mode):
    tensor, messages = counting(MIB), []
    threads = [threading.Thread(target=lambda: messages.append(dumps(tensor))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {pickle.loads(message).data_ptr() for message in messages} == {tensor.data_ptr()}
    assert mp.stats("cuda").live_blocks == 1


@on_sim
def test_share_takes_in_the_writes_of_every_stream(mode):
    tensor, update, side = counting(), counting().clone(), torch.cuda.Stream()
    tensor.copy_(torch.zeros(24))
    with standins.held(side):
        with torch.cuda.stream(side):
            tensor.copy_(update)
        assert (mp.is_pooled(mp.share(tensor)), tensor.tolist()) == (True, list(range(24)))


@on_sim
def test_the_old_buffer_outlasts_an_asynchronous_move(asynchronous):
    mp.share(counting())
    tensor, side = counting(), torch.cuda.Stream()
    with standins.held(side):
        with torch.cuda.stream(side):
            dumps(tensor)
        mp.stats()
        refills = [torch.zeros(24).cuda() for _ in range(4)]
    assert (tensor.tolist(), refills[0].tolist()) == (list(range(24)), [0] * 24)


@on_sim
def test_a_moved_tensor_is_still_safe_on_the_stream_that_allocated_it(mode):
    seen, side = torch.empty(24, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        tensor = counting()
    mp.share(tensor)
    with standins.held(side):
        with torch.cuda.stream(side):
            seen.copy_(tensor)
        del tensor
        mp.stats()
        mp.empty(24, device="cuda").copy_(torch.zeros(24))
    assert seen.tolist() == list(range(24))


@pytest.mark.parametrize("writes", [1, 100])
def test_a_write_from_another_thread_during_the_move_is_not_lost(pool, monkeypatch, writes):
    mp.share(counting())
    tensor, made, synchronise = counting(), [], _streams.synchronise

    def write_after_the_copy(streams):
        synchronise(streams)
        if len(made) < writes:
            made.append(len(made))
            tensor.copy_(torch.full((24,), float(made[-1])))

    monkeypatch.setattr(_streams, "synchronise", write_after_the_copy)
    mp.share(tensor)
    assert (tensor.tolist(), fallbacks()) == ([made[-1]] * 24, {} if writes == 1 else {"cuda_being_written": 1})
    wait_for_live_bytes(96 if writes == 1 else 0)


def test_an_old_driver_leaves_tensors_to_torch(pool, monkeypatch):
    monkeypatch.setattr(_fences, "_FIRST_DRIVER", 1 << 30)
    with pytest.warns(RuntimeWarning, match="torch's own sharing.*CUDA 12.5"):
        assert not mp.is_pooled(mp.share(counting()))
    assert not mp.is_pooled(mp.empty(4, device="cuda"))


@on_sim
def test_torchs_record_stream_protects_a_pooled_tensor(pool):
    tensor, seen, side = mp.empty(24, device="cuda"), torch.empty(24, device="cuda"), torch.cuda.Stream()
    with standins.held(side):
        with torch.cuda.stream(side):
            seen.copy_(tensor)
        tensor.record_stream(side)
        del tensor
        assert mp.stats("cuda").live_blocks == 1
    wait_for_live_bytes(0)


@on_sim
def test_a_stream_declared_before_the_first_send_comes_before_the_move(asynchronous):
    mp.share(counting())
    tensor, update, side = torch.zeros(24).cuda(), counting(), torch.cuda.Stream()
    with standins.held(side):
        with torch.cuda.stream(side):
            tensor.copy_(update)
        mp.cuda.record_stream(tensor, side)
        dumps(tensor)
    assert tensor.tolist() == list(range(24))


def test_record_stream_refuses_what_it_cannot_mean(pool):
    with pytest.raises(TypeError, match=r"a tensor and a torch\.cuda\.Stream"):
        mp.cuda.record_stream(counting(), 0)
    with pytest.raises(ValueError, match="takes a CUDA tensor"):
        mp.cuda.record_stream(torch.ones(1), torch.cuda.Stream())


def capture_before_our_import(tensor):
    capture_something(tensor)
    kept["graph"] = torch.cuda.CUDAGraph()
    addresses._has_captured, addresses._imported_late = False, True


def capture_something(_):
    source, target = counting(), counting()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        target.copy_(source)


@pytest.mark.parametrize(
    "expose",
    [
        capture_something,
        capture_before_our_import,
        lambda tensor: tensor.__dlpack__(),
        lambda tensor: tensor.__cuda_array_interface__,
        torch.multiprocessing.reductions.reduce_tensor,
    ],
    ids=["graph", "earlier graph", "dlpack", "array interface", "torch's sharing"],
)
def test_a_storage_whose_address_is_known_stays_and_goes_torchs_way(pool, start_peer, expose):
    peer, tensor = start_peer(), counting()
    address = tensor.data_ptr()
    expose(tensor)
    assert peer.call(describe, tensor) == describe(tensor)
    assert (tensor.data_ptr(), fallbacks()) == (address, {"cuda_address_kept": 1})


def test_a_tensor_whose_copy_would_not_fit_goes_torchs_way(pool, start_peer):
    peer = start_peer()
    mp.configure(limit="2M", device="cuda")
    peer.call(keep, x=(tensor := counting(MIB)))
    peer.call(overwrite, "x", 1)
    assert (tensor[-1].item(), mp.stats("cuda").fallback_reasons) == (1, {"cuda_no_room": 1})


def test_with_no_way_to_swap_tensors_go_torchs_way(pool, monkeypatch):
    monkeypatch.setattr(storages, "any_swap", lambda: None)
    with mp.cuda.use_pool():
        tensor = counting()
    assert (mp.is_pooled(mp.share(tensor)), fallbacks()) == (False, {"use_pool_unavailable": 1, "unmovable": 1})


def test_where_torchs_mempool_will_not_do_a_tensor_is_moved_as_any_other(pool, monkeypatch):
    monkeypatch.setattr(storages, "pool_release", lambda: None)
    with mp.cuda.use_pool():
        tensor = counting()
    assert (mp.is_pooled(tensor), fallbacks()) == (False, {"use_pool_unavailable": 1})
    assert (mp.is_pooled(mp.share(tensor)), tensor.tolist()) == (True, list(range(24)))


def test_torchs_own_reducer_explains_why_it_cannot_send_a_pooled_tensor(pool):
    with pytest.raises(RuntimeError, match="in a zerolink_mp slab"):
        torch.multiprocessing.reductions.reduce_tensor(mp.empty(4, device="cuda"))


def test_torch_mode_leaves_everything_to_torch(pool, start_peer, monkeypatch, recwarn):
    monkeypatch.setenv("ZEROLINK_CUDA", "torch")
    peer, tensor = start_peer(), counting()
    assert peer.call(describe, tensor) == describe(tensor)
    assert peer.call(torch.UntypedStorage.nbytes, tensor.untyped_storage()) == 96
    assert (mp.is_pooled(tensor), mp.is_pooled(mp.empty(4, device="cuda"))) == (False, False)
    assert (fallbacks(), [w for w in recwarn if "zerolink" in str(w.message)]) == ({"device": 3}, [])


@on_sim
@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("CUDA_STANDIN_LACKS", "102", "does not support virtual memory management"),
        ("CUDA_STANDIN_FAIL", "cuMemImportFromShareableHandle=101", "CUDA_ERROR_INVALID_DEVICE"),
    ],
)
def test_after_a_failed_trial_tensors_go_torchs_way(pool, start_peer, monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    peer, tensor = start_peer(), counting()
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        arrived = [peer.call(describe, tensor) for _ in range(2)]
    assert (arrived, len(caught), fallbacks()) == ([describe(tensor)] * 2, 1, {"cuda_unavailable": 2})
    assert mp.is_pooled(peer.call(echo, torch.ones(3)))


def test_pooled_tensors_are_a_graphs_static_input_and_output(mode, start_peer):
    peer, graph = start_peer(), torch.cuda.CUDAGraph()
    source, target = mp.empty(24, device="cuda"), mp.empty(24, device="cuda")
    places = source.data_ptr(), target.data_ptr()
    with torch.cuda.graph(graph):
        target.copy_(source)
    peer.call(keep, source=source, target=target)
    for value in (3, 4):
        peer.call(overwrite, "source", value)
        mp.empty_cache()
        graph.replay()
        peer.call(keep, target=target)
        assert peer.call(listed, "target") == [value] * 24
    assert ((source.data_ptr(), target.data_ptr()), fallbacks()) == (places, {})


def test_a_first_send_during_a_capture_raises_and_leaves_it_valid(mode):
    source, target, graph = counting(), torch.zeros(24).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        target.copy_(source)
        with pytest.raises(vmm.CudaError, match="while a CUDA graph is being captured"):
            dumps(target)
    graph.replay()
    assert target.tolist() == list(range(24))


def test_rays_copy_for_another_node_outwaits_a_capture(pool):
    pytest.importorskip("ray")
    from zerolink_mp.ray import _contents, _parcels, _transport

    source, target, graph = counting(), torch.zeros(24).cuda(), torch.cuda.CUDAGraph()
    _transport._shipments["id"] = _parcels.Shipment(_contents.take_apart(source), verify=False)
    with futures.ThreadPoolExecutor(1) as spare_thread, torch.cuda.graph(graph):
        target.copy_(source)
        copying = spare_thread.submit(_transport._copy_from_actor, None, "id")
        futures.wait([copying], timeout=0.3)
    graph.replay()
    assert copying.result().open().assemble().tolist() == target.tolist() == list(range(24))


@pytest.fixture(params=["swap", "no swap"])
def any_torch(request, monkeypatch):
    if request.param == "no swap":
        monkeypatch.setattr(storages, "pointer_swap", lambda: None)


def test_use_pool_sends_with_no_copy(mode, start_peer, any_torch):
    peer = start_peer()
    with mp.cuda.use_pool(), mp.cuda.use_pool():
        neighbour, tensor = counting(), counting()
    address = tensor.data_ptr()
    assert (mp.is_pooled(tensor), mp.is_pooled(counting())) == (True, False)
    peer.call(keep, x=tensor[2:])
    peer.call(overwrite, "x", 0)
    assert (tensor.data_ptr(), tensor.tolist(), neighbour.tolist()) == (address, [0, 1] + [0] * 22, list(range(24)))
    assert (mp.stats("cuda").resident_bytes, fallbacks()) == (2 * MIB, {})


def test_torch_cannot_reuse_what_a_receiver_still_has(mode, start_peer, any_torch):
    peer = start_peer()
    with mp.cuda.use_pool():
        peer.call(keep, x=counting())
        mp.stats()
        refills = [torch.zeros(24).cuda() for _ in range(4)]
    assert peer.call(listed, "x") == list(range(24))
    peer.call(keep, x=None)
    del refills

    def slabs_are_gone():
        mp.empty_cache()
        return not mp.stats("cuda").resident_bytes

    wait_until(slabs_are_gone)


def produce_in_pool(queue):
    with mp.cuda.use_pool():
        queue.put(counting())


def test_a_tensor_from_use_pool_outlives_its_producer(mode):
    queue = mp.Queue()
    finish(start(mp.get_context("fork"), produce_in_pool, queue))
    mp.empty_cache()
    refill = mp.share(torch.zeros(MIB).cuda())
    assert queue.get().tolist() == list(range(24))
    assert refill[0].item() == 0


def test_use_pool_keeps_to_the_limit(pool):
    mp.configure(limit="8M", device="cuda")
    with mp.cuda.use_pool(), pytest.raises(torch.OutOfMemoryError):
        torch.empty(16 * MIB, dtype=torch.uint8, device="cuda")
    assert mp.stats("cuda").resident_bytes == 0


@on_sim
def test_use_pool_on_a_full_gpu_gives_the_empty_slabs_back(pool, monkeypatch):
    monkeypatch.setenv("CUDA_STANDIN_MEMORY_BYTES", str(128 * MIB))
    mp.configure(limit="1G", cache_limit="1G", device="cuda")
    mp.empty(100 * MIB, dtype=torch.uint8, device="cuda")
    wait_for_live_bytes(0)
    with mp.cuda.use_pool():
        assert mp.is_pooled(torch.empty(60 * MIB, dtype=torch.uint8, device="cuda"))


@on_sim
@pytest.mark.parametrize("call", ["cuMemCreate", "cuMemAddressReserve", "cuMemMap", "cuMemSetAccess"])
def test_a_segment_that_fails_half_way_leaves_nothing(pool, call):
    with mp.cuda.use_pool():
        before = standins.resources()
        standins.fail(call, 2, times=None)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(4, device="cuda")
    assert (standins.resources(), mp.stats("cuda").resident_bytes) == (before, 0)


@pytest.fixture(params=["peers", "no peers"])
def group(request, pool, tier, monkeypatch):
    if tier == "gpu" and (request.param == "no peers" or len(vmm.devices()) < 2):
        pytest.skip("needs two GPUs, connected as the test asks")
    monkeypatch.setenv("CUDA_STANDIN_PEER_ACCESS", str(int(request.param == "peers")))
    return mp.cuda.DeviceGroup([0, "cuda:1"])


def test_a_group_moves_tensors_between_gpus(group):
    tensor = counting().view(4, 6).t()
    moved = group.move(tensor, 1)
    assert (moved.device, moved.stride(), mp.is_pooled(moved)) == (torch.device("cuda:1"), (1, 6), True)
    assert group.move(moved, 0).t().tolist() == tensor.t().tolist()
    assert group.move(moved, "cuda:1") is moved
    assert fallbacks() == ({} if group.has_peer_access(0, 1) else {"cuda_through_host": 2})


@on_sim
def test_a_group_allocates_on_the_named_or_the_emptiest_gpu(group):
    made = [group.empty(100 * MIB, dtype=torch.uint8) for _ in range(4)]
    assert [tensor.device.index for tensor in made] == [0, 1, 0, 1]
    assert group.empty(4, device=1).device == group.devices[1]


@on_sim
def test_torch_copies_a_pooled_tensor_to_a_peer(pool):
    assert mp.empty(24, device=1).copy_(mp.share(counting())).tolist() == list(range(24))


def test_a_storage_on_a_gpu_is_known_after_empty_cache(mode):
    tensor = mp.share(counting())
    mp.empty_cache()
    assert send_to_self(tensor).untyped_storage() is tensor.untyped_storage()


def made_under_use_pool():
    with mp.cuda.use_pool():
        return counting()


MAKERS = {
    "moved": counting,
    "born in the pool": lambda: mp.empty(24, device="cuda").copy_(counting()),
    "use_pool": made_under_use_pool,
}


def shrink(name):
    kept[name].untyped_storage().resize_(0)


@pytest.mark.parametrize("how", MAKERS)
def test_a_sent_storage_can_be_freed_and_refilled_as_by_fsdp(pool, start_peer, any_torch, how):
    peer, tensor = start_peer(), MAKERS[how]()
    peer.call(keep, x=tensor)
    tensor.untyped_storage().resize_(0)
    mp.stats()
    refills = [MAKERS[how]().copy_(torch.zeros(24)) for _ in range(4)]
    assert peer.call(listed, "x") == list(range(24))
    del refills
    peer.call(shrink, "x")

    def slabs_are_gone():
        mp.empty_cache()
        return not mp.stats("cuda").resident_bytes

    wait_until(slabs_are_gone)
    tensor.untyped_storage().resize_(96)
    peer.call(keep, x=tensor.copy_(torch.ones(24)))
    assert (peer.call(listed, "x"), mp.is_pooled(tensor), fallbacks()) == ([1] * 24, True, {})


def test_a_pooled_tensor_grows_out_of_the_pool_and_spares_its_neighbours(pool):
    left, tensor, right = (mp.share(counting()) for _ in range(3))
    tensor.resize_(1000)[24:].copy_(torch.zeros(976))
    assert left.tolist() == tensor[:24].tolist() == right.tolist() == list(range(24))
    wait_for_live_bytes(2 * 96)


class Receives:
    """Stands for another thread, which gets its turn when this object is freed."""

    def __del__(self):
        kept["arrived"] = pickle.loads(kept.pop("message"))


def test_a_block_that_arrives_while_its_old_storage_is_being_collected_stays_pooled(mode):
    gc.collect()
    gc.disable()
    first = [torch.ones(1)]
    first[0].untyped_storage().receives = Receives()
    second = [mp.share(counting()).untyped_storage()]
    kept["message"] = dumps(layouts.bytes_of(second[0]))
    first.append(first)
    second.append(second)
    del first, second
    gc.collect()
    assert mp.is_pooled(kept.pop("arrived"))
