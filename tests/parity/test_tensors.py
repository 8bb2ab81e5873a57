"""Every kind of tensor arrives as it was sent, and a shared tensor is still an ordinary one."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from support import PATIENCE_S, Peer, address, dumps, echo, fill, finish, keep, kept, mp, read, start, values_in

from .kinds import KINDS, TaggedParameter, all_dtypes, describe, grid

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def make_kind(name):
    return KINDS[name]()


def test_every_kind_crosses_a_pipe_in_both_directions(ctx):
    with Peer(ctx) as peer:
        peer.call(warnings.simplefilter, "ignore", UserWarning)
        for name, make in KINDS.items():
            sent, expected = make(), describe(make())
            assert peer.call(describe, sent) == expected, name
            assert describe(sent) == expected, f"sending changed the sender's {name}"
            assert describe(peer.call(make_kind, name)) == expected, name


def echo_until_none(inbox, outbox):
    while (message := inbox.get(timeout=PATIENCE_S)) is not None:
        outbox.put((describe(message), message))


def test_every_kind_crosses_a_queue_and_comes_back(fork):
    inbox, outbox = fork.Queue(), fork.Queue()
    child = start(fork, echo_until_none, inbox, outbox)
    for name, make in KINDS.items():
        inbox.put(make())
        seen, returned = outbox.get(timeout=PATIENCE_S)
        assert seen == describe(returned) == describe(make()), name
    inbox.put(None)
    finish(child)


@pytest.mark.long
def test_jagged_tensor_arrives_intact(fork):
    # Apart from the other kinds, because each process that sees one imports torch's compiler.
    jagged = torch.nested.nested_tensor([grid(), grid()[:2]], layout=torch.jagged)
    with Peer(fork) as peer:
        assert peer.call(describe, jagged) == describe(jagged)


def raw_bytes(tensor):
    return str(tensor.dtype), tuple(tensor.shape), tensor.view(torch.uint8).tolist()


def test_every_dtype_keeps_its_bytes(peer):
    tried = 0
    for dtype in all_dtypes():
        tensor = (torch.arange(64) % (2 if dtype == torch.bool else 251)).to(torch.uint8).view(dtype)[1:]
        expected = raw_bytes(tensor)
        assert peer.call(raw_bytes, tensor) == expected
        tried += 1
    assert tried > 20


def test_storages_are_shared_like_tensors(peer):
    untyped, typed = torch.zeros(8, dtype=torch.uint8).untyped_storage(), torch.zeros(8).storage()
    for storage in (untyped, typed, torch.DoubleStorage([0.0] * 8)):
        peer.call(keep, storage=storage)
        peer.call(fill, "storage", 3)
        assert storage.tolist() == [3] * 8
        assert storage.is_shared()
        returned = peer.call(echo, storage)
        assert (type(returned), returned.data_ptr()) == (type(storage), storage.data_ptr())
    assert peer.call(echo, torch.UntypedStorage()).nbytes() == 0


def run_and_reset(model):
    output = model(torch.ones(2, 3)).detach()
    for tensor in model.state_dict().values():
        tensor.fill_(2)
    return output, model[0].weight is model[2].weight


def test_module_arrives_working_and_shares_parameters_and_buffers(peer):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)).eval()
    model[2].weight = model[0].weight
    expected = model(torch.ones(2, 3)).detach()
    output, still_tied = peer.call(run_and_reset, model)
    assert torch.equal(output, expected)
    assert still_tied
    assert all(values_in(tensor) == [2] for tensor in model.state_dict().values())


def test_subclasses_share_their_memory(peer):
    for tensor in (KINDS["subclass"](), TaggedParameter(grid())):
        peer.call(keep, tensor=tensor)
        peer.call(fill, "tensor", 3)
        assert values_in(tensor) == [3]


def fill_sparse_values():
    kept["sparse"].values().fill_(3)


def test_sparse_tensor_shares_its_values(peer):
    for sparse in (grid().to_sparse(), grid().to_sparse_csr()):
        peer.call(keep, sparse=sparse)
        peer.call(fill_sparse_values)
        assert values_in(sparse.values()) == [3]


def test_inference_tensor_is_shared_and_arrives_writable(peer):
    tensor = KINDS["inference"]()
    peer.call(keep, tensor=tensor)
    peer.call(fill, "tensor", 3)
    assert values_in(tensor) == [3]


def test_tensors_can_be_sent_in_inference_mode(peer):
    tensor = torch.zeros(4)
    with torch.inference_mode():
        peer.call(keep, tensor=tensor)
    tensor.add_(1)
    assert (peer.call(read, "tensor"), tensor.is_inference()) == ([1], False)


def test_default_device_and_dtype_do_not_change_what_is_sent(peer):
    tensor = grid()
    torch.set_default_dtype(torch.float64)
    with torch.device("meta"):
        peer.call(keep, tensor=tensor)
        returned = peer.call(echo, tensor)
    assert describe(returned) == describe(grid().float())


def test_non_leaf_that_requires_grad_is_refused():
    result = torch.ones(2, requires_grad=True) * 2
    with pytest.raises(RuntimeError, match=r"non-leaf tensor.*detach\(\)"):
        mp.SimpleQueue().put(result)


def gradient_of_square(tensor):
    arrived_with = tensor.grad
    (tensor * tensor).sum().backward()
    return arrived_with, tensor.grad.tolist()


def test_leaf_arrives_without_its_gradient_and_gets_its_own(peer):
    leaf = torch.tensor([1.0, 2.0], requires_grad=True)
    leaf.sum().backward()
    assert peer.call(gradient_of_square, leaf) == (None, [2, 4])
    assert leaf.grad.tolist() == [1, 1]


def test_sending_between_forward_and_backward_leaves_the_graph_valid(peer):
    leaf = torch.tensor([1.0, 2.0], requires_grad=True)
    loss = (leaf * leaf).sum()
    peer.call(keep, leaf=leaf)
    loss.backward()
    assert leaf.grad.tolist() == [2, 4]


def test_backward_hooks_are_left_behind_with_a_warning():
    leaf = torch.ones(2, requires_grad=True)
    leaf.register_hook(torch.neg)
    with pytest.warns(UserWarning, match="backward hook"):
        message = dumps(leaf)
    assert gradient_of_square(pickle.loads(message)) == (None, [2, 2])


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


def test_copies_of_a_received_tensor_are_private(peer):
    received = peer.call(torch.ones, 100)
    copies = [received.clone(), copy.deepcopy(received), pickle.loads(pickle.dumps(received))]
    copies.append(saved_and_loaded(received))
    received.fill_(2)
    assert [(values_in(c), c.is_shared(), c.untyped_storage().nbytes()) for c in copies] == [([1], False, 400)] * 4


def test_received_tensor_is_aligned_and_exports_its_memory(peer):
    for length in (1, 3, 1000):
        received = peer.call(torch.zeros, length)
        received.numpy()[:] = 1
        torch.from_dlpack(received).add_(1)
        assert (values_in(received), address(received) % 64) == ([2], 0)
