/* Trying the system calls without which a pool would be unsafe: a death would go unseen and hang the others, or a
 * living process would be taken for dead and lose its blocks. A sandbox, an emulator or a file system may lack any. */
#include "pool/pool.h"

#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

/* Such a failure says nothing about the kernel. If it lasts, the call that needs the resource will report it. */
static bool is_passing_failure(void) {
    return errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == EACCES;
}

/* The C library ignores the refusal of its own call. One with a wrong length changes nothing. */
static bool has_robust_lists(void) { return syscall(SYS_set_robust_list, NULL, 0) && errno == EINVAL; }

static bool can_measure_pipes(void) {
    int ends[2], bytes;
    if (pipe2(ends, O_CLOEXEC)) return is_passing_failure();
    bool measured = !ioctl(ends[0], FIONREAD, &bytes);
    close(ends[0]);
    close(ends[1]);
    return measured;
}

/* Makes a lifeline as a member does (members.c), but on a byte whose lock is shared and so is in nobody's way. */
static const char *lifeline_fault(int fd) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    int other = open(path, O_RDONLY | O_CLOEXEC);
    if (other < 0) return is_passing_failure() ? NULL : "a file cannot be opened again through /proc/self/fd";
    bool locked = zl_lock_byte(other, ZL_MAPPED_BYTE, F_RDLCK);
    void *lifeline = mmap(NULL, ZL_PAGE_BYTES, PROT_NONE, MAP_SHARED, other, 0);
    close(other);
    if (lifeline == MAP_FAILED) return NULL; /* mapping the pool will fail too, and say why */
    struct flock lock = {.l_type = F_WRLCK, .l_start = ZL_MAPPED_BYTE, .l_len = 1};
    const char *fault = NULL;
    if (!locked || fcntl(fd, F_OFD_GETLK, &lock))
        fault = "the kernel refuses F_OFD_SETLK or F_OFD_GETLK, by which the death of a process is seen";
    else if (lock.l_type == F_UNLCK)
        fault = "a mapping does not keep its file's locks, so a living process would be taken for dead";
    else if (madvise(lifeline, ZL_PAGE_BYTES, MADV_DOFORK) || madvise(lifeline, ZL_PAGE_BYTES, MADV_DONTFORK))
        fault = "the kernel refuses MADV_DONTFORK or MADV_DOFORK, by which a process is told from its children";
    munmap(lifeline, ZL_PAGE_BYTES);
    return fault;
}

const char *zl_kernel_fault(int fd) {
    if (!has_robust_lists()) return "the kernel refuses set_robust_list, by which a killed process's lock is freed";
    if (!can_measure_pipes()) return "the kernel refuses FIONREAD, by which a queue wakes those who select on it";
    return lifeline_fault(fd);
}
