/* Buffers share an arena by lifetime. Each takes the smallest gap that fits it, or else makes the arena grow. */
#include "plugin/ops/graph/schedule.h"

#include <string.h>

enum { ALIGNMENT = 64 };

struct gap {
    int64_t start, end;
};

/* Gaps are in order, and none touches another. */
struct arena_map {
    struct gap *gaps;
    int count;
    int64_t bytes;
};

static void remove_gap(struct arena_map *map, int index) {
    memmove(map->gaps + index, map->gaps + index + 1, (--map->count - index) * sizeof(struct gap));
}

static int64_t take(struct arena_map *map, int64_t bytes) {
    int best = -1;
    for (int i = 0; i < map->count; i++) {
        const int64_t size = map->gaps[i].end - map->gaps[i].start;
        if (size >= bytes && (best < 0 || size < map->gaps[best].end - map->gaps[best].start)) best = i;
    }
    if (best >= 0) {
        const int64_t start = map->gaps[best].start;
        if ((map->gaps[best].start += bytes) == map->gaps[best].end) remove_gap(map, best);
        return start;
    }
    const bool gap_at_end = map->count > 0 && map->gaps[map->count - 1].end == map->bytes;
    const int64_t start = gap_at_end ? map->gaps[--map->count].start : map->bytes;
    map->bytes = start + bytes;
    return start;
}

static void give_back(struct arena_map *map, struct gap gap) {
    int at = map->count;
    while (at > 0 && map->gaps[at - 1].start > gap.start) at--;
    if (at < map->count && map->gaps[at].start == gap.end) {
        gap.end = map->gaps[at].end;
        remove_gap(map, at);
    }
    if (at > 0 && map->gaps[at - 1].end == gap.start) {
        map->gaps[at - 1].end = gap.end;
        return;
    }
    memmove(map->gaps + at + 1, map->gaps + at, (map->count++ - at) * sizeof(struct gap));
    map->gaps[at] = gap;
}

void place_buffers(struct schedule *s) {
    struct buffer **ending = NEW(s->g, struct buffer *, s->step_count);
    int count = 0;
    for (struct buffer *buffer = s->buffers; ending && buffer; buffer = buffer->next, count++) {
        buffer->bytes = round_up(max64(buffer->bytes, 1), ALIGNMENT);
        if (buffer->arena == ARENA_FOLDED) continue;
        buffer->same_last = ending[buffer->last];
        ending[buffer->last] = buffer;
    }
    struct arena_map maps[ARENAS];
    for (int arena = 0; arena < ARENAS; arena++) maps[arena] = (struct arena_map){.gaps = NEW(s->g, struct gap, count)};
    int step = 0;
    for (struct buffer *buffer = s->buffers; buffer && graph_ok(s->g); buffer = buffer->next) {
        for (; step < buffer->first; step++)
            for (const struct buffer *dead = ending[step]; dead; dead = dead->same_last)
                give_back(&maps[dead->arena], (struct gap){dead->offset, dead->offset + dead->bytes});
        buffer->offset = take(&maps[buffer->arena], buffer->bytes);
        s->bytes[buffer->arena] = maps[buffer->arena].bytes;
        if (s->bytes[buffer->arena] > MAX_ELEMENTS)
            graph_fail(s->g, TENON_UNSUPPORTED, "needs over 2^48 bytes for its values, which is the limit");
    }
}
