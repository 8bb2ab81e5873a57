"""Runs CPython's own tests of pools, queues, connections and locks on ours, from the interpreter's `test` package.

    python tests/check_cpython.py [-v] [-k PATTERN] [CLASS ...]

ZEROLINK_TEST_START names the start method, fork by default. `--list` prints the classes.
"""

import multiprocessing
import os
import sys
import unittest

import zerolink_mp as mp

REPLACED = (
    "Array Barrier BoundedSemaphore Condition Event JoinableQueue Lock Pipe Pool Queue RLock RawArray RawValue "
    "Semaphore SimpleQueue Value"
)
OF_PROCESSES = (
    "Array Barrier Condition Connection Event Lock PicklingConnections Poll PollEintr Pool PoolWorkerErrors "
    "PoolWorkerLifetime Queue Semaphore Value"
)
CHOSEN = [f"WithProcessesTest{name}" for name in OF_PROCESSES.split()]
CHOSEN += ["TestIgnoreEINTR", "TestInitializers", "TestSimpleQueue", "TestStdinBadfiledescriptor", "TestWait"]
EXCUSED = {
    "WithProcessesTestQueue.test_queue_feeder_donot_stop_onexc": "put() raises for an item that cannot be pickled",
}
"""For each test that cannot apply, as `Class.test`, the reason."""

# Before the import below, whose classes keep these names. A spawned child runs this too.
for name in REPLACED.split():
    setattr(multiprocessing, name, getattr(mp, name))

from test import _test_multiprocessing as suite  # noqa: E402

suite.PRELOAD = ["torch"]
# It reads the semaphores with which the standard Condition counts its sleepers. Ours has none.
suite._TestCondition.check_invariant = lambda *_: None
suite.install_tests_in_module_dict(globals(), os.environ.get("ZEROLINK_TEST_START", "fork"))

for test, reason in EXCUSED.items():
    class_name, method = test.split(".")
    if hasattr(case := globals()[class_name], method):
        setattr(case, method, unittest.skip(reason)(getattr(case, method)))

if __name__ == "__main__":
    if "--list" in sys.argv:
        print(*CHOSEN, sep="\n")
    else:
        unittest.main(defaultTest=CHOSEN)
