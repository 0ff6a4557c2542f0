/* Small integer arithmetic for shapes and tiles. */
#ifndef TENON_ARITH_H
#define TENON_ARITH_H

#include <stdint.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

static inline int64_t min64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t max64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t clamp64(int64_t value, int64_t least, int64_t most) {
    return max64(least, min64(value, most));
}

/* The divisor is positive in all three; the value may be negative. */
static inline int64_t floor_div(int64_t value, int64_t divisor) {
    return value / divisor - (value % divisor < 0);
}

static inline int64_t ceil_div(int64_t value, int64_t divisor) {
    return value / divisor + (value % divisor > 0);
}

static inline int64_t round_up(int64_t value, int64_t multiple) {
    return ceil_div(value, multiple) * multiple;
}

static inline int64_t common_divisor(int64_t a, int64_t b) {
    return b ? common_divisor(b, a % b) : max64(a, 1);
}

#endif
