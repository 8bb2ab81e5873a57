"""Helpers for tests that run several processes.

`mp` is the module named by ZEROLINK_TEST_MODULE. Nothing here may import zerolink_mp by name, because the parity suite
also runs against torch's own module.
"""

import contextlib
import ctypes
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import psutil
import torch

MODULE_NAME = os.environ.get("ZEROLINK_TEST_MODULE", "zerolink_mp")
mp = importlib.import_module(MODULE_NAME)

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
# Long enough that only a hang reaches it, even on a loaded machine.
PATIENCE_S = 40
PR_SET_PDEATHSIG = 1


def wait_until(condition, timeout=PATIENCE_S, *, describe=None):
    """Poll `condition` and return its first true result. `describe` supplies the state to report on a timeout."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still false after {timeout} s" + (f": {describe()}" if describe else ""))
        time.sleep(0.003)
    return result


def wait_until_asleep(pid, or_ended=False):
    """Wait until a process or thread has been seen asleep several times running, as in a blocking call."""
    streak = 0

    def settled():
        nonlocal streak
        if or_ended and not is_running(pid):
            return True
        streak = streak + 1 if psutil.Process(pid).status() == psutil.STATUS_SLEEPING else 0
        return streak >= 10

    wait_until(settled)


def wait_for_live_bytes(expected):
    wait_until(lambda: mp.stats().live_bytes == expected, 15, describe=mp.stats)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _run_tied_to_parent(target, args):
    # If the test itself crashes, a child that waits on a queue would stay for ever.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    torch.set_num_threads(1)
    target(*args)


def start(ctx, target, *args):
    process = ctx.Process(target=_run_tied_to_parent, args=(target, args))
    process.start()
    return process


def finish(*processes, exitcode=0):
    for process in processes:
        # Not join(), whose sentinel a child may have closed or passed on to children of its own.
        wait_until(lambda process=process: process.exitcode is not None, describe=process.__repr__)
        assert process.exitcode == exitcode, f"{process} should have ended with {exitcode}"


def kill(*processes):
    for process in processes:
        process.kill()
    finish(*processes, exitcode=-signal.SIGKILL)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stay():
    while True:
        signal.pause()


def receive(connection):
    assert connection.poll(PATIENCE_S), "nothing arrived"
    return connection.recv()


def dumps(obj):
    """The bytes that a pipe would carry."""
    return bytes(ForkingPickler.dumps(obj))


def send_to_self(obj):
    return pickle.loads(dumps(obj))


def values_in(tensor):
    """The distinct values of a tensor. It is quick for the uniform ones that most tests send."""
    low, high = tensor.min().item(), tensor.max().item()
    return [low] if low == high else tensor.unique().tolist()


def address(tensor):
    return tensor.untyped_storage().data_ptr()


# What a Peer's child holds between calls.
kept = {}


def keep(**objects):
    kept.update(objects)


def forget():
    kept.clear()


def give(name):
    return kept[name]


def read(name):
    return values_in(kept[name])


def fill(name, value):
    with torch.no_grad():
        kept[name].fill_(value)


def echo(obj):
    return obj


def _answer(request):
    try:
        function, args, kwargs = pickle.loads(request)
        return dumps((True, function(*args, **kwargs)))
    except Exception as error:
        error.add_note("In the peer:\n" + traceback.format_exc())
        return dumps((False, error))


def _serve(connection):
    while request := connection.recv_bytes():
        connection.send_bytes(_answer(request))


class Peer:
    """A child that calls functions on request. Arguments, results and exceptions cross a pipe."""

    def __init__(self, ctx):
        self._connection, far_end = ctx.Pipe()
        self.process = start(ctx, _serve, far_end)
        far_end.close()

    def call(self, function, *args, **kwargs):
        self._connection.send((function, args, kwargs))
        succeeded, result = receive(self._connection)
        if not succeeded:
            raise result
        return result

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process.is_alive():
            self._connection.send_bytes(b"")
            finish(self.process)
        self.process.close()
        self._connection.close()


@contextlib.contextmanager
def script(source, *args, env=None, prefix=()):
    """Start `source` as a program that is no relative of the test's pool, with pipes for its standard streams."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "program.py")
        path.write_text(textwrap.dedent(source))
        with subprocess.Popen(
            [*prefix, sys.executable, "-u", path, *map(str, args)],
            env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as program:
            try:
                yield program
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(program.pid, signal.SIGKILL)
                print(program.stderr.read(), file=sys.stderr)
                raise


def run_script(source, *args, env=None, prefix=()):
    """Run `source` to its end and return what it printed. It must succeed and write nothing to stderr."""
    with script(source, *args, env=env, prefix=prefix) as program:
        output, errors = program.communicate(timeout=2 * PATIENCE_S)
    assert (program.returncode, errors) == (0, ""), f"exit status {program.returncode}\n{output}\n{errors}"
    return output.strip()
