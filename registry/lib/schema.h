/* From an argument's position in a call to its spec. */
#ifndef TENON_SCHEMA_H
#define TENON_SCHEMA_H

#include <tenon/plugin.h>

/* How many specs come before the repeated group. */
static inline size_t schema_fixed_count(const TenonArgSpec *specs, size_t count) {
    while (count > 0 && (specs[count - 1].flags & TENON_SPEC_REPEATED)) count--;
    return count;
}

/* NULL if the operator takes no argument there. */
static inline const TenonArgSpec *schema_spec(const TenonArgSpec *specs, size_t count, size_t position) {
    if (position < count) return &specs[position];
    const size_t fixed = schema_fixed_count(specs, count);
    return fixed < count ? &specs[fixed + (position - fixed) % (count - fixed)] : NULL;
}

#endif
