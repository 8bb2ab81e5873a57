"""Under gevent, a queue lets other greenlets run in the same calls as the standard one."""

import pytest
from support import MODULE_NAME, run_script

pytest.importorskip("gevent")

PROGRAM = """
    import importlib, os, signal, sys, time
    from queue import Empty

    import gevent.monkey, psutil

    if sys.argv[2] == "before":
        gevent.monkey.patch_all(thread=False)
    ctx = importlib.import_module(sys.argv[1]).get_context("fork")
    queues = [ctx.Queue(), ctx.JoinableQueue()]
    if sys.argv[2] == "after":
        gevent.monkey.patch_all(thread=False)

    def put_after_many_turns(queue):
        for _ in range(20):
            gevent.sleep(0.001)
        queue.put("item")

    def get_in_a_loop(queue):
        while True:
            try:
                return queue.get_nowait()
            except Empty:
                pass

    def ask_in_a_loop(queue):
        while queue.empty():
            pass
        return queue.get()

    def check_waits(queue):
        # Only another greenlet can end these waits.
        for wait in (
            lambda queue: queue.get(timeout=20),
            lambda queue: queue._reader.poll(20) and queue.get_nowait(),
            lambda queue: queue._reader.poll(None) and queue.get_nowait(),
            get_in_a_loop,
            ask_in_a_loop,
        ):
            gevent.spawn(put_after_many_turns, queue)
            assert wait(queue) == "item"

    def check_timeouts(queue):
        try:
            queue.get(timeout=0.06)
        except Empty:
            with gevent.Timeout(0.01, False):
                queue.get(timeout=1000)
                raise AssertionError("an item that nobody sent")
        else:
            raise AssertionError("an item that nobody sent")

    def check_busy_queue(queue):
        queue.put("item")
        queue._reader.poll(None)
        other = gevent.spawn(int)
        assert (queue.get(timeout=20), other.ready()) == ("item", True)

    def check_forked_worker(queue):
        def work():
            ran = []
            gevent.spawn(ran.append, "as a greenlet of the parent would")
            waiting.set()
            queue.get()
            os._exit(len(ran))

        waiting = ctx.Event()
        (worker := ctx.Process(target=work)).start()
        waiting.wait()
        while psutil.Process(worker.pid).status() != psutil.STATUS_SLEEPING:
            time.sleep(0.001)
        queue.put("work")
        worker.join()
        assert worker.exitcode == 0

    def check_end_of_file(queue):
        (writer := ctx.Process(target=signal.pause)).start()
        queue._writer.close()
        gevent.spawn_later(0.01, writer.kill)
        try:
            queue.get(timeout=20)
        except EOFError:
            print("ended")
        writer.join()

    for queue in queues:
        for check in (check_waits, check_timeouts, check_busy_queue, check_forked_worker, check_end_of_file):
            check(queue)
"""


@pytest.mark.parametrize("patched", ["before", "after"], ids="patched {} the import".format)
def test_greenlets_run_in_timed_gets_and_polls_but_not_in_a_worker_that_waits_for_good(patched):
    quiet = {"PYTHONWARNINGS": "ignore"}  # gevent warns when it patches late
    assert run_script(PROGRAM, MODULE_NAME, patched, env=quiet).split() == ["ended", "ended"]


OTHER_CHANNELS = """
    import importlib, sys
    import gevent.monkey

    gevent.monkey.patch_all(thread=False)
    ctx = importlib.import_module(sys.argv[1]).get_context("fork")
    (reader, writer), queue, large = ctx.Pipe(duplex=False), ctx.SimpleQueue(), bytes(20_000)

    gevent.spawn_later(0.01, writer.send, large)
    assert reader.poll(20) and reader.recv() == large
    gevent.spawn_later(0.01, queue.put, large)
    while queue.empty():
        pass
    print(queue.get() == large)
"""


def test_greenlets_run_while_a_pipe_or_a_simple_queue_is_polled():
    assert run_script(OTHER_CHANNELS, MODULE_NAME, env={"PYTHONWARNINGS": "ignore"}) == "True"
