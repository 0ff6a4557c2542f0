/* Calls that ran, by operator, and calls that were declined, by reason. */
#include "registry/lib/internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Reasons hold shapes, so they have no bound. Past this many, each operator gets one more row for the rest. */
enum { MAX_REASONS = 128 };

struct kept_reason {
    struct kept_reason *next;
    const void *owner;
    TenonStat row;
};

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

static bool is_row_of(const TenonStat *row, const char *name, const char *reason) {
    return strncmp(row->reason, reason, sizeof row->reason - 1) == 0 &&
           strncmp(row->name, name, sizeof row->name - 1) == 0;
}

/* Finds the row, or adds it if there are fewer than `most`. */
static TenonStat *decline_row(TenonRegistry *registry, const char *name, const char *reason, size_t most) {
    for (TenonStat *row = registry->declines; row < registry->declines + registry->decline_count; row++)
        if (is_row_of(row, name, reason)) return row;
    if (registry->decline_count >= most) return NULL;
    registry->declines[registry->decline_count] = empty_row(name, reason);
    return &registry->declines[registry->decline_count++];
}

static void add_declines(TenonRegistry *registry, const char *name, const char *reason, uint64_t calls) {
    const size_t length = strlen(name);
    if (strncmp(reason, name, length) == 0 && strncmp(reason + length, ": ", 2) == 0) reason += length + 2;
    TenonStat *row = decline_row(registry, name, *reason ? reason : "no reason given", MAX_REASONS);
    if (!row) row = decline_row(registry, name, "other reasons", MAX_DECLINE_ROWS - 1);
    if (!row) row = decline_row(registry, "other operators", "other reasons", MAX_DECLINE_ROWS);
    row->calls += calls;
}

void stats_count_decline(TenonRegistry *registry, const char *name, const char *reason) {
    registry_lock();
    add_declines(registry, name, reason, 1);
    registry_unlock();
}

void tenon_note_declined(TenonRegistry *registry, const char *name, const char *reason) {
    if (verbose) fprintf(stderr, "tenon: declined %s: %s\n", name, reason);
    stats_count_decline(registry, name, reason);
}

/* Short of memory, the reason is counted all the same. */
void tenon_note_lasting(TenonRegistry *registry, const void *owner, const char *name, const char *reason) {
    tenon_note_declined(registry, name, reason);
    registry_lock();
    struct kept_reason **link = &registry->kept_reasons;
    while (*link && ((*link)->owner != owner || !is_row_of(&(*link)->row, name, reason))) link = &(*link)->next;
    if (!*link && (*link = malloc(sizeof **link))) **link = (struct kept_reason){NULL, owner, empty_row(name, reason)};
    if (*link) (*link)->row.calls++;
    registry_unlock();
}

void tenon_end_notes(TenonRegistry *registry, const void *owner) {
    registry_lock();
    for (struct kept_reason **link = &registry->kept_reasons, *kept; (kept = *link);) {
        if (kept->owner != owner) {
            link = &kept->next;
            continue;
        }
        *link = kept->next;
        free(kept);
    }
    registry_unlock();
}

void stats_free(TenonRegistry *registry) {
    while (registry->kept_reasons) tenon_end_notes(registry, registry->kept_reasons->owner);
}

/* Several plugins may have an operator of one name. The first one's row holds them all; the others' are empty. */
static TenonStat ran_row(TenonRegistry *registry, const struct route *first, bool first_calls) {
    TenonStat row = empty_row(first->op->name, "");
    bool reached = false;
    for (const struct route *route = registry->routes; route; route = route->next) {
        if (strcmp(route->op->name, first->op->name) != 0) continue;
        if (!reached && route != first) break;
        reached = true;
        const struct tally *tally = first_calls ? &route->first : &route->all;
        row.calls += tally->calls;
        row.nanoseconds += tally->nanoseconds;
    }
    return row;
}

static size_t ran_rows(TenonRegistry *registry, TenonStat *rows, size_t capacity, bool first_calls) {
    size_t count = 0;
    for (const struct route *route = registry->routes; route; route = route->next) {
        const TenonStat row = ran_row(registry, route, first_calls);
        if (row.calls > 0 && count++ < capacity) rows[count - 1] = row;
    }
    return count;
}

size_t tenon_stats(TenonRegistry *registry, TenonStat *rows, size_t capacity) {
    size_t count = ran_rows(registry, rows, capacity, false);
    registry_lock();
    for (size_t i = 0; i < registry->decline_count; i++)
        if (count++ < capacity) rows[count - 1] = registry->declines[i];
    registry_unlock();
    return count;
}

size_t tenon_first_call_stats(TenonRegistry *registry, TenonStat *rows, size_t capacity) {
    return ran_rows(registry, rows, capacity, true);
}

void tenon_reset_stats(TenonRegistry *registry) {
    for (struct route *route = registry->routes; route; route = route->next)
        route->all.calls = route->all.nanoseconds = route->first.calls = route->first.nanoseconds = 0;
    registry_lock();
    registry->decline_count = 0;
    for (const struct kept_reason *kept = registry->kept_reasons; kept; kept = kept->next)
        add_declines(registry, kept->row.name, kept->row.reason, kept->row.calls);
    registry_unlock();
}
