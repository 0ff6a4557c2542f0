/* Calls that ran, by operator, and calls that were declined, by reason. */
#include "registry/lib/internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Reasons hold shapes, so they have no bound. Past this many, each operator gets one more row for the rest. */
enum { MAX_REASONS = 128 };

static bool verbose;

__attribute__((constructor)) static void read_environment(void) {
    const char *value = getenv("TENON_VERBOSE");
    verbose = value && *value && strcmp(value, "0") != 0;
}

static TenonStat empty_row(const char *name, const char *reason) {
    TenonStat row = {0};
    strncat(row.name, name, sizeof row.name - 1);
    strncat(row.reason, reason, sizeof row.reason - 1);
    return row;
}

/* Finds the row, or adds it if there are fewer than `most`. */
static TenonStat *decline_row(TenonRegistry *registry, const char *name, const char *reason, size_t most) {
    for (TenonStat *row = registry->declines; row < registry->declines + registry->decline_count; row++)
        if (strncmp(row->reason, reason, sizeof row->reason - 1) == 0 &&
            strncmp(row->name, name, sizeof row->name - 1) == 0)
            return row;
    if (registry->decline_count >= most) return NULL;
    registry->declines[registry->decline_count] = empty_row(name, reason);
    return &registry->declines[registry->decline_count++];
}

void stats_count_decline(TenonRegistry *registry, const char *name, const char *reason) {
    const size_t length = strlen(name);
    if (strncmp(reason, name, length) == 0 && strncmp(reason + length, ": ", 2) == 0) reason += length + 2;
    registry_lock();
    TenonStat *row = decline_row(registry, name, *reason ? reason : "no reason given", MAX_REASONS);
    if (!row) row = decline_row(registry, name, "other reasons", MAX_DECLINE_ROWS - 1);
    if (!row) row = decline_row(registry, "other operators", "other reasons", MAX_DECLINE_ROWS);
    row->calls++;
    registry_unlock();
}

void tenon_note_declined(TenonRegistry *registry, const char *name, const char *reason) {
    if (verbose) fprintf(stderr, "tenon: declined %s: %s\n", name, reason);
    stats_count_decline(registry, name, reason);
}

/* Several plugins may have an operator of one name. The first one's row holds them all; the others' are empty. */
static TenonStat ran_row(TenonRegistry *registry, const struct route *first) {
    TenonStat row = empty_row(first->op->name, "");
    bool reached = false;
    for (const struct route *route = registry->routes; route; route = route->next) {
        if (strcmp(route->op->name, first->op->name) != 0) continue;
        if (!reached && route != first) break;
        reached = true;
        row.calls += route->calls;
        row.nanoseconds += route->nanoseconds;
    }
    return row;
}

size_t tenon_stats(TenonRegistry *registry, TenonStat *rows, size_t capacity) {
    size_t count = 0;
    for (const struct route *route = registry->routes; route; route = route->next) {
        const TenonStat row = ran_row(registry, route);
        if (row.calls > 0 && count++ < capacity) rows[count - 1] = row;
    }
    registry_lock();
    for (size_t i = 0; i < registry->decline_count; i++)
        if (count++ < capacity) rows[count - 1] = registry->declines[i];
    registry_unlock();
    return count;
}

void tenon_reset_stats(TenonRegistry *registry) {
    for (struct route *route = registry->routes; route; route = route->next) route->calls = route->nanoseconds = 0;
    registry_lock();
    registry->decline_count = 0;
    registry_unlock();
}
