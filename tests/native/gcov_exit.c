/* An _exit() that first writes gcov's counters, which would otherwise be lost with each forked test process.
 *
 * With ZEROLINK_TEST_COVERAGE set, conftest.py links it into the C programs. For Python's os._exit(), build it as a
 * shared library with --coverage and name that in LD_PRELOAD: it then writes the extension's counters too. */
#include <sys/syscall.h>
#include <unistd.h>

void __gcov_dump(void);

void _exit(int status) {
    __gcov_dump();
    for (;;) syscall(SYS_exit_group, status);
}
