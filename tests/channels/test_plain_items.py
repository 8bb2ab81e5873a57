"""The queue's fast path: items that it writes without a Pickler, and temporaries that it copies without moving."""

import functools
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import address, mp

leaves = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.sampled_from([2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63 - 1, 2**63, -(2**63)])
    | st.floats()
    | st.text(st.characters(exclude_categories=()))
    | st.binary()
    | st.sampled_from([b"x" * 8180, "\N{SNOWMAN}" * 3000])
    | st.integers(0, 5).map(range)
)
trees = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=20,
)


def with_tensors(tree):
    """Each range stands for a tensor. Hypothesis keeps its examples, and would keep their blocks."""
    if isinstance(tree, dict):
        return {key: with_tensors(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map(with_tensors, tree))
    return torch.tensor(tree) if isinstance(tree, range) else tree


@pytest.mark.long
def test_any_plain_tree_arrives_equal():
    queue = mp.Queue()

    @settings(max_examples=300, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(trees)
    def check(tree):
        queue.put(with_tensors(tree))
        assert repr(queue.get_nowait()) == repr(with_tensors(tree))

    check()


def test_what_comes_twice_arrives_as_one_object():
    queue, tensor, inner, cycle = mp.Queue(), torch.ones(2), [1], []
    cycle.append(cycle)
    for item in (tensor, inner, cycle):
        queue.put([item, {"again": item}])
        first, second = queue.get_nowait()
        assert first is second["again"]
    assert first[0] is first


@pytest.mark.parametrize("count", [127, 128, 129, 300])
def test_many_tensors_keep_their_order(count):
    queue = mp.Queue()
    queue.put([torch.full((3,), number) for number in range(count)])
    assert [tensor[0].item() for tensor in queue.get_nowait()] == list(range(count))


@pytest.mark.parametrize("wrap", [bytes, bytearray], ids=["plain", "pickled"])
def test_messages_on_both_sides_of_the_short_limit_arrive_whole(wrap):
    queue = mp.Queue()
    for length in range(600):
        queue.put((wrap(range(256)) * 3)[:length])
        queue.put(((wrap(range(256)) * 3)[:length], torch.full((2,), length)))
    for length in range(600):
        alone, (beside, tensor) = queue.get_nowait(), queue.get_nowait()
        assert alone == beside == (wrap(range(256)) * 3)[:length] and tensor.tolist() == [length] * 2


def test_a_short_message_grows_a_pool_that_has_no_warm_page():
    queue = mp.Queue()
    mp.configure(cache_limit=0)
    for number in range(300):
        queue.put(number)
    assert [queue.get_nowait() for _ in range(300)] == list(range(300))


def test_a_temporary_arrives_pooled_with_its_whole_storage():
    queue = mp.Queue()
    queue.put(torch.empty(0).set_(torch.arange(10.0).untyped_storage(), 4, (2,)))
    got = queue.get_nowait()
    assert mp.is_pooled(got) and got.as_strided((10,), (1,), 0).tolist() == list(range(10))


def by_partial(queue):
    put = functools.partial(queue.put, torch.zeros(4))
    put()
    return put.args[0]


def by_unpacking(queue):
    arguments = (torch.zeros(4),)
    queue.put(*arguments)
    return arguments[0]


def by_map(queue):
    tensors = [torch.zeros(4)]
    list(map(queue.put, tensors))
    return tensors[0]


def by_keyword(queue):
    keywords = {"obj": torch.zeros(4)}
    queue.put(**keywords)
    return keywords["obj"]


def as_gradient(queue):
    weight = torch.ones(4, requires_grad=True)
    (0 * weight).sum().backward()
    queue.put(weight.grad)
    return weight.grad


def inside_a_kept_list(queue):
    kept = [torch.zeros(4)]
    queue.put((kept,))
    return kept[0]


def as_alias(queue):
    kept = torch.zeros(4)
    queue.put(kept.detach())
    return kept


def over_a_kept_storage(queue):
    storage = torch.zeros(4).untyped_storage()
    queue.put(torch.empty(0).set_(storage))
    return torch.empty(0).set_(storage)


@pytest.mark.parametrize(
    "send",
    [by_partial, by_unpacking, by_map, by_keyword, as_gradient, inside_a_kept_list, as_alias, over_a_kept_storage],
)
def test_a_tensor_that_can_be_seen_again_is_never_taken_for_a_temporary(send):
    queue = mp.Queue()
    kept = send(queue)
    got = queue.get_nowait()
    while not isinstance(got, torch.Tensor):
        got = got[0]
    got.fill_(7)
    assert kept.tolist() == [7] * 4


def test_two_temporaries_over_one_storage_stay_together():
    def pair():
        tensor = torch.zeros(4)
        return tensor.detach(), tensor.detach()

    queue = mp.Queue()
    queue.put(pair())
    first, second = queue.get_nowait()
    assert address(first) == address(second)


def test_a_temporary_over_a_file_stays_on_the_file(tmp_path):
    path = tmp_path / "values"
    path.write_bytes(bytes(4))
    queue = mp.Queue()
    queue.put(torch.from_file(str(path), shared=True, size=4, dtype=torch.uint8))
    queue.get_nowait().fill_(9)
    assert path.read_bytes() == bytes([9] * 4)


def test_a_reducer_of_the_user_is_not_bypassed():
    ForkingPickler.register(torch.Tensor, lambda tensor: (list, (tensor.tolist(),)))
    queue = mp.Queue()
    queue.put(torch.ones(2))
    assert queue.get_nowait() == [1, 1]


def test_a_message_that_exits_when_it_is_loaded_is_used_up():
    class Exits:
        def __reduce__(self):
            return sys.exit, (3,)

    queue = mp.Queue()
    queue.put(Exits())
    with pytest.raises(SystemExit):
        queue.get_nowait()
    assert queue.empty()
