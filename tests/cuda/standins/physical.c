/* Device memory, shared by every process with the same CUDA_STANDIN_DIR.
 *
 * A board's memory is one sparse file. An allocation is an open file description of its own that locks a range of the
 * file, and whose file position says which. The kernel drops that lock with the last descriptor or mapping in any
 * process, however it ends. That is the driver's rule for freeing memory, so no ledger is needed.
 * The position's lowest bit says that it can be exported, and memory.c keeps notes in the bits below the granularity.
 * A new allocation holds whatever the last one left there, as on a GPU. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "standin.h"

#define FILE_BYTES ((off_t)1 << 36)
#define FIRST_OFFSET ((off_t)GRANULARITY_BYTES) /* byte 0 is the allocators' mutex */

int machine_open(const char *name) {
    const char *directory = getenv("CUDA_STANDIN_DIR");
    char path[PATH_MAX];
    if (!directory) return -1;
    snprintf(path, sizeof path, "%s/%s", directory, name);
    return open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
}

static int board_open(int board) { return machine_open(board ? "board1" : "board0"); }

static int set_lock(int fd, short type, off_t start, off_t length) {
    struct flock range = {.l_type = type, .l_start = start, .l_len = length};
    return TEMP_FAILURE_RETRY(fcntl(fd, F_OFD_SETLKW, &range));
}

static bool find_lock(int fd, off_t start, off_t end, struct flock *found) {
    *found = (struct flock){.l_type = F_WRLCK, .l_start = start, .l_len = end - start};
    return start < end && !fcntl(fd, F_OFD_GETLK, found) && found->l_type != F_UNLCK;
}

static size_t locked_bytes(int fd, off_t start, off_t end) {
    struct flock any;
    if (!find_lock(fd, start, end, &any)) return 0;
    return (size_t)any.l_len + locked_bytes(fd, start, any.l_start) + locked_bytes(fd, any.l_start + any.l_len, end);
}

int physical_used_bytes(int board, size_t *used_bytes) {
    int fd = board_open(board);
    REQUIRE(fd >= 0, OPERATING_SYSTEM);
    *used_bytes = locked_bytes(fd, FIRST_OFFSET, FILE_BYTES);
    close(fd);
    return OK;
}

static int claim(int fd, size_t size_bytes, bool exportable) {
    REQUIRE(!set_lock(fd, F_WRLCK, 0, 1), OPERATING_SYSTEM);
    REQUIRE(size_bytes <= total_bytes(), OUT_OF_MEMORY);
    REQUIRE(locked_bytes(fd, FIRST_OFFSET, FILE_BYTES) + size_bytes <= total_bytes(), OUT_OF_MEMORY);
    off_t start = FIRST_OFFSET, length = (off_t)size_bytes;
    for (struct flock taken; find_lock(fd, start, start + length, &taken);) start = taken.l_start + taken.l_len;
    REQUIRE(start + length <= FILE_BYTES, OUT_OF_MEMORY);
    REQUIRE(lseek(fd, 0, SEEK_END) >= start + length || !ftruncate(fd, start + length), OPERATING_SYSTEM);
    REQUIRE(!set_lock(fd, F_WRLCK, start, length) && lseek(fd, start + exportable, SEEK_SET) > 0, OPERATING_SYSTEM);
    return set_lock(fd, F_UNLCK, 0, 1) ? OPERATING_SYSTEM : OK;
}

int physical_allocate(int board, size_t size_bytes, bool exportable, int *fd) {
    REQUIRE((*fd = board_open(board)) >= 0, OPERATING_SYSTEM);
    int status = claim(*fd, size_bytes, exportable);
    if (status) close(*fd);
    return status;
}

int physical_describe(int fd, extent_t *extent) {
    struct stat given, known;
    REQUIRE(!fstat(fd, &given), OPERATING_SYSTEM);
    off_t position = lseek(fd, 0, SEEK_CUR), start = position & -(off_t)GRANULARITY_BYTES;
    for (int board = 0; board < DEVICE_COUNT; board++) {
        struct flock range;
        int probe = board_open(board);
        REQUIRE(probe >= 0, OPERATING_SYSTEM);
        bool found = !fstat(probe, &known) && known.st_dev == given.st_dev && known.st_ino == given.st_ino &&
                     start >= FIRST_OFFSET && find_lock(probe, start, start + 1, &range);
        close(probe);
        if (!found) continue;
        *extent = (extent_t){board, position & 1, (size_t)start, (size_t)range.l_len};
        return OK;
    }
    return INVALID_VALUE;
}

size_t standin_used_bytes(int board) {
    size_t used_bytes;
    return physical_used_bytes(board, &used_bytes) ? SIZE_MAX : used_bytes;
}
