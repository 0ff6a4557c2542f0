/* The operators against their f64 references. The input stands in for the unit tests' random numbers, so coverage
 * steers the shapes, attributes and layouts. */
#include "tests/fuzz/fuzz.h"
#include "tests/unit/support/support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

bool conv_case(void), conv_backward_case(void), conv_transpose_int8_case(void), lstm_case(void), pool_case(void),
    convert_case(void), graph_case(void);

static struct choices choices;
static unsigned short state[3]; /* for when the input has run out */

int64_t random_int(int64_t least, int64_t most) {
    if (choices.size > 0) return least + (int64_t)choose(&choices, most - least + 1);
    return least + (int64_t)(erand48(state) * (double)(most - least + 1));
}

/* Coarse, so that plain sums are exact. Otherwise the search ends at some lone output whose terms cancel. */
double random_real(void) {
    return floor(erand48(state) * 256) / 128 - 1;
}

/* Takes CUnit's place, to turn a failed assertion into a crash. */
CU_BOOL CU_assertImplementation(CU_BOOL bValue, unsigned int uiLine, const char *strCondition, const char *strFile,
                                const char *strFunction, CU_BOOL bFatal) {
    (void)strFunction, (void)bFatal;
    if (bValue) return bValue;
    printf("%s:%u: failed: %s\n", strFile, uiLine, strCondition);
    fflush(stdout);
    abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static bool (*const cases[])(void) = {
        conv_case, conv_backward_case, conv_transpose_int8_case, lstm_case, pool_case, convert_case, graph_case};
    memset(state, 0, sizeof state);
    for (size_t i = 0; i < size; i++) state[0] ^= data[i], erand48(state);
    choices = (struct choices){data, size};
    CU_ASSERT(cases[choose(&choices, COUNT_OF(cases))]());
    tensors_free();
    return 0;
}
