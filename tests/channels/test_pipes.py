"""A Pipe's ends are still the standard library's Connections, over its kind of descriptor."""

import os
import pickle
import select
import socket
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import BufferTooShort, reduction
from multiprocessing.connection import Connection

import numpy as np
import pytest
import torch
from support import MIB, PATIENCE_S, die, finish, kill, run_script, start, values_in, wait_for_live_bytes, wait_until

import zerolink_mp as mp
from zerolink_mp._channels.pressure import UNREAD_BYTES

both_kinds = pytest.mark.parametrize("duplex", [True, False])


@both_kinds
def test_ends_are_standard_connections_and_raw_bytes_stay_raw(duplex):
    reader, writer = mp.Pipe(duplex)
    assert isinstance(reader, Connection) and (reader.writable, writer.readable) == (duplex, duplex)
    assert (stat.S_ISSOCK if duplex else stat.S_ISFIFO)(os.fstat(reader.fileno()).st_mode)
    writer.send_bytes(b"x" * 30_000)
    assert os.read(reader.fileno(), MIB) == (30_000).to_bytes(4) + b"x" * 30_000
    for raw in b"", b"\xa5", b"\0", b"\xa5" * 20_000:
        writer.send_bytes(raw)
        assert reader.recv_bytes() == raw
    os.write(writer.fileno(), b"\xff" * 4 + (3).to_bytes(8) + b"abc")  # the form of a frame above 2 GiB
    assert reader.recv_bytes() == b"abc"


@both_kinds
def test_frame_that_is_cut_short_raises(duplex):
    reader, writer = mp.Pipe(duplex)
    os.write(writer.fileno(), (9).to_bytes(4) + b"half")
    writer.close()
    with pytest.raises(OSError, match="end of file during message"):
        reader.recv()
    with pytest.raises(EOFError):
        reader.recv()


def test_reader_killed_between_header_and_body_leaves_the_item_to_the_next(fork):
    (reader, writer), body = fork.Pipe(duplex=False), pickle.dumps("whole")
    os.write(writer.fileno(), len(body).to_bytes(4))
    first = start(fork, reader.recv)
    wait_until(lambda: not reader.poll())
    kill(first)
    os.write(writer.fileno(), body)
    writer.send("next")
    assert (reader.recv(), reader.recv()) == ("whole", "next")


def swap(end, make):
    end.send(make(MIB))
    assert end.recv().sum() == MIB


@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_both_ends_can_send_before_either_reads(fork, make):
    near, far = fork.Pipe()
    child = start(fork, swap, far, make)
    swap(near, make)
    finish(child)


@both_kinds
def test_items_and_bytes_can_be_received_as_each_other(duplex):
    (reader, writer), item = mp.Pipe(duplex), os.urandom(MIB)
    for _ in range(4):
        writer.send(item)
    whole, buffer = reader.recv_bytes(), bytearray(2 * MIB)
    assert pickle.loads(whole) == item and len(whole) > MIB
    assert reader.recv_bytes(len(whole)) == whole
    assert reader.recv_bytes_into(buffer, 5) == len(whole) and buffer[5:].startswith(whole)
    with pytest.raises(BufferTooShort) as caught:
        reader.recv_bytes_into(bytearray(MIB))
    assert (caught.value.args, mp.stats().live_bytes) == ((whole,), 0)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(writer.send_bytes, whole)
        assert reader.recv() == item


@both_kinds
@pytest.mark.parametrize(("size", "maxlength"), [(MIB, MIB), (MIB, 10), (100, 99)])
def test_maxlength_applies_to_the_whole_pickle(duplex, size, maxlength):
    reader, writer = mp.Pipe(duplex)
    writer.send(bytes(size))
    with pytest.raises(OSError, match="bad message length"):
        reader.recv_bytes(maxlength)
    assert not reader.readable if duplex else reader.closed


@pytest.mark.parametrize("padding", [0, MIB])
def test_tensors_in_received_bytes_outlast_the_pipe_and_go_once_loaded(padding):
    reader, writer = mp.Pipe()
    writer.send([torch.ones(3), torch.nn.Parameter(torch.zeros(3)), bytes(padding)])
    data = reader.recv_bytes()
    reader.close()
    writer.close()
    assert [values_in(tensor) for tensor in pickle.loads(data)[:2]] == [[1], [0]]
    wait_for_live_bytes(0)


@both_kinds
def test_closing_a_reader_that_has_waited_frees_its_items(duplex):
    reader, writer = mp.Pipe(duplex)
    writer.send([torch.ones(MIB), bytes(MIB)])
    assert reader.poll()
    reader.close()
    assert mp.stats().live_bytes == 0


@both_kinds
def test_plain_connection_over_the_descriptor_gets_what_was_sent_before_and_after_the_end_closed(duplex):
    reader, writer = mp.Pipe(duplex)
    writer.send((np.ones(MIB), torch.ones(3)))
    with Connection(os.dup(reader.fileno())) as plain:
        reader.close()
        writer.send(bytes(30_000))
        writer.close()
        array, tensor = plain.recv()
        assert (array.sum(), values_in(tensor)) == (MIB, [1])
        assert plain.recv_bytes().count(0) >= 30_000  # by value, since this reader might lack the package
    assert mp.stats().fallback_reasons == {"item_not_pooled": 1}


@both_kinds
def test_items_that_a_plain_reader_never_loads_do_not_block_the_writer(duplex):
    reader, writer = mp.Pipe(duplex)
    with Connection(os.dup(reader.fileno())) as plain:
        writer.send("an end of ours reads too, so the pool is used")
        reader.recv()
        for _ in range(3):
            writer.send(bytes(UNREAD_BYTES))
            plain.recv_bytes()
    writer.send("still going")
    assert reader.recv() == "still going"
    reader.close()
    assert mp.stats().live_bytes > 3 * UNREAD_BYTES  # that reader may yet load them
    mp.configure(grace=0)
    wait_for_live_bytes(0)


@both_kinds
def test_program_without_the_package_can_be_given_the_descriptor(duplex):
    reader, writer = mp.Pipe(duplex)
    program = f"from multiprocessing.connection import Connection; print(len(Connection({reader.fileno()}).recv()))"
    with subprocess.Popen(
        [sys.executable, "-IS", "-c", program], pass_fds=[reader.fileno()], stdout=subprocess.PIPE
    ) as child:
        writer.send(bytes(MIB))
        assert child.stdout.read() == b"%d\n" % MIB


def hand_out_the_descriptor_and_die(reader, carrier):
    reduction.send_handle(carrier, reader.fileno(), os.getppid())
    die()


def test_items_outlast_the_death_of_a_reader_that_has_handed_out_its_descriptor(fork):
    (reader, writer), (near, far) = fork.Pipe(), fork.Pipe()
    writer.send(bytes(MIB))
    child = start(fork, hand_out_the_descriptor_and_die, reader, far)
    with Connection(reduction.recv_handle(near)) as plain:
        finish(child, exitcode=-9)
        reader.close()
        mp.empty_cache()
        assert plain.recv() == bytes(MIB)


@both_kinds
def test_reader_that_only_selects_on_its_descriptor_has_the_pool_from_its_first_read(duplex):
    reader, writer = mp.Pipe(duplex)
    for size in 20_000, MIB, MIB:
        assert select.select([reader], [], [], 0)[0] == []
        writer.send(bytes(size))
        assert reader.recv() == bytes(size)
    assert mp.stats().fallback_reasons == {"item_not_pooled": 1}


@both_kinds
def test_writer_that_must_not_block_is_refused_when_it_is_too_far_ahead(duplex):
    reader, writer = mp.Pipe(duplex)
    os.set_blocking(writer.fileno(), False)
    writer.send(bytes(UNREAD_BYTES))
    with pytest.raises(BlockingIOError):
        writer.send([torch.ones(3), bytes(MIB)])
    assert (len(reader.recv()), reader.poll()) == (UNREAD_BYTES, False)
    wait_for_live_bytes(0)


def test_writer_that_is_ahead_sees_its_reader_shut_down():
    reader, writer = mp.Pipe()
    with socket.socket(fileno=os.dup(reader.fileno())) as same:
        writer.send(None)
        reader.recv()
        writer.send(bytes(UNREAD_BYTES))
        same.shutdown(socket.SHUT_RD)
        with pytest.raises(BrokenPipeError):
            writer.send(bytes(MIB))


def test_descriptors_still_cross_between_items():
    (near, far), (one, other) = mp.Pipe(), socket.socketpair()

    def send():
        """In a thread, because from Python 3.14 send_handle() waits for an answer."""
        near.send(bytes(MIB))
        reduction.send_handle(near, one.fileno(), os.getpid())
        near.send("after")

    with one, other:
        (sender := threading.Thread(target=send)).start()
        assert len(far.recv()) == MIB
        with socket.socket(fileno=reduction.recv_handle(far)) as copy:
            copy.send(b"hello")
        assert (other.recv(5), far.recv()) == (b"hello", "after")
        sender.join()


@pytest.mark.parametrize("carrier", ["Queue", "Pipe"])
def test_end_that_is_sent_takes_its_unread_items_along(carrier):
    (near, far), queue, (here, there) = mp.Pipe(), mp.Queue(), mp.Pipe()
    put, get = (queue.put, lambda: queue.get(timeout=PATIENCE_S)) if carrier == "Queue" else (here.send, there.recv)
    near.send(bytes(MIB))
    put(far)
    far.close()
    with get() as far:
        far.send(far.recv())
    assert (near.recv(), mp.stats().fallbacks) == (bytes(MIB), 0)


def test_another_pickler_gets_a_standard_connection():
    near, far = mp.Pipe()
    near.send(bytes(MIB))
    with pickle.loads(pickle.dumps(far)) as copy:
        far.close()
        assert (type(copy), copy.recv()) == (Connection, bytes(MIB))


def test_spawned_child_need_not_import_the_package():
    program = """
        def echo(end):
            end.send(end.recv() + 1)

        if __name__ == "__main__":
            import numpy, zerolink_mp as mp
            near, far = mp.Pipe()
            near.send(numpy.ones(1 << 20))
            (child := mp.get_context("spawn").Process(target=echo, args=(far,))).start()
            far.close()
            child.join()
            print(near.recv().mean(), mp.stats().fallbacks)
    """
    assert run_script(program) == "2.0 0"
