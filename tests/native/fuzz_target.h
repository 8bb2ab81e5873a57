#ifndef FUZZ_TARGET_H
#define FUZZ_TARGET_H

#include <stddef.h>
#include <stdint.h>

/* How many inputs each reader accepted. If a reader refused them all at its first check, the rest of it went
 * untested. */
typedef struct fuzz_tally {
    uint64_t views, claims, opens;
} fuzz_tally_t;

extern fuzz_tally_t fuzz_tally;

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes);

#endif
