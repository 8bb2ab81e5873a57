"""A host storage is resized by leaving the pool, and no resize lets a write reach another block."""

import contextlib
import uuid

import numpy as np
import pytest
import torch
from support import address, fill, keep, read, run_script, send_to_self, values_in

import zerolink_mp as mp
from zerolink_mp._memory import home, native, slabs
from zerolink_mp._tensors import devices

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")

SIZE, LARGER = 64, 4096
# Enough of them that an overrun of the one in the middle meets another, whichever way blocks are handed out.
COUNT = 9


def numbered():
    return [torch.full((SIZE,), float(number)) for number in range(COUNT)]


def copied_into(tensors):
    return [tensor.copy_(values) for tensor, values in zip(tensors, numbered(), strict=True)]


def sent(peer):
    peer.call(len, tensors := numbered())
    return tensors


def through_queue(tensors):
    (queue := mp.Queue()).put([tensors.pop(0) for _ in range(COUNT)])
    return queue.get_nowait()


def numbered_parameters():
    return list(map(torch.nn.Parameter, numbered()))


def collated(**options):
    samples = torch.arange(float(COUNT)).repeat_interleave(SIZE)
    return list(torch.utils.data.DataLoader(samples, SIZE, num_workers=1, multiprocessing_context="fork", **options))


def pinned():
    return torch.empty(0).set_(native.storage_over(slabs.allocate_pinned(home(), 4 * SIZE)))


def attached(**options):
    with mp.publish(name := uuid.uuid4().hex, numbered()):
        return mp.attach(name, **options)


def loaded(path):
    """Torch cannot resize these before they are shared."""
    torch.save(numbered(), path)
    return torch.load(path)


ORIGINS = {
    "sent": lambda peer, folder: sent(peer),
    "received": lambda peer, folder: peer.call(numbered),
    "from a queue": lambda peer, folder: through_queue(numbered()),
    "parameter": lambda peer, folder: [parameter.data for parameter in peer.call(numbered_parameters)],
    "shared": lambda peer, folder: mp.share(numbered()),
    "loaded and shared": lambda peer, folder: mp.share(loaded(folder / "tensors.pt")),
    "empty": lambda peer, folder: copied_into([mp.empty(SIZE) for _ in range(COUNT)]),
    "collated": lambda peer, folder: collated(),
    "collated by the hook": lambda peer, folder: collated(worker_init_fn=mp.worker_init_fn),
    "pinned": lambda peer, folder: copied_into([pinned() for _ in range(COUNT)]),
    "attached": lambda peer, folder: attached(),
    "attached writable": lambda peer, folder: attached(writable=True),
}


@pytest.fixture(params=ORIGINS)
def tensors(request, peer, tmp_path):
    """A function, so that the test has the only references."""
    return lambda: ORIGINS[request.param](peer, tmp_path)


def scripted(tensor):
    torch.jit.CompilationUnit(f"def grow(x: Tensor):\n    return x.resize_([{LARGER}])\n").grow(tensor)


def free_and_refill(tensor):
    values, storage = tensor.clone(), tensor.untyped_storage()
    assert storage.resize_(0).nbytes() == 0
    storage.resize_(4 * LARGER)
    tensor.copy_(values).resize_(LARGER)


WAYS = {
    "resize_": lambda tensor: tensor.resize_(LARGER),
    "resize_as_": lambda tensor: tensor.resize_as_(torch.empty(LARGER)),
    "out": lambda tensor: torch.add(tensor[0].repeat(LARGER), 0, out=tensor),
    "set_": lambda tensor: tensor.set_(tensor.untyped_storage(), 0, (LARGER,), (1,)),
    "operator": lambda tensor: torch.ops.aten.resize_(tensor, [LARGER]),
    "TorchScript": scripted,
    "storage": free_and_refill,
}


def has_its_number(tensors):
    return [values_in(tensor[:SIZE]) for tensor in tensors] == [[number] for number in range(COUNT)]


@pytest.mark.parametrize("with_array", [False, True], ids=["alone", "with an array"])
def test_a_storage_grows_out_of_the_pool_with_its_values_and_its_views(tensors, with_array):
    for way, grow in WAYS.items():
        middle = (row := tensors())[4]
        view, array = middle[1:], np.asarray(middle) if with_array else np.full(SIZE, 4)
        grow(middle)
        assert (middle.shape, mp.is_pooled(middle), has_its_number(row)) == ((LARGER,), False, True), way
        middle.fill_(-1)
        assert (values_in(view), set(array)) == ([-1], {4}), way
        middle[:SIZE] = 4
        assert has_its_number(row), way


def test_a_resize_that_finds_no_memory_leaves_the_tensor_as_it_was(tensors):
    middle = (row := tensors())[4]
    for grow in (lambda: middle.resize_(1 << 58), lambda: middle.resize_as_(torch.empty(1).expand(1 << 58))):
        with pytest.raises(RuntimeError, match="allocate"):
            grow()
        assert (middle.shape, middle.stride()) == ((SIZE,), (1,))
    middle.fill_(4)
    assert has_its_number(row)


def test_an_array_keeps_the_memory_that_its_storage_has_left(tensors):
    array = (row := tensors())[4].numpy()[1:]
    row[4].untyped_storage().resize_(0)
    del row
    tenants = [make().fill_(-1) for make in (lambda: mp.empty(SIZE), pinned) for _ in range(4 * COUNT)]
    assert set(array) == {4}
    array[:] = 5
    assert values_in(torch.cat(tenants)) == [-1]


@pytest.mark.parametrize("make", [lambda: mp.empty(SIZE), pinned], ids=["host", "pinned"])
def test_the_block_is_free_once_the_storage_and_its_arrays_have_left_it(make):
    before = address(tensor := make())
    array, _ = tensor.numpy(), make()
    tensor.untyped_storage().resize_(0)
    assert address(make()) != before
    del array
    assert address(make()) == before


def test_the_others_keep_the_block_and_a_resized_storage_is_shared_anew(peer):
    peer.call(keep, old=(tensor := torch.ones(SIZE)))
    tensor.resize_(LARGER).fill_(2)
    peer.call(keep, new=tensor)
    peer.call(fill, "new", 3)
    assert (peer.call(read, "old"), values_in(tensor), mp.is_pooled(tensor)) == ([1], [3], True)
    assert tensor.resize_(2 * LARGER).untyped_storage().nbytes() == 8 * LARGER


@pytest.mark.parametrize("nbytes", [0, 4 * SIZE, 4 * LARGER])
def test_a_block_that_arrives_again_is_not_taken_for_the_storage_that_left_it(nbytes):
    queue, tensor = mp.Queue(), mp.empty(SIZE).fill_(1)
    queue.put(tensor)
    queue.put(tensor[1:])
    tensor.untyped_storage().resize_(nbytes).fill_(0)
    whole, part = queue.get_nowait(), queue.get_nowait()
    assert (values_in(whole), tensor.untyped_storage().nbytes()) == ([1], nbytes)
    assert whole.untyped_storage() is part.untyped_storage() is not tensor.untyped_storage()


def test_a_resize_within_the_storage_stays_in_the_pool():
    tensor = mp.empty(100).fill_(1)
    assert values_in(tensor.resize_(10).resize_(10, 10)) == [1]
    assert mp.is_pooled(tensor)


def test_an_array_from_before_each_of_several_moves_stays_readable():
    # So large that the C library unmaps it when it is freed, which turns a dangling view into a crash.
    tensor, arrays = torch.empty(10 << 20), []
    for number in range(3):
        arrays.append(tensor.fill_(number).numpy())
        mp.share(tensor).resize_(len(tensor) + 1)
    devices.host.move_in(tensor, keep_old_buffer=True)
    del tensor.untyped_storage()._zerolink_old_buffer
    assert [(array.min(), array.max()) for array in arrays] == [(0, 0), (1, 1), (2, 2)]


def test_only_a_send_cuts_an_attached_storage_off_from_its_array():
    array = (tensor := attached()[4]).numpy()
    assert devices.host.move_in(tensor) is None
    tensor.fill_(5)
    assert (values_in(send_to_self(tensor)), set(array)) == ([5], {5})


def test_a_private_storage_with_an_array_is_refused_as_in_torch():
    for tensor in (torch.ones(SIZE), mp.empty(1).resize_(SIZE), attached()[0].resize_(2 * SIZE)):
        tensor.numpy()
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.resize_(LARGER)


def test_an_array_that_was_made_behind_our_back_stops_a_resize_for_good():
    tensor = mp.empty(SIZE)
    torch._C.TensorBase.numpy(tensor), tensor.numpy()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(LARGER)
    assert tensor.shape == (SIZE,)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "array_of",
    [lambda t: t.as_subclass(Subclass).numpy(), lambda t: torch.nn.Parameter(t).numpy(force=True), torch.Tensor.numpy],
    ids=["subclass", "forced", "unbound"],
)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, lambda: torch.device("cpu")], ids=["no mode", "mode"])
def test_any_call_for_an_array_leaves_the_storage_resizable(array_of, mode):
    with mode():
        array = array_of(tensor := mp.empty(SIZE).fill_(1))
    tensor.resize_(LARGER).fill_(2)
    assert address(mp.empty(SIZE).fill_(3)) != array.ctypes.data
    assert set(array) == {1}


def test_a_storage_that_went_on_to_torchs_shared_memory_can_grow():
    tensor = mp.empty(SIZE).fill_(1)
    tensor.untyped_storage()._share_fd_cpu_()
    assert values_in(tensor.resize_(LARGER)[:SIZE]) == [1]


def test_compiled_code_resizes_and_takes_arrays():
    program = """
        import contextlib, warnings
        import torch
        import zerolink_mp as mp

        warnings.simplefilter("ignore")

        def grow(x):
            return x.resize_(4096).fill_(7)

        def refill(x):
            x.untyped_storage().resize_(0)
            x.untyped_storage().resize_(256)
            return x.fill_(7)

        def through_array(x):
            return x.numpy(), torch.Tensor.numpy(x + 1)

        for function in (grow, refill):
            row = [mp.empty(64).fill_(1) for _ in range(9)]
            torch.compile(function, backend="eager")(middle := row.pop(4))
            print(middle.unique().item(), torch.cat(row).unique().item(), mp.is_pooled(middle))
        for whole in (True, False):
            torch.compiler.reset()
            array, more = torch.compile(through_array, backend="eager", fullgraph=whole)(tensor := row.pop())
            torch.ones(4096, out=tensor.resize_(0)).fill_(7)
            print(mp.empty(64).fill_(3)[0].item(), array[0], more[0])
        with contextlib.suppress(RuntimeError):
            torch.compile(lambda x: x.resize_(1 << 58), backend="eager")(row[0])
        print(len(row[0]))
    """
    assert run_script(program).splitlines() == ["7.0 1.0 False"] * 2 + ["3.0 1.0 2.0"] * 2 + ["64"]
