"""An exception from a signal handler puts the message back. One from the item itself uses it up."""

import functools
import signal
import sys
from multiprocessing import connection

import pytest
import torch
from support import PATIENCE_S, kept, kill, start, stay, values_in, wait_until

import zerolink_mp as mp
from zerolink_mp._codec import routes


class Calls:
    """Calls a function when it is unpickled."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call[0], self.call[1:]


def signal_once():
    if kept.pop("armed", False):
        signal.raise_signal(signal.SIGUSR1)


def signal_once_and_wrap_the_error():
    try:
        signal_once()
    except TimeoutError:
        raise RuntimeError("could not load") from None


def fail(error=TimeoutError):
    kept["runs"] = kept.get("runs", 0) + 1
    raise error


def passed_on(function):
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


def plain(number, frame):
    raise TimeoutError


def deletes_its_arguments(number, frame):
    del number, frame
    raise TimeoutError


def replaces_itself(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


class Watchdog:
    def __call__(self, number, frame):
        del frame
        raise TimeoutError


HANDLERS = {
    "function": plain,
    "deletes its arguments": deletes_its_arguments,
    "replaces itself": replaces_itself,
    "calls another": lambda *_: fail(),
    "decorated": passed_on(plain),
    "object": Watchdog(),
    "method": Watchdog().__call__,
    "partial": functools.partial(Watchdog.__call__, None),
}


def assert_put_back(handler, error, load=signal_once):
    queue = mp.Queue()
    queue.put([torch.full((4,), 7), Calls(load)])
    queue.put("next")
    signal.signal(signal.SIGUSR1, handler)
    kept["armed"] = True
    with pytest.raises(error):
        queue.get()
    assert queue.qsize() == 2
    assert (values_in(queue.get()[0]), queue.get()) == ([7], "next")


@pytest.mark.parametrize("handler", HANDLERS)
def test_any_kind_of_handler_puts_the_message_back(handler):
    assert_put_back(HANDLERS[handler], TimeoutError)


def test_handler_that_exits_puts_the_message_back():
    assert_put_back(lambda *_: sys.exit(), SystemExit)


def test_message_goes_back_although_the_item_wrapped_the_handlers_error():
    assert_put_back(plain, RuntimeError, signal_once_and_wrap_the_error)


def assert_used_up(load=fail, error=TimeoutError):
    queue = mp.Queue()
    queue.put(Calls(load, error))
    queue.put("next")
    with pytest.raises(error):
        queue.get()
    assert (kept.pop("runs"), queue.qsize(), queue.get()) == (1, 1, "next")


@pytest.mark.parametrize("error", [TimeoutError, SystemExit, EOFError])
def test_items_own_error_uses_it_up_after_one_run(error):
    signal.signal(signal.SIGUSR1, plain)
    assert_used_up(error=error)


def fail_under_a_decorator(error):
    passed_on(fail)(error)


def test_item_that_shares_a_decorator_with_a_handler_is_used_up():
    signal.signal(signal.SIGUSR1, passed_on(plain))
    assert_used_up(fail_under_a_decorator)


def test_bad_item_is_used_up_inside_a_handler_and_while_its_error_is_handled():
    def handler(*_):
        assert_used_up()
        raise InterruptedError

    signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(InterruptedError) as caught:
        signal.raise_signal(signal.SIGUSR1)
    try:
        raise caught.value
    except InterruptedError:
        assert_used_up()


@pytest.mark.parametrize("call", [(signal.raise_signal, signal.SIGUSR1), (fail, KeyboardInterrupt)])
def test_item_that_is_always_interrupted_does_not_block_the_queue(call):
    signal.signal(signal.SIGUSR1, plain)
    queue, got = mp.Queue(), []
    for item in (Calls(*call), Calls(*call), "next"):
        queue.put(item)
    for _ in range(2 * 17):
        with pytest.raises((TimeoutError, KeyboardInterrupt)):
            got.append(queue.get_nowait())
    assert (got, queue.get_nowait()) == ([], "next")


def test_reader_with_no_write_end_announces_the_message_that_it_put_back(fork):
    queue = fork.Queue()
    writer = start(fork, lambda: (queue.put([Calls(signal_once), "item"]), stay()))
    queue._writer.close()
    wait_until(queue.qsize)
    signal.signal(signal.SIGUSR1, plain)
    kept["armed"] = True
    with pytest.raises(TimeoutError):
        queue.get()
    assert connection.wait([queue._reader], 0) == [queue._reader]
    kill(writer)
    assert queue.get() == [None, "item"]
    with pytest.raises(EOFError):
        queue.get(timeout=PATIENCE_S)


class SignalsWhilePickled:
    def __reduce__(self):
        signal.raise_signal(signal.SIGUSR1)


class Reporting:
    def substitute_in(self, item):
        return None

    def report_of_failure(self, item):
        return "report"


def test_handlers_error_in_put_is_not_reported_as_the_items_failure(monkeypatch):
    monkeypatch.setattr(routes, "find", lambda queue: Reporting())
    signal.signal(signal.SIGUSR1, plain)
    queue = mp.Queue()
    with pytest.raises(TimeoutError):
        queue.put(SignalsWhilePickled())
    queue.put(lambda: "cannot be pickled")
    assert (queue.get(), queue.qsize()) == ("report", 0)
