"""One storage stands for a block in a process, and nothing else is ever taken for it."""

import gc

import pytest
import torch
from support import address, kept, run_script, send_to_self, values_in

import zerolink_mp as mp
from zerolink_mp._memory import home, native, slabs


def identity(tensor):
    return tensor.untyped_storage()._cdata


def test_each_of_many_storages_comes_home_to_itself():
    tensors = [mp.empty(1) for _ in range(3000)]
    tensors[::3] = [mp.empty(2) for _ in tensors[::3]]
    del tensors[::5]
    tensors += [mp.empty(3) for _ in range(1000)]
    assert list(map(identity, send_to_self(tensors))) == list(map(identity, tensors))


def test_a_storage_is_found_through_an_alias_when_its_first_tensor_has_gone():
    queue, tensor = mp.Queue(), mp.empty(4)
    queue.put(tensor)
    alias = tensor.detach()
    del tensor
    assert identity(queue.get_nowait()) == identity(alias)


def test_new_private_storages_are_not_taken_for_pooled_ones_that_have_ended():
    for _ in range(3):
        assert all(map(mp.is_pooled, [mp.empty(4) for _ in range(300)]))
        assert not any(map(mp.is_pooled, [torch.empty(4) for _ in range(300)]))


def test_another_storage_over_the_same_bytes_is_not_the_blocks():
    tensor = mp.empty(4)
    other = torch.from_numpy(tensor.numpy())
    assert address(other) == address(tensor)
    assert mp.is_pooled(tensor) and not mp.is_pooled(other)


def test_a_storage_that_was_moved_out_is_not_taken_for_the_blocks_next_tenant():
    moved = mp.empty(4).fill_(1)
    before = address(moved)
    moved.untyped_storage()._share_fd_cpu_()
    tenant = mp.empty(4).fill_(2)
    assert address(tenant) == before
    assert (mp.is_pooled(moved), mp.is_pooled(tenant)) == (False, True)
    assert (values_in(moved), values_in(send_to_self(tenant))) == ([1], [2])


def test_an_array_keeps_the_block_of_a_storage_that_was_moved_out():
    tensor = mp.empty(4).fill_(1)
    array = tensor.numpy()
    tensor.untyped_storage()._share_fd_cpu_()
    assert address(mp.empty(4).fill_(2)) != array.ctypes.data
    assert array.tolist() == [1] * 4


@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="it came with torch 2.12")
def test_storages_that_swapped_their_memory_send_what_they_now_have():
    first, second = mp.empty(4).fill_(1), mp.empty(4).fill_(2)
    first.untyped_storage()._swap_data_ptr_(second.untyped_storage())
    assert [values_in(got) for got in send_to_self([first, second])] == [[2], [1]]


def new_storage(pinned):
    return native.storage_over(slabs.allocate_pinned(home(), 64)) if pinned else mp.empty(16).untyped_storage()


class SendsAsItDies:
    def __init__(self, queue, pinned):
        self.queue, self.storage, self.cycle = queue, new_storage(pinned), self

    def __del__(self):
        self.queue.put(self.storage)
        got = self.queue.get_nowait()
        kept["outcome"] = got is self.storage, got.data_ptr() == self.storage.data_ptr(), mp.is_pooled(self.storage)


@pytest.mark.parametrize("pinned", [False, True], ids=["host", "slab"])
def test_a_storage_in_a_cycle_that_is_being_collected_stays_shared(pinned):
    SendsAsItDies(mp.Queue(), pinned)
    gc.collect()
    assert kept.pop("outcome") == (True, True, True)


class Calls:
    """Stands for another thread, which gets its turn when this object is freed or unpickled."""

    def __del__(self):
        kept.pop("when freed", list)()

    def __reduce__(self):
        return call_kept, ("when unpickled",)


def call_kept(name):
    kept.pop(name)()


@pytest.mark.parametrize("pinned", [False, True], ids=["host", "slab"])
def test_a_block_that_arrives_while_its_old_storage_is_being_collected_stays_pooled(pinned):
    queue, arrived = mp.Queue(), []
    gc.collect()
    gc.disable()
    first = [torch.ones(1)]
    first[0].untyped_storage().calls = Calls()
    second = [new_storage(pinned)]
    queue.put(torch.empty(0).set_(second[0]))
    first.append(first)
    second.append(second)
    kept["when freed"] = lambda: arrived.append(queue.get_nowait())
    del first, second
    gc.collect()
    assert mp.is_pooled(arrived.pop())


def test_a_storage_cannot_be_moved_out_while_a_message_with_it_is_being_opened():
    queue, tensor = mp.Queue(), mp.empty(4)
    queue.put((Calls(), tensor))
    kept["when unpickled"] = tensor.untyped_storage()._share_fd_cpu_
    with pytest.raises(RuntimeError, match="cut it off"):
        queue.get_nowait()


def test_a_collection_anywhere_in_the_first_receipt_of_a_process_leaves_one_storage():
    program = """
        import gc, os
        import torch
        import zerolink_mp as mp

        class Junk:
            pass

        def send():
            tensor = torch.ones(4)
            queue.put(tensor)
            queue.put(tensor)

        def receive(turn):
            got, garbage = [], []

            def on_collection(phase, info):
                if phase == "stop":
                    garbage.append([Junk(), Junk(), Junk()])  # so that the next allocation starts another
                elif len(garbage) == turn and not got:
                    got.append(queue.get())

            gc.callbacks.append(on_collection)
            gc.set_threshold(1)
            first = queue.get()
            gc.callbacks.clear()
            second = got[0] if got else queue.get()
            print(first.untyped_storage() is second.untyped_storage(), flush=True)

        queue = mp.Queue()
        for turn in range(8):
            for step in (send, lambda: receive(turn)):
                if not os.fork():
                    step()
                    os._exit(0)
                os.wait()
    """
    assert run_script(program).split() == ["True"] * 8
