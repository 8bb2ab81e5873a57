"""Process, spawn and start_processes, and the synchronisation objects of a context."""

import os
import signal
import sys

import pytest
import torch
from support import PATIENCE_S, die, finish, mp, receive, start, stay, values_in


def use_everything(tensor, queue, joinable, simple, pipe, lock, value, event):
    tensor.add_(1)
    queue.get(timeout=PATIENCE_S).add_(1)
    joinable.get(timeout=PATIENCE_S).add_(1)
    joinable.task_done()
    simple.get().add_(1)
    receive(pipe).add_(1)
    with lock:
        value.value += 1
    queue.put(torch.full((3,), 7.0))
    pipe.send((mp.current_process().name, mp.parent_process().pid))
    event.wait(PATIENCE_S)


def test_process_shares_its_arguments_and_every_channel(ctx):
    tensors = [torch.zeros(100).share_memory_(), *(torch.zeros(100) for _ in range(4))]
    queue, joinable, simple, (here, there) = ctx.Queue(), ctx.JoinableQueue(), ctx.SimpleQueue(), ctx.Pipe()
    lock, value, event = ctx.Lock(), ctx.Value("i", 0), ctx.Event()
    args = (tensors[0], queue, joinable, simple, there, lock, value, event)
    child = ctx.Process(target=use_everything, args=args, name="everything")
    child.start()
    for send, tensor in zip((queue.put, joinable.put, simple.put, here.send), tensors[1:], strict=True):
        send(tensor)
    joinable.join()
    assert receive(here) == ("everything", os.getpid())
    assert values_in(queue.get(timeout=PATIENCE_S)) == [7]
    assert child in mp.active_children()
    event.set()
    finish(child)
    assert [values_in(tensor) for tensor in tensors] == [[1]] * 5
    assert value.value == 1


def add_one(tensor):
    tensor.add_(1)


@pytest.mark.parametrize(("method", "seen"), [("fork", 0), ("forkserver", 1)])
def test_private_argument_is_shared_only_where_it_is_pickled(method, seen):
    tensor = torch.zeros(100)
    finish(start(mp.get_context(method), add_one, tensor))
    assert values_in(tensor) == [seen]


class Incrementer(mp.Process):
    def __init__(self, tensor):
        super().__init__()
        self.tensor = tensor

    def run(self):
        self.tensor.add_(1)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_process_subclass_follows_the_default_start_method(method):
    mp.set_start_method(method, force=True)
    child = Incrementer(torch.zeros(4).share_memory_())
    child.start()
    finish(child)
    assert values_in(child.tensor) == [1]


def test_exit_status_and_signals_are_reported(quick_ctx):
    finish(start(quick_ctx, sys.exit, 3), exitcode=3)
    child = start(quick_ctx, stay)
    child.terminate()
    finish(child, exitcode=-signal.SIGTERM)


def hand_down(tensor):
    tensor.add_(1)
    finish(start(mp.get_context("fork"), add_one, tensor))


def test_grandchild_shares_the_tensor(quick_ctx):
    tensor = torch.zeros(100).share_memory_()
    finish(start(quick_ctx, hand_down, tensor))
    assert values_in(tensor) == [2]


def write_rank(rank, tensor):
    tensor[rank] = rank + 1


def test_spawn_gives_each_process_its_rank():
    tensor = torch.zeros(2)
    assert mp.spawn(write_rank, args=(tensor,), nprocs=2) is None
    assert tensor.tolist() == [1, 2]


def test_start_processes_can_be_joined_later(quick_ctx):
    tensor = torch.zeros(3).share_memory_()
    group = mp.start_processes(write_rank, (tensor,), nprocs=3, join=False, start_method=quick_ctx.get_start_method())
    assert isinstance(group, mp.ProcessContext)
    assert len(set(group.pids())) == 3
    while not group.join():
        pass
    assert tensor.tolist() == [1, 2, 3]


def test_processes_can_be_started_in_parallel():
    os.environ[mp.ENV_VAR_PARALLEL_START] = "1"
    tensor = torch.zeros(4).share_memory_()
    mp.start_processes(write_rank, (tensor,), nprocs=4, start_method="forkserver")
    assert tensor.tolist() == [1, 2, 3, 4]


def fail_in_rank_one(rank, how):
    if rank != 1:
        stay()
    if how == "raise":
        raise ValueError("rank one gives up")
    die()


def test_exception_in_one_rank_reaches_the_parent(quick_ctx):
    with pytest.raises(mp.ProcessRaisedException, match="rank one gives up") as caught:
        mp.start_processes(fail_in_rank_one, ("raise",), nprocs=2, start_method=quick_ctx.get_start_method())
    assert caught.value.error_index == 1


def test_death_of_one_rank_reaches_the_parent(quick_ctx):
    with pytest.raises(mp.ProcessExitedException) as caught:
        mp.start_processes(fail_in_rank_one, ("die",), nprocs=2, start_method=quick_ctx.get_start_method())
    assert (caught.value.error_index, caught.value.signal_name) == (1, "SIGKILL")


def train(model, lock):
    with lock:
        model(torch.ones(1, 4)).sum().backward()
        model.weight.data -= model.weight.grad


def test_hogwild_steps_land_in_the_parents_model(fork):
    model = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model.share_memory()
    lock = fork.Lock()
    finish(*[start(fork, train, model, lock) for _ in range(2)])
    assert values_in(model.weight) == [-2]


def meet(barrier, condition, semaphore, array):
    barrier.wait(PATIENCE_S)
    with semaphore, condition:
        array[1] = 2.5
        condition.notify_all()


def test_synchronisation_objects_work_across_processes(quick_ctx):
    barrier, condition, array = quick_ctx.Barrier(2), quick_ctx.Condition(), quick_ctx.Array("d", 2)
    semaphore = quick_ctx.BoundedSemaphore(1)
    child = start(quick_ctx, meet, barrier, condition, semaphore, array)
    barrier.wait(PATIENCE_S)
    with condition:
        assert condition.wait_for(lambda: array[1] == 2.5, PATIENCE_S)
    finish(child)
