/* Copying a user's bytes into a pool. Torch's own copy is not used, because its OpenMP threads hang in a forked
 * child. */
#include "base/base.h"

#if defined(__x86_64__)
#include <immintrin.h>

/* Streaming stores go around the CPU's caches. That pays only for a copy so large that the receiver would not find its
 * bytes in a cache anyway. */
enum { STREAM_FROM_BYTES = 8 << 20 };
enum { STREAM_PART_BYTES = 16 << 10 }; /* smaller parts do not pay for the fence that ends each one */

__attribute__((target("avx2"))) static void stream(char *to, const char *from, size_t size_bytes) {
    size_t at = -(uintptr_t)to % 64;
    memcpy(to, from, at);
    for (; at + 64 <= size_bytes; at += 64) {
        __m256i low = _mm256_loadu_si256((const __m256i *)(from + at));
        __m256i high = _mm256_loadu_si256((const __m256i *)(from + at + 32));
        _mm256_stream_si256((__m256i *)(to + at), low);
        _mm256_stream_si256((__m256i *)(to + at + 32), high);
    }
    _mm_sfence();
    memcpy(to + at, from + at, size_bytes - at);
}
#endif

void zl_copy_part(void *to, const void *from, size_t size_bytes, size_t whole_bytes) {
#if defined(__x86_64__)
    if (whole_bytes >= STREAM_FROM_BYTES && size_bytes >= STREAM_PART_BYTES && __builtin_cpu_supports("avx2")) {
        stream(to, from, size_bytes);
        return;
    }
#else
    (void)whole_bytes;
#endif
    memcpy(to, from, size_bytes);
}
