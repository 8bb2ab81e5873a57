"""A queue's `_reader` and `_writer` are closed as the ends of a pipe are, and the last writer leaves end of file."""

import os
import selectors
from multiprocessing import connection
from queue import Empty

import psutil
import pytest
from support import PATIENCE_S, finish, kill, mp, receive, start, stay, wait_until, wait_until_asleep


@pytest.fixture(params=["Queue", "JoinableQueue"])
def make_queue(request):
    return getattr(mp.get_context("fork"), request.param)


def put_and_stay(queue, *items):
    for item in items:
        queue.put(item)
    stay()


def assert_open(queue):
    assert (queue.empty(), queue._reader.poll(0.01), connection.wait([queue._reader], 0)) == (True, False, [])
    with pytest.raises(Empty):
        queue.get(timeout=0.01)


def assert_ended(queue):
    for take in (lambda: queue.get(timeout=PATIENCE_S), queue.get, queue.get_nowait, queue._reader.recv):
        with pytest.raises(EOFError):
            take()
    assert (queue.empty(), queue._reader.poll(), queue._reader.poll(None)) == (False, True, True)
    assert connection.wait([queue._reader], 0) == [queue._reader]


def test_end_of_file_comes_after_the_last_writer_is_killed(ctx):
    queue = ctx.Queue()
    first, second = (start(ctx, put_and_stay, queue, number) for number in range(2))
    queue._writer.close()
    assert sorted(queue.get(timeout=PATIENCE_S) for _ in range(2)) == [0, 1]
    kill(first)
    assert_open(queue)
    kill(second)
    assert_ended(queue)


def test_what_was_sent_comes_before_end_of_file(fork, make_queue):
    queue = make_queue()
    finish(start(fork, lambda: [queue.put(number) for number in range(3)]))
    queue._writer.close()
    assert [queue.get(), queue.get_nowait(), queue._reader.recv()] == [0, 1, 2]
    assert_ended(queue)


def test_reader_with_no_write_end_sees_an_earlier_message(fork, make_queue):
    queue = make_queue()
    writer = start(fork, put_and_stay, queue, "early")
    wait_until(queue.qsize)
    queue._writer.close()
    assert connection.wait([queue._reader], PATIENCE_S) == [queue._reader]
    assert queue.get() == "early"
    assert_open(queue)
    kill(writer)


def test_own_write_end_keeps_the_queue_open(fork, make_queue):
    queue = make_queue()
    finish(start(fork, queue._writer.close))
    assert not queue._writer.closed
    assert_open(queue)


def kill_once_parent_waits(pid):
    wait_until_asleep(os.getppid())
    psutil.Process(pid).kill()


@pytest.mark.parametrize("call", ["get", "timed get", "recv", "poll", "wait", "selector"])
def test_end_of_file_ends_a_wait(fork, call):
    queue = fork.Queue()
    writer, reader = start(fork, stay), queue._reader
    with selectors.DefaultSelector() as selector:
        selector.register(reader, selectors.EVENT_READ)
        queue._writer.close()
        killer = start(fork, kill_once_parent_waits, writer.pid)
        takes = {"get": queue.get, "timed get": lambda: queue.get(timeout=1000), "recv": reader.recv}
        looks = {"poll": lambda: reader.poll(None), "wait": lambda: connection.wait([reader])}
        if call in takes:
            with pytest.raises(EOFError):
                takes[call]()
        else:
            assert looks.get(call, selector.select)()
    finish(killer)
    kill(writer)


def put_close_and_stay(queue):
    queue.put("last")
    queue.close()
    stay()


def test_producer_that_closes_the_queue_is_no_writer(fork, make_queue):
    queue = make_queue()
    writer = start(fork, put_close_and_stay, queue)
    queue._writer.close()
    assert queue.get(timeout=PATIENCE_S) == "last"
    assert_ended(queue)
    kill(writer)


def test_close_without_a_put_keeps_the_write_end_for_a_child(fork, make_queue):
    queue = make_queue()
    queue.close()
    finish(start(fork, queue.put, "from the child"))
    assert queue._reader.recv() == "from the child"
    assert not queue._reader.poll(0.01)


def test_dropping_all_but_the_reader_closes_the_write_end(fork):
    queue = fork.Queue()
    finish(start(fork, queue.put, "only"))
    reader = queue._reader
    del queue
    assert (reader.recv(), reader.poll()) == ("only", True)
    with pytest.raises(EOFError):
        reader.recv()


def report_two_gets(queue, pipe):
    queue._writer.close()
    pipe.send(queue.get())
    with pytest.raises(EOFError):
        queue.get()


def test_child_reads_until_its_parent_closes(quick_ctx):
    queue, (here, there) = quick_ctx.Queue(), quick_ctx.Pipe()
    child = start(quick_ctx, report_two_gets, queue, there)
    queue.put("work")
    assert receive(here) == "work"
    queue._writer.close()
    finish(child)


def test_closed_reader_refuses_to_read_but_its_process_can_still_put(fork, make_queue):
    queue = make_queue()
    # The child starts to read last: under torch its get() keeps a lock that the calls below would wait for.
    child = start(fork, lambda: (queue._reader.poll(PATIENCE_S), queue.get(timeout=PATIENCE_S)))
    reader = queue._reader
    reader.close()
    reader.close()
    assert (reader.closed, queue._writer.closed) == (True, False)
    for call in (queue.get, queue.get_nowait, queue.empty, reader.poll, reader.recv, reader.fileno):
        with pytest.raises(OSError, match="closed"):
            call()
    queue.put("still sent")
    finish(child)


def test_writer_cannot_read_and_has_no_descriptor_once_closed(make_queue):
    queue = make_queue()
    writer = queue._writer
    for call in (writer.poll, writer.recv):
        with pytest.raises(OSError, match="write-only"):
            call()
    assert writer.fileno() != queue._reader.fileno()
    writer.close()
    writer.close()
    assert (writer.closed, queue._reader.closed) == (True, False)
    with pytest.raises(OSError, match="closed"):
        writer.fileno()


def test_queue_takes_two_descriptors_and_one_without_its_writer(fork):
    fork.Queue()  # whatever a first queue sets up
    count = psutil.Process().num_fds
    before = count()
    other = fork.Queue()
    connection.wait([other._reader], 0)
    assert count() == before + 2
    other._writer.close()
    assert count() == before + 1


def read_backlog_and_answer(queue, count):
    assert [len(queue.get(timeout=PATIENCE_S)) for _ in range(count)] == [100_000] * count
    assert_open(queue)
    queue.put("still open")
    assert queue.get(timeout=PATIENCE_S) == "still open"


@pytest.mark.parametrize("name", ["Queue", "JoinableQueue"])
def test_child_that_starts_after_close_reads_the_backlog(quick_ctx, name):
    queue = getattr(quick_ctx, name)()
    for _ in range(3):
        queue.put(bytes(100_000))
    queue.close()
    finish(start(quick_ctx, read_backlog_and_answer, queue, 3))
    queue.join_thread()
