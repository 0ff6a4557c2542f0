#include "plugin/kernels/doubling.h"

#include "plugin/core/arith.h"
#include "plugin/kernels/vec_weave.h"

enum { VECTORS = REGISTERS / 8, ROWS = 2 * DOUBLING_PAIRS, LANDINGS = 2 * VECTORS, LINE = 64 };

/* A register block: some pairs by one panel of pixels. */
struct pass {
    const float *a, *x;
    float *rows[DOUBLING_PAIRS];
    const struct pair *pairs;
    int64_t pair_count;
    const struct landing *landings;
    const char *ahead;
    int64_t ahead_step;
};

INLINE void land(float *row, const struct landing *landing, vec values) {
    if (landing->lanes[0] == LANES) {
        vec_store(row + landing->offsets[0], values);
        return;
    }
    vec_store_n(row + landing->offsets[0], values, landing->lanes[0]);
    vec_store_n(row + landing->offsets[1], vec_permute(values, vec_lane_numbers() + landing->lanes[0]),
                landing->lanes[1]);
}

INLINE void run_pass(const struct doubling *d, struct pass p) {
    vec sums[ROWS][VECTORS];
    UNROLL
    for (int i = 0; i < ROWS * VECTORS; i++) sums[i / VECTORS][i % VECTORS] = vec_splat(0);
    /* The sum goes in parts, and each fetches the lines of one landing. */
    for (int64_t part = 0, l = 0; part < LANDINGS; part++) {
        UNROLL
        for (int i = 0; i < DOUBLING_PAIRS; i++)
            __builtin_prefetch(p.rows[i] + p.landings[part].offsets[1] + p.landings[part].lanes[1] - 1);
        for (const int64_t end = d->k * (part + 1) / LANDINGS; l < end; l++) {
            __builtin_prefetch(p.ahead, 0, 2);
            vec pixels[VECTORS];
            UNROLL
            for (int v = 0; v < VECTORS; v++) pixels[v] = vec_load(p.x + v * LANES);
            UNROLL
            for (int r = 0; r < ROWS; r++) {
                UNROLL
                for (int v = 0; v < VECTORS; v++) sums[r][v] = vec_fma(vec_splat(p.a[r]), pixels[v], sums[r][v]);
            }
            p.a += ROWS, p.x += d->x_row, p.ahead += p.ahead_step;
        }
    }
    UNROLL
    for (int i = 0; i < DOUBLING_PAIRS; i++) {
        if (i >= p.pair_count) break;
        UNROLL
        for (int v = 0; v < VECTORS; v++) {
            const vec even = sums[2 * i][v] + p.pairs[i].bias, odd = sums[2 * i + 1][v] + p.pairs[i].bias;
            land(p.rows[i], &p.landings[2 * v], vec_zip_low(even, odd));
            land(p.rows[i], &p.landings[2 * v + 1], vec_zip_high(even, odd));
        }
    }
}

static void multiply(const struct doubling *given) {
    const struct doubling d = *given; /* a copy that the stores cannot alias */
    /* Evenly spaced passes each fetch one line of every row of the next x. */
    const int64_t lines = d.next_bytes ? d.next_bytes / LINE + 1 : 0;
    const int64_t spacing = max64(ceil_div(d.pair_count, DOUBLING_PAIRS) * d.panels / (lines + 1), 1);
    for (int64_t first = 0, number = 0, line = 0; first < d.pair_count; first += DOUBLING_PAIRS) {
        struct pass pass = {.a = d.a + 2 * first * d.k, .pairs = d.pairs + first, .pair_count = d.pair_count - first};
        UNROLL
        for (int i = 0; i < DOUBLING_PAIRS; i++) pass.rows[i] = d.y + pass.pairs[min64(i, pass.pair_count - 1)].offset;
        for (int64_t panel = 0; panel < d.panels; panel++, number++) {
            const bool fetches = line < lines && number == line * spacing;
            pass.x = d.x + panel * VECTORS * LANES;
            pass.landings = d.landings + panel * LANDINGS;
            pass.ahead = fetches ? d.next + line++ * LINE : (const char *)d.x;
            pass.ahead_step = fetches ? d.next_row : 0;
            run_pass(&d, pass);
        }
    }
}

const struct doubling_kernels KERNEL_TABLE(doubling) = {multiply};
