"""What a reader gets from a published object, and how far its writes reach."""

import collections
import dataclasses
import mmap
import os
import resource
import threading
from pathlib import Path

import psutil
import pytest
import support
import torch
from parity.kinds import KINDS, all_dtypes, describe, grid
from support import KIB, MIB, address, values_in

import zerolink_mp as mp
from zerolink_mp._memory import home, native

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Checkpoint:
    step: int
    weights: dict


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 50))
    model[2].weight = model[0].weight
    return model.eval()


def filled(value, nbytes=MIB):
    return torch.full((nbytes // 4,), float(value))


def attach_and_keep(name, writable=False):
    support.keep(tensor=mp.attach(name, writable=writable))


def attach_and_describe(name, writable):
    return {kind: describe(tensor) for kind, tensor in mp.attach(name, writable=writable).items()}


def mappings():
    return Path("/proc/self/maps").read_text().count("/memfd:zerolink")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("writable", [False, True])
def test_every_kind_of_tensor_arrives_as_it_was(name, stranger, writable):
    tensors = {kind: make() for kind, make in KINDS.items()}
    tensors["meta"] = torch.empty(4, 6, device="meta").t()  # torch's pickle of one keeps no offset
    tensors["conjugate"] = torch.complex(grid(), grid()).conj()
    tensors["negative"] = tensors["conjugate"].imag
    with mp.publish(name, tensors):
        arrived = stranger.call(attach_and_describe, name, writable)
    assert arrived == {kind: describe(tensor) for kind, tensor in tensors.items()}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_dtype_keeps_its_bytes(name):
    data = torch.arange(64, dtype=torch.uint8)
    tensors = [data.view(dtype) for dtype in all_dtypes()]
    quantized = torch.quantize_per_channel(grid(), torch.arange(1.0, 5), torch.arange(4), 0, torch.qint8)
    with mp.publish(name, (tensors, quantized)):
        attached, attached_quantized = mp.attach(name)
    assert {torch.bfloat16, torch.float8_e4m3fn, torch.uint16} < {tensor.dtype for tensor in attached}
    assert [tensor.dtype for tensor in attached] == [tensor.dtype for tensor in tensors]
    assert all(tensor.view(torch.uint8).equal(data) for tensor in attached)
    assert attached_quantized.dequantize().equal(quantized.dequantize())


@pytest.mark.parametrize("writable", [False, True])
def test_a_module_gives_the_same_outputs_and_stays_tied(name, writable):
    model, tokens = tied_model(), torch.arange(10)
    with mp.publish(name, model):
        attached = mp.attach(name, writable=writable)
    assert attached[2].weight is attached[0].weight
    assert not attached.training
    assert attached(tokens).equal(model(tokens))
    attached(tokens).sum().backward()
    model(tokens).sum().backward()
    assert attached[0].weight.grad.equal(model[0].weight.grad)


@pytest.mark.long
def test_a_state_dict_can_be_assigned_to_a_module_without_a_copy(name):
    model, tokens = tied_model(), torch.arange(10)
    with mp.publish(name, model.state_dict()):
        state = mp.attach(name)
    with torch.device("meta"):
        empty = tied_model()
    assert state._metadata == model.state_dict()._metadata
    empty.load_state_dict(state, assign=True)
    assert address(empty[2].weight) == address(empty[0].weight) == address(state["0.weight"])
    assert empty(tokens).equal(model(tokens))


@pytest.mark.parametrize("writable", [False, True])
def test_views_share_one_storage_of_its_own_size(name, writable):
    base = torch.zeros(256, KIB)
    with mp.publish(name, [base, base[3], base.t(), base.view(torch.int32), base.untyped_storage()]):
        assert base.nbytes < mp.stats().live_bytes < base.nbytes + 4 * KIB
        whole, row, transposed, bits, storage = mp.attach(name, writable=writable)
    row.fill_(1)
    assert values_in(whole[3]) == values_in(transposed[:, 3]) == [1]
    assert bits.count_nonzero() == KIB
    assert (storage.data_ptr(), storage.nbytes()) == (address(whole), base.nbytes)


def test_containers_keep_their_types_and_plain_values(name):
    cycle = [grid()]
    cycle.append(cycle)
    with mp.publish(name, Checkpoint(7, {"pair": Pair(grid(), "text"), "cycle": cycle, None: {1.5}})):
        attached = mp.attach(name)
    assert (type(attached), attached.step, attached.weights[None]) == (Checkpoint, 7, {1.5})
    assert attached.weights["pair"].left.equal(grid()) and attached.weights["pair"].right == "text"
    assert attached.weights["cycle"][1] is attached.weights["cycle"]


@pytest.mark.parametrize("pooled", [False, True])
def test_it_is_a_snapshot_and_the_original_is_left_alone(name, pooled):
    original = mp.share(filled(1)) if pooled else filled(1)
    before = address(original)
    with mp.publish(name, original):
        original.fill_(2)
        attached = mp.attach(name, writable=True)
    assert values_in(attached) == [1]
    attached.fill_(3)
    assert (values_in(original), address(original), mp.is_pooled(original)) == ([2], before, pooled)


def private_growth_from_reading(name):
    before = psutil.Process().memory_full_info().uss
    tensor = mp.attach(name)
    return tensor.sum().item(), psutil.Process().memory_full_info().uss - before


def test_attaching_copies_nothing(name, stranger):
    with mp.publish(name, filled(1, 64 * MIB)):
        live_bytes = mp.stats().live_bytes
        total, grown = stranger.call(private_growth_from_reading, name)
        assert mp.stats().peak_bytes == live_bytes
    assert total == 16 * MIB
    assert grown < 32 * MIB


@pytest.mark.parametrize("nbytes", [4, 5000, 4 * MIB])
def test_a_write_stays_with_its_reader_unless_that_asked_for_writable(name, stranger, nbytes):
    with mp.publish(name, filled(1, nbytes)):
        bystander, writer = mp.attach(name), mp.attach(name)
        stranger.call(attach_and_keep, name)
        stranger.call(support.fill, "tensor", 2)
        writer.fill_(3)
        assert (stranger.call(support.read, "tensor"), values_in(writer)) == ([2], [3])
        assert values_in(bystander) == values_in(mp.attach(name)) == values_in(mp.attach(name, writable=True)) == [1]

        stranger.call(attach_and_keep, name, True)
        stranger.call(support.fill, "tensor", 4)
        assert values_in(bystander) == values_in(mp.attach(name)) == [4]
        assert values_in(writer) == [3]


@pytest.mark.parametrize("nbytes", [64, MIB])
def test_a_page_that_a_reader_wrote_does_not_hide_the_next_contents_of_its_block(name, nbytes):
    places = set()
    kept = []
    for version in range(8):
        with mp.publish(name, [filled(version, nbytes), filled(version, 128)]):
            places.add(address(mp.attach(name, writable=True)[0]))
            written, other = mp.attach(name)
        assert values_in(written) == [version]
        written.fill_(-1)
        kept.append(other)  # and with it the mapping that was written to
        del written
    assert len(places) < 8, "no block was reused, so nothing was tested"
    assert [values_in(other) for other in kept] == [[version] for version in range(8)]


def through_queue(tensor):
    queue = mp.Queue()
    queue.put(tensor)
    return queue.get()


@pytest.mark.parametrize("send", [support.send_to_self, through_queue, mp.share, lambda t: support.send_to_self(t[:])])
def test_sending_an_attached_tensor_never_hands_out_the_original(name, send):
    with mp.publish(name, filled(1)):
        attached = mp.attach(name)
        attached[0] = 5
        received = send(attached)
        assert values_in(received) == [1, 5]
        received.fill_(2)
        assert values_in(attached) == [2], "a sent tensor is the same memory on both sides"
        assert values_in(mp.attach(name)) == [1]


def test_a_tensor_attached_writable_is_sent_as_the_original(name, peer):
    with mp.publish(name, filled(1)):
        peer.call(support.keep, tensor=mp.attach(name, writable=True))
        peer.call(support.fill, "tensor", 2)
        assert values_in(mp.attach(name)) == [2]


def read_later_then_write(tensor, connection):
    connection.recv()
    connection.send(values_in(tensor))
    tensor.fill_(-1)


def test_a_forked_child_keeps_an_attached_tensor_after_all_others_drop_it(name, fork):
    near, far = fork.Pipe()
    with mp.publish(name, filled(1)):
        child = support.start(fork, read_later_then_write, mp.attach(name), far)
    others = [mp.share(filled(2)) for _ in range(4)]
    near.send(None)
    assert support.receive(near) == [1]
    support.finish(child)
    assert [values_in(other) for other in others] == [[2]] * 4


def test_an_attached_object_can_be_published_with_its_own_writes(name):
    with mp.publish(name, filled(1)):
        attached = mp.attach(name).add_(1)
        with mp.publish(name, attached):
            assert values_in(mp.attach(name)) == [2]


def test_a_snapshot_takes_no_more_memory_than_its_tensors(name):
    tensors = [filled(number, 2 * MIB + 256 * KIB) for number in range(16)]
    file = f"/proc/self/fd/{home().descriptor()}"
    with mp.publish(name, tensors):
        assert os.stat(file).st_blocks * 512 < 1.1 * sum(tensor.nbytes for tensor in tensors)
        assert [values_in(tensor) for tensor in mp.attach(name)] == [[number] for number in range(16)]


def test_publishing_leaves_reserved_memory_warm(name):
    mp.reserve(16 * MIB).result()
    warm = mp.stats().resident_bytes
    with mp.publish(name, filled(1)):
        assert mp.stats().resident_bytes == warm


class Publishing(torch.utils.data.Dataset):
    def __init__(self, name):
        self.name = name

    def __getitem__(self, index):
        mp.publish(self.name, [filled(index, nbytes) for nbytes in (64, 100 * KIB, 3 * MIB)])
        return [values_in(tensor) for tensor in mp.attach(self.name)]


def test_a_worker_that_allocates_from_pinned_slabs_can_publish(name, fork):
    mp.configure(pin=True)
    options = {"sampler": range(3), "num_workers": 1, "multiprocessing_context": fork}
    assert list(torch.utils.data.DataLoader(Publishing(name), None, **options)) == [[[n]] * 3 for n in range(3)]


def test_memory_returns_tensor_by_tensor(name):
    with mp.publish(name, [filled(1), filled(2, 2 * MIB)]):
        first, second = mp.attach(name)
    assert mp.stats().live_bytes == 3 * MIB
    view = second[5:]
    del first, second
    assert mp.stats().live_bytes == 2 * MIB
    assert values_in(view) == [2]


def test_descriptors_and_mappings_do_not_grow_with_tensors(name):
    def cost(count):
        with mp.publish(name, [filled(number, 20 * KIB if number % 10 == 0 else 8) for number in range(count)]):
            attached = mp.attach(name)
            assert [tensor[-1].item() for tensor in attached] == list(range(count))
            return psutil.Process().num_fds(), mappings()

    cost(1)
    idle = mappings()
    assert cost(1) == cost(3000)
    assert mappings() == idle


def test_a_full_pool_refuses_and_the_old_version_stands(name):
    mp.configure(limit=8 * MIB)
    with mp.publish(name, filled(1, 4 * MIB)):
        before = mp.stats().live_bytes
        with pytest.raises(mp.PoolExhaustedError) as caught:
            mp.publish(name, [filled(2, 2 * MIB) for _ in range(3)])
        assert "limit is 8 MiB" in str(caught.value)
        assert mp.stats().live_bytes == before
        assert values_in(mp.attach(name)) == [1]
        del caught


def shrunk():
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tied_model().parameters(), "generator"),
        (lambda: [grid(), lambda: 0], "lambda"),
        (lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2)), "parametrized"),
        (shrunk, "needs 32 bytes, and its storage has 0"),
    ],
)
def test_what_cannot_be_published_is_refused_before_any_copy(name, make, cause):
    with pytest.raises(TypeError, match=f"(?s)cannot publish .*{cause}.*state_dict"):
        mp.publish(name, make())
    assert mp.stats().peak_bytes == 0


def test_a_class_that_the_reader_lacks_is_named(name, peer, monkeypatch):
    monkeypatch.setitem(globals(), "Late", type("Late", (torch.nn.Module,), {"__module__": __name__}))
    with (
        mp.publish(name, globals()["Late"]()),
        pytest.raises(ImportError, match=rf"needs {__name__}\.Late.*state_dict"),
    ):
        peer.call(mp.attach, name)


def attach_with_little_address_space(name):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 100 * MIB, resource.RLIM_INFINITY))
    with pytest.raises(OSError, match=r"cannot map 64 MiB .* ulimit -v.*writable=True"):
        mp.attach(name)
    return mp.attach(name, writable=True)[-1].item()


def test_a_refused_mapping_names_a_remedy_that_works(name, peer):
    with mp.publish(name, filled(1, 64 * MIB)):
        assert peer.call(attach_with_little_address_space, name) == 1


def test_a_storage_is_not_copied_while_another_thread_moves_it(name):
    tensor, published = filled(1), []
    native.moving[tensor.untyped_storage()] = threading.get_ident()  # as a first send does
    thread = threading.Thread(target=lambda: published.append(mp.publish(name, tensor)))
    thread.start()
    support.wait_until_asleep(thread.native_id)
    tensor.fill_(2)
    del native.moving[tensor.untyped_storage()]
    thread.join()
    with published[0]:
        assert values_in(mp.attach(name)) == [2]
    assert not native.moving


def test_a_file_backed_tensor_is_copied_and_not_tied_to_its_file(name, tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"\1" * mmap.PAGESIZE)
    tensor = torch.from_file(str(path), shared=True, size=mmap.PAGESIZE, dtype=torch.uint8)
    with mp.publish(name, tensor):
        tensor.fill_(2)
        path.unlink()
        assert values_in(mp.attach(name)) == [1]
