/* fuzz_driver SEED RUNS
 *
 * Feeds the fuzz target seeded random inputs, for compilers that have no libFuzzer. */
#include <inttypes.h>

#include "fuzz_target.h"
#include "harness.h"

enum { MAX_INPUT_BYTES = 256 };

int main(int argc, char **argv) {
    EXPECT_EQUAL(argc, 3);
    uint64_t random = strtoull(argv[1], NULL, 10), runs = strtoull(argv[2], NULL, 10);
    for (uint64_t run = 0; run < runs; run++) {
        snprintf(failure_context, sizeof failure_context, "(run %" PRIu64 ")", run);
        size_t size_bytes = 1 + random_below(&random, MAX_INPUT_BYTES);
        uint8_t *input = malloc(size_bytes);
        EXPECT(input);
        for (size_t at = 0; at < size_bytes; at++) input[at] = (uint8_t)random_next(&random);
        LLVMFuzzerTestOneInput(input, size_bytes);
        free(input);
    }
    printf("views=%" PRIu64 " claims=%" PRIu64 " opens=%" PRIu64 "\n", fuzz_tally.views, fuzz_tally.claims,
           fuzz_tally.opens);
    return 0;
}
